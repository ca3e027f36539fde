"""Gathering arrays of one shape and dtype as the rows of a larger one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.backends.interface import Memory
from runtime.concurrency.wakeups import checkpoint
from runtime.device.array import Array
from runtime.device.resources import Resources, address_of
from runtime.language.codegen.launch.geometry import power_of_two
from runtime.limits import MAX_INLINE_COPY
from runtime.streams.claims import Results
from runtime.streams.pool import host_view
from runtime.streams.tracked_stream import DriverCall

_UNPINNED_BYTES = 1 << 18  # copying so few again, to pinned memory, costs less than an Array does


async def stack(resources: Resources, rows: Sequence[Any]) -> NDArray[Any] | Array:
    """The rows are all NumPy's, or all contiguous Arrays that have memory. The result may share
    theirs."""
    first = rows[0]
    if len(rows) == 1:
        return first[None]  # type: ignore[no-any-return]
    nbytes, on_device = len(rows) * first.nbytes, isinstance(first, Array)
    if not on_device and nbytes <= _UNPINNED_BYTES:
        return np.array(rows)
    room = power_of_two(nbytes)  # so that batches of many lengths reuse a few blocks
    memory: Memory = "device" if on_device else "pinned"
    array = Array(await resources.empty((len(rows), *first.shape), first.dtype, memory, room))
    if on_device:
        _copy_on_device(resources, rows, array)
    else:
        await _copy_on_host(resources, rows, array)
    return array


def _copy_on_device(resources: Resources, rows: Sequence[Array], array: Array) -> None:
    stream, start, nbytes = resources.tracked_stream(), address_of(array), array.strides[0]
    sources = list(map(address_of, rows))

    def issue() -> None:
        for number, source in enumerate(sources if array.size else ()):
            stream.stream.native.copy(source, start + number * nbytes, nbytes)

    stream.submit(DriverCall(issue, stream.claims(rows, [array]), results=Results([array])))


async def _copy_on_host(resources: Resources, rows: Sequence[NDArray[Any]], array: Array) -> None:
    target, engine = host_view(address_of(array), array.shape, array.dtype, array), resources.engine
    if not (step := MAX_INLINE_COPY // rows[0].nbytes):
        copies = [
            engine.offload(partial(np.copyto, *each)) for each in zip(target, rows, strict=True)
        ]
        for job in copies:
            await job.result()
        return
    # A thread would take the GIL from the event loop once for each of these short rows.
    for start in range(0, len(rows), step):
        if start:
            await checkpoint()
        with engine.lock:  # so that another thread cannot close the runner meanwhile
            engine.check()
            target[start : start + step] = rows[start : start + step]
