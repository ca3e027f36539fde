"""Plans: graphs compiled for a runner, which any number of tasks may call at once."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self

import anyio

from runtime import Array, Runner
from scheduler.execution.admission import Admission, Statistics
from scheduler.execution.run import Run
from scheduler.execution.signature import Signature, Value
from scheduler.planning.schedule import Schedule
from scheduler.reports.drawing import draw, show_drawing
from scheduler.reports.inspection import MemoryUse, memory_use, source
from scheduler.reports.placement import place
from scheduler.reports.tracing import Trace, read_timers

if TYPE_CHECKING:
    from graphviz import Digraph

    from scheduler.compiler import Seat, Variant, Workshop

Mode = Literal["auto", "streams", "replay"]


class Plan:
    """Made by `Graph.compile`. Dropping it, or closing its runner, also closes it."""

    def __init__(
        self, workshop: Workshop, signature: Signature, admission: Admission[Seat]
    ) -> None:
        self.runner: Runner = workshop.runner
        self.mode: Mode = workshop.mode
        """"streams" or "replay"."""
        self._workshop, self._signature, self._admission = workshop, signature, admission
        self._blueprint = blueprint = workshop.blueprint
        self._lasting = bool(blueprint.array_writes or blueprint.opaque)
        # While its caller waits, a run on the host may read the caller's own memory. After a
        # cancellation that memory may change, so nothing that lasts may depend on it.
        self._may_borrow = not (blueprint.target.separate_memory or self._lasting)

    async def __call__(self, /, **inputs: object) -> dict[str, Any]:
        """Run once, and give the outputs by name."""
        return await (await self._start(inputs, "plain", self._may_borrow))

    async def submit(self, /, **inputs: object) -> Run:
        """Return once a run is queued, which fixes its order. The inputs may then be reused."""
        return await self._start(inputs, self._workshop.for_submit, False)

    async def profile(self, /, **inputs: object) -> Trace:
        """Run once through streams, with timer events around each node."""
        spans: list[Any] = []
        outputs = await (await self._start(inputs, "timed", False, spans))
        return Trace(self._blueprint.dag, self._workshop.outlines["timed"], spans, outputs)

    @cached_property
    def schedule(self) -> Schedule:
        """Which stream runs each command in streams mode, and the waits between them."""
        return self._workshop.outlines["plain"].readable()

    @property
    def memory(self) -> MemoryUse:
        """The memory that it holds, which prints as a table."""
        return memory_use(self._blueprint, self._admission.capacity)

    def source(self, node: Hashable = None) -> str:
        """The C++ of every kernel, or of the one that runs this node."""
        workshop = self._workshop
        return source(self._blueprint, workshop.programs(workshop.outlines["plain"]), node)

    def draw(self, path: str | os.PathLike[str] | None = None) -> Digraph:
        """A picture coloured by stream, with the waits dashed. With a path, it is also saved."""
        blueprint = self._blueprint
        dag, places = place(blueprint.dag, self._workshop.outlines["plain"])
        inputs = {inlet.name: inlet.storage for inlet in blueprint.inlets}
        return draw(dag, inputs, blueprint.outputs, places, path)

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        return show_drawing("Plan", len(self._blueprint.commands), self.draw)

    def statistics(self) -> Statistics:
        """Counts of its runs. Never blocks."""
        return self._admission.statistics()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *exception: object) -> None:
        await self.aclose(wait=kind is None)

    async def aclose(self, wait: bool = True) -> None:
        """Refuse new and waiting callers, let the runs in flight end, and release the memory.

        Without `wait`, or if this is cancelled, those runs are cancelled.
        """
        seats, engine = await self._admission.close(wait), self.runner.engine
        self._workshop.constants = {}

        def release() -> None:
            while seats:
                seats.pop().close()

        if seats and not engine.broken:
            await engine.offload(release).result()

    async def _start(
        self,
        inputs: Mapping[str, object],
        variant: Variant,
        may_borrow: bool,
        spans: list[Any] | None = None,
    ) -> Run:
        admission, engine = self._admission, self.runner.engine
        if self._lasting:
            await anyio.lowlevel.checkpoint_if_cancelled()
        ticket = admission.join()
        try:
            if engine.stalls.running:
                await engine.stalls.ended()
            values, sizes = self._signature.check(self.runner, inputs)
            if not admission.may_sit(ticket):
                await admission.wait(ticket)
            seat = admission.idle.pop()
            try:
                routine = seat.routine(variant) or await self._workshop.build(seat, variant)
                if self._lasting:
                    await self._vouch_for([*self._blueprint.array_reads, *values])
                staged = await seat.instance.stage(values, sizes, may_borrow)
                admission.check_open()
                read = None if spans is None else lambda: spans.extend(read_timers(routine))
                return Run(seat.instance, routine, staged, partial(admission.report, seat), read)
            except BaseException:
                admission.idle.append(seat)
                raise
        finally:
            admission.leave(ticket)

    async def _vouch_for(self, values: list[Value]) -> None:
        """Nothing that lasts may come of the output of a run that fails, so wait if one might."""
        for array in values:
            if isinstance(array, Array) and array.storage.origin and array.storage.origin.may_fail:
                await self.runner.reserve([array])
                queue = self.runner.transient_queue()
                with queue.claiming([array], []):
                    ready = queue.record()
                await ready
