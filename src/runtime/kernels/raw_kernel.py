"""Kernels that are already written in CUDA or HIP C++."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from runtime.backends.interface import Dim3, Target
from runtime.errors import KernelError
from runtime.kernels.kernel_command import first_element
from runtime.kernels.raw_signature import check_arguments, parameters
from runtime.limits import MAX_WORDS
from runtime.model.command import Bound, LaunchCommand, Start
from runtime.model.opaque import Access, OpaqueCommand, refuse_host_array
from runtime.model.size import Size, Sizes, resolve, variables
from runtime.model.storage import Shape, ShapeLike, Storage, as_shape


@dataclass(frozen=True)
class _Source:
    text: str = field(repr=False)
    entry: str

    def source(self, target: Target, start: Start = "plain") -> str:
        if not target.thread_blocks:
            raise KernelError(
                f"RawKernel {self.entry} needs a GPU; a @kernel also runs on the host"
            )
        return self.text


class RawKernel:
    """C++ source with an `extern "C" __global__` function of this name."""

    def __init__(self, source: str, name: str) -> None:
        if not isinstance(source, str) or not isinstance(name, str) or not name.isidentifier():
            raise TypeError(f"RawKernel takes C++ source and its function's name, not {name!r}")
        self.source = source
        self.name = name
        self._program, self._parameters = _Source(source, name), parameters(source, name)

    def command(
        self, grid: ShapeLike, block: ShapeLike, *args: object, shared_memory: int = 0
    ) -> RawCommand:
        """A launch of `grid` blocks of `block` threads.

        A buffer is passed as a pointer, a NumPy scalar as its own type, a Python int or a size as
        `long long` and a Python float as `double`.
        """
        command = RawCommand(self._program, as_shape(grid), as_shape(block), args, shared_memory)
        check_arguments(self.name, self._parameters, command.args)
        return command


class RawCommand(OpaqueCommand, LaunchCommand):
    def __init__(
        self, program: _Source, grid: Shape, block: Shape, args: Sequence[object], shared: int
    ) -> None:
        super().__init__(program.entry, args)
        self.program = program
        self._grid, self._block, self._shared = grid, block, shared
        if len(args) > MAX_WORDS:
            raise ValueError(f"{self.name} exceeds the limit of {MAX_WORDS} arguments")
        self._words = [self._word(argument) for argument in self.args]
        self._dim3(grid, {}), self._dim3(block, {})

    @property
    def variables(self) -> frozenset[Size]:
        return super().variables | variables(self._grid + self._block)

    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        words = []
        for word in self._words:
            if isinstance(word, Access):
                word = first_element(word.buffer, address, sizes).to_bytes(8, "little")
            elif isinstance(word, Size):
                word = word.at(sizes).to_bytes(8, "little")
            words.append(word)
        grid, block = self._dim3(self._grid, sizes), self._dim3(self._block, sizes)
        return Bound(grid, block, b"".join(words), self._shared)

    def _word(self, argument: object) -> Access | Size | bytes:
        refuse_host_array(self.name, argument)
        if isinstance(argument, Access) and not argument.buffer.contiguous:
            raise ValueError(
                f"{self.name} takes pointers, and {argument.buffer!r} is not contiguous"
            )
        if isinstance(argument, Access | Size):
            return argument
        scalar = np.asarray(argument)
        if scalar.ndim or scalar.dtype.kind not in "biufc" or scalar.itemsize > 8:
            raise TypeError(f"{self.name} takes buffers and scalars of up to 8 bytes: {argument!r}")
        return scalar.tobytes().ljust(8, b"\0")

    def _dim3(self, dims: Shape, sizes: Sizes) -> Dim3:
        x, y, z, *_ = *(resolve(dim, sizes) for dim in dims), 1, 1, 1
        if len(dims) > 3 or not x * y * z or max(x, y, z) >= 1 << 31:
            raise ValueError(f"{self.name} needs 1 to 3 lengths from 1 to 2**31 - 1, not {dims}")
        return x, y, z
