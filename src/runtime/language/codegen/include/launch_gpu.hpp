// Runs a launch on a GPU. Blocks hold a multiple of 32 threads, and "warp" means 32 of them.
//
// `Work` is generated: it holds the arguments, and has the `Reducer`, the `item` or `group`
// function to run, and `finish`, which stores the reducers' results.
namespace anabranch {

constexpr int WARP = 32;
constexpr int UNROLL = 4;

AB_INLINE void barrier() { __syncthreads(); }

template <int Size> AB_INLINE bool any_failure(const Group<Size>& group) {
  return __syncthreads_or(group.failure(0) != 0);
}

template <class T, int Count> AB_INLINE void clear(T (&local)[Count]) {
  for (int k = threadIdx.x; k < Count; k += blockDim.x) local[k] = T{};
}

template <class T> AB_INLINE T shuffled(T value, int distance) {
  if constexpr (sizeof(T) == 8) {
    u64 bits = bits_as<u64>(value);
    u64 low = shuffle_down(u32(bits), distance), high = shuffle_down(u32(bits >> 32), distance);
    return bits_as<T>(high << 32 | low);
  } else if constexpr (is_float<T>) {
    return bits_as<T>(shuffle_down(bits_as<u32>(value), distance));
  } else {
    return T(shuffle_down(u32(value), distance));
  }
}

template <class A, class B> AB_INLINE Pair<A, B> shuffled(Pair<A, B> pair, int distance) {
  return {shuffled(pair.first, distance), shuffled(pair.second, distance)};
}

// Reads what another block wrote, past this multiprocessor's cache.
template <class T> AB_INLINE T load_uncached(const T* place) {
  return *const_cast<const volatile T*>(place);
}

template <class A, class B> AB_INLINE Pair<A, B> load_uncached(const Pair<A, B>* pair) {
  return {load_uncached(&pair->first), load_uncached(&pair->second)};
}

// Folds the states of a warp's threads whose distance is at least `nearest` and below `limit`.
template <class Reducer, class State>
AB_INLINE State fold_warp(State state, int nearest, int limit) {
  for (int distance = limit / 2; distance >= nearest; distance /= 2)
    state = Reducer::fold(state, shuffled(state, distance));
  return state;
}

// Thread 0 gets the result. A barrier must come between two calls.
template <class Reducer, class State> AB_INLINE State fold_block(State state) {
  __shared__ State warps[WARP];
  state = fold_warp<Reducer>(state, 1, WARP);
  if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = state;
  __syncthreads();
  if (threadIdx.x >= WARP) return state;
  state = threadIdx.x < blockDim.x / WARP ? warps[threadIdx.x] : Reducer::identity();
  return fold_warp<Reducer>(state, 1, WARP);
}

// Whether this is the last of `blocks` to arrive; if so it sees what thread 0 of each has written.
// The counter wraps to zero, ready for the next launch.
AB_INLINE bool arrives_last(u32* counter, u32 blocks) {
  __shared__ bool last;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(counter, blocks - 1) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  return last;
}

// Gives true in the one thread that may run the launch's tails. With reducers that is the thread
// which has stored their results, after every item. Otherwise it is the first of the last block.
template <class Work, class State>
AB_INLINE bool fold_grid(State state, const Work& work, const LaunchContext& context) {
  using Reducer = typename Work::Reducer;
  if constexpr (reduces<Reducer>) {
    state = fold_block<Reducer>(state);
    if (gridDim.x > 1) {
      State* partials = context.partials<State>();
      if (threadIdx.x == 0) partials[blockIdx.x] = state;
      if (!arrives_last(context.counters(), gridDim.x)) return false;
      state = Reducer::identity();
      for (u32 block = threadIdx.x; block < gridDim.x; block += blockDim.x)
        state = Reducer::fold(state, load_uncached(partials + block));
      state = fold_block<Reducer>(state);
    }
    if (threadIdx.x == 0) work.finish(state);
    return threadIdx.x == 0;
  } else {
    return threadIdx.x == 0 && blockIdx.x == gridDim.x - 1;
  }
}

template <Variant Which, class Work, int Rank, class State>
AB_INLINE u32 run_item(const Work& work, const Index<Rank>& index, i64 flat, State& state) {
  u32 failure = 0;
  work.template item<Which>(index, flat, failure, state);
  return failure;
}

// A warp takes `grain` runs of 32 items, starting at `first`, and this runs one thread's item of
// each. The three loops differ in speed only: all take the items in the same order.
template <class Work, int Rank, bool Fixed, class Count, class State>
AB_INLINE u32 run_grain(const IndexSpace<Rank, Fixed>& space, const Work& work, Count first,
                        State& state) {
  const Count items = space.grid.count(), own = first + threadIdx.x % WARP;
  const bool unchecked = space.flags & ALL_UNCHECKED;
  u32 worst = 0;
  if (Work::SMALL && space.grain == UNROLL) {
    Index<Rank> index = space.grid.unravel(first);
    if (space.in_interior(index, WARP * UNROLL)) {
      index.along[Rank - 1] += threadIdx.x % WARP;
#pragma unroll
      for (int k = 0; k < UNROLL; ++k, index.along[Rank - 1] += WARP)
        worst = greater(worst, run_item<INTERIOR>(work, index, own + k * WARP, state));
      return worst;
    }
    if (Rank > 1 && unchecked && first + WARP * UNROLL <= items && space.grid.is_short()) {
#pragma unroll
      for (u32 k = 0, flat = u32(own); k < UNROLL; ++k, flat += WARP)
        worst =
            greater(worst, run_item<UNCHECKED>(work, space.grid.unravel_in(flat), flat, state));
      return worst;
    }
  }
  const Count end = lesser(items, first + WARP * Count(space.grain));
#pragma unroll 1
  for (Count flat = own; flat < end; flat += WARP) {
    Index<Rank> index = space.grid.unravel(flat);
    const bool interior = Work::HAS_BOUNDARY && space.in_interior(index);
    worst = greater(worst, unchecked  ? run_item<UNCHECKED>(work, index, flat, state)
                           : interior ? run_item<INTERIOR>(work, index, flat, state)
                                      : run_item<CHECKED>(work, index, flat, state));
  }
  return worst;
}

template <class Work, int Rank, bool Fixed>
AB_INLINE bool launch_items(const IndexSpace<Rank, Fixed>& space, const Work& work,
                            const LaunchContext& context) {
  using Count = typename IndexSpace<Rank, Fixed>::Count;
  const bool leader = blockIdx.x == 0 && threadIdx.x == 0;
  if (context.halted(leader)) return leader;
  const Count items = space.grid.count();
  auto state = Work::Reducer::identity();
  u32 worst = 0;
  if (Work::SMALL && space.flags & THREAD_PER_ITEM) {
    // In a small launch of a small body, finding the item would otherwise be most of the work.
    const u32 flat = blockIdx.x * blockDim.x + threadIdx.x;
    if (flat < u32(items))
      worst = run_item<UNCHECKED>(work, space.grid.unravel_in(flat), flat, state);
  } else {
    const u32 grain = u32(space.grain), tile = blockDim.x * grain;
    Count first = Count(blockIdx.x) * tile + threadIdx.x / WARP * WARP * grain;
    for (; first < items; first += Count(gridDim.x) * tile)
      worst = greater(worst, run_grain(space, work, first, state));
  }
  context.report(worst);
  return fold_grid(state, work, context);
}

template <int Size, class Work>
AB_INLINE void launch_groups(const IndexSpace<1>& space, const Work& work, const LaunchContext& context) {
  if (context.halted(blockIdx.x == 0 && threadIdx.x == 0)) return;
  const i64 items = space.grid.count();
  auto state = Work::Reducer::identity();
  for (i64 rank = blockIdx.x; rank * Size < items; rank += gridDim.x) {
    if (rank != blockIdx.x) __syncthreads();  // the last group's local memory is reused
    u32 failure = 0;
    work.group(Group<Size>{rank, threadIdx.x, rank * Size + threadIdx.x < items, &failure}, state);
    context.report(failure);
  }
  fold_grid(state, work, context);
}

}  // namespace anabranch
