"""Tasks for ordinary PyTorch and CuPy functions, which take tensors and return their results."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, cast

from runtime.backends.interface import Stream
from runtime.device.array import Array
from runtime.device.host_command import Placement
from runtime.model.buffer import Buffer
from runtime.model.command import RowAxis
from runtime.model.opaque import Access, read, write
from runtime.model.size import Size
from runtime.tasks.libraries import CuPy, Library, PyTorch
from runtime.tasks.tasks import StreamTask, TaskStream, name_of
from runtime.tasks.weights import normalises_over_batch

Outputs: TypeAlias = Buffer | Sequence[Buffer]


class _StoresResults:
    """Makes a function that returns its results into one that a stream task can call."""

    def __init__(
        self,
        library: Library,
        function: Callable[..., object],
        args: Sequence[object],
        out: Outputs,
    ) -> None:
        self.__name__ = name_of(function)
        self.library, self.function = library, function
        self._is_buffer = [isinstance(each, Access) for each in args]
        self._single = isinstance(out, Buffer)

    def __call__(self, stream: TaskStream, *arguments: Any) -> None:
        """The function's own arguments come first, and then an Array for each result."""
        library, on_gpu = self.library, bool(stream.handle)
        with library.without_gradients():
            given = [
                library.tensor(each, on_gpu) if is_buffer else each
                for each, is_buffer in zip(arguments, self._is_buffer, strict=False)
            ]
            outputs: Sequence[Array] = arguments[len(given) :]
            results = self._checked(self.function(*given), outputs)
            for result, output in zip(results, outputs, strict=True):
                library.store(result, output, on_gpu)

    def _checked(self, returned: Any, outputs: Sequence[Array]) -> Sequence[Any]:
        """The libraries would broadcast or convert a wrong result, and so hide the mistake."""
        results, name = (returned,) if self._single else returned, self.__name__
        if not isinstance(results, tuple | list) or len(results) != len(outputs):
            length = f" of {len(results)}" if isinstance(results, tuple | list) else ""
            raise TypeError(
                f"{name} returned a {type(results).__name__}{length}, "
                f"and `out` calls for a tuple of {len(outputs)}"
            )
        for place, (result, output) in enumerate(zip(results, outputs, strict=True)):
            out = "`out`" if self._single else f"`out[{place}]`"
            if (dtype := self.library.dtype_of(result)) is None:
                raise TypeError(
                    f"{name} returned a {type(result).__name__} for {out}, "
                    f"which calls for {self.library.tensor_name}"
                )
            if dtype != output.dtype:
                raise TypeError(f"{name} returned {dtype}, and {out} is {output.dtype}")
            if (shape := tuple(result.shape)) != output.shape:
                raise ValueError(f"{name} returned the shape {shape}, and {out} has {output.shape}")
        return results


class LibraryTask(StreamTask):
    function: _StoresResults
    essential = is_pure = True
    batching_advice = ". Its results must all have rows, and a model must be in .eval() mode"

    def __init__(
        self, function: _StoresResults, args: Sequence[object], capture: bool, waits: bool = False
    ) -> None:
        super().__init__(function, args, capture, waits)
        self.caption, self.overwrites = f"{function.library.name} task", self.replaces
        self.opaque = not capture  # a recording only computes its results, and cannot raise

    def _given(self) -> list[object]:
        return [self.function.function, *self.args]

    def keeps_rows_apart(self, size: Size, axis_of: RowAxis) -> bool:
        return super().keeps_rows_apart(size, axis_of) and not normalises_over_batch(self._given())

    def call(self, stream: Stream, placement: Placement) -> None:
        if stream.handle:
            self.function.library.start_on_gpu()
        super().call(stream, placement)


def _library_task(
    library: Library,
    function: Callable[..., object],
    args: Sequence[object],
    out: Outputs,
    capture: bool,
) -> LibraryTask:
    name, outputs = name_of(function), (out,) if isinstance(out, Buffer) else out
    if inspect.iscoroutinefunction(function):
        raise TypeError(f"{name} is async, and a {library.name} task runs in a worker thread")
    if not isinstance(outputs, tuple | list) or not all(isinstance(b, Buffer) for b in outputs):
        raise TypeError(f"`out` is a buffer or a tuple of buffers, not {out!r}")
    for first, second in itertools.combinations(outputs, 2):
        if first.overlaps(second):
            raise ValueError(f"the results of {name}, {first!r} and {second!r}, overlap")
    for output in outputs:
        if output.readonly or output.is_reversed:
            kind = "read-only" if output.readonly else "a reversed view"
            raise ValueError(f"{name} cannot store a result in {output!r}, which is {kind}")

    def only_read(argument: object) -> object:
        inside = argument.values() if isinstance(argument, dict) else argument
        if isinstance(argument, tuple | list | dict) and any(
            isinstance(each, Buffer | Access | Size) for each in cast("Iterable[object]", inside)
        ):
            raise TypeError(
                f"{name} was given a buffer or a size inside a {type(argument).__name__}. Make "
                "each an argument of its own, as with `lambda a, b: torch.cat([a, b])`"
            )
        access = read(argument) if isinstance(argument, Buffer) else argument
        if isinstance(access, Access) and access.writes:
            raise TypeError(f"the arguments of {name} are only read; give its results as `out`")
        if isinstance(access, Access) and any(map(access.buffer.overlaps, outputs)):
            return read(access.buffer)  # storing one result must not change the next
        return access

    library.module()  # if it is missing, this is the place to say so
    args = list(map(only_read, args))
    storing = _StoresResults(library, function, args, out)
    return LibraryTask(storing, [*args, *map(write, outputs)], capture)


def torch_task(
    function: Callable[..., object], *args: object, out: Outputs, capture: bool = True
) -> LibraryTask:
    """`out[...] = function(*args)`, with PyTorch tensors for buffers, and without gradients.

    For a tuple `out` the function returns a tuple. With `capture`, a replayed GPU plan records its
    work once for each shape, and does not call it on each run.
    """
    return _library_task(PyTorch(), function, args, out, capture)


def cupy_task(
    function: Callable[..., object], *args: object, out: Outputs, capture: bool = True
) -> LibraryTask:
    """As `torch_task`, with CuPy arrays."""
    return _library_task(CuPy(), function, args, out, capture)
