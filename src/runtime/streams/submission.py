"""Submitting a whole run of a plan to a stream, as one piece of work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from runtime.backends.interface import Event
from runtime.errors import DeviceError
from runtime.model.buffer import Buffer
from runtime.streams.claims import Claims, claimed, claims_on, order, overwrite
from runtime.streams.engine import log, may_log_launches
from runtime.streams.failure import Failure
from runtime.streams.ordered_stream import OrderedStream
from runtime.streams.point import OPEN, Outcome, Point


class Work(Protocol):
    """What a submission runs."""

    replay: Callable[[int], None]
    """Launches all of it, and signals a position. A `stepwise` submission does not call it."""
    kernel_count: int
    kernel_names: str
    replaced: Sequence[Buffer]
    """The regions of arrays of which no old value survives."""
    has_effects: bool
    """Whether it does anything but compute its results."""


class Submission(Point):
    """A scheduler subclasses this with its own `enqueue_steps`, `fail` and `finish`."""

    claims: Claims
    replaced: Sequence[Buffer] = ()
    """If this run replaces other regions than `Work.replaced`, all that it does."""
    stepwise = False
    """Set if `Work.replay` is not all that this run needs."""
    tainting_runs: Sequence[Outcome] = ()
    """The runs, failed or unfinished, from which its inputs come."""
    failure: Failure | None = None
    """The first error, its own or inherited."""
    _inherited: Sequence[Failure] = ()
    _outcome: Outcome | None = None

    @staticmethod
    def claims_on(
        reads: Sequence[Buffer], writes: Sequence[Buffer], stream: OrderedStream
    ) -> Claims:
        """One set of `claims`, for every run on this stream to reuse."""
        return claims_on(reads, writes, stream, stream)

    def enqueue_steps(self) -> None:
        """Put the work on `stream` step by step. Other streams must join it by the end."""
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        raise NotImplementedError

    def start(self, work: Work, owner: object) -> None:
        """Claim its arrays and queue it. This fixes its order among all work on those arrays."""
        stream = self.stream
        with stream.lock:
            try:
                stream.in_flight[self] = owner
                position = stream.accepted + 1
                for claim in self.claims:
                    claim.position = position
                    if not claim.up_to_date:
                        position = self._order(work)
                        break
                if self.stepwise or (
                    position > stream.room_until and not stream.has_room(position)
                ):
                    self.enqueue_steps()
                    self.position = self._signal_end()
                else:
                    work.replay(position)
                    self.position = stream.accepted = position
            except BaseException as error:
                self._fail_to_start(error)
        stream.stats.launches += work.kernel_count
        if may_log_launches():
            log.debug("launch %s", work.kernel_names)

    def _order(self, work: Work) -> int:
        self.tainting_runs = order(self.claims, self.stream, self.expect)
        if replaced := self.replaced or work.replaced:
            overwrite(replaced, self.outcome)
        if self.tainting_runs and work.has_effects:
            self.stepwise = True  # it must learn how those end before it changes anything
        return self.stream.accepted + 1

    def _fail_to_start(self, error: BaseException) -> None:
        """Some of its work may have been issued, so it ends as any run does."""
        try:
            position = self._signal_end()
        except Exception:  # the device has faulted, or the runner has closed
            self.stream.in_flight.pop(self, None)
            raise
        self.fail(error)
        self.position = position
        if not isinstance(error, Exception):  # such as KeyboardInterrupt
            self.raise_failure()

    @property
    def started(self) -> bool:
        return self.position != OPEN

    def _signal_end(self) -> int:
        position = self.stream.signal()
        for claim in self.claims:
            claim.position = position
        return position

    @property
    def in_flight(self) -> bool:
        """Whether it has started, and nobody has yet begun to finish it."""
        return self in self.stream.engine.in_flight

    def outcome(self) -> Outcome:
        """Whoever calls this must `publish_outcome` when the run finishes."""
        self._outcome = self._outcome or Outcome(self)
        return self._outcome

    def publish_outcome(self) -> None:
        if self._outcome:
            self._outcome.conclude(self.failure)

    def raise_failure(self) -> None:
        if self.failure:
            for failure in self._inherited:
                failure.mark_raised(self.failure.error)
            raise self.failure.mark_raised()

    def inherit_failure(self) -> BaseException | None:
        """Make the first error that is `inherited`, if there is one, its own."""
        if not (inherited := self.inherited()):
            return None
        self._inherited, self.failure = inherited, inherited[0]
        return self.failure.error

    def publish(self, array: Buffer, may_fail: bool) -> None:
        """Let others use an array that it writes, perhaps before it has finished. If it `may_fail`,
        `outcome` must have been called before it started."""
        storage, stream = claimed(array), self.stream
        with stream.engine.lock:
            storage.claim(array.bounds, stream, stream, True).position = self.position
            if may_fail:
                storage.taint(array.bounds, self.outcome())

    def milestone(self, event: Event, stream: OrderedStream, position: int) -> Point:
        """The point at which it records `event`, in the step that ends at `position`."""
        return _Milestone(self, event, stream, position)

    async def wait_for_sources(self) -> None:
        for check in self.checks:
            if check.source:
                await check.source.wait()

    def inherited(self) -> list[Failure]:
        """The errors of the work that it depends on, as far as that has finished."""
        known = [check for check in self.checks if check.source is None or check.source.poll()]
        return [failure for check in known for failure in check.ask()]


class _Milestone(Point):
    """A point inside a submission. It is in flight only while somebody waits for it."""

    def __init__(
        self, whole: Submission, event: Event, stream: OrderedStream, position: int
    ) -> None:
        self._whole, self._event, self.stream, self.position = whole, event, stream, position
        stream.when_issued(position, lambda: event.watch(stream.engine.poll))

    def poll(self) -> bool:
        if not self.finished and (self._whole.poll() or self._is_recorded()):
            self.finished = True
            self.changed.notify()
        return self.finished

    def _is_recorded(self) -> bool:
        # The event may be destroyed once its run has left flight, but not while the lock is held.
        with (engine := self.stream.engine).lock, suppress(DeviceError):  # its waiter raises that
            if self._whole.in_flight and self.issued and not engine.broken:
                return self._event.done()
        return False

    async def wait(self) -> None:
        self.stream.engine.in_flight[self] = True
        self._whole.changed.listeners[self.poll] = None
        try:
            await super().wait()
        finally:
            self.stream.engine.in_flight.pop(self, None)
            del self._whole.changed.listeners[self.poll]
