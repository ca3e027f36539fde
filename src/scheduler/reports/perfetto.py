"""A trace in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import itertools
from typing import Any

from scheduler.reports.timings import Timing, Timings


def trace_events(trace: Timings) -> list[dict[str, Any]]:
    """A track for each stream, a slice for each launch, and a flow for each wait."""
    on_path, flows = set(trace.critical_path), itertools.count(1)
    events: list[dict[str, Any]] = []

    def add(phase: str, name: str, stream: int, **fields: object) -> None:
        # Thread 0 is the kernel's idle task to Perfetto.
        events.append({"ph": phase, "name": name, "pid": 1, "tid": stream + 1, **fields})

    add("M", "process_name", 0, args={"name": "Anabranch"})
    for stream in sorted({each.stream for each in trace.launches}):
        add("M", "thread_name", stream, args={"name": f"stream {stream}"})
    for each in trace.launches:
        nodes = [str(key) for key in each.group or [each.key]]
        details = {"nodes": nodes, "stream": each.stream, "critical": each.key in on_path}
        details |= {"last pass of": str(each.loop)} if each.loop else {}
        times = {"ts": _microseconds(each.start), "dur": _microseconds(each.duration)}
        add("X", " + ".join(nodes), each.stream, cat="node", args=details, **times)
        for source in map(trace.__getitem__, each.waits):
            flow = {"cat": "wait", "id": next(flows)}
            add("s", "wait", source.stream, ts=_middle(source), **flow)
            add("f", "wait", each.stream, ts=_middle(each), bp="e", **flow)
    return events


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)


def _middle(timing: Timing) -> float:
    """A flow binds to the slice around its time, and at either edge that may be a neighbour."""
    return _microseconds(timing.start + timing.duration / 2)
