"""A device of any GPU vendor, over a vendor's `Driver` table."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from runtime.backends.gpu.arguments import GpuFunction
from runtime.backends.gpu.blas import GpuBlas
from runtime.backends.gpu.context import GpuContext, Switches
from runtime.backends.gpu.driver import NOT_FOUND, Driver
from runtime.backends.gpu.stream import GpuEvent, GpuStream
from runtime.backends.interface import (
    BLAS_ENTRY,
    Advice,
    Compiler,
    DeviceInfo,
    Function,
    Memory,
    MemoryInfo,
    Target,
)
from runtime.errors import KernelError, OutOfMemory

WORD_BLOCK_BYTES = 64 << 10

# The number that sets each advice, and whether it names the host. The next number unsets it.
ADVICE: dict[Advice, tuple[int, bool]] = {
    "mostly_read": (1, False),
    "preferred_location_device": (3, False),
    "preferred_location_host": (3, True),
    "accessed_by_device": (5, False),
    "accessed_by_host": (5, True),
}


def select_device(devices: Sequence[DeviceInfo], index: int, policy: str) -> DeviceInfo:
    if not 0 <= index < len(devices):
        raise ValueError(f"there is no {policy} device {index}: this machine has {len(devices)}")
    return devices[index]


class GpuDevice(GpuContext):
    """What the vendors share. A subclass adds what does not fit in the `Driver` table."""

    default_stream_numbers: ClassVar[dict[int | None, int]]
    """The handles of the default streams, by their numbers in DLPack."""

    def __init__(
        self, driver: Driver, switches: Switches, info: DeviceInfo, target: Target
    ) -> None:
        super().__init__(driver, switches)
        self.info, self.target = info, target
        self.compiler = self.compiler_for(info.architecture)
        self._modules: list[tuple[Any, bytes]] = []
        self._word_blocks: list[tuple[int, Memory]] = []
        self._blas: GpuBlas | None = None
        self._opening_blas = threading.Lock()
        least, greatest = self.call("reading stream priorities", driver.priority_range)
        self.priorities = range(greatest, least + 1)
        self._capacity = self.memory_info().total

    @staticmethod
    @abstractmethod
    def compiler_for(architecture: str) -> Compiler: ...

    @abstractmethod
    def configure(self, function: Any, binary: bytes, entry: str) -> list[int] | None:
        """Set a loaded function's attributes. Returns its parameters' sizes, if known."""

    @abstractmethod
    def open_blas(self) -> GpuBlas: ...

    def blas(self) -> GpuBlas:
        with self._opening_blas:
            self._blas = self._blas or self.open_blas()
            return self._blas

    def stream(self, priority: int) -> GpuStream:
        if not self.spare_words:  # at opening, and then only with thousands of streams at once
            start = self.allocate_words("pinned")
            self.spare_words += range(start, start + WORD_BLOCK_BYTES, 8)
        return GpuStream.create(self, priority, self.spare_words.pop())

    def allocate_words(self, memory: Memory) -> int:
        """A block of words that is freed when the device closes."""
        self._word_blocks.append((self.allocate(WORD_BLOCK_BYTES, memory), memory))
        return self._word_blocks[-1][0]

    def foreign_stream(self, number: int | None) -> GpuStream:
        handle = self.default_stream_numbers.get(number)
        if handle is None:
            if not isinstance(number, int) or not 2 < number < 1 << 64:
                defaults = ", ".join(map(str, self.default_stream_numbers))
                raise ValueError(
                    f"{number!r} is not a stream on {self}: use {defaults} or a stream's handle"
                )
            handle = number
        return GpuStream(self, handle)

    def event(self, timer: bool) -> GpuEvent:
        return GpuEvent(self, timer)

    def load(self, binary: bytes, entry: str) -> Function:
        if entry == BLAS_ENTRY:
            return self.blas()
        action = f"loading kernel {entry}"
        module = self.call(action, self.driver.load_module, binary, error_type=KernelError)
        try:
            with self:
                status, handle = self.driver.get_function(module, entry.encode())
            if status:
                error = self.error(action, status, KernelError)
                if status != NOT_FOUND:
                    raise error
                raise KernelError(
                    f"the source defines no kernel named {entry!r}; "
                    f'declare it as `extern "C" __global__ void {entry}(...)`'
                )
            with self:
                function = GpuFunction(entry, handle, self.configure(handle, binary, entry))
        except BaseException:
            self.release(self.driver.unload_module, module)
            raise
        # A driver may go on reading the binary for as long as it is loaded.
        self._modules.append((module, binary))
        return function

    def allocate(self, nbytes: int, memory: Memory) -> int:
        action = f"allocating {nbytes:,} bytes of {memory} memory"
        if memory == "device" and nbytes > self._capacity:
            # A driver may take all that is free before it gives up, and starve other processes.
            raise OutOfMemory(f"{action} failed: {self} has {self._capacity:,}")
        allocate = self.driver.allocate[memory]
        return int(self.call(action, allocate, max(nbytes, 1), error_type=OutOfMemory))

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
        blas, self._blas = self._blas, None
        if blas:
            blas.close()
        while self._modules:
            module, _binary = self._modules.pop()
            self.release(self.driver.unload_module, module)
        while self._word_blocks:
            self.free(*self._word_blocks.pop())
