"""Recording a stream task's work as a node of a native graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing

from runtime.backends.interface import NativeGraph, Node
from runtime.device.host_command import Placement
from runtime.device.tasks import StreamTask
from runtime.model.buffer import Storage
from runtime.model.command import RunCommand
from runtime.streams.pool import Block


class Recording:
    """It owns whatever the recorded work needs, so it must live as long as the graph."""

    def __init__(self, task: RunCommand, placement: Placement) -> None:
        assert isinstance(task, StreamTask)
        self._task, self._placement = task, placement
        # Libraries keep a workspace for each stream, so recordings that may overlap need their own.
        self._stream = placement.resources.device.stream(0)

    def add_to(
        self, graph: NativeGraph, after: Sequence[Node], has_values: Callable[[Storage], bool]
    ) -> Node:
        """`has_values` says whether a storage holds its real values already. It blocks."""
        self._rehearse(has_values)
        return graph.add_captured(
            self._stream, lambda: self._task.call(self._stream, self._placement), after
        )

    def _rehearse(self, has_values: Callable[[Storage], bool]) -> None:
        """Libraries set themselves up on first use, which a capture forbids. So the function first
        runs for real, and writes only memory that does not matter."""
        (resources, locate, _), stream = self._placement, self._stream
        written = {buffer.storage for buffer in self._task.writes}
        scratch: dict[Storage, Block] = {}

        def stand_in(storage: Storage) -> tuple[int, object]:
            if storage not in written and has_values(storage):
                return locate(storage)
            if storage not in scratch:
                scratch[storage] = resources.pool.allocate_now(storage.nbytes())
                stream.zero(scratch[storage].address, storage.nbytes())
            return scratch[storage].address, scratch[storage]

        with closing(resources.device.event(False)) as rehearsed:
            try:
                self._task.call(stream, Placement(resources, stand_in))
            finally:
                stream.record(rehearsed)
                rehearsed.wait()

    def close(self) -> None:
        self._stream.close()
