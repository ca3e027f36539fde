"""Fuse a kernel, the producer, into the reductions along axes that read its results.

Such a reduction waits for nothing but its producer, so it can take the producer's place in the
order. That makes no cycle, and the same failures stop it. If several share a producer, each
computes the elements that it needs, and the first also stores whatever other commands use.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import cast

from runtime import RunCommand
from runtime.lowlevel import KernelCommand, LaunchCommand, Storage, Target
from scheduler.ir.dag import Dag, Node, map_bodies, simplify
from scheduler.ir.storage import Temporary
from scheduler.passes.budget import Budget
from scheduler.passes.fuse import count_users


def fuse_reductions(dag: Dag, target: Target, budget: Budget) -> Dag:
    return _fuse(dag, count_users(dag), target, budget)


def _fuse(dag: Dag, users: Mapping[Storage, int], target: Target, budget: Budget) -> Dag:
    dag = map_bodies(dag, lambda body: _fuse(body, users, target, budget))
    readers: dict[int, dict[int, RunCommand]] = {}
    producers: dict[int, KernelCommand] = {}
    for index, (_, command, after, _) in enumerate(dag):
        if command and command.takes_producer and len(after) == 1:
            producer = dag[after[0]].command
            if producer and producer.fusable:
                producers[after[0]] = cast(KernelCommand, producer)
                readers.setdefault(after[0], {})[index] = command
    chosen: dict[int, dict[int, LaunchCommand]] = {}
    # The largest save the most memory, so they have first call on the budget.
    for index, kernel in sorted(producers.items(), key=lambda pair: -pair[1].items):
        fused = _share_out(kernel, readers[index], users, target)
        if fused and budget.admits_instead(kernel, [each.program for each in fused.values()]):
            chosen[index] = fused
    return _replace(dag, chosen) if chosen else dag


def _share_out(
    producer: KernelCommand,
    readers: Mapping[int, RunCommand],
    users: Mapping[Storage, int],
    target: Target,
) -> dict[int, LaunchCommand]:
    """The readers that take over the producer's work, by position, each fused with it."""
    written = {buffer.storage for buffer in producer.writes}
    updated = written.intersection([buffer.storage for buffer in producer.reads])
    sources = {
        index: reader.reads[0].storage
        for index, reader in readers.items()
        if reader.fused_after(producer, frozenset(), target)
    }
    if updated:  # such a producer can run only once
        sources = dict(list(sources.items())[:1])
    reduced = Counter(sources.values())
    private: set[Storage] = {
        storage
        for storage in written - updated
        if isinstance(storage, Temporary) and users[storage] == 1 + reduced[storage]
    }
    # A result that is stored anyway is not worth computing twice.
    taken = [index for index in sources if sources[index] in private] or list(sources)[:1]
    unstored = {index: private if index == taken[0] else written for index in taken}
    fused = {i: readers[i].fused_after(producer, unstored[i], target) for i in taken}
    return cast("dict[int, LaunchCommand]", fused)


def _replace(dag: Dag, chosen: Mapping[int, Mapping[int, LaunchCommand]]) -> Dag:
    """Whatever followed a producer, or one of its reductions, now follows all of those."""
    result: list[Node] = []
    moved: dict[int, tuple[int, ...]] = {}
    for index, node in enumerate(dag):
        if index in moved:
            continue
        after = tuple({each: None for earlier in node.after for each in moved[earlier]})
        fused, first = chosen.get(index, {}), len(result)
        for reader, command in fused.items():
            key = dag[reader].key
            # A report shows each key once, so the producer's are members of the first alone.
            members = (*(node.members or [node.key]), key) if len(result) == first else ()
            result.append(Node(key, command, after, members))
        if not fused:
            result.append(node._replace(after=after))
        moved |= dict.fromkeys([index, *fused], tuple(range(first, len(result))))
    return simplify(result)
