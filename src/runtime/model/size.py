"""Dimensions that each run of a plan settles for itself."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Dim: TypeAlias = "int | Size"
Sizes: TypeAlias = "Mapping[Size, int]"
"""The values of the sizes in one run. A size that is absent stands at its maximum."""

MAXIMA: Sizes = {}

_Product: TypeAlias = "frozenset[tuple[Size, int]]"  # factors, each with its power
_Terms: TypeAlias = "Mapping[_Product, int]"
_ONE: _Product = frozenset()
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "-": lambda left, right: max(left - right, 0),
    "//": operator.floordiv,
    "min": min,
}


class Size:
    """A length between 0 and `max`, made by `Graph.size`.

    Sizes add and multiply, and a constant may be subtracted (stopping at 0) or divided by. None of
    these falls when a size grows, so memory reserved at the maxima serves every run. The results
    are kept as polynomials, so that lengths which are written differently still compare equal.
    """

    found = False
    """Whether it is a `FoundSize`, or is computed from one."""
    length: Any
    """The `Buffer` in which a `FoundSize` has its value. No other size has this."""

    def __init__(self, max: int, name: str = "n") -> None:
        self.max = max
        self.name = name

    def at(self, sizes: Sizes) -> int:
        return sizes.get(self, self.max)

    @property
    def variables(self) -> frozenset[Size]:
        """The sizes that this one is computed from."""
        return frozenset([self])

    def axes_in(self, shape: Iterable[Dim]) -> list[int]:
        """Those whose lengths depend on it."""
        return [k for k, dim in enumerate(shape) if isinstance(dim, Size) and self in dim.variables]

    def require_known(self, user: str) -> None:
        """Raise TypeError if the host cannot know its value, which `user` needs."""
        if self.found:
            raise TypeError(
                f"{user} cannot take {self}, which depends on a length that is found on the "
                "device. Such a length can only be, unchanged, the first axis of an output or of "
                "a kernel's extent or buffers, or a kernel's argument"
            )

    def __add__(self, other: Dim) -> Dim:
        if _is_array(other):
            return NotImplemented
        if not isinstance(other, Size) and operator.index(other) < 0:
            return self - (-other)
        terms = _combined([(self, 1), (as_dim(other), 1)])
        for part, rest, whole in _splits(terms):  # (n - k) + min(n, k) is n
            if count := min(terms.get(_alone(part), 0), terms.get(_alone(rest), 0)):
                terms = _combined(
                    [(_dim(terms), 1), (part, -count), (rest, -count), (whole, count)]
                )
        return _dim(terms)

    def __sub__(self, other: Dim) -> Dim:
        if _is_array(other):
            return NotImplemented
        difference = _without_negative_splits(_combined([(self, 1), (other, -1)]))
        constant = difference.pop(_ONE, 0)
        if any(weight < 0 for weight in difference.values()):
            raise ValueError(
                f"{self} - {other} would fall as a size grows; give it a size of its own"
            )
        rest = _dim(difference)
        if constant >= 0 or isinstance(rest, int):
            return rest + max(constant, 0)
        if isinstance(rest, _Operation) and rest.symbol == "-":
            return rest.left - (rest.right + -constant)
        return _Operation("-", rest, -constant)

    def __mul__(self, other: Dim) -> Dim:
        if _is_array(other):
            return NotImplemented
        product: Counter[_Product] = Counter()
        for first, weight in _terms(self).items():
            for second, other_weight in _terms(as_dim(other)).items():
                factors = Counter(dict(first)) + Counter(dict(second))
                product[frozenset(factors.items())] += weight * other_weight
        return _dim(product)

    def __floordiv__(self, other: int) -> Dim:
        if _is_array(other):
            return NotImplemented
        if isinstance(other, Size) or operator.index(other) < 1:
            raise ValueError(f"a size can only be divided by a positive integer, not {other}")
        terms = _terms(self)
        if any(weight % other for product, weight in terms.items() if product):
            return _Operation("//", self, int(other))
        return _dim({product: weight // int(other) for product, weight in terms.items()})

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return self.name


class FoundSize(Size):
    """A length from 0 to `bound`, which a kernel reads from the 0-d int64 `length` as it starts.

    The host sees only the capacity, `bound`. The length must stay the same from the writing of a
    buffer with that many rows to its last reading. `found.py` says where one may stand.
    """

    found = True

    def __init__(self, bound: Dim, length: Any, name: str) -> None:
        self.bound: Dim = bound.bound if isinstance(bound, FoundSize) else as_dim(bound)
        if isinstance(self.bound, Size):
            self.bound.require_known(f"the bound of {name}")
        if length.ndim or length.dtype != "int64" or not length.fixed:
            raise TypeError(f"{name} needs a 0-d int64 buffer for its value, not {length!r}")
        super().__init__(resolve(self.bound), name)
        self.length = length

    def at(self, sizes: Sizes) -> int:
        return sizes.get(self, resolve(self.bound, sizes))

    @property
    def variables(self) -> frozenset[Size]:
        return variables([self.bound])


@dataclass(unsafe_hash=True, repr=False)
class _Polynomial(Size):
    terms: frozenset[tuple[_Product, int]]

    def __post_init__(self) -> None:
        def name(product: _Product, weight: int) -> str:
            factors = sorted(str(size) for size, power in product for _ in range(power))
            return " * ".join([str(weight)] * (weight != 1 or not product) + factors)

        names = sorted((name(*term) for term in self.terms), key=lambda s: (s.isdigit(), s))
        super().__init__(self.at(MAXIMA), f"({' + '.join(names)})")
        self.found = any(size.found for product, _ in self.terms for size, _ in product)

    def at(self, sizes: Sizes) -> int:
        return sum([weight * _value(product, sizes) for product, weight in self.terms])

    @property
    def variables(self) -> frozenset[Size]:
        return variables(size for product, _ in self.terms for size, _ in product)


@dataclass(unsafe_hash=True, repr=False)
class _Operation(Size):
    """What is not a polynomial."""

    symbol: str
    left: Size
    right: Dim

    def __post_init__(self) -> None:
        left, symbol, right = self.left, self.symbol, self.right
        name = f"min({left}, {right})" if symbol == "min" else f"({left} {symbol} {right})"
        super().__init__(self.at(MAXIMA), name)
        self.found = left.found or (isinstance(right, Size) and right.found)

    def at(self, sizes: Sizes) -> int:
        return _OPERATORS[self.symbol](self.left.at(sizes), resolve(self.right, sizes))

    @property
    def variables(self) -> frozenset[Size]:
        return variables([self.left, self.right])


def _is_array(value: object) -> bool:
    """Whether it is a buffer that does its own arithmetic with a size, as a graph's does."""
    return hasattr(value, "storage") and hasattr(value, "__array_ufunc__")


def _value(product: _Product, sizes: Sizes) -> int:
    value: int = math.prod([size.at(sizes) ** power for size, power in product])
    return value


def _terms(dim: Dim) -> _Terms:
    if isinstance(dim, _Polynomial):
        return dict(dim.terms)
    return {_alone(dim): 1} if isinstance(dim, Size) else {_ONE: operator.index(dim)}


def _alone(size: Size) -> _Product:
    return frozenset([(size, 1)])


def _splits(terms: _Terms) -> list[tuple[Size, Size, Size]]:
    """Each `n - k` or `min(n, k)` in the terms, the other of the two, and their sum `n`."""
    other = {"-": "min", "min": "-"}
    return [
        (size, _Operation(other[size.symbol], size.left, size.right), size.left)
        for product in terms
        for size, _ in product
        if isinstance(size, _Operation) and size.symbol in other and isinstance(size.right, int)
    ]


def _without_negative_splits(terms: dict[_Product, int]) -> dict[_Product, int]:
    """With `-(n - k)` written as `min(n, k) - n`, and `-min(n, k)` as `(n - k) - n`."""
    for part, rest, whole in _splits(terms):
        if (count := terms.get(_alone(part), 0)) < 0:
            change = _combined([(part, -count), (rest, -count), (whole, count)])
            terms = terms | {each: terms.get(each, 0) + by for each, by in change.items()}
    return terms


def _combined(parts: Iterable[tuple[Dim, int]]) -> dict[_Product, int]:
    total: dict[_Product, int] = {}
    for dim, factor in parts:
        for product, weight in _terms(dim).items():
            total[product] = total.get(product, 0) + weight * factor
    return total


def _dim(terms: _Terms) -> Dim:
    kept = {product: weight for product, weight in terms.items() if weight}
    if kept.keys() <= {_ONE}:
        return kept.get(_ONE, 0)
    (product, weight), *others = kept.items()
    if not others and weight == 1 and sum(power for _, power in product) == 1:
        return next(iter(product))[0]
    return _Polynomial(frozenset(kept.items()))


def least(constant: int, parts: Iterable[tuple[Dim, int]], positive: Collection[Dim] = ()) -> int:
    """A lower bound on `constant` plus these dims times their weights, if `positive` are not 0."""
    terms = _combined([(constant, 1), *parts])
    weights = {_dim({product: 1}): weight for product, weight in terms.items() if weight}
    for size, weight in weights.items():
        ways: list[list[tuple[Dim, int]]] = []
        if isinstance(size, FoundSize) and weight < 0:
            ways = [[(size.bound, weight)]]
        elif not isinstance(size, _Operation):
            continue
        elif size.symbol == "-" and (weight > 0 or size in positive):  # it stops at 0
            ways = [[(size.left, weight), (size.right, -weight)]]
        elif weight < 0:  # it is at most this
            bounds = (size.left, size.right) if size.symbol == "min" else (size.left,)
            ways = [[(bound, weight)] for bound in bounds] + [[(size.max, weight)]]
        if ways:
            rest = [(each, factor) for each, factor in weights.items() if each is not size]
            return max(least(0, rest + way, positive) for way in ways)
    return sum(
        weight * (resolve(dim) if weight < 0 else isinstance(dim, int) or dim in positive)
        for dim, weight in weights.items()
    )


def resolve(dim: Dim, sizes: Sizes = MAXIMA) -> int:
    return dim if isinstance(dim, int) else dim.at(sizes)


def elements(shape: Iterable[Dim], sizes: Sizes = MAXIMA) -> int:
    return math.prod([resolve(dim, sizes) for dim in shape])


def variables(dims: Iterable[object]) -> frozenset[Size]:
    return frozenset(each for dim in dims if isinstance(dim, Size) for each in dim.variables)


def minimum(first: Dim, second: Dim) -> Dim:
    orders = (first, second), (second, first)
    for small, large in orders:
        if _has_all_terms(large, small):
            return small
    for small, large in orders:
        if least(0, [(large, 1), (small, -1)]) >= 0:
            return small
    if isinstance(first, int):
        first, second = second, first
    assert isinstance(first, Size)
    return _Operation("min", first, second)


def _has_all_terms(large: Dim, small: Dim) -> bool:
    """Whether `large` is `small` plus other sizes, none of which can be negative."""
    difference = _without_negative_splits(_combined([(large, 1), (small, -1)]))
    return all(weight >= 0 for weight in difference.values())


def as_dim(value: object) -> Dim:
    if isinstance(value, Size):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"a dimension is an integer or a size, not {value!r}")
    if (length := operator.index(value)) < 0:
        raise ValueError(f"a dimension cannot be negative: {length}")
    return length
