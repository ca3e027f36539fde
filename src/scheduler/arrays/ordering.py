"""Scans, sorts and searches. `runtime.algorithms` has their commands, along the last axis."""

from __future__ import annotations

import operator
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runtime import Sum
from runtime.lowlevel import algorithms
from scheduler.arrays.buffer import GraphBuffer, implements, lacking
from scheduler.arrays.elementwise import astype, common_dtype
from scheduler.arrays.lengths import (
    at_capacity,
    extreme_value,
    found_length,
    padded,
    require_length,
    with_one_length,
)
from scheduler.arrays.operands import Operation, longest, named
from scheduler.arrays.shapes import moveaxis, reshape


def _lines(call: Operation, a: Any, axis: int | None) -> tuple[GraphBuffer, int]:
    x = call.array(a)
    x = reshape(x, -1) if axis is None or not x.ndim else x
    return x, normalize_axis_index(axis or 0, x.ndim)


def _last(x: GraphBuffer, axis: int) -> Any:
    return moveaxis(at_capacity(x), axis, -1)


def _check_ordered(call: Operation, x: GraphBuffer) -> None:
    if x.dtype.kind == "c":
        raise TypeError(f"{call.label} needs values that have an order, not {x.dtype}")


def _scan(name: str, ufunc: np.ufunc, a: Any, axis: int | None, dtype: Any) -> GraphBuffer:
    call = Operation(name, a)
    x, axis = _lines(call, a, axis)
    if ufunc in (np.minimum, np.maximum):
        _check_ordered(call, x)
    elif dtype is None:
        dtype = Sum.result_dtype(x.dtype)
    out = call.result(x.shape, x.dtype if dtype is None else dtype)
    x = x if np.can_cast(x.dtype, out.dtype) else astype(x, out.dtype)
    call.add(*algorithms.scan(ufunc.__name__, _last(x, axis), _last(out, axis), call.result))
    return out


implements(np.cumsum)(lambda a, axis=None, dtype=None: _scan("cumsum", np.add, a, axis, dtype))
implements(np.cumprod)(
    lambda a, axis=None, dtype=None: _scan("cumprod", np.multiply, a, axis, dtype)
)


@implements("accumulate")
def _accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> GraphBuffer:
    name = f"{ufunc.__name__}.accumulate"
    if ufunc not in (np.add, np.multiply, np.minimum, np.maximum):
        raise lacking(f"np.{name}")
    return _scan(name, ufunc, array, axis, dtype)


def _sorted(name: Literal["sort", "argsort"], a: Any, axis: int | None) -> GraphBuffer:
    call = Operation(name, a)
    x, axis = _lines(call, a, axis)
    _check_ordered(call, x)
    out = call.result(x.shape, x.dtype if name == "sort" else np.int64)
    if not axis:  # the sort is stable, so what fills the unused room stays last
        x = padded(
            call, x, extreme_value(x.dtype, greatest=True) if x.dtype.kind in "biu" else np.nan
        )
    values, places = (_last(out, axis), None) if name == "sort" else (None, _last(out, axis))
    call.add(*algorithms.sort(_last(x, axis), values, places, call.result))
    return out


@implements(np.sort)
def _sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> GraphBuffer:
    return _sorted("sort", a, axis)


@implements(np.argsort)
def _argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> GraphBuffer:
    return _sorted("argsort", a, axis)


def top_k(call: Operation, a: Any, k: int) -> tuple[GraphBuffer, GraphBuffer]:
    x, k = call.array(a), operator.index(k)
    _check_ordered(call, x)
    if not x.ndim or not 0 <= k <= longest(x.shape[-1]):
        raise ValueError(f"{call.label} cannot take {k} values along the last axis of {x!r}")
    values, places = (call.result((*x.shape[:-1], k), each) for each in (x.dtype, np.int64))
    if (found := found_length(x.shape)) and x.ndim == 1:
        # The lower index wins a tie, so no filler is taken while there are values enough.
        x = padded(
            call, x.resized(require_length(call, found, k)), extreme_value(x.dtype, greatest=False)
        )
    call.add(
        *algorithms.top_k(at_capacity(x), at_capacity(values), at_capacity(places), call.result)
    )
    return values, places


def partition(call: Operation, a: Any, chosen: Any) -> tuple[GraphBuffer, GraphBuffer]:
    x, mask = map(call.array, with_one_length(call, [call.array(a), call.array(chosen)], 1))
    if x.ndim != 1 or mask.shape != x.shape or mask.dtype != bool:
        raise ValueError(
            f"{call.label} takes a vector and a mask of its shape, not {x!r}, {mask!r}"
        )
    out, count = call.result(x.shape, x.dtype), call.result((), np.int64)
    given = padded(call, mask, False), at_capacity(x), at_capacity(out)
    call.add(*algorithms.compact(*given, count, call.result, rest=True))
    return out, count


def _goes_before(first: Any, second: Any) -> Any:
    return first < second or (second != second and first == first)


def _search(index: Any, table: Any, values: Any, common: Any, right: Any, out: Any) -> None:
    wanted, low, high = common(values[index]), 0, len(table)
    while low < high:
        middle = (low + high) // 2
        entry = common(table[middle])
        if not _goes_before(wanted, entry) if right else _goes_before(entry, wanted):
            low = middle + 1
        else:
            high = middle
    out[index] = low


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> GraphBuffer:
    call = Operation("searchsorted", a, v)
    table, values = call.array(a), call.array(v)
    if table.ndim != 1 or side not in ("left", "right"):
        raise ValueError(f"{call.label} searches a vector from the 'left' or the 'right'")
    for each in table, values:
        _check_ordered(call, each)
    out, common = call.result(values.shape, np.int64), common_dtype(table, values).type
    call.add(
        named(_search, call.name).command(out.shape, table, values, common, side == "right", out)
    )
    return out
