"""Running a plan on each item of a stream, with several runs in flight and results in order."""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, nullcontext
from inspect import isasyncgen
from itertools import starmap
from typing import Any, Self, TypeAlias

import anyio

from runtime import Busy
from runtime.lowlevel import checkpoint, concurrency
from scheduler.execution.run import SubmittedRun
from scheduler.execution.signature import Signature

Source: TypeAlias = Iterable[Mapping[str, object]] | AsyncIterable[Mapping[str, object]]
Submit: TypeAlias = Callable[[dict[str, Any]], Awaitable[SubmittedRun]]


async def _as_async(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item


class Results:
    """Made by `Plan.map`. Enter it, and iterate over it for each item's outputs.

    A task of its own pulls the items, so that a silent source holds up no result.
    """

    def __init__(self, submit: Submit, signature: Signature, source: Source, depth: int) -> None:
        if isinstance(source, Mapping) or not isinstance(source, Iterable | AsyncIterable):
            raise TypeError(
                f"map takes an iterable of dicts of inputs, not {type(source).__name__}"
            )
        if not isinstance(depth, int) or depth < 1:
            raise ValueError(f"depth must be an integer of 1 or more, not {depth!r}")
        self._submit, self._signature = submit, signature
        self._source, self._depth = source, depth
        self._pending: deque[SubmittedRun | BaseException] = deque()
        """For each item whose result has not been taken: its run, or why it has none."""
        self._changed = concurrency.Condition()
        self._scope: anyio.CancelScope | None = None
        self._feeding = False
        self._ending: BaseException | None = RuntimeError(
            "the map's source was cancelled before it had ended"
        )
        """What the reader gets after the last item's result."""
        self._one_reader = anyio.ResourceGuard("reading from")

    async def __aenter__(self) -> Self:
        if self._scope:
            raise RuntimeError("the results of a map can be entered only once")
        self._scope, self._feeding = anyio.CancelScope(), True
        concurrency.start_detached(self._feed, contextvars.copy_context(), self._end)
        return self

    async def __aexit__(self, *exception: object) -> None:
        assert self._scope
        self._scope.cancel()
        try:
            self._abandon()
            with anyio.CancelScope(shield=True):
                await self._changed.until(lambda: not self._feeding)
        finally:
            self._abandon()

    def _abandon(self) -> None:
        while self._pending:
            if isinstance(run := self._pending.popleft(), SubmittedRun):
                run.cancel(cut_short=False)

    async def _feed(self) -> None:
        assert self._scope
        source = self._source
        try:
            with self._scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                items = aiter(source) if isinstance(source, AsyncIterable) else _as_async(source)
                # A generator may be inside a cancel scope, which only this task can leave.
                closed: Any = aclosing(items) if isasyncgen(items) else nullcontext()
                async with closed:
                    async for item in items:
                        await self._start(item)
                        await self._changed.until(self._has_room)
                        await checkpoint()
                self._ending = None
        except anyio.get_cancelled_exc_class():
            pass
        except BaseException as error:
            self._ending = error

    def _has_room(self) -> bool:
        pending = self._pending
        # After a bad item the reader may stop, and the next must not have changed any state.
        return not pending or (len(pending) < self._depth and isinstance(pending[-1], SubmittedRun))

    async def _start(self, item: object) -> None:
        try:
            if not isinstance(item, Mapping):
                raise TypeError(f"map needs dicts of inputs, and got {type(item).__name__}")
            in_place = any(starmap(self._signature.is_read_in_place, item.items()))
            self._pending.append(run := await self._submit_in_turn(item))
        except Exception as error:
            self._pending.append(error)
            in_place = False
        self._changed.notify()
        if in_place:  # the source may refill that memory for the next item
            await run.wait()

    async def _submit_in_turn(self, item: Mapping[str, object]) -> SubmittedRun:
        """A plan that is busy with this stream's own runs is no reason to refuse an item."""
        while True:
            try:
                return await self._submit(dict(item))
            except Busy:
                own = (each for each in self._pending if isinstance(each, SubmittedRun))
                if not (oldest := next((run for run in own if run.in_flight), None)):
                    raise
            await oldest.wait()

    def _end(self) -> None:
        assert self._scope
        if self._ending and not self._scope.cancel_called:
            self._pending.append(self._ending)
        self._feeding, self._ending = False, None
        self._changed.notify()

    def __aiter__(self) -> Self:
        if not self._scope:
            raise RuntimeError("enter it first: `async with plan.map(source) as results`")
        return self

    async def __anext__(self) -> dict[str, Any]:
        """After an item's error, the next item's result follows. A cancelled wait loses nothing."""
        self.__aiter__()
        pending = self._pending
        with self._one_reader:
            await checkpoint()
            await self._changed.until(lambda: pending or not self._feeding)
            if not pending:
                raise StopAsyncIteration
            if isinstance(first := pending[0], BaseException):
                self._take()
                raise first
            try:
                await first.wait()
                outputs = await first.results()
            except Exception:
                self._take()
                raise
            self._take()
            return outputs

    def _take(self) -> None:
        if self._pending:  # unless another task has left the block meanwhile
            self._pending.popleft()
        self._changed.notify()
