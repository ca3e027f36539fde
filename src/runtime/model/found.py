"""Where a length that is found on the device may stand, and the refusal of all other uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from runtime.model.buffer import Buffer
from runtime.model.size import Dim, FoundSize, Size
from runtime.model.storage import Storage


class _Trial(Mapping[Size, int]):
    """Sizes in which no found length is above `most`. It notes the found ones that are asked for.

    Laying out a view at these shows what the view depends on, however it was made.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self.asked: list[Size] = []

    def __getitem__(self, size: Size) -> int:
        if not size.found:
            return size.max
        self.asked.append(size)
        return min(size.max, self._most)

    def __iter__(self) -> Iterator[Size]:
        return iter(self.asked)

    def __len__(self) -> int:
        return len(self.asked)

    def __bool__(self) -> bool:
        return True


def leading_length(user: str, shape: tuple[Any, ...]) -> FoundSize | None:
    """The found length that a shape starts with, if any. One anywhere else is a TypeError."""
    first = shape[0] if shape and isinstance(shape[0], FoundSize) else None
    refuse_found(user, *shape[first is not None :])
    return first


def found_rows(user: str, buffer: Buffer) -> FoundSize | None:
    """The found length of a buffer's first axis, if it has one.

    It is a TypeError if such a length decides anything else, as it does where `x[::-1]` starts.
    """
    if buffer.fixed:
        return None
    rows, none = leading_length(user, buffer.shape), _Trial(0)
    with suppress(IndexError, ValueError):  # it picks a row that may not exist, or needs a copy
        buffer.layout(none)
        if not none.asked or all(_lies_as_at_capacity(buffer, most) for most in (1, 2)):
            return rows
    if not none.asked:
        return None
    raise TypeError(
        f"{user} cannot take this view of {buffer.storage.name}: where its elements lie depends on "
        f"{none.asked[0]}, a length that is found on the device. Index the buffer in a kernel"
    )


def _lies_as_at_capacity(buffer: Buffer, most: int) -> bool:
    (offset, shape, strides), largest = buffer.layout(_Trial(most)), buffer.layout()
    axes = zip(shape, strides, largest.strides, strict=True)
    return offset == largest.offset and all(n < 2 or have == want for n, have, want in axes)


def refuse_found(user: str, *arguments: object) -> None:
    """Raise TypeError if a size or buffer among these depends on a length found on the device.

    Whatever would take the capacity for the length must call this when it is made.
    """
    for each in arguments:
        if isinstance(size := found_rows(user, each) if isinstance(each, Buffer) else each, Size):
            size.require_known(user)


def capacity(dim: Dim) -> Dim:
    """The bound of a found length. Any other dimension is its own."""
    return dim.bound if isinstance(dim, FoundSize) else dim


def all_room(storage: Storage) -> Buffer:
    """All the rows that a storage has room for. Those beyond its found length hold junk."""
    room = Storage(tuple(map(capacity, storage.shape)), storage.dtype, storage.name)
    return Buffer(storage, Buffer(room).spans)
