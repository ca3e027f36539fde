"""Runs the analyses on a typed tree, and gathers what launches and graphs need to know."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from runtime.language import tree
from runtime.language.analysis.bounds import Narrowing, Proof, prove, weight
from runtime.language.analysis.interior import interior
from runtime.language.analysis.linear import Linear
from runtime.language.analysis.lockstep import Lockstep, lockstep


class Use(NamedTuple):
    """How a kernel uses one buffer argument."""

    memory: tree.Memory
    reads: bool
    writes: bool
    pointwise: bool
    """Whether it is only loaded and stored, and only at the item's own index."""
    overwrites: bool
    """Whether every item stores at its own index, or to the one element of a 0-d buffer."""


@dataclass(frozen=True, eq=False)
class Summary:
    key: str
    """A hash of the tree."""
    kernel: tree.Tree
    uses: tuple[Use, ...]
    scalars: tuple[tree.Scalar, ...]
    interior: tree.Block
    limits: frozenset[Linear]
    """An item may run `interior` if none of these is negative, and `proof.requirements` hold."""
    proof: Proof
    has_boundary: bool
    """Whether `interior` is any different from `proof.unchecked`."""
    size: int
    """The number of simple operations in it. A loop counts as a large number."""
    flat: bool
    """Whether it means the same when the extent and its buffers are all flattened."""

    @cached_property
    def checks_interior(self) -> bool:
        """Whether even the interior's items make a check."""
        checks = {getattr(each, "check", None) for each in tree.statements(self.interior)}
        return bool(checks - {None} - self.proof.redundant)

    @cached_property
    def narrowings(self) -> list[Narrowing]:
        """The proof's narrowings, as forms over the values of `scalars`."""
        number = self.scalars.index
        return [
            Narrowing(value.numbered(number), type, tuple(each.numbered(number) for each in guards))
            for value, type, guards in self.proof.narrowings
        ]

    @cached_property
    def lockstep(self) -> Lockstep:
        """`interior`, for a strip of items."""
        return lockstep(self.interior, self.kernel.rank, is_interior=True)

    @cached_property
    def boundary_lockstep(self) -> Lockstep:
        """The steps for a strip that is in the interior's columns, but in a boundary row."""
        block, limits = interior(self.proof.unchecked, (), self.kernel.rank - 1)
        return lockstep(block if limits <= self.limits else self.proof.unchecked, self.kernel.rank)


_SIZE_OF_A_LOOP = 1000


def analyse(kernel: tree.Tree) -> Summary:
    index = tuple(map(tree.Index, range(kernel.rank)))
    everything = list(tree.statements(kernel.body))
    by_memory: dict[tree.Memory, list[tree.Access]] = {}
    roots: list[tree.Expression] = []
    for statement in everything:
        own = isinstance(statement, tree.Access) and statement.indices == index
        roots += tree.operands(statement)[len(index) if own else 0 :]
        if isinstance(statement, tree.Access) and statement.memory.space == "argument":
            by_memory.setdefault(statement.memory, []).append(statement)
    leaves = list(tree.expressions(*roots))

    flow = _StoreTracker(index)
    overwritten = flow.block(kernel.body, frozenset()) or frozenset()
    uses = tuple(
        Use(
            memory,
            reads=memory in flow.read,
            writes=any(each.action != "load" for each in found),
            pointwise=all(e.indices == index and not e.atomic for e in found),
            overwrites=memory in overwritten,
        )
        for memory, found in sorted(by_memory.items(), key=lambda pair: pair[0].position)
    )
    proof = prove(kernel)
    simplified, limits = kernel.body, frozenset[Linear]()
    if not kernel.group_size:
        simplified, limits = interior(kernel.body, proof.requirements)
    work = [
        e for e in everything if not (isinstance(e, tree.Require) and e.check in proof.requirements)
    ]
    loops = sum(isinstance(each, tree.For | tree.While) for each in everything)
    return Summary(
        key=hashlib.sha256(ascii(kernel).encode()).hexdigest(),
        kernel=kernel,
        uses=uses,
        scalars=tuple(dict.fromkeys(each for each in leaves if isinstance(each, tree.Scalar))),
        interior=simplified,
        limits=limits,
        proof=proof,
        has_boundary=simplified != proof.unchecked,
        size=sum(map(weight, work)) + loops * _SIZE_OF_A_LOOP,
        flat=not any(isinstance(each, tree.Index) for each in leaves)
        and all(use.pointwise or not use.memory.ndim for use in uses),
    )


_Stored = frozenset[tree.Memory]


class _StoreTracker:
    """Finds the buffers whose earlier contents are read, and those that every item overwrites."""

    def __init__(self, index: tuple[tree.Index, ...]) -> None:
        self.read: set[tree.Memory] = set()
        self._index = index
        self._exits: dict[int, list[_Stored | None]] = {}

    def block(self, block: tree.Block, before: _Stored) -> _Stored | None:
        """The buffers whose own element is surely stored by its end, if that is reachable."""
        stored: _Stored | None = before
        for statement in block:
            if stored is None:
                break
            match statement:
                case tree.Access(action=action, memory=memory):
                    own = statement.indices in (self._index, ())
                    if action == "store":
                        stored |= {memory} if own else set()
                    elif not (own and action == "load" and memory in stored):
                        self.read.add(memory)
                case tree.If():
                    arms = statement.body, statement.otherwise
                    stored = _common([self.block(arm, stored) for arm in arms])
                case tree.For() | tree.ForItems() | tree.While():
                    self.block(statement.body, stored)
                case tree.Labelled():
                    end = self.block(statement.body, stored)
                    stored = _common([end, *self._exits.pop(statement.label, [])])
                case tree.Leave():
                    self._exits.setdefault(statement.label, []).append(stored)
                    stored = None
        return stored


def _common(ends: list[_Stored | None]) -> _Stored | None:
    reached = [end for end in ends if end is not None]
    return reached[0].intersection(*reached) if reached else None
