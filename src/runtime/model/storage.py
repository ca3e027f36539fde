"""Storage, and the shapes, dtypes and layouts that describe it."""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from runtime.limits import MAX_ELEMENTS, MAX_RANK
from runtime.model.size import (
    MAXIMA,
    Dim,
    Size,
    Sizes,
    as_dim,
    elements,
    resolve,
    variables,
)

Shape: TypeAlias = "tuple[Dim, ...]"
ShapeLike: TypeAlias = "Dim | np.integer[Any] | Iterable[Dim]"


def as_shape(shape: ShapeLike) -> Shape:
    if type(shape) is tuple and set(map(type, shape)) <= {int}:
        return _fixed_shape(shape)
    return _checked(tuple(map(as_dim, shape)) if isinstance(shape, Iterable) else (as_dim(shape),))


@lru_cache(maxsize=256)  # a graph tends to repeat a few shapes
def _fixed_shape(shape: Shape) -> Shape:
    return _checked(tuple(map(as_dim, shape)))


def _checked(dims: Shape) -> Shape:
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


def size_of(shape: Iterable[Dim]) -> Dim:
    count: Dim = 1
    for dim in shape:
        count = dim * count
    return count


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """`whole / part`, if that is exact at every size and can be written as a size."""
    if isinstance(part, int):
        return whole // part if part and whole // part * part == whole else None
    sizes = sorted(whole.variables if isinstance(whole, Size) else (), key=str)
    for count in range(len(sizes) + 1):
        for factors in itertools.combinations(sizes, count):
            product = size_of(factors)
            guess = product * (resolve(whole) // (resolve(product * part) or 1))
            if guess * part == whole:
                return guess
    return None


def only_axis_of(size: Size, shape: Shape) -> int | None:
    """The axis whose length is a multiple of `size`, if nothing else in the shape depends on it."""
    axes = size.axes_in(shape)
    each = quotient(shape[axes[0]], size) if len(axes) == 1 else None
    return None if each is None or size in variables([each]) else axes[0]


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
