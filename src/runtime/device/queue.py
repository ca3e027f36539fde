"""Queues, which take commands one by one, and events, which mark points in them."""

from __future__ import annotations

import itertools
from collections.abc import Generator
from functools import partial
from typing import Any, NamedTuple, cast

from runtime.backends.interface import MAX_DEPTH, Launch
from runtime.concurrency.wakeups import checkpoint
from runtime.device.host_command import HostCommand, Placement
from runtime.device.resources import Allocation, Resources
from runtime.kernels.primitives import copy
from runtime.model.buffer import Buffer
from runtime.model.command import CONTEXT, LaunchCommand, RunCommand
from runtime.model.size import MAXIMA
from runtime.model.storage import Storage
from runtime.streams.claims import Results
from runtime.streams.engine import log, may_log_launches
from runtime.streams.failure import Failure, clock
from runtime.streams.ordered_stream import Fence
from runtime.streams.reduce_memory import ReduceMemory
from runtime.streams.tracked_stream import Batch, DriverCall

_CAPACITY = MAX_DEPTH // 2  # unfinished driver calls beyond which `submit` waits
_PAUSE_EVERY = 128  # driver calls, after which `submit` lets other tasks run and looks for room
_STATUS_WORDS = 1024  # more than can be unfinished, so that each launch has its own


class RunQueueEvent:
    """The point that a queue had reached when `record` was called, and no other."""

    def __init__(self, batch: Batch, fence: Fence | None) -> None:
        self._batch, self._fence, self._recorded_at = batch, fence, clock()

    def __await__(self) -> Generator[Any, None, None]:
        return self._batch.result(self._recorded_at)

    @property
    def done(self) -> bool:
        """Whether the point has been reached. Never blocks."""
        return self._batch.done

    def wait(self) -> None:
        """Block this thread until the point is reached. In async code, await the event."""
        self._batch.block()
        self._batch.raise_error(self._recorded_at)

    async def elapsed_ns(self, start: RunQueueEvent) -> int:
        """Wait for both timer events, and give the time from `start` to this one."""
        if not (self._fence and self._fence.timer and start._fence and start._fence.timer):
            raise ValueError("elapsed_ns needs two events from record(timer=True)")
        engine = self._batch.stream.engine
        if start._batch.stream.engine is not engine:
            raise ValueError("elapsed_ns needs two events of one runner")
        await start
        await self
        engine.check()
        return self._fence.event.elapsed_ns(start._fence.event)


class _Prepared(NamedTuple):
    """All that submitting one launch to one queue needs. The command keeps it for the next time."""

    operation: DriverCall
    launch: Launch
    may_fail: bool


_queue_ids = itertools.count()


class RunQueue:
    """An in-order stream of commands. Awaiting it waits for all that was submitted so far."""

    def __init__(self, resources: Resources, priority: int = 0) -> None:
        self.priority = priority
        self.reduce_memory = ReduceMemory(resources.pool)
        self._resources, self._id = resources, next(_queue_ids)
        self._tracked = resources.tracked_stream(priority)
        self._stream, self._stats = self._tracked.stream, resources.engine.stats
        self._pause_at = self._stream.accepted + _PAUSE_EVERY
        self._statuses: tuple[int, memoryview] | None = None
        self._status_slots = itertools.cycle(range(_STATUS_WORDS))

    def __await__(self) -> Generator[Any, None, None]:
        return self._tracked.last.result(clock())

    def record(self, timer: bool = False) -> RunQueueEvent:
        """Mark all the work submitted so far."""
        return RunQueueEvent(*self._tracked.fence(timer))

    def wait_for_event(self, event: RunQueueEvent) -> None:
        """Order later work after `event`. The host goes on."""
        if not isinstance(event, RunQueueEvent):
            raise TypeError(f"wait_for_event takes an event from queue.record(), not {event!r}")
        if event._batch.stream.engine is self._stream.engine:
            self._tracked.follow(event._batch)
        else:
            self._tracked.submit_host(lambda step: step.call(event.wait), {})

    async def submit(self, command: RunCommand) -> None:
        """Return once the command is queued. If this is cancelled, it was not queued."""
        try:
            prepared = command.prepared[self._id]
        except (AttributeError, KeyError):
            prepared = None
        if prepared is None:
            if isinstance(command, HostCommand):
                return await self._submit_task(command)
            prepared = await self._prepare(command)
        if self._stream.accepted >= self._pause_at:
            await self._make_room()
        if prepared.may_fail:
            self._submit_checked(command, prepared)
        else:
            self._tracked.submit(prepared.operation)
        self._stats.launches += 1
        if may_log_launches():
            log.debug("launch %s, grid %s, block %s", command.name, *prepared.launch[1:3])
        return None

    async def _make_room(self) -> None:
        await checkpoint()
        stream = self._stream
        while not (oldest := self._tracked.oldest()).poll():
            if stream.accepted - oldest.position < _CAPACITY:
                break
            await oldest.wait()
        self._pause_at = stream.accepted + _PAUSE_EVERY

    async def _reserve(self, command: RunCommand) -> None:
        if command.variables:
            raise ValueError(f"{command.name} uses a graph's size, so only that graph can run it")
        await self._resources.reserve(command.reads + command.writes, command.writes)

    async def _prepare(self, command: RunCommand) -> _Prepared:
        if not isinstance(command, LaunchCommand):
            raise TypeError(f"submit takes a command, such as f.command(n, ...), not {command!r}")
        resources, may_fail = self._resources, command.may_fail
        await self._reserve(command)
        await resources.loader.load([(command.program, "plain")])
        if may_fail and self._statuses is None:
            block = await resources.pool.allocate(8 * _STATUS_WORDS, "pinned")
            self._statuses = self._statuses or (block.address, block.words(_STATUS_WORDS))
        needed = command.workspace(resources.target)
        workspace = await self.reduce_memory.reserve(needed, self._tracked) if needed else None
        context = (workspace.address if workspace else 0, 0, 0)
        launch = resources.loader.launch(command, resources.locate, MAXIMA, context)
        claims = self._tracked.claims(command.reads, command.writes)
        operation = DriverCall(
            self._stream.native.prepare(launch), claims, workspace, _results(command)
        )
        command.prepared = {self._id: (prepared := _Prepared(operation, launch, may_fail))}
        return prepared

    def _submit_checked(self, command: RunCommand, prepared: _Prepared) -> None:
        """A launch that may fail needs a status word of its own each time."""
        assert self._statuses
        (address, statuses), slot = self._statuses, next(self._status_slots)
        engine, launch = self._stream.engine, prepared.launch
        workspace, _, guard = CONTEXT.unpack(launch.words[-CONTEXT.size :])
        words = launch.words[: -CONTEXT.size] + CONTEXT.pack(workspace, address + 8 * slot, guard)
        statuses[slot] = 0

        def ask() -> list[Failure]:
            error = command.error(statuses[slot]) if statuses[slot] else None
            return [engine.failure(error)] if error else []

        issue = self._stream.native.prepare(launch._replace(words=words))
        self._tracked.submit_fallible(prepared.operation._replace(issue=issue), ask)

    async def _submit_task(self, original: HostCommand) -> None:
        resources, tracked = self._resources, self._tracked
        await self._reserve(original)
        copies: list[LaunchCommand] = []

        def private(buffer: Buffer, untrusted: bool) -> Buffer:
            if untrusted:
                spare = Buffer(Allocation(resources, buffer.layout().shape, buffer.dtype))
                copies.append(copy(buffer, buffer := spare))
            return buffer

        task = cast(HostCommand, original.with_private_reads(private))
        prepared = [await self._prepare(command) for command in copies]
        await resources.loader.load([(each, "plain") for each in task.helpers(resources.target)])
        await self._make_room()
        placement = Placement(resources, _locate)
        with resources.engine.lock:  # so that no other work comes between the copies and the task
            for each in prepared:
                tracked.submit(each.operation)
            tracked.submit_host(
                partial(task.run, placement=placement, may_write=lambda: True),
                tracked.claims(original.reads + task.reads, task.writes),
                _results(task),
                task.needs_results(resources.target),
            )
        log.debug("task %s", task.name)


def _results(command: RunCommand) -> Results:
    fresh = [b for b in command.writes if not any(map(b.overlaps, command.reads))]
    replaced = [b for b in command.replaces if not any(map(b.overlaps, command.reads))]
    return Results(replaced, [b for b in fresh if b not in replaced])


def _locate(storage: Storage) -> tuple[int, object]:
    assert isinstance(storage, Allocation)
    return storage.resources.locate(storage), storage.owner
