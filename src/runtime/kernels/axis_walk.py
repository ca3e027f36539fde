"""How a launch walks along some axes of a buffer: its tiles, and the words that describe them."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from runtime.backends.interface import Target
from runtime.kernels.kernel_command import first_element
from runtime.language.codegen.axis_program import (
    Axis,
    AxisProgram,
    FoldRule,
    Tiling,
    tiling_words,
)
from runtime.language.codegen.launch import launch_model
from runtime.language.codegen.launch.geometry import (
    AXIS_BLOCK,
    STATE_BYTES,
    WARP,
    TileShape,
    power_of_two,
)
from runtime.model.buffer import Buffer
from runtime.model.command import COUNTER_BYTES, Bound
from runtime.model.size import MAXIMA, Sizes, resolve
from runtime.model.storage import Storage

_MOST_PARTIALS = 1 << 17
_LEAST_SPAN = 64
_FINER = 4
_STEPS_WITHOUT_FOLDS = 16  # for each thread
_MOST_SPLITS = 1 << 15  # within a grid's limit


class Fold(NamedTuple):
    """One reduction."""

    source: Buffer
    result: Buffer
    rule: FoldRule
    if_empty: str | None
    """The error, if it has no value over nothing."""


class AxisWalk(NamedTuple):
    """A walk along `axes` of `over`, with the reductions that it carries out.

    Their sources have the shape and strides of `over`, and their results have those of one another.
    The host's walks have exactly one reduction.
    """

    over: Buffer
    axes: tuple[int, ...]
    folds: tuple[Fold, ...] = ()

    @property
    def sources(self) -> tuple[Buffer, ...]:
        """Each only once."""
        return tuple({fold.source.key: fold.source for fold in self.folds}.values())

    @property
    def results(self) -> tuple[Buffer, ...]:
        return tuple([fold.result for fold in self.folds])

    @property
    def has_packed_results(self) -> bool:
        """If so, their strides follow from their shape at every size."""
        return all(e.contiguous or (e.ndim == 1 and e.unit_stride) for e in self.results)

    def storing_elsewhere(self, old: Buffer, new: Buffer) -> AxisWalk | None:
        """See `RunCommand.storing_elsewhere`."""
        if not any(map(old.same_view, self.results)):
            return None
        folds = [f._replace(result=new) if f.result.same_view(old) else f for f in self.folds]
        walk = self._replace(folds=tuple(folds))
        return walk if self.has_packed_results and walk.has_packed_results else None

    @property
    def program(self) -> AxisProgram:
        keys = [source.key for source in self.sources]
        return AxisProgram(
            self.over.ndim - len(self.axes),
            max(len(self.axes), 1),
            tuple([fold.rule for fold in self.folds]),
            tuple([keys.index(fold.source.key) for fold in self.folds]),
        )

    def cost(self, sizes: Sizes) -> float:
        return 2.0 * sum(resolve(self.over.size + each.size, sizes) for each in self.results)

    def workspace(self) -> int:
        # A tile is never wider than a block, however few results it holds.
        length = math.prod(resolve(self.over.shape[axis]) for axis in self.axes)
        if length < 2 * _LEAST_SPAN or not self.folds:
            return 0
        partials = length // _LEAST_SPAN * (resolve(self.results[0].size) + AXIS_BLOCK)
        return COUNTER_BYTES + min(partials, _MOST_PARTIALS) * STATE_BYTES * len(self.folds)

    def largest_tiling(self, target: Target) -> Tiling:
        return self._tiling(*self._in_memory_order(self._axes(MAXIMA)), target)

    def bind(
        self,
        reader: bytes,
        target: Target,
        address: Callable[[Storage], int],
        sizes: Sizes,
        order: Sequence[int] | None = None,
        held: int = 1,
    ) -> Bound:
        """With a `Reader`'s words and `Traits.held`. Given an `order` of the kept axes, it takes
        the results in that order and merges none of those axes. Neither changes a result."""
        axes = self._axes(sizes)
        kept, folded = self._in_memory_order(axes)
        for fold in self.folds:
            if fold.if_empty and not _count(folded):
                raise ValueError(fold.if_empty)
        tiling = self._tiling(kept, folded, target, held)
        tiling = tiling._replace(tiles=-(-tiling.tiles // held))
        if order is not None:
            # The last stride stays, since the host's order of folding depends on it.
            kept = [axes[number]._replace(stride=kept[-1].stride) for number in order]
        words = tiling_words(kept, folded, tiling)
        words += [first_element(result, address, sizes) for result in self.results]
        grid, block = launch_model(target).for_tiles(tiling.tiles, tiling.splits)
        return Bound(grid, block, struct.pack(f"<{len(words)}q", *words) + reader)

    def _axes(self, sizes: Sizes) -> list[Axis]:
        _, shape, strides = self.over.layout(sizes)
        axes = list(map(Axis, shape, strides))
        if self.folds:
            numbers = [number for number in range(len(axes)) if number not in self.axes]
            for number, step in zip(numbers, self.results[0].layout(sizes).strides, strict=True):
                axes[number] = axes[number]._replace(target_stride=step)
        return axes

    def _in_memory_order(self, axes: list[Axis]) -> tuple[list[Axis], list[Axis]]:
        """The kept axes and the folded ones. Only the results may be taken in any order."""
        others = [axis for number, axis in enumerate(axes) if number not in self.axes]
        kept = _coalesced(sorted(others, key=lambda axis: -abs(axis.stride)), len(others))
        return kept, _coalesced([axes[number] for number in self.axes], max(len(self.axes), 1))

    def _tiling(
        self, kept: list[Axis], folded: list[Axis], target: Target, held: int = 1
    ) -> Tiling:
        results, length = _count(kept), _count(folded)
        across = results > 1 and abs(kept[-1].stride) < abs(folded[-1].stride)
        shape = launch_model(target).tile_shape(results, length, across)
        if not self.folds:
            return _tile_freely(shape, results, length, held)
        if target.thread_blocks and shape.width == 1 and length >= 2 * shape.least_span:
            # These few rows pay for being split anyway, so more blocks may as well share them.
            shape = shape._replace(least_span=shape.least_span // _FINER)
        return _tile(shape, results, length)


def _count(axes: Sequence[Axis]) -> int:
    return math.prod([axis.length for axis in axes])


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


def _tile_freely(shape: TileShape, results: int, length: int, held: int) -> Tiling:
    """With nothing to fold, a split costs nothing, and short blocks fill a GPU evenly."""
    # A warp takes `held` results. If there are too few for all the warps, several share them.
    width = max(shape.width, min(AXIS_BLOCK // WARP, power_of_two(-(-results // held))))
    span = max(_STEPS_WITHOUT_FOLDS * AXIS_BLOCK // width, -(-length // _MOST_SPLITS))
    return Tiling(shape.across, width, -(-results // width) or 1, -(-length // span) or 1, span)
