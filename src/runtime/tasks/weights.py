"""Finding the tensors that a function may read besides its arguments, such as a model's weights.

A recording holds only their addresses. Keeping the function alive is not enough, since
`model.half()` or `layer.weight = new` would free the memory that replays go on reading. Watching
the function run would not do either: compiled code reads tensors without telling anybody.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType

_MAX_OBJECTS = 200_000  # the nearest come first, and a large model has a tenth as many
_DEAD_ENDS = frozenset(["runtime", "scheduler", "logging", "asyncio", "threading"])
"""Packages whose objects hold no weights, and lead to everything else in the process."""
_LIBRARIES = frozenset(["torch", "cupy", "cupyx", "numpy", "triton", *sys.stdlib_module_names])
"""Packages whose objects may hold weights, but whose globals and classes do not."""


def weights_of(roots: Iterable[object]) -> dict[int, object]:
    """By address, what owns the memory of each PyTorch or CuPy tensor that `roots` lead to."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    array = getattr(sys.modules.get("cupy"), "ndarray", ())
    owners: dict[int, object] = {}
    found = list(roots) if tensor or array else []
    seen = set(map(id, found))
    for each in islice(found, _MAX_OBJECTS):  # the list grows as it is read
        if issubclass(type(each), tensor):
            owners |= _torch_memory(each)
        elif issubclass(type(each), array):
            owners[each.data.ptr] = each.data  # type: ignore[attr-defined]
        for member in _members(each):
            if id(member) not in seen and type(member) not in (str, int, float):
                seen.add(id(member))
                found.append(member)
    return owners


def _torch_memory(tensor: object) -> dict[int, object]:
    try:
        storage = tensor.untyped_storage()  # type: ignore[attr-defined]
        return {storage.data_ptr(): storage}
    except (RuntimeError, ValueError):  # a sparse tensor, for one, has no single storage
        return {id(tensor): tensor}


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _members(value: object) -> Iterable[object]:
    """It runs none of the object's code, so as not to wake lazy modules or proxies."""
    kind = type(value)
    if (
        issubclass(kind, ModuleType | CodeType | FrameType)
        or _package(kind.__module__) in _DEAD_ENDS
    ):
        return ()
    if type(value) is FunctionType:
        own = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        return *own, *_globals_of(value)
    if issubclass(kind, type) and _package(value.__module__) in _LIBRARIES | _DEAD_ENDS:
        return ()
    return gc.get_referents(value)


def _globals_of(function: FunctionType) -> Iterator[object]:
    """Those that it names, and what it names in the user's modules among them."""
    names, scopes = set(_names_in(function.__code__)), [function.__globals__]
    for scope in scopes:  # the list grows as it is read
        if _package(scope.get("__name__")) not in _LIBRARIES | _DEAD_ENDS:
            for value in map(scope.get, names):
                if not issubclass(type(value), ModuleType):
                    yield value
                elif not any(vars(value) is each for each in scopes):
                    scopes.append(vars(value))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
