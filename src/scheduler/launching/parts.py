"""What the two executors share while they build a partition for one instance."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from runtime.lowlevel import Event, Sizes
from scheduler.launching.memory import InstanceMemory
from scheduler.launching.recorders import Recorders
from scheduler.launching.updates import Launches
from scheduler.passes.chain import Chains


class Timer(NamedTuple):
    start: Event
    end: Event


class Piece(NamedTuple):
    """Device work that is issued in one go, on one stream or joined back into it."""

    issue: Callable[[], object]
    calls: int


class ExecutableParts:
    """An executable's launches, events and native graphs. Dropping this releases them."""

    def __init__(
        self,
        memory: InstanceMemory,
        chains: Chains,
        timed: bool,
        recorders: Recorders | None,
        sizes: Sizes,
    ) -> None:
        self.memory, self.natives = memory, memory.resources.natives()
        self.recorders, self.sizes = recorders, sizes
        """What makes its recordings, if it has any, and the sizes that those are for."""
        self.chained = chains.edges
        """The nodes that may start early, each with its predecessor."""
        self.launches = Launches(memory, chains.starts)
        self.marks: dict[str, Event] = {}
        """For each output that has one, the event that is recorded once it is ready."""
        self.origin = self.event(timer=True) if timed else None
        """Recorded at the start of a timed run."""
        self.timers: dict[Hashable, Timer] = {}
        self.timed: set[Hashable] = set()
        """The nodes whose timers the latest run has recorded."""

    def event(self, timer: bool = False) -> Event:
        return self.natives.own(self.memory.resources.device.event(timer))

    def timer(self, key: Hashable) -> Timer | None:
        if self.origin:
            self.timers[key] = Timer(self.event(True), self.event(True))
        return self.timers.get(key)

    def mark(self, name: str) -> Event:
        self.marks[name] = self.event()
        return self.marks[name]

    def readings(self) -> dict[Hashable, tuple[float, float]]:
        """Each timed node's start and duration in seconds, once the run has finished."""
        assert self.origin
        seconds = {k: [e.elapsed_ns(self.origin) / 1e9 for e in self.timers[k]] for k in self.timed}
        return {key: (start, end - start) for key, (start, end) in seconds.items()}
