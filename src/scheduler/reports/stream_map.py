"""A partition as people think of it: each node on a numbered stream, with no segments between."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from scheduler.ir.dag import Dag, without
from scheduler.planning.partition import Partition
from scheduler.planning.schedule import Schedule, Step


class Place(NamedTuple):
    stream: int
    waits: tuple[Hashable, ...]
    """The predecessors that it waits for by an event. Stream order implies the others."""


class StreamMap(NamedTuple):
    dag: Dag
    places: Mapping[Hashable, Place]
    """For every node, those inside loops too."""


class _Assignment(NamedTuple):
    stream: int
    step: Step
    outer: Step
    """The step of its segment, or its own again if it is in none."""
    forks: bool
    """Whether it starts a side stream of its segment, and so waits for all before the segment."""

    def joins(self, later: Step) -> bool:
        """Whether `later` follows it through the wait that closes its segment."""
        return self.outer is not self.step and self.outer is not later and self.step.stream != 0


def place(dag: Dag, partition: Partition) -> StreamMap:
    """`partition` is one of `dag`'s, with no events for outputs.

    The outermost streams keep their numbers. The first stream of a segment or of a loop's body
    continues the stream that holds it, and the others take the next free numbers.
    """
    dag = without(dag, lambda node: node.command is not None and node.command.kind == "output")
    numbers: defaultdict[object, int] = defaultdict(itertools.count(1).__next__)
    slots: dict[Hashable, _Assignment] = {}
    places: dict[Hashable, Place] = {}

    def assign(parts: Dag, schedule: Schedule, home: int, depth: int, segment: Step | None) -> None:
        streams = [home, *(numbers[home, depth, side] for side in range(1, schedule.streams))]
        started = {0}
        for step in schedule.steps:
            stream, nested = streams[step.stream], parts[step.index].nested
            forks = segment is not None and step.stream not in started and not step.waits
            started.add(step.stream)
            slots[step.node] = _Assignment(stream, step, segment or step, forks)
            if nested and step.body:
                assign(nested.body, step.body, stream, depth + 1, None if nested.entry else step)

    def connect(nodes: Dag) -> None:
        for node in nodes:
            key, after = node.key, node.after
            stream, step, outer, forks = slots[key]
            events = {*step.waits, *outer.waits}
            waits = [
                slot.step.node
                for slot in [slots[nodes[each].key] for each in after]
                if slot.stream != stream
                and (
                    forks
                    or slot.joins(outer)
                    or slot.step.node in events
                    or slot.outer.node in events
                )
            ]
            places[key] = Place(stream, tuple(waits))
            if node.nested:
                connect(node.nested.body)

    assign(partition.dag, partition.schedule, 0, 0, None)
    connect(dag)
    return StreamMap(dag, places)
