"""Translates a Python function, for one set of argument types, into a typed tree."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import NamedTuple

from runtime.errors import KernelError
from runtime.language import random, tree
from runtime.language.frontend import calls
from runtime.language.frontend.definitions import Exit, Findings
from runtime.language.frontend.expressions import from_python
from runtime.language.frontend.outside import OutsideValues
from runtime.language.frontend.source import Source, signature
from runtime.language.frontend.statements import StatementTranslator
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
from runtime.language.operations import cast, constant
from runtime.language.types import Refusal, TooLarge, Type, same_kind
from runtime.limits import MAX_KERNEL_NESTING, MAX_LOCAL_BYTES

_REDUCER_BYTES = 32 * 16 + 16  # one state for each warp of the largest block, and padding


class _TooLargeError(KernelError, ValueError):
    pass


class Translation(NamedTuple):
    kernel: tree.Tree
    outside: OutsideValues
    rounded: list[tuple[tree.Scalar, Type]]
    """The scalar arguments that must not be too large for the float type beside each."""
    places: dict[int, tuple[Source, int]]

    def error(self, cause: Exception, *statements: tree.Statement) -> KernelError:
        """A refusal that shows the lines of these statements."""
        places = [self.places[id(each)] for each in statements if id(each) in self.places]
        quotes = dict.fromkeys(source.quote(line) for source, line in places)
        return _error(self.kernel.name, cause, list(quotes))


class Translator:
    """Translates one kernel, for any argument types."""

    def __init__(self, function: FunctionType, fastmath: bool) -> None:
        self.function, self.fastmath = function, fastmath
        self._sources: dict[CodeType, Source] = {}
        self.source_of(function)

    def source_of(self, function: FunctionType) -> Source:
        """Each function's file is read once, so editing it later does no harm."""
        if function.__code__ not in self._sources:
            self._sources[function.__code__] = Source(function)
        return self._sources[function.__code__]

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
            attempt = _Attempt(self, known, outside, group_size is not None)
            try:
                kernel = attempt.kernel(rank, group_size, arguments)
                if attempt.found != known:
                    known = attempt.found
                    continue
                attempt.check_reducers(kernel)
            except (Refusal, RecursionError) as error:
                quotes = [frame.source.quote(frame.line) for frame in attempt.frames]
                raise _error(self.function.__name__, error, quotes) from None
            rounded = [each for each in attempt.rounded if each[0] not in attempt.compared]
            return Translation(kernel, outside, rounded, attempt.places)


def _error(name: str, cause: Exception, quotes: list[str]) -> KernelError:
    if isinstance(cause, RecursionError):
        cause = Refusal(f"it exceeds the nesting limit of {MAX_KERNEL_NESTING} levels")
    error = _TooLargeError if isinstance(cause, TooLarge) else KernelError
    return error("\n".join([f"kernel {name}: {cause}", *quotes]))


class _Attempt(StatementTranslator):
    """Adds what concerns whole functions: the kernel itself, its reducers, and calls."""

    def __init__(
        self, translator: Translator, known: Findings, outside: OutsideValues, grouped: bool
    ) -> None:
        super().__init__(known, outside, grouped)
        self._translator = translator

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
        last, result = self.collect(lambda: self.saved(cast(result, type)))
        body, identity = body + last, cast(constant(rule[1]), type)
        if not isinstance(identity, tree.Constant):
            raise Refusal(f"the identity of {name} is not a value of {type}")
        return tree.Reduction(
            reducer.position, tree.CustomRule(*pair, result, identity, body), type, type
        )

    def check_reducers(self, kernel: tree.Tree) -> None:
        """A reducer's function runs after its items have ended, so it has no way to fail."""
        rules = [each.rule for each in kernel.reductions if isinstance(each.rule, tree.CustomRule)]
        for each in tree.statements(tuple(s for rule in rules for s in rule.body)):
            if isinstance(each, tree.Require):
                error, problem, _, _ = self.checks[each.check - 1]
                source, line = self.places[id(each)]
                raise Refusal(
                    f"a reducer cannot raise an error, and this line could raise "
                    f"{error.__name__}({problem!r})\n{source.quote(line)}"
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
        end = next(self.leaves)
        frame.exits[RESULT] = Exit(end)
        callers, fastmath = self.frames, self.fastmath
        # The outermost frame has no path. It stands for the launch, and errors do not show it.
        self.frames = [*(each for each in callers if each.path), frame]
        self.fastmath = self._translator.fastmath and function.__module__ != random.__name__
        for name in sorted(source.locals - given.signature.parameters.keys()):
            self.declare(name)
        for name, parameter in given.signature.parameters.items():
            if parameter.kind == inspect.Parameter.VAR_KEYWORD:
                raise Refusal(f"**{name} is not part of the kernel language")
            if name in given.arguments:
                value = given.arguments[name]
            else:
                rest = parameter.kind == inspect.Parameter.VAR_POSITIONAL
                value = () if rest else from_python(parameter.default)
                self.outside.attribute(function, "__defaults__")
            self.bind(name, value, once=not source.assignments[name])
        body = self.translate_block(source.body)
        falls_through, frame.reaching = frame.reaching, frame.exits[RESULT].reaching
        result = self.read(RESULT) if RESULT in frame.names else NONE
        if result != NONE and falls_through:
            raise Refusal(f"{source.name} can reach its end without returning a value")
        self.block += tree.labelled(end.label, body)
        self.frames, self.fastmath = callers, fastmath
        return result
