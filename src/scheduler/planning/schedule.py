"""A schedule as plain data: which stream runs each command, and the records and waits between."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

_MAX_LISTED = 8


@dataclass(frozen=True, slots=True)
class Step:
    """One node on its stream."""

    node: Hashable
    """Its node's key. A fused kernel has the key of its first member."""
    index: int
    """Its node's position in the DAG that was lowered."""
    stream: int
    waits: tuple[Hashable, ...]
    """The nodes on other streams whose records it waits for first."""
    record: bool
    """Whether an event is recorded after it."""
    members: tuple[Hashable, ...] = ()
    """The nodes that a fused kernel stands for."""
    body: Schedule | None = None
    """For a loop, or for a segment between host steps, the schedule inside it."""

    @property
    def label(self) -> str:
        names = [str(key) for key in self.members or [self.node]]
        if len(names) > _MAX_LISTED:
            names[2:-1] = [f"{len(names) - 3} more"]
        return " + ".join(names)


@dataclass(frozen=True)
class Schedule:
    """Steps on numbered streams. A body numbers its own, and its stream 0 is its step's."""

    steps: tuple[Step, ...]
    """In the order in which they are issued."""
    streams: int

    def walk(self) -> Iterator[Step]:
        """Every step, those inside others too."""
        for step in self.steps:
            yield step
            if step.body:
                yield from step.body.walk()

    def _lines(self) -> Iterator[str]:
        for step in self.steps:
            notes = [f"waits for {', '.join(map(str, step.waits))}"] if step.waits else []
            notes += ["records"] if step.record else []
            yield f"stream {step.stream:<2} {step.label}" + (
                f"  [{'; '.join(notes)}]" * bool(notes)
            )
            if step.body:
                yield from ("    " + line for line in step.body._lines())

    def __str__(self) -> str:
        waits = sum(len(step.waits) for step in self.steps)
        counts = {"step": len(self.steps), "stream": self.streams, "wait": waits}
        heading = ", ".join(f"{n} {word}{'s' * (n != 1)}" for word, n in counts.items())
        return "\n".join([heading, *self._lines()])
