"""Building a plan's executables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Literal, TypeAlias

from runtime.lowlevel import Program, Resources, Sizes, Start
from scheduler.execution.executable import Executable
from scheduler.execution.instance import Instance, Variant
from scheduler.execution.recording_instance import RecordingInstance
from scheduler.execution.signature import Signature
from scheduler.ir.dag import Dag, Node, successors, without
from scheduler.launching.memory import InstanceMemory
from scheduler.launching.parts import ExecutableParts
from scheduler.launching.recorders import Recorders
from scheduler.passes.chain import Chains, find_chains
from scheduler.planning.layout import PlanLayout
from scheduler.planning.partition import Partition, Partitioner

Mode: TypeAlias = Literal["auto", "streams", "replay"]


class ExecutableFactory:
    """Plain executables are built when a plan compiles, and the others when first asked for."""

    def __init__(
        self,
        resources: Resources,
        layout: PlanLayout,
        mode: Mode,
        streams: int,
        costs: Mapping[Hashable, float],
    ) -> None:
        self.resources, self.layout, self._streams, self._costs = resources, layout, streams, costs
        self.mode: Mode = "replay" if mode == "auto" else mode
        chaining = self.mode == "replay" and layout.optimize
        plain = self._dag("plain")
        self._chains = find_chains(plain, layout.target) if chaining else Chains({}, {})
        self.partitions: dict[Variant, Partition] = {"plain": self._partition("plain", plain)}
        self._loaded: set[Variant] = {"plain"}  # compiling loads its kernels
        self.records = self.mode == "replay" and bool(layout.recorded)
        """Whether its native graphs hold recordings of other libraries' work."""

    def _dag(self, variant: Variant) -> Dag:
        """Without the nodes for the outputs that it records no event for."""
        unmarked = {r for r in self.layout.outputs if variant != "marked" or r.on_device}
        return without(self.layout.dag, lambda node: node.command in unmarked)

    def _partition(self, variant: Variant, dag: Dag) -> Partition:
        replay = self.mode == "replay" and variant != "timed"
        return Partitioner(self.layout.target, replay, self._streams, self._costs).partition(dag)

    def has_early_output(self) -> bool:
        """Whether some output for the host can be ready while other work is still running."""
        dag, outputs = self.layout.dag, set(self.layout.outputs)
        work = [node.command not in outputs for node in dag]
        last = {
            i
            for i, later in enumerate(successors(dag))
            if work[i] and not any(work[e] for e in later)
        }
        for_host = {ready for ready in outputs if not ready.on_device}
        return any(node.command in for_host and not last <= {*node.after} for node in dag)

    def programs(self, variant: Variant = "plain") -> dict[tuple[Program, Start], list[Node]]:
        """The kernels to load, each with how it starts, and the nodes that use them."""
        partition, users = self.partitions[variant], defaultdict(list)
        for node, program in self._programs(partition.dag, partition.replay, None):
            users[program, self._chains.starts.get(node.key, "plain")].append(node)
        return users

    def _programs(
        self, dag: Dag, replay: bool, condition: int | None
    ) -> Iterator[tuple[Node, Program]]:
        target = self.layout.target
        for node in dag:
            if nested := node.nested:
                # A native loop's tests set its handle, whose value does not change their code.
                native = nested.entry and not nested.needs_host(target, replay)
                inner = [Node(nested.entry, nested.entry, ()), *nested.body]
                yield from self._programs(
                    inner, replay, 0 if native and target.driver_streams else None
                )
            elif command := node.command:
                launch = command.as_launch(condition)
                programs = [launch.program] if launch else command.helpers(target)
                yield from ((node, program) for program in programs)

    def instance(self, memory: InstanceMemory, signature: Signature) -> Instance:
        """A new one, with its plain executable. It blocks, so call it from a worker thread."""
        instance = (RecordingInstance if self.records else Instance)(memory, signature)
        instance.build_now("plain", partial(self._executable, "plain"))
        return instance

    def _executable(
        self, variant: Variant, memory: InstanceMemory, recorders: Recorders | None, sizes: Sizes
    ) -> Executable:
        parts = ExecutableParts(memory, self._chains, variant == "timed", recorders, sizes)
        return Executable(parts, self.partitions[variant])

    async def build(self, instance: Instance, variant: Variant) -> None:
        offload = self.resources.engine.offload
        if variant not in self.partitions:
            partition = await offload(lambda: self._partition(variant, self._dag(variant))).result()
            self.partitions.setdefault(variant, partition)
        if variant not in self._loaded:
            await self.resources.loader.load(await offload(lambda: self.programs(variant)).result())
            self._loaded.add(variant)
        await instance.build(variant, partial(self._executable, variant))
