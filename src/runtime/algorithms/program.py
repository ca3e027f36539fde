"""The C++ of one launch over rows, and the words in which it takes its buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime.backends.interface import Target
from runtime.language.codegen.arguments import EntryPoint, Word, grid_words, header
from runtime.language.codegen.emit import stored_type
from runtime.language.codegen.launch import launch_model
from runtime.language.types import type_of
from runtime.model.buffer import Buffer
from runtime.model.command import Start
from runtime.model.storage import Layout

BLOCK = 256
"""The threads in each block. See rows_gpu.hpp."""
_LEAST_RANK = 2  # a vector or a 0-d buffer is passed as one row


class Tiling(NamedTuple):
    """How rows are cut into units of work. See `RowTiling` in rows.hpp."""

    width: int
    tiles: int
    splits: int
    span: int


class Parameter(NamedTuple):
    """A member of the generated `Work`."""

    name: str
    element: str = ""
    """Its C++ type. Empty for a buffer that was left out, which is an `Absent` in rows.hpp."""
    rank: int = _LEAST_RANK
    unit_stride: bool = True

    @classmethod
    def of(cls, name: str, buffer: Buffer | None, written: bool) -> Parameter:
        if buffer is None:
            return cls(name)
        element = "const " * (not written) + stored_type(type_of(buffer.dtype))
        return cls(name, element, max(buffer.ndim, _LEAST_RANK), buffer.unit_stride)

    @property
    def words(self) -> list[Word]:
        name, element, rank, unit_stride = self
        if not element:
            return []
        member = f"View<{element}, {rank}, {str(unit_stride).lower()}> {name}"
        return [Word(member, f"{element}*"), *[Word(member)] * (2 * rank)]


def view_words(first_element: int, layout: Layout) -> list[int]:
    """The values of `Parameter.words`."""
    padding = _LEAST_RANK - len(layout.shape)
    return [first_element, *[1] * padding, *layout.shape, *[0] * padding, *layout.strides]


def tiling_words(shape: Sequence[int], tiling: Tiling) -> list[int]:
    """A `RowTiling` over a source of this shape."""
    return [*grid_words(shape[:-1] or [1]), shape[-1], *tiling]


@dataclass(frozen=True)
class RowProgram:
    """Calls the C++ function `launch` with a `Work` that has these members."""

    launch: str
    headers: tuple[str, ...]
    """In a name, `{side}` stands for "gpu" or "host"."""
    parameters: tuple[Parameter, ...]
    """The first is the source, whose rows are tiled."""
    numbers: tuple[str, ...]
    """The names of its integer arguments."""
    declarations: tuple[str, ...]

    @property
    def entry(self) -> str:
        return f"{self.launch}_kernel"

    def source(self, target: Target, start: Start = "plain") -> str:
        model, rank = launch_model(target), self.parameters[0].rank
        words = [Word("") for _ in tiling_words([0] * rank, Tiling(0, 0, 0, 0))]
        words += [word for each in self.parameters for word in each.words]
        words += [Word(f"i64 {name}") for name in self.numbers]
        absent = [f"Absent {each.name} = {{}};" for each in self.parameters if not each.element]
        names = "rows", "rows_{side}", *self.headers
        headers = [header(name.format(side=model.side), "runtime.algorithms") for name in names]
        space = f"RowTiling<{rank - 1}>"
        entry = EntryPoint(self.launch, space, words, BLOCK, grouped=True)
        stage = entry.stage(model, headers, [*absent, *self.declarations])
        return stage.source(model, self.entry, start)
