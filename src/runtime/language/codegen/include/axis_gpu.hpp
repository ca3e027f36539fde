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

// Folds contributions `at`, `at + team`, ... for as long as `Count` of them can be loaded at once.
template <int Count, class Work, int Kept, class State>
AB_INLINE void fold_runs(const Work& work, const Index<Kept>& index, i64 base, i64 step, u32 team,
                         i64& at, i64 end, State& state) {
#pragma unroll 1
  for (; at + (Count - 1) * team < end; at += Count * team) {
    i64 offset = base + at * step;
#pragma unroll
    for (u32 k = 0; k < Count; ++k, offset += team * step)
      state = Work::Reducer::fold(state, work.read(offset, at + k * team, index));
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
  const Axes<Folded>& folded = tiling.folded;
  const i64 length = Work::LENGTH ? Work::LENGTH : folded.grid.count();
  const i64 begin = Work::LENGTH ? 0 : blockIdx.y * tiling.span;
  const i64 end = Work::LENGTH ? length : lesser(length, begin + tiling.span);

  for (i64 tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    const i64 result = tile * width + slot;
    const bool active = result < tiling.kept.grid.count();
    const Index<Kept> index = tiling.kept.grid.unravel(result);
    State state = Reducer::identity();
    if (active) {
      const i64 base = offset_of(index, tiling.kept.strides), step = folded.strides[Folded - 1];
      i64 at = begin + member;
      if (Folded == 1 || length == folded.grid.lengths[Folded - 1]) {
        fold_runs<2 * UNROLL>(work, index, base, step, team, at, end, state);
        fold_runs<UNROLL>(work, index, base, step, team, at, end, state);
      }
#pragma unroll 1
      for (; at < end; at += team) {
        i64 offset = base + offset_of(folded.grid.unravel(at), folded.strides);
        state = Reducer::fold(state, work.read(offset, at, index));
      }
    }
    state = fold_team<Reducer>(state, nearest, limit);
    if (splits > 1) {
      State* partials = context.partials<State>() + tile * splits * width + slot;
      if (member == 0) {
        partials[blockIdx.y * width] = state;
        __threadfence();
      }
      __syncthreads();
      if (!arrives_last(context.counters() + tile, splits)) continue;
      state = Reducer::identity();
      for (u32 split = member; split < splits; split += team)
        state = Reducer::fold(state, load_uncached(partials + split * width));
      state = fold_team<Reducer>(state, nearest, limit);
    }
    if (active && member == 0) work.write(offset_of(index, tiling.target_strides), state);
  }
}

}  // namespace anabranch
