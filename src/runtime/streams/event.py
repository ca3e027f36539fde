"""Events: awaitable points in a queue."""

from __future__ import annotations

import time
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

from runtime.backends.interface import Event, Stream
from runtime.streams.completion import Pace, Point
from runtime.streams.failure import Failure, clock

if TYPE_CHECKING:
    from runtime.streams.ordered_stream import Timeline


class RunQueueEvent(Point):
    """The point that a queue had reached when `record` was called, and no other."""

    __slots__ = ("_failures", "_held", "_native", "_queue", "_recorded_at", "timer")

    def __init__(self, queue: Timeline, position: int, timer: bool = False) -> None:
        Point.__init__(self, queue._pace, position)
        self.timer = timer
        self._queue = queue
        self._native: Event | None = None
        self._held: Sequence[object] = ()
        self._failures: Sequence[tuple[int, Failure]] = ()
        self._recorded_at = next(clock)

    def __await__(self) -> Generator[Any, None, None]:
        yield from self._queue._engine.wait([self]).__await__()
        if error := self.take_error():
            raise error

    @property
    def done(self) -> bool:
        """Whether the point has been reached. Never blocks."""
        return self._poll()

    @property
    def failed(self) -> bool:
        """Whether the point has been reached, and awaiting it would raise."""
        return self._poll() and any(each.reaches(self._recorded_at) for _, each in self._failures)

    def wait(self) -> None:
        """Block this thread until the point is reached. In async code, await the event."""
        if native := self._force():
            with self._queue._engine.device:
                native.wait()
        if error := self.take_error():
            raise error

    async def elapsed_ns(self, start: RunQueueEvent) -> int:
        """Wait for both timer events, and give the time from `start` to this one."""
        if not (self.timer and start.timer):
            raise ValueError("elapsed_ns needs two events from record(timer=True)")
        engine = self._queue._engine
        if start._queue._engine is not engine:
            raise ValueError("elapsed_ns needs two events of one runner")
        await start
        await self
        engine.check()
        assert self._native and start._native
        with engine.device:
            return self._native.elapsed_ns(start._native)

    def take_error(self) -> BaseException | None:
        """After a wait: the first error of the work before this point, which is then spent."""
        self._poll()
        failures = [each for _, each in self._failures if each.reaches(self._recorded_at)]
        for failure in failures:
            failure.spend()
        return failures[0].error if failures else None

    def _poll(self) -> bool:
        queue = self._queue
        if self._position <= queue._finished:
            return True
        if not self._reached():
            return False
        queue._retire(self._position)
        return True

    def _reached(self) -> bool:
        engine = self._queue._engine
        if engine.broken or engine.device.fault:
            engine.check()
        if self._started is None:
            engine.probe()
            self._queue._keep_draining()
            return False
        assert self._native
        with engine.device:
            return self._native.done()

    def _record(self, stream: Stream) -> None:
        self._native = self._queue._engine.event(self.timer)
        stream.record(self._native)
        self._start(stream)

    def _start(self, stream: Stream) -> None:
        assert self._native
        self._started = time.perf_counter()
        if not self._queue._engine.gpu:
            self._native.watch(self._alert)
        elif self._watchers:
            self._alert()

    def _force(self) -> Event | None:
        """Hand the record to the device now, blocking if need be. None if it is already done."""
        if self._poll():
            return None
        self._queue._force(self._position)
        return self._native

    def __del__(self) -> None:
        # The queue holds an event until it is done, so the native one is free to record again.
        if self._native:
            self._queue._engine.spare_events[self.timer].append(self._native)


class Milestone(RunQueueEvent):
    """A point inside work that is already queued: a native event that this work records itself."""

    __slots__ = ()

    def __init__(self, queue: Timeline, native: Event) -> None:
        super().__init__(queue, queue._accepted + 1)
        self._pace = Pace()
        self._native = native
        queue.enqueue(self._start)

    def _poll(self) -> bool:
        return self._position <= self._queue._finished or self._reached()

    def __del__(self) -> None:
        pass
