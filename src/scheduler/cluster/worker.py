"""The part of a distributed plan that lives on a Dask worker, and runs on its event loop."""

from __future__ import annotations

import asyncio
import pickle
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from distributed import Reschedule, Worker, WorkerPlugin, get_worker
from distributed.core import Status, error_message

from runtime import Policy, Runner
from scheduler.plan import Plan


@dataclass
class _SharedRunner:
    """A worker's runner, which is open while any plan uses it."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    runner: Runner | None = None
    users: set[PlanPlugin] = field(default_factory=set)


_runners: WeakKeyDictionary[Worker, defaultdict[str | None, _SharedRunner]] = WeakKeyDictionary()


class UnfitWorker(Exception):
    """The worker cannot serve the plan, and is leaving. Its argument is the pickled reason."""


class PlanPlugin(WorkerPlugin):
    """Holds one plan on one worker."""

    def __init__(self, pickled_graph: bytes, policy: Policy | None) -> None:
        """`pickled_graph` has its options too. Until loaded, a bad one cannot stop a worker."""
        self._pickled_graph, self._policy = pickled_graph, policy
        self._plan: Plan | None = None
        self._error: Exception = RuntimeError("this plan is closed")
        self._failed = False
        self._scopes: dict[object, anyio.CancelScope] = {}

    async def setup(self, worker: Worker) -> None:
        shared = self._shared = _runners.setdefault(worker, defaultdict(_SharedRunner))[
            self._policy
        ]
        async with shared.lock:
            shared.users.add(self)
            try:
                graph, options = await anyio.to_thread.run_sync(pickle.loads, self._pickled_graph)
                shared.runner = shared.runner or await Runner(self._policy).__aenter__()
                self._plan = await graph.compile(shared.runner, **options)
            except Exception as error:
                self._error, self._failed = error, True  # a late joiner's is heard by its first run
                raise
            finally:
                self._pickled_graph = b""

    async def teardown(self, worker: Worker) -> None:
        shared = self._shared
        async with shared.lock:
            shared.users.remove(self)
            if self._plan:
                await self._plan.aclose(wait=False)
                self._plan = None
            if shared.runner and not shared.users:
                runner, shared.runner = shared.runner, None
                await runner.aclose(wait=False)
            elif shared.runner and shared.runner.healthy:
                await shared.runner.trim()

    def transition(self, key: object, start: str, finish: str, **details: Any) -> None:
        """Dask would let a task that nobody wants run to its end."""
        if finish == "released" and key in self._scopes:
            self._scopes[key].cancel()

    async def run(self, worker: Worker, key: object, inputs: bytes) -> dict[str, Any] | bytes:
        """The outputs, or the pickled error. Only what another worker might not meet is raised."""
        try:
            with anyio.CancelScope() as self._scopes[key]:
                if self._plan is None:
                    raise self._error.with_traceback(None)
                return await self._plan(**pickle.loads(inputs))
        except (Exception, SystemExit) as error:
            pickled: bytes = error_message(error)["exception"].data
            runner = self._shared.runner
            if self._failed or (runner and not runner.healthy):
                _retire(worker)
                raise UnfitWorker(pickled) from None
            return pickled
        finally:
            del self._scopes[key]
        raise Reschedule  # which does nothing, unless the scheduler has asked for it again


def _retire(worker: Worker) -> None:
    """Only a new process clears a fault, so have the nanny start one. With none, just leave."""

    async def leave() -> None:
        if worker.nanny:
            with suppress(OSError):  # this process ends before the answer comes
                await worker.rpc(str(worker.nanny)).restart(reason="device-fault")
        else:
            await worker.close(reason="device-fault")

    if worker.status in (Status.running, Status.paused):
        # The scheduler hears this before it hears of the failed run, so it retries elsewhere.
        worker.status = Status.closing_gracefully
        worker.loop.add_callback(leave)


async def run_on_worker(name: str, key: str, inputs: bytes) -> dict[str, Any] | bytes:
    worker = get_worker()
    plugin = worker.plugins[name]
    assert isinstance(plugin, PlanPlugin)
    return await plugin.run(worker, key, inputs)
