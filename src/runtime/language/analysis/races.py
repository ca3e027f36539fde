"""Finds the updates that several items are certain to make to one element."""

from __future__ import annotations

from typing import NamedTuple

from runtime.language.tree import (
    Access,
    Apply,
    Assign,
    Block,
    Expression,
    For,
    Index,
    Items,
    Memory,
    Scope,
    Tree,
    Variable,
    assigned,
    expressions,
    jumps_out,
    operands,
    target,
)

_Axes = frozenset[int]
_PER_ITEM = ("item", "rank", "rank_in_group", "active_count", "active_item")


class Race(NamedTuple):
    """Items that differ only along `axes` all load one element of `buffer`, then store it."""

    buffer: str
    axes: _Axes


def races(tree: Tree) -> tuple[Race, ...]:
    finder = _Finder(frozenset(range(tree.rank)))
    finder.block(tree.body, frozenset())
    return tuple(finder.races)


class _Finder:
    """Follows the statements that no condition guards."""

    def __init__(self, axes: _Axes) -> None:
        self.races: list[Race] = []
        self._axes = axes
        self._depends: dict[Variable, _Axes] = {}
        """A variable that is missing may depend on every axis."""
        self._loaded: set[tuple[Memory, tuple[Expression, ...]]] = set()

    def _along(self, *roots: Expression) -> _Axes:
        axes: set[int] = set()
        for each in expressions(*roots):
            if isinstance(each, Index):
                axes.add(each.axis)
            elif isinstance(each, Variable):
                axes |= self._depends.get(each, self._axes)
            elif isinstance(each, Apply) and each.operation in _PER_ITEM:
                axes |= self._axes
        return frozenset(axes)

    def _forget(self, block: Block) -> None:
        for variable in assigned(block):
            self._depends.pop(variable, None)

    def block(self, block: Block, control: _Axes) -> None:
        for statement in block:
            axes = control | self._along(*operands(statement))
            self._forget((statement,))
            match statement:
                case Access(action="store", memory=memory, indices=indices):
                    shared = self._axes - control - self._along(*indices)
                    if shared and (memory, indices) in self._loaded:
                        self.races.append(Race(memory.name, shared))
                case Access(action="load") | Assign():
                    if isinstance(statement, Access):
                        self._loaded.add((statement.memory, statement.indices))
                    if variable := target(statement):
                        self._depends[variable] = axes
                case For() | Items() | Scope():
                    if isinstance(statement, For):
                        self._depends[statement.counter] = axes
                    self.block(statement.body, axes)
                    self._forget((statement,))
            if jumps_out((statement,)):
                return
