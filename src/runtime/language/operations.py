"""Builds typed expressions by NumPy's rules, folding constants. Every function here is pure."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from runtime.language.tree import Apply, Constant, Expression, Index, Scalar, Variable
from runtime.language.types import (
    BOOL,
    FLOAT,
    INT,
    INT64,
    NUMPY_BOOL,
    UINT64,
    Refusal,
    Type,
    computable,
    promote,
    type_of,
    type_of_number,
)
from runtime.limits import MAX_ELEMENTS


class Operator(NamedTuple):
    syntax: type[ast.AST] | None
    function: Callable[..., Any]
    symbol: str = ""
    """Its C++ symbol, for those that mean the same in C++ on floats."""


COMPARISONS = {
    "less": Operator(ast.Lt, operator.lt, "<"),
    "less_equal": Operator(ast.LtE, operator.le, "<="),
    "greater": Operator(ast.Gt, operator.gt, ">"),
    "greater_equal": Operator(ast.GtE, operator.ge, ">="),
    "equal": Operator(ast.Eq, operator.eq, "=="),
    "not_equal": Operator(ast.NotEq, operator.ne, "!="),
}
OPERATORS = COMPARISONS | {
    "add": Operator(ast.Add, operator.add, "+"),
    "subtract": Operator(ast.Sub, operator.sub, "-"),
    "multiply": Operator(ast.Mult, operator.mul, "*"),
    "divide": Operator(ast.Div, operator.truediv, "/"),
    "floor_divide": Operator(ast.FloorDiv, operator.floordiv),
    "remainder": Operator(ast.Mod, operator.mod),
    "power": Operator(ast.Pow, operator.pow),
    "left_shift": Operator(ast.LShift, operator.lshift),
    "right_shift": Operator(ast.RShift, operator.rshift),
    "bitwise_and": Operator(ast.BitAnd, operator.and_),
    "bitwise_or": Operator(ast.BitOr, operator.or_),
    "bitwise_xor": Operator(ast.BitXor, operator.xor),
    "negative": Operator(ast.USub, operator.neg),
    "positive": Operator(ast.UAdd, operator.pos),
    "invert": Operator(ast.Invert, lambda value: ~int(value)),
    "absolute": Operator(None, abs),
}
"""Python's operators, by the names of their ufuncs."""
TRANSCENDENTAL = frozenset({
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt", "hypot",
    "sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2",
    "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh",
})  # fmt: skip
ROUNDINGS = frozenset({"floor", "ceil", "trunc", "rint"})
PREDICATES = frozenset({"isnan", "isinf", "isfinite", "signbit"})
_SCALINGS = {"radians": math.pi / 180, "degrees": 180 / math.pi}
_SCALINGS |= {"deg2rad": _SCALINGS["radians"], "rad2deg": _SCALINGS["degrees"]}
_LOGICAL = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor"}
UFUNCS = frozenset({
    *OPERATORS, *TRANSCENDENTAL, *ROUNDINGS, *PREDICATES, *_SCALINGS, *_LOGICAL,
    "logical_not", "minimum", "maximum", "fmin", "fmax", "fabs", "fmod", "copysign", "sign",
    "square",
})  # fmt: skip
_MONOTONIC = {name: OPERATORS[name].function for name in ("add", "subtract", "multiply")}
_MONOTONIC |= {"pick_lesser": min, "pick_greater": max}
_WIDEST_CONSTANT = 4096  # bits; folding `9 ** 9 ** 9` would never end

Interval = tuple[int, int]
"""An integer's least and greatest values."""
TRUE, FALSE = Constant(True, BOOL), Constant(False, BOOL)


def constant(value: Any) -> Constant:
    type = type_of_number(value)
    if type is None or type.copy_only:
        raise Refusal(f"a kernel cannot compute on the constant {value!r}")
    return Constant(type.python(value), type)


def _python(expression: Constant) -> Any:
    type = expression.type
    return expression.value if type.weak else type.dtype.type(expression.value)


def cast(value: Expression, type: Type) -> Expression:
    """As NumPy's scalar constructors do, except that a value known only at run time wraps."""
    source = value.type
    computable(*({source, type} if source != type else ()))
    if isinstance(value, Constant):
        number = value.value
        if (
            source.weak
            and type.integral
            and math.inf > abs(number)
            and int(number) not in type.values
        ):
            raise Refusal(f"the constant {number} does not fit in {type.dtype}")
        if not type.integral or (math.inf > abs(number) and int(number) in type.values):
            try:
                with np.errstate(all="ignore"):
                    return Constant(type.dtype.type(number).item(), type)
            except OverflowError:
                raise Refusal(f"a constant is too large for {type.dtype}") from None
    return value if source == type else Apply("cast", (value,), type)


def truth(value: Expression) -> Expression:
    return cast(value, BOOL)


def negation(value: Expression) -> Expression:
    value = truth(value)
    return (
        constant(not value.value) if isinstance(value, Constant) else Apply("not", (value,), BOOL)
    )


def select(condition: Expression, first: Expression, second: Expression) -> Expression:
    type = promote(first.type, second.type)
    condition, first, second = truth(condition), cast(first, type), cast(second, type)
    if isinstance(condition, Constant):
        return first if condition.value else second
    return Apply("select", (condition, first, second), type)


def common(values: Collection[tuple[Type, Interval]]) -> Type:
    """One type for several values: their promotion, or `INT` if a Python int may not fit that."""
    type = reduce(promote, sorted({each for each, _ in values}, key=_by_kind))
    lossy = type.integral and any(each == INT and not within(span, type) for each, span in values)
    return INT if lossy and type.size < 8 else type


def _by_kind(type: Type) -> tuple[bool, str, int]:
    """Promotion is not associative, so it needs an order. Floats come first, as in NumPy."""
    return type.weak, type.kind, type.size


def extreme(name: str, first: Expression, second: Expression) -> Expression:
    """Python's `min` ("lesser") or `max` ("greater"), which keeps the first of a tie or a NaN."""
    type, pick = promote(first.type, second.type), min if name == "lesser" else max
    computable(type)
    if isinstance(first, Constant) and isinstance(second, Constant):
        return pick(first, second, key=lambda each: each.value)
    compared = type
    if type.integral and not (within(interval(first), type) and within(interval(second), type)):
        # A Python int may not fit the other type, so compare first and narrow afterwards.
        low, high = map(pick, interval(first), interval(second))
        if type == UINT64 and name == "greater":
            first, second = (at_least(each, 0) for each in (first, second))
        elif type.size < 8 or low < 0:
            first, second = (at_most(each, INT64.values[-1]) for each in (first, second))
            compared, type = INT, type if within((low, high), type) else INT
    picked = Apply(f"pick_{name}", (cast(first, compared), cast(second, compared)), compared)
    return cast(picked, type)


def at_least(value: Expression, low: int) -> Expression:
    return value if interval(value)[0] >= low else extreme("greater", value, constant(low))


def at_most(value: Expression, high: int) -> Expression:
    return value if interval(value)[1] <= high else extreme("lesser", value, constant(high))


def _fits(value: Expression, type: Type) -> bool:
    if isinstance(value, Constant):
        return int(value.value) in type.values
    span = value.type.values
    return span[0] in type.values and span[-1] in type.values


def _compare_integers(name: str, left: Expression, right: Expression, result: Type) -> Expression:
    """Compare in a type that holds both. If none does, `order` in scalars.hpp compares them."""
    for type in (promote(left.type, right.type), INT, UINT64):
        if type.kind != "f" and _fits(left, type) and _fits(right, type):
            return Apply(name, (cast(left, type), cast(right, type)), result)
    wide = tuple(cast(each, INT if _fits(each, INT) else UINT64) for each in (left, right))
    return Apply(name, (Apply("order", wide, INT), constant(0)), result)


def _fold(name: str, operands: tuple[Expression, ...]) -> Constant | None:
    values = [_python(each) for each in operands if isinstance(each, Constant)]
    if len(values) < len(operands):
        return None
    if name in ("power", "left_shift", "multiply") and all(type(each) is int for each in values):
        left, right = values[0].bit_length(), values[1]
        bits = {"power": (left - 1) * right, "left_shift": left + right}
        if bits.get(name, left + right.bit_length()) > _WIDEST_CONSTANT:
            raise Refusal("this constant is too large for any type")
    try:
        with np.errstate(all="ignore"):
            return constant(OPERATORS[name].function(*values))
    except (ArithmeticError, ValueError, TypeError, Refusal):
        return None  # the run-time operation has a value for it, or a better message


def apply_operator(name: str, *operands: Expression) -> Expression:
    """A Python operator. On Python's own numbers it gives one too; otherwise it is the ufunc."""
    if folded := _fold(name, operands):
        return folded
    if not all(each.type.weak for each in operands):
        return ufunc(name, *operands)
    type = reduce(promote, [each.type for each in operands])
    last = operands[-1]
    if name == "divide" or (name == "power" and isinstance(last, Constant) and last.value < 0):
        type = FLOAT
    elif type == BOOL and not name.startswith("bitwise"):
        type = INT
    _resolve(name, (Type(type.kind, type.size),) * len(operands))
    if name in COMPARISONS and type == INT:
        return _compare_integers(name, operands[0], last, BOOL)
    return _build(
        name, [cast(each, type) for each in operands], BOOL if name in COMPARISONS else type
    )


def _resolve(name: str, types: tuple[Type, ...]) -> list[Type]:
    computable(*types)
    dtypes = [each.python if each.weak and each != BOOL else each.dtype for each in types]
    try:
        return list(map(type_of, getattr(np, name).resolve_dtypes((*dtypes, None))))
    except TypeError:
        raise Refusal(f"{name} does not take {' and '.join(map(str, types))}") from None


def ufunc(name: str, *operands: Expression) -> Expression:
    if name == "logical_not":
        return cast(negation(*operands), NUMPY_BOOL)
    if name in _LOGICAL:
        return ufunc(_LOGICAL[name], *[cast(each, NUMPY_BOOL) for each in operands])
    if name in COMPARISONS and all(each.type.kind in "biu" for each in operands):
        return _compare_integers(name, operands[0], operands[1], NUMPY_BOOL)
    *inputs, result = _resolve(name, tuple(each.type for each in operands))
    return _build(name, list(map(cast, operands, inputs)), result)


def float_function(name: str, *operands: Expression) -> Expression:
    """A function from `math`, computed in its operands' float type, or else in Python's."""
    computable(*(each.type for each in operands))
    floats = [each.type for each in operands if each.type.kind == "f"]
    type = reduce(promote, floats, FLOAT)
    result = BOOL if name in PREDICATES else type
    return _build(name, [cast(each, type) for each in operands], result)


def _build(name: str, operands: list[Expression], result: Type) -> Expression:
    first, last = operands[0], operands[-1]
    if name == "positive" or (name in ROUNDINGS and result.kind != "f"):
        return first
    if name == "square" or (name == "power" and isinstance(last, Constant) and last.value == 2):
        return Apply("square", (first,), result)
    if name in _SCALINGS:
        return Apply("multiply", (first, cast(constant(_SCALINGS[name]), result)), result)
    return Apply(name, tuple(operands), result)


def contracted(value: Expression) -> Expression:
    """Turn `a * b + c` and its like into a fused multiply-add, which rounds once."""
    if (
        isinstance(value, Apply)
        and value.operation in ("add", "subtract")
        and value.type.kind == "f"
    ):
        for place, product in enumerate(value.operands):
            if isinstance(product, Apply) and product.operation in ("multiply", "square"):
                terms = [product.operands[0], value.operands[1 - place], product.operands[-1]]
                if value.operation == "subtract":
                    terms[1 - place] = Apply("negative", (terms[1 - place],), value.type)
                return Apply("multiply_add", (terms[0], terms[2], terms[1]), value.type)
    return value


def within(span: Interval, type: Type) -> bool:
    return all(end in type.values for end in span)


def may_overflow(value: Expression) -> bool:
    """Whether a sum, difference or product of integers can leave its type."""
    return not within(_unwrapped(value), value.type)


def interval(value: Expression) -> Interval:
    """The least and greatest values of an integer or a boolean. Other types get (0, 0)."""
    if value.type.kind not in "biu":
        return 0, 0
    span, whole = _unwrapped(value), value.type.values
    exact = isinstance(value, Constant) or within(span, value.type)
    return span if exact else (whole[0], whole[-1])


def _unwrapped(value: Expression) -> Interval:
    """The interval that it would have if integers did not overflow."""
    whole = value.type.values[0], value.type.values[-1]
    match value:
        case Constant():
            return int(value.value), int(value.value)
        case Variable():
            return value.interval or whole
        case Index() | Scalar(axis=int()):
            return 0, MAX_ELEMENTS
    if not isinstance(value, Apply) or any(each.type.kind == "f" for each in value.operands):
        return whole
    name, spans = value.operation, list(map(interval, value.operands))
    if name == "cast":
        return spans[0]
    if name == "select":
        return min(spans[1] + spans[2]), max(spans[1] + spans[2])
    if name == "bitwise_and" and spans[1][0] >= 0:
        return 0, spans[1][1]
    if name == "remainder" and spans[1][0] > 0:
        return 0, spans[1][1] - 1
    shrinks = name in ("floor_divide", "right_shift") and spans[1][0] > 0
    if shrinks or name in _MONOTONIC:
        operate = _MONOTONIC.get(name) or OPERATORS[name].function
        corners = [operate(left, right) for left in spans[0] for right in spans[1]]
        return min(corners), max(corners)
    return whole


def as_index(value: Expression) -> Expression:
    if not value.type.integral:
        raise Refusal(f"expected an integer, not a {value.type}: convert it with int()")
    if value.type == UINT64:  # it must not wrap to a negative index
        value = at_most(value, INT64.values[-1])
    return cast(value, INT)
