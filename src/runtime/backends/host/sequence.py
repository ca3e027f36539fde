"""The nodes of a replay, and running several in a row with as few calls from Python as will do.

A call from Python costs more than a small launch does, and threads that each make many of them
queue for the GIL. So neighbouring launches that are too short to split are joined into one call.
"""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from runtime.backends.host.stream import BRIEF, SECONDS_PER_HELPER, HostFunction
from runtime.backends.interface import Launch

CALL = 10_000
"""What a call from Python costs, in simple operations."""
_MOST_WITH_THE_GIL = 20 * BRIEF  # the cost of the brief launches that one call may make
_RUNS_BETWEEN_TIMINGS = 64


class Node:
    __slots__ = ("after", "call", "cost", "followers", "function", "words")

    def __init__(
        self, call: Callable[[], object], cost: float | None, after: Sequence[Node]
    ) -> None:
        self.call, self.after, self.followers = call, after, 0
        self.cost = math.inf if cost is None else cost + CALL
        self.function: HostFunction | None = None
        self.words = ctypes.c_char_p()
        """Where a joined call finds a kernel's current arguments."""

    @staticmethod
    def of(launch: Launch, after: Sequence[Node]) -> Node:
        node = Node(launch.function.bind(launch), launch.cost, after)
        node.words.value = launch.words
        if isinstance(launch.function, HostFunction):
            node.function = launch.function
        return node

    def run(self) -> None:
        self.call()


class NodeSequence:
    """Nodes that one thread runs in order, by making each of `calls`."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self._joined: dict[bool, list[Callable[[], object]]] = {}
        self._short_at_cost = 0.0
        """The sequence's cost when each of its nodes was last seen to be short."""
        self._untimed_runs = 0

    def add_up_costs(self) -> None:
        costs = [node.cost for node in self.nodes]
        self.cost = sum(costs)
        self.is_brief = max(costs, default=0) < BRIEF + CALL
        if self.is_brief:
            self.calls = self._joined_calls(self.cost - CALL * len(costs) < _MOST_WITH_THE_GIL)
        elif len(costs) == 1 or self.cost == math.inf:
            self.calls = [self._run_each]
        else:
            self.calls = [self._run_joined_if_short]

    def _run_each(self) -> None:
        for node in self.nodes:
            node.call()

    def _run_joined_if_short(self) -> None:
        if self._untimed_runs and self.cost <= self._short_at_cost:
            self._untimed_runs -= 1
            for call in self._joined_calls(holds_gil=False):
                call()
            return
        longest = 0.0
        for node in self.nodes:
            start = time.perf_counter()
            node.call()
            if node.function and (took := time.perf_counter() - start) > longest:
                longest = took
        # A launch that was split, as joined ones cannot be, has taken at least this long.
        short = longest < SECONDS_PER_HELPER / 2
        self._untimed_runs, self._short_at_cost = _RUNS_BETWEEN_TIMINGS * short, self.cost

    def _joined_calls(self, holds_gil: bool) -> list[Callable[[], object]]:
        if holds_gil not in self._joined:
            self._joined[holds_gil] = list(self._join(holds_gil))
        return self._joined[holds_gil]

    def _join(self, holds_gil: bool) -> Iterator[Callable[[], object]]:
        for _, group in groupby(self.nodes, lambda node: node.function is None):
            nodes = list(group)
            if launches := [(node.function, node.words) for node in nodes if node.function]:
                yield HostFunction.joined(launches, holds_gil)
            else:
                yield from (node.run for node in nodes)
