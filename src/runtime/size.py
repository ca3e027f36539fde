"""Dimensions that each run of a plan settles for itself."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

Dim: TypeAlias = "int | Size"
Sizes: TypeAlias = "Mapping[Size, int]"
"""The values of the sizes in one run. A size that is absent stands at its maximum."""

MAXIMA: Sizes = {}

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": lambda left, right: max(left - right, 0),
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
}


class Size:
    """A length between 0 and `max`, made by `Graph.size`.

    Sizes add and multiply, and a constant may be subtracted (stopping at 0) or divided by. None of
    these falls when a size grows, so memory reserved at the maxima serves every run.
    """

    def __init__(self, max: int, name: str = "n") -> None:
        self.max = max
        self.name = name

    def at(self, sizes: Sizes) -> int:
        return sizes.get(self, self.max)

    @property
    def variables(self) -> frozenset[Size]:
        """The sizes that this one is computed from."""
        return frozenset([self])

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, Size):
            return _Derived("+", self, other)
        return _Derived("+", self, int(other)) if operator.index(other) > 0 else self - (-other)

    def __sub__(self, other: int) -> Dim:
        if operator.index(other) <= 0:
            return self + (-other) if other else self
        return _Derived("-", self, int(other))

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _Derived("*", self, as_dim(other))

    def __floordiv__(self, other: int) -> Dim:
        if operator.index(other) < 1:
            raise ValueError(f"a size can only be divided by a positive integer, not {other}")
        return self if other == 1 else _Derived("//", self, int(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return self.name


@dataclass(unsafe_hash=True, repr=False)
class _Derived(Size):
    symbol: str
    left: Size
    right: Dim

    def __post_init__(self) -> None:
        left, symbol, right = self.left, self.symbol, self.right
        name = f"min({left}, {right})" if symbol == "min" else f"({left} {symbol} {right})"
        super().__init__(self.at(MAXIMA), name)

    def at(self, sizes: Sizes) -> int:
        return _OPERATORS[self.symbol](self.left.at(sizes), resolve(self.right, sizes))

    @property
    def variables(self) -> frozenset[Size]:
        return variables([self.left, self.right])

    def __sub__(self, other: int) -> Dim:
        # Folding constants lets `x[1:][:-1]`, `x[2:]` and `n - 2` compare equal.
        if isinstance(self.right, int) and operator.index(other) > 0:
            if self.symbol == "-":
                return self.left - (self.right + other)
            if self.symbol == "+":
                return self.left + (self.right - other)
        return super().__sub__(other)


def resolve(dim: Dim, sizes: Sizes = MAXIMA) -> int:
    return dim if isinstance(dim, int) else dim.at(sizes)


def variables(dims: Iterable[object]) -> frozenset[Size]:
    return frozenset(each for dim in dims if isinstance(dim, Size) for each in dim.variables)


def minimum(first: Dim, second: Dim) -> Dim:
    if isinstance(first, int):
        return min(first, second) if isinstance(second, int) else minimum(second, first)
    if first == second or (isinstance(second, int) and second >= first.max):
        return first
    return _Derived("min", first, second)


def as_dim(value: object) -> Dim:
    if isinstance(value, Size):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"a dimension is an integer or a size, not {value!r}")
    if (length := operator.index(value)) < 0:
        raise ValueError(f"a dimension cannot be negative: {length}")
    return length
