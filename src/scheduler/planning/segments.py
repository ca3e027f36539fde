"""Cutting a DAG at its host steps, so that the device never waits for the host."""

from __future__ import annotations

from collections.abc import Callable

from scheduler.ir.dag import Added, Dag, Nested, Node, contract, frontiers, simplify, successors


class Segment(Nested):
    """Device work that is issued all at once."""

    def __init__(self, body: Dag) -> None:
        self.name = "segment"
        self.body = body


def cut(dag: Dag, on_host: Callable[[Node], bool]) -> Dag:
    """A DAG of host steps and segments.

    Nodes share a segment if they follow the same host steps and precede the same ones. Then no
    host step waits for device work that it does not need, nor the other way about.
    """
    marked = [on_host(node) for node in dag]
    if not any(marked):
        return [Node(Added("segment"), Segment(dag), ())]
    last = len(dag) - 1
    following = [[last - each for each in later] for later in reversed(successors(dag))]
    behind = frontiers([node.after for node in dag], marked)
    ahead = frontiers(following, marked[::-1])[::-1]
    groups: dict[tuple[tuple[int, ...], bool, tuple[int, ...]], list[int]] = {}
    for index in range(len(dag)):
        groups.setdefault((behind[index], not marked[index], ahead[index]), []).append(index)
    # Along an edge, the host steps behind only grow and those ahead only shrink, so this order is
    # topological.
    order = sorted(sorted(groups, key=lambda key: key[2], reverse=True), key=lambda key: key[:2])

    def merge(members: Dag) -> Node:
        if on_host(members[0]):
            return members[0]
        return Node(Added(f"segment from {members[0].key}"), Segment(members), ())

    return simplify(contract(dag, [groups[key] for key in order], merge))
