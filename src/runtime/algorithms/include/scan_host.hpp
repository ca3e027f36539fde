// Scans on the host. Each span is scanned from first to last.

constexpr i64 FOLD_LANES = 64, MASK_RUN = 16;
// Rows whose elements interleave in memory are scanned in turns, so that each cache line is fetched
// once: up to COLUMNS rows, TURN elements at a time.
constexpr i64 COLUMNS = 512, TURN = 4;

template <class Work, int Rank>
AB_INLINE int fold_spans(u64* cursor, const RowTiling<Rank>& tiling, const Work& work,
                         const LaunchContext& context) {
  using Reducer = typename Work::Reducer;
  auto span = [&](i64 row, const Index<Rank>& index, i64 split) AB_LAMBDA {
    if (!has_totals<Work>(tiling)) return;
    const auto source = row_of(work.source, index);
    const i64 end = tiling.span_end(split);
    Lanes<typename Reducer::State, FOLD_LANES> lanes;
    for (i64 lane = 0; lane < FOLD_LANES; ++lane) lanes.set(lane, Reducer::identity());
    i64 at = split * tiling.span;
    auto fold = [&](i64 lane) AB_LAMBDA {
      lanes.set(lane, Reducer::fold(lanes.get(lane), Work::lift(source.get(at + lane))));
    };
    for (; at + FOLD_LANES <= end; at += FOLD_LANES) {
      AB_VECTOR
      for (i64 lane = 0; lane < FOLD_LANES; ++lane) fold(lane);
    }
    for (i64 lane = 0; lane < end - at; ++lane) fold(lane);
    totals_of(tiling, work, row)[split] = fold_lanes<Reducer>(lanes, FOLD_LANES);
  };
  return for_spans(cursor, tiling, context, span, [] {});
}

// As `scan`. Where a mask is sparse most runs have nothing chosen, and the compiler vectorises those.
template <class Work, class Scan, class Count>
AB_INLINE void scan_mask(const Work& work, Scan scan, i64 at, i64 end, Count state, Count total) {
  using Output = typename Work::Output;
  const Index<1> row = {};
  const auto source = row_of(work.source, row);
  const auto target = row_of(work.target, row);
  for (; at + MASK_RUN <= end; at += MASK_RUN) {
    u8 any = 0;
    AB_VECTOR
    for (i64 k = 0; k < MASK_RUN; ++k) any |= u8(source.get(at + k));
    if (any) {
      state = scan(row, at, at + MASK_RUN, state, total);
      continue;
    }
    const i64 gap = total - state;
    AB_VECTOR
    for (i64 k = 0; k < MASK_RUN; ++k)
      Output::store_other(target, at + k + gap, Output::fetch(work, at + k));
  }
  scan(row, at, end, state, total);
}

template <class Work, int Rank>
AB_INLINE int scan_spans(u64* cursor, const RowTiling<Rank>& tiling, const Work& work,
                         const LaunchContext& context) {
  using Reducer = typename Work::Reducer;
  using Output = typename Work::Output;
  using State = typename Reducer::State;

  auto fold_totals = [&](i64 row, i64 count) AB_LAMBDA {
    State state = Reducer::identity();
    for (i64 k = 0; k < count; ++k) state = Reducer::fold(state, totals_of(tiling, work, row)[k]);
    return state;
  };
  auto scan = [&](const Index<Rank>& index, i64 at, i64 end, State state, State total) AB_LAMBDA {
    const auto source = row_of(work.source, index);
    const auto target = row_of(work.target, index);
#pragma GCC unroll 4
    for (; at < end; ++at) {
      const auto element = source.get(at);
      state = Reducer::fold(state, Work::lift(element));
      Output::template store<Work>(target, at, element, Output::fetch(work, at), state, total);
    }
    return state;
  };
  auto in_turns = [&](i64 first, i64 count) AB_LAMBDA {
    State states[COLUMNS];
    for (i64 k = 0; k < count; ++k) states[k] = Reducer::identity();
    for (i64 at = 0; at < tiling.length; at += TURN) {
      const i64 end = lesser(at + TURN, tiling.length);
      for (i64 k = 0; k < count; ++k)
        states[k] = scan(tiling.rows.unravel(first + k), at, end, states[k], states[k]);
    }
  };
  auto unit = [&](i64 first, i64 last, i64 split) AB_LAMBDA {
    const bool strided = np_absolute(work.source.template stride<Rank>()) > 1;
    if (strided && tiling.width == COLUMNS && !has_totals<Work>(tiling))
      return in_turns(first, last - first);
    for (i64 row = first; row < last; ++row) {
      const State total = fold_totals(row, Output::NEEDS_TOTAL ? tiling.splits : 0);
      const i64 begin = split * tiling.span, end = tiling.span_end(split);
      if constexpr (Output::NEEDS_TOTAL) {
        if (split == 0) *work.count.data = total;
        scan_mask(work, scan, begin, end, fold_totals(row, split), total);
      } else {
        scan(tiling.rows.unravel(row), begin, end, fold_totals(row, split), total);
      }
    }
  };
  return for_units(cursor, tiling, context, unit, [] {});
}
