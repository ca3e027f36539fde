"""Gathering concurrent callers into runs of a plan."""

from __future__ import annotations

import contextvars
import math
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import anyio

from runtime import Busy
from runtime.lowlevel import checkpoint, concurrency
from scheduler.execution.admission import Admission
from scheduler.execution.ports import describe
from scheduler.serving.rows import Rows, Values

_MOST_RUNNING = 2  # batches; the host gathers one while the device works on the other


class BatchStatistics(NamedTuple):
    calls: int
    """Calls so far whose inputs were accepted."""
    runs: int
    """Runs so far, with those of the parts of batches that failed."""
    waiting: int
    """Callers whose batch has not started."""


class _Batch:
    """Each caller is known by the `id` of its row."""

    def __init__(self, kind: Hashable, due: bool) -> None:
        self.kind = kind
        self.rows: dict[int, Values] = {}
        """Of the callers who have not given up, in order of arrival."""
        self.outputs: dict[int, Values] = {}
        self.errors: dict[int, Exception] = {}
        self.settled = concurrency.Signal()
        """A caller that then has neither outputs nor an error is refused."""
        self.due = due
        """Whether `max_delay` has passed."""
        self.started = self.answered = False
        self.scope = anyio.CancelScope()
        """Around its run."""
        self.timer: anyio.CancelScope | None = None


class _Lane:
    """The callers on one event loop. Only its thread changes this, so there is no lock.

    A batch is queued, then given a task of its own, and then started by that task. It takes callers
    until it is full or starts. It belongs to none of them, so that any may be cancelled.
    """

    def __init__(self, rows: Rows, admission: Admission, most_rows: int, max_delay: float) -> None:
        self._rows, self._admission = rows, admission
        self._most_rows, self._max_delay = most_rows, max_delay
        self._max_waiting = admission.max_waiting
        self._most_running = min(_MOST_RUNNING, admission.capacity)
        self._open: dict[Hashable, _Batch] = {}
        self._queued: dict[_Batch, None] = {}
        self._dispatched: set[_Batch] = set()
        self._running = 0  # the dispatched batches, and any caller that is running alone
        self.waiting = 0
        self.idle = not max_delay
        """Whether a caller should run at once, alone."""

    async def run_alone(self, row: Values) -> Values:
        self._running, self.idle = 1, False
        try:
            return (await self._rows.run([row]))[0]
        finally:
            self._running -= 1
            self._dispatch()

    def join(self, kind: Hashable, row: Values) -> _Batch:
        batch = self._open.get(kind)
        if self.waiting >= self._max_waiting:
            self._check_room(batch)
        batch = batch or self._new_batch(kind)
        batch.rows[id(row)] = row
        self.waiting += 1
        if len(batch.rows) == self._most_rows:
            del self._open[kind]
            self._dispatch()
        return batch

    def _check_room(self, batch: _Batch | None) -> None:
        """As with a plan, a caller is in line only if the device is busy with others."""
        self._admission.check_open()
        starting = sum(len(each.rows) for each in self._dispatched if not each.started)
        running = self._running - sum(each.answered for each in self._dispatched)
        is_busy = running and batch not in self._dispatched
        if is_busy and self.waiting - starting >= (limit := self._max_waiting):
            raise Busy(f"the callers waiting for a batch are at the limit of max_waiting={limit}")

    def _new_batch(self, kind: Hashable) -> _Batch:
        self._admission.check_open()
        self._open[kind] = batch = _Batch(kind, not self._max_delay)
        self._queued[batch] = self._admission.closing.listeners[batch.settled.set] = None
        if self._max_delay:
            batch.timer = anyio.CancelScope()
            wait = partial(self._wait_until_due, batch.timer, anyio.current_time())
            concurrency.start_detached(wait, contextvars.Context(), partial(self._make_due, batch))
        self._dispatch()
        return batch

    async def _wait_until_due(self, timer: anyio.CancelScope, opened: float) -> None:
        with timer:
            await anyio.sleep_until(opened + self._max_delay)

    def _make_due(self, batch: _Batch) -> None:
        batch.due = True
        self._dispatch()

    def _is_ready(self, batch: _Batch) -> bool:
        """One that is not full goes on gathering while the device is busy, unless others are
        waiting behind it."""
        closed = self._open.get(batch.kind) is not batch
        return closed or (batch.due and (not self._running or len(self._queued) > 1))

    def _dispatch(self) -> None:
        while self._running < self._most_running:
            if not (batch := next(filter(self._is_ready, self._queued), None)):
                break
            del self._queued[batch]
            self._dispatched.add(batch)
            self._running += 1
            # With an empty context, its tasks see no caller's context variables.
            serve = partial(self._serve, batch)
            concurrency.start_detached(serve, contextvars.Context(), partial(self._end, batch))
        self.idle = not (self._running or self._max_delay)

    def _close(self, batch: _Batch) -> None:
        """Let nobody else join it."""
        if batch.started:
            return
        batch.started = True
        self.waiting -= len(batch.rows)
        del self._admission.closing.listeners[batch.settled.set]
        if self._open.get(batch.kind) is batch:
            del self._open[batch.kind]
        if batch.timer:
            batch.timer.cancel()

    async def _serve(self, batch: _Batch) -> None:
        self._close(batch)
        with batch.scope:
            await self._answer(batch, list(batch.rows))
        batch.answered = True
        batch.settled.set()
        if len(batch.rows) > 1:
            # These callers may be about to return. If the lane were idle, the first would run
            # alone and keep the rest waiting.
            await checkpoint()
        self._end(batch)

    async def _answer(self, batch: _Batch, callers: list[int]) -> None:
        """Run these callers' rows. If that fails, run each half, to find whose error it is."""
        if not (callers := list(filter(batch.rows.__contains__, callers))):
            return
        try:
            outputs = await self._rows.run(list(map(batch.rows.__getitem__, callers)))
            batch.outputs.update(zip(callers, outputs, strict=True))
            return
        except Exception as error:
            if len(callers) == 1:
                batch.errors[callers[0]] = error
                return
        await self._answer(batch, callers[: len(callers) // 2])
        await self._answer(batch, callers[len(callers) // 2 :])

    def _end(self, batch: _Batch) -> None:
        if batch in self._dispatched:
            self._close(batch)
            batch.settled.set()  # if somebody has cancelled its task, nothing else will
            self._dispatched.remove(batch)
            self._running -= 1
            self._dispatch()

    def withdraw(self, batch: _Batch, row: Values) -> None:
        del batch.rows[id(row)]
        self.waiting -= not batch.started
        if batch.rows:
            return
        if batch.started:
            batch.scope.cancel()
        elif batch in self._queued:
            del self._queued[batch]
            self._close(batch)


class Batcher:
    """Made by `Plan.batched`. Call it with one row of each input that leads with the size."""

    def __init__(self, rows: Rows, admission: Admission, most_rows: int, max_delay: float) -> None:
        if not isinstance(max_delay, int | float) or not 0 <= max_delay < math.inf:
            raise ValueError(f"max_delay is a finite number of seconds, not {max_delay!r}")
        self._rows, self._admission, self._calls = rows, admission, 0
        self._new_lane = partial(_Lane, rows, admission, most_rows, max_delay)
        self._lanes: weakref.WeakKeyDictionary[Any, _Lane] = weakref.WeakKeyDictionary()

    async def __call__(self, /, **row: object) -> dict[str, Any]:
        """Give this row's outputs by name, or raise its own error."""
        try:
            kind: Hashable = (*row, *map(describe, row.values()))
        except AttributeError:
            kind = None
        if kind not in self._rows.known:
            kind = await self._rows.admit(row)
        try:
            lane = self._lanes[concurrency.running_event_loop()]
        except KeyError:
            lane = self._lanes[concurrency.running_event_loop()] = self._new_lane()
        self._calls += 1
        if lane.idle:
            return await lane.run_alone(row)
        batch = lane.join(kind, row)
        try:
            await batch.settled.wait()
        except BaseException:
            lane.withdraw(batch, row)
            raise
        if (outputs := batch.outputs.get(id(row))) is not None:
            return outputs
        lane.withdraw(batch, row)
        if id(row) not in batch.errors:
            self._admission.check_open()
            raise RuntimeError("the task that was running this batch was cancelled")
        raise batch.errors.pop(id(row))

    def statistics(self) -> BatchStatistics:
        """Never blocks."""
        waiting = sum(lane.waiting for lane in list(self._lanes.values()))
        return BatchStatistics(self._calls, self._rows.runs, waiting)
