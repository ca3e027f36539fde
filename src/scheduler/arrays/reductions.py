"""Sums, extremes, and the statistics that are made of them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from runtime import ArgMax, ArgMin, Max, Min, Prod, Reducer, Sum, reduce
from scheduler.arrays.buffer import GraphBuffer, implements, lacking
from scheduler.arrays.elementwise import astype
from scheduler.arrays.lengths import (
    at_capacity,
    extreme_value,
    found_length,
    padded,
    require_length,
)
from scheduler.arrays.operands import Operation


def _axes(x: GraphBuffer, axis: Any) -> tuple[int, ...]:
    if axis is None or (not x.ndim and axis in (0, -1)):
        return tuple(range(x.ndim))
    return tuple(normalize_axis_tuple(axis, x.ndim))


def fold(
    call: Operation, reducer: type[Reducer], x: GraphBuffer, axis: Any, out: GraphBuffer
) -> None:
    """Add the nodes that reduce `x` into a buffer of `reduced_shape`."""
    axes, found = _axes(x, axis), found_length(x.shape)
    if found and out.ndim and 0 in axes:
        if reducer not in (Sum, Prod):
            x = x.resized(require_length(call, found, 1))
        most = extreme_value(x.dtype, greatest=reducer in (Min, ArgMin))
        x = padded(call, x, 0 if reducer is Sum else 1 if reducer is Prod else most)
    elif found and out.ndim:
        x, out = at_capacity(x), at_capacity(out)
    call.add(reduce(x, reducer(out), axis=axes))


def reduced_shape(x: GraphBuffer, axis: Any) -> list[Any]:
    axes = _axes(x, axis)
    return [dim for place, dim in enumerate(x.shape) if place not in axes]


def _reduced(
    name: str, reducer: type[Reducer], a: Any, axis: Any, keepdims: bool, dtype: Any = None
) -> GraphBuffer:
    call = Operation(name, a)
    x = call.array(a)
    if dtype is not None and not np.can_cast(x.dtype, dtype):
        x = astype(x, dtype)
    out = call.result(
        reduced_shape(x, axis), reducer.result_dtype(x.dtype) if dtype is None else dtype
    )
    fold(call, reducer, x, axis, out)
    axes = _axes(x, axis)
    new = [None if place in axes else slice(None) for place in range(x.ndim)]
    if not (keepdims and new):
        return out
    out.is_scalar = False
    return out[tuple(new)]


@implements(np.sum)
def total(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> GraphBuffer:
    return _reduced("sum", Sum, a, axis, keepdims, dtype)


@implements(np.prod)
def _prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> GraphBuffer:
    return _reduced("prod", Prod, a, axis, keepdims, dtype)


def _register(reducer: type[Reducer], dtype: Any, *functions: Any) -> None:
    @implements(*functions)
    def reduction(a: Any, axis: Any = None, *, keepdims: bool = False) -> GraphBuffer:
        if reducer in (ArgMin, ArgMax) and isinstance(axis, tuple):
            raise TypeError(f"{functions[0].__name__} takes one axis, not {axis}")
        return _reduced(functions[0].__name__, reducer, a, axis, keepdims, dtype)


_register(Min, None, np.min, np.amin)
_register(Max, None, np.max, np.amax)
_register(ArgMin, None, np.argmin)
_register(ArgMax, None, np.argmax)
_register(Sum, bool, np.any)
_register(Prod, bool, np.all)

_UFUNC_REDUCTIONS: dict[np.ufunc, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.minimum: np.min,
    np.maximum: np.max,
    np.logical_or: np.any,
    np.logical_and: np.all,
}


@implements("reduce")
def _reduce(ufunc: np.ufunc, array: Any, axis: Any = 0, **keywords: Any) -> Any:
    if ufunc not in _UFUNC_REDUCTIONS:
        raise lacking(f"np.{ufunc.__name__}.reduce")
    return _UFUNC_REDUCTIONS[ufunc](array, axis, **keywords)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> GraphBuffer:
    return total(astype(a, bool, copy=False), axis, keepdims=keepdims)


def _count(x: GraphBuffer, axis: Any, less: float, dtype: np.dtype[Any]) -> Any:
    """How many values go into each result, less some. A buffer, if that is not known now."""
    found, axes = found_length(x.shape), _axes(x, axis)
    count: Any = 1
    for place in reversed(axes):
        count = (found.length if found and not place else x.shape[place]) * count
    if isinstance(count, int):
        return max(count - less, 0)
    if not less and not isinstance(count, GraphBuffer):
        return count
    return np.maximum(np.full((), count, np.finfo(dtype).dtype, like=x) - less, 0)


def _working_dtype(x: GraphBuffer, dtype: Any) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """The dtype of a mean, and the one that it is worked out in."""
    result = np.dtype(dtype or (np.float64 if x.dtype.kind in "biu" else x.dtype))
    if result.kind in "biu":
        raise lacking(f"a mean or a variance in {result}")
    return result, np.dtype(np.float32) if result.itemsize == 2 else result


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    result, working = _working_dtype(a, dtype)
    sums = _reduced("mean", Sum, a, axis, keepdims, working)
    return astype(sums / _count(a, axis, 0, working), result, copy=False)


def _squared_size(x: Any) -> Any:
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


@implements(np.var)
def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    result, working = _working_dtype(a, dtype)
    squares = _squared_size(a - mean(a, axis, working, keepdims=axis is not None))
    variance = _reduced("var", Sum, squares, axis, keepdims) / _count(a, axis, ddof, working)
    return astype(variance, np.zeros((), result).real.dtype, copy=False)


@implements(np.std)
def _std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    return np.sqrt(_var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    result, working = _working_dtype(x, None)
    values, count = astype(x, working, copy=False), len(_axes(x, axis))
    norm: Any
    if ord is None or (ord, count) in ((2, 1), ("fro", 2)):
        norm = np.sqrt(_reduced("norm", Sum, _squared_size(values), axis, keepdims))
    elif count != 1 or isinstance(ord, str):
        raise lacking(f"np.linalg.norm with ord={ord!r} over {count} axes")
    elif abs(ord) == np.inf:
        norm = _reduced("norm", Max if ord > 0 else Min, abs(values), axis, keepdims)
    elif ord == 0:
        norm = total(values != 0, axis, keepdims=keepdims)
    else:
        norm = total(abs(values) if ord == 1 else abs(values) ** ord, axis, keepdims=keepdims)
        norm = norm if ord == 1 else norm ** (1 / ord)
    return astype(norm, np.zeros((), result).real.dtype, copy=False)
