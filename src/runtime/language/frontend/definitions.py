"""Reaching definitions: which assignments to a Python local can reach each read of it.

A local has one tree variable for each type that it takes. Where assignments of several types reach
one read, the read has their common type, and each assignment also sets the variable of that type.
"""

from __future__ import annotations

from collections.abc import Hashable, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from runtime.language.frontend.values import Axis, Private
from runtime.language.tree import Expression, Interval, Jump, Leave, Memory
from runtime.language.types import BOOL, Type


class Layout(NamedTuple):
    """What is known of a view before the kernel runs."""

    memory: Memory | Private
    axes: tuple[Axis, ...]
    fresh: bool


class Definition(NamedTuple):
    """One assignment to a `local`."""

    local: Hashable
    line: int
    type: Type
    interval: Interval
    from_buffer: bool = False
    """Whether it loads a parameter from a 0-d buffer."""
    literal: Expression | None = None
    """For a part of a view, its value if that never changes."""
    layout: Layout | None = None
    """If it is of an array."""
    overwritten: bool = False
    """Whether that array's memory has since been used for another, so that it needs a copy."""


Reaching: TypeAlias = dict[Hashable, frozenset[Definition]]
"""The definitions of each local at one point. Empty in unreachable code; never changed in place."""
ENTRY: Reaching = {None: frozenset()}
"""At the start of a function, which is reachable but has defined nothing."""


UNASSIGNED = frozenset([Definition(None, 0, BOOL, (0, 0))])
"""What `Reaching` has for `unassigned(name)` wherever that local may not have been assigned."""
WITHOUT_ITEMS = frozenset([Definition(None, 1, BOOL, (0, 0))])
"""The same, if a loop over a work group has assigned it for every item."""
_LINKED = frozenset([Definition(None, 2, BOOL, (0, 0))])


class _Twins(NamedTuple):
    """A key of `Reaching`: these two may hold what is one array in Python."""

    one: object
    other: object
    mark: str = "twins"


class _Stale(NamedTuple):
    """A key of `Reaching`: a twin of this memory may have been changed."""

    memory: object


def unassigned(name: str) -> Hashable:
    return None, name


def join(*paths: Reaching) -> Reaching:
    joined: Reaching = {}
    for path in paths:
        for local, definitions in path.items():
            joined[local] = joined.get(local, definitions) | definitions
    return joined


def is_shared(reaching: Reaching, memory: Private, owner: Hashable) -> bool:
    """Whether a local other than its owner may refer to the memory."""
    others = (each for local, found in reaching.items() if local != owner for each in found)
    return any(each.layout and each.layout.memory == memory for each in others)


def twins(reaching: Reaching, memory: object) -> set[object]:
    return {key.other for key in reaching if isinstance(key, _Twins) and key.one == memory}


def linked(reaching: Reaching, memory: Private, others: Set[object]) -> Reaching:
    pairs = [pair for each in others for pair in (_Twins(memory, each), _Twins(each, memory))]
    return reaching | dict.fromkeys(pairs, _LINKED)


def after_store(reaching: Reaching, memory: Private) -> Reaching:
    """After an element of the memory has been changed."""
    return reaching | dict.fromkeys(map(_Stale, twins(reaching, memory)), _LINKED)


def is_stale(reaching: Reaching, memory: Private) -> bool:
    return _Stale(memory) in reaching


def after_reuse(reaching: Reaching, memory: Private, owner: Hashable) -> Reaching:
    """After the memory has been given to a new array, which `owner` is about to refer to."""

    def marked(each: Definition) -> Definition:
        lost = each.layout and each.layout.memory == memory and each.local != owner
        return each._replace(overwritten=True) if lost else each

    return {
        key: frozenset(map(marked, definitions))
        for key, definitions in reaching.items()
        if not (isinstance(key, _Twins | _Stale) and memory in key)
    }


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
    listed: dict[object, frozenset[tuple[Type, Interval]]] = field(default_factory=dict)
    """The types that are stored in each list."""
    indexed: set[Private] = field(default_factory=set)
    """The private arrays that have an index which is not constant."""
    tags: dict[Hashable, tuple[Layout, ...]] = field(default_factory=dict)
    """For each local, the layouts that it can have. Its tag is a position among them."""
    copied: set[tuple[Hashable, int, Layout | None]] = field(default_factory=set)
    """The assignments of arrays that must copy them, by local, line and layout."""
    unrolled: set[Hashable] = field(default_factory=set)
    """The short loops that are unrolled, so that the private arrays they index are variables."""

    def decisions(self) -> Findings:
        """The findings that change the code, so that all the others must be found again."""
        return Findings(copied=self.copied, unrolled=self.unrolled)

    def kept(self) -> Findings:
        """What the next attempt starts with. It finds `merges` and `flagged` afresh."""
        copy = Findings(*[value.copy() for value in vars(self).values()])
        return replace(copy, merges=set(), flagged=set())
