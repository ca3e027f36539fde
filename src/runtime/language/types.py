"""The types of values in a kernel, and how they promote."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from runtime.model.storage import as_dtype


class Refusal(Exception):
    """Code outside the subset. The translator adds the source line and raises `KernelError`."""


class TooLarge(Refusal):
    """A finite constant that would become infinite. Its `KernelError` is a `ValueError` too."""


class Type(NamedTuple):
    """A dtype's kind and size. Python's numbers are `weak`: they adopt another operand's dtype."""

    kind: str
    size: int
    weak: bool = False
    widened: bool = False
    """Whether it is a Python int or bool computed from 8- or 16-bit values. A store wraps it."""
    bfloat: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return as_dtype("bfloat16") if self.bfloat else np.dtype(f"{self.kind}{self.size}")

    @property
    def integral(self) -> bool:
        return self.kind in "iu"

    @property
    def signed_64(self) -> bool:
        return self.kind == "i" and self.size == 8

    @property
    def overflow(self) -> float:
        """The least size that rounds to infinity in a float type, or in a complex one's parts."""
        if self.bfloat:
            return 2.0**128 - 2.0**119
        return {2: 65520.0, 4: 2.0**128 - 2.0**103}.get(self.part.size, math.inf)

    @property
    def half(self) -> bool:
        """Whether it is float16 or bfloat16, which are held in a float32 and rounded."""
        return self.kind == "f" and self.size == 2

    @property
    def part(self) -> Type:
        """The type of its `.real`."""
        return Type("f", self.size // 2, self.weak) if self.kind == "c" else self

    @property
    def strong(self) -> Type:
        """The NumPy type that a Python number becomes by itself."""
        return Type(self.kind, self.size) if self.weak else self

    @property
    def python(self) -> type[Any]:
        return {"b": bool, "f": float, "c": complex}.get(self.kind, int)

    @property
    def values(self) -> range:
        """The values of an integer or a boolean."""
        if self.kind == "b":
            return range(2)
        count = 1 << 8 * self.size
        return range(count) if self.kind == "u" else range(-count // 2, count // 2)

    def __str__(self) -> str:
        return self.python.__name__ if self.weak else self.dtype.name


BOOL, INT, FLOAT = Type("b", 1, True), Type("i", 8, True), Type("f", 8, True)
WIDENED_BOOL, WIDENED_INT = Type("b", 1, True, True), Type("i", 8, True, True)
NUMPY_BOOL, INT32, INT64, UINT64 = Type("b", 1), Type("i", 4), Type("i", 8), Type("u", 8)
FLOAT16, FLOAT32, FLOAT64 = Type("f", 2), Type("f", 4), Type("f", 8)
BFLOAT16, COMPLEX, COMPLEX128 = Type("f", 2, bfloat=True), Type("c", 16, True), Type("c", 16)


@cache
def type_of(dtype: np.dtype[Any]) -> Type:
    return BFLOAT16 if dtype.name == "bfloat16" else Type(dtype.kind, dtype.itemsize)


def type_of_number(value: object) -> Type | None:
    """None unless it is a scalar that a buffer could hold."""
    if isinstance(value, np.generic):
        dtype = value.dtype
        known = dtype.kind in "biufc" or dtype.name == "bfloat16"
        fits = dtype.itemsize <= (16 if dtype.kind == "c" else 8)
        return type_of(dtype) if known and fits else None
    for weak in (BOOL, INT, FLOAT, COMPLEX):
        if isinstance(value, weak.python):
            return weak
    return None


def stand_ins(types: Sequence[Type]) -> list[Type]:
    """NumPy has no rules for bfloat16, so it takes float16's. Together, the two are float32."""
    stand_in = FLOAT32 if FLOAT16 in types else FLOAT16
    return [stand_in if each.bfloat else each for each in types]


def restored(result: Type, operands: Sequence[Type]) -> Type:
    """A type that NumPy has worked out from the `stand_ins` of `operands`, in their own terms."""
    return BFLOAT16 if result == FLOAT16 and BFLOAT16 in operands else result


@cache
def promote(first: Type, second: Type) -> Type:
    if first == second:
        return first
    if first.weak and second.weak:
        wider = max(first, second, key=lambda each: "bifc".index(each.kind))
        return wider._replace(widened=wider.kind in "bi" and (first.widened or second.widened))
    operands = [each.python() if each.weak else each.dtype for each in stand_ins((first, second))]
    return restored(type_of(np.result_type(*operands)), (first, second))


def same_kind(source: Type, target: Type) -> bool:
    """NumPy's rule for casts that keep a value's kind, except that signedness may change."""
    rank = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
    return rank[source.kind] <= rank[target.kind]
