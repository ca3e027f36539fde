"""The values that a kernel takes from outside: globals, closures' variables and their attributes.

They are compiled in as constants, so a translation is valid only while they stay the same.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Hashable
from functools import partial
from types import FunctionType

import numpy as np

from runtime.language.types import Refusal, type_of_number

_MISSING = object()
_LIBRARIES = (math, np, operator)


class OutsideValues:
    """Those of one translation. Each is read once, so that every attempt sees the same value."""

    def __init__(self) -> None:
        self._values: dict[Hashable, object] = {}
        self._watched: list[tuple[Callable[[], object], object]] = []

    def name(self, function: FunctionType, name: str) -> object:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        read = partial(function.__globals__.get, name, _MISSING)
        if name in cells:
            read = partial(getattr, cells[name], "cell_contents", _MISSING)
        try:
            value = self._read((function, name), read, watch=not _is_ours(function))
        except ValueError:  # a closure's variable that has no value yet
            value = _MISSING
        if value is _MISSING and name not in cells:
            value = vars(builtins).get(name, _MISSING)
        if value is _MISSING:
            raise Refusal(f"the name {name!r} is not defined")
        return value

    def attribute(self, owner: object, name: str) -> object:
        # What reads the attribute refers to the owner, so no other object can take its id.
        watch = not _is_ours(owner) and not any(owner is each for each in _LIBRARIES)
        return self._read((id(owner), name), partial(getattr, owner, name), watch)

    def _read(self, key: Hashable, read: Callable[[], object], watch: bool) -> object:
        if key not in self._values:
            self._values[key] = read()
            if watch:
                self._watched.append((read, self._values[key]))
        return self._values[key]

    def unchanged(self) -> bool:
        """Whether translating now would read the same values. Every new command asks this."""
        try:
            for read, old in self._watched:
                if (new := read()) is not old and not _same_constant(old, new):
                    return False
        except (AttributeError, ValueError):  # it has been deleted
            return False
        return True


def _is_ours(thing: object) -> bool:
    """Whether it is a function of this package, such as `normal`, whose globals never change."""
    return isinstance(thing, FunctionType) and thing.__globals__.get("__package__") in (
        "runtime.language",
        "runtime.kernels",
    )


def _same_constant(old: object, new: object) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(_same_constant, old, new))
    # The text tells 0.0 from -0.0.
    return old is new or bool(type_of_number(old) and old == new and (old or str(old) == str(new)))
