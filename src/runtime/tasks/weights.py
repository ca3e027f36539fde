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
from typing import Any

_MAX_OBJECTS = 200_000  # the nearest come first, and a large model has a tenth as many
_DEAD_ENDS = frozenset(["runtime", "scheduler", "logging", "asyncio", "threading"])
"""Packages whose objects hold no weights, and lead to everything else in the process."""
_LIBRARIES = frozenset(["torch", "cupy", "cupyx", "numpy", "triton", *sys.stdlib_module_names])
"""Packages whose objects may hold weights, but whose globals and classes do not."""


def _reachable(roots: Iterable[object], kinds: Any) -> list[Any]:
    """The objects of these classes that `roots` lead to."""
    found = list(roots) if kinds else []
    seen = set(map(id, found))
    for each in islice(found, _MAX_OBJECTS):  # the list grows as it is read
        for member in _members(each):
            if id(member) not in seen and type(member) not in (str, int, float):
                seen.add(id(member))
                found.append(member)
    return [each for each in found if issubclass(type(each), kinds)]


def _class(module: str, name: str) -> Any:
    """If its module has not been imported, this is a class that nothing belongs to."""
    return getattr(sys.modules.get(module), name, ())


def weights_of(roots: Iterable[object]) -> dict[int, object]:
    """By address, what owns the memory of each PyTorch or CuPy tensor that `roots` lead to."""
    tensor, array = _class("torch", "Tensor"), _class("cupy", "ndarray")
    owners: dict[int, object] = {}
    for each in _reachable(roots, tuple(filter(None, (tensor, array)))):
        is_torch = issubclass(type(each), tensor)
        owners |= _torch_memory(each) if is_torch else {each.data.ptr: each.data}
    return owners


class WriteWatch:
    """Notices when PyTorch changes, in place, a tensor that `roots` lead to."""

    def __init__(self, roots: Iterable[object]) -> None:
        tensors = _reachable(roots, _class("torch", "Tensor"))
        self._versions = [(each, each._version) for each in tensors if not each.is_inference()]

    def has_seen_one(self) -> bool:
        return any(each._version != before for each, before in self._versions)


def normalises_over_batch(roots: Iterable[object]) -> bool:
    """Whether they lead to a batch normalisation that takes its statistics from its input."""
    layers = _reachable(roots, _class("torch.nn.modules.batchnorm", "_BatchNorm"))
    return any(each.training or each.running_mean is None for each in layers)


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
