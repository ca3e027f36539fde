// The device side of CUDA C++ and HIP C++, for a host compiler. It includes no standard header,
// because the run-time compilers have none. A vendor's own names exist only on its front.

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
// A module's thread-local block is its shared memory: the simulator can find it and fill it.
#define __shared__ thread_local

using size_t = decltype(sizeof 0);
using dim3 = sim::Dim;

extern "C" {
__global__ sim::Processor* sim_processor;
__global__ thread_local char sim_anchor;
__global__ __align__(256) char sim_shared[256 << 10];
int printf(const char*, ...);
void* memcpy(void*, const void*, size_t) noexcept;
void* memset(void*, int, size_t) noexcept;
}

#define threadIdx (sim_processor->thread)
#define blockIdx (sim_processor->block)
#define blockDim (sim_processor->block_size)
#define gridDim (sim_processor->grid_size)
// Not a constant expression, as on the real compilers.
static int warpSize = SIM_WARP;

namespace sim {

template <class T> struct Same { using Type = T; };
template <class T> using Like = typename Same<T>::Type;
template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;

template <class To, class From> __forceinline__ To bits(const From& from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

// The value of lane `source`, counted within groups of `width`; a lane's own if there is none.
template <class T> T shuffle(T value, int width, int offset, int absolute = -1) {
  static_assert(sizeof(T) <= sizeof(Word));
  int lane = sim_processor->lane, rank = lane % width;
  int source = absolute < 0 ? rank + offset : absolute % width;
  const Lanes& lanes = sim_processor->exchange(bits<Word>(value));
  return source < 0 || source >= width ? value : bits<T>(lanes.values[lane - rank + source]);
}

inline Word ballot(int vote) {
  const Lanes& lanes = sim_processor->exchange(vote != 0);
  Word votes = 0;
  for (int lane = 0; lane < SIM_WARP; ++lane) votes |= (lanes.values[lane] & 1) << lane;
  return votes & lanes.mask;
}

template <class T> __forceinline__ T replace(T* address, T value) {
  T old = *address;
  *address = value;
  return old;
}

template <unsigned...> struct Positions {};
#if __has_builtin(__make_integer_seq)
template <class, unsigned... I> struct Counted { using Type = Positions<I...>; };
template <unsigned N> using Upto = typename __make_integer_seq<Counted, unsigned, N>::Type;
#else
template <unsigned N> using Upto = Positions<__integer_pack(N)...>;
#endif

template <auto Kernel, unsigned Threads> struct Export;
template <class... T, void (*Kernel)(T...), unsigned Threads> struct Export<Kernel, Threads> {
  template <unsigned... I> static __forceinline__ void call(const Word* words, Positions<I...>) {
    Kernel(bits<T>(words[I])...);
  }
  static void run(const Word* words) { call(words, Upto<sizeof...(T)>{}); }
  static constexpr Parameter parameters[] = {{sizeof(T), is_pointer<T>}..., {}};
  static constexpr Entry entry = {run, sizeof...(T), parameters, Threads};
};

}  // namespace sim

#define SIM_EXPORT(name, threads, ...) \
  extern "C" __global__ const sim::Entry sim_kernel_##name = sim::Export<name, (threads)>::entry;

inline void __syncthreads() { sim_processor->barrier(0); }
inline int __syncthreads_count(int vote) { return sim_processor->barrier(vote != 0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return !__syncthreads_or(!vote); }
inline void __threadfence_block() { asm volatile("" ::: "memory"); }
inline void __threadfence() { __threadfence_block(); }
inline void __threadfence_system() { __threadfence_block(); }
inline long long clock64() { return sim_processor->clock(); }
template <class T> T __ldg(const T* address) { return *address; }

#define SIM_SHUFFLES(suffix, ...)                                                                 \
  template <class T> T __shfl##suffix(__VA_ARGS__ T v, int lane, int width = SIM_WARP) {          \
    return sim::shuffle(v, width, 0, lane & (SIM_WARP - 1));                                      \
  }                                                                                               \
  template <class T> T __shfl_down##suffix(__VA_ARGS__ T v, unsigned by, int width = SIM_WARP) {  \
    return sim::shuffle(v, width, by);                                                            \
  }                                                                                               \
  template <class T> T __shfl_up##suffix(__VA_ARGS__ T v, unsigned by, int width = SIM_WARP) {    \
    return sim::shuffle(v, width, -int(by));                                                      \
  }                                                                                               \
  template <class T> T __shfl_xor##suffix(__VA_ARGS__ T v, int mask, int width = SIM_WARP) {      \
    return sim::shuffle(v, width, 0, sim_processor->lane ^ mask);                                 \
  }

#ifdef __CUDA_ARCH__
SIM_SHUFFLES(_sync, unsigned, )
inline unsigned __ballot_sync(unsigned, int vote) { return sim::ballot(vote); }
inline int __any_sync(unsigned, int vote) { return sim::ballot(vote) != 0; }
inline int __all_sync(unsigned, int vote) { return !sim::ballot(!vote); }
inline void __syncwarp(unsigned = ~0u) { sim_processor->exchange(0); }
inline void __nanosleep(unsigned) { sim_processor->pause(); }
inline void __trap() { __builtin_trap(); }
// These take the place of inline PTX.
// Out of line, or widening its result to a double would call into a library that is not linked.
__attribute__((noinline)) inline float sim_from_half(unsigned short bits) {
  return sim::bits<_Float16>(bits);
}
inline unsigned short sim_to_half(float v) { return sim::bits<unsigned short>(_Float16(v)); }
template <class T> T __ldcg(const T* address) { return *address; }
extern "C" inline void cudaGraphSetConditional(sim::Word condition, unsigned value) {
  sim_processor->steer(condition, value);
}
#else
SIM_SHUFFLES()
inline sim::Word __ballot(int vote) { return sim::ballot(vote); }
inline int __any(int vote) { return sim::ballot(vote) != 0; }
inline int __all(int vote) { return !sim::ballot(!vote); }
inline long long wall_clock64() { return clock64() / 10; }
#define __builtin_amdgcn_s_sleep(n) sim_processor->pause()
#define __builtin_amdgcn_wavefrontsize() SIM_WARP
#endif

// One thread runs at a time, and is never interrupted between these reads and writes.
template <class T> T atomicExch(T* p, sim::Like<T> v) { return sim::replace(p, v); }
template <class T> T atomicAdd(T* p, sim::Like<T> v) { return sim::replace<T>(p, *p + v); }
template <class T> T atomicSub(T* p, sim::Like<T> v) { return sim::replace<T>(p, *p - v); }
template <class T> T atomicAnd(T* p, sim::Like<T> v) { return sim::replace<T>(p, *p & v); }
template <class T> T atomicOr(T* p, sim::Like<T> v) { return sim::replace<T>(p, *p | v); }
template <class T> T atomicXor(T* p, sim::Like<T> v) { return sim::replace<T>(p, *p ^ v); }
template <class T> T atomicMin(T* p, sim::Like<T> v) { return sim::replace(p, v < *p ? v : *p); }
template <class T> T atomicMax(T* p, sim::Like<T> v) { return sim::replace(p, v > *p ? v : *p); }
template <class T> T atomicCAS(T* p, sim::Like<T> expected, sim::Like<T> v) {
  return sim::replace(p, *p == expected ? v : *p);
}
inline unsigned atomicInc(unsigned* p, unsigned last) {
  return sim::replace(p, *p >= last ? 0 : *p + 1);
}

inline float __int_as_float(int v) { return sim::bits<float>(v); }
inline float __uint_as_float(unsigned v) { return sim::bits<float>(v); }
inline double __longlong_as_double(long long v) { return sim::bits<double>(v); }
inline int __float_as_int(float v) { return sim::bits<int>(v); }
inline unsigned __float_as_uint(float v) { return sim::bits<unsigned>(v); }
inline long long __double_as_longlong(double v) { return sim::bits<long long>(v); }
inline int __popc(unsigned v) { return __builtin_popcount(v); }
inline int __popcll(sim::Word v) { return __builtin_popcountll(v); }
inline int __clz(int v) { return v ? __builtin_clz(v) : 32; }
inline int __clzll(long long v) { return v ? __builtin_clzll(v) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return sim::Word(a) * b >> 32; }
inline sim::Word __umul64hi(sim::Word a, sim::Word b) { return (unsigned __int128)a * b >> 64; }
template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }
template <class T> T abs(T v) { return v <= 0 ? 0 - v : v; }
template <class T> bool isnan(T v) { return __builtin_isnan(v); }
template <class T> bool isinf(T v) { return __builtin_isinf(v); }
template <class T> bool isfinite(T v) { return __builtin_isfinite(v); }
template <class T> bool signbit(T v) { return __builtin_signbit(v); }

#define SIM_MATH(name, parameters, ...)                                       \
  extern "C" double name parameters(double) noexcept;                         \
  extern "C" float name##f parameters(float) noexcept;                        \
  inline float name parameters(float) noexcept { return name##f(__VA_ARGS__); }
#define SIM_A(T) (T a)
#define SIM_AB(T) (T a, T b)
#define SIM_ABC(T) (T a, T b, T c)
#define SIM_1(name) SIM_MATH(name, SIM_A, a)
#define SIM_2(name) SIM_MATH(name, SIM_AB, a, b)
SIM_1(sqrt) SIM_1(cbrt) SIM_1(exp) SIM_1(exp2) SIM_1(expm1) SIM_1(log) SIM_1(log2) SIM_1(log10)
SIM_1(log1p) SIM_1(sin) SIM_1(cos) SIM_1(tan) SIM_1(asin) SIM_1(acos) SIM_1(atan) SIM_1(sinh)
SIM_1(cosh) SIM_1(tanh) SIM_1(asinh) SIM_1(acosh) SIM_1(atanh) SIM_1(erf) SIM_1(erfc)
SIM_1(tgamma) SIM_1(lgamma) SIM_1(floor) SIM_1(ceil) SIM_1(trunc) SIM_1(rint) SIM_1(round)
SIM_1(nearbyint) SIM_1(fabs) SIM_2(pow) SIM_2(atan2) SIM_2(hypot) SIM_2(fmod) SIM_2(remainder)
SIM_2(copysign) SIM_2(fmin) SIM_2(fmax) SIM_2(nextafter) SIM_MATH(fma, SIM_ABC, a, b, c)
inline double rsqrt(double a) { return 1 / sqrt(a); }
inline float rsqrtf(float a) { return 1 / sqrtf(a); }
