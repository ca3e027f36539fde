"""Reaching definitions: which assignments to a Python local can reach each read of it.

A local has one tree variable for each type that it takes. Where assignments of several types reach
one read, the read has their common type, and each assignment also sets the variable of that type.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from runtime.language.tree import Interval, Jump, Leave
from runtime.language.types import BOOL, Type


class Definition(NamedTuple):
    """One assignment to a `local`. `from_buffer`: it loads a parameter from a 0-d buffer."""

    local: Hashable
    line: int
    type: Type
    interval: Interval
    from_buffer: bool


Reaching: TypeAlias = dict[Hashable, frozenset[Definition]]
"""The definitions of each local at one point. Empty in unreachable code; never changed in place."""
ENTRY: Reaching = {None: frozenset()}
"""At the start of a function, which is reachable but has defined nothing."""


UNASSIGNED = frozenset([Definition(None, 0, BOOL, (0, 0), False)])
"""What `Reaching` has for `unassigned(name)` wherever that local may not have been assigned."""


def unassigned(name: str) -> Hashable:
    return None, name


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
    """What one attempt to translate a kernel learns. Attempts repeat until it stops changing."""

    carried: dict[Hashable, Reaching] = field(default_factory=dict)
    """For each loop, the definitions that reach its next iteration. They only grow."""
    merges: set[tuple[Definition, Type]] = field(default_factory=set)
    """The other types in which assignments are read."""
    flagged: set[Hashable] = field(default_factory=set)
    """The locals that may be read before they are assigned. A flag records whether they are."""
    operands: dict[int, frozenset[tuple[Type, Interval]]] = field(default_factory=dict)
    """The types that each `ArgMin` or `ArgMax` is given to compare, by argument position."""
