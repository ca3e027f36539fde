"""The one place that decides which accesses conflict. It knows no device and no graph."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Generic, TypeAlias, TypeVar

from runtime.model.buffer import Buffer, Storage

Token = TypeVar("Token")
Value = TypeVar("Value")
Box: TypeAlias = tuple[range, ...]
"""A region of a storage: the indices that it takes along each axis."""

_FEW = 8  # up to this many regions of one storage, a scan beats an index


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


def _range_holds(outer: range, inner: range) -> bool:
    return all(index in outer for index in (*inner[:2], *inner[-1:]))


def box_holds(outer: Box, inner: Box) -> bool:
    return outer == inner or all(map(_range_holds, outer, inner))


def overlap(first: Buffer, second: Buffer) -> bool:
    """Whether two buffers may share an element."""
    return first.storage is second.storage and boxes_meet(first.bounds, second.bounds)


def covers(outer: Buffer, inner: Buffer) -> bool:
    """Whether every element of `inner` is in `outer`, at every size."""
    if outer.storage is not inner.storage:
        return False
    return all(
        span == other or (_range_holds(span, bound) if isinstance(span, range) else not span.keys)
        for span, other, bound in zip(outer.spans, inner.spans, inner.bounds, strict=True)
    )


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
        return tiled or any(box_holds(each, box) for each in near)


class History(Generic[Token]):
    """Who last wrote each region of one storage, and who has read it since."""

    __slots__ = ("_readers", "_writers")

    def __init__(self) -> None:
        self._writers: Regions[Token] = Regions()
        self._readers: Regions[dict[Token, None]] = Regions()

    def read(self, buffer: Buffer, token: Token) -> list[Token]:
        """Note a read, and return the writers that it must follow."""
        box = buffer.bounds
        if not all(box):
            return []
        if box not in self._readers.values:
            self._readers.add(box, {})
        self._readers.values[box][token] = None
        return [self._writers.values[other] for other in self._writers.meeting(box)]

    def write(self, buffer: Buffer, token: Token) -> list[Token]:
        """Note a write, and return the readers and writers that it must follow."""
        box = buffer.bounds
        if not all(box):
            return []
        earlier: list[Token] = []
        # What this write holds is forgotten: whoever meets it there will follow this write.
        for other in self._writers.meeting(box):
            earlier.append(self._writers.values[other])
            if other != box and box_holds(box, other):
                self._writers.remove(other)
        for other in self._readers.meeting(box):
            earlier += self._readers.values[other]
            if box_holds(box, other):
                self._readers.remove(other)
        self._writers.add(box, token)
        return earlier


class HazardTracker(Generic[Token]):
    """Derives read-after-write, write-after-read and write-after-write order from accesses."""

    def __init__(self) -> None:
        self._histories: dict[Storage, History[Token]] = {}

    def access(
        self, token: Token, reads: Iterable[Buffer], writes: Iterable[Buffer]
    ) -> dict[Token, Buffer]:
        """Note the accesses of `token`; return what it must follow, each with a buffer at stake."""
        earlier: dict[Token, Buffer] = {}
        for note, buffers in ((History.read, reads), (History.write, writes)):
            for buffer in buffers:
                history = self._histories.get(buffer.storage)
                if history is None:
                    history = self._histories[buffer.storage] = History()
                for other in note(history, buffer, token):
                    earlier[other] = buffer
        earlier.pop(token, None)
        return earlier
