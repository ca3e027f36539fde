"""The state of a translation: the values of names, their types, and the statements so far."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import TypeAlias, TypeVar

from runtime.language import tree
from runtime.language.frontend import checks
from runtime.language.frontend.definitions import (
    ENTRY,
    UNASSIGNED,
    Definition,
    Exit,
    Findings,
    Reaching,
    join,
    unassigned,
)
from runtime.language.frontend.outside import OutsideValues
from runtime.language.frontend.source import Source
from runtime.language.intervals import growth, interval, within
from runtime.language.operations import FALSE, TRUE, cast, common
from runtime.language.types import BOOL, UINT64, Refusal, TooLarge, Type
from runtime.limits import MAX_KERNEL_NESTING, MAX_KERNEL_OPERATIONS

_Result = TypeVar("_Result")
_LARGEST_EXPRESSION = 24  # nodes; a larger one is assigned to a variable, to limit recursion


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
    owner: ReducerArgument | WorkGroup
    name: str


Value: TypeAlias = (
    "tree.Expression | tree.Memory | Static | ReducerArgument | WorkGroup | Method | Values"
)
"""What a Python expression stands for. Only an `Expression` exists when the kernel runs."""
Values: TypeAlias = "tuple[Value, ...]"
NONE = Static(None)
RESULT = "return"


def describe(value: Value) -> str:
    match value:
        case tuple():
            return f"a tuple of {len(value)}"
        case tree.Memory():
            return f"the buffer {value.name!r}"
        case Static(value=thing):
            return getattr(thing, "__name__", None) or repr(thing)[:40]
        case ReducerArgument():
            return "a reducer"
        case WorkGroup():
            return "a work group"
        case Method():
            return f"the method {value.name}"
    return f"a number ({value.type})"


@dataclass
class Frame:
    """One inlined call. `path` is its chain of call sites, which is the same in every attempt."""

    function: FunctionType
    source: Source
    path: tuple[object, ...]
    line: int
    names: dict[str, Value] = field(default_factory=dict)
    reaching: Reaching = field(default_factory=ENTRY.copy)
    exits: dict[str, Exit] = field(default_factory=dict)
    """Where `break`, `continue` and `return` go from the current statement."""
    unrolling: bool = False
    """Whether a statement may be translated several times, and so assign more than once."""


class TreeBuilder:
    """One attempt to translate a kernel. It is the last if it finds only what is `known`."""

    def __init__(self, known: Findings, outside: OutsideValues, grouped: bool) -> None:
        self.outside = outside
        self.grouped = grouped
        self.known = known
        self.found = Findings(dict(known.carried), set(), set(), dict(known.operands))
        self._merges: dict[Definition, list[Type]] = {}
        for definition, type in known.merges:
            self._merges.setdefault(definition, []).append(type)
        self.frames: list[Frame] = []
        self.block: list[tree.Statement] = []
        self.checks: list[tree.Check] = []
        self.locals: list[tree.Memory] = []
        self.rounded: dict[tuple[tree.Scalar, Type], None] = {}
        """The scalar arguments that become floats in which they could overflow."""
        self.compared: set[tree.Scalar] = set()
        """Those that the kernel compares. It may use them only when they are small enough."""
        self.places: dict[int, tuple[Source, int]] = {}
        """The function and line of each statement, by its id."""
        self._names: dict[object, str] = {}
        self._operations = self._depth = 0

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @contextmanager
    def visiting(self, line: int) -> Iterator[None]:
        """Count one node against the limits. An exception keeps its line, for the message."""
        frame, outer = self.frame, self.frame.line
        frame.line = line
        self.count(1)
        self._depth += 1
        if self._depth > MAX_KERNEL_NESTING:
            raise Refusal(f"it exceeds the nesting limit of {MAX_KERNEL_NESTING} levels")
        yield
        self._depth -= 1
        frame.line = outer

    def count(self, operations: int) -> None:
        self._operations += operations
        if self._operations > MAX_KERNEL_OPERATIONS:
            raise Refusal(
                f"it exceeds the size limit of {MAX_KERNEL_OPERATIONS:,} operations: use a loop "
                "over a range, and pass a long table as a buffer"
            )

    def emit(self, statement: tree.Statement) -> None:
        self.block.append(statement)
        self.places[id(statement)] = self.frame.source, self.frame.line

    def _check(self, error: type[Exception], problem: str) -> int:
        self.checks.append(tree.Check(error, problem, self.frame.source.file, self.frame.line))
        return len(self.checks)

    def require(self, requirements: Iterable[checks.Requirement]) -> None:
        for condition, error, problem in requirements:
            if condition != TRUE:
                self.emit(tree.Require(condition, self._check(error, problem)))

    def require_fit(self, value: tree.Expression, type: Type) -> None:
        """Before an implicit conversion. Between 64-bit integers it wraps, and is not checked."""
        if value.type == type or value.type.copy_only:
            return
        if type.integral and (type.size < 8 or value.type.kind == "f"):
            self.require(checks.fits(value, type))
        elif type.kind == "f" and checks.may_overflow(value, type):
            if isinstance(value, tree.Scalar):
                self.rounded[value, type] = None
            elif isinstance(value, tree.Constant) and abs(value.value) < math.inf:
                raise TooLarge(f"the constant {value.value} is too large for {type}")

    def checked_cast(self, value: tree.Expression, type: Type) -> tree.Expression:
        """A conversion that fails the item if the value does not fit."""
        match value:
            case tree.Apply("truncate", (source,)) if type.integral and type.size < 8:
                # `int(x)` goes straight to a narrower type, so that a vector holds more items.
                # The narrower type's check takes the place of the one that was just emitted.
                wider = [each.condition for each in checks.fits(source, value.type)]
                last = self.block[-1] if self.block else None
                if isinstance(last, tree.Require) and last.condition in wider:
                    self.block.pop()
                value = source
        self.require_fit(value, type)
        result = cast(value, type)
        truncates = value.type.kind == "f" and type.integral and type != UINT64
        if truncates and isinstance(result, tree.Apply):
            return replace(result, operation="truncate")  # a cast that need not saturate
        return result

    def collect(self, make: Callable[[], _Result]) -> tuple[tree.Block, _Result]:
        """Call `make`, and return the statements that it emits instead of appending them."""
        outer, self.block = self.block, []
        result = make()
        inner, self.block = self.block, outer
        return tuple(inner), result

    def _name(self, key: object, hint: str) -> str:
        """A C++ name. Its numeric suffix makes it unique, and never a keyword."""
        if key not in self._names:
            self._names[key] = f"{tree.stem(hint)}_{len(self._names)}"
        return self._names[key]

    def temporary(self, type: Type, hint: str = "t") -> tree.Variable:
        return tree.Variable(self._name(object(), hint), type)

    def saved(self, value: tree.Expression) -> tree.Expression:
        """A copy of the value that later assignments do not affect."""
        if isinstance(value, tree.Constant | tree.Index | tree.Scalar):
            return value
        variable = self.temporary(value.type)
        self.emit(tree.Assign(variable, cast(value, value.type)))
        return replace(variable, interval=interval(value))

    def shallow(self, value: tree.Expression) -> tree.Expression:
        """The value, saved if it is a large expression."""
        large = len(list(tree.expressions(value))) > _LARGEST_EXPRESSION
        return self.saved(value) if large else value

    def merged(self, value: tree.Expression, type: Type) -> tree.Expression:
        """Cast one of several values to their `common` type. Python makes no such cast."""
        if value.type.weak and value.type.integral and type == UINT64 and interval(value)[0] < 0:
            if isinstance(value, tree.Constant):
                raise Refusal(
                    f"{value.value} merges with uint64 values, and is not one: "
                    "convert one of them, with int() or np.uint64()"
                )
            self.require(checks.fits(value, type))
        elif type.kind == "f":
            self.require_fit(value, type)
        return cast(value, type)

    def jump(self, keyword: str) -> None:
        frame = self.frame
        exit = frame.exits[keyword]
        exit.reaching, frame.reaching = join(exit.reaching, frame.reaching), {}
        self.emit(replace(exit.statement))  # a copy, because `places` goes by id

    def _variable(self, local: Hashable, name: str, type: Type) -> tree.Variable:
        return tree.Variable(self._name((local, type), name), type)

    def _flag(self, name: str) -> tree.Variable:
        return self._variable((self.frame.path, unassigned(name)), name, BOOL)

    def declare(self, name: str) -> None:
        """Start a function's local as not assigned."""
        self.frame.reaching = self.frame.reaching | {unassigned(name): UNASSIGNED}
        if (self.frame.path, name) in self.known.flagged:
            self.emit(tree.Assign(self._flag(name), FALSE))

    def read(self, name: str) -> Value:
        if self.frame.reaching.get(unassigned(name)):
            self.found.flagged.add((self.frame.path, name))
            problem = f"read the variable {name!r} before assigning to it"
            self.require([checks.Requirement(self._flag(name), UnboundLocalError, problem)])
        return self._read((self.frame.path, name), name, self.frame.names[name])

    def _read(self, local: Hashable, name: str, value: Value) -> Value:
        if isinstance(value, tuple):
            return tuple(self._read((local, at), name, each) for at, each in enumerate(value))
        definitions = self.frame.reaching.get(local)
        if not definitions:
            return value
        type = common([(each.type, each.interval) for each in definitions])
        self.found.merges |= {(each, type) for each in definitions if each.type != type}
        # Intervals are dropped at a merge: round a loop they could grow in every attempt.
        span = next(iter(definitions)).interval if len(definitions) == 1 else None
        return replace(self._variable(local, name, type), interval=span)

    def bound_totals(self, loop: tree.AnyLoop, before: Reaching) -> None:
        """After a loop, work out the interval of each integer that it only added to.

        So the mean of nine pixels is known to fit a pixel, and needs no check.
        """
        frame = self.frame
        for name in frame.names:
            local = frame.path, name
            first = before.get(local, frozenset())
            types = {each.type for each in frame.reaching.get(local, first) - first}
            # With several values before it, an outer loop could grow the interval in every attempt.
            if len(first) != 1 or len(types) != 1 or not (type := types.pop()).integral:
                continue
            total, (low, high) = self._variable(local, name, type), next(iter(first)).interval
            added = growth((loop,), total)
            if added and any(added) and within(span := (low + added[0], high + added[1]), type):
                self._define(local, name, replace(total, interval=span), False)

    def from_buffer(self, name: str) -> bool:
        """Whether Python could still have a 0-d array under this name."""
        return any(
            each.from_buffer for each in self.frame.reaching.get((self.frame.path, name), ())
        )

    def bind(self, name: str, value: Value, *, once: bool) -> None:
        """Assign to a local. If it is assigned only `once`, a simple value needs no variable."""
        names, once = self.frame.names, once and not self.frame.unrolling
        names[name] = self._bound((self.frame.path, name), name, value, names.get(name), once)
        if self.frame.reaching.get(unassigned(name)):
            self.frame.reaching = self.frame.reaching | {unassigned(name): frozenset()}
            if (self.frame.path, name) in self.known.flagged:
                self.emit(tree.Assign(self._flag(name), TRUE))

    def _define(
        self, local: Hashable, name: str, value: tree.Expression, from_buffer: bool
    ) -> tree.Variable:
        frame, variable = self.frame, self._variable(local, name, value.type)
        definition = Definition(local, frame.line, value.type, interval(value), from_buffer)
        frame.reaching = frame.reaching | {local: frozenset([definition])}
        self.emit(tree.Assign(variable, cast(value, value.type)))
        held = (
            value
            if isinstance(value, tree.Constant)
            else replace(variable, interval=definition.interval)
        )
        for type in sorted(self._merges.get(definition, ()), key=repr):
            self.emit(tree.Assign(self._variable(local, name, type), self.merged(held, type)))
        return variable

    def _bound(
        self, key: Hashable, name: str, value: Value, old: Value | None, once: bool
    ) -> Value:
        if from_buffer := isinstance(value, tree.Memory) and not once and not value.ndim:
            value = self.number(value)
        if isinstance(value, tree.Expression) and isinstance(old, tree.Variable | None):
            if once and isinstance(value, tree.Constant | tree.Index | tree.Scalar):
                return value
            return self._define(key, name, value, from_buffer)
        if isinstance(value, tuple):
            olds = (None,) * len(value) if old is None else old
            if isinstance(olds, tuple) and len(olds) == len(value):
                return tuple(
                    self._bound((key, place), name, each, olds[place], once)
                    for place, each in enumerate(value)
                )
        if old is not None and old != value:
            holder = "the result" if name == RESULT else repr(name)
            raise Refusal(f"{holder} is {describe(old)} elsewhere, and {describe(value)} here")
        return value

    def number(self, value: Value) -> tree.Expression:
        if isinstance(value, tree.Memory) and not value.ndim:
            return self.access("load", value, ())
        if not isinstance(value, tree.Expression):
            raise Refusal(f"expected a number, not {describe(value)}")
        return value

    def all_saved(self, value: Value) -> Value:
        """Save every number in it, so that `a, b = b, a` can be assigned one name at a time."""
        if isinstance(value, tuple):
            return tuple(map(self.all_saved, value))
        return self.saved(value) if isinstance(value, tree.Expression) else value

    def access(
        self,
        action: str,
        memory: tree.Memory,
        indices: tuple[tree.Expression, ...],
        value: tree.Expression | None = None,
    ) -> tree.Variable:
        """Emit an access. Returns the variable that a load or an atomic leaves the old value in."""
        problem = f"indexed {memory.name!r} out of range"
        check = self._check(IndexError, problem) if indices else None
        old = self.temporary(memory.type, memory.name)
        stored = None if value is None else cast(value, memory.type)
        target = None if action == "store" else old
        self.emit(tree.Access(action, memory, indices, check, stored, target))
        return old
