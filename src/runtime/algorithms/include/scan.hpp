// The operators and outputs of scans. `Work` names a `Reducer` and an `Output`. Its `lift` turns an
// element of the source into a state, and its `put_result` stores a state in the target.

// It starts from -0.0, which unlike 0.0 changes nothing that is added to it.
template <class T> struct RunningSum : Sum<T> {
  static AB_INLINE T identity() { return np_negative(T{}); }
};

// A product of floats, as a value times a power of 2^512. Otherwise the product of part of a row
// could overflow where no running product does, and then turn a 0 before it into NaN.
struct ScaledProduct {
  using State = Pair<f64, i64>;

  static AB_INLINE State rescaled(State a) {
    const f64 size = np_fabs(a.first);
    if (size > 0x1p256) return {a.first * 0x1p-512, a.second + 1};
    if (size < 0x1p-256 && size != 0) return {a.first * 0x1p512, a.second - 1};
    return a;
  }

  static AB_INLINE State identity() { return {1, 0}; }
  static AB_INLINE State lift(f64 value) { return rescaled(rescaled({value, 0})); }

  static AB_INLINE State fold(State a, State b) {
    return rescaled({a.first * b.first, a.second + b.second});
  }

  // Three steps take any value out of float64's range.
  static AB_INLINE f64 result(State a) {
    for (i64 steps = lesser<i64>(np_absolute(a.second), 3); steps; --steps)
      a.first *= a.second > 0 ? 0x1p512 : 0x1p-512;
    return a.first;
  }
};

// An output says what becomes of each running state. It may `fetch` something for an element before
// the scan, and gets that back in `store`. With NEEDS_TOTAL it is told the whole row's state too.
struct Accumulated {
  static constexpr bool NEEDS_TOTAL = false;

  template <class Work> static AB_INLINE Absent fetch(const Work&, i64) { return {}; }

  template <class Work, class Target, class Element, class State>
  static AB_INLINE void store(const Target& target, i64 at, Element, Absent, State running, State) {
    Work::put_result(target.address(at), running);
  }
};

// The source is a mask of one row, and a state counts the chosen elements.
template <bool Rest> struct Compacted {
  static constexpr bool NEEDS_TOTAL = true;

  template <class Work> static AB_INLINE auto fetch(const Work& work, i64 at) {
    return row_of(work.values, Index<1>{}).get(at);
  }

  template <class Work, class Target, class Value, class Count>
  static AB_INLINE void store(const Target& target, i64 at, b8 mask, Value value, Count running,
                              Count total) {
    const bool chosen = decode(mask);
    // Arithmetic, since the host would mispredict a branch on the mask.
    const Count other = total + Count(at) - running, all = -Count(chosen);
    target.set(other ^ ((other ^ (running - 1)) & all), Rest ? value : kept(value, chosen));
  }

  // For an element that is known not to be chosen.
  template <class Target, class Value>
  static AB_INLINE void store_other(const Target& target, i64 place, Value value) {
    target.set(place, Rest ? value : Value{});
  }

  // The value if it is chosen, and otherwise zero.
  template <class T> static AB_INLINE T kept(T value, bool chosen) {
    return bits_as<T>(Bits<T>(bits_as<Bits<T>>(value) & -Bits<T>(chosen)));
  }

  template <class T> static AB_INLINE Pair<T, T> kept(Pair<T, T> value, bool chosen) {
    return {kept(value.first, chosen), kept(value.second, chosen)};
  }
};

// The totals of one row's spans. There are none unless the row is split or the output needs them.
template <class Work, int Rank>
AB_INLINE auto totals_of(const RowTiling<Rank>& tiling, const Work& work, i64 row) {
  using State = typename Work::Reducer::State;
  if constexpr (is_absent<decltype(work.totals)>) return static_cast<State*>(nullptr);
  else return reinterpret_cast<State*>(const_cast<u64*>(work.totals.data)) + row * tiling.splits;
}

template <class Work, int Rank> AB_INLINE bool has_totals(const RowTiling<Rank>& tiling) {
  return tiling.splits > 1 || Work::Output::NEEDS_TOTAL;
}
