"""The least and greatest values of an expression, from its types and constants alone.

They choose the type in which values merge, and show that a conversion needs no check.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from runtime.language import tree
from runtime.language.tree import Apply, Constant, Expression, Index, Interval, Scalar, Variable
from runtime.language.types import Type
from runtime.limits import MAX_ELEMENTS

# For these, the extremes are at the corners of the operands' intervals.
_MONOTONIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    **dict.fromkeys(("pick_lesser", "minimum"), min),
    **dict.fromkeys(("pick_greater", "maximum"), max),
}
_RANGES: dict[str, Interval] = {
    **dict.fromkeys(("sin", "cos", "tanh", "math_erf"), (-1, 1)),
    **dict.fromkeys(("exp", "exp2", "cosh", "sqrt"), (0, math.inf)),
}


def within(span: Interval, type: Type) -> bool:
    low, high = _whole(type)
    return low <= span[0] and span[1] <= high


def hull(*spans: Interval) -> Interval:
    return min(low for low, _ in spans), max(high for _, high in spans)


def interval(value: Expression) -> Interval:
    """A float's may be infinite, and says nothing of whether it is NaN. Complex ones have none."""
    if value.type.kind == "c":
        return 0, 0
    if isinstance(value, Constant):
        return _whole(value.type) if value.value != value.value else (value.value, value.value)
    span = _ignoring_overflow(value) or _whole(value.type)
    if value.type.kind == "f":
        span = float(span[0]), float(span[1])
        overflows = value.type.overflow <= max(map(abs, span)) < math.inf
        return _whole(value.type) if overflows else span
    return span if within(span, value.type) else _whole(value.type)


def growth(block: tree.Block, total: Variable) -> Interval | None:
    """How much a block can add to an integer. None unless it only adds, a known number of times."""
    low: float = 0
    high: float = 0
    for statement in block:
        match statement:
            case tree.Assign(target, value) if target == total != value:
                parts = [_step(value, total)]
            case tree.Access() if statement.target == total:
                return None
            case _:
                parts = [growth(each, total) for each in tree.blocks(statement)]
        for part in parts:
            times = statement.trips if isinstance(statement, tree.For) else 1
            if isinstance(statement, tree.While | tree.ForItems):
                times = None
            if part is None or (times is None and part != (0, 0)):
                return None
            low, high = low + min(part[0], 0) * (times or 0), high + max(part[1], 0) * (times or 0)
    return low, high


def _step(value: Expression, total: Variable) -> Interval | None:
    """What `value` adds to `total`."""
    match value:
        case Apply("add", (first, second)) if total in (first, second):
            return interval(second if first == total else first)
        case Apply("subtract", (first, second), type) if first == total:
            return interval(Apply("negative", (second,), type))
    return None


def _whole(type: Type) -> Interval:
    return (-math.inf, math.inf) if type.kind == "f" else (type.values[0], type.values[-1])


def _ignoring_overflow(value: Expression) -> Interval | None:
    match value:
        case Variable():
            return value.interval
        case Index() | Scalar(axis=int()) | Apply("item"):
            return 0, MAX_ELEMENTS
        case Apply(name, operands) if operands and value.type.kind != "b":
            if operands[0].type.kind == "c":
                return (0, math.inf) if name == "magnitude" else None
            spans = list(map(interval, operands))
            if name == "select":
                return hull(*spans[1:])
            if len(spans) == 1:
                return _of_one(name, spans[0], operands[0].type, value.type)
            if len(spans) == 2:
                return _of_two(name, spans[0], spans[1], value.type)
    return None


def _of_one(name: str, span: Interval, source: Type, result: Type) -> Interval | None:
    low, high = span
    if name in ("cast", "widen") and (source.kind != "f" or result.kind == "f"):
        return span
    if name == "negative":
        return -high, -low
    if name in ("absolute", "fabs"):
        return max(low, -high, 0), max(-low, high)
    if name in _RANGES:
        return _RANGES[name]
    if name == "square":
        return 0, max(low * low, high * high)
    if max(-low, high) == math.inf:
        return None
    if name in ("cast", "truncate", "whole_part"):  # NaN becomes 0
        return min(math.trunc(low), 0), max(math.trunc(high), 0)
    rounds = name in ("floor", "ceil", "trunc", "rint")
    return (math.floor(low), math.ceil(high)) if rounds else None


def _of_two(name: str, left: Interval, right: Interval, result: Type) -> Interval | None:
    function = _MONOTONIC.get(name)
    if name == "divide" and right[0] > 0:
        function = operator.truediv
    elif result.integral:
        if name == "bitwise_and" and (masks := [high for low, high in (left, right) if low >= 0]):
            return 0, min(masks)
        if name in ("bitwise_or", "bitwise_xor") and min(left[0], right[0]) >= 0:
            return 0, (1 << int(max(left[1], right[1])).bit_length()) - 1
        if name == "remainder" and right[0] > 0:
            return 0, right[1] - 1
        if name == "floor_divide" and right[0] > 0:
            function = operator.floordiv
        elif name in ("left_shift", "right_shift") and right[0] >= 0 and right[1] < 64:
            function = operator.lshift if name == "left_shift" else operator.rshift
    corners = [function(a, b) for a in left for b in right] if function else [math.nan]
    return None if any(each != each for each in corners) else (min(corners), max(corners))
