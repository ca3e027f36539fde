"""What a translation keeps track of: names, their types, and the statements made so far."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import TypeAlias, TypeVar

from runtime.language.frontend.definitions import Definition, Exit, Findings, Reaching, join
from runtime.language.frontend.source import Source
from runtime.language.operations import cast, common, ends
from runtime.language.tree import (
    Access,
    Apply,
    Assign,
    Block,
    Constant,
    Expression,
    Index,
    Memory,
    Scalar,
    Site,
    Statement,
    Variable,
    expressions,
    stem,
)
from runtime.language.types import INT, UINT64, Refusal, Type
from runtime.limits import MAX_KERNEL_NESTING, MAX_KERNEL_OPERATIONS

_Result = TypeVar("_Result")
_LARGEST_EXPRESSION = 24  # beyond this many nodes it is named, which keeps the tree shallow


@dataclass(frozen=True)
class Static:
    """A Python object that is used only while translating: a module, a function, a dtype, None."""

    value: object


@dataclass(frozen=True)
class Accumulator:
    """A reducer argument. `rule` is a built-in's name, or a function and its identity."""

    position: int
    rule: str | tuple[FunctionType, object]
    target: Type


@dataclass(frozen=True)
class Group:
    size: int


@dataclass(frozen=True)
class Method:
    owner: Accumulator | Group
    name: str


Value: TypeAlias = "Expression | Memory | Static | Accumulator | Group | Method | tuple[Value, ...]"
NONE = Static(None)
RESULT = "return"


def describe(value: Value) -> str:
    match value:
        case tuple():
            return f"a tuple of {len(value)}"
        case Memory():
            return f"the buffer {value.name!r}"
        case Static(value=thing):
            return getattr(thing, "__name__", None) or repr(thing)[:40]
        case Accumulator():
            return "a reducer"
        case Group():
            return "a work group"
        case Method():
            return f"the method {value.name}"
    return f"a number ({value.type})"


@dataclass
class Frame:
    """One call of one function. `path` tells it from every other call, in every pass."""

    source: Source
    path: tuple[object, ...]
    line: int
    names: dict[str, Value] = field(default_factory=dict)
    reaching: Reaching = field(default_factory=dict)
    exits: dict[str, Exit] = field(default_factory=dict)
    """By keyword."""
    unrolling: bool = False
    """Whether a statement may be translated several times, and so assign more than once."""


class Builder:
    """One pass over a kernel, which is the last if it finds only what is `known`."""

    def __init__(self, known: Findings, grouped: bool) -> None:
        self.grouped = grouped
        self.known = known
        self.found = Findings(dict(known.carried), set(), dict(known.operands))
        self._merges: dict[Definition, list[Type]] = {}
        for definition, type in known.merges:
            self._merges.setdefault(definition, []).append(type)
        self.frames: list[Frame] = []
        self.block: list[Statement] = []
        self.sites: list[Site] = []
        self.locals: list[Memory] = []
        self.warnings: dict[tuple[str, int], str] = {}
        self.places: dict[int, tuple[Source, int]] = {}
        """Where each statement came from, by its id."""
        self._names: dict[object, str] = {}
        self._operations = self._depth = 0

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @contextmanager
    def visiting(self, line: int) -> Iterator[None]:
        """An exception leaves the frames as they are, for the error to point at."""
        frame, outer = self.frame, self.frame.line
        frame.line = line
        self._operations += 1
        self._depth += 1
        if self._operations > MAX_KERNEL_OPERATIONS:
            raise Refusal(f"it exceeds the size limit of {MAX_KERNEL_OPERATIONS:,} operations")
        if self._depth > MAX_KERNEL_NESTING:
            raise Refusal(f"it exceeds the nesting limit of {MAX_KERNEL_NESTING} levels")
        yield
        self._depth -= 1
        frame.line = outer

    def warn(self, message: str) -> None:
        self.warnings.setdefault((self.frame.source.file, self.frame.line), message)

    def emit(self, statement: Statement) -> None:
        self.block.append(statement)
        self.places.setdefault(id(statement), (self.frame.source, self.frame.line))

    def collect(self, make: Callable[[], _Result]) -> tuple[Block, _Result]:
        """Set aside the statements that `make` emits."""
        outer, self.block = self.block, []
        result = make()
        inner, self.block = self.block, outer
        return tuple(inner), result

    def _name(self, key: object, hint: str) -> str:
        """The number keeps it apart from every other name, C++'s own included."""
        if key not in self._names:
            self._names[key] = f"{stem(hint)}_{len(self._names)}"
        return self._names[key]

    def temporary(self, type: Type, hint: str = "t") -> Variable:
        return Variable(self._name(object(), hint), type)

    def held(self, value: Expression) -> Expression:
        """The value as it is now, whatever is assigned later."""
        if isinstance(value, Constant | Index | Scalar):
            return value
        variable = self.temporary(value.type)
        self.emit(Assign(variable, cast(value, value.type)))
        return variable

    def bounded(self, value: Expression) -> Expression:
        large = isinstance(value, Apply) and len(list(expressions(value))) > _LARGEST_EXPRESSION
        return self.held(value) if large else value

    def merged(self, value: Expression, type: Type) -> Expression:
        """A cast that Python itself would not make, to the `common` type of several values."""
        if value.type == INT and type == UINT64 and ends(value)[0] < 0:
            advice = "convert one of them, with int() or np.uint64()"
            if isinstance(value, Constant):
                raise Refusal(f"{value.value} merges with uint64 values, and is not one: {advice}")
            self.warn(f"a Python int that may be negative merges with uint64 values: {advice}")
        return cast(value, type)

    def jump(self, keyword: str) -> None:
        frame = self.frame
        exit = frame.exits[keyword]
        exit.reaching, frame.reaching = join(exit.reaching, frame.reaching), {}
        self.emit(replace(exit.statement))  # a copy, since it has a place of its own

    def _variable(self, local: Hashable, name: str, type: Type) -> Variable:
        return Variable(self._name((local, type), name), type)

    def read(self, name: str) -> Value:
        return self._read((self.frame.path, name), name, self.frame.names[name])

    def _read(self, local: Hashable, name: str, value: Value) -> Value:
        if isinstance(value, tuple):
            return tuple(self._read((local, at), name, each) for at, each in enumerate(value))
        definitions = self.frame.reaching.get(local)
        if not definitions:
            return value
        type = common([(each.type, each.ends) for each in definitions])
        self.found.merges |= {(each, type) for each in definitions if each.type != type}
        # Following ranges through a merge would take a pass for each trip of a loop.
        span = next(iter(definitions)).ends if len(definitions) == 1 else None
        return replace(self._variable(local, name, type), ends=span)

    def borrowed(self, name: str) -> bool:
        """Whether Python could still have a 0-d array under this name."""
        return any(each.borrowed for each in self.frame.reaching.get((self.frame.path, name), ()))

    def bind(self, name: str, value: Value, *, once: bool) -> None:
        """Assign to a local. One that is assigned only `once` can simply stand for its value."""
        names, once = self.frame.names, once and not self.frame.unrolling
        names[name] = self._bound((self.frame.path, name), name, value, names.get(name), once)

    def _define(self, local: Hashable, name: str, value: Expression, borrowed: bool) -> Variable:
        frame, variable = self.frame, self._variable(local, name, value.type)
        definition = Definition(local, frame.line, value.type, ends(value), borrowed)
        frame.reaching = frame.reaching | {local: frozenset([definition])}
        self.emit(Assign(variable, cast(value, value.type)))
        held = value if isinstance(value, Constant) else replace(variable, ends=definition.ends)
        for type in sorted(self._merges.get(definition, ()), key=str):
            self.emit(Assign(self._variable(local, name, type), self.merged(held, type)))
        return variable

    def _bound(
        self, key: Hashable, name: str, value: Value, old: Value | None, once: bool
    ) -> Value:
        if borrowed := isinstance(value, Memory) and not once and not value.ndim:
            value = self.number(value)
        if isinstance(value, Expression) and isinstance(old, Variable | None):
            if once and isinstance(value, Constant | Index | Scalar):
                return value
            return self._define(key, name, value, borrowed)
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

    def number(self, value: Value) -> Expression:
        if isinstance(value, Memory) and not value.ndim:
            return self.access("load", value, ())
        if not isinstance(value, Expression):
            raise Refusal(f"expected a number, not {describe(value)}")
        return value

    def settled(self, value: Value) -> Value:
        """With every number in it held, so that assigning its parts one by one is safe."""
        if isinstance(value, tuple):
            return tuple(map(self.settled, value))
        return self.held(value) if isinstance(value, Expression) else value

    def access(
        self,
        action: str,
        memory: Memory,
        indices: tuple[Expression, ...],
        value: Expression | None = None,
    ) -> Variable:
        """The variable that gets the old value, unless this is a store."""
        site = None
        if indices:
            self.sites.append(Site(memory.name, self.frame.source.file, self.frame.line))
            site = len(self.sites)
        old = self.temporary(memory.type, memory.name)
        stored = None if value is None else cast(value, memory.type)
        self.emit(Access(action, memory, indices, site, stored, None if action == "store" else old))
        return old
