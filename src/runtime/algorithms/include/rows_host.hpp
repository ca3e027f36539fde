// What the algorithms share on the host.

// Calls `unit(first, last, split)` for one span of each tile of rows, and then `finish()` once.
template <int Rank, class Unit, class Finish>
AB_INLINE int for_units(u64* cursor, const RowTiling<Rank>& tiling, const LaunchContext& context,
                        Unit unit, Finish finish) {
  auto chunk = [&](i64 number) AB_LAMBDA {
    const i64 first = number / tiling.splits * tiling.width;
    unit(first, lesser(tiling.rows.count(), first + tiling.width), number % tiling.splits);
  };
  return run_chunks(cursor, tiling.tiles * tiling.splits, context, chunk, finish);
}

// Calls `span(row, index, split)` for each span of each row, and then `finish()` once.
template <int Rank, class Span, class Finish>
AB_INLINE int for_spans(u64* cursor, const RowTiling<Rank>& tiling, const LaunchContext& context,
                        Span span, Finish finish) {
  auto unit = [&](i64 first, i64 last, i64 split) AB_LAMBDA {
    for (i64 row = first; row < last; ++row) span(row, tiling.rows.unravel(row), split);
  };
  return for_units(cursor, tiling, context, unit, finish);
}
