"""The order that accesses to buffers need. It knows no device and no graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Generic, TypeVar

from runtime.model.buffer import Buffer
from runtime.model.regions import Regions, box_holds
from runtime.model.storage import Storage

Token = TypeVar("Token")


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
