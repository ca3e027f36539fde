"""What commands that wrap other people's code share: arguments that declare their own access."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runtime.model.buffer import Buffer
from runtime.model.command import RunCommand
from runtime.model.size import Size, variables


@dataclass(frozen=True)
class Access:
    buffer: Buffer
    reads: bool
    writes: bool

    def __post_init__(self) -> None:
        if not isinstance(self.buffer, Buffer):
            raise TypeError(f"read() and write() take a buffer, not a {type(self.buffer).__name__}")


def read(buffer: Buffer) -> Access:
    """Promise that an opaque command only reads this argument."""
    return Access(buffer, reads=True, writes=False)


def write(buffer: Buffer) -> Access:
    """Promise that an opaque command overwrites all of this argument, and does not read it."""
    return Access(buffer, reads=False, writes=True)


class OpaqueCommand(RunCommand):
    def __init__(self, name: str, args: Sequence[object]) -> None:
        self.name = name
        self.args = tuple(Access(a, True, True) if isinstance(a, Buffer) else a for a in args)
        self.accesses = [each for each in self.args if isinstance(each, Access)]
        self.reads = tuple(each.buffer for each in self.accesses if each.reads)
        self.writes = tuple(each.buffer for each in self.accesses if each.writes)
        self.overwrites = tuple(each.buffer for each in self.accesses if not each.reads)
        for buffer in self.writes:
            if buffer.storage.readonly:
                raise ValueError(
                    f"{name} may write {buffer!r}, but inputs and constants are read-only; "
                    "pass it as read(...) if it is only read"
                )

    @property
    def variables(self) -> frozenset[Size]:
        return super().variables | variables(self.args)


def refuse_host_array(name: str, argument: object) -> None:
    if isinstance(argument, np.ndarray):
        raise TypeError(
            f"{name} was given a NumPy array; make a buffer of it with "
            "`await runner.array(x)`, `g.input` or `g.constant`"
        )
