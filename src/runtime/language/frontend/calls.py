"""Translates calls of built-ins, of `math` and NumPy, and of groups' and reducers' methods."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from runtime.language import intrinsics, operations
from runtime.language.frontend import checks
from runtime.language.frontend.expressions import ExpressionTranslator
from runtime.language.frontend.source import signature
from runtime.language.frontend.tree_builder import (
    NONE,
    Method,
    ReducerArgument,
    Static,
    Value,
    WorkGroup,
    describe,
)
from runtime.language.intervals import interval, within
from runtime.language.operations import apply_operator, as_index, cast, constant, float_function
from runtime.language.tree import (
    ARG_RULES,
    Apply,
    Barrier,
    Combine,
    Expression,
    If,
    Interval,
    Memory,
    Steer,
)
from runtime.language.types import (
    BOOL,
    FLOAT,
    FLOAT64,
    INT,
    UINT64,
    Refusal,
    Type,
    computable,
    same_kind,
    type_of,
)
from runtime.model.buffer import as_dtype

_Handler = Callable[..., Value]


def _float(builder: ExpressionTranslator, value: Value) -> Value:
    if isinstance(value, Static) and isinstance(value.value, str):
        try:
            return constant(float(value.value))
        except ValueError as error:
            raise Refusal(str(error)) from None
    return cast(builder.number(value), FLOAT)


def _index(builder: ExpressionTranslator, value: Expression) -> Value:
    if not value.type.integral and not (value.type.weak and value.type.kind == "b"):
        raise Refusal(f"expected an integer, not a {value.type}")
    return cast(value, INT)


def _int(builder: ExpressionTranslator, number: Expression) -> Value:
    return builder.checked_cast(number, INT)


def _round(name: str, builder: ExpressionTranslator, number: Expression) -> Value:
    return _int(builder, float_function(name, number) if number.type.kind == "f" else number)


def _math(name: str, builder: ExpressionTranslator, *numbers: Expression) -> Expression:
    return float_function(name, *numbers)


def _operator(name: str, builder: ExpressionTranslator, *numbers: Expression) -> Value:
    return builder.apply(name, *numbers)


def _ufunc(name: str, builder: ExpressionTranslator, *numbers: Expression) -> Expression:
    result = operations.ufunc(name, *numbers)
    if result.type.integral:
        builder.check_operands(name, numbers, result)
    return result


def _cast(type: Type, builder: ExpressionTranslator, number: Expression) -> Value:
    return cast(number, type)


def _numpy_round(builder: ExpressionTranslator, number: Expression) -> Value:
    return number if number.type.integral else operations.ufunc("rint", number)


def _of_numbers(arity: int, function: Callable[..., Value], *first: object) -> _Handler:
    """The handler of a call that is `function(*first, builder, *numbers)`."""

    def handle(builder: ExpressionTranslator, *values: Value) -> Value:
        if len(values) != arity:
            raise Refusal(f"in a kernel this function takes {arity} argument(s), not {len(values)}")
        return function(*first, builder, *map(builder.number, values))

    return handle


def _log(builder: ExpressionTranslator, value: Value, base: Value | None = None) -> Value:
    logarithm = _math("log", builder, builder.number(value))
    if base is None:
        return logarithm
    return apply_operator("divide", logarithm, _math("log", builder, builder.number(base)))


def _extreme(name: str, builder: ExpressionTranslator, first: Value, *others: Value) -> Value:
    values = (first, *others) if others else builder.sequence(first)
    if not values:
        raise Refusal("an empty tuple has no minimum or maximum")
    builder.count(len(values))
    return reduce(
        lambda left, right: builder.shallow(operations.extreme(name, left, right)),
        map(builder.number, values),
    )


def _length(builder: ExpressionTranslator, value: Value) -> Value:
    if isinstance(value, Memory) and value.ndim:
        return value.shape[0]
    if not isinstance(value, tuple):
        raise Refusal(f"{describe(value)} has no length")
    return constant(len(value))


def _divmod(builder: ExpressionTranslator, left: Expression, right: Expression) -> Value:
    return tuple(builder.apply(name, left, right) for name in ("floor_divide", "remainder"))


def _strong(value: Expression) -> Expression:
    """As a NumPy scalar, if it is a Python number."""
    return cast(value, Type(value.type.kind, value.type.size))


def _clip(
    builder: ExpressionTranslator, value: Value, min: Value = NONE, max: Value = NONE
) -> Value:
    """As in NumPy, a Python int beyond the end of the value's type is no bound at all."""
    result = _strong(builder.number(value))
    type = result.type
    for name, given, limit, end in (
        ("maximum", min, operations.at_least, 0),
        ("minimum", max, operations.at_most, -1),
    ):
        if given != NONE:
            bound = builder.number(given)
            if bound.type.weak and bound.type.integral and type.integral:
                bound = limit(bound, type.values[end])
            result = _ufunc(name, builder, result, bound)
    return result


def _where(builder: ExpressionTranslator, condition: Expression, *arms: Expression) -> Value:
    result = operations.select(condition, *arms)
    for arm, taken in zip(arms, (operations.truth, operations.negation), strict=True):
        if arm.type.weak and (
            needed := builder.collect(partial(builder.require_fit, arm, result.type))[0]
        ):
            builder.emit(If(taken(condition), needed, ()))
    return _strong(result)


def _store_checked(
    builder: ExpressionTranslator, buffer: Memory, index: Value, value: Value
) -> Value:
    number, type = builder.number(value), buffer.type
    if type.kind in "iuf" and number.type != type:
        builder.require((checks.fits if type.integral else checks.stays_finite)(number, type))
    builder.access("store", buffer, builder.indices(buffer, index), number)
    return NONE


def _atomic(
    action: str, builder: ExpressionTranslator, buffer: Value, index: Value, value: Value
) -> Value:
    if not isinstance(buffer, Memory):
        raise Refusal(f"{action} changes a buffer, not {describe(buffer)}")
    type, indices, number = buffer.type, builder.indices(buffer, index), builder.number(value)
    computable(type, number.type)
    if type.size < 4:
        raise Refusal(f"{action} needs 32- or 64-bit elements, and {buffer.name!r} holds {type}")
    if not same_kind(number.type, type):
        raise Refusal(f"{action} cannot put a {number.type} in {type} without an explicit cast")
    if action != "atomic_add" or type.kind == "f":  # a sum of integers may wrap
        builder.require_fit(number, type)
    return builder.access(action, buffer, indices, number)


def _steer(builder: ExpressionTranslator, handle: Value, value: Value) -> Value:
    builder.emit(Steer((cast(builder.number(handle), UINT64), cast(builder.number(value), BOOL))))
    return NONE


def operand_type(builder: ExpressionTranslator, reducer: ReducerArgument) -> Type:
    """What a contribution is converted to. Sums and products keep all of a float's precision."""
    if reducer.rule in ARG_RULES:
        given = builder.found.operands.get(reducer.position)
        return operations.common(given) if given else INT
    if reducer.rule in ("Sum", "Prod") and reducer.result.kind == "f":
        return FLOAT64
    return reducer.result


def _check_holds(
    builder: ExpressionTranslator, reducer: ReducerArgument, value: Expression
) -> None:
    narrower = narrows(reducer.rule, interval(value), reducer.result)
    if reducer.result.kind == "f":
        builder.require_fit(value, operand_type(builder, reducer))
    elif narrower and value.type.weak:
        builder.require(checks.fits(value, reducer.result))
    elif narrower:
        raise Refusal(
            f"{reducer.result} cannot hold every {value.type} that is combined into it: "
            "give the reducer a wider result, or cast"
        )


def narrows(rule: object, span: Interval, target: Type) -> bool:
    """Whether casting integers to `target` could change the result. Sums wrap in any case."""
    return target.integral and rule not in ("Sum", "Prod") and not within(span, target)


def _combine(
    reducer: ReducerArgument,
    builder: ExpressionTranslator,
    value: Value,
    index: Value | None = None,
) -> Value:
    number = builder.number(value)
    computable(number.type)
    if reducer.rule in ARG_RULES:
        given, kind = builder.found.operands, (number.type, interval(number))
        given[reducer.position] = given.get(reducer.position, frozenset()) | {kind}
        operands = [builder.merged(number, operand_type(builder, reducer))]
        if index is None and builder.grouped:
            raise Refusal(f"in a work group, {reducer.rule} takes the index too: combine(value, i)")
        place = Apply("item", (), INT) if index is None else builder.number(index)
        operands.append(as_index(place))
        if index is not None:
            _check_holds(builder, reducer, place)
    elif index is not None:
        raise Refusal("only ArgMin and ArgMax take an index")
    elif not same_kind(number.type, reducer.result):
        raise Refusal(f"a {number.type} cannot be reduced into {reducer.result} without a cast")
    else:
        operands = [cast(number, operand_type(builder, reducer))]
        _check_holds(builder, reducer, number)
    builder.emit(Combine(reducer.position, tuple(operands)))
    return NONE


def _active_item(group: WorkGroup, builder: ExpressionTranslator, k: Value) -> Value:
    return Apply("active_item", (as_index(builder.number(k)),), INT)


def _barrier(group: WorkGroup, builder: ExpressionTranslator) -> Value:
    builder.emit(Barrier())
    return NONE


def _local(group: WorkGroup, builder: ExpressionTranslator, count: Value, dtype: Value) -> Value:
    length = builder.integer(count, "the length of local memory")
    if length < 1:
        raise Refusal(f"local memory needs at least one element, not {length}")
    given: Any = dtype.value if isinstance(dtype, Static) else None
    try:
        type = type_of(as_dtype("" if given is None else given))
    except TypeError:
        raise Refusal(f"{describe(dtype)} is not a dtype that local memory can hold") from None
    builder.locals.append(Memory("local", -1 - len(builder.locals), type, 1, length))
    return builder.locals[-1]


_METHODS: dict[str, _Handler] = {
    "combine": _combine,
    "active_item": _active_item,
    "barrier": _barrier,
    "local": _local,
}
_HANDLERS: dict[object, _Handler] = {
    bool: _of_numbers(1, _cast, BOOL),
    int: _of_numbers(1, _int),
    float: _float,
    operator.index: _of_numbers(1, _index),
    abs: _of_numbers(1, _operator, "absolute"),
    pow: _of_numbers(2, _operator, "power"),
    divmod: _of_numbers(2, _divmod),
    min: partial(_extreme, "lesser"),
    max: partial(_extreme, "greater"),
    len: _length,
    round: _of_numbers(1, _round, "rint"),
    math.log: _log,
    np.round: _of_numbers(1, _numpy_round),
    np.clip: _clip,
    np.where: _of_numbers(3, _where),
    intrinsics.store_checked: _store_checked,
    intrinsics.steer: _steer,
}
for _name in ("atomic_add", "atomic_min", "atomic_max"):
    _HANDLERS[getattr(intrinsics, _name)] = partial(_atomic, _name)
for _name in operations.UFUNCS:
    _HANDLERS[getattr(np, _name)] = _of_numbers(getattr(np, _name).nin, _ufunc, _name)
for _name in ("floor", "ceil", "trunc"):
    _HANDLERS[getattr(math, _name)] = _of_numbers(1, _round, _name)
for _name in ("erf", "erfc", "gamma", "lgamma"):
    _HANDLERS[getattr(math, _name)] = _of_numbers(1, _math, f"math_{_name}")
for _name in (
    *(operations.TRANSCENDENTAL - {"log"}),
    *("isnan", "isinf", "isfinite", "fabs", "fmod", "copysign", "power", "radians", "degrees"),
):
    _function = getattr(math, _name.replace("arc", "a").replace("power", "pow"))
    _HANDLERS[_function] = _of_numbers(getattr(np, _name).nin, _math, _name)
for _dtype in map(np.dtype, "?bhilqBHILQefd"):
    _HANDLERS[_dtype.type] = _of_numbers(1, _cast, type_of(_dtype))


def handler(callee: Value) -> _Handler | None:
    """The translator of a built-in function or method. None for a function that is inlined."""
    if isinstance(callee, Method):
        return partial(_METHODS[callee.name], callee.owner)
    if isinstance(callee, Static) and type(callee.value).__hash__ is not None:
        return _HANDLERS.get(callee.value)
    return None


def arguments_for(
    function: Callable[..., object], name: str, *values: object, **keywords: object
) -> inspect.BoundArguments:
    try:
        return signature(function).bind(*values, **keywords)
    except TypeError as error:
        raise Refusal(f"in this call of {name}: {error}") from None
