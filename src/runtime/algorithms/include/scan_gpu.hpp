// Scans on a GPU. Each of a tile's rows has a team of threads, which takes ITEMS elements a thread
// at a time. Threads past the last row or element repeat it, so that no load is under a branch.

template <int Rank> struct Team {
  u32 size, member;
  i64 row;
  bool active;
  Index<Rank> index;

  AB_INLINE Team(const RowTiling<Rank>& tiling, i64 tile) {
    size = BLOCK / u32(tiling.width), member = threadIdx.x & (size - 1);
    row = tile * tiling.width + threadIdx.x / size;
    active = row < tiling.rows.count();
    row = lesser(row, tiling.rows.count() - 1);
    index = tiling.rows.unravel(row);
  }

  // Where a thread's element `k` is among those that the team holds. Neighbours load neighbours.
  AB_INLINE u32 offset(int k) const { return member + k * size; }

  // How many of the elements from `at` to `end` the team holds.
  AB_INLINE u32 held(i64 at, i64 end) const { return u32(lesser<i64>(end - at, size * ITEMS)); }

  template <class Reducer, class State> AB_INLINE State fold(State state) const {
    state = scan_team<Reducer>(state, size).total;
    __syncthreads();
    return state;
  }

  template <class Reducer, class State> AB_INLINE State fold(const State* states, u32 count) const {
    State state = Reducer::identity();
    for (u32 k = member; k < count; k += size) state = Reducer::fold(state, states[k]);
    return count ? fold<Reducer>(state) : state;
  }
};

template <class Work, int Rank>
AB_INLINE void fold_spans(const RowTiling<Rank>& tiling, const Work& work,
                          const LaunchContext& context) {
  using Reducer = typename Work::Reducer;
  if (is_idle(tiling, context) || !has_totals<Work>(tiling)) return;
  const i64 end = tiling.span_end(blockIdx.y);
  for (i64 tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    const Team<Rank> team(tiling, tile);
    const auto source = row_of(work.source, team.index);
    auto state = Reducer::identity();
    for (i64 at = blockIdx.y * tiling.span; at < end; at += team.size * ITEMS) {
      const u32 held = team.held(at, end);
      typename decltype(source)::Element elements[ITEMS];
#pragma unroll
      for (int k = 0; k < ITEMS; ++k)
        elements[k] = source.get(at + lesser(team.offset(k), held - 1));
#pragma unroll
      for (int k = 0; k < ITEMS; ++k)
        if (team.offset(k) < held) state = Reducer::fold(state, Work::lift(elements[k]));
    }
    state = team.template fold<Reducer>(state);
    if (team.active && team.member == 0) totals_of(tiling, work, team.row)[blockIdx.y] = state;
  }
}

// A gap after each thread's run of states keeps a warp's runs in different banks.
AB_INLINE u32 with_gaps(u32 slot) { return slot + slot / ITEMS; }

// Replaces a team's states, which are in the order of `Team::offset`, by running ones that start
// from `carry`. Returns the last. Through shared memory, each thread scans a run of neighbours.
template <class Reducer, class State, int Rank>
AB_INLINE State scan_held(const Team<Rank>& team, State (&states)[ITEMS], State carry) {
  __shared__ State all[TILE + BLOCK];
  const u32 first = (threadIdx.x - team.member) * ITEMS;
  State* run = all + with_gaps(first + turn_in_team(team.size) * ITEMS);
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) all[with_gaps(first + team.offset(k))] = states[k];
  __syncthreads();
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) states[k] = k ? Reducer::fold(states[k - 1], run[k]) : run[k];
  const Scanned<State> runs = scan_team<Reducer>(states[ITEMS - 1], team.size);
  const State before = Reducer::fold(carry, runs.before);
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) run[k] = Reducer::fold(before, states[k]);
  __syncthreads();
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) states[k] = all[with_gaps(first + team.offset(k))];
  return Reducer::fold(carry, runs.total);
}

template <class Work, int Rank>
AB_INLINE void scan_spans(const RowTiling<Rank>& tiling, const Work& work,
                          const LaunchContext& context) {
  using Reducer = typename Work::Reducer;
  using Output = typename Work::Output;
  using State = typename Reducer::State;
  if (is_idle(tiling, context)) return;
  const i64 end = tiling.span_end(blockIdx.y);
  for (i64 tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    const Team<Rank> team(tiling, tile);
    const auto source = row_of(work.source, team.index);
    const auto target = row_of(work.target, team.index);
    typename decltype(source)::Element elements[ITEMS], next_elements[ITEMS];
    decltype(Output::fetch(work, 0)) fetched[ITEMS], next_fetched[ITEMS];
    // Loads run one step ahead, so that memory is busy while the team waits at its barriers.
    auto load_next = [&](i64 at) {
      if (at >= end) return;
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        const i64 place = at + lesser(team.offset(k), team.held(at, end) - 1);
        next_elements[k] = source.get(place), next_fetched[k] = Output::fetch(work, place);
      }
    };
    load_next(blockIdx.y * tiling.span);
    const State* totals = totals_of(tiling, work, team.row);
    State carry = team.template fold<Reducer>(totals, blockIdx.y), total = carry;
    if constexpr (Output::NEEDS_TOTAL) {
      total = team.template fold<Reducer>(totals, u32(tiling.splits));
      if (blockIdx.y == 0 && threadIdx.x == 0) *work.count.data = total;
    }
    for (i64 at = blockIdx.y * tiling.span; at < end; at += team.size * ITEMS) {
      State states[ITEMS];
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        elements[k] = next_elements[k], fetched[k] = next_fetched[k];
        states[k] = Work::lift(elements[k]);
      }
      load_next(at + team.size * ITEMS);
      // The repeats come after the row's last element, so they reach nothing that is stored.
      carry = scan_held<Reducer>(team, states, carry);
      const u32 stored = team.active ? team.held(at, end) : 0;
#pragma unroll
      for (int k = 0; k < ITEMS; ++k)
        if (team.offset(k) < stored)
          Output::template store<Work>(target, at + team.offset(k), elements[k], fetched[k],
                                       states[k], total);
    }
  }
}
