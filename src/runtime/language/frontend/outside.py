"""What a kernel takes from outside: globals, closures' variables, attributes and short lengths.

They are compiled in as constants, so a translation is valid only while they stay the same.
"""

from __future__ import annotations

import builtins
import cmath
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from runtime.language.frontend.source import signature
from runtime.language.tree import Constant, Expression, Scalar
from runtime.language.types import INT, Refusal, type_of_number
from runtime.limits import MAX_KERNEL_OPERATIONS, MAX_VECTOR_LENGTH
from runtime.model.storage import Shape

_MISSING = object()
_LIBRARIES = (math, cmath, np, np.linalg, operator)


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

    def default(self, function: FunctionType, name: str) -> object:
        for attribute in ("__defaults__", "__kwdefaults__"):
            self.attribute(function, attribute)
        return _frozen(signature(function).parameters[name].default)

    def _read(self, key: Hashable, read: Callable[[], object], watch: bool) -> object:
        if key not in self._values:
            self._values[key] = _frozen(read())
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


def check_length(values: Sequence[object]) -> None:
    """Refuse a tuple with too many elements, counting those of the tuples and lists inside it."""
    pending, left = [values], MAX_KERNEL_OPERATIONS
    while pending:
        if (left := left - len(last := pending.pop())) < 0:
            raise Refusal(
                f"a tuple exceeds the size limit of {MAX_KERNEL_OPERATIONS:,} elements: "
                "pass a long table as a buffer"
            )
        pending += [each for each in last if isinstance(each, tuple | list)]


class _List(tuple[object, ...]):
    """What a list held when it was read."""


def _frozen(value: object) -> object:
    """The value with each list in it as a tuple. If it has none, it is the same object."""
    if not isinstance(value, tuple | list):
        return value
    check_length(value)
    parts = list(map(_frozen, value))
    if isinstance(value, list):
        return _List(parts)
    return value if all(map(operator.is_, parts, value)) else tuple.__new__(type(value), parts)


def _same_constant(old: object, new: object) -> bool:
    if (list if type(old) is _List else type(old)) is not type(new):
        return False
    if isinstance(old, tuple) and isinstance(new, tuple | list):
        return len(old) == len(new) and all(map(_same_constant, old, new))
    # The text tells 0.0 from -0.0.
    return old is new or bool(type_of_number(old) and repr(old) == repr(new) and old == new)


class Restart(Exception):
    """Something has been decided, such as a length, that outdates the translation so far."""


class FixedLengths:
    """The lengths of buffers that one translation is specialised on."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        """`shapes` are by the arguments' positions."""
        self._shapes = shapes
        self._fixed: dict[Scalar, int | None] = {}

    def known(self, length: Expression) -> Expression:
        fixed = self._fixed.get(length) if isinstance(length, Scalar) else None
        return length if fixed is None else Constant(fixed, INT)

    def fix(self, *values: Expression) -> None:
        """Specialise on those that are buffers' lengths: on the number, or on its being long."""
        new = [e for e in values if isinstance(e, Scalar) and e.axis is not None]
        found = {each: _short(self._shapes[each.position], each) for each in new}
        self._fixed |= found
        if any(each is not None for each in found.values()):
            raise Restart

    def matcher(self) -> Callable[[Sequence[Any]], bool] | None:
        """Tells whether other arguments have the same such lengths. None if any would do."""
        fixed = self._fixed.items()

        def matches(arguments: Sequence[Any]) -> bool:
            return all(_short(arguments[e.position].shape, e) == length for e, length in fixed)

        return matches if fixed else None


def _short(shape: Shape, length: Scalar) -> int | None:
    dim = shape[length.axis or 0]
    return dim if isinstance(dim, int) and 0 < dim <= MAX_VECTOR_LENGTH else None
