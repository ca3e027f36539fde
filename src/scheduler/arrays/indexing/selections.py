"""Elements chosen by integer buffers: gathering them, and storing to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runtime import Buffer, Kernel, KernelError, atomic_max
from runtime.lowlevel import UFUNCS
from scheduler.arrays import elementwise
from scheduler.arrays.buffer import GraphBuffer, implements, lacking
from scheduler.arrays.elementwise import as_dtype, check_cast, common_dtype, converted
from scheduler.arrays.indexing.keys import ALL, axes_taken, expanded, is_basic, parts_of
from scheduler.arrays.indexing.masks import nonzero
from scheduler.arrays.lengths import (
    found_length,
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

_LARGEST_INDEX = 2**63 - 1  # a uint64 must not wrap to a negative index


class Selection(NamedTuple):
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


def selection(call: Operation, x: GraphBuffer, key: Any) -> Selection:
    given = [_as_index(call, each) for each in parts_of(key)]
    slices: list[Any] = []
    indices: list[Operand] = []
    places: list[int] = []
    axis = masks = 0
    for part in expanded(given, x.ndim):
        count = axes_taken(part)
        if isinstance(part, slice) or part is None:
            slices.append(part)
        else:
            is_mask = isinstance(part, GraphBuffer) and part.dtype == bool
            masks += is_mask
            indices += (
                _mask_indices(call, part, x.shape[axis : axis + count]) if is_mask else [part]
            )
            places += range(len(slices), len(slices) + count)
            slices += [ALL] * count
        axis += count
    if not is_basic(x, tuple(slices)):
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
    return Selection(x, before, spread_out, shape, not shape or masks == len(advanced))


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


def gathered(call: Operation, chosen: Selection, out: GraphBuffer | None = None) -> GraphBuffer:
    out = call.result(chosen.shape, chosen.x.dtype) if out is None else out
    found_length(out.shape)
    place = _locator(*chosen.form)
    call.add(named(_gather, call.name).command(out.shape, place, chosen.x, chosen.indices, out))
    return out


class Mirror:
    """Makes the copy that `x[j]` gives for a scalar buffer `j` behave as NumPy's view does."""

    def __init__(self, call: Operation, chosen: Selection, out: GraphBuffer) -> None:
        # As elements, the indices keep the values that they have now.
        indices = tuple(e[()] if isinstance(e, GraphBuffer) else e for e in chosen.indices)
        self.chosen, self.out = chosen._replace(indices=indices), out
        self.agreed_at = call.builder.now(chosen.x)

    def selection(self, call: Operation) -> Selection:
        return self.chosen._replace(indices=tuple(map(call.operand, self.chosen.indices)))

    def refresh(self) -> None:
        x, builder = self.chosen.x, self.out.builder
        if not (x.storage.readonly or builder.is_unchanged(x, self.agreed_at)):
            call = Operation("index", builder)
            gathered(call, self.selection(call), self.out)
            self.agreed_at = builder.now(x)

    def write_back(self) -> None:
        call = Operation("assign", self.out)
        call.target(self.chosen.x)
        scatter(call, self.selection(call), self.out, None)
        self.agreed_at = call.builder.now(self.chosen.x)


def is_mirror_of(call: Operation, value: Operand, chosen: Selection) -> bool:
    if not isinstance(value, GraphBuffer):
        return False
    mirror = call.builder.mirrors.get(value.storage)
    if not isinstance(mirror, Mirror) or value is not mirror.out:
        return False
    first, second = (
        [each.key if isinstance(each, Buffer) else each for each in (x, before, *indices)]
        for x, before, indices, *_ in (mirror.selection(call), chosen)
    )
    return first == second


def without_extra_axes(value: Operand, ndim: int) -> Operand:
    while isinstance(value, GraphBuffer) and value.ndim > ndim and value.shape[0] == 1:
        value = value[0, ...]
    return value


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


def scatter(call: Operation, chosen: Selection, value: Operand, ufunc: np.ufunc | None) -> None:
    """Store the value in the selection, or with a ufunc update it once for each index."""
    x, shape, place = chosen.x, chosen.shape, _locator(*chosen.form)
    value = without_extra_axes(value, len(shape))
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
    if is_basic(x, indices):
        view = Buffer.__getitem__(x, indices)
        converted(call, elementwise.call_ufunc(ufunc, view, value), x.dtype, view)
    else:
        scatter(call, selection(call, x, indices), value, ufunc)


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None) -> GraphBuffer:
    call = Operation("take", a, indices)
    x = call.array(a) if axis is not None else reshape(call.array(a), -1)
    if common_dtype(index := call.operand(indices)).kind == "b":
        index = converted(call, index, np.dtype(np.int64))
    return gathered(call, selection(call, x, along(normalize_axis_index(axis or 0, x.ndim), index)))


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
