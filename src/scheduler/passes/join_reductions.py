"""Have sibling reductions along the same axes share a launch, and so read their source once.

Siblings wait for the same nodes. So joining them makes no cycle, and the same failures stop them.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import cast

from runtime.lowlevel import AxisReduction, KernelCommand, Target
from scheduler.ir.dag import Dag, Node, contract, map_bodies, simplify
from scheduler.passes.budget import Budget


def join_reductions(dag: Dag, target: Target, budget: Budget) -> Dag:
    """For those that have no producer. `fuse_reductions` joins the others."""
    dag = map_bodies(dag, lambda body: join_reductions(body, target, budget))
    siblings: dict[Hashable, dict[int, AxisReduction]] = {}
    for index, (_, command, after, _) in enumerate(dag):
        if command and command.takes_producer:
            family = frozenset(after), command.reads[0].key
            siblings.setdefault(family, {})[index] = cast(AxisReduction, command)
    groups: dict[int, tuple[int, ...]] = {index: (index,) for index in range(len(dag))}
    commands: dict[Hashable, AxisReduction] = {}
    for each in siblings.values():
        for group, joined in join_kin(each, None, target).items():
            if group[1:] and budget.admits_joined(joined.program, len(group)):
                groups[group[0]], commands[dag[group[0]].key] = group, joined
                for index in group[1:]:
                    del groups[index]

    def merge(members: Dag) -> Node:
        keys = tuple([member.key for member in members])
        return Node(keys[0], commands[keys[0]], (), keys) if keys[1:] else members[0]

    return simplify(contract(dag, groups.values(), merge)) if commands else dag


def join_kin(
    siblings: Mapping[int, AxisReduction], producer: KernelCommand | None, target: Target
) -> dict[tuple[int, ...], AxisReduction]:
    """Their launches, each by the positions of the siblings in it."""
    groups: list[list[int]] = []
    latest: dict[Hashable, list[int]] = {}
    for index, reduction in siblings.items():
        group = latest.get(kin := reduction.kin(target))
        if group is None or not reduction.has_room(len(group)):
            groups.append(group := [])
            latest[kin] = group
        group.append(index)
    launches: dict[tuple[int, ...], AxisReduction] = {}
    for group in groups:
        first, *others = (siblings[index] for index in group)
        if others and (joined := first.joined(others, producer, target)):
            launches[tuple(group)] = joined
        else:
            launches |= {(index,): siblings[index] for index in group}
    return launches
