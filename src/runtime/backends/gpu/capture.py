"""Records another library's work on a stream as a graph, and checks that it is safe to replay."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

from runtime.backends.gpu.context import GpuContext
from runtime.backends.gpu.driver import CAPTURE_INVALIDATED
from runtime.backends.gpu.stream import GpuStream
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


def capture(device: GpuContext, stream: GpuStream, work: Callable[[], None]) -> Any | None:
    """A graph of what `work` puts on the stream, for the caller to destroy. None if nothing."""
    with device:
        graph = _record(device, stream, work)
    keep = False
    try:
        found = list(nodes_within(device, graph))
        for node, kind in found:
            _check_safe(device, node, kind)
        keep = bool(found)
    finally:
        if not keep:
            device.release(device.driver.destroy_graph, graph)
    return graph if keep else None


def nodes_within(device: GpuContext, graph: Any) -> Iterator[tuple[Any, int]]:
    """Each node and its type, those of child graphs too."""
    driver, doing = device.driver, "reading a captured graph"
    for node in device.call(doing, driver.nodes, graph):
        yield node, (kind := int(device.call(doing, driver.node_type, node)))
        if kind == CHILD:
            yield from nodes_within(device, device.call(doing, driver.child_graph, node))


def _record(device: GpuContext, stream: GpuStream, work: Callable[[], None]) -> Any:
    """It retries, since another thread that synchronises the device invalidates a capture."""
    driver = device.driver
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt / 1000)
        device.call("starting a capture", driver.begin_capture, stream.native)
        failure = None
        try:
            work()
        except BaseException as error:
            failure = error
        status, *captured = driver.end_capture(stream.native)
        if status:
            doing = "capturing work (which must not allocate, free or synchronise)"
            refusal = device.error(doing, status, KernelError)
            if device.failed_capture_breaks_stream:
                stream.renew()
        if status != CAPTURE_INVALIDATED:
            break
    if status:
        refusal.add_note("Another thread that keeps synchronising the device has this effect.")
        raise failure or refusal
    if failure:
        device.release(driver.destroy_graph, captured[0])
        raise failure
    return captured[0]


def _check_safe(device: GpuContext, node: Any, kind: int) -> None:
    problem = None
    if kind == COPY:
        ends = map(device.pointer_attribute, device.copy_ends(node))
        if any(end.memory == "unregistered" for end in ends):
            problem = "copies memory that is pageable, or that the driver does not identify"
    elif kind not in (KERNEL, SET, EMPTY, CHILD):
        problem = UNSAFE.get(kind, f"makes a graph node of type {kind}")
    if problem:
        raise KernelError(
            f"the captured work {problem}, which is unsafe to replay; "
            "do that beforehand, or leave out capture=True"
        )
