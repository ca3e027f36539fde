"""Getting back to the event loop and the context of whoever queued some work."""

from __future__ import annotations

import asyncio
import contextvars
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import anyio

from runtime.concurrency.wakeups import Condition, call_soon, is_stopped, running_event_loop

_PATIENCE = 1.0  # seconds to wait for a stopped event loop before using a temporary one
_LOOK_EVERY = 0.05  # seconds; an event loop tells nobody when it stops or closes
_tasks: set[asyncio.Task[None]] = set()  # asyncio itself holds tasks only weakly


class Caller:
    """The event loop and the context variables of the task that creates this."""

    def __init__(self) -> None:
        self.event_loop, self.context = running_event_loop(), contextvars.copy_context()

    @property
    def is_stopped(self) -> bool:
        return is_stopped(self.event_loop)


def start_detached(
    function: Callable[[], Coroutine[Any, Any, None]],
    context: contextvars.Context,
    ended: Callable[[], object],
) -> None:
    """Start a task on this thread's event loop that belongs to no cancel scope. It must not raise.

    `ended` is called after it, or in its place if the event loop never lets it run.
    """
    if isinstance(event_loop := running_event_loop(), asyncio.AbstractEventLoop):
        _tasks.add(task := event_loop.create_task(function(), context=context))
        task.add_done_callback(_tasks.discard)
        task.add_done_callback(lambda _: ended())
        return

    async def on_trio() -> None:
        try:
            await function()
        finally:
            ended()

    try:
        sys.modules["trio"].lowlevel.spawn_system_task(on_trio, context=context)
    except RuntimeError:  # trio is shutting down
        ended()


class AsyncCall:
    """An async function that a worker thread runs on its caller's event loop, and waits for.

    Other callers' work may be queued behind it, and must not be stranded. So if that loop closes or
    stays stopped before it has started the function, the worker runs it on a loop of its own. If it
    stops later, and others are kept waiting, the function is given up.
    """

    def __init__(self, caller: Caller, function: Callable[[], Awaitable[object]]) -> None:
        self._caller, self._function = caller, function
        self._started = threading.Lock()  # whoever acquires it runs the function
        self._scope: tuple[Any, anyio.CancelScope] | None = None
        self._cancelled = self._ended = self._refused = False
        self._result: object = None
        self._error: BaseException | None = RuntimeError(
            "its event loop stopped in the middle of a task"
        )
        self._changed = Condition()

    def run(self, longest_wait: Callable[[], float]) -> object:
        """Block until the function has ended, and return or raise what it did.

        `longest_wait` gives the seconds for which a task of another loop has been waiting.
        """
        event_loop, seen_running = self._caller.event_loop, time.monotonic()
        self._refused = not (event_loop and call_soon(event_loop, self._spawn))
        while not self._ended:
            if not (stopped := is_stopped(event_loop)):
                seen_running = time.monotonic()
            closed = stopped and event_loop.is_closed()
            idle = time.monotonic() > seen_running + _PATIENCE
            if self._started.locked():
                if closed or (stopped and self._cancelled) or (idle and longest_wait() > _PATIENCE):
                    self.cancel()
                    break
            elif self._refused or closed or idle:
                on_trio = event_loop and not isinstance(event_loop, asyncio.AbstractEventLoop)
                anyio.run(self._call, backend="trio" if on_trio else "asyncio")
            self._changed.block(lambda: self._ended, _LOOK_EVERY)
        error, self._error = self._error, None
        if error:
            raise error
        return self._result

    def cancel(self) -> None:
        """From any thread."""
        self._cancelled = True
        if self._scope:
            event_loop, scope = self._scope
            call_soon(event_loop, scope.cancel)

    def _spawn(self) -> None:
        start_detached(self._call, self._caller.context.copy(), self._note_end)

    def _note_end(self) -> None:
        self._refused = True  # it may have been cancelled before its first step

    async def _call(self) -> None:
        if not self._started.acquire(blocking=False):
            return
        try:
            with anyio.CancelScope() as scope:
                self._scope = running_event_loop(), scope
                if not self._cancelled:
                    self._result, self._error = await self._function(), None
        except BaseException as error:
            if _ends_this_task(error):
                raise
            self._error = error
            if isinstance(error, asyncio.CancelledError):
                self._error = RuntimeError("a task awaited something that raised CancelledError")
        finally:
            self._ended = True
            self._changed.notify()


def _ends_this_task(error: BaseException) -> bool:
    """Whether an exception is meant for the task that runs a user's function, not its result."""
    if isinstance(error, asyncio.CancelledError):
        return (task := asyncio.current_task()) is None or bool(task.cancelling())
    return isinstance(error, (GeneratorExit, KeyboardInterrupt, anyio.get_cancelled_exc_class()))
