"""The state that one open runner's queues, events and arrays share."""

from __future__ import annotations

import logging
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from runtime.backends.interface import Device, Event, Stream
from runtime.concurrency.wakeups import Job, Jobs, LoopHandle
from runtime.concurrency.workers import workers
from runtime.errors import DeviceError
from runtime.streams.completion import Point, Poller, wait_for_push

if TYPE_CHECKING:
    from runtime.streams.event import RunQueueEvent
    from runtime.streams.ordered_stream import Timeline

log = logging.getLogger("anabranch")


class Closable(Protocol):
    def close(self) -> None: ...


Result = TypeVar("Result")
Native = TypeVar("Native", bound=Closable)


@dataclass(slots=True)
class Stats:
    """What a runner has done since it opened."""

    launches: int = 0
    """Kernels launched, from queues and plans. A loop's body counts once a run."""
    loads: int = 0
    """Kernels loaded, whether compiled or found in the disk cache."""
    allocations: int = 0
    """Blocks taken from the system rather than the pool."""
    reserved_bytes: int = 0
    """Memory that the pool holds now, in use or idle."""


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_stalls: defaultdict[object, Jobs] = defaultdict(Jobs)


class Engine:
    """One device, as a runner's parts see it. Blocking calls reach the device only through here."""

    def __init__(self, device: Device, loop: LoopHandle) -> None:
        """*Blocks*, and needs the device current."""
        self.device, self.loop = device, loop
        self.gpu = device.target.separate_memory
        self.stats = Stats()
        self.broken: Exception | None = None
        self.closing = self.orphaned = False
        self.lock = threading.RLock()
        """Held wherever order is decided or work is issued, and never across an await."""
        self.jobs = Jobs()
        self.stalls = _stalls[device.info.policy, device.info.id] if self.gpu else Jobs()
        """Calls that block every launch on this device, from any runner."""
        self.active: set[Timeline] = set()
        """Queues with unfinished work, which this keeps alive, and all that the work uses."""
        self.turn = 0
        """Changes whenever hazards may have to be worked out afresh."""
        self.last_to_claim: object = None
        self.spare_events: tuple[list[Event], list[Event]] = ([], [])
        self.spare_streams: defaultdict[int, list[Stream]] = defaultdict(list)
        self.natives: dict[Closable, None] = {}
        self.wait: Callable[[Sequence[Point]], Coroutine[Any, Any, None]] = (
            Poller().wait if self.gpu else partial(wait_for_push, device)
        )
        device.connect(lambda: None, self.active)
        self._probe = self.own(device.event(False))
        self.own(device.stream(0)).record(self._probe)
        _engines.add(self)

    def probe(self) -> None:
        """Raise if the device has faulted, which shows only to someone who queries it."""
        self.check()
        with self.device:
            self._probe.done()

    def check(self) -> None:
        if self.broken:
            raise type(self.broken)(*self.broken.args)
        if fault := self.device.fault:
            raise DeviceError(f"the device has faulted; the first error was: {fault}") from fault

    def own(self, native: Native) -> Native:
        """Close a stream, event or graph with the runner, unless it is disowned first."""
        self.natives[native] = None
        return native

    def disown(self, natives: Sequence[Closable]) -> None:
        """Close these now, in the calling thread."""
        with self.device:
            for native in natives:
                if self.natives.pop(native, True) is None:
                    native.close()

    def discard(self, natives: Sequence[Closable]) -> None:
        """Close these soon. A finaliser may call this."""
        if natives and not self.broken and not sys.is_finalizing():
            workers.start(self.jobs.counted(lambda: self.disown(natives)))

    def offload(self, call: Callable[[], Result], *, stalls: bool = False) -> Job[Result]:
        """Make a blocking call in a worker thread, with the device current.

        If it `stalls` other threads' launches too, queues hold theirs back until it ends.
        """

        def on_device() -> Result:
            with self.device:
                return call()

        with self.lock:
            counted = self.jobs.counted(on_device)
            return Job(self.stalls.counted(counted) if stalls and self.gpu else counted)

    def stream(self, priority: int) -> Stream:
        spare = self.spare_streams[priority]
        return spare.pop() if spare else self.own(self.device.stream(priority))

    def event(self, timer: bool) -> Event:
        spare = self.spare_events[timer]
        return spare.pop() if spare else self.own(self.device.event(timer))

    def tidy(self) -> list[RunQueueEvent]:
        """Let go of all that finished work holds. Give each busy queue's latest issued event."""
        with self.lock:
            return [event for queue in list(self.active) if (event := queue._catch_up())]


def _orphan_engines() -> None:
    _stalls.clear()
    for engine in _engines:
        engine.lock = threading.RLock()
        engine.orphaned = True
        engine.broken = DeviceError(
            "this runner was opened before a fork and belongs to the parent process; "
            "open a runner after forking, or use the 'spawn' start method"
        )


os.register_at_fork(after_in_child=_orphan_engines)
