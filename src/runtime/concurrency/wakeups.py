"""The few things that the runtime needs from an event loop and anyio does not give cheaply.

These are waking a task from any thread without blocking, and a task that belongs to no scope.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import sys
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from threading import get_ident
from typing import Any, Generic, TypeVar

import anyio

from runtime.concurrency.workers import workers

Result = TypeVar("Result")

_asyncio_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
_detached: set[asyncio.Task[None]] = set()  # asyncio itself holds tasks only weakly


def _trio() -> Any:
    if "trio" not in sys.modules:
        raise RuntimeError("this call needs a running asyncio or trio event loop")
    return sys.modules["trio"]


@types.coroutine
def _yield_to_asyncio() -> Generator[None, None, None]:
    yield


def checkpoint() -> Awaitable[None]:
    """Let other tasks run, and be cancelled if due."""
    turn: Awaitable[None] = (
        _yield_to_asyncio() if _asyncio_loop() else _trio().lowlevel.checkpoint()
    )
    return turn


def _call_soon_on(
    loop: asyncio.AbstractEventLoop | None,
) -> Callable[[Callable[[], object]], object]:
    """How another thread gets a call made on this asyncio loop or, with None, on trio's."""
    return (
        loop.call_soon_threadsafe if loop else _trio().lowlevel.current_trio_token().run_sync_soon
    )


class LoopHandle:
    """The running event loop, as any thread can reach it."""

    def __init__(self) -> None:
        self._thread = get_ident()
        self._call_soon = _call_soon_on(_asyncio_loop())

    def call(self, function: Callable[[], object]) -> None:
        """Now if this is the loop's thread, and otherwise soon."""
        if get_ident() == self._thread:
            function()
        else:
            self._call_soon(function)

    def detach(
        self,
        function: Callable[[], Coroutine[Any, Any, None]],
        ended: Callable[[bool], None],
        context: contextvars.Context,
    ) -> None:
        """Run `function` in a task that no caller's cancellation reaches, on the caller's loop if
        it has one and otherwise on this one. `ended` is told whether it ran to its end."""
        if loop := _asyncio_loop():
            task = loop.create_task(function(), context=context)
            _detached.add(task)
            task.add_done_callback(_detached.discard)
            task.add_done_callback(
                lambda task: ended(not task.cancelled() and not task.exception())
            )
        elif "trio" in sys.modules and _trio().lowlevel.in_trio_run():
            _trio().lowlevel.spawn_system_task(_report_end, function, ended, context=context)
        else:
            self._call_soon(partial(self.detach, function, ended, context))


async def _report_end(
    function: Callable[[], Awaitable[None]], ended: Callable[[bool], None]
) -> None:
    try:
        await function()
    except BaseException:
        ended(False)
        raise
    ended(True)


class Scope:
    """A cancel scope that any thread may cancel."""

    def __init__(self) -> None:
        self._loop, self.inner = LoopHandle(), anyio.CancelScope()

    def cancel(self) -> None:
        self._loop.call(self.inner.cancel)


def as_failure(error: BaseException) -> BaseException | None:
    """What to report for an exception from a user's task, or None if it is for our own task."""
    if isinstance(error, GeneratorExit | KeyboardInterrupt):
        return None
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        stray = task is not None and not task.cancelling()
        return (
            RuntimeError("a task awaited something that raised CancelledError") if stray else None
        )
    return None if isinstance(error, anyio.get_cancelled_exc_class()) else error


class Waker:
    """One sleep of one task. `wake` may come first, twice, or from another thread."""

    __slots__ = ("_call_soon", "_event", "_future", "_thread")

    def __init__(self) -> None:
        self._thread = get_ident()
        self._call_soon = _call_soon_on(loop := _asyncio_loop())
        self._future: asyncio.Future[None] | None = loop.create_future() if loop else None
        if loop is None:
            self._event = _trio().Event()

    def sleep(self) -> Awaitable[None]:
        return self._future or self._event.wait()

    def wake(self) -> None:
        if get_ident() != self._thread:
            with contextlib.suppress(RuntimeError):  # its loop has ended
                self._call_soon(self.wake)
        elif self._future is None:
            self._event.set()
        elif not self._future.done():
            self._future.set_result(None)


class Condition:
    """Lets tasks wait for state that any thread may change."""

    __slots__ = ("_wakers",)

    def __init__(self) -> None:
        self._wakers: dict[Waker, None] = {}

    async def until(self, holds: Callable[[], object]) -> None:
        while not holds():
            waker = Waker()
            self._wakers[waker] = None
            try:
                if not holds():
                    await waker.sleep()
            finally:
                del self._wakers[waker]

    def notify(self) -> None:
        for waker in list(self._wakers):
            waker.wake()


class Job(Generic[Result]):
    """A call in a worker thread. It starts now and runs to its end, whoever stops waiting."""

    def __init__(self, call: Callable[[], Result]) -> None:
        self._done = False
        self._error: BaseException | None = None
        self._ended = Condition()
        workers.start(partial(contextvars.copy_context().run, self._run, call))

    def _run(self, call: Callable[[], Result]) -> None:
        try:
            self._result = call()
        except BaseException as error:
            self._error = error
        self._done = True
        self._ended.notify()
        del self  # a traceback that led back here would keep its frames' arrays until a collection

    def _is_done(self) -> bool:
        return self._done

    async def ended(self) -> None:
        await self._ended.until(self._is_done)

    async def result(self) -> Result:
        await self.ended()
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            del self

    async def finish(self) -> Result:
        """As `result`, but no cancel scope takes the caller away while the call still runs."""
        with anyio.CancelScope(shield=True):
            await self.ended()
        return await self.result()


class Jobs:
    """Counts some jobs while they run."""

    def __init__(self) -> None:
        self.running: set[object] = set()
        self._ended = Condition()

    def counted(self, call: Callable[[], Result]) -> Callable[[], Result]:
        """Count `call` from now until the function that is returned has run it."""
        ticket = object()
        self.running.add(ticket)

        def run() -> Result:
            try:
                return call()
            finally:
                self.running.remove(ticket)
                self._ended.notify()

        return run

    async def ended(self) -> None:
        await self._ended.until(lambda: not self.running)
