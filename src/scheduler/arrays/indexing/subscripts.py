"""`x[key]` and `x[key] = value`, which choose among views, masks and selections."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import numpy as np

from runtime import Buffer, Kernel, Size
from scheduler.arrays import elementwise
from scheduler.arrays.buffer import GraphBuffer, implements
from scheduler.arrays.elementwise import as_dtype, check_cast, converted
from scheduler.arrays.indexing.keys import ALL, BASIC, expanded, is_basic, parts_of
from scheduler.arrays.indexing.masks import filtered, whole_mask
from scheduler.arrays.indexing.selections import (
    Mirror,
    gathered,
    is_mirror_of,
    scatter,
    selection,
    without_extra_axes,
)
from scheduler.arrays.lengths import (
    found_length,
    new_length,
)
from scheduler.arrays.operands import (
    Operation,
    named,
    ndim_of,
)
from scheduler.ir.storage import Constant


def _has_ellipsis(key: Any) -> bool:
    return any(each is ... for each in parts_of(key))


@implements(operator.getitem)
def subscript(x: GraphBuffer, key: Any) -> GraphBuffer:
    if is_basic(x, key):
        view = Buffer.__getitem__(x, key)
        view.is_scalar = not view.ndim and not _has_ellipsis(key)
        if view.is_scalar:
            view.indexed_at = view.indexed_at or view.now()
        return view
    call = Operation("index", x)
    x = call.array(x)
    if (mask := whole_mask(call, x, key)) is not None:
        return filtered(call, mask, x)
    if all(isinstance(each, BASIC) for each in parts_of(key)):
        parts = expanded(parts_of(key), x.ndim)
        if parts[0] is None:
            out = subscript(x, (*parts[1:], ...))[None]
            found_length(out.shape)
            return out
        if isinstance(parts[0], slice):
            return _along_found_length(call, x, parts)
    chosen = selection(call, x, key)
    out = gathered(call, chosen)
    out.is_scalar = not out.ndim and not _has_ellipsis(key)
    if not out.is_scalar and all(_is_integer_or_basic(call, each) for each in parts_of(key)):
        call.builder.mirrors[out.storage] = Mirror(call, chosen, out)
    return out


def _is_integer_or_basic(call: Operation, part: Any) -> bool:
    """Whether NumPy gives a view for it. It does for a scalar, but not for a 0-d array."""
    if isinstance(part, GraphBuffer):
        return part.is_scalar or part.storage in call.builder.counters
    return isinstance(part, (*BASIC, Size))


@implements(operator.setitem)
def assign(x: GraphBuffer, key: Any, value: Any) -> None:
    call = Operation("assign", x)
    x, source = call.target(x), call.operand(value)
    if isinstance(value, list | tuple) and isinstance(getattr(source, "storage", None), Constant):
        source = call.operand(np.asarray(value, x.dtype))  # Python's numbers must fit
    if is_basic(x, key):
        target = Buffer.__getitem__(x, key)
        if not (isinstance(source, Buffer) and source.same_view(target)):  # as after x[key] += 1
            converted(call, without_extra_axes(source, target.ndim), x.dtype, target)
    elif (mask := whole_mask(call, x, key)) is not None and not ndim_of(source):
        check_cast(call, source, x.dtype)
        operands = [mask, as_dtype(call, source, x.dtype), x]
        elementwise.apply(call, np.where, operands, [None, x.dtype, None], x.dtype, x)
    else:
        chosen = selection(call, x, key)
        if not is_mirror_of(call, source, chosen):  # as after x[key] += 1
            scatter(call, chosen, source, None)


@cache
def _slicers(step: int) -> tuple[Kernel, Kernel]:
    def measure(_: Any, x: Any, start: Any, stop: Any, length: Any) -> None:
        length[()] = len(x[start:stop:step])

    def take(index: Any, x: Any, start: Any, stop: Any, out: Any) -> None:
        out[index] = x[start:stop:step][index]

    return named(measure, "slice"), named(take, "slice")


def _along_found_length(call: Operation, x: GraphBuffer, parts: list[Any]) -> GraphBuffer:
    """Where its elements lie is known only on the device, so this is a read-only copy."""
    first, *rest = parts
    x = subscript(x, (ALL, *rest))
    measure, take = _slicers(operator.index(first.step or 1))
    length = new_length(call, x.shape[0])
    out = call.result((length, *x.shape[1:]), x.dtype)
    given = x, first.start, first.stop
    call.add(measure.command((), *given, length.length))
    call.add(take.command(out.shape, *given, out))
    return out.broadcast_to(out.shape)
