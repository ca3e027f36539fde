"""Fuse kernels of one extent, along chains and across siblings that read the same data.

Nodes are visited in order, and each may join the groups formed so far. Every group has a level, and
every edge between groups goes to a higher level, so fusing never makes a cycle.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from runtime import Buffer, RunCommand
from runtime.lowlevel import (
    FusionProfile,
    KernelCommand,
    Storage,
    Target,
    fuse,
)
from scheduler.ir.dag import Dag, Node, contract, frontiers, leaves, map_bodies, simplify
from scheduler.ir.storage import Temporary
from scheduler.passes.budget import Budget

MAX_PARTS = 256
MAX_CHECKED_PARTS = 16
"""For a launch with run-time checks. Their branches make each part far slower to compile."""
_MAX_ITEM_COST = 4096  # costlier kernels gain more by running side by side than by sharing a launch
_LARGE_COST = 10_000_000  # fusing must not make other work wait for a command this costly
_CHEAP_ITEM = 128
_MAX_CANDIDATES = 64


class _Use(NamedTuple):
    buffer: Buffer
    pointwise: bool
    written: bool


@dataclass(eq=False)
class _Group:
    """Nodes that will share a launch."""

    members: list[int]
    level: int = 0
    kind: object = None
    """Groups can merge only if this is equal, and not None."""
    uses: dict[Storage, list[_Use]] = field(default_factory=dict)
    users: Counter[Storage] = field(default_factory=Counter)
    private: set[Storage] = field(default_factory=set)
    """The temporaries that only its members use, and pointwise. They become registers."""
    cost: float = 0
    may_fail: bool = False
    writes_array: bool = False
    """If so, it cannot share a launch with a kernel that may fail, which must prevent the write."""
    has_successor: bool = False
    profile: FusionProfile | None = None
    is_lone_reduction: bool = False
    merged_into: _Group | None = None

    def current(self) -> _Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


def count_users(dag: Dag) -> Counter[Storage]:
    """How many commands use each storage."""
    users: Counter[Storage] = Counter()
    for _, command in leaves(dag):
        users.update({buffer.storage for buffer in command.reads + command.writes})
    return users


def fuse_kernels(dag: Dag, target: Target, budget: Budget) -> Dag:
    writes_arrays = any(_writes_array(node.command) for node in dag if node.command)
    return _fuse(dag, count_users(dag), target, writes_arrays, budget)


def _fuse(
    dag: Dag, users: Mapping[Storage, int], target: Target, writes_arrays: bool, budget: Budget
) -> Dag:
    dag = map_bodies(dag, lambda body: _fuse(body, users, target, writes_arrays, budget))
    groups = _form_groups(dag, users, target, writes_arrays)
    fused: defaultdict[object, list[tuple[_Group, KernelCommand]]] = defaultdict(list)
    for group in groups:
        if len(group.members) > 1:
            group.members.sort()
            kernels = [cast(KernelCommand, dag[index].command) for index in group.members]
            command = fuse(kernels, group.private)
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


def _fusable(command: RunCommand | None) -> KernelCommand | None:
    return cast(KernelCommand, command) if command and command.fusable else None


def _item_cost(command: RunCommand | None) -> float:
    cost = 0 if command is None else command.cost({})
    if cost is None:
        return math.inf
    kernel = _fusable(command)
    return cost / max(kernel.items, 1) if kernel else 0


def _writes_array(command: RunCommand) -> bool:
    return any(not isinstance(each.storage, Temporary) for each in command.writes)


def _delays_others(command: RunCommand | None) -> bool:
    """Whether it is costly, and the commands that depend on it cannot share its launch."""
    fusable = (kernel := _fusable(command)) and not kernel.results
    return not fusable and command is not None and (command.cost({}) or 0) > _LARGE_COST


def _risks(dag: Dag) -> list[object]:
    """A key for each node. Two are equal only if the same failures would stop both nodes."""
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
    dag: Dag, users: Mapping[Storage, int], target: Target, writes_arrays: bool
) -> list[_Group]:
    costs = [_item_cost(node.command) for node in dag]
    slow = [cost > _MAX_ITEM_COST for cost in costs]
    # Fusing must not make a node wait for a slow one that it did not depend on. Nor may it let a
    # failure that the node did not depend on prevent its write to an Array.
    marked = [slow[index] or _delays_others(node.command) for index, node in enumerate(dag)]
    behind = frontiers([node.after for node in dag], marked)
    risks = _risks(dag) if writes_arrays else [None] * len(dag)
    stages = [(behind[i][marked[i] :], risks[i]) for i in range(len(dag))]
    awaited = {e for node in dag if node.command and node.command.awaited for e in node.after}
    group_of: list[_Group] = []
    readers: dict[tuple[Storage, object], _Group] = {}
    for index, (_, command, after, _) in enumerate(dag):
        group = _Group([index])
        before = list(dict.fromkeys([group_of[each].current() for each in after]))
        group.level = 1 + max([each.level for each in before], default=-1)
        if (kernel := _fusable(command)) and not slow[index]:
            group.kind, group.cost = (kernel.shape, stages[index]), costs[index]
            _describe(group, kernel, target)
            group = _join_predecessors(group, before, users)
            for buffer in kernel.reads:
                if buffer.ndim and _is_worth_sharing(buffer, kernel, costs[index]):
                    sibling = readers.get((buffer.storage, group.kind), group).current()
                    has_room = sibling.profile and not sibling.profile.is_full
                    if sibling is not group and sibling.level == group.level and has_room:
                        group = _commit(_combine(sibling, group, users), [sibling, group]) or group
                    readers[buffer.storage, group.kind] = group
        group.has_successor |= index in awaited
        for each in before:
            each.current().has_successor |= each.current() is not group
        group_of.append(group)
    return list(dict.fromkeys([group.current() for group in group_of]))


def _is_worth_sharing(buffer: Buffer, kernel: KernelCommand, item_cost: float) -> bool:
    """Kernels that read one small table save nothing but a launch by fusing. Costly ones lose more
    than that, since they compete for registers and can no longer run side by side."""
    return item_cost <= _CHEAP_ITEM or math.prod(buffer.layout().shape) >= kernel.items


def _describe(group: _Group, command: KernelCommand, target: Target) -> None:
    group.may_fail, group.writes_array = command.may_fail, _writes_array(command)
    group.profile, group.is_lone_reduction = command.fusion_profile(target), bool(command.results)
    for buffers, written in ((command.reads, False), (command.writes, True)):
        for buffer in buffers:
            use = _Use(buffer, command.pointwise(buffer), written)
            group.uses.setdefault(buffer.storage, []).append(use)
            group.users[buffer.storage] = 1


def _join_predecessors(alone: _Group, before: list[_Group], users: Mapping[Storage, int]) -> _Group:
    """Merge with as many predecessors as can share one level that is above all the others."""
    chosen = [each for each in before if each.kind == alone.kind][:_MAX_CANDIDATES]
    while chosen:
        level = max(each.level + (each not in chosen) for each in before)
        merged, fitting = alone, []
        for each in chosen:
            # A group can move to a higher level only while no other group depends on it.
            if (each.level == level or not each.has_successor) and (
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
    assert first.profile and second.profile
    most = MAX_CHECKED_PARTS if first.profile.checked or second.profile.checked else MAX_PARTS
    most += second.is_lone_reduction  # or else the launch would store all that it reduces
    if (
        len(first.members) + len(second.members) > most
        or first.cost + second.cost > _MAX_ITEM_COST
        or (first.may_fail and second.writes_array)
        or (second.may_fail and first.writes_array)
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
    buffers = [use.buffer for each in uses.values() for use in each]
    saves_memory = len(private) > len(first.private) + len(second.private)
    if not (profile := first.profile.combined(second.profile, buffers, saves_memory)):
        return None
    return _Group(
        first.members + second.members,
        first.level,
        first.kind,
        uses,
        counts,
        private,
        first.cost + second.cost,
        first.may_fail or second.may_fail,
        first.writes_array or second.writes_array,
        first.has_successor or second.has_successor,
        profile,
    )


def _compatible(first: _Use, second: _Use) -> bool:
    return (
        not (first.written or second.written)
        or (first.pointwise and second.pointwise and first.buffer.same_view(second.buffer))
        or not first.buffer.overlaps(second.buffer)
    )
