"""The executor that builds a native graph with the DAG's own edges, and launches it in one call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple, cast

from runtime.lowlevel import HostCommand, LaunchCommand, NativeGraph, Placement
from scheduler.ir.control import Conditional
from scheduler.ir.dag import Dag, successors
from scheduler.launching.notes import note_place
from scheduler.launching.parts import ExecutableParts
from scheduler.launching.updates import ONLY_TURN, Turn


class _Added(NamedTuple):
    key: Hashable
    native: object


def build_graph(dag: Dag, parts: ExecutableParts) -> NativeGraph:
    """Build the native graph for one segment. It blocks, so call it from a worker thread."""
    graph = parts.natives.own(parts.memory.resources.device.graph())
    _GraphBuilder(graph, parts).add(graph, dag, None)
    graph.instantiate()
    return graph


class _GraphBuilder:
    def __init__(self, root: NativeGraph, parts: ExecutableParts) -> None:
        self._root, self._parts, self._memory = root, parts, parts.memory

    def add(
        self,
        graph: NativeGraph,
        dag: Dag,
        condition: int | None,
        turn: Turn = ONLY_TURN,
        first: Sequence[_Added] = (),
    ) -> list[_Added]:
        """Add nodes that follow those in `first`, and give them in order.

        `condition` is the handle of the loop whose body this is, if kernels must set it.
        """
        parts = self._parts
        added: list[_Added] = []
        for key, command, positions, _ in dag:
            earlier = [added[each] for each in positions] or first
            after = [each.native for each in earlier]
            match command:
                case None:
                    native = graph.add_join(after)
                case Conditional():
                    native = self._loop(graph, command, after)
                case _ if command.is_output:
                    native = graph.add_record(parts.mark(command.name), after)
                case _ if launch := command.as_launch(condition):
                    alone = len(after) == 1 and key in parts.chained
                    chained = alone and earlier[0].key == parts.chained[key]
                    native = self._launch(graph, key, launch, after, turn, chained)
                case _:
                    native = self._record(graph, key, cast(HostCommand, command), after)
            added.append(_Added(key, native))
        return added

    def _launch(
        self,
        graph: NativeGraph,
        key: Hashable,
        command: LaunchCommand,
        after: Sequence[object],
        turn: Turn = ONLY_TURN,
        chained: bool = False,
    ) -> object:
        launches, root = self._parts.launches, self._root
        native = graph.add_launch(launches.make(key, command, turn), after, chained)
        prepare = partial(root.prepare_update, native)
        launches.track(key, command, root.updates, native, prepare, turn)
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
        nodes, handover = block.replayed_pass(), block.handover
        gates = self._memory.address(block.loop.gates)
        ends = [index for index, later in enumerate(successors(nodes)) if not later]
        added = self.add(body, nodes, handle)
        for number in range(1, block.unrolled):
            exchanged = handover.exchanged if handover and number % 2 else {}
            turn = Turn(gates + number, exchanged, repeated=True)
            added = self._gated(body, nodes, handle, turn, [added[each] for each in ends])
        if handover:
            copy = [node._replace(after=()) for node in block.body if node.key == handover.key]
            return self._gated(graph, copy, None, Turn(gates), [_Added(None, native)])[0].native
        return native

    def _gated(
        self, graph: NativeGraph, dag: Dag, condition: int | None, turn: Turn, first: list[_Added]
    ) -> list[_Added]:
        """As `add`. A GPU's kernels read their gate, and the host's are in a condition on it."""
        if self._memory.layout.target.thread_blocks:
            return self.add(graph, dag, condition, turn, first)
        after = [each.native for each in first]
        native, body = graph.add_loop(graph.condition(turn.gate), False, after)
        self.add(body, dag, condition, turn)
        return [_Added(None, native)] * len(dag)
