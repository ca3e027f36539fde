"""A typed tree together with all that launches and graphs need to know about it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from runtime.language.analysis.bounds import Narrowing, Proof, prove, weight
from runtime.language.analysis.interior import interior
from runtime.language.analysis.linear import Linear
from runtime.language.analysis.lockstep import Lockstep, lockstep
from runtime.language.analysis.races import Race, races
from runtime.language.tree import (
    Access,
    Block,
    Expression,
    For,
    If,
    Index,
    Items,
    Leave,
    Loop,
    Memory,
    Scalar,
    Scope,
    Tree,
    expressions,
    operands,
    statements,
)


class Use(NamedTuple):
    """How a kernel uses one buffer argument."""

    memory: Memory
    reads: bool
    writes: bool
    pointwise: bool
    """Only by loads and stores at the item's own index."""
    overwrites: bool
    """Every item stores at its own index, or to the one element of a 0-d buffer."""


@dataclass(frozen=True, eq=False)
class Body:
    key: str
    """Equal for equal trees."""
    tree: Tree
    uses: tuple[Use, ...]
    scalars: tuple[Scalar, ...]
    interior: Block
    limits: frozenset[Linear]
    """`interior` may stand for the tree's body in items for which none of these is negative."""
    proof: Proof
    edges: bool
    """Whether `interior` is any different from `proof.unchecked`."""
    size: int
    """The simple operations in its text, or a large number if it has loops."""
    flat: bool
    """Whether it means the same when the extent and its buffers are all flattened."""

    @cached_property
    def races(self) -> tuple[Race, ...]:
        return races(self.tree)

    @cached_property
    def narrowings(self) -> list[Narrowing]:
        """The proof's, numbered by `scalars`."""
        number = self.scalars.index
        return [
            Narrowing(value.numbered(number), type, tuple(each.numbered(number) for each in guards))
            for value, type, guards in self.proof.narrowings
        ]

    @cached_property
    def lockstep(self) -> Lockstep:
        """`interior`, for a strip of items."""
        return lockstep(self.interior, self.tree.rank)

    @cached_property
    def rim_lockstep(self) -> Lockstep:
        """`proof.unchecked`, for a strip in the interior's columns but in any row."""
        block, limits = interior(self.proof.unchecked, self.tree.rank - 1)
        return lockstep(block if limits <= self.limits else self.proof.unchecked, self.tree.rank)


_SIZE_OF_A_LOOP = 1000


def analyse(tree: Tree) -> Body:
    index = tuple(map(Index, range(tree.rank)))
    everything = list(statements(tree.body))
    accesses: dict[Memory, list[Access]] = {}
    evaluated: list[Expression] = []
    for statement in everything:
        own = isinstance(statement, Access) and statement.indices == index
        evaluated += operands(statement)[len(index) if own else 0 :]
        if isinstance(statement, Access) and not statement.memory.local:
            accesses.setdefault(statement.memory, []).append(statement)
    leaves = list(expressions(*evaluated))

    flow = _Flow(index)
    overwritten = flow.block(tree.body, frozenset()) or frozenset()
    uses = tuple(
        Use(
            memory,
            reads=memory in flow.read,
            writes=any(each.action != "load" for each in found),
            pointwise=all(e.indices == index and e.action in ("load", "store") for e in found),
            overwrites=memory in overwritten,
        )
        for memory, found in sorted(accesses.items(), key=lambda pair: pair[0].position)
    )
    simplified, limits = (tree.body, frozenset()) if tree.group_size else interior(tree.body)
    proof = prove(tree)
    loops = sum(isinstance(each, For | Loop) for each in everything)
    return Body(
        key=hashlib.sha256(ascii(tree).encode()).hexdigest(),
        tree=tree,
        uses=uses,
        scalars=tuple(dict.fromkeys(each for each in leaves if isinstance(each, Scalar))),
        interior=simplified,
        limits=limits,
        proof=proof,
        edges=simplified != proof.unchecked,
        size=sum(map(weight, everything)) + loops * _SIZE_OF_A_LOOP,
        flat=not any(isinstance(each, Index) for each in leaves)
        and all(use.pointwise or not use.memory.ndim for use in uses),
    )


_Stored = frozenset[Memory]


class _Flow:
    """Tracks which buffers an item is sure to have stored its own element of."""

    def __init__(self, index: tuple[Index, ...]) -> None:
        self.read: set[Memory] = set()
        self._index = index
        self._exits: dict[int, list[_Stored | None]] = {}

    def block(self, block: Block, before: _Stored) -> _Stored | None:
        """None if nothing reaches its end."""
        stored: _Stored | None = before
        for statement in block:
            if stored is None:
                break
            match statement:
                case Access(action=action, memory=memory):
                    own = statement.indices in (self._index, ())
                    if action == "store":
                        stored |= {memory} if own else set()
                    elif not (own and action == "load" and memory in stored):
                        self.read.add(memory)
                case If():
                    ends = [
                        self.block(arm, stored) for arm in (statement.body, statement.otherwise)
                    ]
                    stored = _common(ends)
                case For() | Items() | Loop():
                    self.block(statement.body, stored)
                case Scope():
                    end = self.block(statement.body, stored)
                    stored = _common([end, *self._exits.pop(statement.label, [])])
                case Leave():
                    self._exits.setdefault(statement.label, []).append(stored)
                    stored = None
        return stored


def _common(ends: list[_Stored | None]) -> _Stored | None:
    reached = [end for end in ends if end is not None]
    return reached[0].intersection(*reached) if reached else None
