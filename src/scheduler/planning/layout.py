"""What all the instances of a plan have in common: the final DAG, and where everything lies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from runtime import Array, Buffer
from runtime.lowlevel import (
    COUNTER_BYTES,
    SMALL_BYTES,
    Allocation,
    KernelCommand,
    LaunchCommand,
    Storage,
    StreamTask,
    Target,
    Task,
    aligned,
)
from scheduler.ir.control import Conditional, Test
from scheduler.ir.dag import Ancestry, walk
from scheduler.ir.snapshot import Snapshot
from scheduler.ir.storage import Constant, Input, Ready, Temporary
from scheduler.passes import prepare
from scheduler.passes.guards import guard_links, test_last
from scheduler.passes.share import share_memory

_SMALL_ON_HOST = 64 << 10  # above this, pointing kernels at other memory is cheaper than a copy
_MAX_CLAIMS = 16  # regions of one array; with more, a run claims all of it


@dataclass
class Inlet:
    """How an input's values reach the kernels."""

    name: str
    storage: Input
    inbox: int | None = None
    """Where small values are put in pinned memory."""
    mirror: int | None = None
    """Where they are copied on the device, unless the kernels read the inbox itself."""
    resident: bool = False
    """Whether even large values must go to the mirror, because a recording holds its address."""


class Blueprint:
    """Offsets are into an instance's device memory, unless they are said to be pinned."""

    def __init__(self, snapshot: Snapshot, target: Target, optimize: bool) -> None:
        self.target, self.optimize = target, optimize
        self.small = SMALL_BYTES if target.separate_memory else _SMALL_ON_HOST
        dag = prepare(snapshot, target, optimize)
        top = [node.command for node in dag if node.command is not None]
        self.array_reads = _claims([b for command in top for b in command.reads])
        self.array_writes = _claims([b for command in top for b in command.writes])
        self.written = {array.storage for array in self.array_writes}
        # A failure must stop what follows it if that could change an Array, or go on looping.
        looping = any(isinstance(command, Conditional) for command in top)
        guarded = looping or (self.array_writes and any(command.may_fail for command in top))
        self.dag = dag = test_last(dag) if looping and self.array_writes else dag
        self.commands = {node.key: node.command for node in walk(dag) if node.command}
        blocks = [command for command in self.commands.values() if isinstance(command, Conditional)]
        self.loops = [block.loop for block in blocks]
        self.holders = {node.key: block.loop for block in blocks for node in block.body}
        """The innermost loop around each node that is in one."""
        self.holders |= {
            b.entry: self.holders[b.loop.key] for b in blocks if b.loop.key in self.holders
        }
        self.covered = {key for node in walk(dag) for key in node.members or [node.key]}
        ready = {command.name: command for command in top if isinstance(command, Ready)}
        self.outputs = [ready[each.name] for each in snapshot.outputs]
        self.opaque = any(each.opaque for each in top)
        self.has_tasks = any(isinstance(each, Task) for each in self.commands.values())
        storages = {b.storage: None for command in top for b in command.reads + command.writes}
        self.constants = [storage for storage in storages if isinstance(storage, Constant)]

        self.device_bytes = self.pinned_bytes = 0
        self.offsets: dict[Storage, int] = {}
        self.pinned: dict[Storage, int] = {}
        self._place_temporaries()
        self._place_inputs(snapshot)
        self._place_control(guard_links(dag) if guarded else {})
        ends = [ready.buffer.storage for ready in self.outputs] + list(snapshot.inputs.values())
        self.pooled = [nbytes for storage in ends if (nbytes := storage.nbytes()) > self.small]
        """The bytes of each input and result that may need memory from the pool."""

    def _reserve(self, nbytes: int) -> int:
        offset, self.device_bytes = self.device_bytes, self.device_bytes + aligned(nbytes)
        return offset

    def _pin(self, nbytes: int) -> int:
        offset, self.pinned_bytes = self.pinned_bytes, self.pinned_bytes + aligned(nbytes)
        return offset

    def _place_temporaries(self) -> None:
        results = {ready.buffer.storage for ready in self.outputs}
        temporaries: dict[Storage, tuple[int, list[int]]] = {}
        workspaces: dict[Hashable, tuple[int, list[int]]] = {}
        for index, node in enumerate(self.dag):
            if (command := node.command) is None:
                continue
            for storage in {buffer.storage: None for buffer in command.reads + command.writes}:
                if isinstance(storage, Temporary) and storage not in results:
                    if storage not in temporaries:
                        temporaries[storage] = storage.nbytes(), []
                    temporaries[storage][1].append(index)
            for key, inner, _, _ in walk([node]):
                if isinstance(inner, LaunchCommand) and (nbytes := inner.workspace(self.target)):
                    workspaces[key] = max(nbytes, COUNTER_BYTES), [index]
        ancestry = Ancestry(self.dag)
        # Workspaces share only with each other, since their counters must stay at zero.
        self.workspaces, self.workspace_bytes = share_memory(self.dag, ancestry, workspaces)
        self._reserve(self.workspace_bytes)
        offsets, self.temporary_bytes = share_memory(
            self.dag, ancestry if self.optimize else None, temporaries
        )
        start = self._reserve(self.temporary_bytes)
        self.offsets = {storage: start + offset for storage, offset in offsets.items()}
        for ready in self.outputs:
            if not ready.on_device and (room := self._room(ready.buffer)) is not None:
                self.pinned[ready.buffer.storage] = self._pin(room)

    def _room(self, buffer: Buffer) -> int | None:
        """The pinned bytes for those runs in which a buffer is small, if there can be any."""
        nbytes = buffer.storage.nbytes()
        return None if buffer.fixed and nbytes > self.small else min(nbytes, self.small)

    def _place_inputs(self, snapshot: Snapshot) -> None:
        self.inlets = [Inlet(name, storage) for name, storage in snapshot.inputs.items()]
        reads: Counter[Storage] = Counter()
        captured: set[Storage] = set()
        for _, command, _, _ in self.dag:
            for buffer in command.reads if command else ():
                once = isinstance(command, KernelCommand) and command.pointwise(buffer)
                once = once and buffer.unit_stride
                reads[buffer.storage] += 1 if once and self.optimize else 2
        for command in self.commands.values():
            if isinstance(command, StreamTask) and command.capture and self.target.separate_memory:
                captured.update(buffer.storage for buffer in command.reads)

        # Neighbours here are neighbours in both memories, so that one copy can serve them all.
        def crosses_bus_once(inlet: Inlet) -> bool:
            return not self.target.separate_memory or reads[inlet.storage] < 2

        for inlet in sorted(self.inlets, key=crosses_bus_once):
            inlet.resident = inlet.storage in captured
            if (room := self._room(Buffer(inlet.storage))) is not None:
                inlet.inbox = self._pin(room)
            if inlet.resident or (room is not None and not crosses_bus_once(inlet)):
                inlet.mirror = self._reserve(
                    inlet.storage.nbytes() if inlet.resident else room or 0
                )

    def _place_control(self, links: dict[Hashable, list[Hashable]]) -> None:
        self.risky: list[tuple[Hashable, LaunchCommand | Test]] = []
        for key, command in self.commands.items():
            if isinstance(command, Conditional):
                self.risky.append((command.entry, command.entry))
            elif isinstance(command, Test) or (
                isinstance(command, LaunchCommand) and command.may_fail
            ):
                self.risky.append((key, command))
        first = self._pin(8 * len(self.risky))
        self.status_offset = first
        self.statuses = {key: first + 8 * place for place, (key, _) in enumerate(self.risky)}

        self.links, self.table_words, entries = links, 0, {}
        for key, later in links.items():
            entries[key], self.table_words = 8 * self.table_words, self.table_words + 2 + len(later)
        self.table = self._reserve(8 * self.table_words or 1)
        self.pinned_table = self._pin(8 * self.table_words or 1)
        self.guards = {key: self.table + offset for key, offset in entries.items()}
        for loop in self.loops:
            self.offsets[loop.stop] = self.guards[loop.key]
            self.pinned[loop.go], self.pinned[loop.brake] = self._pin(1), self._pin(1)


def _claims(buffers: list[Buffer]) -> list[Array]:
    regions: dict[Allocation, dict[tuple[range, ...], None]] = {}
    for buffer in buffers:
        if isinstance(buffer.storage, Allocation):
            regions.setdefault(buffer.storage, {})[buffer.bounds] = None
    return [
        Array(storage, spans)
        for storage, views in regions.items()
        for spans in (views if len(views) <= _MAX_CLAIMS else [None])
    ]
