"""All that an open runner owns, and the storage that it hands out."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, cast

import numpy as np

from runtime.backends.interface import Device, Memory
from runtime.device.staging import Staging
from runtime.model.buffer import Buffer
from runtime.model.storage import Storage
from runtime.streams.claims import ClaimedStorage
from runtime.streams.engine import DriverHandles, Engine
from runtime.streams.loader import Loader
from runtime.streams.ordered_stream import StreamPool
from runtime.streams.pool import Block, Pool
from runtime.streams.tracked_stream import TrackedStream


class Allocation(ClaimedStorage):
    """The storage of an `Array`."""

    shape: tuple[int, ...]
    resident = True
    borrowed = False
    """Whether its user orders all access, so that an export need not wait."""

    def __init__(
        self,
        resources: Resources,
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
        self.resources, self.memory = resources, memory
        self.address = address
        """None for zeros that nothing has used yet."""
        self.owner = owner
        """What keeps its memory alive."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an Array lives on one runner and cannot be pickled; "
            "send `await array.numpy()`, or make it a graph's input or constant"
        )


def allocation_of(buffer: Buffer) -> Allocation:
    return cast(Allocation, buffer.storage)


def address_of(buffer: Buffer) -> int:
    """Where an array's first element is."""
    storage = allocation_of(buffer)
    return storage.resources.locate(storage) + buffer.first_byte


def extent_of(buffer: Buffer) -> tuple[int, int]:
    """The lowest address that an array touches, and the bytes from there to its highest."""
    moves = [(n - 1) * step for n, step in zip(buffer.layout().shape, buffer.strides, strict=True)]
    below = sum(min(move, 0) for move in moves)
    return address_of(buffer) + below, sum(map(abs, moves)) + buffer.dtype.itemsize


class Resources:
    def __init__(self, runner: Any, device: Device) -> None:
        """It blocks."""
        self.runner, self.device, self.target = runner, device, device.target
        self.engine = engine = Engine(device)
        self.streams = StreamPool(engine)
        self.pool, self.loader = Pool(engine, self.streams), Loader(engine)
        self.staging = Staging(self.pool)
        self.housekeeping = self.tracked_stream()
        """For zeroing and small uploads, which wait for nothing."""
        self.shared: weakref.WeakKeyDictionary[Allocation, tuple[int, int]]
        self.shared = weakref.WeakKeyDictionary()
        """The address ranges of the allocations that other libraries can see."""

    def tracked_stream(self, priority: int = 0) -> TrackedStream:
        return TrackedStream(self.streams, priority)

    def natives(self) -> DriverHandles:
        return DriverHandles(self.engine)

    async def empty(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], memory: Memory = "device", room: int = 0
    ) -> Allocation:
        """Storage full of junk, for a caller that will overwrite it all.

        It takes at least `room` bytes, so that arrays of many sizes can reuse one block.
        """
        storage = Allocation(self, shape, dtype, memory)
        storage.owner = block = await self.pool.allocate(max(storage.nbytes(), room), memory)
        storage.address = block.address
        return storage

    def own_allocation(self, buffer: Buffer) -> Allocation:
        storage = buffer.storage
        if not isinstance(storage, Allocation):
            raise ValueError(f"{buffer!r} belongs to a graph, and has memory only in its runs")
        if storage.resources is not self:
            raise ValueError(
                f"{buffer!r} lives on another runner, {storage.resources.runner!r}; "
                "move it with `await runner.array(await x.numpy())`"
            )
        return storage

    async def reserve(self, buffers: Iterable[Buffer], written: Sequence[Buffer] = ()) -> None:
        """Check that one command or run can use these arrays together, and give them memory."""
        self.engine.check()
        storages = {self.own_allocation(buffer): None for buffer in buffers}
        for buffer in written:
            if any(alias in storages for alias in self.own_allocation(buffer).aliases):
                raise ValueError(
                    f"{buffer!r} is written, and shares memory with another array in use; "
                    "import the memory once and take views of that array"
                )
        for storage in storages:
            if storage.address is None:
                self._zero(storage, await self.pool.allocate(storage.nbytes(), storage.memory))

    def locate(self, storage: Storage) -> int:
        """The address of an array's storage. It blocks briefly if that needs a new allocation."""
        assert isinstance(storage, Allocation)
        if storage.address is None:
            self._zero(storage, self.pool.allocate_now(storage.nbytes(), storage.memory))
        return cast(int, storage.address)

    def _zero(self, storage: Allocation, block: Block) -> None:
        stream = self.housekeeping
        with self.engine.lock:
            if storage.address is None:
                zero = partial(stream.stream.native.zero, block.address, storage.nbytes())
                stream.call(zero, stream.claims([], [Buffer(storage)]), block)
                stream.end()
                storage.address, storage.owner = block.address, block
