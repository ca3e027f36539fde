"""Running a plan on each item of a stream, with several runs in flight and results in order."""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from itertools import starmap
from typing import Any, Self, TypeAlias

import anyio

from runtime.lowlevel import Condition, checkpoint, start_detached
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
        self._pending: deque[SubmittedRun | Exception] = deque()
        """For each item whose result has not been taken: its run, or why it has none."""
        self._changed = Condition()
        self._scope: anyio.CancelScope | None = None
        self._feeding = False
        self._one_reader = anyio.ResourceGuard("reading from")

    async def __aenter__(self) -> Self:
        if self._scope:
            raise RuntimeError("the results of a map can be entered only once")
        self._scope, self._feeding = anyio.CancelScope(), True
        start_detached(self._feed, contextvars.copy_context(), self._end)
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
        with self._scope:
            try:
                items = aiter(source) if isinstance(source, AsyncIterable) else _as_async(source)
                await anyio.lowlevel.checkpoint_if_cancelled()
                async for item in items:
                    await self._start(item)
                    await self._changed.until(self._has_room)
                    await checkpoint()
            except Exception as error:  # the source's, which ends the stream
                self._pending.append(error)

    def _has_room(self) -> bool:
        pending = self._pending
        # After a bad item the reader may stop, and the next must not have changed any state.
        return not pending or (len(pending) < self._depth and isinstance(pending[-1], SubmittedRun))

    async def _start(self, item: object) -> None:
        try:
            if not isinstance(item, Mapping):
                raise TypeError(f"map needs dicts of inputs, and got {type(item).__name__}")
            in_place = any(starmap(self._signature.is_read_in_place, item.items()))
            self._pending.append(run := await self._submit(dict(item)))
        except Exception as error:
            self._pending.append(error)
            in_place = False
        self._changed.notify()
        if in_place:  # the source may refill that memory for the next item
            await run.wait()

    def _end(self) -> None:
        self._feeding = False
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
            try:
                if isinstance(first := pending[0], Exception):
                    raise first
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
