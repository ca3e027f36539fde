// The fronts that answer as libcublas.so.13 and libhipblas.so.
#pragma once

#include "blas.hpp"
#include "cuda.hpp"
#include "hip.hpp"

#define GEMM_PARAMETERS                                                                          \
  (Handle blas, int op_a, int op_b, int m, int n, int k, Word one, Word a, int type_a, int ld_a, \
   long long stride_a, Word b, int type_b, int ld_b, long long stride_b, Word zero, Word c,      \
   int type_c, int ld_c, long long stride_c, int count, int compute, int algorithm)
#define GEMM                                                                                   \
  require(algorithm == DEFAULT_ALGORITHM);                                                     \
  require((op_a == PLAIN || op_a == PLAIN + 1) && (op_b == PLAIN || op_b == PLAIN + 1));       \
  submit_gemm(blas, {m, n, k, count, {a, type_a, ld_a, stride_a, op_a != PLAIN},               \
                     {b, type_b, ld_b, stride_b, op_b != PLAIN}, {c, type_c, ld_c, stride_c},  \
                     precision(compute)}, one, zero)
#define CALL(name, parameters, ...) \
  EXPORT int name parameters { return status(serve(#name, device(), [&] { __VA_ARGS__; })); }

namespace sim::cublas {

constexpr int PLAIN = 0, DEFAULT_ALGORITHM = -1, NO_REDUCED_PRECISION = 16;
inline Gpu* device() { return cuda::top(); }
inline Precision precision(int type) {
  return type == 68 ? SINGLE : type == 70 ? DOUBLE : type == 77 ? TF32 : UNKNOWN;
}
inline int status(int ours) {
  return !ours ? 0 : ours == INVALID_VALUE ? 7 : ours == NOT_SUPPORTED ? 15 : 13;
}

CALL(cublasCreate_v2, (Handle* blas), *blas = create_blas(true))
CALL(cublasDestroy_v2, (Handle blas), destroy_blas(blas))
CALL(cublasSetMathMode, (Handle blas, int mode),
     require(mode == NO_REDUCED_PRECISION); own<Blas>(blas)->narrow_sums = false)
CALL(cublasSetStream_v2, (Handle blas, Handle stream),
     own<Blas>(blas)->stream = stream; set_workspace(blas, 0, 0))
CALL(cublasSetWorkspace_v2, (Handle blas, Word at, size_t size), set_workspace(blas, at, size))
CALL(cublasGemmStridedBatchedEx, GEMM_PARAMETERS, GEMM)
EXPORT const char* cublasGetStatusName(int) { return "a simulated status"; }
EXPORT const char* cublasGetStatusString(int) { return "a simulated status"; }

}  // namespace sim::cublas

namespace sim::hipblas {

constexpr int PLAIN = 111, DEFAULT_ALGORITHM = 160;
inline Gpu* device() { return hip::selected; }
inline Precision precision(int type) { return type == 2 ? SINGLE : type == 7 ? DOUBLE : UNKNOWN; }
inline int status(int ours) {
  return !ours ? 0 : ours == INVALID_VALUE ? 3 : ours == NOT_SUPPORTED ? 7 : 5;
}

CALL(hipblasCreate, (Handle* blas), *blas = create_blas(false))
CALL(hipblasDestroy, (Handle blas), destroy_blas(blas))
CALL(hipblasSetStream, (Handle blas, Handle stream), own<Blas>(blas)->stream = stream)
CALL(hipblasSetWorkspace, (Handle blas, Word at, size_t size), set_workspace(blas, at, size))
CALL(hipblasGemmStridedBatchedEx, GEMM_PARAMETERS, GEMM)
// What ROCm 6 has in place of those two.
CALL(rocblas_set_workspace, (Handle blas, Word at, size_t size), set_workspace(blas, at, size))
CALL(hipblasGemmStridedBatchedEx_v2, GEMM_PARAMETERS, GEMM)

}  // namespace sim::hipblas

#undef CALL
#undef GEMM
#undef GEMM_PARAMETERS
