"""Loops and conditions: commands that nest a DAG under a flag."""

from __future__ import annotations

from typing import Any

import numpy as np

from runtime import Buffer, LaunchCommand, RunCommand, Size, Storage, kernel, steer
from scheduler.dag import Dag, Nested
from scheduler.storage import Temporary

UNBOUNDED = 2**63 - 1


def _another_pass(first: Any, flag: Any, limit: Any, stop: Any, count: Any, exhausted: Any) -> Any:
    done = 0 if first else count[()] + 1
    wanted = flag != 0 and stop == 0
    count[()] = done
    exhausted[()] = wanted and done >= limit
    return wanted and done < limit


@kernel
def test_for_host(
    i: Any, first: Any, flag: Any, limit: Any, stop: Any, count: Any, exhausted: Any, go: Any
) -> None:
    go[()] = _another_pass(first, flag, limit, stop, count, exhausted)


@kernel
def test_for_device(
    i: Any, first: Any, flag: Any, limit: Any, stop: Any, count: Any, exhausted: Any, handle: Any
) -> None:
    steer(handle, _another_pass(first, flag, limit, stop, count, exhausted))


class Loop:
    """What `with g.loop(...) as loop` gives."""

    def __init__(self, key: str, flag: Buffer, limit: int | Size | Buffer, repeat: bool) -> None:
        self.key = key
        """The node that stands for the whole loop."""
        self.iterations = Buffer(Temporary((), np.dtype(np.int64), f"{key}.iterations"))
        """The passes that have been completed."""
        self.exhausted = Buffer(Temporary((), np.dtype(np.bool_), f"{key}.exhausted"))
        """Whether it stopped at `max_iterations` with the flag still set."""
        self.flag, self.limit, self.repeat = flag, limit, repeat
        self.go = Storage((), np.dtype(np.bool_), f"{key}.go")
        """In host-visible memory: whether to make another pass."""
        self.stop = Storage((), np.dtype(np.uint64), f"{key}.stop")
        """Set once a command that the loop holds or follows has failed."""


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
        state = (
            self.first,
            loop.flag,
            loop.limit,
            Buffer(loop.stop),
            loop.iterations,
            loop.exhausted,
        )
        if handle is None:
            return test_for_host.command(1, *state, Buffer(loop.go))
        return test_for_device.command(1, *state, np.uint64(handle))


class Block(Nested):
    """A loop with its body. The first test is implied; a repeating body holds the later ones."""

    def __init__(self, loop: Loop, body: Dag) -> None:
        self.name = "loop" if loop.repeat else "when"
        self.loop, self.body, self.test = loop, body, Test(loop, first=True)
        commands = [self.test, *(node.command for node in body if node.command is not None)]
        self.reads = tuple(dict.fromkeys(b for command in commands for b in command.reads))
        self.writes = tuple(dict.fromkeys(b for command in commands for b in command.writes))
        self.opaque = any(each.opaque and not isinstance(each, Test) for each in commands)
        self.may_fail = any(command.may_fail for command in commands)

    @property
    def variables(self) -> frozenset[Size]:
        inner = (node.command.variables for node in self.body if node.command is not None)
        return self.test.variables.union(*inner)

    def with_body(self, body: Dag) -> Block:
        return Block(self.loop, body)
