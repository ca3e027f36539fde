"""The graph that users build. It needs no device."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import networkx as nx
import numpy as np
from numpy.typing import DTypeLike

from runtime import (
    ArgMax,
    ArgMin,
    Array,
    Buffer,
    Max,
    Min,
    Reducer,
    RunCommand,
    Runner,
    ShapeLike,
    Size,
    Sum,
)
from runtime.lowlevel import Storage
from scheduler.arrays import carrying, ordering, products, reductions
from scheduler.arrays.buffer import GraphBuffer
from scheduler.arrays.operands import Operation, constant
from scheduler.compiler import compile_plan
from scheduler.execution.factory import Mode
from scheduler.ir.builder import Builder
from scheduler.ir.control import UNBOUNDED, Loop
from scheduler.ir.snapshot import Snapshot, check_conflicts, flatten
from scheduler.ir.storage import Input, Ready, State, Temporary
from scheduler.limits import MAX_WAITING
from scheduler.plan import Plan
from scheduler.reports.drawing import draw, show_drawing

if TYPE_CHECKING:
    from graphviz import Digraph

Axis: TypeAlias = int | tuple[int, ...] | None


class Graph:
    """Commands and the order among them. Edges come from what each reads and writes."""

    def __init__(self) -> None:
        self._builder = Builder()
        self._inputs: dict[str, Input] = {}
        self._outputs: dict[str, Ready] = {}
        self._reduced_unwritten: set[Storage] = set()
        self._sizes = 0

    @property
    def dag(self) -> nx.DiGraph[Any]:
        """The nodes, each with its `command`, and the edges. A loop is one node."""
        return self._builder.open[0].dag

    def size(self, max: int, name: str | None = None) -> Size:
        """A length of up to `max` that each run takes from the shapes of its inputs."""
        (limit,) = Storage.declare(max, bool, "a size").shape
        if not isinstance(limit, int):
            raise TypeError(f"the maximum of a size is an integer, not {limit!r}")
        self._sizes += 1
        return Size(limit, name or f"size{self._sizes}")

    def input(self, name: str, shape: ShapeLike, dtype: DTypeLike) -> GraphBuffer:
        """A read-only buffer whose values each run is given under this name."""
        _check_name(name, "input", self._inputs)
        storage = Input.declare(shape, dtype, f"input {name!r}", readonly=True)
        self._inputs[name] = storage
        return self._declare(storage)

    def zeros(self, shape: ShapeLike, dtype: DTypeLike, name: str | None = None) -> GraphBuffer:
        """A buffer that is zero at the start of every run; if made in a loop, of every pass."""
        name = name or f"zeros#{len(self._builder.storages)}"
        return self._declare(Temporary.declare(shape, dtype, name))

    def constant(self, values: object, dtype: DTypeLike | None = None) -> GraphBuffer:
        """A read-only buffer with a copy of these values, uploaded when a plan is compiled."""
        return constant(self._builder, values, dtype)

    def state(self, name: str, shape: ShapeLike, dtype: DTypeLike) -> GraphBuffer:
        """A buffer that may be written. Each run updates the `Array` that it is given as `name`."""
        _check_name(name, "input", self._inputs)
        self._inputs[name] = storage = State.declare(shape, dtype, f"state {name!r}")
        return self._declare(storage)

    def buffer(self, array: Array) -> GraphBuffer:
        """The same memory as a buffer of this graph, so that NumPy's operations work on it."""
        if not isinstance(array, Buffer) or not array.storage.resident:
            raise TypeError(f"g.buffer takes an Array, not {array!r}: for values, use g.constant")
        return GraphBuffer.of(self._builder, array)

    def output(self, name: str, buffer: Buffer, on: Literal["host", "device"] = "host") -> None:
        """Return the buffer's final values: as NumPy, or `on="device"` as an Array."""
        _check_name(name, "output", self._outputs)
        if on not in ("host", "device"):
            raise ValueError(f"an output is on 'host' or 'device', not {on!r}")
        if not isinstance(buffer, Buffer):
            raise TypeError(f"output {name!r} must be a buffer, not a {type(buffer).__name__}")
        ready = Ready(name, buffer, on == "device")
        self._builder.check_command(f"output {name!r}", ready)
        self._outputs[name] = ready

    def add(
        self, command: RunCommand, after: Iterable[Hashable] = (), name: str | None = None
    ) -> Hashable:
        """Add a node that follows those in `after`, and earlier ones that it conflicts with."""
        keys = after if isinstance(after, Iterable) and not isinstance(after, str) else [after]
        return self._builder.add(command, keys, name)

    def add_networkx(self, dag: nx.DiGraph[Any]) -> None:
        """Add a DAG whose nodes carry a `command`, with its own keys and edges.

        A node without a command only orders; it may be the key of a node that is already here.
        Commands that conflict must have a path between them. If this raises, nothing was added.
        """
        if not isinstance(dag, nx.DiGraph):
            raise TypeError(f"add_networkx takes a networkx.DiGraph, not a {type(dag).__name__}")
        self._builder.check_node_limit(len(dag))
        for key, data in dag.nodes(data=True):
            if "command" not in data and any(
                isinstance(e, RunCommand) for e in (key, *data.values())
            ):
                raise ValueError(f"node {key!r} must carry its command as the attribute 'command'")
        builder = self._builder
        if builder.prefix:
            new = [key for key in dag if "command" in dag.nodes[key] or not builder.has_node(key)]
            dag = nx.relabel_nodes(dag, {key: f"{builder.prefix}{key}" for key in new})
        nodes = flatten(dag)
        for key, command, after, _ in nodes:
            if builder.has_node(key) and (command is not None or after):
                raise ValueError(f"the graph already has a node {key!r}; see nx.relabel_nodes")
            if command is not None:
                self._builder.check_command(f"node {key!r}", command)
                self._check_not_yet_reduced(key, command)
        places = [
            builder.locate(node.key) if builder.has_node(node.key) else None for node in nodes
        ]
        check_conflicts(nodes)
        body, own = builder.open[-1], {n.key for n, p in zip(nodes, places, strict=True) if not p}
        for (key, command, after, _), place in zip(nodes, places, strict=True):
            if place is None:
                builder.insert(
                    key, command, [places[e] or (body, nodes[e].key) for e in after], own
                )
                body.dag.nodes[key].update(dag.nodes[key])

    def sum(self, buffer: Buffer, axis: Axis = None) -> GraphBuffer:
        """The sum, as NumPy gives it, in a new buffer."""
        return self._reduce(Sum, buffer, axis)

    def min(self, buffer: Buffer, axis: Axis = None) -> GraphBuffer:
        """The least value, as NumPy gives it, in a new buffer."""
        return self._reduce(Min, buffer, axis)

    def max(self, buffer: Buffer, axis: Axis = None) -> GraphBuffer:
        """The greatest value, as NumPy gives it, in a new buffer."""
        return self._reduce(Max, buffer, axis)

    def argmin(self, buffer: Buffer, axis: int | None = None) -> GraphBuffer:
        """The first index of the least value, as NumPy gives it, in a new buffer."""
        return self._reduce(ArgMin, buffer, axis)

    def argmax(self, buffer: Buffer, axis: int | None = None) -> GraphBuffer:
        """The first index of the greatest value, as NumPy gives it, in a new buffer."""
        return self._reduce(ArgMax, buffer, axis)

    def top_k(self, x: Buffer, k: int) -> tuple[GraphBuffer, GraphBuffer]:
        """The `k` largest along the last axis, in descending order, and their indices.

        A NaN is largest, and the lower index wins a tie. With fewer values it is a ValueError.
        """
        return ordering.top_k(Operation("top_k", self._builder), x, k)

    def partition(self, x: Buffer, mask: Buffer) -> tuple[GraphBuffer, GraphBuffer]:
        """The chosen values and then the others, each in their order, and the first's count."""
        return ordering.partition(Operation("partition", self._builder), x, mask)

    def matmul(self, a: Buffer, b: Buffer, *, tf32: bool = False) -> GraphBuffer:
        """`a @ b`. With `tf32`, a GPU may round float32 operands to 11 bits, which is faster."""
        return products.matmul(Operation("matmul", self._builder), a, b, tf32=tf32)

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Start the keys of the nodes that are added inside with `name/`."""
        _check_name(name, "scope", {})
        builder, outer = self._builder, self._builder.prefix
        builder.prefix += f"{name}/"
        try:
            yield
        finally:
            builder.prefix = outer

    def iterate(
        self,
        step: Callable[..., Any],
        values: Any,
        while_: Callable[..., Buffer] | None = None,
        max_iterations: int | Size | Buffer | None = None,
    ) -> Any:
        """Repeat `values = step(*values)` on the device while `while_(*values)`, and give the last.

        `values` is one buffer or a tuple. The two functions are called now, to add the nodes.
        """
        if while_ is None and max_iterations is None:
            raise TypeError("g.iterate needs while_ or max_iterations, or it would never end")
        limit = UNBOUNDED if max_iterations is None else max_iterations
        call = Operation("iterate", self._builder)
        return carrying.iterate(call, step, values, while_, lambda flag: self.loop(flag, limit))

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
        return self._nested(while_, limit, True, name)

    def when(self, flag: Buffer, name: str | None = None) -> AbstractContextManager[Loop]:
        """Run the commands added inside only if the 0-d flag is set."""
        return self._nested(flag, 1, False, name)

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
        self._check_outputs_are_written(snapshot := self.snapshot())
        return await compile_plan(
            snapshot, runner, streams, mode, optimize, instances, max_waiting, costs or {}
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
        return show_drawing("Graph", len(self._builder.parents), self.draw)

    def snapshot(self) -> Snapshot:
        """The graph as plain data, which later changes leave alone."""
        if len(self._builder.open) > 1:
            raise RuntimeError(f"the graph is still inside {self._builder.open[-1].key!r}")
        for name, ready in self._outputs.items():  # a row such as `m[j]` may have changed since
            self._builder.check_command(f"output {name!r}", ready)
        nodes = flatten(self.dag)
        for key, command, _, _ in nodes:  # users may have added some to `dag` directly
            if command is not None and key not in self._builder.parents:
                self._builder.check_command(f"node {key!r}", command)
        return Snapshot(nodes, dict(self._inputs), tuple(self._outputs.values()))

    @contextmanager
    def _nested(
        self, flag: Buffer | bool, limit: int | Size | Buffer, repeat: bool, name: str | None
    ) -> Iterator[Loop]:
        with self._builder.nested(flag, limit, repeat, name) as loop:
            loop.iterations = GraphBuffer.of(self._builder, loop.iterations.storage)
            loop.exhausted = GraphBuffer.of(self._builder, loop.exhausted.storage)
            yield loop

    def _reduce(self, reducer: type[Reducer], buffer: Buffer, axis: Axis) -> GraphBuffer:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"a reduction takes a buffer, not a {type(buffer).__name__}")
        builder = self._builder
        if isinstance(buffer.storage, Temporary) and not builder.writes.get(buffer.storage):
            self._reduced_unwritten.add(buffer.storage)
        call, source = Operation(reducer.__name__.lower(), builder), GraphBuffer.of(builder, buffer)
        call.label = builder.new_key(None, call.name).removeprefix(builder.prefix)
        shape = reductions.reduced_shape(source, axis)
        result = self.zeros(shape, reducer.result_dtype(buffer.dtype))
        reductions.fold(call, reducer, source, axis, result)
        result.is_scalar = not shape
        return result

    def _declare(self, storage: Storage) -> GraphBuffer:
        return GraphBuffer.of(self._builder, self._builder.declare(storage))

    def _check_outputs_are_written(self, snapshot: Snapshot) -> None:
        commands = [node.command for node in snapshot.dag if node.command]
        written = {buffer.storage for command in commands for buffer in command.writes}
        for ready in snapshot.outputs:
            storage = ready.buffer.storage
            if isinstance(storage, Temporary) and storage not in written and storage.nbytes():
                raise ValueError(
                    f"nothing writes {ready.buffer!r}, the output {ready.name!r}. Is a g.add "
                    "missing? To return zeros, use np.zeros_like"
                )

    def _check_not_yet_reduced(self, key: Hashable, command: RunCommand) -> None:
        for buffer in command.writes:
            if buffer.storage in self._reduced_unwritten:
                raise ValueError(
                    f"node {key!r} writes {buffer!r}, which g.sum or another reduction has already "
                    "read; call that afterwards, or give the DAG a node reduce(x, Sum(result))"
                )


def _check_name(name: str, kind: str, existing: Mapping[str, object]) -> None:
    if not isinstance(name, str):
        raise TypeError(f"the {kind}'s name must be a string, not {name!r}")
    if name in existing:
        raise ValueError(f"the graph already has an {kind} named {name!r}")
