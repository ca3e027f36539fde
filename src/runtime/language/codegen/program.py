"""A program: one or more kernel bodies that run item by item behind one entry point."""

from __future__ import annotations

import hashlib
import math
import struct
import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from runtime.backends.interface import Target
from runtime.errors import KernelError
from runtime.language.analysis.bounds import Trips
from runtime.language.analysis.integer_flow import EXTENT
from runtime.language.analysis.linear import Claim, Linear, Unsettled, junction, numbered
from runtime.language.analysis.lockstep import NARROW, WIDE, WORTH_A_LOOP, Lockstep, vectorises
from runtime.language.analysis.summary import Body
from runtime.language.codegen import emit, geometry
from runtime.language.codegen.entry import Entry, braced
from runtime.language.tree import Scalar, Site, stem
from runtime.language.types import UINT64, Type
from runtime.limits import MAX_WORDS
from runtime.model.command import CONTEXT

WORDS_PER_REDUCER = 8
"""What a reducer counts for. It takes one word, but its share of a block's memory is scarcer."""
_LIGHT = 200  # up to this many operations, running several items side by side pays
_LONG_ROW = 200  # operations


class Slot(NamedTuple):
    """One buffer of a launch. A `private` one is a register and takes no words."""

    type: Type
    ndim: int
    unit_stride: bool
    private: bool = False

    @property
    def words(self) -> int:
        return 0 if self.private else 1 + 2 * self.ndim - (self.unit_stride and self.ndim > 0)


class Part(NamedTuple):
    """A body, and the slot behind each of its `uses`."""

    body: Body
    slots: tuple[int, ...]


class _Limit(NamedTuple):
    """`slope * index[axis] + rest` is not negative."""

    axis: int
    slope: int
    rest: Linear


_interned: weakref.WeakValueDictionary[str, KernelProgram] = weakref.WeakValueDictionary()


def program(parts: tuple[Part, ...], slots: tuple[Slot, ...]) -> KernelProgram:
    """Equal programs are one object."""
    description = repr(([(part.body.key, part.slots) for part in parts], slots))
    key = hashlib.sha256(description.encode()).hexdigest()
    return _interned.get(key) or _interned.setdefault(key, KernelProgram(parts, slots))


def _scalar_words(type: Type) -> tuple[str, str, int]:
    """Its `struct` code, its words' C++ type and their number."""
    if type.opaque:
        return f"{max(type.size, 8)}s", "u64", max(type.size // 8, 1)
    if type.kind == "f":
        return "d", "f64", 1
    return ("Q", "u64", 1) if type == UINT64 else ("q", "i64", 1)


class KernelProgram:
    """Its words are the space, the slots, the parts' scalars and their reducers' targets.

    What a launch knows beforehand is passed around as one list of `values`: the extent, the
    scalars, and the shape of every slot.
    """

    def __init__(self, parts: tuple[Part, ...], slots: tuple[Slot, ...]) -> None:
        self.parts, self.slots = parts, slots
        bodies = [part.body for part in parts]
        tree = bodies[0].tree
        self.names = tuple(body.tree.name for body in bodies)
        self.name = "+".join(self.names) if len(parts) < 4 else f"{tree.name}+{len(parts) - 1} more"
        self.entry = f"{stem(self.name)}_kernel"
        self.rank, self.group_size = max(tree.rank, 1), tree.group_size
        self.scalars = [scalar for body in bodies for scalar in body.scalars]
        self.reducers = sum(len(body.tree.folds) for body in bodies)
        self.flat = tree.rank > 1 and all(body.flat for body in bodies)
        self.light = sum(body.size for body in bodies) <= _LIGHT
        self.edges = any(body.edges for body in bodies)
        self._classify_slots()

        scalars = [_scalar_words(scalar.type) for scalar in self.scalars]
        buffers = sum(slot.words for slot in slots)
        space = f"{self.rank}q{self.rank}Q{2 * self.rank + 2}q"
        codes = "".join(code for code, _, _ in scalars)
        self.layout = struct.Struct(f"<{space}{buffers}q{codes}{self.reducers}q")
        total = (self.layout.size + CONTEXT.size) // 8 + (WORDS_PER_REDUCER - 1) * self.reducers
        self.words = sum(count for _, _, count in scalars) + WORDS_PER_REDUCER * self.reducers
        if total > MAX_WORDS:
            raise KernelError(
                f"kernel {self.name} needs {total} argument words, over the limit of {MAX_WORDS}"
            )

    def _classify_slots(self) -> None:
        uses = [
            (slot, use)
            for part in self.parts
            for slot, use in zip(part.slots, part.body.uses, strict=True)
        ]
        self.scattered = {slot for slot, use in uses if not use.pointwise}
        public = [(slot, use) for slot, use in uses if not self.slots[slot].private]
        self.written = sorted({slot for slot, use in public if use.writes})
        self.overwritten = sorted({slot for slot, use in public if use.overwrites})
        read: set[int] = set()
        stored: set[int] = set()
        for part in self.parts:
            own = list(zip(part.slots, part.body.uses, strict=True))
            read |= {slot for slot, use in own if use.reads and slot not in stored}
            stored |= {slot for slot, use in own if use.overwrites}
        self.read = sorted(slot for slot in read if not self.slots[slot].private)

    def __reduce__(self) -> tuple[Any, ...]:
        return program, (self.parts, self.slots)

    @cached_property
    def _numberings(self) -> list[tuple[Body, partial[int]]]:
        """For each part, where its symbols are among the `values`."""
        shapes = [self.rank + len(self.scalars)]
        for slot in self.slots:
            shapes.append(shapes[-1] + slot.ndim)

        def number(part: Part, scalars: int, symbol: Scalar) -> int:
            if symbol.axis is not None:
                if symbol.position == EXTENT:
                    return symbol.axis
                for use, slot in zip(part.body.uses, part.slots, strict=True):
                    if use.memory.position == symbol.position:
                        return shapes[slot] + symbol.axis
            return scalars + part.body.scalars.index(symbol)

        numberings, first = [], self.rank
        for part in self.parts:
            numberings.append((part.body, partial(number, part, first)))
            first += len(part.body.scalars)
        return numberings

    @cached_property
    def safe(self) -> Claim:
        return junction(True, [numbered(b.proof.safe, number) for b, number in self._numberings])

    @cached_property
    def settled(self) -> Claim:
        return junction(True, [numbered(b.proof.settled, number) for b, number in self._numberings])

    @cached_property
    def _limits(self) -> list[_Limit]:
        tightest: dict[object, Linear] = {}
        for body, number in self._numberings:
            for limit in (each.numbered(number) for each in body.limits):
                if limit.constant <= tightest.get(limit.terms, limit).constant:
                    tightest[limit.terms] = limit
        limits = []
        for limit in tightest.values():
            if axis := next(iter(limit.varying), None):
                rest = limit.substitute(axis, Linear())
                limits.append(_Limit(axis.number, limit.weight(axis), rest))
            else:
                limits.append(_Limit(0, 0, limit))
        return limits

    def interior(self, values: Sequence[Any]) -> list[int]:
        """The low corner and then the high one of the items that need no settled check."""
        rank = self.rank
        box = [0] * rank
        box += values[:rank]
        try:
            for axis, slope, rest in self._limits:
                room = rest.at(values)
                if slope < 0:
                    if (high := room // -slope + 1) < box[rank + axis]:
                        box[rank + axis] = high
                elif room < 0:
                    box[axis] = max(box[axis], -(room // slope) if slope else values[axis])
        except Unsettled:
            return [0] * (2 * rank)
        for axis in range(rank):
            if box[axis] >= box[rank + axis]:
                return [0] * (2 * rank)
        return box

    @cached_property
    def _cost(self) -> dict[tuple[Trips, ...], int] | None:
        cost: dict[tuple[Trips, ...], int] = {}
        for body, number in self._numberings:
            if body.proof.cost is None:
                return None
            for loops, operations in body.proof.cost.items():
                nest = tuple(Trips(span.numbered(number), step) for span, step in loops)
                cost[nest] = cost.get(nest, 0) + operations
        return cost

    def item_cost(self, values: Sequence[Any]) -> float | None:
        if self._cost is None:
            return None
        try:
            return sum(
                operations * math.prod([abs(span.at(values)) / step for span, step in loops])
                for loops, operations in self._cost.items()
            )
        except Unsettled:
            return None

    def site(self, code: int) -> tuple[str, Site]:
        """The kernel and the place that a status code stands for."""
        for body, _ in self.parts:
            if code <= len(body.tree.sites):
                return body.tree.name, body.tree.sites[code - 1]
            code -= len(body.tree.sites)
        raise ValueError(f"kernel {self.name} has no such status code")

    def source(self, target: Target, chained: bool = False) -> str:
        entry, rank = Entry(target, chained), self.rank
        corners = [entry.grid(rank), entry.words("i64", rank), entry.words("i64", rank)]
        space = f"Space<{rank}>" + braced(*corners, entry.word("i64"), entry.word("i64"))
        members: dict[str, str] = {}
        for number, slot in enumerate(self.slots):
            if not slot.private:
                type = "const " * (number not in self.written) + emit.stored_type(slot.type)
                fields = [entry.pointer(type, bool(self.group_size) and number in self.written)]
                if slot.ndim:
                    fields.append(entry.words("i64", slot.ndim))
                    unit = ["1"] * slot.unit_stride
                    fields.append(entry.words("i64", slot.ndim - len(unit), *unit))
                view = f"View<{type}, {slot.ndim}, {str(slot.unit_stride).lower()}>"
                members[f"{view} buffer{number}"] = braced(*fields)
        for number, scalar in enumerate(self.scalars):
            _, word, count = _scalar_words(scalar.type)
            type = emit.value_type(scalar.type)
            value = entry.words(word, count) if count > 1 else f"{type}({entry.word(word)})"
            members[f"{type} scalar{number}"] = value
        folds = [fold for part in self.parts for fold in part.body.tree.folds]
        for number, fold in enumerate(folds):
            type = emit.stored_type(fold.target)
            members[f"{type}* target{number}"] = entry.pointer(type)
        launch = f"launch_groups<{self.group_size}>" if self.group_size else "launch_items"
        threads = self.group_size or geometry.most_threads(self.reducers > 0)
        work = "Work" + braced(*members.values())
        definitions = self._work(list(members), 0 if target.thread_blocks else self.strip)
        return entry.source(self.entry, threads, definitions, launch, space, work)

    @cached_property
    def strip(self) -> int:
        """How many items the host runs in lockstep, or 0."""
        if self.group_size:
            return 0
        bodies = [body for body, _ in self.parts]
        if widths := {body.lockstep.width for body in bodies} - {0}:
            transposed = any(slot.ndim > 1 and not slot.unit_stride for slot in self.slots)
            return NARROW if transposed else min(widths)
        # In a strip each part has a loop of its own, so one that stays scalar holds back no other.
        vector = [body.size for body in bodies if vectorises(body.interior)]
        return WIDE if len(vector) < len(bodies) and sum(vector) > WORTH_A_LOOP else 0

    def runs_strips(self, values: Sequence[Any]) -> bool:
        """Short rows overlap in the processor anyway, and do not repay a narrow strip."""
        return self.strip != NARROW or (self.item_cost(values) or math.inf) > _LONG_ROW

    def _forms(self, body: Body) -> dict[str, Lockstep]:
        """What a strip runs for each `Variant`."""
        rim = {"UNCHECKED": body.rim_lockstep} if self.edges and self.rank > 1 else {}
        return {"INSIDE": body.lockstep, **rim}

    def _work(self, members: list[str], strip: int) -> list[str]:
        """Each distinct body's functions, and the `Work` that calls them in order."""
        lines: list[str] = []
        defined: dict[str, tuple[str, list[str]]] = {}
        calls, finish = [], []
        reducers: list[str] = []
        scalars = sites = 0
        for body, slots in self.parts:
            tree = body.tree
            if body.key not in defined:
                name = f"{stem(tree.name)}_f{len(defined)}"
                written = [emit.reducer(fold, f"{name}r{fold.position}") for fold in tree.folds]
                defined[body.key] = name, [type for type, _ in written]
                lines += [line for _, definition in written for line in definition]
                lines += emit.functions(body, *defined[body.key])
                for variant, form in self._forms(body).items() if strip else ():
                    types = defined[body.key][1]
                    lines += emit.strip_function(body, form, f"{name}_{variant}", types)
            name, types = defined[body.key]
            arguments = [str(sites), *(f"buffer{slot}" for slot in slots)]
            arguments += [f"scalar{scalars + number}" for number in range(len(body.scalars))]
            for fold, type in zip(tree.folds, types, strict=True):
                number = len(reducers)
                state = "state" + ".second" * number + ".first" * (number + 1 < self.reducers)
                finish.append(f"put(target{number}, {emit.result(fold, type, state)});")
                arguments.append(state)
                reducers.append(type)
            calls.append((emit.variants(body, name), ", ".join(arguments)))
            scalars, sites = scalars + len(body.scalars), sites + len(tree.sites)
        reducer = reducers.pop() if reducers else "NoReducer"
        for type in reversed(reducers):
            reducer = f"Both<{type}, {reducer}>"
        work = [
            f"using Reducer = {reducer};",
            f"static constexpr bool LIGHT = {str(self.light).lower()};",
            f"static constexpr bool EDGES = {str(self.edges).lower()};",
            f"static constexpr int STRIP = {strip};",
            *(f"{member};" for member in members),
            *self._runner(calls),
            *(self._strip_runner(calls) if strip else []),
            "AB_INLINE void finish(Reducer::State state) const {",
            *emit.indented(finish),
            "}",
        ]
        return [*lines, "struct Work {", *emit.indented(work), "};"]

    def _registers(self, dimension: str) -> list[str]:
        return [
            f"Register<{emit.value_type(slot.type)}> buffer{number}{dimension}{{}};"
            for number, slot in enumerate(self.slots)
            if slot.private
        ]

    def _strip_runner(self, calls: list[tuple[dict[str, str], str]]) -> list[str]:
        lines = self._registers("[STRIP]")
        for variant in self._forms(self.parts[0].body):
            lines.append(f"if constexpr (Which == {variant}) {{")
            lines += [f"  {names['CHECKED']}_{variant}(strip, {rest});" for names, rest in calls]
            lines.append("}")
        head = "AB_INLINE void strip(S& strip, L& state) const {"
        return ["template <Variant Which, class S, class L>", head, *emit.indented(lines), "}"]

    def _runner(self, calls: list[tuple[dict[str, str], str]]) -> list[str]:
        state = "Reducer::State& state"
        if self.group_size:
            head = f"AB_INLINE void group(Group<{self.group_size}> group, {state}) const {{"
            return [head, *(f"  {names['CHECKED']}(group, {rest});" for names, rest in calls), "}"]
        lines = self._registers("")
        for variant in calls[0][0]:
            lines.append(f"if constexpr (Which == {variant}) {{")
            lines += [f"  {names[variant]}(index, item, fault, {rest});" for names, rest in calls]
            lines.append("}")
        head = f"void item(Index<{self.rank}> index, i64 item, u32& fault, {state}) const {{"
        return ["template <Variant Which> AB_INLINE", head, *emit.indented(lines), "}"]
