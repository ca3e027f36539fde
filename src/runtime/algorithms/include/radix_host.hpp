// One pass of a radix sort on the host. The table has each digit's count for each span of each row.
// The `origins` of the source's elements are their indices before the first pass.

constexpr i64 BATCH = 256;  // elements whose digits are worked out together, as vectors

// Calls `visit(at, digit)` for each element of a span, in order.
template <class Work, class Source, class Visit>
AB_INLINE void for_digits(const Work& work, const Source& source, i64 at, i64 end, Visit visit) {
  for (; at < end; at += BATCH) {
    const i64 count = lesser(end - at, BATCH);
    u8 digits[BATCH];
    for (i64 k = 0; k < count; ++k) digits[k] = u8(digit_of(work, source.get(at + k)));
    for (i64 k = 0; k < count; ++k) visit(at + k, digits[k]);
  }
}

template <class Work, int Rank>
AB_INLINE int count_digits(u64* cursor, const RowTiling<Rank>& tiling, const Work& work,
                           const LaunchContext& context) {
  auto span = [&](i64 row, const Index<Rank>& index, i64 split) AB_LAMBDA {
    // Neighbours count apart, so that a run of one digit does not wait on one counter.
    typename Work::Place seen[4][DIGITS] = {};
    for_digits(work, row_of(work.source, index), split * tiling.span, tiling.span_end(split),
               [&](i64 at, u8 digit) AB_LAMBDA { ++seen[at & 3][digit]; });
    auto* counts = work.counts.data + (row * tiling.splits + split) * DIGITS;
    for (int digit = 0; digit < DIGITS; ++digit)
      counts[digit] = seen[0][digit] + seen[1][digit] + seen[2][digit] + seen[3][digit];
  };
  return for_spans(cursor, tiling, context, span, [] {});
}

template <class Work, int Rank>
AB_INLINE int move_by_digit(u64* cursor, const RowTiling<Rank>& tiling, const Work& work,
                            const LaunchContext& context) {
  using Place = typename Work::Place;
  auto span = [&](i64 row, const Index<Rank>& index, i64 split) AB_LAMBDA {
    Place next[DIGITS] = {}, all[DIGITS] = {}, start = 0;
    for (i64 other = 0; other < tiling.splits; ++other) {
      const Place* counts = work.counts.data + (row * tiling.splits + other) * DIGITS;
      for (int digit = 0; digit < DIGITS; ++digit) {
        all[digit] += counts[digit];
        next[digit] += other < split ? counts[digit] : 0;
      }
    }
    for (int digit = 0; digit < DIGITS; ++digit) next[digit] += start, start += all[digit];
    const auto source = row_of(work.source, index);
    const auto origins = row_of(work.origins, index);
    const auto results = results_of(work, index);
    auto move = [&](i64 at, u8 digit) AB_LAMBDA {
      results.set(next[digit]++, source.get(at), origins.get(at));
    };
    for_digits(work, source, split * tiling.span, tiling.span_end(split), move);
  };
  return for_spans(cursor, tiling, context, span, [] {});
}
