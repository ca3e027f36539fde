"""The runner: one device, with its queues, memory, kernels and health."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, Self, cast, get_args

import anyio
import numpy as np
from numpy.typing import DTypeLike

from runtime import backends
from runtime.backends.interface import Advice, DeviceInfo, Memory, MemoryInfo, PointerAttribute
from runtime.concurrency.wakeups import Condition, Job, LoopHandle
from runtime.device import interop, transfer
from runtime.device.array import Allocation, Array
from runtime.device.queue import RunQueue
from runtime.device.values import as_host_array, check_kind
from runtime.errors import DeviceError
from runtime.kernels.primitives import copy
from runtime.model.buffer import Buffer, ShapeLike, Storage, as_dtype, as_shape
from runtime.model.size import MAXIMA, Sizes
from runtime.streams.engine import Engine, Stats
from runtime.streams.loader import Loader
from runtime.streams.pool import Block, Pool, Reuse

_profiling: Counter[tuple[str, int]] = Counter()  # the switch is the device's, not a runner's


class Runner:
    """One device. Open it with `async with`; it may close in another task than it opened in.

    `policy` is "cuda", "hip", "gpu" (either), "thread" or "sequential". With none it takes a GPU
    if there is one, and host threads if not.
    """

    engine: Engine
    pool: Pool
    loader: Loader
    staging: transfer.Staging
    housekeeping: RunQueue
    """For zeroing and small uploads, which wait for nothing."""

    def __init__(self, policy: str | None = None, device: int = 0) -> None:
        if policy is not None and policy not in backends.POLICIES:
            raise ValueError(f"the policy is one of {backends.POLICIES}, not {policy!r}")
        if not isinstance(device, int) or device < 0:
            raise ValueError(f"the device is a number from 0, not {device!r}")
        self._request = policy, device
        self._state = "new"
        self._changed = Condition()
        self._queues: weakref.WeakSet[RunQueue] = weakref.WeakSet()
        self._tidy_at = 64
        self.shared: weakref.WeakKeyDictionary[Allocation, tuple[int, int]]
        self.shared = weakref.WeakKeyDictionary()
        """The address ranges of the allocations that other libraries can see."""

    def __getattr__(self, name: str) -> Any:
        if name in ("engine", "pool", "loader", "staging", "housekeeping"):
            raise RuntimeError("this runner is not open; use `async with Runner() as runner`")
        raise AttributeError(f"'Runner' object has no attribute {name!r}")

    async def __aenter__(self) -> Self:
        if self._state != "new":
            raise RuntimeError("a runner opens once; make a new one")
        self._state = "opening"

        loop = LoopHandle()

        def open_device() -> tuple[Engine, int]:
            device = backends.open_device(*self._request)
            with device:
                return Engine(device, loop), device.memory_info().total

        self.engine, capacity = await Job(open_device).result()
        self.pool, self.loader = Pool(self.engine, capacity), Loader(self.engine)
        self.staging, self.housekeeping = transfer.Staging(self), RunQueue(self)
        self._state = "open"
        return self

    async def __aexit__(self, kind: object, *exception: object) -> None:
        await self.aclose(wait=kind is None)

    async def aclose(self, wait: bool = True) -> None:
        """Let the work in flight finish, then release everything.

        Without `wait`, or if this is cancelled, host steps are cancelled or dropped. What the
        device already has always runs to its end.
        """
        if self._state in ("new", "opening", "closed") or self.engine.orphaned:
            return
        try:
            if wait and self._state == "open":
                await self._settle()
        finally:
            if self._state == "open":
                self._state = "closing"
                self.engine.loop.detach(self._shut_down, self._closed, copy_context())
            with anyio.CancelScope(shield=True):
                await self._changed.until(lambda: self._state == "closed")

    async def _settle(self) -> None:
        with suppress(DeviceError):
            for event in [queue.record() for queue in list(self.engine.active)]:
                await self.engine.wait([event])

    async def _shut_down(self) -> None:
        engine = self.engine
        engine.closing = True
        while engine.active and not engine.device.fault:
            for queue in list(engine.active):
                queue._abandon()
            await self._settle()
        engine.broken = engine.device.fault or RuntimeError("this runner is closed")
        for queue in list(engine.active):
            queue._abandon()
        for queue in list(self._queues):
            for failure in queue.take_failures():
                failure.log_if_unraised()
        await engine.jobs.ended()
        await Job(engine.stalls.counted(self._release)).result()

    def _closed(self, completely: bool) -> None:
        self.engine.broken = self.engine.broken or RuntimeError("this runner is closed")
        self._state = "closed"
        self._changed.notify()

    def _release(self) -> None:
        engine = self.engine
        with suppress(DeviceError), engine.device:
            engine.disown(list(engine.natives)[::-1])
            self.pool.close()
            engine.device.close()

    @property
    def device(self) -> DeviceInfo:
        return self.engine.device.info

    @property
    def policy(self) -> str:
        """The back end in use: "cuda", "hip", "thread" or "sequential"."""
        return self.device.policy

    @property
    def stats(self) -> Stats:
        return self.engine.stats

    @property
    def healthy(self) -> bool:
        """Whether it is open and its device has not faulted. Never blocks."""
        if self._state != "open" or self.engine.broken:
            return False
        with suppress(DeviceError):
            self.engine.probe()
        return self.engine.device.fault is None

    def queue(self, priority: int = 0) -> RunQueue:
        """A new stream. A negative priority is more urgent; it is clamped to the device's range."""
        self.engine.check()
        allowed = self.engine.device.priorities
        self._bound_idle_queues()
        queue = RunQueue(self, max(min(allowed), min(max(allowed), int(priority))))
        self._queues.add(queue)
        return queue

    def transient_queue(self) -> RunQueue:
        """A queue for one job, whose errors are its maker's business."""
        self._bound_idle_queues()
        return RunQueue(self, transient=True)

    def _bound_idle_queues(self) -> None:
        if len(self.engine.active) > self._tidy_at:
            self._tidy_at = 64 + 2 * len(self.engine.tidy())

    async def barrier(self) -> None:
        """Wait for all the work submitted so far, and raise the first error of any queue."""
        self.engine.check()
        events = [queue.record() for queue in list(self._queues)]
        await self._settle()
        self.engine.check()
        for event in events:
            if error := event.take_error():
                raise error

    def zeros(self, shape: ShapeLike, dtype: DTypeLike, memory: Memory = "device") -> Array:
        """An array of zeros. It takes its memory when it is first used."""
        self.engine.check()
        dims = as_shape(shape)
        if not all(isinstance(dim, int) for dim in dims):
            raise TypeError(f"an Array has a fixed shape, not {dims}; use g.zeros in a graph")
        storage = Allocation(self, cast("tuple[int, ...]", dims), as_dtype(dtype), memory)
        self.pool.check(storage.nbytes(), memory)
        return Array(storage)

    async def array(
        self,
        values: object,
        dtype: DTypeLike | None = None,
        memory: Memory = "device",
        *,
        name: str = "the array",
        room: int = 0,
    ) -> Array:
        """A copy of anything array-like, in `dtype` if its values keep their kind and fit.

        Errors call it `name`. `room` is as for `empty`.
        """
        self.engine.check()
        wanted = None if dtype is None else as_dtype(dtype)
        if isinstance(values, Buffer) or interop.on_device(values):
            source = values if isinstance(values, Buffer) else self.from_dlpack(values)
            await self.reserve([source])
            if wanted is not None and not np.can_cast(source.dtype, wanted):
                check_kind(source.dtype, wanted, name)
                if wanted.kind in "iu":
                    raise TypeError(f"{name} is {wanted}, which not every {source.dtype} fits")
            shape = cast("tuple[int, ...]", source.shape)
            array = await self.empty(
                shape, source.dtype if wanted is None else wanted, memory, room
            )
            await self.transient_queue().submit(copy(source, array))
            array.storage.origin = self._allocation(source).origin
            return array
        host = as_host_array(values, wanted, name)
        return await transfer.upload(self, host, wanted or as_dtype(host.dtype), memory, name, room)

    def from_dlpack(self, value: object) -> Array:
        """An Array over the memory of anything with DLPack or `__cuda_array_interface__`."""
        return value if isinstance(value, Array) else interop.adopt(self, value)

    async def empty(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], memory: Memory = "device", room: int = 0
    ) -> Array:
        """An array of junk, for a caller that will overwrite it all.

        It takes at least `room` bytes, so that arrays of many sizes can reuse one block.
        """
        storage = Allocation(self, shape, dtype, memory)
        storage.owner = block = await self.pool.allocate(max(storage.nbytes(), room), memory)
        storage.address = block.address
        return Array(storage)

    def borrow(self, buffer: Buffer, address: int, owner: object, sizes: Sizes = MAXIMA) -> Array:
        """`buffer` over its storage at `address`, for a caller that orders all access itself."""
        offset, shape, strides = buffer.layout(sizes)
        address += offset * buffer.dtype.itemsize
        memory = buffer.memory if isinstance(buffer, Array) else "device"
        storage = Allocation(
            self, shape, buffer.dtype, memory, address=address, owner=owner, strides=strides
        )
        storage.borrowed = True
        return Array(storage)

    async def reserve(self, buffers: Iterable[Buffer], written: Sequence[Buffer] = ()) -> None:
        """Check that one command or run can use these arrays together, and give them memory."""
        self.engine.check()
        storages = {self._allocation(buffer): None for buffer in buffers}
        for buffer in written:
            if any(alias in storages for alias in self._allocation(buffer).aliases):
                raise ValueError(
                    f"{buffer!r} is written, and shares memory with another array in use; "
                    "import the memory once and take views of that array"
                )
        for storage in storages:
            if storage.address is None:
                self._zero(storage, await self.pool.allocate(storage.nbytes(), storage.memory))

    def locate(self, storage: Storage) -> int:
        """The address of an array's storage. *Blocks* briefly if that needs a new allocation."""
        assert isinstance(storage, Allocation)
        if storage.address is None:
            self._zero(storage, self.pool.allocate_now(storage.nbytes(), storage.memory))
        return cast(int, storage.address)

    def _allocation(self, buffer: Buffer) -> Allocation:
        storage = buffer.storage
        if not isinstance(storage, Allocation):
            raise ValueError(f"{buffer!r} belongs to a graph, and has memory only in its runs")
        if storage.runner is not self:
            raise ValueError(
                f"{buffer!r} lives on another runner, {storage.runner!r}; "
                "move it with `await runner.array(await x.numpy())`"
            )
        return storage

    def _zero(self, storage: Allocation, block: Block) -> None:
        with self.engine.lock:
            if storage.address is None:
                storage.address, storage.owner = block.address, block
                if nbytes := storage.nbytes():
                    with self.housekeeping.claiming([], [Array(storage)]):
                        self.housekeeping.enqueue(lambda s: s.zero(block.address, nbytes), block)
                    self.housekeeping.record()

    async def trim(self) -> None:
        """Give the pool's idle memory back to the system. On a GPU this waits until it is idle."""
        self.engine.check()
        await self.pool.trim()

    def memory_info(self) -> MemoryInfo:
        self.engine.check()
        with self.engine.device:
            return self.engine.device.memory_info()

    def pointer_attribute(self, x: Array | np.ndarray[Any, Any] | int) -> PointerAttribute:
        """What kind of memory an array, a NumPy array or an address is in."""
        self.engine.check()
        address = x.address if isinstance(x, Array) else x if isinstance(x, int) else x.ctypes.data
        with self.engine.device:
            return self.engine.device.pointer_attribute(address)

    def advise(self, array: Array, advice: Advice) -> None:
        """Tell the driver how a managed array will be used. The host ignores it."""
        self._advise(array, advice, True)

    def unadvise(self, array: Array, advice: Advice) -> None:
        self._advise(array, advice, False)

    def _advise(self, array: Array, advice: Advice, on: bool) -> None:
        self.engine.check()
        if advice not in get_args(Advice):
            raise ValueError(f"advice is one of {get_args(Advice)}, not {advice!r}")
        if self._allocation(array).memory != "managed":
            raise ValueError(f"advice applies to arrays made with memory='managed', not {array!r}")
        if array.size:
            with self.engine.device:
                self.engine.device.advise(*array.extent, advice, on)
            if isinstance(array.storage.owner, Block):
                array.storage.owner.reuse = Reuse.NEVER

    @contextmanager
    def profiler_range(self, name: str, color: int | None = None) -> Iterator[None]:
        """A named range for a GPU profiler, coloured 0xRRGGBB. It may span awaits."""
        if not (color is None or (isinstance(color, int) and 0 <= color < 1 << 24)):
            raise ValueError(f"a colour is a number such as 0x3366CC, not {color!r}")
        token = self.engine.device.start_range(name, color)
        try:
            yield
        finally:
            self.engine.device.end_range(token)

    @property
    def is_profiling(self) -> bool:
        return _profiling[self.policy, self.device.id] > 0

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """Have an attached profiler collect while any task is inside."""
        self._count_profiling(+1)
        try:
            yield
        finally:
            self._count_profiling(-1)

    def _count_profiling(self, change: int) -> None:
        was = self.is_profiling
        _profiling[self.policy, self.device.id] += change
        if was != self.is_profiling and not self.engine.broken:
            with self.engine.device:
                self.engine.device.set_profiling(self.is_profiling)

    def __repr__(self) -> str:
        if "engine" not in vars(self):
            return "<Runner, not open>"
        return f"<Runner {self.policy}:{self.device.id} {self.device.name}>"
