"""What ran, where and when."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from scheduler.dag import Dag
from scheduler.outline import Outline
from scheduler.routine import Routine


class Timing(NamedTuple):
    """One launch, host step or loop. Times are seconds from the start of the run."""

    key: Hashable
    start: float
    duration: float
    stream: int


def read_timers(routine: Routine) -> Iterator[Timing]:
    """Once the run has finished. Inside a loop, the timers hold the last pass."""
    bindings = routine.bindings
    assert routine.origin and bindings.timers is not None
    timers = {key: timer for key, timer in bindings.timers.items() if key in bindings.timed}
    queues = list(dict.fromkeys(timer.queue for timer in timers.values()))
    with bindings.instance.runner.engine.device:
        for key, (start, end, queue) in timers.items():
            begin, duration = start.elapsed_ns(routine.origin), end.elapsed_ns(start)
            yield Timing(key, begin / 1e9, duration / 1e9, queues.index(queue))


@dataclass(frozen=True)
class Trace:
    timings: Sequence[Timing]
    outputs: Mapping[str, Any]

    @classmethod
    def of(
        cls, dag: Dag, outline: Outline, timings: Sequence[Timing], outputs: Mapping[str, Any]
    ) -> Trace:
        return cls(timings, outputs)
