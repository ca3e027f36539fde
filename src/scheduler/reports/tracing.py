"""A profiled run as users see it: a table, a timeline or a file for Perfetto."""

from __future__ import annotations

import json
import os
from pathlib import Path

from scheduler.reports import labels
from scheduler.reports.gantt import draw_timeline
from scheduler.reports.notebook import show
from scheduler.reports.perfetto import trace_events
from scheduler.reports.timings import Timings

_MAX_SHOWN = 5000  # launches; a notebook holds every bar of a timeline


class Trace(Timings):
    """Made by `Plan.profile`. `trace[key]` is a node's `Timing`, and iterating gives them all."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.json` file for Perfetto, or an `.svg` timeline."""
        path = Path(path)
        if path.suffix.lower() == ".json":
            path.write_text(json.dumps({"traceEvents": trace_events(self)}), "utf-8")
        elif path.suffix.lower() == ".svg":
            path.write_text(draw_timeline(self), "utf-8")
        else:
            raise ValueError(f"a trace is saved as .json or .svg, not as {path.name!r}")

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
