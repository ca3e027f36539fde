"""Native graphs on any GPU, built node by node."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from runtime.backends.gpu.arguments import Arguments
from runtime.backends.gpu.context import GpuContext
from runtime.backends.gpu.driver import CAPTURE_INVALIDATED, Call
from runtime.backends.gpu.stream import GpuEvent, GpuStream
from runtime.backends.interface import Copy, Launch, NativeGraph, Replay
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
_CAPTURE_ATTEMPTS = 16


@dataclass(eq=False, slots=True)
class GpuNode:
    native: Any
    is_kernel: bool = False


class GpuGraph(NativeGraph):
    """What every vendor's graphs can do: no loops, and only ordinary edges."""

    def __init__(self, device: GpuContext, native: Any) -> None:
        self._device = device
        self._driver = device.driver
        self._native = native
        self._executable: Any = None
        self.updates = {}
        self._arguments = Arguments(device.driver)

    def add_launch(
        self, launch: Launch, after: Sequence[GpuNode], chained: bool = False
    ) -> GpuNode:
        parameters = self._parameters(launch)
        self._arguments.words[: len(launch.words)] = launch.words
        with self._device:
            earlier = self._dependencies(after)
            status, *node = self._driver.add_kernel(self._native, *earlier, parameters)
        if status:
            raise self._refusal(launch, status)
        return GpuNode(node[0], is_kernel=True)

    def add_join(self, after: Sequence[GpuNode]) -> GpuNode:
        return self._add(self._driver.add_empty, after)

    def add_record(self, event: GpuEvent, after: Sequence[GpuNode]) -> GpuNode:  # type: ignore[override]
        return self._add(self._driver.add_record, after, event.native)

    def add_captured(
        self,
        stream: GpuStream,  # type: ignore[override]
        work: Callable[[], None],
        after: Sequence[GpuNode],
    ) -> GpuNode:
        with self._device:
            child = self._capture(stream, work)
        try:
            if not self._count_safe_nodes(child):
                return self.add_join(after)
            return self._add(self._driver.add_child, after, child)
        finally:
            self._device.release(self._driver.destroy_graph, child)

    def _capture(self, stream: GpuStream, work: Callable[[], None]) -> Any:
        """It retries, since another thread that synchronises the device invalidates a capture."""
        device, driver = self._device, self._driver
        for attempt in range(_CAPTURE_ATTEMPTS):
            time.sleep(attempt / 1000)
            device.call("starting a capture", driver.begin_capture, stream.native)
            failure = None
            try:
                work()
            except BaseException as error:
                failure = error
            status, *captured = driver.end_capture(stream.native)
            if status != CAPTURE_INVALIDATED:
                break
        if status:
            doing = "capturing work (which must not allocate, free or synchronise)"
            refusal = device.error(doing, status, KernelError)
            refusal.add_note("Another thread that keeps synchronising the device has this effect.")
            raise failure or refusal
        if failure:
            device.release(driver.destroy_graph, captured[0])
            raise failure
        return captured[0]

    def condition(self, word: int) -> int:
        raise NotImplementedError(f"{self._device} has no conditional nodes")

    def add_loop(
        self, condition: int, repeat: bool, after: Sequence[GpuNode]
    ) -> tuple[GpuNode, NativeGraph]:
        raise NotImplementedError(f"{self._device} has no conditional nodes")

    def instantiate(self) -> None:
        self._executable = self._device.call(
            "instantiating a graph", self._driver.instantiate, self._native, 0, refusal=KernelError
        )

    def prepare_update(self, node: GpuNode, launch: Launch) -> Callable[[], None]:
        parameters, words = self._parameters(launch), launch.words
        packed = self._arguments.words[: len(words)]
        call = partial(self._driver.update_kernel, self._executable, node.native, parameters)

        def update() -> None:
            packed[:] = words
            if status := call()[0]:
                raise self._refusal(launch, status)

        return update

    def prepare_replay(self, stream: GpuStream) -> Replay:  # type: ignore[override]
        launch = partial(self._driver.launch_graph, self._executable, stream.native)
        (enter, leave), signal = self._device.switches(), stream.write_progress
        copy, updates = self._driver.copy, self.updates

        def replay(count: int, copies: Sequence[Copy]) -> None:
            if not (status := enter()[0]):
                try:
                    while updates:
                        updates.popitem()[1]()
                    for source, destination, nbytes in copies:
                        status = status or copy(destination, source, nbytes, stream.native)[0]
                    status = status or launch()[0] or (count and signal(count, 0)[0])
                finally:
                    leave()
            if status:
                raise self._device.error("launching a graph", status, KernelError)

        return replay

    def close(self) -> None:
        # Updates refer to the nodes of the source graph, so it lives as long as the executable.
        executable, native = self._executable, self._native
        self._executable = self._native = None
        if executable is not None:
            self._device.release(self._driver.destroy_executable, executable)
        if native is not None:
            self._device.release(self._driver.destroy_graph, native)

    def _dependencies(self, after: Sequence[GpuNode]) -> tuple[Any, int]:
        # Drivers refuse a dependency that is named twice.
        nodes = [node.native for node in dict.fromkeys(after)]
        return self._driver.dependencies(nodes) if nodes else None, len(nodes)

    def _add(self, add: Call, after: Sequence[GpuNode], *details: object) -> GpuNode:
        arguments = self._native, *self._dependencies(after), *details
        return GpuNode(self._device.call("adding a node", add, *arguments, refusal=KernelError))

    def _parameters(self, launch: Launch) -> Any:
        function, grid, block, shared, _, _ = launch
        function.check(launch)
        table = self._arguments.address
        return self._driver.kernel_parameters(function.native, grid, block, shared, table)

    def _refusal(self, launch: Launch, status: int) -> Exception:
        doing = f"launching {launch.function.describe(launch)}"
        return self._device.error(doing, status, KernelError)

    def _count_safe_nodes(self, graph: Any) -> int:
        """Raises KernelError if a replay of the captured graph could go wrong."""
        device, driver, doing = self._device, self._driver, "reading a captured graph"
        nodes = device.call(doing, driver.nodes, graph)
        for node in nodes:
            kind, problem = int(device.call(doing, driver.node_type, node)), None
            if kind == CHILD:
                self._count_safe_nodes(device.call(doing, driver.child_graph, node))
            elif kind == COPY:
                ends = map(device.pointer_attribute, device.copy_ends(node))
                if any(end.memory == "unregistered" for end in ends):
                    problem = "copies memory that is pageable, or that the driver does not identify"
            elif kind not in (KERNEL, SET, EMPTY):
                problem = UNSAFE.get(kind, f"makes a graph node of type {kind}")
            if problem:
                raise KernelError(
                    f"the captured work {problem}, which is unsafe to replay; "
                    "do that beforehand, or leave out capture=True"
                )
        return len(nodes)
