"""One set of a plan's buffers and streams. It serves one run at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime import Array, Runner, RunQueue
from runtime.lowlevel import (
    Allocation,
    Block,
    Failure,
    Scope,
    Sizes,
    Storage,
    Stream,
    convert,
    resolve,
)
from scheduler.execution.signature import Value
from scheduler.ir.control import Loop, Test
from scheduler.ir.storage import Ready
from scheduler.planning.layout import Blueprint, Inlet

_CLOSED = "the runner was closed before all of this run had run"
_BYTE = np.dtype(np.uint8)


class Region(NamedTuple):
    """The part of a plan's block that one instance has."""

    block: Block
    offset: int


@dataclass(slots=True)
class Staged:
    """What one run has in place of the instance's own memory."""

    inputs: list[Array]
    results: dict[str, Array]


class Instance:
    def __init__(
        self,
        runner: Runner,
        blueprint: Blueprint,
        constants: Mapping[Storage, Array],
        device: Region,
        pinned: Region,
    ) -> None:
        self.runner, self.blueprint = runner, blueprint
        self._device, self._pinned, self._constants = device, pinned, constants
        self.base = base = device.block.address + device.offset
        self.pinned_base = pinned_base = pinned.block.address + pinned.offset
        self.memory = pinned.block.view((blueprint.pinned_bytes,), _BYTE, pinned.offset)
        """Its pinned memory."""

        self.addresses = {storage: base + offset for storage, offset in blueprint.offsets.items()}
        self.addresses |= {storage: pinned_base + at for storage, at in blueprint.pinned.items()}
        self.addresses |= {storage: array.address for storage, array in constants.items()}
        for array in blueprint.array_reads + blueprint.array_writes:
            self.addresses[array.storage] = runner.locate(array.storage)
        self.movable = [ready.buffer.storage for ready in blueprint.outputs]
        self.movable += [inlet.storage for inlet in blueprint.inlets if not inlet.resident]
        """The storages whose addresses may change from run to run."""
        self.addresses |= {inlet.storage: self._home(inlet) for inlet in blueprint.inlets}
        for storage in self.movable:
            self.addresses.setdefault(storage, 0)
        self.sizes: Sizes = {}
        self.version = 0
        """Changes with `addresses` and `sizes`."""
        self._views: dict[Storage, NDArray[Any]] = {}
        self._owners: dict[Storage, object] = {}
        self._copies: list[tuple[int, int, int]] = []

        self.queues: dict[tuple[Hashable, ...], RunQueue] = {}
        self.main = self.queue((0,))

        self._statuses = self._words(blueprint.status_offset, len(blueprint.risky))
        self._statuses[:] = 0
        self._clean = self._statuses.tobytes()
        self._write_guard_table()
        self._dirty = True
        self._refusals: Mapping[Loop, Exception] = {}
        self.halted: BaseException | None = None
        """Why the steps of this run that are not yet issued must be dropped."""
        self.error: BaseException | None = None
        self.scopes: set[Scope] = set()
        """Those of the host steps that are running."""

    def queue(self, path: tuple[Hashable, ...]) -> RunQueue:
        if path not in self.queues:
            self.queues[path] = RunQueue(self.runner)
        return self.queues[path]

    def context(self, key: Hashable) -> tuple[int, int, int]:
        """The workspace, status and guard addresses of one launch."""
        plan = self.blueprint
        return (
            self.base + plan.workspaces[key] if key in plan.workspaces else 0,
            self.pinned_base + plan.statuses[key] if key in plan.statuses else 0,
            self.base + plan.guards[key] if key in plan.guards else 0,
        )

    def locate(self, storage: Storage) -> tuple[int, object]:
        holder = storage if isinstance(storage, Allocation) else self._owners.get(storage)
        if holder is None and storage in self._constants:
            holder = self._constants[storage].storage
        if isinstance(holder, Allocation):
            return self.addresses[storage], holder.owner
        pinned = 0 <= self.addresses[storage] - self.pinned_base <= self.blueprint.pinned_bytes
        return self.addresses[storage], holder or (self._pinned if pinned else self._device).block

    def view(self, storage: Storage, offset: int) -> NDArray[Any]:
        """A small input or result in pinned memory, at this run's sizes."""
        if (view := self._views.get(storage)) is None:
            shape = [resolve(dim, self.sizes) for dim in storage.shape]
            view = self._views[storage] = np.ndarray(shape, storage.dtype, self.memory, offset)
        return view

    async def stage(self, values: Sequence[Value], sizes: Sizes, may_borrow: bool) -> Staged:
        """Take in a run's inputs, and find room for its results. Nothing is queued yet."""
        blueprint, staged = self.blueprint, Staged([], {})
        if sizes != self.sizes:
            self.sizes, self._views = sizes, {}
            self.version += 1
        self._copies.clear()
        for inlet, value in zip(blueprint.inlets, values, strict=True):
            storage: Storage = inlet.storage
            if (
                inlet.inbox is None
                or type(value) is not np.ndarray
                or value.size * storage.dtype.itemsize > blueprint.small
            ):
                staged.inputs.append(await self._place(inlet, value, may_borrow))
                continue
            view = self.view(storage, inlet.inbox)
            convert(value, view, storage.name)
            self._move(storage, self._home(inlet))
            if inlet.mirror is not None:
                self._copy(self.pinned_base + inlet.inbox, self.base + inlet.mirror, view.nbytes)
        for ready in blueprint.outputs:
            storage = ready.buffer.storage
            offset = blueprint.pinned.get(storage)
            if offset is None or (sizes and storage.nbytes(sizes) > blueprint.small):
                array = staged.results[ready.name] = await self._result(ready)
                self._move(storage, self.runner.locate(array.storage), array.storage)
            elif sizes:
                self._move(storage, self.pinned_base + offset)
        return staged

    async def _result(self, ready: Ready) -> Array:
        storage, room = ready.buffer.storage, ready.buffer.storage.nbytes()
        if (
            ready.on_device or not self.blueprint.target.separate_memory
        ):  # the caller keeps this very memory
            room = min(room, 1 << (storage.nbytes(self.sizes) - 1).bit_length())
        shape = tuple([resolve(dim, self.sizes) for dim in storage.shape])
        return await self.runner.empty(shape, storage.dtype, room=room)

    async def _place(self, inlet: Inlet, value: Value, may_borrow: bool) -> Array:
        """Use an input where it is if that is safe, and otherwise a copy."""
        storage, runner = inlet.storage, self.runner
        if isinstance(value, Array):
            await runner.reserve([value])
            written = self.blueprint.written
            usable = value.contiguous and written.isdisjoint(
                [value.storage, *value.storage.aliases]
            )
        else:
            usable = may_borrow and value.flags.c_contiguous and value.flags.aligned
        if not usable or value.dtype != storage.dtype:
            value = await runner.array(
                value, storage.dtype, name=storage.name, room=storage.nbytes()
            )
        elif not isinstance(value, Array):
            address = value.ctypes.data
            value = Array(
                Allocation(runner, value.shape, value.dtype, address=address, owner=value)
            )
        if inlet.resident:
            self._copies.append((value.address, self._home(inlet), storage.nbytes(self.sizes)))
        else:
            self._move(storage, value.address, value.storage)
        return value

    def _home(self, inlet: Inlet) -> int:
        if inlet.mirror is not None:
            return self.base + inlet.mirror
        return 0 if inlet.inbox is None else self.pinned_base + inlet.inbox

    def _move(self, storage: Storage, address: int, owner: Allocation | None = None) -> None:
        if owner is not None:
            self._owners[storage] = owner
        if self.addresses[storage] != address:
            self.addresses[storage] = address
            self.version += 1

    def _copy(self, source: int, destination: int, nbytes: int) -> None:
        """Have the run start with this copy, joined to the last if only padding lies between."""
        if self._copies:
            start, goal, length = self._copies[-1]
            if source - start == destination - goal and 0 <= source - start - length < 256:
                self._copies[-1] = start, goal, source - start + nbytes
                return
        self._copies.append((source, destination, nbytes))

    def begin(self, refusals: Mapping[Loop, Exception]) -> None:
        """Queue what must precede a run's own commands. These loops must not enter their bodies."""
        self.halted = self.error = None
        if self.blueprint.loops:
            self._refusals = refusals
            for loop in self.blueprint.loops:
                self.memory[self.blueprint.pinned[loop.brake]] = loop in refusals
            self.main.interrupt = partial(self.halt, RuntimeError(_CLOSED))
        if self._dirty:
            self._dirty = False
            self.main.enqueue(self._reset, calls=2)
        for copy in self._copies:
            if copy[2]:
                self.main.enqueue(lambda stream, copy=copy: stream.copy(*copy))  # type: ignore[misc]

    def _reset(self, stream: Stream) -> None:
        plan = self.blueprint
        if plan.workspace_bytes:
            stream.zero(self.base, plan.workspace_bytes)
        stream.copy(
            self.pinned_base + plan.pinned_table, self.base + plan.table, 8 * plan.table_words
        )

    def _words(self, offset: int, count: int) -> NDArray[np.uint64]:
        return self.memory[offset : offset + 8 * count].view(np.uint64)

    def _write_guard_table(self) -> None:
        plan, table = self.blueprint, []
        for later in plan.links.values():
            table += [0, len(later), *(self.base + plan.guards[key] for key in later)]
        self._words(plan.pinned_table, plan.table_words)[:] = table

    def failure(self) -> BaseException | None:
        """The first thing that is known to have gone wrong in this run."""
        if self._clean and self._statuses.tobytes() != self._clean:
            for place in self._statuses.nonzero()[0]:
                command = self.blueprint.risky[place][1]
                if not isinstance(command, Test):
                    return command.error(int(self._statuses[place]))
                if command.loop in self._refusals:
                    return self._refusals[command.loop]
            return self.error or self.halted
        return self.error

    def halt(self, reason: BaseException) -> None:
        """Stop its loops and running host steps, and drop the steps that are not yet issued."""
        self.halted = self.halted or reason
        for loop in self.blueprint.loops:
            self.memory[self.blueprint.pinned[loop.brake]] |= loop.repeat
        for scope in list(self.scopes):
            scope.cancel()

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.halt(error)

    def stopped(self) -> bool:
        """Whether the run has gone wrong or been cancelled. If so, the caller drops its work."""
        if reason := self.failure() or self.halted:
            self.fail(reason)
        return reason is not None

    def issue(self, work: Callable[[Stream], object], stream: Stream) -> None:
        """Issue one step of the run, unless it has been halted. An error fails the run."""
        if self.runner.engine.closing:
            self.halt(RuntimeError(_CLOSED))
        if self.halted:
            return self.fail(self.halted)
        try:
            work(stream)
        except Exception as error:
            self.fail(error)
        return None

    def conclude(self) -> list[Failure]:
        """The device has finished the run: make ready for the next, and say how this one failed."""
        failures = self.main.take_failures()
        if len(self.queues) > 1:
            for queue in list(self.queues.values()):
                if queue is not self.main and queue.record().done:
                    queue.take_failures()
        if error := self.failure():
            failures.append(Failure(error))
            self._statuses[:] = 0
            self._dirty = True
        self.halted = self.error = self.main.interrupt = None
        self._owners.clear()
        return failures
