"""Loops and conditions: commands that nest a DAG under a flag."""

from __future__ import annotations

from typing import Any

import numpy as np

from runtime import Buffer, LaunchCommand, RunCommand, Size, Storage, kernel, steer
from scheduler.ir.dag import Dag, Nested
from scheduler.ir.storage import Temporary

UNBOUNDED = 2**63 - 1
_PASSES_BETWEEN_LOOKS = 16


@kernel
def loop_test(
    i: Any,
    first: Any,
    repeat: Any,
    flag: Any,
    limit: Any,
    stop: Any,
    brake: Any,
    count: Any,
    exhausted: Any,
    answer: Any,
) -> None:
    """`answer` is a word for the host to read, or the handle of a conditional node."""
    done = 0 if first else count[()] + 1
    wanted = flag != 0 and stop == 0
    go = wanted and done < limit
    count[()] = done + (go and not repeat)
    exhausted[()] = wanted and done >= limit
    # The brake is across the bus, so most passes do not look.
    braked = go and done % _PASSES_BETWEEN_LOOKS == 0 and brake[0] != 0
    if answer.ndim:
        answer[0] = go and not braked
    else:
        steer(answer, go and not braked)
    if braked or stop != 0:
        brake[1] = 1  # out of range: that is how a kernel fails, and stops what depends on it


class Loop:
    """What `with g.loop(...) as loop` gives."""

    def __init__(
        self, key: str, flag: Buffer | bool, limit: int | Size | Buffer, repeat: bool
    ) -> None:
        self.key = key
        """The node that stands for the whole loop."""
        self.iterations = Buffer(Temporary((), np.dtype(np.int64), f"{key}.iterations"))
        """The passes that have been completed. For a condition: 1 if its body runs."""
        self.exhausted = Buffer(Temporary((), np.dtype(np.bool_), f"{key}.exhausted"))
        """Whether it stopped at `max_iterations` with the flag still set."""
        self.flag, self.limit, self.repeat = flag, limit, repeat
        self.go = Storage((1,), np.dtype(np.bool_), f"{key}.go")
        """In host-visible memory: whether to make another pass."""
        self.stop = Storage((), np.dtype(np.uint64), f"{key}.stop")
        """Set once a command that the loop holds or follows has failed."""
        self.brake = Storage((1,), np.dtype(np.uint8), f"{key}.brake")
        """In host-visible memory: set to make a test fail where it would have made a pass."""


class Test(RunCommand):
    """Decides on a loop's first pass, or on another."""

    def __init__(self, loop: Loop, first: bool) -> None:
        self.name = "test"
        self.loop, self.first = loop, first
        given = tuple(each for each in (loop.flag, loop.limit) if isinstance(each, Buffer))
        self.reads = given if first else (*given, loop.iterations)
        self.writes = self.overwrites = (loop.iterations, loop.exhausted)

    @property
    def variables(self) -> frozenset[Size]:
        return self.launchable(None).variables

    def launchable(self, handle: int | None) -> LaunchCommand:
        """The kernel that tells the device through `handle`, or with None tells the host."""
        loop = self.loop
        given = (
            self.first,
            loop.repeat,
            loop.flag,
            loop.limit,
            Buffer(loop.stop),
            Buffer(loop.brake),
        )
        answer = Buffer(loop.go) if handle is None else np.uint64(handle)
        return loop_test.command(1, *given, loop.iterations, loop.exhausted, answer)


class Conditional(Nested):
    """A loop with its body. The first test is implied; a repeating body holds the later ones."""

    def __init__(self, loop: Loop, body: Dag) -> None:
        self.name = "loop" if loop.repeat else "when"
        self.loop, self.body, self.test = loop, body, Test(loop, first=True)
        commands = [self.test, *(node.command for node in body if node.command is not None)]
        self.reads = tuple(dict.fromkeys(b for command in commands for b in command.reads))
        self.writes = tuple(dict.fromkeys(b for command in commands for b in command.writes))
        self.opaque = any(each.opaque and not isinstance(each, Test) for each in commands)
        # Whether its body can run at a run's sizes matters only if it is entered.
        sized = any(command.variables for command in commands)
        self.may_fail = sized or any(command.may_fail for command in commands)

    @property
    def variables(self) -> frozenset[Size]:
        inner = (node.command.variables for node in self.body if node.command is not None)
        return self.test.variables.union(*inner)

    def with_body(self, body: Dag) -> Conditional:
        return Conditional(self.loop, body)
