"""Computes `math` functions of float32 values in float32, where the result cannot tell.

Python computes them in float64, which takes twice as long on the host and far longer on most GPUs.
But the result is usually rounded to float32 soon after, by a store or by meeting a float32 value.
This moves that rounding towards the function, past each operation that can neither cancel digits
nor bring a value back from beyond float32's range. So `1 / (1 + exp(x))` is all in float32, while
`1 - cos(x)` and `log(1 + exp(x))` keep their precision.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from runtime.language import tree
from runtime.language.intervals import interval
from runtime.language.operations import (
    TRANSCENDENTAL,
    VECTORISED_WIDE,
    cast,
    constant,
    select,
    ufunc,
)
from runtime.language.tree import Apply, Assign, Constant, Expression, Variable
from runtime.language.types import BFLOAT16, FLOAT, FLOAT16, FLOAT32

_LIBRARY = TRANSCENDENTAL | {"power", "fmod", "math_erf", "math_erfc", "math_gamma", "math_lgamma"}
_STAY_IN_RANGE = {"sqrt", "cbrt", "log", "log2", "log10", "log1p", "sin", "cos", "tanh", "math_erf"}
"""Of a float32, these give a value that neither overflows nor underflows float32."""
_HARMLESS = {"negative", "absolute", "fabs", "copysign", "square", "pick_lesser", "pick_greater"}
_NARROW = (FLOAT16, BFLOAT16, FLOAT32)
_MODERATE = 2.0**16  # a larger factor could make an underflow matter
_MOST_ROUNDS = 8  # each moves the rounding past one more variable


def faster_math(kernel: tree.Tree) -> tree.Tree:
    reductions = [
        replace(each, rule=replace(each.rule, body=_faster(each.rule.body)))
        if isinstance(each.rule, tree.CustomRule)
        else each
        for each in kernel.reductions
    ]
    return replace(kernel, body=_faster(kernel.body), reductions=tuple(reductions))


def _faster(block: tree.Block) -> tree.Block:
    if not any(_is(each, "widen") for each in tree.evaluated(block)):
        return block
    rewriter = _Rewriter(block)
    block = tree.rewritten(block, rewriter.moved)
    for _ in range(_MOST_ROUNDS):
        if not (uses := rewriter.only_uses(block)):
            break
        block = tree.rewritten(_in_float32(block, uses), rewriter.moved)
    return tree.rewritten(block, rewriter.vectorised)


def _is(value: Expression, *operations: str) -> bool:
    return isinstance(value, Apply) and value.operation in operations


def _unrounded(value: Expression) -> Expression | None:
    """The Python float that `value` rounds to a narrower float, if it does that."""
    match value:
        case Apply("cast", (source,), type) if source.type == FLOAT and type in _NARROW:
            return source
    return None


def _in_float32(block: tree.Block, uses: dict[Variable, Expression]) -> tree.Block:
    """The block with each of these variables holding the result of its only use, in float32."""
    retyped = {use: Variable(old.name, FLOAT32) for old, use in uses.items()}
    assignments: dict[int, tree.Block] = {}
    for each in tree.statements(block):
        if isinstance(each, Assign) and (use := uses.get(each.target)):
            value = tree.substituted(use, {each.target: each.value})
            assignments[id(each)] = (Assign(retyped[use], cast(value, FLOAT32)),)

    def read(value: Expression) -> Expression:
        if (source := _unrounded(value)) and source in retyped:
            return cast(retyped[source], value.type)
        if isinstance(value, Apply):
            return replace(value, operands=tuple(map(read, value.operands)))
        return value

    return tree.rewritten(tree.replaced(block, assignments), read)


class _Rewriter:
    """It changes only what comes from `math` of a float32. Other Python floats keep every bit."""

    def __init__(self, block: tree.Block) -> None:
        self._derived: set[Expression] = set()
        for each in tree.statements(block):
            if isinstance(each, Assign) and self._is_derived(each.value):
                self._derived.add(each.target)

    def _is_derived(self, value: Expression) -> bool:
        if isinstance(value, Apply) and value.type == FLOAT:
            return value.operation == "widen" or any(map(self._is_derived, value.operands))
        return value in self._derived

    def only_uses(self, block: tree.Block) -> dict[Variable, Expression]:
        """The variables that are read only to round one expression of them and of constants."""
        counts = Counter(tree.evaluated(block))
        uses = {}
        for rounding, count in counts.items():
            if use := _unrounded(rounding):
                leaves = [e for e in tree.expressions(use) if not getattr(e, "operands", ())]
                match [each for each in leaves if not isinstance(each, Constant)]:
                    case [Variable() as only] if only in self._derived and counts[only] == count:
                        uses[only] = use
        return uses

    def vectorised(self, value: Expression) -> Expression:
        """What stays in float64 uses the functions that need no library call on the host."""
        if not isinstance(value, Apply):
            return value
        prefix = "wide_" * (value.operation in VECTORISED_WIDE and self._is_derived(value))
        operands = tuple(map(self.vectorised, value.operands))
        return Apply(prefix + value.operation, operands, value.type)

    def moved(self, value: Expression) -> Expression:
        """The expression, with each rounding in it moved as far inwards as it can go."""
        if not isinstance(value, Apply):
            return value
        value = replace(value, operands=tuple(map(self.moved, value.operands)))
        source = _unrounded(value)
        return cast(_single(source), value.type) if source and self._is_derived(source) else value


def _single(value: Expression) -> Expression:
    """A Python float, rounded to float32 to within a few units in the last place."""
    match value:
        case Apply("widen", (narrow,)):
            return cast(narrow, FLOAT32)
        case Apply("select", (condition, first, second)):
            return select(condition, _single(first), _single(second))
        case Apply(name, operands) if _commutes_with_rounding(value):
            return Apply(name, tuple(map(_single, operands)), FLOAT32)
        # These two, which GELU has, cancel for a negative x. The equivalent forms do not.
        case Apply("add", (Constant(1), Apply(name, (x,))) | (Apply(name, (x,)), Constant(1))) if (
            name in ("tanh", "math_erf") and _is(x, "widen")
        ):
            if name == "math_erf":
                return Apply("math_erfc", (ufunc("negative", _single(x)),), FLOAT32)
            power = ufunc("exp", ufunc("multiply", _single(x), constant(-2)))
            return ufunc("divide", constant(2), ufunc("add", power, constant(1)))
    return cast(value, FLOAT32)


def _commutes_with_rounding(value: Apply) -> bool:
    """Whether rounding its operands to float32 is as good as rounding its result."""
    name, first, last = value.operation, value.operands[0], value.operands[-1]
    if name in _LIBRARY:
        return all(map(_is_float32, value.operands))
    if name in ("add", "subtract"):
        (low, high), other = interval(first), interval(last)
        least, most = other if name == "add" else (-other[1], -other[0])
        return min(low, least) >= 0 or max(high, most) <= 0  # one sign, so nothing cancels
    if name in ("multiply", "divide") and all(map(_stays_in_range, value.operands)):
        return True
    # Otherwise one operand may become 0 or infinite, and the result must then be as extreme.
    if name == "multiply":
        return _scales(_factor(first), last) or _scales(_factor(last), first)
    if name == "divide":
        return _factor(first) >= 1 or (_factor(last) > 0 and _scales(1 / _factor(last), first))
    return name in _HARMLESS


def _factor(value: Expression) -> float:
    """The size of a constant that is neither large nor small, or else 0."""
    size: float = abs(value.value) if isinstance(value, Constant) else 0
    return size if 1 / _MODERATE <= size <= _MODERATE else 0


def _scales(factor: float, value: Expression) -> bool:
    """Whether the product is sure to overflow float32 if the value does."""
    return factor >= 1 or (factor > 0 and max(map(abs, interval(value))) < FLOAT32.overflow)


def _is_float32(value: Expression) -> bool:
    if isinstance(value, Constant):
        number: float = value.value
        return abs(number) < FLOAT32.overflow and float(np.float32(number)) == number
    return _is(value, "widen")


def _stays_in_range(value: Expression) -> bool:
    if isinstance(value, Apply) and value.operation in _STAY_IN_RANGE:
        return _is_float32(value.operands[0])
    return _is_float32(value) or bool(_factor(value))
