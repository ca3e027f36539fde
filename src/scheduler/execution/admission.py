"""The pool of a plan's instances, and the line of callers that wait for one."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from runtime import Busy, DeviceError
from runtime.lowlevel import Condition, Engine, Flag
from scheduler.execution.run import News, Run

Seat = TypeVar("Seat")


class Statistics(NamedTuple):
    """A plan's runs. Each that has ended is counted once: abandoned, failed or completed."""

    running: int
    """Runs that hold an instance now, abandoned ones included."""
    waiting: int
    """Callers in line now."""
    abandoned: int
    """Runs so far that were cancelled after they had been queued."""
    failed: int
    completed: int
    instances: int


class Admission(Generic[Seat]):
    """Callers are served strictly in order of arrival: only the head of the line takes a seat."""

    def __init__(self, engine: Engine, seats: Sequence[Seat], max_waiting: int) -> None:
        self._engine, self._max_waiting = engine, max_waiting
        self.capacity = len(seats)
        self.idle = list(seats)
        self.running: dict[Run, Seat] = {}
        self._closing = Flag()
        self._line: OrderedDict[Condition, None] = OrderedDict()
        self._emptied = Condition()
        self._totals: Counter[str] = Counter()

    def join(self) -> Condition:
        """Get in line. The caller must `leave` with this ticket."""
        with self._engine.lock:
            if self._closing.is_set or self._engine.broken:
                self.check_open()
            if (self._line or not self.idle) and self._waiting() >= self._max_waiting:
                self._poll()
                if self._waiting() >= self._max_waiting:
                    raise Busy(
                        f"all {self.capacity} instances of the plan are in use, and the callers "
                        f"in line are at the limit of max_waiting={self._max_waiting}"
                    )
            ticket = Condition()
            self._line[ticket] = None
            return ticket

    def may_sit(self, ticket: Condition) -> bool:
        return (len(self._line) == 1 or self._is_head(ticket)) and bool(self.idle)

    async def wait(self, ticket: Condition) -> None:
        """Return when the caller `may_sit`."""
        await ticket.until(lambda: self._closing.is_set or self._is_head(ticket))
        while not self.idle and not self._closing.is_set:
            with self._engine.lock:
                ends = [run.end for run in self.running]
            if ends:
                await self._engine.wait([*ends, self._closing])
            self._engine.check()
        self.check_open()

    def leave(self, ticket: Condition) -> None:
        with self._engine.lock:
            del self._line[ticket]
            if self._line or self._closing.is_set:
                next(iter(self._line), self._emptied).notify()

    def report(self, seat: Seat, run: Run, news: News) -> None:
        self._totals[news] += 1
        if news == "queued":
            self.running[run] = seat
        elif news != "abandoned":
            self.idle.append(self.running.pop(run))

    async def close(self, wait: bool) -> list[Seat]:
        """Refuse those in line, and hand over the seats once their runs have ended."""
        self._closing.set()
        for ticket in list(self._line):
            ticket.notify()
        try:
            if not wait:
                self._cancel_runs()
            await self._emptied.until(lambda: not self._line)
            for run in list(self.running):
                await self._engine.wait([run.end])
        except DeviceError:
            pass
        finally:
            self._cancel_runs()
        seats, self.idle = self.idle, []
        return seats

    def _cancel_runs(self) -> None:
        for run in list(self.running):
            run.cancel()

    def statistics(self) -> Statistics:
        with self._engine.lock:
            with suppress(DeviceError):
                self._poll()
            lost = len(self.running) if self._engine.device.fault else 0
            totals = self._totals
            return Statistics(
                len(self.running) - lost,
                len(self._line),
                totals["abandoned"],
                totals["failed"] + lost,
                totals["completed"],
                self.capacity,
            )

    def _is_head(self, ticket: Condition) -> bool:
        with self._engine.lock:
            return next(iter(self._line)) is ticket

    def _waiting(self) -> int:
        return len(self._line) + len(self.running) - self.capacity

    def _poll(self) -> None:
        for run in list(self.running):
            _ = run.done

    def check_open(self) -> None:
        self._engine.check()
        if self._closing.is_set:
            raise RuntimeError("this plan is closed")
