"""From a user's networkx graph to plain data, refusing cycles and unordered conflicts."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import networkx as nx

from runtime import RunCommand
from runtime.lowlevel import HazardTracker
from scheduler.ir.dag import Ancestry, Dag, Node
from scheduler.ir.storage import Input, Ready


class Snapshot(NamedTuple):
    dag: Dag
    inputs: Mapping[str, Input]
    outputs: tuple[Ready, ...]


def flatten(graph: nx.DiGraph[Any]) -> Dag:
    """The nodes in topological order, and otherwise in the order in which they were added."""
    position = {key: index for index, key in enumerate(graph)}
    before = dict(graph.reverse(copy=False).adjacency())
    if any(position[other] >= index for key, index in position.items() for other in before[key]):
        try:
            order = list(nx.lexicographical_topological_sort(graph, key=position.__getitem__))
        except nx.NetworkXUnfeasible:
            cycle = [edge[0] for edge in nx.find_cycle(graph)]
            path = " -> ".join(map(repr, [*cycle, cycle[0]]))
            raise ValueError(f"the graph has a cycle: {path}") from None
        position = {key: index for index, key in enumerate(order)}
    commands: dict[Hashable, Any] = dict(graph.nodes(data="command"))
    for key, command in commands.items():
        if command is not None and not isinstance(command, RunCommand):
            raise TypeError(f"node {key!r} needs a command, such as f.command(n, ...): {command!r}")
    return [Node(key, commands[key], tuple([position[k] for k in before[key]])) for key in position]


def check_conflicts(dag: Dag) -> HazardTracker[int]:
    """Refuse two commands that conflict with no path between them. Give the final hazards."""
    hazards: HazardTracker[int] = HazardTracker()
    ancestry = None
    for index, (key, command, after, _) in enumerate(dag):
        if command is None:
            continue
        conflicts = hazards.access(index, command.reads, command.writes)
        for other in conflicts.keys() - after:
            ancestry = ancestry or Ancestry(dag)
            if not ancestry.precedes(other, index):
                raise ValueError(
                    f"nodes {dag[other].key!r} and {key!r} both use {conflicts[other]!r}, one of "
                    "them writes it, and no path orders them; add an edge between them"
                )
    return hazards
