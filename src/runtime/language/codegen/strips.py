"""Chooses how many of a program's items the host runs in lockstep. See analysis/lockstep.py."""

from __future__ import annotations

import math
from collections.abc import Sequence

from runtime.language.analysis.lockstep import MIN_STEP_SIZE, NARROW_STRIP, WIDE_STRIP, vectorises
from runtime.language.analysis.summary import Summary
from runtime.language.codegen.arguments import BufferParameter

_LONG_ROW = 200  # operations


def strip_width(summaries: Sequence[Summary], buffers: Sequence[BufferParameter]) -> int:
    """For a launch of these fused kernels. 0 stands for no strips."""
    if widths := {each.lockstep.width for each in summaries} - {0}:
        transposed = any(each.ndim > 1 and not each.unit_stride for each in buffers)
        return NARROW_STRIP if transposed else min(widths)
    # In a strip each part has its own loop, so a part that cannot vectorise holds up no other.
    vector = [each.size for each in summaries if vectorises(each.interior)]
    return WIDE_STRIP if len(vector) < len(summaries) and sum(vector) > MIN_STEP_SIZE else 0


def strips_pay(width: int, item_cost: float | None) -> bool:
    """A narrow strip does not pay for short rows, which the processor overlaps by itself."""
    return width != NARROW_STRIP or (item_cost or math.inf) > _LONG_ROW
