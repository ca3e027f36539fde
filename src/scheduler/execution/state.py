"""States: the Arrays that a call passes in, for its run to update in place."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol

from runtime import Array, Buffer, Size, copy
from runtime.lowlevel import Converter, LaunchCommand, Resources, Sizes, Storage
from scheduler.execution.signature import Signature
from scheduler.ir.storage import State
from scheduler.launching.memory import InstanceMemory
from scheduler.planning.layout import StatePlan

_Step = Callable[[], object]


class StateCheck:
    """Refuses a call whose states cannot be updated in place, before it takes an instance."""

    def __init__(self, resources: Resources, signature: Signature) -> None:
        snapshot = signature.snapshot
        self._resources, self._signature, self._inputs = resources, signature, snapshot.inputs
        self._states = {name: s for name, s in self._inputs.items() if isinstance(s, State)}
        self._others = [name for name in self._inputs if name not in self._states]
        self._residents: dict[Storage, dict[object, Buffer]] = {}
        for command in [*(node.command for node in snapshot.dag), *snapshot.outputs]:
            for buffer in command.reads + command.writes if command else ():
                if buffer.storage.resident:
                    self._residents.setdefault(buffer.storage, {})[buffer.bounds] = buffer

    def __call__(self, inputs: dict[str, Any]) -> None:
        if inputs.keys() != self._inputs.keys():
            raise self._signature.mismatch(inputs)
        given: list[tuple[str, Buffer]] = []
        for name in self._others:
            if not isinstance(inputs[name], Array) and Converter.on_device(inputs[name]):
                inputs[name] = self._signature.normalised(name, inputs[name])
            if isinstance(inputs[name], Array):
                given.append((self._inputs[name].name, inputs[name]))
        for name, state in self._states.items():
            array = self._checked(state, inputs[name])
            residents = [
                (f"the graph's own Array {each!r}", each)
                for storage in (array.storage, *array.storage.aliases)
                for each in self._residents.get(storage, {}).values()
            ]
            for label, other in given + residents:
                if array.overlaps(other) or other.storage in array.storage.aliases:
                    raise ValueError(
                        f"{state.name} overlaps {label}; a run updates a state in place, so pass "
                        "a separate Array or a part that nothing else in the run uses"
                    )
            given.append((state.name, array))

    def _checked(self, state: State, value: object) -> Array:
        if not isinstance(value, Array):
            raise TypeError(
                f"{state.name} is updated in place, so it takes an Array, not a "
                f"{type(value).__name__}: make one with `runner.zeros` or `await runner.array(x)`"
            )
        if value.dtype != state.dtype or not _fits(value.shape, state.shape):
            raise TypeError(
                f"{state.name} takes an Array of {state.dtype}{list(state.shape)}"
                + ("" if state.fixed else f", up to {list(state.shape_at({}))}")
                + f", not {value!r}"
            )
        if value.readonly:
            raise TypeError(f"{state.name} is updated in place, and {value!r} is read-only")
        self._resources.own_allocation(value)
        return value


def _fits(shape: tuple[int, ...], wanted: tuple[int | Size, ...]) -> bool:
    return shape == wanted or (
        len(shape) == len(wanted)
        and all(
            have <= want.max if isinstance(want, Size) else have == want
            for have, want in zip(shape, wanted, strict=True)
        )
    )


class StateUser(Protocol):
    """What a state's port needs of a run. `RunState` documents these."""

    instance: Any
    claims: Any
    replaced: Sequence[Buffer]

    def hold(self, thing: object) -> None: ...
    def surround(self, before: _Step, after: _Step | None) -> None: ...


class StatePort:
    """Claims the Array, and points the kernels at it.

    They were compiled for packed memory, and a captured task for one address. An Array that will
    not do is copied in at the start of the run and back at its end, under the same claim.
    """

    def __init__(self, memory: InstanceMemory, plan: StatePlan, sizes: Sizes) -> None:
        self.name, self._plan, self._memory = plan.name, plan, memory
        self._resources, self._stream = memory.resources, memory.stream()
        self._nbytes = plan.storage.nbytes(sizes)
        self._writing = [False] * plan.read + [True] * plan.written
        """For each claim that a run makes, whether it is to write."""
        self._location = memory.locations.get(plan.storage)
        """None if it has a fixed place in the instance's memory."""

    def stage(self, array: Array, run: StateUser) -> Awaitable[None] | None:
        storage, stream, plan = array.storage, self._stream, self._plan
        if storage.address is None:  # zeros not yet in use
            return self._reserve(array, run)
        claims = {storage.claim(array.bounds, stream, stream, w): array for w in self._writing}
        run.claims = run.claims | claims
        if storage.taints and plan.replaced and array.exact:
            earlier = run.replaced or self._memory.layout.arrays_replaced
            run.replaced = [*earlier, *[array[key] for key in plan.replaced]]
        if self._location and (array.contiguous or not claims):
            self._location.move(storage.address + array.first_byte, run)
            return None
        return self._use_stand_in(array, run)

    async def _reserve(self, array: Array, run: StateUser) -> None:
        await self._resources.reserve([array])
        if pending := self.stage(array, run):
            await pending

    async def _use_stand_in(self, array: Array, run: StateUser) -> None:
        resources, native, state = self._resources, self._stream.native, self._plan.storage
        if self._location:
            run.hold(block := await resources.pool.allocate(state.nbytes()))
            self._location.move(block.address, run)
        address = self._memory.address(state)
        copy_in: _Step
        copy_back: _Step
        if array.contiguous:
            copy_in = partial(native.copy, array.address, address, self._nbytes)
            copy_back = partial(native.copy, address, array.address, self._nbytes)
        else:
            packed = Buffer(Storage(array.shape, array.dtype, state.name))
            commands: list[LaunchCommand] = [copy(array, packed), copy(packed, array)]
            await resources.loader.load([(each.program, "plain") for each in commands])
            places = {packed.storage: address, array.storage: resources.locate(array.storage)}
            copy_in, copy_back = (
                native.prepare(resources.loader.launch(each, places.__getitem__, {}, (0, 0, 0)))
                for each in commands
            )
        run.surround(copy_in, copy_back if self._plan.written else None)
