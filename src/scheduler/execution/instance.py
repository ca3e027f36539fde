"""Instances: a plan has a fixed number, and each serves one run at a time."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter
from typing import Any, Literal, TypeAlias

from runtime.lowlevel import Sizes, Submission
from scheduler.execution.executable import Executable
from scheduler.execution.ports import Ports
from scheduler.execution.signature import Signature
from scheduler.launching.memory import InstanceMemory
from scheduler.launching.recorders import Recorders

Variant: TypeAlias = Literal["plain", "marked", "timed"]
"""What an executable records besides its end: nothing, each output, or each node's times."""
Build: TypeAlias = Callable[[InstanceMemory, Recorders | None, Sizes], Executable]
"""Builds one variant, with its recordings, if any, at some sizes. It blocks."""

_REMEMBERED_SHAPES = 256
_shape = attrgetter("shape")


class Instance:
    """It holds all that a call needs, worked out beforehand."""

    def __init__(self, memory: InstanceMemory, signature: Signature) -> None:
        self.memory, self._signature, self._sized_inputs = memory, signature, signature.sized_inputs
        self.stream = stream = memory.stream()
        self.claims = Submission.claims_on(
            memory.layout.array_reads, memory.layout.array_writes, stream
        )
        self.statuses, self.no_errors = memory.statuses.data, memory.statuses.copy().data
        self.executables: dict[Variant, Executable] = {}
        self.current: Any = None
        """The executable of the latest run."""
        self.replayable_for: object = None
        """The `RunState` class, if any, whose runs need just one replay of `current`."""
        self.up_to_date_for: object = None
        """The same, if no address or size has changed since its launches were last updated."""
        self.dirty = True
        """Whether the next run must first reset the device's control words."""
        self.size_errors: Mapping[Hashable, Exception] = {}
        layout = memory.layout
        mirrors = any(plan.mirror is not None for plan in layout.inputs)
        self._needs_more = mirrors or layout.loops or layout.target.max_graph_updates < math.inf
        self._numbers = itertools.count()
        self._ports_by_shapes: dict[object, Ports] = {}
        self.ports = Ports(memory, signature, {}, next(self._numbers))
        self.ports.activate()

    def resize(self, inputs: dict[str, Any]) -> None:
        """Switch to the ports for the sizes that these inputs give."""
        try:
            ports = self._ports_by_shapes[tuple(map(_shape, map(inputs.get, self._sized_inputs)))]
        except (KeyError, AttributeError, TypeError):
            ports = None
        if ports is not self.ports:
            self.ports = ports = ports or self._new_ports(inputs)
            self.up_to_date_for = None
            self.memory.sizes.address = ports.number
            if ports.result_addresses:
                ports.activate()

    def _new_ports(self, inputs: dict[str, Any]) -> Ports:
        signature, known = self._signature, self._ports_by_shapes
        signature.normalise(inputs)
        shapes = tuple([inputs[name].shape for name in self._sized_inputs])
        if shapes not in known:
            ports = Ports(self.memory, signature, signature.sizes(inputs), next(self._numbers))
            if len(known) == _REMEMBERED_SHAPES:
                del known[next(iter(known))]
            known[shapes] = ports
        return known[shapes]

    async def build(self, variant: Variant, build: Build) -> None:
        """Add to `executables`, off the event loop."""
        building = self.memory.resources.engine.offload(lambda: build(self.memory, None, {}))
        self.executables[variant] = await building.result()

    def build_now(self, variant: Variant, build: Build) -> None:
        """As `build`, before it has had any run. It blocks."""
        self.executables[variant] = build(self.memory, None, {})

    def select(self, executable: Executable, kind: object) -> bool:
        """Make it `current`. Says whether this run, of this kind, needs more than one replay."""
        stepwise = self.dirty or not executable.is_one_graph
        self.current, self.up_to_date_for = executable, None
        self.replayable_for = None if stepwise else kind
        return stepwise

    def bring_up_to_date(self) -> None:
        """Point the current executable at this run's addresses and sizes."""
        self.current.launches.update(self.ports.sizes)
        if self._needs_more:
            self._prepare_copies_and_loops(self.current)

    def _prepare_copies_and_loops(self, executable: Executable) -> None:
        executable.copy_first(self.ports.copies())
        if loops := self.memory.layout.loops:
            self.size_errors = executable.launches.size_errors()
            for key, loop in loops.items():
                self.memory.set_flag(loop.brake, key in self.size_errors)
        if executable.needs_rebuild():  # then this is its last run
            for variant in [k for k, each in self.executables.items() if each is executable]:
                del self.executables[variant]
            self.replayable_for = None

    def reported_error(self) -> tuple[Hashable, Exception | None]:
        """The first error in the status words, with its node. A loop that only stopped has none."""
        for (key, command), code in zip(self.memory.layout.fallible, self.statuses, strict=True):
            if code and (error := command.error(code)):
                members = self.memory.layout.members.get(key)
                return members[command.failed_part(code)] if members else key, error
            if code and key in self.size_errors:
                return self.memory.layout.loops[key].key, copy.copy(self.size_errors[key])
        return None, None

    def mark_dirty(self) -> None:
        """Note that a run has failed or been cancelled, and so may have left anything behind."""
        self.memory.statuses[:] = 0
        if self.current:
            self.current.launches.forget()
        self.dirty, self.replayable_for, self.up_to_date_for = True, None, None

    def close(self) -> None:
        """Release its native graphs and events now. It blocks."""
        self.current = None
        self._release(self.executables)

    @staticmethod
    def _release(executables: dict[Variant, Executable]) -> None:
        while executables:
            executables.popitem()[1].parts.natives.close()
