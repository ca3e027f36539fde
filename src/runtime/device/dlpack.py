"""DLPack capsules, read and made. No Python deleter is involved, so any thread may release one."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.model.storage import as_dtype, packed_strides

CPU = 1
NO_ORDERING = -1
"""The stream number with which a consumer says that it needs no wait."""
HOST_VISIBLE = frozenset([CPU, 3, 11])  # the host's own memory, and memory that a GPU has pinned
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_BFLOAT = 4
_VERSIONED, _PLAIN = b"dltensor_versioned", b"dltensor"
_READ_ONLY = 1

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_uint64 * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


class Tensor(NamedTuple):
    """Another library's memory. Strides count elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    readonly: bool
    owner: object


def _open(capsule: object) -> tuple[_DLTensor, int]:
    if _is_named(capsule, _VERSIONED):
        managed = _Versioned.from_address(_pointer(capsule, _VERSIONED))
        if managed.major != 1:  # the fields after the version may then lie elsewhere
            raise BufferError(f"DLPack {managed.major}.{managed.minor} is not supported, only 1.x")
        return managed.tensor, managed.flags
    return _DLTensor.from_address(_pointer(capsule, _PLAIN)), 0


def read(producer: Any, stream: int | None) -> Tensor:
    """Take its memory, which the producer makes ready for `stream`."""
    if getattr(producer, "is_neg", bool)():  # PyTorch would export it with the opposite sign
        producer = producer.resolve_neg()
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # the standard's way to find a producer older than versions
        capsule = producer.__dlpack__(stream=stream)
    tensor, flags = _open(capsule)
    name = _TYPE_NAMES.get(tensor.code)
    if name is None or tensor.lanes != 1:
        raise TypeError(f"DLPack type {tensor.code} of {tensor.bits} bits is not supported")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed_strides(shape)
    dtype = as_dtype(name if name == "bool" else f"{name}{tensor.bits}")
    # CuPy divides a negative stride in bytes as if it were unsigned. Multiplying back undoes that.
    strides = tuple(ctypes.c_int64(n * dtype.itemsize).value // dtype.itemsize for n in strides)
    # The capsule stays unconsumed, so that its own destructor releases the memory.
    address = tensor.data + tensor.byte_offset
    return Tensor(address, shape, strides, dtype, bool(flags & _READ_ONLY), capsule)


def write(
    view: NDArray[Any], device: tuple[int, int], max_version: tuple[int, int] | None
) -> object:
    """A capsule for memory on any device. NumPy builds it, and never reads the memory."""
    bfloat = view.dtype.name == "bfloat16"
    capsule = (view.view(np.uint16) if bfloat else view).__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = device
    if bfloat:
        tensor.code = _BFLOAT
    return capsule
