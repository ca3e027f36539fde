"""The workspace of a reduction."""

from __future__ import annotations

from runtime.model.command import COUNTER_BYTES
from runtime.streams.ordered_stream import Timeline
from runtime.streams.pool import Block, Pool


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
        return self.block.nbytes if self.block else 0

    async def reserve(self, nbytes: int, queue: Timeline) -> Block:
        """At least `nbytes`, ready for the next launch on `queue`."""
        if self.block is None or self.block.nbytes < nbytes:
            block = await self._pool.allocate(nbytes)
            queue.enqueue(lambda stream: stream.zero(block.address, COUNTER_BYTES), block)
            self.block = block
        return self.block
