"""A partition, built for one instance and ready to be queued.

Segments and host steps go onto the instance's streams as the schedule says. A stream holds back
what follows a host step, so the device never waits for the host, and other branches go on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias, cast

from runtime import Buffer
from runtime.lowlevel import Event, HostCommand, HostStep, OrderedStream, Placement
from scheduler.execution.ports import Copy
from scheduler.ir.dag import Dag, Node
from scheduler.ir.storage import writes_array
from scheduler.launching.parts import ExecutableParts, Piece, Timer
from scheduler.launching.replay import build_graph
from scheduler.launching.streams import add_launch, build_pieces
from scheduler.launching.updates import Calls
from scheduler.planning.partition import HostLoop, Partition
from scheduler.planning.schedule import Schedule, Step
from scheduler.planning.segments import Segment


class StepOwner(Protocol):
    """What steps need of the run that they belong to. `RunState` documents these."""

    ready_at: dict[str, tuple[OrderedStream, int]]

    def attempt(self, issue: Callable[[], object], commits: bool) -> None: ...
    def proceeds(self, commits: bool) -> bool: ...
    def may_enter_body(self, repeats: bool) -> bool: ...
    def placement(self) -> Placement: ...
    def host_step(
        self, stream: OrderedStream, key: Hashable, waits: bool, work: Callable[[HostStep], None]
    ) -> None: ...


_Path: TypeAlias = tuple[Hashable, ...]
_Action: TypeAlias = Callable[[StepOwner], None]


class Executable:
    def __init__(self, parts: ExecutableParts, partition: Partition) -> None:
        """It blocks, so call it from a worker thread."""
        self.parts, layout = parts, parts.memory.layout
        self.launches = parts.launches
        builder = _StepBuilder(parts, partition.replay)
        self._enqueue = builder.build(partition.dag, partition.schedule, ())
        only = partition.dag[0].command if len(partition.dag) == 1 else None
        self.is_one_graph = partition.replay and only and not only.needs_host(layout.target, True)
        self._replay: Any = builder.replays[0] if self.is_one_graph else None
        self.replay: Any = self._replay
        self.copies: Sequence[Copy] = ()
        self.kernel_count, self.kernel_names = (
            len(self.launches.names),
            ", ".join(self.launches.names),
        )
        self.replaced: Sequence[Buffer] = layout.arrays_replaced
        self.has_effects = layout.has_effects
        limit = layout.target.max_graph_updates if partition.replay else math.inf
        self._max_updates = max(limit, 16 * self.kernel_count)

    def needs_rebuild(self) -> bool:
        """Whether it must be rebuilt to free the memory that updates take. Ask after each."""
        return self._max_updates < math.inf and self.launches.count_updates() > self._max_updates

    def copy_first(self, copies: Sequence[Copy]) -> None:
        if copies is not self.copies:
            self.copies, self.replay = copies, self._replay and partial(self._replay, copies=copies)

    def enqueue(self, run: StepOwner) -> None:
        """Queue one run's work step by step. It ends on the instance's first stream."""
        parts = self.parts
        if parts.origin:
            parts.timed.clear()
            _record(parts.memory.stream(), parts.origin)
        self._enqueue(run)


def _record(stream: OrderedStream, event: Event) -> None:
    stream.enqueue(partial(stream.native.record, event))


class _StepBuilder:
    """Turns each step of a schedule into a function that queues it for a run."""

    def __init__(self, parts: ExecutableParts, replay: bool) -> None:
        self._parts, self._memory, self._replay = parts, parts.memory, replay
        self.replays: list[Any] = []

    def build(self, dag: Dag, schedule: Schedule, path: _Path) -> _Action:
        streams = [self._memory.stream((*path, n)) for n in range(max(schedule.streams, 1))]
        actions = [self._action(dag[s.index], s, (*path, s.stream)) for s in schedule.steps]
        if len(actions) == 1:
            return actions[0]

        def enqueue(run: StepOwner) -> None:
            main, *others = streams
            for stream in others:
                stream.follow(main, main.accepted)
            ends: dict[Hashable, tuple[OrderedStream, int]] = {}
            for step, action in zip(schedule.steps, actions, strict=True):
                stream = streams[step.stream]
                for key in step.waits:
                    stream.follow(*ends[key])
                action(run)
                if step.record:
                    ends[step.node] = stream, stream.fence().position
            for stream in others:
                main.follow(stream, stream.accepted)

        return enqueue

    def _action(self, node: Node, step: Step, path: _Path) -> _Action:
        stream = self._memory.stream(path)
        match node.command:
            case None:
                return lambda run: None
            case Segment() as segment:
                return self._segment(segment.body, cast(Schedule, step.body), path)
            case HostLoop() as loop:
                action = self._loop(loop, cast(Schedule, step.body), path)
            case task:
                task = cast(HostCommand, task)
                waits, commits = task.needs_results(self._memory.layout.target), writes_array(task)
                action = partial(_enqueue_task, stream, node.key, task, waits, commits)
        timer = self._parts.timer(node.key)
        return (
            partial(_time, self._parts.timed, node.key, timer, stream, action) if timer else action
        )

    def _segment(self, dag: Dag, schedule: Schedule, path: _Path) -> _Action:
        stream = self._memory.stream(path)
        if self._replay:
            self.replays.append(
                replay := build_graph(dag, self._parts).prepare_replay(stream.native)
            )
            pieces = [Piece(lambda: replay(stream.issued + 1), 2)]
        else:
            sides = [self._memory.stream((*path, "side", n)) for n in range(1, schedule.streams)]
            pieces = build_pieces(dag, schedule, [stream, *sides], self._parts)
        commands = [node.command for node in dag if node.command]
        outputs = [command.name for command in commands if command.is_output]
        commits = any(map(writes_array, commands))

        def enqueue(run: StepOwner) -> None:
            for issue, calls in pieces:
                stream.enqueue(partial(run.attempt, issue, commits), calls)
            for name in outputs:
                run.ready_at[name] = stream, stream.accepted

        return enqueue

    def _loop(self, host_loop: HostLoop, schedule: Schedule, path: _Path) -> _Action:
        memory, loop, entry = self._memory, host_loop.loop, host_loop.entry
        stream, inner = memory.stream(path), memory.stream((*path, 0))
        body = self.build(host_loop.body, schedule, path)
        first_test: Calls = {}
        add_launch(first_test, entry, entry.as_launch(), stream, self._parts)

        def drive(run: StepOwner, step: HostStep) -> None:
            while memory.flag(loop.go) and run.may_enter_body(loop.repeat):
                body(run)
                inner.block_until_idle()
                if not loop.repeat:
                    break

        def enqueue(run: StepOwner) -> None:
            stream.enqueue(partial(run.attempt, first_test[0], False))
            run.host_step(stream, loop.key, True, partial(drive, run))

        return enqueue


def _enqueue_task(
    stream: OrderedStream,
    key: Hashable,
    task: HostCommand,
    waits: bool,
    commits: bool,
    run: StepOwner,
) -> None:
    may_write = partial(run.proceeds, commits)
    run.host_step(stream, key, waits, lambda step: task.run(step, run.placement(), may_write))


def _time(
    timed: set[Hashable],
    key: Hashable,
    timer: Timer,
    stream: OrderedStream,
    action: _Action,
    run: StepOwner,
) -> None:
    timed.add(key)
    _record(stream, timer.start)
    action(run)
    _record(stream, timer.end)
