"""Choose the edges along which a kernel may start before its predecessor has ended."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from runtime.lowlevel import Start, Target
from scheduler.ir.control import Conditional
from scheduler.ir.dag import Dag, successors, walk
from scheduler.passes.width import widths

# An early start hides launch latency, but its waiting blocks take room from running kernels. On an
# H100 a chain of stencils gains 30% at 22,500 items, 12% at 122,500 and nothing at 490,000.
_MAX_ITEMS = 1 << 17


class Chains(NamedTuple):
    edges: dict[Hashable, Hashable]
    """Each kernel that may start early, with its predecessor."""
    starts: dict[Hashable, Start]
    """How each kernel starts, unless that is "plain". Both ends of an edge are "early"."""


def find_chains(dag: Dag, target: Target) -> Chains:
    """For a DAG that is replayed."""
    edges = chained_edges(dag) if target.early_launch else {}
    blocks = [node.command for node in walk(dag) if isinstance(node.command, Conditional)]
    gated = [each.body for each in blocks if each.unrolled > 1 and target.thread_blocks]
    starts: dict[Hashable, Start] = {node.key: "gated" for body in gated for node in body}
    return Chains(edges, starts | dict.fromkeys([*edges, *edges.values()], "early"))


def chained_edges(dag: Dag, cyclic: bool = False) -> dict[Hashable, Hashable]:
    """Map each kernel that may start early to its predecessor.

    Both leave room on the device, and the edge is the only one out of the first and into the
    second. In a `cyclic` DAG, the start of one pass follows the end of the one before.
    """
    following = successors(dag)
    roomy = [
        command is not None
        and not node.nested
        and (command.guardable or command.kind == "test")
        and width <= _MAX_ITEMS
        for node, width in zip(dag, widths(dag), strict=True)
        for command in [node.command]
    ]
    edges = [
        (node.after[0], index)
        for index, node in enumerate(dag)
        if len(node.after) == 1 and len(following[node.after[0]]) == 1
    ]
    if cyclic and sum(not node.after for node in dag) == following.count([]) == 1:
        edges.append((len(dag) - 1, 0))
    chained = {dag[to].key: dag[start].key for start, to in edges if roomy[start] and roomy[to]}
    for node in dag:
        if isinstance(block := node.command, Conditional):
            chained |= chained_edges(block.replayed_pass(), block.unrolled > 1)
    return chained
