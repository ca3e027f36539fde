// Buffers, indices and the words that every generated kernel takes.
//
// An item's `failure` is 0 until one of its checks fails, and then holds that check's number. A
// failed item runs on to its end, but its stores, atomics and contributions are skipped.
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

// A buffer in which element k is k. Loading from it checks and wraps a tuple's subscript.
template <i64 Length> struct Identity {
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

template <bool Checked, int Axis = 0, class T, class... Rest>
AB_INLINE Place locate(const Register<T>&, i64, Rest...) { return {0, true}; }

// For indices that are known to be in range and not negative.
template <class V, class... Indices> AB_INLINE Place at(const V& view, Indices... indices) {
  return locate<false>(view, indices...);
}

// With a mask, since GCC turns a run of conditionals into branches that it cannot vectorise.
AB_INLINE void require(u32& failure, u32 check, bool passes) {
  failure |= check & -u32((failure == 0) & !passes);
}

// C++ may assume that a loop without effects ends, and delete it. This counts as an effect.
AB_INLINE void keep_loop() { asm volatile(""); }

template <class V, class... Indices>
AB_INLINE Place checked(u32& failure, u32 check, const V& view, Indices... indices) {
  Place place = locate<true>(view, indices...);
  failure = (failure != 0) | place.inside ? failure : check;
  return place;
}

// It ignores `failure`, so that the threads of a work group agree on what they all load.
template <class V> AB_INLINE auto load(const V& view, Place place) {
  using Value = decltype(decode(*view.data));
  return place.inside ? decode(view.data[i64(place.offset)]) : Value{};
}

// Reads memory itself, never a copy in a register or in a multiprocessor's cache.
template <class V> AB_INLINE auto atomic_load(const V& view, Place place) {
  const volatile auto* element = view.data + i64(place.offset);
  return place.inside ? decode(*element) : decltype(decode(*view.data)){};
}

// Replaces `*place` by `change(*place)` in one step, and returns the old value. See launch_*.hpp.
template <class T, class Change> AB_INLINE T atomic_change(T* place, Change change);

// Stores `value` if the element still holds `expected`, and returns whether it did.
template <class V, class T>
AB_INLINE bool atomic_replace(const V& view, Place place, T expected, T value) {
  auto unchanged = [=](auto old) { return same_bits(decode(old), expected); };
  return unchanged(atomic_change(view.data + i64(place.offset), [=](auto old) {
    if (unchanged(old)) put(&old, value);
    return old;
  }));
}

template <class V, class T> AB_INLINE void store(const V& view, Place place, T value) {
  put(view.data + i64(place.offset), value);
}

template <i64 Length> AB_INLINE i64 load(const Identity<Length>&, Place place) {
  return i64(place.offset);
}

template <class T> AB_INLINE T load(const Register<T>& held, Place) { return held.value; }
template <class T> AB_INLINE void store(Register<T>& held, Place, T value) { held.value = value; }

// A failed item still stores to a register: nothing else can see it, and that saves a branch.
template <class V> AB_INLINE bool is_register(const V&) { return false; }
template <class T> AB_INLINE bool is_register(const Register<T>&) { return true; }

// A float32 argument is in the low half of its word.
AB_INLINE f32 float_in(u64 word) { return bits_as<f32>(u32(word)); }

template <int Rank> struct Index {
  i64 along[Rank];
};

// A shape, with floor((2^64 - 1) / length) beside each length so that nothing has to divide.
// A `Fixed` one has at most 2^30 items, and its lengths after the first are constants.
template <int Rank, bool Fixed = false> struct Grid {
  using Count = typename Either<Fixed, u32, i64>::Type;
  i64 lengths[Rank];
  i64 inverses[Rank];  // to be read as unsigned

  AB_INLINE Count count() const {
    Count product = 1;
    for (int axis = 0; axis < Rank; ++axis) product *= lengths[axis];
    return product;
  }

  // With 32-bit arithmetic if `T` is u32, which needs fewer than 2^32 items.
  template <class T> AB_INLINE Index<Rank> unravel_in(T flat) const {
    Index<Rank> index;
    for (int axis = Rank - 1; axis > 0; --axis) {
      if constexpr (Fixed) {
        index.along[axis] = flat % T(lengths[axis]);
        flat /= T(lengths[axis]);
        continue;
      }
      const u64 inverse = inverses[axis];
      // The quotient, or one less.
      const T guess = sizeof(T) == 4 ? flat * (inverse >> 32) >> 32 : multiply_high(flat, inverse);
      const T length = lengths[axis], rest = flat - guess * length;
      index.along[axis] = rest >= length ? rest - length : rest;
      flat = guess + (rest >= length);
    }
    index.along[0] = flat;
    return index;
  }

  AB_INLINE Index<Rank> unravel(u64 flat) const {
    return Rank > 1 && is_short() ? unravel_in(u32(flat)) : unravel_in(flat);
  }

  AB_INLINE bool is_short() const { return !(i64(count()) >> 32); }
};

// The forms of an item's function: as written; without the checks that were proved before the
// launch; and, for the interior, also without clamps and edge tests.
enum Variant { CHECKED, UNCHECKED, INTERIOR };

constexpr i64 ALL_UNCHECKED = 1;    // every item may run the UNCHECKED variant
constexpr i64 THREAD_PER_ITEM = 2;  // and a GPU's grid has a thread for each
constexpr i64 USE_STRIPS = 4;       // the host gains by running items in lockstep

// The items of a launch. The interior is the box from `low` up to `high`. `grain` is the number of
// items in a chunk on the host, or that a GPU's thread takes at a time.
template <int Rank, bool Fixed = false> struct IndexSpace {
  using Count = typename Grid<Rank, Fixed>::Count;
  Grid<Rank, Fixed> grid;
  i64 low[Rank], high[Rank];
  i64 grain, flags;

  // Whether the interior holds an item and `count - 1` more after it in its row.
  AB_INLINE bool in_interior(const Index<Rank>& index, i64 count = 1) const {
    bool inside = true;
    for (int axis = 0; axis < Rank; ++axis) {
      i64 at = index.along[axis];
      inside &= (at >= low[axis]) & (at + (axis == Rank - 1 ? count : 1) <= high[axis]);
    }
    return inside;
  }
};

template <int Size> struct Group {
  static constexpr int ITEMS = AB_ON_DEVICE ? 1 : Size;  // the most that one thread runs
  i64 rank, rank_in_group, active_count;
  u32* failures;

  AB_INLINE i64 active_item(i64 k) const { return np_add(rank * Size + rank_in_group, k); }
  AB_INLINE i64 lane(i64 k) const { return AB_ON_DEVICE ? 0 : k; }
  AB_INLINE u32& failure(i64 k) const { return failures[lane(k)]; }

  AB_INLINE void require_all(u32 check, bool passes) const {
    if (passes) return;
    for (int k = 0; k < ITEMS; ++k) require(failures[k], check, false);
  }
};

// Gives every item's copy of a variable one value.
template <class T, int Count> AB_INLINE void spread(T (&copies)[Count], T value) {
  for (int k = 0; k < Count; ++k) copies[k] = value;
}

constexpr u32 TRIPS_BETWEEN_VOTES = 1024;

// The test of a loop that all of a group's threads iterate equally. It might never end after a
// failure, so the threads vote on whether one has failed. That costs a barrier, so is done seldom.
template <class G> AB_INLINE bool group_continues(const G& group, u32& trips) {
  if (++trips < TRIPS_BETWEEN_VOTES) return true;
  trips = any_failure(group) ? TRIPS_BETWEEN_VOTES : 0;
  return !trips;
}

constexpr int COUNTER_BYTES = 4096;

// The words that follow a kernel's own. See CONTEXT in model/command.py.
struct LaunchContext {
  char* workspace;
  volatile u64* status;
  const u64* guard;

  AB_INLINE u32* counters() const { return reinterpret_cast<u32*>(workspace); }

  template <class State> AB_INLINE State* partials() const {
    return reinterpret_cast<State*>(workspace + COUNTER_BYTES);
  }

  // Whether earlier work has failed. If so, the one `leader` thread stops the dependent launches.
  AB_INLINE bool halted(bool leader) const {
    if (!guard || !guard[0]) return false;
    if (leader) halt_others();
    return true;
  }

  AB_INLINE void report(u32 failure) const {
    if (!failure) return;
    if (status) *status = failure;
    if (guard) halt_others();
  }

  AB_INLINE void halt_others() const {
#pragma unroll 1
    for (u64 left = guard[1]; left; --left) *reinterpret_cast<volatile u64*>(guard[1 + left]) = 1;
  }
};

}  // namespace anabranch
