"""Reads a kernel's parameters from an AMD code object, since HIP has no call that tells them.

The object is an ELF file with a note in MessagePack: see "Code Object Metadata" in LLVM's AMDGPU
user guide.
"""

from __future__ import annotations

import io
import struct
from typing import Any

NOTE = struct.pack("<I", 32) + b"AMDGPU\0\0"
"""The type and owner of the note, which its contents follow."""


def parameter_sizes(binary: bytes, entry: str) -> list[int] | None:
    """None if the binary does not say, in a form that is known here."""
    start = binary.find(NOTE)
    if start < 0:
        return None
    try:
        kernels = _unpack(io.BytesIO(binary[start + len(NOTE) :]))["amdhsa.kernels"]
        parameters = {kernel[".name"]: kernel.get(".args", []) for kernel in kernels}[entry]
        return [
            each[".size"] for each in parameters if not each[".value_kind"].startswith("hidden")
        ]
    except (LookupError, TypeError, ValueError):
        return None


def _unpack(stream: io.BytesIO) -> Any:
    """One value, of the kinds that the note holds."""

    def number(nbytes: int) -> int:
        return int.from_bytes(stream.read(nbytes))

    tag = stream.read(1)[0]
    if tag < 0x80:
        return tag
    if tag in (0xC2, 0xC3):
        return tag == 0xC3
    if 0xCC <= tag <= 0xCF:
        return number(1 << (tag - 0xCC))
    if tag < 0x90 or tag in (0xDE, 0xDF):
        length = tag - 0x80 if tag < 0x90 else number(2 << (tag - 0xDE))
        return {_unpack(stream): _unpack(stream) for _ in range(length)}
    if tag < 0xA0 or tag in (0xDC, 0xDD):
        length = tag - 0x90 if tag < 0xA0 else number(2 << (tag - 0xDC))
        return [_unpack(stream) for _ in range(length)]
    if tag < 0xC0 or 0xD9 <= tag <= 0xDB:
        return stream.read(tag - 0xA0 if tag < 0xC0 else number(1 << (tag - 0xD9))).decode()
    raise ValueError(f"unexpected MessagePack tag {tag:#x}")
