// A reducer folds values of its `State`, starting from `identity`. `lift` turns one contribution
// into a state, and `result` turns the final state into the answer.
namespace anabranch {

template <class T> struct Plain {
  using State = T;
  static AB_INLINE T lift(T value) { return value; }
  static AB_INLINE T result(T state) { return state; }
};

#define AB_REDUCER(Name, start, operation)                         \
  template <class T> struct Name : Plain<T> {                      \
    static AB_INLINE T identity() { return start; }                \
    static AB_INLINE T fold(T a, T b) { return operation(a, b); }  \
  };
AB_REDUCER(Sum, T{0}, np_add)
AB_REDUCER(Prod, T{1}, np_multiply)
AB_REDUCER(Min, highest<T>(), np_minimum)
AB_REDUCER(Max, lowest<T>(), np_maximum)

// A sum of float64, which has no wider type to add in: each addition's exact error is kept beside it.
struct CompensatedSum {
  using State = Pair<f64, f64>;
  static AB_INLINE State identity() { return {0, 0}; }
  static AB_INLINE State lift(f64 value) { return {value, -0.0}; }

  static AB_INLINE State fold(State a, State b) {
    f64 sum = a.first + b.first, taken = sum - a.first;
    return {sum, a.second + b.second + ((a.first - (sum - taken)) + (b.first - taken))};
  }

  static AB_INLINE f64 result(State sum) {
    return np_isfinite(sum.second) ? sum.first + sum.second : sum.first;
  }
};

// A NaN beats every number, and the lower index wins a tie.
template <class T, bool Greatest> struct Arg {
  using State = Pair<T, i64>;
  static AB_INLINE State identity() {
    return {Greatest ? lowest<T>() : highest<T>(), highest<i64>()};
  }
  static AB_INLINE State lift(T value, i64 index) { return {value, index}; }
  static AB_INLINE i64 result(State best) {
    return best.second == highest<i64>() ? -1 : best.second;
  }

  static AB_INLINE bool at_least_as_good(T a, T b) { return (Greatest ? a >= b : a <= b) | (a != a); }

  static AB_INLINE State fold(State a, State b) {
    bool keep =
        at_least_as_good(a.first, b.first) & (!at_least_as_good(b.first, a.first) | (a.second <= b.second));
    return {keep ? a.first : b.first, keep ? a.second : b.second};
  }
};

template <class T> using ArgMin = Arg<T, false>;
template <class T> using ArgMax = Arg<T, true>;

// All the reducers of a launch fold as one, and so share its barriers and its counter.
template <class A, class B> struct Both {
  using State = Pair<typename A::State, typename B::State>;
  static AB_INLINE State identity() { return {A::identity(), B::identity()}; }

  static AB_INLINE State fold(State a, State b) {
    return {A::fold(a.first, b.first), B::fold(a.second, b.second)};
  }
};

struct NoReducer {
  struct State {};
  static AB_INLINE State identity() { return {}; }
  static AB_INLINE State fold(State, State) { return {}; }
};

template <class Reducer> constexpr bool reduces = true;
template <> constexpr bool reduces<NoReducer> = false;

// The axes of a buffer that a reduction keeps, or those that it folds.
template <int Rank> struct Axes {
  Grid<Rank> grid;
  i64 strides[Rank];
};

template <int Rank> AB_INLINE i64 offset_of(const Index<Rank>& index, const i64 (&strides)[Rank]) {
  i64 offset = 0;
  for (int axis = 0; axis < Rank; ++axis) offset += index.along[axis] * strides[axis];
  return offset;
}

// Folds contributions whose numbers rise from `first`, as those of one thread or lane do.
template <class Reducer> struct InOrder {
  using State = typename Reducer::State;
  static AB_INLINE State start(i64 first) { return Reducer::identity(); }
  static AB_INLINE State fold(State a, State b) { return Reducer::fold(a, b); }
};

// The earlier contribution wins a tie, so no indices need comparing.
template <class T, bool Greatest> struct InOrder<Arg<T, Greatest>> {
  using Reducer = Arg<T, Greatest>;
  using State = typename Reducer::State;
  static AB_INLINE State start(i64 first) { return {Reducer::identity().first, first}; }

  static AB_INLINE State fold(State a, State b) {
    const bool keep = Reducer::at_least_as_good(a.first, b.first);
    return {keep ? a.first : b.first, keep ? a.second : b.second};
  }
};

template <class A, class B> struct InOrder<Both<A, B>> {
  using State = typename Both<A, B>::State;
  static AB_INLINE State start(i64 first) {
    return {InOrder<A>::start(first), InOrder<B>::start(first)};
  }

  static AB_INLINE State fold(State a, State b) {
    return {InOrder<A>::fold(a.first, b.first), InOrder<B>::fold(a.second, b.second)};
  }
};

// A reduction along axes, cut into tiles of `width` results. Each tile is split into `splits` runs
// of `span` contributions. `across` is set if the source's innermost axis is one that is kept, so
// that threads or vector lanes should go across results rather than along one.
//
// `Work::read(offset, at, index)` gives contribution number `at` to the result at `index`. A plain
// reduction loads it from `offset` in its source. One with a fused producer computes it from the
// other two, and uses the source's strides only to fold in the same order. `Work::each_stream`
// gives that contribution's address in each buffer that is worth prefetching, and `Traits` in
// axis_program.py describes the constants of `Work`.
template <int Kept, int Folded> struct Tiling {
  Axes<Kept> kept;
  i64 target_strides[Kept];
  Axes<Folded> folded;
  i64 across, width, tiles, splits, span;
};

}  // namespace anabranch
