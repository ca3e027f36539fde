"""An outline as people think of it: each node on a numbered stream, with no segments between."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from scheduler.dag import Dag, Nested, without
from scheduler.outline import Outline
from scheduler.schedule import Schedule, Step
from scheduler.segments import Segment
from scheduler.storage import Ready


class Place(NamedTuple):
    stream: int
    waits: tuple[Hashable, ...]
    """The predecessors that it waits for by an event. Stream order implies the others."""


class Placement(NamedTuple):
    dag: Dag
    places: Mapping[Hashable, Place]
    """For every node, those inside loops too."""


def place(dag: Dag, outline: Outline) -> Placement:
    """`outline` is one of `dag`'s, and marks no outputs.

    The outermost streams keep their numbers. The first stream of a segment or of a loop's body
    continues the stream that holds it, and the others take the next free numbers.
    """
    dag = without(dag, lambda node: isinstance(node.command, Ready))
    numbers: dict[tuple[int, int, int], int] = {}
    steps: dict[Hashable, tuple[int, Step, Step]] = {}
    places: dict[Hashable, Place] = {}

    def assign(parts: Dag, schedule: Schedule, home: int, depth: int, segment: Step | None) -> None:
        for step in schedule.steps:
            stream, command = home, parts[step.index].command
            if step.stream and not depth:
                stream = step.stream
            elif step.stream:
                free = outline.schedule.streams + len(numbers)
                stream = numbers.setdefault((home, depth, step.stream), free)
            steps[step.node] = stream, step, segment or step
            if isinstance(command, Nested) and step.body:
                holder = step if isinstance(command, Segment) else None
                assign(command.body, step.body, stream, depth + 1, holder)

    def connect(nodes: Dag) -> None:
        for key, command, after, _ in nodes:
            stream, step, outer = steps[key]
            events = {*step.waits, *outer.waits}
            earlier = [nodes[each].key for each in after]
            waits = [each for each in earlier if each in events or steps[each][2].node in events]
            places[key] = Place(stream, tuple(waits))
            if isinstance(command, Nested):
                connect(command.body)

    assign(outline.dag, outline.schedule, 0, 0, None)
    connect(dag)
    return Placement(dag, places)
