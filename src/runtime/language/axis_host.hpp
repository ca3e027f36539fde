// Reductions along axes on the host. A chunk is one split of one tile, and the call that completes
// the launch folds the splits.
namespace anabranch {

constexpr i64 AXIS_WIDTH = 1024;
constexpr i64 ROW_LANES = 64;

// Calls `line(first, offset, count)` for each piece of a range that lies along the last axis.
template <int Rank, class Line>
AB_INLINE void for_lines(const Axes<Rank>& axes, i64 begin, i64 end, Line line) {
  for (i64 count; begin < end; begin += count) {
    Index<Rank> index = axes.grid.unravel(begin);
    count = lesser(end - begin, axes.grid.lengths[Rank - 1] - index.along[Rank - 1]);
    line(begin, offset_of(index, axes.strides), count);
  }
}

// Folds `count` contributions, `step` apart in memory and `pace` apart in number, a lane each.
template <class Work, class L>
AB_INLINE void fold_into(L& lanes, i64 lane, const Work& work, i64 offset, i64 step, i64 at,
                         i64 pace, i64 count) {
  auto run = [&](i64 stride) AB_LAMBDA {
    for (i64 k = 0; k < count; ++k) {
      auto state = work.read(offset + k * stride, at + k * pace);
      lanes.set(lane + k, Work::Reducer::fold(lanes.get(lane + k), state));
    }
  };
  step == 1 ? run(1) : run(step);
}

template <class Work, int Kept, int Folded>
AB_INLINE int launch_axes(u64* cursor, const Tiling<Kept, Folded>& tiling, const Work& work,
                          const Context& context) {
  using Reducer = typename Work::Reducer;
  using State = typename Reducer::State;
  const Axes<Kept>& kept = tiling.kept;
  const Axes<Folded>& folded = tiling.folded;
  const i64 results = kept.grid.count(), splits = tiling.splits;
  const i64 kept_step = kept.strides[Kept - 1], folded_step = folded.strides[Folded - 1];
  State* partials = context.partials<State>();
  auto write = [&](i64 result, State state) AB_LAMBDA {
    work.write(offset_of(kept.grid.unravel(result), tiling.target_strides), state);
  };

  auto chunk = [&](i64 number) AB_LAMBDA {
    const i64 split = number % splits, first = number / splits * tiling.width;
    const i64 last = lesser(results, first + tiling.width), begin = split * tiling.span;
    const i64 end = lesser(folded.grid.count(), begin + tiling.span);
    Lanes<State, AXIS_WIDTH> tile;
    for (i64 slot = 0; slot < last - first; ++slot) tile.set(slot, Reducer::identity());
    for_lines(kept, first, last, [&](i64 result, i64 base, i64 width) AB_LAMBDA {
      if (tiling.across) {
        for_lines(folded, begin, end, [&](i64 at, i64 offset, i64 count) AB_LAMBDA {
          for (i64 k = 0; k < count; ++k)
            fold_into(tile, result - first, work, base + offset + k * folded_step, kept_step,
                      at + k, 0, width);
        });
        return;
      }
      for (i64 row = 0; row < width; ++row) {
        Lanes<State, ROW_LANES> lanes;
        for (i64 lane = 0; lane < ROW_LANES; ++lane) lanes.set(lane, Reducer::identity());
        for_lines(folded, begin, end, [&](i64 at, i64 offset, i64 count) AB_LAMBDA {
          for (i64 k = 0; k < count; k += ROW_LANES) {
            i64 place = base + row * kept_step + offset + k * folded_step;
            fold_into(lanes, 0, work, place, folded_step, at + k, 1, lesser(count - k, ROW_LANES));
          }
        });
        tile.set(result - first + row, fold_lanes<Reducer>(lanes, ROW_LANES));
      }
    });
    for (i64 result = first; result < last; ++result) {
      if (splits > 1) partials[split * results + result] = tile.get(result - first);
      else write(result, tile.get(result - first));
    }
  };

  return run_chunks(cursor, tiling.tiles * splits, context, chunk, [&]() AB_LAMBDA {
    for (i64 result = 0; splits > 1 && result < results; ++result) {
      State total = partials[result];
      for (i64 split = 1; split < splits; ++split)
        total = Reducer::fold(total, partials[split * results + result]);
      write(result, total);
    }
  });
}

}  // namespace anabranch
