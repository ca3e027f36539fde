"""What PyTorch and CuPy need around a stream task, if the process uses them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


def streams_over(stream: Any, device: int) -> Iterator[AbstractContextManager[object]]:
    """For each library, a context that makes a `TaskStream` its current stream."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        yield torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, device))
    if cupy := sys.modules.get("cupy"):
        wrap = getattr(cupy.cuda.Stream, "from_external", None)  # from CuPy 14
        yield wrap(stream) if wrap else cupy.cuda.ExternalStream(stream.handle)


@contextmanager
def private_cupy_memory(kept: list[object]) -> Iterator[bool]:
    """Add to `kept` all that CuPy allocates meanwhile, and say whether it is in use.

    It would otherwise reuse or free what a recording still needs: temporaries, and the FFT plans
    that it caches for this thread. The back end does the same for PyTorch.
    """
    if not (cupy := sys.modules.get("cupy")):
        yield False
        return
    kept.append(pool := cupy.cuda.MemoryPool())
    _take_fft_plans(cupy)
    try:
        with cupy.cuda.using_allocator(pool.malloc):
            yield True
    finally:
        kept += _take_fft_plans(cupy)


def _take_fft_plans(cupy: Any) -> list[object]:
    """Empty this thread's cache of them. Its `clear` would run the garbage collector."""
    entries = list(cache := cupy.fft.config.get_plan_cache())
    for key, _ in entries:
        del cache[key]
    return [node.plan for _, node in entries]
