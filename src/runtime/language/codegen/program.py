"""A program: one kernel, or several fused ones, behind one entry point."""

from __future__ import annotations

import hashlib
import math
import weakref
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from runtime.backends.interface import Target
from runtime.errors import KernelError
from runtime.language.analysis import linear
from runtime.language.analysis.bounds import Cost, Trips
from runtime.language.analysis.integer_flow import EXTENT
from runtime.language.analysis.linear import Linear, Precondition, Unpredictable, all_of, numbered
from runtime.language.analysis.summary import Summary
from runtime.language.codegen import emit
from runtime.language.codegen.arguments import (
    ArgumentLayout,
    BufferParameter,
    EntryPoint,
    FoundLengths,
    Known,
    Stage,
)
from runtime.language.codegen.host_work import host_members
from runtime.language.codegen.launch import LaunchModel, launch_model
from runtime.language.codegen.launch.thread_blocks import most_threads
from runtime.language.codegen.strips import strip_width, strips_pay
from runtime.language.tree import Access, Check, Scalar, statements, stem
from runtime.limits import MAX_WORDS
from runtime.model.command import Start
from runtime.model.size import Size

_SMALL = 200  # operations; a GPU thread gains by running several items this small side by side


class Part(NamedTuple):
    """One kernel of a program, with the number of the program's buffer for each of its `uses`."""

    summary: Summary
    buffers: tuple[int, ...]


class _Limit(NamedTuple):
    """`slope * index[axis] + rest` is not negative."""

    axis: int
    slope: int
    rest: Linear

    def least_rest(self, values: Sequence[Any]) -> int:
        """A `rest` that is safe whatever the sizes among `values` are.

        If the extent's first axis is such a size, the interior's end moves with the extent's, and
        this gives where it is at the maximum.
        """
        first = values[0]
        if self.axis or self.slope >= 0 or not isinstance(first, Size):
            return self.rest.least(values, [first])
        at_end = self.rest + Linear.of(0) * self.slope
        return at_end.least(values, [first]) - self.slope * first.max


_interned: weakref.WeakValueDictionary[str, KernelProgram] = weakref.WeakValueDictionary()


@lru_cache(maxsize=256)
def program(
    parts: tuple[Part, ...],
    buffers: tuple[BufferParameter, ...],
    found: FoundLengths | None = None,
    known: tuple[Known, ...] = (),
) -> KernelProgram:
    """Equal programs are one object, so that each is compiled and loaded once.

    `known` has an entry for each word. If given, every launch must have at most 2^30 items.
    """
    kernels = [(part.summary.key, part.buffers) for part in parts]
    key = hashlib.sha256(repr((kernels, buffers, found, known)).encode()).hexdigest()
    return _interned.get(key) or _interned.setdefault(
        key, KernelProgram(parts, buffers, found, known)
    )


class KernelProgram:
    """For each item, it runs its parts in order.

    Its methods take what is known before a launch as one list of `values`: the extent, the
    scalars, and the shape of every buffer. For `interior`, a `Size` stands for each `found` length.
    """

    def __init__(
        self,
        parts: tuple[Part, ...],
        buffers: tuple[BufferParameter, ...],
        found: FoundLengths | None,
        known: tuple[Known, ...],
    ) -> None:
        self.parts, self.buffers, self.found, self.known = parts, buffers, found, known
        summaries = [part.summary for part in parts]
        kernel = summaries[0].kernel
        self.names = tuple(each.kernel.name for each in summaries)
        self.name = (
            "+".join(self.names) if len(parts) < 4 else f"{kernel.name}+{len(parts) - 1} more"
        )
        self.entry = f"{stem(self.name)}_kernel"
        self.rank, self.group_size = max(kernel.rank, 1), kernel.group_size
        scalars = [scalar for each in summaries for scalar in each.scalars]
        self.scalars = [scalar.type for scalar in scalars]
        lengths = {number for number, scalar in enumerate(scalars) if scalar.axis is not None}
        folds = [fold for each in summaries for fold in each.kernel.reductions]
        self.results = [fold.result for fold in folds]
        self.state_bytes = sum(fold.state_bytes for fold in folds)
        self.flat = kernel.rank > 1 and not found and all(each.flat for each in summaries)
        self.small = sum(each.size for each in summaries) <= _SMALL
        self.has_boundary = any(each.has_boundary for each in summaries)
        self.checks_interior = any(each.checks_interior for each in summaries)
        self._classify_buffers()
        self.layout = ArgumentLayout(
            self.rank, buffers, self.written, self.scalars, self.results, found, lengths
        )
        if (total := self.layout.total_words) > MAX_WORDS:
            raise KernelError(
                f"kernel {self.name} needs {total} argument words, over the limit of {MAX_WORDS}"
            )

    def _classify_buffers(self) -> None:
        self.scattered: set[int] = set()
        read: set[int] = set()
        written: set[int] = set()
        overwritten: set[int] = set()
        for summary, numbers in self.parts:
            uses = list(zip(numbers, summary.uses, strict=True))
            self.scattered |= {number for number, use in uses if not use.pointwise}
            read |= {number for number, use in uses if use.reads} - overwritten
            written |= {number for number, use in uses if use.writes}
            overwritten |= {number for number, use in uses if use.overwrites}
        private = {number for number, buffer in enumerate(self.buffers) if buffer.private}
        self.read, self.written = sorted(read - private), sorted(written - private)
        self.overwritten = sorted(overwritten - private)

    @property
    def shares_memory(self) -> bool:
        """Whether the items of a work group use its local memory."""
        kernels = [part.summary.kernel for part in self.parts]
        steps = [each for kernel in kernels for each in statements(kernel.body)]
        return any(isinstance(each, Access) and each.memory.space == "local" for each in steps)

    def __reduce__(self) -> tuple[Any, ...]:
        return program, (self.parts, self.buffers, self.found, self.known)

    @cached_property
    def _numberings(self) -> list[tuple[Summary, partial[int]]]:
        """Each part, with a function that gives the position in `values` of one of its scalars."""
        shapes = [self.rank + len(self.scalars)]
        for buffer in self.buffers:
            shapes.append(shapes[-1] + buffer.ndim)

        def number(part: Part, scalars: int, symbol: Scalar) -> int:
            if symbol.axis is not None:
                if symbol.position == EXTENT:
                    return symbol.axis
                for use, buffer in zip(part.summary.uses, part.buffers, strict=True):
                    if use.memory.position == symbol.position:
                        return shapes[buffer] + symbol.axis
            return scalars + part.summary.scalars.index(symbol)

        numberings, first = [], self.rank
        for part in self.parts:
            numberings.append((part.summary, partial(number, part, first)))
            first += len(part.summary.scalars)
        return numberings

    @cached_property
    def cannot_fail(self) -> Precondition:
        return all_of(*[numbered(s.proof.cannot_fail, number) for s, number in self._numberings])

    @cached_property
    def unchecked_valid(self) -> Precondition:
        return all_of(*[numbered(s.proof.unchecked_valid, n) for s, n in self._numberings])

    @cached_property
    def requirements(self) -> Precondition:
        """Unless it holds, no item is in the interior."""
        pairs = [(all_of(*s.proof.requirements.values()), n) for s, n in self._numberings]
        return all_of(*[numbered(*pair) for pair in pairs])

    @cached_property
    def _limits(self) -> list[_Limit]:
        tightest: dict[object, Linear] = {}
        for summary, number in self._numberings:
            for limit in (each.numbered(number) for each in summary.limits):
                if limit.constant <= tightest.get(limit.terms, limit).constant:
                    tightest[limit.terms] = limit
        limits = []
        for limit in tightest.values():
            axis = next(iter(limit.varying), linear.Varying(0))
            limits.append(_Limit(axis.number, limit.weight(axis), limit.substitute(axis, Linear())))
        return limits

    def interior(self, values: Sequence[Any]) -> list[int]:
        """The interior's box: its low corner and then its high one. All zeros if it is empty."""
        rank = self.rank
        box = [0] * rank + list(values[:rank])
        if isinstance(first := values[0], Size):
            box[rank] = first.max
        try:
            for limit in self._limits:
                axis, slope, rest = limit
                room = limit.least_rest(values) if self.found else rest.at(values)
                if slope < 0:
                    if (high := room // -slope + 1) < box[rank + axis]:
                        box[rank + axis] = high
                elif room < 0:
                    box[axis] = max(box[axis], -(room // slope) if slope else box[rank + axis])
        except Unpredictable:
            return [0] * (2 * rank)
        for axis in range(rank):
            if box[axis] >= box[rank + axis]:
                return [0] * (2 * rank)
        return box

    @cached_property
    def _cost(self) -> Cost | None:
        cost = Cost()
        for summary, number in self._numberings:
            if summary.proof.cost is None:
                return None
            for loops, count in summary.proof.cost.items():
                cost[tuple(Trips(span.numbered(number), step) for span, step in loops)] += count
        return cost

    def item_cost(self, values: Sequence[Any]) -> float | None:
        if self._cost is None:
            return None
        try:
            return sum(
                operations * math.prod([abs(span.at(values)) / step for span, step in loops])
                for loops, operations in self._cost.items()
            )
        except Unpredictable:
            return None

    def failed_check(self, code: int) -> tuple[int, Check]:
        """The number of the part, and its check, that a status code stands for."""
        for number, (summary, _) in enumerate(self.parts):
            if code <= len(summary.kernel.checks):
                return number, summary.kernel.checks[code - 1]
            code -= len(summary.kernel.checks)
        raise ValueError(f"kernel {self.name} has no such status code")

    @cached_property
    def strip(self) -> int:
        """How many items the host runs in lockstep, or 0."""
        summaries = [summary for summary, _ in self.parts]
        return 0 if self.group_size else strip_width(summaries, self.buffers)

    def gains_by_strips(self, values: Sequence[Any]) -> bool:
        return bool(self.strip) and strips_pay(self.strip, self.item_cost(values))

    def source(self, target: Target, start: Start = "plain") -> str:
        model = launch_model(target)
        return self.stage(model).source(model, self.entry, start)

    def stage(self, model: LaunchModel, as_tail: bool = False) -> Stage:
        size, words = self.group_size, self.layout.words
        if self.known:
            pairs = zip(words, self.known, strict=True)
            words = [word._replace(known=value) for word, value in pairs]
        on_host = model.runs_strips and not as_tail
        definitions, methods = self.work(self.strip * on_host)
        if on_host:
            words, members = host_members(self.parts, self.buffers, words)
            methods += members
        launch = f"launch_groups<{size}>" if size else "launch_items"
        fixed = self.known and all(isinstance(each, int) for each in self.known[1 : self.rank])
        space = f"IndexSpace<{self.rank}{', true' * bool(fixed)}>"
        threads = size or most_threads(bool(self.results))
        entry = EntryPoint(launch, space, words, threads, bool(size))
        return entry.stage(model, definitions, methods)

    def work(self, strip: int) -> tuple[list[str], list[str]]:
        """Each distinct kernel's functions, and the methods of `Work`, which call them in order."""
        writers: dict[str, emit.KernelWriter] = {}
        calls, finish = [], []
        reducers: list[str] = []
        scalars = checks = 0
        for summary, buffers in self.parts:
            if summary.key not in writers:
                name = f"{stem(summary.kernel.name)}_f{len(writers)}"
                writers[summary.key] = emit.KernelWriter(summary, name)
            writer = writers[summary.key]
            arguments = [str(checks), *(f"buffer{number}" for number in buffers)]
            arguments += [f"scalar{scalars + number}" for number in range(len(summary.scalars))]
            for fold in summary.kernel.reductions:
                number, type = len(reducers), writer.reducers[fold.position]
                state = "state" + ".second" * number + ".first" * (number + 1 < len(self.results))
                finish.append(f"put(result{number}, {emit.result(fold, type, state)});")
                arguments.append(state)
                reducers.append(type)
            calls.append((writer, ", ".join(arguments)))
            scalars, checks = scalars + len(summary.scalars), checks + len(summary.kernel.checks)
        reducer = reducers.pop() if reducers else "NoReducer"
        for type in reversed(reducers):
            reducer = f"Both<{type}, {reducer}>"
        # Strips run in the interior, and also in the boundary rows above and below it.
        strips = ["INTERIOR", "UNCHECKED"][: 1 + (self.has_boundary and self.rank > 1)]
        strips *= bool(strip)
        definitions = [line for writer in writers.values() for line in writer.functions(strips)]
        return definitions, [
            f"using Reducer = {reducer};",
            f"static constexpr bool SMALL = {str(self.small).lower()};",
            f"static constexpr bool HAS_BOUNDARY = {str(self.has_boundary).lower()};",
            f"static constexpr int STRIP = {strip};",
            *self._runners(calls, strips),
            *emit.braced("AB_INLINE void finish(Reducer::State state) const", finish),
        ]

    def _runners(self, calls: list[tuple[emit.KernelWriter, str]], strips: list[str]) -> list[str]:
        """The methods that run every part for one work group, one item or one strip."""
        state = "Reducer::State& state"
        if self.group_size:
            head = f"AB_INLINE void group(Group<{self.group_size}> group, {state}) const"
            return emit.braced(head, [f"{each.name}(group, {rest});" for each, rest in calls])

        def method(head: str, variants: Sequence[str], strip: bool) -> list[str]:
            lines = [
                f"Register<{emit.value_type(each.type)}> buffer{number}{'[STRIP]' * strip}{{}};"
                for number, each in enumerate(self.buffers)
                if each.private
            ]
            first = "strip" if strip else "index, item, failure"
            for variant in variants:
                runs = [f"{w.function_name(variant, strip)}({first}, {rest});" for w, rest in calls]
                lines += emit.braced(f"if constexpr (Which == {variant})", runs)
            return emit.braced(head, lines)

        item = f"void item(Index<{self.rank}> index, i64 item, u32& failure, {state}) const"
        lines = method(f"template <Variant Which> AB_INLINE {item}", emit.VARIANTS, strip=False)
        if strips:
            head = "template <Variant Which, class S, class L> AB_INLINE"
            lines += method(f"{head} void strip(S& strip, L& state) const", strips, strip=True)
        return lines
