"""The pinned memory through which values travel between the host and a GPU.

The driver is never given pageable memory, since such a copy blocks. Pinning stalls the whole
device, so pinned blocks are kept and come in few sizes.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from runtime.limits import MAX_INLINE_COPY, MAX_PINNED_RESULT, MAX_PINNED_RESULTS
from runtime.streams.point import Point
from runtime.streams.pool import Block, Pool

CHUNK_BYTES = 2 << 20
_CHUNKS = 16
_TINY_BYTES = 16 << 10


@dataclass
class Chunk:
    block: Block
    offset: int
    in_use_until: Point | None = None


class Staging:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._chunks: SimpleQueue[Chunk] = SimpleQueue()
        self._block: Block | None = None
        self._lock = threading.RLock()
        self._result_bytes = 0

    async def bounce(self, nbytes: int) -> Block:
        """A block for a transfer that the event loop's thread copies itself."""
        room = _TINY_BYTES if nbytes <= _TINY_BYTES else MAX_INLINE_COPY
        return await self._pool.allocate(room, "pinned")

    async def reserve_chunks(self) -> None:
        if self._block is None:
            block = await self._pool.allocate(_CHUNKS * CHUNK_BYTES, "pinned")
            with self._lock:
                if self._block is None:
                    self._block = block
                    for number in range(_CHUNKS):
                        self._chunks.put(Chunk(block, number * CHUNK_BYTES))

    @contextmanager
    def chunk(self) -> Iterator[Chunk]:
        """One of the chunks that large transfers take turns with. It blocks until one is free."""
        chunk = self._chunks.get()
        try:
            if chunk.in_use_until:
                chunk.in_use_until.block()
            yield chunk
        finally:
            self._chunks.put(chunk)

    async def result(self, nbytes: int) -> Block | None:
        """A block that a caller may keep as a result. None beyond the bounds on those."""
        nbytes = self._pool.shelf(nbytes, "pinned").nbytes
        with self._lock:
            if nbytes > MAX_PINNED_RESULT or self._result_bytes + nbytes > MAX_PINNED_RESULTS:
                return None
            self._result_bytes += nbytes
        try:
            block = await self._pool.allocate(nbytes, "pinned")
        except BaseException:
            self._release(nbytes)
            raise
        block.on_release = partial(self._release, nbytes)
        block.share()
        return block

    def _release(self, nbytes: int) -> None:
        with self._lock:
            self._result_bytes -= nbytes
