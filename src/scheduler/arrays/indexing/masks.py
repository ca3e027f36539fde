"""The elements that a mask of booleans selects, whose number is found on the device."""

from __future__ import annotations

from typing import Any

import numpy as np

from runtime import Buffer
from runtime.lowlevel import FoundSize, algorithms
from scheduler.arrays import elementwise
from scheduler.arrays.buffer import GraphBuffer, implements
from scheduler.arrays.lengths import (
    at_capacity,
    padded,
)
from scheduler.arrays.operands import (
    Operation,
)
from scheduler.arrays.shapes import reshape


def whole_mask(call: Operation, x: GraphBuffer, key: Any) -> GraphBuffer | None:
    """The key, if it is a buffer of booleans with an axis for each of `x`'s."""
    if isinstance(key, Buffer) and key.dtype == bool and key.ndim == x.ndim > 0:
        mask = call.array(key)
        return mask if mask.shape == x.shape else None
    return None


def filtered(call: Operation, mask: GraphBuffer, source: GraphBuffer | None) -> GraphBuffer:
    """The elements of a source where the mask is set, or with no source their indices."""
    # What one mask selects has one length, so that `a[mask] + b[mask]` needs no check.
    builder, flat = call.builder, reshape(padded(call, mask, False), -1)
    known, count = builder.mask_lengths.get(mask.key), call.result((), np.int64)
    if known and builder.is_unchanged(mask, known[1]):
        length = known[0]
    else:
        length = FoundSize(flat.shape[0], count, f"length of {call.label}")
        builder.mask_lengths[mask.key] = length, builder.now(mask)
    out = call.result([length], np.int64 if source is None else source.dtype)
    source = None if source is None else reshape(at_capacity(source), -1)
    call.add(*algorithms.compact(flat, source, at_capacity(out), count, call.result))
    return out


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> GraphBuffer:
    return filtered(Operation("flatnonzero", a), elementwise.astype(a, bool, copy=False), None)


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Any, ...]:
    rest: Any = flatnonzero(a)
    indices = []
    for length in a.shape[:0:-1]:
        rest, index = np.divmod(rest, length)
        indices.append(index)
    return rest, *reversed(indices)


@implements(np.where)
def _where(condition: Any, /, *arms: Any) -> Any:
    return elementwise.where(condition, *arms) if arms else nonzero(condition)
