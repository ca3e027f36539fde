"""The program of a reduction along axes that runs a kernel's item for each element it folds."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

from runtime.backends.interface import Target
from runtime.language.codegen import emit
from runtime.language.codegen.arguments import Word
from runtime.language.codegen.axis_program import AxisProgram, Reader
from runtime.language.codegen.launch import launch_model
from runtime.language.codegen.program import KernelProgram, program
from runtime.language.tree import stem

KnownStrides = tuple[int | None, ...]
"""A buffer's strides, with None for each that is left to the launch."""


@dataclass(frozen=True)
class FusedAxisProgram:
    reduction: AxisProgram
    producer: KernelProgram
    element: int
    """The number of the producer's buffer that is reduced."""
    kept: tuple[int, ...]
    """The producer's axes that are kept, in the order in which results are taken."""
    folded: tuple[int, ...]
    strides: tuple[KnownStrides, ...]
    """For each of the producer's buffers that is not private."""
    in_place: bool
    """Whether the producer writes to memory that it reads."""
    length: int
    """That of a short axis that is the only one folded and is fixed, or else 0."""
    in_rows: bool
    """Whether that axis is the source's innermost."""

    @property
    def entry(self) -> str:
        return f"{stem(self.producer.name)}_reduce_axes_kernel"

    def source(self, target: Target, chained: bool = False) -> str:
        producer, name = self.producer, f"buffer{self.element}"
        # An item's registers end with it, so the one that is reduced is a member of `Work` instead.
        buffers = list(producer.buffers)
        held, buffers[self.element] = (
            buffers[self.element],
            buffers[self.element]._replace(private=False),
        )
        definitions, methods = program(producer.parts, tuple(buffers)).work(strip=0)
        members = [line for line in methods if not line.startswith("using Reducer")]
        members += [f"mutable Register<{emit.value_type(held.type)}> {name}{{}};"] * held.private
        index = ", ".join(f"index.along[{axis}]" for axis in range(producer.rank))
        value = f"load({name}, anabranch::at({name}, {index}))"
        # On a GPU, the tiles of short rows are as wide however many results there are.
        model, length = launch_model(target), self.length
        width = model.tile_shape(1, length, False).width * (self.in_rows and not model.runs_strips)
        reader = Reader(
            self._words(),
            definitions,
            members,
            self._run_item(),
            value,
            self.in_place,
            length,
            width,
        )
        return self.reduction.source_with(reader, self.entry, target, chained)

    def _run_item(self) -> list[str]:
        def grid(field: str) -> str:
            return ", ".join(f"space.grid.{field}[{axis}]" for axis in self.folded)

        along = {axis: f"result.along[{number}]" for number, axis in enumerate(self.kept)}
        along |= {axis: f"inner.along[{number}]" for number, axis in enumerate(self.folded)}
        rank, folded = len(along), f"Grid<{len(self.folded)}>"
        flat = along[0]
        for axis in range(1, rank):
            flat = f"({flat} * space.grid.lengths[{axis}] + {along[axis]})"
        return [
            f"const {folded} grid = {{{{{grid('lengths')}}}, {{{grid('inverses')}}}}};",
            "const auto inner = grid.unravel(at);",
            f"const Index<{rank}> index = {{{', '.join(along[axis] for axis in range(rank))}}};",
            "u32 failure = 0;",
            "Reducer::State unused;",
            f"item<UNCHECKED>(index, {flat}, failure, unused);",
        ]

    def _words(self) -> list[Word]:
        """The producer's words, with the strides that are known made constants."""
        groups = [list(g) for _, g in groupby(self.producer.layout.words, lambda each: each.member)]
        space = f"IndexSpace<{self.producer.rank}> space"
        groups[0] = [word._replace(member=space) for word in groups[0]]
        for view, strides in zip(groups[1:], self.strides, strict=False):
            first = 1 + len(strides)  # after the address and the shape
            for place, stride in zip(range(first, len(view)), strides, strict=False):
                if stride is not None:
                    view[place] = view[place]._replace(cast=f"known<{stride}>")
        return [word for group in groups for word in group]
