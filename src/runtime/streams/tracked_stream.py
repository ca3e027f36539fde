"""The stream under a queue: it orders work by claims, holds its memory and passes its errors on."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from runtime.concurrency.caller import Caller
from runtime.concurrency.wakeups import checkpoint
from runtime.model.buffer import Buffer
from runtime.model.storage import Storage
from runtime.streams.claims import Claims, Results, claims_on, order
from runtime.streams.failure import Failure, clock
from runtime.streams.host_step import HostStep
from runtime.streams.ordered_stream import DeferredStep, Fence, StreamPool
from runtime.streams.point import OPEN, ErrorCheck, Outcome, Point

_MAX_FAILURES = 16  # that one batch passes on


class Batch(Point):
    """The steps of one stream between two signals, which are seen to finish together."""

    failures: Sequence[tuple[int, Failure]] = ()
    """Once it has finished: its errors and those that it inherited, each with its position."""
    host_steps: Sequence[HostStep] = ()
    outcomes: Sequence[tuple[int, Outcome]] = ()
    previous: Batch | None = None
    may_fail = False
    """Whether it, or an unfinished batch before it, has any work that could fail."""
    held: list[object]

    def seal(self) -> None:
        if self.position == OPEN:
            self.stream.signal()

    def interrupt(self, reason: Exception) -> None:
        for step in self.host_steps:
            step.cancel(reason)

    def finish(self) -> None:
        if self.checks:
            found = list(self.previous.failures) if self.previous else []
            found = [(at, each) for at, each in found if each.visible_to(self.opened_at)]
            found += self._ask()
            # Keep each failure once, at the position where it first appears.
            first = {failure: at for at, failure in reversed(found)}
            self.failures = [(first[each], each) for each in dict.fromkeys(f for _, f in found)]
            for position, outcome in self.outcomes:
                outcome.conclude(next((each for at, each in found if at <= position), None))
            del self.failures[_MAX_FAILURES:]
            self.checks = self.host_steps = self.outcomes = ()
            self.previous = None
        del self.held

    def _ask(self) -> list[tuple[int, Failure]]:
        engine = self.stream.engine
        with engine.lock:  # closing frees the memory that checks read
            if engine.broken:
                return [(0, engine.failure(engine.broken))]
            return [(at, each) for at, ask, _ in self.checks for each in ask()]

    def continue_from(self, previous: Batch) -> None:
        self.previous, self.opened_at = previous, clock()
        self.expect(ErrorCheck(0, list, previous))
        self.may_fail = previous.may_fail and not (previous.finished and not previous.failures)

    def expect(self, check: ErrorCheck) -> None:
        super().expect(check)
        self.may_fail = True

    def error_check(self, position: int, reader_position: int) -> ErrorCheck | None:
        """A check that gives a later reader its errors up to `position`, if it can have any."""
        now = clock()

        def inherited() -> list[Failure]:
            return [each for at, each in self.failures if at <= position and each.visible_to(now)]

        if inherited() if self.finished else self.may_fail:
            return ErrorCheck(reader_position, inherited, self)
        return None

    def errors(self, wait_began: int) -> list[Failure]:
        return [failure for _, failure in self.failures if failure.visible_to(wait_began)]

    def raise_error(self, wait_began: int) -> None:
        """Raise the first error that had not been raised when a wait began. The rest are logged."""
        if failures := self.errors(wait_began):
            for failure in failures:
                failure.mark_raised(failures[0].error)
            raise failures[0].error

    def result(self, wait_began: int) -> Generator[Any, None, None]:
        """What `await` does on a queue or an event."""
        if self.position == OPEN:
            self.stream.signal()
        yield from checkpoint()
        if not self.poll():
            yield from self.wait().__await__()
        if self.failures:
            self.raise_error(wait_began)


class DriverCall(NamedTuple):
    """One driver call. It and all that it refers to are kept alive until the call has finished."""

    issue: Callable[[], object]
    claims: Claims
    hold: object = None
    results: Results = Results()
    writes_nothing: bool = False
    """If so, its claims only fix an order."""


class TrackedStream:
    """It has a stream of the pool to itself, until it is dropped and its work has finished."""

    def __init__(self, streams: StreamPool, priority: int = 0) -> None:
        self.stream = stream = streams.take(priority)
        self.engine, self._streams, self._owner = stream.engine, streams, object()
        self._suspects: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.last = Batch()
        self.last.stream, self.last.position, self.last.finished = stream, 0, True

    def __del__(self) -> None:
        if "stream" in vars(self):
            self._streams.give_back(self.stream)

    def __await__(self) -> Generator[Any, None, None]:
        return self.last.result(clock())

    def end(self) -> Batch:
        """The batch that ends with all the work so far."""
        batch = self.last
        if batch.position == OPEN:
            self.stream.signal()
        else:
            self.engine.check()
        return batch

    def oldest(self) -> Batch:
        """End the open batch, and give the first that is unfinished, or else the last."""
        batch = self.end()
        while (previous := batch.previous) and not previous.poll():
            batch = previous
        return batch

    def _open(self) -> Batch:
        """The batch that the next signal will end."""
        return self.last if self.stream.open_batch else self._new_batch()

    def _new_batch(self) -> Batch:
        last, stream = self.last, self.stream
        batch = self.last = stream.open_batch = Batch()
        batch.stream = stream
        batch.held = [self]
        stream.in_flight[batch] = True
        if not last.finished or last.failures:
            batch.continue_from(last)
        return batch

    def claims(self, reads: Sequence[Buffer], writes: Sequence[Buffer] = ()) -> Claims:
        return claims_on(reads, writes, self._owner, self.stream)

    def submit(self, operation: DriverCall) -> None:
        """Queue it after the work that conflicts with its claims."""
        stream = self.stream
        with stream.lock:
            position = stream.accepted + 1
            for claim in operation.claims:
                if not claim.up_to_date:
                    break
                claim.position = position
            else:
                batch = stream.open_batch or self._new_batch()
                if position <= stream.room_until and not batch.may_fail:
                    operation.issue()
                    stream.accepted = position
                    batch.held.append(operation)
                    return
            self._order_and_issue(operation, None)

    def submit_fallible(self, operation: DriverCall, ask: Callable[[], Sequence[Failure]]) -> None:
        """As `submit`. Once it has finished, `ask` says how it failed."""
        with self.stream.lock:
            self._order_and_issue(operation, ask)

    def _order_and_issue(
        self, operation: DriverCall, ask: Callable[[], Sequence[Failure]] | None
    ) -> None:
        claims, results = operation.claims, operation.results
        tainting_runs = self._order(claims, bool(ask))
        written = [buffer for claim, buffer in claims.items() if claim.writing]
        keeps_old_values = any(each not in results.replaced for each in written)
        if tainting_runs and keeps_old_values and not operation.writes_nothing:
            # Junk must not reach memory that will not be marked as holding it.
            self._enqueue_host(lambda step: operation.issue(), claims, tainting_runs, False)
            self.stream.backlog[-1].may_need_loop = False
            deferred = None
        else:
            deferred = self.stream.accept(operation.issue)
        batch, position = self._open(), self.stream.accepted
        batch.held.append(operation)
        if deferred:
            self._suspects.update(buffer.storage for buffer in written)
            batch.expect(ErrorCheck(position, partial(self._deferred_error, deferred)))
        if ask:
            batch.expect(ErrorCheck(position, ask))
        for claim in claims:
            claim.errors = batch
        results.spread_taints(tainting_runs, self._outcome if ask else None)

    def _order(self, claims: Claims, may_fail: bool) -> list[Outcome]:
        """As `order`. It also notes which arrays an error on this stream could have reached."""
        if self.engine.closing:
            self.engine.check()
            raise RuntimeError("this runner is closed")
        if not self.last.may_fail:
            self._suspects.clear()
        inherited: list[ErrorCheck] = []
        tainting_runs = order(claims, self.stream, inherited.append)
        for check in inherited:
            self._expect(check)
        if may_fail or inherited or self._uses_suspect(claims):
            at_risk = (
                claims.items() if inherited else [(c, b) for c, b in claims.items() if c.writing]
            )
            self._suspects.update(buffer.storage for _, buffer in at_risk)
        return tainting_runs

    def _uses_suspect(self, claims: Claims) -> bool:
        return any(b.storage in self._suspects for claim, b in claims.items() if not claim.writing)

    def call(self, issue: Callable[[], object], claims: Claims, hold: object = None) -> None:
        """Submit one driver call that cannot fail."""
        self.submit(DriverCall(issue, claims, hold))

    def touch(self, reads: Sequence[Buffer], writes: Sequence[Buffer] = ()) -> None:
        """Take a place in the order of work on these arrays, without doing anything to them."""
        self.submit(DriverCall(lambda: None, self.claims(reads, writes), writes_nothing=True))

    def submit_host(
        self,
        work: Callable[[HostStep], None],
        claims: Claims,
        results: Results = Results(),  # noqa: B008
        needs_results: bool = False,
    ) -> None:
        """Run `work` as a host step. If it `needs_results` of earlier work, it waits for that work
        to finish. It is skipped if what it reads comes from work that has failed."""
        with self.engine.lock:
            tainting_runs = self._order(claims, False)
            self._enqueue_host(work, claims, tainting_runs, needs_results)
            self._suspects.update(b.storage for claim, b in claims.items() if claim.writing)
            results.spread_taints(tainting_runs, self._outcome)
            self.end()

    def _enqueue_host(
        self,
        work: Callable[[HostStep], object],
        claims: Claims,
        tainting_runs: Sequence[Outcome],
        needs_results: bool,
    ) -> None:
        engine, failures = self.engine, list[Failure]()
        at_risk = needs_results and self._uses_suspect(claims)

        def run(step: HostStep) -> None:
            if needs_results or any(outcome.pending for outcome in tainting_runs):
                before.block()
            tainted = any(outcome.failure for outcome in tainting_runs)
            if not (tainted or (at_risk and before.errors(queued_at))):
                work(step)

        step = HostStep(self.stream, Caller(), run, lambda e: failures.append(engine.failure(e)))
        self._open()
        before, queued_at = self.end(), clock()
        step.enqueue()
        batch, position = self._open(), self.stream.accepted
        batch.held.append(claims)
        batch.host_steps = [step]
        for claim in claims:
            claim.position, claim.errors = position, batch
        batch.expect(ErrorCheck(position, failures.copy))

    def follow(self, other: Batch) -> None:
        """Order later work after a batch of another stream, and inherit its errors."""
        with self.stream.lock:
            self.stream.follow(other.stream, other.position)
            self._open()
            if check := other.error_check(other.position, self.stream.accepted + 1):
                self._expect(check)

    def follow_foreign(self, number: int | None, hold: object = None) -> None:
        """Order later work after what another library's stream, numbered as in DLPack, has now."""
        device, native = self.engine.device, self.stream.native
        foreign = device.foreign_stream(number)

        def issue() -> None:
            with closing(device.event(False)) as event:
                foreign.record(event)
                native.wait(event)

        self.call(issue, {}, hold)

    def fence(self, timer: bool = False) -> tuple[Batch, Fence | None]:
        """As `end`, with a native event there unless there is nothing to wait for."""
        with self.stream.lock:
            if not timer and self.last.poll():
                return self.end(), None
            if timer:
                self._open()
            return self.last, self.stream.fence(timer)

    def _expect(self, check: ErrorCheck) -> None:
        self._open().expect(check)

    def _deferred_error(self, step: DeferredStep) -> list[Failure]:
        return [self.engine.failure(step.error)] if step.error else []

    def _outcome(self) -> Outcome:
        """That of the step that was just accepted."""
        batch = self._open()
        batch.outcomes = [*batch.outcomes, (self.stream.accepted, outcome := Outcome(batch))]
        return outcome
