"""What CUDA's graphs add: conditional nodes, programmatic edges, and a node that signals."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime.backends.gpu.arguments import GpuFunction
from runtime.backends.gpu.context import GpuContext
from runtime.backends.gpu.graph import GpuGraph, GpuNode
from runtime.backends.gpu.stream import GpuStream
from runtime.backends.interface import Copy, Launch, Replay
from runtime.errors import KernelError


@dataclass
class CudaGraphs:
    """What the graphs of one device share."""

    cu: Any
    context: Any
    signal: GpuFunction | None = None
    """The kernel in signal.cu. It is loaded along with the first other kernel."""
    spare_counters: list[int] = field(default_factory=list)
    """The addresses of words on the device, for that kernel to count in."""


class CudaGraph(GpuGraph):
    """It signals its own end, so a replay is one driver call, which needs no current context."""

    def __init__(self, device: GpuContext, cuda: CudaGraphs, body: Any = None) -> None:
        super().__init__(device, body)
        self._cuda = cuda
        self._signal: GpuNode | None = None

    def add_launch(
        self, launch: Launch, after: Sequence[GpuNode], chained: bool = False
    ) -> GpuNode:
        if not (chained and len(after) == 1 and after[0].is_kernel):
            return super().add_launch(launch, after)
        # NVIDIA does not document such edges in a conditional body, but they work with driver 580.
        cu, node = self._cuda.cu, super().add_launch(launch, ())
        edge = cu.CUgraphEdgeData()
        edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        ends = [after[0].native], [node.native]
        self._device.call("chaining", cu.cuGraphAddDependencies, self._native, *ends, [edge], 1)
        return self._added(node, after)

    def condition(self, word: int) -> int:
        device = self._device
        create, reset = (
            self._cuda.cu.cuGraphConditionalHandleCreate,
            self._cuda.cu.CU_GRAPH_COND_ASSIGN_DEFAULT,
        )
        return int(
            device.call("making a condition", create, self._native, self._cuda.context, 0, reset)
        )

    def add_loop(
        self, condition: int, repeat: bool, after: Sequence[GpuNode]
    ) -> tuple[GpuNode, CudaGraph]:
        device, cu = self._device, self._cuda.cu
        kinds, parameters = cu.CUgraphConditionalNodeType, cu.CUgraphNodeParams()
        parameters.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        loop = parameters.conditional
        loop.handle, loop.size, loop.ctx = condition, 1, self._cuda.context
        loop.type = kinds.CU_GRAPH_COND_TYPE_WHILE if repeat else kinds.CU_GRAPH_COND_TYPE_IF
        nodes, total = self._dependencies(after)
        arguments = self._native, nodes, None, total, parameters
        node = device.call("adding a loop", cu.cuGraphAddNode, *arguments, error_type=KernelError)
        body = CudaGraph(device, self._cuda, cu.CUgraph(int(parameters.conditional.phGraph_out[0])))
        body._owned = self._owned  # a body is never closed by itself
        return self._added(GpuNode(node), after), body

    def _signal_launch(self, counter: int, progress: int) -> Launch:
        return Launch(
            self._cuda.signal, (1, 1, 1), (1, 1, 1), 0, struct.pack("<2Q", counter, progress)
        )

    def instantiate(self) -> None:
        if self._cuda.signal and self._cuda.spare_counters:
            self._counter = self._cuda.spare_counters.pop()
            self._signal = self.add_launch(self._signal_launch(0, 0), list(self._last_nodes))
        super().instantiate()

    def prepare_replay(self, stream: GpuStream) -> Replay:  # type: ignore[override]
        if self._signal is None or stream.word is None:
            return super().prepare_replay(stream)
        device, driver, counter, updates = self._device, self._driver, self._counter, self.updates
        updates[self._signal] = self.prepare_update(
            self._signal, self._signal_launch(counter, stream.word)
        )
        (enter, leave), launch = device.switches(), self.launcher(stream)
        counted = -1  # what the counter will hold once the work that is queued has run

        def replay(count: int, copies: Sequence[Copy] = ()) -> None:
            nonlocal counted
            if updates or copies or count - 1 != counted:
                if status := enter():
                    raise device.error("making it current", status)
                try:
                    while updates:
                        updates.popitem()[1]()
                    for source, destination, nbytes in copies:
                        status = (
                            status or driver.copy(destination, source, nbytes, stream.native)[0]
                        )
                    if count - 1 != counted:  # the stream has had other work
                        status = (
                            status or driver.write_word(stream.native, counter, count - 1, 0)[0]
                        )
                        counted = -1
                finally:
                    leave()
                if status:
                    raise device.error("preparing a graph's launch", status)
            if status := launch()[0]:
                raise device.error("launching a graph", status, KernelError)
            counted = count

        return replay

    def close(self) -> None:
        super().close()
        if self._signal:
            self._signal = None
            self._cuda.spare_counters.append(self._counter)
