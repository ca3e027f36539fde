"""Integer expressions that are linear in an item's index and in what is known before a launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from runtime.model.size import Dim, Size, least

MAX_SCALAR = 1 << 40
"""A linear form cannot overflow the device's 64 bits while its scalars are no larger than this."""

_COMPUTATIONS: dict[str, Callable[[int, int], int]] = {
    "multiply": int.__mul__,
    "floor_divide": lambda left, right: right and left // right,
    "remainder": lambda left, right: right and left % right,
    "pick_lesser": min,
    "pick_greater": max,
}
COMPUTABLE = _COMPUTATIONS.keys()


class Unpredictable(Exception):
    """A value cannot be computed before the launch: it depends on a size, or may overflow."""


@dataclass(frozen=True, order=True)
class Varying:
    """A symbol whose value differs between items or iterations. The index's axes come first.

    What is known about one refers only to those with lower numbers.
    """

    number: int


@dataclass(frozen=True)
class Linear:
    """A "form": `constant` plus a sum of symbols, each times its weight."""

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
        """Replace each scalar's symbol by its position in a list of values, ready for `at`."""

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
        """A lower bound over all sizes, given that the `positive` dimensions are not 0."""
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
            raise Unpredictable
        operands.append(form.at(values))
    result = _COMPUTATIONS[symbol.operation](*operands)
    if max(map(abs, [result, *operands])) > MAX_SCALAR:
        raise Unpredictable
    return result


@dataclass(frozen=True)
class Compound:
    """The `and` of its parts if `every` is set, and otherwise their `or`."""

    every: bool
    parts: frozenset[Precondition]


Precondition: TypeAlias = bool | Linear | Compound
"""A test of a launch's arguments. A linear form stands for `form >= 0`."""


def all_of(*preconditions: Precondition) -> Precondition:
    return _compound(True, preconditions)


def any_of(*preconditions: Precondition) -> Precondition:
    return _compound(False, preconditions)


def _compound(every: bool, preconditions: Iterable[Precondition]) -> Precondition:
    parts: set[Precondition] = set()
    for precondition in preconditions:
        if isinstance(precondition, Linear) and not precondition.terms:
            precondition = precondition.constant >= 0
        if isinstance(precondition, bool):
            if precondition != every:
                return precondition
        elif isinstance(precondition, Compound) and precondition.every == every:
            parts |= precondition.parts
        else:
            parts.add(precondition)
    return Compound(every, frozenset(parts)) if len(parts) > 1 else next(iter(parts), every)


def numbered(precondition: Precondition, number: Callable[[Any], int]) -> Precondition:
    if isinstance(precondition, Compound):
        return _compound(
            precondition.every, [numbered(part, number) for part in precondition.parts]
        )
    return precondition if isinstance(precondition, bool) else precondition.numbered(number)


@lru_cache(maxsize=256)  # a graph tends to repeat a few shapes
def holds(precondition: Precondition, values: tuple[Any, ...], positive: tuple[Dim, ...]) -> bool:
    """Whether a numbered precondition is sure to hold at every size."""
    return _holds(precondition, values, positive)


def _holds(precondition: Precondition, values: Sequence[Any], positive: Sequence[Dim]) -> bool:
    if isinstance(precondition, Compound):
        return (all if precondition.every else any)(
            _holds(part, values, positive) for part in precondition.parts
        )
    try:
        return (
            precondition
            if isinstance(precondition, bool)
            else precondition.least(values, positive) >= 0
        )
    except Unpredictable:
        return False
