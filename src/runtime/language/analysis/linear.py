"""Integer expressions that are linear in an item's index and in what is known before a launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from runtime.model.size import Dim, Size, least

EXACT = 1 << 40
"""Below this, the scalars in a linear form cannot make the device's 64 bits overflow."""

_COMPUTATIONS: dict[str, Callable[[int, int], int]] = {
    "multiply": int.__mul__,
    "floor_divide": lambda left, right: right and left // right,
    "remainder": lambda left, right: right and left % right,
    "pick_lesser": min,
    "pick_greater": max,
}
COMPUTABLE = _COMPUTATIONS.keys()


class Unsettled(Exception):
    """A value cannot be relied on before the launch."""


@dataclass(frozen=True, order=True)
class Varying:
    """A value that differs between items or passes. Each is defined by those numbered below it."""

    number: int


@dataclass(frozen=True)
class Linear:
    constant: int = 0
    terms: frozenset[tuple[Hashable, int]] = frozenset()

    @staticmethod
    def of(symbol: Hashable) -> Linear:
        return Linear(0, frozenset([(symbol, 1)]))

    @staticmethod
    def sum(constant: int, terms: Iterable[tuple[Hashable, int]]) -> Linear:
        weights: dict[Hashable, int] = defaultdict(int)
        for symbol, weight in terms:
            weights[symbol] += weight
        return Linear(constant, frozenset(term for term in weights.items() if term[1]))

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.constant + other, self.terms)
        return Linear.sum(self.constant + other.constant, [*self.terms, *other.terms])

    def __mul__(self, factor: int) -> Linear:
        return Linear.sum(self.constant * factor, [(s, w * factor) for s, w in self.terms])

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def weight(self, symbol: Hashable) -> int:
        return dict(self.terms).get(symbol, 0)

    @cached_property
    def varying(self) -> list[Varying]:
        return sorted(symbol for symbol, _ in self.terms if isinstance(symbol, Varying))

    def substitute(self, symbol: Hashable, form: Linear) -> Linear:
        weight = self.weight(symbol)
        return self + (form - Linear.of(symbol)) * weight if weight else self

    def numbered(self, number: Callable[[Any], int]) -> Linear:
        """With each argument replaced by its place in a list of values."""

        def renamed(symbol: Hashable) -> Hashable:
            if isinstance(symbol, Computed):
                left, right = symbol.left.numbered(number), symbol.right.numbered(number)
                return Computed(symbol.operation, left, right)
            return symbol if isinstance(symbol, Varying) else number(symbol)

        return Linear.sum(self.constant, [(renamed(s), weight) for s, weight in self.terms])

    def at(self, values: Sequence[Any]) -> Any:
        """The value of a numbered form."""
        total = self.constant
        for symbol, weight in self.terms:
            total += weight * (values[symbol] if type(symbol) is int else _compute(symbol, values))
        return total

    def least(self, values: Sequence[Any], positive: Sequence[Dim]) -> int:
        """A bound from below at every size, given that the `positive` dimensions are not 0."""
        terms = [(values[s] if type(s) is int else _compute(s, values), w) for s, w in self.terms]
        return least(self.constant, terms, positive)


@dataclass(frozen=True)
class Computed:
    """An operation that is not linear, on operands that are known before the launch."""

    operation: str
    left: Linear
    right: Linear


def _compute(symbol: Any, values: Sequence[Any]) -> int:
    operands = []
    for form in (symbol.left, symbol.right):
        if any(type(each) is int and isinstance(values[each], Size) for each, _ in form.terms):
            raise Unsettled
        operands.append(form.at(values))
    result = _COMPUTATIONS[symbol.operation](*operands)
    if max(map(abs, [result, *operands])) > EXACT:
        raise Unsettled
    return result


@dataclass(frozen=True)
class Junction:
    """Holds if `every` one of its parts does, or else if any does."""

    every: bool
    parts: frozenset[Claim]


Claim: TypeAlias = bool | Linear | Junction
"""A linear form claims not to be negative."""


def junction(every: bool, claims: Iterable[Claim]) -> Claim:
    parts: set[Claim] = set()
    for claim in claims:
        if isinstance(claim, Linear) and not claim.terms:
            claim = claim.constant >= 0
        if isinstance(claim, bool):
            if claim != every:
                return claim
        elif isinstance(claim, Junction) and claim.every == every:
            parts |= claim.parts
        else:
            parts.add(claim)
    return Junction(every, frozenset(parts)) if len(parts) > 1 else next(iter(parts), every)


def numbered(claim: Claim, number: Callable[[Any], int]) -> Claim:
    if isinstance(claim, Junction):
        return junction(claim.every, [numbered(part, number) for part in claim.parts])
    return claim if isinstance(claim, bool) else claim.numbered(number)


@lru_cache(maxsize=256)  # a graph tends to repeat a few shapes
def holds(claim: Claim, values: tuple[Any, ...], positive: tuple[Dim, ...]) -> bool:
    """Whether a numbered claim is sure to hold at every size."""
    return _holds(claim, values, positive)


def _holds(claim: Claim, values: Sequence[Any], positive: Sequence[Dim]) -> bool:
    if isinstance(claim, Junction):
        return (all if claim.every else any)(_holds(part, values, positive) for part in claim.parts)
    try:
        return claim if isinstance(claim, bool) else claim.least(values, positive) >= 0
    except Unsettled:
        return False
