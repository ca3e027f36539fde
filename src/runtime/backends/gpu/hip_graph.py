"""Native graphs on HIP, which is given only linear graphs.

Before 7.14, HIP spreads a graph that has branches over streams of its own and loses some edges: it
never waits for a child graph on another stream, and skips some waits after a wide fork. So the DAG
is cut into chains here. Each chain is one linear graph, and events order them across streams.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter
from itertools import pairwise
from typing import Any, TypeAlias

from runtime.backends.gpu.capture import CHILD, capture, nodes_within
from runtime.backends.gpu.chains import Chain, split
from runtime.backends.gpu.context import GpuContext
from runtime.backends.gpu.driver import Call
from runtime.backends.gpu.graph import GpuGraph, GpuNode, LooplessGraph, replay_with
from runtime.backends.gpu.rocm import list_handles
from runtime.backends.gpu.stream import GpuEvent, GpuStream
from runtime.backends.interface import Launch, Replay
from runtime.backends.torch_pool import TorchPool

_Add: TypeAlias = Callable[[GpuGraph, list[GpuNode]], GpuNode]

# HIP numbers nodes with an unguarded counter, and drops one of two that get the same number.
_making_nodes = threading.RLock()


@dataclass(eq=False, slots=True)
class HipNode:
    index: int
    add: _Add | None
    """Appends it to a linear graph. None for a join, which needs no node there."""
    placed: tuple[GpuGraph, GpuNode] | None = None


class HipGraph(LooplessGraph):
    """It notes its nodes, and hands them to the driver in `instantiate`."""

    def __init__(self, device: GpuContext, hip: Any) -> None:
        self._device, self._hip = device, hip
        self.updates = {}
        self._nodes: list[HipNode] = []
        self._after: list[list[int]] = []
        self._records: set[int] = set()
        self._owned = ExitStack()
        self._first = self._new_graph()
        self._chains: list[tuple[Chain, GpuGraph | None]] = []
        self._events: dict[int, GpuEvent] = {}  # for each node that another stream waits for
        self._sides: dict[int, GpuStream] = {}
        self._start: GpuEvent | None = None  # what the side streams' first nodes wait for

    def add_launch(
        self, launch: Launch, after: Sequence[HipNode], chained: bool = False
    ) -> HipNode:
        return self._note(lambda graph, last: graph.add_launch(launch, last), after)

    def add_join(self, after: Sequence[HipNode]) -> HipNode:
        return self._note(None, after)

    def add_record(self, event: GpuEvent, after: Sequence[HipNode]) -> HipNode:  # type: ignore[override]
        self._records.add(len(self._nodes))
        return self._note(lambda graph, last: graph.add_record(event, last), after)

    def add_captured(
        self,
        stream: GpuStream,  # type: ignore[override]
        work: Callable[[], None],
        after: Sequence[HipNode],
        pool: TorchPool | None = None,
    ) -> HipNode:
        device, driver = self._device, self._device.driver
        with _making_nodes:
            child = capture(device, stream, work, self._owned, pool)
        if child is None:
            return self.add_join(after)
        self._make_linear(child)
        for node, kind in nodes_within(device, child):
            if kind == CHILD:
                self._make_linear(device.call("reading a child graph", driver.child_graph, node))
        return self._note(lambda graph, last: graph.add_child(child, last), after)

    def instantiate(self) -> None:
        chains = split(self._after, self._records, self._device.target.streams)
        self._events = {node: self._new_event() for chain in chains for node in chain.waits}
        for number in {chain.stream for chain in chains} - {0}:
            self._sides[number] = self._owned.enter_context(closing(GpuStream.create(self._device)))
        if any(chain.stream and not chain.waits for chain in chains):
            self._start = self._new_event()
        with _making_nodes:
            for chain in chains:
                graph = None
                if chain is chains[0] or chain.nodes:
                    graph = self._new_graph() if self._chains else self._first
                    self._build(chain, graph)
                self._chains.append((chain, graph))

    def prepare_update(self, node: HipNode, launch: Launch) -> Callable[[], None]:
        assert node.placed
        graph, native = node.placed
        return graph.prepare_update(native, launch)

    def prepare_replay(self, stream: GpuStream) -> Replay:  # type: ignore[override]
        if not self._sides:
            return replay_with(self._device, stream, self._first.launcher(stream), self.updates)
        driver, calls = self._device.driver, list[Call]()
        if self._start:
            calls.append(partial(driver.record, self._start.native, stream.native))
        for chain, graph in self._chains:
            on = self._sides.get(chain.stream, stream)
            events = [self._events[node] for node in chain.waits]
            if self._start and chain.stream and not events:
                events = [self._start]
            calls += [partial(driver.wait, on.native, event.native, 0) for event in events]
            calls += [graph.launcher(on)] if graph else []
            # Recorded inside the graph, it could let the run end while that launch is in flight.
            if chain.nodes and (end := self._events.get(chain.nodes[-1])):
                calls.append(partial(driver.record, end.native, on.native))

        def launch() -> Any:
            for call in calls:
                if (result := call())[0]:
                    self._join_sides(stream)
                    break
            return result

        return replay_with(self._device, stream, launch, self.updates)

    def close(self) -> None:
        self._owned.close()

    def _note(self, add: _Add | None, after: Sequence[HipNode]) -> HipNode:
        self._after.append(list({node.index: None for node in after}))
        self._nodes.append(HipNode(len(self._nodes), add))
        return self._nodes[-1]

    def _new_graph(self) -> GpuGraph:
        return self._owned.enter_context(closing(GpuGraph(self._device)))

    def _new_event(self) -> GpuEvent:
        return self._owned.enter_context(closing(GpuEvent(self._device, timer=False)))

    def _build(self, chain: Chain, graph: GpuGraph) -> None:
        last: list[GpuNode] = []
        for index in chain.nodes:
            if (node := self._nodes[index]).add:
                last = [node.add(graph, last)]
                node.placed = graph, last[0]
            if index in self._events and index != chain.nodes[-1]:
                last = [graph.add_record(self._events[index], last)]
        graph.instantiate()

    def _make_linear(self, graph: Any) -> None:
        """Replace a captured graph's edges by one path, if its library forked streams."""
        device, action = self._device, "ordering a captured graph"
        sources, targets = device.call(action, list_handles, "hipGraphGetEdges", graph, 2)
        order = TopologicalSorter(
            dict.fromkeys(device.call(action, device.driver.nodes, graph), ())
        )
        for source, target in zip(sources, targets, strict=True):
            order.add(target, source)
        edges, path = set(zip(sources, targets, strict=True)), set(pairwise(order.static_order()))
        for change, pairs in (
            (self._hip.hipGraphRemoveDependencies, edges - path),
            (self._hip.hipGraphAddDependencies, path - edges),
        ):
            if pairs:
                ends = map(device.driver.dependencies, zip(*pairs, strict=True))
                device.call(action, change, graph, *ends, len(pairs))

    def _join_sides(self, stream: GpuStream) -> None:
        """After a replay that was cut short: what it did start must still precede later work."""
        for side in self._sides.values():
            with closing(GpuEvent(self._device, timer=False)) as event:
                side.record(event)
                stream.wait(event)
