"""Translates Python statements."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from runtime.language import tree
from runtime.language.analysis.termination import repeats_forever
from runtime.language.frontend import checks
from runtime.language.frontend.definitions import Exit, Findings, join
from runtime.language.frontend.expressions import ExpressionTranslator, unsupported
from runtime.language.frontend.outside import OutsideValues
from runtime.language.frontend.tree_builder import (
    NONE,
    RESULT,
    ReducerArgument,
    Static,
    Value,
    WorkGroup,
    describe,
)
from runtime.language.intervals import interval
from runtime.language.operations import FALSE, as_index, constant, negation
from runtime.language.types import INT, Refusal


class StatementTranslator(ExpressionTranslator):
    def __init__(self, known: Findings, outside: OutsideValues, grouped: bool) -> None:
        super().__init__(known, outside, grouped)
        self.leaves = map(tree.Leave, itertools.count(1))

    def translate_block(
        self, nodes: Sequence[ast.stmt], first: Callable[[], None] | None = None
    ) -> tree.Block:
        def make() -> None:
            if first:
                first()
            for node in nodes:
                with self.visiting(node.lineno):
                    self._statement(node)
                if not self.frame.reaching:
                    break

        return self.collect(make)[0]

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.AnnAssign(value=None):
                pass
            case ast.Expr():
                self.value(node.value)
            case ast.Assign():
                self._assign_all(node.targets, self.value(node.value))
            case ast.AnnAssign(value=ast.expr() as value):
                self._assign_all([node.target], self.value(value))
            case ast.AugAssign():
                self._update(node)
            case ast.If():
                self._if(node)
            case ast.While(orelse=[]):
                self._while(node)
            case ast.For(orelse=[]):
                self._for(node)
            case ast.While() | ast.For():
                raise Refusal("a loop's else is not part of the kernel language")
            case ast.Break() | ast.Continue():
                self.jump(type(node).__name__.lower())
            case ast.Return():
                result = self.value(node.value) if node.value else NONE
                self.bind(RESULT, result, once=self.frame.source.returns == 1)
                self.jump(RESULT)
            case _:
                raise unsupported(node)

    def _if(self, node: ast.If) -> None:
        frame, condition = self.frame, self.condition(node.test)
        if isinstance(condition, tree.Constant):
            self.block += self.translate_block(node.body if condition.value else node.orelse)
            return
        before, body = frame.reaching, self.translate_block(node.body)
        taken, frame.reaching = frame.reaching, before
        self.emit(tree.If(condition, body, self.translate_block(node.orelse)))
        frame.reaching = join(taken, frame.reaching)

    def _while(self, node: ast.While) -> None:
        body = self._loop_body(node, lambda: self._test(node.test), ends=False)
        if repeats_forever(body):
            problem = "has a while loop that would never end, as nothing that it tests changes"
            endless = checks.Requirement(FALSE, RuntimeError, problem)
            body += self.collect(lambda: self.require([endless]))[0]
        self.emit(tree.While(body))

    def _test(self, node: ast.expr) -> None:
        ends = negation(self.condition(node))
        if not isinstance(ends, tree.Constant) or ends.value:
            reaching = self.frame.reaching
            self.emit(tree.If(ends, self.collect(lambda: self.jump("break"))[0], ()))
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
    ) -> tree.Block:
        """The loop `ends` without a `break` if it is a `for`, and then it may be `empty`."""
        frame, end = self.frame, Exit(tree.BREAK)
        loop, carried = (frame.path, id(node)), self.found.carried
        frame.reaching = head = join(frame.reaching, carried.get(loop, {}))
        body = self._iteration(node, first, end, Exit(tree.CONTINUE))
        back = frame.reaching
        new = {local: rest for local in back if (rest := back[local] - head.get(local, set()))}
        if new:
            carried[loop] = join(carried.get(loop, {}), new)
        frame.reaching = join(end.reaching, back if ends else {}, head if ends and empty else {})
        return body

    def _unroll(self, node: ast.For, values: tuple[Value, ...]) -> None:
        frame, leave = self.frame, next(self.leaves)
        end = Exit(leave)

        def iterations() -> None:
            for value in values:
                onward, first = next(self.leaves), partial(self._assign, node.target, value)
                body = self._iteration(node, first, end, Exit(onward))
                self.block += tree.labelled(onward.label, body)
                if not frame.reaching:
                    break

        outer, frame.unrolling = frame.unrolling, True
        body = self.collect(iterations)[0]
        self.block += tree.labelled(leave.label, body)
        frame.unrolling, frame.reaching = outer, join(frame.reaching, end.reaching)

    def _assign_all(self, targets: list[ast.expr], value: Value) -> None:
        if isinstance(value, tree.Memory) and not value.ndim:
            value = self.number(value)
        if len(targets) > 1 or isinstance(value, tuple):
            value = self.all_saved(value)
        for target in targets:
            self._assign(target, value)

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(id=name):
                if isinstance(value, tree.Memory) and value.local and value.name == "local":
                    value = tree.Memory(name, value.position, value.type, 1, value.local)
                once = self.frame.source.assignments[name] == 1 and name not in self.frame.names
                self.bind(name, value, once=once)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                if isinstance(value, tree.Index):
                    raise Refusal("over one dimension the index is an int, not a tuple to unpack")
                if not isinstance(value, tuple) or len(value) != len(targets):
                    raise Refusal(f"{describe(value)} cannot be unpacked into {len(targets)} names")
                for each, part in zip(targets, value, strict=True):
                    self._assign(each, part)
            case ast.Subscript():
                number, memory = self.number(value), self._memory(target.value)
                self.store(memory, self.indices(memory, self.value(target.slice)), number)
            case _:
                raise unsupported(target)

    def _memory(self, node: ast.expr) -> tree.Memory:
        memory = self.value(node)
        if not isinstance(memory, tree.Memory):
            raise Refusal(f"only a buffer's elements can be assigned, not {describe(memory)}'s")
        return memory

    def _update(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Subscript):
            memory = self._memory(target.value)
            indices = self.indices(memory, self.value(target.slice))
            old = self.access("load", memory, indices)
            new = self.operate(node.op, old, self.scalar(node.value))
            if new.type.integral and memory.type.integral:
                self.access("store", memory, indices, new)  # it wraps, like the element's own type
            else:
                self.store(memory, indices, new)
            return
        if isinstance(target, ast.Name) and isinstance(self.value(target), ReducerArgument):
            raise Refusal(f"a reducer takes values by {target.id}.combine(value)")
        if isinstance(target, ast.Name) and self.from_buffer(name := target.id):
            raise Refusal(
                f"{name!r} is a 0-d buffer, which this would not write: pass Sum({name}) and call "
                f"{name}.combine(value), or assign to {name}[()] from one item"
            )
        self._assign(target, self.operate(node.op, self.scalar(target), self.scalar(node.value)))

    def _for(self, node: ast.For) -> None:
        over = node.iter
        if isinstance(over, ast.Call) and self.value(over.func) == Static(range):
            self._for_range(node, over)
            return
        values = NONE if isinstance(over, ast.Call) else self.value(over)
        if isinstance(values, tuple):
            self._unroll(node, tuple(map(self.all_saved, values)))
        elif isinstance(values, WorkGroup):
            counter = self.temporary(INT, "k")
            item = tree.Apply("active_item", (counter,), INT)
            body = self._loop_body(node, lambda: self._assign(node.target, item))
            self.emit(tree.ForItems(counter, body))
        else:
            raise Refusal("a kernel's for loop runs over a range, a tuple or a work group")

    def _for_range(self, node: ast.For, call: ast.Call) -> None:
        bounds = [as_index(self.number(each)) for each in self.values(call.args)]
        if call.keywords or not 1 <= len(bounds) <= 3:
            raise Refusal("range takes one to three integers")
        bounds = [constant(0), *bounds] if len(bounds) == 1 else bounds
        bounds = [*bounds, constant(1)][:3]
        if bounds[2] == constant(0):
            raise Refusal("the step of a range cannot be zero")
        items = bounds == [constant(0), tree.Apply("active_count", (), INT), constant(1)]
        start, stop, step = bounds if items else map(self.saved, bounds)
        self.require(checks.of_range(step))
        first, last, by = map(interval, (start, stop, step))
        low = first[0] if by[0] > 0 else min(first[0], last[0] + 1)
        high = first[1] if by[1] < 0 else max(first[1], last[1] - 1)
        runs = (by[0] > 0 and first[1] < last[0]) or (by[1] < 0 and first[0] > last[1])
        counter = self.temporary(INT, "k")
        value = replace(counter, interval=(low, high))
        before = self.frame.reaching
        body = self._loop_body(node, lambda: self._assign(node.target, value), empty=not runs)
        loop = tree.ForItems(counter, body) if items else tree.For(counter, start, stop, step, body)
        self.emit(loop)
        self.bound_totals(loop, before)
