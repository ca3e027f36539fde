"""Regions of a storage: whether they meet, and how to find those that do."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import Generic, TypeAlias, TypeVar

Value = TypeVar("Value")
Box: TypeAlias = tuple[range, ...]
"""A region of a storage: the indices that it takes along each axis."""

_FEW = 8  # up to this many regions of one storage, a scan beats an index
_MAX_COMPARISONS = 10_000


def _ranges_meet(first: range, second: range) -> bool:
    if not first or not second:
        return False
    if first.step < 0:
        first = first[::-1]
    if second.step < 0:
        second = second[::-1]
    low, high = max(first.start, second.start), min(first[-1], second[-1])
    common = math.gcd(first.step, second.step)
    if low > high or (second.start - first.start) % common:
        return False
    # The Chinese remainder theorem gives one shared value; the rest follow at the period.
    modulus = second.step // common
    steps = (second.start - first.start) // common * pow(first.step // common, -1, modulus)
    return low + (first.start + steps * first.step - low) % (first.step * modulus) <= high


def boxes_meet(first: Box, second: Box) -> bool:
    return all(first) if first == second else all(map(_ranges_meet, first, second))


def range_holds(outer: range, inner: range) -> bool:
    return all(index in outer for index in (*inner[:2], *inner[-1:]))


def box_holds(outer: Box, inner: Box) -> bool:
    return outer == inner or all(map(range_holds, outer, inner))


class Regions(Generic[Value]):
    """A map from regions of one storage to values, searched by overlap.

    A region is filed under its narrowest axis, in a grid whose cells are about as wide as it is.
    Thousands of rows or columns of one buffer then cost a constant each.
    """

    __slots__ = ("_grids", "values")

    def __init__(self) -> None:
        self.values: dict[Box, Value] = {}
        self._grids: dict[tuple[int, int], dict[int, dict[Box, None]]] | None = None

    def add(self, box: Box, value: Value) -> None:
        self.values[box] = value
        if self._grids is not None:
            self._cell(box)[box] = None
        elif len(self.values) > _FEW:
            self._grids = {}
            for each in self.values:
                self._cell(each)[each] = None

    def remove(self, box: Box) -> None:
        del self.values[box]
        if self._grids is not None:
            del self._cell(box)[box]

    def meeting(self, box: Box) -> list[Box]:
        near = self.values if self._grids is None else self._near(box)
        return [other for other in near if boxes_meet(box, other)]

    def _cell(self, box: Box) -> dict[Box, None]:
        assert self._grids is not None
        ends = [sorted((span[0], span[-1])) for span in box]
        axis = min(range(len(box)), key=lambda a: (ends[a][1] - ends[a][0] + 1) / (ends[a][1] + 1))
        low, high = ends[axis]
        scale = (high - low).bit_length()
        return self._grids.setdefault((axis, scale), {}).setdefault(low >> scale, {})

    def _near(self, box: Box) -> Iterator[Box]:
        assert self._grids is not None
        for (axis, scale), cells in self._grids.items():
            low, high = sorted((box[axis][0], box[axis][-1]))
            reach = range((low >> scale) - 1, (high >> scale) + 1)
            for index in reach if len(reach) < len(cells) else list(cells):
                if index in reach and index in cells:
                    yield from cells[index]
                    if not cells[index]:
                        del cells[index]


class Coverage:
    """The part of one storage that some boxes cover. It may underestimate that."""

    def __init__(self) -> None:
        self._regions: Regions[bool] = Regions()  # whether each overlaps no earlier one

    def __bool__(self) -> bool:
        return bool(self._regions.values)

    def add(self, box: Box) -> None:
        if all(box) and box not in self._regions.values:
            self._regions.add(box, not self._regions.meeting(box))

    def holds(self, box: Box) -> bool:
        near = self._regions.meeting(box) if all(box) else []
        pieces = [each for each in near if self._regions.values[each] and box_holds(box, each)]
        tiled = sum(math.prod(map(len, each)) for each in pieces) == math.prod(map(len, box))
        return tiled or any(box_holds(each, box) for each in near) or _cover(near, box)


def _cover(boxes: list[Box], box: Box) -> bool:
    """Cut `box` at the ends of a few others, and see whether one of them holds each piece."""
    cuts = []
    for axis, span in enumerate(box):
        span = span if span.step > 0 else span[::-1]
        extremes = [sorted((each[axis][0], each[axis][-1])) for each in boxes]
        ends = [end for low, high in extremes for end in (low, high + 1)]
        places = sorted({0, len(span), *(bisect_left(span, end) for end in ends)})
        cuts.append([span[start:stop] for start, stop in itertools.pairwise(places)])
    if math.prod(map(len, cuts)) * len(boxes) > _MAX_COMPARISONS:
        return False
    return all(any(box_holds(each, piece) for each in boxes) for piece in itertools.product(*cuts))
