"""A graph while it is being built: its nodes, their keys, and the loops that are still open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import networkx as nx

from runtime import Buffer, RunCommand, Size, copy
from runtime.lowlevel import HazardTracker, Storage
from scheduler.ir.control import Conditional, Loop, LoopTest
from scheduler.ir.dag import Added
from scheduler.ir.rebinding import RebindingCheck
from scheduler.ir.snapshot import flatten
from scheduler.ir.storage import Constant, Temporary
from scheduler.limits import MAX_NESTING, MAX_NODES


class Body:
    """The nodes added directly to the graph, or to one of its loops or conditions."""

    def __init__(self, loop: Loop | None = None) -> None:
        self.key = loop.key if loop else None
        self.rebinding = RebindingCheck(loop) if loop else None
        self.dag: nx.DiGraph[Any] = nx.DiGraph()
        self.hazards: HazardTracker[Hashable] = HazardTracker()
        self.after: list[Hashable] = []  # nodes outside it that something inside must follow


class Moment(NamedTuple):
    """A point in the building of a graph, as far as one storage is concerned."""

    body: Body
    writes: int
    """How many writes to the storage had been added."""


class Mirror(Protocol):
    """A copy that stands for a view which only the device can locate, such as `m[x.argmax()]`."""

    def refresh(self) -> None:
        """Add the node that copies it again, if its source may have changed."""

    def write_back(self) -> None:
        """Add the node that stores it in its source."""


def _made_inside(body: Body, subject: str) -> ValueError:
    return ValueError(
        f"{subject} is the result of an expression inside {body.key!r}, and has no value outside "
        "it. Store it in a buffer that was made before, with x[...] = result, or carry it with "
        "g.iterate"
    )


class Builder:
    def __init__(self) -> None:
        self.open = [Body()]
        """The graph's own body, then each `with` that is open."""
        self.parents: dict[Hashable, Hashable] = {}
        """The key of the loop around each node."""
        self.prefix = ""
        self.storages: dict[Storage, Body | None] = {}
        """For an expression's result, the body outside which it must not be used."""
        self.writes: defaultdict[Storage, list[tuple[Hashable, Buffer]]] = defaultdict(list)
        self.constants: dict[Hashable, Constant] = {}
        """Those that expressions have made, by dtype, shape and a hash of the values."""
        self.mask_lengths: dict[Hashable, tuple[Size, Moment]] = {}
        """By a mask's `key`, how many elements it selects, and when they were counted."""
        self.paddings: dict[Storage, Callable[..., Buffer]] = {}
        """For a padded array, how to read a window of it from what was padded."""
        self.mirrors: dict[Storage, Mirror] = {}
        self.counters: set[Storage] = set()
        """Each loop's `iterations`."""
        self._loops: tuple[str, ...] = ()  # the keys of those open bodies that repeat

    def declare(self, storage: Storage, *, is_result: bool = False) -> Storage:
        self.storages[storage] = self.open[-1] if is_result else None
        if self._loops and isinstance(storage, Temporary):
            storage.loops = self._loops
        return storage

    def check_command(self, what: str, command: object) -> None:
        """Raise unless it can be added here, and bring the mirrors that it uses up to date."""
        if not isinstance(command, RunCommand):
            raise TypeError(f"{what} needs a command, such as f.command(n, ...), not {command!r}")
        for buffer in command.reads + command.writes:
            if buffer.storage not in self.storages and not buffer.storage.resident:
                raise ValueError(f"{what} ({command.name}) uses {buffer!r} of another graph")
            if (body := self.storages.get(buffer.storage)) and body not in self.open:
                raise _made_inside(body, f"{what} uses {buffer!r}, which")
            if buffer.storage in self.mirrors:
                self._with_mirror(buffer.storage, lambda mirror: mirror.refresh())

    def _with_mirror(self, storage: Storage, act: Callable[[Mirror], None]) -> None:
        """If the storage is a mirror's. The nodes that `act` adds treat it as any other."""
        if mirror := self.mirrors.pop(storage, None):
            try:
                act(mirror)
            finally:
                self.mirrors[storage] = mirror

    def check_node_limit(self, count: int) -> None:
        if len(self.parents) + count > MAX_NODES:
            raise ValueError(f"the graph would exceed the limit of {MAX_NODES:,} nodes")

    def has_node(self, key: Hashable) -> bool:
        return key in self.parents or key in self.open[0].dag

    def new_key(self, name: str | None, otherwise: str) -> str:
        """The name if it is free, and otherwise a numbered one."""
        stem, number = self.prefix + (name or otherwise), len(self.parents)
        if name and not self.has_node(stem):
            return stem
        while self.has_node(key := f"{stem}#{number}"):
            number += 1
        return key

    def locate(self, key: Hashable) -> tuple[Body, Hashable]:
        """The open body that holds a node, and its key there: its own, or an enclosing loop's."""
        seen: Hashable = key
        while seen is not None:
            for body in self.open:
                if seen in body.dag:
                    return body, seen
            seen = self.parents.get(seen)
        raise ValueError(f"`after` names {key!r}, which is not a node of this graph")

    def add(self, command: RunCommand, after: Iterable[Hashable], name: str | None) -> str:
        self.check_command(name or "the node", command)
        earlier = [self.locate(key) for key in after]
        self.check_node_limit(1)
        self.insert(key := self.new_key(name, command.name), command, earlier)
        return key

    def insert(
        self,
        key: Hashable,
        command: RunCommand | None,
        earlier: Iterable[tuple[Body, Hashable]],
        ordered: Iterable[Hashable] = (),
    ) -> None:
        """Add a node. It needs no inferred edge from the nodes in `ordered`."""
        body = self.open[-1]
        dag = body.dag
        self.parents[key] = body.key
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
            for buffer in command.writes:
                self.writes[buffer.storage].append((key, buffer))
            if body.rebinding:
                body.rebinding.note(command)
            if self.mirrors and not isinstance(command, Conditional):  # its body has done this
                for buffer in command.writes:
                    self._with_mirror(buffer.storage, lambda mirror: mirror.write_back())

    @contextmanager
    def nested(
        self, flag: Buffer | bool, limit: int | Size | Buffer, repeat: bool, name: str | None
    ) -> Iterator[Loop]:
        """The nodes added inside go in the body of a new loop or condition."""
        if flag is not True:
            if not isinstance(flag, Buffer) or flag.ndim or flag.dtype.kind not in "biuf":
                raise TypeError(f"a flag is a 0-d buffer of a real type, not {flag!r}")
            if isinstance(flag.storage, Temporary) and not self.writes.get(flag.storage):
                raise ValueError(f"nothing has written the flag {flag!r}, so it is always false")
        if len(self.open) > MAX_NESTING:
            raise ValueError(f"loops and conditions exceed the nesting limit of {MAX_NESTING}")
        key = self.new_key(name, "loop" if repeat else "when")
        loop = Loop(key, flag, limit, repeat)
        for state in loop.iterations, loop.exhausted:
            self.writes[self.declare(state.storage)].append((key, state))
        self.counters.add(loop.iterations.storage)
        self.check_command(key, LoopTest(loop, first=True))
        self.parents[key] = self.open[-1].key
        self.open.append(body := Body(loop))
        outer, self._loops = self._loops, self._loops + (key,) * repeat
        try:
            yield loop
            if repeat:
                self.check_command(key, test := LoopTest(loop, first=False))
                self.insert(Added(f"test of {key}"), test, [])
        finally:
            self.open.pop()
            self._loops = outer
        if body.rebinding:
            body.rebinding.finish()
        earlier = [self.locate(each) for each in body.after]
        self.insert(key, Conditional(loop, flatten(body.dag)), earlier)

    def now(self, buffer: Buffer) -> Moment:
        self._with_mirror(buffer.storage, lambda mirror: mirror.refresh())
        return Moment(self.open[-1], len(self.writes.get(buffer.storage, ())))

    def is_unchanged(self, buffer: Buffer, since: Moment) -> bool:
        """Whether it is sure to have the values now that it had then."""
        self._with_mirror(buffer.storage, lambda mirror: mirror.refresh())
        later = self.writes.get(buffer.storage, [])[since.writes :]
        return since.body is self.open[-1] and not any(buffer.overlaps(e) for _, e in later)

    def as_it_was(self, buffer: Buffer, then: Moment, name: str) -> Storage:
        """A copy, made by a node that goes between the writes before then and those after."""
        body, writes = then.body, self.writes.get(buffer.storage, [])
        if body not in self.open:
            raise _made_inside(body, f"the element {buffer!r}")
        kept = Temporary(buffer.shape, buffer.dtype, name)
        self.storages[kept] = body
        key, command = self.new_key(name, name), copy(buffer, Buffer(kept))
        self.parents[key] = body.key
        body.dag.add_node(key, command=command)
        body.hazards.access(key, command.reads, command.writes)  # for the nodes still to come
        self.writes[kept].append((key, Buffer(kept)))
        for other in self._nearest(buffer, reversed(writes[: then.writes]), body):
            body.dag.add_edge(other, key)
        for other in self._nearest(buffer, writes[then.writes :], body):
            body.dag.add_edge(key, other)
        return kept

    def _nearest(
        self, buffer: Buffer, writes: Iterable[tuple[Hashable, Buffer]], body: Body
    ) -> Iterator[Hashable]:
        """The nodes of a body that make these writes to the buffer, up to one that covers it."""
        for key, written in writes:
            node = key
            while self.parents[node] not in (body.key, None):
                node = self.parents[node]
            if node in body.dag and written.overlaps(buffer):
                yield node
                if written.covers(buffer):
                    return
