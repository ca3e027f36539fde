"""The form in which passes see a graph: nodes in topological order, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, cast

from runtime import RunCommand

_WINDOW = 1024  # how many nodes back `Ancestry` remembers
_FRONTIER = 16  # the most marked ancestors that `frontiers` keeps for a node


class Node(NamedTuple):
    key: Hashable
    command: RunCommand | None
    """None for a node that only orders."""
    after: tuple[int, ...]
    """The positions of its predecessors."""
    members: tuple[Hashable, ...] = ()
    """The keys of the nodes that were fused into it."""

    @property
    def nested(self) -> Nested | None:
        """Its command, if that holds a DAG of its own."""
        return self.command if isinstance(self.command, Nested) else None


class Added(str):
    """The key of a node that a pass adds. It reads as text, but equals no key that a user chose."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


Dag: TypeAlias = Sequence[Node]


class Nested(RunCommand):
    """A command that stands for a whole DAG."""

    body: Dag
    entry: RunCommand | None = None
    """What runs first, to decide whether the body does. It is its own key."""

    def with_body(self, body: Dag) -> Nested:
        raise NotImplementedError


def walk(dag: Dag) -> Iterator[Node]:
    """Every node that has a command, those inside others too."""
    for node in dag:
        if node.command is not None:
            yield node
            if node.nested:
                yield from walk(node.nested.body)


def leaves(dag: Dag) -> Iterator[tuple[Hashable, RunCommand]]:
    """Every command that does work of its own, with its key. A loop gives its entry test."""
    for node in walk(dag):
        if node.nested is None:
            yield node.key, cast(RunCommand, node.command)
        elif node.nested.entry:
            yield node.nested.entry, node.nested.entry


def map_bodies(dag: Dag, change: Callable[[Dag], Dag]) -> Dag:
    """The same nodes, with `change` applied to the body of each that has one."""
    return [
        node._replace(command=nested.with_body(change(nested.body)))
        if (nested := node.nested)
        else node
        for node in dag
    ]


def successors(dag: Dag) -> list[list[int]]:
    result: list[list[int]] = [[] for _ in dag]
    for index, node in enumerate(dag):
        for earlier in node.after:
            result[earlier].append(index)
    return result


class Ancestry:
    """Which nodes precede which, in linear time: each knows its ancestors within a window."""

    def __init__(self, dag: Dag) -> None:
        self._dag = dag
        self._descendants: dict[int, set[int]] = {}
        self._masks: list[int] = []
        self.direct: list[tuple[int, ...]] = []
        """Each node's predecessors, less those seen to be implied by the others."""
        masks, window = self._masks, (1 << _WINDOW) - 1
        for index, node in enumerate(dag):
            mask, direct = 0, []
            for earlier in sorted(set(node.after), reverse=True):
                gap = index - earlier
                if gap >= _WINDOW:
                    direct.append(earlier)
                elif not mask >> gap & 1:
                    direct.append(earlier)
                    mask |= (masks[earlier] | 1) << gap
            masks.append(mask & window)
            self.direct.append(tuple(reversed(direct)))

    def surely_precedes(self, earlier: int, later: int) -> bool:
        """In constant time, but False for nodes that are far apart."""
        return earlier < later and bool(self._masks[later] >> (later - earlier) & 1)

    def precedes(self, earlier: int, later: int) -> bool:
        if later - earlier < _WINDOW:
            return self.surely_precedes(earlier, later)
        known = self._descendants.setdefault(earlier, {earlier})
        stack, seen = [later], {later}
        while stack:
            index = stack.pop()
            if index in known or self.surely_precedes(earlier, index):
                known.add(later)
                return True
            if index - earlier >= _WINDOW:
                fresh = [each for each in self._dag[index].after if each >= earlier]
                stack += sorted(set(fresh) - seen, key=lambda each: (each in known, -each))
                seen.update(fresh)
        return False


def simplify(dag: Dag) -> Dag:
    """Drop implied edges, and the ordering nodes that no longer save any."""
    needed = [node.command is not None for node in dag]
    for index in reversed(range(len(dag))):
        if needed[index]:
            for earlier in dag[index].after:
                needed[earlier] = True
    result: list[Node] = []
    stands_for: list[tuple[int, ...]] = []
    for node, keep in zip(dag, needed, strict=True):
        after = tuple({each: None for earlier in node.after for each in stands_for[earlier]})
        if keep and (node.command is not None or len(after) > 1):
            stands_for.append((len(result),))
            result.append(Node(node.key, node.command, after, node.members))
        else:
            stands_for.append(after if keep else ())
    pairs = zip(result, Ancestry(result).direct, strict=True)
    return [Node(node.key, node.command, after, node.members) for node, after in pairs]


def without(dag: Dag, unwanted: Callable[[Node], bool]) -> Dag:
    """Remove some commands, and keep the order among the rest."""
    return simplify([node._replace(command=None) if unwanted(node) else node for node in dag])


def contract(dag: Dag, groups: Iterable[Sequence[int]], merge: Callable[[Dag], Node]) -> Dag:
    """Replace each group by one node. The groups hold every node, and are in topological order."""
    result: list[Node] = []
    home = [0] * len(dag)
    for group in groups:
        local = {index: place for place, index in enumerate(group)}
        inner = [
            dag[index]._replace(after=tuple(local[e] for e in dag[index].after if e in local))
            for index in group
        ]
        after = {home[e]: None for index in group for e in dag[index].after if e not in local}
        for index in group:
            home[index] = len(result)
        result.append(merge(inner)._replace(after=tuple(after)))
    return result


def frontiers(after: Sequence[Sequence[int]], marked: Sequence[bool]) -> list[tuple[int, ...]]:
    """For each node, the latest few marked nodes among itself and its ancestors, latest first.

    These never decrease along an edge, so nodes with equal frontiers can merge without a cycle.
    """
    result: list[tuple[int, ...]] = []
    for index, earlier in enumerate(after):
        distinct = {result[each] for each in earlier}
        if len(distinct) > 1:
            frontier = tuple(sorted(set().union(*distinct), reverse=True)[:_FRONTIER])
        else:
            frontier = distinct.pop() if distinct else ()
        result.append((index, *frontier[: _FRONTIER - 1]) if marked[index] else frontier)
    return result
