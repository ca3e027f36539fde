"""The typed tree: one kernel as plain data, with its helpers inlined.

Expressions have no effects. Whatever touches memory is a statement, so effects have a clear order.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from runtime.language.types import FLOAT64, INT, Type

Interval: TypeAlias = tuple[float, float]
"""The least and greatest values of a number."""


@dataclass(frozen=True)
class Constant:
    value: Any
    """A Python bool, int, float or complex."""
    type: Type


@dataclass(frozen=True)
class Variable:
    name: str
    type: Type
    interval: Interval | None = field(default=None, compare=False, repr=False)
    """Its values at this read, if more is known than its type."""
    role: Literal["name", "temporary", "array"] = field(default="name", compare=False, repr=False)
    """A temporary lasts for one Python statement. An "array" is an element, or a part of a view."""

    def __hash__(self) -> int:
        return hash(self.name)  # the analyses look variables up all the time


@dataclass(frozen=True)
class Index:
    """The item's position along one axis of the extent."""

    axis: int
    type: Type = INT


@dataclass(frozen=True)
class Scalar:
    """The argument at `position`, or its length along `axis`."""

    position: int
    axis: int | None
    type: Type


@dataclass(frozen=True)
class Apply:
    """An operation, named as NumPy names it where it can be. Its operands are already cast."""

    operation: str
    operands: tuple[Expression, ...]
    type: Type


Expression: TypeAlias = Constant | Variable | Index | Scalar | Apply


@dataclass(frozen=True)
class Memory:
    """The buffer argument at `position`, or an array of `lengths` that the kernel makes.

    A "local" array is a work group's, and a "private" one an item's. In an "identity", element k is
    k and nothing is stored: loading from it checks a tuple's subscript.
    """

    name: str = field(compare=False)
    position: int
    type: Type
    ndim: int
    space: Literal["argument", "local", "private", "identity"] = "argument"
    lengths: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[Expression, ...]:
        if self.lengths:
            return tuple(Constant(each, INT) for each in self.lengths)
        return tuple(Scalar(self.position, axis, INT) for axis in range(self.ndim))

    @property
    def nbytes(self) -> int:
        """Of an array that the kernel makes."""
        return math.prod(self.lengths) * self.type.size


@dataclass(frozen=True)
class Assign:
    target: Variable
    value: Expression


@dataclass(frozen=True)
class Access:
    """A "load", a "store" or an atomic. `check` numbers its bounds check from 1, if it has one."""

    action: str
    memory: Memory
    indices: tuple[Expression, ...]
    check: int | None
    value: Expression | None = None
    target: Variable | None = None
    expected: Expression | None = None
    """An "atomic_replace" stores only if the element holds this. `target` gets whether it did."""
    in_range: frozenset[int] = frozenset()
    """The axes whose indices are sure to be in range, as those of a loop over a slice are."""

    @property
    def atomic(self) -> bool:
        return self.action not in ("load", "store")


@dataclass(frozen=True)
class Require:
    """Fails the item, as an index out of range does, unless the condition is true."""

    condition: Expression
    check: int


@dataclass(frozen=True)
class Combine:
    """Contributes a value to the reducer argument at `position`."""

    position: int
    operands: tuple[Expression, ...]


@dataclass(frozen=True)
class Steer:
    operands: tuple[Expression, ...]


@dataclass(frozen=True)
class Barrier:
    pass


@dataclass(frozen=True)
class If:
    condition: Expression
    body: Block
    otherwise: Block


@dataclass(frozen=True)
class For:
    """A loop over a range. Its body never assigns to the counter or to the range's operands."""

    counter: Variable
    start: Expression
    stop: Expression
    step: Expression
    body: Block

    @property
    def trips(self) -> int | None:
        """The length of its range, if that is constant."""
        match self.start, self.stop, self.step:
            case Constant(int(start)), Constant(int(stop)), Constant(int(step)) if step:
                return max(-((start - stop) // step), 0)
        return None

    def at_most(self, trips: int) -> bool:
        return self.trips is not None and self.trips <= trips


@dataclass(frozen=True)
class ForItems:
    """A loop over a work group's active items."""

    counter: Variable
    body: Block


@dataclass(frozen=True)
class While:
    """`while True`. The test of a Python `while` is an `If` with a `break` in it."""

    body: Block


@dataclass(frozen=True)
class Jump:
    keyword: str


BREAK, CONTINUE = Jump("break"), Jump("continue")


@dataclass(frozen=True)
class Labelled:
    """An inlined function or an unrolled loop. A `Leave` with its label jumps to its end."""

    label: int
    body: Block


@dataclass(frozen=True)
class Leave:
    label: int


AnyLoop: TypeAlias = For | ForItems | While
Statement: TypeAlias = (
    Assign | Access | Require | Combine | Steer | Barrier | If | AnyLoop | Jump | Labelled | Leave
)
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class CustomRule:
    """A user's reducer: `body` leaves the fold of `left` and `right` in `result`."""

    left: Variable
    right: Variable
    result: Expression
    identity: Constant
    body: Block


ARG_RULES = ("ArgMin", "ArgMax")
"""The reducers that take an index with each value, and give one."""


@dataclass(frozen=True)
class Reduction:
    """The reducer argument at `position`, with the types that it folds in and stores."""

    position: int
    rule: str | CustomRule
    operand: Type
    result: Type

    @property
    def gives_index(self) -> bool:
        return self.rule in ARG_RULES

    @property
    def is_compensated(self) -> bool:
        """Whether it is a sum that keeps its rounding errors, having no wider type to add in."""
        return self.rule == "Sum" and self.result == FLOAT64

    @property
    def state_bytes(self) -> int:
        """Of a partial result."""
        return 16 if self.gives_index or self.is_compensated else self.operand.size


class Check(NamedTuple):
    """A run-time check: an `Access`'s bounds check, or a `Require`. This is what it raises."""

    error: type[Exception]
    problem: str
    file: str
    line: int


@dataclass(frozen=True)
class Tree:
    name: str
    rank: int
    group_size: int | None
    fastmath: bool
    body: Block
    reductions: tuple[Reduction, ...]
    checks: tuple[Check, ...]
    assumes_apart: bool = False
    """Whether it copies between buffers in a loop, and so would go wrong if two were one."""


def stem(name: str) -> str:
    """As much of a user's name as is safe at the start of a C++ identifier."""
    return re.sub("[^a-z0-9]+", "_", name.lower()).lstrip("_0123456789")[:32].rstrip("_") or "v"


def blocks(statement: Statement) -> tuple[Block, ...]:
    """The blocks directly inside it."""
    if isinstance(statement, If):
        return statement.body, statement.otherwise
    return (statement.body,) if isinstance(statement, For | ForItems | While | Labelled) else ()


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    """The statement with each block directly inside it put through `change`."""
    if isinstance(statement, If):
        return If(statement.condition, change(statement.body), change(statement.otherwise))
    if isinstance(statement, AnyLoop | Labelled):
        return replace(statement, body=change(statement.body))
    return statement


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    pending = list(reversed(block))
    while pending:
        yield (statement := pending.pop())
        for inner in reversed(blocks(statement)):
            pending += reversed(inner)


def operands(statement: Statement) -> tuple[Expression, ...]:
    """What the statement itself evaluates."""
    match statement:
        case Assign(value=value) | If(condition=value) | Require(condition=value):
            return (value,)
        case Access():
            return *statement.indices, *filter(None, (statement.value, statement.expected))
        case Combine() | Steer():
            return statement.operands
        case For():
            return statement.start, statement.stop, statement.step
    return ()


def expressions(*roots: Expression) -> Iterator[Expression]:
    """These expressions and all their subexpressions."""
    pending = list(roots)
    while pending:
        yield (expression := pending.pop())
        if isinstance(expression, Apply):
            pending += expression.operands


def substituted(value: Expression, values: Mapping[Expression, Expression]) -> Expression:
    """The expression with some of its variables replaced."""
    if isinstance(value, Apply):
        return replace(value, operands=tuple(substituted(e, values) for e in value.operands))
    return values.get(value, value)


def evaluated(block: Block) -> Iterator[Expression]:
    """Every expression and subexpression in the block."""
    return expressions(*(operand for each in statements(block) for operand in operands(each)))


def rewritten(block: Block, change: Callable[[Expression], Expression]) -> Block:
    """The block with each expression that a statement evaluates put through `change`."""

    def part(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(part, value))
        if isinstance(value, Statement):
            names = vars(value).keys() - {"target", "counter"}
            return replace(value, **{name: part(getattr(value, name)) for name in names})
        return change(value) if isinstance(value, Expression) else value

    return tuple(map(part, block))


def replaced(block: Block, changes: Mapping[int, Block]) -> Block:
    """The block with some of its statements, which are given by id, each replaced by others."""
    result: list[Statement] = []
    for each in block:
        if id(each) in changes:
            result += changes[id(each)]
        else:
            result.append(with_blocks(each, lambda inner: replaced(inner, changes)))
    return tuple(result)


def accesses(block: Block) -> list[Access]:
    return [each for each in statements(block) if isinstance(each, Access)]


def is_effect(statement: Statement) -> bool:
    """Whether it changes something that other items or the caller can see."""
    if isinstance(statement, Access):
        return statement.action != "load" and statement.memory.space != "private"
    return isinstance(statement, Combine)


def target(statement: Statement) -> Variable | None:
    if isinstance(statement, For | ForItems):
        return statement.counter
    return statement.target if isinstance(statement, Assign | Access) else None


def assigned(block: Block) -> list[Variable]:
    return list(dict.fromkeys(filter(None, map(target, statements(block)))))


def mentioned(block: Block) -> list[Variable]:
    read = [each for each in evaluated(block) if isinstance(each, Variable)]
    return list(dict.fromkeys(assigned(block) + read))


def labelled(label: int, body: Block) -> Block:
    """`body` in a `Labelled`, or by itself if nothing leaves it before its end."""
    leave = Leave(label)
    body = body[:-1] if body[-1:] == (leave,) else body
    return (Labelled(label, body),) if leave in statements(body) else body


def jumps_out(block: Block, inner: frozenset[Jump | Leave] = frozenset()) -> bool:
    """Whether it can end by a jump to somewhere outside it, other than one of `inner`."""
    for each in block:
        match each:
            case Jump() | Leave() if each not in inner:
                return True
            case If() if jumps_out(each.body + each.otherwise, inner):
                return True
            case Labelled() if jumps_out(each.body, inner | {Leave(each.label)}):
                return True
            case For() | ForItems() | While() if jumps_out(each.body, inner | {BREAK, CONTINUE}):
                return True
    return False
