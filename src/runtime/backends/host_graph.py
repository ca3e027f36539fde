"""Replay on the host: a DAG of calls, run by as few threads as keep it moving."""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections.abc import Callable, Sequence

from runtime.backends.host_stream import BRIEF, HostEvent, HostStream
from runtime.backends.seam import Event, Launch, NativeGraph, Stream
from runtime.workers import CORES, workers

_CALL = 2_000  # what a call from Python costs, in simple operations
_INLINE_SECONDS = 60e-6  # about twice what it takes to hand a replay to a thread and back
_MAX_THREADS = max(CORES, 32)  # for nodes of unknown length, which may be waiting for something


class _Node:
    __slots__ = ("call", "cost", "index", "successors")

    def __init__(self, index: int, call: Callable[[], object], cost: float) -> None:
        self.index = index
        self.call = call
        self.cost = cost
        self.successors: list[_Node] = []


def _cost(launch: Launch) -> float:
    return math.inf if launch.cost is None else launch.cost


class HostGraph(NativeGraph):
    def __init__(self) -> None:
        self._nodes: list[_Node] = []
        self._needs: list[int] = []
        self._events: list[HostEvent] = []
        self._bodies: list[HostGraph] = []
        self._seconds_per_cost = 0.5e-9

    def _add(self, call: Callable[[], object], cost: float, after: Sequence[_Node]) -> _Node:
        node = _Node(len(self._nodes), call, cost)
        self._nodes.append(node)
        self._needs.append(len(after))
        for earlier in after:
            earlier.successors.append(node)
        return node

    def add_launch(self, launch: Launch, after: Sequence[_Node], chained: bool = False) -> _Node:
        return self._add(launch.function.bind(launch), _cost(launch), after)

    def add_join(self, after: Sequence[_Node]) -> _Node:
        return self._add(tuple, 0, after)

    def add_record(self, event: Event, after: Sequence[_Node]) -> _Node:
        assert isinstance(event, HostEvent)
        self._events.append(event)
        return self._add(lambda: event.record.reach(), 0, after)

    def add_captured(
        self, stream: Stream, work: Callable[[], None], after: Sequence[_Node]
    ) -> None:
        raise NotImplementedError("only a GPU stream can be captured")

    def condition(self, word: int) -> int:
        return word

    def add_loop(
        self, condition: int, repeat: bool, after: Sequence[_Node]
    ) -> tuple[_Node, HostGraph]:
        body, holds = HostGraph(), ctypes.c_bool.from_address(condition)
        self._bodies.append(body)

        def run() -> None:
            while holds:
                body._run()
                if not repeat:
                    break

        return self._add(run, math.inf, after), body

    def instantiate(self) -> None:
        for body in self._bodies:
            body.instantiate()
        nodes = self._nodes
        self._cost = sum([node.cost + _CALL for node in nodes])
        self._roots = [node for node in reversed(nodes) if not self._needs[node.index]]
        chain = len(self._roots) < 2 and all(len(node.successors) < 2 for node in nodes)
        serial = chain or all(node.cost < BRIEF for node in nodes)
        self._calls = [node.call for node in nodes] if serial else None
        self._stale = False

    def update(self, node: _Node, launch: Launch) -> None:
        node.call, node.cost = launch.function.bind(launch), _cost(launch)
        self._stale = True

    def launch(self, stream: Stream) -> None:
        assert isinstance(stream, HostStream)
        if self._stale:
            self.instantiate()
        for event in self._events:
            event.renew()
        # A whole replay hides no wait by running in the caller, and its cost bounds its time.
        if stream.idle and self._cost * self._seconds_per_cost < _INLINE_SECONDS:
            self._run_timed()
        else:
            stream.push(self._run_timed)

    def _run_timed(self) -> None:
        start = time.perf_counter()
        self._run()
        if self._cost:
            # One slow run, such as a descheduled one, moves the estimate only a little.
            measured = (time.perf_counter() - start) / self._cost
            self._seconds_per_cost = min(measured, 1.5 * self._seconds_per_cost or measured)

    def _run(self) -> None:
        if self._calls is None:
            _Replay(self._roots, self._needs).run()
        else:
            for call in self._calls:
                call()

    def close(self) -> None:
        pass


class _Replay:
    """One pass over a DAG. A thread about to be busy for long calls another for what is ready."""

    def __init__(self, roots: list[_Node], needs: list[int]) -> None:
        self._ready = roots.copy()
        self._needs = needs.copy()
        self._threads = 1
        self._lock = threading.Lock()
        self._finished = threading.Lock()

    def run(self) -> None:
        self._finished.acquire()
        self._work()
        self._finished.acquire()

    def _work(self) -> None:
        ready, needs = self._ready, self._needs
        done: Sequence[_Node] = ()
        while True:
            with self._lock:
                for node in reversed(done):
                    needs[node.index] -= 1
                    if not needs[node.index]:
                        ready.append(node)
                if not ready:
                    self._threads -= 1
                    if not self._threads:
                        self._finished.release()
                    return
                node = ready.pop()  # depth first, while the data is still in this core's cache
                limit = _MAX_THREADS if node.cost == math.inf else CORES
                if ready and node.cost >= BRIEF and self._threads < limit:
                    self._threads += 1
                    workers.start(self._work)
            node.call()
            done = node.successors
