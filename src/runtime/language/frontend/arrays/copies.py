"""Moves many elements at once: into a `Vector`, into new memory, or to `array[...] = value`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.language.frontend import checks
from runtime.language.frontend.arrays import views
from runtime.language.frontend.arrays.views import MOST_UNROLLED, ONE, ZERO, Indices
from runtime.language.frontend.tree_builder import TreeBuilder
from runtime.language.frontend.values import (
    Array,
    Held,
    ListDisplay,
    Private,
    Stored,
    Value,
    Vector,
    View,
    describe,
    is_array,
    is_list,
)
from runtime.language.operations import apply_operator, cast, constant, truth
from runtime.language.tree import Constant, Expression
from runtime.language.types import Refusal, Type, promote, same_kind
from runtime.limits import MAX_VECTOR_LENGTH

Update = Callable[[Expression, Expression], Expression]


def vector_shape(builder: TreeBuilder, array: Array) -> tuple[int, ...]:
    """The constant shape that an array must have to be used whole, as a vector or a matrix."""
    lengths = views.constant_shape(builder, array)
    if lengths is None and isinstance(array, View):
        pairs = list(zip(array.axes, array.shape, strict=True))
        nominal = [e.value if isinstance(e, Constant) else axis.nominal for axis, e in pairs]
        if all(each and each <= MAX_VECTOR_LENGTH for each in nominal):
            lengths = tuple(filter(None, nominal))
            problem = f"used a slice of {array.memory.name!r} as a vector, but it is cut short"
            for (axis, length), wanted in zip(pairs, lengths, strict=True):
                test = "equal" if axis.guessed else "greater_equal"  # which is easier to prove
                full = truth(apply_operator(test, length, constant(wanted)))
                builder.require([checks.Requirement(full, ValueError, problem)])
    if lengths is None or 0 in lengths:
        builder.unroll_if_short()
        raise Refusal(
            f"to be used whole, {describe(array)} needs one fixed length of 1 to "
            f"{MAX_VECTOR_LENGTH} along each axis, as x[k : k + 3] has: write a loop"
        )
    return lengths


def elements(builder: TreeBuilder, value: Value) -> NDArray[Any]:
    """The numbers in an array, a list, a tuple or a number, each with its own type."""
    if isinstance(value, Vector):
        return value.elements
    if isinstance(value, tuple):
        rows = [elements(builder, each) for each in value]
        if len({each.shape for each in rows}) != 1:
            raise Refusal("an array or a list needs at least one element, and rows of one length")
        return np.stack(rows)
    if not isinstance(value, Stored) or not is_array(value):
        return views.objects([builder.saved(builder.number(value))], ())
    lengths, loaded = vector_shape(builder, value), []
    shape = tuple(map(constant, lengths))
    views.for_each(
        builder, shape, lambda at: loaded.append(views.load(builder, value, at)), math.inf
    )
    return views.objects(loaded, lengths)


def vector(builder: TreeBuilder, value: Value, type: Type | None = None) -> Vector:
    """As `np.array(value, type)`."""
    found = elements(builder, value)
    if type is None:
        given = [each.type for each in found.flat]
        keeps = is_array(value) and not is_list(value)
        type = given[0] if keeps else reduce(promote, [each.strong for each in given])

    def converted(number: Expression) -> Expression:
        return cast(number, type) if is_array(value) else builder.as_element(number, type)

    return views.map_elements(converted, found)


def needed_for(builder: TreeBuilder, value: Value) -> tuple[tuple[int, ...], Type | None]:
    """The lengths and the type of private memory for a copy of an array or a list."""
    if isinstance(value, Array):
        type = None if is_list(value) else views.element_type(builder, value)
        return vector_shape(builder, value), type
    pending: list[Value] = [value]
    for each in pending:
        pending += each if isinstance(each, ListDisplay) else ()
        if (
            is_array(each)
            or isinstance(each, Held)
            or (isinstance(each, tuple) and not isinstance(each, ListDisplay))
        ):
            raise Refusal(f"a list holds numbers, not {describe(each)}: use a tuple, or np.array")
    return builder.collect(lambda: elements(builder, value))[1].shape, None


def initialise(builder: TreeBuilder, new: View, value: Value) -> None:
    """Fill private memory that is as `needed_for` the value."""
    if isinstance(value, Stored) and value != new:
        views.for_each(
            builder,
            new.shape,
            lambda at: views.store(
                builder, new, at, views.load(builder, value, at), must_fit=False
            ),
        )
    else:
        _store_elements(builder, new, elements(builder, value), None, must_fit=False)
    builder.check_private_bytes()


def copied(builder: TreeBuilder, value: Value) -> View:
    """A new private array or list with these values."""
    new = views.whole(builder, builder.unnamed(*needed_for(builder, value)))
    initialise(builder, new, value)
    return replace(new, fresh=True)


def stored(builder: TreeBuilder, array: Array) -> Stored:
    return copied(builder, array) if isinstance(array, Vector) else array


def assign(
    builder: TreeBuilder, target: Stored, value: Value, update: Update | None = None
) -> None:
    """`target[...] = value`, or with `update` an operator such as `target += value`.

    As in NumPy, it is as if all of the value were read first.
    """
    must_fit = is_list(value) or not is_array(value)
    if not (is_array(value) or isinstance(value, tuple)):
        _store_elements(builder, target, elements(builder, value), update, must_fit)
    elif isinstance(value, Stored) and not _is_small(builder, target, value):
        _copy_in_loops(builder, target, _apart_from(builder, target, value), update, must_fit)
    else:
        views.constant_shape(builder, target)
        _store_elements(builder, target, elements(builder, value), update, must_fit)


def _is_small(builder: TreeBuilder, *arrays: Array) -> bool:
    shapes = [views.constant_shape(builder, each) for each in arrays]
    return all(each and 0 < math.prod(each) <= MOST_UNROLLED for each in shapes)


def _apart_from(builder: TreeBuilder, target: Stored, source: Stored) -> Stored:
    """The source, or a copy of it if storing to the target could change it before it is read."""
    for _, first in views.options(builder, target):
        for _, second in views.options(builder, source):
            rows = first.axes == second.axes and all(axis.whole for axis in first.axes)
            if first.memory == second.memory and not rows:
                if not (isinstance(first.memory, Private) or views.constant_shape(builder, source)):
                    raise Refusal(
                        f"both sides are in {first.memory.name!r}, and may overlap: write a loop"
                    )
                return copied(builder, source)
            if not (isinstance(first.memory, Private) or isinstance(second.memory, Private)):
                builder.assumes_apart = True
    return source


def _broadcast(
    builder: TreeBuilder, given: Indices, wanted: Indices
) -> Callable[[Indices], Indices]:
    """Check that one shape broadcasts to another. Returns the source's index for the target's."""
    extra = max(len(given) - len(wanted), 0)
    aligned = ((ONE,) * extra + wanted)[-len(given) :] if given else ()
    for have, need in zip(given, aligned, strict=True):
        if have != ONE:
            if isinstance(have, Constant) and isinstance(need, Constant) and have != need:
                raise Refusal(f"{have.value} values cannot be stored in {need.value} elements")
            problem = "assigned an array to one of another length"
            builder.require(checks.equal_lengths(have, need, problem))

    def source_index(at: Indices) -> Indices:
        places = ((ZERO,) * extra + at)[-len(given) :] if given else ()
        return tuple(ZERO if n == ONE else k for n, k in zip(given, places, strict=True))

    return source_index


def _copy_in_loops(
    builder: TreeBuilder, target: Stored, source: Stored, update: Update | None, must_fit: bool
) -> None:
    shape = views.shape(builder, target)
    index = _broadcast(builder, views.shape(builder, source), shape)

    def copy(at: Indices) -> None:
        _put(builder, target, at, views.load(builder, source, index(at)), update, must_fit, True)

    views.for_each(builder, shape, copy)


def _store_elements(
    builder: TreeBuilder, target: Stored, given: NDArray[Any], update: Update | None, must_fit: bool
) -> None:
    if not given.ndim and update:
        views.constant_shape(builder, target)
    shape = views.shape(builder, target)
    index = _broadcast(builder, tuple(map(constant, given.shape)), shape)
    distinct = set(given.flat)
    if len(distinct) == 1 and (given.size > MOST_UNROLLED or not given.ndim):
        only = builder.saved(distinct.pop())
        views.for_each(
            builder, shape, lambda at: _put(builder, target, at, only, update, must_fit, True)
        )
        return
    # The axes along which the values differ are unrolled, and any others are loops.
    lengths = ((1,) * len(shape) + given.shape)[-len(shape) :]
    source = Vector(given, next(iter(distinct)).type)

    def put_row(outer: Indices) -> None:
        def put(inner: Indices) -> None:
            at = tuple(o if n == 1 else k for n, o, k in zip(lengths, outer, inner, strict=True))
            _put(
                builder, target, at, views.load(builder, source, index(at)), update, must_fit, False
            )

        views.for_each(builder, tuple(map(constant, lengths)), put, math.inf)

    repeats = tuple(length if n == 1 else ONE for n, length in zip(lengths, shape, strict=True))
    views.for_each(builder, repeats, put_row)


def _put(
    builder: TreeBuilder,
    target: Stored,
    at: Indices,
    value: Expression,
    update: Update | None,
    must_fit: bool,
    in_range: bool,
) -> None:
    if update:
        old = views.load(builder, target, at, in_range=in_range)
        value, must_fit = update(old, value), False
        if not same_kind(value.type, old.type):
            raise Refusal(
                f"an array of {old.type} cannot take a {value.type} result in place: "
                "write a = a + b, or make the array with that dtype"
            )
    views.store(builder, target, at, value, must_fit=must_fit, in_range=in_range)
