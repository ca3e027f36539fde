"""What ran, where and when."""

from __future__ import annotations

import json
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from scheduler.execution.executable import Routine
from scheduler.ir.dag import Added, Dag, Nested
from scheduler.planning.partition import Outline
from scheduler.reports import labels
from scheduler.reports.gantt import draw_timeline
from scheduler.reports.notebook import show
from scheduler.reports.perfetto import trace_events
from scheduler.reports.placement import Placement, place

_MAX_SHOWN = 5000  # launches; a notebook holds every bar of a timeline

Reading = tuple[Hashable, tuple[float, float]]
"""A node's key, with its start and its duration."""


class Timing(NamedTuple):
    """When one node ran. Times are in seconds, from the start of the run."""

    key: Hashable
    start: float
    duration: float
    stream: int
    group: tuple[Hashable, ...]
    """The nodes of its fused kernel, which all have that kernel's times. Empty if it ran alone."""
    loop: Hashable | None
    """The loop or condition that holds it. Its times are then those of the last pass it ran in."""
    waits: tuple[Hashable, ...]
    """The nodes on other streams that it waited for."""

    @property
    def end(self) -> float:
        return self.start + self.duration

    @property
    def label(self) -> str:
        return " + ".join(labels.names(self.group or [self.key]))


def read_timers(routine: Routine) -> Iterator[Reading]:
    """Once the run has finished, and before its instance starts another."""
    bindings = routine.bindings
    assert routine.origin and bindings.timers is not None
    with bindings.instance.runner.engine.device:
        for key in bindings.timed:
            timer = bindings.timers[key]
            start, end = (event.elapsed_ns(routine.origin) for event in (timer.start, timer.end))
            yield key, (start / 1e9, (end - start) / 1e9)


class Trace:
    """Made by `Plan.profile`. `trace[key]` is a node's `Timing`, and iterating gives them all.

    Nodes that were pruned, that only order, or whose loop made no pass, are absent.
    """

    def __init__(
        self, dag: Dag, outline: Outline, readings: Sequence[Reading], outputs: dict[str, Any]
    ) -> None:
        placement = place(dag, outline)
        self._dag = placement.dag
        self.outputs = outputs
        """What `await plan(...)` would have given."""
        self.launches = sorted(_time(placement, dict(readings)), key=lambda each: each.start)
        """In order of starting, with a fused kernel once, under the key of its first member."""
        self.duration = max((each.end for each in self.launches), default=0.0)
        self._timings = {
            key: launch._replace(key=key)
            for launch in self.launches
            for key in launch.group or [launch.key]
        }
        self._by_text = {str(k): each for k, each in self._timings.items() if isinstance(k, Added)}

    def __getitem__(self, key: Hashable) -> Timing:
        if key not in self:
            raise KeyError(f"{key!r} is not a node that ran; it may have been pruned")
        return self._timings.get(key) or self._by_text[cast(str, key)]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._timings or key in self._by_text

    def __iter__(self) -> Iterator[Timing]:
        return iter(self._timings.values())

    def __len__(self) -> int:
        return len(self._timings)

    @property
    def costs(self) -> dict[Hashable, float]:
        """The duration of each of the graph's own nodes, for `Graph.compile(costs=...)`."""
        return {each.key: each.duration for each in self if not isinstance(each.key, Added)}

    @cached_property
    def critical_path(self) -> list[Hashable]:
        """The chain of dependent nodes that took longest, which no number of streams can shorten.

        It lists every member of a fused kernel, and a loop without its body.
        """
        dag, totals = self._dag, list[float]()
        for key, _, after, _ in dag:
            own = self[key].duration if key in self else 0
            totals.append(own + max((totals[each] for each in after), default=0))
        path: list[Hashable] = []
        candidates: Sequence[int] = range(len(dag))[::-1]  # of equals, the later ends the chain
        while candidates:
            key, _, candidates, members = dag[max(candidates, key=totals.__getitem__)]
            path += reversed(members or [key]) if key in self else []
        return path[::-1]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.json` file for Perfetto, or an `.svg` timeline."""
        path = Path(path)
        if path.suffix.lower() == ".json":
            path.write_text(json.dumps({"traceEvents": trace_events(self)}), "utf-8")
        elif path.suffix.lower() == ".svg":
            path.write_text(draw_timeline(self), "utf-8")
        else:
            raise ValueError(f"a trace is saved as .json or .svg, not as {path.name!r}")

    def summary(self) -> str:
        unit, scale = labels.time_unit(self.duration)
        on_path = set(self.critical_path)
        critical = sum(each.duration for each in self.launches if each.key in on_path)
        streams = labels.count(len({each.stream for each in self.launches}), "stream")
        return (
            f"{labels.count(len(self), 'node')} on {streams} in {self.duration * scale:.2f} {unit};"
            f" critical path {critical * scale:.2f} {unit}"
        )

    def __str__(self) -> str:
        unit, scale = labels.time_unit(self.duration)
        on_path = set(self.critical_path)
        rows = [["", "node", f"start {unit}", f"duration {unit}", "stream", ""]]
        for each in self:
            numbers = [
                f"{each.start * scale:.3f}",
                f"{each.duration * scale:.3f}",
                f"{each.stream}",
            ]
            notes = [f"last pass of {labels.name(each.loop)}"] if each.loop else []
            if each.group and each.key is not each.group[0]:
                numbers, notes = ["", "", ""], [f"fused with {labels.name(each.group[0])}"]
            elif each.waits:
                notes.append(f"waits for {', '.join(labels.names(each.waits))}")
            rows.append(["*" * (each.key in on_path), labels.name(each.key), *numbers])
            rows[-1].append("; ".join(notes))
        return "\n".join([f"{self.summary()} (*)", *labels.table(rows, "<<>>><")])

    def __repr__(self) -> str:
        return f"<Trace of {self.summary()}>"

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        return show(repr(self), len(self.launches), _MAX_SHOWN, lambda: draw_timeline(self))


def _time(
    placement: Placement, times: Mapping[Hashable, tuple[float, float]], loop: Hashable = None
) -> Iterator[Timing]:
    dag, places = placement
    # A node that only orders has no times, so a wait for it is one for the last that it follows.
    stands_for: dict[Hashable, Hashable] = {}
    for key, command, after, members in dag:
        stream, waits = places[key]
        earlier = [dag[each].key for each in after]
        if key not in times:
            timed = [stands_for[each] for each in earlier if each in stands_for]
            if timed:
                stands_for[key] = max(timed, key=lambda each: sum(times[each]))
            continue
        stands_for[key] = key
        waited = {*waits, *(each for each in earlier if each not in times)}
        sources = {stands_for[e]: None for e in earlier if e in waited and e in stands_for}
        waits = tuple(each for each in sources if places[each].stream != stream)
        yield Timing(key, *times[key], stream, members, loop, waits)
        if isinstance(command, Nested):
            yield from _time(Placement(command.body, places), times, key)
