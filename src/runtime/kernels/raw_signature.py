"""Checks a raw kernel's arguments against its parameters, where those have plain C types.

A driver reports only each parameter's size, so an int given for a `float` would arrive as garbage.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from runtime.errors import KernelError
from runtime.model.opaque import Access
from runtime.model.size import Size

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_PARAMETER = re.compile(r"\s*([\w ]+?)\s*(\*|\s)\s*(\w*)\s*")
_IGNORED = re.compile(r"\b(const|volatile|__restrict__|__restrict|signed)\b|\bstd::")
_TYPES = {
    **dict.fromkeys(["int", "unsigned", "unsigned int", "int32_t", "uint32_t"], "int32"),
    **dict.fromkeys(["long", "long long", "unsigned long", "unsigned long long"], "int64"),
    **dict.fromkeys(["int64_t", "uint64_t", "size_t"], "int64"),
    "float": "float32",
    "double": "float64",
}


class _Parameter(NamedTuple):
    text: str
    dtype: np.dtype[Any]
    is_pointer: bool


def parameters(source: str, entry: str) -> dict[int, _Parameter]:
    """By position, those that can be checked. There are none unless the declaration is plain."""
    found = re.findall(rf"\bvoid\s+{entry}\s*\(([^()<>#]*)\)", _COMMENT.sub(" ", source))
    known = {}
    for position, text in enumerate(found[0].split(",") if len(found) == 1 else ()):
        match = _PARAMETER.fullmatch(" ".join(_IGNORED.sub(" ", text).split()))
        if match and match[1] in _TYPES:
            dtype = np.dtype(_TYPES[match[1]])
            known[position] = _Parameter(" ".join(text.split()), dtype, match[2] == "*")
    return known


def check_arguments(name: str, known: dict[int, _Parameter], args: Sequence[object]) -> None:
    for position, argument in enumerate(args):
        if (parameter := known.get(position)) and (given := _misread(parameter, argument)):
            fix = f"pass {parameter.dtype} values"
            fix += ", or declare it `void*`" if parameter.is_pointer else " as a NumPy scalar"
            raise KernelError(f"{name} would misread {given} as `{parameter.text}`: {fix}")


def _misread(parameter: _Parameter, argument: object) -> str | None:
    """Some casts are taken as meant: narrow elements read several at a time, complex ones read as
    reals, and a float's bits read as an integer."""
    wanted = parameter.dtype
    if isinstance(argument, Access):
        have = argument.buffer.dtype
        comparable = have.kind in "iuf" and (have.itemsize >= 4 or have.kind == wanted.kind == "f")
        wrong = have.itemsize != wanted.itemsize or (wanted.kind == "f" and have.kind != "f")
        if parameter.is_pointer and comparable and wrong:
            return f"a buffer of {have}"
        return "a buffer" if not parameter.is_pointer and wanted != np.int64 else None
    have = np.dtype(np.int64) if isinstance(argument, Size) else np.asarray(argument).dtype
    if parameter.is_pointer:  # an integer may be an address
        return f"a {have}" if have.kind == "f" else None
    wrong = have != wanted if wanted.kind == "f" else have.kind == "f"
    # A narrower integer is padded with zeros, which is wrong only if it is negative.
    padded = have.kind == "i" and have.itemsize < wanted.itemsize and np.asarray(argument) < 0
    return f"a number of type {have}" if wrong or padded else None
