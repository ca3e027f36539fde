"""The runner: one device, with its queues, memory, kernels and health."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, cast, get_args

import anyio
import numpy as np
from numpy.typing import DTypeLike

from runtime import backends
from runtime.backends.interface import Advice, DeviceInfo, Memory, MemoryInfo, PointerAttribute
from runtime.concurrency.jobs import Job
from runtime.device import interop, transfer
from runtime.device.array import Array
from runtime.device.queue import RunQueue
from runtime.device.resources import Allocation, Resources, extent_of
from runtime.errors import DeviceError
from runtime.model.storage import ShapeLike, as_dtype, as_shape
from runtime.streams.engine import Engine, Stats
from runtime.streams.pool import Block, Reuse

_profiling: Counter[tuple[str, int]] = Counter()  # the switch is the device's, not a runner's


class Runner:
    """One device. Open it with `async with`; it may close in another task than it opened in.

    `policy` is "cuda", "hip", "gpu" (either), "thread" or "sequential". With none it takes a GPU
    if there is one, and host threads if not.
    """

    def __init__(self, policy: backends.Policy | None = None, device: int = 0) -> None:
        if policy is not None and policy not in backends.POLICIES:
            raise ValueError(f"the policy is one of {backends.POLICIES}, not {policy!r}")
        if not isinstance(device, int) or device < 0:
            raise ValueError(f"the device is a number from 0, not {device!r}")
        self._request = policy, device
        self._entered = False
        self._opened: Resources | None = None
        self._shutdown: Job[None] | None = None
        self._queues: weakref.WeakSet[RunQueue] = weakref.WeakSet()

    @property
    def _resources(self) -> Resources:
        if self._opened is None:
            raise RuntimeError("this runner is not open; use `async with Runner() as runner`")
        return self._opened

    @property
    def _engine(self) -> Engine:
        """Raises unless the runner is open and its device is sound."""
        self._resources.engine.check()
        return self._resources.engine

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a runner opens once; make a new one")
        self._entered = True
        opening = Job(lambda: Resources(self, backends.open_device(*self._request)))
        self._opened = await opening.result()
        return self

    async def __aexit__(self, kind: object, *exception: object) -> None:
        await self.aclose(wait=kind is None)

    async def aclose(self, wait: bool = True) -> None:
        """Let the work in flight finish, then release everything.

        Without `wait`, or if this is cancelled, host steps are cancelled or dropped. What the
        device already has always runs to its end.
        """
        if self._opened is None or (engine := self._opened.engine).forked:
            return
        try:
            if wait and not self._shutdown:
                await engine.wait_for_all()
        finally:
            with engine.lock:
                shut_down = partial(engine.shut_down, self._opened.pool.close)
                self._shutdown = self._shutdown or Job(shut_down)
            with anyio.CancelScope(shield=True):
                await self._shutdown.result()

    @property
    def device(self) -> DeviceInfo:
        return self._resources.device.info

    @property
    def policy(self) -> backends.Policy:
        """The back end in use: "cuda", "hip", "thread" or "sequential"."""
        return cast(backends.Policy, self.device.policy)

    @property
    def stats(self) -> Stats:
        return self._resources.engine.stats

    @property
    def healthy(self) -> bool:
        """Whether it is open and its device has not faulted. Never blocks."""
        if self._opened is None or self._shutdown:
            return False
        try:
            self._engine.probe()
        except DeviceError:
            return False
        return True

    def queue(self, priority: int = 0) -> RunQueue:
        """A new stream. A negative priority is more urgent; it is clamped to the device's range."""
        allowed = self._engine.device.priorities
        queue = RunQueue(self._resources, max(min(allowed), min(max(allowed), int(priority))))
        self._queues.add(queue)
        return queue

    async def barrier(self) -> None:
        """Wait for all the work submitted so far, and raise the first error of any queue."""
        events = [queue.record() for queue in list(self._queues)]
        await self._engine.wait_for_all()
        self._engine.check()
        for event in events:
            event.wait()

    def zeros(self, shape: ShapeLike, dtype: DTypeLike, memory: Memory = "device") -> Array:
        """An array of zeros. It takes its memory when it is first used."""
        self._engine.check()
        dims = as_shape(shape)
        if not all(isinstance(dim, int) for dim in dims):
            raise TypeError(f"an Array has a fixed shape, not {dims}; use g.zeros in a graph")
        storage = Allocation(
            self._resources, cast("tuple[int, ...]", dims), as_dtype(dtype), memory
        )
        self._resources.pool.check(storage.nbytes(), memory)
        return Array(storage)

    async def array(
        self, values: object, dtype: DTypeLike | None = None, memory: Memory = "device"
    ) -> Array:
        """A copy of anything array-like, in `dtype` if its values keep their kind and fit."""
        wanted = None if dtype is None else as_dtype(dtype)
        return Array((await transfer.copy_of(self._resources, values, wanted, memory)).storage)

    def from_dlpack(self, value: object) -> Array:
        """An Array over the memory of anything with DLPack or `__cuda_array_interface__`."""
        return value if isinstance(value, Array) else Array(interop.adopt(self._resources, value))

    async def trim(self) -> None:
        """Give the pool's idle memory back to the system. On a GPU this waits until it is idle."""
        self._engine.check()
        await self._resources.pool.trim()

    def memory_info(self) -> MemoryInfo:
        return self._engine.device.memory_info()

    def pointer_attribute(self, x: Array | np.ndarray[Any, Any] | int) -> PointerAttribute:
        """What kind of memory an array, a NumPy array or an address is in."""
        address = x.address if isinstance(x, Array) else x if isinstance(x, int) else x.ctypes.data
        return self._engine.device.pointer_attribute(address)

    def advise(self, array: Array, advice: Advice) -> None:
        """Tell the driver how a managed array will be used. The host ignores it."""
        self._advise(array, advice, True)

    def unadvise(self, array: Array, advice: Advice) -> None:
        self._advise(array, advice, False)

    def _advise(self, array: Array, advice: Advice, on: bool) -> None:
        self._engine.check()
        if advice not in get_args(Advice):
            raise ValueError(f"advice is one of {get_args(Advice)}, not {advice!r}")
        if self._resources.own_allocation(array).memory != "managed":
            raise ValueError(f"advice applies to arrays made with memory='managed', not {array!r}")
        if array.size:
            self._engine.device.advise(*extent_of(array), advice, on)
            if isinstance(array.storage.owner, Block):
                array.storage.owner.reuse_only(Reuse.NEVER)

    @contextmanager
    def profiler_range(self, name: str, color: int | None = None) -> Iterator[None]:
        """A named range for a GPU profiler, coloured 0xRRGGBB. It may span awaits."""
        if not (color is None or (isinstance(color, int) and 0 <= color < 1 << 24)):
            raise ValueError(f"a colour is a number such as 0x3366CC, not {color!r}")
        token = self._resources.device.start_range(name, color)
        try:
            yield
        finally:
            self._resources.device.end_range(token)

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
        if was != self.is_profiling and not self._resources.engine.broken:
            self._resources.device.set_profiling(self.is_profiling)

    def __repr__(self) -> str:
        if self._opened is None:
            return "<Runner, not open>"
        return f"<Runner {self.policy}:{self.device.id} {self.device.name}>"


def resources_of(runner: Runner) -> Resources:
    """What a scheduler builds on. Raises unless the runner is open."""
    return runner._resources
