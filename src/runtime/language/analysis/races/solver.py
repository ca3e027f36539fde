"""Decides whether integers can satisfy some linear inequalities, joined by `and` and `or`.

This is the Omega test (Pugh, 1991), with a search over the `or`s. It is exact, but gives up after a
fixed amount of work.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias, cast

from runtime.language.analysis.linear import Compound, Linear, Precondition

_MOST_ROWS = 200
_MOST_STEPS = 3000

_Weights: TypeAlias = tuple[tuple[int, int], ...]
_Rows: TypeAlias = dict[_Weights, int]
"""Each stands for `constant + sum(weight * symbol) >= 0`, with the constant as the value."""
_Solution: TypeAlias = defaultdict[int, int]


class _Undecided(Exception):
    pass


def solvable(formula: Precondition) -> bool | None:
    """None if it cannot tell. The formula's symbols are ints."""
    try:
        return _Search().split([formula], {}, [])
    except _Undecided:
        return None


def _add(rows: _Rows, weights: Iterable[tuple[int, int]], constant: int) -> None:
    totals: dict[int, int] = defaultdict(int)
    for symbol, weight in weights:
        totals[symbol] += weight
    divisor = math.gcd(*totals.values()) or 1
    key = tuple(sorted((symbol, w // divisor) for symbol, w in totals.items() if w))
    rows[key] = min(rows.get(key, constant // divisor), constant // divisor)


def _scaled(weights: _Weights, factor: int) -> _Weights:
    return tuple([(symbol, weight * factor) for symbol, weight in weights])


def _value(weights: _Weights, constant: int, solution: _Solution) -> int:
    return constant + sum([weight * solution[symbol] for symbol, weight in weights])


def _satisfied(formula: Precondition, solution: _Solution) -> bool:
    if isinstance(formula, Compound):
        return (all if formula.every else any)(_satisfied(e, solution) for e in formula.parts)
    if isinstance(formula, bool):
        return formula
    return _value(cast(_Weights, formula.terms), formula.constant, solution) >= 0


class _Search:
    def __init__(self) -> None:
        self._steps = 0

    def split(self, new: list[Precondition], rows: _Rows, choices: list[Compound]) -> bool:
        """Solve without the `or`s, then try each way of one that the solution does not satisfy."""
        rows, choices = dict(rows), list(choices)
        while new:
            match formula := new.pop():
                case False:
                    return False
                case Linear():
                    _add(rows, cast(_Weights, formula.terms), formula.constant)
                case Compound(every=True):
                    new += formula.parts
                case Compound():
                    choices.append(formula)
        if (solution := self._solve(rows)) is None:
            return False
        if not (unmet := [each for each in choices if not _satisfied(each, solution)]):
            return True
        choice = min(unmet, key=lambda each: len(each.parts))
        rest = [each for each in choices if each is not choice]
        return any(self.split([way], rows, rest) for way in choice.parts)

    def _solve(self, rows: _Rows) -> _Solution | None:
        self._steps += 1
        if self._steps > _MOST_STEPS or len(rows) > _MOST_ROWS:
            raise _Undecided
        equalities = []
        for weights, constant in rows.items():
            opposite = rows.get(_scaled(weights, -1))
            if opposite is not None and constant + opposite < 0:
                return None
            if weights and opposite == -constant:
                equalities += [(abs(w), symbol, weights, constant) for symbol, w in weights]
        if equalities:
            return self._substitute(rows, *min(equalities)[1:])
        return self._eliminate(rows) if any(rows) else defaultdict(int)

    def _substitute(self, rows: _Rows, symbol: int, zero: _Weights, rest: int) -> _Solution | None:
        """Use the equality `rest + zero == 0`, in which `symbol` has the smallest weight."""
        own = dict(zero)[symbol]
        # With a weight of 1 this removes the symbol. Otherwise it is a step of Euclid's algorithm.
        value = tuple((other, -(w // own)) for other, w in zero if other != symbol)
        value, shift = (value, -rest * own) if abs(own) == 1 else ((*value, (symbol, 1)), 0)
        changed: _Rows = {}
        for weights, constant in rows.items():
            if factor := dict(weights).get(symbol):
                terms = (*weights, (symbol, -factor), *_scaled(value, factor))
                _add(changed, terms, constant + shift * factor)
            else:
                changed[weights] = min(changed.get(weights, constant), constant)
        if (solution := self._solve(changed)) is not None:
            solution[symbol] = _value(value, shift, solution)
        return solution

    def _eliminate(self, rows: _Rows) -> _Solution | None:
        bounds: dict[int, tuple[list[tuple[int, _Weights]], ...]] = defaultdict(lambda: ([], []))
        for weights in rows:
            for symbol, weight in weights:
                bounds[symbol][weight < 0].append((abs(weight), weights))

        def cost(symbol: int) -> tuple[bool, int]:
            """It is exact if all the lower bounds, or all the upper ones, have a weight of 1."""
            lows, highs = bounds[symbol]
            inexact = all(any(weight > 1 for weight, _ in side) for side in (lows, highs))
            return inexact, len(lows) * len(highs)

        lows, highs = bounds[symbol := min(bounds, key=cost)]
        others = {weights: c for weights, c in rows.items() if symbol not in dict(weights)}
        # The first shadow has every solution of the other symbols, and perhaps some with no integer
        # between `symbol`'s bounds. The second, "dark" one has only those with room to spare.
        for dark in (False, True):
            shadow = dict(others)
            for (a, low), (b, high) in itertools.product(lows, highs):
                constant = rows[low] * b + rows[high] * a - dark * (a - 1) * (b - 1)
                _add(shadow, _scaled(low, b) + _scaled(high, a), constant)
            if (solution := self._solve(shadow)) is None:
                if not dark:
                    return None
                break
            solution[symbol] = 0
            least = [-(_value(low, rows[low], solution) // a) for a, low in lows]
            most = [_value(high, rows[high], solution) // b for b, high in highs]
            if not (least and most) or max(least) <= min(most):
                solution[symbol] = max(least) if least else min(most)
                return solution
        # Any solution outside the dark shadow lies close to one of the lower bounds.
        widest = max(b for b, _ in highs)
        for a, low in lows:
            for gap in range((a * widest - a - widest) // widest + 1):
                narrowed = rows | {low: rows[low] - gap}
                _add(narrowed, _scaled(low, -1), gap - rows[low])
                if (solution := self._solve(narrowed)) is not None:
                    return solution
        return None
