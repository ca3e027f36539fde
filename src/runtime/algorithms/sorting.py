"""Stable sorts. A short row is sorted in one launch, and a long one by its keys' bytes.

The radix sort takes the least significant byte first, with two launches for each: one counts the
byte's values in each span of a row, and the other moves the elements to where the counts put them.
"""

from __future__ import annotations

import numpy as np

from runtime.algorithms.program import BLOCK, Tiling
from runtime.algorithms.rows import (
    Buffers,
    RowCommand,
    Temporary,
    check_buffers,
    cut,
    cut_long_rows,
    host_width,
    longest,
    most_long_units,
    place_dtype,
)
from runtime.backends.interface import Target
from runtime.language.codegen.emit import stored_type
from runtime.language.codegen.launch.geometry import power_of_two
from runtime.language.types import type_of
from runtime.model.buffer import Buffer
from runtime.model.command import COUNTER_BYTES, LaunchCommand
from runtime.model.storage import Layout, Shape

_SHORT_ROW = 4096  # `SHORT_SORT` in keys.hpp
_DIGITS = 256


class OrderCommand(RowCommand):
    """A launch that helps to find the first `least` or more elements of each row in some order."""

    def __init__(
        self, name: str, reads: Buffers, writes: Buffers, least: int | None, **numbers: int
    ) -> None:
        """`least` is top-k's k, whose order is descending. It is None for an ascending sort."""
        order = f"static constexpr bool DESCENDING = {str(least is not None).lower()};"
        source = reads["source"]
        assert source is not None
        element = f"using Element = {stored_type(type_of(source.dtype))};"
        super().__init__(name, reads, writes, [element, order], **numbers)
        self.least = least or 0
        self._check_length(longest(self.source))

    def tiling(self, target: Target, source: Layout) -> Tiling:
        self._check_length(source.shape[-1])
        return self._cut(target, source)

    def _cut(self, target: Target, source: Layout) -> Tiling:
        return cut_long_rows(target, source)

    def _check_length(self, length: int) -> None:
        if length < self.least:
            raise ValueError(
                f"top_k needs at least k = {self.least} values along the last axis, "
                f"and {self.source!r} has {length}"
            )


class _SortShortRows(OrderCommand):
    launch, headers, operations = "sort_short_rows", ("keys", "short_sort_{side}"), 50.0

    def _cut(self, target: Target, source: Layout) -> Tiling:
        padded = power_of_two(source.shape[-1])
        # A block has a pair of elements for each thread, or more.
        width = max(2 * BLOCK // padded, 1) if target.thread_blocks else host_width(source) // 8
        return cut(target, source, width, padded, 1)


class _CountDigits(OrderCommand):
    launch, headers, operations = "count_digits", ("keys", "radix_{side}"), 5.0

    def workspace(self, target: Target) -> int:
        return COUNTER_BYTES if target.thread_blocks else 0


class _MoveByDigit(OrderCommand):
    launch, headers, operations = "move_by_digit", ("keys", "radix_{side}"), 15.0


def sort(
    source: Buffer, values: Buffer | None, places: Buffer | None, temporary: Temporary
) -> list[LaunchCommand]:
    """As `np.sort` into `values` and `np.argsort` into `places`, with `kind="stable"`."""
    check_results("sort", source, values, places, source.shape)
    return sort_commands("argsort" if values is None else "sort", source, values, places, temporary)


def check_results(
    name: str, source: Buffer, values: Buffer | None, places: Buffer | None, shape: Shape
) -> None:
    check_buffers(name, [source], [values, places], shape)
    if source.dtype.kind == "c":
        raise TypeError(f"{name} needs values that have an order, not {source.dtype}")
    for result, dtype in (values, source.dtype), (places, np.dtype(np.int64)):
        if result is not None and result.dtype != dtype:
            raise TypeError(f"{name} of {source!r} gives {dtype}, which {result!r} does not hold")


def sort_commands(
    name: str,
    source: Buffer,
    values: Buffer | None,
    places: Buffer | None,
    temporary: Temporary,
    k: int | None = None,
) -> list[LaunchCommand]:
    """With `k`, the order is descending, and the results have only the first `k` of each row."""
    results = {"values": values, "places": places}
    if longest(source) <= _SHORT_ROW:
        return [_SortShortRows(name, {"source": source}, results, k)]

    def scratch() -> dict[str, Buffer | None]:
        indices = None if places is None else temporary(source.shape, place_dtype(source))
        return {"values": temporary(source.shape, source.dtype), "places": indices}

    passes = source.dtype.itemsize
    pair = [scratch() for _ in range(min(passes - 1, 2))]
    # Twice over, since a GPU keeps the sums of groups of spans too.
    counts = temporary((2 * most_long_units(source) * _DIGITS,), place_dtype(source))
    commands: list[LaunchCommand] = []
    before: dict[str, Buffer | None] = {"values": source, "places": None}
    for byte in range(passes):
        after = pair[byte % 2] if byte < passes - 1 else results
        keys = {"source": before["values"]}
        reads = {**keys, "origins": before["places"], "counts": counts}
        commands += (
            _CountDigits(f"{name} counts", keys, {"counts": counts}, k, shift=8 * byte),
            _MoveByDigit(name, reads, after, k, shift=8 * byte),
        )
        before = after
    return commands
