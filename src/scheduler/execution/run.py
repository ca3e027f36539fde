"""The handle that `Plan.submit` gives, and the kinds of run that outlive the call."""

from __future__ import annotations

from collections.abc import Coroutine, Generator, Hashable
from typing import Any

from runtime.lowlevel import Point, checkpoint
from scheduler.execution.admission import Admission
from scheduler.execution.instance import Instance
from scheduler.execution.run_state import RunState


class SubmittedRun(RunState):
    may_borrow, slow_finish = False, True

    def __init__(self, admission: Admission, instance: Instance) -> None:
        super().__init__(admission, instance)
        self.layout = instance.memory.layout
        self._unpublished = set(self.layout.device_outputs)
        if self._unpublished:
            self.outcome()

    def drop_results(self) -> None:
        self.values = {name: self.values[name] for name in self.layout.device_outputs}

    async def output(self, name: str) -> Any:
        if name in self.layout.device_outputs:
            if name in self._unpublished:
                self._unpublished.remove(name)
                self.publish(self.values[name], self._may_fail())
            return self.values[name]
        await checkpoint()
        await self.ready_point(name).wait()
        await self.wait_for_sources()
        if name in self.downloads:
            await self.downloads[name]
        if (value := self._take_early(name)) is not None:
            return value
        await self.wait()
        self.raise_failure()
        return self.values[name]

    def _may_fail(self) -> bool:
        # Until all of it is issued, a cancellation could drop some.
        uncertain = self.layout.may_fail or self.checks or not self.issued
        return bool(uncertain or self._incomplete or self.failure)

    def _take_early(self, name: str) -> Any:
        """A result whose kernels have run, if the run is still going and nothing is amiss."""
        if (instance := self.instance) is None or self.failure or self._incomplete:
            return None
        views = dict(instance.ports.results)
        value = views[name].copy() if name in views else self.values.get(name)
        sound = instance.statuses == instance.no_errors and not self.inherited()
        # If the run has finished meanwhile, all that may have been read from the next one.
        return value if sound and self.in_flight and not self.failure else None


class MarkedRun(SubmittedRun):
    """A run that records an event after each output, since some are ready before the rest."""

    variant = "marked"

    def ready_point(self, name: str) -> Point:
        executable = self.instance and self.instance.current
        if not executable or (event := executable.parts.marks.get(name)) is None:
            return self
        return self.milestone(event, *self.ready_at.get(name, (self.stream, self.position)))


class TimedRun(RunState):
    may_borrow, slow_finish, variant = False, True, "timed"
    readings: dict[Hashable, tuple[float, float]]

    def take_results(self) -> None:
        super().take_results()
        self.readings = self.instance.current.parts.readings()


class Run:
    """`await run` gives all the outputs, and `await run["name"]` one, as soon as it is ready."""

    def __init__(self, state: SubmittedRun) -> None:
        self._state = state

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        return dict((yield from self._state.results(checkpoint).__await__()))

    def __getitem__(self, name: str) -> Coroutine[Any, Any, Any]:
        """An output on the device is given at once: work that uses it is ordered after this run.
        If its length is found on the device, it is given when the run has ended."""
        if name not in (names := [ready.name for ready in self._state.layout.outputs]):
            raise KeyError(f"no output {name!r}; this plan has {names}")
        return self._state.output(name)

    @property
    def done(self) -> bool:
        """Whether the device has finished with it. Never blocks."""
        return self._state.done or not self._state.in_flight  # another thread is finishing it

    def cancel(self) -> None:
        """Drop the steps that are not yet issued, and stop its loops. Nothing rolls back."""
        self._state.cancel(cut_short=True)
