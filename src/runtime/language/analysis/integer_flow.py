"""Follows a kernel's integers through its statements, as linear forms."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from runtime.language.analysis.linear import COMPUTABLE, EXACT, Claim, Computed, Linear, Varying
from runtime.language.tree import (
    Access,
    Apply,
    Assign,
    Block,
    Combine,
    Constant,
    Expression,
    For,
    If,
    Index,
    Items,
    Jump,
    Leave,
    Loop,
    Memory,
    Scalar,
    Scope,
    Statement,
    Variable,
    assigned,
)
from runtime.language.types import INT, INT64, UINT64, Type
from runtime.limits import MAX_RANK

EXTENT = -1
"""The position of the extent, whose lengths are `Scalar`s as a buffer's are."""
_LARGEST_GAIN = (1 << 15) - 1  # times any index, this stays within 64 bits


class Fact(NamedTuple):
    """`form` is not negative, provided that `given` holds."""

    form: Linear
    given: Claim = True


@dataclass
class Path:
    """What is known at one point of the kernel."""

    forms: dict[Variable, Linear] = field(default_factory=dict)
    facts: tuple[Fact, ...] = ()


class Known(NamedTuple):
    expression: Expression
    form: Linear | None


def length(memory: Memory, axis: int) -> Linear:
    return Linear(memory.local) if memory.local else Linear.of(Scalar(memory.position, axis, INT))


def extent(axis: int) -> Linear:
    return Linear.of(Scalar(EXTENT, axis, INT))


class Walker(ABC):
    """Returns each block with what its hooks have simplified."""

    def __init__(self) -> None:
        self.ranges: dict[Varying, tuple[Linear, Linear]] = {}
        """The least and greatest values of counters and of narrow integers."""
        self.data: set[Varying] = set()
        """Those that depend on memory. Arithmetic on them may wrap, so it is not followed."""
        self.exact: set[Linear] = set()
        """What must not be negative for the forms relied on to be free of overflow."""
        self.gains: dict[Hashable, int] = {}
        """How many times greater than any index or scalar a symbol can be, if not 1."""
        self._symbols = MAX_RANK  # the index's axes come first
        self._exits: dict[int, list[Path]] = {}

    @abstractmethod
    def access(self, access: Access, indices: list[Linear | None], path: Path) -> Access: ...

    @abstractmethod
    def operation(self, apply: Apply, forms: list[Linear | None], path: Path) -> Known:
        """An operation whose result is not linear in its operands."""

    def branch(self, path: Path, condition: Expression, taken: bool) -> Path:
        return Path(dict(path.forms), path.facts)

    def either(self, choices: list[tuple[Linear, tuple[Fact, ...]]]) -> Linear | None:
        return None

    def repeat(self, loop: For | Items | Loop, span: Linear | None, path: Path) -> Block:
        return self.block(loop.body, path)[0]

    def from_data(self, *forms: Linear) -> bool:
        return any(symbol in self.data for form in forms for symbol in form.varying)

    def rely_on(self, *forms: Linear) -> None:
        for symbol, _ in [term for form in forms for term in form.terms]:
            if not isinstance(symbol, Varying) and getattr(symbol, "axis", None) is None:
                self.exact |= {Linear.of(symbol) * sign + EXACT for sign in (1, -1)}

    def fresh(
        self,
        bounds: tuple[Linear, Linear] | None = None,
        *,
        data: bool = True,
        like: Sequence[Linear] = (),
    ) -> Linear:
        """A new symbol, no greater in size than its `bounds` or the forms that it is `like`."""
        symbol = Varying(self._symbols)
        self._symbols += 1
        self.gains[symbol] = max([1, *map(self._gain, bounds or like)])
        if bounds:
            self.ranges[symbol] = bounds
        if data:
            self.data.add(symbol)
        return Linear.of(symbol)

    def _gain(self, form: Linear) -> int:
        terms = (abs(weight) * self.gains.get(symbol, 1) for symbol, weight in form.terms)
        return abs(form.constant) // EXACT + sum(terms)

    def unknown(self, type: Type) -> Linear:
        narrow = type.size <= 2
        return self.fresh((Linear(type.span[0]), Linear(type.span[-1])) if narrow else None)

    def lowest(self, form: Linear) -> Linear | None:
        """The least it can be, in terms of the index and the arguments."""
        while form.varying and (symbol := form.varying[-1]).number >= MAX_RANK:
            if symbol in self.data or symbol not in self.ranges:
                return None
            form = form.substitute(symbol, self.ranges[symbol][form.weight(symbol) < 0])
        return form

    def value(self, expression: Expression, path: Path) -> Known:
        followed = expression.type.kind in "biu" and expression.type != UINT64
        match expression:
            case Constant(value=value):
                return Known(expression, Linear(int(value)) if followed else None)
            case Variable():
                return Known(expression, path.forms.get(expression))
            case Index(axis=axis):
                return Known(expression, Linear.of(Varying(axis)))
            case Scalar():
                return Known(expression, Linear.of(expression) if followed else None)
        operands, forms = [], []
        for operand in expression.operands:
            operand, form = self.value(operand, path)
            operands.append(operand)
            forms.append(form)
        apply = replace(expression, operands=tuple(operands))
        if apply.type in (INT, INT64) and forms and None not in forms:
            form = self._linear(apply.operation, *filter(None, forms))
            if form and apply.operation == "cast":
                return Known(apply, form)
            if form and abs(form.constant) <= EXACT and not self.from_data(form):
                return Known(apply, form if self._gain(form) <= _LARGEST_GAIN else None)
        return self.operation(apply, forms, path)

    def _linear(self, operation: str, left: Linear, *rest: Linear) -> Linear | None:
        match operation, rest:
            case "cast", ():
                return left
            case "negative", ():
                return left * -1
            case "add", (right,):
                return left + right
            case "subtract", (right,):
                return left - right
            case "multiply", (right,) if not (left.terms and right.terms):
                return left * right.constant if left.terms else right * left.constant
            case _, (right,) if operation in COMPUTABLE and not left.varying + right.varying:
                return Linear.of(Computed(operation, left, right))
        return None

    def _set(self, path: Path, variable: Variable, form: Linear | None) -> None:
        if form is None and variable.type.integral and variable.type != UINT64:
            form = self.unknown(variable.type)
        if form is None:
            path.forms.pop(variable, None)
        else:
            path.forms[variable] = form

    def block(self, block: Block, path: Path) -> tuple[Block, Path | None]:
        """The path at its end is None if nothing gets there."""
        result: list[Statement] = []
        after: Path | None = path
        for statement in block:
            if after is not None:
                simplified, after = self._statement(statement, after)
                result += simplified
        return tuple(result), after

    def _statement(self, statement: Statement, path: Path) -> tuple[Block, Path | None]:
        match statement:
            case Assign():
                value, form = self.value(statement.value, path)
                self._set(path, statement.target, form)
                return (Assign(statement.target, value),), path
            case Access():
                indices = [self.value(index, path) for index in statement.indices]
                stored = statement.value and self.value(statement.value, path).expression
                access = replace(statement, indices=tuple(i for i, _ in indices), value=stored)
                access = self.access(access, [form for _, form in indices], path)
                if access.target:
                    self._set(path, access.target, None)
                return (access,), path
            case Combine():
                operands = tuple(self.value(each, path).expression for each in statement.operands)
                return (replace(statement, operands=operands),), path
            case If():
                condition = self.value(statement.condition, path).expression
                if isinstance(condition, Constant):
                    taken = statement.body if condition.value else statement.otherwise
                    return self.block(taken, path)
                body, first = self.block(statement.body, self.branch(path, condition, True))
                other, second = self.block(statement.otherwise, self.branch(path, condition, False))
                return (If(condition, body, other),), self._join([first, second])
            case For() | Items() | Loop():
                return (self._loop(statement, path),), path
            case Scope():
                body, end = self.block(statement.body, path)
                exits = self._exits.pop(statement.label, [])
                return (Scope(statement.label, body),), self._join([end, *exits])
            case Leave():
                self._exits.setdefault(statement.label, []).append(path)
                return (statement,), None
        return (statement,), None if isinstance(statement, Jump) else path

    def _join(self, ends: list[Path | None]) -> Path | None:
        paths = [path for path in ends if path]
        if len(paths) < 2:
            return paths[0] if paths else None
        columns = zip(*(path.facts for path in paths), strict=False)
        shared = takewhile(lambda facts: all(fact is facts[0] for fact in facts), columns)
        joined = Path({}, tuple(facts[0] for facts in shared))
        for variable, form in paths[0].forms.items():
            forms = [path.forms.get(variable) for path in paths]
            if all(other is form or other == form for other in forms):
                joined.forms[variable] = form
            elif None not in forms:
                choices = [(path.forms[variable], path.facts) for path in paths]
                self._set(joined, variable, self.either(choices))
        return joined

    def _loop(self, loop: For | Items | Loop, path: Path) -> Statement:
        bounds = span = None
        if isinstance(loop, For):
            start, stop, step = (
                self.value(e, path).form for e in (loop.start, loop.stop, loop.step)
            )
            if start and stop and step and not step.terms and step.constant:
                bounds = (start, stop - 1) if step.constant > 0 else (stop + 1, start)
                self.rely_on(start, stop)
            span = (bounds[1] - bounds[0] + 1) if bounds else start and stop and stop - start
        changed = assigned(loop.body)
        for variable in changed:
            self._set(path, variable, None)
        inside = Path(dict(path.forms), path.facts)
        if not isinstance(loop, Loop):
            inside.forms[loop.counter] = self.fresh(
                bounds, data=not bounds or self.from_data(*bounds)
            )
        loop = replace(loop, body=self.repeat(loop, span, inside))
        for variable in changed:
            self._set(path, variable, None)
        return loop
