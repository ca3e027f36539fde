"""What all the instances of a plan have in common: the final DAG, and where everything lies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import cast

from runtime import Array, Buffer, RunCommand
from runtime.lowlevel import HostCommand, Sizes, Storage, Target
from scheduler.ir.control import Conditional
from scheduler.ir.dag import Ancestry, leaves, walk
from scheduler.ir.snapshot import Snapshot
from scheduler.ir.storage import Constant, Input, Ready, State, Temporary, writes_array
from scheduler.passes import prepare
from scheduler.passes.guards import guard_links, move_loop_tests_last
from scheduler.passes.share import share_memory
from scheduler.passes.tails import WithTails, fold_tails

_MAX_CLAIMS = 16  # regions of one array; with more, a run claims all of it


@dataclass
class InputPlan:
    """How an input's values reach the kernels."""

    name: str
    storage: Input
    reads_pinned: bool
    """Whether the kernels may read it from pinned memory, because they would cross the bus once."""
    borrowable: bool
    """Whether they may read the caller's own NumPy array."""
    room: int = 0
    """The most bytes of NumPy values that are copied to the inbox."""
    inbox: int | None = None
    """Where those are put in pinned memory."""
    mirror: int | None = None
    """Where they are then copied on the device, unless it `reads_pinned`."""


@dataclass
class StatePlan:
    """What a run does with the Array that it is given for a state."""

    name: str
    storage: State
    read: bool
    written: bool
    replaced: list[tuple[slice, ...]]
    """The parts of which no old value survives."""


class PlanLayout:
    """Offsets are into an instance's device memory, unless they are said to be pinned."""

    def __init__(self, snapshot: Snapshot, target: Target, optimize: bool) -> None:
        self.target, self.optimize = target, optimize
        dag = prepare(snapshot, target, optimize)
        top = [node.command for node in dag if node.command is not None]
        self.array_reads = _regions([b for command in top for b in command.reads])
        self.array_writes = _regions([b for command in top for b in command.writes])
        replaced = [b for command in top for b in command.replaces if b.exact]
        self.arrays_replaced = [b for b in replaced if b.storage.resident and b.fixed]
        self.states = _plan_states(snapshot, top, replaced)
        writes = any(map(writes_array, top))
        self.written = {array.storage for array in self.array_writes}
        self.has_effects = writes or any(command.opaque for command in top)
        """Whether a run does anything but compute its results."""
        # A failure must stop what follows it if that could change an Array, or go on looping.
        looping = any(node.nested for node in dag)
        guarded = looping or (writes and any(command.may_fail for command in top))
        self.dag = dag = move_loop_tests_last(dag) if looping and writes else dag
        self.commands = dict(leaves(dag))
        blocks = [node.command for node in walk(dag) if isinstance(node.command, Conditional)]
        self.loops = {cast(Hashable, block.entry): block.loop for block in blocks}
        """By the key of the test that enters each."""
        self.enclosing: dict[Hashable, Hashable] = {
            node.nested.entry if node.nested else node.key: block.entry
            for block in blocks
            for node in block.body
        }
        """For each command in a loop, the key of the test that enters the innermost one."""
        self.members = {node.key: node.members for node in walk(dag) if node.members}
        """The keys of the nodes that each fused node stands for, in order."""
        self.covered = {key for node in walk(dag) for key in node.members or [node.key]}
        """The keys of the graph's nodes that the passes have kept."""
        ready = {command.name: command for command in top if isinstance(command, Ready)}
        self.outputs = [ready[each.name] for each in snapshot.outputs]
        self.device_outputs = {r.name for r in self.outputs if r.on_device and r.length is None}
        """Those that can be handed out before the run has ended."""
        storages = {b.storage: None for command in top for b in command.reads + command.writes}
        self.constants = [storage for storage in storages if isinstance(storage, Constant)]
        self.recorded = [
            cast(HostCommand, command)
            for command in self.commands.values()
            if command.captured and not command.needs_host(target, True)
        ]
        """The commands that a replay records."""
        self.library_bytes = 0
        """The most that an instance's recordings have taken. It is known only as they are made."""

        self.device_bytes = self.pinned_bytes = 0
        self.offsets: dict[Storage, int] = {}
        self.pinned: dict[Storage, int] = {}
        self._place_temporaries()
        self._place_inputs(snapshot)
        self._place_captured_states()
        self._place_control(guard_links(dag) if guarded else {})
        if optimize:  # from here on, a node may stand for several of `commands`
            self.dag = fold_tails(dag, target)
        self.tails = {
            key: each.tails for key, each in leaves(self.dag) if isinstance(each, WithTails)
        }
        """The keys of the one-item kernels that each launch runs too."""
        self.may_fail = bool(self.fallible) or any(command.opaque for command in top)
        large = [r for r in self.outputs if not self.is_copied_out(r, {})]
        given = [storage for storage in snapshot.inputs.values() if storage not in self.offsets]
        self.movable = [*given, *(ready.buffer.storage for ready in large)]
        """The storages whose addresses may change from run to run."""
        self.pooled = [
            each.storage.nbytes() for each in self.inputs if each.storage.nbytes() > each.room
        ]
        """The bytes of each input and result that may need memory from the pool."""
        self.pooled += [ready.buffer.storage.nbytes() for ready in large]
        downloaded = [ready for ready in large if target.separate_memory and not ready.on_device]
        self.downloaded = [ready.buffer.storage.nbytes() for ready in downloaded]

    def is_copied_out(self, ready: Ready, sizes: Sizes) -> bool:
        """Whether a result is so small that it is written to the instance's pinned memory."""
        return (
            not ready.on_device
            and ready.buffer.storage.nbytes(sizes) <= self.target.copied_result_bytes
        )

    def values_of(self, storage: Storage) -> Buffer | None:
        """The buffer, if any, that has a storage's values before any run has started."""
        original = storage.original if isinstance(storage, Temporary) else None
        source = Buffer(storage) if original is None else original
        return None if isinstance(source.storage, Input | Temporary) else source

    def _reserve(self, nbytes: int) -> int:
        offset, self.device_bytes = self.device_bytes, self.device_bytes + Target.aligned(nbytes)
        return offset

    def _pin(self, nbytes: int) -> int:
        offset, self.pinned_bytes = self.pinned_bytes, self.pinned_bytes + Target.aligned(nbytes)
        return offset

    def _place_temporaries(self) -> None:
        results = {buffer.storage for ready in self.outputs for buffer in ready.reads}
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
            for key, inner in leaves([node]):
                if nbytes := inner.workspace(self.target):
                    workspaces[key] = nbytes, [index]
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
            if (room := ready.pinned_room(self.target)) is not None:
                self.pinned[ready.buffer.storage] = self._pin(room)
            if ready.length is not None and ready.length.storage not in self.pinned:
                self.pinned[ready.length.storage] = self._pin(ready.length.storage.nbytes())

    def _place_inputs(self, snapshot: Snapshot) -> None:
        crossings: Counter[Storage] = Counter()  # of the bus; 2 stands for any more than one
        for _, command, _, _ in self.dag:
            for buffer in command.reads if command else ():
                once = (
                    self.optimize and command and command.pointwise(buffer) and buffer.unit_stride
                )
                crossings[buffer.storage] += 1 if once else 2
        shared_memory = not self.target.separate_memory
        borrowable = shared_memory and not self.has_effects
        self.inputs = [
            InputPlan(name, storage, shared_memory or crossings[storage] < 2, borrowable)
            for name, storage in snapshot.inputs.items()
            if not isinstance(storage, State)
        ]
        # The mirrored ones are neighbours in both memories, so that one copy can serve them all.
        for plan in sorted(self.inputs, key=lambda each: each.reads_pinned):
            if (room := plan.storage.room(self.target.staged_input_bytes)) is not None:
                plan.room, plan.inbox = room, self._pin(room)
                plan.mirror = None if plan.reads_pinned else self._reserve(room)

    def _place_captured_states(self) -> None:
        """A recording holds its addresses for good, so a state that one writes needs a stand-in."""
        for storage in [buffer.storage for command in self.recorded for buffer in command.writes]:
            if isinstance(storage, State) and storage not in self.offsets:
                self.offsets[storage] = self._reserve(storage.nbytes())

    def _place_control(self, links: dict[Hashable, list[Hashable]]) -> None:
        self.fallible = [(key, each) for key, each in self.commands.items() if each.can_halt]
        """The commands that have a status word, in the order of those words."""
        first = self._pin(8 * len(self.fallible))
        self.status_offset = first
        self.statuses = {key: first + 8 * place for place, (key, _) in enumerate(self.fallible)}

        self.links, self.table_words, entries = links, 0, {}
        for key, later in links.items():
            entries[key], self.table_words = 8 * self.table_words, self.table_words + 2 + len(later)
        self.table = self._reserve(8 * self.table_words or 1)
        self.pinned_table = self._pin(8 * self.table_words or 1)
        self.guards = {key: self.table + offset for key, offset in entries.items()}
        for loop in self.loops.values():
            self.offsets[loop.stop] = self.guards[loop.key]
            self.offsets[loop.gates] = self._reserve(loop.gates.nbytes())
            self.pinned[loop.go], self.pinned[loop.brake] = self._pin(1), self._pin(1)


def _plan_states(
    snapshot: Snapshot, commands: list[RunCommand], replaced: list[Buffer]
) -> list[StatePlan]:
    states = {name: each for name, each in snapshot.inputs.items() if isinstance(each, State)}
    if not states:
        return []
    read = {buffer.storage for command in commands for buffer in command.reads}
    written = {buffer.storage for command in commands for buffer in command.writes}

    def slices(buffer: Buffer) -> tuple[slice, ...]:
        rising = [span if span.step > 0 else span[::-1] for span in buffer.bounds]
        return tuple([slice(span.start, span.stop, span.step) for span in rising])

    return [
        StatePlan(
            name,
            state,
            state in read,
            state in written,
            [slices(b) for b in replaced if b.storage is state and (b.fixed or b.whole)],
        )
        for name, state in states.items()
    ]


def _regions(buffers: list[Buffer]) -> list[Array]:
    """The parts of Arrays among these buffers, for a run to claim."""
    regions: dict[Storage, dict[tuple[range, ...], None]] = {}
    for buffer in buffers:
        if buffer.storage.resident:
            regions.setdefault(buffer.storage, {})[buffer.bounds] = None
    return [
        Array(storage, spans)
        for storage, views in regions.items()
        for spans in (views if len(views) <= _MAX_CLAIMS else [None])
    ]
