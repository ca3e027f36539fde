"""The host as a device: streams are drained by threads, kernels are shared libraries."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import tempfile
import uuid
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.backends.host.blas import HostBlas
from runtime.backends.host.compiler import HostCompiler
from runtime.backends.host.graph import HostGraph
from runtime.backends.host.stream import HostEvent, HostFunction, HostStream
from runtime.backends.interface import (
    ALIGNMENT,
    BLAS_ENTRY,
    Advice,
    Device,
    DeviceInfo,
    Memory,
    MemoryInfo,
    PointerAttribute,
    Stream,
    host_target,
)
from runtime.concurrency.workers import CORES
from runtime.errors import OutOfMemory

_DLPACK_CPU = 1
_libraries: dict[bytes, ctypes.CDLL] = {}  # never unloaded: a late helper may still enter one


def describe(policy: str = "thread") -> DeviceInfo:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    identity = str(uuid.uuid5(uuid.NAMESPACE_DNS, platform.node()))
    return DeviceInfo(policy, 0, name, identity, platform.machine(), CORES, 1, 0, 0, "")


class HostDevice(Device):
    priorities = range(1)

    def __init__(self, policy: str) -> None:
        self.info = describe(policy)
        self.target = host_target(CORES)
        self.compiler = HostCompiler()
        self.dlpack_types = {"device": _DLPACK_CPU, "pinned": _DLPACK_CPU, "managed": _DLPACK_CPU}
        self._helpers = CORES - 1 if policy == "thread" else 0
        self._allocations: dict[int, tuple[NDArray[Any], Memory]] = {}

    def connect(self, on_progress: Callable[[], None], in_flight: Sized) -> None:
        self._on_progress, self._in_flight = on_progress, in_flight

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def stream(self, priority: int) -> HostStream:
        return HostStream(self._on_progress)

    def foreign_stream(self, number: int | None) -> Stream:
        raise ValueError(f"host memory has no stream {number}")

    def event(self, timer: bool) -> HostEvent:
        return HostEvent(timer)

    def graph(self) -> HostGraph:
        return HostGraph(self._in_flight)

    def load(self, binary: bytes, entry: str) -> HostFunction | HostBlas:
        if entry == BLAS_ENTRY:
            return self.blas()
        if binary not in _libraries:
            with tempfile.NamedTemporaryFile(prefix=f"{uuid.uuid4().hex}-", suffix=".so") as file:
                file.write(binary)
                file.flush()
                _libraries[binary] = ctypes.CDLL(file.name)
        return HostFunction(_libraries[binary], entry, self._helpers)

    def blas(self) -> HostBlas:
        return HostBlas()

    def allocate(self, nbytes: int, memory: Memory) -> int:
        try:
            owner = np.empty(nbytes + ALIGNMENT, np.uint8)
        except MemoryError as error:
            raise OutOfMemory(f"the host cannot allocate {nbytes:,} bytes") from error
        address: int = self.target.aligned(owner.ctypes.data)
        self._allocations[address] = owner, memory
        return address

    def free(self, address: int, memory: Memory) -> None:
        del self._allocations[address]

    def memory_info(self) -> MemoryInfo:
        kilobytes = dict(re.findall(r"(\w+):\s+(\d+)", Path("/proc/meminfo").read_text()))
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return MemoryInfo(min(int(kilobytes["MemAvailable"]) * 1024, total), total)

    def pointer_attribute(self, address: int) -> PointerAttribute:
        for start, (owner, memory) in list(self._allocations.items()):
            if start <= address < start + owner.nbytes - ALIGNMENT:
                return PointerAttribute(memory, 0, address, address)
        return PointerAttribute("unregistered", None, address, None)

    def advise(self, address: int, nbytes: int, advice: Advice, on: bool) -> None:
        pass

    def start_range(self, name: str, color: int | None) -> None:
        pass

    def end_range(self, token: object) -> None:
        pass

    def set_profiling(self, on: bool) -> None:
        pass

    def close(self) -> None:
        pass
