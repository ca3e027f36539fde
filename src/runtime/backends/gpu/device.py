"""A device of any GPU vendor, over a vendor's `Driver` table."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from threading import get_ident
from typing import Any, ClassVar

from runtime.backends.gpu.arguments import GpuFunction
from runtime.backends.gpu.driver import (
    FATAL,
    FORKED,
    NOT_FOUND,
    OUT_OF_MEMORY,
    Call,
    Driver,
    describe,
    outputs,
)
from runtime.backends.gpu.graph import GpuGraph
from runtime.backends.gpu.stream import GpuEvent, GpuStream
from runtime.backends.interface import (
    Advice,
    Compiler,
    Device,
    DeviceInfo,
    Memory,
    MemoryInfo,
    Target,
)
from runtime.errors import DeviceError, KernelError, OutOfMemory

NON_BLOCKING = 1
_WORD_BLOCK_BYTES = 64 << 10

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
        self._not_entered: list[int] = []  # the threads whose `with` could not switch to it
        self._switch_in, self._switch_out = self.switches()
        self._word_blocks: list[int] = []
        self.spare_words: list[int] = []
        """The addresses of pinned words for streams to signal through."""
        least, greatest = self.call("reading stream priorities", driver.priority_range)
        self.priorities = range(greatest, least + 1)

    @staticmethod
    @abstractmethod
    def compiler_for(architecture: str) -> Compiler: ...

    @abstractmethod
    def switches(self) -> tuple[Call, Call]:
        """The call that makes this device current, and the one that undoes it if it succeeded.

        The calls that every run makes use this pair directly, which is quicker than `with`.
        """

    def __enter__(self) -> None:
        if status := FORKED if self.driver.forked else self._switch_in()[0]:
            # Raising here would keep a faulted runner from closing. The calls inside will raise.
            self.fail("making it current", status)
            self._not_entered.append(get_ident())

    def __exit__(self, *exception: object) -> None:
        if self._not_entered and get_ident() in self._not_entered:
            self._not_entered.remove(get_ident())
        elif not self.driver.forked:
            self._switch_out()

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
        with self:
            result = self.attempt(function, *arguments)
        if result[0]:
            raise self.error(doing, result[0], refusal)
        return outputs(result)

    def release(self, function: Call, handle: object) -> None:
        """Give something back to the driver, whatever state the device is in."""
        with suppress(DeviceError, OutOfMemory):
            self.call("releasing a resource", function, handle)

    def stream(self, priority: int) -> GpuStream:
        if not self.spare_words:  # at opening, and then only with thousands of streams at once
            self._word_blocks.append(start := self.allocate(_WORD_BLOCK_BYTES, "pinned"))
            self.spare_words += range(start, start + _WORD_BLOCK_BYTES, 8)
        stream = self.call("creating a stream", self.driver.create_stream, NON_BLOCKING, priority)
        return GpuStream(self, int(stream), self.spare_words.pop())

    def foreign_stream(self, number: int | None) -> GpuStream:
        handle = self.default_stream_numbers.get(number)
        if handle is None:
            if not isinstance(number, int) or not 2 < number < 1 << 64:
                defaults = ", ".join(map(str, self.default_stream_numbers))
                raise ValueError(
                    f"{number!r} is not a stream on {self}: use {defaults} or a stream's handle"
                )
            handle = number
        return GpuStream(self, handle, None)

    def event(self, timer: bool) -> GpuEvent:
        return GpuEvent(self, self.call("creating an event", self.driver.create_event, timer))

    def graph(self) -> GpuGraph:
        return GpuGraph(self, self.call("creating a graph", self.driver.create_graph, 0))

    def load(self, binary: bytes, entry: str) -> GpuFunction:
        doing = f"loading kernel {entry}"
        module = self.call(doing, self.driver.load_module, binary, refusal=KernelError)
        try:
            with self:
                status, handle = self.driver.get_function(module, entry.encode())
            if status:
                error = self.error(doing, status, KernelError)
                if status != NOT_FOUND:
                    raise error
                raise KernelError(
                    f"the source defines no kernel named {entry!r}; "
                    f'declare it as `extern "C" __global__ void {entry}(...)`'
                )
            with self:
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
        while self._word_blocks:
            self.free(self._word_blocks.pop(), "pinned")

    def __str__(self) -> str:
        return f"{self.info.policy} device {self.info.id}"
