"""Translates `while` and `for`."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

from runtime.language import tree
from runtime.language.analysis.termination import repeats_forever
from runtime.language.frontend import checks
from runtime.language.frontend.arrays import iteration, views
from runtime.language.frontend.arrays.iteration import Items
from runtime.language.frontend.arrays.views import ONE, ZERO
from runtime.language.frontend.definitions import UNASSIGNED, WITHOUT_ITEMS, Exit, join
from runtime.language.frontend.statements import StatementTranslator
from runtime.language.frontend.values import Static, Stored, Value, WorkGroup, describe, is_array
from runtime.language.intervals import interval
from runtime.language.operations import FALSE, apply_operator, as_index, constant, negation
from runtime.language.types import INT, Refusal
from runtime.limits import MAX_GROUP_SIZE, MAX_VECTOR_LENGTH

_MOST_UNROLLED_STATEMENTS = 200


class LoopTranslator(StatementTranslator):
    @cached_property
    def leaves(self) -> Iterator[tree.Leave]:
        return map(tree.Leave, itertools.count(1))

    def loop(self, node: ast.For | ast.While) -> None:
        if isinstance(node, ast.While):
            self._while(node)
        elif isinstance(node.iter, ast.Call) and self._callee(node.iter) == Static(range):
            bounds = self._range(node.iter)
            if self._is_unrolled(node, bounds):
                self._for_each(node, iteration.of_range(self, *bounds))
            else:
                self._for_range(node, bounds, lambda k: k)
        elif isinstance(node.iter, ast.Name) and isinstance(self._peek(node.iter), WorkGroup):
            self._for_items(node, lambda k: tree.Apply("active_item", (k,), INT))
        else:
            self._for_each(node, self._items(node.iter))

    def _for_each(self, node: ast.For, items: Items) -> None:
        leave = next(self.leaves)  # where a `break` goes, if it must skip more than the loop

        if self._is_unrolled(node, [items.length]):
            items = items._replace(unrolled=int(interval(items.length)[1]))

        def whole_loop() -> None:
            if items.unrolled is not None:
                self._unroll(node, items, leave)
                return
            end = leave if items.at_end else tree.BREAK
            self._for_range(node, [ZERO, items.length, ONE], items.at, end)
            self.require(items.at_end)

        body = self.collect(whole_loop)[0]
        self.block += tree.labelled(leave.label, body)

    def _is_unrolled(self, node: ast.For, bounds: list[tree.Expression]) -> bool:
        constants = all(isinstance(each, tree.Constant) for each in bounds)
        return constants and (self.frame.path, id(node)) in self.known.unrolled

    def _peek(self, node: ast.Name) -> Value:
        """Its value, without its effects."""
        return self.collect(partial(self.value, node))[1]

    def _callee(self, call: ast.Call) -> Value | None:
        return self._peek(call.func) if isinstance(call.func, ast.Name) else None

    def _while(self, node: ast.While) -> None:
        body = self._loop_body(
            node, lambda: self._jump_unless(self.condition(node.test), "break"), ends=False
        )
        if repeats_forever(body):
            problem = "has a while loop that would never end, as nothing that it tests changes"
            endless = checks.Requirement(FALSE, RuntimeError, problem)
            body += self.collect(lambda: self.require([endless]))[0]
        self.emit(tree.While(body))

    def _jump_unless(self, condition: tree.Expression, exit: str) -> None:
        ends = negation(condition)
        if not isinstance(ends, tree.Constant) or ends.value:
            reaching = self.frame.reaching
            self.emit(tree.If(ends, self.collect(lambda: self.jump(exit))[0], ()))
            self.frame.reaching = reaching

    def _iteration(
        self, node: ast.For | ast.While, first: Callable[[], None], end: Exit, onward: Exit
    ) -> tree.Block:
        """Translate one iteration. `first` emits its start: the test, or the loop's assignment."""
        frame, outer = self.frame, self.frame.exits
        frame.exits = outer | {"break": end, "continue": onward}
        body = self.translate_block(node.body, first)
        frame.exits, frame.reaching = outer, join(frame.reaching, onward.reaching)
        return body

    def _loop_body(
        self,
        node: ast.For | ast.While,
        first: Callable[[], None],
        ends: bool = True,
        empty: bool = True,
        jump: tree.Jump | tree.Leave = tree.BREAK,
    ) -> tree.Block:
        """The loop `ends` without a `break` if it is a `for`, and then it may be `empty`."""
        frame, end = self.frame, Exit(jump)
        loop, carried = (frame.path, id(node)), self.found.carried
        frame.reaching = head = join(frame.reaching, carried.get(loop, {}))
        body = self._iteration(node, first, end, Exit(tree.CONTINUE))
        back = frame.reaching
        new = {local: rest for local in back if (rest := back[local] - head.get(local, set()))}
        if new:
            carried[loop] = join(carried.get(loop, {}), new)
        frame.reaching = join(end.reaching, back if ends else {}, head if ends and empty else {})
        return body

    def _unroll(self, node: ast.For, items: Items, leave: tree.Leave) -> None:
        frame, last = self.frame, next(self.leaves)
        end, exhausted = Exit(leave), Exit(last)

        def take(position: tree.Expression) -> None:
            frame.exits["exhausted"] = exhausted
            self._jump_unless(apply_operator("less", position, items.length), "exhausted")
            self.assign(node.target, items.at(position))

        def iterations() -> None:
            for position in range(min(items.unrolled or 0, int(interval(items.length)[1]))):
                onward, first = next(self.leaves), partial(take, constant(position))
                body = self._iteration(node, first, end, Exit(onward))
                self.block += tree.labelled(onward.label, body)
                if not frame.reaching:
                    break

        outer, frame.unrolling = frame.unrolling, True
        body = self.collect(iterations)[0]
        self.block += tree.labelled(last.label, body)
        self.require(items.at_end)
        frame.unrolling = outer
        frame.reaching = join(frame.reaching, exhausted.reaching, end.reaching)

    def _range(self, call: ast.Call) -> list[tree.Expression]:
        bounds = [self.folded(as_index(self.number(each))) for each in self.values(call.args)]
        if call.keywords or not 1 <= len(bounds) <= 3:
            raise Refusal("range takes one to three integers")
        bounds = [*([ZERO] if len(bounds) == 1 else []), *bounds, ONE][:3]
        if bounds[2] == ZERO:
            raise Refusal("the step of a range cannot be zero")
        self.require(checks.of_range(bounds[2]))
        return bounds

    def _items(self, node: ast.expr) -> Items:
        if isinstance(node, ast.Call) and isinstance(callee := self._callee(node), Static):
            named = {each.arg: each.value for each in node.keywords}
            match getattr(callee.value, "__name__", None), node.args:
                case _ if callee.value not in (range, enumerate, zip, reversed):
                    pass
                case "range", _:
                    return iteration.of_range(self, *map(self.saved, self._range(node)))
                case "reversed", [inner] if not named:
                    return iteration.backwards(self, self._items(inner))
                case "enumerate", [inner, *rest] if len(rest) + len(
                    named
                ) <= 1 and named.keys() <= {"start"}:
                    items, starts = self._items(inner), [*rest, *named.values()]
                    start = as_index(self.scalar(starts[0])) if starts else ZERO
                    return iteration.enumerated(items, self.saved(start))
                case "zip", parts if named.keys() <= {"strict"}:
                    strict = named and self.condition(named["strict"]) != FALSE
                    return iteration.zipped(self, list(map(self._items, parts)), bool(strict))
                case name, _:
                    raise Refusal(f"{name} does not take these arguments")
        value = self.value(node)
        if isinstance(value, tuple):
            return iteration.of_tuple(tuple(map(self.hold, value)))
        if not is_array(value):
            raise Refusal(
                "a kernel's for loop runs over a range, a tuple, an array or a work group by "
                f"itself, not {describe(value)}"
            )
        held = self.hold(value, shared=True)

        def array() -> Stored:
            return cast(Stored, self.released(held))

        return Items(
            self.saved(views.shape(self, array())[0]), lambda k: views.row(self, array(), k)
        )

    def _for_items(self, node: ast.For, item: Callable[[tree.Variable], Value]) -> None:
        frame, counter = self.frame, self.temporary(INT, "k")
        before, outer, self.in_item_loop = frame.reaching, self.in_item_loop, True
        body = self._loop_body(node, lambda: self.assign(node.target, item(counter)), empty=False)
        # A GPU's thread that has no item skips the loop, but then it skips the later ones too.
        skipped = {
            local: WITHOUT_ITEMS if found & UNASSIGNED and not frame.reaching.get(local) else found
            for local, found in before.items()
        }
        frame.reaching, self.in_item_loop = join(frame.reaching, skipped), outer
        self.emit(tree.ForItems(counter, body))

    def _for_range(
        self,
        node: ast.For,
        bounds: list[tree.Expression],
        item: Callable[[tree.Expression], Value],
        jump: tree.Jump | tree.Leave = tree.BREAK,
    ) -> None:
        if bounds == [ZERO, tree.Apply("active_count", (), INT), ONE]:
            self._for_items(node, lambda k: replace(k, interval=(0, MAX_GROUP_SIZE - 1)))
            return
        start, stop, step = map(self.saved, bounds)
        first, last, by = map(interval, (start, stop, step))
        low = first[0] if by[0] > 0 else min(first[0], last[0] + 1)
        high = first[1] if by[1] < 0 else max(first[1], last[1] - 1)
        runs = (by[0] > 0 and first[1] < last[0]) or (by[1] < 0 and first[0] > last[1])
        counter = self.temporary(INT, "k")
        value = replace(counter, interval=(low, high))
        before, outer = self.frame.reaching, self.short_loops
        key, loop = (self.frame.path, id(node)), tree.For(counter, start, stop, step, ())
        if loop.at_most(MAX_VECTOR_LENGTH) and key not in self.known.unrolled:
            self.short_loops = [*outer, key]
        body = self._loop_body(
            node, lambda: self.assign(node.target, item(value)), empty=not runs, jump=jump
        )
        loop, self.short_loops = replace(loop, body=body), outer
        self.emit(loop)
        self.bound_totals(loop, before)
        if _gains_by_unrolling(loop):
            self.found.unrolled.add(key)


def _gains_by_unrolling(loop: tree.For) -> bool:
    """Whether it is short, and its counter indexes a small private array."""
    if not loop.at_most(MAX_VECTOR_LENGTH):
        return False
    inside = list(tree.statements(loop.body))
    counted: set[tree.Expression] = {loop.counter}
    for each in inside if len(inside) * (loop.trips or 0) <= _MOST_UNROLLED_STATEMENTS else ():
        if isinstance(each, tree.Assign) and counted & set(tree.expressions(each.value)):
            counted.add(each.target)
        elif isinstance(each, tree.Access) and each.memory.space == "private":
            small = math.prod(each.memory.lengths) <= MAX_VECTOR_LENGTH
            if small and counted & set(tree.expressions(*each.indices)):
                return True
    return False
