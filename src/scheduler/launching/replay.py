"""The executor that builds a native graph with the DAG's own edges, and launches it in one call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import cast

from runtime.lowlevel import HostCommand, LaunchCommand, NativeGraph, Placement
from scheduler.ir.control import Conditional
from scheduler.ir.dag import Dag
from scheduler.launching.notes import note_place
from scheduler.launching.parts import ExecutableParts


def build_graph(dag: Dag, parts: ExecutableParts) -> NativeGraph:
    """Build the native graph for one segment. It blocks, so call it from a worker thread."""
    graph = parts.natives.own(parts.memory.resources.device.graph())
    _GraphBuilder(graph, parts).add(graph, dag, None)
    graph.instantiate()
    return graph


class _GraphBuilder:
    def __init__(self, root: NativeGraph, parts: ExecutableParts) -> None:
        self._root, self._parts, self._memory = root, parts, parts.memory

    def add(self, graph: NativeGraph, dag: Dag, condition: int | None) -> None:
        """`condition` is the handle of the loop whose body this is, if kernels must set it."""
        parts = self._parts
        natives: list[object] = []
        for key, command, positions, _ in dag:
            after = [natives[each] for each in positions]
            match command:
                case None:
                    native = graph.add_join(after)
                case Conditional():
                    native = self._loop(graph, command, after)
                case _ if command.is_output:
                    native = graph.add_record(parts.mark(command.name), after)
                case _ if launch := command.as_launch(condition):
                    alone = len(after) == 1 and key in parts.chained
                    chained = alone and dag[positions[0]].key == parts.chained[key]
                    native = self._launch(graph, key, launch, after, chained)
                case _:
                    native = self._record(graph, key, cast(HostCommand, command), after)
            natives.append(native)

    def _launch(
        self,
        graph: NativeGraph,
        key: Hashable,
        command: LaunchCommand,
        after: Sequence[object],
        chained: bool = False,
    ) -> object:
        launches, root = self._parts.launches, self._root
        native = graph.add_launch(launches.make(key, command), after, chained)
        launches.track(key, command, root.updates, native, partial(root.prepare_update, native))
        return native

    def _record(
        self, graph: NativeGraph, key: Hashable, command: HostCommand, after: Sequence[object]
    ) -> object:
        memory, recorders = self._memory, self._parts.recorders
        assert recorders
        sizes = self._parts.sizes if command.recorded_sizes else {}
        placement = Placement(memory.resources, lambda s: (memory.address(s), memory), sizes)
        try:
            recorder = recorders.of(key, command)
            return recorder.add_to(graph, after, placement, memory.layout.values_of)
        except Exception as error:
            note_place(error, key, sizes)
            raise

    def _loop(self, graph: NativeGraph, block: Conditional, after: Sequence[object]) -> object:
        condition = graph.condition(self._memory.address(block.loop.go))
        handle = condition if self._memory.layout.target.driver_streams else None
        first = self._launch(graph, block.entry, block.entry.as_launch(handle), after)
        native, body = graph.add_loop(condition, block.loop.repeat, [first])
        self.add(body, block.body, handle)
        return native
