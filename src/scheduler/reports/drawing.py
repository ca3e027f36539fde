"""Graphs and plans as Graphviz pictures."""

from __future__ import annotations

import html
import os
import shutil
import subprocess
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runtime import Buffer
from runtime.lowlevel import HazardTracker, Storage
from scheduler.extras import from_extra
from scheduler.ir.dag import Added, Ancestry, Dag, Node, successors
from scheduler.ir.storage import Ready
from scheduler.reports import labels
from scheduler.reports.notebook import show
from scheduler.reports.stream_map import Place

if TYPE_CHECKING:
    from graphviz import Digraph

# The time that a layout takes depends on the shape of a graph as much as on its size.
_MAX_SHOWN = 1000
_LAYOUT_SECONDS = 5
_FONT = {"fontname": "Helvetica", "fontsize": "11"}
_PAPER = {"fillcolor": "white", "shape": "note"}
_LOOKS = {
    "input": _PAPER,
    "output": _PAPER,
    "test": {"shape": "hexagon", "margin": "0,0"},
    "task": {},
}


class _Source(Ready):
    """Stands for an input, as if it wrote it."""

    kind = "input"

    def __init__(self, name: str, storage: Storage) -> None:
        self.name, self.buffer = name, Buffer(storage)
        self.writes = (self.buffer,)


def draw(
    dag: Dag,
    inputs: Mapping[str, Storage],
    outputs: Iterable[Ready],
    places: Mapping[Hashable, Place],
    path: str | os.PathLike[str] | None,
) -> Digraph:
    """`places` is empty for a graph, which has no streams yet."""
    with from_extra("viz"):
        from graphviz import Digraph

    picture = Digraph(
        graph_attr={"compound": "true", "nodesep": "0.2", "ranksep": "0.32", **_FONT},
        node_attr={"color": labels.INK, "penwidth": "0.7", "height": "0.3", **_FONT},
        edge_attr={"color": "#777777", "arrowsize": "0.6", **_FONT, "fontsize": "9"},
    )
    _add(picture, _with_ends(dag, inputs, outputs), places, "n")
    if path is not None:
        Path(path).write_bytes(picture.pipe(format=Path(path).suffix[1:].lower()))
    return picture


def show_drawing(kind: str, nodes: int, picture: Callable[[], Digraph]) -> dict[str, str]:
    def svg() -> str:
        # The library's own `pipe` takes no timeout.
        source, command = picture().source.encode(), ["dot", "-Tsvg"]
        if not shutil.which("dot"):
            raise OSError("drawing needs Graphviz's dot program: `apt install graphviz`")
        return subprocess.check_output(command, input=source, timeout=_LAYOUT_SECONDS).decode()

    return show(f"<{kind} of {labels.count(nodes, 'node')}>", nodes, _MAX_SHOWN, svg)


def _with_ends(dag: Dag, inputs: Mapping[str, Storage], outputs: Iterable[Ready]) -> Dag:
    """The DAG, after a node for each input and before one for each output."""
    nodes = [Node(Added(name), _Source(name, storage), ()) for name, storage in inputs.items()]
    sources = {storage: index for index, storage in enumerate(inputs.values())}
    hazards: HazardTracker[int] = HazardTracker()
    for node in [*dag, *(Node(Added(ready.name), ready, ()) for ready in outputs)]:
        after = [each + len(inputs) for each in node.after]
        if command := node.command:
            after += [sources[each.storage] for each in command.reads if each.storage in sources]
            writers = hazards.access(len(nodes), command.reads, command.writes)
            after += writers if command.kind == "output" else []
        nodes.append(node._replace(after=tuple(after)))
    return nodes


def _add(picture: Digraph, dag: Dag, places: Mapping[Hashable, Place], prefix: str) -> list[str]:
    """Nodes are named by position, since keys may read alike. Gives each one's last part's name."""
    ends: list[str] = []
    for index, (node, direct) in enumerate(zip(dag, Ancestry(dag).direct, strict=True)):
        name, place = f"{prefix}{index}", places.get(node.key)
        if node.nested:
            with picture.subgraph(name=f"cluster_{name}") as frame:
                frame.attr(style="rounded,filled", color="#999999", fillcolor="#0000000a")
                frame.node(name, **_look(node, place))
                ends.append(_add_body(frame, node.nested.body, places, name))
        else:
            picture.node(name, **_look(node, place))
            ends.append(name)
        waits = set(place.waits if place else ())
        for earlier in sorted({*direct, *(e for e in node.after if dag[e].key in waits)}):
            look = {}
            if dag[earlier].nested:
                look["ltail"] = f"cluster_{prefix}{earlier}"
            if dag[earlier].key in waits:
                look |= {"color": labels.ACCENT, "style": "dashed", "class": "wait"}
            picture.edge(ends[earlier], name, **look)
    return ends


def _add_body(frame: Digraph, body: Dag, places: Mapping[Hashable, Place], head: str) -> str:
    ends = _add(frame, body, places, f"{head}_")
    for index, node in enumerate(body):
        if not node.after:
            frame.edge(head, f"{head}_{index}")
    # What follows a loop hangs from one node, which must then lie as low as any.
    *others, last = [e for e, later in zip(ends, successors(body), strict=True) if not later] or [
        head
    ]
    for other in others:
        frame.edge(other, last, style="invis", minlen="0")
    return last


def _look(node: Node, place: Place | None) -> dict[str, str]:
    key, command, _, members = node
    look = {"shape": "box", "style": "rounded,filled", "margin": "0.1,0.04"}
    look["fillcolor"] = labels.colour(place.stream) if place else "#e8eef5"
    notes = []
    if command and command.kind in _LOOKS:
        look |= {"style": "filled", **_LOOKS[command.kind]}
        notes.append(command.caption)
    elif members:
        look["peripheries"] = "2"
        notes.append("fused")
    elif command is None:
        look |= {"shape": "ellipse", "margin": "0,0"}
    elif isinstance(key, Added):
        look["style"] += ",dashed"
    elif not place and command.name not in str(key):
        notes.append(command.name)
    notes += [f"stream {place.stream}"] if place else []
    return look | {"label": _label(labels.names(members or [key]), notes)}


def _label(lines: Sequence[str], notes: Sequence[str]) -> str:
    def escape(text: str) -> str:
        return html.escape(text or " ").replace("\\", "\\\\")  # Graphviz expands \N and others

    rows = [escape(line) for line in lines]
    if notes:
        rows.append(f'<font point-size="8">{escape(", ".join(map(labels.name, notes)))}</font>')
    return f"<{'<br/>'.join(rows)}>"
