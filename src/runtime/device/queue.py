"""Queues: streams that take commands, and order them after other work on the same arrays."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import methodcaller
from typing import TYPE_CHECKING, Any, cast

from runtime.backends.interface import MAX_DEPTH, Launch, Stream
from runtime.concurrency.wakeups import Job, checkpoint
from runtime.device.tasks import Task
from runtime.model.buffer import Buffer
from runtime.model.command import CONTEXT, LaunchCommand, RunCommand
from runtime.model.size import MAXIMA
from runtime.streams.engine import log
from runtime.streams.failure import Failure
from runtime.streams.ordered_stream import Timeline
from runtime.streams.reduce_memory import ReduceMemory

if TYPE_CHECKING:
    from runtime.device.array import Allocation, Array
    from runtime.device.runner import Runner

_CAPACITY = MAX_DEPTH // 2  # unfinished calls beyond which `submit` waits
_YIELD_EVERY = 64  # submissions between checkpoints
_STATUS_WORDS = 1024  # more than can be unfinished, so that each launch has its own

_Marks = list[dict["RunQueue", int]]


@dataclass(slots=True)
class _Prepared:
    """All that submitting one command to one queue needs."""

    queue: RunQueue
    launch: Launch
    issue: Callable[[Stream], object] | None
    """None if each launch needs a status word of its own."""
    workspace: object
    turn: int = -1
    marks: Sequence[dict[RunQueue, int]] = ()


class RunQueue(Timeline):
    """An in-order stream of commands. Awaiting it waits for all that was submitted so far."""

    def __init__(self, runner: Runner, priority: int = 0, *, transient: bool = False) -> None:
        super().__init__(runner.engine, priority, transient)
        self.runner = runner
        self.reduce_memory = ReduceMemory(runner.pool)
        self.host_call: Job[object] | None = None
        """The latest function that a host task gave to a thread."""
        self._pause_at = _YIELD_EVERY
        self._statuses: tuple[int, Any] | None = None

    def __await__(self) -> Generator[Any, None, None]:
        return self.record().__await__()

    async def submit(self, command: RunCommand) -> None:
        """Return once the command is queued. If this is cancelled, it was not queued."""
        prepared = getattr(command, "prepared", None)
        if prepared is None or prepared.queue is not self:
            if isinstance(command, Task):
                return await self._submit_task(command)
            prepared = await self._prepare(command)
        engine = self._engine
        if self._accepted >= self._pause_at:
            await self._make_room()
        with engine.lock:
            # Hazards are as they were unless another queue has claimed something since.
            if prepared.turn != engine.turn:
                prepared.marks = self._claim(command.reads, command.writes)
                prepared.turn = engine.turn if engine.last_to_claim else -1
            self._held.append((command, prepared))
            if prepared.issue:
                self._accept(1, prepared.issue)
            else:
                self._launch_checked(cast(LaunchCommand, command), prepared.launch)
            for marks in prepared.marks:
                marks[self] = self._accepted
            engine.stats.launches += 1
        if log.isEnabledFor(logging.DEBUG):
            log.debug("launch %s, grid %s, block %s", command.name, *prepared.launch[1:3])
        return None

    @contextmanager
    def claiming(self, reads: Sequence[Array], writes: Sequence[Array]) -> Iterator[None]:
        """Order what is enqueued inside after earlier work on these arrays, and before later.

        All are claimed at once, so claims are served in the order in which they are made.
        """
        with self._engine.lock:
            all_marks = self._claim(reads, writes)
            try:
                yield
            finally:
                for marks in all_marks:
                    marks[self] = self._accepted

    async def _make_room(self) -> None:
        await checkpoint()
        if self._accepted - self._recorded >= _YIELD_EVERY:
            self.record()
        while self._accepted - self._finished >= _CAPACITY:
            self._mark()
            await self._engine.wait([self._events[0]])
        self._pause_at = min(self._accepted + _YIELD_EVERY, self._finished + _CAPACITY)

    async def _prepare(self, command: RunCommand) -> _Prepared:
        if not isinstance(command, LaunchCommand):
            raise TypeError(f"submit takes a command, such as f.command(n, ...), not {command!r}")
        runner = self.runner
        await runner.reserve(self._arrays_of(command), command.writes)
        await runner.loader.load([(command.program, False)])
        if command.may_fail and self._statuses is None:
            block = await runner.pool.allocate(8 * _STATUS_WORDS, "pinned")
            self._statuses = self._statuses or (block.address, block.words(_STATUS_WORDS))
        needed = command.workspace(self._engine.device.target)
        workspace = await self.reduce_memory.reserve(needed, self) if needed else None
        context = (workspace.address if workspace else 0, 0, 0)
        launch = runner.loader.launch(command, runner.locate, MAXIMA, context)
        issue = None if command.may_fail else methodcaller("launch", launch)
        command.prepared = prepared = _Prepared(self, launch, issue, workspace)
        return prepared

    def _arrays_of(self, command: RunCommand) -> tuple[Buffer, ...]:
        if command.variables:
            raise ValueError(f"{command.name} uses a graph's size, so only that graph can run it")
        return command.reads + command.writes

    def _launch_checked(self, command: LaunchCommand, launch: Launch) -> None:
        assert self._statuses
        (address, statuses), slot = self._statuses, self._accepted % _STATUS_WORDS
        function, grid, block, shared, words, cost = launch
        workspace, _, guard = CONTEXT.unpack(words[-CONTEXT.size :])
        words = words[: -CONTEXT.size] + CONTEXT.pack(workspace, address + 8 * slot, guard)
        statuses[slot] = 0
        launch = Launch(function, grid, block, shared, words, cost)
        self._accept(1, methodcaller("launch", launch))
        self._expect(
            lambda: (
                [Failure(cast(Exception, command.error(statuses[slot])))]
                if statuses[slot]
                else None
            )
        )

    async def _submit_task(self, task: Task) -> None:
        await self.runner.reserve(self._arrays_of(task), task.writes)
        await self.runner.loader.load(task.programs())
        await self._make_room()

        async def run() -> None:
            if task.waits(self.runner):
                await self._engine.wait([before])
                if before.failed:
                    return
            await task.run(self, lambda s: (self.runner.locate(s), s.owner), MAXIMA)  # type: ignore[attr-defined]

        with self.claiming(cast("list[Array]", task.reads), cast("list[Array]", task.writes)):
            before = self.record()
            self.enqueue_host(run, task)
        log.debug("task %s", task.name)

    def _claim(self, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> _Marks:
        """Wait for the work that conflicts. Give the tables in which to note the new position."""
        engine = self._engine
        engine.check()
        if engine.last_to_claim != id(self):
            engine.last_to_claim = id(self)
            engine.turn += 1
        marks: _Marks = []
        producers: dict[RunQueue, int] = {}
        consumers: dict[RunQueue, int] = {}
        for arrays, writing in ((reads, False), (writes, True)):
            for array in cast("Sequence[Array]", arrays):
                storage = array.storage
                note = storage.history.write if writing else storage.history.read
                met = [(storage, queue) for queue in note(array, self)]
                for alias in storage.aliases:
                    met += [(alias, queue) for queue in alias.last_write | alias.last_read]
                for place, queue in met:
                    if position := place.last_write.get(queue):
                        producers[queue] = max(producers.get(queue, 0), position)
                    if writing and (position := place.last_read.get(queue)):
                        consumers[queue] = max(consumers.get(queue, 0), position)
                marks.append(storage.last_write if writing else storage.last_read)
                marks[-1].setdefault(self, 0)
                storage.claims_until_pruning -= 1
                if not storage.claims_until_pruning:
                    self._prune(storage)
        producers.pop(self, None)
        for queue, position in consumers.items():
            if queue is not self and position > producers.get(queue, 0):
                self._follow(queue._event_at(position))
        for queue, position in producers.items():
            self._inherit(queue, position, self._follow(queue._event_at(position)))
        for array in cast("Sequence[Array]", reads):
            if (origin := array.storage.origin) and not origin.succeeded:
                self._expect(origin.failures)
                engine.last_to_claim = None  # each use of it must be checked
        return marks

    def _prune(self, storage: Allocation) -> None:
        """Forget the queues that have finished with it, which may be short-lived."""
        pending = {self}
        for table in (storage.last_write, storage.last_read):
            pending.update(q for q, at in table.items() if at > q._finished or q._failures)
        for table in (storage.last_write, storage.last_read):
            for queue in table.keys() - pending:
                del table[queue]
        storage.history.keep_only(pending)
        storage.claims_until_pruning = 64 + storage.history.size + len(pending)
