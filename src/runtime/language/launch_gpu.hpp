// Runs a launch on a GPU. Blocks hold a multiple of 32 threads, and "warp" means 32 of them.
//
// `Work` is generated: it holds the arguments, and has the `Reducer`, the `item` or `group`
// function to run, and `finish`, which stores the reducers' results.
namespace anabranch {

constexpr int WARP = 32;
constexpr int UNROLL = 4;

AB_INLINE void barrier() { __syncthreads(); }

template <int Size>
AB_INLINE bool any_fault(const Group<Size>& group) { return __syncthreads_or(group.fault(0) != 0); }

template <class T, class Change>
AB_INLINE T atomic_change(T* place, Change change) {
  using Bits = Wrapping<T>;
  Bits old = *reinterpret_cast<volatile Bits*>(place);
  for (;;) {
    Bits expected = old, next = bits_as<Bits>(change(bits_as<T>(old)));
    if (next != expected) old = atomicCAS(reinterpret_cast<Bits*>(place), expected, next);
    if (old == expected) return bits_as<T>(old);
  }
}

template <bool Local, class T>
AB_INLINE T atomic_add(T* place, T value) {
  using Native = typename Either<is_float<T>, T, Wrapping<T>>::Type;
  return T(atomicAdd(reinterpret_cast<Native*>(place), Native(value)));
}

template <bool Local, class T>
AB_INLINE T atomic_min(T* place, T value) {
  if constexpr (is_float<T>) return atomic_change(place, [=](T old) { return np_minimum(old, value); });
  else return atomicMin(place, value);
}

template <bool Local, class T>
AB_INLINE T atomic_max(T* place, T value) {
  if constexpr (is_float<T>) return atomic_change(place, [=](T old) { return np_maximum(old, value); });
  else return atomicMax(place, value);
}

template <class T, int Count>
AB_INLINE void clear(T (&local)[Count]) {
  for (int k = threadIdx.x; k < Count; k += blockDim.x) local[k] = T{};
}

template <class T>
AB_INLINE T shuffled(T value, int distance) {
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

template <class A, class B>
AB_INLINE Pair<A, B> shuffled(Pair<A, B> pair, int distance) {
  return {shuffled(pair.first, distance), shuffled(pair.second, distance)};
}

// Reads what another block wrote, past this multiprocessor's cache.
template <class T>
AB_INLINE T fresh(const T* place) { return *const_cast<const volatile T*>(place); }

template <class A, class B>
AB_INLINE Pair<A, B> fresh(const Pair<A, B>* pair) { return {fresh(&pair->first), fresh(&pair->second)}; }

// Folds the threads of a warp that are `nearest` up to, but not, `limit` apart.
template <class Reducer, class State>
AB_INLINE State fold_warp(State state, int nearest, int limit) {
  for (int distance = limit / 2; distance >= nearest; distance /= 2)
    state = Reducer::fold(state, shuffled(state, distance));
  return state;
}

// Thread 0 gets the result. A barrier must come between two calls.
template <class Reducer, class State>
AB_INLINE State fold_block(State state) {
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

template <class Work, class State>
AB_INLINE void fold_grid(State state, const Work& work, const Context& context) {
  using Reducer = typename Work::Reducer;
  if constexpr (reduces<Reducer>) {
    state = fold_block<Reducer>(state);
    if (gridDim.x > 1) {
      State* partials = context.partials<State>();
      if (threadIdx.x == 0) partials[blockIdx.x] = state;
      if (!arrives_last(context.counters(), gridDim.x)) return;
      state = Reducer::identity();
      for (u32 block = threadIdx.x; block < gridDim.x; block += blockDim.x)
        state = Reducer::fold(state, fresh(partials + block));
      state = fold_block<Reducer>(state);
    }
    if (threadIdx.x == 0) work.finish(state);
  }
}

// A warp takes `share` runs of 32 consecutive items at a time, and each thread folds its own in
// order. Which loop runs them depends on the body; the order does not.
template <class Work, int Rank>
AB_INLINE void launch_items(const Space<Rank>& space, const Work& work, const Context& context) {
  if (context.halted(blockIdx.x == 0 && threadIdx.x == 0)) return;
  constexpr int LAST = Rank - 1;
  const i64 items = space.grid.count();
  const u32 share = u32(space.share), lane = threadIdx.x % WARP;
  const i64 stride = i64(gridDim.x) * (blockDim.x * share);
  auto state = Work::Reducer::identity();
  u32 worst = 0;
  i64 first = i64(blockIdx.x) * (blockDim.x * share) + (threadIdx.x - lane) * share;
  for (; first < items; first += stride) {
    if (Work::LIGHT && share == UNROLL) {
      Index<Rank> index = space.grid.unravel(first);
      if (space.holds(index, WARP * UNROLL)) {
        index.along[LAST] += lane;
#pragma unroll
        for (int k = 0; k < UNROLL; ++k, index.along[LAST] += WARP) {
          u32 fault = 0;
          work.template item<true>(index, first + lane + k * WARP, fault, state);
          worst = greater(worst, fault);
        }
        continue;
      }
    }
    const i64 end = lesser(items, first + WARP * share);
#pragma unroll 1
    for (i64 flat = first + lane; flat < end; flat += WARP) {
      Index<Rank> index = space.grid.unravel(flat), leader = index;
      // A warp that meets the end of the interior's rows runs one path, not both in turn.
      bool trimmed = space.high[LAST] - space.low[LAST] < space.grid.lengths[LAST];
      leader.along[LAST] -= trimmed ? lane : 0;
      u32 fault = 0;
      if (space.holds(leader, trimmed ? WARP : 1)) work.template item<true>(index, flat, fault, state);
      else work.template item<false>(index, flat, fault, state);
      worst = greater(worst, fault);
    }
  }
  context.report(worst);
  fold_grid(state, work, context);
}

template <int Size, class Work>
AB_INLINE void launch_groups(const Space<1>& space, const Work& work, const Context& context) {
  if (context.halted(blockIdx.x == 0 && threadIdx.x == 0)) return;
  const i64 items = space.grid.count();
  auto state = Work::Reducer::identity();
  for (i64 rank = blockIdx.x; rank * Size < items; rank += gridDim.x) {
    if (rank != blockIdx.x) __syncthreads();  // the last group's local memory is reused
    u32 fault = 0;
    work.group(Group<Size>{rank, threadIdx.x, rank * Size + threadIdx.x < items, &fault}, state);
    context.report(fault);
  }
  fold_grid(state, work, context);
}

}  // namespace anabranch
