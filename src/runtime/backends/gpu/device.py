"""Devices, streams and events on any GPU, over a vendor's `Driver` table."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from runtime.backends.gpu.arguments import Arguments, GpuFunction
from runtime.backends.gpu.driver import (
    FATAL,
    FORKED,
    INVALID_VALUE,
    NOT_FOUND,
    NOT_READY,
    OUT_OF_MEMORY,
    Call,
    Driver,
    describe,
    outputs,
)
from runtime.backends.gpu.graph import GpuGraph
from runtime.backends.interface import (
    Advice,
    Compiler,
    Device,
    DeviceInfo,
    Event,
    Launch,
    Memory,
    MemoryInfo,
    Stream,
    Target,
)
from runtime.errors import DeviceError, KernelError, OutOfMemory

NON_BLOCKING = 1

# The number that sets each advice, and whether it names the host. The next number unsets it.
ADVICE: dict[Advice, tuple[int, bool]] = {
    "mostly_read": (1, False),
    "preferred_location_device": (3, False),
    "preferred_location_host": (3, True),
    "accessed_by_device": (5, False),
    "accessed_by_host": (5, True),
}


def choose(devices: Sequence[DeviceInfo], index: int, policy: str) -> DeviceInfo:
    if not 0 <= index < len(devices):
        raise ValueError(f"there is no {policy} device {index}: this machine has {len(devices)}")
    return devices[index]


class GpuDevice(Device):
    """What the vendors share. A subclass adds what cannot be put as an entry of the table."""

    default_stream_numbers: ClassVar[dict[int | None, int]]
    """The handles of the default streams, by their numbers in DLPack."""
    migrates: bool
    """Whether managed memory moves on demand. Without that, drivers refuse hints about it."""

    def __init__(self, driver: Driver, info: DeviceInfo, target: Target) -> None:
        self.driver = driver
        self.info = info
        self.target = target
        self.compiler = self.compiler_for(info.architecture)
        self._modules: list[tuple[Any, bytes]] = []
        with self:
            least, greatest = self.call("reading stream priorities", driver.priority_range)
        self.priorities = range(greatest, least + 1)

    @staticmethod
    @abstractmethod
    def compiler_for(architecture: str) -> Compiler: ...

    @abstractmethod
    def prepare(self, function: Any, binary: bytes, entry: str) -> list[int] | None:
        """Make a loaded function ready. Returns the sizes of its parameters, if they are known."""

    @abstractmethod
    def copy_ends(self, node: Any) -> list[int]:
        """The addresses that a graph's copy node reads and writes."""

    def error(self, doing: str, status: int, refusal: type[Exception] = DeviceError) -> Exception:
        """The exception for a failed call. A fatal status marks the device as faulted."""
        if self.is_fatal(status, refusal):
            self.fail(doing, status)
        if self.fault is not None:
            return DeviceError(*self.fault.args)
        kind = OutOfMemory if status == OUT_OF_MEMORY else refusal
        return kind(f"{doing} failed on {self}: {describe(status)}")

    def is_fatal(self, status: int, refusal: type[Exception]) -> bool:
        return status in FATAL

    def fail(self, doing: str, status: int) -> None:
        if self.fault is None:
            sequel = "" if status == FORKED else f" (seen on {doing}); restart the process"
            self.fault = DeviceError(f"{self} has faulted: {describe(status)}{sequel}")

    def attempt(self, function: Call, *arguments: object) -> Any:
        return (FORKED,) if self.driver.forked else function(*arguments)

    def call(
        self, doing: str, function: Call, *arguments: object, refusal: type[Exception] = DeviceError
    ) -> Any:
        """The outputs of a call that must succeed."""
        result = self.attempt(function, *arguments)
        if result[0]:
            raise self.error(doing, result[0], refusal)
        return outputs(result)

    def release(self, function: Call, handle: object) -> None:
        """Give something back to the driver, whatever state the device is in."""
        with self, suppress(DeviceError, OutOfMemory):
            self.call("releasing a resource", function, handle)

    def stream(self, priority: int) -> GpuStream:
        stream = self.call("creating a stream", self.driver.create_stream, NON_BLOCKING, priority)
        return GpuStream(self, int(stream), owned=True)

    def foreign_stream(self, number: int | None) -> GpuStream:
        handle = self.default_stream_numbers.get(number)
        if handle is None:
            if not isinstance(number, int) or not 2 < number < 1 << 64:
                defaults = ", ".join(map(str, self.default_stream_numbers))
                raise ValueError(
                    f"{number!r} is not a stream on {self}: use {defaults} or a stream's handle"
                )
            handle = number
        return GpuStream(self, handle, owned=False)

    def event(self, timer: bool) -> GpuEvent:
        return GpuEvent(self, self.call("creating an event", self.driver.create_event, timer))

    def graph(self) -> GpuGraph:
        return GpuGraph(self, self.call("creating a graph", self.driver.create_graph, 0))

    def load(self, binary: bytes, entry: str) -> GpuFunction:
        doing = f"loading kernel {entry}"
        module = self.call(doing, self.driver.load_module, binary, refusal=KernelError)
        try:
            status, handle = self.driver.get_function(module, entry.encode())
            if status:
                error = self.error(doing, status, KernelError)
                if status != NOT_FOUND:
                    raise error
                raise KernelError(
                    f"the source defines no kernel named {entry!r}; "
                    f'declare it as `extern "C" __global__ void {entry}(...)`'
                )
            function = GpuFunction(entry, handle, self.prepare(handle, binary, entry))
        except BaseException:
            self.release(self.driver.unload_module, module)
            raise
        # A driver may go on reading the binary for as long as it is loaded.
        self._modules.append((module, binary))
        return function

    def allocate(self, nbytes: int, memory: Memory) -> int:
        doing = f"allocating {nbytes:,} bytes of {memory} memory"
        allocate = self.driver.allocate[memory]
        return int(self.call(doing, allocate, max(nbytes, 1), refusal=OutOfMemory))

    def free(self, address: int, memory: Memory) -> None:
        self.release(self.driver.free[memory], address)

    def memory_info(self) -> MemoryInfo:
        return MemoryInfo(*self.call("reading the free memory", self.driver.memory_info))

    def advise(self, address: int, nbytes: int, advice: Advice, on: bool) -> None:
        if nbytes and self.migrates:
            number, host = ADVICE[advice]
            place = None if host else self.info.id
            self.call("advising", self.driver.advise, address, nbytes, number + (not on), place)

    def close(self) -> None:
        while self._modules:
            module, _binary = self._modules.pop()
            self.release(self.driver.unload_module, module)

    def __str__(self) -> str:
        return f"{self.info.policy} device {self.info.id}"


class GpuEvent(Event):
    def __init__(self, device: GpuDevice, native: Any) -> None:
        self._device = device
        self._driver = device.driver
        self.native = native

    def done(self) -> bool:
        (status,) = self._driver.query(self.native)
        if not status:
            return True
        if status == NOT_READY:
            return False
        raise self._device.error("querying an event", status)

    def wait(self) -> None:
        self._device.call("waiting for an event", self._driver.synchronize, self.native)

    def elapsed_ns(self, start: Event) -> int:
        assert isinstance(start, GpuEvent)
        elapsed = self._driver.elapsed
        milliseconds: float = self._device.call("timing", elapsed, start.native, self.native)
        return round(milliseconds * 1e6)

    def close(self) -> None:
        native, self.native = self.native, None
        if native is not None:
            self._device.release(self._driver.destroy_event, native)


class GpuStream(Stream):
    def __init__(self, device: GpuDevice, handle: int, owned: bool) -> None:
        self._device = device
        self._driver = device.driver
        self._owned = owned
        self._arguments = Arguments(device.driver)
        self.handle = handle
        self.native = device.driver.wrap_stream(handle)

    def launch(self, launch: Launch) -> None:
        function, (x, y, z), (width, height, depth), shared, words, _ = launch
        length = len(words)
        if length not in function.lengths:
            raise function.mismatch(words)
        driver, arguments = self._driver, self._arguments
        arguments.words[:length] = words
        try:
            (status,) = driver.launch(
                function.native,
                x,
                y,
                z,
                width,
                height,
                depth,
                shared,
                self.native,
                arguments.table,
                driver.no_extra,
            )
        except OverflowError:
            status = INVALID_VALUE
        if status:
            raise self._device.error(f"launching {function.describe(launch)}", status, KernelError)

    def copy(self, source: int, destination: int, nbytes: int) -> None:
        if nbytes:
            (status,) = self._driver.copy(destination, source, nbytes, self.native)
            if status:
                raise self._device.error(f"copying {nbytes:,} bytes", status)

    def zero(self, address: int, nbytes: int) -> None:
        if nbytes:
            (status,) = self._driver.set_bytes(address, 0, nbytes, self.native)
            if status:
                raise self._device.error(f"zeroing {nbytes:,} bytes", status)

    def prefetch(self, address: int, nbytes: int, to_host: bool) -> None:
        device = self._device
        if nbytes and device.migrates:
            place = None if to_host else device.info.id
            device.call("prefetching", self._driver.prefetch, address, nbytes, place, self.native)

    def record(self, event: GpuEvent) -> None:  # type: ignore[override]
        (status,) = self._driver.record(event.native, self.native)
        if status:
            raise self._device.error("recording an event", status)

    def wait(self, event: GpuEvent) -> None:  # type: ignore[override]
        (status,) = self._driver.wait(self.native, event.native, 0)
        if status:
            raise self._device.error("ordering a stream after an event", status)

    def close(self) -> None:
        owned, self._owned = self._owned, False
        if owned:
            self._device.release(self._driver.destroy_stream, self.native)
