"""Commands: immutable descriptions of work, which queues and graphs both take."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from runtime.backends.interface import Dim3, Target
from runtime.model.buffer import Buffer
from runtime.model.size import Size, Sizes
from runtime.model.storage import Storage

CONTEXT_WORDS = 3
CONTEXT = struct.Struct(f"<{CONTEXT_WORDS}Q")
"""The three words that follow a generated kernel's own: the addresses of its

- workspace: `RunCommand.workspace` bytes, aligned to 256, that no running launch shares. The
  first `COUNTER_BYTES` are zero before the launch and after it; the rest is junk.
- status: a 64-bit word in host-visible memory, zero before the launch. An index out of range
  stores a nonzero code there, for `RunCommand.error`.
- guard: 0, or 64-bit words in device memory: a flag, a count, and that many addresses of other
  flags. A launch whose flag is set does no work. If it is set, or the launch fails, the launch
  sets the others. Only finished launches write a flag, so all blocks see the same value.
"""

COUNTER_BYTES = 4096

RowAxis: TypeAlias = Callable[[Buffer], int | None]
"""Gives the axis along which a buffer holds the rows of a batch, or None if it holds none."""


class RunCommand:
    """One piece of work with the regions it reads and writes. Building one runs nothing.

    Passes and executors ask a command these questions in place of testing its class. The answers
    here are the cautious ones, so a new kind of command overrides only what it can promise.
    """

    name: str
    kind = "kernel"
    """A "kernel", a "task", a "test" or an "output"."""
    caption = ""
    """What they write under its name, unless it is a kernel."""
    reads: tuple[Buffer, ...] = ()
    """Buffers whose earlier contents may matter."""
    writes: tuple[Buffer, ...] = ()
    overwrites: tuple[Buffer, ...] = ()
    """The parts of `writes` in which every element is written, whatever the data and sizes."""
    opaque: bool = True
    """Whether it may do more than its reads and writes say."""
    may_fail: bool = False
    """Whether it may report an error through its status word, such as an index out of range."""
    fusable: bool = False
    """Whether it can share a launch with other kernels of its extent."""
    takes_producer: bool = False
    """Whether the kernel that writes its source may join it. If so, it is an `AxisReduction`."""
    takes_consumer: bool = False
    """Whether the kernel that reads its result may join it. If so, it is a `ShortProduct`."""
    is_plain_copy: bool = False
    """Whether it only copies one buffer to another of the same shape and dtype."""
    guardable: bool = False
    """Whether it does nothing when its guard flag is set. See `CONTEXT`."""
    awaited: bool = False
    """Whether the host waits for the work before it."""
    batching_advice: str = ""
    """What to add to the error if it does not keep rows apart."""
    captured: bool = False
    """Whether a replay records its work once, with the addresses that it had then."""
    prepared: Mapping[int, Any] = MappingProxyType({})
    """What the last queue to take it worked out, kept for that queue's next `submit`."""

    @property
    def is_task(self) -> bool:
        """Whether it calls a user's Python function."""
        return self.kind == "task"

    @property
    def is_output(self) -> bool:
        """Whether it only marks the point at which a graph's output is ready."""
        return self.kind == "output"

    @property
    def replaces(self) -> tuple[Buffer, ...]:
        """`overwrites`, and what a user's code has only promised to overwrite."""
        return self.overwrites

    @property
    def essential(self) -> bool:
        """Whether it must run even if nothing reads what it writes."""
        return self.opaque or self.may_fail

    @property
    def can_halt(self) -> bool:
        """Whether it can fail on the device, and so stop the commands that depend on it."""
        return self.may_fail

    @property
    def variables(self) -> frozenset[Size]:
        """The sizes that it depends on."""
        return frozenset().union(*(buffer.variables for buffer in self.reads + self.writes))

    def cost(self, sizes: Sizes) -> float | None:
        """A bound on its work, in simple operations. None if that depends on the data."""
        return None

    def pointwise(self, buffer: Buffer) -> bool:
        """Whether each item touches only its own element of `buffer`, and has one."""
        return False

    def keeps_rows_apart(self, size: Size, axis_of: RowAxis) -> bool:
        """False if a result for one row of a batch is seen to depend on another row, on the row's
        number or on `size`. Code that cannot be read is trusted if all that it writes has rows."""
        return all(axis_of(buffer) is not None for buffer in self.writes)

    def workspace(self, target: Target) -> int:
        """The scratch bytes that it needs at any size up to the maxima, counters included."""
        return 0

    def needs_host(self, target: Target, replay: bool) -> bool:
        """Whether Python must take part each time that it runs."""
        return False

    def as_launch(self, condition: int | None = None) -> LaunchCommand | None:
        """The one kernel launch that carries it out, if there is one.

        `condition` is the handle of the native graph's loop around it, which a loop's test sets.
        """
        return None

    def storing_elsewhere(self, old: Buffer, new: Buffer) -> RunCommand | None:
        """The command with the result of a reduction along axes moved to a place that it does not
        otherwise touch. None if it has no such result, or cannot move it there."""
        return None

    def for_target(self, target: Target) -> RunCommand:
        """The form of it that a plan should run. It touches no buffer that this one does not."""
        return self

    def with_private_reads(self, private: Callable[[Buffer, bool], Buffer]) -> RunCommand:
        """The command, with `private(buffer, untrusted)` in place of some that it only reads: those
        that its code is `untrusted` to leave alone, and those that need a fixed address."""
        return self

    def skippable(self) -> RunCommand:
        """The command, in a form that an earlier failure prevents from running, if it has one."""
        return self

    def helpers(self, target: Target) -> Sequence[Program]:
        """The kernels that it launches from the host, which must be loaded beforehand."""
        return ()

    def error(self, code: int) -> Exception | None:
        """The exception that a nonzero status stands for. None if it only passes a failure on."""
        return None

    def failed_part(self, code: int) -> int:
        """Which of the commands that were fused into it a status with an `error` comes from."""
        return 0

    def __repr__(self) -> str:
        return f"<command {self.name}>"


Start: TypeAlias = Literal["plain", "gated", "early"]
"""How a GPU's kernel starts. A "gated" one takes one more word: 0, or the address of a bool without
which it does nothing. So does an "early" one, which may also start before its predecessor has
ended, and waits for that itself."""


class Program(Hashable, Protocol):
    """C++ with one entry point. Equal programs have equal sources."""

    @property
    def entry(self) -> str: ...

    def source(self, target: Target, start: Start = "plain") -> str: ...


class Bound(NamedTuple):
    """A launch's geometry and arguments, each argument one little-endian 8-byte word."""

    grid: Dim3
    block: Dim3
    words: bytes
    shared: int = 0


class LaunchCommand(RunCommand, ABC):
    """A command that is exactly one kernel launch, even over an empty extent.

    If it is `guardable`, its kernel takes the `CONTEXT` words after those from `bind`.
    """

    program: Program

    @abstractmethod
    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        """Raises ValueError or IndexError if it cannot run at these sizes."""

    def as_launch(self, condition: int | None = None) -> LaunchCommand:
        return self
