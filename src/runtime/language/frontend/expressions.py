"""Translates Python expressions."""

from __future__ import annotations

import ast
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from runtime.language import operations
from runtime.language.frontend import advice, calls
from runtime.language.frontend.arrays import copies, vectors, views
from runtime.language.frontend.calls.arrays import unpacked
from runtime.language.frontend.outside import check_length
from runtime.language.frontend.values import (
    NONE,
    Array,
    ListDisplay,
    Method,
    Static,
    Stored,
    Value,
    Values,
    Vector,
    WorkGroup,
    describe,
    is_array,
    is_list,
    leaves,
    mapped,
    rebuilt,
)
from runtime.language.frontend.variables import Variables
from runtime.language.intervals import hull, interval
from runtime.language.operations import FALSE, TRUE, apply_operator, as_index, constant, truth
from runtime.language.tree import Apply, Assign, Constant, Expression, If, Memory, Scalar, Statement
from runtime.language.types import BOOL, INT, Refusal, type_of_number
from runtime.limits import MAX_KERNEL_OPERATIONS
from runtime.model.buffer import Buffer

_Part = TypeVar("_Part")
_SYMBOLS = {each.syntax: name for name, each in operations.OPERATORS.items()}


def from_python(thing: object) -> Value:
    if type_of_number(thing):
        return constant(thing)
    if isinstance(thing, tuple):
        check_length(thing)
        return rebuilt(thing if hasattr(thing, "_fields") else (), map(from_python, thing))
    if isinstance(thing, Buffer | np.ndarray | dict | set):
        raise Refusal(
            f"a kernel cannot use a {type(thing).__name__} from outside: "
            "pass a buffer as an argument, or make a few numbers a tuple"
        )
    return Static(thing)


class ExpressionTranslator(Variables, ABC):
    @abstractmethod
    def invoke(self, callee: Value, site: object, values: Values, named: dict[str, Value]) -> Value:
        """Translate a call. `site` tells it from the function's other calls."""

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
                values += unpacked(self, self.value(node.value))
            else:
                values.append(self.value(node))
        check_length(result := tuple(values))
        return result

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return from_python(node.value)
            case ast.Name(id=name):
                if name in self.frame.names:
                    return self.read(name)
                if name in self.frame.source.locals:
                    raise Refusal(f"{name!r} is read before it is assigned: assign it further up")
                return from_python(self.outside.name(self.frame.function, name))
            case ast.Tuple():
                return self.values(node.elts)
            case ast.List():
                return ListDisplay(map(self.loaded, self.values(node.elts)))
            case ast.Attribute():
                return self._attribute(self.value(node.value), node.attr, id(node))
            case ast.Subscript():
                return self._subscript(self.value(node.value), node)
            case ast.BinOp():
                return self._chain(node)
            case ast.UnaryOp(op=ast.Not()):
                return operations.negation(self.condition(node.operand))
            case ast.UnaryOp():
                return self.operate(node.op, self._operand(node.operand))
            case ast.Compare():
                return self._compare(self.value(node.left), node.ops, node.comparators)
            case ast.BoolOp():
                return self._boolean(node, self.scalar)
            case ast.IfExp():
                arms = [partial(self.value, arm) for arm in (node.body, node.orelse)]
                return self.choose(self.condition(node.test), *arms)
            case ast.Call():
                callee, values = self.value(node.func), self.values(node.args)
                named = {each.arg or "**": self.value(each.value) for each in node.keywords}
                return self.invoke(callee, id(node), values, named)
        raise advice.unsupported(node)

    def condition(self, node: ast.expr) -> Expression:
        if not isinstance(node, ast.BoolOp):
            return truth(self.scalar(node))
        with self.visiting(node.lineno):
            return self._boolean(node, self.condition)

    def operator(self, symbol: ast.AST) -> Callable[..., Expression]:
        if type(symbol) not in _SYMBOLS:
            raise advice.unsupported(symbol)
        return partial(self.apply, _SYMBOLS[type(symbol)])

    def operate(self, symbol: ast.AST, *operands: Value) -> Value:
        if all(isinstance(each, Expression) for each in operands):
            return self.operator(symbol)(*operands)
        if isinstance(symbol, ast.Mult) and any(isinstance(e, ListDisplay) for e in operands):
            return self._repeated(*sorted(operands, key=lambda each: not is_list(each)))
        vectors.refuse_lists(*operands)
        if not any(map(is_array, operands)) and any(isinstance(e, tuple) for e in operands):
            raise Refusal(
                "a kernel has no operators on tuples or lists: write np.array(t) for arithmetic, "
                "and (*a, *b) to join two"
            )
        if isinstance(symbol, ast.MatMult):
            return vectors.product(self, *operands)
        return vectors.elementwise(self, self.operator(symbol), *operands)

    def _repeated(self, items: Value, count: Value) -> Value:
        """`[0.0] * 9`."""
        if not isinstance(count, Expression) or not count.type.integral:
            vectors.refuse_lists(items)
        if any(isinstance(each, tuple) for each in unpacked(self, items)):
            raise Refusal(
                "this would repeat one row, and not copy it: use np.zeros((rows, columns))"
            )
        times = min(self.integer(count, "the length of a list"), MAX_KERNEL_OPERATIONS + 1)
        check_length(result := ListDisplay(unpacked(self, self.all_saved(items)) * max(times, 0)))
        return result

    def _chain(self, node: ast.BinOp) -> Value:
        """Translate `a + b + c + ...` in a loop, so that it does not count as nesting."""
        links = [node]
        while isinstance(links[-1].left, ast.BinOp):
            links.append(links[-1].left)
        result = self._operand(links[-1].left)
        for link in reversed(links):
            result = self.operate(link.op, result, self._operand(link.right))
        return result

    def _operand(self, node: ast.expr) -> Value:
        return self.loaded(self.value(node))

    def loaded(self, value: Value) -> Value:
        """The value, with a 0-d buffer as the number in it."""
        return self.number(value) if isinstance(value, Memory) and not value.ndim else value

    def _compare(self, left: Value, symbols: list[ast.cmpop], nodes: list[ast.expr]) -> Value:
        right = self.value(nodes[0])
        result: Value
        static = isinstance(left, Static) and isinstance(right, Static)
        if isinstance(symbols[0], ast.Is | ast.IsNot) and (static or NONE in (left, right)):
            result = constant((left == right) == isinstance(symbols[0], ast.Is))
        elif isinstance(symbols[0], ast.Eq | ast.NotEq) and static:  # such as two dtypes
            result = constant((left == right) == isinstance(symbols[0], ast.Eq))
        elif isinstance(symbols[0], ast.Eq | ast.NotEq) and type(left) is type(right) is tuple:
            same = self._equal_tuples(left, right)
            result = same if isinstance(symbols[0], ast.Eq) else operations.negation(same)
        elif isinstance(symbols[0], ast.In | ast.NotIn):
            found = self._contains(right, self.saved(self.number(left)))
            result = found if isinstance(symbols[0], ast.In) else operations.negation(found)
        else:
            result = self.operate(symbols[0], self.loaded(left), right := self.loaded(right))
        if len(nodes) == 1:
            return result
        first, rest = self.number(result), partial(self._compare, right, symbols[1:], nodes[1:])
        with self.visiting(nodes[0].lineno):
            return self.number(self.choose(first, rest, lambda: Constant(False, first.type)))

    def _equal_tuples(self, left: Value, right: Value) -> Expression:
        if not (isinstance(left, tuple) and isinstance(right, tuple)):
            return truth(self.apply("equal", self.number(left), self.number(right)))
        result: Expression = constant(len(left) == len(right))
        for pair in zip(left, right, strict=False):
            result = self.shallow(operations.select(result, self._equal_tuples(*pair), FALSE))
        return result

    def _contains(self, values: Value, wanted: Expression) -> Expression:
        def matches(value: Value) -> Expression:
            return truth(self.apply("equal", wanted, self.number(value)))

        either = partial(self.apply, "bitwise_or")
        if isinstance(values, Array) and is_array(values):
            return vectors.fold(self, [values], FALSE, lambda seen, e: either(seen, matches(e)))
        values = unpacked(self, values)
        self.count(3 * len(values))  # a constant, an `==` and an `or` for each
        return reduce(either, list(map(matches, values)) or [FALSE])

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

        before, first = self.collect(lambda: mapped(self.loaded, arms[0]()))
        otherwise, second = self.collect(lambda: mapped(self.loaded, arms[1]()))
        if any(map(is_array, leaves((first, second)))):
            condition = self.saved(condition)
        blocks = list(before), list(otherwise)
        result = self._merge(condition, blocks, first, second)
        if any(blocks):
            self.emit(If(condition, tuple(blocks[0]), tuple(blocks[1])))
        return result

    def _merge(
        self, condition: Expression, blocks: Sequence[list[Statement]], first: Value, second: Value
    ) -> Value:
        """The value of whichever arm has run. It adds to the arms' `blocks`."""
        merge = partial(self._merge, condition, blocks)

        def in_each_arm(change: Callable[[Any], _Part], *pair: object) -> list[_Part]:
            made = [self.collect(partial(change, each)) for each in pair]
            for block, (added, _) in zip(blocks, made, strict=True):
                block += added
            return [value for _, value in made]

        if isinstance(first, tuple) and isinstance(second, tuple):
            if type(first) is not type(second) or len(first) != len(second):
                raise Refusal(f"this is {describe(first)} or {describe(second)}: make them alike")
            return rebuilt(first, map(merge, first, second))
        new = [each.elements for each in (first, second) if isinstance(each, Vector)]
        if len(new) == 2 and new[0].shape == new[1].shape:
            return views.map_elements(lambda *pair: self.number(merge(*pair)), *new)
        if is_array(first) and is_array(second):
            arrays = in_each_arm(partial(copies.stored, self), first, second)
            options = [
                (taken if when == TRUE else operations.select(taken, when, FALSE), view)
                for taken, array in zip(
                    (condition, operations.negation(condition)), arrays, strict=True
                )
                for when, view in views.options(self, array)
            ]
            return views.either(options, "this array")
        if isinstance(first, Static) and first == second:
            return first
        pair = self.number(first), self.number(second)
        common = operations.common([(each.type, interval(each)) for each in pair])
        values = in_each_arm(lambda each: self.merged(each, common), *pair)
        if not any(blocks):
            return operations.select(condition, *values)
        result = self.temporary(common)
        for block, value in zip(blocks, values, strict=True):
            block.append(Assign(result, value))
        return replace(result, interval=hull(*map(interval, values)))

    def _attribute(self, owner: Value, name: str, site: object) -> Value:
        match owner, name:
            case Static(value=thing), _ if hasattr(thing, name):
                return from_python(self.outside.attribute(thing, name))
            case tuple(), _ if hasattr(owner, "_fields"):
                return self._member(owner, name, site)
            case WorkGroup(), "size":
                return constant(owner.size)
            case WorkGroup(), "rank" | "rank_in_group" | "active_count":
                return Apply(name, (), INT)
            case WorkGroup(), "is_device":
                return Apply(name, (), BOOL)
            case Scalar(), "ndim" if not owner.type.weak:
                return constant(0)
        if isinstance(owner, Array) and not is_list(owner):
            match name:
                case "shape":
                    return views.shape(self, owner)
                case "ndim":
                    return constant(len(views.shape(self, owner)))
                case "size":
                    return vectors.size(self, owner)
                case "dtype":
                    return Static(views.element_type(self, owner).dtype)
                case "T" if is_array(owner):
                    return views.transposed(self, owner)
        owner = self.loaded(owner)
        if isinstance(owner, Expression) and name in ("real", "imag"):
            return operations.complex_part(name, owner)
        if method := calls.method(owner, name):
            return method
        raise advice.no_attribute(owner, name)

    def _member(self, owner: Values, name: str, site: object) -> Value:
        """A field, a property or a method of a user's `NamedTuple`."""
        kind: Any = type(owner)
        if name in kind._fields:
            return owner[int(kind._fields.index(name))]
        if name == "_replace":
            return Method(owner, name, _replaced)
        if getattr(kind, name, None) is getattr(tuple, name, None):
            raise advice.no_attribute(owner, name)
        member = self.outside.attribute(kind, name)
        if isinstance(member, property):
            return self.invoke(Static(member.fget), site, (owner,), {})
        if isinstance(inspect.getattr_static(kind, name), FunctionType):
            return Method(owner, name, Static(member))
        return from_python(member)

    def key(self, node: ast.expr) -> views.Key:
        """What is between a subscript's brackets."""
        parts = node.elts if isinstance(node, ast.Tuple) else [node]
        if any(isinstance(each, ast.Slice) for each in parts):
            return [self._slice(e) if isinstance(e, ast.Slice) else self.value(e) for e in parts]
        value = self.value(node)
        return value if isinstance(value, tuple) and not is_list(value) else [value]

    def _slice(self, node: ast.Slice) -> views.Slice:
        parts = [self.value(each) if each else NONE for each in (node.lower, node.upper, node.step)]
        start, stop = (
            None if e == NONE else self.folded(as_index(self.number(e))) for e in parts[:2]
        )
        step = 1 if parts[2] == NONE else self.integer(parts[2], "the step of a slice")
        if not step:
            raise Refusal("the step of a slice cannot be zero")
        return views.Slice(start, stop, step)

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
        if isinstance(owner, tuple):
            return self._from_tuple(owner, node)
        if not isinstance(owner, Array):
            raise Refusal(f"only arrays, lists and tuples can be indexed, not {describe(owner)}")
        array, key = copies.stored(self, owner), self.key(node.slice)
        if is_list(array):
            array = self.list_for(array, key)
        view = views.subscript(self, array, key)
        return view if views.shape(self, view) else views.load(self, view)

    def list_for(self, items: Stored, key: views.Key) -> Stored:
        """What a subscript of a list is a view of. A slice of a list is a new list."""
        sliced = any(isinstance(each, views.Slice | Static) for each in key)
        if len(key) != 1 or (sliced and len(views.shape(self, items)) > 1):
            raise Refusal("index a list of lists as m[i][j], or make it an array with np.array")
        return copies.copied(self, items) if sliced else items

    def _from_tuple(self, owner: Values, node: ast.Subscript) -> Value:
        try:
            if not isinstance(node.slice, ast.Slice):
                index = as_index(self.scalar(node.slice))
                if isinstance(index, Constant) or not owner:
                    return owner[int(index.value) if isinstance(index, Constant) else 0]
                places = Memory(ast.unparse(node.value), -1, INT, 1, "identity", (len(owner),))
                return self._element(owner, self.access("load", places, (index,)))
            part = self._slice(node.slice)
            start, stop = (
                None if each is None else self.integer(each, "a bound of a slice")
                for each in (part.start, part.stop)
            )
            return (ListDisplay if is_list(owner) else tuple)(owner[start : stop : part.step])
        except IndexError as error:
            raise Refusal(str(error)) from None


def _replaced(builder: Variables, record: Any, /, **changes: Value) -> Value:
    if unknown := changes.keys() - record._fields:
        raise advice.no_attribute(record, min(unknown))
    return rebuilt(record, map(changes.get, record._fields, record))
