"""The program of a reduction along axes that runs a kernel's item for each element it folds."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

from runtime.backends.interface import Target
from runtime.language.codegen import emit
from runtime.language.codegen.arguments import Word
from runtime.language.codegen.axis_program import AxisProgram, Reader, Traits
from runtime.language.codegen.program import KernelProgram, program
from runtime.language.tree import stem
from runtime.model.command import Start

KnownStrides = tuple[int | None, ...]
"""A buffer's strides, with None for each that is left to the launch."""


@dataclass(frozen=True)
class FusedAxisProgram:
    reduction: AxisProgram
    producer: KernelProgram
    sources: tuple[int, ...]
    """The numbers of the producer's buffers that are reduced."""
    kept: tuple[int, ...]
    """The producer's axes that are kept, in the order in which results are taken."""
    folded: tuple[int, ...]
    strides: tuple[KnownStrides, ...]
    """For each of the producer's buffers that is not private."""
    streams: tuple[int, ...]
    """The numbers of the buffers that it reads through in the order of the source's memory."""
    traits: Traits

    @property
    def entry(self) -> str:
        return f"{stem(self.producer.name)}_reduce_axes_kernel"

    def source(self, target: Target, start: Start = "plain") -> str:
        along = [f"index.along[{axis}]" for axis in range(self.producer.rank)]

        def place(number: int) -> str:
            return f"anabranch::at(buffer{number}, {', '.join(along)})"

        flat = along[0]
        for axis in range(1, len(along)):
            flat = f"({flat} * space.grid.lengths[{axis}] + {along[axis]})"
        reader = Reader(
            self._words(),
            [f"load(buffer{number}, {place(number)})" for number in self.sources],
            [f"buffer{number}.data + i64({place(number)}.offset)" for number in self.streams],
            self._index(),
            [
                "u32 failure = 0;",
                "Reducer::State unused;",
                f"item<UNCHECKED>(index, {flat}, failure, unused);",
            ],
            *self._item(),
            self.traits,
            resident=0 if self.traits.length else 1,  # a short axis has few loads to overlap
        )
        return self.reduction.source_with(reader, self.entry, target, start)

    def _item(self) -> tuple[list[str], list[str]]:
        """The members of `Work` that run one of the producer's items, and what they call."""
        # An item's registers end with it, so those that are reduced are members of `Work` instead.
        buffers, registers = list(self.producer.buffers), []
        for number in self.sources:
            if (each := buffers[number]).private:
                buffers[number] = each._replace(private=False)
                type = emit.value_type(each.type)
                registers.append(f"mutable Register<{type}> buffer{number}{{}};")
        definitions, methods = program(self.producer.parts, tuple(buffers)).work(strip=0)
        members = [line for line in methods if not line.startswith("using Reducer")]
        return members + registers, definitions

    def _index(self) -> list[str]:
        """Declares the producer's `index` for contribution `at` to `result`."""
        fields = [
            f"space.grid.{field}[{axis}]"
            for field in ("lengths", "inverses")
            for axis in self.folded
        ]
        along = {axis: f"result.along[{number}]" for number, axis in enumerate(self.kept)}
        along |= {axis: f"inner.along[{number}]" for number, axis in enumerate(self.folded)}
        index = ", ".join(along[axis] for axis in sorted(along))
        return [
            f"const auto inner = Grid<{len(self.folded)}>{{{', '.join(fields)}}}.unravel(at);",
            f"const Index<{len(along)}> index = {{{index}}};",
        ]

    def _words(self) -> list[Word]:
        """The producer's words, with the strides that are known made constants."""
        groups = [list(g) for _, g in groupby(self.producer.layout.words, lambda each: each.member)]
        space = f"IndexSpace<{self.producer.rank}> space"
        groups[0] = [word._replace(member=space) for word in groups[0]]
        for view, strides in zip(groups[1:], self.strides, strict=False):
            first = 1 + len(strides)  # after the address and the shape
            for place, stride in zip(range(first, len(view)), strides, strict=False):
                view[place] = view[place]._replace(known=stride)
        return [word for group in groups for word in group]
