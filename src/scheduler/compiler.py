"""From a snapshot to a plan: passes and lowering, then kernels, memory and instances."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from runtime import Array, Runner
from runtime.lowlevel import Job, LaunchCommand, Program, Storage, Task, resolve
from scheduler.execution.admission import Admission
from scheduler.execution.executable import Routine
from scheduler.execution.instance import Instance, Region
from scheduler.execution.signature import Signature
from scheduler.ir.control import Conditional, Test
from scheduler.ir.dag import Dag, Node, successors, walk, without
from scheduler.ir.snapshot import Snapshot
from scheduler.ir.storage import Ready
from scheduler.limits import MAX_INSTANCES, MAX_STREAMS
from scheduler.passes.chain import chained_edges
from scheduler.plan import Mode, Plan
from scheduler.planning.layout import Blueprint
from scheduler.planning.partition import HostLoop, Outline, Outliner

Variant = Literal["plain", "marked", "timed"]
"""What a routine records besides its end: nothing, each output, or each node's start and end."""

# By default a plan has as many instances as are of use and fit these budgets.
_SHARE_OF_MEMORY = 16
_PINNED_BYTES = 32 << 20
_NODES = 4096


@dataclass
class Seat:
    """An instance with the routines that have been built for it."""

    instance: Instance
    routines: dict[Variant, Routine]

    def routine(self, variant: Variant) -> Routine | None:
        """None if it is yet to be built, or has had all the updates that its graph should."""
        routine = self.routines.get(variant)
        return (
            None if routine is None or routine.bindings.updates > routine.max_updates else routine
        )

    def close(self) -> None:
        """*Blocks.*"""
        while self.routines:
            self.routines.popitem()[1].bindings.close()


class Workshop:
    """Builds a plan's routines. Only the plain ones are built before they are asked for."""

    def __init__(
        self,
        runner: Runner,
        blueprint: Blueprint,
        mode: Mode,
        streams: int,
        costs: Mapping[Hashable, float],
    ) -> None:
        self.runner, self.blueprint, self._streams, self._costs = runner, blueprint, streams, costs
        self.mode: Mode = "replay" if mode == "auto" else mode
        self.constants: dict[Storage, Array] = {}
        chaining = self.mode == "replay" and blueprint.target.early_launch and blueprint.optimize
        plain = self._dag("plain")
        self._chained = chained_edges(plain) if chaining else {}
        self.outlines: dict[Variant, Outline] = {"plain": self._outline("plain", plain)}
        self.for_submit: Variant = "marked" if _has_early_output(blueprint.dag) else "plain"

    def _dag(self, variant: Variant) -> Dag:
        def unwanted(node: Node) -> bool:
            command = node.command
            return isinstance(command, Ready) and (variant != "marked" or command.on_device)

        return without(self.blueprint.dag, unwanted)

    def _outline(self, variant: Variant, dag: Dag) -> Outline:
        device, replay = self.runner.engine.device, self.mode == "replay" and variant != "timed"
        outliner = Outliner(
            replay,
            device.target.separate_memory,
            device.target.graph_loops,
            self._streams,
            self._costs,
        )
        return outliner.outline(dag)

    def programs(self, outline: Outline) -> list[tuple[Program, bool]]:
        members = {*self._chained, *self._chained.values()}
        nodes = list(walk(outline.dag))
        driven = {n.command.block.loop for n in nodes if isinstance(n.command, HostLoop)}
        programs: list[tuple[Program, bool]] = []
        for key, command, _, _ in nodes:
            command = command.block if isinstance(command, HostLoop) else command
            command = command.entry if isinstance(command, Conditional) else command
            if isinstance(command, Test):
                steered = self.blueprint.target.separate_memory and command.loop not in driven
                command = command.as_launch(0 if steered else None)
            if isinstance(command, LaunchCommand):
                programs.append((command.program, key in members))
            elif isinstance(command, Task):
                programs += command.programs()
        return programs

    async def build(self, seat: Seat, variant: Variant) -> Routine:
        if variant not in self.outlines:
            outline = await Job(lambda: self._outline(variant, self._dag(variant))).result()
            await self.runner.loader.load(await Job(lambda: self.programs(outline)).result())
            self.outlines.setdefault(variant, outline)
        job = self.runner.engine.offload(lambda: self.routine(seat.instance, variant))
        seat.routines[variant] = await job.result()
        return seat.routines[variant]

    def routine(self, instance: Instance, variant: Variant) -> Routine:
        """*Blocks.*"""
        return Routine(instance, self.outlines[variant], self._chained, variant == "timed")


def _has_early_output(dag: Dag) -> bool:
    """Whether some output for the host can be ready while other work is still running."""
    following = successors(dag)
    work = [not isinstance(node.command, Ready) for node in dag]
    last = {i for i, later in enumerate(following) if work[i] and not any(work[e] for e in later)}
    return any(
        isinstance(node.command, Ready) and not node.command.on_device and not last <= {*node.after}
        for node in dag
    )


def _check_count(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise ValueError(
            f"{name} must be an integer from {least} to the limit of {most}: {value!r}"
        )


def _default_instances(workshop: Workshop) -> int:
    runner, blueprint = workshop.runner, workshop.blueprint
    useful = 32 if blueprint.target.separate_memory else max(4, blueprint.target.processors)
    passing = sum(blueprint.pooled)
    affordable = min(
        useful if workshop.mode == "replay" else 4,
        runner.pool.capacity // _SHARE_OF_MEMORY // (blueprint.device_bytes + passing),
        max(_PINNED_BYTES // blueprint.pinned_bytes, 2),
        max(
            _NODES // (len(blueprint.commands) + 1),
            2 if len(blueprint.commands) < 8 * _NODES else 1,
        ),
    )
    return max(affordable, 1)


async def _stock_pool(runner: Runner, blueprint: Blueprint) -> None:
    """Leave in the pool what the first run will take from it."""
    stock = [await runner.pool.allocate(nbytes) for nbytes in blueprint.pooled]
    tasks = [each for each in blueprint.commands.values() if isinstance(each, Task)]
    copied = [
        resolve(b.nbytes) for task in tasks if task.waits(runner) for b in task.reads + task.writes
    ]
    if copied and blueprint.target.separate_memory:
        stock += [await runner.staging.bounce(nbytes) for nbytes in (0, max(copied))]
    if blueprint.pooled or max(copied, default=0) > blueprint.small:
        await runner.staging.reserve()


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
    engine = runner.engine
    engine.check()
    streams = engine.device.target.streams if streams is None else streams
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

    def design() -> tuple[Workshop, Signature, list[tuple[Program, bool]]]:
        blueprint = Blueprint(snapshot, engine.device.target, optimize)
        signature = Signature(snapshot, blueprint)
        workshop = Workshop(runner, blueprint, mode, streams, dict(costs))
        return workshop, signature, workshop.programs(workshop.outlines["plain"])

    workshop, signature, programs = await Job(design).result()
    blueprint, count = workshop.blueprint, instances or _default_instances(workshop)
    await runner.reserve(blueprint.array_reads + blueprint.array_writes, blueprint.array_writes)
    device = await runner.pool.allocate(count * blueprint.device_bytes)
    pinned = await runner.pool.allocate(count * blueprint.pinned_bytes, "pinned")
    await runner.loader.load(programs)
    for storage in blueprint.constants:
        workshop.constants[storage] = await runner.array(storage.values)
    if blueprint.constants:
        await runner.housekeeping
    await _stock_pool(runner, blueprint)

    def build_seats() -> list[Seat]:
        seats = []
        for number in range(count):
            regions = (
                Region(device, number * blueprint.device_bytes),
                Region(pinned, number * blueprint.pinned_bytes),
            )
            instance = Instance(runner, blueprint, workshop.constants, *regions)
            seats.append(Seat(instance, {"plain": workshop.routine(instance, "plain")}))
            for queue in instance.queues.values():
                queue.warm_up()
        return seats

    seats = await engine.offload(build_seats).result()
    return Plan(workshop, signature, Admission(engine, seats, max_waiting))
