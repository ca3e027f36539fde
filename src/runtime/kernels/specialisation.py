"""A kernel for one set of argument types, and the programs that its launches need."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from runtime.language.analysis.divergence import group_facts
from runtime.language.analysis.integer_flow import EXTENT
from runtime.language.analysis.precision import faster_math
from runtime.language.analysis.races.rules import Race, races
from runtime.language.analysis.races.updates import Update, made_atomic
from runtime.language.analysis.summary import Summary, analyse
from runtime.language.codegen.arguments import BufferParameter
from runtime.language.codegen.program import KernelProgram, Part, program
from runtime.language.frontend.translate import Translation
from runtime.language.tree import Tree
from runtime.language.types import Type, type_of
from runtime.model.buffer import Buffer
from runtime.model.storage import Shape


class Version(NamedTuple):
    """A specialisation with certain of its updates made atomic."""

    summary: Summary
    program: KernelProgram
    buffers: list[int]
    """The positions of the arguments that are the program's buffers."""
    results: list[int]
    """The positions of the reducers."""
    rounded: list[tuple[int, Type, float]]
    """By number, the scalars that become a narrower float, and the least size that overflows it."""


class Specialisation:
    def __init__(
        self,
        translation: Translation,
        arguments: Sequence[Any],
        labels: list[str],
        check_races: bool,
    ) -> None:
        self.is_current = translation.outside.unchanged
        self.has_lengths = translation.has_lengths
        self.labels = labels
        self._translation = translation
        self._races = races(translation.kernel) if check_races else None
        self._plain = self._version(translation.kernel, arguments)
        self._atomic: dict[tuple[Update, ...], Version] = {}

    def for_launch(self, shape: Shape, arguments: Sequence[Any]) -> Version:
        """Raises `KernelError` if the launch would have a race."""
        if not (found := self._races):
            return self._plain
        lengths = [
            (shape if each.position == EXTENT else arguments[each.position].shape)[each.axis or 0]
            for each in found.lengths
        ]
        scalars = [arguments[each.position] for each in found.scalars]
        try:
            updates = found.atomic_updates(tuple(lengths), tuple(scalars))
        except Race as race:
            raise self._translation.error(race, *race.statements) from None
        if updates and updates not in self._atomic:
            self._atomic[updates] = self._version(made_atomic(found.kernel, updates), arguments)
        return self._atomic[updates] if updates else self._plain

    def _version(self, kernel: Tree, arguments: Sequence[Any]) -> Version:
        translation = self._translation
        if kernel.group_size and (problem := group_facts(kernel).problem):
            raise translation.error(problem, problem.statement)
        summary = analyse(faster_math(kernel))
        positions = [use.memory.position for use in summary.uses]
        numbers = {scalar: number for number, scalar in enumerate(summary.scalars)}
        return Version(
            summary,
            program_for(summary, range(len(positions)), [arguments[each] for each in positions]),
            positions,
            [each.position for each in kernel.reductions],
            [(numbers[s], type, type.overflow) for s, type in translation.rounded if s in numbers],
        )


def program_for(summary: Summary, numbers: Iterable[int], buffers: list[Buffer]) -> KernelProgram:
    """`numbers` says which of the `buffers` each of the kernel's `uses` is of."""
    return program((Part(summary, tuple(numbers)),), tuple(map(parameter_for, buffers)))


def parameter_for(buffer: Buffer, private: bool = False) -> BufferParameter:
    unit_stride = private or buffer.unit_stride
    return BufferParameter(type_of(buffer.dtype), buffer.ndim, unit_stride, private)
