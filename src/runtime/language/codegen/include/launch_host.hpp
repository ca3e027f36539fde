// Runs a launch on host threads, a chunk at a time.
//
// `Work` is generated: it holds the arguments, and has the `Reducer`, the `item` or `group`
// function to run, and `finish`, which stores the reducers' results. host_work.py adds the rest.
namespace anabranch {

#ifdef __AVX512F__
constexpr bool CHEAP_MASKS = true;
#else
constexpr bool CHEAP_MASKS = false;  // masked stores are slow on some such processors
#endif

template <class T> AB_INLINE T word(const char* words, int number) {
  T value;
  __builtin_memcpy(&value, words + 8 * number, 8);
  return value;
}

AB_INLINE void barrier() {}

template <int Size> AB_INLINE u32 any_failure(const Group<Size>& group) {
  u32 worst = 0;
  for (int k = 0; k < Size; ++k) worst = greater(worst, group.failures[k]);
  return worst;
}

constexpr i64 AHEAD = 8192;  // bytes; the processor's own prefetching stops at each page

template <class T> AB_INLINE void prefetch_after(const T* first, i64 count) {
  for (u64 byte = 0; byte < count * sizeof *first; byte += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(first) + AHEAD + byte);
}

template <class T, int Count> AB_INLINE void clear(T (&local)[Count]) {
  __builtin_memset(local, 0, sizeof local);
}

// States with each field in an array of its own, which is the layout that vectorises.
template <class State, int Count> struct Lanes {
  alignas(64) State states[Count];
  AB_INLINE State get(i64 lane) const { return states[lane]; }
  AB_INLINE void set(i64 lane, State state) { states[lane] = state; }
};

template <class A, class B, int Count> struct Lanes<Pair<A, B>, Count> {
  Lanes<A, Count> first;
  Lanes<B, Count> second;
  AB_INLINE Pair<A, B> get(i64 lane) const { return {first.get(lane), second.get(lane)}; }

  AB_INLINE void set(i64 lane, Pair<A, B> state) {
    first.set(lane, state.first);
    second.set(lane, state.second);
  }
};

template <int Count> struct Lanes<NoReducer::State, Count> {
  AB_INLINE NoReducer::State get(i64) const { return {}; }
  AB_INLINE void set(i64, NoReducer::State) {}
};

template <class Reducer, class L>
AB_INLINE typename Reducer::State fold_lanes(L& lanes, i64 count) {
  while (count > 1) {
    i64 kept = (count + 1) / 2;
    AB_INDEPENDENT
    for (i64 lane = 0; lane < count - kept; ++lane)
      lanes.set(lane, Reducer::fold(lanes.get(lane), lanes.get(lane + kept)));
    count = kept;
  }
  return count ? lanes.get(0) : Reducer::identity();
}

// Takes chunks until none is left, and returns whether this call completed the launch. Threads
// share a `cursor`: the next chunk, the chunks done, and the number of threads. Null if alone.
// A thread that took any chunks calls `leave` before it counts them as done.
template <class Chunk, class Finish, class Leave>
AB_INLINE int run_chunks(u64* cursor, i64 count, const LaunchContext& context, Chunk chunk,
                         Finish finish, Leave leave) {
  i64 taken = 0;
  bool halted = false;
  for (i64 number = 0, end = cursor ? 0 : count;; ++number, ++taken) {
    if (cursor && number == end) {
      // Long runs of neighbours stream from memory best, and short ones even out the end.
      i64 left = count - i64(__atomic_load_n(cursor, __ATOMIC_RELAXED));
      i64 run = greater<i64>(left / i64(4 * cursor[2]), 1);
      number = __atomic_fetch_add(cursor, run, __ATOMIC_RELAXED);
      end = number + run;
    }
    if (number >= count) break;
    halted = context.halted(number == 0);
    if (!halted) chunk(number);
  }
  if (!taken) return 0;
  leave();
  if (cursor && i64(__atomic_add_fetch(cursor + 1, taken, __ATOMIC_ACQ_REL)) < count) return 0;
  if (!halted) finish();
  return 1;
}

template <class Chunk, class Finish>
AB_INLINE int run_chunks(u64* cursor, i64 count, const LaunchContext& context, Chunk chunk,
                         Finish finish) {
  return run_chunks(cursor, count, context, chunk, finish, [] {});
}

// `sweep(begin, end, failure)` runs some of `count` items and returns their state.
template <class Work, class Sweep>
AB_INLINE int run_range(u64* cursor, i64 count, i64 grain, const Work& work, const LaunchContext& context,
                        Sweep sweep) {
  using Reducer = typename Work::Reducer;
  if (!cursor && !reduces<Reducer>) grain = greater(count, 1ll);
  i64 chunks = greater((count + grain - 1) / grain, 1ll);
  auto* partials = context.partials<typename Reducer::State>();
  auto chunk = [&](i64 number) AB_LAMBDA {
    u32 failure = 0;
    auto state = sweep(number * grain, lesser(count, (number + 1) * grain), failure);
    if constexpr (reduces<Reducer>) partials[number] = state;
    context.report(failure);
  };
  auto finish = [&]() AB_LAMBDA {
    if constexpr (reduces<Reducer>) {
      auto total = partials[0];
      for (i64 number = 1; number < chunks; ++number)
        total = Reducer::fold(total, partials[number]);
      work.finish(total);
    }
  };
  TallyMemory memory;
  work.each_tally([&](const auto& tally) AB_LAMBDA { tally.open(!cursor, memory); });
  return run_chunks(cursor, chunks, context, chunk, finish, [&]() AB_LAMBDA {
    work.each_tally([](const auto& tally) AB_LAMBDA { tally.close(); });
  });
}

// Item k of a chunk folds into lane k % LANES, however the loops around it are cut. So the order
// of folding follows from the extent alone, and no loop carries a dependence.
constexpr i64 LANES = 256;
constexpr i64 SHORT_ROW = 8;
constexpr i64 THIN_RIM = 8;        // items at the two ends of a row, too few to run as a vector
constexpr i32 VECTOR = 16;         // items
constexpr i64 UNCACHED = 1 << 22;  // items; so many probably come from main memory

// Runs the item that is `k` further along one axis, and returns its failure.
template <Variant Which, int Axis, class Work, int Rank, class L>
AB_INLINE u32 run_item(const Work& work, const Index<Rank>& first, i64 flat, i64 k, i64 step,
                       L& lanes, i64 lane) {
  Index<Rank> index = first;
  index.along[Axis] += k;
  u32 failure = 0;
  auto state = lanes.get(lane + k * step);
  work.template item<Which>(index, flat + k * step, failure, state);
  lanes.set(lane + k * step, state);
  return failure;
}

// Runs `count` items along one axis, whose flat numbers are `step` apart.
template <Variant Which, int Axis, class Work, int Rank, class L>
AB_INLINE u32 run_line(const Work& work, const Index<Rank>& first, i64 flat, i64 count, i64 step,
                       L& lanes, i64 lane) {
  // Failures plus one. On a path that has no check, GCC would drop a maximum with 0, and it does not
  // vectorise a maximum that only some paths take.
  u32 worst = 1;
  for (i64 k = 0; k < count; ++k)
    worst = greater(worst, run_item<Which, Axis>(work, first, flat, k, step, lanes, lane) + 1);
  return worst - 1;
}

// As `run_line` along a row of the interior, but with CHEAP_MASKS the last items share one masked
// vector. That is quicker, and less code, than a narrower vector and then a scalar loop.
template <class Work, int Rank, class L>
AB_INLINE u32 run_vectors(const Work& work, const Index<Rank>& first, i64 flat, i64 count, L& lanes,
                          i64 lane) {
  u32 worst = 1;
  auto run = [&](i64 k) AB_LAMBDA {
    worst = greater(worst, run_item<INTERIOR, Rank - 1>(work, first, flat, k, 1, lanes, lane) + 1);
  };
  i64 done = count & -(Work::LONG_CHAIN ? 4 * VECTOR : VECTOR);
  if constexpr (Work::LONG_CHAIN) {
    // Several vectors take each step together, so that none waits for its last result. GCC has no
    // pragma for that, but takes as many items at once as fill a vector of a loop's smallest type.
    u8 tick = 0, ticks = 0;
    AB_INTERLEAVED
    for (i64 k = 0; k < done; ++k) run(k), ticks |= ++tick;
    asm volatile("" : : "r"(ticks));
  } else {
    for (i64 k = 0; k < done; ++k) run(k);
  }
  if constexpr (!CHEAP_MASKS) {
    for (i64 k = done; k < count; ++k) run(k);
    return worst - 1;
  }
  for (; done < count; done += VECTOR) {
    const u32 mask = (1u << lesser<i64>(count - done, VECTOR)) - 1;
    AB_ROLLED
    for (i32 k = 0; k < VECTOR; ++k)
      if (mask >> k & 1) run(done + k);
    if (!Work::LONG_CHAIN) break;
  }
  return worst - 1;
}

// Whether a row's ends are run in one loop with its interior. A larger kernel would gain little
// by that, and take longer to compile.
template <class Work, int Rank>
constexpr bool JOINS_RIM = Rank > 1 && Work::SMALL && Work::HAS_BOUNDARY && !Work::STRIP;

// Runs the columns from `index` up to `stop` in each of `rows` rows that cross the interior, in one
// loop so that the compiler works out addresses once. `lane` is the first item's.
template <class Work, int Rank, class L>
AB_INLINE u32 run_rows(const Work& work, const IndexSpace<Rank>& space, Index<Rank> index, i64 flat,
                       i64 rows, i64 stop, L& lanes, i64 lane) {
  constexpr int LAST = Rank - 1;
  constexpr bool RIM = JOINS_RIM<Work, Rank>, WRAPS = Rank > 1 && reduces<typename Work::Reducer>;
  constexpr bool MASKS = Work::LONG_CHAIN || (CHEAP_MASKS && Rank > 1 && Work::SMALL);
  i64& column = index.along[LAST];
  const i64 start = column;
  const i64 low = RIM ? lesser(greater(space.low[LAST], start), stop) : start;
  const i64 high = RIM ? lesser(greater(space.high[LAST], low), stop) : stop;
  flat -= start, lane -= start;
  u32 worst = 0;
  auto note = [&](u32 found) AB_LAMBDA { worst = greater(worst, found); };
  auto own_lane = [&]() AB_LAMBDA -> i64 { return u64(lane + column) % LANES; };
  auto rim = [&](i64 from, i64 to) AB_LAMBDA {
    for (column = from; column < to; ++column) {
      keep_loop();  // as it is: vectors would not pay
      note(run_item<UNCHECKED, LAST>(work, index, flat + column, 0, 1, lanes, own_lane()));
    }
  };
  for (i64 row = 0; row < (Rank > 1 ? rows : 1); ++row, flat += stop, lane += stop) {
    if constexpr (RIM) rim(start, low);
    column = low;
    do {
      const i64 count = WRAPS ? lesser(high - column, LANES - own_lane()) : high - column;
      if constexpr (MASKS) note(run_vectors(work, index, flat + column, count, lanes, own_lane()));
      else note(run_line<INTERIOR, LAST>(work, index, flat + column, count, 1, lanes, own_lane()));
      column += count;
    } while (WRAPS && column < high);
    if constexpr (RIM) rim(high, stop);
    if constexpr (Rank > 1) ++index.along[Rank - 2];
  }
  return worst;
}

// Asks for the memory of the items that lie some way after these. A reduction's stores to its lanes
// leave the processor too little room to look that far ahead by itself.
template <class Work, int Rank>
AB_INLINE void prefetch_streams(const Work& work, const Index<Rank>& index, i64 count) {
  work.each_stream([&](const auto& view) AB_LAMBDA {
    const auto* first = view.data + index.along[Rank - 1];
    for (int axis = 0; axis < Rank - 1; ++axis) first += index.along[axis] * view.strides[axis];
    prefetch_after(first, count);
  });
}

// What one item of a strip uses: its own element of an array of registers, or a whole buffer.
template <class T, int Width> AB_INLINE T& own(T (&all)[Width], i64 lane) { return all[lane]; }
template <class V> AB_INLINE V& own(V& view, i64) { return view; }

// A variable's value for each item of a strip. A loop zeroes it, since for `= {}` GCC may choose a
// string instruction that takes longer than the strip's own work.
template <class T, int Width> struct Column {
  T values[Width];
  AB_INLINE Column() {
    for (i64 lane = 0; lane < Width; ++lane) values[lane] = T{};
  }
  AB_INLINE T& operator[](i64 lane) { return values[lane]; }
};

// Neighbours in a row of the interior, which run in lockstep. It is always full, so that its loops
// have no scalar tail. Items that must not run start as failed, with MASKED, and have no effect.
template <int Rank, int Width> struct Strip {
  static constexpr int WIDTH = Width;
  static constexpr u32 MASKED = ~0u;
  Index<Rank> first;
  i64 flat, first_lane;
  u32 (&failures)[Width];

  template <class Step> AB_INLINE void each(Step step) const {
    auto run = [&](i64 lane) AB_LAMBDA {
      Index<Rank> index = first;
      index.along[Rank - 1] += lane;
      step(index, flat + lane, failures[lane], lane);
    };
    if constexpr (Width > 8) {  // fewer are better unrolled
      AB_INDEPENDENT
      for (i64 lane = 0; lane < Width; ++lane) run(lane);
    } else {
      for (i64 lane = 0; lane < Width; ++lane) run(lane);
    }
  }

  // A masked item's lane may be out of range, so it is not read.
  template <class L> AB_INLINE auto get(const L& lanes, i64 lane, bool live) const {
    return live ? lanes.get(first_lane + lane) : decltype(lanes.get(0)){};
  }

  template <class L, class State> AB_INLINE void set(L& lanes, i64 lane, State state) const {
    lanes.set(first_lane + lane, state);
  }
};

// As `run_line`, along a row whose interior ends at `high` and is at least a strip wide.
template <Variant Which, class Work, int Rank, class L>
AB_INLINE u32 run_strips(const Work& work, Index<Rank> index, i64 flat, i64 count, i64 high,
                         L& lanes, i64 lane) {
  constexpr int WIDTH = Work::STRIP;
  using S = Strip<Rank, WIDTH>;
  const i64 column = index.along[Rank - 1];
  u32 seen[WIDTH] = {};  // failures plus one, so that MASKED wraps to 0 and loses to any other
  for (i64 done = 0; done < count; done += WIDTH) {
    const i64 at = lesser(done, high - WIDTH - column);
    const i32 from = done - at, to = lesser<i64>(count - at, WIDTH);
    index.along[Rank - 1] = column + at;
    prefetch_streams(work, index, WIDTH);
    auto run = [&](i32 from, i32 to) AB_LAMBDA {
      u32 failures[WIDTH];
      for (i32 k = 0; k < WIDTH; ++k) failures[k] = (k >= from) & (k < to) ? 0 : S::MASKED;
      S strip = {index, flat + at, lane + at, failures};
      work.template strip<Which>(strip, lanes);
      for (i32 k = 0; k < WIDTH; ++k) seen[k] = greater(seen[k], failures[k] + 1);
    };
    // With constant ends, the compiler sees that no item is masked.
    if (!CHEAP_MASKS && Which == INTERIOR && to - from == WIDTH) run(0, WIDTH);
    else run(from, to);
  }
  u32 worst = 1;
  for (i32 k = 0; k < WIDTH; ++k) worst = greater(worst, seen[k]);
  return worst - 1;
}

template <class Work, int Rank>
AB_INLINE int launch_items(u64* cursor, const IndexSpace<Rank>& space, const Work& work,
                           const LaunchContext& context) {
  using Reducer = typename Work::Reducer;
  constexpr int LAST = Rank - 1, ROWS = Rank > 1 ? Rank - 2 : 0;
  const i64 width = space.grid.lengths[LAST], low = space.low[LAST], high = space.high[LAST];
  const bool unchecked = Work::HAS_BOUNDARY && space.flags & ALL_UNCHECKED;
  const bool strips = space.flags & USE_STRIPS && high - low >= Work::STRIP;
  const bool uncached = reduces<Reducer> && space.grid.count() >= UNCACHED;
  const i64 widest_rim = JOINS_RIM<Work, Rank> && unchecked ? THIN_RIM : 0;
  const bool whole_rows = Rank > 1 && !strips && width - (high - low) <= widest_rim;
  auto sweep = [&](i64 begin, i64 end, u32& failure) AB_LAMBDA {
    auto note = [&](u32 found) AB_LAMBDA { failure = greater(failure, found); };
    Lanes<typename Reducer::State, LANES> lanes;
    i64 used = reduces<Reducer> ? lesser(end - begin, LANES) : 0;
    for (i64 lane = 0; lane < used; ++lane) lanes.set(lane, Reducer::identity());
    for (i64 flat = begin, count; flat < end; flat += count) {
      i64 lane = u64(flat - begin) % LANES;
      i64 room = reduces<Reducer> ? lesser(end - flat, LANES - lane) : end - flat;
      Index<Rank> index = space.grid.unravel(flat);
      i64 column = index.along[LAST];
      const bool inside = space.in_interior(index), between = column >= low && column < high;
      count = lesser((column < low ? low : between ? high : width) - column, room);
      if constexpr (Work::STRIP > 0) {
        if (strips && between && (inside || (Rank > 1 && unchecked))) {
          if (inside) note(run_strips<INTERIOR>(work, index, flat, count, high, lanes, lane));
          else if constexpr (Rank > 1 && Work::HAS_BOUNDARY)
            note(run_strips<UNCHECKED>(work, index, flat, count, high, lanes, lane));
          continue;
        }
      }
      Index<Rank> middle = index;
      middle.along[LAST] = low;
      const bool with_rim = whole_rows && space.in_interior(middle);
      if (!inside && !with_rim) {
        if (unchecked) note(run_line<UNCHECKED, LAST>(work, index, flat, count, 1, lanes, lane));
        else note(run_line<CHECKED, LAST>(work, index, flat, count, 1, lanes, lane));
      } else if (Rank > 1 && width <= lesser(room, SHORT_ROW) && space.in_interior(index, width)) {
        // Rows too short to fill a vector are run down their columns.
        i64 rows = lesser(lesser(room / width, LANES), space.high[ROWS] - index.along[ROWS]);
        for (i64& at = index.along[LAST]; at < width; ++at)
          note(run_line<INTERIOR, ROWS>(work, index, flat + at, rows, width, lanes, lane + at));
        count = rows * width;
      } else {
        const i64 most = Rank == 1 || uncached || width <= SHORT_ROW ? room : end - flat;
        const i64 stop = lesser(with_rim ? width : high, column + most);
        i64 rows = 1;
        if (with_rim && stop - column == width)
          rows = lesser(most / width, space.high[ROWS] - index.along[ROWS]);
        note(run_rows(work, space, index, flat, rows, stop, lanes, lane));
        count = rows * (stop - column);
        if (uncached) prefetch_streams(work, index, count);
      }
    }
    return fold_lanes<Reducer>(lanes, used);
  };
  return run_range(cursor, space.grid.count(), space.grain, work, context, sweep);
}

template <int Size, class Work>
AB_INLINE int launch_groups(u64* cursor, const IndexSpace<1>& space, const Work& work,
                            const LaunchContext& context) {
  const i64 items = space.grid.count();
  auto sweep = [&](i64 begin, i64 end, u32& failure) AB_LAMBDA {
    auto state = Work::Reducer::identity();
    for (i64 rank = begin; rank < end; ++rank) {
      u32 failures[Size] = {};
      Group<Size> group = {rank, 0, lesser<i64>(items - rank * Size, Size), failures};
      work.group(group, state);
      failure = greater(failure, any_failure(group));
    }
    return state;
  };
  return run_range(cursor, (items + Size - 1) / Size, space.grain, work, context, sweep);
}

}  // namespace anabranch
