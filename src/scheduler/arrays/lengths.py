"""Lengths that are found on the device, such as that of `x[mask]`.

Kernels take such a length as they take any size. Whatever else meets one works on all the room
that the buffer has, its *capacity*, with the unused part filled so that it changes nothing.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from runtime import Size
from runtime.lowlevel import FoundSize, all_room, require
from scheduler.arrays.buffer import GraphBuffer
from scheduler.arrays.operands import Operand, Operation, Shape, as_tuple, named


def found_length(shape: Shape) -> FoundSize | None:
    if any(isinstance(dim, Size) and dim.found for dim in shape[1:]):
        raise TypeError(
            f"a length that is found on the device must stay the first axis, not as in {shape}"
        )
    return shape[0] if shape and isinstance(shape[0], FoundSize) else None


def new_length(call: Operation, bound: int | Size) -> FoundSize:
    """The caller adds what writes its `length`."""
    bound = bound.bound if isinstance(bound, FoundSize) else bound
    return FoundSize(bound, call.result((), np.int64), f"length of {call.label}")


def at_capacity(x: GraphBuffer) -> GraphBuffer:
    if not (found := found_length(x.shape)):
        return x
    # A write to a resized view is not known to cover its storage, which would then be zeroed first.
    return GraphBuffer.of(x.builder, all_room(x.storage)) if x.whole else x.resized(found.bound)


def _pad(index: Any, x: Any, length: Any, filler: Any, out: Any) -> None:
    out[index] = x[index] if as_tuple(index)[0] < length else filler


def padded(call: Operation, x: GraphBuffer, filler: Any) -> GraphBuffer:
    """At its capacity, with `filler` beyond its length."""
    if not (found := found_length(x.shape)):
        return x
    whole = at_capacity(x)
    out = call.result(whole.shape, x.dtype)
    call.add(named(_pad, "pad").command(out.shape, whole, found.length, x.dtype.type(filler), out))
    return out


def extreme_value(dtype: np.dtype[Any], *, greatest: bool) -> Any:
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if greatest else np.iinfo(dtype).min
    return greatest if dtype.kind == "b" else np.inf if greatest else -np.inf


def _at_least(_: Any, length: Any, least: Any, checked: Any) -> None:
    require(length >= least, ValueError, "was given too few values")
    checked[()] = length


def require_length(call: Operation, found: FoundSize, least: int) -> FoundSize:
    """The same length. What uses the result is skipped if it is less than `least`."""
    checked = new_length(call, found)
    call.add(named(_at_least, call.name).command((), found.length, least, checked.length))
    return checked


def _agree(_: Any, first: Any, second: Any, both: Any) -> None:
    require(first == second, ValueError, "was given arrays of different lengths")
    both[()] = first


def require_equal(call: Operation, first: int | Size, second: int | Size) -> FoundSize:
    """Their common length, with the first's capacity. What uses it is skipped if they differ."""
    both = new_length(call, first)
    call.add(named(_agree, call.name).command((), first, second, both.length))
    return both


def trimmed(value: Operand, others: list[GraphBuffer]) -> Operand:
    """With each length `(n - 1) + 1` cut to the `n` that one of the others has along that axis.

    The two differ only when `n` is 0, and there NumPy broadcasts the 1 to 0.
    """
    for other in others:
        for back, dim in enumerate(reversed(other.shape)):
            if isinstance(value, GraphBuffer) and isinstance(dim, Size) and back < value.ndim:
                own = value.shape[-1 - back]
                if own != dim and own == (dim - 1) + 1:
                    value = value[(..., slice(dim), *[slice(None)] * back)]
    return value


def with_one_length(call: Operation, values: list[Operand], ndim: int) -> list[Operand]:
    """If one's first axis is found on the device, a run checks that the others' are as long."""
    if all(each.fixed for each in values if isinstance(each, GraphBuffer)):
        return values

    def first(value: Operand) -> int | Size:
        return value.shape[0] if isinstance(value, GraphBuffer) and value.ndim == ndim > 0 else 1

    lengths = list(dict.fromkeys(dim for dim in map(first, values) if dim != 1))
    common = next((each for each in lengths if isinstance(each, FoundSize)), None)
    if common is None or len(lengths) == 1:
        return values
    lengths.remove(common)
    for other in lengths:
        common = require_equal(call, common, other)
    return [
        e.resized(common) if isinstance(e, GraphBuffer) and first(e) != 1 else e for e in values
    ]
