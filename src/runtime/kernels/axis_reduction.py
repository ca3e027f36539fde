"""A reduction along some axes of a buffer, in one launch."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence

from runtime.backends.interface import Target
from runtime.kernels.fused_reduction import FusableReduction
from runtime.kernels.kernel_command import first_element
from runtime.language.analysis.summary import Summary
from runtime.language.codegen.axis_program import Axis, AxisProgram, Tiling, tiling_words
from runtime.language.codegen.launch import launch_model
from runtime.language.codegen.launch.geometry import AXIS_BLOCK, STATE_BYTES, TileShape
from runtime.language.types import type_of
from runtime.model.buffer import Buffer
from runtime.model.command import COUNTER_BYTES, Bound
from runtime.model.size import Sizes, resolve
from runtime.model.storage import Storage

_MOST_PARTIALS = 1 << 17
_LEAST_SPAN = 64


def _coalesced(axes: Sequence[Axis], rank: int) -> list[Axis]:
    """Merge neighbouring axes that are contiguous, then pad with unit axes back to `rank`."""
    merged: list[Axis] = []
    for axis in axes:
        length, stride, target_stride = axis
        if merged and merged[-1][1:] == (length * stride, length * target_stride):
            merged[-1] = axis._replace(length=length * merged[-1].length)
        elif length != 1:
            merged.append(axis)
    return [Axis(1, 0)] * (rank - len(merged)) + merged


def _tile(shape: TileShape, results: int, length: int) -> Tiling:
    across, width, wanted, least = shape
    tiles = -(-results // width) or 1
    splits = min(
        min(wanted, COUNTER_BYTES // 4) // tiles,
        length // max(least, _LEAST_SPAN),
        _MOST_PARTIALS // (tiles * width),
    )
    span = -(-length // (splits or 1)) or 1
    span += -span % _LEAST_SPAN
    return Tiling(across, width, tiles, -(-length // span) or 1, span)


class AxisReduction(FusableReduction):
    """Made by `reduce`. Its reducer comes from `whole`, the kernel that reduces over all axes."""

    name = "reduce"
    opaque, guardable = False, True

    def __init__(
        self,
        source: Buffer,
        target: Buffer,
        axes: tuple[int, ...],
        whole: Summary,
        if_empty: str | None,
    ) -> None:
        self.reads, self.writes, self.overwrites = (source,), (target,), (target,)
        self.axes, self._if_empty = axes, if_empty
        element, (fold,) = type_of(source.dtype), whole.kernel.reductions
        self.program = AxisProgram(whole.key, target.ndim, max(len(axes), 1), element, fold)

    def cost(self, sizes: Sizes) -> float:
        return 2.0 * (resolve(self.reads[0].size, sizes) + resolve(self.writes[0].size, sizes))

    def workspace(self, target: Target) -> int:
        # A tile is never wider than a block, however few results it holds.
        length = math.prod(resolve(self.reads[0].shape[axis]) for axis in self.axes)
        if length < 2 * _LEAST_SPAN:
            return 0
        partials = length // _LEAST_SPAN * (resolve(self.writes[0].size) + AXIS_BLOCK)
        return COUNTER_BYTES + min(partials, _MOST_PARTIALS) * STATE_BYTES

    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        source = struct.pack("<q", first_element(self.reads[0], address, sizes))
        return self.bind_with(source, None, target, address, sizes)

    def bind_with(
        self,
        reader: bytes,
        order: Sequence[int] | None,
        target: Target,
        address: Callable[[Storage], int],
        sizes: Sizes,
    ) -> Bound:
        source, result = (buffer.layout(sizes) for buffer in (*self.reads, *self.writes))
        axes = list(map(Axis, source.shape, source.strides))
        numbers = [number for number in range(len(axes)) if number not in self.axes]
        for number, step in zip(numbers, result.strides, strict=True):
            axes[number] = axes[number]._replace(target_stride=step)
        others = [axes[number] for number in numbers]
        # Results may be taken in any order, so they are taken in the order of memory.
        kept = _coalesced(sorted(others, key=lambda axis: -abs(axis.stride)), len(others))
        folded = _coalesced([axes[number] for number in self.axes], max(len(self.axes), 1))
        results, length = (math.prod(axis.length for axis in each) for each in (kept, folded))
        if not length and self._if_empty:
            raise ValueError(self._if_empty)
        across = results > 1 and abs(kept[-1].stride) < abs(folded[-1].stride)
        model = launch_model(target)
        tiling = _tile(model.tile_shape(results, length, across), results, length)
        if order is not None:
            # The last stride stays, since the host's order of folding depends on it.
            kept = [axes[number]._replace(stride=kept[-1].stride) for number in order]
        words = tiling_words(kept, folded, tiling)
        words.append(first_element(self.writes[0], address, sizes))
        grid, block = model.for_tiles(tiling.tiles, tiling.splits)
        return Bound(grid, block, struct.pack(f"<{len(words)}q", *words) + reader)
