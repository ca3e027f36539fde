"""Replay on the host: a DAG of calls, run by as few threads as keep it moving."""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections.abc import Callable, Sequence, Sized
from functools import partial

from runtime.backends.host.stream import BRIEF, HostEvent, HostStream, updated_estimate
from runtime.backends.interface import Copy, Event, Launch, NativeGraph, Replay, Stream
from runtime.concurrency.workers import CORES, workers

_CALL = 10_000  # what a call from Python costs, in simple operations
_HANDOVER_SECONDS = 60e-6  # about twice what it takes to hand work to a thread and back
_TURN_SECONDS = 300e-6  # of one turn of the event loop, for all the callers that replay in it
_ALWAYS_INLINE_SECONDS = _HANDOVER_SECONDS / 4
_MAX_THREADS = max(CORES, 32)  # for nodes of unknown length, which may be waiting for something


class _Node:
    __slots__ = ("after", "call", "cost", "followers")

    def __init__(
        self, call: Callable[[], object], cost: float | None, after: Sequence[_Node]
    ) -> None:
        self.call, self.after, self.followers = call, after, 0
        self.cost = math.inf if cost is None else cost + _CALL


class _Chain:
    """Nodes that follow one another and nothing else, which one thread runs in a row."""

    __slots__ = ("index", "nodes", "seconds_per_cost", "successors")

    def __init__(self, index: int) -> None:
        self.index = index
        self.nodes: list[_Node] = []
        self.successors: list[_Chain] = []
        self.seconds_per_cost = 1e-10


class HostGraph(NativeGraph):
    def __init__(self, in_flight: Sized) -> None:
        self._in_flight, self.updates = in_flight, {}
        self._nodes: list[_Node] = []
        self._events: list[HostEvent] = []
        self._bodies: list[HostGraph] = []
        self._seconds_per_cost = 0.5e-9

    def _add(self, call: Callable[[], object], cost: float | None, after: Sequence[_Node]) -> _Node:
        self._nodes.append(node := _Node(call, cost, after))
        for earlier in after:
            earlier.followers += 1
        return node

    def add_launch(self, launch: Launch, after: Sequence[_Node], chained: bool = False) -> _Node:
        return self._add(launch.function.bind(launch), launch.cost, after)

    def add_join(self, after: Sequence[_Node]) -> _Node:
        return self._add(lambda: None, 0, after)

    def add_record(self, event: Event, after: Sequence[_Node]) -> _Node:
        assert isinstance(event, HostEvent)
        self._events.append(event)
        return self._add(lambda: event.record.reach(), 0, after)

    def add_captured(
        self, stream: Stream, work: Callable[[], None], after: Sequence[_Node], pool: object = None
    ) -> None:
        raise NotImplementedError("only a GPU stream can be captured")

    def condition(self, word: int) -> int:
        return word

    def add_loop(
        self, condition: int, repeat: bool, after: Sequence[_Node]
    ) -> tuple[_Node, HostGraph]:
        body, holds = HostGraph(self._in_flight), ctypes.c_bool.from_address(condition)
        self._bodies.append(body)

        def run() -> None:
            while holds:
                body._run()
                if not repeat:
                    break

        return self._add(run, None, after), body

    def instantiate(self) -> None:
        self._chains: list[_Chain] = []
        self._needs: list[int] = []
        homes: dict[_Node, _Chain] = {}
        for node in self._nodes:
            if len(node.after) == 1 and node.after[0].followers == 1:
                chain = homes[node.after[0]]
            else:
                self._chains.append(chain := _Chain(len(self._chains)))
                self._needs.append(len(node.after))
                for earlier in node.after:
                    homes[earlier].successors.append(chain)
            chain.nodes.append(node)
            homes[node] = chain
        self._roots = [chain for chain in self._chains if not self._needs[chain.index]]
        for body in self._bodies:
            body.instantiate()
        self._add_up_costs()

    def _add_up_costs(self) -> None:
        self._stale = False
        self._costs = [sum([node.cost for node in chain.nodes]) for chain in self._chains]
        self._cost = sum(self._costs)
        self._serial = len(self._chains) < 2 or all(n.cost < BRIEF + _CALL for n in self._nodes)
        for body in self._bodies:
            body._add_up_costs()

    def prepare_update(self, node: _Node, launch: Launch) -> Callable[[], None]:
        updated = _Node(launch.function.bind(launch), launch.cost, ())

        def update() -> None:
            self._stale |= updated.cost != node.cost
            node.call, node.cost = updated.call, updated.cost

        return update

    def prepare_replay(self, stream: Stream) -> Replay:
        assert isinstance(stream, HostStream)
        return partial(self._replay, stream)

    def _replay(self, stream: HostStream, count: int, copies: Sequence[Copy] = ()) -> None:
        if self.updates:
            while self.updates:
                self.updates.popitem()[1]()
            if self._stale:
                self._add_up_costs()
        for copy in copies:
            stream.copy(*copy)
        for event in self._events:
            event.renew()
        # A short replay runs in the caller, since a thread would cost more than it saves. Callers
        # that are in flight together share one allowance, which bounds a turn of the event loop.
        seconds = self._cost * self._seconds_per_cost
        if stream.idle and (
            seconds < _ALWAYS_INLINE_SECONDS
            or seconds * (len(self._in_flight) or 1) < _TURN_SECONDS
        ):
            self._run()
        else:
            stream.push(self._run)
        stream.signal(count)

    def _run(self) -> None:
        start = time.perf_counter()
        if self._serial or self._cost * self._seconds_per_cost < _HANDOVER_SECONDS:
            for node in self._nodes:
                node.call()
        else:
            _Traversal(self._roots, self._needs, self._costs).run()
        if 0 < self._cost < math.inf:
            took = time.perf_counter() - start
            self._seconds_per_cost = updated_estimate(self._seconds_per_cost, took, self._cost)

    def close(self) -> None:
        pass


class _Traversal:
    """One pass over a DAG. Short chains go first, and a thread about to start a long one calls
    another only if a second long one is ready."""

    def __init__(self, roots: list[_Chain], needs: list[int], costs: list[float]) -> None:
        self._needs, self._costs = needs.copy(), costs
        self._short: list[_Chain] = []
        self._long: list[_Chain] = []
        for chain in reversed(roots):
            self._offer(chain)
        self._threads = 1
        self._lock = threading.Lock()
        self._finished = threading.Lock()

    def run(self) -> None:
        self._finished.acquire()
        self._work()
        self._finished.acquire()

    def _offer(self, chain: _Chain) -> None:
        seconds = self._costs[chain.index] * chain.seconds_per_cost
        (self._long if seconds > _HANDOVER_SECONDS / 2 else self._short).append(chain)

    def _work(self) -> None:
        chain = None
        while chain := self._next(chain):
            start, cost = time.perf_counter(), self._costs[chain.index]
            for node in chain.nodes:
                node.call()
            if cost < math.inf:
                took = time.perf_counter() - start
                chain.seconds_per_cost = updated_estimate(chain.seconds_per_cost, took, cost)

    def _next(self, done: _Chain | None) -> _Chain | None:
        with self._lock:
            for chain in reversed(done.successors) if done else ():
                self._needs[chain.index] -= 1
                if not self._needs[chain.index]:
                    self._offer(chain)
            if self._short:
                return self._short.pop()
            if not self._long:
                self._threads -= 1
                if not self._threads:
                    self._finished.release()
                return None
            chain = self._long.pop()  # depth first, while the data is still in this core's cache
            limit = _MAX_THREADS if self._costs[chain.index] == math.inf else CORES
            if self._long and self._threads < limit:
                self._threads += 1
                workers.start(self._work)
            return chain
