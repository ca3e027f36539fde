"""Choose the edges along which a kernel may start before its predecessor has ended."""

from __future__ import annotations

from collections.abc import Hashable
from typing import cast

from runtime.lowlevel import KernelCommand
from scheduler.ir.dag import Dag, Node, successors

# An early start hides launch latency, but its waiting blocks take room from the running kernel:
# a chain of kernels over 2**10 items gains a third, and one over 2**20 loses half.
_MAX_ITEMS = 4096


def _has_few_items(node: Node) -> bool:
    command = cast("KernelCommand | None", node.command)
    return command is not None and command.fusable and command.items <= _MAX_ITEMS


def chained_edges(dag: Dag) -> dict[Hashable, Hashable]:
    """Map each kernel that may start early to its predecessor.

    Both have few items, and the edge is the only one out of the first and into the second.
    """
    following = successors(dag)
    return {
        node.key: dag[node.after[0]].key
        for node in dag
        if len(node.after) == 1
        and len(following[node.after[0]]) == 1
        and _has_few_items(node)
        and _has_few_items(dag[node.after[0]])
    }
