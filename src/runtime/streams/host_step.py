"""Python code that takes its place in a stream."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from runtime.concurrency.caller import AsyncCall, Caller
from runtime.concurrency.wakeups import run_blocking
from runtime.concurrency.workers import workers
from runtime.streams.ordered_stream import OrderedStream

HOST_STEP_CALLS = 64
"""The driver calls that a host step may leave unfinished on its stream."""

Result = TypeVar("Result")


class _Abandoned(BaseException):
    """Unwinds the thread of a step that was cancelled, and that its stream has left behind."""


class HostStep:
    """Runs `work` in a worker thread. The stream issues nothing more until that has returned.

    No event loop drives it, so it goes on between `submit` and `await`, and after its caller's
    loop has closed. `report` gets its error, if any, before the stream moves on.
    """

    def __init__(
        self,
        stream: OrderedStream,
        caller: Caller,
        work: Callable[[HostStep], None],
        report: Callable[[BaseException], None],
    ) -> None:
        self.stream, self._engine = stream, stream.engine
        self._caller, self._work, self._report = caller, work, report
        self._cancellation: BaseException | None = None
        self._interrupt: Callable[[], object] | None = None  # set while in a user's function
        self._position = 0

    def enqueue(self, fenced: bool = True) -> None:
        """See `OrderedStream.enqueue_host`."""
        self.stream.enqueue_host(self._run, HOST_STEP_CALLS, fenced)

    def _run(self) -> None:
        engine = self._engine
        self._position = self.stream.issued
        engine.jobs.running.add(self)
        try:
            engine.check()
            self._raise_if_cancelled()
            self._caller.context.copy().run(self._work, self)
        except _Abandoned:
            return
        except BaseException as error:
            self._report(error)
        self._end()

    def _end(self) -> None:
        del self._work, self._report
        self._engine.jobs.end(self)
        self.stream.end_host_step()

    def _raise_if_cancelled(self) -> None:
        if reason := self._cancellation or self._engine.closing:
            raise reason

    def wait_for_device(self) -> None:
        """Block until the device has finished all that the stream has been given so far."""
        self._position += 1
        self.stream.native.signal(self._position)
        self._engine.poller.block(lambda: self.stream.progress[0] >= self._position)

    @staticmethod
    def complete(coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Run one of the package's own coroutines in the step's thread, where its awaits block."""
        return run_blocking(coroutine)

    def call(
        self, function: Callable[[], Result], cancel: Callable[[], object] = lambda: None
    ) -> Result:
        """Call a user's function. If the step is cancelled, the stream goes on without it."""
        engine, abandoned = self._engine, self.stream.abandoned_calls
        # A thread cannot be stopped. Waiting for the last one keeps them from piling up.
        if abandoned:
            engine.progressed.block(lambda: not abandoned or self._cancellation or engine.closing)
        with engine.lock:
            self._raise_if_cancelled()
            self._interrupt = cancel
        try:
            return function()
        finally:
            with engine.lock:
                self._interrupt = None
            if self in abandoned:
                abandoned.remove(self)
                engine.progressed.notify()
                raise _Abandoned

    def call_async(self, function: Callable[[], Awaitable[object]]) -> object:
        """As `call`, on the event loop of whoever queued the step."""
        call = AsyncCall(self._caller, function)
        return self.call(partial(call.run, self._engine.poller.longest_wait), call.cancel)

    def cancel(self, reason: BaseException) -> None:
        """From any thread. Only a user's function is cut short; anything else runs to its end."""
        with self._engine.lock:
            self._cancellation = reason
            interrupt, self._interrupt = self._interrupt, None
            if interrupt:
                self.stream.abandoned_calls.add(self)
                interrupt()
                self._report(reason)
                workers.start(self._end)
        self._engine.progressed.notify()
