"""Fuse a kernel, the producer, into the reductions along axes that read its results.

Such a reduction waits for nothing but its producer, so it can take the producer's place in the
order. That makes no cycle, and the same failures stop it. If several share a producer, those that
fold along the same axes may share a launch. Each launch computes the elements that it needs, and
the first also stores whatever other commands use. A short product can be a producer too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Set
from typing import cast

from runtime.lowlevel import (
    AxisReduction,
    KernelCommand,
    LaunchCommand,
    ShortProduct,
    Storage,
    Target,
)
from scheduler.ir.dag import Dag, Node, map_bodies, simplify
from scheduler.ir.storage import Temporary
from scheduler.passes.budget import Budget
from scheduler.passes.forward_reductions import forward_reductions
from scheduler.passes.fuse import count_users
from scheduler.passes.fuse_products import fuse_products
from scheduler.passes.join_reductions import join_kin, join_reductions

_Launches = Mapping[tuple[int, ...], LaunchCommand]
"""Each by the positions of the reductions that it carries out."""


def fuse_reductions(dag: Dag, target: Target, budget: Budget) -> Dag:
    """With the steps that prepare for it and that follow from it."""
    dag = fuse_products(dag, target, budget)
    dag = join_reductions(_fuse(dag, count_users(dag), target, budget), target, budget)
    return forward_reductions(dag, target)


def _fuse(dag: Dag, users: Mapping[Storage, int], target: Target, budget: Budget) -> Dag:
    dag = map_bodies(dag, lambda body: _fuse(body, users, target, budget))
    readers: dict[int, dict[int, AxisReduction]] = {}
    producers: dict[int, KernelCommand | ShortProduct] = {}
    for index, (_, command, after, _) in enumerate(dag):
        if command and command.takes_producer and len(after) == 1:
            producer = dag[after[0]].command
            if producer and (producer.fusable or producer.takes_consumer):
                producers[after[0]] = cast("KernelCommand | ShortProduct", producer)
                readers.setdefault(after[0], {})[index] = cast(AxisReduction, command)
    chosen: dict[int, _Launches] = {}
    # The largest save the most memory, so they have first call on the budget.
    for index, each in sorted(producers.items(), key=lambda pair: -_kernel(pair[1]).items):
        fused = _share_out(each, readers[index], users, target)
        if fused and budget.admits_instead(_kernel(each), [f.program for f in fused.values()]):
            chosen[index] = fused
    return _replace(dag, chosen) if chosen else dag


def _kernel(producer: KernelCommand | ShortProduct) -> KernelCommand:
    return producer.kernel if isinstance(producer, ShortProduct) else producer


def _share_out(
    producer: KernelCommand | ShortProduct,
    readers: Mapping[int, AxisReduction],
    users: Mapping[Storage, int],
    target: Target,
) -> _Launches:
    """The launches that take over the producer's work."""
    written = {buffer.storage for buffer in producer.writes}
    updated = written.intersection([buffer.storage for buffer in producer.reads])
    sources = {
        index: reader.reads[0].storage
        for index, reader in readers.items()
        if reader.accepts(producer, target)
    }
    if updated:  # such a producer can run only once
        sources = dict(list(sources.items())[:1])
    reduced = Counter(sources.values())
    private: Set[Storage] = {
        storage
        for storage in written - updated
        if isinstance(storage, Temporary) and users[storage] == 1 + reduced[storage]
    }
    # A result that is stored anyway is not worth computing twice.
    taken = [index for index in sources if sources[index] in private] or list(sources)[:1]
    launches = join_kin({index: readers[index] for index in taken}, _kernel(producer), target)
    if not all(
        len(group) == 1 or each.accepts(producer, target) for group, each in launches.items()
    ):
        launches = {(index,): readers[index] for index in taken}
    return {
        group: reduction.fused_after(producer, written if number else private, target)
        for number, (group, reduction) in enumerate(launches.items())
    }


def _replace(dag: Dag, chosen: Mapping[int, _Launches]) -> Dag:
    """Whatever followed a producer, or one of its reductions, now follows all of those."""
    result: list[Node] = []
    moved: dict[int, tuple[int, ...]] = {}
    for index, node in enumerate(dag):
        if index in moved:
            continue
        after = tuple({each: None for earlier in node.after for each in moved[earlier]})
        fused, first = chosen.get(index, {}), len(result)
        for group, command in fused.items():
            keys = tuple([dag[reader].key for reader in group])
            # A report shows each key once, so the producer's are members of the first alone.
            members = (*(node.members or [node.key]), *keys) if len(result) == first else keys
            result.append(Node(keys[0], command, after, members if members[1:] else ()))
        if not fused:
            result.append(node._replace(after=after))
        replaced = [index, *(reader for group in fused for reader in group)]
        moved |= dict.fromkeys(replaced, tuple(range(first, len(result))))
    return simplify(result)
