"""Translates Python expressions."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from runtime.language import operations
from runtime.language.frontend import checks
from runtime.language.frontend.tree_builder import (
    Method,
    ReducerArgument,
    Static,
    TreeBuilder,
    Value,
    Values,
    WorkGroup,
    describe,
)
from runtime.language.intervals import hull, interval
from runtime.language.operations import FALSE, TRUE, apply_operator, as_index, constant, truth
from runtime.language.tree import Apply, Assign, Constant, Expression, If, Memory, Scalar
from runtime.language.types import BOOL, INT, Refusal, type_of_number
from runtime.limits import MAX_KERNEL_OPERATIONS
from runtime.model.buffer import Buffer

_SYMBOLS = {each.syntax: name for name, each in operations.OPERATORS.items()}


def unsupported(node: ast.AST) -> Refusal:
    return Refusal(f"Python's {type(node).__name__} is not part of the kernel language")


def _check_length(values: tuple[object, ...]) -> None:
    """Refuse a tuple with too many elements, counting those of the tuples inside it."""
    pending, left = [values], MAX_KERNEL_OPERATIONS
    while pending:
        if (left := left - len(last := pending.pop())) < 0:
            raise Refusal(
                f"a tuple exceeds the size limit of {MAX_KERNEL_OPERATIONS:,} elements: "
                "pass a long table as a buffer"
            )
        pending += [each for each in last if isinstance(each, tuple)]


def from_python(thing: object) -> Value:
    if type_of_number(thing) or isinstance(thing, complex):
        return constant(thing)
    if isinstance(thing, tuple):
        _check_length(thing)
        return tuple(map(from_python, thing))
    if isinstance(thing, Buffer | np.ndarray | list | dict | set):
        raise Refusal(
            f"a kernel cannot use a {type(thing).__name__} from outside: "
            "pass a buffer as an argument"
        )
    return Static(thing)


class ExpressionTranslator(TreeBuilder, ABC):
    fastmath = False
    """Whether `a * b + c` may become a fused multiply-add."""

    @abstractmethod
    def call(self, node: ast.Call) -> Value: ...

    def value(self, node: ast.expr) -> Value:
        with self.visiting(node.lineno):
            value = self._value(node)
            return self.shallow(value) if isinstance(value, Apply) else value

    def scalar(self, node: ast.expr) -> Expression:
        return self.number(self.value(node))

    def values(self, nodes: Sequence[ast.expr]) -> Values:
        values: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self.sequence(self.value(node.value))
            else:
                values.append(self.value(node))
        _check_length(result := tuple(values))
        return result

    def sequence(self, value: Value) -> Values:
        if not isinstance(value, tuple):
            raise Refusal(f"expected a tuple, not {describe(value)}")
        return value

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return from_python(node.value)
            case ast.Name(id=name):
                if name in self.frame.names:
                    return self.read(name)
                if name in self.frame.source.locals:
                    raise Refusal(f"{name!r} is read before it is assigned")
                return from_python(self.outside.name(self.frame.function, name))
            case ast.Tuple():
                return self.values(node.elts)
            case ast.Attribute():
                return self._attribute(self.value(node.value), node.attr)
            case ast.Subscript():
                return self._subscript(self.value(node.value), node)
            case ast.BinOp():
                return self._chain(node)
            case ast.UnaryOp(op=ast.Not()):
                return operations.negation(self.condition(node.operand))
            case ast.UnaryOp():
                return self.operate(node.op, self.scalar(node.operand))
            case ast.Compare():
                return self._compare(self.value(node.left), node.ops, node.comparators)
            case ast.BoolOp():
                return self._boolean(node, self.scalar)
            case ast.IfExp():
                arms = [partial(self.value, arm) for arm in (node.body, node.orelse)]
                return self.choose(self.condition(node.test), *arms)
            case ast.Call():
                return self.call(node)
        raise unsupported(node)

    def condition(self, node: ast.expr) -> Expression:
        if not isinstance(node, ast.BoolOp):
            return truth(self.scalar(node))
        with self.visiting(node.lineno):
            return self._boolean(node, self.condition)

    def operate(self, symbol: ast.AST, *operands: Expression) -> Expression:
        if type(symbol) not in _SYMBOLS:
            raise unsupported(symbol)
        result = self.apply(_SYMBOLS[type(symbol)], *operands)
        return self.shallow(operations.contracted(result) if self.fastmath else result)

    def apply(self, name: str, *operands: Expression) -> Expression:
        """A Python operator, with the checks that it needs."""
        result = apply_operator(name, *operands)
        if name in operations.COMPARISONS:
            self.compared.update(each for each in operands if isinstance(each, Scalar))
        self.check_operands(name, operands, result)
        return result

    def check_operands(self, name: str, operands: Sequence[Expression], result: Expression) -> None:
        for each in operands:
            if each.type.weak:
                self.require_fit(each, result.type)
        self.require(checks.of_operation(name, operands, result.type))

    def _chain(self, node: ast.BinOp) -> Expression:
        """Translate `a + b + c + ...` in a loop, so that it does not count as nesting."""
        links = [node]
        while isinstance(links[-1].left, ast.BinOp):
            links.append(links[-1].left)
        result = self.scalar(links[-1].left)
        for link in reversed(links):
            result = self.operate(link.op, result, self.scalar(link.right))
        return result

    def _compare(self, left: Value, symbols: list[ast.cmpop], nodes: list[ast.expr]) -> Expression:
        right = self.value(nodes[0])
        if isinstance(symbols[0], ast.Is | ast.IsNot) and Static(None) in (left, right):
            result: Expression = constant((left == right) == isinstance(symbols[0], ast.Is))
        elif isinstance(symbols[0], ast.In | ast.NotIn):
            result = self._contains(self.sequence(right), self.saved(self.number(left)))
            result = result if isinstance(symbols[0], ast.In) else operations.negation(result)
        else:
            result = self.operate(symbols[0], self.number(left), right := self.number(right))
        if len(nodes) == 1:
            return result
        rest = partial(self._compare, right, symbols[1:], nodes[1:])
        with self.visiting(nodes[0].lineno):
            return self.number(self.choose(result, rest, lambda: Constant(False, result.type)))

    def _contains(self, values: Values, wanted: Expression) -> Expression:
        self.count(3 * len(values))  # a constant, an `==` and an `or` for each
        matches = [truth(self.operate(ast.Eq(), wanted, self.number(each))) for each in values]
        return reduce(partial(self.operate, ast.BitOr()), matches or [FALSE])

    def _boolean(self, node: ast.BoolOp, operand: Callable[[ast.expr], Expression]) -> Expression:
        conjunction = isinstance(node.op, ast.And)
        result = operand(node.values[0])
        for each in node.values[1:]:
            kept: Expression
            if result.type.kind == "b":
                kept = operations.cast(FALSE if conjunction else TRUE, result.type)
            else:
                kept = result = self.saved(result)
            arms: list[Callable[[], Value]] = [partial(operand, each), partial(self.number, kept)]
            chosen = self.choose(result, *(arms if conjunction else arms[::-1]))
            result = self.shallow(self.number(chosen))
        return result

    def choose(self, condition: Expression, *arms: Callable[[], Value]) -> Value:
        """`first() if condition else second()`. Only the chosen arm has its effects."""
        condition = truth(condition)
        if isinstance(condition, Constant):
            return arms[not condition.value]()

        def read(value: Value) -> Value:
            return tuple(map(read, value)) if isinstance(value, tuple) else self.number(value)

        before, first = self.collect(lambda: read(arms[0]()))
        otherwise, second = self.collect(lambda: read(arms[1]()))
        blocks = [list(before), list(otherwise)]

        def merge(first: Value, second: Value) -> Value:
            if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
                return tuple(map(merge, first, second))
            pair = self.number(first), self.number(second)
            type = operations.common([(each.type, interval(each)) for each in pair])
            values = []
            for block, each in zip(blocks, pair, strict=True):
                added, value = self.collect(partial(self.merged, each, type))
                block += added
                values.append(value)
            if not any(blocks):
                return operations.select(condition, *values)
            result = self.temporary(type)
            for block, value in zip(blocks, values, strict=True):
                block.append(Assign(result, value))
            return replace(result, interval=hull(*map(interval, values)))

        result = merge(first, second)
        if any(blocks):
            self.emit(If(condition, tuple(blocks[0]), tuple(blocks[1])))
        return result

    def _attribute(self, owner: Value, name: str) -> Value:
        match owner, name:
            case Memory(), "shape":
                return owner.shape
            case Memory(), "ndim":
                return constant(owner.ndim)
            case Scalar(), "ndim" if not owner.type.weak:
                return constant(0)
            case Memory(), "size":
                lengths = owner.shape or (constant(1),)
                return reduce(partial(apply_operator, "multiply"), lengths)
            case Memory(), "dtype" if not owner.type.copy_only:
                return Static(owner.type.dtype)
            case WorkGroup(), "size":
                return constant(owner.size)
            case WorkGroup(), "rank" | "rank_in_group" | "active_count":
                return Apply(name, (), INT)
            case WorkGroup(), "is_device":
                return Apply(name, (), BOOL)
            case WorkGroup() as group, "active_item" | "barrier" | "local":
                return Method(group, name)
            case ReducerArgument() as reducer, "combine":
                return Method(reducer, name)
            case Static(value=thing), _ if hasattr(thing, name):
                return from_python(self.outside.attribute(thing, name))
        raise Refusal(f"in a kernel, {describe(owner)} has no attribute {name!r}")

    def indices(self, memory: Memory, key: Value) -> tuple[Expression, ...]:
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) != memory.ndim:
            raise Refusal(
                f"{memory.name!r} has {memory.ndim} dimension(s), "
                f"so it takes that many indices, not {len(parts)}"
            )
        return tuple(as_index(self.number(part)) for part in parts)

    def store(self, memory: Memory, indices: tuple[Expression, ...], value: Expression) -> None:
        """As in NumPy, a NumPy scalar wraps into an unsigned element, and other values must fit."""
        type = memory.type
        wraps = value.type.widened or (type.kind == "u" and not value.type.weak)
        if not (type.integral and wraps):
            value = self.checked_cast(value, type)
        self.access("store", memory, indices, value)

    def integer(self, value: Value, role: str) -> int:
        if not isinstance(value, Constant) or not value.type.integral:
            raise Refusal(f"{role} must be a constant integer")
        return int(value.value)

    def _element(self, values: Values, place: Expression, first: int = 0) -> Value:
        """Select `values[place - first]` at run time, by binary search."""
        if len(values) == 1:
            return values[0]
        half = len(values) // 2
        with self.visiting(self.frame.line):
            low = self._element(values[:half], place, first)
            high = self._element(values[half:], place, first + half)
            below = apply_operator("less", place, constant(first + half))
            return self.all_saved(self.choose(below, lambda: low, lambda: high))

    def _subscript(self, owner: Value, node: ast.Subscript) -> Value:
        key = node.slice
        if isinstance(owner, Memory):
            return self.access("load", owner, self.indices(owner, self.value(key)))
        if not isinstance(owner, tuple):
            raise Refusal(f"only buffers and tuples can be indexed, not {describe(owner)}")
        role = "a bound of a slice"
        try:
            if not isinstance(key, ast.Slice):
                index = as_index(self.scalar(key))
                if isinstance(index, Constant) or not owner:
                    return owner[int(index.value) if isinstance(index, Constant) else 0]
                places = Memory(ast.unparse(node.value), -1, INT, 1, len(owner), identity=True)
                return self._element(owner, self.access("load", places, (index,)))
            start, stop, step = (
                self.integer(self.value(part), role) if part else None
                for part in (key.lower, key.upper, key.step)
            )
            return owner[start:stop:step]
        except (IndexError, ValueError) as error:
            raise Refusal(str(error)) from None
