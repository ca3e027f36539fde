"""Arrays: buffers that have memory on a runner."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runtime.backends.interface import Memory
from runtime.device import interop, transfer
from runtime.model.buffer import Buffer, Storage
from runtime.model.hazards import History
from runtime.streams.failure import Outcome

if TYPE_CHECKING:
    from runtime.device.queue import RunQueue
    from runtime.device.runner import Runner


class Allocation(Storage):
    """Storage on a runner, with the work that is pending on it."""

    shape: tuple[int, ...]
    aliases: weakref.WeakSet[Allocation] | tuple[()] = ()
    """Other allocations over some of the same memory, which only sharing it can bring about."""
    borrowed = False
    """Whether its user orders all access, so that an export need not wait."""
    origin: Outcome | None = None
    """How the run that produces it ends, if a run does."""

    def __init__(
        self,
        runner: Runner,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        memory: Memory = "device",
        *,
        address: int | None = None,
        owner: object = None,
        strides: tuple[int, ...] | None = None,
        readonly: bool = False,
        name: str = "array",
    ) -> None:
        super().__init__(shape, dtype, name, readonly=readonly, strides=strides)
        self.runner = runner
        self.memory = memory
        self.address = address
        """None for zeros that nothing has used yet."""
        self.owner = owner
        self.history: History[RunQueue] = History()
        self.last_write: dict[RunQueue, int] = {}
        self.last_read: dict[RunQueue, int] = {}
        self.claims_until_pruning = 64

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an Array lives on one runner and cannot be pickled; "
            "send `await array.numpy()`, or make it a graph's input or constant"
        )


class Array(Buffer):
    """A buffer with memory. Whatever touches it is ordered after the work pending on it."""

    storage: Allocation
    shape: tuple[int, ...]

    @property
    def runner(self) -> Runner:
        return self.storage.runner

    @property
    def memory(self) -> Memory:
        return self.storage.memory

    @property
    def address(self) -> int:
        """Where its first element is. Using this address is ordered with nothing."""
        start = self.storage.address or self.runner.locate(self.storage)
        return start + self.layout().offset * self.dtype.itemsize

    @property
    def extent(self) -> tuple[int, int]:
        """The lowest address that it touches, and the bytes from there to its highest."""
        moves = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        below = sum(min(move, 0) for move in moves)
        return self.address + below, sum(map(abs, moves)) + self.dtype.itemsize

    async def numpy(self) -> NDArray[Any]:
        """A copy of its values, as the work submitted so far leaves them."""
        return await transfer.download(self)

    async def assign(self, values: ArrayLike) -> None:
        """Overwrite it with host values, after the work submitted so far."""
        await transfer.assign(self, values)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return interop.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return interop.dlpack_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return interop.array_interface(self)

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise TypeError("reading an Array waits for the device: use `await array.numpy()`")
