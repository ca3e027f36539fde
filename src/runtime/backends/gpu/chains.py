"""Cuts a DAG into linear chains on a few streams, joined by waits. It needs no device."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

MAX_WAITS = 16
"""Each wait costs two driver calls in every replay. Past this many, the rest goes on stream 0."""


class Chain(NamedTuple):
    """Nodes that run one after another on a stream, once the nodes in `waits` have finished."""

    stream: int
    waits: list[int]
    nodes: list[int]


def split(after: Sequence[Sequence[int]], marks: Container[int], streams: int) -> list[Chain]:
    """The chains in the order in which to issue them. Stream 0 starts first and ends last.

    `after` gives each node's predecessors, which come before it. `marks` are nodes that take no
    time but are awaited, so each is placed directly behind its predecessors.
    """

    def rank(node: int) -> tuple[int, int]:
        return (max((rank(e)[0] for e in after[node]), default=0) if node in marks else node), node

    plan = _Plan(streams)
    for node in sorted(range(len(after)), key=rank):
        if plan.waits >= MAX_WAITS:
            plan.join()
            plan.append(node, 0)
        elif node in marks and len(after[node]) == 1:
            plan.append(node, plan.stream_of[after[node][0]])
        else:
            stream = plan.choose(after[node])
            plan.wait(stream, after[node])
            plan.append(node, stream)
            plan.last_work[stream] = node
    plan.join()
    return plan.chains


class _Plan:
    def __init__(self, streams: int) -> None:
        self.chains = [Chain(0, [], [])]
        self.waits = 0
        self.stream_of: dict[int, int] = {}
        self.last_work: dict[int, int] = {}
        """Each stream's latest node, not counting marks."""
        self._current = {0: self.chains[0]}
        self._nodes: list[list[int]] = [[] for _ in range(streams)]
        self._depth: dict[int, int] = {}  # each node's place in its stream, from 1
        # For each stream, the greatest depth in each other stream that it has waited for.
        self._awaited = [[0] * streams for _ in range(streams)]

    def choose(self, after: Sequence[int]) -> int:
        """Prefer a stream that ends in a predecessor, then an idle one, then the shortest."""

        def preference(stream: int) -> tuple[int, int]:
            last = self.last_work.get(stream)
            if last in after:
                return 0, stream
            if last is None or any(self._has_waited(self.stream_of[e], last) for e in after):
                return 1, stream
            return 2, len(self._nodes[stream])

        return min(range(len(self._nodes)), key=preference)

    def _has_waited(self, stream: int, node: int) -> bool:
        return self._awaited[stream][self.stream_of[node]] >= self._depth[node]

    def wait(self, stream: int, nodes: Sequence[int]) -> None:
        """Start a new chain on the stream, unless it already follows all of these nodes."""
        waits = []
        for node in sorted(nodes, key=self._depth.__getitem__, reverse=True):
            other = self.stream_of[node]
            if other != stream and not self._has_waited(stream, node):
                self._awaited[stream][other] = self._depth[node]
                waits.append(node)
        if waits or stream not in self._current:
            self.chains.append(chain := Chain(stream, waits, []))
            self._current[stream] = chain
            self.waits += len(waits)

    def join(self) -> None:
        self.wait(0, [nodes[-1] for nodes in self._nodes if nodes])

    def append(self, node: int, stream: int) -> None:
        self._current[stream].nodes.append(node)
        self._nodes[stream].append(node)
        self.stream_of[node], self._depth[node] = stream, len(self._nodes[stream])
