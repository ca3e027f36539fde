// The best k entries of each row on a GPU. A block takes one span of one row, and the last block to
// finish a row selects among what all of them have left in the workspace.

// Leaves the first k of `entry(0)` to `entry(count - 1)` in `list`, in order. `list` is in shared
// memory, with room after those for one candidate from each thread.
//
// The threads hold TILE entries at a time. In each round, a thread whose best remaining entry beats
// the kth so far adds it to the list, and the list is ranked by counting. After the first tile few
// entries do, so most tiles cost one round or none. Ranking is quadratic, so in the opening round,
// when every entry would qualify, only enough threads offer to set a first bar.
template <class E, class Read> AB_INLINE void keep_best(E* list, u32 k, i64 count, Read entry) {
  constexpr int SHARE = 2;  // slots of the list for each thread
  static_assert(MOST_KEPT <= BLOCK);
  __shared__ u32 listed;
  __syncthreads();
  if (threadIdx.x < k) list[threadIdx.x] = E::none();
  if (threadIdx.x == 0) listed = k;
  E kth = E::none();
  bool held_back = threadIdx.x >= greater<u32>(2 * k, 2 * WARP);
  __syncthreads();
  for (i64 first = 0; first < count; first += TILE) {
    const u32 held = u32(lesser<i64>(count - first, TILE));
    E own[ITEMS];
#pragma unroll
    for (int j = 0; j < ITEMS; ++j)
      own[j] = entry(first + lesser(threadIdx.x + j * BLOCK, held - 1));
#pragma unroll
    for (int j = 0; j < ITEMS; ++j)
      if (threadIdx.x + j * BLOCK >= held) own[j] = E::none();
    for (;;) {
      E best = kth;
#pragma unroll
      for (int j = 0; j < ITEMS; ++j)
        if (own[j].precedes(best)) best = own[j];
      const bool offers = best.precedes(kth) && !held_back;
      held_back = false;
      if (offers) {
        list[atomicAdd(&listed, 1u)] = best;
#pragma unroll
        for (int j = 0; j < ITEMS; ++j)
          if (own[j].place == best.place) own[j] = E::none();
      }
      if (!__syncthreads_or(offers)) break;

      const u32 length = listed;
      E mine[SHARE];
      u32 ranks[SHARE];
#pragma unroll
      for (int j = 0; j < SHARE; ++j) {
        const u32 slot = threadIdx.x + j * BLOCK;
        ranks[j] = k;
        if (slot >= length) continue;
        mine[j] = list[slot], ranks[j] = 0;
#pragma unroll 8
        for (u32 other = 0; other < length; ++other) ranks[j] += list[other].precedes(mine[j]);
      }
      __syncthreads();
      // Every `none` has one rank. The slots after that one held `none` already.
#pragma unroll
      for (int j = 0; j < SHARE; ++j)
        if (ranks[j] < k) list[ranks[j]] = mine[j];
      if (threadIdx.x == 0) listed = k;
      __syncthreads();
      kth = list[k - 1];
    }
  }
}

template <class Work, int Rank>
AB_INLINE void select_best(const RowTiling<Rank>& tiling, const Work& work,
                           const LaunchContext& context) {
  using E = EntryOf<Work>;
  __shared__ E list[MOST_KEPT + BLOCK];
  const u32 k = u32(work.k), splits = u32(tiling.splits);
  if (is_idle(tiling, context) || !k) return;
  const i64 begin = blockIdx.y * tiling.span, end = tiling.span_end(blockIdx.y);
  for (i64 row = blockIdx.x; row < tiling.tiles; row += gridDim.x) {
    const Index<Rank> index = tiling.rows.unravel(row);
    const auto source = row_of(work.source, index);
    keep_best(list, k, end - begin, [&](i64 at) {
      return E{key_of<Work>(source.get(begin + at)), typename Work::Place(begin + at)};
    });
    if (splits > 1) {
      // Every span's best comes first, then every second best, so the first tile sets a high bar.
      E* partials = context.partials<E>() + row * splits * k;
      if (threadIdx.x < k) partials[threadIdx.x * splits + blockIdx.y] = list[threadIdx.x];
      if (!finishes_last(context.counters() + row, splits)) continue;
      keep_best(list, k, splits * k, [&](i64 at) {
        return E{load_uncached(&partials[at].key), load_uncached(&partials[at].place)};
      });
    }
    if (threadIdx.x < k) {
      const i64 place = list[threadIdx.x].place;
      results_of(work, index).set(threadIdx.x, source.get(place), place);
    }
  }
}
