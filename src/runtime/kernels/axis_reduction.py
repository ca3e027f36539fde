"""A reduction along some axes of a buffer, in one launch."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.backends.interface import Target
from runtime.kernels.kernel_command import first_element
from runtime.language.analysis.summary import Summary
from runtime.language.codegen import emit
from runtime.language.codegen.arguments import EntryPoint, Word, grid_words
from runtime.language.codegen.launch import AXIS_BLOCK, STATE_BYTES, TileShape, launch_model
from runtime.language.tree import Reduction
from runtime.language.types import Type, type_of
from runtime.model.buffer import Buffer, Storage
from runtime.model.command import COUNTER_BYTES, Bound, LaunchCommand
from runtime.model.size import Sizes, resolve

_MOST_PARTIALS = 1 << 17
_LEAST_SPAN = 64


@dataclass(frozen=True)
class _Program:
    key: str
    kept: int
    folded: int
    element: Type = field(compare=False)
    fold: Reduction = field(compare=False)
    entry = "reduce_axes_kernel"

    def source(self, target: Target, chained: bool = False) -> str:
        fold, axis = self.fold, _Axis(0, 0)
        element, result = f"const {emit.stored_type(self.element)}*", emit.stored_type(fold.result)
        tiling = _tiling_words([axis] * self.kept, [axis] * self.folded, _Tiling(False, 0, 0, 0, 0))
        words = [Word("")] * len(tiling)
        words += Word(f"{element} source", element), Word(f"{result}* target", f"{result}*")
        reducer, definition = emit.reducer(fold, "Custom")
        value = emit.converted("decode(source[offset])", self.element, fold.operand)
        methods = [
            f"using Reducer = {reducer};",
            "AB_INLINE Reducer::State read(i64 offset, i64 at) const {",
            f"  return Reducer::lift({value}{', at' * fold.gives_index});",
            "}",
            "AB_INLINE void write(i64 offset, Reducer::State state) const {",
            f"  put(target + offset, {emit.result(fold, 'Reducer', 'state')});",
            "}",
        ]
        space = f"Tiling<{self.kept}, {self.folded}>"
        entry = EntryPoint(self.entry, "launch_axes", space, words, AXIS_BLOCK)
        return entry.source(launch_model(target), chained, definition, methods)


class _Axis(NamedTuple):
    length: int
    stride: int
    target_stride: int = 0


class _Tiling(NamedTuple):
    """See `Tiling` in reducers.hpp."""

    across: bool
    width: int
    tiles: int
    splits: int
    span: int


def _coalesced(axes: Sequence[_Axis], rank: int) -> list[_Axis]:
    """Merge neighbouring axes that are contiguous, then pad with unit axes back to `rank`."""
    merged: list[_Axis] = []
    for axis in axes:
        length, stride, target_stride = axis
        if merged and merged[-1][1:] == (length * stride, length * target_stride):
            merged[-1] = axis._replace(length=length * merged[-1].length)
        elif length != 1:
            merged.append(axis)
    return [_Axis(1, 0)] * (rank - len(merged)) + merged


def _tiling_words(kept: list[_Axis], folded: list[_Axis], tiling: _Tiling) -> list[int]:
    def axes(each: list[_Axis]) -> list[int]:
        return grid_words([axis.length for axis in each]) + [axis.stride for axis in each]

    return [*axes(kept), *(axis.target_stride for axis in kept), *axes(folded), *tiling]


def _tile(shape: TileShape, results: int, length: int) -> _Tiling:
    across, width, wanted, least = shape
    tiles = -(-results // width) or 1
    splits = min(
        min(wanted, COUNTER_BYTES // 4) // tiles,
        length // max(least, _LEAST_SPAN),
        _MOST_PARTIALS // (tiles * width),
    )
    span = -(-length // (splits or 1)) or 1
    span += -span % _LEAST_SPAN
    return _Tiling(across, width, tiles, -(-length // span) or 1, span)


class AxisReduction(LaunchCommand):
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
        self._axes, self._if_empty = axes, if_empty
        element, (fold,) = type_of(source.dtype), whole.kernel.reductions
        self.program = _Program(whole.key, target.ndim, max(len(axes), 1), element, fold)

    def cost(self, sizes: Sizes) -> float:
        return 2.0 * (resolve(self.reads[0].size, sizes) + resolve(self.writes[0].size, sizes))

    def workspace(self, target: Target) -> int:
        # A tile is never wider than a block, however few results it holds.
        length = math.prod(resolve(self.reads[0].shape[axis]) for axis in self._axes)
        if length < 2 * _LEAST_SPAN:
            return 0
        partials = length // _LEAST_SPAN * (resolve(self.writes[0].size) + AXIS_BLOCK)
        return COUNTER_BYTES + min(partials, _MOST_PARTIALS) * STATE_BYTES

    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        buffers = (*self.reads, *self.writes)
        source, result = (buffer.layout(sizes) for buffer in buffers)
        axes = list(map(_Axis, source.shape, source.strides))
        others = [axis for number, axis in enumerate(axes) if number not in self._axes]
        others = [_Axis(*axis[:2], step) for axis, step in zip(others, result.strides, strict=True)]
        # Results may be taken in any order, so they are taken in the order of memory.
        kept = _coalesced(sorted(others, key=lambda axis: -abs(axis.stride)), len(others))
        folded = _coalesced([axes[number] for number in self._axes], max(len(self._axes), 1))
        results, length = (math.prod(axis.length for axis in each) for each in (kept, folded))
        if not length and self._if_empty:
            raise ValueError(self._if_empty)
        across = results > 1 and abs(kept[-1].stride) < abs(folded[-1].stride)
        model = launch_model(target)
        tiling = _tile(model.tile_shape(results, length, across), results, length)
        words = _tiling_words(kept, folded, tiling)
        words += [first_element(buffer, address, sizes) for buffer in buffers]
        grid, block = model.for_tiles(tiling.tiles, tiling.splits)
        return Bound(grid, block, struct.pack(f"<{len(words)}q", *words))
