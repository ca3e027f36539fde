"""A typed kernel as plain data, with its helpers inlined.

Expressions are pure. Whatever touches memory is a statement, so the order of effects is explicit.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from runtime.language.types import INT, Type


@dataclass(frozen=True)
class Constant:
    value: int | float
    type: Type


@dataclass(frozen=True)
class Variable:
    name: str
    type: Type
    ends: tuple[int, int] | None = field(default=None, compare=False, repr=False)
    """An integer's least and greatest values at this read, if they are known."""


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
    """An operation on operands that are already of the types it takes."""

    operation: str
    operands: tuple[Expression, ...]
    type: Type


Expression: TypeAlias = Constant | Variable | Index | Scalar | Apply


@dataclass(frozen=True)
class Memory:
    """The buffer argument at `position`, or a work group's array of `local` elements."""

    name: str
    position: int
    type: Type
    ndim: int
    local: int | None = None
    counting: bool = False
    """Whether it stands for a tuple's places: each element is its own index, and is not stored."""


@dataclass(frozen=True)
class Assign:
    target: Variable
    value: Expression


@dataclass(frozen=True)
class Access:
    """A "load", a "store" or an atomic. `site` is None when the indices need no check."""

    action: str
    memory: Memory
    indices: tuple[Expression, ...]
    site: int | None
    value: Expression | None = None
    target: Variable | None = None


@dataclass(frozen=True)
class Combine:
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
    """Nothing in the body changes the counter or the operands of the range."""

    counter: Variable
    start: Expression
    stop: Expression
    step: Expression
    body: Block


@dataclass(frozen=True)
class Items:
    """Counts through a work group's active items."""

    counter: Variable
    body: Block


@dataclass(frozen=True)
class Loop:
    """Repeats until something jumps out."""

    body: Block


@dataclass(frozen=True)
class Jump:
    keyword: str


BREAK, CONTINUE = Jump("break"), Jump("continue")


@dataclass(frozen=True)
class Scope:
    """A function's body or an unrolled loop's, which a `Leave` with the same label ends."""

    label: int
    body: Block


@dataclass(frozen=True)
class Leave:
    label: int


Statement: TypeAlias = (
    Assign | Access | Combine | Steer | Barrier | If | For | Items | Loop | Jump | Scope | Leave
)
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Operator:
    """A user's reducer: `body` leaves the fold of `left` and `right` in `result`."""

    left: Variable
    right: Variable
    result: Expression
    identity: Constant
    body: Block


LOCATING = ("ArgMin", "ArgMax")
"""The reducers that take an index with each value, and give one."""


@dataclass(frozen=True)
class Fold:
    """The reducer argument at `position`: it takes `operand`s and its result is a `target`."""

    position: int
    rule: str | Operator
    operand: Type
    target: Type

    @property
    def locating(self) -> bool:
        return self.rule in LOCATING


class Site(NamedTuple):
    """An indexing that can fail, as its error names it."""

    buffer: str
    file: str
    line: int


@dataclass(frozen=True)
class Tree:
    name: str
    rank: int
    group_size: int | None
    fastmath: bool
    body: Block
    folds: tuple[Fold, ...]
    sites: tuple[Site, ...]


def stem(name: str) -> str:
    """As much of a user's name as is safe at the start of a C++ identifier."""
    return re.sub("[^a-z0-9]+", "_", name.lower()).lstrip("_0123456789")[:32].rstrip("_") or "v"


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    pending = list(reversed(block))
    while pending:
        yield (statement := pending.pop())
        if isinstance(statement, If):
            pending += reversed(statement.otherwise)
        if isinstance(statement, If | For | Items | Loop | Scope):
            pending += reversed(statement.body)


def operands(statement: Statement) -> tuple[Expression, ...]:
    """What the statement itself evaluates."""
    match statement:
        case Assign(value=value) | If(condition=value):
            return (value,)
        case Access(indices=indices, value=stored):
            return indices if stored is None else (*indices, stored)
        case Combine() | Steer():
            return statement.operands
        case For():
            return statement.start, statement.stop, statement.step
    return ()


def expressions(*roots: Expression) -> Iterator[Expression]:
    pending = list(roots)
    while pending:
        yield (expression := pending.pop())
        if isinstance(expression, Apply):
            pending += expression.operands


def target(statement: Statement) -> Variable | None:
    if isinstance(statement, For | Items):
        return statement.counter
    return statement.target if isinstance(statement, Assign | Access) else None


def assigned(block: Block) -> list[Variable]:
    return list(dict.fromkeys(filter(None, map(target, statements(block)))))


def mentioned(block: Block) -> list[Variable]:
    read = expressions(*(operand for each in statements(block) for operand in operands(each)))
    return list(dict.fromkeys([*assigned(block), *(e for e in read if isinstance(e, Variable))]))


def jumps_out(block: Block, inner: frozenset[Jump | Leave] = frozenset()) -> bool:
    """Whether it can end by a jump to somewhere outside it, other than one of `inner`."""
    for each in block:
        match each:
            case Jump() | Leave() if each not in inner:
                return True
            case If() if jumps_out(each.body + each.otherwise, inner):
                return True
            case Scope() if jumps_out(each.body, inner | {Leave(each.label)}):
                return True
            case For() | Items() | Loop() if jumps_out(each.body, inner | {BREAK, CONTINUE}):
                return True
    return False
