"""What is between the brackets of a subscript."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime import Buffer
from scheduler.arrays.buffer import GraphBuffer
from scheduler.arrays.lengths import (
    found_length,
)

ALL = slice(None)
BASIC = int, np.integer, slice, type(None), type(...)


def parts_of(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def is_basic(x: GraphBuffer, key: Any) -> bool:
    """Whether `x[key]` is a view."""
    parts = parts_of(key)
    for each in parts:
        if not isinstance(each, BASIC):
            return False
        if isinstance(each, slice) and any(isinstance(e, Buffer) for e in (each.start, each.stop)):
            raise TypeError(
                "a slice cannot end at a buffer's value: use a mask, such as "
                "x[np.arange(n, like=x) < stop]"
            )
    if not found_length(x.shape):
        return True
    first = next(each for each in expanded(parts, x.ndim) if each is not None)
    return (
        isinstance(first, slice)
        and first.start in (None, 0)
        and (first.stop, first.step or 1) == (None, 1)
    )


def axes_taken(part: Any) -> int:
    """How many axes a part of a subscript indexes."""
    is_mask = isinstance(part, GraphBuffer) and part.dtype == bool
    return part.ndim if is_mask else int(part is not None and part is not ...)


def expanded(parts: Sequence[Any], ndim: int) -> list[Any]:
    """With a slice for each axis that it leaves out."""
    gaps = [place for place, each in enumerate(parts) if each is ...]
    missing, gap = ndim - sum(map(axes_taken, parts)), gaps[0] if gaps else len(parts)
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"too many indices for a buffer of {ndim} dimension(s)")
    return [*parts[:gap], *[ALL] * missing, *parts[gap + 1 :]]
