"""A stream whose calls never block the event loop.

Each step is *accepted* at once, which fixes its position. It is *issued* to the device at once too,
unless that could block or must follow work on the host: then it joins a backlog, which a task
drains. It has *finished* when an event after it is seen to be done.
"""

from __future__ import annotations

import contextvars
from bisect import bisect_left
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from runtime.backends.interface import MAX_DEPTH, Stream
from runtime.concurrency.wakeups import Condition, Scope, as_failure, checkpoint
from runtime.streams.completion import Pace
from runtime.streams.engine import Engine
from runtime.streams.event import RunQueueEvent
from runtime.streams.failure import Failure, clock

RECORD_EVERY = 128  # calls between events, so that there is always one to wait on for room
MAX_CALLS = MAX_DEPTH - 2 * RECORD_EVERY
"""The most driver calls that one step may put on the stream."""
HOST_STEP_CALLS = 64
"""The calls that a host step may leave unfinished on the stream."""
_MAX_FAILURES = 16


class _Step(NamedTuple):
    calls: int
    issue: Callable[[Stream], object] | None
    after: RunQueueEvent | None = None
    host: Callable[[], Awaitable[object]] | None = None
    context: contextvars.Context | None = None
    """A host step's, from whoever queued it."""


class _Check(NamedTuple):
    """A question for when `position`, and another queue's event if there is one, have finished."""

    position: int
    ask: Callable[[], Sequence[Failure] | None]
    after: RunQueueEvent | None


class Timeline:
    """The order of one stream's work, with what that work keeps alive and how it failed."""

    def __init__(self, engine: Engine, priority: int, transient: bool) -> None:
        self.priority = priority
        self._transient = transient  # it gives its stream back whenever it is idle
        self.interrupt: Callable[[], None] | None = None
        """Called if the runner closes without waiting, to end work that could run for long."""
        self._engine = engine
        self._stream: Stream | None = None
        self._accepted = self._issued = self._finished = self._recorded = 0
        self._backlog: deque[_Step] = deque()
        self._draining = False
        self._host_scope: Scope | None = None
        self._progress = Condition()
        self._pace = Pace()
        self._events: deque[RunQueueEvent] = deque()
        self._held: list[object] = []
        self._checks: deque[_Check] = deque()
        self._failures: list[tuple[int, Failure]] = []

    def record(self, timer: bool = False) -> RunQueueEvent:
        """Mark all the work submitted so far."""
        engine = self._engine
        with engine.lock:
            if self._accepted == self._finished and not timer:
                engine.check()
                event = RunQueueEvent(self, self._finished)
                event._failures = self._failures.copy()
                return event
            if self._accepted == self._recorded and not (timer or self._failures):
                return self._events[-1]
            event = RunQueueEvent(self, self._accepted + 1, timer)
            self._accept(1, event._record)
            self._recorded = event._position
            event._held, self._held = self._held, []
            self._events.append(event)
            if self._recorded - self._finished > 2 * RECORD_EVERY:
                self._events[0]._poll()
            return event

    def wait_for_event(self, event: RunQueueEvent) -> None:
        """Order later work after `event`. The host goes on."""
        if not isinstance(event, RunQueueEvent):
            raise TypeError(f"wait_for_event takes an event from queue.record(), not {event!r}")
        with self._engine.lock:
            if event._queue._engine is not self._engine:
                self.enqueue_host(lambda: event)
            elif event._queue is not self:
                self._inherit(event._queue, event._position, self._follow(event))

    def enqueue(
        self, issue: Callable[[Stream], object], hold: object = None, calls: int = 1
    ) -> None:
        """Have `issue` make up to `calls` calls on the stream, and keep `hold` until they finish.

        Nothing here tracks hazards or bounds the backlog; `RunQueue.submit` does both.
        """
        with self._engine.lock:
            if self._accepted - self._recorded >= RECORD_EVERY:
                self.record()
            self._held.append(hold)
            self._accept(calls, issue)

    def enqueue_host(self, work: Callable[[], Awaitable[object]], hold: object = None) -> None:
        """Await `work` once all before it is issued, and issue nothing more until it ends."""
        with self._engine.lock:
            self._engine.check()
            self._mark()
            self._held.append(hold)
            self._defer(_Step(HOST_STEP_CALLS, None, None, work, contextvars.copy_context()))

    def wait_for_stream(self, number: int | None, hold: object = None) -> None:
        """Order later work after what another library's stream, numbered as in DLPack, has now."""
        device = self._engine.device
        foreign = device.foreign_stream(number)

        def issue(stream: Stream) -> None:
            with closing(device.event(False)) as event:
                foreign.record(event)
                stream.wait(event)

        self.enqueue(issue, hold)

    def warm_up(self) -> None:
        """Make the stream, and an event, that its first work would need."""
        engine = self._engine
        with engine.device:
            engine.spare_events[False].append(engine.own(engine.device.event(False)))
            self._stream = self.stream

    def when_finished(self, callback: Callable[[], None]) -> None:
        """Call back when the next event is seen to be done, by whoever sees it."""
        self._expect(callback)

    def take_failures(self) -> list[Failure]:
        """Remove its failures, so that the next user starts clean."""
        failures, self._failures = self._failures, []
        return [failure for _, failure in failures]

    @property
    def held_back(self) -> bool:
        """Whether some work is accepted but not yet issued."""
        return bool(self._backlog)

    @property
    def stream(self) -> Stream:
        """The back end's stream. Only the step that is being issued may use it."""
        if self._stream is None:
            with self._engine.device:
                self._stream = self._engine.stream(self.priority)
        return self._stream

    def _accept(
        self, calls: int, issue: Callable[[Stream], object], after: RunQueueEvent | None = None
    ) -> None:
        engine = self._engine
        if engine.broken or engine.device.fault:
            engine.check()
        if self._backlog or self._must_wait(calls, after):
            return self._defer(_Step(calls, issue, after))
        with engine.device:
            issue(self._stream or self.stream)
        engine.active.add(self)
        self._issued = self._accepted = self._accepted + calls
        return None

    def _must_wait(self, calls: int, after: RunQueueEvent | None) -> bool:
        return bool(
            self._engine.stalls.running
            or self._issued - self._finished + calls > MAX_DEPTH
            or (after is not None and after._position > after._queue._issued)
        )

    def _defer(self, step: _Step) -> None:
        self._backlog.append(step)
        self._accepted += step.calls
        self._engine.active.add(self)
        self._keep_draining()

    def _keep_draining(self) -> None:
        with self._engine.lock:
            if self._backlog and not self._draining:
                context = self._backlog[0].context or contextvars.Context()
                self._engine.loop.detach(self._drain, self._drained, context.copy())
                self._draining = True

    def _drained(self, completely: bool) -> None:
        self._draining = False
        if completely:
            return self._keep_draining()
        # The task was cancelled, as all are at shutdown. Whoever still waits starts another.
        self._progress.notify()
        for event in list(self._events):
            event._alert()
        return None

    async def _drain(self) -> None:
        """Work through the backlog as far as the next host step, which gets a task of its own."""
        if self._backlog and self._backlog[0].host:
            await self._run_on_host(self._backlog[0])
        while (step := self._next_step()) and step.issue:
            try:
                await self._make_way(step)
            except Exception as error:
                self._advance(step, error)

    def _next_step(self) -> _Step | None:
        """Issue a batch from the backlog, and give the step that it stopped at."""
        with self._engine.lock:
            backlog, limit = self._backlog, self._issued + RECORD_EVERY
            while backlog and self._issued < limit and (step := backlog[0]).issue:
                if self._must_wait(step.calls, step.after):
                    break
                self._issue(step)
            return backlog[0] if backlog else None

    def _issue(self, step: _Step) -> None:
        assert step.issue
        try:
            self._engine.check()
            with self._engine.device:
                step.issue(self.stream)
        except Exception as error:
            self._advance(step, error)
        else:
            self._advance(step)

    def _advance(self, step: _Step, error: BaseException | None = None) -> None:
        with self._engine.lock:
            if self._backlog and self._backlog[0] is step:  # unless `_force` came first
                self._backlog.popleft()
                self._issued += step.calls
                if error:
                    self._failures.append((self._issued, Failure(error)))
        self._progress.notify()

    async def _make_way(self, step: _Step) -> None:
        if (after := step.after) is not None:
            await after._queue._progress.until(partial(after._queue._has_issued, after._position))
        if self._issued - self._finished + step.calls > MAX_DEPTH:
            await self._engine.wait([self._events[0]])
        await checkpoint()
        await self._engine.stalls.ended()

    def _has_issued(self, position: int) -> bool:
        self._keep_draining()
        return self._issued >= position

    async def _run_on_host(self, step: _Step) -> None:
        assert step.host
        error: BaseException | None = RuntimeError("this work was cancelled by a shutdown")
        self._host_scope = Scope()
        try:
            with self._host_scope.inner:
                if not self._engine.closing:
                    await step.host()
                    error = None
        except BaseException as raised:
            if (failure := as_failure(raised)) is None:
                raise
            error = failure
        finally:
            self._host_scope = None
            self._advance(step, error)

    def _abandon(self) -> None:
        if self.interrupt:
            self.interrupt()
        if self._host_scope:
            self._host_scope.cancel()

    def _force(self, position: int) -> None:
        """Issue the backlog as far as `position` from this thread, even if that blocks."""
        with self._engine.lock:
            while self._issued < position:
                step = self._backlog[0]
                if step.host:
                    raise RuntimeError(
                        "this would block on work that needs the event loop; "
                        "await the queue, event or run first"
                    )
                if step.after is not None:
                    step.after._force()
                self._issue(step)

    def _mark(self) -> None:
        """Record before a step that may take long, so that nobody must wait for it needlessly."""
        if self._accepted > self._recorded:
            self.record()

    def _event_at(self, position: int) -> RunQueueEvent | None:
        """The first event from `position` on, recorded now if need be. None if finished."""
        if position <= self._finished:
            return None
        if position > self._recorded:
            return self.record()
        return self._events[bisect_left(self._events, position, key=lambda each: each._position)]

    def _follow(self, event: RunQueueEvent | None) -> RunQueueEvent | None:
        if event is not None and event._position > event._queue._finished:
            if self._accepted - self._recorded >= RECORD_EVERY or event._started is None:
                self._mark()
            self._accept(1, partial(_wait, event), event)
        return event

    def _inherit(self, source: Timeline, position: int, followed: RunQueueEvent | None) -> None:
        """Fail from here on if `source` has failed by `position`, with an error not yet raised."""
        if source._checks or source._failures or source._backlog:
            known, now = source._failures.copy(), next(clock)

            def inherited() -> list[Failure]:
                failures = known if followed is None else followed._failures
                return [each for at, each in failures if at <= position and each.reaches(now)]

            self._expect(inherited, followed)

    def _expect(
        self, ask: Callable[[], Sequence[Failure] | None], after: RunQueueEvent | None = None
    ) -> None:
        """Call `ask` when the next event is seen to be done, and fail with what it returns."""
        if self._accepted == self._recorded:
            self._accept(1, _nothing)  # so that there is a next event
        self._checks.append(_Check(self._accepted, ask, after))

    def _retire(self, position: int) -> None:
        """Everything up to the event at `position` is known to have finished."""
        with self._engine.lock:
            # So has all that it waited for, which must be retired first. That chain may be long.
            stack = [(self, position)]
            while stack:
                queue, position = stack[-1]
                if earlier := queue._retire_own(position):
                    stack.append((earlier._queue, earlier._position))
                else:
                    stack.pop()

    def _retire_own(self, position: int) -> RunQueueEvent | None:
        """Stop at, and give, any event of another queue that must be retired first."""
        events, checks = self._events, self._checks
        while events and (event := events[0])._position <= position:
            if checks and checks[0].position < event._position:
                at, ask, after = checks[0]
                if after is not None and after._position > after._queue._finished:
                    return after
                checks.popleft()
                if failures := ask():
                    self._failures += [(at, failure) for failure in failures]
                continue
            events.popleft()
            if self._failures:
                self._sift_failures(event)
            event._held = ()
            self._finished = event._position
        if self._finished == self._accepted:
            self._engine.active.discard(self)
            if self._transient:
                self._release_stream()
        return None

    def _sift_failures(self, event: RunQueueEvent) -> None:
        first: dict[Failure, int] = {}
        for at, failure in sorted(self._failures, key=lambda entry: entry[0]):
            if failure.reaches(event._recorded_at) and len(first) < _MAX_FAILURES:
                first.setdefault(failure, at)
        self._failures = [(at, failure) for failure, at in first.items()]
        event._failures = [entry for entry in self._failures if entry[0] <= event._position]

    def _catch_up(self) -> RunQueueEvent | None:
        """Retire what has finished, and give the latest event that the device has been given."""
        self._mark()
        while self._events and self._events[0]._poll():
            pass
        return next((each for each in reversed(self._events) if each._started is not None), None)

    def _release_stream(self) -> None:
        if self._stream:
            self._engine.spare_streams[self.priority].append(self._stream)
            self._stream = None

    __del__ = _release_stream


def _wait(event: RunQueueEvent, stream: Stream) -> None:
    if event._position > event._queue._finished and event._native:
        stream.wait(event._native)


def _nothing(stream: Stream) -> None:
    pass
