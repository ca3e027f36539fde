"""A reduction along some axes of a buffer, in one launch."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.backends.interface import Target
from runtime.language.analysis.summary import Body
from runtime.language.codegen import emit
from runtime.language.codegen.entry import Entry, braced
from runtime.language.codegen.geometry import STATE_BYTES, UNROLL, WARP, inverses
from runtime.language.tree import Fold
from runtime.language.types import Type, type_of
from runtime.model.buffer import Buffer, Storage
from runtime.model.command import COUNTER_BYTES, Bound, LaunchCommand
from runtime.model.size import Sizes, resolve

_BLOCK = 256
_WAVES = 120  # blocks for each multiprocessor; it divides evenly, however many are resident
_HOST_WIDTH = 1024
_HOST_CHUNKS = 64
_HOST_CHUNK = 1 << 14  # elements; less is not worth handing to another thread
_SHORT_ROW = 31  # on the host, rows up to this long are folded side by side
_FEW_RESULTS = 8  # too few to fill a vector
_MOST_PARTIALS = 1 << 17
_LEAST_SPAN = 64


@dataclass(frozen=True)
class _Program:
    key: str
    kept: int
    folded: int
    element: Type = field(compare=False)
    fold: Fold = field(compare=False)
    entry = "reduce_axes_kernel"

    def source(self, target: Target, chained: bool = False) -> str:
        entry, fold = Entry(target, chained), self.fold
        tiling = [
            braced(entry.grid(self.kept), entry.words("i64", self.kept)),
            entry.words("i64", self.kept),
            braced(entry.grid(self.folded), entry.words("i64", self.folded)),
            *(entry.word("i64") for _ in _Tiling._fields),
        ]
        types = f"const {emit.stored_type(self.element)}", emit.stored_type(fold.target)
        work = "Work" + braced(*map(entry.pointer, types))
        reducer, definition = emit.reducer(fold, "Custom")
        value = emit.converted("decode(source[offset])", self.element, fold.operand)
        lines = [
            *definition,
            "struct Work {",
            f"  using Reducer = {reducer};",
            f"  {types[0]}* source;",
            f"  {types[1]}* target;",
            "  AB_INLINE Reducer::State read(i64 offset, i64 at) const {",
            f"    return Reducer::lift({value}{', at' * fold.locating});",
            "  }",
            "  AB_INLINE void write(i64 offset, Reducer::State state) const {",
            f"    put(target + offset, {emit.result(fold, 'Reducer', 'state')});",
            "  }",
            "};",
        ]
        space = f"Tiling<{self.kept}, {self.folded}>{braced(*tiling)}"
        return entry.source(self.entry, _BLOCK, lines, "launch_axes", space, work)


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
    """The same elements in the same order along as few axes as will do, padded back to `rank`."""
    merged: list[_Axis] = []
    for axis in axes:
        length, stride, target_stride = axis
        if merged and merged[-1][1:] == (length * stride, length * target_stride):
            merged[-1] = axis._replace(length=length * merged[-1].length)
        elif length != 1:
            merged.append(axis)
    return [_Axis(1, 0)] * (rank - len(merged)) + merged


def _power_of_two(least: int, most: int) -> int:
    return min(1 << max(least - 1, 0).bit_length(), most)


def _tile(target: Target, results: int, length: int, across: bool) -> _Tiling:
    if target.thread_blocks:
        team = _power_of_two(-(-length // UNROLL), _BLOCK)
        width = _BLOCK // team
        if across:
            # At least a warp wide, and wider while that leaves enough tiles: a team costs barriers.
            spare = _power_of_two(results // (8 * target.processors), _BLOCK)
            width = max(width, _power_of_two(results, WARP), spare)
        elif team > WARP and results >= 16 * target.processors:
            width = _BLOCK // WARP  # with rows to spare, a warp to each needs no barrier
        wanted, least = 8 * target.processors, 4 * UNROLL * _BLOCK // width
    else:
        across = results >= _FEW_RESULTS and (across or length <= _SHORT_ROW)
        rows = max(_HOST_CHUNK // (length or 1), _FEW_RESULTS)
        width = _HOST_WIDTH if across else min(rows, _HOST_WIDTH)
        wanted, least = _HOST_CHUNKS, _HOST_CHUNK // min(width, results or 1)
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
    """Made by `reduce`. `whole` is the body that reduces a buffer of the same dtype to a scalar."""

    name = "reduce"
    opaque, guardable = False, True

    def __init__(
        self,
        source: Buffer,
        target: Buffer,
        axes: tuple[int, ...],
        whole: Body,
        if_empty: str | None,
    ) -> None:
        self.reads, self.writes, self.overwrites = (source,), (target,), (target,)
        self._axes, self._if_empty = axes, if_empty
        element, (fold,) = type_of(source.dtype), whole.tree.folds
        self.program = _Program(whole.key, target.ndim, max(len(axes), 1), element, fold)

    def cost(self, sizes: Sizes) -> float:
        return 2.0 * (resolve(self.reads[0].size, sizes) + resolve(self.writes[0].size, sizes))

    def workspace(self, target: Target) -> int:
        # A tile is never wider than a block, however few results it holds.
        length = math.prod(resolve(self.reads[0].shape[axis]) for axis in self._axes)
        if length < 2 * _LEAST_SPAN:
            return 0
        partials = length // _LEAST_SPAN * (resolve(self.writes[0].size) + _BLOCK)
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
        tiling = _tile(target, results, length, across)

        words: list[int] = []
        for each, columns in ((kept, 3), (folded, 2)):
            lengths, *strides = list(zip(*each, strict=True))[:columns]
            words += [*lengths, *inverses(lengths), *(step for row in strides for step in row)]
        words += tiling
        for buffer, layout in zip(buffers, (source, result), strict=True):
            words.append(address(buffer.storage) + layout.offset * buffer.dtype.itemsize)
        packed = struct.pack(f"<{len(words)}Q", *[word % (1 << 64) for word in words])
        if target.thread_blocks:
            return Bound(
                (min(tiling.tiles, _WAVES * target.processors), tiling.splits, 1),
                (_BLOCK, 1, 1),
                packed,
            )
        return Bound((tiling.tiles * tiling.splits, 1, 1), (1, 1, 1), packed)
