"""Ufuncs, and the other functions that compute each element by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from runtime import Kernel, KernelError, Size
from runtime.lowlevel import UFUNCS, Storage, finite_scalar
from scheduler.arrays.buffer import GraphBuffer, implements, lacking
from scheduler.arrays.lengths import trimmed, with_one_length
from scheduler.arrays.operands import (
    Operand,
    Operation,
    Shape,
    broadcast_shapes,
    element,
    named,
    spread,
)
from scheduler.ir.builder import Moment

_DType = np.dtype[Any]
_COMPARISONS = np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal
_FITS_ANY_FLOAT = 65000
_LONGEST_FORMULA = 6  # operations


def _same(value: Any) -> Any:
    return value


@cache
def _kernel(name: str, function: Any, dtypes: tuple[_DType | None, ...], result: _DType) -> Kernel:
    """Stores `function` of the operands, each cast first unless its dtype is None."""
    first, second, third, *_ = [each.type if each else _same for each in (*dtypes, None, None)]
    cast = result.type

    def of_one(index: Any, out: Any, a: Any) -> None:
        out[index] = cast(function(first(element(a, index))))

    def of_two(index: Any, out: Any, a: Any, b: Any) -> None:
        out[index] = cast(function(first(element(a, index)), second(element(b, index))))

    def of_three(index: Any, out: Any, a: Any, b: Any, c: Any) -> None:
        pair = first(element(a, index)), second(element(b, index))
        out[index] = cast(function(*pair, third(element(c, index))))

    return named((of_one, of_two, of_three)[len(dtypes) - 1], name)


class _Formula(NamedTuple):
    """How a scalar was computed, and when each buffer that matters had the values for that."""

    kernel: Kernel
    operands: Sequence[Operand]
    moments: list[Moment]
    length: int


def _inlined(call: Operation, value: Operand, shape: Shape) -> Operand:
    """A scalar such as `a / b`, or a window of a padded array, computed again by every item.

    That fuses with the operation, and saves a launch.
    """
    if not isinstance(value, GraphBuffer) or not shape:
        return value
    if value.shape == shape and (window := call.builder.paddings.get(value.storage)):
        return call.array(window(call, value))
    if not (formula := value.formula):
        return value
    buffers = [each for each in (value, *formula.operands) if isinstance(each, GraphBuffer)]
    if not all(map(call.builder.is_unchanged, buffers, formula.moments)):
        return value
    out = call.result(shape, value.dtype)
    call.add(
        formula.kernel.command(shape, out, *[_inlined(call, e, shape) for e in formula.operands])
    )
    return out


def apply(
    call: Operation,
    function: Any,
    operands: Sequence[Operand],
    dtypes: Sequence[_DType | None],
    dtype: _DType,
    out: GraphBuffer | None = None,
) -> GraphBuffer:
    """Add the kernel for a function in the kernel subset, and give the buffer that it writes."""
    given = [*operands, *([] if out is None else [out])]
    buffers = [each for each in given if isinstance(each, GraphBuffer)]
    if not all(each.fixed for each in buffers):
        given[: len(operands)] = [trimmed(each, buffers) for each in operands]
        given = with_one_length(call, given, max([each.ndim for each in buffers]))
        buffers = [each for each in given if isinstance(each, GraphBuffer)]
    shape = broadcast_shapes((), *[each.shape for each in buffers])
    if out is not None and buffers[-1].shape != shape:
        raise ValueError(f"{call.label} cannot store values of shape {shape} in {out!r}")
    operands = [spread(_inlined(call, each, shape), shape) for each in given[: len(operands)]]
    target = call.result(shape, dtype) if out is None else buffers[-1]
    if out is not None and any(_clashes(each, target) for each in operands):
        # As in NumPy, all of the operands are read before any element is written.
        apply(call, _same, [apply(call, function, operands, dtypes, dtype)], [None], dtype, target)
        return out
    # Copies are the same whatever they are for, so they share their compiled kernels.
    kernel = _kernel(
        "copy" if function is _same else call.name, function, tuple(dtypes), target.dtype
    )
    try:
        command, first = kernel.command(shape, target, *operands), operands[0]
    except KernelError as error:
        raise call.refusal(error) from None
    if function is _same and isinstance(first, GraphBuffer):
        command.is_plain_copy = (first.shape, first.dtype) == (shape, target.dtype)
    call.add(command)
    if out is None and not shape:
        length = 1 + sum(each.formula.length for each in buffers if each.formula)
        moments = list(map(call.builder.now, (target, *buffers)))
        if length <= _LONGEST_FORMULA:
            target.formula = _Formula(kernel, operands, moments, length)
    return target if out is None else out


def _clashes(operand: Operand, out: GraphBuffer) -> bool:
    return isinstance(operand, GraphBuffer) and operand.overlaps(out) and not operand.same_view(out)


def kind_of(value: Operand) -> Any:
    """Its dtype, or its type if it is a Python number, which takes on another operand's dtype."""
    if isinstance(value, GraphBuffer | np.generic):
        return value.dtype
    if isinstance(value, bool):
        return np.dtype(bool)
    return float if isinstance(value, float) else complex if isinstance(value, complex) else int


def common_dtype(*values: Operand) -> _DType:
    return np.result_type(*[e() if isinstance(e, type) else e for e in map(kind_of, values)])


def as_dtype(call: Operation, value: Operand, dtype: _DType) -> Operand:
    """A Python number as a NumPy one. It must fit."""
    if isinstance(value, GraphBuffer | np.generic):
        return value
    if isinstance(value, Size):
        as_dtype(call, value.max, dtype)
        return value
    plain = dtype.kind in "biu" or (type(value) is not complex and abs(value) < _FITS_ANY_FLOAT)
    number: Operand = dtype.type(value) if plain else finite_scalar(call.label, value, dtype)
    return number


@cache
def _loop(ufunc: np.ufunc, kinds: tuple[Any, ...], dtype: _DType | None) -> tuple[_DType, ...]:
    if ufunc.__name__ not in UFUNCS:
        raise lacking(f"np.{ufunc.__name__}")
    signature = {"signature": (None,) * ufunc.nin + (dtype,)} if dtype else {}
    found: tuple[_DType, ...] = ufunc.resolve_dtypes((*kinds, None), **signature)  # type: ignore[arg-type]
    return found


@implements("__call__")
def call_ufunc(ufunc: np.ufunc, *inputs: Any, out: Any = None, dtype: Any = None) -> GraphBuffer:
    call = Operation(ufunc.__name__, inputs, out)
    operands = list(map(call.operand, inputs))
    kinds = tuple(map(kind_of, operands))
    *dtypes, result = _loop(ufunc, kinds, None if dtype is None else np.dtype(dtype))
    target = None if out is None else call.target(out[0])
    if target is not None and not np.can_cast(result, target.dtype, "same_kind"):
        raise TypeError(f"{call.label} gives {result}, which cannot be stored in {target!r}")
    casts: list[_DType | None] = [*dtypes]
    if ufunc is np.power and not isinstance(exponent := operands[1], GraphBuffer | Size):
        if result.kind == "i" and exponent < 0:  # type: ignore[operator]
            raise ValueError(f"{call.label}: an integer cannot be raised to a negative power")
        if exponent == 2 or (exponent == 0.5 and result.kind == "f"):
            ufunc, operands, casts = (
                np.square if exponent == 2 else np.sqrt,
                operands[:1],
                casts[:1],
            )
    for place, each in enumerate(operands):
        if ufunc in _COMPARISONS and kinds[place] is int and dtypes[place].kind in "iu":
            casts[place] = None  # it need not fit the other's dtype
            operands[place] = _comparable(each) if isinstance(each, int) else each
        else:
            operands[place] = as_dtype(call, each, dtypes[place])
    return apply(call, ufunc, operands, casts, result, target)


def _comparable(number: int) -> Operand:
    """What a kernel can take, and compares with any integer of 64 bits as this does."""
    if not -(1 << 63) <= number < 1 << 64:
        return np.float64(np.inf if number > 0 else -np.inf)
    return np.uint64(number) if number >= 1 << 63 else number


@implements("outer")
def outer(ufunc: np.ufunc, a: Any, b: Any, **keywords: Any) -> Any:
    call = Operation(ufunc.__name__, a, b)
    first, second = call.array(a), call.array(b)
    return ufunc(first[(..., *[None] * second.ndim)], second, **keywords)


@implements(np.divmod)
def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    return np.floor_divide(a, b), np.remainder(a, b)


def check_cast(call: Operation, value: Operand, dtype: _DType) -> None:
    if dtype.kind not in "bc" and common_dtype(value).kind == "c":
        raise TypeError(f"{call.label} would drop the imaginary part: take .real or abs() first")


def converted(
    call: Operation, value: Operand, dtype: _DType, out: GraphBuffer | None = None
) -> GraphBuffer:
    """A copy in a dtype, cast as NumPy's assignments cast."""
    check_cast(call, value, dtype)
    return apply(call, _same, [as_dtype(call, value, dtype)], [None], dtype, out)


@implements(np.astype)
def astype(x: Any, dtype: DTypeLike, /, *, copy: bool = True) -> GraphBuffer:
    call, wanted = Operation("astype", x), Storage.declare((), dtype, "astype").dtype
    source = call.array(x)
    result = source if source.dtype == wanted and not copy else converted(call, source, wanted)
    result.is_scalar = source.is_scalar
    return result


@implements(np.copy)
def copy(a: Any) -> GraphBuffer:
    call = Operation("copy", a)
    result = converted(call, source := call.array(a), source.dtype)
    result.is_scalar = False
    return result


def where(condition: Any, x: Any, y: Any, /) -> GraphBuffer:
    call = Operation("where", condition, x, y)
    test, *arms = map(call.operand, (condition, x, y))
    dtype = common_dtype(*arms)
    operands = [test, *[as_dtype(call, each, dtype) for each in arms]]
    result = apply(call, np.where, operands, [np.dtype(bool), dtype, dtype], dtype)
    result.is_scalar = False
    return result


@implements(np.clip)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> GraphBuffer:
    call = Operation("clip", a, a_min, a_max, min, max, out)
    result = source = call.array(a)
    bounds = (min if a_min is None else a_min), (max if a_max is None else a_max)
    for ufunc, bound, lower in zip((np.maximum, np.minimum), bounds, (True, False), strict=True):
        if type(bound) is int and source.dtype.kind in "iu":  # beyond the dtype, it is no bound
            info = np.iinfo(source.dtype)
            bound = None if (bound <= info.min if lower else bound >= info.max) else bound
        if bound is not None:
            result = call_ufunc(ufunc, result, bound)
    if out is not None:
        return call_ufunc(np.maximum, result, result, out=(out,))
    return source.copy() if result is source else result


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind in "iu" and decimals >= 0:
        return a.copy()
    if a.dtype.kind == "c":
        result = copy(a)
        result.real, result.imag = _round(a.real, decimals), _round(a.imag, decimals)
        result.is_scalar = not a.ndim
        return result
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (np.rint(a / scale) * scale).astype(a.dtype, copy=False)
    return np.rint(a * scale) / scale if decimals else np.rint(a)


def _part(place: int) -> Callable[[Any], Any]:
    def part(val: Any) -> Any:
        call = Operation("imag" if place else "real", val)
        x = call.array(val)
        if x.dtype.kind == "c":
            result = x[..., None].view(np.finfo(x.dtype).dtype)[..., place]
        else:
            result = call.array(x.dtype.type(0)).broadcast_to(x.shape) if place else x
        result.is_scalar = x.is_scalar
        return result

    return part


implements(np.real)(_part(0))
implements(np.imag)(_part(1))


@implements(np.angle)
def _angle(z: Any) -> Any:
    return np.arctan2(z.imag, z.real)
