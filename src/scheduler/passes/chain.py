"""Choose the edges along which a kernel may start before its predecessor has ended."""

from __future__ import annotations

from collections.abc import Hashable

from runtime import KernelCommand, elements
from scheduler.ir.dag import Dag, Node, successors

# An early start hides launch latency, but its waiting blocks take room from the running kernel:
# a chain of kernels over 2**10 items gains a third, and one over 2**20 loses half.
_MAX_ITEMS = 4096


def _small(node: Node) -> bool:
    command = node.command
    if not isinstance(command, KernelCommand) or not command.fusable:
        return False
    return elements(command.shape) <= _MAX_ITEMS


def chained_edges(dag: Dag) -> dict[Hashable, Hashable]:
    """Each small kernel that alone follows a small kernel, and follows no other, with that one."""
    following = successors(dag)
    return {
        node.key: dag[node.after[0]].key
        for node in dag
        if len(node.after) == 1
        and len(following[node.after[0]]) == 1
        and _small(node)
        and _small(dag[node.after[0]])
    }
