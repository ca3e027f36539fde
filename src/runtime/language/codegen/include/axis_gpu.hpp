// Reductions along axes on a GPU. A block takes one split of one tile at a time, and the last
// block to finish a tile folds its splits.
namespace anabranch {

constexpr int AXIS_BLOCK = 256;

// As `fold_warp`, across a whole block. The first thread of each team gets the result.
template <class Reducer, class State>
AB_INLINE State fold_team(State state, int nearest, int limit) {
  __shared__ State states[AXIS_BLOCK];
  for (; limit > greater(nearest, WARP); limit /= 2) {
    __syncthreads();
    states[threadIdx.x] = state;
    __syncthreads();
    if (!(threadIdx.x & limit / 2)) state = Reducer::fold(state, states[threadIdx.x + limit / 2]);
  }
  return fold_warp<Reducer>(state, nearest, limit);
}

// One of the results that a thread works on.
template <class State, int Kept> struct Held {
  i64 number;
  bool exists;  // if not, it repeats the thread's first result, and is thrown away
  Index<Kept> index;
  State state;
};

// Folds contribution `at`, which lies `offset` along the folded axes, into each held result.
template <class Work, class T, class H>
AB_INLINE void fold_step(const Work& work, const T& tiling, H (&held)[Work::HELD], i64 offset, i64 at) {
#pragma unroll
  for (H& each : held) {
    const auto next = work.read(offset_of(each.index, tiling.kept.strides) + offset, at, each.index);
    each.state = InOrder<typename Work::Reducer>::fold(each.state, next);
  }
}

// Folds contributions `at`, `at + team`, ... for as long as `Count` of them can be loaded at once.
template <int Count, class Work, class T, class H>
AB_INLINE void fold_runs(const Work& work, const T& tiling, H (&held)[Work::HELD], i64 step, u32 team,
                         i64& at, i64 end) {
#pragma unroll 1
  for (; at + (Count - 1) * team < end; at += Count * team) {
    i64 offset = at * step;
#pragma unroll
    for (u32 k = 0; k < Count; ++k, offset += team * step)
      fold_step(work, tiling, held, offset, at + k * team);
  }
}

// Folds one thread's share of a split: contributions `at`, `at + team`, ... before `end`.
template <class Work, int Kept, int Folded, class H>
AB_INLINE void fold_share(const Work& work, const Tiling<Kept, Folded>& tiling, H (&held)[Work::HELD],
                          u32 team, i64 at, i64 end) {
  const Axes<Folded>& folded = tiling.folded;
#pragma unroll
  for (H& each : held) each.state = InOrder<typename Work::Reducer>::start(at);
  if (Folded == 1 || folded.grid.count() == folded.grid.lengths[Folded - 1]) {
    const i64 step = folded.strides[Folded - 1];
    if constexpr (Work::RUN > UNROLL) fold_runs<Work::RUN>(work, tiling, held, step, team, at, end);
    if constexpr (Work::RUN > 1)
      fold_runs<(Work::RUN < UNROLL ? Work::RUN : UNROLL)>(work, tiling, held, step, team, at, end);
  }
#pragma unroll 1
  for (; at < end; at += team)
    fold_step(work, tiling, held, offset_of(folded.grid.unravel(at), folded.strides), at);
}

// Folds splits `split`, `split + team`, ... for as long as `Count` of them can be loaded at once.
// Splits are made only of few results, so these offsets fit in 32 bits.
template <int Count, class Reducer, class State, class H, int Holding>
AB_INLINE void fold_splits(const State* partials, u32 results, H (&held)[Holding], u32 team,
                           u32& split, u32 splits) {
#pragma unroll 1
  for (; split + (Count - 1) * team < splits; split += Count * team) {
    State loaded[Count * Holding];
#pragma unroll
    for (u32 k = 0; k < Count * Holding; ++k) {
      const u32 offset = (split + k / Holding * team) * results + u32(held[k % Holding].number);
      loaded[k] = load_uncached(partials + offset);
    }
#pragma unroll
    for (u32 k = 0; k < Count * Holding; ++k)
      held[k % Holding].state = Reducer::fold(held[k % Holding].state, loaded[k]);
  }
}

template <class Work, int Kept, int Folded>
AB_INLINE void launch_axes(const Tiling<Kept, Folded>& tiling, const Work& work,
                           const LaunchContext& context) {
  using Reducer = typename Work::Reducer;
  using State = typename Reducer::State;
  if (context.halted(blockIdx.x == 0 && threadIdx.x == 0)) return;
  // A team of threads shares each result. Neighbouring threads read neighbouring elements.
  const u32 width = Work::WIDTH ? Work::WIDTH : u32(tiling.width), team = AXIS_BLOCK / width;
  const u32 splits = Work::LENGTH ? 1 : u32(tiling.splits);
  const bool across = !Work::WIDTH && tiling.across;
  const u32 slot = across ? threadIdx.x & (width - 1) : threadIdx.x * width / AXIS_BLOCK;
  const u32 member = across ? threadIdx.x * team / AXIS_BLOCK : threadIdx.x & (team - 1);
  const int nearest = across ? width : 1, limit = nearest * team;
  const i64 results = tiling.kept.grid.count();
  const i64 length = Work::LENGTH ? Work::LENGTH : tiling.folded.grid.count();
  const i64 begin = Work::LENGTH ? 0 : blockIdx.y * tiling.span;
  const i64 end = Work::LENGTH ? length : lesser(length, begin + tiling.span);

  // A tile has `HELD` results for each of its `width` teams.
  for (i64 tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    const i64 first = tile * width * Work::HELD + (across ? slot : slot * Work::HELD);
    const bool active = first < results;
    Held<State, Kept> held[Work::HELD];
#pragma unroll
    for (u32 k = 0; k < Work::HELD; ++k) {
      const i64 wanted = first + (across ? k * width : k);
      const i64 number = wanted < results ? wanted : first;
      held[k] = {number, wanted < results, tiling.kept.grid.unravel(number), Reducer::identity()};
    }
    if (active && begin + member < end) fold_share(work, tiling, held, team, begin + member, end);
    if constexpr (reduces<Reducer>) {
#pragma unroll
      for (auto& each : held) each.state = fold_team<Reducer>(each.state, nearest, limit);
      if (splits > 1) {
        State* partials = context.partials<State>();
        if (member == 0) {
#pragma unroll
          for (auto& each : held)
            if (each.exists) partials[blockIdx.y * results + each.number] = each.state;
          __threadfence();
        }
        __syncthreads();
        if (!arrives_last(context.counters() + tile, splits)) continue;
#pragma unroll
        for (auto& each : held) each.state = Reducer::identity();
        if (u32 split = member; active) {
          constexpr int COUNT = sizeof(State) <= 8 ? 8 : 64 / sizeof(State);  // that fit in registers
          if constexpr (COUNT > 1)
            fold_splits<COUNT, Reducer>(partials, u32(results), held, team, split, splits);
          fold_splits<1, Reducer>(partials, u32(results), held, team, split, splits);
        }
#pragma unroll
        for (auto& each : held) each.state = fold_team<Reducer>(each.state, nearest, limit);
      }
#pragma unroll
      for (auto& each : held)
        if (each.exists && member == 0)
          work.write(offset_of(each.index, tiling.target_strides), each.state);
    }
  }
}

}  // namespace anabranch
