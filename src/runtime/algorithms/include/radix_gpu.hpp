// One pass of a radix sort on a GPU. A block takes one span of one row, and has a thread for each
// digit. The `origins` of the source's elements are their indices before the first pass.

static_assert(BLOCK == DIGITS);
constexpr u32 GROUP = 32;  // spans whose counts are summed, so that no block has to read them all
constexpr int WARPS = BLOCK / WARP;

// One digit's counts in one row: for each span, and then for each group of spans.
template <class Count> struct DigitCounts {
  Count* first;
  u32 splits, groups;

  template <int Rank>
  AB_INLINE DigitCounts(Count* table, const RowTiling<Rank>& tiling, i64 row, u32 digit) {
    splits = u32(tiling.splits), groups = (splits + GROUP - 1) / GROUP;
    first = table + row * (splits + groups) * DIGITS + digit;
  }

  AB_INLINE Count& of_span(u32 split) const { return first[split * DIGITS]; }
  AB_INLINE Count& of_group(u32 group) const { return of_span(splits + group); }
};

template <class Work, int Rank>
AB_INLINE void count_digits(const RowTiling<Rank>& tiling, const Work& work,
                            const LaunchContext& context) {
  using Place = typename Work::Place;
  __shared__ Place seen[DIGITS];
  if (is_idle(tiling, context)) return;
  const i64 end = tiling.span_end(blockIdx.y);
  for (i64 row = blockIdx.x; row < tiling.tiles; row += gridDim.x) {
    const auto source = row_of(work.source, tiling.rows.unravel(row));
    seen[threadIdx.x] = 0;
    __syncthreads();
    for (i64 at = blockIdx.y * tiling.span + threadIdx.x; at < end; at += TILE) {
      typename Work::Element elements[ITEMS];
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) elements[k] = source.get(lesser(at + k * BLOCK, end - 1));
#pragma unroll
      for (int k = 0; k < ITEMS; ++k)
        if (at + k * BLOCK < end) atomicAdd(seen + digit_of(work, elements[k]), Place(1));
    }
    __syncthreads();
    const DigitCounts<Place> counts(work.counts.data, tiling, row, threadIdx.x);
    counts.of_span(blockIdx.y) = seen[threadIdx.x];
    const u32 group = blockIdx.y / GROUP, members = lesser(counts.splits - group * GROUP, GROUP);
    if (members > 1 && !finishes_last(context.counters() + row * counts.groups + group, members))
      continue;
    Place sum = 0;
#pragma unroll 8
    for (u32 k = 0; k < members; ++k) sum += load_uncached(&counts.of_span(group * GROUP + k));
    counts.of_group(group) = sum;
  }
}

// Where the first element of this block's span that has `digit` goes.
template <class Work, int Rank>
AB_INLINE auto first_rank(const RowTiling<Rank>& tiling, const Work& work, i64 row, u32 digit) {
  using Place = typename Work::Place;
  const DigitCounts<const Place> counts(work.counts.data, tiling, row, digit);
  const u32 group = blockIdx.y / GROUP;
  Place earlier = 0, all = 0;
#pragma unroll 8
  for (u32 k = 0; k < counts.groups; ++k) {
    const Place count = counts.of_group(k);
    all += count, earlier += k < group ? count : 0;
  }
#pragma unroll 8
  for (u32 split = group * GROUP; split < blockIdx.y; ++split) earlier += counts.of_span(split);
  return scan_team<Sum<Place>>(all, BLOCK).before + earlier;
}

// A block orders TILE elements at a time by digit in shared memory, so that neighbouring threads
// then write to neighbouring places. Each warp holds a run of them, and ranks them 32 at a time.
template <class Work, int Rank>
AB_INLINE void move_by_digit(const RowTiling<Rank>& tiling, const Work& work,
                             const LaunchContext& context) {
  using Place = typename Work::Place;
  using Element = typename Work::Element;
  constexpr bool HAS_PLACES = !is_absent<decltype(work.places)>;
  __shared__ u32 lanes_with[WARPS][DIGITS];  // a bit for each lane whose element has the digit
  __shared__ u16 slots[WARPS][DIGITS];       // a warp's count of the digit, and then its first slot
  __shared__ Place slot_to_rank[DIGITS];
  __shared__ Element ordered[TILE];
  __shared__ Place ordered_origins[HAS_PLACES ? TILE : 1];
  if (is_idle(tiling, context)) return;
  const u32 own_digit = turn_in_team(BLOCK), warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const u32 own_first = warp * WARP * ITEMS + lane;
  const i64 end = tiling.span_end(blockIdx.y);
  for (int k = 0; k < WARPS; ++k) lanes_with[k][own_digit] = slots[k][own_digit] = 0;

  for (i64 row = blockIdx.x; row < tiling.tiles; row += gridDim.x) {
    const Index<Rank> index = tiling.rows.unravel(row);
    const auto source = row_of(work.source, index);
    const auto origins = row_of(work.origins, index);
    const auto results = results_of(work, index);
    Place next_rank = first_rank(tiling, work, row, own_digit);
    __syncthreads();
    for (i64 at = blockIdx.y * tiling.span; at < end; at += TILE) {
      const u32 held = u32(lesser<i64>(end - at, TILE));
      Element elements[ITEMS];
      Place places[ITEMS];
      u32 ranks[ITEMS];  // among the warp's elements with the same digit
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        const i64 place = at + lesser(own_first + k * WARP, held - 1);
        elements[k] = source.get(place), places[k] = Place(origins.get(place));
      }
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        const bool real = own_first + k * WARP < held;
        const u32 digit = digit_of(work, elements[k]);
        if (real) atomicOr(&lanes_with[warp][digit], 1u << lane);
        __syncthreads();
        const u32 peers = lanes_with[warp][digit];
        ranks[k] = slots[warp][digit] + __popc(peers & ((1u << lane) - 1));
        __syncthreads();
        if (peers >> lane == 1) lanes_with[warp][digit] = 0, slots[warp][digit] = u16(ranks[k] + 1);
        __syncthreads();
      }

      Place count = 0;
      for (int k = 0; k < WARPS; ++k) count += slots[k][own_digit];
      Place slot = scan_team<Sum<Place>>(count, BLOCK).before;
      slot_to_rank[own_digit] = next_rank - slot, next_rank += count;
      for (int k = 0; k < WARPS; ++k) {
        const u32 in_warp = slots[k][own_digit];
        slots[k][own_digit] = u16(slot), slot += in_warp;
      }
      __syncthreads();
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        if (own_first + k * WARP >= held) continue;
        const u32 to = slots[warp][digit_of(work, elements[k])] + ranks[k];
        ordered[to] = elements[k];
        if constexpr (HAS_PLACES) ordered_origins[to] = places[k];
      }
      __syncthreads();
      for (int k = 0; k < WARPS; ++k) slots[k][own_digit] = 0;
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        const u32 from = threadIdx.x + k * BLOCK;
        if (from >= held) continue;
        const Place rank = slot_to_rank[digit_of(work, ordered[from])] + from;
        results.set(rank, ordered[from], HAS_PLACES ? ordered_origins[from] : 0);
      }
    }
  }
}
