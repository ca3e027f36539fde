"""cuBLAS, through nvmath-python's bindings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from runtime.backends.gpu.blas import DATA_TYPES, BlasFailure, GpuBlas, gemm_arguments, is_double
from runtime.backends.gpu.context import GpuContext
from runtime.backends.gpu.driver import import_extra, not_installed
from runtime.backends.gpu.gemm import Gemm

_DEFAULT_ALGORITHM = -1


class Cublas(GpuBlas):
    name = "cuBLAS"

    def __init__(self, device: GpuContext) -> None:
        self._cublas = import_extra("nvmath.bindings.cublas", "nvmath-python", "cuda")
        super().__init__(device)

    def create(self) -> int:
        cublas = self._cublas
        try:
            handle: int = self._checked(cublas.create)
        except RuntimeError as error:  # the bindings look for the library at their first call
            raise not_installed(self.name, "cuda") from error
        # Otherwise the parts of a long sum may be added up in the result's 16 bits.
        self._checked(
            cublas.set_math_mode, handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION
        )
        return handle

    def destroy(self, handle: int) -> None:
        self._checked(self._cublas.destroy, handle)

    def use(self, handle: int, stream: int, workspace: int, nbytes: int) -> None:
        self._checked(self._cublas.set_stream, handle, stream)  # which forgets the workspace
        self._checked(self._cublas.set_workspace, handle, workspace, nbytes)

    def gemm(self, handle: int, gemm: Gemm, dtype: np.dtype[Any], tf32: bool) -> None:
        cublas = self._cublas
        if is_double(dtype):
            compute = cublas.ComputeType.COMPUTE_64F
        elif tf32 and dtype.itemsize > 2:
            compute = cublas.ComputeType.COMPUTE_32F_FAST_TF32
        else:
            compute = cublas.ComputeType.COMPUTE_32F
        self._checked(
            cublas.gemm_strided_batched_ex,
            handle,
            *(cublas.Operation["T" if each.transposed else "N"] for each in (gemm.a, gemm.b)),
            *gemm_arguments(gemm, dtype, DATA_TYPES[dtype]),
            compute,
            _DEFAULT_ALGORITHM,
        )

    def _checked(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except self._cublas.cuBLASError as error:
            raise BlasFailure(f"CUBLAS_STATUS_{self._cublas.Status(error.status).name}") from None
