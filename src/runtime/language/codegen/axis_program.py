"""The program of a reduction along axes, and the layout of its first arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.backends.interface import Target
from runtime.language.codegen import emit
from runtime.language.codegen.arguments import EntryPoint, Word, grid_words
from runtime.language.codegen.launch import launch_model
from runtime.language.codegen.launch.geometry import AXIS_BLOCK
from runtime.language.tree import Reduction
from runtime.language.types import Type
from runtime.model.command import Start

# Unless it is told how many blocks a GPU's processor need hold, NVIDIA's assembler saves registers
# by waiting for some loads before it starts others. Four blocks leave a thread 64 registers, which
# is enough for one plain reduction. One block sets no limit.
_RESIDENT_IF_PLAIN = 4


class Axis(NamedTuple):
    length: int
    stride: int
    target_stride: int = 0


class Tiling(NamedTuple):
    """See `Tiling` in reducers.hpp."""

    across: bool
    width: int
    tiles: int
    splits: int
    span: int


def tiling_words(kept: list[Axis], folded: list[Axis], tiling: Tiling) -> list[int]:
    def axes(each: list[Axis]) -> list[int]:
        return grid_words([axis.length for axis in each]) + [axis.stride for axis in each]

    return [*axes(kept), *(axis.target_stride for axis in kept), *axes(folded), *tiling]


class Traits(NamedTuple):
    """What the headers know when compiling. Each is a constant of `Work`, in capitals."""

    in_place: bool = False
    """Whether the producer changes what it reads, so that no element may be computed twice."""
    length: int = 0
    """That of the one folded axis, if it is short and fixed. The next three need it."""
    in_rows: bool = False
    """Whether that axis is the source's innermost."""
    width: int = 0
    """On a GPU, that of every tile, if `in_rows`."""
    lines: int = 1
    """On the host, how many neighbouring lines of results to compute together, if `in_rows`."""
    held: int = 1
    """On a GPU, how many results each thread works on side by side, so that they share loads."""
    run: int = 8
    """On a GPU, how many contributions to each result a thread reads before it waits for them."""


class Reader(NamedTuple):
    """The C++ that gets one element of each source. See `Work::read` in reducers.hpp."""

    words: list[Word]
    values: list[str]
    streams: list[str]
    """The addresses for `Work::each_stream`."""
    locate: Sequence[str] = ()
    """The statements before `values` and before `streams`."""
    compute: Sequence[str] = ()
    """Those before `values` alone."""
    members: Sequence[str] = ()
    definitions: Sequence[str] = ()
    traits: Traits = Traits()
    resident: int = 0
    """See `EntryPoint`."""


@dataclass(frozen=True)
class FoldRule:
    """How one reduction folds. `key` stands for the rest."""

    key: str
    element: Type = field(compare=False)
    reduction: Reduction = field(compare=False)


@dataclass(frozen=True)
class AxisProgram:
    kept: int
    folded: int
    rules: tuple[FoldRule, ...]
    sources: tuple[int, ...]
    """For each rule, the number of the source that it folds."""
    entry = "reduce_axes_kernel"

    def source(self, target: Target, start: Start = "plain") -> str:
        pointers = {
            f"source{number}": f"const {emit.stored_type(rule.element)}*"
            for number, rule in zip(self.sources, self.rules, strict=True)
        }
        loader = Reader(
            [Word(f"{type} {name}", type) for name, type in pointers.items()],
            [f"decode({name}[offset])" for name in pointers],
            [f"{name} + offset" for name in pointers],
            resident=_RESIDENT_IF_PLAIN if len(self.rules) == 1 else 1,
        )
        return self.source_with(loader, self.entry, target, start)

    @property
    def words(self) -> list[Word]:
        """Its first arguments: the tiling and the targets."""
        axis = Axis(0, 0)
        tiling = tiling_words([axis] * self.kept, [axis] * self.folded, Tiling(False, 0, 0, 0, 0))
        pointers = [f"{emit.stored_type(rule.reduction.result)}*" for rule in self.rules]
        targets = [Word(f"{type} target{number}", type) for number, type in enumerate(pointers)]
        return [*[Word("")] * len(tiling), *targets]

    def source_with(self, reader: Reader, name: str, target: Target, start: Start) -> str:
        definitions, reducers, lifted, stores = [], [], [], []
        for number, (rule, source) in enumerate(zip(self.rules, self.sources, strict=True)):
            fold = rule.reduction
            reducer, lines = emit.reducer(fold, f"Custom{number}")
            value = emit.converted(reader.values[source], rule.element, fold.operand)
            state = "state" + ".second" * number + ".first" * (number + 1 < len(self.rules))
            definitions += lines
            reducers.append(reducer)
            lifted.append(f"{reducer}::lift({value}{', at' * fold.gives_index})")
            stores.append(f"put(target{number} + offset, {emit.result(fold, reducer, state)});")
        place = f"i64 offset, i64 at, Index<{self.kept}> result"
        read = f"AB_INLINE Reducer::State read({place}) const"
        each_stream = f"template <class Use> AB_INLINE void each_stream({place}, Use use) const"
        contribution = f"return {_nested('{{{}, {}}}', lifted or ['{}'])};"
        traits = reader.traits._asdict()
        methods = [
            f"using Reducer = {_nested('Both<{}, {}>', reducers or ['NoReducer'])};",
            *reader.members,
            *(f"static constexpr int {name.upper()} = {each:d};" for name, each in traits.items()),
            *emit.braced(read, [*reader.locate, *reader.compute, contribution]),
            *emit.braced(each_stream, [*reader.locate, *(f"use({e});" for e in reader.streams)]),
            *emit.braced("AB_INLINE void write(i64 offset, Reducer::State state) const", stores),
        ]
        space, words = f"Tiling<{self.kept}, {self.folded}>", self.words + reader.words
        model = launch_model(target)
        entry = EntryPoint("launch_axes", space, words, AXIS_BLOCK, resident=reader.resident)
        stage = entry.stage(model, [*definitions, *reader.definitions], methods)
        return stage.source(model, name, start)


def _nested(pair: str, parts: Sequence[str]) -> str:
    """The first part paired with all the rest, which are paired likewise."""
    return pair.format(parts[0], _nested(pair, parts[1:])) if parts[1:] else parts[0]
