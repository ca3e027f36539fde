// Reductions along axes on the host. A chunk is one split of one tile, and the call that completes
// the launch folds the splits.
namespace anabranch {

#define AB_UNROLLED _Pragma("GCC unroll 32")

constexpr i64 AXIS_WIDTH = 1024;
constexpr i64 ROW_LANES = 32, ROWS = 64;

template <class Work, int Kept>
AB_INLINE void prefetch_ahead(const Work& work, i64 offset, i64 at, Index<Kept> index, i64 count) {
  work.each_stream(offset, at, index, [&](auto* first) AB_LAMBDA { prefetch_after(first, count); });
}

// The index that is `steps` further along its line, and `lines` lines on.
template <int Rank> AB_INLINE Index<Rank> further(Index<Rank> index, i64 steps, i64 lines = 0) {
  index.along[Rank - 1] += steps;
  if constexpr (Rank > 1) index.along[Rank - 2] += lines;
  return index;
}

// Calls `line(first, index, offset, count)` for each piece of a range that lies along the last axis.
template <int Rank, class Line>
AB_INLINE void for_lines(const Axes<Rank>& axes, i64 begin, i64 end, Line line) {
  if constexpr (Rank == 1) return line(begin, Index<1>{begin}, begin * axes.strides[0], end - begin);
  for (i64 count; begin < end; begin += count) {
    Index<Rank> index = axes.grid.unravel(begin);
    count = lesser(end - begin, axes.grid.lengths[Rank - 1] - index.along[Rank - 1]);
    line(begin, index, offset_of(index, axes.strides), count);
  }
}

// Four rows at once keep more loads in flight, but two-word states would not vectorise.
template <class State> AB_INLINE bool folds_fours(i64 kept_step) {
  return sizeof(State) <= 8 && kept_step == 1;
}

template <int Depth, class Reducer, class Read> AB_INLINE auto fold_group(Read read, i64 at) {
  if constexpr (Depth == 1) return read(at);
  else
    return Reducer::fold(Reducer::fold(read(at), read(at + 1)),
                         Reducer::fold(read(at + 2), read(at + 3)));
}

// Folds 1 or 4 contributions, `pace` apart, into each of `width` results that lie `step` apart.
template <int Depth, class Work, class L, int Kept>
AB_INLINE void fold_across(L& tile, i64 slot, i64 width, const Work& work, const Index<Kept>& index,
                           i64 offset, i64 step, i64 pace, i64 at) {
  using Reducer = typename Work::Reducer;
  if (pace == width) prefetch_ahead(work, offset, at, index, Depth * width);
  for (i64 k = 0; k < width; ++k) {
    auto read = [&](i64 row) AB_LAMBDA {
      return work.read(offset + k * step + row * pace, at + row, further(index, k));
    };
    const auto group = fold_group<Depth, Reducer>(read, 0);
    tile.set(slot + k, Reducer::fold(tile.get(slot + k), group));
  }
}

// Folds `count` contributions, `step` apart, into the lanes of one result.
template <class Work, class L, int Kept>
AB_INLINE void fold_along(L& lanes, const Work& work, const Index<Kept>& index, i64 offset,
                          i64 step, i64 at, i64 count) {
  using Reducer = typename Work::Reducer;
  auto fold = [&](i64 lane, i64 k, i64 stride) AB_LAMBDA {
    return Reducer::fold(lanes.get(lane), work.read(offset + k * stride, at + k, index));
  };
  if (step != 1 || count < ROW_LANES) {
    for (i64 k = 0; k < count; k += ROW_LANES)
      for (i64 lane = 0; lane < lesser(count - k, ROW_LANES); ++lane)
        lanes.set(lane, fold(lane, k + lane, step));
    return;
  }
  prefetch_ahead(work, offset, at, index, ROW_LANES);
  AB_VECTOR
  for (i64 lane = 0; lane < ROW_LANES; ++lane) lanes.set(lane, fold(lane, lane, 1));
  i64 k = ROW_LANES;
  for (; AB_MANY_PASSES(k + ROW_LANES <= count); k += ROW_LANES) {
    prefetch_ahead(work, offset + k, at + k, index, ROW_LANES);
    AB_VECTOR
    for (i64 lane = 0; lane < ROW_LANES; ++lane) {
      const auto next = work.read(offset + k + lane, at + k + lane, index);
      lanes.set(lane, InOrder<Reducer>::fold(lanes.get(lane), next));
    }
  }
  // For the tail, load the last full vector and ignore the lanes that were already folded.
  if (const i32 seen = k + ROW_LANES - count; seen < ROW_LANES) {
    AB_VECTOR
    for (i32 lane = Work::IN_PLACE ? seen : 0; lane < ROW_LANES; ++lane) {
      auto state = fold(lane, count - ROW_LANES + lane, 1);
      if (lane >= seen) lanes.set(lane, state);
    }
  }
}

// Folds neighbours in pairs. Doing so for many results at once keeps vectors full to the end.
template <class Reducer, class From, class To>
AB_INLINE void fold_pairs(const From& from, To& to, i64 slot, i64 count) {
  AB_VECTOR
  for (i64 k = 0; k < count; ++k)
    to.set(slot + k, Reducer::fold(from.get(2 * k), from.get(2 * k + 1)));
}

// Stores the `width` results from `index` on, whose states start at `slot`.
template <class Work, int Kept, int Folded, class L>
AB_INLINE void write_line(const Tiling<Kept, Folded>& tiling, const Work& work,
                          const Index<Kept>& index, const L& states, i64 slot, i64 width) {
  const i64 offset = offset_of(index, tiling.target_strides), step = tiling.target_strides[Kept - 1];
  if (step == 1) {
    for (i64 k = 0; k < width; ++k) work.write(offset + k, states.get(slot + k));
    return;
  }
  AB_SCALAR
  for (i64 k = 0; k < width; ++k) work.write(offset + k * step, states.get(slot + k));
}

// Finishes `width` results in each of `Lines` lines, in the order of repeated `fold_across`.
template <int Depth, int Lines, class Work, int Kept>
AB_INLINE void fold_short(const Tiling<Kept, 1>& tiling, const Work& work, const Index<Kept>& first,
                          i64 width) {
  using Reducer = typename Work::Reducer;
  constexpr int GROUPED = Work::LENGTH / Depth * Depth, PIECE = AXIS_WIDTH / Lines;
  Lanes<typename Reducer::State, AXIS_WIDTH> states;
  for (i64 done = 0; done < width; done += PIECE) {
    const i64 count = lesser<i64>(width - done, PIECE);
    AB_VECTOR
    for (i64 k = 0; k < count; ++k) {
      AB_UNROLLED
      for (int line = 0; line < Lines; ++line) {
        const Index<Kept> index = further(first, done + k, line);
        auto read = [&](i64 at) AB_LAMBDA { return work.read(0, at, index); };
        auto state = Reducer::identity();
        AB_UNROLLED
        for (int at = 0; at < GROUPED; at += Depth)
          state = Reducer::fold(state, fold_group<Depth, Reducer>(read, at));
        AB_UNROLLED
        for (int at = GROUPED; at < Work::LENGTH; ++at) state = Reducer::fold(state, read(at));
        states.set(line * PIECE + k, state);
      }
    }
    for (int line = 0; line < Lines; ++line)
      write_line(tiling, work, further(first, done, line), states, line * PIECE, count);
  }
}

// For an axis of a short, fixed `LENGTH`. The states stay in registers, and the compiler loads
// whole rows and transposes them. `LINES` neighbouring lines of results share that work: the first
// does them all, whichever tiles they lie in.
template <class Work, int Kept>
AB_INLINE int launch_short(u64* cursor, const Tiling<Kept, 1>& tiling, const Work& work,
                           const LaunchContext& context) {
  const Axes<Kept>& kept = tiling.kept;
  auto line = [&](i64, Index<Kept> index, i64, i64 width) AB_LAMBDA {
    if constexpr (Work::LINES > 1) {
      const i64 number = index.along[Kept - 2], place = number % Work::LINES;
      if (number - place + Work::LINES <= kept.grid.lengths[Kept - 2]) {
        if (!place) fold_short<1, Work::LINES>(tiling, work, index, width);
        return;
      }
    }
    if constexpr (!Work::IN_ROWS && Work::LENGTH >= 4) {
      if (folds_fours<typename Work::Reducer::State>(kept.strides[Kept - 1]))
        return fold_short<4, 1>(tiling, work, index, width);
    }
    fold_short<1, 1>(tiling, work, index, width);
  };
  auto chunk = [&](i64 tile) AB_LAMBDA {
    for_lines(kept, tile * tiling.width, lesser(kept.grid.count(), (tile + 1) * tiling.width), line);
  };
  return run_chunks(cursor, tiling.tiles, context, chunk, [] {});
}

template <class Work, int Kept, int Folded>
AB_INLINE int launch_tiles(u64* cursor, const Tiling<Kept, Folded>& tiling, const Work& work,
                           const LaunchContext& context) {
  using Reducer = typename Work::Reducer;
  using State = typename Reducer::State;
  const Axes<Kept>& kept = tiling.kept;
  const Axes<Folded>& folded = tiling.folded;
  const i64 results = kept.grid.count(), splits = tiling.splits;
  const i64 kept_step = kept.strides[Kept - 1], folded_step = folded.strides[Folded - 1];
  State* partials = context.partials<State>();
  auto write = [&](i64 result, State state) AB_LAMBDA {
    work.write(offset_of(kept.grid.unravel(result), tiling.target_strides), state);
  };

  auto chunk = [&](i64 number) AB_LAMBDA {
    const i64 split = number % splits, first = number / splits * tiling.width;
    const i64 last = lesser(results, first + tiling.width), begin = split * tiling.span;
    const i64 end = lesser(folded.grid.count(), begin + tiling.span);
    Lanes<State, AXIS_WIDTH> tile;
    auto across = [&](i64 result, Index<Kept> index, i64 base, i64 width) AB_LAMBDA {
      const i64 slot = result - first;
      for (i64 k = 0; k < width; ++k) tile.set(slot + k, Reducer::identity());
      for_lines(folded, begin, end, [&](i64 at, auto, i64 offset, i64 count) AB_LAMBDA {
        i64 k = 0;
        auto row = [&]() AB_LAMBDA { return base + offset + k * folded_step; };
        for (; folds_fours<State>(kept_step) && k + 4 <= count; k += 4)
          fold_across<4>(tile, slot, width, work, index, row(), 1, folded_step, at + k);
        for (; k < count; ++k)
          fold_across<1>(tile, slot, width, work, index, row(), kept_step, 0, at + k);
      });
    };
    auto along = [&](i64 result, Index<Kept> index, i64 base, i64 width) AB_LAMBDA {
      for (i64 done = 0; done < width; done += ROWS) {
        const i64 rows = lesser(width - done, ROWS);
        Lanes<State, 8 * ROWS> eights;
        Lanes<State, 4 * ROWS> fours;
        for (i64 row = 0; row < rows; ++row) {
          Lanes<State, ROW_LANES> lanes;
          AB_VECTOR
          for (i64 lane = 0; lane < ROW_LANES; ++lane) lanes.set(lane, Reducer::identity());
          for_lines(folded, begin, end, [&](i64 at, auto, i64 offset, i64 count) AB_LAMBDA {
            offset += base + (done + row) * kept_step;
            fold_along(lanes, work, further(index, done + row), offset, folded_step, at, count);
          });
          AB_VECTOR
          for (i64 lane = 0; lane < 16; ++lane)
            lanes.set(lane, Reducer::fold(lanes.get(lane), lanes.get(lane + 16)));
          AB_VECTOR
          for (i64 lane = 0; lane < 8; ++lane)
            eights.set(row * 8 + lane, Reducer::fold(lanes.get(lane), lanes.get(lane + 8)));
        }
        fold_pairs<Reducer>(eights, fours, 0, 4 * rows);
        fold_pairs<Reducer>(fours, eights, 0, 2 * rows);
        fold_pairs<Reducer>(eights, tile, result - first + done, rows);
      }
    };
    tiling.across ? for_lines(kept, first, last, across) : for_lines(kept, first, last, along);
    if (splits > 1) {
      for (i64 result = first; result < last; ++result)
        partials[split * results + result] = tile.get(result - first);
    } else {
      AB_SCALAR
      for (i64 result = first; result < last; ++result) write(result, tile.get(result - first));
    }
  };

  return run_chunks(cursor, tiling.tiles * splits, context, chunk, [&]() AB_LAMBDA {
    for (i64 result = 0; splits > 1 && result < results; ++result) {
      State total = partials[result];
      for (i64 split = 1; split < splits; ++split)
        total = Reducer::fold(total, partials[split * results + result]);
      write(result, total);
    }
  });
}

template <class Work, class T>
AB_INLINE int launch_axes(u64* cursor, const T& tiling, const Work& work,
                          const LaunchContext& context) {
  if constexpr (Work::LENGTH > 0) return launch_short(cursor, tiling, work, context);
  else return launch_tiles(cursor, tiling, work, context);
}

}  // namespace anabranch
