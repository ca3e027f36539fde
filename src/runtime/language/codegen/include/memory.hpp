// Buffers, indices and the words that every generated kernel takes.
//
// A function takes `fault`, which stays 0 until its item indexes out of range and then holds the
// number of that place. An item with a fault runs on to its end, with no further effect.
namespace anabranch {

// With `Unit`, the last stride is 1 and is not among the arguments.
template <class T, int Rank, bool Unit> struct View {
  T* data;
  i64 shape[Rank];
  i64 strides[Rank];

  template <int Axis> AB_INLINE i64 stride() const {
    return Unit && Axis == Rank - 1 ? 1 : strides[Axis];
  }
};

template <class T, bool Unit> struct View<T, 0, Unit> {
  T* data;
};

// One item's element of a buffer that exists only inside a fused kernel.
template <class T> struct Register {
  T value;
};

// The places of a tuple: each element is its own index.
template <i64 Length> struct Counting {
  i64 shape[1] = {Length};

  template <int Axis> AB_INLINE i64 stride() const { return 1; }
};

// The offset is unsigned so that it wraps as indices do, which lets loops over it vectorise.
struct Place {
  u64 offset;
  bool inside;
};

template <bool Checked, int Axis = 0, class V> AB_INLINE Place locate(const V&) {
  return {0, true};
}

template <bool Checked, int Axis = 0, class V, class... Rest>
AB_INLINE Place locate(const V& view, i64 index, Rest... rest) {
  Place place = locate<Checked, Axis + 1>(view, rest...);
  // The host does better with one branch that is seldom taken, and a GPU with none.
  if (Checked && (AB_ON_DEVICE || __builtin_expect(u64(index) >= u64(view.shape[Axis]), 0))) {
    index += index < 0 ? view.shape[Axis] : 0;
    place.inside &= u64(index) < u64(view.shape[Axis]);
  }
  place.offset += u64(index) * u64(view.template stride<Axis>());
  return place;
}

// For indices that are known to be in range and not negative.
template <class V, class... Indices> AB_INLINE Place at(const V& view, Indices... indices) {
  return locate<false>(view, indices...);
}

template <class V, class... Indices>
AB_INLINE Place checked(u32& fault, u32 site, const V& view, Indices... indices) {
  Place place = locate<true>(view, indices...);
  fault = (fault != 0) | place.inside ? fault : site;
  return place;
}

template <class T, class... Indices> AB_INLINE Place at(const Register<T>&, Indices...) {
  return {0, true};
}

template <class T, class... Indices>
AB_INLINE Place checked(u32&, u32, const Register<T>&, Indices...) {
  return {0, true};
}

// It ignores `fault`, so that the threads of a work group agree on what they all load.
template <class V> AB_INLINE auto load(const V& view, Place place) {
  using Value = decltype(decode(*view.data));
  return place.inside ? decode(view.data[i64(place.offset)]) : Value{};
}

template <class V, class T> AB_INLINE void store(const V& view, Place place, T value) {
  put(view.data + i64(place.offset), value);
}

template <i64 Length> AB_INLINE i64 load(const Counting<Length>&, Place place) {
  return i64(place.offset);
}

template <class T> AB_INLINE T load(const Register<T>& held, Place) { return held.value; }
template <class T> AB_INLINE void store(Register<T>& held, Place, T value) { held.value = value; }

// A register is written whatever the fault, since only the faulty item itself could tell.
template <class V> AB_INLINE bool unseen(const V&) { return false; }
template <class T> AB_INLINE bool unseen(const Register<T>&) { return true; }

template <int Rank> struct Index {
  i64 along[Rank];
};

// A shape, with floor((2^64 - 1) / length) beside each length so that nothing has to divide.
template <int Rank> struct Grid {
  i64 lengths[Rank];
  u64 inverses[Rank];

  AB_INLINE i64 count() const {
    i64 product = 1;
    for (int axis = 0; axis < Rank; ++axis) product *= lengths[axis];
    return product;
  }

  // For fewer than 2^32 items.
  AB_INLINE Index<Rank> unravel_small(u32 flat) const {
    Index<Rank> index;
    for (int axis = Rank - 1; axis > 0; --axis)
      index.along[axis] =
          divide(flat, u32(lengths[axis]), u32(flat * (inverses[axis] >> 32) >> 32));
    index.along[0] = flat;
    return index;
  }

  AB_INLINE Index<Rank> unravel(u64 flat) const {
    if (Rank > 1 && !(count() >> 32)) return unravel_small(u32(flat));
    Index<Rank> index;
    for (int axis = Rank - 1; axis > 0; --axis)
      index.along[axis] = divide(flat, u64(lengths[axis]), multiply_high(flat, inverses[axis]));
    index.along[0] = flat;
    return index;
  }

  // Leaves the quotient in `flat` and returns the remainder, from a guess at most one too low.
  template <class T> static AB_INLINE T divide(T& flat, T length, T guess) {
    T rest = flat - guess * length;
    flat = guess + (rest >= length);
    return rest >= length ? rest - length : rest;
  }
};

// The forms of an item's function: as written; without the checks that a launch can settle; and
// without its clamps and edge tests either, for the interior.
enum Variant { CHECKED, UNCHECKED, INSIDE };

// The items of a launch. The interior runs from `low` up to `high`. `share` is the items of a
// chunk, or of a thread at a time. `cover` is 1 if all items may run unchecked. On a GPU it is 2 if
// there is also a thread for each; on the host 2 is added if strips are worth running.
template <int Rank> struct Space {
  Grid<Rank> grid;
  i64 low[Rank], high[Rank];
  i64 share, cover;

  // Whether the interior holds an item and `count - 1` more after it in its row.
  AB_INLINE bool holds(const Index<Rank>& index, i64 count = 1) const {
    bool inside = true;
    for (int axis = 0; axis < Rank; ++axis) {
      i64 at = index.along[axis];
      inside &= (at >= low[axis]) & (at + (axis == Rank - 1 ? count : 1) <= high[axis]);
    }
    return inside;
  }
};

template <int Size> struct Group {
  i64 rank, rank_in_group, active_count;
  u32* faults;

  AB_INLINE i64 active_item(i64 k) const { return np_add(rank * Size + rank_in_group, k); }
  AB_INLINE u32& fault(i64 k) const { return faults[AB_ON_DEVICE ? 0 : k]; }
};

constexpr u32 TRIPS_BETWEEN_VOTES = 1024;

// Whether a loop that a group's threads go through together should go on. A fault must end it, or
// it might never end; but asking them all costs a barrier, so they are asked seldom.
template <class G> AB_INLINE bool goes_on(const G& group, u32& trips) {
  if (++trips < TRIPS_BETWEEN_VOTES) return true;
  trips = any_fault(group) ? TRIPS_BETWEEN_VOTES : 0;
  return !trips;
}

constexpr int COUNTER_BYTES = 4096;

struct Context {
  char* workspace;
  volatile u64* status;
  const u64* guard;

  AB_INLINE u32* counters() const { return reinterpret_cast<u32*>(workspace); }

  template <class State> AB_INLINE State* partials() const {
    return reinterpret_cast<State*>(workspace + COUNTER_BYTES);
  }

  // Whether earlier work has failed. The `leader` passes that on.
  AB_INLINE bool halted(bool leader) const {
    if (!guard || !guard[0]) return false;
    if (leader) halt_others();
    return true;
  }

  AB_INLINE void report(u32 fault) const {
    if (!fault) return;
    if (status) *status = fault;
    if (guard) halt_others();
  }

  AB_INLINE void halt_others() const {
#pragma unroll 1
    for (u64 left = guard[1]; left; --left) *reinterpret_cast<volatile u64*>(guard[1 + left]) = 1;
  }
};

}  // namespace anabranch
