"""Reads a kernel's parameters from an AMD code object, since HIP has no call that tells them.

The object is an ELF file with a note in MessagePack: see "Code Object Metadata" in LLVM's AMDGPU
user guide.
"""

from __future__ import annotations

import io
import struct

from runtime.backends.gpu.driver import import_extra

NOTE = struct.pack("<I", 32) + b"AMDGPU\0\0"
"""The type and owner of the note, which its contents follow."""


def parameter_sizes(binary: bytes, entry: str) -> list[int] | None:
    """In bytes. None if the binary has no readable metadata for this kernel."""
    msgpack = import_extra("msgpack", "msgpack", "hip")
    try:
        note = msgpack.Unpacker(io.BytesIO(binary.partition(NOTE)[2])).unpack()
        kernels = {kernel[".name"]: kernel.get(".args", []) for kernel in note["amdhsa.kernels"]}
        return [arg[".size"] for arg in kernels[entry] if "hidden" not in arg[".value_kind"]]
    except (LookupError, TypeError, ValueError, msgpack.UnpackException):
        return None
