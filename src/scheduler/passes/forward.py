"""Have a reducer store its result where a copy would have put it, as after `sums[k] = x.sum()`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import cast

from runtime import RunCommand
from runtime.lowlevel import KernelCommand, Storage
from scheduler.ir.dag import Dag, leaves, map_bodies, simplify
from scheduler.ir.storage import Temporary


def forward_results(dag: Dag) -> Dag:
    """The DAG must have no implied edges."""
    if not any(command.is_plain_copy for _, command in leaves(dag)):
        return dag
    users = Counter(b.storage for _, each in leaves(dag) for b in each.reads + each.writes)
    return drop_copies(dag, partial(_forwarded, users))


def drop_copies(dag: Dag, forwarded: Callable[[RunCommand, RunCommand], RunCommand | None]) -> Dag:
    """Drop each copy for which `forwarded(copy, producer)` gives one command to stand for both."""
    result = list(map_bodies(dag, lambda body: drop_copies(body, forwarded)))
    for index, (_, copy, after, _) in enumerate(result):
        # With one predecessor, whatever else the copy must follow comes before that too.
        producer = result[after[0]].command if len(after) == 1 else None
        if copy and copy.is_plain_copy and producer and (both := forwarded(copy, producer)):
            result[after[0]] = result[after[0]]._replace(command=both)
            result[index] = result[index]._replace(command=None)
    return simplify(result)


def _forwarded(
    users: Counter[Storage], copy: RunCommand, producer: RunCommand
) -> RunCommand | None:
    kernel, source, target = cast(KernelCommand, producer), copy.reads[0], copy.writes[0]
    if (
        producer.fusable
        and any(each.same_view(source) for each in kernel.results)
        and users[source.storage] == 2
        and isinstance(source.storage, Temporary)
        and isinstance(target.storage, Temporary)
        and not target.ndim
        and target.fixed
        and not any(map(target.overlaps, kernel.reads + kernel.writes))
    ):
        return kernel.with_buffer(source, target)
    return None
