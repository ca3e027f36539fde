"""Instances whose native graphs hold recordings of other libraries' work.

Kernels are pointed at new sizes by updating their nodes, but a recording is good for one shape
only. So such an instance has an executable for each value of the sizes that its recordings depend
on, which it builds when a run first needs it.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from runtime.lowlevel import Sizes, concurrency
from scheduler.execution.executable import Executable
from scheduler.execution.instance import Build, Instance, Variant
from scheduler.execution.signature import Signature
from scheduler.launching.memory import InstanceMemory
from scheduler.launching.recorders import Recorders

_REMEMBERED_NODES = 1 << 16  # in all of an instance's executables, within the two bounds below
_FEWEST_EXECUTABLES, _MOST_EXECUTABLES = 8, 256


class RecordingInstance(Instance):
    def __init__(self, memory: InstanceMemory, signature: Signature) -> None:
        super().__init__(memory, signature)
        layout, self._recorders = memory.layout, Recorders(memory.resources)
        self._recorded_sizes = list({s for each in layout.recorded for s in each.recorded_sizes})
        self._by_sizes = {self._key({}): self.executables}
        self._built, self._building = 0, concurrency.Activity()
        affordable = max(_REMEMBERED_NODES // len(layout.commands), _FEWEST_EXECUTABLES)
        self._room = min(affordable, _MOST_EXECUTABLES)

    def _key(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple([size.at(sizes) for size in self._recorded_sizes])

    def resize(self, inputs: dict[str, Any]) -> None:
        before = self.ports
        Instance.resize(self, inputs)
        if self.ports is not before and self._recorded_sizes:
            self._switch()

    def _switch(self) -> None:
        """Offer the executables for the current sizes.

        A cancelled caller leaves its build running, which uses the recordings' memory. Until that
        ends none is offered, so the next caller asks for a `build` too, and waits there.
        """
        known = self._by_sizes if self._building.is_idle() else {}
        self.executables = known.get(self._key(self.ports.sizes), {})
        self.replayable_for = self.up_to_date_for = None

    async def build(self, variant: Variant, build: Build) -> None:
        await self._building.ended.until(self._building.is_idle)
        self._switch()
        if variant not in self.executables:
            work = self._building.counted(partial(self._record, variant, build, self.ports.sizes))
            self.executables, self.current = {}, None
            await self.memory.resources.engine.offload(work).result()
            self._switch()

    def build_now(self, variant: Variant, build: Build) -> None:
        self._record(variant, build, self.ports.sizes)

    def _record(self, variant: Variant, build: Build, sizes: Sizes) -> None:
        if self._built >= self._room:
            self._drop_executables()
        self._built += 1  # even one that fails may leave recordings behind
        executable: Executable = build(self.memory, self._recorders, sizes)
        self._by_sizes.setdefault(self._key(sizes), {})[variant] = executable
        layout = self.memory.layout
        layout.library_bytes = max(layout.library_bytes, self._recorders.nbytes())

    def _drop_executables(self) -> None:
        """All go at once, since a recorder cannot forget just one recording."""
        while self._by_sizes:
            self._release(self._by_sizes.popitem()[1])
        self._recorders.forget()
        self._built = 0

    def close(self) -> None:
        self._building.ended.block(self._building.is_idle)
        self._drop_executables()
        self._recorders.close()
        super().close()
