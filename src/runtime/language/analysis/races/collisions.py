"""Asks whether two different items can touch one element, as a question about integers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from runtime.language import tree
from runtime.language.analysis.integer_flow import EXTENT
from runtime.language.analysis.linear import Linear, Precondition, all_of, any_of
from runtime.language.analysis.races.solver import solvable
from runtime.language.analysis.races.terms import Sharing, Term
from runtime.language.operations import COMPARISONS
from runtime.language.types import INT, UINT64, Type
from runtime.model.size import Size

_DEEPEST = 100  # terms; a deeper one is taken as unknown, to limit recursion
_LARGEST_WEIGHT = 1 << 48  # beyond this, a product is likely to be a hash that overflows
_MOST_BIT_RUNS = 4


class Collision(IntEnum):
    NEVER = 0
    MAYBE = 1
    SEEN = 2
    """Two items were found that both come to one element, unless a test of the data stops them."""


class Region(NamedTuple):
    """Elements of `memory`: along each axis, a term plus an offset from `low` to `high`."""

    memory: tree.Memory
    bases: tuple[int, ...]
    reached: int
    phase: int
    low: tuple[int, ...]
    high: tuple[int, ...]


def collision(
    kernel: tree.Tree, terms: list[Term], known: Mapping[tree.Scalar, Any], *regions: Region
) -> Collision:
    """Of two regions. `known` has the lengths and scalars that are given, as ints or sizes."""
    cases = [(False, Sharing.LAUNCH)]
    if kernel.group_size:
        cases += [(True, Sharing.LAUNCH)]
        cases = [(True, Sharing.GROUP), *([] if regions[0].memory.lengths else cases)]
    return max(_Question(kernel, terms, known, *case).answer(*regions) for case in cases)


def _equal(first: Linear, second: Linear) -> Precondition:
    return all_of(first - second, second - first)


def _differ(first: Linear, second: Linear) -> Precondition:
    return any_of(first - second - 1, second - first - 1)


class _Question:
    """Constraints on two items, sides 0 and 1. Terms up to `shared` have one value in both."""

    def __init__(
        self,
        kernel: tree.Tree,
        terms: list[Term],
        known: Mapping[tree.Scalar, Any],
        on_device: bool,
        shared: Sharing,
    ) -> None:
        self._kernel, self._terms, self._known = kernel, terms, known
        self._on_device, self._shared = on_device, shared
        self._constraints: list[Precondition] = []
        self._symbols = itertools.count()
        self._forms: dict[object, Linear] = {}
        self._truths: dict[tuple[int, int, bool], Precondition] = {}
        self._products: dict[Linear, list[tuple[Linear, Linear]]] = {}
        self._guesses: dict[Linear, Sharing] = {}
        """The symbols that stand for values which are not modelled, such as data."""
        self._counts: set[Linear] = set()
        self._exact = True
        """Whether a solution shows that there really is a collision."""

    def answer(self, *regions: Region) -> Collision:
        require, memory = self._constraints.append, regions[0].memory
        for axis, length in enumerate(memory.shape):
            size = (
                Linear(int(length.value))
                if isinstance(length, tree.Constant)
                else self._scalar(length)
            )
            element = self._symbol(Linear(0), size - 1)
            for side, region in enumerate(regions):
                index = self._number(region.bases[axis], side)
                low, high = index + region.low[axis], index + region.high[axis]
                places = element, element - size  # a negative index counts from the end
                require(any_of(*[all_of(each - low, high - each) for each in places]))
        self._exact &= not self._guesses
        for side, region in enumerate(regions):
            require(self._truth(region.reached, side, True))
        if self._shared == Sharing.GROUP:
            guesses = len(self._guesses)
            require(_equal(*[self._number(each.phase, side) for side, each in enumerate(regions)]))
            self._exact &= len(self._guesses) == guesses
            self._leaf("rank", 0, 0)
            leaves = [("thread", 0)]
        else:
            leaves = [("index", axis) for axis in range(self._kernel.rank)]
            leaves = [("rank", 0)] if self._kernel.group_size else leaves
        require(any_of(*[_differ(self._leaf(*e, 0), self._leaf(*e, 1)) for e in leaves]))
        found = solvable(all_of(*self._constraints))
        if found is False:
            return Collision.NEVER
        return Collision.SEEN if found and self._exact else Collision.MAYBE

    def _symbol(self, low: Linear | None = None, high: Linear | None = None) -> Linear:
        symbol = Linear.of(next(self._symbols))
        self._constraints += [symbol - low] if low else []
        self._constraints += [high - symbol] if high else []
        return symbol

    def _of_type(self, type: Type) -> Linear:
        if type.size == 8:
            return self._symbol()
        return self._symbol(Linear(type.values[0]), Linear(type.values[-1]))

    def _guess(self, term: Term) -> Linear:
        symbol = self._of_type(term.type)
        self._exact &= term.operation != "view"
        self._guesses[symbol] = term.sharing
        return symbol

    def _scalar(self, scalar: Any) -> Linear:
        value = self._known.get(scalar, scalar)
        if not isinstance(value, Size | tree.Scalar):
            return Linear(int(value))
        if value not in self._forms:
            if isinstance(value, Size):
                self._forms[value] = self._symbol(Linear(0), Linear(value.max))
            else:
                self._forms[value] = (
                    self._of_type(value.type) if value.axis is None else self._symbol(Linear(0))
                )
        return self._forms[value]

    def _leaf(self, name: str, axis: int, side: int) -> Linear:
        """An item's index along an axis, or its group's rank, or its thread's."""
        key = name, axis, 0 if name == "rank" and self._shared == Sharing.GROUP else side
        if key not in self._forms:
            size, count = self._kernel.group_size or 1, self._scalar(tree.Scalar(EXTENT, axis, INT))
            self._forms[key] = symbol = self._symbol(Linear(0))
            last = Linear(size - 1) - symbol if name == "thread" else count - 1 - symbol * size
            self._constraints.append(last)
        return self._forms[key]

    def _side(self, number: int, side: int) -> int:
        return side if self._terms[number].sharing > self._shared else 0

    def _number(self, number: int, side: int) -> Linear:
        """The value of a term that is an integer or a boolean."""
        key, term = (number, self._side(number, side)), self._terms[number]
        if key not in self._forms:
            self._exact &= term.depth <= _DEEPEST
            form = self._model(number, key[1]) if term.depth <= _DEEPEST else None
            self._forms[key] = form or self._guess(term)
        return self._forms[key]

    def _model(self, number: int, side: int) -> Linear | None:
        name, operands, type, _, _, _ = term = self._terms[number]
        detail: Any = term.detail
        match name:
            case "constant":
                return Linear(int(detail))
            case "scalar":
                return self._scalar(detail)
            case "is_device":
                return Linear(self._on_device)
            case "index" | "rank" | "thread":
                return self._leaf(name, detail or 0, side)
            case "iteration":
                count = self._symbol(Linear(0))
                self._counts.add(count)
                if not detail[1]:  # nothing says how far a loop with a `break` gets
                    self._guesses[count] = Sharing.LAUNCH
                return count
        if not self._on_integers(term) or type == UINT64:
            return None
        if type.kind == "b":
            return (
                self._choice(number, side, Linear(1), Linear(0)) if self._is_logic(term) else None
            )
        if name == "select":
            for arm, taken in zip(operands[1:], (True, False), strict=True):
                if self._truth(operands[0], side, taken) is True:
                    return self._number(arm, side)
            return self._choice(operands[0], side, *[self._number(e, side) for e in operands[1:]])
        form = self._arithmetic(name, *[self._number(each, side) for each in operands])
        if form is None or any(abs(weight) > _LARGEST_WEIGHT for _, weight in form.terms):
            return None
        if type.size == 8:
            return form if abs(form.constant) < 1 << 63 else None
        first = type.values[0]
        return self._divmod(form - first, len(type.values))[1] + first

    def _on_integers(self, term: Term) -> bool:
        kinds = {self._terms[each].type.kind for each in term.operands}
        return term.operation != "load" and bool(kinds) and kinds <= set("biu")

    def _is_logic(self, term: Term) -> bool:
        logic = ("not", "cast", "select", "bitwise_and", "bitwise_or", "invert", *COMPARISONS)
        return term.operation in logic and self._on_integers(term) and term.depth <= _DEEPEST

    def _choice(self, condition: int, side: int, first: Linear, second: Linear) -> Linear:
        taken, skipped = (self._truth(condition, side, each) for each in (True, False))
        return self._either(taken, first, skipped, second)

    def _either(
        self, taken: Precondition, first: Linear, skipped: Precondition, second: Linear
    ) -> Linear:
        if all_of(taken) is True or all_of(skipped) is True:
            return first if all_of(taken) is True else second
        value = self._symbol()
        ways = all_of(taken, _equal(value, first)), all_of(skipped, _equal(value, second))
        self._constraints.append(any_of(*ways))
        return value

    def _arithmetic(
        self, name: str, left: Linear, right: Linear | None = None, *_: Linear
    ) -> Linear | None:
        if right is None:
            if name == "absolute":
                return self._either(left, left, left * -1, left * -1)
            if name == "square":
                return self._product(left, left)
            return {"cast": left, "negative": left * -1, "invert": left * -1 - 1}.get(name)
        match name:
            case "add":
                return left + right
            case "subtract":
                return left - right
            case "multiply":
                return self._product(left, right)
            case "pick_lesser" | "minimum":
                return self._either(right - left, left, left - right, right)
            case "pick_greater" | "maximum":
                return self._either(left - right, left, right - left, right)
        if name.startswith("bitwise") and right.terms:
            left, right = right, left
        return None if right.terms else self._by_constant(name, left, right.constant)

    def _by_constant(self, name: str, value: Linear, constant: int) -> Linear | None:
        match name:
            case "floor_divide" | "remainder" if constant > 0:
                return self._divmod(value, constant)[name == "remainder"]
            case "left_shift" if 0 <= constant < 64:
                return value * (1 << constant)
            case "right_shift" if 0 <= constant < 64:
                return self._divmod(value, 1 << constant)[0]
            case "power" if 0 <= constant < 64 and not value.terms:
                return Linear(value.constant**constant)
            case "bitwise_and" | "bitwise_or" | "bitwise_xor":
                common = self._masked(value, constant)
                if common is None or name == "bitwise_and":
                    return common
                return value + constant - common * (1 + (name == "bitwise_xor"))
        return None

    def _masked(self, value: Linear, mask: int) -> Linear | None:
        """`value & mask`. Each run of ones in the mask is a difference of two remainders."""
        if mask < 0:
            return (cleared := self._masked(value, ~mask)) and value - cleared
        edges = [bit for bit in range(65) if (mask ^ mask << 1) >> bit & 1]
        if len(edges) > 2 * _MOST_BIT_RUNS:
            return None
        parts = [self._divmod(value, 1 << bit)[1] * (k % 2 or -1) for k, bit in enumerate(edges)]
        return sum(parts, Linear())

    def _divmod(self, value: Linear, divisor: int) -> tuple[Linear, Linear]:
        if not value.terms or divisor == 1:
            quotient = value if divisor == 1 else Linear(value.constant // divisor)
        elif (quotient := self._forms.get((value, divisor), Linear())) == Linear():
            self._forms[value, divisor] = quotient = self._symbol()
            rest = value - quotient * divisor
            self._constraints += rest, Linear(divisor - 1) - rest
        return quotient, value - quotient * divisor

    def _product(self, left: Linear, right: Linear) -> Linear:
        """If neither is constant, this keeps only that `i * w` grows by `w` or more as `i` does."""
        if not left.terms or not right.terms:
            return left * right.constant if left.terms else right * left.constant
        product = self._symbol()
        self._guesses[product] = Sharing.ITEM
        for factor, count in ((left, right), (right, left)):
            for other, other_product in self._products.setdefault(factor, []):
                gap, growth = count - other, product - other_product
                ways = [all_of(gap * sign - 1, growth * sign - factor) for sign in (1, -1)]
                same = all_of(_equal(count, other), _equal(product, other_product))
                self._constraints.append(any_of(factor * -1 - 1, same, *ways))
            self._products[factor].append((count, product))
        self._constraints.append(any_of(left * -1 - 1, right * -1 - 1, product))
        return product

    def _truth(self, number: int, side: int, wanted: bool) -> Precondition:
        """The constraint that a term is true, or that it is false."""
        key = number, self._side(number, side), wanted
        if key not in self._truths:
            self._truths[key] = self._logic(*key)
        return self._truths[key]

    def _logic(self, number: int, side: int, wanted: bool) -> Precondition:
        name, operands, type, _, _, _ = term = self._terms[number]
        if type.kind != "b" or not self._is_logic(term):
            return (_differ if wanted else _equal)(self._number(number, side), Linear())
        if name in COMPARISONS:
            gap = self._number(operands[0], side) - self._number(operands[1], side)
            # In `k < counts[i]` the data limits an index, so no value of `k` is sure to occur.
            symbols = {Linear.of(symbol) for symbol, _ in gap.terms}
            if symbols & self._counts and Sharing.ITEM in map(self._guesses.get, symbols):
                self._exact = False
            signs = [sign for sign in (-1, 0, 1) if COMPARISONS[name].function(sign, 0) == wanted]
            if signs == [-1, 1]:
                return _differ(gap, Linear())
            return all_of(*[gap * s - (0 not in signs) for s in (-1, 1) if -s not in signs])
        if name in ("not", "invert", "cast"):
            return self._truth(operands[0], side, wanted == (name == "cast"))
        if name == "select":
            arms = zip((True, False), operands[1:], strict=True)
            return any_of(
                *[
                    all_of(self._truth(operands[0], side, taken), self._truth(arm, side, wanted))
                    for taken, arm in arms
                ]
            )
        parts = [self._truth(each, side, wanted) for each in operands]
        return all_of(*parts) if wanted == (name == "bitwise_and") else any_of(*parts)
