"""Translates a Python function, for one set of argument types, into a typed tree."""

from __future__ import annotations

import ast
import inspect
import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import NamedTuple

from runtime.errors import KernelError, KernelWarning
from runtime.language import random, tree
from runtime.language.analysis.divergence import Divergence, check_group
from runtime.language.frontend import calls
from runtime.language.frontend.definitions import Exit, Findings, join
from runtime.language.frontend.expressions import ExpressionTranslator, from_python, unsupported
from runtime.language.frontend.outside import OutsideValues
from runtime.language.frontend.source import Source, signature
from runtime.language.frontend.tree_builder import (
    NONE,
    RESULT,
    Frame,
    ReducerArgument,
    Static,
    Value,
    WorkGroup,
    describe,
)
from runtime.language.operations import as_index, cast, constant, negation
from runtime.language.types import INT, Refusal, same_kind
from runtime.limits import MAX_KERNEL_NESTING, MAX_LOCAL_BYTES

_REDUCER_BYTES = 32 * 16 + 16  # one state for each warp of the largest block, and padding


class Translation(NamedTuple):
    kernel: tree.Tree
    outside: OutsideValues


class Translator:
    """Translates one kernel, for any argument types."""

    def __init__(self, function: FunctionType, fastmath: bool) -> None:
        self.function, self.fastmath = function, fastmath
        self._sources = {id(function.__code__): (function.__code__, Source(function))}

    def source_of(self, function: FunctionType) -> Source:
        """Each function's file is read once, so editing it later does no harm."""
        code = function.__code__
        if id(code) not in self._sources:
            self._sources[id(code)] = code, Source(function)
        return self._sources[id(code)][1]

    def check_arity(self, count: int) -> None:
        parameters = signature(self.function)
        try:
            parameters.bind(*range(count + 1))
        except TypeError as error:
            raise TypeError(
                f"kernel {self.function.__name__}{parameters} was given an extent and "
                f"{count} argument(s): {error}"
            ) from None

    def translate(
        self, rank: int, group_size: int | None, arguments: Sequence[Value]
    ) -> Translation:
        known, outside = Findings(), OutsideValues()
        while True:
            attempt = _StatementTranslator(self, known, outside, group_size is not None)
            try:
                kernel = attempt.kernel(rank, group_size, arguments)
                if attempt.found != known:
                    known = attempt.found
                    continue
                if group_size:
                    check_group(kernel.body)
            except Divergence as error:
                source, line = attempt.places[id(error.statement)]
                raise self._error(error, [source.quote(line)]) from None
            except (Refusal, RecursionError) as error:
                quotes = [frame.source.quote(frame.line) for frame in attempt.frames]
                raise self._error(error, quotes) from None
            for (file, line), message in attempt.warnings.items():
                warnings.warn_explicit(
                    f"kernel {kernel.name}: {message}", KernelWarning, file, line
                )
            return Translation(kernel, outside)

    def _error(self, cause: Exception, quotes: list[str]) -> KernelError:
        if isinstance(cause, RecursionError):
            cause = Refusal(f"it exceeds the nesting limit of {MAX_KERNEL_NESTING} levels")
        return KernelError("\n".join([f"kernel {self.function.__name__}: {cause}", *quotes]))


class _StatementTranslator(ExpressionTranslator):
    def __init__(
        self, translator: Translator, known: Findings, outside: OutsideValues, grouped: bool
    ) -> None:
        super().__init__(known, outside, grouped)
        self._translator = translator
        self._leaves = map(tree.Leave, itertools.count(1))

    def kernel(self, rank: int, group_size: int | None, arguments: Sequence[Value]) -> tree.Tree:
        function = self._translator.function
        source = self._translator.source_of(function)
        index: Value = tree.Index(0) if rank == 1 else tuple(map(tree.Index, range(rank)))
        self.frames.append(Frame(function, source, (), source.node.lineno))
        first = WorkGroup(group_size) if group_size else index
        if self._inline(function, "kernel", (first, *arguments), {}) != NONE:
            raise Refusal("a kernel returns nothing: write to a buffer or combine into a reducer")
        reductions = tuple(
            self._reduction(each) for each in arguments if isinstance(each, ReducerArgument)
        )
        local = sum(-(-(each.local or 0) * each.type.size // 16) * 16 for each in self.locals)
        if local + len(reductions) * _REDUCER_BYTES > MAX_LOCAL_BYTES and local:
            raise Refusal(f"it exceeds the local memory limit of {MAX_LOCAL_BYTES:,} bytes")
        fastmath, body = self._translator.fastmath, tuple(self.block)
        return tree.Tree(
            source.name, rank, group_size, fastmath, body, reductions, tuple(self.checks)
        )

    def _reduction(self, reducer: ReducerArgument) -> tree.Reduction:
        rule, type = reducer.rule, calls.operand_type(self, reducer)
        if isinstance(rule, str):
            return tree.Reduction(reducer.position, rule, type, reducer.result)
        pair = self.temporary(type, "left"), self.temporary(type, "right")
        name = rule[0].__name__
        body, result = self.collect(
            lambda: self.number(self._inline(rule[0], reducer.position, pair, {}))
        )
        if not same_kind(result.type, type):
            raise Refusal(f"the reducer {name} returns a {result.type}, which {type} cannot hold")
        if tree.accesses(body):
            raise Refusal(f"the reducer {name} can index a tuple only with constants")
        result, identity = cast(result, type), cast(constant(rule[1]), type)
        if not isinstance(identity, tree.Constant):
            raise Refusal(f"the identity of {name} is not a value of {type}")
        return tree.Reduction(
            reducer.position, tree.CustomRule(*pair, result, identity, body), type, type
        )

    def call(self, node: ast.Call) -> Value:
        callee, values = self.value(node.func), self.values(node.args)
        keywords = {each.arg or "**": self.value(each.value) for each in node.keywords}
        if handler := calls.handler(callee):
            calls.arguments_for(handler, describe(callee), self, *values, **keywords)
            return handler(self, *values, **keywords)
        function = callee.value if isinstance(callee, Static) else None
        function = getattr(function, "__kernel_function__", function)
        if not isinstance(function, FunctionType) or str(function.__module__).startswith("numpy"):
            raise Refusal(f"a kernel cannot call {describe(callee)}")
        return self._inline(function, id(node), values, keywords)

    def _inline(
        self,
        function: FunctionType,
        call_site: object,
        values: Sequence[Value],
        named: dict[str, Value],
    ) -> Value:
        if any(frame.function is function and frame.path for frame in self.frames):
            raise Refusal(f"{function.__name__} calls itself, and the recursion limit is 0: loop")
        try:
            source = self._translator.source_of(function)
        except KernelError as error:
            raise Refusal(str(error)) from None
        self.outside.attribute(function, "__code__")  # a notebook's autoreload replaces it
        given = calls.arguments_for(function, source.name, *values, **named)
        frame = Frame(function, source, (*self.frame.path, call_site), source.node.lineno)
        end = next(self._leaves)
        frame.exits[RESULT] = Exit(end)
        callers, fastmath = self.frames, self.fastmath
        # The outermost frame has no path. It stands for the launch, and errors do not show it.
        self.frames = [*(each for each in callers if each.path), frame]
        self.fastmath = self._translator.fastmath and function.__module__ != random.__name__
        for name, parameter in given.signature.parameters.items():
            if parameter.kind == inspect.Parameter.VAR_KEYWORD:
                raise Refusal(f"**{name} is not part of the kernel language")
            if name in given.arguments:
                value = given.arguments[name]
            else:
                rest = parameter.kind == inspect.Parameter.VAR_POSITIONAL
                value = () if rest else from_python(parameter.default)
            self.bind(name, value, once=not source.assignments[name])
        body = self._block(source.body)
        falls_through, frame.reaching = frame.reaching, frame.exits[RESULT].reaching
        result = self.read(RESULT) if RESULT in frame.names else NONE
        if result != NONE and falls_through:
            raise Refusal(f"{source.name} can reach its end without returning a value")
        self.block += tree.labelled(end.label, body)
        self.frames, self.fastmath = callers, fastmath
        return result

    def _block(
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
                self.emit(tree.While(self._loop_body(node, lambda: self._test(node.test))))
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
            self.block += self._block(node.body if condition.value else node.orelse)
            return
        before, body = frame.reaching, self._block(node.body)
        taken, frame.reaching = frame.reaching, before
        self.emit(tree.If(condition, body, self._block(node.orelse)))
        frame.reaching = join(taken, frame.reaching)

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
        body = self._block(node.body, first)
        frame.exits, frame.reaching = outer, join(frame.reaching, onward.reaching)
        return body

    def _loop_body(self, node: ast.For | ast.While, first: Callable[[], None]) -> tree.Block:
        frame, end = self.frame, Exit(tree.BREAK)
        loop, carried = (frame.path, id(node)), self.found.carried
        frame.reaching = head = join(frame.reaching, carried.get(loop, {}))
        body = self._iteration(node, first, end, Exit(tree.CONTINUE))
        back = frame.reaching
        new = {local: rest for local in back if (rest := back[local] - head.get(local, set()))}
        if new:
            carried[loop] = join(carried.get(loop, {}), new)
        frame.reaching = join(end.reaching, *((head, back) if isinstance(node, ast.For) else ()))
        return body

    def _unroll(self, node: ast.For, values: tuple[Value, ...]) -> None:
        frame, leave = self.frame, next(self._leaves)
        end = Exit(leave)

        def iterations() -> None:
            for value in values:
                onward, first = next(self._leaves), partial(self._assign, node.target, value)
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
                self.access("store", memory, self.indices(memory, self.value(target.slice)), number)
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
            self.access(
                "store", memory, indices, self.operate(node.op, old, self.scalar(node.value))
            )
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
        counter, over = self.temporary(INT, "k"), node.iter
        if not isinstance(over, ast.Call) or self.value(over.func) != Static(range):
            values = NONE if isinstance(over, ast.Call) else self.value(over)
            if isinstance(values, tuple):
                self._unroll(node, tuple(map(self.all_saved, values)))
                return
            if not isinstance(values, WorkGroup):
                raise Refusal("a kernel's for loop runs over a range, a tuple or a work group")
            item = tree.Apply("active_item", (counter,), INT)
            self.emit(
                tree.ForItems(
                    counter, self._loop_body(node, lambda: self._assign(node.target, item))
                )
            )
            return
        bounds = [as_index(self.number(each)) for each in self.values(over.args)]
        if over.keywords or not 1 <= len(bounds) <= 3:
            raise Refusal("range takes one to three integers")
        bounds = [constant(0), *bounds] if len(bounds) == 1 else bounds
        bounds = [*bounds, constant(1)][:3]
        if bounds[2] == constant(0):
            raise Refusal("the step of a range cannot be zero")
        items = bounds == [constant(0), tree.Apply("active_count", (), INT), constant(1)]
        start, stop, step = bounds if items else map(self.saved, bounds)
        body = self._loop_body(node, lambda: self._assign(node.target, counter))
        self.emit(
            tree.ForItems(counter, body) if items else tree.For(counter, start, stop, step, body)
        )
