"""A stream whose calls never block the event loop.

A step is *accepted* at once, which fixes its *position*: a running count of the steps' calls.
Steps wait only for earlier positions, so there is no deadlock. A step is *issued* to the device at
once too, unless that could block or must follow Python code. Then it joins a *backlog*, which
worker threads work through. A *signal* has the device write its position to `progress`, so asking
whether work has finished costs one read of memory.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from runtime.backends.interface import MAX_DEPTH, Event
from runtime.concurrency.wakeups import running_event_loop
from runtime.concurrency.workers import workers
from runtime.streams.engine import Engine

_SIGNAL_EVERY = 128  # calls; so a full stream always has a signal to wait for


@dataclass(eq=False, slots=True)
class Fence:
    """A native event at a position, which other streams can wait for on the device."""

    stream: OrderedStream
    position: int
    event: Event
    timer: bool

    def __del__(self) -> None:
        # Its stream holds it until it has passed, so the event is free to record again.
        self.stream.engine.spare_events[self.timer].append(self.event)


@dataclass(eq=False, slots=True)
class DeferredStep:
    """A step in a backlog."""

    start: int
    calls: int
    issue: Callable[[], object]
    after: Fence | None = None
    """It can be issued only once this has been."""
    on_host: bool = False
    """If so, `issue` runs in a thread of its own, and calls `end_host_step`."""
    may_need_loop: bool = False
    error: Exception | None = None


class OrderedStream:
    MAX_CALLS = MAX_DEPTH - 2 * _SIGNAL_EVERY
    """The most driver calls that one step may make."""

    def __init__(self, engine: Engine, priority: int) -> None:
        self.engine, self.priority = engine, priority
        self.lock, self.in_flight, self.stats = engine.lock, engine.in_flight, engine.stats
        self.native = engine.own(engine.device.stream(priority))
        """The back end's stream. Only the step that is being issued may use it."""
        self.progress = self.native.progress
        self.accepted = self._signalled = 0
        self.backlog: deque[DeferredStep] = deque()
        self.room_until = -1
        """Calls up to this position can be issued at once. Beyond it, ask `has_room`."""
        self.open_batch: Any = None
        """The batch that the next signal ends."""
        self.expected_seconds = 0.0
        """How long its last wait took, and so how long a poller expects the next to."""
        self.abandoned_calls: set[object] = set()
        """Users' functions that still run, although their host steps were cancelled."""
        self._fences: deque[Fence] = deque()
        self._awaiting_issue: list[tuple[int, Callable[[], object]]] = []
        engine.dependents.add(self)
        engine.streams.append(self)

    def refuse_work(self) -> None:
        self.room_until = -1

    def disconnect(self) -> None:
        self.progress, self.room_until, self.lock = [0], -1, self.engine.lock

    @property
    def issued(self) -> int:
        with self.lock:
            return self.backlog[0].start if self.backlog else self.accepted

    def enqueue(
        self, issue: Callable[[], object], calls: int = 1, after: Fence | None = None
    ) -> DeferredStep | None:
        """Have `issue` make up to `calls` calls on `native`. Gives the step if it had to wait."""
        with self.lock:
            self._signal_if_due()
            if after and after.stream.issued < after.position:
                return self._defer(DeferredStep(self.accepted, calls, issue, after))
            return self.accept(issue, calls)

    def accept(self, issue: Callable[[], object], calls: int = 1) -> DeferredStep | None:
        """As `enqueue`, for a caller that holds the engine's lock and signals often enough."""
        end = self.accepted + calls
        if end > self.room_until and not self.has_room(end):
            return self._defer(DeferredStep(self.accepted, calls, issue))
        issue()
        self.accepted = end
        return None

    def has_room(self, end: int) -> bool:
        """Update `room_until`, and say whether calls up to a position can be issued at once."""
        self.engine.check()
        held_back = self.backlog or self.engine.stalls.running
        limit = -1 if held_back else self.progress[0] + MAX_DEPTH
        self.room_until = -1 if self.engine.closing else limit  # the slow path refuses new work
        return end <= limit

    def enqueue_host(self, run: Callable[[], object], calls: int, fenced: bool) -> None:
        """Call `run` in a thread once all before it is issued, and issue nothing more meanwhile.

        It must be `fenced` if anybody may yet come to wait for the unfinished work before it.
        """
        with self.lock:
            if fenced:
                self._fence_unfinished_work()
            else:
                self._signal_if_due()
            self._defer(DeferredStep(self.accepted, calls, run, on_host=True, may_need_loop=True))

    def signal(self) -> int:
        """Have the device report when all work so far has finished. Gives that position."""
        with self.lock:
            position = self.accepted + 1
            if position > self.room_until and not self.has_room(position):
                self._defer(DeferredStep(self.accepted, 1, partial(self.native.signal, position)))
            else:
                self.native.signal(position)
                self.accepted = position
            if self.open_batch:
                self.open_batch.position = position
                self.open_batch = None
            return position

    def block_until_idle(self) -> None:
        """Block this worker thread until all the work so far has finished."""
        position = self.signal()
        self.engine.poller.block(lambda: self.progress[0] >= position)

    def _signal_if_due(self) -> None:
        if self.accepted - max(self._signalled, self.progress[0]) >= _SIGNAL_EVERY:
            self._signalled = self.signal()

    def fence(self, timer: bool = False) -> Fence:
        """A fence after all the work so far."""
        with self.lock:
            fences = self._fences
            if fences and fences[-1].position == self.accepted and not (timer or self.open_batch):
                return fences[-1]
            self.engine.check()
            while fences and fences[0].position <= self.progress[0]:
                fences.popleft()
            self.enqueue(partial(self.native.record, event := self.engine.event(timer)))
            fences.append(Fence(self, self.signal(), event, timer))
            return fences[-1]

    def fence_at(self, position: int) -> Fence:
        """The first fence from `position` on. It is recorded now if there is none."""
        with self.lock:
            place = bisect_left(self._fences, position, key=attrgetter("position"))
            return self._fences[place] if place < len(self._fences) else self.fence()

    def _fence_unfinished_work(self) -> None:
        """Record an event now, so that waiters on earlier work need not wait for a slow step."""
        if self.accepted > self.progress[0]:
            self.fence()

    def follow(self, source: OrderedStream, position: int) -> None:
        """Order later work after a position of another stream."""
        with self.lock:
            if source is not self and source.progress[0] < position:
                fence = source.fence_at(position)
                if source.issued < fence.position:
                    self._fence_unfinished_work()
                self.enqueue(partial(self._wait, fence), after=fence)

    def _wait(self, fence: Fence) -> None:
        self.native.wait(fence.event)

    def when_issued(self, position: int, callback: Callable[[], object]) -> None:
        """Call back, now or from any thread, once the device has been given `position`."""
        with self.lock:
            if self.issued < position:
                self._awaiting_issue.append((position, callback))
            else:
                callback()

    def check_may_block(self, position: int) -> None:
        """Refuse to block an event loop on work that may be waiting for that very loop."""
        pending, seen = [(self, position)] if running_event_loop() else [], set()
        with self.lock:
            while pending:
                stream, position = pending.pop()
                for step in stream.backlog:
                    if step.start < position and step not in seen:
                        seen.add(step)
                        if step.may_need_loop:
                            raise RuntimeError(
                                "this would block on work that needs the event loop; "
                                "await the queue, event or run first"
                            )
                        pending += [(step.after.stream, step.after.position)] if step.after else []

    # The backlog. While it has steps, exactly one call of `_resume` is running or arranged for.

    def _defer(self, step: DeferredStep) -> DeferredStep:
        self.engine.check()
        self.accepted, self.room_until = self.accepted + step.calls, -1
        self.backlog.append(step)
        if len(self.backlog) == 1 and self._may_issue(step):
            workers.start(self._resume)  # what held it back has just ended
        return step

    def _may_issue(self, step: DeferredStep) -> bool:
        """If not, this arranges for the backlog to resume when it may."""
        engine, after = self.engine, step.after
        if after and after.stream.issued < after.position:
            after.stream.when_issued(after.position, partial(workers.start, self._resume))
        elif engine.stalls.running:
            engine.stalls.when_idle(self._resume)
        elif self._lacks_room(step):
            workers.start(partial(self._wait_for_room, step))
        elif step.on_host:
            workers.start(step.issue)
        else:
            return True
        return False

    def _lacks_room(self, step: DeferredStep) -> bool:
        full = step.start + step.calls - self.progress[0] > MAX_DEPTH
        return full and not (self.engine.broken or self.engine.device.fault)

    def _wait_for_room(self, step: DeferredStep) -> None:
        try:
            self.engine.poller.block(lambda: not self._lacks_room(step))
        except Exception as error:
            step.error = error
        self._resume()

    def _resume(self) -> None:
        more = True
        while more:
            with self.lock:  # taken for each step, so that callers get their turn
                if more := self._may_issue(step := self.backlog[0]):
                    try:
                        self.engine.check()
                        step.issue()
                    except Exception as error:
                        step.error = error
                    more = self._advance()
        self._announce()

    def end_host_step(self) -> None:
        """Go on after the host step that is running. It issues work, so keep it off the loop."""
        with self.lock:
            more = self._advance()
        if more:
            self._resume()

    def _advance(self) -> bool:
        """Drop the first step of the backlog, and say whether there is another."""
        self.backlog.popleft()
        if self._awaiting_issue:
            waiting, self._awaiting_issue = self._awaiting_issue, []
            for position, callback in waiting:
                self.when_issued(position, callback)
        return bool(self.backlog)

    def _announce(self) -> None:
        self.engine.poll()
        self.engine.poller.ring()


class StreamPool:
    """Streams are never destroyed while their runner is open, so a position is good for ever."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._spare: defaultdict[int, list[OrderedStream]] = defaultdict(list)
        self._tidy_at = 64

    def take(self, priority: int = 0) -> OrderedStream:
        engine, spare = self._engine, self._spare[priority]
        with engine.lock:
            engine.check()
            if not spare and len(engine.in_flight) > self._tidy_at:
                # Queues that were dropped give their streams back only once they are polled.
                self._tidy_at = 64 + 2 * len(engine.unfinished())
            return spare.pop() if spare else OrderedStream(engine, priority)

    def give_back(self, stream: OrderedStream) -> None:
        """Its work must have finished. A finaliser may call this."""
        stream.abandoned_calls = set()
        self._spare[stream.priority].append(stream)
