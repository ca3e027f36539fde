"""The state of a translation: the statements so far, with their checks and their memory."""

from __future__ import annotations

import cmath
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import TypeVar

from runtime.language import operations, tree
from runtime.language.frontend import checks
from runtime.language.frontend.definitions import (
    ENTRY,
    Exit,
    Findings,
    Reaching,
    after_store,
    is_stale,
    join,
)
from runtime.language.frontend.outside import FixedLengths, OutsideValues, Restart
from runtime.language.frontend.source import Source
from runtime.language.frontend.values import Private, Value, describe, is_array
from runtime.language.intervals import interval
from runtime.language.operations import TRUE, apply_operator, cast, common
from runtime.language.types import UINT64, Refusal, TooLarge, Type
from runtime.limits import MAX_KERNEL_NESTING, MAX_KERNEL_OPERATIONS, MAX_PRIVATE_BYTES

_Result = TypeVar("_Result")
_LARGEST_EXPRESSION = 24  # nodes; a larger one is assigned to a variable, to limit recursion
UNCHANGING = tree.Constant | tree.Index | tree.Scalar
"""The expressions that have one value for as long as an item runs."""


@dataclass
class Frame:
    """One inlined call. `path` is its chain of call sites, which is the same in every attempt."""

    function: FunctionType
    source: Source
    path: tuple[object, ...]
    line: int
    names: dict[str, Value] = field(default_factory=dict)
    reaching: Reaching = field(default_factory=ENTRY.copy)
    exits: dict[str, Exit] = field(default_factory=dict)
    """Where `break`, `continue` and `return` go from the current statement."""
    unrolling: bool = False
    """Whether a statement may be translated several times, and so assign more than once."""


class TreeBuilder:
    """One attempt to translate a kernel. It is the last if it finds only what is `known`."""

    fastmath = False
    """Whether `a * b + c` may become a fused multiply-add."""

    def __init__(
        self, known: Findings, outside: OutsideValues, lengths: FixedLengths, grouped: bool
    ) -> None:
        self.outside, self.lengths = outside, lengths
        self.grouped = grouped
        self.known, self.found = known, known.kept()
        self.frames: list[Frame] = []
        self.block: list[tree.Statement] = []
        self.checks: list[tree.Check] = []
        self.locals: list[tree.Memory] = []
        self.rounded: dict[tuple[tree.Scalar, Type], None] = {}
        """The scalar arguments that become floats in which they could overflow."""
        self.compared: set[tree.Scalar] = set()
        """Those that the kernel compares. It may use them only when they are small enough."""
        self.places: dict[int, tuple[Source, int]] = {}
        """The function and line of each statement, by its id."""
        self.assumes_apart = False
        self.short_loops: list[Hashable] = []
        """The loops around the current statement that could be unrolled, and are not."""
        self._names: dict[object, str] = {}
        self._private: dict[Private, tree.Memory] = {}
        self._keys: Counter[object] = Counter()
        self._operations = self._depth = 0

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @contextmanager
    def visiting(self, line: int) -> Iterator[None]:
        """Count one node against the limits. An exception keeps its line, for the message."""
        frame, outer = self.frame, self.frame.line
        frame.line = line
        self.count(1)
        self._depth += 1
        if self._depth > MAX_KERNEL_NESTING:
            raise Refusal(f"it exceeds the nesting limit of {MAX_KERNEL_NESTING} levels")
        yield
        self._depth -= 1
        frame.line = outer

    def count(self, operations: int) -> None:
        self._operations += operations
        if self._operations > MAX_KERNEL_OPERATIONS:
            raise Refusal(
                f"it exceeds the size limit of {MAX_KERNEL_OPERATIONS:,} operations: use a loop "
                "over a range, and pass a long table as a buffer"
            )

    def emit(self, statement: tree.Statement) -> None:
        self.block.append(statement)
        self.places[id(statement)] = self.frame.source, self.frame.line

    def collect(self, make: Callable[[], _Result]) -> tuple[tree.Block, _Result]:
        """Call `make`, and return the statements that it emits instead of appending them."""
        outer, self.block = self.block, []
        result = make()
        inner, self.block = self.block, outer
        return tuple(inner), result

    def only_if(self, condition: tree.Expression, make: Callable[[], _Result]) -> _Result:
        """Call `make`, whose statements then run only if the condition holds."""
        if condition == TRUE:
            return make()
        block, result = self.collect(make)
        if block:
            self.emit(tree.If(condition, block, ()))
        return result

    def jump(self, keyword: str) -> None:
        frame = self.frame
        exit = frame.exits[keyword]
        exit.reaching, frame.reaching = join(exit.reaching, frame.reaching), {}
        self.emit(replace(exit.statement))  # a copy, because `places` goes by id

    # Checks and conversions

    def _check(self, error: type[Exception], problem: str) -> int:
        self.checks.append(tree.Check(error, problem, self.frame.source.file, self.frame.line))
        return len(self.checks)

    def require(self, requirements: Iterable[checks.Requirement]) -> None:
        for condition, error, problem in requirements:
            if condition != TRUE:
                self.emit(tree.Require(condition, self._check(error, problem)))

    def require_fit(self, value: tree.Expression, type: Type) -> None:
        """Before an implicit conversion. Between 64-bit integers it wraps, and is not checked."""
        if value.type == type:
            return
        if type.integral and (type.size < 8 or value.type.kind == "f"):
            self.require(checks.fits(value, type))
        elif type.kind in "fc" and checks.may_overflow(value, type):
            if isinstance(value, tree.Scalar):
                self.rounded[value, type] = None
            elif isinstance(value, tree.Constant) and (
                value.type.integral or cmath.isfinite(value.value)
            ):
                raise TooLarge(f"the constant {value.value} is too large for {type}")

    def checked_cast(self, value: tree.Expression, type: Type) -> tree.Expression:
        """A conversion that fails the item if the value does not fit."""
        match value:
            case tree.Apply("truncate", (source,)) if type.integral and type.size < 8:
                # `int(x)` goes straight to a narrower type, so that a vector holds more items.
                # The narrower type's check takes the place of the one that was just emitted.
                wider = [each.condition for each in checks.fits(source, value.type)]
                last = self.block[-1] if self.block else None
                if isinstance(last, tree.Require) and last.condition in wider:
                    self.block.pop()
                value = source
        self.require_fit(value, type)
        result = cast(value, type)
        truncates = value.type.kind == "f" and type.integral and type != UINT64
        if truncates and isinstance(result, tree.Apply):
            return replace(result, operation="truncate")  # a cast that need not saturate
        return result

    def as_element(self, value: tree.Expression, type: Type) -> tree.Expression:
        """As in NumPy, a NumPy scalar wraps into an unsigned element, and other values must fit."""
        wraps = value.type.widened or (type.kind == "u" and not value.type.weak)
        return cast(value, type) if type.integral and wraps else self.checked_cast(value, type)

    def merged(self, value: tree.Expression, type: Type) -> tree.Expression:
        """Cast one of several values to their `common` type. Python makes no such cast."""
        if value.type.weak and value.type.integral and type == UINT64 and interval(value)[0] < 0:
            if isinstance(value, tree.Constant):
                raise Refusal(
                    f"{value.value} merges with uint64 values, and is not one: "
                    "convert one of them, with int() or np.uint64()"
                )
            self.require(checks.fits(value, type))
        elif type.kind in "fc":
            self.require_fit(value, type)
        return cast(value, type)

    # Numbers

    def identifier(self, key: object, hint: str) -> str:
        """A C++ name. Its numeric suffix makes it unique, and never a keyword."""
        if key not in self._names:
            self._names[key] = f"{tree.stem(hint)}_{len(self._names)}"
        return self._names[key]

    def unique_key(self) -> tuple[tuple[object, ...], tuple[int, int]]:
        """A key for something that has no name. It is the same in every attempt."""
        path, line = self.frame.path, self.frame.line
        self._keys[path, line] += 1
        return path, (line, self._keys[path, line])

    def temporary(self, type: Type, hint: str = "t") -> tree.Variable:
        return tree.Variable(self.identifier(object(), hint), type, role="temporary")

    def saved(self, value: tree.Expression) -> tree.Expression:
        """A copy of the value that later assignments do not affect."""
        if isinstance(value, UNCHANGING):
            return value
        variable = self.temporary(value.type)
        self.emit(tree.Assign(variable, cast(value, value.type)))
        return replace(variable, interval=interval(value))

    def shallow(self, value: tree.Expression) -> tree.Expression:
        """The value, saved if it is a large expression."""
        large = len(list(tree.expressions(value))) > _LARGEST_EXPRESSION
        return self.saved(value) if large else value

    def number(self, value: Value) -> tree.Expression:
        if isinstance(value, tree.Memory) and not value.ndim:
            return self.access("load", value, ())
        if not isinstance(value, tree.Expression):
            fix = ": index it, or reduce it with a method such as .sum() or .any()"
            raise Refusal(f"expected a number, not {describe(value)}{fix * is_array(value)}")
        return value

    def integer(self, value: Value, role: str) -> int:
        """A number that must be known now. The kernel is specialised on short lengths in it."""
        if isinstance(value, tree.Expression):
            self.lengths.fix(*tree.expressions(value))
            value = self.folded(value)
        if not isinstance(value, tree.Constant) or not value.type.integral:
            self.unroll_if_short()
            raise Refusal(f"{role} must be a constant integer: write it out, or use a global")
        return int(value.value)

    def folded(self, value: tree.Expression) -> tree.Expression:
        """As a constant, if it is an integer that follows from the counters of unrolled loops."""
        if value.type.integral and any(frame.unrolling for frame in self.frames):
            low, high = interval(value)
            return tree.Constant(int(low), value.type) if low == high else value
        return value

    def unroll_if_short(self) -> None:
        """Before refusing what is not constant, try with the innermost short loop unrolled."""
        if self.short_loops:
            self.found.unrolled.add(self.short_loops[-1])
            raise Restart

    def apply(self, name: str, *operands: tree.Expression) -> tree.Expression:
        """A Python operator, with the checks that it needs."""
        result = apply_operator(name, *operands)
        if name in operations.COMPARISONS:
            self.compared.update(each for each in operands if isinstance(each, tree.Scalar))
        self.check_operands(name, operands, result)
        return self.shallow(operations.contracted(result) if self.fastmath else result)

    def check_operands(
        self, name: str, operands: Sequence[tree.Expression], result: tree.Expression
    ) -> None:
        for each in operands:
            if each.type.weak:
                self.require_fit(each, result.type)
        self.require(checks.of_operation(name, operands, result.type))

    # Memory

    def access(
        self,
        action: str,
        memory: tree.Memory,
        indices: tuple[tree.Expression, ...],
        value: tree.Expression | None = None,
        *,
        in_range: frozenset[int] = frozenset(),
    ) -> tree.Variable:
        """Emit an access. Returns the variable that a load or an atomic leaves the old value in."""
        checked = len(in_range) < len(indices)
        check = self._check(IndexError, checks.out_of_range(memory.name)) if checked else None
        old = self.temporary(memory.type, memory.name)
        stored = None if value is None else cast(value, memory.type)
        target = None if action == "store" else old
        self.emit(tree.Access(action, memory, indices, check, stored, target, in_range=in_range))
        return old

    def unnamed(self, lengths: tuple[int, ...], type: Type | None) -> Private:
        """Memory for an array that has no name."""
        return Private(self.unique_key(), "array", lengths, type)

    def element_type(self, memory: tree.Memory | Private) -> Type:
        return memory.type or common(self.found.listed[memory])

    def access_private(
        self,
        private: Private,
        indices: tuple[tree.Expression, ...],
        value: tree.Expression | None,
        *,
        in_range: frozenset[int],
    ) -> tree.Expression:
        """Load, or store a `value`. An array that only constants index is kept in variables."""
        self.count(1)
        if value is not None:
            value = self._before_store(private, value)
        elif self.known.copied and any(is_stale(each.reaching, private) for each in self.frames):
            raise Refusal(
                "two names share this array, a loop gives one of them another, and the array is "
                "changed through one and read through the other: give the second name a .copy()"
            )
        type = self.element_type(private)
        place = tuple(
            int(low) % length
            for (low, high), length in zip(map(interval, indices), private.lengths, strict=True)
            if low == high and -length <= low < length
        )
        if len(place) < len(indices):
            self.found.indexed.add(private)
        if private in self.found.indexed:
            memory = replace(self._memory_for(private, type), type=type)
            action = "load" if value is None else "store"
            return self.access(action, memory, indices, value, in_range=in_range)
        variable = tree.Variable(
            self.identifier((private, place), private.name), type, role="array"
        )
        if value is None:
            return self.saved(variable)
        self.emit(tree.Assign(variable, value))
        return variable

    def _before_store(self, private: Private, value: tree.Expression) -> tree.Expression:
        for frame in self.frames if self.known.copied else ():
            frame.reaching = after_store(frame.reaching, private)
        if private.type:
            return cast(value, private.type)
        listed = self.found.listed
        listed[private] = listed.get(private, frozenset()) | {(value.type, interval(value))}
        return self.merged(value, self.element_type(private))

    def _memory_for(self, private: Private, type: Type) -> tree.Memory:
        if private not in self._private:
            number, lengths = -1 - len(self._private), private.lengths
            memory = tree.Memory(private.name, number, type, len(lengths), "private", lengths)
            self._private[private] = memory
        return self._private[private]

    def check_private_bytes(self, more: int = 0) -> None:
        used = sum(math.prod(e.lengths) * self.element_type(e).size for e in self._private)
        if max(used, more) > MAX_PRIVATE_BYTES:
            raise Refusal(
                f"its private arrays exceed the limit of {MAX_PRIVATE_BYTES:,} bytes: "
                "use a narrower dtype, or give each item a row of a buffer"
            )
