"""Commands that call a user's Python function."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from runtime.backends.interface import Stream, Target
from runtime.concurrency.wakeups import run_blocking
from runtime.device import dlpack
from runtime.device.array import Array, borrow
from runtime.device.host_command import HostCommand, Placement, enqueue_on_stream
from runtime.device.libraries import streams_over
from runtime.device.recording import Recording
from runtime.device.resources import extent_of
from runtime.device.values import Converter
from runtime.kernels.primitives import copy
from runtime.model.buffer import Buffer, Storage
from runtime.model.command import Program
from runtime.model.opaque import Access, read
from runtime.model.size import Size
from runtime.streams.host_step import HostStep
from runtime.streams.pool import host_view


def name_of(function: object) -> str:
    if not callable(function):
        raise TypeError(f"a task takes a function first, not {function!r}")
    return getattr(function, "__name__", type(function).__name__)


class _Task(HostCommand):
    def __init__(self, function: Callable[..., object], args: Sequence[object]) -> None:
        super().__init__(name_of(function), args)
        self.function = function

    def _arguments(self, placement: Placement) -> list[Any]:
        """Its arguments, with an Array for each buffer and an int for each size."""
        resources, locate, sizes = placement

        def resolved(argument: object) -> object:
            if isinstance(argument, Access):
                return borrow(resources, argument.buffer, *locate(argument.buffer.storage), sizes)
            return argument.at(sizes) if isinstance(argument, Size) else argument

        return [resolved(argument) for argument in self.args]

    def _written(self, arguments: Sequence[Any]) -> list[Any]:
        pairs = zip(self.args, arguments, strict=True)
        return [given for access, given in pairs if isinstance(access, Access) and access.writes]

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
        arrays = self._arguments(placement)
        arguments = [
            _copy_out(array, access) if isinstance(access, Access) else array
            for access, array in zip(self.args, arrays, strict=True)
        ]
        call = partial(self.function, *arguments)
        if inspect.iscoroutinefunction(self.function):
            result = step.call_async(call)  # type: ignore[arg-type]
        elif inspect.isawaitable(result := step.call(call)):
            result = step.call_async(lambda awaitable=result: awaitable)  # type: ignore[misc]
        written = self._written(arguments)
        if result is not None:
            self._check_returned(result, [(w.ctypes.data, w.nbytes) for w in written])
        if may_write():
            for array, values in zip(self._written(arrays), written, strict=True):
                _copy_in(array, values)


def _in_place(array: Array) -> NDArray[Any] | None:
    if array.storage.resources.target.separate_memory:
        return None
    return host_view(array.address, array.shape, array.dtype, array, array.strides)


def _copy_out(array: Array, access: Access) -> NDArray[Any]:
    if not access.reads:
        return np.zeros(array.shape, array.dtype)
    view = _in_place(array)
    values = run_blocking(array.numpy()) if view is None else view.copy()
    values.flags.writeable = access.writes
    return values


def _copy_in(array: Array, values: NDArray[Any]) -> None:
    if (view := _in_place(array)) is None:
        run_blocking(array.assign(values))
    else:
        view[...] = values


@dataclass(frozen=True)
class TaskStream:
    """The stream on which a `stream_task` enqueues its work. On the host the handle is 0."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class StreamTask(_Task):
    caption = "stream task"

    def __init__(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        capture: bool,
        waits: bool = False,
    ) -> None:
        super().__init__(function, args)
        self.captured, self._waits = capture, waits
        if inspect.iscoroutinefunction(function):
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

    def recording(self, placement: Placement) -> Recording:
        return Recording(self.call, self.writes, placement)

    def call(self, stream: Stream, placement: Placement) -> None:
        """Have the function enqueue its work."""
        arguments, device = self._arguments(placement), placement.resources.device
        with device, ExitStack() as current:
            ours = TaskStream(stream.handle)
            # Work that a function forgot to put on our stream would race with its neighbours.
            for library_stream in streams_over(ours, device.info.id) if ours.handle else ():
                current.enter_context(library_stream)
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
        device = array.storage.resources.device
        if device.target.separate_memory and borrowed.size:
            device.foreign_stream(stream.handle).prefetch(*extent_of(borrowed), to == "host")

    return StreamTask(prefetch, [read(array, copy=False)], capture=False)
