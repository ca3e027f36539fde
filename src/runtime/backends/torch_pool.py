"""The private memory from which PyTorch allocates while its work is recorded."""

from __future__ import annotations

from typing import Any


class TorchPool:
    """PyTorch hands out memory from a cache, and would reuse or free what a graph still uses. What
    it allocates during a capture of its own comes from a pool that the `CUDAGraph` keeps.

    All the captures here share one pool. So they must be made on one stream, and no two of them may
    ever be replayed at once.
    """

    def __init__(self) -> None:
        self._cuda: Any = None
        self._graphs: list[Any] = []
        self._first: Any = None  # the first to succeed, which stays to keep the pool

    def begin(self, torch: Any) -> None:
        """Start a capture on PyTorch's current stream."""
        self._cuda = torch.cuda
        self._graphs.append(graph := torch.cuda.CUDAGraph(keep_graph=True))
        shared = {"pool": self._first.pool()} if self._first else {}
        graph.capture_begin(**shared, capture_error_mode="thread_local")

    def end(self) -> int:
        """The handle of the driver's graph. Raises RuntimeError if the capture has failed."""
        (graph := self._graphs[-1]).capture_end()
        if not self._first:
            self._first = self._graphs.pop()
        return int(graph.raw_cuda_graph())

    def nbytes(self) -> int:
        if not self._first:
            return 0
        ours, segments = tuple(self._first.pool()), self._cuda.memory_snapshot()
        return sum(
            each["total_size"] for each in segments if tuple(each["segment_pool_id"]) == ours
        )

    def forget(self) -> None:
        """Release the captures, none of which may be replayed again, and keep the memory.

        They go together because they share their stream's cuBLAS workspace, which PyTorch may free
        with any one of them.
        """
        while self._graphs:
            self._graphs.pop().reset()

    def close(self) -> None:
        self.forget()
        if first := self._first:
            self._first = None
            first.reset()
