"""The commands that come ready made: `copy`, `fill` and `reduce`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from runtime.kernels.axis_reduction import AxisReduction
from runtime.kernels.axis_walk import AxisWalk, Fold
from runtime.kernels.kernel import Kernel, check_writable
from runtime.kernels.kernel_command import KernelCommand
from runtime.kernels.reducers import Reducer, finite_scalar
from runtime.language.codegen.axis_program import FoldRule
from runtime.language.frontend.calls.parallel import narrows
from runtime.language.intervals import interval
from runtime.language.intrinsics import store_checked
from runtime.language.tree import ARG_RULES, Scalar
from runtime.language.types import same_kind, stand_ins, type_of, type_of_number
from runtime.model.buffer import Buffer
from runtime.model.command import LaunchCommand
from runtime.model.found import all_room, found_rows, refuse_found
from runtime.model.size import Size, resolve
from runtime.model.storage import Storage


class _Kernels:
    """A namespace, so that each kernel can have the name of the function that users call."""

    @Kernel
    def copy(index: Any, source: Any, target: Any) -> None:
        store_checked(target, index, source[index] if source.ndim else source)

    @Kernel
    def fill(index: Any, value: Any, target: Any) -> None:
        store_checked(target, index, value)

    @Kernel
    def reduce(index: Any, source: Any, result: Any) -> None:
        result.combine(source[index])


def _check_buffers(name: str, *buffers: object) -> None:
    for buffer in buffers:
        if not isinstance(buffer, Buffer):
            raise TypeError(
                f"{name} works on buffers, not on a {type(buffer).__name__}: "
                "pass the result of runner.array, g.input or g.constant"
            )


def _check_apart(name: str, source: Buffer, target: Buffer) -> None:
    if source.overlaps(target):
        raise ValueError(f"{name}: the source {source!r} and the target {target!r} overlap")


def _check_cast(name: str, source: Buffer, target: Buffer) -> None:
    given, wanted = stand_ins([type_of(source.dtype), type_of(target.dtype)])
    if not np.can_cast(given.dtype, wanted.dtype, "same_kind"):
        raise TypeError(f"{name} cannot convert {source!r} to {target.dtype}")


def copy(source: Buffer, target: Buffer) -> KernelCommand:
    """Copy between buffers of one shape, or from a 0-d buffer, converting within a dtype's kind.

    A value beyond the range of the target's dtype is an error when the command is awaited.
    """
    _check_buffers("copy", source, target)
    if source.ndim and source.shape != target.shape:
        raise ValueError(f"copy needs equal shapes, not {source!r} and {target!r}")
    _check_cast("copy", source, target)
    _check_apart("copy", source, target)
    command = _Kernels.copy.command(target.shape, source, target)
    command.is_plain_copy = (source.shape, source.dtype) == (target.shape, target.dtype)
    return command


def fill(target: Buffer, value: Any) -> KernelCommand:
    """Set every element to a number, a size, or what a 0-d buffer holds when the command runs."""
    _check_buffers("fill", target)
    if isinstance(value, Buffer):
        if value.ndim:
            raise ValueError(f"fill takes a number or a 0-d buffer, not {value!r}: use copy")
        _check_cast("fill", value, target)
        _check_apart("fill", value, target)
    elif isinstance(value, Size):
        _element(resolve(value), target.dtype)
    else:
        value = _element(value, target.dtype)
        if not value and found_rows("fill", target) and target.whole:
            # A plan zeroes its temporaries first of all, before their lengths have been found.
            target = all_room(target.storage)
    return _Kernels.fill.command(target.shape, value, target)


def _element(value: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if type_of_number(value) is None:
        raise TypeError(f"fill takes a number or a 0-d buffer, not a {type(value).__name__}")
    number = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, complex) and dtype.kind != "c":
        raise TypeError(f"fill cannot convert {value!r} to {dtype}")
    if dtype.kind in "biu":
        if not (isinstance(number, int) or number.is_integer()):
            raise TypeError(f"fill cannot convert {value!r} to {dtype}")
        if int(number) not in type_of(dtype).values:
            raise OverflowError(f"fill: {value!r} does not fit in {dtype}")
    return finite_scalar("fill", number, dtype)


def reduce(
    source: Buffer, reducer: Reducer, axis: int | tuple[int, ...] | None = None
) -> LaunchCommand:
    """Fold `source` along `axis`, or all of it, into a target of the shape NumPy would give."""
    _check_buffers("reduce", source)
    if not isinstance(reducer, Reducer):
        raise TypeError(f"reduce takes a reducer such as Sum(result), not {reducer!r}")
    name, target = type(reducer).__name__, reducer.result
    axes = range(source.ndim) if axis is None else sorted(normalize_axis_tuple(axis, source.ndim))
    shape = tuple(dim for number, dim in enumerate(source.shape) if number not in axes)
    if target.shape != shape:
        raise ValueError(f"{name} of {source!r} has shape {shape}, which {target!r} has not")
    reducer.result_dtype(source.dtype)
    reducer.check_extent(tuple(source.shape[number] for number in axes))
    given, wanted = type_of(source.dtype), type_of(target.dtype)
    narrower = narrows(reducer.rule, interval(Scalar(0, None, given)), wanted)
    if (narrower or not same_kind(given, wanted)) and reducer.rule not in ARG_RULES:
        raise TypeError(f"{name} cannot convert {source!r} to {target.dtype}")
    _check_apart("reduce", source, target)
    check_writable("reduce", [target])
    needs_items = reducer.rule in ("Min", "Max", *ARG_RULES)  # as in NumPy
    if_empty = f"{name} of {source!r} has no value: it is empty" if needs_items else None
    if if_empty and not all(resolve(source.shape[number]) for number in axes):
        raise ValueError(if_empty)
    if not shape:
        command = _Kernels.reduce.command(source.shape, source, reducer)
        command.if_empty = if_empty
        return command
    refuse_found(f"{name} along an axis", source, target)
    one, result = (Buffer(Storage((), each.dtype, "")) for each in (source, target))
    whole = _Kernels.reduce.command((), one, type(reducer)(result))
    summary = whole.program.parts[0].summary
    fold = Fold(source, target, FoldRule(summary.key, given, *summary.kernel.reductions), if_empty)
    return AxisReduction(AxisWalk(source, tuple(axes), (fold,)))
