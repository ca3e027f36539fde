"""Commands that call Python: the host takes part each time that one runs."""

from __future__ import annotations

import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeAlias

import anyio
import numpy as np

from runtime.backends.interface import Event, Stream
from runtime.concurrency.wakeups import Job
from runtime.device.array import Array
from runtime.kernels.primitives import copy
from runtime.model.buffer import Buffer, Storage
from runtime.model.command import Program
from runtime.model.opaque import Access, OpaqueCommand
from runtime.model.size import Size, Sizes
from runtime.streams.ordered_stream import HOST_STEP_CALLS

if TYPE_CHECKING:
    from runtime.device.queue import RunQueue
    from runtime.device.runner import Runner

_LAUNCH_SECONDS = 3e-6  # the least that a driver takes

Locate: TypeAlias = Callable[[Storage], tuple[int, object]]
"""Gives a storage's address, and an object that keeps that memory alive."""


class Task(OpaqueCommand, ABC):
    """A host step. Its queue issues nothing more until `run` has returned."""

    awaited = True

    def __init__(self, function: Callable[..., object], args: Sequence[object]) -> None:
        if not callable(function):
            raise TypeError(f"a task takes a function first, not {function!r}")
        super().__init__(getattr(function, "__name__", type(function).__name__), args)
        self.function = function

    def waits(self, runner: Runner) -> bool:
        """Whether the work before it must have finished, and not merely be issued."""
        return not runner.engine.gpu

    def programs(self) -> list[tuple[Program, bool]]:
        """The kernels that `run` launches."""
        return []

    @abstractmethod
    async def run(self, queue: RunQueue, locate: Locate, sizes: Sizes) -> None: ...

    def _arguments(self, runner: Runner, locate: Locate, sizes: Sizes) -> list[object]:
        def settle(argument: object) -> object:
            if isinstance(argument, Access):
                return runner.borrow(argument.buffer, *locate(argument.buffer.storage), sizes)
            return argument.at(sizes) if isinstance(argument, Size) else argument

        return [settle(argument) for argument in self.args]


class HostTask(Task):
    def waits(self, runner: Runner) -> bool:
        return True

    def programs(self) -> list[tuple[Program, bool]]:
        copies = []
        for access in self.accesses:
            if not (view := access.buffer).contiguous:
                packed = Buffer(Storage(view.shape, view.dtype, "packed"))
                copies += [copy(view, packed)] if access.reads else []
                copies += [copy(packed, view)] if access.writes else []
        return [(command.program, False) for command in copies]

    async def run(self, queue: RunQueue, locate: Locate, sizes: Sizes) -> None:
        # The function gets copies on every back end: it may keep them, and if it raises, or is
        # cancelled, it has changed nothing.
        arguments = self._arguments(queue.runner, locate, sizes)
        written = []
        for place, (access, array) in enumerate(zip(self.args, arguments, strict=True)):
            if isinstance(access, Access) and isinstance(array, Array):
                values = await array.numpy() if access.reads else np.zeros(array.shape, array.dtype)
                values.flags.writeable = access.writes
                arguments[place] = values
                written += [(array, values)] if access.writes else []
        if inspect.iscoroutinefunction(self.function):
            await self.function(*arguments)
        else:
            if queue.host_call:  # a cancelled call runs on, and those must not pile up
                await queue.host_call.ended()
            queue.host_call = Job(partial(self.function, *arguments))
            await queue.host_call.ended()
            call, queue.host_call = queue.host_call, None
            result = await call.result()
            if inspect.isawaitable(result):
                await result
        with anyio.CancelScope(shield=True):  # the step must outlast its writes
            for array, values in written:
                await array.assign(values)


@dataclass(frozen=True)
class TaskStream:
    """The stream on which a `stream_task` enqueues its work. On the host the handle is 0."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class StreamTask(Task):
    def __init__(
        self, function: Callable[..., object], args: Sequence[object], capture: bool
    ) -> None:
        super().__init__(function, args)
        self.capture = self.captured = capture
        if inspect.iscoroutinefunction(function):
            raise TypeError(f"{self.name} is async, and a stream_task runs in a worker thread")
        if capture and self.variables:
            raise ValueError(f"{self.name} cannot be captured: a recording has one size for good")

    def call(self, runner: Runner, stream: Stream, locate: Locate, sizes: Sizes) -> None:
        """Have the function enqueue its work. *Blocks.*"""
        self.function(TaskStream(stream.handle), *self._arguments(runner, locate, sizes))

    async def run(self, queue: RunQueue, locate: Locate, sizes: Sizes) -> None:
        runner, engine = queue.runner, queue.runner.engine

        def enqueue() -> Event | None:
            start = time.perf_counter()
            self.call(runner, queue.stream, locate, sizes)
            if not engine.gpu or time.perf_counter() - start < HOST_STEP_CALLS * _LAUNCH_SECONDS:
                return None
            queue.stream.record(end := engine.event(False))
            return end

        # In a longer call it may have all but filled the stream, where our next launch would block.
        if end := await engine.offload(enqueue).finish():
            follower = runner.transient_queue()
            follower.enqueue(lambda stream: stream.wait(end))
            follower.when_finished(partial(engine.spare_events[False].append, end))
            await follower


def host_task(function: Callable[..., object], *args: object) -> HostTask:
    """`function(*args)`, with NumPy arrays for buffers: on the loop if async, else in a thread."""
    return HostTask(function, args)


def stream_task(
    function: Callable[..., object], *args: object, capture: bool = False
) -> StreamTask:
    """`function(stream, *args)` enqueues another library's work, from a worker thread.

    With `capture`, a replayed GPU plan records that work when it compiles, and not on each run.
    """
    return StreamTask(function, args, capture)


def prefetch(array: Array, to: Literal["device", "host"] = "device") -> StreamTask:
    """Start moving a managed array's pages, ahead of their use."""
    if not isinstance(array, Array) or array.memory != "managed":
        raise ValueError(f"prefetch takes an array made with memory='managed', not {array!r}")
    if to not in ("device", "host"):
        raise ValueError(f"prefetch goes to 'device' or 'host', not {to!r}")

    def prefetch(stream: TaskStream, borrowed: Array) -> None:
        device = array.runner.engine.device
        if device.target.separate_memory and borrowed.size:
            device.foreign_stream(stream.handle).prefetch(*borrowed.extent, to == "host")

    return StreamTask(prefetch, [Access(array, reads=True, writes=False)], capture=False)
