"""Takes in the arguments of an operation, and adds its results and its nodes to the graph."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from types import FrameType, FunctionType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from runtime import Buffer, Kernel, KernelError, RunCommand, Size
from runtime.lowlevel import Converter, Storage
from scheduler.arrays.buffer import GraphBuffer
from scheduler.ir.builder import Builder
from scheduler.ir.storage import Constant, Temporary

Shape: TypeAlias = tuple[int | Size, ...]
Number: TypeAlias = "int | float | complex | np.generic | Size"
Operand: TypeAlias = "GraphBuffer | Number"
_NUMBERS = int, float, complex, np.generic, Size


def constant(builder: Builder, values: object, dtype: DTypeLike | None = None) -> GraphBuffer:
    return GraphBuffer.of(builder, _declare_constant(builder, values, dtype))


def _declare_constant(builder: Builder, values: object, dtype: DTypeLike | None) -> Constant:
    name = f"constant#{len(builder.storages)}"
    converter = Converter(None if dtype is None else Storage.declare((), dtype, name).dtype, name)
    source = converter.as_numpy(values)
    storage = Constant.declare(source.shape, converter.dtype or source.dtype, name, True)
    storage.values = np.empty(source.shape, storage.dtype)
    converter.store(source, storage.values)
    builder.declare(storage)
    return storage


def _builder_in(values: Iterable[object]) -> Builder | None:
    for each in values:
        if isinstance(each, GraphBuffer):
            return each.builder
        if isinstance(each, tuple | list) and (found := _builder_in(each)):
            return found
    return None


@lru_cache(maxsize=1024)
def _label(name: str, file: str, line: int) -> str:
    return f"{name} at {os.path.basename(file)}:{line}"


def _users_line() -> tuple[str, int]:
    frame: FrameType = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("scheduler.", "numpy.")):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class Operation:
    """One call of a NumPy function. Its nodes and results are named for it and the user's line."""

    def __init__(self, name: str, *arguments: object) -> None:
        """One of the `arguments` is a graph's builder, or is or holds one of its buffers."""
        first = arguments[0]
        builder = first if isinstance(first, Builder) else _builder_in(arguments)
        if builder is None:
            raise TypeError(f"{name} needs one of a graph's buffers: use g.buffer or g.constant")
        self.builder, self.name = builder, name
        self.label = _label(name, *_users_line())

    def operand(self, value: Any) -> Operand:
        """A number stays one. An element is the value that it had when it was indexed."""
        builder = self.builder
        if isinstance(value, GraphBuffer):
            if value.builder is not builder and not value.storage.resident:
                raise ValueError(f"{self.label} uses {value!r} of another graph")
            then = value.indexed_at
            if then is None or value.storage.readonly or builder.is_unchanged(value, then):
                return value if value.builder is builder else GraphBuffer.of(builder, value)
            if value.earlier_value is None:
                kept = builder.as_it_was(value, then, f"element for {self.label}")
                value.earlier_value = GraphBuffer.of(builder, kept)
                value.earlier_value.is_scalar = value.is_scalar
            return value.earlier_value
        if isinstance(value, _NUMBERS):
            return value
        if isinstance(value, Buffer):
            return GraphBuffer.of(builder, value)
        if isinstance(value, tuple | list) and _builder_in(value):
            stacked: Any = np.stack(value)
            return self.operand(stacked)
        values = Converter(None, self.label).as_numpy(value)
        Storage.declare((), values.dtype, self.label)  # it refuses strings and objects
        number: Any = values[()]
        return self._constant(values) if values.ndim else number

    def _constant(self, values: np.ndarray[Any, Any]) -> GraphBuffer:
        """An array that is used again with the same values is uploaded only once."""
        content = np.ascontiguousarray(values).tobytes()
        key = values.dtype, values.shape, hash(content)
        old = self.builder.constants.get(key)
        if old is None or old.values.tobytes() != content:
            old = self.builder.constants[key] = _declare_constant(self.builder, values, None)
        return GraphBuffer.of(self.builder, old)

    def array(self, value: Any) -> GraphBuffer:
        """As a buffer, even if it is a number."""
        found = self.operand(value)
        if isinstance(found, Size):
            raise TypeError(f"{self.label} takes an array or a number here, not the size {found}")
        return found if isinstance(found, GraphBuffer) else self._constant(np.asarray(found))

    def target(self, value: object) -> GraphBuffer:
        """A buffer that the operation may write."""
        if not isinstance(value, Buffer):
            raise TypeError(
                f"{self.label} cannot store a graph's values in a {type(value).__name__}: "
                "use g.zeros or np.zeros_like for it, or write a = a + b in place of a += b"
            )
        if value.readonly:
            raise ValueError(
                f"{self.label} writes to {value!r}, but inputs, constants and broadcast views are "
                "read-only: write to a .copy(), or use g.state"
            )
        if not isinstance(value, GraphBuffer):
            return GraphBuffer.of(self.builder, value)
        if value.indexed_at:
            raise ValueError(
                f"{self.label} writes to {value!r}, but an element such as x[0], or a view of a "
                "scalar, is a value: write to x[0, ...] to change x, or else to a .copy()"
            )
        return value

    def result(self, shape: Iterable[int | Size], dtype: DTypeLike) -> GraphBuffer:
        """A new buffer, which is zero until it is written."""
        storage = Temporary.declare(tuple(shape), dtype, self.label)
        buffer = GraphBuffer.of(self.builder, self.builder.declare(storage, is_result=True))
        buffer.is_scalar = not buffer.ndim
        return buffer

    def refusal(self, error: KernelError) -> TypeError:
        """For a kernel of ours that does not take the operands' dtypes. It omits our source."""
        reason = str(error).splitlines()[0].partition(": ")[2]
        return TypeError(f"{self.label}: {reason}")

    def add(self, *commands: RunCommand) -> None:
        for command in commands:
            self.builder.add(command, (), self.label)


@cache
def named(function: Callable[..., None], name: str) -> Kernel:
    """A kernel that errors, traces and generated code call `name`."""
    assert isinstance(function, FunctionType)
    parts = function.__code__, function.__globals__, name, None, function.__closure__
    return Kernel(FunctionType(*parts))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """By NumPy's rule. Two lengths that vary must be written as the same size."""
    if len(distinct := set(shapes) - {()}) == 1:
        return distinct.pop()
    result: list[int | Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for place, dim in enumerate(shape, len(result) - len(shape)):
            if result[place] == 1:
                result[place] = dim
            elif dim not in (1, result[place]):
                listed = " and ".join(str(each) for each in shapes if each)
                raise ValueError(f"the shapes {listed} do not broadcast")
    return tuple(result)


def longest(dim: int | Size) -> int:
    return dim.max if isinstance(dim, Size) else dim


def ndim_of(value: Operand) -> int:
    return value.ndim if isinstance(value, GraphBuffer) else 0


def spread(value: Operand, shape: Shape) -> Operand:
    """For a kernel over `shape` that reads it with `element`."""
    if isinstance(value, GraphBuffer) and value.ndim and value.shape != shape:
        return value.broadcast_to(shape)
    return value


def element(value: Any, index: Any) -> Any:
    """In a kernel, an item's own element of a buffer, or the one value of anything else."""
    return value[index] if np.ndim(value) else value


def as_tuple(index: Any) -> Any:
    """In a kernel, the index as a tuple, even over one axis."""
    return index if np.ndim(index) else (index,)
