"""Plans: graphs compiled for a runner, which any number of tasks may call at once."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Hashable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import anyio

from runtime import Runner, Size
from runtime.lowlevel import checkpoint
from scheduler.execution.admission import Admission, Statistics
from scheduler.execution.factory import ExecutableFactory, Mode
from scheduler.execution.instance import Instance
from scheduler.execution.run import MarkedRun, Run, SubmittedRun, TimedRun
from scheduler.execution.run_state import FallibleRun, RunState
from scheduler.execution.signature import Signature
from scheduler.execution.state import StateCheck
from scheduler.planning.schedule import Schedule
from scheduler.reports.drawing import draw, show_drawing
from scheduler.reports.inspection import MemoryUse, memory_use, source
from scheduler.reports.stream_map import place
from scheduler.reports.tracing import Trace
from scheduler.serving.batcher import Batcher
from scheduler.serving.mapping import Results, Source
from scheduler.serving.rows import Rows
from scheduler.serving.separation import row_inputs

if TYPE_CHECKING:
    from graphviz import Digraph

_State = TypeVar("_State", bound=RunState)


class Plan:
    """Made by `Graph.compile`. Dropping it, or closing its runner, also closes it."""

    def __init__(
        self, factory: ExecutableFactory, signature: Signature, admission: Admission
    ) -> None:
        self.runner: Runner = factory.resources.runner
        self.mode: Mode = factory.mode
        """"streams" or "replay"."""
        self._factory, self._signature, self._admission = factory, signature, admission
        self._layout = layout = factory.layout
        self._wrong_names = frozenset(signature.names).symmetric_difference
        self._sized = bool(signature.sized_inputs)
        self._called = FallibleRun if layout.fallible else RunState
        self._submitted = MarkedRun if factory.has_early_output() else SubmittedRun

    async def __call__(self, /, **inputs: object) -> dict[str, Any]:
        """Run once, and give the outputs by name."""
        run = await self._start(inputs, self._called)
        try:
            await checkpoint()
            if run.poll() and not run.slow_finish:
                return run.values
        except BaseException:
            run.cancel(cut_short=False)
            raise
        return await run.results()

    async def submit(self, /, **inputs: object) -> Run:
        """Return once a run is queued, which fixes its order. NumPy inputs may then be reused."""
        run = await self._start(inputs, self._submitted)
        if run.poll():  # the host has run it already, and a loop of these must not hog the thread
            await checkpoint()
        return Run(run)

    def batched(self, size: Size, /, max_delay: float = 0.0, **shared: object) -> Batcher:
        """A callable for one row along `size`, whose concurrent callers share runs.

        `shared` gives the inputs that do not lead with `size`. A batch that is not full is held
        open for `max_delay` seconds, and for as long as the device is busy with another.
        """
        resources, signature = self._factory.resources, self._signature
        names = row_inputs(signature.snapshot, size, resources.target)
        rows = Rows(resources, signature, self, names, shared)
        return Batcher(rows, self._admission, size.max, max_delay)

    def map(self, source: Source, depth: int = 2) -> Results:
        """Run each dict of inputs from an iterable, sync or async, with `depth` runs in flight.

        `async with plan.map(source) as results` gives an async iterator of outputs, in order.
        """
        return Results(partial(self._start, kind=SubmittedRun), self._signature, source, depth)

    async def profile(self, /, **inputs: object) -> Trace:
        """Run once through streams, with timer events around each node."""
        run = await self._start(inputs, TimedRun)
        outputs = await run.results(checkpoint)
        return Trace(self._layout.dag, self._factory.partitions["timed"], run.readings, outputs)

    async def _start(self, inputs: dict[str, Any], kind: type[_State]) -> _State:
        """Take an instance, put the inputs in place, and queue the run."""
        admission = self._admission
        try:
            instance = admission.ready.pop()
        except IndexError:
            instance = None
        if instance is None:
            instance = await self._wait_for_instance(inputs)
        run = kind(admission, instance)
        try:
            if self._wrong_names(inputs):
                raise self._signature.mismatch(inputs)
            if self._sized:
                instance.resize(inputs)
            for port in instance.ports.inputs:
                if pending := port.stage(inputs[port.name], run):
                    await self._await_in_turn(pending, instance)
            if instance.up_to_date_for is kind:  # nothing has moved since the last such run
                run.start(instance.current, admission)
                return run
            if outputs := instance.ports.outputs:
                run.values = instance.ports.blank.copy()
                for output in outputs:
                    if pending := output.place(run):
                        await self._await_in_turn(pending, instance)
            if instance.replayable_for is not kind:
                await self._select(instance, run)
            instance.bring_up_to_date()
            instance.up_to_date_for = None if outputs else instance.replayable_for
            run.start(instance.current, admission)
            if admission.turns:
                admission.end_turn(instance)
            return run
        except BaseException:
            admission.end_turn(instance)
            if run.started:
                run.poll()
            else:
                admission.give_back(instance)
            raise

    async def _await_in_turn(self, pending: Awaitable[object], instance: Instance) -> None:
        self._admission.begin_turn(instance)
        await pending
        self._admission.check_open()

    async def _select(self, instance: Instance, run: RunState) -> None:
        if not (executable := instance.executables.get(run.variant)):
            await self._await_in_turn(self._factory.build(instance, run.variant), instance)
            executable = instance.executables[run.variant]
        run.stepwise |= instance.select(executable, type(run))

    async def _wait_for_instance(self, inputs: dict[str, Any]) -> Instance:
        self._signature.normalise(inputs)  # bad inputs are refused now, not after the wait
        if self._sized:
            self._signature.sizes(inputs)
        return await self._admission.take()

    @cached_property
    def schedule(self) -> Schedule:
        """Which stream runs each command in streams mode, and the waits between them."""
        return self._factory.partitions["plain"].readable()

    @property
    def memory(self) -> MemoryUse:
        """The memory that it holds, which prints as a table."""
        return memory_use(self._layout, self._admission.capacity)

    def source(self, node: Hashable = None) -> str:
        """The C++ of every kernel, or of the one that runs this node."""
        return source(self._layout.target, self._factory.programs(), node)

    def draw(self, path: str | os.PathLike[str] | None = None) -> Digraph:
        """A picture coloured by stream, with the waits dashed. With a path, it is also saved."""
        layout = self._layout
        dag, places = place(layout.dag, self._factory.partitions["plain"])
        inputs = {each.name: each.storage for each in layout.inputs}
        inputs |= {each.name: each.storage for each in layout.states}
        return draw(dag, inputs, layout.outputs, places, path)

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        return show_drawing("Plan", len(self._layout.commands), self.draw)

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
        instances, engine = await self._admission.close(wait), self._factory.resources.engine

        def release() -> None:
            while instances:
                instances.pop().close()

        if instances and not engine.broken:
            await engine.offload(release).result()


class PlanWithEffects(Plan):
    """One that writes Arrays or calls tasks, which a cancelled caller must not set off."""

    async def _start(self, inputs: dict[str, Any], kind: type[_State]) -> _State:
        await anyio.lowlevel.checkpoint_if_cancelled()
        return await Plan._start(self, inputs, kind)


class PlanWithStates(PlanWithEffects):
    """One whose callers pass Arrays for it to update."""

    def __init__(
        self,
        factory: ExecutableFactory,
        signature: Signature,
        admission: Admission,
        check: StateCheck,
    ) -> None:
        super().__init__(factory, signature, admission)
        self._check_states = check

    async def _start(self, inputs: dict[str, Any], kind: type[_State]) -> _State:
        self._check_states(inputs)
        return await PlanWithEffects._start(self, inputs, kind)
