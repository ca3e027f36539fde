// What the algorithms share on a GPU. A block's x picks its first tile, and its y its span.

constexpr int BLOCK = 256;
constexpr int ITEMS = 8;  // the elements that a thread holds at a time
constexpr int TILE = BLOCK * ITEMS;

// Whether the launch has nothing to do, since earlier work has failed or there are no rows.
template <int Rank>
AB_INLINE bool is_idle(const RowTiling<Rank>& tiling, const LaunchContext& context) {
  const bool leader = blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0;
  return context.halted(leader) || !tiling.rows.count();
}

// A team is a power of two of neighbouring threads. `scan_team` takes them last first, because the
// one shuffle that every back end has brings a value down from a later thread.
AB_INLINE u32 turn_in_team(u32 team) { return ~threadIdx.x & (team - 1); }

template <class State> struct Scanned {
  State before, total;
};

// Folds the states of the threads whose turn is before this one's, and those of the whole team.
// All the block's threads call it, and a barrier must come between two calls.
template <class Reducer, class State> AB_INLINE Scanned<State> scan_team(State state, u32 team) {
  __shared__ State running[BLOCK];
  const u32 in_warp = lesser<u32>(team, WARP), turn = turn_in_team(in_warp);
  for (u32 distance = 1; distance < in_warp; distance *= 2) {
    const State earlier = shuffled(state, distance);
    if (turn >= distance) state = Reducer::fold(earlier, state);
  }
  running[threadIdx.x] = state;
  __syncthreads();
  Scanned<State> result = {Reducer::identity(), Reducer::identity()};
  const int first = threadIdx.x & ~(team - 1);
  for (int head = first + team - in_warp; head >= first; head -= WARP) {
    result.total = Reducer::fold(result.total, running[head]);
    if (head > int(threadIdx.x)) result.before = result.total;
  }
  if (turn) result.before = Reducer::fold(result.before, running[threadIdx.x + 1]);
  return result;
}

// As `arrives_last`, and the last block also sees what every thread of the others has written.
AB_INLINE bool finishes_last(u32* counter, u32 blocks) {
  __threadfence();
  __syncthreads();
  return arrives_last(counter, blocks);
}
