"""The kinds of storage that a graph declares. They get memory when a plan runs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from numpy.typing import NDArray

from runtime import Buffer, RunCommand, Size
from runtime.lowlevel import Storage, Target, found_rows


class Input(Storage):
    """Given by each run's caller."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for dim in self.shape:
            if isinstance(dim, Size):
                dim.require_known(self.name)


class State(Input):
    """An Array that each run's caller gives, and that the run updates in place."""


def writes_array(command: RunCommand) -> bool:
    """Whether it changes an Array: one of the graph's own, or a state."""
    return any(b.storage.resident or isinstance(b.storage, State) for b in command.writes)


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

    def __init__(
        self, name: str, buffer: Buffer, on_device: bool, length: Buffer | None = None
    ) -> None:
        """`length` is a copy of the first axis's found length, to read in place of its own."""
        self.name = name
        self.buffer = buffer
        self.on_device = on_device
        rows = found_rows(f"output {name!r}", buffer)
        self.length = rows.length if rows and length is None else length
        """How many rows it has, if that is found on the device."""
        self.reads = (buffer,) if self.length is None else (buffer, self.length)

    def pinned_room(self, target: Target) -> int | None:
        """The bytes for all the sizes at which it is small enough to go through pinned memory.
        None if it never does."""
        storage, limit = self.buffer.storage, target.copied_result_bytes
        never = self.on_device or (not self.variables and storage.nbytes() > limit)
        return None if never else storage.room(limit)

    @property
    def caption(self) -> str:  # type: ignore[override]
        return f"{self.kind} {self.buffer.dtype}{list(self.buffer.shape)}"

    def cost(self, sizes: object) -> float:
        return 0
