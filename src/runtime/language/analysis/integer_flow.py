"""Abstract interpretation of a kernel, in which each integer is a linear form of symbols.

The bounds prover, the interior and the lockstep planner each subclass `IntegerFlow`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from runtime.language import tree
from runtime.language.analysis.linear import (
    COMPUTABLE,
    MAX_SCALAR,
    Computed,
    Linear,
    Precondition,
    Varying,
)
from runtime.language.types import INT, UINT64, Type
from runtime.limits import MAX_RANK

EXTENT = -1
"""A made-up argument position, so that the extent's lengths can be `Scalar`s like a buffer's."""
_MAX_MAGNITUDE = (1 << 15) - 1  # times any index, this stays within 64 bits


class Fact(NamedTuple):
    """`form` is not negative, provided that `given` holds."""

    form: Linear
    given: Precondition = True


@dataclass
class PathState:
    """What is known at one point of the kernel: variables' forms, and the tests passed so far."""

    forms: dict[tree.Variable, Linear] = field(default_factory=dict)
    facts: tuple[Fact, ...] = ()


class Evaluated(NamedTuple):
    expression: tree.Expression
    form: Linear | None


def extent(axis: int) -> Linear:
    return Linear.of(tree.Scalar(EXTENT, axis, INT))


class IntegerFlow(ABC):
    """Walks blocks and rebuilds them. A subclass's `access` and `operation` may simplify them."""

    def __init__(self) -> None:
        self.ranges: dict[Varying, tuple[Linear, Linear]] = {}
        """The least and greatest values of counters and of narrow integers."""
        self.data: set[Varying] = set()
        """The symbols that depend on memory. Arithmetic on them may overflow, so has no form."""
        self.scalar_limits: set[Linear] = set()
        """The results hold only if none of these is negative. They rule out overflow."""
        self.magnitudes: dict[Hashable, int] = {}
        """The most that each symbol can be, in multiples of the largest index or scalar."""
        self._symbols = MAX_RANK  # the index's axes come first
        self._exits: dict[int, list[PathState]] = {}

    def access(
        self, access: tree.Access, indices: list[Linear | None], path: PathState
    ) -> tree.Access:
        return access

    def require(self, require: tree.Require, path: PathState) -> tree.Block:
        condition = self.value(require.condition, path).expression
        passes = isinstance(condition, tree.Constant) and condition.value
        return () if passes else (replace(require, condition=condition),)

    @abstractmethod
    def operation(
        self, apply: tree.Apply, forms: list[Linear | None], path: PathState
    ) -> Evaluated:
        """Evaluate an operation whose result is not linear in its operands."""

    def branch(self, path: PathState, condition: tree.Expression, taken: bool) -> PathState:
        return PathState(dict(path.forms), path.facts)

    def either(self, choices: list[tuple[Linear, tuple[Fact, ...]]]) -> Linear | None:
        return None

    def sign(self, form: Linear) -> int:
        """1 if it is sure to be positive, -1 if negative, and otherwise 0."""
        return 0 if form.terms else (form.constant > 0) - (form.constant < 0)

    def repeat(self, loop: tree.AnyLoop, span: Linear | None, path: PathState) -> tree.Block:
        return self.block(loop.body, path)[0]

    def in_doubt(
        self, access: tree.Access, indices: list[Linear | None]
    ) -> tuple[list[Linear | None], list[Linear]]:
        """The indices that could be out of range, and the lengths of their axes."""
        axes = [axis for axis in range(len(indices)) if axis not in access.in_range]
        lengths = [self.value(access.memory.shape[axis], PathState()).form for axis in axes]
        return [indices[axis] for axis in axes], list(filter(None, lengths))

    def from_data(self, *forms: Linear) -> bool:
        return any(symbol in self.data for form in forms for symbol in form.varying)

    def require_no_overflow(self, *forms: Linear) -> None:
        for symbol, _ in [term for form in forms for term in form.terms]:
            if isinstance(symbol, Computed) and symbol.operation != "multiply":
                self.require_no_overflow(symbol.left, symbol.right)  # it is no larger than they are
            elif not isinstance(symbol, Varying) and getattr(symbol, "axis", None) is None:
                self.scalar_limits |= {Linear.of(symbol) * sign + MAX_SCALAR for sign in (1, -1)}

    def fresh(
        self,
        bounds: tuple[Linear, Linear] | None = None,
        *,
        data: bool = True,
        like: Sequence[Linear] = (),
    ) -> Linear:
        """A new symbol. Its magnitude is that of its `bounds`, or of the forms it is `like`."""
        symbol = Varying(self._symbols)
        self._symbols += 1
        self.magnitudes[symbol] = max([1, *map(self._magnitude, bounds or like)])
        if bounds:
            self.ranges[symbol] = bounds
        if data:
            self.data.add(symbol)
        return Linear.of(symbol)

    def _magnitude(self, form: Linear) -> int:
        terms = (abs(weight) * self.magnitudes.get(symbol, 1) for symbol, weight in form.terms)
        return abs(form.constant) // MAX_SCALAR + sum(terms)

    def unknown(self, type: Type) -> Linear:
        narrow = type.size <= 2
        return self.fresh((Linear(type.values[0]), Linear(type.values[-1])) if narrow else None)

    def lowest(self, form: Linear) -> Linear | None:
        """A lower bound on the form, in terms of only the index and the arguments."""
        while form.varying and (symbol := form.varying[-1]).number >= MAX_RANK:
            if symbol in self.data or symbol not in self.ranges:
                return None
            form = form.substitute(symbol, self.ranges[symbol][form.weight(symbol) < 0])
        return form

    def value(self, expression: tree.Expression, path: PathState) -> Evaluated:
        followed = expression.type.kind in "biu" and expression.type != UINT64
        match expression:
            case tree.Constant(value=value):
                return Evaluated(expression, Linear(int(value)) if followed else None)
            case tree.Variable():
                return Evaluated(expression, path.forms.get(expression))
            case tree.Index(axis=axis):
                return Evaluated(expression, Linear.of(Varying(axis)))
            case tree.Scalar():
                return Evaluated(expression, Linear.of(expression) if followed else None)
        operands, forms = [], []
        for operand in expression.operands:
            operand, form = self.value(operand, path)
            operands.append(operand)
            forms.append(form)
        apply = replace(expression, operands=tuple(operands))
        if apply.type.signed_64 and forms and None not in forms:
            form = self._linear(apply.operation, *filter(None, forms))
            if form and apply.operation == "cast":
                return Evaluated(apply, form)
            if form and abs(form.constant) <= MAX_SCALAR and not self.from_data(form):
                return Evaluated(apply, form if self._magnitude(form) <= _MAX_MAGNITUDE else None)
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
                symbol = Computed(operation, left, right)
                if operation != "multiply":
                    self.magnitudes[symbol] = max(1, self._magnitude(left), self._magnitude(right))
                return Linear.of(symbol)
        return None

    def _set(self, path: PathState, variable: tree.Variable, form: Linear | None) -> None:
        if form is None and variable.type.integral and variable.type != UINT64:
            form = self.unknown(variable.type)
        if form is None:
            path.forms.pop(variable, None)
        else:
            path.forms[variable] = form

    def block(self, block: tree.Block, path: PathState) -> tuple[tree.Block, PathState | None]:
        """The simplified block, and the state at its end, or None if that is unreachable."""
        result: list[tree.Statement] = []
        after: PathState | None = path
        for statement in block:
            if after is not None:
                simplified, after = self._statement(statement, after)
                result += simplified
        return tuple(result), after

    def _statement(
        self, statement: tree.Statement, path: PathState
    ) -> tuple[tree.Block, PathState | None]:
        match statement:
            case tree.Assign():
                value, form = self.value(statement.value, path)
                self._set(path, statement.target, form)
                return (tree.Assign(statement.target, value),), path
            case tree.Access():
                indices = [self.value(index, path) for index in statement.indices]
                stored = statement.value and self.value(statement.value, path).expression
                access = replace(statement, indices=tuple(i for i, _ in indices), value=stored)
                access = self.access(access, [form for _, form in indices], path)
                if access.target:
                    self._set(path, access.target, None)
                return (access,), path
            case tree.Require():
                # It adds no fact, since an item that has failed runs on.
                return self.require(statement, path), path
            case tree.Combine():
                operands = tuple(self.value(each, path).expression for each in statement.operands)
                return (replace(statement, operands=operands),), path
            case tree.If():
                condition = self.value(statement.condition, path).expression
                if isinstance(condition, tree.Constant):
                    taken = statement.body if condition.value else statement.otherwise
                    return self.block(taken, path)
                body, first = self.block(statement.body, self.branch(path, condition, True))
                other, second = self.block(statement.otherwise, self.branch(path, condition, False))
                return (tree.If(condition, body, other),), self._join([first, second])
            case tree.For() | tree.ForItems() | tree.While():
                return (self._loop(statement, path),), path
            case tree.Labelled():
                body, end = self.block(statement.body, path)
                exits = self._exits.pop(statement.label, [])
                return tree.labelled(statement.label, body), self._join([end, *exits])
            case tree.Leave():
                self._exits.setdefault(statement.label, []).append(path)
                return (statement,), None
        return (statement,), None if isinstance(statement, tree.Jump) else path

    def _join(self, ends: list[PathState | None]) -> PathState | None:
        paths = [path for path in ends if path]
        if len(paths) < 2:
            return paths[0] if paths else None
        columns = zip(*(path.facts for path in paths), strict=False)
        shared = takewhile(lambda facts: all(fact is facts[0] for fact in facts), columns)
        joined = PathState({}, tuple(facts[0] for facts in shared))
        for variable, form in paths[0].forms.items():
            forms = [path.forms.get(variable) for path in paths]
            if all(other is form or other == form for other in forms):
                joined.forms[variable] = form
            elif None not in forms:
                choices = [(path.forms[variable], path.facts) for path in paths]
                self._set(joined, variable, self.either(choices))
        return joined

    def _loop(self, loop: tree.AnyLoop, path: PathState) -> tree.Statement:
        bounds = span = None
        if isinstance(loop, tree.For):
            start, stop, step = (
                self.value(e, path).form for e in (loop.start, loop.stop, loop.step)
            )
            if start and stop and step and (direction := self.sign(step)):
                bounds = (start, stop - 1) if direction > 0 else (stop + 1, start)
                self.require_no_overflow(start, stop)
            span = (bounds[1] - bounds[0] + 1) if bounds else start and stop and stop - start
        changed = tree.assigned(loop.body)
        for variable in changed:
            self._set(path, variable, None)
        inside = PathState(dict(path.forms), path.facts)
        if not isinstance(loop, tree.While):
            inside.forms[loop.counter] = self.fresh(
                bounds, data=not bounds or self.from_data(*bounds)
            )
        loop = replace(loop, body=self.repeat(loop, span, inside))
        for variable in changed:
            self._set(path, variable, None)
        return loop
