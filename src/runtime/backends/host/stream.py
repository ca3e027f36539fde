"""Host streams, events and launches. A stream has a thread only while it has work that can run."""

from __future__ import annotations

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from runtime.backends.interface import Event, Launch, Stream
from runtime.concurrency.workers import workers

BRIEF = 50_000
"""A cost, in simple operations, that cannot take long enough to be worth releasing the GIL for."""
CALL = 10_000
"""What a call from Python costs, in simple operations."""
_COST_IN_THE_CALLER = 4.0 * BRIEF  # of a stream's launches between two signals
SECONDS_PER_HELPER = 100e-6
"""The work that is worth a thread: several times what it takes to wake one."""
_LONG = 2e-3  # worth splitting even while other launches keep the cores busy

_ENTRY = (ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
_Cursor = ctypes.c_uint64 * 4
_running: set[int] = set()  # the threads that are inside a launch that is not brief


def updated_estimate(estimate: float, measured: float, amount: float = 1) -> float:
    """The seconds for each of `amount`. Being descheduled once moves that only a little."""
    each = measured / amount
    return each if measured > 10 * _LONG else min(each, 1.5 * estimate)


class HostFunction:
    """A compiled kernel. Its launches are split by how long they are seen to take.

    The function is `int entry(const char* words, unsigned long long* cursor)`, and `grid[0]` counts
    its chunks. With a null cursor one call runs them all. Otherwise any number of threads call it
    with the same four words (0, 0, the number of threads and 0), through which they share out
    the chunks. The call that completes the launch returns 1.

    An operation takes fifty times longer in a scalar loop than in a vectorised one, so cost alone
    cannot say whether waking other threads pays.
    """

    def __init__(self, library: ctypes.CDLL, entry: str, helpers: int) -> None:
        self._call = ctypes.CFUNCTYPE(*_ENTRY)((entry, library))
        self._call_briefly = ctypes.PYFUNCTYPE(*_ENTRY)((entry, library))
        self._helpers = helpers
        self._seconds_per_cost = 1e-10

    def bind(self, launch: Launch) -> Callable[[], object]:
        cost, chunks = launch.cost, launch.grid[0]
        if not self._helpers or chunks == 1 or (cost is not None and cost < BRIEF):
            return self.bind_unsplit(launch)
        # Chunks grow with the square root of the items, which is all that is known of some work.
        return partial(self._run, launch.words, cost or 1e4 * chunks**2, chunks)

    def bind_unsplit(self, launch: Launch) -> Callable[[], object]:
        brief = launch.cost is not None and launch.cost < BRIEF
        return partial(self._call_briefly if brief else self._call, launch.words, None)

    def _run(self, words: bytes, cost: float, chunks: int) -> None:
        seconds, helpers = cost * self._seconds_per_cost, 0
        if seconds > SECONDS_PER_HELPER:
            free = self._helpers - len(_running)
            if seconds > _LONG:
                free = -(-self._helpers // (len(_running) + 1))
            helpers = max(min(free, chunks - 1, int(seconds / SECONDS_PER_HELPER)), 0)
        _running.add(thread := threading.get_ident())
        start = time.perf_counter()
        if helpers:
            self._split(words, helpers)
        else:
            self._call(words, None)
        work = (time.perf_counter() - start) * (helpers + 1)
        _running.remove(thread)
        self._seconds_per_cost = updated_estimate(self._seconds_per_cost, work, cost)

    def _split(self, words: bytes, helpers: int) -> None:
        cursor, finished = _Cursor(0, 0, helpers + 1), threading.Lock()
        finished.acquire()

        def take_part() -> None:
            if self._call(words, cursor):
                finished.release()

        for _ in range(helpers):
            workers.start(take_part)
        take_part()
        finished.acquire()


class _Record:
    """One recording of an event."""

    __slots__ = ("callbacks", "time")

    def __init__(self) -> None:
        self.time: int | None = None
        self.callbacks: deque[Callable[[], object]] = deque()

    def reach(self) -> None:
        self.time = time.perf_counter_ns()
        self._call_back()

    def then(self, callback: Callable[[], object]) -> None:
        self.callbacks.append(callback)
        if self.time is not None:
            self._call_back()

    def _call_back(self) -> None:
        # Two threads may be here at once; the atomic pop gives each callback to one of them.
        while self.callbacks:
            try:
                callback = self.callbacks.popleft()
            except IndexError:
                return
            callback()


class HostEvent(Event):
    def __init__(self, timer: bool) -> None:
        self.timer = timer
        self.renew().reach()

    def renew(self) -> _Record:
        self.record = _Record()
        return self.record

    def done(self) -> bool:
        return self.record.time is not None

    def wait(self) -> None:
        reached = threading.Event()
        self.record.then(reached.set)
        reached.wait()

    def elapsed_ns(self, start: Event) -> int:
        assert isinstance(start, HostEvent) and self.record.time and start.record.time
        return self.record.time - start.record.time

    def watch(self, callback: Callable[[], None]) -> None:
        if self.record.time is None:
            self.record.then(callback)
        else:
            callback()

    def close(self) -> None:
        pass


class HostStream(Stream):
    handle = 0

    progress: list[int]

    def __init__(self, on_progress: Callable[[], None]) -> None:
        self.idle, self.progress, self._on_progress = True, [0], on_progress
        self._work: deque[Callable[[], object] | _Record] = deque()
        self._lock, self._allowance = threading.Lock(), _COST_IN_THE_CALLER

    def push(self, work: Callable[[], object] | _Record) -> None:
        """Queue a call to make, or a record to wait for."""
        with self._lock:
            self._work.append(work)
            idle, self.idle = self.idle, False
        if idle:
            self._resume()

    def _resume(self) -> None:
        workers.start(self._drain)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._work:
                    self.idle = True
                    return
                work = self._work.popleft()
            if not isinstance(work, _Record):
                work()
            elif work.time is None:
                work.then(self._resume)
                return

    def prepare(self, launch: Launch) -> Callable[[], None]:
        call = launch.function.bind(launch)
        if launch.cost is None or launch.cost >= BRIEF:
            return partial(self.push, call)
        return partial(self._start_brief, call, launch.cost + CALL)

    def _start_brief(self, call: Callable[[], object], cost: float) -> None:
        """A few brief launches on an idle stream run in the caller, since a thread is slower."""
        if self.idle and self._allowance > 0:
            self._allowance -= cost
            call()
        else:
            self.push(call)

    def signal(self, count: int) -> None:
        """On an idle stream it takes effect at once and reports nothing: the caller can look."""
        self._allowance = _COST_IN_THE_CALLER
        if self.idle:
            self.progress[0] = count
        else:
            self.push(partial(self._reach, count))

    def _reach(self, count: int) -> None:
        self.progress[0] = count
        self._on_progress()

    def copy(self, source: int, destination: int, nbytes: int) -> None:
        self.push(partial(ctypes.memmove, destination, source, nbytes))

    def zero(self, address: int, nbytes: int) -> None:
        self.push(partial(ctypes.memset, address, 0, nbytes))

    def prefetch(self, address: int, nbytes: int, to_host: bool) -> None:
        pass

    def record(self, event: Event) -> None:
        assert isinstance(event, HostEvent)
        # A timer is stamped by the stream's thread, or the next kernel would seem to start sooner.
        if self.idle and not event.timer:
            event.renew().reach()
        else:
            self.push(event.renew().reach)

    def wait(self, event: Event) -> None:
        assert isinstance(event, HostEvent)
        if not event.done():
            self.push(event.record)

    def close(self) -> None:
        pass
