"""hipBLAS, through hip-python."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from runtime.backends.gpu import rocm
from runtime.backends.gpu.blas import DATA_TYPES, BlasFailure, GpuBlas, gemm_arguments, is_double
from runtime.backends.gpu.context import GpuContext
from runtime.backends.gpu.driver import Call, outputs
from runtime.backends.gpu.gemm import Gemm
from runtime.errors import DeviceError

LIBRARY = "hipblas"

_MATRICES = c_void_p, c_int, c_int, c_int64
_GEMM = c_void_p, *[c_int] * 5, c_void_p, *_MATRICES * 2, c_void_p, *_MATRICES, *[c_int] * 3


class Hipblas(GpuBlas):
    """It never rounds to TF32, which few of AMD's GPUs have."""

    name = "hipBLAS"

    def __init__(self, device: GpuContext, hip: Any) -> None:
        if (library := rocm.library(LIBRARY)) is None:
            raise DeviceError(f"hipBLAS is not installed: {rocm.ROCM_ADVICE}, with its hipblas")
        self._hip, self._blas = hip, rocm.bindings("hipblas", LIBRARY)
        self._gemm: Call = self._blas.hipblasGemmStridedBatchedEx
        self._set_workspace: Call = self._blas.hipblasSetWorkspace
        if not self._blas.has_symbol("hipblasSetWorkspace"):
            self._use_rocm_6(library)
        super().__init__(device)

    def _use_rocm_6(self, library: ctypes.CDLL) -> None:
        """There the call that the bindings describe has another name, and only rocBLAS, whose
        handles hipBLAS hands out, takes a workspace."""
        gemm = ctypes.CFUNCTYPE(c_int, *_GEMM)(("hipblasGemmStridedBatchedEx_v2", library))
        set_workspace = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)(
            ("rocblas_set_workspace", library)
        )
        statuses = self._blas.hipblasStatus_t
        self._gemm = lambda *arguments: (statuses(gemm(*map(int, arguments))),)
        self._set_workspace = lambda *arguments: (
            set_workspace(*map(int, arguments)) and statuses.HIPBLAS_STATUS_INVALID_VALUE,
        )

    def create(self) -> Any:
        return _checked(self._blas.hipblasCreate())

    def destroy(self, handle: Any) -> None:
        _checked(self._blas.hipblasDestroy(handle))

    def use(self, handle: Any, stream: int, workspace: int, nbytes: int) -> None:
        _checked(self._blas.hipblasSetStream(handle, stream))
        _checked(self._set_workspace(handle, workspace, nbytes))

    def gemm(self, handle: Any, gemm: Gemm, dtype: np.dtype[Any], tf32: bool) -> None:
        operations, types = self._blas.hipblasOperation_t, self._blas.hipblasComputeType_t
        status = self._gemm(
            handle,
            *(operations[f"HIPBLAS_OP_{'T' if x.transposed else 'N'}"] for x in (gemm.a, gemm.b)),
            *gemm_arguments(gemm, dtype, self._hip.hipDataType(DATA_TYPES[dtype])),
            types.HIPBLAS_COMPUTE_64F if is_double(dtype) else types.HIPBLAS_COMPUTE_32F,
            self._blas.hipblasGemmAlgo_t.HIPBLAS_GEMM_DEFAULT,
        )
        _checked(status)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise BlasFailure(result[0].name)
    return outputs(result)
