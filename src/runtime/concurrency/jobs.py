"""Blocking calls that run in worker threads, and that tasks can await."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from runtime.concurrency.wakeups import Condition
from runtime.concurrency.workers import workers

Result = TypeVar("Result")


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
        del self  # or the error's traceback would form a cycle, and keep its frames' arrays alive

    def _is_done(self) -> bool:
        return self._done

    async def result(self) -> Result:
        await self._ended.until(self._is_done)
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            del self


class Activity:
    """Counts the calls of some kind that are running, so that others can wait for them to end."""

    def __init__(self) -> None:
        self.running: set[object] = set()
        self.ended = Condition()
        self._callbacks: list[Callable[[], object]] = []

    def counted(self, call: Callable[[], Result]) -> Callable[[], Result]:
        """Count `call` from now until the function that is returned has run it."""
        self.running.add(ticket := object())

        def run() -> Result:
            try:
                return call()
            finally:
                self.end(ticket)

        return run

    def end(self, ticket: object) -> None:
        self.running.remove(ticket)
        self.ended.notify()
        self._call_back()

    def is_idle(self) -> bool:
        return not self.running

    def when_idle(self, callback: Callable[[], object]) -> None:
        """Call back once, as soon as nothing is running, in a worker thread."""
        self._callbacks.append(callback)
        if not self.running:
            workers.start(self._call_back)

    def _call_back(self) -> None:
        while not self.running:
            try:
                callback = self._callbacks.pop(0)  # atomic, so only one thread gets each
            except IndexError:
                return
            callback()
