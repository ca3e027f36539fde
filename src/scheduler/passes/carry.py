"""Spare a loop the copies with which each pass hands its results to the next.

These run after fusion. `written` has each command as it was before that, by its key.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple, cast

from runtime import Buffer, RunCommand, copy
from runtime.lowlevel import KernelCommand, Storage, fuse
from scheduler.ir.control import Conditional, Handover, LoopTest
from scheduler.ir.dag import Added, Dag, Node, map_bodies, successors
from scheduler.ir.storage import Temporary, made_in
from scheduler.passes.fuse import count_users


def spare_copies(dag: Dag, written: Mapping[Hashable, RunCommand]) -> Dag:
    if not any(node.nested for node in dag):
        return dag
    users = count_users(dag)

    def spare(dag: Dag) -> Dag:
        result: list[Node] = []
        moved: list[int] = []
        for node in map_bodies(dag, spare):
            node = node._replace(after=tuple([moved[each] for each in node.after]))
            if isinstance(block := node.command, Conditional) and block.counts_passes:
                body = _Body(block, written, users)
                body.read_from_targets()
                handover, first = body.handover()
                if first:
                    result.append(Node(Added(f"shadow for {node.key}"), first, node.after))
                    node = node._replace(after=(len(result) - 1,))
                node = node._replace(command=Conditional(block.loop, body.nodes, None, handover))
            moved.append(len(result))
            result.append(node)
        return result

    return spare(dag)


class _Copy(NamedTuple):
    source: Buffer
    target: Buffer


def _writes(command: RunCommand | None, storage: Storage) -> bool:
    return command is not None and any(each.storage is storage for each in command.writes)


def _reads(command: RunCommand | None, storage: Storage) -> bool:
    return command is not None and any(each.storage is storage for each in command.reads)


class _Body:
    """One loop's body, which its methods change."""

    def __init__(
        self,
        block: Conditional,
        written: Mapping[Hashable, RunCommand],
        users: Mapping[Storage, int],
    ) -> None:
        self.nodes, self._loop, self._written = list(block.body), block.loop, written
        inside = count_users(block.body)
        self._own: set[Storage] = {
            s for s in inside if isinstance(s, Temporary) and inside[s] == users[s]
        }
        """The temporaries that nothing outside it uses."""
        self._users: dict[Storage, list[int]] = {}
        for index, (_, command, _, _) in enumerate(self.nodes):
            for storage in {b.storage for b in command.reads + command.writes} if command else ():
                self._users.setdefault(storage, []).append(index)

    def _members(self, node: Node) -> list[RunCommand | None]:
        return [self._written.get(key) for key in node.members or [node.key]]

    def _as_copy(self, command: RunCommand | None) -> _Copy | None:
        """If it copies all of an array that each pass makes anew, and that no one else sees."""
        if not (command and command.is_plain_copy):
            return None
        source, target = command.reads[0], command.writes[0]
        storage = source.storage
        if not (source.ndim and source.whole and storage in self._own):
            return None
        first = cast(RunCommand, self.nodes[self._users[storage][0]].command)
        replaced = any(map(source.same_view, first.overwrites)) and not _reads(first, storage)
        return _Copy(source, target) if replaced or made_in(storage, self._loop.key) else None

    def _only_writer(self, storage: Storage) -> int | None:
        writers = [k for k in self._users[storage] if _writes(self.nodes[k].command, storage)]
        return writers[0] if len(writers) == 1 else None

    def _redirect(self, indices: list[int], old: Buffer, new: Buffer) -> bool:
        """Have these nodes use `new` for `old`, if all are kernels that use only that view."""
        commands = [cast(RunCommand, self.nodes[each].command) for each in indices]
        views = [
            b for each in commands for b in each.reads + each.writes if b.storage is old.storage
        ]
        if not (
            new.unit_stride and all(c.fusable for c in commands) and all(map(old.same_view, views))
        ):
            return False
        for index, command in zip(indices, commands, strict=True):
            self._replace(index, cast(KernelCommand, command).with_buffer(old, new))
            self._users.setdefault(new.storage, []).append(index)
        self._users[new.storage] = sorted(set(self._users[new.storage]))
        return True

    def _replace(self, index: int, command: RunCommand) -> None:
        self.nodes[index] = self.nodes[index]._replace(command=command)

    def read_from_targets(self) -> None:
        """Where one launch stores a result and also its copy, have it store the copy alone."""
        for index in range(len(self.nodes)):
            members = self._members(self.nodes[index])
            for place, member in enumerate(members):
                kernel = cast(KernelCommand, self.nodes[index].command)
                if not (kernel and kernel.fusable and (found := self._as_copy(member))):
                    continue
                source, target = found
                first, *readers = self._users[source.storage]
                if (
                    index
                    == first
                    == self._only_writer(source.storage)
                    == self._only_writer(target.storage)
                    and any(map(source.same_view, kernel.overwrites))
                    and kernel.pointwise(source)
                    and not _reads(kernel, source.storage)
                    and _reads(kernel, target.storage)  # so it is not a result in pinned memory
                    and not any(_writes(m, b.storage) for m in members[place + 1 :] for b in found)
                    and self._redirect(readers, source, target)
                ):
                    self._replace(index, fuse([kernel], {source.storage}))
                    self._own.remove(source.storage)

    def handover(self) -> tuple[Handover | None, RunCommand | None]:
        """The node that a replay can leave out, and what must then run before the loop."""
        work = [
            node.command
            for node in self.nodes
            if node.command and not isinstance(node.command, LoopTest)
        ]
        if any(each.can_halt or not each.guardable for each in work):
            return None, None
        for index, later in enumerate(successors(self.nodes)):
            node = self.nodes[index]
            copies = [each for m in self._members(node) if (each := self._as_copy(m))]
            if later or len(copies) < len(node.members or [node.key]):
                continue
            # What no kernel reads is a result, which may lie in pinned memory: too slow to work in.
            if not all(any(_reads(each, to.storage) for each in work) for _, to in copies):
                continue
            if all(each.target.whole and each.target.contiguous for each in copies):
                pairs = [(source.storage, target.storage) for source, target in copies]
                exchanged = dict(pairs) | {target: source for source, target in pairs}
                if len(exchanged) == 2 * len(pairs):
                    return Handover(node.key, exchanged), None
            elif len(copies) == 1 and (shadow := self._shadow(index, copies[0])):
                array = copies[0].target.storage
                handover = Handover(node.key, {shadow: array, array: shadow})
                return handover, copy(Buffer(array), Buffer(shadow))
        return None, None

    def _shadow(self, index: int, found: _Copy) -> Storage | None:
        """For a copy into most of an array whose rest stays as it is, as `u[1:-1] = ...` makes.

        The source moves into the same part of a second array, which starts as a copy of the first.
        """
        source, target = found
        array = Buffer(target.storage)
        if not (target.fixed and array.contiguous) or target.frame:
            return None
        if 2 * source.storage.nbytes() < array.storage.nbytes() or not self._spans(array):
            return None
        shadow = Temporary(array.shape, array.dtype, f"the shadow of {array.storage.name}")
        inside = Buffer(shadow, target.spans, target.axes)
        only = self._only_writer(array.storage) == index
        return (
            shadow if only and self._redirect(self._users[source.storage], source, inside) else None
        )

    def _spans(self, array: Buffer) -> bool:
        """Whether it uses both ends of each axis, so that copying it all claims nothing new."""
        commands = [cast(RunCommand, self.nodes[k].command) for k in self._users[array.storage]]
        boxes = [
            b.bounds for c in commands for b in c.reads + c.writes if b.storage is array.storage
        ]
        return all(
            any(end in box[axis] for box in boxes)
            for axis, span in enumerate(array.bounds)
            for end in (0, len(span) - 1)
        )
