"""Outer-loop vectorisation for the host, which runs a strip of neighbouring items in lockstep.

Compilers vectorise only innermost loops. Where neighbouring items make the same iterations of a
kernel's loop, the loop over items can go inside it. Each item's own order of operations is kept.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, TypeAlias

from runtime.language import tree
from runtime.language.analysis.bounds import costly, weight
from runtime.language.analysis.integer_flow import Evaluated, IntegerFlow, PathState
from runtime.language.analysis.linear import Computed, Linear, Varying
from runtime.language.operations import VECTORISED, cast
from runtime.language.types import FLOAT32, INT

WIDE_STRIP = 32
NARROW_STRIP = 8
"""For items that each read a row of their own. More rows would evict each other from the cache."""
MIN_STEP_SIZE = 16
"""The operations that a step needs to be worth a separate loop over the strip."""
_UNROLLED = 8  # compilers unroll a loop of up to this many iterations by themselves
_DEEPEST = 3  # the nesting of a recomputed expression, whose size can grow exponentially
_MOST_STATEMENTS = 500  # the planner keeps a `PathState` for each


class LockstepLoop(NamedTuple):
    """A loop whose iterations the whole strip makes together. Its bounds are the same for all."""

    loop: tree.For
    steps: Steps


Steps: TypeAlias = tuple[LockstepLoop | tree.Block, ...]
"""A step that is a plain block becomes a loop over the strip's items."""


class Lockstep(NamedTuple):
    block: tree.Block
    steps: Steps
    width: int
    """The items in a strip, or 0 if no loop runs in lockstep."""


def lockstep(block: tree.Block, rank: int, *, is_interior: bool = False) -> Lockstep:
    everything = list(tree.statements(block))
    if len(everything) > _MOST_STATEMENTS or not any(isinstance(e, tree.For) for e in everything):
        return Lockstep(block, (block,), 0)
    plain = _without_continues(block) if tree.CONTINUE in everything else block
    planner = _Planner(plain, max(rank, 1))
    if is_interior and (early := planner.with_early_loads(plain)) != plain:
        plain, planner = early, _Planner(early, max(rank, 1))
    return Lockstep(plain, planner.steps(plain), min(planner.widths, default=0))


def vectorises(block: tree.Block) -> bool:
    """Whether the compiler is likely to vectorise a plain loop over items that each run `block`."""
    for statement in tree.statements(block):
        match statement:
            case tree.Access() if statement.check or statement.atomic:
                return False
            case tree.While():
                return False
            case tree.For() if not statement.at_most(_UNROLLED):
                return False
    return not any(map(_calls_library, block))


def _calls_library(statement: tree.Statement) -> bool:
    return any(
        costly(each.operation) and not _is_inlined(each)
        for each in tree.evaluated((statement,))
        if isinstance(each, tree.Apply)
    )


def _is_inlined(call: tree.Apply) -> bool:
    single = call.type == FLOAT32 and call.operation in VECTORISED
    return single or call.operation.startswith("wide_")


def _accumulates_floats(loop: tree.For) -> bool:
    """Whether it only accumulates a float. Compilers cannot vectorise that without reordering."""
    read: set[tree.Expression] = set()
    fresh: set[tree.Expression] = set()
    for each in tree.statements(loop.body):
        if tree.is_effect(each):
            return False
        read.update(set(tree.expressions(*tree.operands(each))) - fresh)
        fresh.update(filter(None, [tree.target(each)]))
    return any(each.type.kind in "fc" for each in read & fresh)


def _without_continues(block: tree.Block) -> tree.Block:
    """With `if a: continue` and the rest of a `for` loop's body as one `if`, which vectorises."""

    def guarded(body: tree.Block) -> tree.Block:
        for place, each in enumerate(body):
            if isinstance(each, tree.If) and each.body == (tree.CONTINUE,):
                rest = guarded(each.otherwise + body[place + 1 :])
                return *body[:place], tree.If(each.condition, (), rest)
        return body

    return tuple(
        replace(each, body=guarded(_without_continues(each.body)))
        if isinstance(each, tree.For)
        else each
        for each in block
    )


class _Planner(IntegerFlow):
    """It records what is known at each statement, and then `steps` cuts up the kernel."""

    def __init__(self, block: tree.Block, rank: int) -> None:
        super().__init__()
        self.widths: list[int] = []
        self._lane = Varying(rank - 1)
        self._shared: dict[Hashable, tree.Expression] = {}
        """The index, and the counters of the loops around the step being made."""
        self._shared.update((Varying(axis), tree.Index(axis)) for axis in range(rank))
        self._derived: dict[Hashable, tuple[tree.Apply, list[Linear]]] = {}
        self._paths: dict[int, PathState] = {}
        self._counters: dict[tree.Variable, Varying] = {}
        self._written = {each.memory for each in tree.accesses(block) if each.action != "load"}
        self.block(block, PathState())

    def operation(
        self, apply: tree.Apply, forms: list[Linear | None], path: PathState
    ) -> Evaluated:
        """Give a symbol to a result that is the same for every item of the strip."""
        same = [f for f in forms if f and not f.weight(self._lane) and not self.from_data(f)]
        if not apply.type.signed_64 or not forms or len(same) < len(forms):
            return Evaluated(apply, None)
        form = self.fresh(data=False)
        self._derived[form.varying[0]] = apply, same
        return Evaluated(apply, form)

    def _statement(
        self, statement: tree.Statement, path: PathState
    ) -> tuple[tree.Block, PathState | None]:
        self._paths[id(statement)] = PathState(dict(path.forms))
        return super()._statement(statement, path)

    def repeat(self, loop: tree.AnyLoop, span: Linear | None, path: PathState) -> tree.Block:
        if isinstance(loop, tree.For):
            (self._counters[loop.counter],) = path.forms[loop.counter].varying
        return super().repeat(loop, span, path)

    def with_early_loads(self, block: tree.Block) -> tree.Block:
        """The interior's block, with the loads that would keep a loop from vectorising moved up.

        One from an item's own row, such as `x[i, 0]`, goes ahead of the loop, and one under an `if`
        to the start of its iteration. In the interior an index that has no check is in range
        whether or not its load is reached.
        """
        result: list[tree.Statement] = []
        for loop in block:
            if isinstance(loop, tree.For) and loop.counter in self._counters:
                ahead = self._movable(e for e in tree.accesses(loop.body) if not self._adjacent(e))
                self._shared[self._counters[loop.counter]] = loop.counter
                branches = tuple(each for each in loop.body if isinstance(each, tree.If))
                first = self._movable(e for e in tree.accesses(branches) if id(e) not in ahead)
                rest = tree.replaced(loop.body, dict.fromkeys(ahead | first, ()))
                del self._shared[self._counters[loop.counter]]
                result += *ahead.values(), replace(loop, body=(*first.values(), *rest))
            else:
                result.append(loop)
        return tuple(result)

    def _movable(self, accesses: Iterable[tree.Access]) -> dict[int, tree.Access]:
        """By id, those that can be loaded here, with their indices computed afresh."""
        found = {}
        for each in accesses:
            if not (each.check or each.in_range or each.memory in self._written):
                forms = [self._form(index, each) for index in each.indices]
                indices = tuple(filter(None, [self._expression(form) for form in forms if form]))
                if len(indices) == len(forms):
                    found[id(each)] = replace(each, indices=indices)
        return found

    def steps(self, block: tree.Block) -> Steps:
        steps: list[LockstepLoop | tree.Block] = []
        plain: list[tree.Statement] = []
        for statement in block:
            if isinstance(statement, tree.For) and (joint := self._in_lockstep(statement)):
                steps += *self._split_calls(plain), joint
                plain = []
            else:
                plain.append(statement)
        return (*steps, *self._split_calls(plain))

    def _split_calls(self, plain: list[tree.Statement]) -> Iterator[tree.Block]:
        """A step with a library call cannot vectorise, so move other work to steps of its own."""
        step: list[tree.Statement] = []
        for calls, run in groupby(plain, _calls_library):
            block = tuple(run)
            if calls or sum(map(weight, tree.statements(block))) <= MIN_STEP_SIZE:
                step += block
            else:
                yield from (*self._step(tuple(step)), *self._step(block))
                step = []
        yield from self._step(tuple(step))

    def _in_lockstep(self, loop: tree.For) -> LockstepLoop | None:
        bounds = [self._form(each, loop) for each in (loop.start, loop.stop, loop.step)]
        same = [self._expression(form) for form in bounds if form and not form.weight(self._lane)]
        inside = tree.accesses(loop.body)
        checked = any(each.check for each in inside)
        if len(same) < 3 or None in same or checked or tree.jumps_out(loop.body):
            return None
        start, stop, step = filter(None, same)
        shared = replace(loop, start=start, stop=stop, step=step)
        if all(
            each.at_most(_UNROLLED)
            for each in tree.statements((shared,))
            if isinstance(each, tree.For)
        ):
            return None
        adjacent = all(map(self._adjacent, inside))
        if not adjacent and not _accumulates_floats(loop):
            return None
        self.widths.append(WIDE_STRIP if adjacent else NARROW_STRIP)
        self._shared[self._counters[loop.counter]] = loop.counter
        steps = self.steps(loop.body)
        del self._shared[self._counters[loop.counter]]
        return LockstepLoop(shared, steps)

    def _form(self, expression: tree.Expression, statement: tree.Statement) -> Linear | None:
        path = self._paths.get(id(statement))
        return self.value(expression, path).form if path else None

    def _adjacent(self, access: tree.Access) -> bool:
        """Whether neighbouring items touch the same element, or neighbours in a row."""
        forms = [self._form(index, access) for index in access.indices]
        slopes = [abs(f.weight(self._lane)) for f in forms if f and not self.from_data(f)]
        return len(slopes) == len(forms) and not any(slopes[:-1]) and sum(slopes) <= 1

    def _step(self, block: tree.Block) -> tuple[tree.Block, ...]:
        """The block as a step that starts by computing its integers from the index again.

        Between steps, variables are kept in arrays. An index read back from one would hide from
        the compiler that neighbouring items touch neighbouring elements.
        """
        if not block:
            return ()
        known = [
            tree.Assign(variable, value)
            for variable in tree.mentioned(block)
            if variable.type.signed_64
            and variable not in self._shared.values()
            and (form := self._form(variable, block[0]))
            and (value := self._expression(form))
        ]
        return ((*known, *block),)

    def _expression(self, form: Linear, depth: int = 0) -> tree.Expression | None:
        if depth > _DEEPEST:
            return None
        terms = []
        for symbol, factor in form.terms:
            term = symbol if isinstance(symbol, tree.Scalar) else self._shared.get(symbol)
            if isinstance(symbol, Computed):
                left, right = (
                    self._expression(each, depth + 1) for each in (symbol.left, symbol.right)
                )
                term = left and right and tree.Apply(symbol.operation, (left, right), INT)
            elif symbol in self._derived:
                apply, forms = self._derived[symbol]
                values = [self._expression(each, depth + 1) for each in forms]
                typed = [
                    cast(v, old.type) for v, old in zip(values, apply.operands, strict=True) if v
                ]
                term = None if None in values else replace(apply, operands=tuple(typed))
            if term is None:
                return None
            terms.append(tree.Apply("multiply", (cast(term, INT), tree.Constant(factor, INT)), INT))
        total: tree.Expression = tree.Constant(form.constant, INT)
        for term in sorted(terms, key=repr):  # the same source in every process
            total = tree.Apply("add", (total, term), INT)
        return total
