"""Sharing memory with other libraries, without copies and in stream order."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import runtime.device.array
from runtime.backends.interface import Memory
from runtime.device import dlpack
from runtime.model.buffer import as_dtype, as_shape, packed_strides
from runtime.streams.pool import Block, Reuse, host_view

if TYPE_CHECKING:
    from runtime.device.array import Allocation, Array
    from runtime.device.queue import RunQueue
    from runtime.device.runner import Runner

_NO_ORDERING = -1
_DEFAULT_STREAM = 1
_INTERFACE_DEVICE = 2  # the DLPack device type that `__cuda_array_interface__` describes


def on_device(value: object) -> bool:
    """Whether this is another library's array, in memory that the host cannot read."""
    if describe := getattr(value, "__dlpack_device__", None):
        return describe()[0] not in dlpack.HOST_VISIBLE
    return hasattr(value, "__cuda_array_interface__")


def dlpack_device(array: Array) -> tuple[int, int]:
    device = array.runner.engine.device
    return device.dlpack_types[array.memory], 0 if array.memory == "pinned" else device.info.id


def export(
    array: Array,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    device = dlpack_device(array)
    if copy or (dl_device is not None and tuple(dl_device) != device):
        raise BufferError("an Array is only shared where it is; `await array.numpy()` copies it")
    address = _hand_over(array, stream)
    view = host_view(
        address, array.shape, array.dtype, array, array.strides, array.storage.readonly
    )
    return dlpack.write(view, device, max_version)


def array_interface(array: Array) -> dict[str, object]:
    if array.runner.engine.device.dlpack_types["device"] != _INTERFACE_DEVICE:
        raise AttributeError("__cuda_array_interface__")
    # Some consumers ignore the stream named here, but those work on the default stream.
    address = _hand_over(array, _DEFAULT_STREAM)
    return {
        "version": 3,
        "data": (address if array.size else 0, array.storage.readonly),
        "shape": array.shape,
        "strides": None if array.contiguous else array.strides,
        "typestr": array.dtype.str,
        "stream": None if array.storage.borrowed else _DEFAULT_STREAM,
    }


def _hand_over(array: Array, stream: int | None) -> int:
    """Order the consumer after all work pending on the array, and give its address."""
    runner, storage = array.runner, array.storage
    engine = runner.engine
    engine.check()
    address = array.address
    if isinstance(storage.owner, Block):
        storage.owner.share(_reuse(storage, stream))
    if storage.borrowed:
        return address
    _register(storage)
    if stream == _NO_ORDERING:
        return address
    # With no stream, the consumer of memory that the host can read may be the host.
    on_stream = engine.gpu and (stream is not None or storage.memory == "device")
    consumer = engine.device.foreign_stream(stream) if on_stream else None
    queue = runner.transient_queue()
    with queue.claiming([array], [array]):
        ready = queue.record()
    if consumer is None or ready.done:
        ready.wait()
    elif native := ready._force():
        with engine.device:
            consumer.wait(native)
    return address


def _reuse(storage: Allocation, stream: int | None) -> Reuse:
    if storage.borrowed or not storage.runner.engine.gpu:
        return Reuse.AT_ONCE
    # Any stream but the default one may have been destroyed by the time that the memory is dropped.
    return Reuse.AFTER_DEFAULT_STREAM if stream in (None, 0, _DEFAULT_STREAM) else Reuse.NEVER


def adopt(runner: Runner, value: Any) -> Array:
    """An Array over `value`'s own memory. Our work on it follows its producer's."""
    engine, queue = runner.engine, runner.transient_queue()
    engine.check()
    if hasattr(value, "__dlpack__"):
        memory = _memory_of(runner, value)
        with engine.device:
            handle = queue.stream.handle if on_device(value) else None
        tensor = dlpack.read(value, handle)
    elif hasattr(value, "__cuda_array_interface__"):
        tensor, memory = _read_interface(runner, value, queue)
    else:
        raise TypeError(f"a {type(value).__name__} offers neither DLPack nor an array interface")
    as_shape(tensor.shape)
    if tensor.address % tensor.dtype.itemsize:
        raise ValueError(f"{tensor.dtype} memory at {tensor.address:#x} is not aligned; copy it")
    repeats = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.strides, strict=True))
    storage = runtime.device.array.Allocation(
        runner,
        tensor.shape,
        tensor.dtype,
        memory,
        address=tensor.address,
        owner=tensor.owner,
        strides=tensor.strides,
        readonly=tensor.readonly or repeats,
        name="shared array",
    )
    array = runtime.device.array.Array(storage)
    if engine.gpu:
        with queue.claiming([], [array]):
            queue.enqueue(lambda stream: None)  # stands for the producer's work
        queue.record()
    _register(storage)
    return array


def _memory_of(runner: Runner, value: Any) -> Memory:
    kind, index = value.__dlpack_device__()
    device = runner.engine.device
    for memory, number in device.dlpack_types.items():
        if number == kind and (memory != "device" or index == device.info.id):
            return memory
    hint = "; `await runner.array(x)` copies it there" if kind in dlpack.HOST_VISIBLE else ""
    raise ValueError(f"memory on DLPack device {(int(kind), index)} is not on {runner!r}{hint}")


def _read_interface(runner: Runner, value: Any, queue: RunQueue) -> tuple[dlpack.Tensor, Memory]:
    interface, device = value.__cuda_array_interface__, runner.engine.device
    (address, readonly), shape = interface["data"], tuple(interface["shape"])
    dtype = as_dtype(interface["typestr"])
    steps = interface.get("strides") or [n * dtype.itemsize for n in packed_strides(shape)]
    if interface.get("mask") is not None or any(step % dtype.itemsize for step in steps):
        raise ValueError(
            "an array with a mask, or strides that split its elements, cannot be shared"
        )
    memory: Memory = "device"
    with device:
        if address:
            found = device.pointer_attribute(address)
            if found.memory == "unregistered" or (
                found.memory == "device" and found.device != device.info.id
            ):
                raise ValueError(f"memory at {address:#x} is not on {runner!r}")
            memory = found.memory
    if (number := interface.get("stream")) is not None:
        queue.wait_for_stream(number)
    strides = tuple(step // dtype.itemsize for step in steps)
    return dlpack.Tensor(address, shape, strides, dtype, readonly, value), memory


def _register(storage: Allocation) -> None:
    """Link it to the other allocations over the same memory, so that hazards cross between them."""
    runner = storage.runner
    with runner.engine.lock:
        if storage in runner.shared or not storage.nbytes():
            return
        low, length = extent = runtime.device.array.Array(storage).extent
        for other, (start, other_length) in list(runner.shared.items()):
            if start < low + length and low < start + other_length:
                for one, two in ((storage, other), (other, storage)):
                    one.aliases = one.aliases or weakref.WeakSet()
                    one.aliases.add(two)
        runner.shared[storage] = extent
