"""Have a short product run the element-wise kernel that reads its result.

That kernel is the product's only successor, so the product can take its place in the order.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from runtime.lowlevel import KernelCommand, ShortProduct, Storage, Target
from scheduler.ir.dag import Dag, Node, leaves, map_bodies, simplify, successors
from scheduler.ir.storage import Temporary
from scheduler.passes.budget import Budget
from scheduler.passes.fuse import count_users


def fuse_products(dag: Dag, target: Target, budget: Budget) -> Dag:
    """The DAG must have no implied edges."""
    if not any(command.takes_consumer for _, command in leaves(dag)):
        return dag
    return _fuse(dag, count_users(dag), target, budget)


def _fuse(dag: Dag, users: Mapping[Storage, int], target: Target, budget: Budget) -> Dag:
    result = list(map_bodies(dag, lambda body: _fuse(body, users, target, budget)))
    for index, following in enumerate(successors(dag)):
        first = dag[index]
        if not (first.command and first.command.takes_consumer and len(following) == 1):
            continue
        second, storage = result[following[0]], first.command.writes[0].storage
        if not (second.command and second.command.fusable and isinstance(storage, Temporary)):
            continue
        consumer = cast(KernelCommand, second.command)
        private = {storage} if users[storage] == 2 else set[Storage]()
        both = cast(ShortProduct, first.command).followed_by(consumer, private, target)
        if both and budget.admits_instead(consumer, [both.program]):
            members = (first.key, *(second.members or [second.key]))
            result[following[0]] = Node(second.key, both, second.after, members)
            result[index] = first._replace(command=None)
    return simplify(result)
