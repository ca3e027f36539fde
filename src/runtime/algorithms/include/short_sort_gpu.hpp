// A bitonic sort of a tile of short rows in shared memory. Each row is padded to the tiling's span,
// a power of two. No two entries of a row are equal, so the result is that of a stable sort.

template <class Work, int Rank>
AB_INLINE void sort_short_rows(const RowTiling<Rank>& tiling, const Work& work,
                               const LaunchContext& context) {
  using Short = Entry<KeyOf<Work>, u16>;
  // Apart, since whole entries of 64-bit keys would not fit.
  __shared__ KeyOf<Work> keys[SHORT_SORT];
  __shared__ u16 places[SHORT_SORT];
  if (is_idle(tiling, context)) return;
  const u32 padded = u32(tiling.span), length = u32(tiling.length), bits = __popc(padded - 1);
  for (i64 tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    const i64 first = tile * tiling.width;
    const u32 slots = u32(lesser(tiling.width, tiling.rows.count() - first)) * padded;
    auto index = [&](u32 slot) { return tiling.rows.unravel(first + (slot >> bits)); };
#pragma unroll 4
    for (u32 slot = threadIdx.x; slot < slots; slot += BLOCK) {
      const u32 at = slot & (padded - 1);
      keys[slot] = at < length ? key_of<Work>(row_of(work.source, index(slot)).get(at))
                               : Short::none().key;
      places[slot] = u16(at);
    }
    __syncthreads();
    // Merges sorted runs in pairs. The first step mirrors the second run, so all runs ascend.
    for (u32 run = 1; run < padded; run *= 2) {
      for (u32 distance = run; distance; distance /= 2) {
        for (u32 pair = threadIdx.x; pair < slots / 2; pair += BLOCK) {
          const u32 low = 2 * pair - (pair & (distance - 1));
          const u32 high = low ^ (distance == run ? 2 * run - 1 : distance);
          const Short a = {keys[low], places[low]}, b = {keys[high], places[high]};
          if (b.precedes(a)) {
            keys[low] = b.key, places[low] = b.place;
            keys[high] = a.key, places[high] = a.place;
          }
        }
        __syncthreads();
      }
    }
    for (u32 slot = threadIdx.x; slot < slots; slot += BLOCK) {
      const u32 rank = slot & (padded - 1), place = places[slot];
      if (rank >= length) continue;
      const Index<Rank> row = index(slot);
      results_of(work, row).set(rank, row_of(work.source, row).get(place), place);
    }
    __syncthreads();
  }
}
