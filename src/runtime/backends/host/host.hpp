// How the host's compiler spells what generated code needs. No standard header is included:
// parsing one would take longer than compiling the kernel.
#define AB_ON_DEVICE 0
#define AB_INLINE inline __attribute__((always_inline))
#define AB_LAMBDA __attribute__((always_inline))
#define AB_SHARED
// Declared by hand, not as builtins, so that a constant argument is not folded to other bits.
#define AB_LIBM(declaration) extern "C" declaration noexcept __attribute__((const));
#define AB_EXACT(name) __builtin_##name
#if defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define AB_HAS_FMA
#endif
// Before a loop. No pass of an INDEPENDENT one depends on another. A ROLLED one is kept from being
// unrolled before it is vectorised, and a VECTOR one is both. A SCALAR one would only be slowed by
// scatters. An INTERLEAVED one takes four vectors through each of its steps together.
#define AB_ROLLED _Pragma("GCC unroll 1")
#ifdef __clang__
#define AB_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define AB_VECTOR AB_INDEPENDENT
#define AB_SCALAR _Pragma("clang loop vectorize(disable)")
#define AB_INTERLEAVED _Pragma("clang loop interleave_count(4)")
#else
#define AB_INDEPENDENT _Pragma("GCC ivdep")
#define AB_VECTOR AB_INDEPENDENT AB_ROLLED
#define AB_SCALAR
#define AB_INTERLEAVED
#endif
// Around a loop's test. If GCC expects few passes, it may keep one of the loop's sums in memory.
#if __GNUC__ >= 9
#define AB_MANY_PASSES(test) __builtin_expect_with_probability(test, 1, 0.99)
#else
#define AB_MANY_PASSES(test) (test)
#endif

namespace anabranch {

AB_INLINE unsigned long long multiply_high(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

// These versions of GCC ignore -ffp-contract=off where neighbouring results add and subtract
// products, as in a rotation. The barrier keeps each product's rounding, and costs no instruction.
#if __GNUC__ == 12 && __GNUC_MINOR__ < 3
AB_INLINE float np_multiply(float a, float b) { return __builtin_assoc_barrier(a * b); }
AB_INLINE double np_multiply(double a, double b) { return __builtin_assoc_barrier(a * b); }
#endif

// A loop on the host reads its flag from memory.
AB_INLINE void steer(unsigned long long, bool) {}

}  // namespace anabranch
