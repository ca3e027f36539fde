"""Translates a Python function, for one set of argument types, into a typed tree."""

from __future__ import annotations

import ast
import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType

from runtime.errors import KernelError, KernelWarning
from runtime.language import random
from runtime.language.analysis.divergence import Divergence, check_group
from runtime.language.frontend import calls
from runtime.language.frontend.context import (
    NONE,
    RESULT,
    Accumulator,
    Frame,
    Group,
    Static,
    Value,
    describe,
)
from runtime.language.frontend.definitions import Exit, Findings, join
from runtime.language.frontend.expressions import Expressions, from_python, unsupported
from runtime.language.frontend.source import Source
from runtime.language.operations import as_index, cast, constant, negation
from runtime.language.tree import (
    BREAK,
    CONTINUE,
    Access,
    Apply,
    Block,
    Constant,
    Fold,
    For,
    If,
    Index,
    Items,
    Jump,
    Leave,
    Loop,
    Memory,
    Operator,
    Scope,
    Tree,
    statements,
)
from runtime.language.types import INT, Refusal, same_kind
from runtime.limits import MAX_KERNEL_NESTING, MAX_LOCAL_BYTES

_REDUCER_BYTES = 32 * 16 + 16  # one state for each warp of the largest block, and padding


class Translator:
    """Specialises one kernel. Its helpers and constants stay as they were when first used."""

    def __init__(self, function: FunctionType, fastmath: bool) -> None:
        self.source = Source(function)
        self.fastmath = fastmath
        self._sources = {function: self.source}

    def source_of(self, function: FunctionType) -> Source:
        if function not in self._sources:
            self._sources[function] = Source(function)
        return self._sources[function]

    def check_arity(self, count: int) -> None:
        signature = inspect.signature(self.source.function, follow_wrapped=False)
        try:
            signature.bind(*range(count + 1))
        except TypeError as error:
            raise TypeError(
                f"kernel {self.source.name}{signature} was given an extent and "
                f"{count} argument(s): {error}"
            ) from None

    def translate(self, rank: int, group_size: int | None, arguments: Sequence[Value]) -> Tree:
        known = Findings()
        while True:
            attempt = _Pass(self, known, grouped=group_size is not None)
            try:
                tree = attempt.kernel(rank, group_size, arguments)
                if attempt.found != known:
                    known = attempt.found
                    continue
                if group_size:
                    check_group(tree.body)
            except Divergence as error:
                source, line = attempt.places[id(error.statement)]
                raise self._error(error, [source.quote(line)]) from None
            except (Refusal, RecursionError) as error:
                quotes = [frame.source.quote(frame.line) for frame in attempt.frames]
                raise self._error(error, quotes) from None
            for (file, line), message in attempt.warnings.items():
                warnings.warn_explicit(f"kernel {tree.name}: {message}", KernelWarning, file, line)
            return tree

    def _error(self, cause: Exception, quotes: list[str]) -> KernelError:
        if isinstance(cause, RecursionError):
            cause = Refusal(f"it exceeds the nesting limit of {MAX_KERNEL_NESTING} levels")
        return KernelError("\n".join([f"kernel {self.source.name}: {cause}", *quotes]))


def _falls_through(block: Sequence[object]) -> bool:
    match block[-1] if block else None:
        case Leave() | Jump():
            return False
        case If(body=body, otherwise=otherwise):
            return _falls_through(body) or _falls_through(otherwise)
        case Loop(body=body):
            return _breaks(body)
    return True


def _breaks(block: Block) -> bool:
    return any(
        each == BREAK or (isinstance(each, If) and _breaks(each.body + each.otherwise))
        for each in block
    )


class _Pass(Expressions):
    def __init__(self, translator: Translator, known: Findings, grouped: bool) -> None:
        super().__init__(known, grouped)
        self._translator = translator
        self._labels = 0

    def kernel(self, rank: int, group_size: int | None, arguments: Sequence[Value]) -> Tree:
        source = self._translator.source
        index: Value = Index(0) if rank == 1 else tuple(map(Index, range(rank)))
        self.frames.append(Frame(source, (), source.node.lineno))
        first = Group(group_size) if group_size else index
        if self._inline(source.function, "kernel", (first, *arguments), {}) != NONE:
            raise Refusal("a kernel returns nothing: write to a buffer or combine into a reducer")
        folds = tuple(self._fold(each) for each in arguments if isinstance(each, Accumulator))
        local = sum(-(-(each.local or 0) * each.type.size // 16) * 16 for each in self.locals)
        if local + len(folds) * _REDUCER_BYTES > MAX_LOCAL_BYTES and local:
            raise Refusal(f"it exceeds the local memory limit of {MAX_LOCAL_BYTES:,} bytes")
        fastmath, body = self._translator.fastmath, tuple(self.block)
        return Tree(source.name, rank, group_size, fastmath, body, folds, tuple(self.sites))

    def _fold(self, reducer: Accumulator) -> Fold:
        rule, type = reducer.rule, calls.operand_type(self, reducer)
        if isinstance(rule, str):
            return Fold(reducer.position, rule, type, reducer.target)
        pair = self.temporary(type, "left"), self.temporary(type, "right")
        name = rule[0].__name__
        body, result = self.collect(
            lambda: self.number(self._inline(rule[0], reducer.position, pair, {}))
        )
        if not same_kind(result.type, type):
            raise Refusal(f"the reducer {name} returns a {result.type}, which {type} cannot hold")
        if any(isinstance(each, Access) for each in statements(body)):
            raise Refusal(f"the reducer {name} can index a tuple only with constants")
        result, identity = cast(result, type), cast(constant(rule[1]), type)
        if not isinstance(identity, Constant):
            raise Refusal(f"the identity of {name} is not a value of {type}")
        return Fold(reducer.position, Operator(*pair, result, identity, body), type, type)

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
        self, function: FunctionType, site: object, values: Sequence[Value], named: dict[str, Value]
    ) -> Value:
        if any(frame.source.function is function and frame.path for frame in self.frames):
            raise Refusal(f"{function.__name__} calls itself, and the recursion limit is 0: loop")
        try:
            source = self._translator.source_of(function)
        except KernelError as error:
            raise Refusal(str(error)) from None
        given = calls.arguments_for(function, source.name, *values, **named)
        frame = Frame(source, (*self.frame.path, site), source.node.lineno)
        end = self._leave()
        frame.exits[RESULT] = Exit(end)
        callers, contracts = self.frames, self.contracts
        # The frame that stands in for the launch is left out of errors.
        self.frames = [*(each for each in callers if each.path), frame]
        self.contracts = self._translator.fastmath and function.__module__ != random.__name__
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
        frame.reaching = frame.exits[RESULT].reaching
        result = self.read(RESULT) if RESULT in frame.names else NONE
        if result != NONE and _falls_through(body):
            raise Refusal(f"{source.name} can reach its end without returning a value")
        self._scope(end, body)
        self.frames, self.contracts = callers, contracts
        return result

    def _leave(self) -> Leave:
        self._labels += 1
        return Leave(self._labels)

    def _scope(self, end: Leave, body: Block) -> None:
        body = body[:-1] if body[-1:] == (end,) else body
        if end in statements(body):
            self.emit(Scope(end.label, body))
        else:
            self.block += body

    def _block(self, nodes: Sequence[ast.stmt], first: Callable[[], None] | None = None) -> Block:
        def make() -> None:
            if first:
                first()
            for node in nodes:
                with self.visiting(node.lineno):
                    self._statement(node)
                if not _falls_through(self.block):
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
                self.emit(Loop(self._repeated(node, lambda: self._test(node.test))))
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
        if isinstance(condition, Constant):
            self.block += self._block(node.body if condition.value else node.orelse)
            return
        before, body = frame.reaching, self._block(node.body)
        taken, frame.reaching = frame.reaching, before
        self.emit(If(condition, body, self._block(node.orelse)))
        frame.reaching = join(taken, frame.reaching)

    def _test(self, node: ast.expr) -> None:
        ends = negation(self.condition(node))
        if not isinstance(ends, Constant) or ends.value:
            reaching = self.frame.reaching
            self.emit(If(ends, self.collect(lambda: self.jump("break"))[0], ()))
            self.frame.reaching = reaching

    def _trip(
        self, node: ast.For | ast.While, first: Callable[[], None], end: Exit, onward: Exit
    ) -> Block:
        """One pass through a loop's body."""
        frame, outer = self.frame, self.frame.exits
        frame.exits = outer | {"break": end, "continue": onward}
        body = self._block(node.body, first)
        frame.exits, frame.reaching = outer, join(frame.reaching, onward.reaching)
        return body

    def _repeated(self, node: ast.For | ast.While, first: Callable[[], None]) -> Block:
        frame, end = self.frame, Exit(BREAK)
        loop, carried = (frame.path, id(node)), self.found.carried
        frame.reaching = head = join(frame.reaching, carried.get(loop, {}))
        body = self._trip(node, first, end, Exit(CONTINUE))
        back = frame.reaching
        new = {local: rest for local in back if (rest := back[local] - head.get(local, set()))}
        if new:
            carried[loop] = join(carried.get(loop, {}), new)
        frame.reaching = join(end.reaching, *((head, back) if isinstance(node, ast.For) else ()))
        return body

    def _unroll(self, node: ast.For, values: tuple[Value, ...]) -> None:
        frame, leave = self.frame, self._leave()
        end = Exit(leave)

        def trips() -> None:
            for value in values:
                onward, first = self._leave(), partial(self._assign, node.target, value)
                self._scope(onward, self._trip(node, first, end, Exit(onward)))
                if not _falls_through(self.block):
                    break

        outer, frame.unrolling = frame.unrolling, True
        self._scope(leave, self.collect(trips)[0])
        frame.unrolling, frame.reaching = outer, join(frame.reaching, end.reaching)

    def _assign_all(self, targets: list[ast.expr], value: Value) -> None:
        if isinstance(value, Memory) and not value.ndim:
            value = self.number(value)
        if len(targets) > 1 or isinstance(value, tuple):
            value = self.settled(value)
        for target in targets:
            self._assign(target, value)

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(id=name):
                if isinstance(value, Memory) and value.local and value.name == "local":
                    value = Memory(name, value.position, value.type, 1, value.local)
                once = self.frame.source.assignments[name] == 1 and name not in self.frame.names
                self.bind(name, value, once=once)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                if isinstance(value, Index):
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

    def _memory(self, node: ast.expr) -> Memory:
        memory = self.value(node)
        if not isinstance(memory, Memory):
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
        if isinstance(target, ast.Name) and isinstance(self.value(target), Accumulator):
            raise Refusal(f"a reducer takes values by {target.id}.combine(value)")
        if isinstance(target, ast.Name) and self.borrowed(name := target.id):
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
                self._unroll(node, tuple(map(self.settled, values)))
                return
            if not isinstance(values, Group):
                raise Refusal("a kernel's for loop runs over a range, a tuple or a work group")
            item = Apply("active_item", (counter,), INT)
            self.emit(Items(counter, self._repeated(node, lambda: self._assign(node.target, item))))
            return
        bounds = [as_index(self.number(each)) for each in self.values(over.args)]
        if over.keywords or not 1 <= len(bounds) <= 3:
            raise Refusal("range takes one to three integers")
        bounds = [constant(0), *bounds] if len(bounds) == 1 else bounds
        bounds = [*bounds, constant(1)][:3]
        if bounds[2] == constant(0):
            raise Refusal("the step of a range cannot be zero")
        items = bounds == [constant(0), Apply("active_count", (), INT), constant(1)]
        start, stop, step = bounds if items else map(self.held, bounds)
        body = self._repeated(node, lambda: self._assign(node.target, counter))
        self.emit(Items(counter, body) if items else For(counter, start, stop, step, body))
