"""Plans whose runs are spread over the workers of a Dask cluster.

A worker plugin carries the graph, so Dask delivers it once to each worker, late joiners too. A run
is one Dask task, so Dask places it, moves its data and retries it. It may import any other folder.
"""

from __future__ import annotations

import inspect
import pickle
import uuid
import weakref
from contextlib import suppress
from functools import partial
from typing import Any, Self

import anyio

from runtime import Policy, Runner
from runtime.lowlevel import concurrency
from scheduler.extras import from_extra
from scheduler.graph import Graph
from scheduler.ir.dag import walk
from scheduler.ir.snapshot import Snapshot
from scheduler.ir.storage import State

with from_extra("cluster"):
    import cloudpickle
    import dask
    from distributed import Client, Future
    from distributed.client import FutureCancelledError
    from distributed.utils_comm import retry

    from scheduler.cluster.worker import PlanPlugin, UnfitWorker, run_on_worker

__all__ = ["ClusterPlan", "distribute"]

# Each fault restarts a worker. Fewer than Dask's limit of deaths lets unrelated tasks survive.
_RETRIES = 2
# Inputs go inside the task, since scattered data is lost with its worker. Dask warns of that.
_ANY_SIZE = {"distributed.admin.large-graph-warning-threshold": "1 PB"}
_CANCELLED = "the run was cancelled: its plan or its client has closed"


async def distribute(
    graph: Graph, client: Client, *, policy: Policy | None = None, **options: Any
) -> ClusterPlan:
    """Compile a graph on every worker, for a `Runner(policy)`, with `Graph.compile`'s options."""
    if not isinstance(graph, Graph):
        raise TypeError(f"distribute takes a Graph, not a {type(graph).__name__}")
    if not (isinstance(client, Client) and client.asynchronous):
        raise TypeError(f"distribute takes a Client(..., asynchronous=True), not {client!r}")
    Runner(policy)  # never opened here: it checks the policy
    inspect.signature(graph.compile).bind(None, **options)
    _check_portable(graph.snapshot())
    pickled_graph = await anyio.to_thread.run_sync(_pack, graph, options)
    plugin, plan = PlanPlugin(pickled_graph, policy), ClusterPlan(client)
    try:
        # Registering fails if any worker is lost meanwhile.
        await retry(partial(client.register_plugin, plugin, plan.name), _RETRIES, 0.1, 1)
    except BaseException:
        await plan.aclose()
        raise
    return plan


class ClusterPlan:
    """Made by `distribute`. Closing it, or dropping it, releases the workers' memory."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.name = f"anabranch_{uuid.uuid4().hex[:12]}"
        """That of its worker plugin, and the prefix of its tasks' keys."""
        self._runs: set[Future[Any]] = set()
        self._calls, self._cancelled = 0, False
        self._call_ended, self._suspects = concurrency.Condition(), anyio.Lock()
        assert client.loop
        self._dropped = weakref.finalize(self, client.loop.add_callback, _evict, client, self.name)
        self._dropped.atexit = False

    async def __call__(self, /, **inputs: object) -> dict[str, Any]:
        """Run once on some worker, and give the outputs by name."""
        if not self._dropped.alive:
            raise RuntimeError("this plan is closed")
        # As bytes the inputs are a copy, and Dask does not search them for tasks.
        packed = pickle.dumps(inputs, pickle.HIGHEST_PROTOCOL)
        self._calls += 1
        try:
            try:
                result = await self._attempt(packed, 0)
            except UnfitWorker:
                # Every run on a device fails with it. One at a time, only the culprit does again.
                async with self._suspects:
                    result = await self._attempt(packed, _RETRIES - 1)
        except UnfitWorker as error:
            result = error.args[0]
        finally:
            self._calls -= 1
            self._call_ended.notify()
        if isinstance(result, bytes):
            raise pickle.loads(result)
        return result

    async def _attempt(self, inputs: bytes, retries: int) -> dict[str, Any] | bytes:
        if self._cancelled:
            raise RuntimeError(_CANCELLED)
        key = f"{self.name}-{uuid.uuid4().hex}"
        with dask.config.set(_ANY_SIZE):
            run = self.client.submit(
                run_on_worker, self.name, key, inputs, key=key, retries=retries
            )
        self._runs.add(run)
        try:
            result: dict[str, Any] | bytes = await run
        except FutureCancelledError as error:
            raise RuntimeError(_CANCELLED) from error
        finally:
            run.release()
            self._runs.remove(run)
        return result

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *exception: object) -> None:
        await self.aclose(wait=kind is None)

    async def aclose(self, wait: bool = True) -> None:
        """Refuse new callers, let the runs in flight end, and release the workers' memory.

        Without `wait`, or if this is cancelled, those runs are cancelled.
        """
        first = self._dropped.detach()
        try:
            await self._call_ended.until(lambda: not (wait and self._calls))
        finally:
            self._cancelled = True
            with anyio.CancelScope(shield=True):
                if self._runs:
                    await self.client.cancel(list(self._runs))
                if first:
                    await _evict(self.client, self.name)


async def _evict(client: Client, name: str) -> None:
    # These hold nothing of the plan: a worker that is lost meanwhile (OSError), one that joins too
    # late to be sent it (KeyError), and a cluster that never had it (ValueError).
    with suppress(OSError, KeyError, ValueError):
        if client.status == "running":
            await client.unregister_worker_plugin(name)


def _check_portable(snapshot: Snapshot) -> None:
    for storage in snapshot.inputs.values():
        if isinstance(storage, State):
            raise ValueError(
                f"{storage.name} takes an Array, which lives on one runner and cannot be "
                "distributed; make it an input, and give its new values as an output"
            )
    users = [(f"node {node.key!r}", node.command) for node in walk(snapshot.dag)]
    for what, command in users + [(f"output {each.name!r}", each) for each in snapshot.outputs]:
        for buffer in command.reads + command.writes if command else ():
            if buffer.storage.resident:
                raise ValueError(
                    f"{what} uses the Array {buffer!r}, which lives on one runner and cannot be "
                    "distributed; make it an input, or a constant if it does not change"
                )
    for ready in snapshot.outputs:
        if ready.on_device:
            raise ValueError(
                f"output {ready.name!r} is on='device', and an Array cannot leave its worker"
            )


def _pack(graph: Graph, options: dict[str, Any]) -> bytes:
    try:
        pickled_graph: bytes = cloudpickle.dumps((graph, options))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"the graph's keys, tasks and their arguments must pickle to reach a worker: {error}"
        ) from error
    return pickled_graph
