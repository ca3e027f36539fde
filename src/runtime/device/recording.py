"""Recording a stream task's work as a node of a native graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial
from typing import TypeAlias

from runtime.backends.interface import NativeGraph, Node, Stream
from runtime.concurrency.wakeups import run_blocking
from runtime.device.array import borrow
from runtime.device.host_command import Placement
from runtime.device.libraries import private_cupy_memory
from runtime.device.resources import address_of
from runtime.device.transfer import copy_of
from runtime.model.buffer import Buffer, Storage

_ValuesOf: TypeAlias = Callable[[Storage], Buffer | None]
"""Gives the buffer, if any, that already has the values that a storage will have in a run."""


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

    def add_to(self, graph: NativeGraph, after: Sequence[Node], values_of: _ValuesOf) -> Node:
        """It blocks."""
        self._warm_up(values_of)
        with self._placement.resources.device, private_cupy_memory(self._kept) as has_pool:
            if has_pool:  # which cannot grow during a capture
                self._warm_up(values_of)
            work = partial(self._call, self._stream, self._placement)
            return graph.add_captured(self._stream, work, after)

    def _warm_up(self, values_of: _ValuesOf) -> None:
        """Libraries set themselves up on first use, which a capture forbids. So the function first
        runs for real, and writes only memory that does not matter."""
        (resources, locate, _), stream = self._placement, self._stream
        written = {buffer.storage for buffer in self._writes}

        @cache
        def stand_in(storage: Storage) -> tuple[int, object]:
            if storage in written or (source := values_of(storage)) is None:
                block = resources.pool.allocate_now(storage.nbytes())
                stream.zero(block.address, storage.nbytes())
                return block.address, block
            if source.storage is storage:
                return locate(storage)
            original = borrow(resources, source, *locate(source.storage))
            copy = run_blocking(copy_of(resources, original, None))
            (arrival := resources.tracked_stream()).touch([copy])
            arrival.end().block()
            return address_of(copy), copy

        with closing(resources.device.event(False)) as warmed_up:
            try:
                self._call(stream, Placement(resources, stand_in))
            finally:
                stream.record(warmed_up)
                warmed_up.wait()

    def close(self) -> None:
        self._kept.clear()
        self._stream.close()
