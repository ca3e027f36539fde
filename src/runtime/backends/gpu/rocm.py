"""Finds the one copy of ROCm that this process should use, and points hip-python at it.

PyTorch's ROCm wheels bundle a HIP runtime. A second one in the same process would not know the
first one's streams or memory.
"""

from __future__ import annotations

import ctypes
import os
import re
import threading
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runtime.backends.gpu.driver import import_extra

ROCM_ADVICE = "install ROCm 6.3 or later, and set ROCM_PATH unless it is in /opt/rocm"
RUNTIME = "amdhip64"
_PATHS = "rocm.bindings.util.paths"
_binding = threading.RLock()


@cache
def library_path(name: str) -> str:
    """The copy that is loaded already, else the one beside the runtime, else the default one.

    The runtime that PyTorch bundles counts as loaded, since it may be imported later.
    """
    mapped = rf"/.*/lib{name}(?:-[0-9a-f]{{8}})?\.so[^/\s]*$"  # wheels add a hash to the name
    if found := re.search(mapped, os.fsdecode(Path("/proc/self/maps").read_bytes()), re.MULTILINE):
        return found[0]
    if name != RUNTIME:
        folders = [Path(library_path(RUNTIME)).parent]
    else:
        torch = find_spec("torch")
        folders = [Path(torch.origin).with_name("lib")] if torch and torch.origin else []
    for folder in folders:
        if folder.is_absolute() and (path := folder / f"lib{name}.so").exists():
            return str(path)
    return _default_path(name)


def _default_path(name: str) -> str:
    """Where the bindings look, or would if they were installed."""
    try:
        with _binding:
            return os.fsdecode(import_module(_PATHS).get_library_path(name))
    except (ImportError, LookupError, OSError):
        root = os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm"
        path = f"{root}/lib/lib{name}.so"
        return path if os.path.exists(path) else f"lib{name}.so"


def library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(library_path(name))
    except OSError:
        return None


def bindings(module: str, name: str) -> Any:
    """A module of hip-python, which calls the library `name` at `library_path`."""
    bound = import_extra(f"rocm.bindings.{module}", "hip-python", "hip")
    path = os.fsencode(library_path(name))
    paths: Any = import_module(_PATHS)
    # A module asks this function for its library at its first call, and has no other setting.
    with _binding:
        default, paths.get_library_path = paths.get_library_path, lambda *_: path
        try:
            bound.has_symbol("")
        finally:
            paths.get_library_path = default
    return bound


def list_handles(function: str, graph: Any, lists: int) -> Any:
    """Call a function that lists a graph's nodes or edges. The bindings have room for only one."""
    call = getattr(ctypes.CDLL(library_path(RUNTIME)), function)
    handle, total = ctypes.c_void_p(int(graph)), ctypes.c_size_t()
    status = call(handle, *[None] * lists, ctypes.byref(total))
    found = [(ctypes.c_void_p * total.value)() for _ in range(lists)]
    if total.value:
        status = call(handle, *found, ctypes.byref(total))
    return status, *map(list, found)
