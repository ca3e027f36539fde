"""Turns a kernel's loops inside out, so that the host runs a strip of items through them at once.

Compilers vectorise only innermost loops. Where neighbouring items make the same passes through a
loop, the loop over items can go inside it. Each item still does the same things in the same order.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, TypeAlias

from runtime.language.analysis.bounds import costly, weight
from runtime.language.analysis.integer_flow import Known, Path, Walker
from runtime.language.analysis.linear import Computed, Linear, Varying
from runtime.language.operations import cast
from runtime.language.tree import (
    Access,
    Apply,
    Assign,
    Block,
    Combine,
    Constant,
    Expression,
    For,
    Index,
    Items,
    Leave,
    Loop,
    Scalar,
    Scope,
    Statement,
    Variable,
    expressions,
    jumps_out,
    mentioned,
    operands,
    statements,
)
from runtime.language.types import FLOAT32, INT, INT64

WIDE = 32
NARROW = 8
"""Items that each walk a row of their own are few, or the rows would evict each other."""
WORTH_A_LOOP = 16
"""Operations; fewer do not repay a loop over the strip of their own."""
_UNROLLED = 8  # trips; compilers flatten such a loop by themselves
_INLINED = ("exp", "log", "tanh")  # in float32; see functions.hpp
_DEEPEST = 3  # operations within operations; spelling out more could take exponential room
_MOST_STATEMENTS = 500  # what is known at each is kept


class Together(NamedTuple):
    """The whole strip takes each pass of `loop` at once. Its bounds name no item's variable."""

    loop: For
    steps: Steps


Steps: TypeAlias = tuple[Together | Block, ...]
"""Each item of the strip runs a plain block in turn."""


class Lockstep(NamedTuple):
    block: Block
    steps: Steps
    width: int
    """0 if no loop is taken together."""


def lockstep(block: Block, rank: int) -> Lockstep:
    everything = list(statements(block))
    if len(everything) > _MOST_STATEMENTS or not any(isinstance(e, For) for e in everything):
        return Lockstep(block, (block,), 0)
    planner = _Planner(max(rank, 1))
    planner.block(block, Path())
    return Lockstep(block, planner.steps(block), min(planner.widths, default=0))


def vectorises(block: Block) -> bool:
    """Whether a plain loop over items that each run `block` is likely to."""
    for statement in statements(block):
        match statement:
            case Access(action=action, site=site) if site or action not in ("load", "store"):
                return False
            case Loop():
                return False
            case For() if not _unrolls(statement):
                return False
    return not any(map(_calls_out, block))


def _calls_out(statement: Statement) -> bool:
    evaluated = [each for inner in statements((statement,)) for each in operands(inner)]
    return any(
        costly(each.operation) and not (each.type == FLOAT32 and each.operation in _INLINED)
        for each in expressions(*evaluated)
        if isinstance(each, Apply)
    )


def _unrolls(loop: For) -> bool:
    match loop.start, loop.stop, loop.step:
        case Constant(int(first)), Constant(int(last)), Constant(int(by)) if by:
            return not range(first, last, by)[_UNROLLED:]
    return False


def _flattened(block: Block) -> Iterator[Statement]:
    """Without the scopes of helpers that return only at their end."""
    for statement in block:
        if isinstance(statement, Scope):
            leave, body = Leave(statement.label), statement.body
            body = body[:-1] if body[-1:] == (leave,) else body
            if leave not in statements(body):
                yield from _flattened(body)
                continue
        yield statement


def _accumulates_floats(loop: For) -> bool:
    """Whether it only feeds a chain of float operations, which no compiler may reorder."""
    inside = list(statements(loop.body))
    return not any(
        isinstance(each, Combine) or (isinstance(each, Access) and each.action != "load")
        for each in inside
    ) and any(
        each.target.type.kind == "f" and each.target in expressions(each.value)
        for each in inside
        if isinstance(each, Assign)
    )


class _Planner(Walker):
    """Walks the kernel, noting what is known at each statement, and then cuts it into steps."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.widths: list[int] = []
        self._lane = Varying(rank - 1)
        self._shared: dict[Hashable, Expression] = {Varying(a): Index(a) for a in range(rank)}
        """The index, and the counters of the loops around the step being made."""
        self._derived: dict[Hashable, tuple[Apply, list[Linear]]] = {}
        self._paths: dict[int, Path] = {}
        self._counters: dict[Variable, Varying] = {}

    def access(self, access: Access, indices: list[Linear | None], path: Path) -> Access:
        return access

    def operation(self, apply: Apply, forms: list[Linear | None], path: Path) -> Known:
        """What is the same for the whole strip gets a symbol."""
        same = [f for f in forms if f and not f.weight(self._lane) and not self.from_data(f)]
        if apply.type not in (INT, INT64) or not forms or len(same) < len(forms):
            return Known(apply, None)
        form = self.fresh(data=False)
        self._derived[form.varying[0]] = apply, same
        return Known(apply, form)

    def _statement(self, statement: Statement, path: Path) -> tuple[Block, Path | None]:
        self._paths[id(statement)] = Path(dict(path.forms))
        return super()._statement(statement, path)

    def repeat(self, loop: For | Items | Loop, span: Linear | None, path: Path) -> Block:
        if isinstance(loop, For):
            (self._counters[loop.counter],) = path.forms[loop.counter].varying
        return super().repeat(loop, span, path)

    def steps(self, block: Block) -> Steps:
        steps: list[Together | Block] = []
        plain: list[Statement] = []
        for statement in _flattened(block):
            if isinstance(statement, For) and (together := self._together(statement)):
                steps += *self._apart(plain), together
                plain = []
            else:
                plain.append(statement)
        return (*steps, *self._apart(plain))

    def _apart(self, plain: list[Statement]) -> Iterator[Block]:
        """A call into a library keeps its step scalar, so enough other work gets its own."""
        step: list[Statement] = []
        for calls, run in groupby(plain, _calls_out):
            block = tuple(run)
            if calls or sum(map(weight, statements(block))) <= WORTH_A_LOOP:
                step += block
            else:
                yield from (*self._restated(tuple(step)), *self._restated(block))
                step = []
        yield from self._restated(tuple(step))

    def _together(self, loop: For) -> Together | None:
        bounds = [self._form(each, loop) for each in (loop.start, loop.stop, loop.step)]
        same = [self._spelled(form) for form in bounds if form and not form.weight(self._lane)]
        accesses = [each for each in statements(loop.body) if isinstance(each, Access)]
        if len(same) < 3 or None in same or jumps_out(loop.body) or any(e.site for e in accesses):
            return None
        start, stop, step = filter(None, same)
        shared = replace(loop, start=start, stop=stop, step=step)
        if all(_unrolls(each) for each in statements((shared,)) if isinstance(each, For)):
            return None
        adjacent = all(map(self._adjacent, accesses))
        if not adjacent and not _accumulates_floats(loop):
            return None
        self.widths.append(WIDE if adjacent else NARROW)
        self._shared[self._counters[loop.counter]] = loop.counter
        steps = self.steps(loop.body)
        del self._shared[self._counters[loop.counter]]
        return Together(shared, steps)

    def _form(self, expression: Expression, statement: Statement) -> Linear | None:
        path = self._paths.get(id(statement))
        return self.value(expression, path).form if path else None

    def _adjacent(self, access: Access) -> bool:
        """Whether neighbouring items touch the same element, or neighbours in a row."""
        forms = [self._form(index, access) for index in access.indices]
        slopes = [abs(f.weight(self._lane)) for f in forms if f and not self.from_data(f)]
        return len(slopes) == len(forms) and not any(slopes[:-1]) and sum(slopes) <= 1

    def _restated(self, block: Block) -> tuple[Block, ...]:
        """It first works out again what integers it can: read back, they would hide strides."""
        if not block:
            return ()
        known = [
            Assign(variable, value)
            for variable in mentioned(block)
            if variable.type in (INT, INT64)
            and variable not in self._shared.values()
            and (form := self._form(variable, block[0]))
            and (value := self._spelled(form))
        ]
        return ((*known, *block),)

    def _spelled(self, form: Linear, depth: int = 0) -> Expression | None:
        if depth > _DEEPEST:
            return None
        terms = []
        for symbol, factor in form.terms:
            term = symbol if isinstance(symbol, Scalar) else self._shared.get(symbol)
            if isinstance(symbol, Computed):
                left, right = (
                    self._spelled(each, depth + 1) for each in (symbol.left, symbol.right)
                )
                term = left and right and Apply(symbol.operation, (left, right), INT)
            elif symbol in self._derived:
                apply, forms = self._derived[symbol]
                values = [self._spelled(each, depth + 1) for each in forms]
                typed = [
                    cast(v, old.type) for v, old in zip(values, apply.operands, strict=True) if v
                ]
                term = None if None in values else replace(apply, operands=tuple(typed))
            if term is None:
                return None
            terms.append(Apply("multiply", (cast(term, INT), Constant(factor, INT)), INT))
        total: Expression = Constant(form.constant, INT)
        for term in sorted(terms, key=repr):  # the same source in every process
            total = Apply("add", (total, term), INT)
        return total
