"""Runs a kernel on symbols, to find which element each access touches and when it runs.

Values are numbered terms, and equal computations get one number. So `a[k[i]]` is seen to be one
element however often it is written out, and whichever variables and helpers carry its index.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Set
from enum import IntEnum
from functools import reduce
from typing import NamedTuple, cast

from runtime.language import tree
from runtime.language.analysis.divergence import group_facts
from runtime.language.analysis.integer_flow import EXTENT
from runtime.language.analysis.linear import Linear
from runtime.language.types import BOOL, INT, Type


class Sharing(IntEnum):
    """The items in which a term has one value."""

    LAUNCH = 0
    GROUP = 1
    ITEM = 2


class Term(NamedTuple):
    """An `Apply`'s operation on other terms, or one of these leaves.

    "constant", "scalar", "index", "rank", "thread" and "is_device" are what they say. "iteration"
    counts a loop from 0. "load" is what memory held, and nothing is known of an "unknown".
    A "view" is an unknown part of an array, such as which of two that a loop swaps it is.
    """

    operation: str
    operands: tuple[int, ...]
    type: Type
    detail: Hashable
    sharing: Sharing
    depth: int


class Touch(NamedTuple):
    """One access. `reached` is the condition under which it runs."""

    access: tree.Access
    element: tuple[int, ...]
    reached: int
    phase: int
    """Equal for two of a work group's accesses if no barrier comes between them."""
    stored: int | None


class _State(NamedTuple):
    values: dict[tree.Variable, int]
    reached: int


_PHASE = tree.Variable("phase", INT)
_COMMUTATIVE = ("add", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor")
_DEEPEST_SPELLING = 100  # terms, to limit recursion
_MOST_REPEATS = 3  # nested loops that are walked more than once


class Terms:
    """The terms of one kernel, and its `touches` of the `watched` buffers in program order."""

    def __init__(self, kernel: tree.Tree, watched: Set[tree.Memory]) -> None:
        self.terms: list[Term] = []
        self.touches: list[Touch] = []
        self.first_passes: list[list[Touch]] = []
        """For each loop that may end at any time, the touches of its first iteration alone.

        Nothing is sure about its later iterations, but a race in the first can be seen.
        """
        self._origins: dict[int, tuple[Hashable, list[int]]] = {}
        """For a load, or what a loop leaves unknown: how it is found, and from which terms."""
        self._kernel, self._watched = kernel, watched
        self._numbers: dict[Term, int] = {}
        self._spellings: dict[int, Linear] = {}
        self._symbols: dict[Hashable, int] = {}
        self._serial = itertools.count()
        self._written = {e.memory for e in tree.accesses(kernel.body) if e.action != "load"}
        self._versions = {memory: next(self._serial) for memory in self._written}
        self._exits: dict[int, list[_State]] = {}
        self._repeats = 0
        self._per_item = group_facts(kernel).per_item if kernel.group_size else frozenset()
        self._true = self._constant(1, BOOL)
        self._block(kernel.body, _State({_PHASE: self._constant(-1)}, self._true))

    def beneath(self, *roots: int) -> Iterator[Term]:
        """These terms and those they are computed from, but not the indices of loads."""
        pending, seen = list(roots), set(roots)
        while pending:
            yield (term := self.terms[pending.pop()])
            if term.operation != "load":
                pending += set(term.operands) - seen
                seen.update(term.operands)

    def spelling(self, number: int, depth: int = 0) -> Linear:
        """Equal for terms that are likely to have one value, although that cannot be shown.

        It ignores the order of a sum, when a load happens, and which call of a helper ran a loop.
        """
        if number in self._spellings or depth > _DEEPEST_SPELLING:
            return self._spellings.get(number, Linear.of(("term", number)))
        name, operands, type, detail, _, _ = self.terms[number]
        how, inputs = self._origins.get(number, ((name, detail), operands))
        parts = [self.spelling(each, depth + 1) for each in inputs]
        match name if type.integral else None, parts:
            case "constant", _:
                form = Linear(cast(int, detail))
            case "cast", [inner] if self.terms[operands[0]].type.integral:
                form = inner
            case "add" | "subtract", [first, second]:
                form = first + second * (1 if name == "add" else -1)
            case "multiply", [first, second] if not second.terms:
                form = first * second.constant
            case _:
                form = Linear.of(self._symbols.setdefault((how, *parts), len(self._symbols)))
        return self._spellings.setdefault(number, form)

    def _term(
        self,
        operation: str,
        *operands: int,
        type: Type = INT,
        detail: Hashable = None,
        sharing: Sharing = Sharing.LAUNCH,
    ) -> int:
        if operation in _COMMUTATIVE:  # in one order, with a constant last
            operands = tuple(
                sorted(operands, key=lambda e: (self.terms[e].operation == "constant", e))
            )
        parts = [self.terms[each] for each in operands]
        sharing = max([sharing, *(each.sharing for each in parts)])
        depth = 1 + max([each.depth for each in parts], default=0)
        term = Term(operation, operands, type, detail, sharing, depth)
        if self._numbers.setdefault(term, len(self.terms)) == len(self.terms):
            self.terms.append(term)
        return self._numbers[term]

    def _constant(self, value: float, type: Type = INT) -> int:
        return self._term("constant", type=type, detail=value)

    def _unknown(self, type: Type, name: str = "unknown") -> int:
        return self._term(name, type=type, detail=next(self._serial), sharing=Sharing.ITEM)

    def _both(self, first: int, second: int) -> int:
        return (
            second if first == self._true else self._term("bitwise_and", first, second, type=BOOL)
        )

    def _value(self, node: tree.Expression, state: _State) -> int:
        match node:
            case tree.Constant():
                return self._constant(node.value, node.type)
            case tree.Variable():
                return state.values[node] if node in state.values else self._unknown(node.type)
            case tree.Index():
                return self._term("index", detail=node.axis, sharing=Sharing.ITEM)
            case tree.Scalar():
                return self._term("scalar", type=node.type, detail=node)
        operands = [self._value(each, state) for each in node.operands]
        if node.operation in ("rank", "rank_in_group", "active_count", "active_item", "item"):
            return self._position(node.operation, *operands)
        return self._term(node.operation, *operands, type=node.type)

    def _position(self, name: str, *operands: int) -> int:
        """What a work group's attributes mean, on the host and on a GPU."""
        if name == "item":
            return self._unknown(INT)
        term, device = self._term, self._term("is_device", type=BOOL)
        zero, one, size = map(self._constant, (0, 1, self._kernel.group_size or 1))
        rank = term("rank", sharing=Sharing.GROUP)
        thread = term("select", device, term("thread", sharing=Sharing.ITEM), zero)
        first = term("add", term("multiply", rank, size), thread)
        if name == "active_count":
            left = term("subtract", term("scalar", detail=tree.Scalar(EXTENT, 0, INT)), first)
            return term("maximum", term("minimum", left, term("select", device, one, size)), zero)
        return term("add", first, *operands) if operands else rank if name == "rank" else thread

    def _block(self, block: tree.Block, before: _State) -> _State | None:
        """The state at its end, or None if that is unreachable."""
        state: _State | None = _State(dict(before.values), before.reached)
        for statement in block:
            state = state and self._statement(statement, state)
        return state

    def _statement(self, statement: tree.Statement, state: _State) -> _State | None:
        match statement:
            case tree.Assign():
                state.values[statement.target] = self._value(statement.value, state)
            case tree.Access():
                self._access(statement, state)
            case tree.Barrier():
                state.values[_PHASE] = self._constant(next(self._serial))
                self._forget_memory()
            case tree.If():
                taken = self._value(statement.condition, state)
                tests = taken, self._term("not", taken, type=BOOL)
                arms = [_State(state.values, self._both(state.reached, each)) for each in tests]
                ends = list(map(self._block, (statement.body, statement.otherwise), arms))
                if (
                    ends[0]
                    and ends[1]
                    and [e.reached for e in arms] == [ends[0].reached, ends[1].reached]
                ):
                    return _State(self._merged(taken, ends[0], ends[1]), state.reached)
                return self._join(ends)
            case tree.Labelled():
                end = self._block(statement.body, state)
                joined = self._join([end, *reversed(self._exits.pop(statement.label, []))])
                return (
                    joined
                    if tree.jumps_out((statement,))
                    else joined and _State(joined.values, state.reached)
                )
            case tree.Leave():
                self._exits.setdefault(statement.label, []).append(state)
                return None
            case tree.Jump():
                return None
            case tree.For() | tree.ForItems() | tree.While():
                self._loop(statement, state)
        return state

    def _merged(self, condition: int, first: _State, second: _State) -> dict[tree.Variable, int]:
        values = second.values | first.values
        for variable, other in second.values.items():
            if values[variable] != other:
                arms = values[variable], other
                values[variable] = self._term("select", condition, *arms, type=variable.type)
        return values

    def _join(self, ends: list[_State | None]) -> _State | None:
        """Where the conditions of two overlap, as after a loop, the later in the list prevails."""

        def either(first: _State, second: _State) -> _State:
            reached = self._term("bitwise_or", first.reached, second.reached, type=BOOL)
            return _State(self._merged(second.reached, second, first), reached)

        states = [each for each in ends if each]
        return reduce(either, states) if states else None

    def _forget_memory(self) -> None:
        self._versions = dict.fromkeys(self._written, next(self._serial))

    def _access(self, access: tree.Access, state: _State) -> None:
        memory = access.memory
        element = tuple(self._value(each, state) for each in access.indices)
        if memory in self._watched:
            stored = self._value(access.value, state) if access.value else None
            self.touches.append(Touch(access, element, state.reached, state.values[_PHASE], stored))
        if access.action != "load":
            self._versions[memory] = next(self._serial)
        if access.target:
            sharing = Sharing.ITEM if memory in self._written else Sharing.LAUNCH
            detail = memory, next(self._serial) if access.atomic else self._versions.get(memory)
            loaded = self._term("load", *element, type=memory.type, detail=detail, sharing=sharing)
            state.values[access.target] = loaded
            if not access.atomic:
                self._origins[loaded] = memory, list(element)

    def _loop(self, loop: tree.AnyLoop, state: _State) -> None:
        """Walk the body for any one iteration. If it has a barrier, walk the next one too, since
        the end of one iteration then runs at the same time as the start of the next."""
        barrier = tree.Barrier() in tree.statements(loop.body)
        sharing = Sharing.GROUP if barrier else Sharing.ITEM
        ends_early = tree.jumps_out(loop.body, frozenset([tree.CONTINUE]))
        bounded = not (isinstance(loop, tree.While) or ends_early)
        if not bounded and self._repeats < _MOST_REPEATS:
            self._first_pass(loop, state)
        code, inputs = self._description(loop, state)

        def unknowns(when: str, block: tree.Block) -> dict[tree.Variable, int]:
            terms = {
                each: self._unknown(each.type, "view" if each.role == "array" else "unknown")
                for each in tree.assigned(block)
            }
            for place, number in enumerate(terms.values()):
                self._origins[number] = (code, when, place), inputs
            return terms

        # All the loops over a group's items share one count, as a variable may link them.
        items = isinstance(loop, tree.ForItems)
        serial = -1 if items else next(self._serial)
        count = self._term("iteration", detail=(serial, bounded), sharing=sharing)
        if not bounded:
            self._origins[count] = code, inputs
        twice = barrier and self._repeats < _MOST_REPEATS
        self._repeats += twice
        for iteration in (count, self._term("add", count, self._constant(1)))[: 1 + twice]:
            self._forget_memory()
            changed = unknowns("during", loop.body)
            # An item makes one pass, so its own variables start as they were before the loop.
            own = [each for each in changed if items and each in self._per_item]
            changed = {variable: term for variable, term in changed.items() if variable not in own}
            end = self._block(loop.body, self._iteration(loop, iteration, state, changed))
            if barrier:
                state.values[_PHASE] = end.values[_PHASE] if end else self._unknown(INT)
        self._repeats -= twice
        self._forget_memory()
        state.values.update(unknowns("after", (loop,)))
        if end and own and tree.CONTINUE not in tree.statements(loop.body):
            state.values.update({each: end.values[each] for each in own if each in end.values})

    def _first_pass(self, loop: tree.AnyLoop, state: _State) -> None:
        kept = self.touches, self._exits
        self.touches, self._exits = [], {}
        self._repeats += 1
        self._block(loop.body, self._iteration(loop, self._constant(0), state, {}))
        self._repeats -= 1
        self.first_passes.append(self.touches)
        self.touches, self._exits = kept

    def _description(self, loop: tree.AnyLoop, state: _State) -> tuple[Hashable, list[int]]:
        """Its operations and its inputs. Two calls of a helper with equal arguments share both."""
        nodes = list(tree.evaluated((loop,)))
        operations = [each.operation for each in nodes if isinstance(each, tree.Apply)]
        inputs = [
            self._value(each, state)
            for each in nodes
            if each in state.values or not isinstance(each, tree.Apply | tree.Variable)
        ]
        return (*operations, *[each.memory for each in tree.accesses((loop,))]), inputs

    def _iteration(
        self, loop: tree.AnyLoop, count: int, before: _State, changed: dict[tree.Variable, int]
    ) -> _State:
        """The state at the start of the body, after `count` iterations have `changed` variables."""
        term, reached, values = self._term, before.reached, before.values | changed

        def after(start: tree.Expression, operation: str, step: tree.Expression) -> int:
            moved = term("multiply", count, self._value(step, before))
            return term(operation, self._value(start, before), moved)

        steps = _induction_variables(loop.body)
        values |= {each: after(each, *step) for each, step in steps if each in changed}
        if isinstance(loop, tree.For):
            values[loop.counter] = counter = after(loop.start, "add", loop.step)
            stop, step = self._value(loop.stop, before), self._value(loop.step, before)
            tests = [term(name, counter, stop, type=BOOL) for name in ("less", "greater")]
            rising = term("greater", step, self._constant(0), type=BOOL)
            reached = self._both(reached, term("select", rising, *tests, type=BOOL))
        elif isinstance(loop, tree.ForItems):
            values[loop.counter] = count
            reached = self._both(
                reached, term("less", count, self._position("active_count"), type=BOOL)
            )
        return _State(values, reached)


def _induction_variables(
    body: tree.Block,
) -> Iterator[tuple[tree.Variable, tuple[str, tree.Expression]]]:
    """The ints that every iteration moves by the same step, as `k += 4` does."""
    inside = list(tree.statements(body))
    counts = Counter(map(tree.target, inside))
    for statement in body if tree.CONTINUE not in inside else ():
        match statement:
            case tree.Assign(variable, tree.Apply("add" | "subtract" as name, (old, step))):
                steady = not any(each in counts for each in tree.expressions(step))
                if old == variable and counts[variable] == 1 and steady and variable.type.signed_64:
                    yield variable, (name, step)
