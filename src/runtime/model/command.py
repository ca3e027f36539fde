"""Commands: immutable descriptions of work, taken alike by queues and graphs."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from runtime.backends.interface import Dim3, Target
from runtime.model.buffer import Buffer, Storage
from runtime.model.size import Size, Sizes

CONTEXT = struct.Struct("<3Q")
"""The three words that follow a generated kernel's own: the addresses of its

- workspace: `LaunchCommand.workspace` bytes, aligned to 256, that no running launch shares. The
  first `COUNTER_BYTES` are zero before the launch and after it; the rest is junk.
- status: a 64-bit word in host-visible memory, zero before the launch. An index out of range
  stores a nonzero code there, for `LaunchCommand.error`.
- guard: 0, or 64-bit words in device memory: a flag, a count, and that many addresses of other
  flags. A launch whose flag is set does no work. If it is set, or the launch fails, the launch
  sets the others. Only finished launches write a flag, so all blocks see the same value.
"""

COUNTER_BYTES = 4096


class RunCommand:
    """One piece of work with the regions it reads and writes. Building one runs nothing."""

    name: str
    reads: tuple[Buffer, ...] = ()
    """Buffers whose earlier contents may matter."""
    writes: tuple[Buffer, ...] = ()
    overwrites: tuple[Buffer, ...] = ()
    """The parts of `writes` in which every element is written, whatever the data and sizes."""
    opaque: bool = True
    """Whether it may do more than its reads and writes say."""
    may_fail: bool = False
    """Whether it may report an index out of range."""
    _prepared: Any = None  # what the last queue to take it worked out

    @property
    def variables(self) -> frozenset[Size]:
        """The sizes that it depends on."""
        return frozenset().union(*(buffer.variables for buffer in self.reads + self.writes))

    def cost(self, sizes: Sizes) -> float | None:
        """A bound on its work, in simple operations. None if that depends on the data."""
        return None

    def __repr__(self) -> str:
        return f"<command {self.name}>"


class Program(Hashable, Protocol):
    """C++ with one entry point. Equal programs have equal sources."""

    @property
    def entry(self) -> str: ...

    def source(self, target: Target, chained: bool = False) -> str:
        """A `chained` kernel may start before its predecessor ends, and waits for it itself."""


class Bound(NamedTuple):
    """A launch's geometry and arguments, each argument one little-endian 8-byte word."""

    grid: Dim3
    block: Dim3
    words: bytes
    shared: int = 0


class LaunchCommand(RunCommand, ABC):
    """A command that is exactly one kernel launch, even over an empty extent.

    Unless it is opaque, its kernel takes the `CONTEXT` words after those from `bind`.
    """

    program: Program

    @abstractmethod
    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        """Raises ValueError or IndexError if it cannot run at these sizes."""

    def workspace(self, target: Target) -> int:
        """The bytes it needs at any size up to the maxima, counters included; 0 for none."""
        return 0

    def error(self, code: int) -> Exception:
        """The exception that a nonzero status stands for."""
        raise NotImplementedError
