"""Points: places in a stream that tasks wait for, each with the errors of the work before it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from runtime.concurrency.wakeups import Condition, Waker, checkpoint, running_event_loop
from runtime.streams.failure import Failure
from runtime.streams.ordered_stream import OrderedStream
from runtime.streams.poller import FIRST_SPIN, LONGEST_SLEEP, sleep_for

OPEN = 1 << 63
"""The position of a point whose end is not fixed yet."""


class ErrorCheck(NamedTuple):
    """Collects the errors of some work, once the device has passed it."""

    position: int
    """Work from this position on inherits them."""
    ask: Callable[[], Sequence[Failure]]
    source: Point | None = None
    """Other work that must have finished first."""


class Point:
    """The end of some work. It stays in `Engine.in_flight` until somebody sees that it is done.

    Whoever sees that first, in whichever thread, calls `finish`. So nothing depends on the task
    that started the work coming back for it.

    Every call of a plan makes one of these. Fields that most never set have defaults on the class,
    where they cost nothing.
    """

    stream: OrderedStream
    position = OPEN
    finished = False
    checks: Sequence[ErrorCheck] = ()
    _changed: Condition | None = None
    _first_seen: float | None = None

    def finish(self) -> None:
        """Ask the `checks`, take the results, and let go of what the work used."""

    def seal(self) -> None:
        """Fix its position, if that is still open."""

    def interrupt(self, reason: Exception) -> None:
        """Cut the work short, because the runner is closing without waiting."""

    def expect(self, check: ErrorCheck) -> None:
        if not self.checks:
            self.checks = []
        self.checks.append(check)  # type: ignore[attr-defined]

    def poll(self) -> bool:
        """Whether it has finished. It never blocks, and makes no driver call."""
        if (
            self.stream.progress[0] >= self.position
            and (not self.checks or self._finish_sources())
            and self.stream.in_flight.pop(self, False)  # only one thread gets True
        ):
            self.finish()
            self.finished = True
            if self._changed:
                self._changed.notify()
            return True
        return self.finished

    def _finish_sources(self) -> bool:
        """Finish what its checks ask about. A chain of those may be too long for recursion."""
        chain: list[Point] = [self]
        while True:
            sources = (check.source for check in chain[-1].checks)
            if source := next((each for each in sources if each and not each.finished), None):
                chain.append(source)
            elif (point := chain.pop()) is self:
                return True
            elif not point.poll():
                point.changed.listeners[self.poll] = None
                if not point.finished:
                    return False

    @property
    def changed(self) -> Condition:
        """Notified when it finishes."""
        with self.stream.engine.lock:
            if self._changed is None:
                self._changed = Condition()
            return self._changed

    @property
    def issued(self) -> bool:
        """Whether the device has been given all of it."""
        return self.position <= self.stream.issued

    @property
    def done(self) -> bool:
        """As `poll`, but it raises if the device has faulted."""
        if not self.poll():
            self.stream.engine.probe()
        return self.poll()

    def sleep_hint(self, now: float) -> float:
        """Note that it is still pending, and say how long a poller may sleep."""
        stream = self.stream
        if self._first_seen is None:
            if not self.issued:
                return LONGEST_SLEEP  # the poller is woken when more is issued
            self._first_seen, self._expected = now, stream.expected_seconds
        # A lower bound: an estimate that included the poller's own sleep would never shrink.
        # Another thread may have seen it first, but after `now`.
        stream.expected_seconds = age = max(now - self._first_seen, 0)
        return sleep_for(age, self._expected)

    async def wait(self) -> None:
        """Return once it has finished. Raises if the device faults first."""
        engine = self.stream.engine
        if engine.polled:
            if self.stream.backlog and running_event_loop():
                # A worker is issuing it, and needs the GIL. Polling takes over if that is slow.
                self.stream.when_issued(self.position, (waker := Waker()).wake)
                await waker.sleep_at_most(LONGEST_SLEEP)
            deadline = time.perf_counter() + FIRST_SPIN
            while time.perf_counter() < deadline:
                if self.poll():
                    return
                await checkpoint()
        await engine.poller.until(self.poll, self.changed)

    def block(self) -> None:
        """As `wait`, blocking this thread."""
        self.stream.check_may_block(self.position)
        self.stream.engine.poller.block(self.poll)


class Outcome:
    """How some work ends, for those who must know after the work itself is forgotten."""

    def __init__(self, point: Point) -> None:
        self.pending: Point | None = point
        self.failure: Failure | None = None

    def conclude(self, failure: Failure | None) -> None:
        self.failure, self.pending = failure, None

    @property
    def succeeded(self) -> bool:
        return self.pending is None and self.failure is None

    def check(self, position: int) -> ErrorCheck:
        return ErrorCheck(
            position, lambda: [self.failure.fresh_copy()] if self.failure else [], self.pending
        )
