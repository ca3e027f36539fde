"""Buffers: typed views over storage, which need no device and no memory."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from runtime.limits import MAX_ELEMENTS, MAX_RANK
from runtime.model.regions import boxes_meet, range_holds
from runtime.model.size import (
    MAXIMA,
    Dim,
    Size,
    Sizes,
    as_dim,
    elements,
    minimum,
    resolve,
    variables,
)

Shape: TypeAlias = "tuple[Dim, ...]"
ShapeLike: TypeAlias = "Dim | np.integer[Any] | Iterable[Dim]"


def as_shape(shape: ShapeLike) -> Shape:
    dims = tuple(map(as_dim, shape)) if isinstance(shape, Iterable) else (as_dim(shape),)
    if len(dims) > MAX_RANK:
        raise ValueError(f"{len(dims)} dimensions exceed the rank limit of {MAX_RANK}")
    if math.prod(max(resolve(dim), 1) for dim in dims) > MAX_ELEMENTS:
        raise ValueError(f"shape {dims} exceeds the limit of {MAX_ELEMENTS:,} elements")
    return dims


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if isinstance(dtype, str) and dtype == "bfloat16":
        importlib.import_module("ml_dtypes")  # teaches NumPy the name
    result = np.dtype(dtype)
    widest = 16 if result.kind == "c" else 8
    if result.itemsize > widest or (result.kind not in "biufc" and result.name != "bfloat16"):
        raise TypeError(f"a buffer holds booleans or numbers of up to 64 bits, not {result}")
    return result if result.isnative else result.newbyteorder()


class Storage:
    """The memory behind some buffers; the unit of identity for hazards and placement.

    It is packed in C order at each run's own sizes, unless `strides` (in elements) says otherwise.
    """

    resident = False
    """Whether it is an `Array`'s, and so keeps its memory and values from run to run."""

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        name: str,
        *,
        readonly: bool = False,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.name = name
        self.readonly = readonly
        self.strides = strides
        self.fixed = set(map(type, shape)) <= {int}
        self._most_bytes = elements(shape) * dtype.itemsize

    @classmethod
    def declare(cls, shape: ShapeLike, dtype: DTypeLike, name: str, readonly: bool = False) -> Self:
        """From a shape and a type as a user gives them."""
        return cls(as_shape(shape), as_dtype(dtype), name, readonly=readonly)

    def nbytes(self, sizes: Sizes = MAXIMA) -> int:
        if self.fixed or not sizes:
            return self._most_bytes
        return elements(self.shape, sizes) * self.dtype.itemsize

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple([resolve(dim, sizes) for dim in self.shape])

    def room(self, limit: int) -> int | None:
        """The bytes for all the sizes at which it is within `limit`. None if there are none."""
        return None if self.fixed and self._most_bytes > limit else min(self._most_bytes, limit)

    def __repr__(self) -> str:
        return self.name


class Layout(NamedTuple):
    """Where a buffer's elements lie in its storage. Offset and strides count elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def packed_strides(shape: Iterable[int]) -> tuple[int, ...]:
    strides = [1]
    for length in reversed(tuple(shape)):
        strides.append(strides[-1] * length)
    return tuple(strides[-2::-1])


_Key: TypeAlias = "int | tuple[Dim | None, Dim | None, int]"


@dataclass(frozen=True)
class _SizedRange:
    """A range that depends on a size: the indexing to repeat once the size is known."""

    base: range | Size
    keys: tuple[_Key, ...]
    count: Dim

    def at(self, sizes: Sizes) -> range:
        span = self.base if isinstance(self.base, range) else range(self.base.at(sizes))
        for key in self.keys:
            if isinstance(key, int):
                span = _pick(span, key)
            else:
                span = span[
                    slice(*[None if each is None else resolve(each, sizes) for each in key])
                ]
        return span

    @property
    def bounds(self) -> range:
        """A range that holds this one at every size."""
        starts = [
            key if isinstance(key, int) else -1 if key[2] < 0 else key[0] for key in self.keys
        ]
        if any(isinstance(start, Size) or (start or 0) < 0 for start in starts):
            return self.base if isinstance(self.base, range) else range(self.base.max)
        return self.at(MAXIMA)


Span: TypeAlias = "range | _SizedRange"


def _whole(dim: Dim) -> Span:
    return range(dim) if isinstance(dim, int) else _SizedRange(dim, (), dim)


def _pick(span: range, index: int) -> range:
    if not -len(span) <= index < len(span):
        raise IndexError(f"index {index} is out of range for an axis of length {len(span)}")
    return range(span[index], span[index] + 1)


def _narrow(span: Span, key: int | slice) -> Span:
    if isinstance(span, range):
        if isinstance(key, int):
            return _pick(span, key)
        if not variables([key.start, key.stop]):
            return span[key]
        span = _SizedRange(span, (), len(span))
    if isinstance(key, int):
        _pick(span.at(MAXIMA), key)
        return _SizedRange(span.base, (*span.keys, key), 1)
    start, stop = (
        e if e is None or isinstance(e, Size) else operator.index(e) for e in (key.start, key.stop)
    )
    step = 1 if key.step is None else operator.index(key.step)
    if not start and step == 1 and (stop is None or stop == span.count):
        return span
    count = _slice_length(span.count, start, stop, step)
    if count is None:
        raise IndexError(f"the length of {key} along an axis of {span.count} has no simple bound")
    return _SizedRange(span.base, (*span.keys, (start, stop, step)), count)


def _slice_length(count: Dim, start: Dim | None, stop: Dim | None, step: int) -> Dim | None:
    """None if it could fall as a size grows."""
    from_end = stop is None or (isinstance(stop, int) and stop < 0)
    if not step or (step < 0 and (start, stop) != (None, None)):
        return None
    if isinstance(start, int) and start < 0:
        if not from_end:
            return None
        count, start = minimum(count, -start), None
    if stop is not None:
        count = count + stop if from_end else minimum(count, stop)
    try:
        count = cast(Size, count) - (start or 0)
    except (TypeError, ValueError):
        return None
    return ((max(count, 0) if isinstance(count, int) else count) + (abs(step) - 1)) // abs(step)


class Buffer:
    """A dtype, shape and strides over some storage. Basic slicing and `transpose` give views.

    A view is held as the indices it takes along each axis of the storage (`spans`) and the storage
    axis behind each of its own (`axes`, None for a new one), which keeps overlap exact and cheap.
    """

    def __init__(
        self,
        storage: Storage,
        spans: tuple[Span, ...] | None = None,
        axes: tuple[int | None, ...] | None = None,
    ) -> None:
        self.storage = storage
        self.dtype = storage.dtype
        self.spans = tuple(map(_whole, storage.shape)) if spans is None else spans
        self.axes = tuple(range(len(self.spans))) if axes is None else axes
        self.shape: Shape = storage.shape
        self.fixed = storage.fixed
        if spans is not None:
            counts = [len(span) if isinstance(span, range) else span.count for span in spans]
            self.shape = tuple([1 if axis is None else counts[axis] for axis in self.axes])
            self.fixed = storage.fixed and all(isinstance(span, range) for span in spans)
        self.ndim = len(self.shape)
        self._largest: Layout | None = None

    @property
    def size(self) -> Dim:
        count: Dim = 1
        for dim in self.shape:
            count = dim * count
        return count

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in NumPy, with every size at its maximum."""
        return tuple(stride * self.dtype.itemsize for stride in self.layout().strides)

    @property
    def variables(self) -> frozenset[Size]:
        """The sizes that this buffer's layout depends on."""
        if self.fixed:
            return frozenset()
        keys = [key for span in self.spans if not isinstance(span, range) for key in span.keys]
        return variables(
            [*self.storage.shape, *(end for k in keys if isinstance(k, tuple) for end in k)]
        )

    @cached_property
    def bounds(self) -> tuple[range, ...]:
        """The indices that any run may touch along each axis of the storage."""
        if self.fixed:
            return cast("tuple[range, ...]", self.spans)
        return tuple([span if isinstance(span, range) else span.bounds for span in self.spans])

    @property
    def whole(self) -> bool:
        """Whether this is all of its storage, in the storage's own order."""
        spans = tuple(map(_whole, self.storage.shape))
        return self.spans == spans and self.axes == tuple(range(len(spans)))

    @cached_property
    def contiguous(self) -> bool:
        """Whether the elements are packed in C order, at every size."""
        if not self.fixed:
            return self.whole
        _, shape, strides = self.layout()
        pairs = zip(shape, strides, packed_strides(shape), strict=True)
        return 0 in shape or all(length == 1 or have == want for length, have, want in pairs)

    @cached_property
    def unit_stride(self) -> bool:
        """Whether neighbours along the last axis are neighbours in memory, at every size."""
        last = self.axes[-1] if self.axes else None
        if last is None:
            return True
        return self.layout().strides[-1] == 1 and (self.fixed or last == len(self.spans) - 1)

    @cached_property
    def first_byte(self) -> int:
        """Where its first element is in its storage, with every size at its maximum."""
        return self.layout().offset * self.dtype.itemsize

    def same_view(self, other: Buffer) -> bool:
        return self is other or (
            self.storage is other.storage and self.spans == other.spans and self.axes == other.axes
        )

    def overlaps(self, other: Buffer) -> bool:
        """Whether they may share an element."""
        return self.storage is other.storage and boxes_meet(self.bounds, other.bounds)

    def covers(self, inner: Buffer) -> bool:
        """Whether it has every element of `inner`, at every size."""
        return self.storage is inner.storage and all(
            span == other
            or (range_holds(span, bound) if isinstance(span, range) else not span.keys)
            for span, other, bound in zip(self.spans, inner.spans, inner.bounds, strict=True)
        )

    def layout(self, sizes: Sizes = MAXIMA) -> Layout:
        if sizes and not self.fixed:
            return self._lay_out(sizes)
        if self._largest is None:
            self._largest = self._lay_out(MAXIMA)
        return self._largest

    def _lay_out(self, sizes: Sizes) -> Layout:
        storage = self.storage
        steps = storage.strides or packed_strides([resolve(dim, sizes) for dim in storage.shape])
        try:
            spans = [span if isinstance(span, range) else span.at(sizes) for span in self.spans]
        except IndexError as error:
            values = {size: size.at(sizes) for size in self.variables}
            raise IndexError(f"a view of {storage.name} at the sizes {values}: {error}") from None
        return Layout(
            sum(map(operator.mul, [span.start for span in spans], steps)) if all(spans) else 0,
            tuple([1 if axis is None else len(spans[axis]) for axis in self.axes]),
            tuple([1 if axis is None else spans[axis].step * steps[axis] for axis in self.axes]),
        )

    def __getitem__(self, key: Any) -> Self:
        keys = list(key) if isinstance(key, tuple) else [key]
        given = sum(each is not None and each is not ... for each in keys)
        if given > self.ndim:
            raise IndexError(f"{given} indices are too many for {self!r}")
        gap = next((place for place, each in enumerate(keys) if each is ...), len(keys))
        keys[gap : gap + 1] = [slice(None)] * (self.ndim - given)
        spans, remaining = list(self.spans), iter(self.axes)
        axes: list[int | None] = []
        for each in keys:
            if each is None:
                axes.append(None)
                continue
            axis = next(remaining, None)
            if isinstance(each, slice):
                axes.append(axis)
            elif isinstance(each, int | np.integer) and not isinstance(each, bool):
                each = int(each)
            else:
                raise IndexError(f"a buffer takes integers, slices, None and one ..., not {each!r}")
            if axis is not None:
                spans[axis] = _narrow(spans[axis], each)
            elif not _narrow(range(1), each):
                raise IndexError("an axis added by None cannot be sliced to nothing")
        if len(axes) > MAX_RANK:
            raise ValueError(f"{len(axes)} dimensions exceed the rank limit of {MAX_RANK}")
        return type(self)(self.storage, tuple(spans), tuple(axes))

    def transpose(self, *axes: int) -> Self:
        order = normalize_axis_tuple(axes, self.ndim) if axes else range(self.ndim)[::-1]
        if len(order) != self.ndim:
            raise ValueError(f"axes {axes} do not match {self!r}")
        return type(self)(self.storage, self.spans, tuple(self.axes[axis] for axis in order))

    @property
    def T(self) -> Self:
        return self.transpose()

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise TypeError(f"{self!r} has no fixed length; use .shape")
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError(f"the values of {self!r} are not on the host, so it has no truth value")

    def __repr__(self) -> str:
        return f"<{self.storage.name}: {self.dtype}{list(self.shape)}>"
