"""The nodes of a replay, and running several in a row with little Python between them.

Deciding whether to split a launch costs more than a small launch does, and threads that each hold
the GIL for that keep putting one another to sleep. So launches that were seen to be short are
simply made, and only now and then timed again.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from runtime.backends.host.stream import BRIEF, CALL, SECONDS_PER_HELPER, HostFunction
from runtime.backends.interface import Launch

_RUNS_BETWEEN_TIMINGS = 64


class Node:
    __slots__ = ("after", "call", "cost", "followers", "unsplit")

    def __init__(
        self, call: Callable[[], object], cost: float | None, after: Sequence[Node]
    ) -> None:
        self.call, self.after, self.followers = call, after, 0
        self.unsplit = call
        """As `call`, but a kernel stays on the calling thread."""
        self.cost = math.inf if cost is None else cost + CALL

    @staticmethod
    def of(launch: Launch, after: Sequence[Node]) -> Node:
        node = Node(launch.function.bind(launch), launch.cost, after)
        if isinstance(launch.function, HostFunction) and launch.cost is not None:
            node.unsplit = launch.function.bind_unsplit(launch)
        return node


class NodeSequence:
    """Nodes that one thread runs in order."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self._short_at_cost = 0.0
        """The cost of its launches when each was last seen to be short."""
        self._untimed_runs = 0

    def add_up_costs(self) -> None:
        costs = [node.cost for node in self.nodes]
        self.cost = sum(costs)
        self.is_brief = max(costs, default=0) < BRIEF + CALL
        self._known_cost = sum(filter(math.isfinite, costs))
        if self._known_cost > self._short_at_cost:
            self._untimed_runs = 0

    def run(self) -> None:
        if self._untimed_runs:
            self._untimed_runs -= 1
            for node in self.nodes:
                node.unsplit()
            return
        longest = 0.0
        for node in self.nodes:
            start = time.perf_counter()
            node.call()
            if node.call is not node.unsplit and (took := time.perf_counter() - start) > longest:
                longest = took
        # A launch that was split has taken at least this long.
        if longest < SECONDS_PER_HELPER / 2:
            self._untimed_runs, self._short_at_cost = _RUNS_BETWEEN_TIMINGS, self._known_cost
