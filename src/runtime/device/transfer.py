"""Moving values between ordinary host memory and arrays.

The driver is never given pageable memory, since such a copy blocks. A small transfer passes through
one pinned block on the event loop; a large one through a few pinned chunks, on worker threads.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runtime.backends.interface import Event, Memory, Stream
from runtime.concurrency.wakeups import Condition
from runtime.concurrency.workers import CORES
from runtime.device.values import as_host_array, convert
from runtime.kernels.primitives import copy
from runtime.model.buffer import as_shape
from runtime.streams.pool import Block, host_view

if TYPE_CHECKING:
    from runtime.device.array import Array
    from runtime.device.runner import Runner

SMALL_BYTES = 1 << 20
"""The most that the event loop's thread copies itself."""
_TINY_BYTES = 16 << 10
_CHUNK_BYTES = 4 << 20
_THREADS = min(max(CORES - 1, 1), 8)  # a core is left for the event loop


class _Lane(NamedTuple):
    block: Block
    offset: int
    stream: Stream
    event: Event


def _pieces(values: NDArray[Any], limit: int, start: int = 0) -> Iterator[tuple[NDArray[Any], int]]:
    """Views of up to `limit` elements, each with where it starts in C order."""
    if values.size <= limit:
        yield values, start
        return
    row = values.size // len(values)
    step = max(limit // row, 1)
    for index in range(0, len(values), step):
        piece = values[index : index + step] if row <= limit else values[index]
        yield from _pieces(piece, limit, start + index * row)


class Staging:
    """The pinned chunks that all of a runner's large transfers take turns with."""

    def __init__(self, runner: Runner) -> None:
        self._engine, self._pool = runner.engine, runner.pool
        self._lanes: SimpleQueue[_Lane] = SimpleQueue()
        self._reserved, self._reserving = not self._engine.gpu, False
        self._changed = Condition()

    async def reserve(self) -> None:
        await self._changed.until(lambda: not self._reserving)
        if self._reserved:
            return
        self._reserving = True
        try:
            block = await self._pool.allocate(_THREADS * _CHUNK_BYTES, "pinned")
            for lane in await self._engine.offload(partial(self._open_lanes, block)).result():
                self._lanes.put(lane)
            self._reserved = True
        finally:
            self._reserving = False
            self._changed.notify()

    async def bounce(self, nbytes: int) -> Block:
        """A pinned block for a small transfer. Few sizes serve, since pinning stalls the device."""
        return await self._pool.allocate(
            _TINY_BYTES if nbytes <= _TINY_BYTES else SMALL_BYTES, "pinned"
        )

    def _open_lanes(self, block: Block) -> list[_Lane]:
        engine, offsets = self._engine, range(0, _THREADS * _CHUNK_BYTES, _CHUNK_BYTES)
        return [_Lane(block, offset, engine.stream(0), engine.event(False)) for offset in offsets]

    async def upload(self, values: NDArray[Any], array: Array, what: str) -> None:
        def move(piece: NDArray[Any], address: int) -> None:
            if not self._engine.gpu:
                return convert(piece, host_view(address, piece.shape, array.dtype, array), what)
            with self._lane() as lane:
                staged = lane.block.view(piece.shape, array.dtype, lane.offset)
                convert(piece, staged, what)
                return _copy(lane, lane.block.address + lane.offset, address, staged.nbytes)

        await self._spread(values, array, move)

    async def download(self, array: Array, values: NDArray[Any]) -> None:
        def move(piece: NDArray[Any], address: int) -> None:
            if not self._engine.gpu:
                piece[...] = host_view(address, piece.shape, array.dtype, array)
                return
            with self._lane() as lane:
                _copy(lane, address, lane.block.address + lane.offset, piece.nbytes)
                piece[...] = lane.block.view(piece.shape, array.dtype, lane.offset)

        await self._spread(values, array, move)

    @contextlib.contextmanager
    def _lane(self) -> Iterator[_Lane]:
        lane = self._lanes.get()
        try:
            yield lane
        finally:
            self._lanes.put(lane)

    async def _spread(
        self, values: NDArray[Any], array: Array, move: Callable[[NDArray[Any], int], None]
    ) -> None:
        address, itemsize = array.address, array.dtype.itemsize
        pieces = deque(_pieces(values, _CHUNK_BYTES // itemsize))

        def work() -> None:
            while True:
                try:
                    piece, start = pieces.popleft()
                except IndexError:
                    return
                self._engine.check()
                move(piece, address + start * itemsize)

        try:
            for job in [self._engine.offload(work) for _ in range(min(_THREADS, len(pieces)))]:
                await job.result()
        finally:
            pieces.clear()


def _copy(lane: _Lane, source: int, destination: int, nbytes: int) -> None:
    lane.stream.copy(source, destination, nbytes)
    lane.stream.record(lane.event)
    lane.event.wait()


async def upload(
    runner: Runner,
    values: NDArray[Any],
    dtype: np.dtype[Any],
    memory: Memory,
    what: str,
    room: int = 0,
) -> Array:
    """A new array. `values` is not read again once this has returned."""
    as_shape(values.shape)
    array = await runner.empty(values.shape, dtype, memory, room)
    address, nbytes = array.address, array.storage.nbytes()
    if max(nbytes, values.nbytes) > SMALL_BYTES:
        await runner.staging.reserve()
        await runner.staging.upload(values, array, what)
    elif not runner.engine.gpu or memory == "pinned":
        convert(values, host_view(address, values.shape, dtype, array), what)
    elif nbytes:
        staged = await runner.staging.bounce(nbytes)
        convert(values, staged.view(values.shape, dtype), what)
        queue = runner.housekeeping
        with queue.claiming([], [array]):
            queue.enqueue(lambda s: s.copy(staged.address, address, nbytes), (staged, array))
        queue.record()
    return array


async def download(array: Array) -> NDArray[Any]:
    runner = array.runner
    await runner.reserve([array])
    queue = runner.transient_queue()
    if not array.contiguous:
        source, array = array, await runner.empty(array.shape, array.dtype)
        await queue.submit(copy(source, array))
    values = np.empty(array.shape, array.dtype)
    address, nbytes = array.address, values.nbytes
    if nbytes > SMALL_BYTES or array.memory == "pinned":  # a pinned-to-pinned copy blocks too
        await runner.staging.reserve()

        async def stage() -> None:
            await runner.engine.wait([ready])
            await runner.staging.download(array, values)

        with queue.claiming([array], []):
            ready = queue.record()
            queue.enqueue_host(stage, array)
        await queue
    else:
        staged = await runner.staging.bounce(nbytes)
        staged_view = staged.view(array.shape, array.dtype)
        with queue.claiming([array], []):
            if nbytes:
                queue.enqueue(lambda s: s.copy(address, staged.address, nbytes), (staged, array))
        # Whoever sees the copy end takes the values, since the runner may close straight after.
        queue.when_finished(partial(np.copyto, values, staged_view))
        await queue
    return values


async def assign(array: Array, values: ArrayLike) -> None:
    runner, what = array.runner, "the array"
    if array.storage.readonly:
        raise ValueError(f"{array!r} is read-only")
    source = as_host_array(values, array.dtype, what)
    if source.shape != array.shape:
        raise ValueError(f"values of shape {source.shape} do not fit {array!r}")
    # Going through a new array makes the change all or nothing, even if this is cancelled.
    packed = await upload(runner, source, array.dtype, "device", what)
    queue = runner.transient_queue()
    if not array.contiguous:
        await queue.submit(copy(packed, array))
    elif nbytes := packed.storage.nbytes():
        await runner.reserve([array])
        addresses = packed.address, array.address
        with queue.claiming([packed], [array]):
            queue.enqueue(lambda stream: stream.copy(*addresses, nbytes), (packed, array))
    await queue
