"""One way to execute a DAG: its segments, host steps and schedules. It needs no device."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from runtime.lowlevel import MAXIMA, StreamTask, Task
from scheduler.ir.control import Conditional
from scheduler.ir.dag import Dag, Nested, Node
from scheduler.planning.lowering import lower
from scheduler.planning.schedule import Schedule
from scheduler.planning.segments import Segment, cut

# Estimates need only rank the work; `costs` replaces them with measurements.
_LAUNCH_SECONDS = 3e-6
_UNKNOWN_SECONDS = 20e-6
_HOST_STEP_SECONDS = 1e-3
_SECONDS_PER_OPERATION = {True: 1e-12, False: 2e-10}  # on a GPU, and on the host


class HostLoop(Nested):
    """A loop that the host drives, one pass at a time."""

    def __init__(self, block: Conditional, body: Dag) -> None:
        self.name, self.block, self.body = block.name, block, body


class Outline(NamedTuple):
    dag: Dag
    """Segments, tasks, host loops and nodes that only order."""
    schedule: Schedule
    replay: bool

    def readable(self) -> Schedule:
        """The schedule, with a segment that is all there is shown as its contents."""
        return _unwrap(self.dag, self.schedule)


@dataclass(frozen=True)
class Outliner:
    replay: bool
    gpu: bool
    native_loops: bool
    streams: int
    costs: Mapping[Hashable, float]

    def outline(self, dag: Dag) -> Outline:
        parts = self._cut(dag)
        return Outline(parts, self._lower(parts), self.replay)

    def _on_host(self, node: Node) -> bool:
        command = node.command
        if isinstance(command, Conditional):
            return not (self.replay and self.native_loops) or any(map(self._on_host, command.body))
        if isinstance(command, StreamTask) and command.capture:
            return not (self.replay and self.gpu)
        return isinstance(command, Task)

    def _cut(self, dag: Dag) -> Dag:
        return [
            node._replace(command=HostLoop(node.command, self._cut(node.command.body)))
            if isinstance(node.command, Conditional)
            else node
            for node in cut(dag, self._on_host)
        ]

    def _lower(self, dag: Dag) -> Schedule:
        def body(node: Node) -> Schedule | None:
            return self._lower(node.command.body) if isinstance(node.command, Nested) else None

        return lower(dag, self.streams, self._seconds, body)

    def _seconds(self, node: Node) -> float:
        command = node.command
        if command is None:
            return 0
        if self.costs and node.key in self.costs:
            return self.costs[node.key]
        if isinstance(command, Segment):
            return sum(map(self._seconds, command.body))
        if isinstance(command, Task | Nested):
            return _HOST_STEP_SECONDS
        if (cost := command.cost(MAXIMA)) is None:
            return _UNKNOWN_SECONDS
        return _LAUNCH_SECONDS + cost * _SECONDS_PER_OPERATION[self.gpu]


def _unwrap(dag: Dag, schedule: Schedule) -> Schedule:
    steps = []
    for step in schedule.steps:
        command = dag[step.index].command
        if isinstance(command, Segment) and len(dag) == 1 and step.body:
            return step.body
        if isinstance(command, HostLoop) and step.body:
            step = replace(step, body=_unwrap(command.body, step.body))
        steps.append(step)
    return Schedule(tuple(steps), schedule.streams)
