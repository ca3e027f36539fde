"""All that tasks know of PyTorch and CuPy. Only asking for a task of theirs imports them."""

from __future__ import annotations

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from runtime.device.array import Array
from runtime.model.buffer import as_dtype


class Library(ABC):
    """How a function that takes and returns one library's tensors is called."""

    name: str
    package: str
    tensor_name: str

    def module(self) -> Any:
        try:
            return sys.modules.get(self.package) or importlib.import_module(self.package)
        except ModuleNotFoundError as error:
            error.add_note(f"Install {self.name}, in the build that suits this machine.")
            raise

    def start_on_gpu(self) -> None:  # noqa: B027
        """Do what must come before its stream can be chosen."""

    def without_gradients(self) -> AbstractContextManager[object]:
        return nullcontext()

    @abstractmethod
    def tensor(self, array: Array, on_gpu: bool) -> Any: ...

    @abstractmethod
    def dtype_of(self, value: Any) -> object:
        """A NumPy dtype if there is one like it, or else its name. None if this is no tensor."""

    @abstractmethod
    def store(self, result: Any, array: Array, on_gpu: bool) -> None: ...


class PyTorch(Library):
    name, package, tensor_name = "PyTorch", "torch", "a torch.Tensor"

    def start_on_gpu(self) -> None:
        if not (cuda := self.module().cuda).is_initialized():
            if not cuda.is_available():
                raise RuntimeError(
                    "this build of PyTorch cannot use the GPU; install one that can, "
                    "or run on the host with Runner('thread')"
                )
            cuda.init()

    def without_gradients(self) -> AbstractContextManager[object]:
        return self.module().inference_mode()  # type: ignore[no-any-return]

    def tensor(self, array: Array, on_gpu: bool) -> Any:
        return self.module().from_dlpack(array)

    def dtype_of(self, value: Any) -> object:
        return _numpy_dtype(value.dtype) if isinstance(value, self.module().Tensor) else None

    def store(self, result: Any, array: Array, on_gpu: bool) -> None:
        self.tensor(array, on_gpu).copy_(result)


@cache
def _numpy_dtype(torch_dtype: object) -> object:
    name = str(torch_dtype).removeprefix("torch.")
    try:
        return as_dtype(name)
    except (TypeError, ImportError):
        return name


class CuPy(Library):
    """It works only on a GPU, so on the host its arguments and results are copied."""

    name, package, tensor_name = "CuPy", "cupy", "a cupy.ndarray"

    def tensor(self, array: Array, on_gpu: bool) -> Any:
        cupy = self.module()
        return cupy.from_dlpack(array) if on_gpu else cupy.asarray(np.from_dlpack(array))

    def dtype_of(self, value: Any) -> object:
        return value.dtype if isinstance(value, self.module().ndarray) else None

    def store(self, result: Any, array: Array, on_gpu: bool) -> None:
        if on_gpu:
            self.tensor(array, on_gpu)[...] = result
        else:
            np.from_dlpack(array)[...] = result.get()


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
