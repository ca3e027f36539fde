"""Tracks which assignments can reach each read of a local, since only those share a type.

A local has one variable for each type that it takes. An assignment sets the one of its value's
type, and also those of the reads at which it merges with values of other types.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from runtime.language.operations import Ends
from runtime.language.tree import Jump, Leave
from runtime.language.types import Type


class Definition(NamedTuple):
    """One assignment to a `local`. A `borrowed` one gives a parameter a 0-d buffer's value."""

    local: Hashable
    line: int
    type: Type
    ends: Ends
    borrowed: bool


Reaching: TypeAlias = dict[Hashable, frozenset[Definition]]
"""By local. It is empty where nothing gets to, and is never changed in place."""


def join(*paths: Reaching) -> Reaching:
    joined: Reaching = {}
    for path in paths:
        for local, definitions in path.items():
            joined[local] = joined.get(local, definitions) | definitions
    return joined


@dataclass
class Exit:
    """Where a `break`, `continue` or `return` goes, and what reaches there."""

    statement: Jump | Leave
    reaching: Reaching = field(default_factory=dict)


@dataclass
class Findings:
    """What one pass over a kernel tells the next. Passes repeat until it stays the same."""

    carried: dict[Hashable, Reaching] = field(default_factory=dict)
    """By loop, what comes round to its head. It only grows, so the passes end."""
    merges: set[tuple[Definition, Type]] = field(default_factory=set)
    """The other types in which assignments are read."""
    operands: dict[int, frozenset[tuple[Type, Ends]]] = field(default_factory=dict)
    """By position, what each `ArgMin` or `ArgMax` is given to compare."""
