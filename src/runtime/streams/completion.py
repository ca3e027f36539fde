"""Waking tasks when the device reaches a point.

Host streams push their completion. GPU events are polled, because a query is cheap, never blocks
and reports faults, and a driver callback does none of these. There is no background task: one of
the waiting tasks polls for all, and names a successor when it leaves.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter

import anyio

from runtime.backends.interface import Device
from runtime.concurrency.wakeups import Waker, checkpoint
from runtime.concurrency.workers import workers

_FIRST_SPIN = 40e-6  # work this short is done before a sleep could begin
_SPIN = 250e-6  # how long to spin on either side of the expected end
_SHORTEST_SLEEP = 50e-6
_LONGEST_SLEEP = 2.5e-3

_libc = ctypes.PyDLL(None, use_errno=True)  # these calls never block, so they keep the GIL


class Pace:
    """A line of points that are reached in order, and how long the last one took."""

    __slots__ = ("seconds",)

    def __init__(self) -> None:
        self.seconds = 0.0


class Point:
    """Something on the device that a task can wait for."""

    __slots__ = ("_pace", "_pending_for", "_position", "_started", "_watchers")

    def __init__(self, pace: Pace, position: int) -> None:
        self._pace = pace
        self._position = position
        self._started: float | None = None  # None until it is handed to the device
        self._pending_for = 0.0
        self._watchers: list[Callable[[], None]] = []

    def _poll(self) -> bool:
        raise NotImplementedError

    def _alert(self) -> None:
        """Tell the waiting tasks to look again."""
        for watcher in self._watchers[:]:
            watcher()

    def _rest(self, now: float) -> float:
        """Note that it is still pending, and say how long a poller may sleep."""
        if self._started is None:
            return _LONGEST_SLEEP
        age = self._pending_for = now - self._started
        early = self._pace.seconds - age
        if age < _FIRST_SPIN:
            return 0
        if early > _SPIN + _SHORTEST_SLEEP:
            return early - _SPIN
        if early < -_SPIN:
            return max(-early / 8, _SHORTEST_SLEEP)
        return _SHORTEST_SLEEP if workers.busy else 0  # spinning would starve them of the GIL


class Flag(Point):
    """A point that the host reaches, for a task that waits for either it or the device."""

    __slots__ = ("is_set",)

    def __init__(self) -> None:
        super().__init__(Pace(), 0)
        self.is_set = False

    def set(self) -> None:
        self.is_set = True
        self._alert()

    def _poll(self) -> bool:
        return self.is_set


class _Alarm:
    """A timerfd: event loops round their own timers to a millisecond, or to nothing."""

    def __init__(self) -> None:
        self._fd = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "cannot create a timer")
        weakref.finalize(self, os.close, self._fd)
        self._sleeping = False

    def _set(self, nanoseconds: int) -> None:
        _libc.timerfd_settime(self._fd, 0, (ctypes.c_long * 4)(0, 0, 0, nanoseconds), None)

    async def sleep(self, seconds: float) -> None:
        self._set(int(seconds * 1e9))
        self._sleeping = True
        try:
            await anyio.wait_readable(self._fd)
        finally:
            self._sleeping = False

    def ring(self) -> None:
        if self._sleeping:
            self._sleeping = False
            self._set(1)


class _Waiter:
    __slots__ = ("reached", "waker")

    def __init__(self) -> None:
        self.reached = False
        self.waker: Waker | None = None


class Poller(threading.local):
    """Polls for the tasks of one thread's event loop."""

    def __init__(self) -> None:
        self._lines: dict[Pace, dict[Point, set[_Waiter]]] = {}
        self._waiters: dict[_Waiter, None] = {}
        self._leader: _Waiter | None = None
        self._alarm = _Alarm()

    async def wait(self, points: Sequence[Point]) -> None:
        """Return once any of the points is reached."""
        await checkpoint()
        for point in points:
            if point._poll():
                point._pace.seconds = 0
                return
        waiter, alarm, lines = _Waiter(), self._alarm, self._lines
        self._waiters[waiter] = None
        for point in points:
            lines.setdefault(point._pace, {}).setdefault(point, set()).add(waiter)
            point._watchers.append(alarm.ring)
        alarm.ring()
        try:
            while not waiter.reached:
                if self._leader is None:
                    self._leader = waiter
                if self._leader is not waiter:
                    waiter.waker = Waker()
                    await waiter.waker.sleep()
                    continue
                rest = self._sweep()
                if not waiter.reached:
                    await (alarm.sleep(rest) if rest else checkpoint())
        finally:
            self._leave(waiter, points)

    def _sweep(self) -> float:
        """Query each line as far as its oldest pending point; say how long to sleep."""
        rest = _LONGEST_SLEEP
        for line in self._lines.values():
            for point in sorted(line, key=_position):
                now = time.perf_counter()
                try:
                    if not point._poll():
                        rest = min(rest, point._rest(now))
                        break
                except Exception:
                    pass  # each waiter meets the error for itself, on its own runner
                # A lower bound: an estimate that included our own sleep would never shrink.
                point._pace.seconds = point._pending_for
                for waiter in line[point]:
                    waiter.reached = True
                    if waiter.waker:
                        waiter.waker.wake()
                    rest = 0
        return rest

    def _leave(self, waiter: _Waiter, points: Sequence[Point]) -> None:
        del self._waiters[waiter]
        for point in points:
            point._watchers.remove(self._alarm.ring)
            line = self._lines[point._pace]
            line[point].remove(waiter)
            if not line[point]:
                del line[point]
                if not line:
                    del self._lines[point._pace]
        if self._leader is waiter:
            self._leader = next(reversed(self._waiters), None)
            if self._leader and self._leader.waker:
                self._leader.waker.wake()


_position = attrgetter("_position")


async def wait_for_push(device: Device, points: Sequence[Point]) -> None:
    """Return once any of the points, which alert their watchers when reached, is reached."""
    try:
        for point in points:
            if point._poll():
                return await checkpoint()
        while not await _alerted(points):
            pass
    finally:
        pass
    return None


async def _alerted(points: Sequence[Point]) -> bool:
    waker = Waker()
    for point in points:
        point._watchers.append(waker.wake)
    try:
        if not any(point._poll() for point in points):
            await waker.sleep()
    finally:
        for point in points:
            point._watchers.remove(waker.wake)
    return any(point._poll() for point in points)
