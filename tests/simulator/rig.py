"""Drives a GPU through the back-end interface alone, for the tests of what lies below it."""

import ctypes
import itertools
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from runtime.backends.cache import compiled
from runtime.backends.interface import Launch
from runtime.errors import DeviceError

KERNELS = Path(__file__).with_name("kernels.cu").read_text()


def vendor(policy):
    return import_module(f"runtime.backends.gpu.{policy}")


def real_compiler(policy, architecture):
    """NVRTC or hipRTC. The test is skipped if that is not installed."""
    try:
        return vendor(policy).compiler(architecture)
    except DeviceError as error:
        pytest.skip(str(error))


class Rig:
    """An open, current device. What is made through it is given back when it closes."""

    def __init__(self, policy, index=0):
        self.policy = policy
        self.device = vendor(policy).open_device(index)
        self._functions, self._counts = {}, itertools.count(1)

    def __enter__(self):
        self._stack = ExitStack()
        self._stack.enter_context(self.device)
        self._stack.callback(self.device.close)
        self.binary = compiled(self.device.compiler, KERNELS)
        self.main = self.stream()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def keep(self, resource):
        self._stack.callback(resource.close)
        return resource

    def stream(self, priority=0):
        return self.keep(self.device.stream(priority))

    def event(self, timer=False):
        return self.keep(self.device.event(timer))

    def graph(self):
        return self.keep(self.device.graph())

    def allocate(self, count=1, memory="device"):
        """The address of that many 8-byte words."""
        address = self.device.allocate(8 * count, memory)
        self._stack.callback(self.device.free, address, memory)
        return address

    def words(self, count=1, memory="pinned"):
        """Zeroed words that the host and kernels both reach."""
        words = view(self.allocate(count, memory), count)
        words[:] = 0
        return words

    def kernel(self, name, *arguments, grid=(1, 1, 1), block=(1, 1, 1), shared=0):
        """A launch. An argument is an int, an array from `words`, or its word's bytes."""
        if name not in self._functions:
            self._functions[name] = self.device.load(self.binary, name)
        words = b"".join(map(_word, arguments))
        return Launch(self._functions[name], grid, block, shared, words, None)

    def mark(self, stream=None, timer=False):
        event = self.event(timer)
        (stream or self.main).record(event)
        return event

    def finish(self, *streams):
        for stream in streams or [self.main]:
            self.mark(stream).wait()

    def run(self, name, *arguments, **geometry):
        self.main.launch(self.kernel(name, *arguments, **geometry))
        self.finish()

    def launch(self, graph, stream=None):
        graph.prepare_replay(stream or self.main)(next(self._counts))

    def update(self, graph, node, launch):
        graph.updates[node] = graph.prepare_update(node, launch)

    def replay(self, graph):
        self.launch(graph)
        self.finish()

    def gate(self, value=0):
        """A launch that spins, its words, and a context manager that lets it go on leaving."""
        words = self.words(3)
        return self.kernel("gate", words, value), words, _opening(words)


@contextmanager
def _opening(words):
    try:
        yield
    finally:
        words[0] = 1


def _word(argument):
    if isinstance(argument, np.ndarray):
        argument = argument.ctypes.data
    return argument if isinstance(argument, bytes) else struct.pack("<q", argument)


def view(address, count):
    return np.frombuffer((ctypes.c_int64 * count).from_address(address), np.int64)


def until(condition):
    """Wait for something that another thread is sure to bring about."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(1e-4)


def native(policy):
    """Calls that another library would make, by itself."""
    vendor(policy).devices()
    if policy == "cuda":
        cu = import_module("cuda.bindings.driver")
        modes = cu.CUstreamCaptureMode
        return SimpleNamespace(
            current=lambda: int(cu.cuCtxGetCurrent()[1]),
            priority=lambda stream: cu.cuStreamGetPriority(stream)[1],
            allocate=cu.cuMemAllocAsync,
            synchronize=cu.cuStreamSynchronize,
            synchronize_device=cu.cuCtxSynchronize,
            create_stream=lambda: cu.cuStreamCreate(1)[1],
            capture_globally=lambda stream: cu.cuStreamBeginCapture(stream, modes(0)),
            query=cu.cuEventQuery,
        )
    hip = import_module("rocm.bindings.hip")
    return SimpleNamespace(
        current=lambda: hip.hipGetDevice()[1],
        priority=lambda stream: hip.hipStreamGetPriority(stream)[1],
        allocate=hip.hipMallocAsync,
        synchronize=hip.hipStreamSynchronize,
        synchronize_device=hip.hipDeviceSynchronize,
        create_stream=lambda: hip.hipStreamCreateWithFlags(1)[1],
        capture_globally=lambda s: hip.hipStreamBeginCapture(s, hip.hipStreamCaptureMode(0)),
        query=hip.hipEventQuery,
    )


@contextmanager
def global_capture(device):
    """Another thread captures as `torch.cuda.graph` does. Raises if that is invalidated."""
    theirs, driver = native(device.info.policy), device.driver
    with device:
        stream = theirs.create_stream()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(device.call, "their capture", theirs.capture_globally, stream).result()
        try:
            yield
        finally:
            ended = pool.submit(device.call, "their capture", driver.end_capture, stream)
            pool.submit(device.release, driver.destroy_stream, stream)
        device.release(driver.destroy_graph, ended.result())
