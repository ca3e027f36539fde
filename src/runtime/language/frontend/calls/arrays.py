"""The functions and methods that make private arrays, or take an array whole."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from runtime.language import operations
from runtime.language.frontend.arrays import copies, vectors, views
from runtime.language.frontend.arrays.views import ONE, ZERO
from runtime.language.frontend.calls.numbers import dtype_of, shape_of
from runtime.language.frontend.tree_builder import TreeBuilder
from runtime.language.frontend.values import (
    NONE,
    Array,
    ListDisplay,
    Stored,
    Value,
    Values,
    Vector,
    describe,
    is_array,
    is_list,
)
from runtime.language.operations import FALSE, TRUE, cast, constant, select, ufunc
from runtime.language.tree import Expression
from runtime.language.types import BOOL, NUMPY_BOOL, Refusal

# Making arrays


def _full(builder: TreeBuilder, shape: Value, fill_value: Value, dtype: Value = NONE) -> Value:
    lengths = shape_of(builder, shape, "a private array")
    given = copies.vector(builder, fill_value, None if dtype == NONE else dtype_of(dtype))
    builder.check_private_bytes(math.prod(lengths) * given.type.size)
    saved = views.map_elements(builder.saved, given.elements)
    try:
        return Vector(np.broadcast_to(saved.elements, lengths), given.type)
    except ValueError:
        raise Refusal(f"{describe(fill_value)} cannot fill an array of shape {lengths}") from None


def _filled(value: float, builder: TreeBuilder, shape: Value, dtype: Value = NONE) -> Value:
    return _full(builder, shape, constant(value), dtype)


def _full_like(builder: TreeBuilder, a: Value, fill_value: Value, dtype: Value = NONE) -> Value:
    array = vectors.as_array(builder, a)
    type = views.element_type(builder, array).strong if dtype == NONE else dtype_of(dtype)
    lengths = tuple(map(constant, copies.vector_shape(builder, array)))
    return _full(builder, lengths, copies.vector(builder, fill_value, type))


def _filled_like(value: float, builder: TreeBuilder, a: Value, dtype: Value = NONE) -> Value:
    return _full_like(builder, a, constant(value), dtype)


def _identity(builder: TreeBuilder, n: Value, *, dtype: Value = NONE) -> Value:
    (length,) = shape_of(builder, builder.number(n), "a private array")
    builder.check_private_bytes(length * length)
    rows = tuple(tuple(map(constant, row)) for row in np.eye(length).tolist())
    return _array(builder, rows, dtype)


def _array(builder: TreeBuilder, object: Value, dtype: Value = NONE) -> Value:
    if is_array(object) and not is_list(object) and dtype == NONE:
        return _copy(builder, object)
    result = copies.vector(builder, object, None if dtype == NONE else dtype_of(dtype))
    return result if result.elements.ndim else result.elements.item()


def _as_array(builder: TreeBuilder, a: Value, dtype: Value = NONE) -> Value:
    array = vectors.as_array(builder, a)
    same = dtype == NONE or dtype_of(dtype) == views.element_type(builder, array)
    return array if same else _array(builder, a, dtype)


def _copy(builder: TreeBuilder, a: Value) -> Value:
    if is_list(a) and isinstance(a, Stored) and len(views.shape(builder, a)) > 1:
        raise Refusal("a copy of a list of lists would share its rows: use an array")
    return copies.copied(builder, a) if isinstance(a, Stored) and is_array(a) else a


def _flatten(builder: TreeBuilder, a: Value) -> Value:
    result = copies.vector(builder, a)
    return Vector(result.elements.ravel(), result.type)


def _fill(builder: TreeBuilder, a: Array, value: Value) -> Value:
    copies.assign(builder, copies.stored(builder, a), builder.number(value))
    return NONE


def unpacked(builder: TreeBuilder, value: Value) -> Values:
    """As `tuple(value)`."""
    if isinstance(value, tuple):
        return tuple(value)
    if not isinstance(value, Array) or not is_array(value):
        raise Refusal(f"expected a tuple or an array, not {describe(value)}")
    if len(views.shape(builder, value)) == 1:
        return tuple(copies.elements(builder, value))
    array = copies.stored(builder, value)
    first = views.subscript(
        builder, array, [views.Slice(), *[ZERO] * (len(views.shape(builder, array)) - 1)]
    )
    (count,) = copies.vector_shape(builder, first)
    return tuple(views.subscript(builder, array, [constant(k)]) for k in range(count))


# Python's functions of a sequence


def _length(builder: TreeBuilder, value: Value, /) -> Value:
    if isinstance(value, Array) and is_array(value):
        return views.shape(builder, value)[0]
    if not isinstance(value, tuple):
        raise Refusal(f"{describe(value)} has no length: len takes an array or a tuple")
    return constant(len(value))


def _ndim(builder: TreeBuilder, a: Value) -> Value:
    if isinstance(a, tuple):
        return constant(copies.elements(builder, a).ndim if a else 1)
    return constant(len(views.shape(builder, a)) if isinstance(a, Array) else 0)


def _line(builder: TreeBuilder, value: Value, name: str) -> Array:
    if not isinstance(value, Array) or not is_array(value):
        raise Refusal(f"{name} takes a tuple or an array, not {describe(value)}")
    if len(views.shape(builder, value)) > 1:
        raise Refusal(
            f"Python's {name} takes one axis: loop over rows, or use np.{name} for all elements"
        )
    return value


def _python_sum(builder: TreeBuilder, values: Value, /, start: Value = ZERO) -> Value:
    add = partial(builder.apply, "add")
    if isinstance(values, tuple):
        vectors.refuse_lists(*values)
        builder.count(len(values))
        return reduce(partial(vectors.elementwise, builder, add), values, start)
    array, first = _line(builder, values, "sum"), builder.number(start)
    type = operations.apply_operator("add", first, vectors.sample(builder, array)).type
    return vectors.fold(builder, [array], builder.checked_cast(first, type), add)


def _python_extreme(name: str, builder: TreeBuilder, first: Value, /, *others: Value) -> Value:
    def pick(left: Expression, right: Expression) -> Expression:
        return builder.shallow(
            operations.extreme("lesser" if name == "min" else "greater", left, right)
        )

    values = (first, *others) if others else first
    if not isinstance(values, tuple):
        array = _line(builder, values, name)
        return vectors.fold(builder, [array], vectors.first_element(builder, array, name), pick)
    if not values:
        raise Refusal("an empty tuple has no minimum or maximum")
    builder.count(len(values))
    return reduce(pick, map(builder.number, values))


def _python_logic(name: str, builder: TreeBuilder, values: Value, /) -> Value:
    if values == ():
        return constant(name == "all")
    if isinstance(values, tuple):
        values = tuple(operations.truth(builder.number(each)) for each in values)
    return cast(
        _logic(name, builder, _line(builder, vectors.as_array(builder, values), name)), BOOL
    )


def _sorted(builder: TreeBuilder, values: Value, /) -> Value:
    found = copies.elements(builder, values)
    if found.ndim != 1:
        raise Refusal("a kernel sorts along one axis only: use .flatten(), or sort each row")
    same = views.map_elements(lambda each: each, found)
    return ListDisplay(vectors.in_order(builder, same.elements).elements)


# NumPy's


def _of_array(function: Callable[..., Value], *first: object) -> Callable[..., Value]:
    """The handler of a reduction of all of an array's elements."""

    def handle(builder: TreeBuilder, a: Value, axis: Value = NONE) -> Value:
        array = vectors.as_array(builder, a)
        if axis != NONE and (
            len(views.shape(builder, array)) > 1 or axis not in (ZERO, constant(-1))
        ):
            raise Refusal("in a kernel this reduces the whole array: loop over its rows instead")
        return function(*first, builder, array)

    return handle


def _sum(builder: TreeBuilder, array: Array) -> Value:
    return vectors.add_up(builder, [array], vectors.summand)


def _product(builder: TreeBuilder, array: Array) -> Value:
    first = cast(ONE, vectors.summand(vectors.sample(builder, array)).type)
    return vectors.fold(builder, [array], first, partial(builder.apply, "multiply"))


def _mean(builder: TreeBuilder, array: Array) -> Value:
    total = vectors.add_up(builder, [array], vectors.inexact)
    return operations.apply_operator("divide", total, vectors.size(builder, array))


def _extreme(name: str, builder: TreeBuilder, array: Array) -> Value:
    views.constant_shape(builder, array)
    first = vectors.first_element(builder, array, name)
    return vectors.fold(builder, [array], first, partial(ufunc, name))


def _place(comparison: str, builder: TreeBuilder, array: Array) -> Value:
    return vectors.place_of_extreme(builder, array, comparison)


def _logic(name: str, builder: TreeBuilder, array: Array) -> Expression:
    first, join = (TRUE, "logical_and") if name == "all" else (FALSE, "logical_or")
    return vectors.fold(builder, [array], cast(first, NUMPY_BOOL), partial(ufunc, join))


def _median(builder: TreeBuilder, array: Array) -> Value:
    ordered = vectors.in_order(builder, copies.elements(builder, array)).elements
    last = vectors.inexact(ordered[-1])
    middle = vectors.inexact(ordered[len(ordered) // 2])
    if len(ordered) % 2 == 0:
        total = ufunc("add", vectors.inexact(ordered[len(ordered) // 2 - 1]), middle)
        middle = ufunc("divide", total, constant(2))
    return select(ufunc("isnan", last), last, middle)


def _sort(builder: TreeBuilder, a: Value) -> Value:
    ordered = _sorted(builder, vectors.as_array(builder, a))
    found = copies.elements(builder, ordered)
    return Vector(found, found[0].type)


def _sort_in_place(builder: TreeBuilder, a: Array) -> Value:
    array = copies.stored(builder, a)
    copies.assign(builder, array, _sorted(builder, array))
    return NONE


def _dot(builder: TreeBuilder, a: Value, b: Value) -> Value:
    if all(is_array(each) or isinstance(each, tuple) for each in (a, b)):
        return vectors.product(builder, a, b)
    return vectors.elementwise(builder, partial(builder.apply, "multiply"), a, b)


def _outer(builder: TreeBuilder, a: Value, b: Value) -> Value:
    left, right = (copies.vector(builder, each).elements.ravel() for each in (a, b))
    builder.count(left.size * right.size)
    return views.map_elements(partial(builder.apply, "multiply"), left[:, None], right)


def _transpose(builder: TreeBuilder, a: Value) -> Value:
    return views.transposed(builder, vectors.as_array(builder, a))


_REDUCTIONS = {
    "sum": _of_array(_sum),
    "prod": _of_array(_product),
    "mean": _of_array(_mean),
    "min": _of_array(_extreme, "minimum"),
    "max": _of_array(_extreme, "maximum"),
    "argmin": _of_array(_place, "less"),
    "argmax": _of_array(_place, "greater"),
    "any": _of_array(_logic, "any"),
    "all": _of_array(_logic, "all"),
}
LIST_METHODS: dict[str, Callable[..., Value]] = {"copy": _copy, "sort": _sort_in_place}
METHODS: dict[str, Callable[..., Value]] = {
    **_REDUCTIONS,
    **LIST_METHODS,
    "dot": _dot,
    "fill": _fill,
    "flatten": _flatten,
    "transpose": _transpose,
}
HANDLERS: dict[object, Callable[..., Value]] = {
    len: _length,
    sum: _python_sum,
    sorted: _sorted,
    tuple: unpacked,
    min: partial(_python_extreme, "min"),
    max: partial(_python_extreme, "max"),
    any: partial(_python_logic, "any"),
    all: partial(_python_logic, "all"),
    **{getattr(np, name): handler for name, handler in _REDUCTIONS.items()},
    np.ndim: _ndim,
    np.full: _full,
    np.zeros: partial(_filled, 0.0),
    np.empty: partial(_filled, 0.0),
    np.ones: partial(_filled, 1.0),
    np.full_like: _full_like,
    np.zeros_like: partial(_filled_like, 0),
    np.empty_like: partial(_filled_like, 0),
    np.ones_like: partial(_filled_like, 1),
    np.eye: _identity,
    np.identity: _identity,
    np.array: _array,
    np.asarray: _as_array,
    np.copy: lambda builder, a: _array(builder, a),
    np.median: _of_array(_median),
    np.sort: _sort,
    np.dot: _dot,
    np.matmul: vectors.product,
    np.outer: _outer,
    np.cross: vectors.cross,
    np.transpose: _transpose,
    np.linalg.norm: lambda builder, x: vectors.norm(builder, vectors.as_array(builder, x)),
}
