"""The one owner of a run's state: its results, its failure, its cancellation and its caller."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from runtime import Array
from runtime.lowlevel import HostStep, OrderedStream, Placement, Point, Submission, concurrency
from scheduler.execution.admission import Admission
from scheduler.execution.instance import Instance, Variant
from scheduler.execution.ports import Copy
from scheduler.launching.notes import note_place

_Step = Callable[[Any], None]  # it takes the run, so that a run's list of them makes no cycle
_CANCELLED = "the run was cancelled before all of it had run"


class RunState(Submission):
    """A run holds its instance until the device has finished. Whoever first sees that, in whichever
    thread, moves the results out and gives the instance back.

    A plain call sets only the fields in `__init__`. The rest keep the defaults here.
    """

    variant: Variant = "plain"
    may_borrow = True
    """Whether the caller is still waiting, and so leaves its inputs alone."""
    slow_finish = False
    """Whether `finish` has more to do than to take the results."""
    _abandoned = False
    _stop: BaseException | None = None  # why its loops have been told to stop
    _halted = False  # whether the steps that are not yet issued must be dropped
    _incomplete = False  # whether some of its work really was left undone
    _committed = False  # whether it has begun to change Arrays
    _held: Sequence[object] = ()
    _first_steps: Sequence[_Step] = ()
    _last_steps: Sequence[_Step] = ()
    _stand_in_failed = False
    _host_steps: Any = ()
    _late: Sequence[tuple[str, Array | None]] = ()
    ready_at: dict[str, tuple[OrderedStream, int]] = {}  # noqa: RUF012
    """For each marked output, the position of the step that records its event."""
    downloads: Mapping[str, Awaitable[None]] = {}
    """By name, what to await for each result that is fetched apart from the run."""

    def __init__(self, admission: Admission, instance: Instance) -> None:
        self.admission = admission
        self.instance = instance
        self.stream = instance.stream
        self.claims = instance.claims
        self.values: dict[str, Any] = {}

    async def results(self, first: Callable[[], Awaitable[None]] | None = None) -> dict[str, Any]:
        """Await `first`, if given, and then the run. Cancelling that abandons the run."""
        try:
            if first:
                await first()
            if not self.poll():
                await self.wait()
        except BaseException:
            self.cancel(cut_short=False)
            raise
        if self.slow_finish:
            self.raise_failure()
            for download in self.downloads.values():
                await download
        return self.values

    # Before it starts

    def hold(self, thing: object) -> None:
        """Keep something alive until the device has finished."""
        self._held = [*self._held, thing]

    def copy_first(self, copy: Copy) -> None:
        step = partial(
            RunState.attempt, issue=partial(self.stream.native.copy, *copy), commits=False
        )
        self._first_steps, self.stepwise = [*self._first_steps, step], True

    def surround(self, before: Callable[[], object], after: Callable[[], object] | None) -> None:
        """Issue one call before its work and one after, however that work ends.

        They copy an Array to a stand-in and back, so that what the run wrote stays written.
        """
        self.stepwise = True
        self._first_steps = [*self._first_steps, partial(RunState._insist, issue=before)]
        if after:
            self._last_steps = [*self._last_steps, partial(RunState._insist, issue=after)]

    def _insist(self, issue: Callable[[], object]) -> None:
        try:
            if not self._stand_in_failed:  # or else one may hold junk
                issue()
        except Exception as error:
            self._stand_in_failed = True
            self.fail(error)

    async def download(self, name: str, array: Array, room: int) -> None:
        """Have a large result, which kernels write to `array`, reach `room` bytes on the host."""
        self.hold(array)
        self.stepwise = self.slow_finish = True
        staging, nbytes = array.storage.resources.staging, array.storage.nbytes()
        # A copy at the end of the run is cheapest, but a marked result may be ready long before.
        if self.variant != "marked" and (block := await staging.result(room)):
            self.hold(block)
            copy = partial(self.stream.native.copy, array.address, block.address, nbytes)
            self._last_steps = [
                *self._last_steps,
                partial(RunState.attempt, issue=copy, commits=False),
            ]
            self.values[name] = block.view(array.shape, array.dtype)
        else:
            self._late = [*self._late, (name, array)]

    def download_afterwards(self, name: str) -> None:
        """Have a result that is an Array when the run ends reach the host."""
        self.stepwise = self.slow_finish = True
        self._late = [*self._late, (name, None)]

    # Its steps, unless one replay is all that it needs

    def enqueue_steps(self) -> None:
        instance, stream = self.instance, self.stream
        executable = instance.current
        self._caller, self._host_steps, self.ready_at = concurrency.Caller(), set(), {}
        if instance.dirty:
            instance.dirty = False
            instance.memory.reset()
        if self.tainting_runs and executable.has_effects:
            # Effects cannot be undone, so if an input comes from a run that could still fail, wait
            # for that run first. The step does nothing but look for a failure.
            self.host_step(stream, None, True, lambda step: None)
        for copy in executable.copies:
            stream.enqueue(partial(self.attempt, partial(stream.native.copy, *copy), False))
        for step in self._first_steps:
            stream.enqueue(partial(step, self))
        executable.enqueue(self)
        for step in self._last_steps:
            stream.enqueue(partial(step, self))
        if self._late:
            self.downloads = {name: self._fetch_later(name, array) for name, array in self._late}

    def _fetch_later(self, name: str, array: Array | None) -> Awaitable[None]:
        stream = self.instance.memory.resources.tracked_stream()
        wait = self.block if array is None else self.ready_point(name).block

        def fetch(step: HostStep) -> None:
            wait()
            if not self.failure:
                source = self.values[name] if array is None else array
                self.values[name] = step.complete(source.numpy())

        stream.submit_host(fetch, {})
        return stream

    def ready_point(self, name: str) -> Point:
        """The point at which an output has its final values."""
        return self

    def proceeds(self, commits: bool) -> bool:
        """Whether a step may go ahead. One that `commits` changes an Array."""
        with self.admission.lock:
            self._incomplete |= self._halted
            self._committed |= commits and not self._halted
            return not self._halted

    def attempt(self, issue: Callable[[], object], commits: bool) -> None:
        """Issue one step, unless the run has been halted. An error fails the run."""
        if self.proceeds(commits):
            try:
                issue()
            except Exception as error:
                self.fail(error)

    def may_enter_body(self, repeats: bool) -> bool:
        """Whether a loop or a condition that the host drives may enter its body."""
        if repeats and self._stop:
            self._halt(self._stop)
        return self._is_sound()

    def _is_sound(self) -> bool:
        self._look_for_failure()
        return self.proceeds(False)

    def placement(self) -> Placement:
        memory = self.instance.memory
        owner = memory, self._held, self.claims, list(self.values.values())
        return Placement(
            memory.resources, lambda s: (memory.address(s), owner), self.instance.ports.sizes
        )

    def host_step(
        self, stream: OrderedStream, key: Hashable, waits: bool, work: Callable[[HostStep], None]
    ) -> None:
        """Run `work` in its turn, unless the run has gone wrong. If it `waits`, the device first
        finishes all that comes before it."""

        def run(step: HostStep) -> None:
            if waits and not self._halted:
                step.wait_for_device()
                if self.checks:
                    step.complete(self.wait_for_sources())
            if self._is_sound():
                work(step)
            self._host_steps.discard(step)

        def report(error: BaseException) -> None:
            self._host_steps.discard(step)
            self.fail(error, key)

        self._host_steps.add(step := HostStep(stream, self._caller, run, report))
        step.enqueue(fenced=False)  # others wait only for the end of a run, or for its own fences

    # Failure and cancellation

    def fail(self, error: BaseException, node: Hashable = None) -> None:
        engine = self.stream.engine
        if error is not self._stop and error is not engine.closing:
            if node is not None:
                note_place(error, node, self.instance.ports.sizes)
            failure = engine.failure(error)  # if it is not the first, it will be logged
            self.failure = self.failure or failure
        self._incomplete = True
        self._halt(error)

    def _look_for_failure(self) -> None:
        if self.failure:
            return
        if self.checks and (inherited := self.inherit_failure()):
            self._halt(inherited)
        elif self.instance.statuses != self.instance.no_errors:
            node, error = self.instance.reported_error()
            if reason := error or self._stop:  # with no error, a loop was told to stop
                self.fail(reason, node)

    def cancel(self, cut_short: bool) -> None:
        """Give up on the run. Unless told to `cut_short`, one that has begun to change Arrays goes
        on to its end, so that they stay consistent. Its loops stop either way."""
        with self.admission.lock:
            if self._force_slow_finish() and not (
                self._abandoned or self.stream.engine.device.fault
            ):
                self._abandoned = True
                self.admission.abandoned += 1
        self._halt(RuntimeError(_CANCELLED), cut_short)
        self.poll()

    def interrupt(self, reason: Exception) -> None:
        self._halt(reason)

    def _force_slow_finish(self) -> bool:
        """Say whether the run still has its instance. The caller holds the admission's lock, which
        a slow `finish` in another thread then waits for before it frees the instance."""
        self.slow_finish = True
        return self.in_flight

    def _halt(self, reason: BaseException, even_if_committed: bool = True) -> None:
        with self.admission.lock:
            if not self._force_slow_finish():
                return
            self._stop, memory = self._stop or reason, self.instance.memory
            self._halted |= even_if_committed or not self._committed
            for loop in memory.layout.loops.values():
                if loop.repeat:
                    memory.set_flag(loop.brake, True)
        for step in list(self._host_steps) if self._halted else ():
            step.cancel(self._stop)

    # Its end

    def expect(self, check: Any) -> None:
        super().expect(check)
        self.slow_finish = True

    def outcome(self) -> Any:
        self.slow_finish = True
        return super().outcome()

    def finish(self) -> None:
        instance = self.instance
        admission = self.admission
        if self.slow_finish:
            self._conclude()
        else:
            for name, view in instance.ports.results:
                self.values[name] = view.copy()
            admission.completed += 1
        admission.free.append(instance)
        if admission.has_waiters:
            admission.wake_waiters()

    def _conclude(self) -> None:
        """Work out how the run ended, and let go of all but its results."""
        instance, admission = self.instance, self.admission
        with admission.lock:
            self.slow_finish = True
        self._look_for_failure()
        if self._incomplete and self._stop and not self.failure:
            self.failure = self.stream.engine.failure(self._stop)
            self.failure.mark_raised()  # whoever cancelled it knows, so it is not logged
        if self.failure:
            self.drop_results()
        else:
            self.take_results()
        admission.failed += bool(self.failure) and not self._abandoned
        admission.completed += not (self.failure or self._abandoned)
        if self.failure or self._stop:
            instance.mark_dirty()
        self.publish_outcome()
        self.instance = self.claims = None  # type: ignore[assignment]
        self._held = self._late = self.checks = self.tainting_runs = self._host_steps = ()

    def drop_results(self) -> None:
        """It has failed, and the error's traceback may keep it alive for long."""
        self.values = {}

    def take_results(self) -> None:
        self.values.update({name: view.copy() for name, view in self.instance.ports.results})


class FallibleRun(RunState):
    """A call of a plan whose kernels can report errors."""

    def finish(self) -> None:
        if self.instance.statuses != self.instance.no_errors:
            self.slow_finish = True
        RunState.finish(self)
