"""Proves that run-time checks pass, and counts an item's operations.

Each check becomes a precondition on the launch's arguments, by eliminating the index, the
loop counters and the other varying symbols one at a time (Fourier-Motzkin elimination).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from runtime.language import tree
from runtime.language.analysis.integer_flow import (
    Evaluated,
    Fact,
    IntegerFlow,
    PathState,
    extent,
)
from runtime.language.analysis.linear import (
    MAX_SCALAR,
    Computed,
    Linear,
    Precondition,
    Varying,
    all_of,
    any_of,
)
from runtime.language.operations import COMPARISONS, FALSE, TRANSCENDENTAL, TRUE
from runtime.language.types import BOOL, INT, Type

# Limits on the search, so that translating stays quick. Beyond them an index keeps its check.
_STEPS_PER_PROOF, _STEPS_PER_KERNEL, _RECENT_FACTS = 200, 10_000, 16
_COSTLY = {*TRANSCENDENTAL, "power", "floor_divide", "remainder", "fmod", "magnitude"} - {"sqrt"}
_COST_OF_COSTLY = 20
_IS_DEVICE = tree.Apply("is_device", (), BOOL)
_MOST_CLAMPS = 4  # in a loop's range; each doubles the work of bounding its length


class Trips(NamedTuple):
    span: Linear
    step: int


Cost = Counter[tuple[Trips, ...]]
"""Counts of simple operations, keyed by the trip counts of the loops around them."""


class Narrowing(NamedTuple):
    """A cast to `type` of a Python int known before the launch. It runs if no guard is negative."""

    value: Linear
    type: Type
    guards: tuple[Linear, ...]


class Proof(NamedTuple):
    cannot_fail: Precondition
    """If it holds, no check fails."""
    redundant: frozenset[int]
    """The checks that pass in every launch, with no negative index to wrap."""
    requirements: dict[int, Precondition]
    """By check, what lets a `Require` be left out."""
    unchecked_valid: Precondition
    """If it holds, every item may run `unchecked`."""
    unchecked: tree.Block
    """The kernel without the checks that have a precondition."""
    cost: Cost | None
    """The work of one item, or None if that depends on the data."""
    narrowings: tuple[Narrowing, ...]


def prove(kernel: tree.Tree) -> Proof:
    prover = _Prover(kernel)
    unchecked, _ = prover.block(kernel.body, PathState())
    cannot_fail = all_of(*prover.cannot_fail, *prover.scalar_limits)
    unchecked_valid = all_of(*prover.unchecked_valid, *prover.scalar_limits)
    requirements = {k: all_of(p, *prover.scalar_limits) for k, p in prover.requirements.items()}
    # A redundant check is dropped for every launch, so its proof cannot assume small scalars.
    redundant = frozenset(() if prover.scalar_limits else prover.redundant)
    cost = prover.cost if prover.bounded else None
    return Proof(
        cannot_fail,
        redundant,
        requirements,
        unchecked_valid,
        unchecked,
        cost,
        tuple(prover.narrowings),
    )


def costly(operation: str) -> bool:
    return operation in _COSTLY or operation.startswith(("math_", "wide_"))


def weight(statement: tree.Statement) -> int:
    """The simple operations in the statement itself."""
    applied = [
        each for each in tree.expressions(*tree.operands(statement)) if isinstance(each, tree.Apply)
    ]
    names = [each.operation for each in applied]
    extra = sum(map(costly, names)) * (_COST_OF_COSTLY - 1)
    return len(names) + extra + isinstance(statement, tree.Access)


def _literal(expression: tree.Expression, value: tree.Constant) -> bool:
    return isinstance(expression, tree.Constant) and expression.value == value.value


def _conjuncts(condition: tree.Expression) -> list[tree.Expression]:
    """Conditions that all hold just when this one does."""
    match condition:
        case tree.Apply("cast", (inner,)) if inner.type.kind == "b":
            return _conjuncts(inner)
        case tree.Apply("select", (first, second, last)) if _literal(last, FALSE):
            return _conjuncts(first) + (_conjuncts(second) if not _literal(second, TRUE) else [])
        case tree.Apply("equal", (first, _)) if first.type.integral:
            return [replace(condition, operation=e) for e in ("less_equal", "greater_equal")]
    return [condition]


def _unconditional(path: PathState) -> tuple[Fact, ...]:
    """The facts that need no precondition. Using the others could grow proofs exponentially."""
    return tuple(fact for fact in path.facts[-_RECENT_FACTS:] if fact.given is True)


class _Prover(IntegerFlow):
    def __init__(self, kernel: tree.Tree) -> None:
        super().__init__()
        self.cannot_fail: list[Precondition] = []
        self.unchecked_valid: list[Precondition] = []
        self.redundant: set[int] = set()
        self.cost: Cost = Counter({(): 1})
        self.requirements: dict[int, Precondition] = {}
        self.bounded = True
        self.narrowings: dict[Narrowing, None] = {}
        self._relied: set[Linear] = set()
        self._group_size = kernel.group_size or 1
        self._trips: tuple[Trips, ...] = ()
        self._counter: tree.Variable | None = None
        self._choices: dict[Varying, list[tuple[Linear, tuple[Fact, ...]]]] = {}
        self._at_least: dict[Varying, Linear] = {}
        """For a maximum, such as the length of a slice, its first operand."""
        self._clamps: dict[Varying, int] = {}
        """1 for a maximum and -1 for a minimum, of the values in `_choices`."""
        self._shared_steps: dict[Linear | None, int] = {}
        """For a step that a GPU's threads take in turn, the items that share each loop."""
        self._rank = self.fresh((Linear(0), extent(0) - 1), data=False)
        self._steps = self._last_step = 0
        for axis in range(kernel.rank):
            self.ranges[Varying(axis)] = Linear(0), extent(axis) - 1

    def _precondition(self, form: Linear, facts: tuple[Fact, ...]) -> Precondition:
        """A test of the arguments alone that implies `form >= 0`."""
        self._last_step = min(self._steps + _STEPS_PER_PROOF, _STEPS_PER_KERNEL)
        return self._eliminate(form, facts[-_RECENT_FACTS:])

    def _eliminate(self, form: Linear, facts: tuple[Fact, ...]) -> Precondition:
        if not form.varying or self._steps >= self._last_step:
            return all_of(form, not form.varying)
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
            proof = all_of(*(self._eliminate(*case) for case in cases))
            if proof is False and symbol in self._at_least and form.weight(symbol) > 0:
                return self._eliminate(form.substitute(symbol, self._at_least[symbol]), facts)
            return proof
        usable = [fact for fact in reversed(facts) if fact.form.varying[-1:] == [symbol]]
        if symbol in self.ranges:
            low, high = self.ranges[symbol]
            usable[:0] = Fact(Linear.of(symbol) - low), Fact(high - Linear.of(symbol))
        own = form.weight(symbol)
        ways: list[Precondition] = []
        for fact in usable:
            if (other := fact.form.weight(symbol)) * own > 0 and True not in ways:
                rest = form * abs(other) - fact.form * abs(own)
                ways.append(all_of(fact.given, self._eliminate(rest, facts)))
        return any_of(*ways)

    def access(
        self, access: tree.Access, indices: list[Linear | None], path: PathState
    ) -> tree.Access:
        if not access.check:
            return access
        doubtful, sizes = self.in_doubt(access, indices)
        forms = [form or self.fresh() for form in doubtful]

        def precondition(bound: Callable[[Linear, Linear], Linear]) -> Precondition:
            margins = map(bound, forms, sizes)
            return all_of(*(self._precondition(each, path.facts) for each in margins))

        below_end = precondition(lambda index, size: size - 1 - index)
        self.cannot_fail += below_end, precondition(lambda index, size: size + index)
        direct = all_of(below_end, precondition(lambda index, _: index))
        return replace(access, check=None) if self._drops(access.check, direct, forms) else access

    def require(self, require: tree.Require, path: PathState) -> tree.Block:
        kept = super().require(require, path)
        # A condition holds if something that follows from its failing is false.
        parts = [self._facts(each, False, path) for each in _conjuncts(require.condition)]

        def refuted(fact: Fact) -> Precondition:
            return all_of(fact.given, self._precondition(fact.form * -1 - 1, path.facts))

        proof = any_of(not kept, all_of(*[any_of(*map(refuted, facts)) for facts in parts]))
        self.cannot_fail.append(proof)
        if not self._drops(require.check, proof, [fact.form for facts in parts for fact in facts]):
            return kept
        self.requirements[require.check] = proof
        return ()

    def _drops(self, check: int, proof: Precondition, forms: list[Linear]) -> bool:
        """Leave a check out of `unchecked`, and return True, if its proof is likely to hold."""
        # A table indexed by uint8 data often has fewer than 256 entries. That check stays, since
        # a precondition that fails would bring back all the others too.
        if proof is False or (proof is not True and self.from_data(*forms)):
            return False
        if proof is True:
            self.redundant.add(check)
        self.unchecked_valid.append(proof)
        return True

    def either(self, choices: list[tuple[Linear, tuple[Fact, ...]]]) -> Linear:
        values = [value for value, _ in choices]
        form = self.fresh(data=self.from_data(*values), like=values)
        self._choices[form.varying[0]] = choices
        return form

    def sign(self, form: Linear) -> int:
        """Also of a choice between constants, as the step of a loop over a group's share is."""
        if form.varying and form == Linear.of(form.varying[0]):
            signs = {IntegerFlow.sign(self, each) for each in self._alternatives(form)}
            return signs.pop() if len(signs) == 1 else 0
        return super().sign(form)

    def _alternatives(self, form: Linear) -> list[Linear]:
        return [value for symbol in form.varying for value, _ in self._choices.get(symbol, ())]

    def require_no_overflow(self, *forms: Linear) -> None:
        pending = list(forms)
        while pending:
            if (form := pending.pop()) not in self._relied:
                self._relied.add(form)
                super().require_no_overflow(form)
                pending += self._alternatives(form)

    def _compared(self, left: Linear, right: Linear) -> Linear:
        """`left - right`, requiring that neither overflows. A lone symbol never does."""
        pending, seen = [left, right], set()
        while pending:
            if (form := pending.pop()) not in map(Linear.of, dict(form.terms)):
                self.require_no_overflow(form)
            elif form not in seen:
                seen.add(form)
                pending += self._alternatives(form)
        return left - right

    def operation(
        self, apply: tree.Apply, forms: list[Linear | None], path: PathState
    ) -> Evaluated:
        match apply, forms:
            case tree.Apply("cast", (source,), type), [Linear(varying=[]) as value]:
                if source.type == INT and type.integral and value.terms:
                    known = [fact.form for fact in path.facts if fact.given is True]
                    guards = tuple(form for form in known if not form.varying)
                    self.narrowings[Narrowing(value, type, guards)] = None
        return Evaluated(apply, self._form(apply, forms, path) if apply.type.signed_64 else None)

    def _form(self, apply: tree.Apply, forms: list[Linear | None], path: PathState) -> Linear:
        match apply.operation, forms:
            case "pick_lesser" | "minimum" | "pick_greater" | "maximum" as name, [first, second]:
                left, right = first or self.fresh(), second or self.fresh()
                sign = -1 if name in ("pick_lesser", "minimum") else 1
                gap = self._compared(left, right) * sign
                form = self.either([(left, (Fact(gap),)), (right, (Fact(gap * -1),))])
                self._clamps[form.varying[0]] = sign
                if sign > 0:
                    self._at_least[form.varying[0]] = left
                return form
            case "select", [_, Linear() as first, Linear() as second]:
                facts = [self._facts(apply.operands[0], taken, path) for taken in (True, False)]
                form = self.either(list(zip((first, second), facts, strict=True)))
                if apply.operands[0] == _IS_DEVICE and not first.terms:
                    self._shared_steps[form] = min(abs(first.constant), self._group_size) or 1
                return form
            case "remainder", [_, Linear() as modulus]:
                self.require_no_overflow(modulus)
                form = self.fresh(data=self.from_data(modulus), like=[modulus])
                positive = self._precondition(modulus - 1, _unconditional(path))
                ends = Fact(form, positive), Fact(modulus - 1 - form, positive)
                return self.either([(form, ends)])
            case "bitwise_and", [_, Linear(constant=mask, terms=terms)] if mask >= 0 and not terms:
                return self.fresh((Linear(0), Linear(mask)), data=mask > MAX_SCALAR)
            case "floor_divide", [Linear() as whole, Linear(constant=by, terms=terms)] if not terms:
                self.require_no_overflow(whole)
                form = self.fresh(data=self.from_data(whole), like=[whole])
                ends = Fact(whole - form * by, by > 0), Fact(form * by + by - 1 - whole, by > 0)
                return self.either([(form, ends)])
            case "active_item", _ if apply.operands == (self._counter,):
                return self.fresh((Linear(0), extent(0) - 1), data=False)
            case "rank", _:
                return self._rank
            case "rank_in_group", _:
                return self.fresh((Linear(0), Linear(self._group_size - 1)), data=False)
            case "cast", _ if apply.operands[0].type.kind in "biu":
                return self.unknown(apply.operands[0].type)
        return self.fresh()

    def branch(self, path: PathState, condition: tree.Expression, taken: bool) -> PathState:
        return PathState(dict(path.forms), path.facts + self._facts(condition, taken, path))

    def _facts(self, condition: tree.Expression, taken: bool, path: PathState) -> tuple[Fact, ...]:
        match condition:
            case tree.Apply("not", (inner,)):
                return self._facts(inner, not taken, path)
            case tree.Apply("cast", (inner,)) if inner.type.kind == "b":
                return self._facts(inner, taken, path)
            case tree.Apply("select", (first, second, last)) if taken and _literal(last, FALSE):
                return self._facts(first, True, path) + self._facts(second, True, path)
            case tree.Apply("select", (first, second, last)) if not taken and _literal(
                second, TRUE
            ):
                return self._facts(first, False, path) + self._facts(last, False, path)
            case tree.Apply(name, (first, second)) if name in COMPARISONS and first.type.integral:
                left, right = self.value(first, path).form, self.value(second, path).form
                if left and right:
                    signs = [
                        sign for sign in (-1, 0, 1) if COMPARISONS[name].function(sign, 0) == taken
                    ]
                    return self._ordering(self._compared(left, right), signs, path)
        return ()

    def _ordering(self, gap: Linear, signs: list[int], path: PathState) -> tuple[Fact, ...]:
        """What follows from the sign of `gap` being one of `signs`."""
        if signs == [-1, 1]:
            return tuple(
                Fact(gap * s - 1, self._precondition(gap * s, _unconditional(path))) for s in signs
            )
        return tuple(Fact(gap * s - (0 not in signs)) for s in (-1, 1) if -s not in signs)

    def block(self, block: tree.Block, path: PathState) -> tuple[tree.Block, PathState | None]:
        self.cost[self._trips] += sum(map(weight, block))
        return super().block(block, path)

    def _most(self, form: Linear, clamps: int = _MOST_CLAMPS) -> Linear | None:
        """An upper bound in terms of the arguments alone, unless the form depends on the data."""
        while form.varying:
            symbol = form.varying[-1]
            if symbol in self.data:
                return None
            if symbol in self.ranges:
                form = form.substitute(symbol, self.ranges[symbol][form.weight(symbol) > 0])
            elif clamps and self._clamps.get(symbol, 0) * form.weight(symbol) < 0:
                # A minimum is no more than either of its operands, so the lesser bound holds.
                cases = [form.substitute(symbol, value) for value, _ in self._choices[symbol]]
                first, second = (self._most(each, clamps - 1) for each in cases)
                return first and second and Linear.of(Computed("pick_lesser", first, second))
            else:
                return None
        return form

    def repeat(self, loop: tree.AnyLoop, span: Linear | None, path: PathState) -> tree.Block:
        outer = self._trips
        if isinstance(loop, tree.ForItems):
            self._counter = loop.counter
        elif isinstance(loop, tree.For) and span and (most := self._most(span)):
            step = self._shared_steps.get(self.value(loop.step, path).form, 1)
            if isinstance(loop.step, tree.Constant):
                step = abs(int(loop.step.value))
            self._trips += (Trips(most, step),)
            self.cost[self._trips] += 1
        else:
            self.bounded = False
        body = super().repeat(loop, span, path)
        self._trips = outer
        return body
