"""A trace as an SVG picture, with one lane for each stream."""

from __future__ import annotations

import io
import warnings
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from scheduler.extras import from_extra
from scheduler.reports import labels
from scheduler.reports.timings import Timing, Timings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# In points.
_WIDTH, _LANE, _FONT = 720, 30, 8
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 12, 30, 38
_CHARACTER = 0.61 * _FONT  # of a monospaced font, which lets a label be cut to fit its bar

_MAX_ARROWS = 60  # more would hide the bars
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "text.parse_math": False,
    "font.size": _FONT + 1,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.monospace": ["DejaVu Sans Mono", "Menlo", "Consolas"],
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "ytick.left": False,
}


def draw_timeline(trace: Timings) -> str:
    with from_extra("viz"):
        from matplotlib import style
        from matplotlib.figure import Figure

    streams = sorted({each.stream for each in trace.launches})
    lanes = {stream: lane for lane, stream in enumerate(streams)}
    unit, scale = labels.time_unit(trace.duration)
    rows = max(len(lanes), 1)
    width, height = _LEFT + _WIDTH + _RIGHT, _TOP + _LANE * rows + _BOTTOM
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # Text stays text, so it is the viewer's fonts that need the glyphs.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(figsize=(width / 72, height / 72))
        box = (_LEFT / width, _BOTTOM / height, _WIDTH / width, _LANE * rows / height)
        axes = figure.add_axes(box, xlabel=unit, ylim=(rows - 0.5, -0.5))
        axes.set_xlim(0, 1.005 * trace.duration * scale or 1)
        axes.set_yticks(range(len(lanes)), [f"stream {stream}" for stream in streams])
        axes.grid(axis="x", color="#e6e6e6")
        axes.set_title(f"{trace.summary()}, outlined", loc="left", size=_FONT + 2)
        _bars(axes, trace, lanes, scale)
        _arrows(axes, trace, lanes, scale)
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
    return text.getvalue()


def _bars(axes: Axes, trace: Timings, lanes: dict[int, int], scale: float) -> None:
    from matplotlib.collections import PolyCollection

    on_path = set(trace.critical_path)
    body_starts: dict[Hashable, float] = {each.loop: each.start for each in trace.launches[::-1]}
    depths: dict[Hashable, int] = {None: -1}
    corners, faces, edges = [], [], []
    for each in trace.launches:
        depth = depths[each.key] = depths.get(each.loop, 0) + 1
        lane, half = lanes[each.stream], 0.34 * 0.75**depth
        left, right = each.start * scale, each.end * scale
        top, bottom = lane - half, lane + half
        corners.append([(left, top), (right, top), (right, bottom), (left, bottom)])
        faces.append((labels.colour(each.stream), 0.35 if each.key in body_starts else 1))
        edges.append(labels.ACCENT if each.key in on_path else "#777777")
        free = body_starts.get(each.key, each.end) - each.start
        room = int((_WIDTH * free / (trace.duration or 1) - 4) / _CHARACTER)
        if room >= min(len(each.label), 4) and room > 0:
            text, middle = labels.name(each.label, room), left + free * scale / 2
            axes.text(middle, lane, text, ha="center", va="center", family="monospace", size=_FONT)
    widths = [1.1 if edge == labels.ACCENT else 0.3 for edge in edges]
    axes.add_collection(
        PolyCollection(corners, facecolors=faces, edgecolors=edges, linewidths=widths, gid="nodes")
    )


def _arrows(axes: Axes, trace: Timings, lanes: dict[int, int], scale: float) -> None:
    """One for each wait. If there are too many, those that ended last before their node began."""
    waits: list[tuple[Timing, Timing]] = [
        (trace[key], each) for each in trace.launches for key in each.waits
    ]
    waits.sort(key=lambda pair: pair[1].start - pair[0].end)
    look = {"arrowstyle": "-|>", "color": labels.INK, "linewidth": 0.6, "mutation_scale": 7}
    for source, target in waits[:_MAX_ARROWS]:
        start, end = lanes[source.stream], lanes[target.stream]
        inset = 0.34 if end > start else -0.34
        tail, head = (source.end * scale, start + inset), (target.start * scale, end - inset)
        axes.annotate("", head, tail, arrowprops=look | {"shrinkA": 0, "shrinkB": 0})
