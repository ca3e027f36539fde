"""Sharing memory with other libraries, without copies and in stream order."""

from __future__ import annotations

from typing import Any

from runtime.backends.interface import Memory
from runtime.device import dlpack
from runtime.device.resources import Allocation, Resources, address_of, allocation_of, extent_of
from runtime.device.values import Converter
from runtime.model.buffer import Buffer
from runtime.model.storage import as_dtype, as_shape, packed_strides
from runtime.streams.failure import clock
from runtime.streams.pool import Block, Reuse, host_view
from runtime.streams.tracked_stream import TrackedStream

_DEFAULT_STREAM = 1
_INTERFACE_DEVICE = 2  # the DLPack device type that `__cuda_array_interface__` describes


def dlpack_device(array: Buffer) -> tuple[int, int]:
    storage = allocation_of(array)
    device = storage.resources.device
    return device.dlpack_types[storage.memory], 0 if storage.memory == "pinned" else device.info.id


def export(
    array: Buffer,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    device = dlpack_device(array)
    if copy or (dl_device is not None and tuple(dl_device) != device):
        raise BufferError("an Array is only shared where it is; `await array.numpy()` copies it")
    shape, strides = array.layout().shape, array.strides
    if any(length > 1 and step < 0 for length, step in zip(shape, strides, strict=True)):
        raise BufferError(
            f"{array!r} is a reversed view, which PyTorch and others cannot take; "
            "`await runner.array(view)` makes a copy that they can"
        )
    address, strides = _hand_over(array, stream), tuple(map(abs, strides))
    view = host_view(address, shape, array.dtype, array, strides, array.readonly)
    return dlpack.write(view, device, max_version)


def array_interface(array: Buffer) -> dict[str, object]:
    storage = allocation_of(array)
    if storage.resources.device.dlpack_types["device"] != _INTERFACE_DEVICE:
        raise AttributeError("__cuda_array_interface__")
    # Some consumers ignore the stream named here, but those work on the default stream.
    address = _hand_over(array, _DEFAULT_STREAM)
    return {
        "version": 3,
        "data": (address if array.size else 0, array.readonly),
        "shape": array.shape,
        "strides": None if array.contiguous else array.strides,
        "typestr": array.dtype.str,
        "stream": None if storage.borrowed else _DEFAULT_STREAM,
    }


def _hand_over(array: Buffer, stream: int | None) -> int:
    """Order the consumer after all work pending on the array, and give its address."""
    storage = allocation_of(array)
    resources = storage.resources
    resources.engine.check()
    address = address_of(array)
    if isinstance(storage.owner, Block):
        storage.owner.share(_reuse(storage, stream))
    if storage.borrowed:
        return address
    _register(storage)
    if stream == dlpack.NO_ORDERING and not storage.taints:
        return address
    # With no stream, the consumer of memory that the host can read may be the host.
    on_stream = stream != dlpack.NO_ORDERING and (stream is not None or storage.memory == "device")
    consumer = None
    if on_stream and resources.target.driver_streams:
        consumer = resources.device.foreign_stream(stream)
    own, began = resources.tracked_stream(), clock()
    own.touch([array], [array])
    batch, fence = own.fence()
    # The consumer cannot be told of an error later, so a run that could fail must end first.
    if consumer is None or fence is None or storage.taints or batch.poll():
        batch.block()
        batch.raise_error(began)
    else:
        own.stream.check_may_block(fence.position)
        resources.engine.poller.block(lambda: batch.issued)
        consumer.wait(fence.event)
    return address


def _reuse(storage: Allocation, stream: int | None) -> Reuse:
    if storage.borrowed or not storage.resources.target.driver_streams:
        return Reuse.AT_ONCE
    # Any stream but the default one may have been destroyed by the time that the memory is dropped.
    return Reuse.AFTER_DEFAULT_STREAM if stream in (None, 0, _DEFAULT_STREAM) else Reuse.NEVER


def adopt(resources: Resources, value: Any) -> Allocation:
    """Storage over `value`'s own memory. Our work on it follows its producer's."""
    own = resources.tracked_stream()
    if hasattr(value, "__dlpack__"):
        memory = _memory_of(resources, value)
        with resources.device:  # PyTorch exports only from the current device
            tensor = dlpack.read(
                value, own.stream.native.handle if Converter.on_device(value) else None
            )
    elif hasattr(value, "__cuda_array_interface__"):
        tensor, memory = _read_interface(resources, value, own)
    else:
        raise TypeError(f"a {type(value).__name__} offers neither DLPack nor an array interface")
    as_shape(tensor.shape)
    if tensor.address % tensor.dtype.itemsize:
        raise ValueError(f"{tensor.dtype} memory at {tensor.address:#x} is not aligned; copy it")
    repeats = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.strides, strict=True))
    storage = Allocation(
        resources,
        tensor.shape,
        tensor.dtype,
        memory,
        address=tensor.address,
        owner=tensor.owner,
        strides=tensor.strides,
        readonly=tensor.readonly or repeats,
        name="shared array",
    )
    if resources.target.driver_streams:
        own.touch([], [Buffer(storage)])  # it stands for the producer's work
        own.end()
    _register(storage)
    return storage


def _memory_of(resources: Resources, value: Any) -> Memory:
    kind, index = value.__dlpack_device__()
    device = resources.device
    for memory, number in device.dlpack_types.items():
        if number == kind and (memory != "device" or index == device.info.id):
            return memory
    hint = "; `await runner.array(x)` copies it there" if kind in dlpack.HOST_VISIBLE else ""
    raise ValueError(
        f"memory on DLPack device {(int(kind), index)} is not on {resources.runner!r}{hint}"
    )


def _read_interface(
    resources: Resources, value: Any, own: TrackedStream
) -> tuple[dlpack.Tensor, Memory]:
    interface, device = value.__cuda_array_interface__, resources.device
    (address, readonly), shape = interface["data"], tuple(interface["shape"])
    dtype = as_dtype(interface["typestr"])
    steps = interface.get("strides") or [n * dtype.itemsize for n in packed_strides(shape)]
    if interface.get("mask") is not None or any(step % dtype.itemsize for step in steps):
        raise ValueError(
            "an array with a mask, or strides that split its elements, cannot be shared"
        )
    memory: Memory = "device"
    if address:
        found = device.pointer_attribute(address)
        elsewhere = found.memory == "device" and found.device != device.info.id
        if found.memory == "unregistered" or elsewhere:
            raise ValueError(f"memory at {address:#x} is not on {resources.runner!r}")
        memory = found.memory
    if (number := interface.get("stream")) is not None:
        own.follow_foreign(number)
    strides = tuple(step // dtype.itemsize for step in steps)
    return dlpack.Tensor(address, shape, strides, dtype, readonly, value), memory


def _register(storage: Allocation) -> None:
    """Link it to the other allocations over the same memory, so that hazards cross between them."""
    resources = storage.resources
    with resources.engine.lock:
        if storage in resources.shared or not storage.nbytes():
            return
        low, length = extent = extent_of(Buffer(storage))
        for other, (start, other_length) in list(resources.shared.items()):
            if start < low + length and low < start + other_length:
                storage.add_alias(other)
        resources.shared[storage] = extent
