"""Builds typed expressions by NumPy's rules, folding constants. Every function here is pure."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from runtime.language.intervals import interval, within
from runtime.language.tree import Apply, Constant, Expression, Interval
from runtime.language.types import (
    BOOL,
    COMPLEX,
    FLOAT,
    FLOAT32,
    INT,
    INT64,
    NUMPY_BOOL,
    UINT64,
    WIDENED_BOOL,
    WIDENED_INT,
    Refusal,
    Type,
    promote,
    restored,
    stand_ins,
    type_of,
    type_of_number,
)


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
VECTORISED = TRANSCENDENTAL - {"hypot"} | {"power"}
"""Of a float32, these need no library call on the host. See functions_host.hpp."""
VECTORISED_WIDE = frozenset({"exp", "log", "log1p", "tanh"})
"""These also have such a form for float64, whose name starts with `wide_`."""
ROUNDINGS = frozenset({"floor", "ceil", "trunc", "rint"})
PREDICATES = frozenset({"isnan", "isinf", "isfinite", "signbit"})
_SCALINGS = {"radians": math.pi / 180, "degrees": 180 / math.pi}
_SCALINGS |= {"deg2rad": _SCALINGS["radians"], "rad2deg": _SCALINGS["degrees"]}
_LOGICAL = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor"}
UFUNCS = frozenset({
    *OPERATORS, *TRANSCENDENTAL, *ROUNDINGS, *PREDICATES, *_SCALINGS, *_LOGICAL,
    "logical_not", "minimum", "maximum", "fmin", "fmax", "fabs", "fmod", "copysign", "sign",
    "square", "conjugate",
})  # fmt: skip
_OF_COMPLEX = frozenset({
    "add", "subtract", "multiply", "divide", "power", "negative", "positive", "absolute", "square",
    "equal", "not_equal", "conjugate", "exp", "log", "sqrt", "isnan", "isinf", "isfinite",
})  # fmt: skip
"""Those that take complex numbers. See complex.hpp."""
_WIDEST_CONSTANT = 4096  # bits; folding `9 ** 9 ** 9` would never end

TRUE, FALSE = Constant(True, BOOL), Constant(False, BOOL)


def constant(value: Any) -> Constant:
    type = type_of_number(value)
    if type is None:
        raise Refusal(f"a kernel cannot compute on the constant {value!r}")
    return Constant(type.python(value), type)


def _python(expression: Constant) -> Any:
    type = expression.type
    return expression.value if type.weak else type.dtype.type(expression.value)


def cast(value: Expression, type: Type) -> Expression:
    """As NumPy's scalar constructors do, except that a value known only at run time wraps."""
    source = value.type
    if source.kind == "c" and type.kind not in "bc":
        raise Refusal(f"a {source} value cannot become {type}: take its .real, .imag or abs()")
    if isinstance(value, Constant):
        number = value.value
        exact = source.weak and not source.widened
        if exact and type.integral and math.inf > abs(number) and int(number) not in type.values:
            raise Refusal(f"the constant {number} does not fit in {type.dtype}")
        if not type.integral or (math.inf > abs(number) and int(number) in type.values):
            try:
                with np.errstate(all="ignore"):
                    exact_float = float(number) if type.bfloat else number
                    return Constant(type.dtype.type(exact_float).item(), type)
            except OverflowError:
                raise Refusal(f"a constant is too large for {type.dtype}") from None
    if type.kind == "f" and isinstance(value, Apply) and value.operation == "truncate":
        # As in `x - math.floor(x)`. Many processors have no vector conversion of 64-bit integers.
        return cast(Apply("whole_part", value.operands, value.operands[0].type), type)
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
    """One type for several values: their promotion, unless a Python number may not fit that."""
    type = reduce(promote, sorted({each for each, _ in values}, key=_by_kind))
    python = [(each, span) for each, span in values if each.weak and each.kind != "b"]
    if type.half and python:
        type = FLOAT32
    if type == FLOAT32 and any(_beyond_float32(*each) for each in python):
        return FLOAT
    if type.integral and type.size < 8 and not all(within(span, type) for _, span in python):
        return reduce(promote, [each for each, _ in python])
    return type


def _beyond_float32(type: Type, span: Interval) -> bool:
    limit = FLOAT32.overflow if type.kind == "f" else (1 << 24) + 1
    return any(limit <= abs(end) < math.inf for end in span)


def _by_kind(type: Type) -> tuple[bool, str, int, bool, bool]:
    """Promotion is not associative, so it needs an order. Floats come first, as in NumPy."""
    return type.weak, type.kind, type.size, type.widened, type.bfloat


def extreme(name: str, first: Expression, second: Expression) -> Expression:
    """Python's `min` ("lesser") or `max` ("greater"), which keeps the first of a tie or a NaN."""
    type, pick = promote(first.type, second.type), min if name == "lesser" else max
    if type.kind == "c":
        raise Refusal("complex numbers have no order: compare their abs(), .real or .imag")
    if isinstance(first, Constant) and isinstance(second, Constant):
        return pick(first, second, key=lambda each: each.value)
    if type.kind == "f":
        # NumPy rounds an int to compare it with a float32, so only a float's size matters.
        pair = first, second
        type = common([(e.type, interval(e) if e.type.kind == "f" else (0, 0)) for e in pair])
    compared = type
    if type.integral and not (within(interval(first), type) and within(interval(second), type)):
        # A Python int may not fit the other type, so compare first and narrow afterwards.
        low, high = map(pick, interval(first), interval(second))
        if type == UINT64 and name == "greater":
            first, second = (at_least(each, 0) for each in (first, second))
        elif type.size < 8 or low < 0:
            first, second = (at_most(each, INT64.values[-1]) for each in (first, second))
            compared = WIDENED_INT if first.type.widened or second.type.widened else INT
            type = type if within((low, high), type) else compared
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
    if any(each.type.kind == "c" for each in operands):
        _check_complex(name)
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


def _widened(operands: tuple[Expression, ...]) -> tuple[Expression, ...]:
    """16-bit floats as float32, and narrow integers as Python ints unless beside a wider dtype."""
    operands = tuple(cast(each, FLOAT32) if each.type.half else each for each in operands)
    types = [each.type for each in operands]
    narrow = any(each.integral and each.size < 4 for each in types)
    if not narrow or not all(each.weak or each.size < 4 for each in types):
        return operands
    wide = {"b": WIDENED_BOOL, "i": WIDENED_INT, "u": WIDENED_INT}
    return tuple(each if each.type.weak else cast(each, wide[each.type.kind]) for each in operands)


def apply_operator(name: str, *given: Expression) -> Expression:
    """A Python operator. On Python's own numbers it gives one too; otherwise it is the ufunc."""
    operands = _widened(given)
    if name == "invert" and operands[0].type == WIDENED_BOOL:  # as for NumPy's bool
        return cast(negation(*operands), WIDENED_BOOL)
    widened = any(each.type.widened for each in operands)
    if folded := _fold(name, operands):
        mark = widened and folded.type in (BOOL, INT)
        return Constant(folded.value, promote(folded.type, WIDENED_BOOL)) if mark else folded
    if not all(each.type.weak for each in operands):
        return ufunc(name, *operands)
    type = reduce(promote, [each.type for each in operands])
    if name == "divide" or (name == "power" and interval(operands[-1])[1] < 0):
        type = promote(type, FLOAT)
    elif type.kind == "b" and not name.startswith("bitwise"):
        type = promote(type, INT)
    _resolve(name, (type.strong,) * len(operands))
    result = (WIDENED_BOOL if widened else BOOL) if name in COMPARISONS else type
    if type == COMPLEX:  # Python rounds a quotient otherwise than NumPy does
        name = "python_divide" if name == "divide" else name
        result = FLOAT if name == "absolute" else result
    if name in COMPARISONS and type.integral:
        return _compare_integers(name, given[0], given[1], result)
    return _build(name, [cast(each, type) for each in operands], result)


def _check_complex(name: str) -> None:
    if name not in _OF_COMPLEX:
        raise Refusal(f"{name} does not take complex numbers: use their .real, .imag or abs()")


def _resolve(name: str, types: tuple[Type, ...]) -> list[Type]:
    if any(each.kind == "c" for each in types):
        _check_complex(name)
    dtypes = [e.python if e.weak and e.kind != "b" else e.dtype for e in stand_ins(types)]
    try:
        found = getattr(np, name).resolve_dtypes((*dtypes, None))
        return [restored(type_of(each), types) for each in found]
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
    """A function from `math`, which computes in Python's float whatever it is given."""
    if any(each.type.kind == "c" for each in operands):
        raise Refusal("this function takes real numbers: use cmath or NumPy for complex ones")
    first = operands[0]
    if first.type.kind == "f" and name in PREDICATES | ROUNDINGS:  # exact in any float type
        return _build(name, [first], BOOL if name in PREDICATES else first.type)
    # "widen" is a cast that analysis/precision.py may undo.
    floats = [
        Apply("widen", (each,), FLOAT)
        if each.type.kind == "f" and each.type.size < 8 and not isinstance(each, Constant)
        else cast(each, FLOAT)
        for each in operands
    ]
    return _build(name, floats, BOOL if name in PREDICATES else FLOAT)


def _build(name: str, operands: list[Expression], result: Type) -> Expression:
    first, last = operands[0], operands[-1]
    if name == "positive" or (name in ROUNDINGS and result.kind != "f"):
        return first
    if name == "conjugate" and result.kind != "c":
        return first
    if name == "absolute" and first.type.kind == "c":
        return Apply("magnitude", (first,), result)
    if name == "square" or (name == "power" and isinstance(last, Constant) and last.value == 2):
        return Apply("square", (first,), result)
    if name in _SCALINGS:
        return Apply("multiply", (first, cast(constant(_SCALINGS[name]), result)), result)
    return Apply(name, tuple(operands), result)


def complex_part(name: str, value: Expression) -> Expression:
    """The "real" or the "imag" part of any number."""
    type = value.type
    if isinstance(value, Constant):
        return Constant(getattr(value.value, name), type.part)
    if type.kind == "c":
        return Apply(name, (value,), type.part)
    return value if name == "real" else cast(FALSE, type)


def complex_function(name: str, value: Expression) -> Expression:
    """A function from `cmath`, which computes in Python's complex whatever it is given."""
    return Apply(name, (cast(value, COMPLEX),), BOOL if name in PREDICATES else COMPLEX)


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


def as_index(value: Expression) -> Expression:
    if not value.type.integral:
        raise Refusal(f"expected an integer, not a {value.type}: convert it with int()")
    if value.type == UINT64:  # it must not wrap to a negative index
        value = at_most(value, INT64.values[-1])
    return cast(value, INT)
