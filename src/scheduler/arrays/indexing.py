"""Subscripts and assignments: slices, elements, integer buffers and masks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runtime import Buffer, Kernel, KernelError, Size, atomic_max
from runtime.lowlevel import UFUNCS, FoundSize, algorithms
from scheduler.arrays import elementwise
from scheduler.arrays.buffer import GraphBuffer, implements, lacking
from scheduler.arrays.elementwise import as_dtype, check_cast, common_dtype, converted
from scheduler.arrays.lengths import (
    at_capacity,
    found_length,
    new_length,
    padded,
    require_equal,
    with_one_length,
)
from scheduler.arrays.operands import (
    Operand,
    Operation,
    Shape,
    as_tuple,
    broadcast_shapes,
    element,
    named,
    ndim_of,
    spread,
)
from scheduler.arrays.shapes import along, reshape
from scheduler.ir.storage import Constant

_ALL = slice(None)
_LARGEST_INDEX = 2**63 - 1  # a uint64 must not wrap to a negative index
_BASIC = int, np.integer, slice, type(None), type(...)


def _parts(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_basic(x: GraphBuffer, key: Any) -> bool:
    """Whether `x[key]` is a view."""
    parts = _parts(key)
    for each in parts:
        if not isinstance(each, _BASIC):
            return False
        if isinstance(each, slice) and any(isinstance(e, Buffer) for e in (each.start, each.stop)):
            raise TypeError(
                "a slice cannot end at a buffer's value: use a mask, such as "
                "x[np.arange(n, like=x) < stop]"
            )
    if not found_length(x.shape):
        return True
    first = next(each for each in _expanded(parts, x.ndim) if each is not None)
    return (
        isinstance(first, slice)
        and first.start in (None, 0)
        and (first.stop, first.step or 1) == (None, 1)
    )


def _taken(part: Any) -> int:
    """How many axes a part of a subscript indexes."""
    is_mask = isinstance(part, GraphBuffer) and part.dtype == bool
    return part.ndim if is_mask else int(part is not None and part is not ...)


def _expanded(parts: Sequence[Any], ndim: int) -> list[Any]:
    """With a slice for each axis that it leaves out."""
    gaps = [place for place, each in enumerate(parts) if each is ...]
    missing, gap = ndim - sum(map(_taken, parts)), gaps[0] if gaps else len(parts)
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"too many indices for a buffer of {ndim} dimension(s)")
    return [*parts[:gap], *[_ALL] * missing, *parts[gap + 1 :]]


def _has_ellipsis(key: Any) -> bool:
    return any(each is ... for each in _parts(key))


@implements(operator.getitem)
def subscript(x: GraphBuffer, key: Any) -> GraphBuffer:
    if _is_basic(x, key):
        view = Buffer.__getitem__(x, key)
        view.is_scalar = not view.ndim and not _has_ellipsis(key)
        if view.is_scalar:
            view.indexed_at = view.indexed_at or view.now()
        return view
    call = Operation("index", x)
    x = call.array(x)
    if (mask := _whole_mask(call, x, key)) is not None:
        return _chosen(call, mask, x)
    if all(isinstance(each, _BASIC) for each in _parts(key)):
        parts = _expanded(_parts(key), x.ndim)
        if parts[0] is None:
            out = subscript(x, (*parts[1:], ...))[None]
            found_length(out.shape)
            return out
        if isinstance(parts[0], slice):
            return _along_found_length(call, x, parts)
    chosen = _selection(call, x, key)
    out = _gathered(call, chosen)
    out.is_scalar = not out.ndim and not _has_ellipsis(key)
    if not out.is_scalar and all(_is_integer_or_basic(call, each) for each in _parts(key)):
        call.builder.mirrors[out.storage] = _Mirror(call, chosen, out)
    return out


def _is_integer_or_basic(call: Operation, part: Any) -> bool:
    """Whether NumPy gives a view for it. It does for a scalar, but not for a 0-d array."""
    if isinstance(part, GraphBuffer):
        return part.is_scalar or part.storage in call.builder.counters
    return isinstance(part, (*_BASIC, Size))


@implements(operator.setitem)
def assign(x: GraphBuffer, key: Any, value: Any) -> None:
    call = Operation("assign", x)
    x, source = call.target(x), call.operand(value)
    if isinstance(value, list | tuple) and isinstance(getattr(source, "storage", None), Constant):
        source = call.operand(np.asarray(value, x.dtype))  # Python's numbers must fit
    if _is_basic(x, key):
        target = Buffer.__getitem__(x, key)
        if not (isinstance(source, Buffer) and source.same_view(target)):  # as after x[key] += 1
            converted(call, _without_extra_axes(source, target.ndim), x.dtype, target)
    elif (mask := _whole_mask(call, x, key)) is not None and not ndim_of(source):
        check_cast(call, source, x.dtype)
        operands = [mask, as_dtype(call, source, x.dtype), x]
        elementwise.apply(call, np.where, operands, [None, x.dtype, None], x.dtype, x)
    else:
        chosen = _selection(call, x, key)
        if not _is_mirror_of(call, source, chosen):  # as after x[key] += 1
            _scatter(call, chosen, source, None)


def _without_extra_axes(value: Operand, ndim: int) -> Operand:
    while isinstance(value, GraphBuffer) and value.ndim > ndim and value.shape[0] == 1:
        value = value[0, ...]
    return value


# Masks


def _whole_mask(call: Operation, x: GraphBuffer, key: Any) -> GraphBuffer | None:
    """The key, if it is a buffer of booleans with an axis for each of `x`'s."""
    if isinstance(key, Buffer) and key.dtype == bool and key.ndim == x.ndim > 0:
        mask = call.array(key)
        return mask if mask.shape == x.shape else None
    return None


def _chosen(call: Operation, mask: GraphBuffer, source: GraphBuffer | None) -> GraphBuffer:
    """The elements of a source where the mask is set, or with no source their indices."""
    # What one mask selects has one length, so that `a[mask] + b[mask]` needs no check.
    builder, flat = call.builder, reshape(padded(call, mask, False), -1)
    known, count = builder.mask_lengths.get(mask.key), call.result((), np.int64)
    if known and builder.is_unchanged(mask, known[1]):
        length = known[0]
    else:
        length = FoundSize(flat.shape[0], count, f"length of {call.label}")
        builder.mask_lengths[mask.key] = length, builder.now(mask)
    out = call.result([length], np.int64 if source is None else source.dtype)
    source = None if source is None else reshape(at_capacity(source), -1)
    call.add(*algorithms.compact(flat, source, at_capacity(out), count, call.result))
    return out


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> GraphBuffer:
    return _chosen(Operation("flatnonzero", a), elementwise.astype(a, bool, copy=False), None)


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Any, ...]:
    rest: Any = flatnonzero(a)
    indices = []
    for length in a.shape[:0:-1]:
        rest, index = np.divmod(rest, length)
        indices.append(index)
    return rest, *reversed(indices)


@implements(np.where)
def _where(condition: Any, /, *arms: Any) -> Any:
    return elementwise.where(condition, *arms) if arms else nonzero(condition)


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
    x = subscript(x, (_ALL, *rest))
    measure, take = _slicers(operator.index(first.step or 1))
    length = new_length(call, x.shape[0])
    out = call.result((length, *x.shape[1:]), x.dtype)
    given = x, first.start, first.stop
    call.add(measure.command((), *given, length.length))
    call.add(take.command(out.shape, *given, out))
    return out.broadcast_to(out.shape)


# Integer buffers


class _Selection(NamedTuple):
    """`x[:, ..., :, *indices]`, with `before` slices. The indices have one shape, or no axes."""

    x: GraphBuffer
    before: int
    indices: tuple[Operand, ...]
    index_shape: Shape
    is_unique: bool
    """Whether no element is selected twice."""

    @property
    def shape(self) -> Shape:
        after = self.x.shape[self.before + len(self.indices) :]
        return *self.x.shape[: self.before], *self.index_shape, *after

    @property
    def form(self) -> tuple[int, int]:
        """The first axis of the result that the indices span, and the one after their last."""
        return self.before, self.before + len(self.index_shape)


def _selection(call: Operation, x: GraphBuffer, key: Any) -> _Selection:
    given = [_as_index(call, each) for each in _parts(key)]
    slices: list[Any] = []
    indices: list[Operand] = []
    places: list[int] = []
    axis = masks = 0
    for part in _expanded(given, x.ndim):
        count = _taken(part)
        if isinstance(part, slice) or part is None:
            slices.append(part)
        else:
            is_mask = isinstance(part, GraphBuffer) and part.dtype == bool
            masks += is_mask
            indices += (
                _mask_indices(call, part, x.shape[axis : axis + count]) if is_mask else [part]
            )
            places += range(len(slices), len(slices) + count)
            slices += [_ALL] * count
        axis += count
    if not _is_basic(x, tuple(slices)):
        raise lacking("this subscript of a length that is found on the device")
    x = Buffer.__getitem__(x, tuple(slices))
    # NumPy puts the indices' axes first if a slice or a `...` stands between two of them.
    advanced = [
        k for k, e in enumerate(given) if not (isinstance(e, slice) or e is None or e is ...)
    ]
    before = places[0] if advanced[-1] - advanced[0] < len(advanced) else 0
    others = [each for each in range(x.ndim) if each not in places]
    x = x.transpose([*others[:before], *places, *others[before:]])
    ndim = max(map(ndim_of, indices))
    indices = with_one_length(call, indices, ndim)
    try:
        shape = broadcast_shapes(*[getattr(each, "shape", ()) for each in indices])
    except ValueError as error:
        raise IndexError(f"{call.label}: {error}") from None
    spread_out = tuple(spread(each, shape) for each in indices)
    return _Selection(x, before, spread_out, shape, not shape or masks == len(advanced))


def _as_index(call: Operation, part: Any) -> Any:
    if isinstance(part, slice) or part is None or part is ...:
        return part
    index = call.operand(np.zeros(0, np.int64) if isinstance(part, list) and not part else part)
    dtype = common_dtype(index)
    if dtype.kind not in "iu" and not (dtype.kind == "b" and ndim_of(index)):
        raise IndexError(f"{call.label} takes integers, slices and masks, not {dtype} values")
    return index


def _mask_indices(call: Operation, mask: GraphBuffer, shape: Shape) -> Sequence[Operand]:
    if mask.shape != shape:
        if mask.shape[1:] != shape[1:] or not (found_length(shape) or found_length(mask.shape)):
            raise IndexError(f"{call.label}: a mask of shape {mask.shape} does not fit {shape}")
        mask = mask.resized(require_equal(call, mask.shape[0], shape[0]))
    values = getattr(mask.storage, "values", None)
    if values is not None and mask.whole:  # a constant mask's length is known now
        return [call.operand(each) for each in np.nonzero(values)]
    return nonzero(mask)


@cache
def _locator(first: int, last: int) -> Callable[[Any, Any], Any]:
    def place(index: Any, indices: Any) -> Any:
        """The element of a selection's `x` for an index of its result."""
        at, chosen = as_tuple(index), np.zeros(len(indices), np.int64)
        for k, each in enumerate(indices):
            chosen[k] = min(element(each, at[first:last]), _LARGEST_INDEX)
        return *at[:first], *chosen, *at[last:]

    return place


def _gather(index: Any, place: Any, x: Any, indices: Any, out: Any) -> None:
    out[index] = x[place(index, indices)]


def _gathered(call: Operation, chosen: _Selection, out: GraphBuffer | None = None) -> GraphBuffer:
    out = call.result(chosen.shape, chosen.x.dtype) if out is None else out
    found_length(out.shape)
    place = _locator(*chosen.form)
    call.add(named(_gather, call.name).command(out.shape, place, chosen.x, chosen.indices, out))
    return out


class _Mirror:
    """Makes the copy that `x[j]` gives for a scalar buffer `j` behave as NumPy's view does."""

    def __init__(self, call: Operation, chosen: _Selection, out: GraphBuffer) -> None:
        # As elements, the indices keep the values that they have now.
        indices = tuple(e[()] if isinstance(e, GraphBuffer) else e for e in chosen.indices)
        self.chosen, self.out = chosen._replace(indices=indices), out
        self.agreed_at = call.builder.now(chosen.x)

    def selection(self, call: Operation) -> _Selection:
        return self.chosen._replace(indices=tuple(map(call.operand, self.chosen.indices)))

    def refresh(self) -> None:
        x, builder = self.chosen.x, self.out.builder
        if not (x.storage.readonly or builder.is_unchanged(x, self.agreed_at)):
            call = Operation("index", builder)
            _gathered(call, self.selection(call), self.out)
            self.agreed_at = builder.now(x)

    def write_back(self) -> None:
        call = Operation("assign", self.out)
        call.target(self.chosen.x)
        _scatter(call, self.selection(call), self.out, None)
        self.agreed_at = call.builder.now(self.chosen.x)


def _is_mirror_of(call: Operation, value: Operand, chosen: _Selection) -> bool:
    if not isinstance(value, GraphBuffer):
        return False
    mirror = call.builder.mirrors.get(value.storage)
    if not isinstance(mirror, _Mirror) or value is not mirror.out:
        return False
    first, second = (
        [each.key if isinstance(each, Buffer) else each for each in (x, before, *indices)]
        for x, before, indices, *_ in (mirror.selection(call), chosen)
    )
    return first == second


def _store(index: Any, place: Any, x: Any, indices: Any, value: Any) -> None:
    x[place(index, indices)] = x.dtype.type(element(value, index))


def _update(index: Any, place: Any, x: Any, indices: Any, value: Any, ufunc: Any) -> None:
    at, change = place(index, indices), element(value, index)
    x[at] = x.dtype.type(ufunc(x[at], change))


def _rank(index: Any, shape: Any) -> Any:
    rank = 0
    for k, length in zip(as_tuple(index), shape):  # noqa: B905
        rank = rank * length + k
    return rank


def _bid(index: Any, place: Any, latest: Any, indices: Any, shape: Any) -> None:
    atomic_max(latest, place(index, indices), _rank(index, shape))


def _store_latest(
    index: Any, place: Any, x: Any, indices: Any, value: Any, latest: Any, shape: Any
) -> None:
    at = place(index, indices)
    if latest[at] == _rank(index, shape):
        x[at] = x.dtype.type(element(value, index))


def _scatter(call: Operation, chosen: _Selection, value: Operand, ufunc: np.ufunc | None) -> None:
    """Store the value in the selection, or with a ufunc update it once for each index."""
    x, shape, place = chosen.x, chosen.shape, _locator(*chosen.form)
    value = _without_extra_axes(value, len(shape))
    check_cast(call, value, x.dtype)
    if isinstance(value, GraphBuffer) and value.ndim:
        first = value.shape[0] if value.ndim == len(shape) else 1
        if first not in (1, shape[0]) and (found_length(shape) or found_length(value.shape)):
            value = value.resized(require_equal(call, shape[0], first))
            shape = (value.shape[0], *shape[1:])
        value = value.broadcast_to(shape)
    # As in NumPy, the indices and the values are all read before any element is written.
    *indices, value = (
        converted(call, e, e.dtype) if isinstance(e, GraphBuffer) and e.overlaps(x) else e
        for e in (*chosen.indices, value)
    )
    given = (
        place,
        x,
        tuple(indices),
        as_dtype(call, value, x.dtype if not ufunc else common_dtype(x, value)),
    )
    if ufunc:
        try:
            call.add(named(_update, call.name).command(shape, *given, ufunc))
        except KernelError as error:
            raise call.refusal(error) from None
    elif chosen.is_unique or not ndim_of(value):
        call.add(named(_store, call.name).command(shape, *given))
    else:  # the last of the values for an element is kept
        latest = call.result(x.shape, np.int64)
        call.add(named(_bid, call.name).command(shape, place, latest, tuple(indices), shape))
        call.add(named(_store_latest, call.name).command(shape, *given, latest, shape))


@implements("at")
def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    call = Operation(f"{ufunc.__name__}.at", a, indices, b)
    if ufunc.__name__ not in UFUNCS or ufunc.nin != 2:
        raise lacking(f"np.{ufunc.__name__}.at")
    x, value = call.target(a), call.operand(b)
    if _is_basic(x, indices):
        view = Buffer.__getitem__(x, indices)
        converted(call, elementwise.call_ufunc(ufunc, view, value), x.dtype, view)
    else:
        _scatter(call, _selection(call, x, indices), value, ufunc)


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None) -> GraphBuffer:
    call = Operation("take", a, indices)
    x = call.array(a) if axis is not None else reshape(call.array(a), -1)
    if common_dtype(index := call.operand(indices)).kind == "b":
        index = converted(call, index, np.dtype(np.int64))
    return _gathered(
        call, _selection(call, x, along(normalize_axis_index(axis or 0, x.ndim), index))
    )


@cache
def _taker(axis: int) -> Kernel:
    def take(index: Any, x: Any, places: Any, out: Any) -> None:
        at = as_tuple(index)
        out[index] = x[(*at[:axis], places[index], *at[axis + 1 :])]

    return named(take, "take_along_axis")


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> GraphBuffer:
    call = Operation("take_along_axis", arr, indices)
    x, places = call.array(arr), call.array(indices)
    x = reshape(x, -1) if axis is None else x
    if places.dtype.kind not in "iu":
        raise IndexError(f"{call.label} takes integer indices, not {places.dtype}")
    if places.ndim != x.ndim:
        raise ValueError(f"{call.label} needs as many axes in {places!r} as in {x!r}")
    axis = normalize_axis_index(axis or 0, x.ndim)
    shape = broadcast_shapes((*x.shape[:axis], 1, *x.shape[axis + 1 :]), places.shape)
    out, wide = call.result(shape, x.dtype), (*shape[:axis], x.shape[axis], *shape[axis + 1 :])
    call.add(_taker(axis).command(shape, spread(x, wide), spread(places, shape), out))
    return out
