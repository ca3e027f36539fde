"""The graph that users build. It needs no device."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import networkx as nx
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from runtime import (
    ArgMax,
    ArgMin,
    Buffer,
    Max,
    Min,
    RunCommand,
    Runner,
    ShapeLike,
    Size,
    Sum,
    reduce,
)
from runtime.lowlevel import (
    Converter,
    HazardTracker,
    Storage,
)
from scheduler.compiler import compile_plan
from scheduler.execution.factory import Mode
from scheduler.ir.control import UNBOUNDED, Conditional, Loop, LoopTest
from scheduler.ir.dag import Added
from scheduler.ir.rebinding import RebindingCheck
from scheduler.ir.snapshot import Snapshot, check_conflicts, flatten
from scheduler.ir.storage import Constant, Input, Ready, Temporary
from scheduler.limits import MAX_NESTING, MAX_NODES, MAX_WAITING
from scheduler.plan import Plan
from scheduler.reports.drawing import draw, show_drawing

if TYPE_CHECKING:
    from graphviz import Digraph

Axis: TypeAlias = int | tuple[int, ...] | None


class _Body:
    """The nodes added directly to the graph, or to one of its loops or conditions."""

    def __init__(self, loop: Loop | None = None) -> None:
        self.key = loop.key if loop else None
        self.rebinding = RebindingCheck(loop) if loop else None
        self.dag: nx.DiGraph[Any] = nx.DiGraph()
        self.hazards: HazardTracker[Hashable] = HazardTracker()
        self.after: list[Hashable] = []  # nodes outside it that something inside must follow


class Graph:
    """Commands and the order among them. Edges come from what each reads and writes."""

    def __init__(self) -> None:
        self._open = [_Body()]  # the graph's own, then each `with` that is open
        self._parents: dict[Hashable, Hashable] = {}  # the key of the loop around each node
        self._loops: tuple[str, ...] = ()  # the keys of those open bodies that repeat
        self._inputs: dict[str, Input] = {}
        self._outputs: dict[str, Ready] = {}
        self._storages: set[Storage] = set()
        self._written: set[Storage] = set()
        self._reduced_unwritten: set[Storage] = set()
        self._sizes = 0

    @property
    def dag(self) -> nx.DiGraph[Any]:
        """The nodes, each with its `command`, and the edges. A loop is one node."""
        return self._open[0].dag

    def size(self, max: int, name: str | None = None) -> Size:
        """A length of up to `max` that each run takes from the shapes of its inputs."""
        (limit,) = Storage.declare(max, bool, "a size").shape
        if not isinstance(limit, int):
            raise TypeError(f"the maximum of a size is an integer, not {limit!r}")
        self._sizes += 1
        return Size(limit, name or f"size{self._sizes}")

    def input(self, name: str, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """A read-only buffer whose values each run is given under this name."""
        _check_name(name, "input", self._inputs)
        storage = Input.declare(shape, dtype, f"input {name!r}", readonly=True)
        self._inputs[name] = storage
        return self._declare(storage)

    def zeros(self, shape: ShapeLike, dtype: DTypeLike, name: str | None = None) -> Buffer:
        """A buffer that is zero at the start of every run; if made in a loop, of every pass."""
        name = name or f"zeros#{len(self._storages)}"
        return self._declare(Temporary.declare(shape, dtype, name))

    def constant(self, values: object, dtype: DTypeLike | None = None) -> Buffer:
        """A read-only buffer with a copy of these values, uploaded when a plan is compiled."""
        name = f"constant#{len(self._storages)}"
        converter = Converter(
            None if dtype is None else Storage.declare((), dtype, name).dtype, name
        )
        source = converter.as_numpy(values)
        storage = Constant.declare(source.shape, converter.dtype or source.dtype, name, True)
        storage.values = np.empty(source.shape, storage.dtype)
        converter.store(source, storage.values)
        return self._declare(storage)

    def output(self, name: str, buffer: Buffer, on: Literal["host", "device"] = "host") -> None:
        """Return the buffer's final values: as NumPy, or `on="device"` as an Array."""
        _check_name(name, "output", self._outputs)
        if on not in ("host", "device"):
            raise ValueError(f"an output is on 'host' or 'device', not {on!r}")
        if not isinstance(buffer, Buffer):
            raise TypeError(f"output {name!r} must be a buffer, not a {type(buffer).__name__}")
        ready = Ready(name, buffer, on == "device")
        self._check_command(f"output {name!r}", ready)
        self._outputs[name] = ready

    def add(
        self, command: RunCommand, after: Iterable[Hashable] = (), name: str | None = None
    ) -> Hashable:
        """Add a node that follows those in `after`, and earlier ones that it conflicts with."""
        self._check_command(name or "the node", command)
        keys = after if isinstance(after, Iterable) and not isinstance(after, str) else [after]
        earlier = [self._locate(key) for key in keys]
        self._check_node_limit(1)
        key = name if name and not self._has_node(name) else self._unused_key(name or command.name)
        self._insert(key, command, earlier)
        return key

    def add_networkx(self, dag: nx.DiGraph[Any]) -> None:
        """Add a DAG whose nodes carry a `command`, with its own keys and edges.

        A node without a command only orders; it may be the key of a node that is already here.
        Commands that conflict must have a path between them. If this raises, nothing was added.
        """
        if not isinstance(dag, nx.DiGraph):
            raise TypeError(f"add_networkx takes a networkx.DiGraph, not a {type(dag).__name__}")
        self._check_node_limit(len(dag))
        for key, data in dag.nodes(data=True):
            if "command" not in data and any(
                isinstance(e, RunCommand) for e in (key, *data.values())
            ):
                raise ValueError(f"node {key!r} must carry its command as the attribute 'command'")
        nodes = flatten(dag)
        for key, command, after, _ in nodes:
            if self._has_node(key) and (command is not None or after):
                raise ValueError(f"the graph already has a node {key!r}; see nx.relabel_nodes")
            if command is not None:
                self._check_command(f"node {key!r}", command)
                self._check_not_yet_reduced(key, command)
        places = [self._locate(node.key) if self._has_node(node.key) else None for node in nodes]
        check_conflicts(nodes)
        body, own = self._open[-1], {n.key for n, p in zip(nodes, places, strict=True) if not p}
        for (key, command, after, _), place in zip(nodes, places, strict=True):
            if place is None:
                self._insert(key, command, [places[e] or (body, nodes[e].key) for e in after], own)
                body.dag.nodes[key].update(dag.nodes[key])

    def sum(self, buffer: Buffer, axis: Axis = None) -> Buffer:
        """The sum, as NumPy gives it, in a new buffer."""
        return self._reduce(Sum, buffer, axis)

    def min(self, buffer: Buffer, axis: Axis = None) -> Buffer:
        """The least value, as NumPy gives it, in a new buffer."""
        return self._reduce(Min, buffer, axis)

    def max(self, buffer: Buffer, axis: Axis = None) -> Buffer:
        """The greatest value, as NumPy gives it, in a new buffer."""
        return self._reduce(Max, buffer, axis)

    def argmin(self, buffer: Buffer, axis: int | None = None) -> Buffer:
        """The first index of the least value, as NumPy gives it, in a new buffer."""
        return self._reduce(ArgMin, buffer, axis)

    def argmax(self, buffer: Buffer, axis: int | None = None) -> Buffer:
        """The first index of the greatest value, as NumPy gives it, in a new buffer."""
        return self._reduce(ArgMax, buffer, axis)

    def loop(
        self,
        while_: Buffer | bool = True,
        max_iterations: int | Size | Buffer = UNBOUNDED,
        name: str | None = None,
    ) -> AbstractContextManager[Loop]:
        """Repeat the commands added inside while the 0-d flag, tested before each pass, is set."""
        limit = max_iterations
        if isinstance(limit, Buffer):
            if limit.ndim or limit.dtype.kind not in "iu":
                raise TypeError(f"max_iterations must be one integer, not {limit!r}")
        elif not isinstance(limit, int | np.integer | Size):
            raise TypeError(f"max_iterations must be one integer, not {limit!r}")
        elif not isinstance(limit, Size) and not 0 <= (limit := int(limit)) <= UNBOUNDED:
            raise ValueError(f"max_iterations must be from 0 to 2**63 - 1, not {limit}")
        return self._open_body(while_, limit, True, name)

    def when(self, flag: Buffer, name: str | None = None) -> AbstractContextManager[Loop]:
        """Run the commands added inside only if the 0-d flag is set."""
        return self._open_body(flag, 1, False, name)

    async def compile(
        self,
        runner: Runner,
        streams: int | None = None,
        mode: Mode = "auto",
        optimize: bool = True,
        *,
        instances: int | None = None,
        max_waiting: int = MAX_WAITING,
        costs: Mapping[Hashable, float] | None = None,
    ) -> Plan:
        """Make a plan of the graph as it is now: load its kernels and reserve its memory.

        `instances` bounds the runs in flight, and `max_waiting` the callers in line behind them.
        `costs` gives nodes' durations in seconds, such as `trace.costs`, in place of estimates.
        """
        return await compile_plan(
            self.snapshot(), runner, streams, mode, optimize, instances, max_waiting, costs or {}
        )

    async def run(self, runner: Runner, /, **inputs: object) -> dict[str, Any]:
        """Compile and run once."""
        plan = await self.compile(runner, instances=1)
        outputs = await plan(**inputs)  # if this is cancelled, the run outlives the dropped plan
        await plan.aclose()
        return outputs

    def draw(self, path: str | os.PathLike[str] | None = None) -> Digraph:
        """A picture of the nodes and their order. With a path, it is also saved."""
        return draw(*self.snapshot(), {}, path)

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        return show_drawing("Graph", len(self._parents), self.draw)

    def snapshot(self) -> Snapshot:
        """The graph as plain data, which later changes leave alone."""
        if len(self._open) > 1:
            raise RuntimeError(f"the graph is still inside {self._open[-1].key!r}")
        nodes = flatten(self.dag)
        for key, command, _, _ in nodes:  # users may have added some to `dag` directly
            if command is not None and key not in self._parents:
                self._check_command(f"node {key!r}", command)
        return Snapshot(nodes, dict(self._inputs), tuple(self._outputs.values()))

    @contextmanager
    def _open_body(
        self, flag: Buffer | bool, limit: int | Size | Buffer, repeat: bool, name: str | None
    ) -> Iterator[Loop]:
        if flag is not True:
            if not isinstance(flag, Buffer) or flag.ndim or flag.dtype.kind not in "biuf":
                raise TypeError(f"a flag is a 0-d buffer of a real type, not {flag!r}")
            if isinstance(flag.storage, Temporary) and flag.storage not in self._written:
                raise ValueError(f"nothing has written the flag {flag!r}, so it is always false")
        if len(self._open) > MAX_NESTING:
            raise ValueError(f"loops and conditions exceed the nesting limit of {MAX_NESTING}")
        kind = "loop" if repeat else "when"
        key = name if name and not self._has_node(name) else self._unused_key(name or kind)
        loop = Loop(key, flag, limit, repeat)
        state = self._declare(loop.iterations.storage), self._declare(loop.exhausted.storage)
        self._check_command(key, LoopTest(loop, first=True))
        self._written.update(buffer.storage for buffer in state)
        self._parents[key] = self._open[-1].key
        self._open.append(body := _Body(loop))
        outer, self._loops = self._loops, self._loops + (key,) * repeat
        try:
            yield loop
            if repeat:
                self._insert(Added(f"test of {key}"), LoopTest(loop, first=False), [])
        finally:
            self._open.pop()
            self._loops = outer
        if body.rebinding:
            body.rebinding.finish()
        earlier = [self._locate(each) for each in body.after]
        self._insert(key, Conditional(loop, flatten(body.dag)), earlier)

    def _reduce(self, reducer: Any, buffer: Buffer, axis: Axis) -> Buffer:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"a reduction takes a buffer, not a {type(buffer).__name__}")
        axes = range(buffer.ndim) if axis is None else normalize_axis_tuple(axis, buffer.ndim)
        shape = [dim for place, dim in enumerate(buffer.shape) if place not in axes]
        if isinstance(buffer.storage, Temporary) and buffer.storage not in self._written:
            self._reduced_unwritten.add(buffer.storage)
        result = self.zeros(shape, reducer.result_dtype(buffer.dtype))
        self.add(
            reduce(buffer, reducer(result), axis=axis),
            name=self._unused_key(reducer.__name__.lower()),
        )
        return result

    def _declare(self, storage: Storage) -> Buffer:
        self._storages.add(storage)
        if self._loops and isinstance(storage, Temporary):
            storage.loops = self._loops
        return Buffer(storage)

    def _check_command(self, what: str, command: object) -> None:
        if not isinstance(command, RunCommand):
            raise TypeError(f"{what} needs a command, such as f.command(n, ...), not {command!r}")
        for buffer in command.reads + command.writes:
            if buffer.storage not in self._storages and not buffer.storage.resident:
                raise ValueError(f"{what} ({command.name}) uses {buffer!r} of another graph")

    def _check_not_yet_reduced(self, key: Hashable, command: RunCommand) -> None:
        for buffer in command.writes:
            if buffer.storage in self._reduced_unwritten:
                raise ValueError(
                    f"node {key!r} writes {buffer!r}, which g.sum or another reduction has already "
                    "read; call that afterwards, or give the DAG a node reduce(x, Sum(result))"
                )

    def _check_node_limit(self, count: int) -> None:
        if len(self._parents) + count > MAX_NODES:
            raise ValueError(f"the graph would exceed the limit of {MAX_NODES:,} nodes")

    def _has_node(self, key: Hashable) -> bool:
        return key in self._parents or key in self.dag

    def _unused_key(self, stem: str) -> str:
        keys = (f"{stem}#{number}" for number in itertools.count(len(self._parents)))
        return next(key for key in keys if not self._has_node(key))

    def _locate(self, key: Hashable) -> tuple[_Body, Hashable]:
        """The open body that holds a node, and its key there: its own, or an enclosing loop's."""
        seen: Hashable = key
        while seen is not None:
            for body in self._open:
                if seen in body.dag:
                    return body, seen
            seen = self._parents.get(seen)
        raise ValueError(f"`after` names {key!r}, which is not a node of this graph")

    def _insert(
        self,
        key: Hashable,
        command: RunCommand | None,
        earlier: Iterable[tuple[_Body, Hashable]],
        ordered: Iterable[Hashable] = (),
    ) -> None:
        """Add a node. It needs no inferred edge from the nodes in `ordered`."""
        body = self._open[-1]
        dag = body.dag
        self._parents[key] = body.key
        dag.add_node(key, command=command)
        for place, other in earlier:
            if place is body:
                dag.add_edge(other, key)
            else:
                body.after.append(other)
        if command is not None:
            for other in body.hazards.access(key, command.reads, command.writes):
                if other not in ordered:
                    dag.add_edge(other, key)
            self._written.update([buffer.storage for buffer in command.writes])
            if body.rebinding:
                body.rebinding.note(command)


def _check_name(name: str, kind: str, existing: Mapping[str, object]) -> None:
    if not isinstance(name, str):
        raise TypeError(f"an {kind}'s name is a string, not {name!r}")
    if name in existing:
        raise ValueError(f"the graph already has an {kind} named {name!r}")
