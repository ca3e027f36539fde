"""The arguments of `Kernel.command`: tuples are taken apart, and each leaf gets a position."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from runtime.kernels.reducers import Reducer
from runtime.language.frontend.source import signature
from runtime.language.frontend.values import ReducerArgument, Static, Value, Values
from runtime.language.tree import Memory, Scalar
from runtime.language.types import INT, type_of, type_of_number
from runtime.limits import MAX_KERNEL_NESTING, MAX_WORDS
from runtime.model.buffer import Buffer
from runtime.model.size import Size

_LEAF = Buffer | Reducer | Size | int | float | complex | np.generic


def is_plain(argument: object) -> bool:
    """Whether it needs no `flatten`."""
    return isinstance(argument, _LEAF)


def flatten(value: object, leaves: list[Any], depth: int = 0) -> Hashable:
    """Add its leaves to the list, and return its outline: all of it but the leaves.

    A leaf is None in the outline, a tuple is its class and then its parts, and what is compiled
    in, such as a function, is a `Static`.
    """
    if isinstance(value, tuple):
        if len(leaves) + len(value) > MAX_WORDS or depth > MAX_KERNEL_NESTING:
            raise ValueError(f"a kernel takes up to {MAX_WORDS} values: pass a table as a buffer")
        kind = type(value) if hasattr(value, "_fields") else tuple
        return kind, *[flatten(each, leaves, depth + 1) for each in value]
    if (
        value is None
        or isinstance(value, np.dtype)
        or (callable(value) and isinstance(value, Hashable))
    ):
        return Static(value)
    leaves.append(value)
    return None


def device_defaults(function: FunctionType) -> dict[str, Any]:
    """The defaults that cannot be compiled in, and are passed as arguments instead."""

    def on_device(value: object) -> bool:
        if isinstance(value, tuple):
            return any(map(on_device, value))
        return isinstance(value, Buffer | Reducer | Size)

    parameters = signature(function).parameters.items()
    return {name: each.default for name, each in parameters if on_device(each.default)}


class Described(NamedTuple):
    """Arguments as the translator takes them."""

    positional: Values
    named: dict[str, Value]
    labels: list[str]
    """What errors call each leaf."""


def describe(
    function: FunctionType,
    outlines: Sequence[Hashable],
    named: Mapping[str, Hashable],
    leaves: Sequence[Any],
) -> Described:
    kernel, code, parameters = function.__name__, function.__code__, signature(function)
    try:
        parameters.bind(0, *outlines, **named)
    except TypeError as error:
        raise TypeError(
            f"kernel {kernel}{parameters} was given an extent and "
            f"{len(outlines) + len(named)} argument(s): {error}"
        ) from None
    labels: list[str] = []

    def value(label: str, outline: Any) -> Value:
        if isinstance(outline, Static):
            return outline
        if outline is None:
            labels.append(label)
            return _leaf(kernel, label, len(labels) - 1, leaves[len(labels) - 1])
        kind, *parts = outline
        fields = [f"{label}.{each}" for each in getattr(kind, "_fields", ())]
        names = fields or [f"{label}[{k}]" for k in range(len(parts))]
        result: Values = tuple.__new__(kind, map(value, names, parts))
        return result

    def names() -> Iterator[str]:
        yield from code.co_varnames[1 : code.co_argcount]
        yield from (f"argument {k}" for k in itertools.count(max(code.co_argcount, 1)))

    positional = tuple(map(value, names(), outlines))
    return Described(positional, {name: value(name, e) for name, e in named.items()}, labels)


def _leaf(kernel: str, label: str, position: int, argument: object) -> Value:
    if isinstance(argument, Buffer):
        return Memory(label, position, type_of(argument.dtype), argument.ndim)
    if isinstance(argument, Reducer):
        if argument.result.ndim:
            raise ValueError(
                f"kernel {kernel}: the result of {label!r} needs a 0-d buffer or view, "
                f"such as x[0], not {argument.result!r}"
            )
        return ReducerArgument(position, argument.rule, type_of(argument.result.dtype))
    if scalar := INT if isinstance(argument, Size) else type_of_number(argument):
        return Scalar(position, None, scalar)
    if isinstance(argument, np.ndarray):
        raise TypeError(
            f"kernel {kernel}: {label!r} is a NumPy array, which a kernel cannot reach; "
            "pass the result of runner.array, g.input or g.constant"
        )
    raise TypeError(
        f"kernel {kernel}: {label!r} must be a buffer, a number, a size, a reducer, a function "
        f"or a tuple or NamedTuple of those, not {type(argument).__name__}"
    )
