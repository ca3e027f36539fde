// How HIP spells what generated code needs.
#define AB_ON_DEVICE 1
#define AB_INLINE __device__ __forceinline__
#define AB_SHARED __shared__
#define AB_LIBM(declaration)
#define AB_EXACT(name) ::name
// Of the atomics, only add, swap and compare-and-swap cross PCIe to pinned or managed memory.
#define AB_MIN_MAX_ANYWHERE false
#ifdef __HIP_DEVICE_COMPILE__
#define AB_HAS_FMA
#endif
#ifdef __AMDGCN__
#define AB_HAS_HALF
#endif

namespace anabranch {

// Within each run of 32 threads, so a wave of 64 folds in the same order as two waves of 32.
AB_INLINE unsigned shuffle_down(unsigned word, int distance) {
  return __shfl_down(word, distance, 32);
}

AB_INLINE unsigned long long multiply_high(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

#ifdef AB_HAS_HALF
AB_INLINE float from_half_bits(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

AB_INLINE unsigned short to_half_bits(float value) {
  return __builtin_bit_cast(unsigned short, static_cast<_Float16>(value));
}
#endif

// HIP graphs have neither conditional nodes nor early launches.
AB_INLINE void steer(unsigned long long, bool) {}
AB_INLINE void join_chain() {}

}  // namespace anabranch
