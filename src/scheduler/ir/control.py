"""Loops and conditions: commands that nest a DAG under a flag."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from runtime import Buffer, RunCommand, Size, kernel
from runtime.lowlevel import KernelCommand, Storage, Target, steer
from scheduler.ir.dag import Dag, Nested, without
from scheduler.ir.storage import Temporary, made_in

UNBOUNDED = 2**63 - 1
MAX_UNROLLED = 8
"""The most passes of a loop in one body of a native graph."""
_PASSES_BETWEEN_BRAKE_CHECKS = 16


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
    gates: Any,
    answer: Any,
) -> None:
    """Count a pass and decide on the next. `answer` is `Loop.go`, or a conditional's handle."""
    done = 0 if first else count[()] + 1
    wanted = flag != 0 and stop == 0
    go = wanted and done < limit
    count[()] = done + (go and not repeat)
    exhausted[()] = wanted and done >= limit
    # The brake is in pinned memory, which is slow to read from a GPU, so most passes skip it.
    braked = go and done % _PASSES_BETWEEN_BRAKE_CHECKS == 0 and brake[0] != 0
    again = go and not braked
    if answer.ndim:
        answer[0] = again
    elif first or not again:  # a condition keeps its value
        steer(answer, again)
    if first or not again:
        gates[0] = done % 2 == 1
        # The pass that is ending keeps its gate open, since some of it may be yet to run.
        ending = (done - 1) % len(gates)
        for k in range(1, len(gates)):
            gates[k] = k <= ending
    if braked or stop != 0:
        # Out of range on purpose: that is how a kernel fails, and stops what depends on it.
        brake[1] = 1


class Loop:
    """What `with g.loop(...) as loop` gives."""

    def __init__(
        self, key: str, flag: Buffer | bool, limit: int | Size | Buffer, repeat: bool
    ) -> None:
        if isinstance(limit, Size):
            limit.require_known("max_iterations")
        self.key = key
        """The node that stands for the whole loop."""
        self.iterations = Buffer(Temporary((), np.dtype(np.int64), f"{key}.iterations"))
        """The passes that have been completed. For a condition: 1 if its body runs."""
        self.exhausted = Buffer(Temporary((), np.dtype(np.bool_), f"{key}.exhausted"))
        """Whether it stopped at `max_iterations` with the flag still set."""
        self.flag, self.limit, self.repeat = flag, limit, repeat
        self.go = Storage((1,), np.dtype(np.bool_), f"{key}.go")
        """In host-visible memory: whether to make another pass."""
        self.gates = Storage((MAX_UNROLLED,), np.dtype(np.bool_), f"{key}.gates")
        """For a body of several passes. Each but the first runs only if its gate is true. Gate 0
        is a `Handover`'s: it opens if the loop has ended after an odd number of passes."""
        self.stop = Storage((), np.dtype(np.uint64), f"{key}.stop")
        """Set on the device once a command in the loop, or before it, has failed."""
        self.brake = Storage((1,), np.dtype(np.uint8), f"{key}.brake")
        """In host-visible memory: the host sets it to cancel the loop, whose test then fails."""


class LoopTest(RunCommand):
    """Decides whether a loop makes its first pass, or another."""

    name, kind, opaque = "test", "test", False
    essential = can_halt = True

    def __init__(self, loop: Loop, first: bool, unrolled: int = 1) -> None:
        self.loop, self.first, self.unrolled = loop, first, unrolled
        flag = loop.flag if isinstance(loop.flag, bool) else loop.flag.storage.name
        self.caption = f"{'while' if loop.repeat else 'if'} {flag}"
        given = tuple(each for each in (loop.flag, loop.limit) if isinstance(each, Buffer))
        self.reads = given if first else (*given, loop.iterations)
        self.writes = self.overwrites = (loop.iterations, loop.exhausted)

    @property
    def variables(self) -> frozenset[Size]:
        return self.as_launch().variables

    def as_launch(self, condition: int | None = None) -> KernelCommand:
        """With no `condition` to set, the kernel writes its answer to `loop.go` for the host."""
        loop = self.loop
        given = self.first, loop.repeat, loop.flag, loop.limit
        control = Buffer(loop.stop), Buffer(loop.brake), loop.iterations, loop.exhausted
        answer = Buffer(loop.go) if condition is None else np.uint64(condition)
        return loop_test.command(1, *given, *control, Buffer(loop.gates)[: self.unrolled], answer)


class Handover(NamedTuple):
    """The node that ends a pass by copying its results to where the next pass reads them.

    A replay leaves it out, and has every second pass use each target in place of its source, and
    the other way about. If the last pass is not one of those, the node runs once, after the loop.
    """

    key: Hashable
    exchanged: Mapping[Storage, Storage]
    """Each source's target, and each target's source."""


class Conditional(Nested):
    """A loop or a condition, with its body. A loop's body ends with the test for the next pass."""

    kind, can_halt = "test", True
    entry: LoopTest

    def __init__(
        self, loop: Loop, body: Dag, entry: LoopTest | None = None, handover: Handover | None = None
    ) -> None:
        self.name = "loop" if loop.repeat else "when"
        self.loop, self.body, self.entry = loop, body, entry or LoopTest(loop, first=True)
        self.handover = handover
        self.unrolled = self.entry.unrolled
        """How many passes the body of a native graph holds."""
        self.caption = self.entry.caption
        self._commands = commands = [self.entry, *(node.command for node in body if node.command)]
        self.reads = tuple(dict.fromkeys(b for command in commands for b in command.reads))
        writes = tuple(dict.fromkeys(b for command in commands for b in command.writes))
        # A pass may zero all of a temporary of its own, whichever part of it the body uses.
        own = {b.storage: None for b in self.reads + writes if made_in(b.storage, loop.key)}
        self.writes = (*writes, *map(Buffer, own))
        self.opaque = any(command.opaque for command in commands)
        # A body that cannot run at a run's sizes is an error only if the loop enters it.
        self.may_fail = any(command.variables or command.may_fail for command in commands)

    @property
    def variables(self) -> frozenset[Size]:
        return frozenset().union(*(command.variables for command in self._commands))

    @property
    def counts_passes(self) -> bool:
        """Whether it repeats, and only its tests write `iterations`. Gates rely on that count."""
        others = [each for each in self._commands if not isinstance(each, LoopTest)]
        written = {buffer.storage for each in others for buffer in each.writes}
        return self.loop.repeat and self.loop.iterations.storage not in written

    def needs_host(self, target: Target, replay: bool) -> bool:
        native = replay and target.graph_loops
        return not native or any(command.needs_host(target, replay) for command in self._commands)

    def with_body(self, body: Dag) -> Conditional:
        return Conditional(self.loop, body, self.entry, self.handover)

    def replayed_pass(self) -> Dag:
        """The work of one pass in a native graph."""
        skipped = self.handover
        return without(self.body, lambda node: node.key == skipped.key) if skipped else self.body
