"""Recording a stream task's work as a node of a native graph."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from runtime.backends.interface import NativeGraph, Node, Stream
from runtime.device.host_command import Placement
from runtime.model.buffer import Buffer, Storage
from runtime.streams.pool import Block


class Recording:
    """It owns whatever the recorded work needs, so it must live as long as the graph."""

    def __init__(
        self,
        call: Callable[[Stream, Placement], None],
        writes: Sequence[Buffer],
        placement: Placement,
    ) -> None:
        self._call, self._writes, self._placement = call, writes, placement
        # Libraries keep a workspace for each stream, so recordings that may overlap need their own.
        self._stream = placement.resources.device.stream(0)
        self._kept: list[object] = []

    def add_to(
        self, graph: NativeGraph, after: Sequence[Node], has_values: Callable[[Storage], bool]
    ) -> Node:
        """`has_values` says whether a storage holds its real values already. It blocks."""
        self._warm_up(has_values)
        with ExitStack() as routing:
            if cupy := sys.modules.get("cupy"):
                routing.enter_context(self._private_cupy_memory(cupy))
                self._warm_up(has_values)  # a pool cannot grow during a capture
            work = partial(self._call, self._stream, self._placement)
            return graph.add_captured(self._stream, work, after)

    @contextmanager
    def _private_cupy_memory(self, cupy: Any) -> Iterator[None]:
        """CuPy would reuse or free what the graph still uses: temporaries, and the FFT plans that
        it caches for this thread. The back end does the same for PyTorch."""
        with self._placement.resources.device:
            pool = cupy.cuda.MemoryPool()
            _take_fft_plans(cupy)
            try:
                with cupy.cuda.using_allocator(pool.malloc):
                    yield
            finally:
                self._kept = [pool, *_take_fft_plans(cupy)]

    def _warm_up(self, has_values: Callable[[Storage], bool]) -> None:
        """Libraries set themselves up on first use, which a capture forbids. So the function first
        runs for real, and writes only memory that does not matter."""
        (resources, locate, _), stream = self._placement, self._stream
        written = {buffer.storage for buffer in self._writes}
        scratch: dict[Storage, Block] = {}

        def stand_in(storage: Storage) -> tuple[int, object]:
            if storage not in written and has_values(storage):
                return locate(storage)
            if storage not in scratch:
                scratch[storage] = resources.pool.allocate_now(storage.nbytes())
                stream.zero(scratch[storage].address, storage.nbytes())
            return scratch[storage].address, scratch[storage]

        with closing(resources.device.event(False)) as warmed_up:
            try:
                self._call(stream, Placement(resources, stand_in))
            finally:
                stream.record(warmed_up)
                warmed_up.wait()

    def close(self) -> None:
        self._kept.clear()
        self._stream.close()


def _take_fft_plans(cupy: Any) -> list[object]:
    """Empty this thread's cache of them. Its `clear` would run the garbage collector."""
    entries = list(cache := cupy.fft.config.get_plan_cache())
    for key, _ in entries:
        del cache[key]
    return [node.plan for _, node in entries]
