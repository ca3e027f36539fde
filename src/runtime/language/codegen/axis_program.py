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
    """That of the one folded axis, if it is short and fixed. Without it, the rest are unused."""
    in_rows: bool = False
    """Whether that axis is the source's innermost."""
    width: int = 0
    """On a GPU, that of every tile, if `in_rows`."""
    lines: int = 1
    """On the host, how many neighbouring lines of results to compute together, if `in_rows`."""


class Reader(NamedTuple):
    """The C++ that gets one element of a source. See `Work::read` in reducers.hpp."""

    words: list[Word]
    value: str
    streams: list[str]
    """The addresses for `Work::each_stream`."""
    locate: Sequence[str] = ()
    """The statements before `value` and before `streams`."""
    compute: Sequence[str] = ()
    """Those before `value` alone."""
    members: Sequence[str] = ()
    definitions: Sequence[str] = ()
    traits: Traits = Traits()


@dataclass(frozen=True)
class AxisProgram:
    key: str
    kept: int
    folded: int
    element: Type = field(compare=False)
    fold: Reduction = field(compare=False)
    entry = "reduce_axes_kernel"

    def source(self, target: Target, chained: bool = False) -> str:
        element = f"const {emit.stored_type(self.element)}*"
        loader = Reader(
            [Word(f"{element} source", element)], "decode(source[offset])", ["source + offset"]
        )
        return self.source_with(loader, self.entry, target, chained)

    @property
    def words(self) -> list[Word]:
        """Its first arguments: the tiling and the target."""
        axis, result = Axis(0, 0), f"{emit.stored_type(self.fold.result)}*"
        tiling = tiling_words([axis] * self.kept, [axis] * self.folded, Tiling(False, 0, 0, 0, 0))
        return [*[Word("")] * len(tiling), Word(f"{result} target", result)]

    def source_with(self, reader: Reader, name: str, target: Target, chained: bool) -> str:
        fold, traits = self.fold, reader.traits._asdict()
        reducer, definition = emit.reducer(fold, "Custom")
        value = emit.converted(reader.value, self.element, fold.operand)
        place = f"i64 offset, i64 at, Index<{self.kept}> result"
        read = f"AB_INLINE Reducer::State read({place}) const"
        each_stream = f"template <class Use> AB_INLINE void each_stream({place}, Use use) const"
        lifted = f"return Reducer::lift({value}{', at' * fold.gives_index});"
        methods = [
            f"using Reducer = {reducer};",
            *reader.members,
            *(f"static constexpr int {name.upper()} = {each:d};" for name, each in traits.items()),
            *emit.braced(read, [*reader.locate, *reader.compute, lifted]),
            *emit.braced(each_stream, [*reader.locate, *(f"use({e});" for e in reader.streams)]),
            "AB_INLINE void write(i64 offset, Reducer::State state) const {",
            f"  put(target + offset, {emit.result(fold, 'Reducer', 'state')});",
            "}",
        ]
        space = f"Tiling<{self.kept}, {self.folded}>"
        entry = EntryPoint(name, "launch_axes", space, self.words + reader.words, AXIS_BLOCK)
        return entry.source(
            launch_model(target), chained, [*definition, *reader.definitions], methods
        )
