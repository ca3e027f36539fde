// Sorts of short rows on the host, with their keys on the stack. Neither method branches on a key.

// The longest row for which comparing all pairs, a vector at a time, beats a radix sort.
constexpr u32 FEW_KEYS = 128;

// Each key's rank is the number of those that precede it.
template <class Key> AB_INLINE void order_by_counting(const Key* keys, u32 length, u16* order) {
  constexpr u32 LANES = 16;
  for (u32 first = 0; first < length; first += LANES) {
    Key ranks[LANES] = {};  // as wide as the keys, so that both fill vectors alike
    const Key* own = keys + first;
    const u32 last = lesser(first + LANES, length);
    for (u32 other = 0; other < first; ++other) {
      AB_VECTOR
      for (u32 k = 0; k < LANES; ++k) ranks[k] += keys[other] <= own[k];
    }
    for (u32 other = first; other < last; ++other) {
      AB_VECTOR
      for (Key k = 0; k < LANES; ++k)
        ranks[k] += (keys[other] < own[k]) | ((keys[other] == own[k]) & (Key(other - first) < k));
    }
    for (u32 other = last; other < length; ++other) {
      AB_VECTOR
      for (u32 k = 0; k < LANES; ++k) ranks[k] += keys[other] < own[k];
    }
    for (u32 at = first; at < last; ++at) order[ranks[at - first]] = u16(at);
  }
}

// Returns whichever of `order` and `spare` ends up with the result.
template <class Key>
AB_INLINE u16* order_by_digits(const Key* keys, u32 length, u16* order, u16* spare) {
  u32 starts[sizeof(Key)][DIGITS] = {};
  for (u32 at = 0; at < length; ++at) {
    order[at] = u16(at);
    for (u32 byte = 0; byte < sizeof(Key); ++byte) ++starts[byte][u8(keys[at] >> 8 * byte)];
  }
  for (u32 byte = 0; byte < sizeof(Key); ++byte) {
    u32* next = starts[byte];
    if (next[u8(keys[0] >> 8 * byte)] == length) continue;  // all keys have the same digit
    for (u32 digit = 0, start = 0; digit < DIGITS; ++digit) {
      const u32 count = next[digit];
      next[digit] = start, start += count;
    }
    u16* const from = order;
    for (u32 k = 0; k < length; ++k) spare[next[u8(keys[from[k]] >> 8 * byte)]++] = from[k];
    order = spare, spare = from;
  }
  return order;
}

template <class Work, int Rank>
AB_INLINE int sort_short_rows(u64* cursor, const RowTiling<Rank>& tiling, const Work& work,
                              const LaunchContext& context) {
  const u32 length = u32(tiling.length);
  KeyOf<Work> keys[SHORT_SORT];
  u16 orders[2][SHORT_SORT];
  for (u32 at = 0; at < FEW_KEYS; ++at) keys[at] = 0;  // whole vectors of them are read
  auto sort = [&](i64, const Index<Rank>& index, i64) AB_LAMBDA {
    const auto source = row_of(work.source, index);
    const auto results = results_of(work, index);
    for (i64 at = 0; at < length; ++at) keys[at] = key_of<Work>(source.get(at));
    const u16* order = orders[0];
    if (length <= FEW_KEYS) order_by_counting(keys, length, orders[0]);
    else order = order_by_digits(keys, length, orders[0], orders[1]);
    for (i64 rank = 0; rank < length; ++rank)
      results.set(rank, source.get(order[rank]), order[rank]);
  };
  return for_spans(cursor, tiling, context, sort, [] {});
}
