"""Commands that call a user's Python function."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from runtime.backends.interface import Stream, Target
from runtime.device import dlpack
from runtime.device.array import Array, borrow
from runtime.device.host_command import HostCommand, Placement, enqueue_on_stream
from runtime.device.resources import Resources, extent_of
from runtime.device.values import Converter
from runtime.kernels.primitives import copy
from runtime.model.buffer import Buffer
from runtime.model.command import Program
from runtime.model.opaque import Access, read
from runtime.model.size import Size
from runtime.model.storage import Storage
from runtime.streams.host_step import HostStep
from runtime.tasks.host_copies import HostCopies
from runtime.tasks.libraries import current_stream
from runtime.tasks.recording import Recorder, TaskRecorder


def name_of(function: object) -> str:
    if not callable(function):
        raise TypeError(f"a task takes a function first, not {function!r}")
    return getattr(function, "__name__", type(function).__name__)


class _Task(HostCommand):
    def __init__(self, function: Callable[..., object], args: Sequence[object]) -> None:
        super().__init__(name_of(function), args)
        self.function, self._is_async = function, inspect.iscoroutinefunction(function)
        accesses = {place: a for place, a in enumerate(self.args) if isinstance(a, Access)}
        self._read_at = [place for place, access in accesses.items() if access.reads]
        self._written_at = [place for place, access in accesses.items() if access.writes]

    def _arguments(self, placement: Placement) -> list[Any]:
        """Its arguments, with an Array for each buffer and an int for each size."""
        resources, locate, sizes = placement

        def resolved(argument: object) -> object:
            if isinstance(argument, Access):
                return borrow(resources, argument.buffer, *locate(argument.buffer.storage), sizes)
            return argument.at(sizes) if isinstance(argument, Size) else argument

        return [resolved(argument) for argument in self.args]

    def _written(self, arguments: Sequence[Any]) -> list[Any]:
        return [arguments[place] for place in self._written_at]

    def _check_returned(self, result: object, written: Sequence[tuple[int, int]]) -> None:
        """Functions with `out=` return a view of that argument, which loses nothing."""
        address = result.ctypes.data if isinstance(result, np.ndarray) else _address(result)
        if address is None or not any(
            0 <= address - start < max(length, 1) for start, length in written
        ):
            raise TypeError(
                f"the task {self.name} returned a {type(result).__name__}, which would be lost: "
                "store results in an argument, as in `out[...] = result`, and return None"
            )


class HostTask(_Task):
    """The function gets copies on every back end. So it may keep them, and if it raises or is
    cancelled it has changed nothing."""

    caption = "host task"

    def __init__(self, function: Callable[..., object], args: Sequence[object]) -> None:
        super().__init__(function, args)
        self.overwrites = self.replaces  # what the function leaves alone is written back as zeros
        for first, second in itertools.combinations(self.writes, 2):
            if first.overlaps(second):
                raise ValueError(
                    f"the task {self.name} may write both {first!r} and {second!r}, which overlap; "
                    "pass one buffer and slice it in the function, or wrap one in read(...)"
                )

    def needs_results(self, target: Target) -> bool:
        return True

    def helpers(self, target: Target) -> list[Program]:
        copies = []
        for access in self.accesses if target.separate_memory else ():
            if not (view := access.buffer).contiguous:
                packed = Buffer(Storage(view.shape, view.dtype, "packed"))
                copies += [copy(view, packed)] if access.reads else []
                copies += [copy(packed, view)] if access.writes else []
        return [command.program for command in copies]

    def run(self, step: HostStep, placement: Placement, may_write: Callable[[], bool]) -> None:
        arguments, copies = self._arguments(placement), HostCopies(placement.resources, step)
        targets = self._written(arguments)
        fetched = copies.fetch([arguments[place] for place in self._read_at])
        for place in self._written_at:
            if place not in self._read_at:
                arguments[place] = np.zeros(arguments[place].shape, arguments[place].dtype)
        for place, values in zip(self._read_at, fetched, strict=True):
            values.flags.writeable = place in self._written_at
            arguments[place] = values
        call = partial(self.function, *arguments)
        if self._is_async:
            result = step.call_async(call)  # type: ignore[arg-type]
        elif (result := step.call(call)) is not None and inspect.isawaitable(result):
            result = step.call_async(lambda awaitable=result: awaitable)  # type: ignore[misc]
        written = self._written(arguments)
        if result is not None:
            self._check_returned(result, [(w.ctypes.data, w.nbytes) for w in written])
        if may_write():
            copies.store(targets, written)


@dataclass(frozen=True)
class TaskStream:
    """The stream on which a `stream_task` enqueues its work. On the host the handle is 0."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class StreamTask(_Task):
    caption = "stream task"
    is_pure = False
    """Whether its function is meant only to compute its results."""

    def __init__(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        capture: bool,
        waits: bool = False,
    ) -> None:
        super().__init__(function, args)
        self.captured, self._waits = capture, waits
        if self._is_async:
            raise TypeError(f"{self.name} is async, and a stream_task runs in a worker thread")

    def needs_results(self, target: Target) -> bool:
        return self._waits or not target.driver_streams

    def skippable(self) -> StreamTask:
        return type(self)(self.function, self.args, capture=False, waits=True)

    def for_target(self, target: Target) -> StreamTask:
        """The host records nothing, so it has no need of the copies that fix addresses."""
        if target.driver_streams or not self.captured:
            return self
        return type(self)(self.function, self.args, capture=False, waits=self._waits)

    def with_private_reads(self, private: Callable[[Buffer, bool], Buffer]) -> StreamTask:
        def swapped(each: object) -> object:
            if not isinstance(each, Access) or each.writes or (each.trusted and not self.captured):
                return each
            return replace(each, buffer=private(each.buffer, not each.trusted))

        return type(self)(self.function, list(map(swapped, self.args)), self.captured, self._waits)

    def recorder(self, resources: Resources, node: Hashable) -> Recorder:
        return TaskRecorder(resources, self.call, self.writes, node, self._given(), self.is_pure)

    def _given(self) -> list[object]:
        """What the user gave, through which the function may reach tensors."""
        return [self.function, *self.args]

    def call(self, stream: Stream, placement: Placement) -> None:
        """Have the function enqueue its work."""
        arguments, device = self._arguments(placement), placement.resources.device
        ours = TaskStream(stream.handle)
        with device, current_stream(ours, device.info.id):
            result = self.function(ours, *arguments)
            if result is not None:
                self._check_returned(result, list(map(extent_of, self._written(arguments))))

    def run(self, step: HostStep, placement: Placement, may_write: Callable[[], bool]) -> None:
        if may_write():
            enqueue_on_stream(step, partial(self.call, placement=placement))


def _address(value: Any) -> int | None:
    try:
        if hasattr(value, "data_ptr"):  # PyTorch does not export a tensor that needs gradients
            return int(value.data_ptr())
        return dlpack.read(
            value, dlpack.NO_ORDERING if Converter.on_device(value) else None
        ).address
    except Exception:  # it is no array that we know
        return None


def host_task(function: Callable[..., object], *args: object) -> HostTask:
    """`function(*args)`, with NumPy arrays for buffers: on the loop if async, else in a thread."""
    return HostTask(function, args)


def stream_task(
    function: Callable[..., object], *args: object, capture: bool = False
) -> StreamTask:
    """`function(stream, *args)` enqueues another library's work, from a worker thread.

    With `capture`, a replayed GPU plan records that work once for each shape, and not on each run.
    """
    return StreamTask(function, args, capture)


def prefetch(array: Array, to: Literal["device", "host"] = "device") -> StreamTask:
    """Start moving a managed array's pages, ahead of their use."""
    if not isinstance(array, Array) or array.memory != "managed":
        raise ValueError(f"prefetch takes an array made with memory='managed', not {array!r}")
    if to not in ("device", "host"):
        raise ValueError(f"prefetch goes to 'device' or 'host', not {to!r}")

    def prefetch(stream: TaskStream, borrowed: Array) -> None:
        device = array.storage.resources.device
        if device.target.separate_memory and borrowed.size:
            device.foreign_stream(stream.handle).prefetch(*extent_of(borrowed), to == "host")

    return StreamTask(prefetch, [read(array, copy=False)], capture=False)
