"""Waiting for state that another thread may change, under asyncio, under trio or with no loop.

anyio has no cheap way to wake a task from a foreign thread, so this talks to the event loops
directly. In a thread with no event loop the same awaitables block instead of yielding. That lets a
worker thread call the package's own async functions, through `run_blocking`.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from operator import attrgetter
from threading import get_ident
from typing import Any, TypeVar, cast

Result = TypeVar("Result")

_asyncio_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop


def running_event_loop() -> Any:
    """This thread's asyncio loop or trio token, or None."""
    if loop := _asyncio_loop():
        return loop
    try:
        return sys.modules["trio"].lowlevel.current_trio_token()
    except (KeyError, AttributeError, RuntimeError):  # not imported, half imported, or not running
        return None


def call_soon(event_loop: Any, function: Callable[[], object]) -> bool:
    """Have an event loop make a call, from any thread. False if the loop has closed."""
    try:
        (getattr(event_loop, "call_soon_threadsafe", None) or event_loop.run_sync_soon)(function)
    except RuntimeError:
        return False
    return True


def is_stopped(event_loop: Any) -> bool:
    """Whether it is an asyncio loop that nobody is running. Its tasks cannot respond."""
    return isinstance(event_loop, asyncio.AbstractEventLoop) and not event_loop.is_running()


class _Yields:
    """An awaitable that passes these values to the event loop. Awaiting it runs no Python."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = values

    __await__: Any = property(attrgetter("values.__iter__"))
    __iter__: Any = __await__


_ASYNCIO_TURN, _NO_TURN = _Yields([None]), _Yields([])


def checkpoint() -> _Yields:
    """Let other tasks run, and raise if this one has been cancelled."""
    if _asyncio_loop():
        return _ASYNCIO_TURN
    if running_event_loop():
        return _Yields(sys.modules["trio"].lowlevel.checkpoint().__await__())
    return _NO_TURN


def run_blocking(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run one of the package's own coroutines to its end, in a thread with no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return cast(Result, stop.value)
    raise RuntimeError(f"{coroutine!r} needs an event loop")


class Waker:
    """One sleep of one task. `wake` may come first, twice, or from another thread."""

    __slots__ = ("_event", "_event_loop", "_future", "_thread")

    def __init__(self) -> None:
        self._thread, self._event_loop = get_ident(), _asyncio_loop()
        self._future = self._event_loop.create_future() if self._event_loop else None
        if self._future is None:
            self._event_loop, self._event = running_event_loop(), sys.modules["trio"].Event()

    def sleep(self) -> Awaitable[None]:
        return self._future or self._event.wait()

    async def sleep_at_most(self, seconds: float) -> None:
        if self._future is None:
            with sys.modules["trio"].move_on_after(seconds):
                await self.sleep()
            return
        timer = cast(asyncio.AbstractEventLoop, self._event_loop).call_later(seconds, self._set)
        try:
            await self._future
        finally:
            timer.cancel()

    def wake(self) -> None:
        if get_ident() != self._thread or is_stopped(self._event_loop):
            call_soon(self._event_loop, self._set)
        else:
            self._set()

    def _set(self) -> None:
        if self._future is None:
            self._event.set()
        elif not self._future.done():
            self._future.set_result(None)


class Signal:
    """Something that happens once, for which many tasks of one event loop wait."""

    __slots__ = ("_event", "_event_loop", "_thread", "wait")

    def __init__(self) -> None:
        self._thread, self._event_loop = get_ident(), running_event_loop()
        self._event = asyncio.Event() if _asyncio_loop() else sys.modules["trio"].Event()
        self.wait: Callable[[], Awaitable[object]] = self._event.wait

    def set(self) -> None:
        """From any thread."""
        if get_ident() == self._thread and running_event_loop():
            self._event.set()
        else:
            call_soon(self._event_loop, self._event.set)


class Condition:
    """Tells tasks and threads to look again at some state. It has no lock of its own."""

    __slots__ = ("listeners",)

    def __init__(self) -> None:
        self.listeners: dict[Callable[[], object], None] = {}

    def notify(self) -> None:
        for listener in list(self.listeners):
            listener()

    async def until(self, holds: Callable[[], object]) -> None:
        if not running_event_loop():
            self.block(holds)
        while not holds():
            await self.sleep(Waker(), holds)

    async def sleep(self, waker: Waker, holds: Callable[[], object]) -> None:
        """Return when notified or woken, or at once if `holds` has become true meanwhile."""
        self.listeners[waker.wake] = None
        try:
            if not holds():
                await waker.sleep()
        finally:
            del self.listeners[waker.wake]

    def block(self, holds: Callable[[], object], timeout: float | None = None) -> None:
        """Block this thread until `holds`, or until nothing has notified for `timeout` seconds."""
        # Not a SimpleQueue: before Python 3.13, its `get` can miss a timeout and wait for ever.
        (quiet := threading.Lock()).acquire()

        def listener() -> None:
            with contextlib.suppress(RuntimeError):  # it has been notified already
                quiet.release()

        self.listeners[listener] = None
        try:
            while not holds() and quiet.acquire(timeout=-1 if timeout is None else timeout):
                pass
        finally:
            del self.listeners[listener]
