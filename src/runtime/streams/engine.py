"""The state that one open runner's streams share."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from runtime.backends.interface import Device, Event
from runtime.concurrency.jobs import Activity, Job
from runtime.concurrency.wakeups import Condition
from runtime.concurrency.workers import workers
from runtime.errors import DeviceError
from runtime.streams.failure import Failure
from runtime.streams.poller import LONGEST_SLEEP, Poller

log = logging.getLogger("anabranch")
may_log_launches = partial(getattr(log, "_cache", {}).get, logging.DEBUG, True)
"""False only if `log.debug` would do nothing. It is `isEnabledFor` at a quarter of the cost."""


class Closable(Protocol):
    def close(self) -> None: ...


class Dependent(Protocol):
    def refuse_work(self) -> None:
        """Take no more, since the runner has begun to close."""

    def disconnect(self) -> None:
        """Stop touching the device's memory, which is about to go."""


class InFlight(Protocol):
    """Unfinished work, as its engine sees it. `Point` documents the methods."""

    stream: Any

    @property
    def issued(self) -> bool: ...
    def poll(self) -> bool: ...
    def sleep_hint(self, now: float) -> float: ...
    def seal(self) -> None: ...
    def interrupt(self, reason: Exception) -> None: ...
    def block(self) -> None: ...
    async def wait(self) -> None: ...


Result = TypeVar("Result")
Native = TypeVar("Native", bound=Closable)


@dataclass(slots=True)
class Stats:
    """What a runner has done since it opened."""

    launches: int = 0
    """Kernels launched, from queues and plans. A loop's body counts once a run."""
    loads: int = 0
    """Kernels loaded, whether compiled or found in the disk cache."""
    allocations: int = 0
    """Blocks taken from the system rather than the pool."""
    reserved_bytes: int = 0
    """Memory that the pool holds now, in use or idle."""


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_stalls: defaultdict[object, Activity] = defaultdict(Activity)


class DriverHandles:
    """Events and graphs that are released together: when told, when dropped, or with the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._owned: list[Closable] = []

    def own(self, native: Native) -> Native:
        self._owned.append(self._engine.own(native))
        return native

    def close(self) -> None:
        """It blocks."""
        owned, self._owned = self._owned, []
        self._engine.release(owned)

    def __del__(self) -> None:
        engine, owned = self._engine, self._owned
        if owned and not engine.broken and not sys.is_finalizing():
            workers.start(engine.jobs.counted(lambda: engine.release(owned)))


class Engine:
    """An open device: its health, its unfinished work, and the calls that run off the loop."""

    def __init__(self, device: Device) -> None:
        """It blocks."""
        self.device, self.target, self.stats = device, device.target, Stats()
        self.polled = device.target.driver_streams
        self.broken: Exception | None = None
        """Set once the device's memory may no longer be touched: after closing, or a fork."""
        self.closing: Exception | None = None
        """Set once host steps are to be dropped. It is the error that they then report."""
        self.forked = False
        self.dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
        self.lock = threading.RLock()
        """Held wherever order is decided or work is issued, and never across an await."""
        self.jobs = Activity()
        """The calls in worker threads that use the device. Closing waits for them."""
        self.stalls = _stalls[device.info.policy, device.info.id] if self.polled else Activity()
        """The calls that make a driver block every launch on this device, from any runner."""
        self.in_flight: dict[InFlight, object] = {}
        """Unfinished work, which this keeps alive with all that it uses. Each has its owner."""
        self.streams: list[Any] = []
        self.failures: weakref.WeakSet[Failure] = weakref.WeakSet()
        self.progressed = Condition()
        self.poller = Poller(self)
        self.spare_events: tuple[list[Event], list[Event]] = ([], [])
        """Events that are free to record again: plain ones, and timers."""
        self._natives: dict[Closable, None] = {}
        device.connect(self.poll, self.in_flight)
        _engines.add(self)

    def check(self) -> None:
        """Raise if the runner has closed, or its device is known to have faulted."""
        if self.broken:
            raise type(self.broken)(*self.broken.args)
        if fault := self.device.fault:
            raise DeviceError(f"the device has faulted; the first error was: {fault}") from fault

    def probe(self) -> None:
        """As `check`, but it asks the driver, since a fault shows only to someone who asks."""
        with self.lock:  # closing destroys the streams
            self.check()
            busy = (work.stream for work in list(self.in_flight) if work.issued)
            next(busy, self.streams[0]).native.check()

    def failure(self, error: BaseException) -> Failure:
        """A new failure, which is logged if nobody has heard of it when the runner closes."""
        self.failures.add(failure := Failure(error))
        return failure

    def poll(self) -> None:
        """Finish all the work that the device is done with."""
        with self.lock:  # work that is being submitted has no position yet
            unfinished = list(self.in_flight)
        for work in unfinished:
            work.poll()
        self.progressed.notify()

    def sweep(self) -> float:
        """As `poll`, and say how long the poller may then sleep."""
        rest, now = LONGEST_SLEEP, time.perf_counter()
        for work in list(self.in_flight):
            rest = 0 if work.poll() else min(rest, work.sleep_hint(now))
        return rest

    def work_of(self, owner: object) -> list[Any]:
        return [work for work, its in list(self.in_flight.items()) if its is owner]

    def unfinished(self) -> list[InFlight]:
        """All the work submitted so far that the device has not finished, ready to wait for."""
        with self.lock:
            for work in list(self.in_flight):
                work.seal()
        self.poll()
        return list(self.in_flight)

    async def wait_for_all(self, *, issued_only: bool = False) -> None:
        """Wait for all the work submitted so far, unless the device faults first.

        A caller that a host step may be waiting for must wait only for what has been issued.
        """
        with suppress(DeviceError):
            for work in self.unfinished():
                if work.issued or not issued_only:
                    await work.wait()

    def own(self, native: Native) -> Native:
        """Close a stream, event or graph with the runner, unless it is released first."""
        self._natives[native] = None
        return native

    def release(self, natives: Sequence[Closable]) -> None:
        """Close these now. It blocks."""
        with self.lock:  # under which another thread may be querying one
            owned = [native for native in natives if self._natives.pop(native, True) is None]
        for native in owned:
            native.close()

    def offload(self, call: Callable[[], Result], *, stalls: bool = False) -> Job[Result]:
        """Make a blocking call in a worker thread.

        If it `stalls` other threads' launches too, streams hold their work back until it ends.
        """
        with self.lock:
            counted = self.jobs.counted(call)
            if stalls and self.polled:
                counted = self._stalling(counted)
            return Job(counted)

    def _stalling(self, call: Callable[[], Result]) -> Callable[[], Result]:
        counted = self.stalls.counted(call)
        for engine in list(_engines):
            for stream in engine.streams if engine.stalls is self.stalls else ():
                stream.room_until = -1
        return counted

    def stall(self, call: Callable[[], object]) -> None:
        """Make a call that stalls launches in a worker thread. A finaliser may call this."""
        workers.start(self._stalling(call))

    def event(self, timer: bool) -> Event:
        spare = self.spare_events[timer]
        return spare.pop() if spare else self.own(self.device.event(timer))

    def shut_down(self, free_memory: Callable[[], None]) -> None:
        """Drop the host steps, wait for what the device has, and release it all. It blocks."""
        self.closing = RuntimeError("the runner was closed before all of this work had run")
        with self.lock:
            for dependent in list(self.dependents):
                dependent.refuse_work()
        while not self._break_if_idle():
            for work in list(self.in_flight):
                work.interrupt(self.closing)
            with suppress(DeviceError):
                for work in self.unfinished():
                    work.block()
        for work in list(self.in_flight):
            work.interrupt(self.closing)
        self.jobs.ended.block(self.jobs.is_idle)
        self.in_flight.clear()
        for failure in list(self.failures):
            failure.log_unless_heard()

        def release() -> None:
            self.release(list(self._natives)[::-1])
            free_memory()
            self.device.close()

        self._stalling(release)()

    def _break_if_idle(self) -> bool:
        with self.lock:
            if self.device.fault or not self.in_flight:
                self._break(self.device.fault or RuntimeError("this runner is closed"))
            return bool(self.broken)

    def _break(self, error: Exception) -> None:
        self.broken = error
        for dependent in list(self.dependents):
            dependent.disconnect()


def _break_engines_in_child() -> None:
    _stalls.clear()
    for engine in _engines:
        engine.lock, engine.forked = threading.RLock(), True
        engine._break(
            DeviceError(
                "this runner was opened before a fork and belongs to the parent process; "
                "open a runner after forking, or use the 'spawn' start method"
            )
        )


os.register_at_fork(after_in_child=_break_engines_in_child)
