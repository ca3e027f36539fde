"""Copying values into and out of arrays.

The event loop's thread copies a small transfer itself, through one pinned block. Worker threads
copy a large one piece by piece, and the device moves each piece while they fill the next.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runtime.backends.interface import Memory
from runtime.concurrency.wakeups import run_blocking
from runtime.concurrency.workers import CORES
from runtime.device import interop
from runtime.device.queue import RunQueue
from runtime.device.resources import Allocation, Resources, address_of, allocation_of
from runtime.device.staging import CHUNK_BYTES
from runtime.device.values import Converter, check_kind, may_overflow, overflow_error
from runtime.kernels.kernel import kernel
from runtime.kernels.primitives import copy
from runtime.kernels.reducers import Max
from runtime.limits import MAX_INLINE_COPY
from runtime.model.buffer import Buffer
from runtime.model.storage import as_dtype, as_shape
from runtime.streams.claims import Results
from runtime.streams.pool import Block, host_view
from runtime.streams.tracked_stream import DriverCall, TrackedStream

_THREADS = min(max(CORES - 1, 1), 8)  # a core is left for the event loop
_MAX_PIECE_BYTES = 16 << 20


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


async def _in_pieces(
    values: NDArray[Any], array: Buffer, move: Callable[[NDArray[Any], int], None], staged: bool
) -> None:
    """Have worker threads call `move` with each piece of `values`, and its address in `array`."""
    engine, address = allocation_of(array).resources.engine, address_of(array)
    itemsize = array.dtype.itemsize
    # Each piece takes the GIL from the event loop once, so they are as large as sharing allows.
    share = max(values.size * itemsize // _THREADS, MAX_INLINE_COPY)
    piece_bytes = min(share, CHUNK_BYTES if staged else _MAX_PIECE_BYTES)
    pieces = deque(_pieces(values, piece_bytes // itemsize))

    def work() -> None:
        while True:
            try:
                piece, start = pieces.popleft()
            except IndexError:
                return
            engine.check()
            move(piece, address + start * itemsize)

    try:
        for job in [engine.offload(work) for _ in range(min(_THREADS, len(pieces)))]:
            await job.result()
    finally:
        pieces.clear()


def _copy(stream: TrackedStream, source: int, target: int, nbytes: int) -> Callable[[], None]:
    return partial(stream.stream.native.copy, source, target, nbytes)


async def upload(
    resources: Resources,
    values: NDArray[Any],
    dtype: np.dtype[Any],
    memory: Memory,
    what: str,
    room: int = 0,
) -> Buffer:
    """A new array. `values` is not read again once this has returned."""
    as_shape(values.shape)
    array = Buffer(storage := await resources.empty(values.shape, dtype, memory, room))
    direct = memory == "pinned" or not resources.target.separate_memory
    store = Converter(dtype, what).store
    small = max(storage.nbytes(), values.nbytes) <= MAX_INLINE_COPY

    def write(piece: NDArray[Any], address: int) -> None:
        store(piece, host_view(address, piece.shape, dtype, array))

    def send(piece: NDArray[Any], address: int, block: Block, offset: int = 0) -> None:
        store(piece, staged := block.view(piece.shape, dtype, offset))
        stream.call(_copy(stream, block.address + offset, address, staged.nbytes), claims, block)

    def send_through_chunk(piece: NDArray[Any], address: int) -> None:
        with resources.staging.chunk() as chunk:
            send(piece, address, chunk.block, chunk.offset)
            chunk.in_use_until = stream.end()

    def at_once(move: Callable[..., None], *staging: Block) -> None:
        with resources.engine.lock:  # so that another thread cannot close the runner meanwhile
            resources.engine.check()
            move(values, address_of(array), *staging)

    if direct:
        at_once(write) if small else await _in_pieces(values, array, write, False)
        return array
    stream = resources.housekeeping if small else resources.tracked_stream()
    claims = stream.claims([], [array])
    if small:
        at_once(send, await resources.staging.bounce(storage.nbytes()))
        stream.end()
    else:
        await resources.staging.reserve_chunks()
        await _in_pieces(values, array, send_through_chunk, True)
    return array


@kernel
def narrow(index: Any, source: Any, target: Any, overflowed: Any) -> None:
    value = source[index]
    target[index] = value
    overflowed.combine(math.isfinite(value) and math.isinf(target[index]))


async def copy_of(
    resources: Resources,
    values: object,
    dtype: np.dtype[Any] | None,
    memory: Memory = "device",
    what: str = "the array",
    room: int = 0,
) -> Buffer:
    """A new array with the values of anything array-like, if they keep their kind and fit."""
    resources.engine.check()
    if not (isinstance(values, Buffer) or Converter.on_device(values)):
        host = Converter(dtype, what).as_numpy(values)
        return await upload(resources, host, dtype or as_dtype(host.dtype), memory, what, room)
    source = values if isinstance(values, Buffer) else Buffer(interop.adopt(resources, values))
    await resources.reserve([source])
    dtype = dtype or source.dtype
    if not np.can_cast(source.dtype, dtype):
        check_kind(source.dtype, dtype, what)
        if dtype.kind in "iu":
            raise TypeError(f"{what} is {dtype}, which not every {source.dtype} fits")
    array = Buffer(await resources.empty(source.layout().shape, dtype, memory, room))
    queue, command = RunQueue(resources), copy(source, array)
    if may_overflow(source.dtype, dtype):
        overflowed = Buffer(Allocation(resources, (), np.dtype(bool)))
        await queue.submit(narrow.command(array.shape, source, array, Max(overflowed)))
        if await download(overflowed):
            raise overflow_error(what, dtype)
    else:
        await queue.submit(command)
    return array


async def download(array: Buffer) -> NDArray[Any]:
    resources, shape, dtype = allocation_of(array).resources, array.layout().shape, array.dtype
    await resources.reserve([array])
    if not array.contiguous:
        source, array = array, Buffer(await resources.empty(shape, dtype))
        await RunQueue(resources).submit(copy(source, array))
    stream, nbytes = resources.tracked_stream(), math.prod(shape) * dtype.itemsize
    address, claims = address_of(array), stream.claims([array])
    direct = allocation_of(array).memory == "pinned" or not resources.target.separate_memory
    large = nbytes > resources.target.copied_result_bytes
    if not direct and large and (block := await resources.staging.result(nbytes)):
        stream.call(_copy(stream, address, block.address, nbytes), claims, block)
        await stream
        return block.view(shape, dtype)
    values = np.empty(shape, dtype)

    def read(piece: NDArray[Any], address: int) -> None:
        piece[...] = host_view(address, piece.shape, dtype, array)

    def fetch(piece: NDArray[Any], address: int) -> None:
        own = resources.tracked_stream()
        with resources.staging.chunk() as chunk:
            own.call(_copy(own, address, chunk.block.address + chunk.offset, piece.nbytes), {})
            own.end().block()
            piece[...] = chunk.block.view(piece.shape, dtype, chunk.offset)

    if nbytes > MAX_INLINE_COPY:
        if not direct:
            await resources.staging.reserve_chunks()
        move = read if direct else fetch
        stream.submit_host(
            lambda _: run_blocking(_in_pieces(values, array, move, not direct)),
            claims,
            needs_results=True,
        )
    elif direct and resources.target.separate_memory:  # a driver's copy from pinned memory blocks
        stream.submit_host(lambda _: read(values, address), claims, needs_results=True)
    else:
        bounce = await resources.staging.bounce(nbytes)

        def take() -> tuple[()]:
            """Whoever sees the copy end calls this, since the runner may close straight after."""
            read(values, bounce.address)
            return ()

        stream.submit_fallible(
            DriverCall(_copy(stream, address, bounce.address, nbytes), claims, bounce), take
        )
    await stream
    return values


async def assign(array: Buffer, values: ArrayLike) -> None:
    resources, what = allocation_of(array).resources, "the array"
    if array.readonly:
        raise ValueError(f"{array!r} is read-only")
    source = Converter(array.dtype, what).as_numpy(values)
    if source.shape != array.shape:
        raise ValueError(f"values of shape {source.shape} do not fit {array!r}")
    # Going through a new array makes the change all or nothing, even if this is cancelled.
    packed = await upload(resources, source, array.dtype, "device", what)
    if not array.contiguous:
        await (queue := RunQueue(resources)).submit(copy(packed, array))
        return await queue
    await resources.reserve([array])
    stream = resources.tracked_stream()
    issue = _copy(stream, address_of(packed), address_of(array), packed.storage.nbytes())
    stream.submit(DriverCall(issue, stream.claims([packed], [array]), results=Results([array])))
    return await stream
