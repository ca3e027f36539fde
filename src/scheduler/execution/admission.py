"""Lending a plan's instances to callers, in order of arrival."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from runtime import Busy, DeviceError
from runtime.lowlevel import Caller, Condition, Resources
from scheduler.execution.instance import Instance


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


class _Ticket:
    """A caller's place in line. An answer with no instance means that it must ask again."""

    def __init__(self) -> None:
        self.caller, self.changed, self.answered = Caller(), Condition(), False
        self.instance: Instance | None = None

    def is_answered(self) -> bool:
        return self.answered


class Admission:
    """An instance that comes back goes straight to the first caller in line.

    If the order of runs can be seen (`in_turn`), only one caller at a time is between taking an
    instance and queueing its run, so that a slow upload is not overtaken.
    """

    def __init__(
        self, resources: Resources, instances: Sequence[Instance], max_waiting: int, in_turn: bool
    ) -> None:
        self._engine, self._max_waiting, self._in_turn = resources.engine, max_waiting, in_turn
        self.capacity = self._owned = len(instances)
        self.free = list(instances)
        self.ready = [] if in_turn else self.free
        """Instances that a caller may simply pop. It stays empty when callers must `take` one."""
        self._starter: _Ticket | None = None
        self.abandoned = self.failed = self.completed = 0
        self.lock = threading.RLock()
        """It guards the line, and each run's cancellation. No other lock is taken under it."""
        self._line: OrderedDict[_Ticket, None] = OrderedDict()
        self._closed = self.has_waiters = False
        self._returned = Condition()
        resources.engine.dependents.add(self)

    def check_open(self) -> None:
        self._engine.check()
        if self._closed:
            raise RuntimeError("this plan is closed")

    def take_now(self) -> Instance | None:
        """An instance, unless the caller would have to wait."""
        self.check_open()
        with self.lock:
            if self._line or not self._may_lend():
                return None
            return self._lend(_Ticket())

    async def take(self) -> Instance:
        """Wait in line for an instance."""
        if self._is_full():
            self._engine.poll()
            if self._is_full():
                raise Busy(
                    f"all {self.capacity} instances of the plan are in use, and the callers "
                    f"in line are at the limit of max_waiting={self._max_waiting}"
                )
        while True:
            with self.lock:
                self.check_open()
                self._line[ticket := _Ticket()], self.has_waiters = None, True
                self._serve()
            try:
                await self._engine.poller.until(ticket.is_answered, ticket.changed)
                self.check_open()
            except BaseException:
                with self.lock:
                    self._line.pop(ticket, None)
                if ticket.instance:
                    self.end_turn(ticket.instance)
                    self.give_back(ticket.instance)
                raise
            if ticket.instance:
                return ticket.instance

    def end_turn(self, instance: Instance) -> None:
        """The caller that has this instance has queued its run, or given up."""
        if (starter := self._starter) and starter.instance is instance:
            self._starter = None
            if self.has_waiters:
                self.wake_waiters()

    def give_back(self, instance: Instance) -> None:
        self.free.append(instance)
        self.wake_waiters()

    def wake_waiters(self) -> None:
        """Call it after adding to `free`, unless `has_waiters` is then False."""
        with self.lock:
            self._serve()
        self._returned.notify()

    def _is_full(self) -> bool:
        return len(self._line) - len(self.free) >= self._max_waiting

    def _may_lend(self) -> bool:
        return bool(self.free) and (self._starter is None or self._starter.caller.is_stopped)

    def _lend(self, ticket: _Ticket) -> Instance | None:
        with suppress(IndexError):  # a caller in another thread may have popped the last
            ticket.instance = self.free.pop()
            self._starter = ticket if self._in_turn else None
        return ticket.instance

    def _serve(self) -> None:
        line = self._line
        while line and (self._closed or self._may_lend()):
            ticket = next(iter(line))
            # A caller whose event loop has stopped loses its place, or it would hold up the rest.
            if not (self._closed or ticket.caller.is_stopped or self._lend(ticket)):
                break
            del line[ticket]
            ticket.answered = True
            ticket.changed.notify()
        self.has_waiters = bool(line) or self._closed

    def disconnect(self) -> None:
        """Refuse all callers from now on, and those in line."""
        self.ready, self._closed, self.has_waiters = [], True, True
        if not self._engine.orphaned:
            with self.lock:
                self._serve()

    async def close(self, wait: bool) -> list[Instance]:
        """Refuse all callers, and hand over the instances once their runs have ended."""
        self.disconnect()
        try:
            if not wait:
                self._cancel_runs()
            if not self._engine.broken:
                self._engine.poll()
                await self._engine.poller.until(self._all_returned, self._returned)
        except DeviceError:
            pass
        finally:
            self._cancel_runs()
        with self.lock:
            instances, self._owned = self.free[:], 0
            self.free.clear()
        return instances

    def _all_returned(self) -> bool:
        return len(self.free) >= self._owned

    def _cancel_runs(self) -> None:
        for run in self._engine.work_of(self):
            run.cancel(cut_short=True)

    def statistics(self) -> Statistics:
        engine = self._engine
        if not engine.broken:
            with suppress(DeviceError):
                engine.poll()
                engine.probe()
        running = len(engine.work_of(self))
        lost = running if engine.device.fault else 0
        ended = self.abandoned, self.failed + lost, self.completed
        return Statistics(running - lost, len(self._line), *ended, self.capacity)
