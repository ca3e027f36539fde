"""The types of values in a kernel, and how they promote."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np


class Refusal(Exception):
    """Code outside the subset. The translator adds the source line and raises `KernelError`."""


class TooLarge(Refusal):
    """A finite constant that would become infinite. Its `KernelError` is a `ValueError` too."""


@dataclass(frozen=True)
class Type:
    """A dtype's kind and size. Python's numbers are `weak`: they adopt another operand's dtype."""

    kind: str
    size: int
    weak: bool = False
    widened: bool = False
    """Whether it is a Python int or bool computed from 8- or 16-bit values. A store wraps it."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{self.kind}{self.size}")

    @property
    def integral(self) -> bool:
        return self.kind in "iu"

    @property
    def signed_64(self) -> bool:
        return self.kind == "i" and self.size == 8

    @property
    def overflow(self) -> float:
        """The least size that rounds to infinity in a float type."""
        return {2: 65520.0, 4: 2.0**128 - 2.0**103}.get(self.size, math.inf)

    @property
    def copy_only(self) -> bool:
        """Whether kernels can load and store it, but not compute on it."""
        return self.kind not in "biuf"

    @property
    def python(self) -> type[Any]:
        return {"b": bool, "f": float}.get(self.kind, int)

    @property
    def values(self) -> range:
        """The values of an integer or a boolean."""
        if self.kind == "b":
            return range(2)
        count = 1 << 8 * self.size
        return range(count) if self.kind == "u" else range(-count // 2, count // 2)

    def __str__(self) -> str:
        if self.kind == "V":
            return "bfloat16"
        return self.python.__name__ if self.weak else self.dtype.name


BOOL, INT, FLOAT = Type("b", 1, True), Type("i", 8, True), Type("f", 8, True)
WIDENED_BOOL, WIDENED_INT = Type("b", 1, True, True), Type("i", 8, True, True)
NUMPY_BOOL, INT32, INT64, UINT64 = Type("b", 1), Type("i", 4), Type("i", 8), Type("u", 8)
FLOAT16, FLOAT32, FLOAT64 = Type("f", 2), Type("f", 4), Type("f", 8)


@cache
def type_of(dtype: np.dtype[Any]) -> Type:
    return Type(dtype.kind, dtype.itemsize)


def type_of_number(value: object) -> Type | None:
    """None unless it is a scalar that a buffer could hold."""
    if isinstance(value, np.generic):
        dtype = value.dtype
        known = dtype.kind in "biufc" or dtype.name == "bfloat16"
        fits = dtype.itemsize <= (16 if dtype.kind == "c" else 8)
        return type_of(dtype) if known and fits else None
    for weak in (BOOL, INT, FLOAT):
        if isinstance(value, weak.python):
            return weak
    return None


def computable(*types: Type) -> None:
    for each in types:
        if each.copy_only:
            raise Refusal(f"a kernel can copy {each} values but cannot compute on or convert them")


@cache
def promote(first: Type, second: Type) -> Type:
    if first == second:
        return first
    computable(first, second)
    if first.weak and second.weak:
        wider = max(first, second, key=lambda each: "bif".index(each.kind))
        return replace(wider, widened=wider.kind != "f" and (first.widened or second.widened))
    operands = [each.python() if each.weak else each.dtype for each in (first, second)]
    return type_of(np.result_type(*operands))


def same_kind(source: Type, target: Type) -> bool:
    """NumPy's rule for casts that keep a value's kind, except that signedness may change."""
    rank = {"b": 0, "i": 1, "u": 1, "f": 2}
    return rank[source.kind] <= rank[target.kind]
