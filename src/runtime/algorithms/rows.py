"""What the algorithms' commands share. A row is a line of elements along a buffer's last axis."""

from __future__ import annotations

import itertools
import math
import struct
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from runtime.algorithms.program import (
    BLOCK,
    Parameter,
    RowProgram,
    Tiling,
    tiling_words,
    view_words,
)
from runtime.backends.interface import Target
from runtime.kernels.kernel import check_writable
from runtime.kernels.kernel_command import first_element
from runtime.language.codegen.launch import launch_model
from runtime.model.buffer import Buffer
from runtime.model.command import COUNTER_BYTES, Bound, LaunchCommand, RowAxis
from runtime.model.found import refuse_found
from runtime.model.size import Size, Sizes, elements, resolve
from runtime.model.storage import Layout, Shape, Storage

Temporary: TypeAlias = Callable[[Shape, np.dtype[Any]], Buffer]
Buffers: TypeAlias = Mapping[str, Buffer | None]

ITEMS = 8
"""The elements that a GPU's thread holds at a time. See rows_gpu.hpp."""
SHORT_ROW = 2 * BLOCK * ITEMS
"""One block gets through this many elements sooner than two that must combine their results."""
MOST_UNITS = COUNTER_BYTES // 4
"""Rows are split only while that leaves no more units of work than this, a counter for each."""
_BLOCKS_PER_PROCESSOR = 8
_HOST_UNITS = 64
_HOST_SPAN = 1 << 15  # elements; fewer are not worth handing to another thread


class RowCommand(LaunchCommand):
    """One launch over the rows of `reads["source"]`. It writes all of each of its `writes`.

    The exception is a table of partial results, whose size suits any device and sizes. The next
    launch reads only the part that this one wrote, so a table too counts as overwritten.
    """

    opaque, guardable = False, True
    launch: ClassVar[str]
    headers: ClassVar[tuple[str, ...]]
    operations: ClassVar[float]
    """For each element of the source."""

    def __init__(
        self,
        name: str,
        reads: Buffers,
        writes: Buffers,
        declarations: Sequence[str] = (),
        **numbers: int,
    ) -> None:
        """The buffers, the C++ `declarations` and the `numbers` are the members of its `Work`."""
        self.name = name
        self.reads = tuple(each for each in reads.values() if each is not None)
        self.writes = tuple(each for each in writes.values() if each is not None)
        self.overwrites = tuple(each for each in self.writes if each.exact)
        self.source, self._numbers = self.reads[0], tuple(numbers.values())
        buffers = {**reads, **writes}
        parameters = tuple(Parameter.of(key, each, key in writes) for key, each in buffers.items())
        place = f"using Place = u{8 * place_dtype(self.source).itemsize};"
        self.program = RowProgram(
            self.launch, self.headers, parameters, tuple(numbers), (place, *declarations)
        )

    @abstractmethod
    def tiling(self, target: Target, source: Layout) -> Tiling:
        """Raises ValueError if it cannot run on a source of this shape."""

    def cost(self, sizes: Sizes) -> float:
        return self.operations * elements(self.source.shape, sizes)

    def keeps_rows_apart(self, size: Size, axis_of: RowAxis) -> bool:
        return axis_of(self.source) != self.source.ndim - 1

    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        source = self.source.layout(sizes)
        tiling = self.tiling(target, source)
        words = tiling_words(source.shape, tiling)
        for buffer in self.reads + self.writes:
            words += view_words(first_element(buffer, address, sizes), buffer.layout(sizes))
        words += self._numbers
        grid, block = launch_model(target).for_tiles(tiling.tiles, tiling.splits)
        return Bound(grid, block, struct.pack(f"<{len(words)}q", *words))


def cut(target: Target, source: Layout, width: int, step: int, most_splits: int) -> Tiling:
    """Tiles of `width` rows, split into multiples of `step` until the device has enough to do."""
    *leading, length = source.shape
    tiles = -(-math.prod(leading) // width) or 1
    if target.thread_blocks:
        wanted = min(_BLOCKS_PER_PROCESSOR * target.processors, MOST_UNITS) // tiles
    else:
        wanted = min(_HOST_UNITS // tiles, length // _HOST_SPAN)
    span = -(-length // max(min(wanted, most_splits), 1)) or 1
    span += -span % step
    return Tiling(width, tiles, -(-length // span) or 1, span)


def cut_long_rows(target: Target, source: Layout) -> Tiling:
    """For a launch in which a GPU's block works on one row at a time."""
    width = 1 if target.thread_blocks else host_width(source)
    return cut(target, source, width, BLOCK * ITEMS, -(-source.shape[-1] // SHORT_ROW))


def most_long_units(source: Buffer) -> int:
    """A bound on the rows times the splits from `cut_long_rows`, for any device and sizes."""
    rows, splits = elements(source.shape[:-1]), -(-longest(source) // SHORT_ROW) or 1
    return min(rows * splits, max(rows, MOST_UNITS))


def host_width(source: Layout) -> int:
    """The rows that make one chunk of work on the host."""
    return max(_HOST_SPAN // (source.shape[-1] or 1), 1)


def longest(buffer: Buffer) -> int:
    """The most elements that a row can have."""
    return resolve(buffer.shape[-1])


def place_dtype(source: Buffer) -> np.dtype[np.unsignedinteger]:
    """It holds the indices along a row, and its greatest value is not one of them."""
    return np.dtype(np.uint32 if longest(source) < 1 << 32 else np.uint64)


def check_buffers(
    name: str, sources: Sequence[Buffer | None], results: Sequence[Buffer | None], shape: Shape
) -> None:
    """The first source must have rows, and the results this shape and memory of their own."""
    read, written = ([each for each in side if each is not None] for side in (sources, results))
    refuse_found(name, *read, *written)
    if not read[0].ndim:
        raise ValueError(f"{name} works along an axis, and {read[0]!r} has none")
    for result in written:
        if result.shape != shape:
            raise ValueError(f"{name} of {read[0]!r} has shape {shape}, which {result!r} has not")
    check_writable(name, written)
    for first, second in (*itertools.product(read, written), *itertools.combinations(written, 2)):
        if first.overlaps(second):
            raise ValueError(f"{name}: {first!r} and {second!r} overlap")
