"""All that tasks know of PyTorch and CuPy. Only asking for a task of theirs imports them."""

from __future__ import annotations

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from runtime.device.array import Array, numpy_view
from runtime.model.storage import as_dtype

_NOTHING = nullcontext()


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
        return _NOTHING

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
        return cupy.from_dlpack(array) if on_gpu else cupy.asarray(numpy_view(array))

    def dtype_of(self, value: Any) -> object:
        return value.dtype if isinstance(value, self.module().ndarray) else None

    def store(self, result: Any, array: Array, on_gpu: bool) -> None:
        if on_gpu:
            self.tensor(array, on_gpu)[...] = result
        else:
            numpy_view(array)[...] = result.get()


def current_stream(stream: Any, device: int) -> AbstractContextManager[object]:
    """Make a `TaskStream` the current stream of each library that the process uses. Work that a
    function forgot to put there would race with its neighbours."""
    if not stream.handle or not (contexts := list(_streams_over(stream, device))):
        return _NOTHING
    return contexts[0] if len(contexts) == 1 else _both(*contexts)


@contextmanager
def _both(
    first: AbstractContextManager[object], second: AbstractContextManager[object]
) -> Iterator[None]:
    with first, second:
        yield


def _streams_over(stream: Any, device: int) -> Iterator[AbstractContextManager[object]]:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        yield torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, device))
    if cupy := sys.modules.get("cupy"):
        wrap = getattr(cupy.cuda.Stream, "from_external", None)  # from CuPy 14
        yield wrap(stream) if wrap else cupy.cuda.ExternalStream(stream.handle)


class CupyPool:
    """Keeps all that CuPy allocates for some recordings, if the process uses it.

    It would otherwise reuse or free what they still need: temporaries, and the FFT plans that it
    caches for each thread. `TorchPool` does the same for PyTorch.
    """

    def __init__(self) -> None:
        self._pool: Any = None
        self._fft_plans: list[object] = []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if not (cupy := sys.modules.get("cupy")):
            yield
            return
        if self._pool is None:
            self._pool = cupy.cuda.MemoryPool()
        _take_fft_plans(cupy)
        try:
            with cupy.cuda.using_allocator(self._pool.malloc):
                yield
        finally:
            self._fft_plans += _take_fft_plans(cupy)

    def nbytes(self) -> int:
        return 0 if self._pool is None else int(self._pool.total_bytes())

    def forget(self) -> None:
        """Let go of what the recordings so far need, and keep the memory for others."""
        self._fft_plans.clear()


def _take_fft_plans(cupy: Any) -> list[object]:
    """Empty this thread's cache of them. Its `clear` would run the garbage collector."""
    entries = list(cache := cupy.fft.config.get_plan_cache())
    for key, _ in entries:
        del cache[key]
    return [node.plan for _, node in entries]
