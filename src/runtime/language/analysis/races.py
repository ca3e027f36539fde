"""Finds the updates that several items are certain to make to one element."""

from __future__ import annotations

from typing import NamedTuple

from runtime.language import tree

_Axes = frozenset[int]
_PER_ITEM = ("item", "rank", "rank_in_group", "active_count", "active_item")


class Race(NamedTuple):
    """Items that differ only along `axes` all load one element of `buffer`, then store it."""

    buffer: str
    axes: _Axes


def races(kernel: tree.Tree) -> tuple[Race, ...]:
    finder = _Finder(frozenset(range(kernel.rank)))
    finder.block(kernel.body, frozenset())
    return tuple(finder.races)


class _Finder:
    """Follows the statements that no condition guards."""

    def __init__(self, axes: _Axes) -> None:
        self.races: list[Race] = []
        self._axes = axes
        self._depends: dict[tree.Variable, _Axes] = {}
        """A variable that is missing may depend on every axis."""
        self._loaded: set[tuple[tree.Memory, tuple[tree.Expression, ...]]] = set()

    def _along(self, *roots: tree.Expression) -> _Axes:
        axes: set[int] = set()
        for each in tree.expressions(*roots):
            if isinstance(each, tree.Index):
                axes.add(each.axis)
            elif isinstance(each, tree.Variable):
                axes |= self._depends.get(each, self._axes)
            elif isinstance(each, tree.Apply) and each.operation in _PER_ITEM:
                axes |= self._axes
        return frozenset(axes)

    def _forget(self, block: tree.Block) -> None:
        for variable in tree.assigned(block):
            self._depends.pop(variable, None)

    def block(self, block: tree.Block, control: _Axes) -> None:
        for statement in block:
            axes = control | self._along(*tree.operands(statement))
            self._forget((statement,))
            match statement:
                case tree.Access(action="store", memory=memory, indices=indices):
                    shared = self._axes - control - self._along(*indices)
                    if shared and (memory, indices) in self._loaded:
                        self.races.append(Race(memory.name, shared))
                case tree.Access(action="load") | tree.Assign():
                    if isinstance(statement, tree.Access):
                        self._loaded.add((statement.memory, statement.indices))
                    if variable := tree.target(statement):
                        self._depends[variable] = axes
                case tree.For() | tree.ForItems() | tree.Labelled():
                    if isinstance(statement, tree.For):
                        self._depends[statement.counter] = axes
                    self.block(statement.body, axes)
                    self._forget((statement,))
            if tree.jumps_out((statement,)):
                return
