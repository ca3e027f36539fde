"""Fuse kernels of one extent, along chains and across siblings that read the same data.

Nodes are taken in order, and each may merge with groups formed so far. Every group has a level,
and every edge between groups climbs, which is what keeps the result acyclic.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime import Buffer, RunCommand
from runtime.lowlevel import MAXIMA, KernelCommand, Storage, Target, elements, fuse, overlap
from scheduler.ir.dag import Dag, Node, contract, frontiers, leaves, map_bodies, simplify
from scheduler.ir.storage import Temporary

MAX_PARTS = 256
_MAX_WORDS = 450  # leaves room for the words that describe the extent
_MAX_ITEM_COST = 4096  # dearer work gains more by running side by side than by sharing a launch
_LARGE_COST = 10_000_000  # other work should not have to wait for this much
# Each distinct fusion costs a compile, which grows with its parts. These bound a whole plan's.
_MAX_PROGRAMS, _MAX_PARTS_COMPILED = 32, 512
_MAX_CANDIDATES = 64


class _Use(NamedTuple):
    buffer: Buffer
    pointwise: bool
    written: bool


class _Loops(NamedTuple):
    """What shapes the host's loops over a launch's items. A GPU has none."""

    strip: int = 0
    edges: bool = False
    reduces: bool = False

    def hinders(self, other: _Loops, saves_memory: bool) -> bool:
        """Whether `other` stands to lose more than it gains by sharing a launch.

        All parts take the narrowest strip and the widest rim, which runs an item at a time and
        cuts a reduction's rows into odd pieces. Two strips share no work, and compile slowly.
        """
        if 0 < self.strip < other.strip:
            return True
        ragged = self.edges and other.reduces and not other.edges
        return not saves_memory and bool(ragged or (other.strip and (self.edges or self.strip)))

    def beside(self, other: _Loops) -> _Loops:
        strip = self.strip or other.strip
        return _Loops(strip, self.edges or other.edges, self.reduces or other.reduces)


@dataclass(eq=False)
class _Group:
    members: list[int]
    level: int = 0
    kind: object = None
    """Groups can merge only if this is equal, and not None."""
    uses: dict[Storage, list[_Use]] = field(default_factory=dict)
    users: Counter[Storage] = field(default_factory=Counter)
    private: set[Storage] = field(default_factory=set)
    words: int = 0
    cost: float = 0
    may_fail: bool = False
    lasting: bool = False
    """Whether it writes an Array, which a failure before it must be able to prevent."""
    followed: bool = False
    loops: _Loops = field(default_factory=_Loops)
    merged_into: _Group | None = None

    def current(self) -> _Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


class _Budget:
    def __init__(self) -> None:
        self._programs: set[object] = set()
        self._parts = 0

    def admits(self, command: KernelCommand) -> bool:
        if command.program not in self._programs:
            parts = self._parts + len(command.names)
            if len(self._programs) == _MAX_PROGRAMS or parts > _MAX_PARTS_COMPILED:
                return False
            self._programs.add(command.program)
            self._parts = parts
        return True


def fuse_kernels(dag: Dag, target: Target) -> Dag:
    users: Counter[Storage] = Counter()
    for _, command in leaves(dag):
        users.update({buffer.storage for buffer in command.reads + command.writes})
    lasting = any(_writes_array(node.command) for node in dag if node.command)
    return _fuse(dag, users, target, lasting, _Budget())


def _fuse(
    dag: Dag, users: Mapping[Storage, int], target: Target, lasting: bool, budget: _Budget
) -> Dag:
    """`lasting` says whether the plan writes an Array."""
    dag = map_bodies(dag, lambda body: _fuse(body, users, target, lasting, budget))
    groups = _form_groups(dag, users, target, lasting)
    fused: defaultdict[object, list[tuple[_Group, KernelCommand]]] = defaultdict(list)
    for group in groups:
        if len(group.members) > 1:
            group.members.sort()
            command = fuse([_kernel(dag[index]) for index in group.members], group.private)
            fused[command.program].append((group, command))
    if not fused:
        return simplify(dag)
    best = sorted(fused.values(), key=lambda alike: -sum(len(g.members) - 1 for g, _ in alike))
    chosen = {
        g.members[0]: command for alike in best for g, command in alike if budget.admits(command)
    }
    commands = {dag[first].key: command for first, command in chosen.items()}

    def merge(members: Dag) -> Node:
        if len(members) == 1:
            return members[0]
        key = members[0].key
        return Node(key, commands[key], (), tuple(member.key for member in members))

    parts: list[Sequence[int]] = []
    for group in sorted(groups, key=lambda each: each.level):
        parts += [group.members] if group.members[0] in chosen else [[i] for i in group.members]
    return simplify(contract(dag, parts, merge))


def _kernel(node: Node) -> KernelCommand:
    assert isinstance(node.command, KernelCommand)
    return node.command


def _item_cost(command: RunCommand | None) -> float:
    cost = 0 if command is None else command.cost(MAXIMA)
    if cost is None:
        return math.inf
    if isinstance(command, KernelCommand) and command.fusable:
        return cost / max(elements(command.shape), 1)
    return 0


def _writes_array(command: RunCommand) -> bool:
    return any(not isinstance(each.storage, Temporary) for each in command.writes)


def _holds_up(command: RunCommand | None) -> bool:
    """Whether it is large, and what depends on it could not share its launch anyway."""
    fusable = isinstance(command, KernelCommand) and command.fusable and not command.targets
    return not fusable and command is not None and (command.cost(MAXIMA) or 0) > _LARGE_COST


def _risks(dag: Dag) -> list[object]:
    """Equal for two nodes only if the same failures would stop both, counting their own."""
    risks: list[object] = []
    unions: dict[frozenset[object], int] = {}
    for index, (_, command, after, _) in enumerate(dag):
        earlier = frozenset(risks[each] for each in after) - {None}
        if command and (dag[index].nested or command.may_fail):
            risks.append(index)
        elif len(earlier) > 1:
            risks.append(unions.setdefault(earlier, index))
        else:
            risks.append(next(iter(earlier), None))
    return risks


def _form_groups(
    dag: Dag, users: Mapping[Storage, int], target: Target, lasting: bool
) -> list[_Group]:
    costs = [_item_cost(node.command) for node in dag]
    slow = [cost > _MAX_ITEM_COST for cost in costs]
    # Fusing must not make work wait for a slow node that it did not depend on, nor let a failure
    # that it did not depend on keep it from an Array.
    marked = [slow[index] or _holds_up(node.command) for index, node in enumerate(dag)]
    behind = frontiers([node.after for node in dag], marked)
    risks = _risks(dag) if lasting else [None] * len(dag)
    stages = [(behind[i][marked[i] :], risks[i]) for i in range(len(dag))]
    awaited = {e for node in dag if node.command and node.command.awaited for e in node.after}
    homes: list[_Group] = []
    readers: dict[tuple[Storage, object], _Group] = {}
    for index, (_, command, after, _) in enumerate(dag):
        group = _Group([index])
        before = list(dict.fromkeys([homes[each].current() for each in after]))
        group.level = 1 + max([each.level for each in before], default=-1)
        if isinstance(command, KernelCommand) and command.fusable and not slow[index]:
            _describe(group, command, costs[index], stages[index])
            if not target.thread_blocks:
                program = command.program
                group.loops = _Loops(program.strip, program.edges, program.reducers > 0)
            group = _join_predecessors(group, before, users)
            for buffer in command.reads:
                if buffer.ndim:
                    sibling = readers.get((buffer.storage, group.kind), group).current()
                    if sibling is not group and sibling.level == group.level:
                        group = _commit(_combine(sibling, group, users), [sibling, group]) or group
                    readers[buffer.storage, group.kind] = group
        group.followed |= index in awaited
        for each in before:
            each.current().followed |= each.current() is not group
        homes.append(group)
    return list(dict.fromkeys([group.current() for group in homes]))


def _describe(group: _Group, command: KernelCommand, cost: float, stage: object) -> None:
    group.kind, group.cost, group.words = (command.shape, stage), cost, command.words
    group.may_fail = command.may_fail
    group.lasting = _writes_array(command)
    for buffers, written in ((command.reads, False), (command.writes, True)):
        for buffer in buffers:
            use = _Use(buffer, command.pointwise(buffer), written)
            group.uses.setdefault(buffer.storage, []).append(use)
            group.users[buffer.storage] = 1


def _join_predecessors(alone: _Group, before: list[_Group], users: Mapping[Storage, int]) -> _Group:
    """Merge with as many as can end up on one level, above the rest."""
    chosen = [each for each in before if each.kind == alone.kind][:_MAX_CANDIDATES]
    while chosen:
        level = max(each.level + (each not in chosen) for each in before)
        merged, fitting = alone, []
        for each in chosen:
            # Only a group that nothing follows yet is free to rise.
            if (each.level == level or not each.followed) and (
                both := _combine(each, merged, users)
            ):
                merged = both
                fitting.append(each)
        if len(fitting) == len(chosen):
            merged.level = level
            return _commit(merged, chosen) or alone
        chosen = fitting
    return alone


def _commit(merged: _Group | None, parts: list[_Group]) -> _Group | None:
    for part in parts if merged else ():
        part.merged_into = merged
        part.uses, part.users, part.members, part.private = {}, Counter(), [], set()
    return merged


def _combine(first: _Group, second: _Group, users: Mapping[Storage, int]) -> _Group | None:
    """The two as one group, or None if they cannot share a launch. Neither is changed."""
    if (
        len(first.members) + len(second.members) > MAX_PARTS
        or first.cost + second.cost > _MAX_ITEM_COST
        or (first.may_fail and second.lasting)
        or (second.may_fail and first.lasting)
    ):
        return None
    uses, counts, private = dict(first.uses), first.users.copy(), first.private | second.private
    for storage, new in second.uses.items():
        kept = list(uses.get(storage, ()))
        if not all(_compatible(one, other) for one in kept for other in new):
            return None
        for use in new:
            if not any(use[1:] == old[1:] and use.buffer.same_view(old.buffer) for old in kept):
                kept.append(use)
        uses[storage] = kept
        counts[storage] += second.users[storage]
        if (
            counts[storage] == users[storage]
            and isinstance(storage, Temporary)
            and all(use.pointwise and use.buffer.same_view(kept[0].buffer) for use in kept)
        ):
            private.add(storage)
            del uses[storage], counts[storage]
    words = first.words + second.words
    if words + sum([1 + 2 * u.buffer.ndim for each in uses.values() for u in each]) > _MAX_WORDS:
        return None
    saves = len(private) > len(first.private) + len(second.private)
    if first.loops.hinders(second.loops, saves) or second.loops.hinders(first.loops, saves):
        return None
    return _Group(
        first.members + second.members,
        first.level,
        first.kind,
        uses,
        counts,
        private,
        words,
        first.cost + second.cost,
        first.may_fail or second.may_fail,
        first.lasting or second.lasting,
        first.followed or second.followed,
        first.loops.beside(second.loops),
    )


def _compatible(first: _Use, second: _Use) -> bool:
    return (
        not (first.written or second.written)
        or (first.pointwise and second.pointwise and first.buffer.same_view(second.buffer))
        or not overlap(first.buffer, second.buffer)
    )
