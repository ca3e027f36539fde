"""One run of a plan, from the moment it is queued."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from runtime import Array, RunQueueEvent
from runtime.lowlevel import Block, Failure, Outcome
from scheduler.execution.executable import Routine
from scheduler.execution.instance import Instance, Staged
from scheduler.ir.storage import Ready

News = Literal["queued", "completed", "failed", "abandoned", "released"]


class Run:
    """`await run` gives all the outputs, and `await run["name"]` one, as soon as it is ready.

    The run holds its instance until the device has finished. Whoever first sees that moves the
    results out and frees the instance, so nothing depends on the caller coming back.
    """

    def __init__(
        self,
        instance: Instance,
        routine: Routine,
        staged: Staged,
        report: Callable[[Run, News], None],
        on_success: Callable[[], None] | None = None,
    ) -> None:
        """Queue it.

        `report` hears "queued", and then "completed", "failed", or "abandoned" and "released". If
        it completes, `on_success` is called while the instance is still as the run left it.
        """
        blueprint, queue = instance.blueprint, instance.main
        self._failures: list[Failure] = []
        self._instance: Instance | None = instance
        self._engine, self._outputs = instance.runner.engine, blueprint.outputs
        self._reads = blueprint.array_reads
        self._staged, self._report, self._on_success = staged, report, on_success
        self._values: dict[str, Any] = {}
        self._downloads: dict[str, RunQueueEvent] = {}
        self._abandoned = False
        self._admitted: RunQueueEvent | None = None
        self._outcome = Outcome(blueprint.has_tasks or bool(blueprint.risky))
        with self._engine.lock:
            update = routine.bindings.refresh()
            if staged.inputs or staged.results or blueprint.array_reads or blueprint.array_writes:
                reads = blueprint.array_reads + staged.inputs
                with queue.claiming(reads, [*blueprint.array_writes, *staged.results.values()]):
                    if routine.bindings.marks:
                        self._admitted = queue.record()
                    routine.enqueue(update)
            else:
                routine.enqueue(update)
            self._milestones = routine.milestones.copy()
            for ready in self._outputs if staged.results else ():
                if ready.name in staged.results:
                    self._hand_over(ready, staged.results[ready.name], queue.held_back)
            report(self, "queued")  # from here on, any poll may find it finished
            queue.when_finished(self._finish)
            self.end = queue.record()
            """The event at which the device has finished with it."""

    def __del__(self) -> None:
        if self._failures and not (self._abandoned or self._engine.closing):
            if any(ready.on_device for ready in self._outputs):
                return  # the error goes with those, to whatever reads them
            self._failures[0].log_if_unraised()

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        try:
            yield from self._engine.wait([self.end]).__await__()
        except BaseException:
            self.cancel()
            raise
        if self._instance:
            self._engine.check()  # only a fault ends a wait early
        if self._failures:
            self._raise_failure()
        for download in self._downloads.values():
            yield from download.__await__()
        return {ready.name: self._values[ready.name] for ready in self._outputs}

    def __getitem__(self, name: str) -> Coroutine[Any, Any, Any]:
        """An output on the device is given at once: work that uses it is ordered after this run."""
        for ready in self._outputs:
            if ready.name == name:
                return self._output(ready)
        raise KeyError(f"no output {name!r}; this plan has {[each.name for each in self._outputs]}")

    @property
    def done(self) -> bool:
        """Whether the device has finished with it. Never blocks."""
        return self.end.done

    def cancel(self) -> None:
        """Drop the steps that are not yet issued. Nothing rolls back."""
        with self._engine.lock:
            if self._instance and not self._abandoned:
                self._abandoned = True
                self._instance.halt(RuntimeError("the run was cancelled before all of it had run"))
                self._report(self, "abandoned")

    async def _output(self, ready: Ready) -> Any:
        name = ready.name
        if not ready.on_device:
            await self._engine.wait(self._points(name))
            with self._engine.lock:
                if not self.end.done and (instance := self._instance):
                    if (
                        error := (self._admitted and self._admitted.take_error())
                        or instance.failure()
                    ):
                        raise error
                    self._collect(instance, ready)
        self._raise_failure()
        if name in self._downloads:
            await self._downloads[name]
            self._raise_failure()
        return self._values[name]

    def _points(self, name: str) -> list[RunQueueEvent]:
        return [self._milestones[name], self.end] if name in self._milestones else [self.end]

    def _raise_failure(self) -> None:
        if self._failures:
            for failure in self._failures:
                failure.spend()
            raise self._failures[0].error

    def _hand_over(self, ready: Ready, array: Array, held_back: bool) -> None:
        """Arrange for a result that has memory of its own to reach the caller."""
        runner, name = array.runner, ready.name
        if ready.on_device:
            sources = [each.storage.origin for each in self._staged.inputs + self._reads]
            self._outcome.may_fail |= held_back or any(each and each.may_fail for each in sources)
            array.storage.origin = self._outcome
            array.storage.name = f"output {name!r}"
            self._values[name] = array
        elif self._engine.gpu:
            values = self._values[name] = np.empty(array.shape, array.dtype)
            queue = runner.transient_queue()
            queue.enqueue_host(partial(self._download, name, array, values))
            self._downloads[name] = queue.record()
        else:
            block = array.storage.owner
            assert isinstance(block, Block)
            block.share()
            self._values[name] = block.view(array.shape, array.dtype)

    async def _download(self, name: str, array: Array, values: NDArray[Any]) -> None:
        await self._engine.wait(self._points(name))
        if not self._failures:
            await array.runner.staging.download(array, values)

    def _collect(self, instance: Instance, ready: Ready) -> None:
        if ready.name not in self._values:
            storage = ready.buffer.storage
            self._values[ready.name] = instance.view(
                storage, instance.blueprint.pinned[storage]
            ).copy()

    def _finish(self) -> None:
        instance = self._instance
        assert instance
        self._failures = instance.conclude()
        if self._failures:
            self._outcome.error, self._outcome.may_fail = self._failures[0].error, True
            self._values.clear()  # the error's traceback may keep this run alive for long
        else:
            for ready in self._outputs:
                self._collect(instance, ready)
            self._outcome.succeeded, self._outcome.may_fail = True, False
            if self._on_success:
                self._on_success()
        ending: News = "failed" if self._failures else "completed"
        self._report(self, "released" if self._abandoned else ending)
        self._instance, self._staged = None, _NOTHING


_NOTHING = Staged([], {})
