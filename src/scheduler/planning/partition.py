"""A DAG cut into segments and host steps, with their schedules. It needs no device."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from runtime.lowlevel import Target
from scheduler.ir.control import Conditional, LoopTest
from scheduler.ir.dag import Dag, Nested, Node
from scheduler.planning.lowering import lower
from scheduler.planning.schedule import Schedule
from scheduler.planning.segments import cut

# Estimates need only rank the work; `costs` replaces them with measurements.
_LAUNCH_SECONDS = 3e-6
_UNKNOWN_SECONDS = 20e-6
_TASK_OR_LOOP_SECONDS = 1e-3


class HostLoop(Nested):
    """A loop that the host drives, one pass at a time."""

    entry: LoopTest

    def __init__(self, block: Conditional, body: Dag) -> None:
        self.name, self.loop, self.entry, self.body = block.name, block.loop, block.entry, body

    def needs_host(self, target: Target, replay: bool) -> bool:
        return True


class Partition(NamedTuple):
    dag: Dag
    """Segments, tasks, host loops and nodes that only order."""
    schedule: Schedule
    replay: bool

    def readable(self) -> Schedule:
        """The schedule, with a segment that is all there is shown as its contents."""
        return _unwrap(self.dag, self.schedule)


@dataclass(frozen=True)
class Partitioner:
    target: Target
    replay: bool
    streams: int
    costs: Mapping[Hashable, float]

    def partition(self, dag: Dag) -> Partition:
        parts = self._cut(dag)
        return Partition(parts, self._lower(parts), self.replay)

    def _on_host(self, node: Node) -> bool:
        return node.command is not None and node.command.needs_host(self.target, self.replay)

    def _cut(self, dag: Dag) -> Dag:
        return [
            node._replace(command=HostLoop(cast(Conditional, block), self._cut(block.body)))
            if (block := node.nested) and block.entry
            else node
            for node in cut(dag, self._on_host)
        ]

    def _lower(self, dag: Dag) -> Schedule:
        def body(node: Node) -> Schedule | None:
            return self._lower(node.nested.body) if node.nested else None

        return lower(dag, self.streams, self._seconds, body)

    def _seconds(self, node: Node) -> float:
        command = node.command
        if command is None:
            return 0
        if self.costs and node.key in self.costs:
            return self.costs[node.key]
        if node.nested and not node.nested.entry:
            return sum(map(self._seconds, node.nested.body))
        if node.nested or command.is_task:
            return _TASK_OR_LOOP_SECONDS
        if (cost := command.cost({})) is None:
            return _UNKNOWN_SECONDS
        return _LAUNCH_SECONDS + cost * self.target.seconds_per_operation


def _unwrap(dag: Dag, schedule: Schedule) -> Schedule:
    steps = []
    for step in schedule.steps:
        if (nested := dag[step.index].nested) and (body := step.body):
            if nested.entry:
                step = replace(step, body=_unwrap(nested.body, body))
            elif len(dag) == 1:
                return body
        steps.append(step)
    return Schedule(tuple(steps), schedule.streams)
