"""Matrix products on any GPU, over a vendor's BLAS."""

from __future__ import annotations

import math
import threading
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from runtime.backends.gpu.context import GpuContext
from runtime.backends.gpu.driver import FORKED
from runtime.backends.gpu.gemm import Gemm, gemms
from runtime.backends.interface import Blas, Stream
from runtime.backends.matrices import BLAS_DTYPES, MatrixProduct
from runtime.errors import DeviceError, KernelError, OutOfMemory

DATA_TYPES = dict(zip(BLAS_DTYPES, (2, 14, 0, 1, 4, 5), strict=True))
"""The vendors number them alike."""

# The 1 and the 0 of `out = 1 * (a @ b) + 0 * out`, in the type in which it accumulates.
_FACTORS = {dtype: np.array([1, 0], np.promote_types(dtype, np.float32)) for dtype in BLAS_DTYPES}


class BlasFailure(Exception):
    """A vendor's call has returned the status that this names."""


class GpuBlas(Blas):
    """One handle serves every stream. A call sets its stream and its workspace under a lock, and
    what the call queues or records then uses no memory of the handle's."""

    name: ClassVar[str]

    def __init__(self, device: GpuContext) -> None:
        """It blocks."""
        self._device, self._lock = device, threading.Lock()
        self._handle = self._call("starting", DeviceError, self.create)

    @abstractmethod
    def create(self) -> Any:
        """A handle. This and the next three raise `BlasFailure`, and have the device current."""

    @abstractmethod
    def destroy(self, handle: Any) -> None: ...

    @abstractmethod
    def use(self, handle: Any, stream: int, workspace: int, nbytes: int) -> None:
        """Set where the calls that follow do their work."""

    @abstractmethod
    def gemm(self, handle: Any, gemm: Gemm, dtype: np.dtype[Any], tf32: bool) -> None: ...

    def multiply(self, stream: Stream, product: MatrixProduct) -> None:
        a, b, out, dtype, tf32, workspace, nbytes = product
        if 0 in out.shape or 0 in a.shape:  # the vendors do not promise to zero an empty sum
            stream.zero(out.address, math.prod(out.shape) * dtype.itemsize)
            return

        def issue() -> None:
            with self._lock:
                self.use(self._handle, stream.handle, workspace, nbytes)
                for gemm in gemms(product):
                    self.gemm(self._handle, gemm, dtype, tf32)

        self._call(f"multiplying {dtype}{list(a.shape)} by {list(b.shape)}", KernelError, issue)

    def close(self) -> None:
        """It blocks until the device is idle, and never raises."""
        with suppress(DeviceError, OutOfMemory):
            self._call("closing", DeviceError, lambda: self.destroy(self._handle))

    def _call(self, action: str, error_type: type[Exception], call: Callable[[], Any]) -> Any:
        device = self._device
        if device.driver.forked:
            raise device.error(action, FORKED)
        try:
            with device:
                return device.driver.relaxed(call)()  # the library loads its kernels on first use
        except BlasFailure as failure:
            if device.fault:
                raise DeviceError(*device.fault.args) from None
            kind = OutOfMemory if str(failure).endswith("ALLOC_FAILED") else error_type
            raise kind(f"{self.name} failed on {device} while {action}: {failure}") from None


def gemm_arguments(gemm: Gemm, dtype: np.dtype[Any], data_type: object) -> list[Any]:
    """Those from `m` to `batchCount`, which the vendors' `GemmStridedBatchedEx` have in common."""
    a, b, c = ([x.address, data_type, x.leading, x.stride] for x in (gemm.a, gemm.b, gemm.c))
    one = (factors := _FACTORS[dtype]).ctypes.data
    return [gemm.m, gemm.n, gemm.k, one, *a, *b, one + factors.itemsize, *c, gemm.count]


def is_double(dtype: np.dtype[Any]) -> bool:
    return dtype in (np.float64, np.complex128)
