"""Pooled memory. A block goes back to the pool when nothing refers to it any more.

Queues refer to all that their unfinished work uses, so that moment never comes too early.
"""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from enum import IntEnum
from functools import partial
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from runtime.backends.interface import Memory
from runtime.concurrency.wakeups import Job
from runtime.concurrency.workers import workers
from runtime.errors import OutOfMemory
from runtime.streams.engine import Engine
from runtime.streams.ordered_stream import Timeline

ALIGNMENT = 256
_IDLE_PINNED_BYTES = 256 << 20


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment


def _size_class(nbytes: int) -> int:
    """At most an eighth more than was asked for, so that near sizes share blocks."""
    return aligned(max(nbytes, 1), max(1 << nbytes.bit_length() >> 4, ALIGNMENT))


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


class Block:
    """The use of one allocation, for as long as this object lives."""

    __slots__ = ("_pool", "address", "memory", "nbytes", "reuse")

    def __init__(self, pool: Pool, address: int, nbytes: int, memory: Memory) -> None:
        self._pool = pool
        self.address = address
        self.nbytes = nbytes
        self.memory = memory
        self.reuse = Reuse.AT_ONCE

    def share(self, reuse: Reuse = Reuse.AT_ONCE) -> None:
        """Note that it has left our hands, so that it must outlive the runner."""
        self.reuse = max(self.reuse, reuse)
        self._pool._shared.add(self.address)

    def view(self, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int = 0) -> NDArray[Any]:
        return host_view(self.address + offset, shape, dtype, self)

    def words(self, count: int, offset: int = 0) -> memoryview:
        """Some of a pinned block as 64-bit words, which Python reads faster than NumPy's."""
        return self.view((count,), np.dtype(np.uint64), offset).data

    def __del__(self) -> None:
        self._pool._take_back(self)


class Pool:
    """One runner's device, pinned and managed memory."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self.capacity = capacity
        self._engine = engine
        self._owned: dict[int, tuple[Memory, int]] = {}
        self._idle: defaultdict[tuple[Memory, int], list[int]] = defaultdict(list)
        self._resting: dict[Reuse, list[int]] = {Reuse.AFTER_DEFAULT_STREAM: [], Reuse.NEVER: []}
        self._shared: set[int] = set()
        self._closed = False

    def take(self, nbytes: int, memory: Memory = "device") -> Block | None:
        """An idle block, if there is one."""
        nbytes = _size_class(nbytes)
        try:
            return Block(self, self._idle[memory, nbytes].pop(), nbytes, memory)
        except IndexError:
            return None

    async def allocate(self, nbytes: int, memory: Memory = "device") -> Block:
        if self._resting[Reuse.AFTER_DEFAULT_STREAM]:
            self._await_default_stream()
        if block := self.take(nbytes, memory):
            return block
        self.check(nbytes, memory)
        self._engine.tidy()
        while not (block := self.take(nbytes, memory)):  # another task may take what this one adds
            await self._replenish(nbytes, memory)
        return block

    def allocate_now(self, nbytes: int, memory: Memory = "device") -> Block:
        """*Blocks* if no block is idle."""
        while not (block := self.take(nbytes, memory)):
            with self._engine.device:
                self._grow(nbytes, memory)
        return block

    async def _replenish(self, nbytes: int, memory: Memory) -> None:
        engine, pinning = self._engine, memory == "pinned"
        grow = partial(self._grow, nbytes, memory)
        if self._idle_bytes(memory) > (_IDLE_PINNED_BYTES if pinning else self.capacity // 16):
            await self.trim()
        try:
            return await engine.offload(grow, stalls=pinning).result()
        except OutOfMemory:
            # Work in flight may be all that holds some memory.
            for event in engine.tidy():
                await engine.wait([event])
        await Job(gc.collect).result()  # and so may cycles, such as those through tracebacks
        await self.trim()
        return await engine.offload(grow, stalls=pinning).result()

    def check(self, nbytes: int, memory: Memory) -> None:
        if memory not in get_args(Memory):
            raise ValueError(f"memory is one of {get_args(Memory)}, not {memory!r}")
        if nbytes > self.capacity and (memory == "device" or not self._engine.gpu):
            name = self._engine.device.info.name
            raise OutOfMemory(f"{nbytes:,} bytes are needed, and {name} has {self.capacity:,}")

    def _grow(self, nbytes: int, memory: Memory) -> None:
        self._engine.check()
        nbytes = _size_class(nbytes)
        address = self._engine.device.allocate(nbytes, memory)
        self._owned[address] = memory, nbytes
        self._engine.stats.allocations += 1
        self._engine.stats.reserved_bytes += nbytes
        self._idle[memory, nbytes].append(address)

    async def trim(self) -> None:
        """Give idle memory back to the system."""
        with self._engine.lock:
            self._engine.tidy()
            idle = [
                a for each in [*self._idle.values(), *self._resting.values()] for a in _take(each)
            ]
        if idle:
            await self._engine.offload(lambda: self._free(idle), stalls=True).result()

    def close(self) -> None:
        """Free all but what other libraries still use. *Blocks.*"""
        self._closed = True
        self._idle.clear()
        self._free([address for address in list(self._owned) if address not in self._shared])

    def _await_default_stream(self) -> None:
        """Have a queue hold the blocks that rest there, so that they come back as any others do."""
        addresses = _take(self._resting[Reuse.AFTER_DEFAULT_STREAM])
        queue = Timeline(self._engine, 0, transient=True)
        queue.wait_for_stream(None, [Block(self, a, *self._owned[a][::-1]) for a in addresses])
        queue.record()

    def _idle_bytes(self, memory: Memory) -> int:
        idle = [
            size * len(each) for (kind, size), each in list(self._idle.items()) if kind == memory
        ]
        spent = [self._owned[address] for address in self._resting[Reuse.NEVER][:]]
        return sum(idle) + sum(size for kind, size in spent if kind == memory)

    def _free(self, addresses: list[int]) -> None:
        with self._engine.device:
            for address in addresses:
                if entry := self._owned.pop(address, None):
                    self._engine.device.free(address, entry[0])
                    self._engine.stats.reserved_bytes -= entry[1]

    def _take_back(self, block: Block) -> None:
        """This runs in finalisers, on any thread: it takes no lock and calls no driver."""
        shared = (address := block.address) in self._shared
        self._shared.discard(address)
        if not self._closed:
            home = (
                self._resting[block.reuse]
                if block.reuse
                else self._idle[block.memory, block.nbytes]
            )
            home.append(address)
        elif shared and not sys.is_finalizing():
            workers.start(self._engine.stalls.counted(partial(self._free, [address])))


def _take(addresses: list[int]) -> list[int]:
    """Empty a list that finalisers may be adding to."""
    return [addresses.pop() for _ in range(len(addresses))]
