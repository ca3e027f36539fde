"""Recording another library's work as a node of a native graph."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from functools import cache, partial
from typing import TypeAlias

from runtime.backends.interface import NativeGraph, Node, Stream
from runtime.backends.torch_pool import TorchPool
from runtime.concurrency.wakeups import run_blocking
from runtime.device.array import borrow
from runtime.device.host_command import Placement
from runtime.device.resources import Resources, address_of
from runtime.device.transfer import copy_of
from runtime.errors import KernelError
from runtime.model.buffer import Buffer
from runtime.model.storage import Storage
from runtime.tasks.libraries import CupyPool
from runtime.tasks.weights import WriteWatch, weights_of

_Call: TypeAlias = Callable[[Stream, Placement], None]
_ValuesOf: TypeAlias = Callable[[Storage], Buffer | None]
"""Gives the buffer, if any, that already has the values that a storage will have in a run."""

# PyTorch allows one capture at a time in a process, and a library that is setting itself up may
# synchronise the device, which spoils any other thread's.
_one_task_at_a_time = threading.RLock()


class Recorder:
    """Records one command, for graphs that are never replayed at the same time.

    It owns whatever the recorded work needs, so it must live as long as they do. Its methods block.
    """

    def __init__(self, resources: Resources, call: _Call, writes: Sequence[Buffer]) -> None:
        self._resources, self._call = resources, call
        self._written = {buffer.storage for buffer in writes}
        # Libraries keep a workspace for each stream, so recordings that may overlap need their own.
        self._stream = resources.device.stream(0)

    def add_to(
        self, graph: NativeGraph, after: Sequence[Node], placement: Placement, values_of: _ValuesOf
    ) -> Node:
        self._warm_up(placement, values_of)
        return graph.add_captured(self._stream, partial(self._call, self._stream, placement), after)

    def _warm_up(self, placement: Placement, values_of: _ValuesOf) -> None:
        """Libraries set themselves up on first use, which a capture forbids. So the function first
        runs for real, and writes only memory that does not matter."""
        (resources, locate, sizes), stream = placement, self._stream

        @cache
        def stand_in(storage: Storage) -> tuple[int, object]:
            if storage in self._written or (source := values_of(storage)) is None:
                block = resources.pool.allocate_now(storage.nbytes())
                stream.zero(block.address, storage.nbytes())
                return block.address, block
            if source.storage is storage:
                return locate(storage)
            original = borrow(resources, source, *locate(source.storage), sizes)
            copy = run_blocking(copy_of(resources, original, None, room=storage.nbytes()))
            (arrival := resources.tracked_stream()).touch([copy])
            arrival.end().block()
            return address_of(copy), copy

        with closing(resources.device.event(False)) as warmed_up:
            try:
                self._call(stream, Placement(resources, stand_in, sizes))
            finally:
                stream.record(warmed_up)
                warmed_up.wait()

    def nbytes(self) -> int:
        """The device memory that libraries have set aside for its recordings."""
        return 0

    def forget(self) -> None:
        """Let go of the recordings so far, which must never be replayed again."""

    def close(self) -> None:
        self._stream.close()


class TaskRecorder(Recorder):
    """For a user's function, which may allocate through PyTorch or CuPy, and read their tensors."""

    def __init__(
        self,
        resources: Resources,
        call: _Call,
        writes: Sequence[Buffer],
        node: Hashable,
        given: Sequence[object],
        is_pure: bool,
    ) -> None:
        """`given` is the function and its arguments. One that `is_pure` is held to changing none of
        the tensors that those lead to."""
        super().__init__(resources, call, writes)
        self._node, self._given, self._is_pure = node, given, is_pure
        self._torch, self._cupy = TorchPool(), CupyPool()
        self._weights: dict[int, object] = {}

    def add_to(
        self, graph: NativeGraph, after: Sequence[Node], placement: Placement, values_of: _ValuesOf
    ) -> Node:
        with _one_task_at_a_time:
            node = self._record(graph, after, placement, values_of)
        self._weights = weights_of(self._given) | self._weights
        return node

    def _record(
        self, graph: NativeGraph, after: Sequence[Node], placement: Placement, values_of: _ValuesOf
    ) -> Node:
        device, stream = self._resources.device, self._stream
        with closing(device.event(False)) as uploaded:  # the weights may still be on their way
            device.foreign_stream(None).record(uploaded)
            stream.wait(uploaded)
        self._warm_up(placement, values_of)
        with device, self._cupy.in_use():
            writes = WriteWatch(self._given if self._is_pure else ())
            self._warm_up(placement, values_of)  # CuPy's pool cannot grow during a capture
            if writes.has_seen_one():
                raise KernelError(
                    f"the task {self._node!r} cannot be recorded: it changes a tensor of its own, "
                    "which recording would spoil. Call the model's .eval(), keep what it must "
                    "remember in g.state, or pass capture=False."
                )
            work = partial(self._call, stream, placement)
            try:
                return graph.add_captured(stream, work, after, self._torch)
            except Exception as error:
                if device.fault or isinstance(error, MemoryError):
                    raise
                # It has just run twice, so the capture is what it minds.
                raise KernelError(
                    f"the task {self._node!r} cannot be recorded: {error}\n"
                    "A recording cannot read values on the host (as `.item()` and `x[mask]` do), "
                    "draw PyTorch's random numbers, or use CuPy's cuBLAS. "
                    "With capture=False the function is called on every run instead."
                ) from error

    def nbytes(self) -> int:
        return self._torch.nbytes() + self._cupy.nbytes()

    def forget(self) -> None:
        with self._resources.device:
            self._torch.forget()
            self._cupy.forget()
            self._weights = {}

    def close(self) -> None:
        with self._resources.device:
            self._torch.close()
            self._cupy, self._weights = CupyPool(), {}
        super().close()
