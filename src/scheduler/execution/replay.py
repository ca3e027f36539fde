"""The executor that builds a native graph with the DAG's own edges, and launches it in one call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from runtime.lowlevel import Block, LaunchCommand, NativeGraph, Storage, StreamTask
from scheduler.execution.bindings import Bindings, Piece
from scheduler.ir.control import Conditional, Test
from scheduler.ir.dag import Dag
from scheduler.ir.storage import Input, Ready, Temporary


def build_replay(dag: Dag, bindings: Bindings) -> list[Piece]:
    """*Blocks.*"""
    if not dag:
        return []
    graph = bindings.own(bindings.instance.runner.engine.device.graph())
    _Builder(graph, bindings).add(graph, dag, None)
    graph.instantiate()
    return [Piece(lambda stream: graph.prepare_replay(stream)(0, ()), 1)]


class _Builder:
    def __init__(self, root: NativeGraph, bindings: Bindings) -> None:
        self._root, self._bindings, self._instance = root, bindings, bindings.instance
        self._engine = bindings.instance.runner.engine

    def add(self, graph: NativeGraph, dag: Dag, handle: int | None) -> None:
        """`handle` steers the loop whose body this is."""
        natives: list[object] = []
        for key, command, positions, _ in dag:
            after = [natives[each] for each in positions]
            if isinstance(command, LaunchCommand):
                earlier = self._bindings.chained.get(key, self)
                chained = len(after) == 1 and dag[positions[0]].key == earlier
                native = self._launch(graph, key, command, after, chained)
            elif isinstance(command, Test):
                native = self._launch(graph, key, command.as_launch(handle), after)
            elif isinstance(command, Conditional):
                native = self._loop(graph, command, after)
            elif isinstance(command, Ready):
                event = self._bindings.marks[command.name] = self._bindings.event()
                native = graph.add_record(event, after)
            elif isinstance(command, StreamTask):
                native = self._capture(graph, key, command, after)
            else:
                native = graph.add_join(after)
            natives.append(native)

    def _launch(
        self,
        graph: NativeGraph,
        key: Hashable,
        command: LaunchCommand,
        after: Sequence[object],
        chained: bool = False,
    ) -> object:
        native = graph.add_launch(self._bindings.launch(key, command), after, chained)
        root = self._root
        self._bindings.watch(
            key,
            command,
            lambda new: root.updates.update({native: root.prepare_update(native, new)}),
        )
        return native

    def _loop(self, graph: NativeGraph, block: Conditional, after: Sequence[object]) -> object:
        condition = graph.condition(self._instance.addresses[block.loop.go])
        handle = condition if self._engine.gpu else None
        first = self._launch(graph, block.entry, block.entry.as_launch(handle), after)
        native, body = graph.add_loop(condition, block.loop.repeat, [first])
        self.add(body, block.body, handle)
        return native

    def _capture(
        self, graph: NativeGraph, key: Hashable, task: StreamTask, after: Sequence[object]
    ) -> object:
        instance, runner = self._instance, self._instance.runner
        # Libraries keep a workspace for each stream, so recordings that may overlap need their own.
        stream = instance.queue(("capture", key)).stream
        scratch: dict[Storage, Block] = {}
        written = {buffer.storage for buffer in task.writes}

        def rehearsal(storage: Storage) -> tuple[int, object]:
            if storage not in written and not isinstance(storage, Input | Temporary):
                return instance.locate(storage)
            if storage not in scratch:
                nbytes = storage.nbytes()
                scratch[storage] = runner.pool.allocate_now(nbytes)
                stream.zero(scratch[storage].address, nbytes)
            return scratch[storage].address, scratch[storage]

        # Libraries set themselves up on first use, which a capture forbids. So the function first
        # runs for real, on memory that does not matter.
        try:
            task.call(runner, stream, rehearsal, {})
        finally:
            rehearsed = self._bindings.event()
            stream.record(rehearsed)
            rehearsed.wait()
        return graph.add_captured(
            stream, lambda: task.call(runner, stream, instance.locate, {}), after
        )
