"""Works out when no index of a kernel can be out of range, and how much work an item is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from runtime.language.analysis.integer_flow import Fact, Known, Path, Walker, extent, length
from runtime.language.analysis.linear import EXACT, Claim, Linear, Varying, junction
from runtime.language.operations import COMPARISONS, FALSE, TRANSCENDENTAL, TRUE
from runtime.language.tree import (
    Access,
    Apply,
    Block,
    Constant,
    Expression,
    For,
    Items,
    Loop,
    Statement,
    Tree,
    Variable,
    expressions,
    operands,
)
from runtime.language.types import INT, INT64, Type

# Past these an index is left unproven, so that translating stays quick.
_STEPS_PER_CLAIM, _STEPS_PER_KERNEL, _RECENT_FACTS = 200, 10_000, 16
_COSTLY = {*TRANSCENDENTAL, "power", "floor_divide", "remainder", "fmod"} - {"sqrt"}
_COST_OF_COSTLY = 20


class Trips(NamedTuple):
    span: Linear
    step: int


Cost = dict[tuple[Trips, ...], int]
"""Simple operations, by the loops around them."""


class Narrowing(NamedTuple):
    """A Python int, known before the launch, that becomes a `type` if no guard is negative."""

    value: Linear
    type: Type
    guards: tuple[Linear, ...]


class Proof(NamedTuple):
    safe: Claim
    """If it holds, no index is out of range."""
    sure: frozenset[int]
    """The sites whose indices are always in range and never negative."""
    settled: Claim
    """If it holds, `unchecked` may stand for the body in every item."""
    unchecked: Block
    cost: Cost | None
    """Of one item, unless that depends on the data."""
    narrowings: tuple[Narrowing, ...]


def prove(tree: Tree) -> Proof:
    prover = _Prover(tree)
    unchecked, _ = prover.block(tree.body, Path())
    safe, settled = (
        junction(True, [*each, *prover.exact]) for each in (prover.safe, prover.settled)
    )
    # A sure site has no launch to vouch for the scalars behind it.
    sure = frozenset(() if prover.exact else prover.sure)
    cost = prover.cost if prover.bounded else None
    return Proof(safe, sure, settled, unchecked, cost, tuple(prover.narrowings))


def costly(operation: str) -> bool:
    return operation in _COSTLY or operation.startswith("math_")


def weight(statement: Statement) -> int:
    """The simple operations in the statement itself."""
    applied = [each for each in expressions(*operands(statement)) if isinstance(each, Apply)]
    names = [each.operation for each in applied]
    extra = sum(map(costly, names)) * (_COST_OF_COSTLY - 1)
    return len(names) + extra + isinstance(statement, Access)


def _literal(expression: Expression, value: Constant) -> bool:
    return isinstance(expression, Constant) and expression.value == value.value


def _plain(path: Path) -> tuple[Fact, ...]:
    """Resting one fact's condition on another's would let claims grow exponentially."""
    return tuple(fact for fact in path.facts[-_RECENT_FACTS:] if fact.given is True)


class _Prover(Walker):
    def __init__(self, tree: Tree) -> None:
        super().__init__()
        self.safe: list[Claim] = []
        self.settled: list[Claim] = []
        self.sure: set[int] = set()
        self.cost: Cost = {(): 1}
        self.bounded = True
        self.narrowings: dict[Narrowing, None] = {}
        self._relied: set[Linear] = set()
        self._group_size = tree.group_size or 1
        self._trips: tuple[Trips, ...] = ()
        self._counter: Variable | None = None
        self._choices: dict[Varying, list[tuple[Linear, tuple[Fact, ...]]]] = {}
        self._steps = self._last_step = 0
        for axis in range(tree.rank):
            self.ranges[Varying(axis)] = Linear(0), extent(axis) - 1

    def _claim(self, form: Linear, facts: tuple[Fact, ...]) -> Claim:
        """Something about the arguments alone from which `form >= 0` follows."""
        self._last_step = min(self._steps + _STEPS_PER_CLAIM, _STEPS_PER_KERNEL)
        return self._eliminate(form, facts[-_RECENT_FACTS:])

    def _eliminate(self, form: Linear, facts: tuple[Fact, ...]) -> Claim:
        if not form.varying or self._steps >= self._last_step:
            return junction(True, [form, not form.varying])
        self._steps += 1
        symbol = form.varying[-1]
        if symbol in self._choices:
            cases = []
            for value, known in self._choices[symbol]:
                rewritten = [
                    Fact(fact.form.substitute(symbol, value), fact.given) for fact in facts
                ]
                recent = [*rewritten, *known[-_RECENT_FACTS:]][-_RECENT_FACTS:]
                cases.append((form.substitute(symbol, value), tuple(recent)))
            return junction(True, (self._eliminate(*case) for case in cases))
        usable = [fact for fact in reversed(facts) if fact.form.varying[-1:] == [symbol]]
        if symbol in self.ranges:
            low, high = self.ranges[symbol]
            usable[:0] = Fact(Linear.of(symbol) - low), Fact(high - Linear.of(symbol))
        own = form.weight(symbol)
        ways: list[Claim] = []
        for fact in usable:
            if (other := fact.form.weight(symbol)) * own > 0 and True not in ways:
                rest = form * abs(other) - fact.form * abs(own)
                ways.append(junction(True, [fact.given, self._eliminate(rest, facts)]))
        return junction(False, ways)

    def access(self, access: Access, indices: list[Linear | None], path: Path) -> Access:
        forms = [form or self.fresh() for form in indices]
        sizes = [length(access.memory, axis) for axis in range(len(forms))]

        def claim(bound: Callable[[Linear, Linear], Linear]) -> Claim:
            return junction(
                True, (self._claim(each, path.facts) for each in map(bound, forms, sizes))
            )

        below_end = claim(lambda index, size: size - 1 - index)
        self.safe += below_end, claim(lambda index, size: size + index)
        direct = junction(True, [below_end, claim(lambda index, _: index)])
        # That a table has a place for every value of a narrow dtype is too much to count on.
        if direct is False or not access.site or (direct is not True and self.from_data(*forms)):
            return access
        if direct is True:
            self.sure.add(access.site)
        self.settled.append(direct)
        return replace(access, site=None)

    def either(self, choices: list[tuple[Linear, tuple[Fact, ...]]]) -> Linear:
        values = [value for value, _ in choices]
        form = self.fresh(data=self.from_data(*values), like=values)
        self._choices[form.varying[0]] = choices
        return form

    def _alternatives(self, form: Linear) -> list[Linear]:
        return [value for symbol in form.varying for value, _ in self._choices.get(symbol, ())]

    def rely_on(self, *forms: Linear) -> None:
        pending = list(forms)
        while pending:
            if (form := pending.pop()) not in self._relied:
                self._relied.add(form)
                super().rely_on(form)
                pending += self._alternatives(form)

    def _compared(self, left: Linear, right: Linear) -> Linear:
        """Their difference, for a fact about it. A symbol that stands alone cannot overflow."""
        pending, seen = [left, right], set()
        while pending:
            if (form := pending.pop()) not in map(Linear.of, dict(form.terms)):
                self.rely_on(form)
            elif form not in seen:
                seen.add(form)
                pending += self._alternatives(form)
        return left - right

    def operation(self, apply: Apply, forms: list[Linear | None], path: Path) -> Known:
        match apply, forms:
            case Apply("cast", (source,), type), [Linear(varying=[]) as value]:
                if source.type == INT and type.integral:
                    known = [fact.form for fact in path.facts if fact.given is True]
                    guards = tuple(form for form in known if not form.varying)
                    self.narrowings[Narrowing(value, type, guards)] = None
        return Known(apply, self._form(apply, forms, path) if apply.type in (INT, INT64) else None)

    def _form(self, apply: Apply, forms: list[Linear | None], path: Path) -> Linear:
        match apply.operation, forms:
            case "pick_lesser" | "minimum" | "pick_greater" | "maximum" as name, [first, second]:
                left, right = first or self.fresh(), second or self.fresh()
                gap = self._compared(left, right) * (
                    -1 if name in ("pick_lesser", "minimum") else 1
                )
                return self.either([(left, (Fact(gap),)), (right, (Fact(gap * -1),))])
            case "select", [_, Linear() as first, Linear() as second]:
                facts = [self._facts(apply.operands[0], taken, path) for taken in (True, False)]
                return self.either(list(zip((first, second), facts, strict=True)))
            case "remainder", [_, Linear() as modulus]:
                self.rely_on(modulus)
                form = self.fresh(data=self.from_data(modulus), like=[modulus])
                positive = self._claim(modulus - 1, _plain(path))
                ends = Fact(form, positive), Fact(modulus - 1 - form, positive)
                return self.either([(form, ends)])
            case "bitwise_and", [_, Linear(constant=mask, terms=terms)] if mask >= 0 and not terms:
                return self.fresh((Linear(0), Linear(mask)), data=mask > EXACT)
            case "floor_divide", [Linear() as whole, Linear(constant=by, terms=terms)] if not terms:
                self.rely_on(whole)
                form = self.fresh(data=self.from_data(whole), like=[whole])
                ends = Fact(whole - form * by, by > 0), Fact(form * by + by - 1 - whole, by > 0)
                return self.either([(form, ends)])
            case "active_item", _ if apply.operands == (self._counter,):
                return self.fresh((Linear(0), extent(0) - 1), data=False)
            case "rank_in_group", _:
                return self.fresh((Linear(0), Linear(self._group_size - 1)), data=False)
            case "cast", _ if apply.operands[0].type.kind in "biu":
                return self.unknown(apply.operands[0].type)
        return self.fresh()

    def branch(self, path: Path, condition: Expression, taken: bool) -> Path:
        return Path(dict(path.forms), path.facts + self._facts(condition, taken, path))

    def _facts(self, condition: Expression, taken: bool, path: Path) -> tuple[Fact, ...]:
        match condition:
            case Apply("not", (inner,)):
                return self._facts(inner, not taken, path)
            case Apply("cast", (inner,)) if inner.type.kind == "b":
                return self._facts(inner, taken, path)
            case Apply("select", (first, second, last)) if taken and _literal(last, FALSE):
                return self._facts(first, True, path) + self._facts(second, True, path)
            case Apply("select", (first, second, last)) if not taken and _literal(second, TRUE):
                return self._facts(first, False, path) + self._facts(last, False, path)
            case Apply(name, (first, second)) if name in COMPARISONS and first.type.integral:
                left, right = self.value(first, path).form, self.value(second, path).form
                if left and right:
                    signs = [sign for sign in (-1, 0, 1) if COMPARISONS[name](sign, 0) == taken]
                    return self._ordering(self._compared(left, right), signs, path)
        return ()

    def _ordering(self, gap: Linear, signs: list[int], path: Path) -> tuple[Fact, ...]:
        """What follows from the sign of `gap` being one of `signs`."""
        if signs == [-1, 1]:
            return tuple(Fact(gap * s - 1, self._claim(gap * s, _plain(path))) for s in signs)
        return tuple(Fact(gap * s - (0 not in signs)) for s in (-1, 1) if -s not in signs)

    def block(self, block: Block, path: Path) -> tuple[Block, Path | None]:
        self.cost[self._trips] = self.cost.get(self._trips, 0) + sum(map(weight, block))
        return super().block(block, path)

    def repeat(self, loop: For | Items | Loop, span: Linear | None, path: Path) -> Block:
        outer = self._trips
        if isinstance(loop, Items):
            self._counter = loop.counter
        elif isinstance(loop, For) and span and (short := self.lowest(span * -1)):
            for axis in short.varying:
                short = short.substitute(axis, self.ranges[axis][short.weight(axis) < 0])
            step = abs(int(loop.step.value)) if isinstance(loop.step, Constant) else 1
            self._trips += (Trips(short * -1, step),)
            self.cost[self._trips] = self.cost.get(self._trips, 0) + 1
        else:
            self.bounded = False
        body = super().repeat(loop, span, path)
        self._trips = outer
        return body
