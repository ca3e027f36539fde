"""Have a reducer store its result where a copy would have put it, as after `sums[k] = x.sum()`."""

from __future__ import annotations

from collections import Counter
from typing import cast

from runtime.lowlevel import KernelCommand, Storage
from scheduler.ir.dag import Dag, leaves, map_bodies, simplify
from scheduler.ir.storage import Temporary


def forward_results(dag: Dag) -> Dag:
    """The DAG must have no implied edges."""
    if not any(command.is_plain_copy for _, command in leaves(dag)):
        return dag
    users = Counter(b.storage for _, each in leaves(dag) for b in each.reads + each.writes)
    return _forward(dag, users)


def _forward(dag: Dag, users: Counter[Storage]) -> Dag:
    result = list(map_bodies(dag, lambda body: _forward(body, users)))
    for index, (_, copy, after, _) in enumerate(result):
        # With one predecessor, whatever else the copy must follow comes before that too.
        producer = result[after[0]].command if len(after) == 1 else None
        if not (copy and copy.is_plain_copy and producer and producer.fusable):
            continue
        kernel, source, target = cast(KernelCommand, producer), copy.reads[0], copy.writes[0]
        if (
            any(each.same_view(source) for each in kernel.results)
            and users[source.storage] == 2
            and isinstance(source.storage, Temporary)
            and isinstance(target.storage, Temporary)
            and not target.ndim
            and target.fixed
            and not any(map(target.overlaps, kernel.reads + kernel.writes))
        ):
            result[after[0]] = result[after[0]]._replace(command=kernel.with_buffer(source, target))
            result[index] = result[index]._replace(command=None)
    return simplify(result)
