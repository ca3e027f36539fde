"""Translates a Python function, for one set of argument types, into a typed tree."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from runtime.errors import KernelError
from runtime.language import random, tree
from runtime.language.frontend import advice, calls
from runtime.language.frontend.calls.parallel import operand_type
from runtime.language.frontend.definitions import Exit, Findings
from runtime.language.frontend.expressions import from_python
from runtime.language.frontend.loops import LoopTranslator
from runtime.language.frontend.outside import FixedLengths, OutsideValues, Restart
from runtime.language.frontend.source import Source, signature
from runtime.language.frontend.tree_builder import Frame
from runtime.language.frontend.values import (
    NONE,
    Method,
    ReducerArgument,
    Static,
    Value,
    Values,
    WorkGroup,
    describe,
    leaves,
    rebuilt,
)
from runtime.language.frontend.variables import RESULT
from runtime.language.operations import cast, constant
from runtime.language.types import Refusal, TooLarge, Type, same_kind
from runtime.limits import MAX_KERNEL_NESTING, MAX_LOCAL_BYTES
from runtime.model.storage import Shape

_REDUCER_BYTES = 32 * 16 + 16  # one state for each warp of the largest block, and padding


class _TooLargeError(KernelError, ValueError):
    pass


class Translation(NamedTuple):
    kernel: tree.Tree
    outside: OutsideValues
    has_lengths: Callable[[Sequence[Any]], bool] | None
    """If it is specialised on some lengths, whether a launch's arguments have those."""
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

    def translate(
        self,
        rank: int,
        group_size: int | None,
        arguments: Values,
        named: dict[str, Value],
        shapes: Sequence[Shape],
    ) -> Translation:
        """`shapes` are by position, of the buffers among the arguments."""
        known, outside, lengths = Findings(), OutsideValues(), FixedLengths(shapes)
        while True:
            attempt = _Attempt(self, known, outside, lengths, group_size is not None)
            try:
                kernel = attempt.kernel(rank, group_size, arguments, named)
                if attempt.found.decisions() != known.decisions():
                    raise Restart
                if attempt.found != known:
                    known = attempt.found
                    continue
                attempt.check_reducers(kernel)
            except Restart:
                known = attempt.found.decisions()
                continue
            except (Refusal, RecursionError) as error:
                quotes = [frame.source.quote(frame.line) for frame in attempt.frames]
                raise _error(self.function.__name__, error, quotes) from None
            rounded = [each for each in attempt.rounded if each[0] not in attempt.compared]
            return Translation(kernel, outside, lengths.matcher(), rounded, attempt.places)


def _error(name: str, cause: Exception, quotes: list[str]) -> KernelError:
    if isinstance(cause, RecursionError):
        cause = Refusal(f"it exceeds the nesting limit of {MAX_KERNEL_NESTING} levels")
    error = _TooLargeError if isinstance(cause, TooLarge) else KernelError
    return error("\n".join([f"kernel {name}: {cause}", *quotes]))


class _Attempt(LoopTranslator):
    """Adds what concerns whole functions: the kernel itself, its reducers, and calls."""

    def __init__(
        self,
        translator: Translator,
        known: Findings,
        outside: OutsideValues,
        lengths: FixedLengths,
        grouped: bool,
    ) -> None:
        super().__init__(known, outside, lengths, grouped)
        self._translator = translator

    def kernel(
        self, rank: int, group_size: int | None, arguments: Values, named: dict[str, Value]
    ) -> tree.Tree:
        function = self._translator.function
        source = self._translator.source_of(function)
        index: Value = tree.Index(0) if rank == 1 else tuple(map(tree.Index, range(rank)))
        self.frames.append(Frame(function, source, (), source.node.lineno))
        first = WorkGroup(group_size) if group_size else index
        if self._inline(function, "kernel", (first, *arguments), named) != NONE:
            raise Refusal("a kernel returns nothing: write to a buffer or combine into a reducer")
        given = leaves((*arguments, *named.values()))
        reductions = tuple(self._reduction(e) for e in given if isinstance(e, ReducerArgument))
        local = sum(-(-each.nbytes // 16) * 16 for each in self.locals)
        if local + len(reductions) * _REDUCER_BYTES > MAX_LOCAL_BYTES and local:
            raise Refusal(f"it exceeds the local memory limit of {MAX_LOCAL_BYTES:,} bytes")
        fastmath, body = self._translator.fastmath, tuple(self.block)
        return tree.Tree(
            source.name,
            rank,
            group_size,
            fastmath,
            body,
            reductions,
            tuple(self.checks),
            self.assumes_apart,
        )

    def _reduction(self, reducer: ReducerArgument) -> tree.Reduction:
        rule, type = reducer.rule, operand_type(self, reducer)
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
            raise Refusal(f"the reducer {name} can index a tuple or array only with constants")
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

    def invoke(self, callee: Value, site: object, values: Values, named: dict[str, Value]) -> Value:
        function: Any = callee
        if isinstance(callee, Method):
            function, values = callee.function, (callee.owner, *values)
        elif isinstance(callee, Static):
            function = calls.handler(callee.value) or callee
        if callable(function):
            calls.arguments_for(
                calls.handler_signature(function), describe(callee), self, *values, **named
            )
            return function(self, *values, **named)  # type: ignore[no-any-return]
        function = function.value if isinstance(function, Static) else None
        if (
            isinstance(function, type)
            and issubclass(function, tuple)
            and hasattr(function, "_make")
        ):
            return self._record(function, values, named)
        function = getattr(function, "__kernel_function__", function)
        if not isinstance(function, FunctionType) or str(function.__module__).startswith("numpy"):
            raise advice.cannot_call(callee)
        return self._inline(function, site, values, named)

    def _record(self, kind: Any, values: Values, named: dict[str, Value]) -> Value:
        """A new instance of a user's `NamedTuple`."""
        if "_make" not in vars(kind) and "__new__" in vars(kind):
            raise Refusal(f"{kind.__name__} has its own __new__: make it in a helper function")
        given = calls.arguments_for(
            signature(kind.__new__), kind.__name__, kind, *values, **named
        ).arguments
        parts = [
            given[name] if name in given else from_python(self.outside.default(kind.__new__, name))
            for name in kind._fields
        ]
        return rebuilt(tuple.__new__(kind), map(self.loaded, parts))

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
        given = calls.arguments_for(signature(function), source.name, *values, **named)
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
                raise Refusal(f"**{name} is not part of the kernel language: name each parameter")
            if name in given.arguments:
                value = given.arguments[name]
            else:
                rest = parameter.kind == inspect.Parameter.VAR_POSITIONAL
                value = () if rest else from_python(self.outside.default(function, name))
            self.bind(name, value, once=not source.assignments[name])
        body = self.translate_block(source.body)
        falls_through, frame.reaching = frame.reaching, frame.exits[RESULT].reaching
        result = self.returned(self.read(RESULT)) if RESULT in frame.names else NONE
        if result != NONE and falls_through:
            raise Refusal(f"{source.name} can reach its end without returning a value")
        self.block += tree.labelled(end.label, body)
        self.frames, self.fastmath = callers, fastmath
        return result
