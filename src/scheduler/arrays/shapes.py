"""Views in other shapes, and the functions that make, join and move arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from runtime import Size
from runtime.lowlevel import Storage
from scheduler.arrays.buffer import GraphBuffer, implements, lacking
from scheduler.arrays.elementwise import common_dtype, converted
from scheduler.arrays.elementwise import copy as copied
from scheduler.arrays.lengths import found_length, with_one_length
from scheduler.arrays.operands import Operation, broadcast_shapes, longest, named


def _source(call: Operation, a: Any) -> GraphBuffer:
    """What a view is taken of. A scalar is not a place, so that is a copy of it."""
    array = call.array(a)
    return copied(array) if array.is_scalar or array.indexed_at else array


def along(axis: int, key: Any) -> tuple[Any, ...]:
    return *[slice(None)] * axis, key


implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
implements(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
implements(np.transpose)(lambda a, axes=None: a.transpose(axes))


@implements(np.result_type)
def _result_type(*values: Any) -> np.dtype[Any]:
    return np.result_type(*[e.dtype if isinstance(e, GraphBuffer) else e for e in values])


@implements(np.reshape)
def reshape(a: Any, /, shape: Any, *, copy: bool | None = None) -> GraphBuffer:
    call = Operation("reshape", a)
    source = _source(call, a)
    view = None if copy else source.reshaped_view(shape)
    if view is None and copy is not False:
        view = converted(call, source, source.dtype).reshaped_view(shape)
    if view is None:
        raise ValueError(f"only a copy of {source!r} can have the shape {shape}")
    return view


@implements(np.ravel)
def ravel(a: Any) -> GraphBuffer:
    """A view only of elements that are packed in C order, with every size at its maximum."""
    step = a.dtype.itemsize
    for length, stride in zip(map(longest, a.shape[::-1]), a.strides[::-1], strict=True):
        if length > 1 and stride != step:
            return reshape(a, -1, copy=True)
        step *= length
    return reshape(a, -1)


@implements(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> GraphBuffer:
    ones = [place for place, dim in enumerate(a.shape) if dim == 1]
    axes = ones if axis is None else normalize_axis_tuple(axis, a.ndim)
    if not set(axes) <= set(ones):
        raise ValueError(f"squeeze takes axes whose length is always 1, not {axis} of {a!r}")
    return reshape(a, [dim for place, dim in enumerate(a.shape) if place not in axes])


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> GraphBuffer:
    ndim = a.ndim + np.size(axis)
    new, dims = normalize_axis_tuple(axis, ndim), iter(a.shape)
    return reshape(a, [1 if place in new else next(dims) for place in range(ndim)])


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> GraphBuffer:
    return _source(Operation("broadcast_to", array), array).broadcast_to(shape)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[GraphBuffer, ...]:
    call = Operation("broadcast_arrays", args)
    arrays = [_source(call, each) for each in args]
    shape = broadcast_shapes(*[each.shape for each in arrays])
    return tuple(each if each.shape == shape else each.broadcast_to(shape) for each in arrays)


@implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if place in axes else 1) for place in range(m.ndim))]


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order, first, second = (
        list(range(a.ndim)),
        *(normalize_axis_index(e, a.ndim) for e in (axis1, axis2)),
    )
    order[first], order[second] = second, first
    return a.transpose(order)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    # NumPy works out the order, on an array whose lengths number its axes.
    numbered = np.broadcast_to(0, range(a.ndim))
    return a.transpose(np.moveaxis(numbered, source, destination).shape)


# Making arrays


@implements(np.full)
def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any,
) -> GraphBuffer:
    call = Operation("full", like, fill_value)
    value = call.operand(fill_value)
    wanted = Storage.declare(shape, common_dtype(value) if dtype is None else dtype, call.label)
    out = call.result(wanted.shape, wanted.dtype)
    out.is_scalar = False
    return converted(call, value, out.dtype, out)


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> GraphBuffer:
    dtype = a.dtype if dtype is None else dtype
    return full(a.shape if shape is None else shape, fill_value, dtype, like=a)


def _register_filled(value: int, new: Any, like_another: Any) -> None:
    @implements(new)
    def make(
        shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any
    ) -> GraphBuffer:
        return full(shape, value, float if dtype is None else dtype, like=like)

    implements(like_another)(
        lambda a, dtype=None, *, shape=None: _full_like(a, value, dtype, shape=shape)
    )


_register_filled(0, np.zeros, np.zeros_like)
_register_filled(0, np.empty, np.empty_like)
_register_filled(1, np.ones, np.ones_like)


def _count(i: Any, out: Any) -> None:
    out[i] = out.dtype.type(i)


@implements(np.arange)
def _arange(stop: int | Size, /, *, dtype: Any = np.int64, like: Any) -> GraphBuffer:
    call = Operation("arange", like)
    out = call.result([stop], dtype)
    call.add(named(_count, "arange").command(out.shape, out))
    return out


# Joining


def _of_one_length(call: Operation, parts: Sequence[GraphBuffer]) -> list[GraphBuffer]:
    return [call.array(each) for each in with_one_length(call, [*parts], parts[0].ndim)]


@implements(np.concatenate)
def concatenate(arrays: Sequence[Any], /, axis: int | None = 0, *, dtype: Any = None) -> Any:
    call = Operation("concatenate", arrays)
    parts = [call.array(each) for each in arrays]
    if axis is None:
        parts, axis = [reshape(each, -1) for each in parts], 0
    axis = normalize_axis_index(axis, parts[0].ndim)
    if axis:
        parts = _of_one_length(call, parts)
    rests = {(each.ndim, each.shape[:axis], each.shape[axis + 1 :]) for each in parts}
    if len(rests) > 1:
        shapes = ", ".join(str(each.shape) for each in parts)
        raise ValueError(f"{call.label}: the shapes {shapes} differ in more than axis {axis}")
    if not axis and any(found_length(each.shape) for each in parts):
        raise lacking("np.concatenate along a length that is found on the device")
    ends: list[Any] = [0]
    for each in parts:
        ends.append(ends[-1] + each.shape[axis])
    _, before, after = rests.pop()
    out = call.result((*before, ends[-1], *after), common_dtype(*parts) if dtype is None else dtype)
    for each, start, stop in zip(parts, ends, ends[1:], strict=False):
        converted(call, each, out.dtype, out[along(axis, slice(start, stop))])
    return out


@implements(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Any:
    call = Operation("stack", arrays)
    parts = _of_one_length(call, [call.array(each) for each in arrays])
    if len({each.shape for each in parts}) > 1:
        raise ValueError(f"{call.label} needs one shape, not {[each.shape for each in parts]}")
    shape, axis = parts[0].shape, normalize_axis_index(axis, parts[0].ndim + 1)
    dtype = common_dtype(*parts) if dtype is None else dtype
    out = call.result((*shape[:axis], len(parts), *shape[axis:]), dtype)
    for place, each in enumerate(parts):
        converted(call, each, out.dtype, out[(*along(axis, place), ...)])
    return out


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    call = Operation("outer", a, b)
    return reshape(call.array(a), -1)[:, None] * reshape(call.array(b), -1)


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    axis, subtract = (
        normalize_axis_index(axis, a.ndim),
        np.not_equal if a.dtype == bool else np.subtract,
    )
    for _ in range(n):
        a = subtract(a[along(axis, slice(1, None))], a[along(axis, slice(-1))])
    return a
