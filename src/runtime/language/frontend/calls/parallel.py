"""Atomics, and the methods of reducers and work groups."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from runtime.language import intrinsics, operations
from runtime.language.frontend import checks
from runtime.language.frontend.arrays import views
from runtime.language.frontend.calls.numbers import dtype_of, shape_of
from runtime.language.frontend.tree_builder import TreeBuilder
from runtime.language.frontend.values import (
    NONE,
    ReducerArgument,
    Stored,
    Value,
    WorkGroup,
    describe,
)
from runtime.language.intervals import interval, within
from runtime.language.operations import as_index, cast
from runtime.language.tree import (
    ARG_RULES,
    Apply,
    Barrier,
    Combine,
    Expression,
    Interval,
    Memory,
    Steer,
)
from runtime.language.types import BOOL, FLOAT64, INT, UINT64, Refusal, Type, promote, same_kind


def _element(
    builder: TreeBuilder, action: str, buffer: Value, index: Value
) -> tuple[Memory, tuple[Expression, ...]]:
    if isinstance(buffer, Stored):
        element = views.subscript(builder, buffer, index if isinstance(index, tuple) else [index])
        (_, view), *others = views.options(builder, element)
        if view.axes:
            raise Refusal(f"{action} changes one element: give it an index for each axis")
        if isinstance(view.memory, Memory) and not others:
            return view.memory, view.starts
    raise Refusal(f"{action} changes one buffer or local array, not {describe(buffer)}: use +=")


def _store_checked(builder: TreeBuilder, buffer: Value, index: Value, value: Value) -> Value:
    memory, indices = _element(builder, "a store", buffer, index)
    number, type = builder.number(value), memory.type
    if type.kind != "b" and number.type != type:
        builder.require((checks.fits if type.integral else checks.stays_finite)(number, type))
    builder.access("store", memory, indices, number)
    return NONE


def _atomic(action: str, builder: TreeBuilder, buffer: Value, index: Value, value: Value) -> Value:
    memory, indices = _element(builder, action, buffer, index)
    type, number = memory.type, builder.number(value)
    if type.size < 4:
        raise Refusal(f"{action} needs 32- or 64-bit elements, and {memory.name!r} holds {type}")
    if type.kind == "c" and action != "atomic_add":
        raise Refusal(f"{action} needs values that have an order, not {type}")
    if not same_kind(number.type, type):
        raise Refusal(f"{action} cannot put a {number.type} in {type} without an explicit cast")
    if action != "atomic_add" or not type.integral:  # a sum of integers may wrap
        builder.require_fit(number, type)
    old = builder.access(action, memory, indices, number)
    return NONE if type.kind == "c" else old  # each part is added to by itself


def _require(builder: TreeBuilder, condition: Value, error: Any, problem: Any) -> Value:
    test = operations.truth(builder.number(condition))
    builder.require([checks.Requirement(test, error.value, problem.value)])
    return NONE


def _steer(builder: TreeBuilder, handle: Value, value: Value) -> Value:
    builder.emit(Steer((cast(builder.number(handle), UINT64), cast(builder.number(value), BOOL))))
    return NONE


def operand_type(builder: TreeBuilder, reducer: ReducerArgument) -> Type:
    """What a contribution is converted to. Sums and products keep all of a float's precision."""
    if reducer.rule in ARG_RULES:
        given = builder.found.operands.get(reducer.position)
        return operations.common(given) if given else INT
    if reducer.rule in ("Sum", "Prod") and reducer.result.kind in "fc":
        return promote(reducer.result, FLOAT64)
    return reducer.result


def _check_holds(builder: TreeBuilder, reducer: ReducerArgument, value: Expression) -> None:
    narrower = narrows(reducer.rule, interval(value), reducer.result)
    if reducer.result.kind in "fc":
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
    builder: TreeBuilder,
    reducer: ReducerArgument,
    value: Value,
    index: Value | None = None,
) -> Value:
    number = builder.number(value)
    if reducer.rule in ARG_RULES:
        if number.type.kind == "c":
            raise Refusal(f"{reducer.rule} needs values that have an order: combine abs(value)")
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


def _active_item(builder: TreeBuilder, group: WorkGroup, k: Value) -> Value:
    return Apply("active_item", (as_index(builder.number(k)),), INT)


def _barrier(builder: TreeBuilder, group: WorkGroup) -> Value:
    builder.emit(Barrier())
    return NONE


def _local(builder: TreeBuilder, group: WorkGroup, count: Value, dtype: Value) -> Value:
    lengths, number = shape_of(builder, count, "local memory"), -1 - len(builder.locals)
    builder.locals.append(Memory("local", number, dtype_of(dtype), len(lengths), "local", lengths))
    return builder.locals[-1]


GROUP_METHODS: dict[str, Callable[..., Value]] = {
    "active_item": _active_item,
    "barrier": _barrier,
    "local": _local,
}
REDUCER_METHODS: dict[str, Callable[..., Value]] = {"combine": _combine}
HANDLERS: dict[object, Callable[..., Value]] = {
    intrinsics.store_checked: _store_checked,
    intrinsics.require: _require,
    intrinsics.steer: _steer,
    intrinsics.atomic_add: partial(_atomic, "atomic_add"),
    intrinsics.atomic_min: partial(_atomic, "atomic_min"),
    intrinsics.atomic_max: partial(_atomic, "atomic_max"),
}
