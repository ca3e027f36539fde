"""Native graphs on any GPU, built node by node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from runtime.backends.gpu.arguments import Arguments
from runtime.backends.gpu.capture import capture
from runtime.backends.gpu.context import GpuContext
from runtime.backends.gpu.driver import Call
from runtime.backends.gpu.stream import GpuEvent, GpuStream
from runtime.backends.interface import Copy, Launch, NativeGraph, Replay
from runtime.backends.torch_pool import TorchPool
from runtime.errors import KernelError


@dataclass(eq=False, slots=True)
class GpuNode:
    native: Any
    is_kernel: bool = False


def replay_with(
    device: GpuContext, stream: GpuStream, launch: Call, updates: dict[Any, Callable[[], None]]
) -> Replay:
    """The replay that applies `updates`, makes its copies, calls `launch` and signals."""
    (enter, leave), signal, copy = device.switches(), stream.write_progress, device.driver.copy

    def replay(count: int, copies: Sequence[Copy] = ()) -> None:
        if not (status := enter()):
            try:
                while updates:
                    updates.popitem()[1]()
                for source, destination, nbytes in copies:
                    status = status or copy(destination, source, nbytes, stream.native)[0]
                status = status or launch()[0] or signal(count, 0)[0]
            finally:
                leave()
        if status:
            raise device.error("launching a graph", status, KernelError)

    return replay


class LooplessGraph(NativeGraph):
    """For a target without `graph_loops`."""

    def condition(self, word: int) -> int:
        raise NotImplementedError("this device has no conditional nodes")

    def add_loop(
        self, condition: int, repeat: bool, after: Sequence[Any]
    ) -> tuple[Any, NativeGraph]:
        raise NotImplementedError("this device has no conditional nodes")


class GpuGraph(LooplessGraph):
    """One of the driver's graphs, with what every vendor's can do."""

    def __init__(self, device: GpuContext, native: Any = None) -> None:
        if native is None:
            native = device.call("creating a graph", device.driver.create_graph, 0)
        self._device = device
        self._driver = device.driver
        self._native = native
        self._executable: Any = None
        self.updates = {}
        self._last_nodes: dict[GpuNode, None] = {}  # those that nothing follows
        self._arguments = Arguments(device.driver)
        self._owned = ExitStack()  # what its recordings need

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
        return self._added(GpuNode(node[0], is_kernel=True), after)

    def add_join(self, after: Sequence[GpuNode]) -> GpuNode:
        return self._add(self._driver.add_empty, after)

    def add_record(self, event: GpuEvent, after: Sequence[GpuNode]) -> GpuNode:  # type: ignore[override]
        return self._add(self._driver.add_record, after, event.native)

    def add_captured(
        self,
        stream: GpuStream,  # type: ignore[override]
        work: Callable[[], None],
        after: Sequence[GpuNode],
        pool: TorchPool | None = None,
    ) -> GpuNode:
        child = capture(self._device, stream, work, self._owned, pool)
        return self.add_join(after) if child is None else self.add_child(child, after)

    def add_child(self, child: Any, after: Sequence[GpuNode]) -> GpuNode:
        """A node that runs a copy of a captured graph."""
        return self._add(self._driver.add_child, after, child)

    def instantiate(self) -> None:
        self._executable = self._device.call(
            "instantiating a graph",
            self._driver.instantiate,
            self._native,
            0,
            error_type=KernelError,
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

    def launcher(self, stream: GpuStream) -> Call:
        """The driver call that launches it, which needs the device current."""
        return partial(self._driver.launch_graph, self._executable, stream.native)

    def prepare_replay(self, stream: GpuStream) -> Replay:  # type: ignore[override]
        return replay_with(self._device, stream, self.launcher(stream), self.updates)

    def close(self) -> None:
        # Updates refer to the nodes of the source graph, so it lives as long as the executable.
        executable, native = self._executable, self._native
        self._executable = self._native = None
        if executable is not None:
            self._device.release(self._driver.destroy_executable, executable)
        if native is not None:
            self._device.release(self._driver.destroy_graph, native)
        self._owned.close()

    def _dependencies(self, after: Sequence[GpuNode]) -> tuple[Any, int]:
        # Drivers refuse a dependency that is named twice.
        nodes = [node.native for node in dict.fromkeys(after)]
        return self._driver.dependencies(nodes) if nodes else None, len(nodes)

    def _add(self, add: Call, after: Sequence[GpuNode], *details: object) -> GpuNode:
        arguments = self._native, *self._dependencies(after), *details
        native = self._device.call("adding a node", add, *arguments, error_type=KernelError)
        return self._added(GpuNode(native), after)

    def _added(self, node: GpuNode, after: Sequence[GpuNode]) -> GpuNode:
        for earlier in after:
            self._last_nodes.pop(earlier, None)
        self._last_nodes[node] = None
        return node

    def _parameters(self, launch: Launch) -> Any:
        function, grid, block, shared, _, _ = launch
        function.check(launch)
        table = self._arguments.address
        return self._driver.kernel_parameters(function.native, grid, block, shared, table)

    def _refusal(self, launch: Launch, status: int) -> Exception:
        action = f"launching {launch.function.describe(launch)}"
        return self._device.error(action, status, KernelError)
