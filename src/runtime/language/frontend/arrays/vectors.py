"""Arithmetic on small arrays, and reductions of any array to a number."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.language import operations, tree
from runtime.language.frontend import checks
from runtime.language.frontend.arrays import copies, views
from runtime.language.frontend.arrays.views import MOST_UNROLLED, ZERO, Indices
from runtime.language.frontend.tree_builder import TreeBuilder
from runtime.language.frontend.values import Array, Value, Vector, describe, is_array, is_list
from runtime.language.operations import apply_operator, cast, constant, select, truth, ufunc
from runtime.language.tree import Constant, Expression
from runtime.language.types import (
    FLOAT64,
    INT,
    INT32,
    INT64,
    UINT64,
    WIDENED_INT,
    Refusal,
    promote,
)

_MOST_SORTED = 128  # elements; a network for n of them takes about n log²(n) / 4 comparisons


def refuse_lists(*values: Value) -> None:
    if any(map(is_list, values)):
        raise Refusal("a kernel does no arithmetic on a list: make it an array, with np.array(...)")


def as_array(builder: TreeBuilder, value: Value) -> Array:
    """What a NumPy function makes of its argument."""
    if isinstance(value, tuple) or is_list(value):
        return copies.vector(builder, value)
    if not isinstance(value, Array) or not is_array(value):
        raise Refusal(f"expected an array, not {describe(value)}")
    return value


def elementwise(builder: TreeBuilder, function: Callable[..., Expression], *values: Value) -> Value:
    """`function` of numbers, or of each element if there is an array or a tuple among them."""
    many = [is_array(each) or isinstance(each, tuple) for each in values]
    if not any(many):
        return function(*map(builder.number, values))

    def counted(*numbers: Expression) -> Expression:
        builder.count(1)
        return builder.shallow(function(*numbers))

    arrays = [as_array(builder, each) if m else each for each, m in zip(values, many, strict=True)]
    return views.map_elements(counted, *[copies.elements(builder, each) for each in arrays])


# Reductions


def sample(builder: TreeBuilder, array: Array) -> Expression:
    """Stands for any element, to work out the type of a result."""
    return tree.Variable("", views.element_type(builder, array))


def fold(
    builder: TreeBuilder,
    arrays: Sequence[Array],
    first: Expression,
    step: Callable[..., Expression],
) -> Expression:
    """From `first`, take `step(total, *elements)` for each index of arrays that have one shape."""
    total = builder.temporary(first.type, "total")
    builder.emit(tree.Assign(total, first))

    def take(at: Indices) -> None:
        loaded = [views.load(builder, e, at, in_range=e is lead) for e in arrays]
        builder.emit(tree.Assign(total, cast(step(total, *loaded), total.type)))

    # A vector is in no memory, so a loop could not index it.
    first_vector = next((each for each in arrays if isinstance(each, Vector)), None)
    lead = first_vector or arrays[0]
    most_unrolled = math.inf if first_vector else MOST_UNROLLED
    views.for_each(builder, views.shape(builder, lead), take, most_unrolled)
    return total


def add_up(
    builder: TreeBuilder, arrays: Sequence[Array], term: Callable[..., Expression]
) -> Expression:
    """The sum of a term for each index. A long sum of floats is kept in float64, for accuracy."""
    lengths = [views.constant_shape(builder, each) for each in arrays]
    samples = [sample(builder, each) for each in arrays]
    type = builder.collect(lambda: term(*samples))[1].type
    short = lengths[0] and math.prod(lengths[0]) <= MOST_UNROLLED
    if short and all(each == lengths[0] for each in lengths) and 0 not in (lengths[0] or ()):
        terms = views.map_elements(term, *[copies.elements(builder, each) for each in arrays])
        return reduce(partial(_plus, builder), list[Expression](terms.elements.flat))
    wide = promote(type, FLOAT64) if type.kind in "fc" else type
    total = fold(builder, arrays, cast(ZERO, wide), lambda t, *e: _plus(builder, t, term(*e)))
    return cast(total, type)


def _plus(builder: TreeBuilder, total: Expression, term: Expression) -> Expression:
    return builder.apply("add", total, term)


def summand(value: Expression) -> Expression:
    """In the type that NumPy sums it in, with narrow values widened as operators widen them."""
    type = value.type
    if type.kind == "b":
        return cast(value, INT64)
    if type.integral and not type.weak:
        return cast(value, WIDENED_INT if type.size < 4 else UINT64 if type.kind == "u" else INT64)
    return apply_operator("positive", value)


def inexact(value: Expression) -> Expression:
    """An integer as the float64 that NumPy takes means and norms in."""
    return apply_operator("positive", value) if value.type.kind in "fc" else cast(value, FLOAT64)


def size(builder: TreeBuilder, array: Array) -> Expression:
    return reduce(partial(apply_operator, "multiply"), views.shape(builder, array) or (views.ONE,))


def first_element(builder: TreeBuilder, array: Array, purpose: str) -> Expression:
    shape = views.shape(builder, array)
    problem = f"took the {purpose} of an empty array"
    tests = [truth(apply_operator("greater", length, ZERO)) for length in shape]
    builder.require(checks.Requirement(each, ValueError, problem) for each in tests)
    return views.load(builder, array, (ZERO,) * len(shape))


def place_of_extreme(builder: TreeBuilder, array: Array, comparison: str) -> Expression:
    """`np.argmin` or `np.argmax`: the flat index of the first extreme value, or the first NaN."""
    best = builder.temporary(views.element_type(builder, array), "best")
    count = builder.temporary(INT, "count")
    builder.emit(tree.Assign(best, first_element(builder, array, "place of the extreme")))
    builder.emit(tree.Assign(count, constant(-1)))

    def step(place: Expression, value: Expression) -> Expression:
        first_nan = ufunc("greater", ufunc("isnan", value), ufunc("isnan", best))
        wins = builder.saved(ufunc("logical_or", ufunc(comparison, value, best), first_nan))
        builder.emit(tree.Assign(best, select(wins, value, best)))
        builder.emit(tree.Assign(count, apply_operator("add", count, views.ONE)))
        return select(wins, count, place)

    return fold(builder, [array], cast(ZERO, INT64), step)


# Linear algebra


def product(builder: TreeBuilder, left: Value, right: Value) -> Value:
    """`left @ right`, of vectors and matrices."""
    first, second = as_array(builder, left), as_array(builder, right)
    known = [views.constant_shape(builder, each) for each in (first, second)]
    shapes = views.shape(builder, first), views.shape(builder, second)
    if max(map(len, shapes)) > 2:
        raise Refusal("a product takes vectors and matrices: loop over the other axes")
    inner = shapes[0][-1], shapes[1][0]
    if all(isinstance(each, Constant) for each in inner) and inner[0] != inner[1]:
        raise Refusal(f"the shapes {known[0]} and {known[1]} do not fit in a product")
    multiply = partial(builder.apply, "multiply")
    if len(shapes[0]) == len(shapes[1]) == 1:
        problem = "took the dot product of arrays of different lengths"
        builder.require(checks.equal_lengths(*inner, problem))
        return add_up(builder, [first, second], multiply)
    rows, columns = copies.elements(builder, first), copies.elements(builder, second).T
    rows, columns = (views.map_elements(builder.saved, e).elements for e in (rows, columns))
    results = [
        builder.saved(builder.number(product(builder, _vector(row), _vector(column))))
        for row in np.atleast_2d(rows)
        for column in np.atleast_2d(columns)
    ]
    builder.count(len(results) * rows.shape[-1])
    return _vector(views.objects(results, rows.shape[:-1] + columns.shape[:-1]))


def _vector(elements: NDArray[Any]) -> Vector:
    return Vector(elements, elements.flat[0].type)


def cross(builder: TreeBuilder, left: Value, right: Value) -> Value:
    arrays = [copies.elements(builder, as_array(builder, each)) for each in (left, right)]
    if any(each.shape != (3,) for each in arrays):
        raise Refusal("np.cross takes two vectors of 3: for 2, write a[0] * b[1] - a[1] * b[0]")
    a, b = (views.map_elements(builder.saved, each).elements for each in arrays)

    def part(*numbers: Expression) -> Expression:
        products = builder.apply("multiply", *numbers[:2]), builder.apply("multiply", *numbers[2:])
        return builder.apply("subtract", *products)

    return views.map_elements(part, np.roll(a, -1), np.roll(b, 1), np.roll(a, 1), np.roll(b, -1))


def norm(builder: TreeBuilder, array: Array) -> Expression:
    def squared(value: Expression) -> Expression:
        value = builder.saved(inexact(value))
        names = ("real", "imag") if value.type.kind == "c" else ("real",)
        parts = [operations.complex_part(name, value) for name in names]
        return reduce(partial(_plus, builder), [ufunc("square", each) for each in parts])

    return ufunc("sqrt", add_up(builder, [array], squared))


# Sorting


def in_order(builder: TreeBuilder, values: NDArray[Any]) -> Vector:
    """Sorted with NaNs last, by a network. It has no branch, so the host runs items as vectors."""
    items = [builder.saved(each) for each in values.flat]
    if len(items) > _MOST_SORTED:
        raise Refusal(f"a kernel sorts up to {_MOST_SORTED} values: write an insertion sort")
    type, count = items[0].type, len(items)
    if type.kind == "c":
        raise Refusal("complex numbers have no order: sort their abs(), .real or .imag")
    nans: Expression = cast(ZERO, INT32)
    if type.kind == "f":  # NaNs are counted, and sorted as infinities
        for k, each in enumerate(items):
            nans = builder.saved(ufunc("add", nans, missing := ufunc("isnan", each)))
            items[k] = builder.saved(select(missing, constant(math.inf), each))
    for low, high in _comparisons(count):
        builder.count(2)
        pair = items[low], items[high]
        items[low] = builder.saved(operations.extreme("lesser", *pair))
        items[high] = builder.saved(operations.extreme("greater", *pair[::-1]))
    if type.kind == "f":
        lasts = [ufunc("greater_equal", nans, constant(count - k)) for k in range(count)]
        items = [select(last, constant(math.nan), e) for last, e in zip(lasts, items, strict=True)]
    return Vector(views.objects(items, (count,)), type)


def _comparisons(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort."""
    for level in range((count - 1).bit_length()):
        run = 1 << level
        for gap in (run >> step for step in range(level + 1)):
            for start in range(gap % run, count - gap, 2 * gap):
                for low in range(start, min(start + gap, count - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap
