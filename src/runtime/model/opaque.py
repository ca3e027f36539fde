"""What commands that wrap other people's code share: arguments that declare their own access."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runtime.model.buffer import Buffer
from runtime.model.command import RunCommand
from runtime.model.found import refuse_found
from runtime.model.size import Size, variables


@dataclass(frozen=True)
class Access:
    buffer: Buffer
    reads: bool
    writes: bool
    trusted: bool = False
    """Whether the command's code is known to leave alone what it says that it only reads."""

    def __post_init__(self) -> None:
        if not isinstance(self.buffer, Buffer):
            raise TypeError(f"read() and write() take a buffer, not a {type(self.buffer).__name__}")


def read(buffer: Buffer, *, copy: bool = True) -> Access:
    """Say that an opaque command only reads this argument.

    Some libraries ignore that, so a stream task is given a copy unless `copy` is False.
    """
    return Access(buffer, reads=True, writes=False, trusted=not copy)


def write(buffer: Buffer) -> Access:
    """Say that an opaque command writes this argument, and does not read it."""
    return Access(buffer, reads=False, writes=True)


class OpaqueCommand(RunCommand):
    batching_advice = ". It writes a buffer that has no rows; if it only reads it, pass read(...)"

    def __init__(self, name: str, args: Sequence[object]) -> None:
        self.name = name
        self.args = tuple(Access(a, True, True) if isinstance(a, Buffer) else a for a in args)
        self.accesses = [each for each in self.args if isinstance(each, Access)]
        self.reads = tuple(each.buffer for each in self.accesses if each.reads)
        self.writes = tuple(each.buffer for each in self.accesses if each.writes)
        given = [each.buffer if isinstance(each, Access) else each for each in self.args]
        refuse_found(f"{name}, like any task or raw kernel,", *given)
        for buffer in self.writes:
            if buffer.readonly:
                raise ValueError(
                    f"{name} may write {buffer!r}, but inputs, constants and broadcast views are "
                    "read-only; pass it as read(...) if it is only read"
                )

    @property
    def replaces(self) -> tuple[Buffer, ...]:
        return tuple(each.buffer for each in self.accesses if not each.reads and each.buffer.exact)

    @property
    def variables(self) -> frozenset[Size]:
        return super().variables | variables(self.args)


def refuse_host_array(name: str, argument: object) -> None:
    if isinstance(argument, np.ndarray):
        raise TypeError(
            f"{name} was given a NumPy array; make a buffer of it with "
            "`await runner.array(x)`, `g.input` or `g.constant`"
        )
