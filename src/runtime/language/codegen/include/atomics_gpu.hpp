// Atomic updates on a GPU.
namespace anabranch {

// A compare-and-swap takes at least 32 bits, so a narrower element is changed within its word.
template <class T, class Change> AB_INLINE T atomic_change(T* place, Change change) {
  using Word = Wrapping<T>;
  const u32 skipped = sizeof(T) < 4 ? reinterpret_cast<u64>(place) % 4 : 0, shift = 8 * skipped;
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(place) - skipped);
  Word old = *const_cast<volatile Word*>(word);
  for (;;) {
    const Bits<T> own = Bits<T>(old >> shift), changed = bits_as<Bits<T>>(change(bits_as<T>(own)));
    const Word expected = old;
    if (changed != own) old = atomicCAS(word, expected, expected ^ Word(own ^ changed) << shift);
    if (old == expected) return bits_as<T>(own);
  }
}

template <bool Local, class T> AB_INLINE T atomic_add(T* place, T value) {
  using Native = typename Either<is_float<T>, T, Wrapping<T>>::Type;
  return T(atomicAdd(reinterpret_cast<Native*>(place), Native(value)));
}

template <bool Local, class T> AB_INLINE T atomic_min(T* place, T value) {
  if constexpr (is_float<T> || !(Local || AB_MIN_MAX_ANYWHERE))
    return atomic_change(place, [=](T old) { return np_minimum(old, value); });
  else return atomicMin(place, value);
}

template <bool Local, class T> AB_INLINE T atomic_max(T* place, T value) {
  if constexpr (is_float<T> || !(Local || AB_MIN_MAX_ANYWHERE))
    return atomic_change(place, [=](T old) { return np_maximum(old, value); });
  else return atomicMax(place, value);
}

}  // namespace anabranch
