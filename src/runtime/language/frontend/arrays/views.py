"""Subscripts of arrays, their shapes, and loads and stores of single elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from runtime.language import tree
from runtime.language.analysis.linear import Linear
from runtime.language.frontend import checks
from runtime.language.frontend.tree_builder import TreeBuilder
from runtime.language.frontend.values import (
    NONE,
    Array,
    Axis,
    Either,
    Private,
    Static,
    Stored,
    Value,
    Vector,
    View,
    describe,
    is_array,
    is_list,
)
from runtime.language.intervals import interval
from runtime.language.operations import (
    TRUE,
    apply_operator,
    as_index,
    at_least,
    cast,
    common,
    constant,
    extreme,
    select,
)
from runtime.language.tree import Apply, Constant, Expression
from runtime.language.types import INT, Refusal, Type
from runtime.limits import MAX_ELEMENTS

ZERO, ONE = constant(0), constant(1)
MOST_UNROLLED = 64  # elements; more are reached by a loop
_RECENT = 12  # statements in which the ends of a slice are looked up
_ELLIPSIS = Static(...)

Indices: TypeAlias = tuple[Expression, ...]
Options: TypeAlias = Sequence[tuple[Expression, View]]


@dataclass(frozen=True)
class Slice:
    start: Expression | None = None
    stop: Expression | None = None
    step: int = 1


Key: TypeAlias = "Sequence[Value | Slice]"


def lengths_of(builder: TreeBuilder, memory: tree.Memory | Private) -> Indices:
    if memory.lengths or isinstance(memory, Private):
        return tuple(map(constant, memory.lengths))
    return tuple(map(builder.lengths.known, memory.shape))


def whole(builder: TreeBuilder, memory: tree.Memory | Private) -> View:
    shape = lengths_of(builder, memory)
    return View(memory, tuple(map(Axis, range(len(shape)))), (ZERO,) * len(shape), shape)


def options(builder: TreeBuilder, array: Stored) -> Options:
    """The views that it may be, each with its condition."""
    if isinstance(array, Either):
        return array.options
    return [(TRUE, array if isinstance(array, View) else whole(builder, array))]


def either(options: Options, what: str) -> View | Either:
    if len({(len(view.axes), is_list(view)) for _, view in options}) > 1:
        raise Refusal(f"{what} must have as many axes on every path, and be a list on all or none")
    return options[0][1] if len(options) == 1 else Either(tuple(options))


def each_view(builder: TreeBuilder, array: Stored, change: Callable[[View], View]) -> View | Either:
    pairs = options(builder, array)
    return either([(when, builder.only_if(when, partial(change, e))) for when, e in pairs], "it")


def map_elements(function: Callable[..., Expression], *operands: NDArray[Any]) -> Vector:
    """`function` of the elements of arrays of expressions, which are broadcast together."""
    try:
        places = np.broadcast(*operands)
    except ValueError:
        shapes = " and ".join(str(each.shape) for each in operands)
        raise Refusal(f"the shapes {shapes} cannot be broadcast together") from None
    results = list(itertools.starmap(function, places))
    type = common([(each.type, interval(each)) for each in results])
    return Vector(objects([cast(each, type) for each in results], places.shape), type)


def objects(items: Sequence[object], shape: tuple[int, ...]) -> NDArray[Any]:
    return np.fromiter(items, object, len(items)).reshape(shape)


# Shapes


def shape(builder: TreeBuilder, array: Array) -> Indices:
    if isinstance(array, Vector):
        return tuple(map(constant, array.elements.shape))
    *others, (_, last) = options(builder, array)
    result = last.shape
    for when, view in others:
        pairs = zip(view.shape, result, strict=True)
        result = tuple(own if own == rest else select(when, own, rest) for own, rest in pairs)
    return result


def element_type(builder: TreeBuilder, array: Array) -> Type:
    if isinstance(array, Vector):
        return array.type
    types = {builder.element_type(view.memory) for _, view in options(builder, array)}
    return common([(each, interval(tree.Variable("", each))) for each in types])


def constant_shape(builder: TreeBuilder, array: Array) -> tuple[int, ...] | None:
    """Its shape, if that is constant or becomes so by specialising the kernel on short lengths."""
    for _, view in () if isinstance(array, Vector) else options(builder, array):
        lengths = lengths_of(builder, view.memory)
        builder.lengths.fix(*[lengths[e.source] for e in view.axes if e.source is not None])
    found = shape(builder, array)
    known = tuple(each.value for each in found if isinstance(each, Constant))
    return known if len(known) == len(found) else None


def transposed(builder: TreeBuilder, array: Array) -> Array:
    if isinstance(array, Vector):
        return replace(array, elements=array.elements.T)
    return each_view(builder, array, lambda e: replace(e, axes=e.axes[::-1], shape=e.shape[::-1]))


def for_each(
    builder: TreeBuilder,
    lengths: Indices,
    body: Callable[[Indices], object],
    most_unrolled: float = MOST_UNROLLED,
) -> None:
    """Emit `body` for every index of a shape, in C order."""
    known = [each.value for each in lengths if isinstance(each, Constant)]
    if len(known) == len(lengths) and math.prod(known) <= most_unrolled:
        builder.count(math.prod(known))
        for place in np.ndindex(*known):
            body(tuple(map(constant, place)))
        return
    stops, counters = (
        list(map(builder.saved, lengths)),
        [builder.temporary(INT, "k") for _ in lengths],
    )
    pairs = list(zip(counters, stops, strict=True))
    indices = tuple(replace(k, interval=(0, max(interval(stop)[1] - 1, 1))) for k, stop in pairs)
    block = builder.collect(partial(body, indices))[0]
    for counter, stop in reversed(pairs):
        block = (tree.For(counter, ZERO, stop, ONE, block),)
    builder.emit(block[0])


# Subscripts


def subscript(builder: TreeBuilder, array: Stored, key: Key) -> View | Either:
    """The view for `array[key]`. If it has no axes it is one element, to be used at once."""
    return each_view(builder, array, partial(_subscript, builder, key))


def row(builder: TreeBuilder, array: Stored, index: Expression) -> Value:
    """`array[index]`, for an index that is known to be in range and not negative."""
    if len(shape(builder, array)) == 1:
        return load(builder, array, (index,), in_range=True)

    def fixed(view: View) -> View:
        starts = tuple(map(builder.saved, _moved(view.starts, view.axes[0], index)))
        return replace(view, starts=starts, axes=view.axes[1:], shape=view.shape[1:])

    return each_view(builder, array, fixed)


def _subscript(builder: TreeBuilder, key: Key, view: View) -> View:
    name, ndim = view.memory.name, len(view.axes)
    given = sum(part not in (NONE, _ELLIPSIS) for part in key)
    if given > ndim or key.count(_ELLIPSIS) > 1:
        raise Refusal(f"{name!r} has {ndim} dimension(s), so it cannot take {len(key)} indices")
    one_element = given == len(key) == ndim and not any(isinstance(e, Slice) for e in key)
    at = key.index(_ELLIPSIS) if _ELLIPSIS in key else len(key)
    parts = [*key[:at], *[Slice()] * (ndim - given), *key[at + 1 :]]
    starts, old = view.starts, zip(view.axes, view.shape, strict=True)
    kept: list[tuple[Axis, Expression]] = []
    for part in parts:
        axis, length = (Axis(None, whole=False), ONE) if part == NONE else next(old)
        if part in (NONE, Slice()):
            kept.append((axis, length))
        elif isinstance(part, Slice):
            first, count = _clamped(builder, part, length)
            starts = _moved(starts, axis, first)
            step = max(min(axis.step * part.step, MAX_ELEMENTS), -MAX_ELEMENTS)
            kept.append((Axis(axis.source, step, False, *_nominal(builder, part)), count))
        else:
            index = _index(builder, part)
            if not (axis.whole and one_element):
                index = builder.saved(index)
                builder.require(checks.of_index(index, length, name))
            starts = _moved(starts, axis, index if axis.whole else _from_end(index, length))
    starts = starts if one_element else tuple(map(builder.saved, starts))
    axes, lengths = tuple(axis for axis, _ in kept), tuple(length for _, length in kept)
    return replace(view, axes=axes, starts=starts, shape=lengths)


def _index(builder: TreeBuilder, part: Value) -> Expression:
    if is_array(part) or isinstance(part, tuple):
        raise Refusal(
            f"{describe(part)} cannot be an index: use x[tuple(place)] for one element, "
            "and a loop for several"
        )
    return as_index(builder.number(part))


def _moved(starts: Indices, axis: Axis, index: Expression) -> Indices:
    """The starts of a view's element `index` along one axis."""
    if (source := axis.source) is None or index == ZERO:
        return starts
    offset = index if axis.step == 1 else apply_operator("multiply", index, constant(axis.step))
    start = offset if starts[source] == ZERO else apply_operator("add", starts[source], offset)
    return *starts[:source], start, *starts[source + 1 :]


def _by_sign(index: Expression, negative: Expression, otherwise: Expression) -> Expression:
    low, high = interval(index)
    if high < 0 or low >= 0:
        return negative if high < 0 else otherwise
    return select(apply_operator("less", index, ZERO), negative, otherwise)


def _from_end(index: Expression, length: Expression) -> Expression:
    return _by_sign(index, apply_operator("add", index, length), index)


def _clamped(
    builder: TreeBuilder, part: Slice, length: Expression
) -> tuple[Expression, Expression]:
    """The first index and the length of a slice, as `slice.indices` finds them."""
    low, high = (0, length) if part.step > 0 else (-1, apply_operator("subtract", length, ONE))

    def end(bound: Expression | None, default: Expression) -> Expression:
        if bound is None or (bound == ZERO and part.step > 0):
            return bound or default
        bound = builder.saved(bound)
        from_end = at_least(apply_operator("add", bound, length), low)
        return builder.saved(_by_sign(bound, from_end, extreme("lesser", bound, high)))

    defaults = (constant(low), high) if part.step > 0 else (high, constant(low))
    first, last = map(end, (part.start, part.stop), defaults)
    return first, builder.saved(range_length(first, last, constant(part.step)))


def range_length(start: Expression, stop: Expression, step: Expression) -> Expression:
    span = stop if start == ZERO else apply_operator("subtract", stop, start)
    if step != ONE:
        short = apply_operator("add", span, _by_sign(step, ONE, constant(-1)))
        span = apply_operator("add", apply_operator("floor_divide", short, step), ONE)
    return at_least(span, 0)


def _nominal(builder: TreeBuilder, part: Slice) -> tuple[int | None, bool]:
    """The length of a slice whose ends differ by a constant, and whether that is a guess."""

    def form(value: Expression, made: dict[object, tree.Statement]) -> Linear:
        match value:
            case Constant(number):
                return Linear(number)
            case Apply("add" | "subtract" as name, (first, second)):
                return form(first, made) + form(second, made) * (1 if name == "add" else -1)
            case Apply("multiply", (Constant(factor), other) | (other, Constant(factor))):
                return form(other, made) * int(factor)
            case Apply("cast", (inner,)) if made:
                return form(inner, made)
        match made.get(value):
            case tree.Assign(value=source):
                return form(source, {key: each for key, each in made.items() if key != value})
            case tree.Access(memory=memory, indices=indices):
                return Linear.of((memory, indices))
        return Linear.of(value)

    recent: dict[object, tree.Statement] = {tree.target(e): e for e in builder.block[-_RECENT:]}
    for made in ({}, recent) if part.step > 0 else ():
        span = form(part.stop or ZERO, made) - form(part.start or ZERO, made)
        if not span.terms and span.constant > 0:
            return -(-span.constant // part.step), bool(made)
    return None, False


# Elements


def place(view: View, indices: Indices = ()) -> Indices:
    """The memory's indices for one element of a view."""
    pairs = zip(view.axes, indices, strict=True)
    return reduce(lambda starts, pair: _moved(starts, *pair), pairs, view.starts)


def _access(
    builder: TreeBuilder, view: View, indices: Indices, value: Expression | None, in_range: bool
) -> Expression:
    # An item runs on after a row's index has failed its check, so that index needs another.
    sure = frozenset(axis.source for axis in view.axes if in_range and axis.source is not None)
    if isinstance(view.memory, Private):
        return builder.access_private(view.memory, place(view, indices), value, in_range=sure)
    action = "load" if value is None else "store"
    return builder.access(action, view.memory, place(view, indices), value, in_range=sure)


def load(
    builder: TreeBuilder, array: Array, indices: Indices = (), *, in_range: bool = False
) -> Expression:
    """`indices` are not negative, and for a `Vector` they are constant."""
    if isinstance(array, Vector):
        element: Expression = array.elements[tuple(int(interval(each)[0]) for each in indices)]
        return element
    if not isinstance(array, Either):
        return _access(builder, options(builder, array)[0][1], indices, None, in_range)
    result = builder.temporary(element_type(builder, array))

    def load_from(view: View) -> None:
        value = _access(builder, view, indices, None, in_range)
        builder.emit(tree.Assign(result, builder.merged(value, result.type)))

    for when, view in array.options:
        builder.only_if(when, partial(load_from, view))
    return result


def store(
    builder: TreeBuilder,
    array: Stored,
    indices: Indices,
    value: Expression,
    *,
    must_fit: bool,
    in_range: bool = False,
) -> None:
    def store_in(view: View) -> None:
        type = view.memory.type
        fitted = builder.as_element(value, type) if type and must_fit else value
        _access(builder, view, indices, fitted, in_range)

    for when, view in options(builder, array):
        builder.only_if(when, partial(store_in, view))
