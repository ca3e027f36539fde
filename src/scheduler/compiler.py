"""From a snapshot to a plan: passes and lowering, then kernels, memory and instances."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import get_args

from runtime import Array, Runner
from runtime.lowlevel import Resources, Storage, Target, resources_of
from scheduler.execution.admission import Admission
from scheduler.execution.factory import ExecutableFactory, Mode
from scheduler.execution.instance import Instance
from scheduler.execution.signature import Signature
from scheduler.execution.state import StateCheck
from scheduler.ir.dag import walk
from scheduler.ir.snapshot import Snapshot
from scheduler.launching.memory import InstanceMemory, Share
from scheduler.limits import MAX_INSTANCES, MAX_STREAMS
from scheduler.plan import Plan, PlanWithEffects, PlanWithStates
from scheduler.planning.layout import PlanLayout

# By default a plan has as many instances as are of use and fit these budgets.
_SHARE_OF_MEMORY = 16
_PINNED_BYTES = 32 << 20
_NODES = 4096


def _check_count(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise ValueError(
            f"{name} must be an integer from {least} to the limit of {most}: {value!r}"
        )


def _default_instances(factory: ExecutableFactory) -> int:
    layout, nodes = factory.layout, len(factory.layout.commands)
    each = layout.device_bytes + layout.library_bytes + sum(layout.pooled)
    # A library keeps a cache and a workspace for each stream that it records on, beside its pool.
    is_light = factory.mode == "replay" and not any(task.is_task for task in layout.recorded)
    affordable = min(
        layout.target.concurrent_runs if is_light else 4,
        factory.resources.pool.capacity // _SHARE_OF_MEMORY // each,
        max(_PINNED_BYTES // layout.pinned_bytes, 2),
        max(_NODES // (nodes + 1), 2 if nodes < 8 * _NODES else 1),
    )
    return max(affordable, 1)


async def _share_out(
    resources: Resources, layout: PlanLayout, count: int
) -> list[tuple[Share, Share]]:
    """Device memory and pinned memory for each of some instances."""
    device = await resources.pool.allocate(count * layout.device_bytes)
    pinned = await resources.pool.allocate(count * layout.pinned_bytes, "pinned")
    pinned.share()  # callers copy through it with no lock, even while the runner closes
    return [
        (Share(device, number * layout.device_bytes), Share(pinned, number * layout.pinned_bytes))
        for number in range(count)
    ]


async def _stock_pool(resources: Resources, layout: PlanLayout) -> None:
    """Leave in the pool what a run will take from it, while its caller holds the last results."""
    pool, staging = resources.pool, resources.staging
    stock: list[object] = [await pool.allocate(nbytes) for nbytes in layout.pooled]
    if layout.target.separate_memory:
        tasks = [each for each in layout.commands.values() if each.needs_host(layout.target, True)]
        sides = [buffers for task in tasks for buffers in (task.reads, task.writes) if buffers]
        copied = [sum(Target.aligned(b.storage.nbytes()) for b in buffers) for buffers in sides]
        stock += [await staging.result(nbytes) for nbytes in 2 * layout.downloaded]
        stock += [await staging.bounce(nbytes) for nbytes in ({0, max(copied)} if copied else ())]
        if any(each.storage.nbytes() > each.room for each in layout.inputs):
            await staging.reserve_chunks()


async def compile_plan(
    snapshot: Snapshot,
    runner: Runner,
    streams: int | None,
    mode: Mode,
    optimize: bool,
    instances: int | None,
    max_waiting: int,
    costs: Mapping[Hashable, float],
) -> Plan:
    if not isinstance(runner, Runner):
        raise TypeError(f"a graph is compiled for a Runner, not for {runner!r}")
    resources = resources_of(runner)
    engine = resources.engine
    engine.check()
    streams = resources.target.streams if streams is None else streams
    if mode not in get_args(Mode):
        raise ValueError(f"the mode is one of {get_args(Mode)}, not {mode!r}")
    _check_count("streams", streams, 1, MAX_STREAMS)
    _check_count("instances", 1 if instances is None else instances, 1, MAX_INSTANCES)
    _check_count("max_waiting", max_waiting, 0, 2**31)
    keys = {node.key for node in walk(snapshot.dag)} if costs else set()
    for key, seconds in costs.items():
        if key not in keys:
            raise ValueError(f"costs names {key!r}, which is not a node with a command")
        if not 0 <= seconds < math.inf:
            raise ValueError(f"costs are finite seconds, and that of {key!r} is {seconds}")

    def design() -> tuple[ExecutableFactory, Signature]:
        layout = PlanLayout(snapshot, resources.target, optimize)
        signature = Signature(resources, snapshot, layout)
        return ExecutableFactory(resources, layout, mode, streams, dict(costs)), signature

    factory, signature = await engine.offload(design).result()
    layout = factory.layout
    await resources.reserve(layout.array_reads + layout.array_writes, layout.array_writes)
    # What recordings take is known only once one instance has been built.
    measure_first = instances is None and factory.records
    shares = await _share_out(
        resources, layout, 1 if measure_first else instances or _default_instances(factory)
    )
    await resources.loader.load(await engine.offload(factory.programs).result())
    constants: dict[Storage, Array] = {}
    for storage in layout.constants:
        constants[storage] = await runner.array(storage.values)
    if constants:  # runs do not claim them, so they must have arrived
        arrival = resources.tracked_stream()
        arrival.touch(list(constants.values()))
        await arrival
    await _stock_pool(resources, layout)

    def build(shares: list[tuple[Share, Share]]) -> list[Instance]:
        memories = [InstanceMemory(resources, layout, constants, *each) for each in shares]
        return [factory.instance(memory, signature) for memory in memories]

    built = await engine.offload(lambda: build(shares)).result()
    if measure_first and (more := _default_instances(factory) - 1):
        others = await _share_out(resources, layout, more)
        built += await engine.offload(lambda: build(others)).result()

    def build_plan() -> Plan:
        admission = Admission(resources, built, max_waiting, layout.has_effects)
        if layout.states:
            check = StateCheck(resources, signature)
            return PlanWithStates(factory, signature, admission, check)
        return (PlanWithEffects if layout.has_effects else Plan)(factory, signature, admission)

    return await engine.offload(build_plan).result()
