"""The workspace of a reduction."""

from __future__ import annotations

from functools import partial

from runtime.model.command import COUNTER_BYTES
from runtime.streams.pool import Block, Pool
from runtime.streams.tracked_stream import TrackedStream


class ReduceMemory:
    """The device counters and the grid buffer of partials that reducing kernels work in.

    Each queue has one, from the pool, so no two running launches share it. It only grows. A launch
    leaves the counters at zero, ready for the next. The identity is compiled into the kernel, and
    the result goes straight to the reducer's own buffer.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.block: Block | None = None

    @property
    def nbytes(self) -> int:
        return self.block.shelf.nbytes if self.block else 0

    async def reserve(self, nbytes: int, stream: TrackedStream) -> Block:
        """At least `nbytes`, ready for the next launch on `stream`."""
        if self.block is None or self.block.shelf.nbytes < nbytes:
            block = await self._pool.allocate(nbytes)
            stream.call(partial(stream.stream.native.zero, block.address, COUNTER_BYTES), {}, block)
            self.block = block
        return self.block
