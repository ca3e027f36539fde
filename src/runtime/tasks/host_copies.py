"""Moving a host task's arguments to NumPy and back, in the thread of its step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from runtime.backends.interface import Target
from runtime.device.array import Array, numpy_view
from runtime.device.resources import Resources
from runtime.limits import MAX_INLINE_COPY
from runtime.streams.host_step import HOST_STEP_CALLS, HostStep

_MOST_ARRAYS = HOST_STEP_CALLS // 4  # each is copied both ways, and the step signals too


class HostCopies:
    """The stream is idle and held by the step, so no claims are needed. Small packed arrays cross
    the bus on that stream, together, and the others as any `Array` does."""

    def __init__(self, resources: Resources, step: HostStep) -> None:
        self._resources, self._step = resources, step

    def fetch(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        if not self._resources.target.separate_memory:
            return [numpy_view(array).copy() for array in arrays]
        staged, copy = self._stage(arrays), self._step.stream.native.copy
        for array, (address, view) in staged.items():
            copy(array.address, address, view.nbytes)
        if staged:
            self._step.wait_for_device()
        return [
            staged[array][1].copy() if array in staged else self._step.complete(array.numpy())
            for array in arrays
        ]

    def store(self, arrays: Sequence[Array], results: Sequence[NDArray[Any]]) -> None:
        if not self._resources.target.separate_memory:
            for array, values in zip(arrays, results, strict=True):
                numpy_view(array)[...] = values
            return
        staged, copy = self._stage(arrays), self._step.stream.native.copy
        try:
            for array, values in zip(arrays, results, strict=True):
                if array in staged and values.shape == array.shape:
                    address, view = staged[array]
                    view[...] = values
                    copy(address, array.address, view.nbytes)
                else:
                    self._step.complete(array.assign(values))
        finally:
            if staged:  # the pinned memory goes back to the pool when this returns
                self._step.wait_for_device()

    def _stage(self, arrays: Sequence[Array]) -> dict[Array, tuple[int, NDArray[Any]]]:
        """For as many as fit in one block of pinned memory, an address and a view there."""
        offsets: dict[Array, int] = {}
        used = 0
        for array in arrays[:_MOST_ARRAYS]:
            end = used + math.prod(array.shape) * array.dtype.itemsize
            if array.contiguous and end <= MAX_INLINE_COPY:
                offsets[array], used = used, Target.aligned(end)
        if not offsets:
            return {}
        block = self._step.complete(self._resources.staging.bounce(used))
        return {
            array: (block.address + offset, block.view(array.shape, array.dtype, offset))
            for array, offset in offsets.items()
        }
