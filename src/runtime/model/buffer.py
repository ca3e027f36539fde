"""Buffers: typed views over storage, which need no device and no memory."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from runtime.limits import MAX_ELEMENTS, MAX_RANK
from runtime.model import strides as stride_rules
from runtime.model.regions import boxes_meet, range_holds
from runtime.model.size import (
    MAXIMA,
    Dim,
    Size,
    Sizes,
    resolve,
    variables,
)
from runtime.model.spans import Span, all_of, narrowed, start_of
from runtime.model.storage import (
    Layout,
    Shape,
    ShapeLike,
    Storage,
    as_dtype,
    as_shape,
    only_axis_of,
    packed_strides,
    quotient,
    size_of,
)


@dataclass(frozen=True)
class Frame:
    """Another shape or dtype, laid over the elements of a buffer.

    A "resize" changes only how the lengths are written: at every size it has the same layout.
    """

    kind: Literal["reshape", "broadcast", "retype", "resize"]
    base: Buffer = field(compare=False)
    shape: Shape
    dtype: np.dtype[Any]
    base_key: Hashable

    def layout(self, sizes: Sizes) -> Layout | None:
        """None if it is not a view at these sizes."""
        offset, old, steps = self.base.layout(sizes)
        shape = tuple([resolve(dim, sizes) for dim in self.shape])
        if self.kind == "broadcast":
            return Layout(offset, shape, stride_rules.repeated(old, steps, shape))
        if self.kind == "reshape":
            found = stride_rules.reshaped(old, steps, shape)
            return None if found is None else Layout(offset, shape, found)
        have, need = self.base.dtype.itemsize, self.dtype.itemsize
        if have == need:
            return Layout(offset, shape, steps)
        if any(each * have % need for each in (offset, old[-1], *steps[:-1])):
            return None
        outer = [each * have // need for each in steps[:-1]]
        packed = steps[-1] == 1 or old[-1] <= 1
        return Layout(offset * have // need, shape, (*outer, 1)) if packed else None

    def is_always_a_view(self) -> bool:
        """As far as a few sizes show. A run at any other that needs a copy is an error."""
        varying = sorted(self.base.variables | variables(self.shape), key=str)
        samples = [
            {size: min(size.max, max(size.max // part, 2) + k) for k, size in enumerate(varying)}
            for part in (2, 3, MAX_ELEMENTS)
        ]
        for sizes in [MAXIMA, *(samples if varying else ())]:
            with contextlib.suppress(IndexError):  # no run can have these sizes
                if self.layout(sizes) is None:
                    return False
        return True


class Buffer:
    """A dtype, shape and strides over some storage. Basic slicing and `transpose` give views.

    A view is held as the indices it takes along each axis of the storage (`spans`) and the storage
    axis behind each of its own (`axes`, None for a new one), which keeps overlap exact and cheap.
    After `reshape`, `broadcast_to` or `view` those are the axes of a `frame` instead, and it is
    taken to overlap whatever the frame's base does.
    """

    def __init__(
        self,
        storage: Storage,
        spans: tuple[Span, ...] | None = None,
        axes: tuple[int | None, ...] | None = None,
        frame: Frame | None = None,
    ) -> None:
        grid = frame or storage
        self.storage, self.frame = storage, frame
        self.dtype = grid.dtype
        self.spans = tuple(map(all_of, grid.shape)) if spans is None else spans
        self.axes = tuple(range(len(self.spans))) if axes is None else axes
        self.shape: Shape = grid.shape
        self.fixed: bool = storage.fixed
        if spans is not None:
            counts = [len(span) if isinstance(span, range) else span.count for span in spans]
            self.shape = tuple([1 if axis is None else counts[axis] for axis in self.axes])
        if spans is not None or frame:
            self.fixed = (frame.base if frame else storage).fixed and all(
                isinstance(span, range) for span in self.spans
            )
        self.ndim = len(self.shape)
        self._largest: Layout | None = None

    @property
    def size(self) -> Dim:
        return size_of(self.shape)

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
        ends = [end for key in keys if isinstance(key, tuple) for end in key]
        own = variables([*(self.frame or self.storage).shape, *ends])
        return own | self.frame.base.variables if self.frame else own

    @property
    def key(self) -> Hashable:
        """Equal for buffers that are the same view."""
        return self.storage, self.spans, self.axes, self.frame

    @property
    def readonly(self) -> bool:
        """Whether it is an input's or a constant's, or repeats elements."""
        if frame := self.frame:
            return frame.kind == "broadcast" or frame.base.readonly
        return self.storage.readonly

    @property
    def exact(self) -> bool:
        """Whether it has all of the elements that it is taken to overlap."""
        if not (frame := self.frame):
            return True
        has_all = self.spans == tuple(map(all_of, frame.shape))
        return has_all and frame.kind in ("reshape", "retype") and frame.base.exact

    @cached_property
    def bounds(self) -> tuple[range, ...]:
        """The indices that any run may touch along each axis of the storage."""
        if self.frame:
            return self.frame.base.bounds
        if self.fixed:
            return cast("tuple[range, ...]", self.spans)
        return tuple([span if isinstance(span, range) else span.bounds for span in self.spans])

    @property
    def whole(self) -> bool:
        """Whether this is all of its storage, in the storage's own order."""
        return not self.frame and self._is_all_of(self.storage.shape)

    @property
    def origin(self) -> tuple[int, ...] | None:
        """If it is a block of its storage, with the same axes, the index at which that starts."""
        starts = tuple(start for start in map(start_of, self.spans) if start is not None)
        is_block = not self.frame and self.axes == tuple(range(len(self.spans)))
        return starts if is_block and len(starts) == self.ndim else None

    def _is_all_of(self, shape: Shape) -> bool:
        spans = tuple(map(all_of, shape))
        return self.spans == spans and self.axes == tuple(range(len(spans)))

    @cached_property
    def contiguous(self) -> bool:
        """Whether the elements are packed in C order, at every size."""
        if not self.fixed and (frame := self.frame):
            in_order = frame.kind != "broadcast" and self._is_all_of(frame.shape)
            return in_order and frame.base.contiguous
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
        if not (self.frame or self.storage.strides) and last == len(self.spans) - 1:
            span = self.spans[-1]
            if isinstance(span, range):
                return span.step == 1
        return self.layout().strides[-1] == 1 and (self.fixed or last == len(self.spans) - 1)

    @property
    def is_reversed(self) -> bool:
        """Whether it runs backwards along some axis, which other libraries cannot take."""
        _, shape, strides = self.layout()
        return any(length > 1 and step < 0 for length, step in zip(shape, strides, strict=True))

    @cached_property
    def first_byte(self) -> int:
        """Where its first element is in its storage, with every size at its maximum."""
        return self.layout().offset * self.dtype.itemsize

    def keeps_order_along(self, size: Size) -> bool:
        """Whether it divides into `size` equal parts along one axis, each from the same part of its
        storage, at every value of `size`."""
        grid = self.frame or self.storage
        if (axis := only_axis_of(size, grid.shape)) is None or axis not in self.axes:
            return False
        if self.spans[axis] != all_of(grid.shape[axis]):
            return False
        if not (frame := self.frame):
            return True
        before = frame.base.shape[: only_axis_of(size, frame.base.shape)]
        regrouped = frame.kind == "reshape" and size_of(before) != size_of(grid.shape[:axis])
        return not regrouped and frame.base.keeps_order_along(size)

    def same_view(self, other: Buffer) -> bool:
        return self is other or (self.storage is other.storage and self.key == other.key)

    def overlaps(self, other: Buffer) -> bool:
        """Whether they may share an element."""
        return self.storage is other.storage and boxes_meet(self.bounds, other.bounds)

    def covers(self, inner: Buffer) -> bool:
        """Whether it has every element of `inner`, at every size."""
        if self.frame:
            return self.same_view(inner) or (self.exact and self.frame.base.covers(inner))
        if inner.frame:
            return self.covers(inner.frame.base)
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
        storage, first = self.storage, 0
        if not self.frame:
            steps = storage.strides or packed_strides(storage.shape_at(sizes))
        elif framed := self.frame.layout(sizes):
            first, _, steps = framed
        else:
            raise ValueError(f"{self!r} is not a view at these sizes: take it of a .copy()")
        try:
            spans = [span if isinstance(span, range) else span.at(sizes) for span in self.spans]
        except IndexError as error:
            values = {size: size.at(sizes) for size in self.variables}
            raise IndexError(f"a view of {storage.name} at the sizes {values}: {error}") from None
        return Layout(
            sum(map(operator.mul, [span.start for span in spans], steps), first)
            if all(spans)
            else 0,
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
                spans[axis] = narrowed(spans[axis], each)
            elif not narrowed(range(1), each):
                raise IndexError("an axis added by None cannot be sliced to nothing")
        if len(axes) > MAX_RANK:
            raise ValueError(f"{len(axes)} dimensions exceed the rank limit of {MAX_RANK}")
        return self._view(tuple(spans), tuple(axes), self.frame)

    def transpose(self, *axes: int) -> Self:
        order = normalize_axis_tuple(axes, self.ndim) if axes else range(self.ndim)[::-1]
        if len(order) != self.ndim:
            raise ValueError(f"axes {axes} do not match {self!r}")
        return self._view(self.spans, tuple(self.axes[axis] for axis in order), self.frame)

    def reshape(self, *shape: ShapeLike) -> Self:
        """The same elements in C order. One length may be -1. `ValueError` if it needs a copy."""
        if (view := self.reshaped_view(*shape)) is None:
            raise ValueError(f"only a copy of {self!r} can have the shape {shape}")
        return view

    def reshaped_view(self, *shape: Any) -> Self | None:
        given = list(shape[0] if len(shape) == 1 and isinstance(shape[0], Iterable) else shape)
        if -1 in given:
            place = given.index(-1)
            others = as_shape(given[:place] + given[place + 1 :])
            given[place] = quotient(self.size, size_of(others)) or 0
        wanted = as_shape(given)
        if size_of(wanted) != self.size:
            raise ValueError(
                f"{self!r} cannot be reshaped to {shape[0] if len(shape) == 1 else shape}"
            )
        if [dim for dim in wanted if dim != 1] == [dim for dim in self.shape if dim != 1]:
            rest = Buffer.__getitem__(self, tuple(0 if e == 1 else slice(None) for e in self.shape))
            return Buffer.__getitem__(rest, tuple(None if e == 1 else slice(None) for e in wanted))
        return self._framed("reshape", wanted, self.dtype)

    def broadcast_to(self, shape: ShapeLike) -> Self:
        """A read-only view that repeats its elements, by NumPy's rule."""
        wanted = as_shape(shape)
        pairs = zip(reversed(self.shape), reversed(wanted), strict=False)
        if len(wanted) < self.ndim or any(have not in (1, need) for have, need in pairs):
            raise ValueError(f"{self!r} cannot be broadcast to {wanted}")
        return self._view(None, None, Frame("broadcast", self, wanted, self.dtype, self.key))

    def view(self, dtype: DTypeLike | None = None) -> Self:
        """Its bytes as another dtype. If that is of another size, the last axis changes length."""
        new, shape = self.dtype if dtype is None else as_dtype(dtype), self.shape
        if new == self.dtype:
            return self._view(self.spans, self.axes, self.frame)
        if new.itemsize != self.dtype.itemsize:
            last = quotient(shape[-1] * self.dtype.itemsize, new.itemsize) if shape else None
            shape = (*shape[:-1], last or 0)
        sizes_agree = size_of(shape) * new.itemsize == self.nbytes
        if not sizes_agree or (view := self._framed("retype", shape, new)) is None:
            raise ValueError(
                f"to view {self!r} as {new}, its last axis must be contiguous and hold whole, "
                "aligned elements"
            )
        return view

    def resized(self, first: Dim) -> Self:
        """With its first length written as another size that has the same capacity."""
        shape = (first, *self.shape[1:])
        return self._view(None, None, Frame("resize", self, shape, self.dtype, self.key))

    def _framed(
        self, kind: Literal["reshape", "retype"], shape: Shape, dtype: np.dtype[Any]
    ) -> Self | None:
        base: Buffer = self
        if (
            self.frame
            and self.frame.kind == kind == "reshape"
            and self._is_all_of(self.frame.shape)
        ):
            base = self.frame.base  # so that frames do not pile up
        if (shape, dtype) == (base.shape, base.dtype):
            return self._view(base.spans, base.axes, base.frame)
        frame = Frame(kind, base, shape, dtype, base.key)
        return self._view(None, None, frame) if frame.is_always_a_view() else None

    def _view(
        self,
        spans: tuple[Span, ...] | None,
        axes: tuple[int | None, ...] | None,
        frame: Frame | None,
    ) -> Self:
        return type(self)(self.storage, spans, axes, frame)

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
