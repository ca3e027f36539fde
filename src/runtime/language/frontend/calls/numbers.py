"""The functions of Python, `math`, `cmath` and NumPy that work on one number at a time."""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from runtime.language import intrinsics, operations
from runtime.language.frontend.arrays.vectors import elementwise
from runtime.language.frontend.arrays.views import ZERO
from runtime.language.frontend.tree_builder import TreeBuilder
from runtime.language.frontend.values import NONE, Static, Value, describe
from runtime.language.operations import apply_operator, cast, constant, float_function
from runtime.language.tree import Apply, Constant, Expression
from runtime.language.types import BOOL, COMPLEX, FLOAT, INT, Refusal, Type, type_of
from runtime.limits import MAX_RANK
from runtime.model.storage import as_dtype

_Handler = Callable[..., Value]


def _float(builder: TreeBuilder, value: Value) -> Value:
    if isinstance(value, Static) and isinstance(value.value, str):
        try:
            return constant(float(value.value))
        except ValueError as error:
            raise Refusal(str(error)) from None
    return cast(builder.number(value), FLOAT)


def _index(builder: TreeBuilder, value: Expression) -> Value:
    if not value.type.integral and not (value.type.weak and value.type.kind == "b"):
        raise Refusal(f"expected an integer, not a {value.type}")
    return cast(value, INT)


def _int(builder: TreeBuilder, number: Expression) -> Value:
    return builder.checked_cast(number, INT)


def _round(name: str, builder: TreeBuilder, number: Expression) -> Value:
    return _int(builder, float_function(name, number) if number.type.kind == "f" else number)


def _math(name: str, builder: TreeBuilder, *numbers: Expression) -> Expression:
    return float_function(name, *numbers)


def _operator(name: str, builder: TreeBuilder, *numbers: Expression) -> Value:
    return builder.apply(name, *numbers)


def _ufunc(name: str, builder: TreeBuilder, *numbers: Expression) -> Expression:
    result = operations.ufunc(name, *numbers)
    if result.type.integral:
        builder.check_operands(name, numbers, result)
    return result


def _cast(type: Type, builder: TreeBuilder, number: Expression) -> Value:
    return cast(number, type)


def _numpy_round(builder: TreeBuilder, number: Expression) -> Value:
    return number if number.type.integral else operations.ufunc("rint", number)


def _multiply_add(builder: TreeBuilder, *numbers: Expression) -> Value:
    return Apply("multiply_add", numbers, numbers[0].type)


def _check_count(arity: int, values: tuple[Value, ...]) -> None:
    if len(values) != arity:
        raise Refusal(f"in a kernel this function takes {arity} argument(s), not {len(values)}")


def _of_numbers(arity: int, function: Callable[..., Value], *first: object) -> _Handler:
    """The handler of a call that is `function(*first, builder, *numbers)`."""

    def handle(builder: TreeBuilder, *values: Value) -> Value:
        _check_count(arity, values)
        return function(*first, builder, *map(builder.number, values))

    return handle


def _of_elements(arity: int, function: Callable[..., Any], *first: object) -> _Handler:
    """The same, for a function that also takes arrays, an element at a time."""

    def handle(builder: TreeBuilder, *values: Value) -> Value:
        _check_count(arity, values)
        return elementwise(builder, partial(function, *first, builder), *values)

    return handle


def _log(builder: TreeBuilder, value: Value, base: Value | None = None) -> Value:
    logarithm = _math("log", builder, builder.number(value))
    if base is None:
        return logarithm
    return apply_operator("divide", logarithm, _math("log", builder, builder.number(base)))


def _complex(builder: TreeBuilder, real: Value = ZERO, imag: Value | None = None) -> Value:
    if imag is None:
        return cast(builder.number(real), COMPLEX)
    first, second = (cast(builder.number(each), FLOAT) for each in (real, imag))
    if isinstance(first, Constant) and isinstance(second, Constant):
        return constant(complex(first.value, second.value))
    return Apply("complex", (first, second), COMPLEX)


def _cmath(name: str, builder: TreeBuilder, number: Expression) -> Expression:
    return operations.complex_function(name, number)


def _part(name: str, builder: TreeBuilder, number: Expression) -> Expression:
    return operations.complex_part(name, number)


def _angle(function: Callable[..., Expression], builder: TreeBuilder, z: Expression) -> Expression:
    return function("arctan2", _part("imag", builder, z), _part("real", builder, z))


def _conjugate(builder: TreeBuilder, number: Expression) -> Expression:
    return Apply("conjugate", (number,), number.type) if number.type.kind == "c" else number


def _divmod(builder: TreeBuilder, left: Expression, right: Expression) -> Value:
    return tuple(builder.apply(name, left, right) for name in ("floor_divide", "remainder"))


def _clip(builder: TreeBuilder, a: Value, min: Value = NONE, max: Value = NONE) -> Value:
    def limited(name: str, value: Expression, bound: Expression) -> Expression:
        """As in NumPy, a Python int beyond the end of the value's type is no bound at all."""
        value = cast(value, type := value.type.strong)
        if bound.type.weak and bound.type.integral and type.integral:
            lower = name == "maximum"
            limit = operations.at_least if lower else operations.at_most
            bound = limit(bound, type.values[0 if lower else -1])
        return _ufunc(name, builder, value, bound)

    result = elementwise(builder, lambda each: cast(each, each.type.strong), a)
    for name, given in (("maximum", min), ("minimum", max)):
        if given != NONE:
            result = elementwise(builder, partial(limited, name), result, given)
    return result


def _where(builder: TreeBuilder, condition: Expression, *arms: Expression) -> Value:
    result = operations.select(condition, *arms)
    for arm, taken in zip(arms, (operations.truth, operations.negation), strict=True):
        if arm.type.weak:
            builder.only_if(taken(condition), partial(builder.require_fit, arm, result.type))
    return cast(result, result.type.strong)


def dtype_of(value: Value) -> Type:
    given: Any = value.value if isinstance(value, Static) else None
    try:
        return type_of(as_dtype("" if given is None else given))
    except TypeError:
        raise Refusal(f"{describe(value)} is not a dtype: use one such as np.float32") from None


def shape_of(builder: TreeBuilder, value: Value, what: str) -> tuple[int, ...]:
    parts = value if isinstance(value, tuple) else (value,)
    lengths = tuple(builder.integer(each, f"the length of {what}") for each in parts)
    if not 0 < len(lengths) <= MAX_RANK or min(lengths) < 1:
        raise Refusal(f"{what} needs 1 to {MAX_RANK} axes and at least one element, not {lengths}")
    return lengths


def cast_handler(type: Type) -> _Handler:
    return _of_elements(1, _cast, type)


METHODS: dict[str, _Handler] = {
    **dict.fromkeys(("conjugate", "conj"), _of_elements(1, _conjugate)),
    "astype": lambda builder, a, dtype: cast_handler(dtype_of(dtype))(builder, a),
    "clip": _clip,
    "round": _of_elements(1, _numpy_round),
}
HANDLERS: dict[object, _Handler] = {
    bool: _of_numbers(1, _cast, BOOL),
    int: _of_numbers(1, _int),
    float: _float,
    complex: _complex,
    operator.index: _of_numbers(1, _index),
    abs: _of_elements(1, _operator, "absolute"),
    pow: _of_elements(2, _operator, "power"),
    divmod: _of_numbers(2, _divmod),
    round: _of_numbers(1, _round, "rint"),
    math.log: _log,
    cmath.phase: _of_numbers(1, _angle, float_function),
    np.angle: _of_elements(1, _angle, operations.ufunc),
    np.real: _of_numbers(1, _part, "real"),
    np.imag: _of_numbers(1, _part, "imag"),
    np.round: _of_elements(1, _numpy_round),
    intrinsics.multiply_add: _of_numbers(3, _multiply_add),
    np.clip: _clip,
    np.where: _of_elements(3, _where),
}
for _name, _entry in operations.OPERATORS.items():
    if _entry.function.__module__ == "_operator":
        HANDLERS[_entry.function] = _of_elements(getattr(np, _name).nin, _operator, _name)
for _name in operations.UFUNCS:
    HANDLERS[getattr(np, _name)] = _of_elements(getattr(np, _name).nin, _ufunc, _name)
for _name in ("floor", "ceil", "trunc"):
    HANDLERS[getattr(math, _name)] = _of_numbers(1, _round, _name)
for _name in ("erf", "erfc", "gamma", "lgamma"):
    HANDLERS[getattr(math, _name)] = _of_numbers(1, _math, f"math_{_name}")
for _name in (
    *(operations.TRANSCENDENTAL - {"log"}),
    *("isnan", "isinf", "isfinite", "fabs", "fmod", "copysign", "power", "radians", "degrees"),
):
    _function = getattr(math, _name.replace("arc", "a").replace("power", "pow"))
    HANDLERS[_function] = _of_numbers(getattr(np, _name).nin, _math, _name)
for _name in ("exp", "log", "sqrt", "isnan", "isinf", "isfinite"):
    HANDLERS[getattr(cmath, _name)] = _of_numbers(1, _cmath, _name)
