"""Waiting for a device without blocking the event loop or burning a core.

A GPU reports its progress by writing words of pinned memory, so somebody must look at them. There
is no background task: on each event loop one of the waiting tasks, the leader, polls for all, and
names a successor when it leaves. It spins only around the time at which some work is expected to
end, and otherwise sleeps. The host's streams report their own progress, and need no polling.
"""

from __future__ import annotations

import ctypes
import os
import time
import weakref
from collections.abc import Callable
from typing import Protocol

import anyio

from runtime.concurrency.wakeups import Condition, Waker, checkpoint, is_stopped, running_event_loop
from runtime.concurrency.workers import workers

# In seconds.
FIRST_SPIN = 40e-6  # work this short is done before a sleep could begin
LONGEST_SLEEP = 2.5e-3
_SPIN = 250e-6  # how long to spin on either side of the expected end
_SHORTEST_SLEEP = 50e-6

_libc = ctypes.PyDLL(None, use_errno=True)  # these calls never block, so they keep the GIL
_let_others_run = ctypes.CDLL(None).sched_yield  # without the GIL; `time.sleep(0)` takes over 50 us


def sleep_for(age: float, expected: float) -> float:
    """How long a poller may sleep, for work that has been pending for `age` seconds."""
    early = expected - age
    if early > _SPIN + _SHORTEST_SLEEP:
        # The estimate may come from longer work, so the first sleeps are short.
        return min(early - _SPIN, 2 * (age + _SHORTEST_SLEEP), LONGEST_SLEEP)
    if early < -_SPIN:
        return min(max(-early / 8, _SHORTEST_SLEEP), LONGEST_SLEEP)
    return 0


class Polled(Protocol):
    """What a poller needs of an engine."""

    polled: bool
    progressed: Condition

    def check(self) -> None: ...
    def probe(self) -> None: ...
    def sweep(self) -> float: ...


class _Alarm:
    """A timerfd: event loops round their own timers to a millisecond, or to nothing."""

    def __init__(self) -> None:
        self._fd = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "cannot create a timer")
        weakref.finalize(self, os.close, self._fd)
        self.rung = self._sleeping = False

    def _set(self, nanoseconds: int) -> None:
        _libc.timerfd_settime(self._fd, 0, (ctypes.c_long * 4)(0, 0, 0, nanoseconds), None)

    async def sleep(self, seconds: float) -> None:
        """Return at once if it has rung since `rung` was cleared."""
        self._set(int(seconds * 1e9))
        self._sleeping = True
        try:
            await (checkpoint() if self.rung else anyio.wait_readable(self._fd))
        finally:
            self._sleeping = False

    def ring(self) -> None:
        self.rung = True
        if self._sleeping:
            self._sleeping = False
            self._set(1)


class _Waiters:
    """The waiting tasks of one event loop. Each has the waker of its latest sleep."""

    def __init__(self, alarm: _Alarm) -> None:
        self.alarm = alarm
        self.wakers: dict[object, Waker | None] = {}
        self.leader: object = None


class Poller:
    def __init__(self, engine: Polled) -> None:
        self._engine = engine
        self._waiters: dict[object, _Waiters] = {}
        self._waiting_since: dict[object, tuple[object, float]] = {}
        self._spare_alarms: list[_Alarm] = []
        self._next_probe = 0.0

    def ring(self) -> None:
        """Have the sleeping leaders look again, because the device has been given more work."""
        for waiters in list(self._waiters.values()):
            waiters.alarm.ring()

    def block(self, holds: Callable[[], object]) -> None:
        """Block this thread until `holds`. Raises if the device faults or its runner closes."""
        engine, start = self._engine, time.perf_counter()
        while engine.polled and time.perf_counter() < start + FIRST_SPIN:
            if holds():
                return
            _let_others_run()
        while not holds():
            engine.probe()
            time.sleep(0)  # lets other threads have the GIL, and the engine's lock
            rest = sleep_for(time.perf_counter() - start, 0) if engine.polled else LONGEST_SLEEP
            if rest:
                engine.progressed.block(holds, rest)

    async def until(
        self, holds: Callable[[], object], changed: Condition, began: float = 0
    ) -> None:
        """Return once `holds`, which only the device's progress can bring about.

        Whoever makes it true notifies `changed`. Raises if the device faults. A caller that waits
        in several calls says when it `began`.
        """
        if (event_loop := running_event_loop()) is None:
            return self.block(holds)
        self._waiting_since[wait := object()] = event_loop, began or time.monotonic()
        try:
            await (
                self._poll(event_loop, holds, changed)
                if self._engine.polled
                else changed.until(holds)
            )
        finally:
            del self._waiting_since[wait]
        return None

    def longest_wait(self) -> float:
        """The seconds for which some task has been waiting, on an event loop that is running."""
        waits = list(self._waiting_since.values())
        return max((time.monotonic() - at for loop, at in waits if not is_stopped(loop)), default=0)

    async def _poll(
        self, event_loop: object, holds: Callable[[], object], changed: Condition
    ) -> None:
        if (waiters := self._waiters.get(event_loop)) is None:
            waiters = self._waiters[event_loop] = _Waiters(self._take_alarm())
        waiters.wakers[ticket := object()] = None
        waiters.leader = waiters.leader or ticket
        waiters.alarm.ring()
        try:
            while not holds():
                if waiters.leader is ticket:
                    await self._lead(waiters.alarm, holds, changed)
                else:
                    waiters.wakers[ticket] = waker = Waker()
                    await changed.sleep(waker, holds)
        finally:
            # This runs on cancellation too, and never awaits, so the others always have a leader.
            del waiters.wakers[ticket]
            if not waiters.wakers:
                self._spare_alarms.append(self._waiters.pop(event_loop).alarm)
            elif waiters.leader is ticket:
                waiters.leader = next(reversed(waiters.wakers))
                if successor := waiters.wakers[waiters.leader]:
                    successor.wake()

    def _take_alarm(self) -> _Alarm:
        try:
            return self._spare_alarms.pop()
        except IndexError:
            return _Alarm()

    async def _lead(self, alarm: _Alarm, holds: Callable[[], object], changed: Condition) -> None:
        engine = self._engine
        changed.listeners[alarm.ring] = None
        try:
            while True:
                alarm.rung = False
                rest = engine.sweep()
                if holds():
                    return
                engine.check()
                if (now := time.perf_counter()) > self._next_probe:  # a fault writes no word
                    self._next_probe = now + _SPIN
                    engine.probe()
                if workers.busy:  # spinning would starve them of the GIL
                    rest = max(rest, _SHORTEST_SLEEP)
                await (alarm.sleep(rest) if rest else checkpoint())
        finally:
            del changed.listeners[alarm.ring]
