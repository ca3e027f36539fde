"""Arrays: buffers that have memory on a runner."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runtime.backends.interface import Memory
from runtime.device import interop, transfer
from runtime.device.resources import Allocation, Resources, address_of
from runtime.model.buffer import Buffer
from runtime.model.size import MAXIMA, Sizes
from runtime.streams.pool import Block, host_view


class Array(Buffer):
    """A buffer with memory. Whatever touches it is ordered after the work pending on it."""

    storage: Allocation
    shape: tuple[int, ...]

    @property
    def memory(self) -> Memory:
        return self.storage.memory

    @property
    def address(self) -> int:
        """Where its first element is. Using this address is ordered with nothing."""
        return address_of(self)

    async def numpy(self) -> NDArray[Any]:
        """A copy of its values, as the work submitted so far leaves them."""
        return await transfer.download(self)

    async def assign(self, values: ArrayLike) -> None:
        """Overwrite it with host values, after the work submitted so far."""
        await transfer.assign(self, values)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return interop.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return interop.dlpack_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return interop.array_interface(self)

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise TypeError("reading an Array waits for the device: use `await array.numpy()`")


def borrow(
    resources: Resources, buffer: Buffer, address: int, owner: object, sizes: Sizes = MAXIMA
) -> Array:
    """`buffer` over its storage at `address`, for a caller that orders all access itself."""
    offset, shape, strides = buffer.layout(sizes)
    memory = buffer.storage.memory if isinstance(buffer.storage, Allocation) else "device"
    storage_fields, array_fields = _borrowed_fields(shape, strides, buffer.dtype, memory)
    storage, array = object.__new__(Allocation), object.__new__(Array)
    address += offset * buffer.dtype.itemsize
    storage.__dict__ = dict(storage_fields, resources=resources, address=address, owner=owner)
    array.__dict__ = dict(array_fields, storage=storage)
    return array


@lru_cache(maxsize=1024)  # a task borrows the same few on every run
def _borrowed_fields(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any], memory: Memory
) -> tuple[dict[str, Any], dict[str, Any]]:
    model = Allocation(cast(Resources, None), shape, dtype, memory, strides=strides)
    model.borrowed = True
    return _fields(model)


def _fields(model: Allocation) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes of a storage and of an array over it. Copying them is far quicker than
    working them out again."""
    array = Array(model)
    _ = array.bounds, array.contiguous, array.first_byte  # these are cached, and so copied
    return vars(model), vars(array)


def numpy_view(array: Array) -> NDArray[Any]:
    """NumPy over the memory of a borrowed array, which the host must be able to reach."""
    return host_view(array.address, array.shape, array.dtype, array, array.strides)


def array_maker(
    resources: Resources, shape: tuple[int, ...], dtype: np.dtype[Any], name: str
) -> Callable[[Block], Array]:
    """A function that makes such arrays over blocks, without working it all out again."""
    new = object.__new__
    storage_fields, array_fields = _fields(Allocation(resources, shape, dtype, name=name))

    def make(block: Block) -> Array:
        storage, array = new(Allocation), new(Array)
        storage.__dict__ = dict(storage_fields, address=block.address, owner=block)
        array.__dict__ = dict(array_fields, storage=storage)
        return array

    return make
