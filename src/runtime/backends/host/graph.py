"""Replay on the host: a DAG of calls, run by as few threads as keep it moving."""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections.abc import Callable, Sequence, Sized
from functools import partial

from runtime.backends.host.sequence import Node, NodeSequence
from runtime.backends.host.stream import CALL, HostEvent, HostStream, updated_estimate
from runtime.backends.interface import Copy, Event, Launch, NativeGraph, Replay, Stream
from runtime.concurrency.workers import CORES, workers

_HANDOVER_SECONDS = 60e-6  # about twice what it takes to hand work to a thread and back
_TURN_SECONDS = 300e-6  # of one turn of the event loop, for all the callers that replay in it
_ALWAYS_INLINE_SECONDS = _HANDOVER_SECONDS / 4
_MAX_THREADS = max(CORES, 32)  # for nodes of unknown length, which may be waiting for something


class _Chain(NodeSequence):
    """Nodes that follow one another and nothing else. A loop is a chain by itself."""

    def __init__(self, index: int, loop: _Loop | None) -> None:
        super().__init__([])
        self.index, self.loop = index, loop
        self.successors: list[_Chain] = []
        self.seconds_per_cost = 1e-10


class _Loop:
    """It keeps no state between passes, so any thread may make the next."""

    def __init__(self, condition: int, repeat: bool, body: HostGraph) -> None:
        self._holds, self._repeat, self.body = ctypes.c_bool.from_address(condition), repeat, body

    def run(self) -> None:
        holds, body = self._holds, self.body
        step = body._all.run if body._serial else body._run
        if self._repeat:
            if holds:
                body._run()  # which keeps its estimate up to date
            while holds:
                step()
        elif holds:
            step()

    def run_until(self, deadline: float) -> bool:
        """Returns whether it has ended. It starts no pass that may last beyond the deadline."""
        body = self.body
        while self._holds:
            if time.perf_counter() + body._cost * body._seconds_per_cost > deadline:
                return False
            body._run()
            if not self._repeat:
                break
        return True


class HostGraph(NativeGraph):
    def __init__(self, in_flight: Sized) -> None:
        self._in_flight, self.updates = in_flight, {}
        self._nodes: list[Node] = []
        self._events: list[HostEvent] = []
        self._loops: dict[Node, _Loop] = {}
        self._seconds_per_cost = 0.5e-9

    def _add(self, node: Node) -> Node:
        self._nodes.append(node)
        for earlier in node.after:
            earlier.followers += 1
        return node

    def add_launch(self, launch: Launch, after: Sequence[Node], chained: bool = False) -> Node:
        return self._add(Node.of(launch, after))

    def add_join(self, after: Sequence[Node]) -> Node:
        return self._add(Node(lambda: None, 0, after))

    def add_record(self, event: Event, after: Sequence[Node]) -> Node:
        assert isinstance(event, HostEvent)
        self._events.append(event)
        return self._add(Node(lambda: event.record.reach(), 0, after))

    def add_captured(
        self, stream: Stream, work: Callable[[], None], after: Sequence[Node], pool: object = None
    ) -> None:
        raise NotImplementedError("only a GPU stream can be captured")

    def condition(self, word: int) -> int:
        return word

    def add_loop(
        self, condition: int, repeat: bool, after: Sequence[Node]
    ) -> tuple[Node, HostGraph]:
        loop = _Loop(condition, repeat, HostGraph(self._in_flight))
        self._loops[node := self._add(Node(loop.run, None, after))] = loop
        return node, loop.body

    def instantiate(self) -> None:
        self._all = NodeSequence(self._nodes)
        self._chains: list[_Chain] = []
        self._needs: list[int] = []
        homes: dict[Node, _Chain] = {}
        for node in self._nodes:
            follows = len(node.after) == 1 and node.after[0].followers == 1
            if follows and node not in self._loops and node.after[0] not in self._loops:
                chain = homes[node.after[0]]
            else:
                self._chains.append(chain := _Chain(len(self._chains), self._loops.get(node)))
                self._needs.append(len(node.after))
                for earlier in node.after:
                    homes[earlier].successors.append(chain)
            chain.nodes.append(node)
            homes[node] = chain
        self._is_line = self._needs.count(0) < 2 and all(n.followers < 2 for n in self._nodes)
        for loop in self._loops.values():
            loop.body.instantiate()
        self._add_up_costs()

    def _add_up_costs(self) -> None:
        self._stale = False
        self._all.add_up_costs()
        self._cost = self._cost_beside_loops = self._all.cost
        self._serial = self._is_line or self._all.is_brief
        if self._loops or not self._serial:
            for chain in self._chains:
                chain.add_up_costs()
            self._cost_beside_loops = sum([CALL if c.loop else c.cost for c in self._chains])
            for loop in self._loops.values():
                loop.body._add_up_costs()

    def prepare_update(self, node: Node, launch: Launch) -> Callable[[], None]:
        updated = Node.of(launch, ())

        def update() -> None:
            self._stale |= updated.cost != node.cost
            node.call, node.unsplit, node.cost = updated.call, updated.unsplit, updated.cost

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
        elif self._loops and stream.idle:
            self._start_loops(stream)
        else:
            stream.push(self._run)
        stream.signal(count)

    def _start_loops(self, stream: HostStream) -> None:
        """Nothing tells how long loops will take. If the last replay was short this one starts in
        the caller too, and a thread takes over between two passes when the allowance runs out."""
        allowance = max(_TURN_SECONDS / (len(self._in_flight) or 1), _ALWAYS_INLINE_SECONDS)
        if self._cost_beside_loops * self._seconds_per_cost > allowance:
            stream.push(self._run)
            return
        start = time.perf_counter()
        for chain in self._chains:
            if not chain.loop:
                chain.run()
            elif not chain.loop.run_until(start + allowance):
                stream.push(partial(self._resume, chain.index, start))
                return
        self._note_time(start)

    def _resume(self, first: int, start: float) -> None:
        """Run the chains from number `first` on."""
        needs = self._needs.copy()
        for done in self._chains[:first]:
            for chain in done.successors:
                needs[chain.index] -= 1
        _Traversal(self._chains[first:], needs).run()
        self._note_time(start)

    def _run(self) -> None:
        start = time.perf_counter()
        if self._serial or self._cost * self._seconds_per_cost < _HANDOVER_SECONDS:
            self._all.run()
        else:
            _Traversal(self._chains, self._needs.copy()).run()
        self._note_time(start)

    def _note_time(self, start: float) -> None:
        """The time spent in loops counts too, so that the estimate covers the whole replay."""
        if 0 < (cost := self._cost_beside_loops) < math.inf:
            took = time.perf_counter() - start
            self._seconds_per_cost = updated_estimate(self._seconds_per_cost, took, cost)

    def close(self) -> None:
        pass


class _Traversal:
    """One pass over a DAG. Short chains go first, and a thread about to start a long one calls
    another only if a second long one is ready."""

    def __init__(self, chains: list[_Chain], needs: list[int]) -> None:
        """`needs` has, by index, the number of chains that each still waits for."""
        self._needs = needs
        self._short: list[_Chain] = []
        self._long: list[_Chain] = []
        for chain in reversed(chains):
            if not needs[chain.index]:
                self._offer(chain)
        self._threads = 1
        self._lock = threading.Lock()
        self._finished = threading.Lock()

    def run(self) -> None:
        self._finished.acquire()
        self._work()
        self._finished.acquire()

    def _offer(self, chain: _Chain) -> None:
        seconds = chain.cost * chain.seconds_per_cost
        (self._long if seconds > _HANDOVER_SECONDS / 2 else self._short).append(chain)

    def _work(self) -> None:
        chain = None
        while chain := self._next(chain):
            start, cost = time.perf_counter(), chain.cost
            chain.run()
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
            limit = _MAX_THREADS if chain.cost == math.inf else CORES
            if self._long and self._threads < limit:
                self._threads += 1
                workers.start(self._work)
            return chain
