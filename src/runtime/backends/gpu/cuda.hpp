// How CUDA spells what generated code needs.
#define AB_ON_DEVICE 1
#define AB_INLINE __device__ __forceinline__
#define AB_SHARED __shared__
#define AB_LIBM(declaration)
#define AB_EXACT(name) ::name
#define AB_MIN_MAX_ANYWHERE true
#ifdef __CUDA_ARCH__
#define AB_HAS_FMA
#define AB_HAS_HALF
#endif

extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned value);

namespace anabranch {

// Within each run of 32 threads, all of which call it.
AB_INLINE unsigned shuffle_down(unsigned word, int distance) {
  return __shfl_down_sync(~0u, word, distance);
}

AB_INLINE unsigned long long multiply_high(unsigned long long a, unsigned long long b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return static_cast<unsigned __int128>(a) * b >> 64;
#endif
}

#ifdef AB_HAS_HALF
AB_INLINE float from_half_bits(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

AB_INLINE unsigned short to_half_bits(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

// A template, so that only the kernels that steer refer to the device runtime.
template <class Handle>
AB_INLINE void steer(Handle handle, bool value) {
  cudaGraphSetConditional(handle, value);
}

// Lets the next kernel of a chain start, and waits until the previous one's writes are visible.
AB_INLINE void join_chain() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace anabranch
