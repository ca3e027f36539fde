"""An outline, built for one instance and ready to be queued.

Segments and host steps go onto the instance's queues as its schedule says. A queue holds back what
follows a host step, so the device never waits for the host, and other branches go on meanwhile.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import partial
from operator import methodcaller

import anyio

from runtime import RunQueue, RunQueueEvent
from runtime.lowlevel import Launch, Milestone, Scope, Stream, Task, as_failure, checkpoint
from scheduler.execution.bindings import Bindings, Piece, Timer
from scheduler.execution.instance import Instance
from scheduler.execution.replay import build_replay
from scheduler.execution.streams import build_streams
from scheduler.ir.dag import Dag
from scheduler.ir.storage import Ready
from scheduler.planning.partition import HostLoop, Outline
from scheduler.planning.schedule import Schedule, Step
from scheduler.planning.segments import Segment

log = logging.getLogger("anabranch")

_Path = tuple[Hashable, ...]
_Action = Callable[[], None]


class Routine:
    def __init__(
        self,
        instance: Instance,
        outline: Outline,
        chained: Mapping[Hashable, Hashable],
        timed: bool = False,
    ) -> None:
        """*Blocks.*"""
        self._instance = instance
        self.bindings = Bindings(instance, chained, timed)
        self.milestones: dict[str, RunQueueEvent] = {}
        """The points at which the latest run's outputs are ready."""
        self.origin = self.bindings.event(timer=True) if timed else None
        limit = instance.runner.engine.device.target.max_graph_updates if outline.replay else None
        builder = _Builder(self.bindings, outline.replay, self.milestones)
        self._enqueue = builder.build(outline.dag, outline.schedule, ())
        self.max_updates = (
            math.inf if limit is None else max(limit, 16 * len(self.bindings.launched))
        )

    def enqueue(self, update: Callable[[Stream], None] | None) -> None:
        """Queue one run, after `update` from the bindings. It ends on the instance's main queue."""
        instance = self._instance
        instance.begin(self.bindings.refusals)
        if update:
            instance.main.enqueue(partial(instance.issue, update))
        if self.origin:
            self.bindings.timed.clear()
            instance.main.enqueue(methodcaller("record", self.origin))
        self._enqueue()
        if log.isEnabledFor(logging.DEBUG):
            log.debug("launch %s", ", ".join(self.bindings.launched))
        instance.runner.engine.stats.launches += len(self.bindings.launched)


class _Builder:
    """Turns each step of a schedule into a function that queues it."""

    def __init__(
        self, bindings: Bindings, replay: bool, milestones: dict[str, RunQueueEvent]
    ) -> None:
        self._bindings, self._replay, self._milestones = bindings, replay, milestones
        self._instance = bindings.instance

    def build(self, dag: Dag, schedule: Schedule, path: _Path) -> _Action:
        queues = [self._instance.queue((*path, n)) for n in range(max(schedule.streams, 1))]
        actions = [self._action(dag, step, (*path, step.stream)) for step in schedule.steps]
        if len(actions) == 1:
            return actions[0]

        def enqueue() -> None:
            main, *others = queues
            start = main.record()
            for queue in others:
                queue.wait_for_event(start)
            records: dict[Hashable, RunQueueEvent] = {}
            for step, action in zip(schedule.steps, actions, strict=True):
                queue = queues[step.stream]
                for key in step.waits:
                    queue.wait_for_event(records[key])
                action()
                if step.record:
                    records[step.node] = queue.record()
            for queue in others:
                main.wait_for_event(queue.record())

        return enqueue

    def _action(self, dag: Dag, step: Step, path: _Path) -> _Action:
        command, instance = dag[step.index].command, self._instance
        queue = instance.queue(path)
        if isinstance(command, Segment) and step.body:
            return self._segment(command.body, step.body, path)
        if isinstance(command, HostLoop) and step.body:
            action = self._loop(command, step.body, path)
        elif isinstance(command, Task):
            action = partial(
                self._on_host,
                queue,
                command.waits(instance.runner),
                lambda: command.run(queue, instance.locate, instance.sizes),
            )
        else:
            return lambda: None
        timer = self._bindings.timer(step.node, queue)
        return partial(self._time, step.node, timer, action) if timer else action

    def _segment(self, dag: Dag, schedule: Schedule, path: _Path) -> _Action:
        queue = self._instance.queue(path)
        if self._replay:
            pieces = build_replay(dag, self._bindings)
        else:
            sides = [self._instance.queue((*path, "side", n)) for n in range(1, schedule.streams)]
            pieces = build_streams(dag, schedule, [queue, *sides], self._bindings)
        pieces = [Piece(partial(self._instance.issue, issue), calls) for issue, calls in pieces]
        outputs = [node.command.name for node in dag if isinstance(node.command, Ready)]

        def enqueue() -> None:
            for issue, calls in pieces:
                queue.enqueue(issue, None, calls)
            for name in outputs:
                self._milestones[name] = Milestone(queue, self._bindings.marks[name])

        return enqueue

    def _loop(self, loop: HostLoop, schedule: Schedule, path: _Path) -> _Action:
        instance, block = self._instance, loop.block
        queue, inner = instance.queue(path), instance.queue((*path, 0))
        body = self.build(loop.body, schedule, path)
        go = instance.blueprint.pinned[block.loop.go]
        test = block.entry.as_launch(None)
        launch = self._bindings.launch(block.entry, test)

        def replace(newer: Launch) -> None:
            nonlocal launch
            launch = newer

        self._bindings.watch(block.entry, test, replace)

        async def drive() -> None:
            while instance.memory[go] and not instance.stopped():
                await checkpoint()
                body()
                with anyio.CancelScope(shield=True):  # the pass is still using the instance
                    await inner
                if not block.loop.repeat:
                    break

        def enqueue() -> None:
            queue.enqueue(partial(self._instance.issue, lambda stream: stream.launch(launch)))
            self._on_host(queue, True, drive)

        return enqueue

    def _time(self, key: Hashable, timer: Timer, action: _Action) -> None:
        self._bindings.timed.add(key)
        timer.queue.enqueue(methodcaller("record", timer.start))
        action()
        timer.queue.enqueue(methodcaller("record", timer.end))

    def _on_host(self, queue: RunQueue, waits: bool, work: Callable[[], Awaitable[None]]) -> None:
        instance, before = self._instance, queue.record()

        async def step() -> None:
            scope = Scope()
            instance.scopes.add(scope)
            try:
                with scope.inner:
                    if waits and not instance.halted:
                        await instance.runner.engine.wait([before])
                    if before.failed:
                        instance.halt(RuntimeError("work that this run depends on has failed"))
                    if not instance.stopped():
                        await work()
                    return
                instance.stopped()
            except BaseException as error:
                failure = as_failure(error)
                instance.fail(failure or RuntimeError("this run was cancelled by a shutdown"))
                if failure is None:
                    raise
            finally:
                instance.scopes.remove(scope)

        queue.enqueue_host(step)
