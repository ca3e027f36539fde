"""The run-time checks that make a kernel raise an error where Python would.

Each function gives the requirements that the operands' intervals leave in doubt.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from runtime.language import tree
from runtime.language.intervals import interval
from runtime.language.operations import (
    TRUE,
    apply_operator,
    complex_part,
    constant,
    negation,
    select,
    truth,
)
from runtime.language.types import INT, Type


class Requirement(NamedTuple):
    condition: tree.Expression
    error: type[Exception]
    problem: str
    """What the kernel did if the condition is false. It follows "kernel <name>" in the message."""


def _compare(name: str, value: tree.Expression, bound: float) -> tree.Expression:
    return truth(apply_operator(name, value, constant(bound)))


def fits(value: tree.Expression, type: Type) -> Iterator[Requirement]:
    """That converting a number to an integer `type` loses only its fraction. NaN may become 0."""
    low, high = interval(value)
    first, last = type.values[0], type.values[-1]
    conditions = []
    if value.type.kind == "f":
        # The least int32 and int64 are floats exactly, but one less than them may not be.
        exact = abs(first) < 2 ** (24 if value.type.size < 8 else 53)
        name, bound = ("less_equal", first - 1) if exact else ("less", first)
        beyond = [_compare(name, value, float(bound))] if low <= first - 1 else []
        beyond += [_compare("greater_equal", value, float(last + 1))] if high >= last + 1 else []
        if beyond:
            conditions.append(negation(reduce(partial(apply_operator, "bitwise_or"), beyond)))
    else:
        conditions += [_compare("greater_equal", value, first)] if low < first else []
        conditions += [_compare("less_equal", value, last)] if high > last else []
    wanted = "a 64-bit int" if type.weak else type
    problem = f"converted a value to {wanted} that does not fit: clamp it, or use a wider type"
    return (Requirement(each, OverflowError, problem) for each in conditions)


def stays_finite(value: tree.Expression, type: Type) -> Iterator[Requirement]:
    """That converting a number to a float `type` does not make a finite value infinite."""
    if value.type.kind == "c":
        for name in ("real", "imag"):
            yield from stays_finite(complex_part(name, value), type)
    elif may_overflow(value, type):
        size = apply_operator("absolute", value)
        small = negation(_compare("greater_equal", size, type.overflow))
        fine = apply_operator("bitwise_or", small, _compare("equal", size, math.inf))
        yield Requirement(fine, ValueError, f"was given a value that is too large for {type}")


def may_overflow(value: tree.Expression, type: Type) -> bool:
    """Whether a finite value of it could become infinite in a float or complex `type`."""
    if value.type.kind in "fc" and value.type.overflow <= type.overflow:
        return False
    if value.type.kind == "c":
        return any(may_overflow(complex_part(name, value), type) for name in ("real", "imag"))
    return max(map(abs, interval(value))) >= type.overflow


def of_operation(
    name: str, operands: Sequence[tree.Expression], result: Type
) -> Iterator[Requirement]:
    last = operands[-1]
    if not result.integral or interval(last)[0] >= 0:
        return
    if name == "power":
        condition = _compare("greater_equal", last, 0)
        if result.weak:  # 1 and -1 have whole powers
            unit = _compare("equal", apply_operator("absolute", operands[0]), 1)
            condition = select(condition, TRUE, unit)
        problem = "raised an integer to a negative power: make the base a float, as in 10.0 ** n"
        yield Requirement(condition, ValueError, problem)
    elif name in ("left_shift", "right_shift") and result == INT:
        yield Requirement(
            _compare("greater_equal", last, 0), ValueError, "shifted by a negative count"
        )


def of_index(index: tree.Expression, length: tree.Expression, name: str) -> Iterator[Requirement]:
    """That an index, which may count from the end, is in range."""
    conditions = [apply_operator("less", index, length)]
    if interval(index)[0] < 0:
        conditions.append(
            apply_operator("greater_equal", index, apply_operator("negative", length))
        )
    return (Requirement(truth(each), IndexError, out_of_range(name)) for each in conditions)


def out_of_range(name: str) -> str:
    return f"indexed {name!r} out of range"


def equal_lengths(
    first: tree.Expression, second: tree.Expression, problem: str
) -> Iterator[Requirement]:
    if first != second:
        yield Requirement(truth(apply_operator("equal", first, second)), ValueError, problem)


def of_range(step: tree.Expression) -> Iterator[Requirement]:
    low, high = interval(step)
    if low <= 0 <= high:
        yield Requirement(_compare("not_equal", step, 0), ValueError, "gave range a step of zero")
