// Atomic updates on the host, and tallies, which spare most threads the atomic instructions.
namespace anabranch {

template <class T, class Change> AB_INLINE T atomic_change(T* place, Change change) {
  T old;
  __atomic_load(place, &old, __ATOMIC_RELAXED);
  for (;;) {
    T next = change(old);
    if (same_bits(next, old)) return old;
    if (__atomic_compare_exchange(place, &old, &next, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      return old;
  }
}

// One thread runs a whole group, so its `Local` memory needs no atomic instruction.
#define AB_ATOMIC(name, operation)                                                         \
  template <bool Local, class T> AB_INLINE T name(T* place, T value) {                     \
    if (!Local) return atomic_change(place, [=](T old) { return operation(old, value); }); \
    T old = *place;                                                                        \
    *place = operation(old, value);                                                        \
    return old;                                                                            \
  }
AB_ATOMIC(atomic_sum, np_add)
AB_ATOMIC(atomic_min, np_minimum)
AB_ATOMIC(atomic_max, np_maximum)

template <bool Local, class T> AB_INLINE T atomic_add(T* place, T value) {
  if constexpr (Local || is_float<T>) return atomic_sum<Local>(place, value);
  else return __atomic_fetch_add(place, value, __ATOMIC_RELAXED);
}

// The address of an element, which is `shared` unless no other thread can touch it.
template <class T> struct Counter {
  T* address;
  bool shared;
  AB_INLINE Counter operator+(i64 offset) const { return {address + offset, shared}; }
};

template <bool Local, class T> AB_INLINE T atomic_add(Counter<T> counter, T value) {
  if (counter.shared) return atomic_add<false>(counter.address, value);
  volatile T& sum = *counter.address;  // never a vector, in which items could lose each other's sums
  const T old = sum;
  sum = np_add(old, value);
  return old;
}

struct TallyMemory {
  alignas(64) char bytes[1 << 16];
  i64 used = 0;
};

// A buffer that a launch only adds to. A thread that runs all the chunks adds to it plainly. One of
// several sums into a copy of its own if that fits, and adds the copy in at the end. Floats stay
// atomic then, since their sums would be grouped differently.
template <class T, int Rank, bool Unit> struct Tally : View<T, Rank, Unit> {
  mutable Counter<T> data = {View<T, Rank, Unit>::data, true};

  // The elements from its first to its last, or 0 if it is empty or runs backwards.
  AB_INLINE i64 span() const {
    i64 last = 0;
    if constexpr (Rank > 0) {
      for (int axis = 0; axis < Rank; ++axis) {
        const i64 stride = Unit && axis == Rank - 1 ? 1 : this->strides[axis];
        if (stride < 0 || !this->shape[axis]) return 0;
        last += (this->shape[axis] - 1) * stride;
      }
    }
    return last + 1;
  }

  AB_INLINE void open(bool alone, TallyMemory& memory) const {
    const i64 size = (span() * sizeof(T) + 63) & -64;
    data.shared = !alone;
    if (alone || is_float<T> || !size || memory.used + size > i64(sizeof memory.bytes)) return;
    data = {static_cast<T*>(__builtin_memset(memory.bytes + memory.used, 0, size)), false};
    memory.used += size;
  }

  AB_INLINE void close() const {
    T* const buffer = View<T, Rank, Unit>::data;
    for (i64 k = 0; data.address != buffer && k < span(); ++k)
      if (const T sum = data.address[k]) atomic_add<false>(buffer + k, sum);
  }
};

}  // namespace anabranch
