"""The kinds of storage that a graph declares. They get memory when a plan runs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from numpy.typing import NDArray

from runtime import Buffer, RunCommand
from runtime.lowlevel import Storage


class Input(Storage):
    """Given by each run's caller."""


class Temporary(Storage):
    """Zero at the start of every run, and of every pass of its `loops`."""

    loops: tuple[str, ...] = ()
    """The keys of the loops in whose bodies it was made."""
    original: Buffer | None = None
    """The buffer of which it is a task's private copy."""


def made_in(storage: Storage, loop: Hashable) -> bool:
    """Whether it is a temporary that each pass of this loop starts at zero."""
    return isinstance(storage, Temporary) and loop in storage.loops


class Constant(Storage):
    """Uploaded once, when a plan is compiled."""

    values: NDArray[Any]


class Ready(RunCommand):
    """The point at which an output has its final values. It does no work."""

    kind, opaque = "output", False
    essential = awaited = True

    def __init__(self, name: str, buffer: Buffer, on_device: bool) -> None:
        self.name = name
        self.buffer = buffer
        self.on_device = on_device
        self.reads = (buffer,)

    @property
    def caption(self) -> str:  # type: ignore[override]
        return f"{self.kind} {self.buffer.dtype}{list(self.buffer.shape)}"

    def cost(self, sizes: object) -> float:
        return 0
