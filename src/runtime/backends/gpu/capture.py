"""Records another library's work on a stream as a graph, and checks that it is safe to replay."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from runtime.backends.gpu.context import GpuContext
from runtime.backends.gpu.driver import CAPTURE_INVALIDATED
from runtime.backends.gpu.stream import GpuStream
from runtime.backends.torch_pool import TorchPool
from runtime.errors import KernelError

# The vendors number these types of node alike.
KERNEL, COPY, SET, HOST, CHILD, EMPTY, WAIT, RECORD = range(8)
ALLOCATION, FREE = 10, 11
UNSAFE = {
    HOST: "calls back to the host",
    WAIT: "waits for an event from outside",
    RECORD: "records an event for use outside",
    ALLOCATION: "allocates memory",
    FREE: "frees memory",
}
_ATTEMPTS = 16


def capture(
    device: GpuContext,
    stream: GpuStream,
    work: Callable[[], None],
    owner: ExitStack,
    pool: TorchPool | None,
) -> Any | None:
    """A graph of what `work` puts on the stream, or None if nothing.

    It is good until `owner` closes, or `pool` forgets it.
    """
    with device:
        graph = _record(device, stream, work, _DriverRecorder(device, stream, owner))
    found = list(nodes_within(device, graph))
    for node, kind in found:
        _check_safe(device, node, kind)
    if found and pool and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        # The first recording has shown that this one can succeed. PyTorch does not recover well
        # from a failure, and would accept random numbers that every replay then repeats.
        with device:
            recorder = _TorchRecorder(device, stream, owner, torch, pool)
            graph = _record(device, stream, work, recorder)
    return graph if found else None


@dataclass
class _DriverRecorder:
    device: GpuContext
    stream: GpuStream
    owner: ExitStack

    def begin(self) -> None:
        self.device.call("starting a capture", self.device.driver.begin_capture, self.stream.native)

    def end(self) -> tuple[int, Any]:
        """A status, and the graph if that is 0."""
        status, *captured = self.device.driver.end_capture(self.stream.native)
        if status:
            return status, None
        self.owner.callback(self.device.release, self.device.driver.destroy_graph, captured[0])
        return 0, captured[0]


@dataclass
class _TorchRecorder(_DriverRecorder):
    """Has PyTorch make the capture, so that it allocates from a private pool."""

    torch: Any
    pool: TorchPool

    def begin(self) -> None:
        cuda = self.torch.cuda
        with ExitStack() as current:
            ours = cuda.ExternalStream(self.stream.handle, self.device.info.id)
            current.enter_context(cuda.stream(ours))
            self.pool.begin(self.torch)
            self._current = current.pop_all()

    def end(self) -> tuple[int, Any]:
        with self._current:
            try:
                return 0, self.device.driver.wrap_graph(self.pool.end())
            except RuntimeError:
                return CAPTURE_INVALIDATED, None


def nodes_within(device: GpuContext, graph: Any) -> Iterator[tuple[Any, int]]:
    """Each node and its type, those of child graphs too."""
    driver, action = device.driver, "reading a captured graph"
    for node in device.call(action, driver.nodes, graph):
        yield node, (kind := int(device.call(action, driver.node_type, node)))
        if kind == CHILD:
            yield from nodes_within(device, device.call(action, driver.child_graph, node))


def _record(
    device: GpuContext, stream: GpuStream, work: Callable[[], None], recorder: _DriverRecorder
) -> Any:
    """It retries, since another thread that synchronises the device invalidates a capture."""
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt / 1000)
        recorder.begin()
        failure = None
        try:
            work()
        except BaseException as error:
            failure = error
        status, graph = recorder.end()
        if status:
            action = "capturing work (which must not allocate, free or synchronise)"
            refusal = device.error(action, status, KernelError)
            if device.failed_capture_breaks_stream:
                stream.renew()
        if status != CAPTURE_INVALIDATED:
            break
    if status:
        refusal.add_note("Another thread that keeps synchronising the device has this effect.")
        raise failure or refusal
    if failure:
        raise failure
    return graph


def _check_safe(device: GpuContext, node: Any, kind: int) -> None:
    problem = None
    if kind == COPY:
        ends = map(device.pointer_attribute, device.copy_ends(node))
        if any(end.memory == "unregistered" for end in ends):
            problem = "copies memory that is pageable, or that the driver does not identify"
    elif kind not in (KERNEL, SET, EMPTY, CHILD):
        problem = UNSAFE.get(kind, f"makes a graph node of type {kind}")
    if problem:
        raise KernelError(f"the captured work {problem}, which is unsafe to replay")
