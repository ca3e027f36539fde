"""Pooled memory. A block goes back to the pool when nothing refers to it any more.

Unfinished work refers to every block that it uses, so no block is reused too early.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import partial
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from runtime.backends.interface import ALIGNMENT, Memory, Target
from runtime.concurrency.jobs import Job
from runtime.errors import OutOfMemory
from runtime.streams.engine import Engine
from runtime.streams.ordered_stream import StreamPool
from runtime.streams.tracked_stream import TrackedStream

_IDLE_PINNED_BYTES = 256 << 20


def _size_class(nbytes: int) -> int:
    """At most an eighth more than was asked for, so that near sizes share blocks."""
    return Target.aligned(max(nbytes, 1), max(1 << nbytes.bit_length() >> 4, ALIGNMENT))


def host_view(
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    owner: object,
    strides: tuple[int, ...] | None = None,
    readonly: bool = False,
) -> NDArray[Any]:
    """A NumPy array over raw memory, which keeps `owner` alive. Strides are in bytes."""
    interface = {
        "version": 3,
        "data": (address or ALIGNMENT, readonly),  # an empty array may have no address
        "shape": shape,
        "strides": strides,
        "typestr": f"V{dtype.itemsize}",
    }
    return np.asarray(_Exposed(interface, owner)).view(dtype)


class _Exposed:
    def __init__(self, interface: dict[str, object], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


class Reuse(IntEnum):
    """When a block can serve again, once nothing refers to it."""

    AT_ONCE = 0
    AFTER_DEFAULT_STREAM = 1
    """Another library may still have work on it there."""
    NEVER = 2
    """It must be freed, which waits for every stream and forgets any advice."""


class Shelf:
    """The pool's idle allocations of one size and kind of memory."""

    def __init__(self, pool: Pool, nbytes: int, memory: Memory) -> None:
        self.pool, self.nbytes, self.memory = pool, nbytes, memory
        self.idle: list[int] = []

    def take(self) -> Block | None:
        try:
            return Block(self, self.idle.pop())
        except IndexError:
            return None


class Block:
    """The use of one allocation, for as long as this object lives."""

    reuse = Reuse.AT_ONCE
    on_release: Callable[[], object] | None = None
    """Set on every block that cannot simply go back to its shelf."""

    def __init__(self, shelf: Shelf, address: int) -> None:
        self.shelf, self.address = shelf, address

    def share(self, reuse: Reuse = Reuse.AT_ONCE) -> Block:
        """Note that a caller or another library holds it, so that it must outlive the runner."""
        self.reuse_only(reuse)
        self.shelf.pool.shared.add(self.address)
        return self

    def reuse_only(self, reuse: Reuse) -> None:
        self.reuse, self.on_release = max(self.reuse, reuse), self.on_release or (lambda: None)

    def view(self, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int = 0) -> NDArray[Any]:
        return host_view(self.address + offset, shape, dtype, self)

    def words(self, count: int, offset: int = 0) -> memoryview:
        """Some of a pinned block as 64-bit words, which Python reads faster than NumPy's."""
        return self.view((count,), np.dtype(np.uint64), offset).data

    def __del__(self) -> None:
        """It may run in any thread, so it takes no lock and calls no driver."""
        if self.on_release:
            self.on_release()
            self.shelf.pool.take_back(self.shelf, self.address, self.reuse)
        else:
            self.shelf.idle.append(self.address)


class Pool:
    """One runner's device, pinned and managed memory."""

    def __init__(self, engine: Engine, streams: StreamPool) -> None:
        self.capacity = engine.device.memory_info().total
        self.shared: set[int] = set()
        self._engine, self._streams = engine, streams
        self._shelves: dict[tuple[int, Memory], Shelf] = {}
        self._owned: dict[int, Shelf] = {}
        self._pending_reuse: dict[Reuse, list[int]] = {
            Reuse.AFTER_DEFAULT_STREAM: [],
            Reuse.NEVER: [],
        }
        self._closed = False

    def shelf(self, nbytes: int, memory: Memory = "device") -> Shelf:
        """Where the blocks for this many bytes are. A caller that often needs one may keep it."""
        key = _size_class(nbytes), memory
        return self._shelves.get(key) or self._shelves.setdefault(key, Shelf(self, *key))

    async def allocate(self, nbytes: int, memory: Memory = "device") -> Block:
        if self._pending_reuse[Reuse.AFTER_DEFAULT_STREAM]:
            self._await_default_stream()
        shelf = self.shelf(nbytes, memory)
        if block := shelf.take():
            return block
        self.check(nbytes, memory)
        self._engine.unfinished()  # finished work may still hold a block
        while not (block := shelf.take()):  # another task may take what this one adds
            await self._replenish(shelf)
            self._engine.check()
        return block

    def allocate_now(self, nbytes: int, memory: Memory = "device") -> Block:
        """It blocks if no block is idle."""
        shelf = self.shelf(nbytes, memory)
        while not (block := shelf.take()):
            self._grow(shelf)
        return block

    async def _replenish(self, shelf: Shelf) -> None:
        engine, pinning = self._engine, shelf.memory == "pinned"
        grow = partial(self._grow, shelf)
        if self._idle_bytes(shelf.memory) > (
            _IDLE_PINNED_BYTES if pinning else self.capacity // 16
        ):
            await self.trim()
        try:
            return await engine.offload(grow, stalls=pinning).result()
        except OutOfMemory:
            await engine.wait_for_all(issued_only=True)  # work in flight may be all that holds some
        await Job(gc.collect).result()  # and so may cycles, such as those through tracebacks
        await self.trim()
        return await engine.offload(grow, stalls=pinning).result()

    def check(self, nbytes: int, memory: Memory) -> None:
        if memory not in get_args(Memory):
            raise ValueError(f"memory is one of {get_args(Memory)}, not {memory!r}")
        on_device = memory == "device" or not self._engine.target.separate_memory
        if nbytes > self.capacity and on_device:
            name = self._engine.device.info.name
            raise OutOfMemory(f"{nbytes:,} bytes are needed, and {name} has {self.capacity:,}")

    def _grow(self, shelf: Shelf) -> None:
        self._engine.check()
        address = self._engine.device.allocate(shelf.nbytes, shelf.memory)
        self._owned[address] = shelf
        self._engine.stats.allocations += 1
        self._engine.stats.reserved_bytes += shelf.nbytes
        shelf.idle.append(address)

    async def trim(self) -> None:
        """Give idle memory back to the system."""
        self._engine.unfinished()
        lists = [
            *(shelf.idle for shelf in list(self._shelves.values())),
            *self._pending_reuse.values(),
        ]
        if idle := [address for each in lists for address in _take_all(each)]:
            await self._engine.offload(lambda: self._free(idle), stalls=True).result()

    def close(self) -> None:
        """Free all but what callers and other libraries still use. It blocks."""
        self._closed = True
        for shelf in list(self._shelves.values()):
            shelf.idle.clear()
        self._free([address for address in list(self._owned) if address not in self.shared])

    def _await_default_stream(self) -> None:
        """Hold the blocks that wait for the default stream until its current work has ended."""
        addresses = _take_all(self._pending_reuse[Reuse.AFTER_DEFAULT_STREAM])
        stream = TrackedStream(self._streams)
        stream.follow_foreign(None, [Block(self._owned[each], each) for each in addresses])
        stream.end()

    def _idle_bytes(self, memory: Memory) -> int:
        counts = [(shelf, len(shelf.idle)) for shelf in list(self._shelves.values())]
        counts += [(self._owned[address], 1) for address in self._pending_reuse[Reuse.NEVER][:]]
        return sum(shelf.nbytes * count for shelf, count in counts if shelf.memory == memory)

    def _free(self, addresses: list[int]) -> None:
        for address in addresses:
            if shelf := self._owned.pop(address, None):
                self._engine.device.free(address, shelf.memory)
                self._engine.stats.reserved_bytes -= shelf.nbytes

    def take_back(self, shelf: Shelf, address: int, reuse: Reuse) -> None:
        self.shared.discard(address)
        if not self._closed:
            (self._pending_reuse[reuse] if reuse else shelf.idle).append(address)
        elif not sys.is_finalizing():
            self._engine.stall(partial(self._free, [address]))


def _take_all(addresses: list[int]) -> list[int]:
    """Empty a list that other threads may be adding to and taking from."""
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(addresses.pop())
    return taken
