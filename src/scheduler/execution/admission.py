"""Lending a plan's instances to callers, in order of arrival."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import anyio

from runtime import Busy, DeviceError
from runtime.lowlevel import Resources, concurrency
from scheduler.execution.instance import Instance

_LOOK_EVERY = 0.05  # seconds; an event loop tells nobody when it stops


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
    """A caller's place in line. If it is answered and was lent nothing, it must ask again."""

    def __init__(self, caller: concurrency.Caller) -> None:
        self.caller, self.changed, self.answered = caller, concurrency.Condition(), False

    def is_answered(self) -> bool:
        return self.answered


class Admission:
    """An instance that comes back goes straight to the first caller in line.

    With `keep_order`, for plans with side effects, runs are queued in order of arrival: a caller
    that awaits something before it queues its run, such as an upload, holds up the later ones.
    """

    def __init__(
        self,
        resources: Resources,
        instances: Sequence[Instance],
        max_waiting: int,
        keep_order: bool,
    ) -> None:
        self._engine, self.max_waiting, self._keep_order = resources.engine, max_waiting, keep_order
        self.closing = concurrency.Condition()
        """It is notified when callers begin to be refused."""
        self.capacity = self._owned = len(instances)
        self.free = list(instances)
        self.ready = self.free
        """Instances that a caller may simply pop. It is empty while callers must `take` one."""
        self.turns: dict[Instance, concurrency.Caller] = {}
        """The callers that are holding up later ones, by the instance that each has."""
        self.abandoned = self.failed = self.completed = 0
        self.lock = threading.RLock()
        """It guards the line, and each run's cancellation. No other lock is taken under it."""
        self._line: OrderedDict[_Ticket, None] = OrderedDict()
        self._lent: dict[_Ticket, Instance] = {}  # until the ticket's task wakes and takes it
        self._closed = self.has_waiters = self._many_loops = False
        self._last_loop = 0
        self._returned = concurrency.Condition()
        resources.engine.dependents.add(self)

    def check_open(self) -> None:
        self._engine.check()
        if self._closed:
            raise RuntimeError(f"this {'runner' if self._engine.closing else 'plan'} is closed")

    async def take(self) -> Instance:
        """Wait in line for an instance."""
        if self._is_full():
            self.check_open()
            self._engine.poll()
            if self._is_full():
                raise Busy(
                    f"all {self.capacity} instances of the plan are in use, and the callers "
                    f"in line are at the limit of max_waiting={self.max_waiting}"
                )
        poller, began = self._engine.poller, time.monotonic()
        while True:
            self.check_open()
            with self.lock:
                self._line[ticket := _Ticket(self._caller())], self.has_waiters = None, True
                if self.free or self._closed:
                    self._serve()
            try:
                while self._many_loops and not ticket.answered:
                    with anyio.move_on_after(_LOOK_EVERY):
                        await poller.until(ticket.is_answered, ticket.changed, began)
                    self._take_back_from_stopped_loops()
                await poller.until(ticket.is_answered, ticket.changed, began)
                self.check_open()
            except BaseException:
                with self.lock:
                    self._line.pop(ticket, None)
                    self._take_back(ticket)
                raise
            if instance := self._lent.pop(ticket, None):
                return instance

    def _caller(self) -> concurrency.Caller:
        caller = concurrency.Caller()
        if (event_loop := id(caller.event_loop)) != self._last_loop:
            self._many_loops, self._last_loop = bool(self._last_loop), event_loop
        return caller

    def _take_back(self, ticket: _Ticket) -> None:
        if instance := self._lent.pop(ticket, None):
            self.end_turn(instance)
            self.give_back(instance)

    def _take_back_from_stopped_loops(self) -> None:
        self._engine.poll()  # a run that the host made in its caller waits for that caller to look
        with self.lock:
            for ticket in list(self._lent):
                if ticket.caller.is_stopped:
                    self._take_back(ticket)
            self._serve()

    def begin_turn(self, instance: Instance, caller: concurrency.Caller | None = None) -> None:
        """The caller that has this instance is about to await something."""
        if self._keep_order:
            with self.lock:
                self.turns[instance], self.ready = caller or self._caller(), []
                instance.up_to_date_for = None  # so that it takes the path that ends the turn

    def end_turn(self, instance: Instance) -> None:
        """The caller that has this instance has queued its run, or given up."""
        with self.lock:
            if self.turns.pop(instance, None):
                self._serve()
                self.ready = [] if self.turns or self._closed else self.free

    def give_back(self, instance: Instance) -> None:
        self.free.append(instance)
        self.wake_waiters()

    def wake_waiters(self) -> None:
        """Call it after adding to `free`, unless `has_waiters` is then False."""
        with self.lock:
            self._serve()
        if self._closed:
            self._returned.notify()

    def _is_full(self) -> bool:
        return len(self._line) - len(self.free) >= self.max_waiting

    def _serve(self) -> None:
        line, turns = self._line, self.turns
        # A caller whose event loop has stopped loses its place, or it would hold up the rest.
        while line and (self.free or self._closed):
            if turns and not (self._closed or all(each.is_stopped for each in turns.values())):
                break
            ticket = next(iter(line))
            if not (self._closed or ticket.caller.is_stopped):
                try:
                    self._lent[ticket] = instance = self.free.pop()
                except IndexError:  # a caller in another thread has popped the last
                    break
                if self._keep_order:
                    self.begin_turn(instance, ticket.caller)
            del line[ticket]
            ticket.answered = True
            ticket.changed.notify()
        self.has_waiters = bool(line) or self._closed

    def refuse_work(self) -> None:
        """Refuse all callers from now on, and those in line."""
        self.ready, self._closed, self.has_waiters = [], True, True
        if not self._engine.forked:
            with self.lock:
                self._serve()
            self.closing.notify()

    def disconnect(self) -> None:
        """Drop the instances. Their pinned memory goes once no other thread is using it."""
        self.refuse_work()
        self._owned = 0
        if not self._engine.forked:
            self.free.clear()
            self._returned.notify()

    async def close(self, wait: bool) -> list[Instance]:
        """Refuse all callers, and hand over the instances once their runs have ended."""
        self.refuse_work()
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
