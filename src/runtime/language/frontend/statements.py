"""Translates Python statements, other than loops."""

from __future__ import annotations

import ast
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from runtime.language import tree
from runtime.language.frontend import advice, checks
from runtime.language.frontend.arrays import copies, vectors, views
from runtime.language.frontend.calls.arrays import unpacked
from runtime.language.frontend.definitions import join
from runtime.language.frontend.expressions import ExpressionTranslator
from runtime.language.frontend.values import (
    NONE,
    ReducerArgument,
    Static,
    Stored,
    Value,
    describe,
    is_array,
    is_list,
)
from runtime.language.frontend.variables import RESULT
from runtime.language.types import Refusal


class StatementTranslator(ExpressionTranslator):
    @abstractmethod
    def loop(self, node: ast.For | ast.While) -> None: ...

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
            case ast.Assert():
                self._assert(node)
            case ast.While(orelse=[]) | ast.For(orelse=[]):
                self.loop(node)
            case ast.While() | ast.For():
                raise Refusal("a loop's else is not part of the kernel language: set a flag")
            case ast.Break() | ast.Continue():
                self.jump(type(node).__name__.lower())
            case ast.Return():
                result = self.value(node.value) if node.value else NONE
                self.bind(RESULT, result, once=self.frame.source.returns == 1)
                self.jump(RESULT)
            case _:
                raise advice.unsupported(node)

    def _if(self, node: ast.If) -> None:
        frame, condition = self.frame, self.condition(node.test)
        if isinstance(condition, tree.Constant):
            self.block += self.translate_block(node.body if condition.value else node.orelse)
            return
        before, body = frame.reaching, self.translate_block(node.body)
        taken, frame.reaching = frame.reaching, before
        self.emit(tree.If(condition, body, self.translate_block(node.orelse)))
        frame.reaching = join(taken, frame.reaching)

    def _assert(self, node: ast.Assert) -> None:
        if sys.flags.optimize:  # Python has left it out
            return
        message = ast.unparse(node.test)
        if isinstance(node.msg, ast.Constant | ast.Name | ast.Attribute):
            given = self.collect(partial(self.value, node.msg))[1]
            message = str(given.value) if isinstance(given, Static) else ast.unparse(node.msg)
        elif node.msg:  # the values in an f-string do not leave the device
            message = ast.unparse(node.msg)
        problem = f"failed an assertion: {message}"
        self.require([checks.Requirement(self.condition(node.test), AssertionError, problem)])

    def _assign_all(self, targets: list[ast.expr], value: Value) -> None:
        value = self.loaded(value)
        if len(targets) > 1 or isinstance(value, tuple):
            value = self.hold(value, shared=len(targets) > 1)
        for target in targets:
            self.assign(target, value)

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(id=name):
                if isinstance(value, tree.Memory) and value.space == value.name == "local":
                    value = replace(value, name=name)
                once = self.frame.source.assignments[name] == 1 and name not in self.frame.names
                self.bind(name, value, once=once)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                for each, part in zip(targets, self._parts(value, targets), strict=True):
                    self.assign(each, part)
            case ast.Subscript():
                value = self.loaded(self.released(value))
                place = self._place(target)
                if views.shape(self, place):
                    copies.assign(self, place, value)
                else:
                    views.store(self, place, (), self.number(value), must_fit=True)
            case _:
                raise advice.unsupported(target)

    def _parts(self, value: Value, targets: list[ast.expr]) -> tuple[Value, ...]:
        for each in targets:
            if isinstance(each, ast.Starred):
                raise advice.unsupported(each)
        if isinstance(value, tree.Index):
            raise Refusal("over one dimension the index is an int, not a tuple to unpack")
        if not isinstance(value, tuple) and is_array(value := self.released(value)):
            value = self.hold(unpacked(self, value))
        if not isinstance(value, tuple) or len(value) != len(targets):
            raise Refusal(f"{describe(value)} cannot be unpacked into {len(targets)} names")
        return value

    def _place(self, target: ast.Subscript) -> Stored:
        """The elements that a subscript is assigned to."""
        array = self.value(target.value)
        if not isinstance(array, Stored):
            raise Refusal(
                f"the elements of {describe(array)} cannot be assigned: "
                "make a private array with np.array(...), and give it a name"
            )
        key = self.key(target.slice)
        place = views.subscript(self, self.list_for(array, key) if is_list(array) else array, key)
        if is_list(array) and views.shape(self, place):
            raise Refusal("a list is assigned one number at a time: use an array, or a loop")
        return place

    def _update(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Subscript):
            place = self._place(target)
            if views.shape(self, place):
                self._update_array(place, node)
                return
            old = views.load(self, place)
            new = self.number(self.operate(node.op, old, self.scalar(node.value)))
            wraps = new.type.integral and old.type.integral  # like the element's own type
            views.store(self, place, (), new, must_fit=not wraps)
            return
        held = self.value(target)
        if not isinstance(target, ast.Name):
            raise advice.unsupported(target)
        if isinstance(held, Stored) and is_array(held):
            self._update_array(held, node)
            return
        name = target.id
        if isinstance(held, ReducerArgument):
            raise Refusal(f"a reducer takes values by {name}.combine(value)")
        if self.from_buffer(name):
            raise Refusal(
                f"{name!r} is a 0-d buffer, which this would not write: pass Sum({name}) and call "
                f"{name}.combine(value), or assign to {name}[()] from one item"
            )
        self.assign(target, self.operate(node.op, held, self.loaded(self.value(node.value))))

    def _update_array(self, array: Stored, node: ast.AugAssign) -> None:
        vectors.refuse_lists(array, value := self.value(node.value))
        if isinstance(node.op, ast.MatMult):
            copies.assign(self, array, vectors.product(self, array, value))
        else:
            operand = copies.vector(self, value) if isinstance(value, tuple) else value
            copies.assign(self, array, operand, self.operator(node.op))
