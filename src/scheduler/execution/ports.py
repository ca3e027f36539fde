"""Ports: how a run's inputs reach the kernels, and its results reach the caller.

Each port is made for one instance at one set of sizes, so a call looks nothing up. Its method does
the work at once where it can, and otherwise returns something to await.
"""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol

from numpy.typing import NDArray

from runtime import Array
from runtime.lowlevel import Block, Converter, Sizes, Target, array_maker, copy_of
from scheduler.execution.signature import Signature
from scheduler.execution.state import StatePort
from scheduler.ir.storage import Ready
from scheduler.launching.memory import InstanceMemory, Location
from scheduler.planning.layout import InputPlan

Copy = tuple[int, int, int]
describe = attrgetter("__class__", "shape", "dtype")


class PortUser(Protocol):
    """What ports need of a run. `RunState` documents these."""

    instance: Any
    claims: Any
    values: dict[str, Any]
    may_borrow: bool

    def hold(self, thing: object) -> None: ...
    def copy_first(self, copy: Copy) -> None: ...
    async def download(self, name: str, array: Array, room: int) -> None: ...
    def download_afterwards(self, name: str) -> None: ...


class InputPort:
    def __init__(
        self, memory: InstanceMemory, signature: Signature, plan: InputPlan, sizes: Sizes
    ) -> None:
        storage, self._resources = plan.storage, memory.resources
        self.name, self._dtype, self._shape = plan.name, storage.dtype, storage.shape_at(sizes)
        self._plan, self._signature, self._written = plan, signature, memory.layout.written
        self._location, self._stream = memory.locations[storage], memory.stream()
        self._nbytes = storage.nbytes(sizes)
        self._inbox: Any = None
        """Pinned memory for small values. Kernels read it, or its mirror on the device."""
        self._expected: tuple[object, ...] = ()
        self._scalars: tuple[frozenset[type], float, float] = frozenset(), 0, 0
        self.mirror_copy: Copy | None = None
        if plan.inbox is not None and self._nbytes <= plan.room:
            self._inbox = memory.pinned_view(storage, plan.inbox, sizes)
            self._expected, self._inbox_address = (
                describe(self._inbox),
                memory.pinned_base + plan.inbox,
            )
            self._scalars = self._scalars if self._shape else Converter.plain_scalars(self._dtype)
            if plan.mirror is not None:
                self.mirror_copy = (
                    self._inbox_address,
                    memory.device_base + plan.mirror,
                    self._nbytes,
                )
                self._inbox_address = memory.device_base + plan.mirror

    @property
    def uses_inbox(self) -> bool:
        return not self._location.redirected

    def stage(self, value: Any, run: PortUser) -> Awaitable[None] | None:
        try:
            fits_inbox = describe(value) == self._expected
        except AttributeError:
            fits_inbox = False
        if not fits_inbox:
            return self._stage_other(value, run)
        self._inbox[...] = value
        if self._location.redirected:
            self._use_inbox(run)
        return None

    def _stage_other(self, value: Any, run: PortUser) -> Awaitable[None] | None:
        if value.__class__ is Array and value.shape == self._shape:
            return self._use_array(value, run)
        scalars, low, high = self._scalars
        if type(value) in scalars and low <= value <= high:
            self._inbox[()] = value
        elif isinstance(value := self._signature.normalised(self.name, value), Array):
            return self._use_array(value, run)
        elif self._inbox is not None:
            self._signature.converters[self.name].store(value, self._inbox)
        else:
            return self._use_large(value, run)
        if self._location.redirected:
            self._use_inbox(run)
        return None

    def _use_inbox(self, run: PortUser) -> None:
        self._location.move(self._inbox_address, run)
        self._location.redirected = False

    def _use_large(self, values: NDArray[Any], run: PortUser) -> Awaitable[None] | None:
        flags = values.flags
        # While its caller waits, a run on the host may read the caller's own memory. After a
        # cancellation that memory may change, so the run must have no effect but its results.
        if run.may_borrow and self._plan.borrowable and values.dtype == self._dtype:  # noqa: SIM102
            if flags.c_contiguous and flags.aligned:
                run.hold(values)
                self._location.move(values.ctypes.data, run)
                return None
        return self._use_copy(values, run)

    def _use_array(self, array: Array, run: PortUser) -> Awaitable[None] | None:
        """Have the kernels read it where it is, if they can."""
        storage = array.storage
        if (
            array.dtype != self._dtype
            or not array.contiguous
            or storage.resources is not self._resources
            or not (address := storage.address)
            or (self._written and not self._written.isdisjoint([storage, *storage.aliases]))
        ):
            return self._use_copy(array, run)
        stream, address = self._stream, address + array.first_byte
        run.claims = run.claims | {storage.claim(array.bounds, stream, stream, False): array}
        if storage.memory == "pinned" and not self._plan.reads_pinned:
            return self._use_upload(address, run)
        if self._location.address != address:
            self._location.move(address, run)
        return None

    async def _use_upload(self, pinned_address: int, run: PortUser) -> None:
        block = await self._resources.pool.allocate(self._plan.storage.nbytes())
        run.hold(block)
        run.copy_first((pinned_address, block.address, self._nbytes))
        self._location.move(block.address, run)

    async def _use_copy(self, values: object, run: PortUser) -> None:
        storage, resources = self._plan.storage, self._resources
        if isinstance(values, Array) and values.storage.address is None:  # zeros not yet in use
            await resources.reserve([values])
        else:
            copy = await copy_of(
                resources, values, self._dtype, "device", storage.name, storage.nbytes()
            )
            values = Array(copy.storage)
        if pending := self._use_array(values, run):
            await pending


class OutputPort:
    """For a result that has a block of the pool to itself: an Array, or a large NumPy array."""

    def __init__(self, memory: InstanceMemory, ready: Ready, sizes: Sizes) -> None:
        storage, resources = ready.buffer.storage, memory.resources
        self._name, self._location = ready.name, memory.locations[storage]
        shape, dtype, room = storage.shape_at(sizes), storage.dtype, storage.nbytes()
        self._downloads = not ready.on_device and resources.target.separate_memory
        # The block that the caller keeps comes in few sizes, and is at most twice what it needs.
        self._kept_bytes = min(room, 1 << (storage.nbytes(sizes) - 1).bit_length())
        self._shelf = resources.pool.shelf(room if self._downloads else self._kept_bytes)
        self._wrap: Callable[[Block], Any] = lambda block: block.share().view(shape, dtype)
        if ready.on_device or self._downloads:
            self._wrap = array_maker(resources, shape, dtype, f"output {ready.name!r}")

    def place(self, run: PortUser, block: Block | None = None) -> Awaitable[None] | None:
        if not (block := block or self._shelf.take()):
            return self._allocate(run)
        if self._location.address != block.address:
            self._location.move(block.address, run)
        run.values[self._name] = result = self._wrap(block)
        return run.download(self._name, result, self._kept_bytes) if self._downloads else None

    async def _allocate(self, run: PortUser) -> None:
        if pending := self.place(run, await self._shelf.pool.allocate(self._shelf.nbytes)):
            await pending


class Result(Protocol):
    def copy(self) -> Any:
        """What the caller gets, once the kernels that write it have run."""


class _FoundRows:
    """A small result whose length is found on the device."""

    def __init__(self, rows: NDArray[Any], length: NDArray[Any]) -> None:
        self._rows, self._length = rows, length

    def copy(self) -> NDArray[Any]:
        return self._rows[: max(int(self._length), 0)].copy()


class FoundOutputPort(OutputPort):
    """The kernels get a block with room for the capacity. The result is made of it at the end of
    the run, and describes only the rows that were found."""

    def __init__(
        self, memory: InstanceMemory, ready: Ready, sizes: Sizes, length: NDArray[Any]
    ) -> None:
        super().__init__(memory, ready, sizes)
        self._resources, self._ready, self._length = memory.resources, ready, length
        self._capacity, *self._row = ready.buffer.storage.shape_at(sizes)
        self._is_array = ready.on_device or self._downloads
        self._block: Callable[[], Block | None] = lambda: None
        """The latest run's, which only that run keeps alive."""

    def place(self, run: PortUser, block: Block | None = None) -> Awaitable[None] | None:
        if not (block := block or self._shelf.take()):
            return self._allocate(run)
        self._location.move(block.address, run)
        run.hold(block if self._is_array else block.share())
        self._block = weakref.ref(block)
        if self._downloads:
            run.download_afterwards(self._name)
        return None

    def copy(self) -> Array | NDArray[Any] | None:
        if not (block := self._block()):
            return None
        shape = min(max(int(self._length), 0), self._capacity), *self._row
        dtype, resources = self._ready.buffer.dtype, self._resources
        if self._is_array:
            return array_maker(resources, shape, dtype, f"output {self._name!r}")(block)
        rows = block.view(shape, dtype)  # a few are not worth keeping the whole block for
        return rows.copy() if rows.nbytes <= resources.target.copied_result_bytes else rows


class Ports:
    """All the ports of one instance at one set of sizes, which has this `number`."""

    def __init__(
        self, memory: InstanceMemory, signature: Signature, sizes: Sizes, number: int
    ) -> None:
        layout, self.sizes, self.number = memory.layout, sizes, number
        inputs = [InputPort(memory, signature, plan, sizes) for plan in layout.inputs]
        self.inputs: list[InputPort | StatePort] = [
            *inputs,
            *(StatePort(memory, plan, sizes) for plan in layout.states),
        ]
        self.mirrored = sorted(
            (p for p in inputs if p.mirror_copy), key=lambda p: p.mirror_copy or ()
        )
        self.outputs: list[OutputPort] = []
        self.results: list[tuple[str, Result]] = []
        """Those that are made as a run ends. Most are small ones, as views of pinned memory."""
        self.result_addresses: list[tuple[Location, int]] = []
        """Those of them that are elsewhere at other sizes, each with its address at these."""
        self.blank = dict.fromkeys(ready.name for ready in layout.outputs)
        for ready in layout.outputs:
            self._add_output(memory, ready)
        self._all_copies = _joined(self.mirrored)

    def _add_output(self, memory: InstanceMemory, ready: Ready) -> None:
        layout, storage, sizes, length = memory.layout, ready.buffer.storage, self.sizes, None
        if ready.length is not None:
            length = memory.pinned_view(
                ready.length.storage, layout.pinned[ready.length.storage], {}
            )
        if layout.is_copied_out(ready, sizes):
            view = memory.pinned_view(storage, offset := layout.pinned[storage], sizes)
            self.results.append((ready.name, view if length is None else _FoundRows(view, length)))
            if storage in memory.locations:
                self.result_addresses.append(
                    (memory.locations[storage], memory.pinned_base + offset)
                )
        elif length is None:
            self.outputs.append(OutputPort(memory, ready, sizes))
        else:
            self.outputs.append(port := FoundOutputPort(memory, ready, sizes, length))
            self.results.append((ready.name, port))

    def activate(self) -> None:
        for location, address in self.result_addresses:
            location.address = address

    def copies(self) -> Sequence[Copy]:
        """Those that bring the mirrors up to date."""
        in_use = [port for port in self.mirrored if port.uses_inbox]
        return self._all_copies if len(in_use) == len(self.mirrored) else _joined(in_use)


def _joined(ports: Sequence[InputPort]) -> list[Copy]:
    """The ports' copies, with neighbours that only padding separates made into one."""
    copies: list[Copy] = []
    for source, target, nbytes in [port.mirror_copy for port in ports if port.mirror_copy]:
        start, goal, length = copies[-1] if copies else (0, 0, 0)
        if source - start == target - goal and source - start == Target.aligned(length):
            copies[-1] = start, goal, source - start + nbytes
        elif nbytes:
            copies.append((source, target, nbytes))
    return copies
