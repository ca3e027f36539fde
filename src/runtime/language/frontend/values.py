"""What a Python expression can stand for while a kernel is translated.

Only a `tree.Expression` exists when the kernel runs. The rest are taken apart before then.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from runtime.language import tree
from runtime.language.types import Type


@dataclass(frozen=True)
class Static:
    """A Python object that is used only while translating: a module, a function, a dtype, None."""

    value: object


@dataclass(frozen=True)
class ReducerArgument:
    """`rule` is the name of a built-in reducer, or a user's function and its identity."""

    position: int
    rule: str | tuple[FunctionType, object]
    result: Type


@dataclass(frozen=True)
class WorkGroup:
    size: int


@dataclass(frozen=True)
class Method:
    """A handler from `calls`, or a user's function, with its first argument."""

    owner: Value
    name: str
    function: Callable[..., Value] | Static


@dataclass(frozen=True)
class Private:
    """An item's own memory for one array. `key` starts with the path of the frame that owns it."""

    key: tuple[tuple[object, ...], Hashable]
    name: str = field(compare=False)
    lengths: tuple[int, ...]
    type: Type | None
    """None for a list, whose type follows from what is stored in it."""
    passing: bool = False
    """Whether it only keeps an array while names are assigned, so that no name may refer to it."""


class Axis(NamedTuple):
    """One axis of a view, which runs along the memory's axis `source`. None has made a new one."""

    source: int | None
    step: int = 1
    whole: bool = True
    """Whether it is all of that axis, so that the memory's own check serves for an index."""
    nominal: int | None = None
    """For a slice such as `x[k : k + 3]`, its length unless the end of the memory cuts it short."""
    guessed: bool = False
    """Whether `nominal` assumes that the values which it comes from have not changed."""


@dataclass(frozen=True)
class View:
    """Some elements of an array. `starts` has the first one's index along each axis of `memory`."""

    memory: tree.Memory | Private
    axes: tuple[Axis, ...]
    starts: tuple[tree.Expression, ...]
    shape: tuple[tree.Expression, ...]
    fresh: bool = False
    """Whether it is a new array that has no name yet. Naming it copies it to the name's memory."""


@dataclass(frozen=True)
class Either:
    """One of several views with as many axes. Exactly one of their conditions holds."""

    options: tuple[tuple[tree.Expression, View], ...]


@dataclass(frozen=True, eq=False)
class Vector:
    """A new array that is in no memory yet, as a NumPy array of expressions."""

    elements: NDArray[Any]
    type: Type


@dataclass(frozen=True)
class Held:
    """An array that is kept in a hidden local while names are being assigned."""

    local: Hashable


class ListDisplay(tuple["Value", ...]):
    """A list that has no name yet. Until it has one nothing can change it, so it is a tuple."""


Stored: TypeAlias = tree.Memory | View | Either
Array: TypeAlias = Stored | Vector
Value: TypeAlias = (
    "tree.Expression | Array | Static | ReducerArgument | WorkGroup | Method | Held | Values"
)
Values: TypeAlias = "tuple[Value, ...]"
"""A tuple, a `ListDisplay`, or an instance of a user's `NamedTuple`."""
NONE = Static(None)


def rebuilt(like: Values, parts: Iterable[Value]) -> Values:
    """A tuple of the same class."""
    return tuple.__new__(type(like), parts)


def mapped(function: Callable[[Value], Value], value: Value) -> Value:
    """The value with everything in it that is not a tuple put through `function`."""
    if isinstance(value, tuple):
        return rebuilt(value, [mapped(function, each) for each in value])
    return function(value)


def leaves(value: Value) -> Iterator[Value]:
    if isinstance(value, tuple):
        for each in value:
            yield from leaves(each)
    else:
        yield value


def is_array(value: Value) -> bool:
    """A 0-d buffer is not one: it counts as a number."""
    return isinstance(value, View | Either | Vector) or (
        isinstance(value, tree.Memory) and value.ndim > 0
    )


def is_list(value: Value) -> bool:
    if isinstance(value, Either):
        return is_list(value.options[0][1])
    if isinstance(value, View):
        return value.memory.type is None
    return isinstance(value, ListDisplay)


def describe(value: Value) -> str:
    match value:
        case ListDisplay():
            return f"a list of {len(value)}"
        case tuple():
            return f"a {type(value).__name__} of {len(value)}"
        case tree.Memory():
            return f"the buffer {value.name!r}"
        case View(memory=tree.Memory(name=name)):
            return f"a view of {name!r}"
        case View() | Either() | Vector() | Held():
            return "a list" if is_list(value) else "an array"
        case Static(value=thing):
            return getattr(thing, "__name__", None) or repr(thing)[:40]
        case ReducerArgument():
            return "a reducer"
        case WorkGroup():
            return "a work group"
        case Method():
            return f"the method {value.name}"
    return f"a number ({value.type})"
