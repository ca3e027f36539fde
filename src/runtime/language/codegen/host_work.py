"""The members that `Work` has only on the host. They tell launch_host.hpp how best to run it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from runtime.language import tree
from runtime.language.analysis.bounds import weight
from runtime.language.analysis.lockstep import vectorises
from runtime.language.analysis.summary import Summary
from runtime.language.analysis.tallies import tallies
from runtime.language.codegen.arguments import BufferParameter, Word
from runtime.language.codegen.emit import braced

_Parts = Sequence[tuple[Summary, tuple[int, ...]]]
_LONG_CHAIN = 32  # operations; a processor overlaps shorter ones of neighbouring items by itself
_SIDE_BY_SIDE = 2  # the operations for each of a chain's, beyond which there is enough to overlap


def host_members(
    parts: _Parts, buffers: Sequence[BufferParameter], words: Sequence[Word]
) -> tuple[list[Word], list[str]]:
    """`words` with each tally declared as one, and the lines to add to `Work`."""
    tallied, streamed = set(range(len(buffers))), set(range(len(buffers)))
    for summary, numbers in parts:
        own = tallies(summary.kernel.body)
        for number, use in zip(numbers, summary.uses, strict=True):
            tallied -= set() if use.memory in own else {number}
            streamed -= set() if use.pointwise and buffers[number].unit_stride else {number}
    streamed -= {number for number, each in enumerate(buffers) if each.private or not each.ndim}
    tallied &= {number for _, numbers in parts for number in numbers}

    def each_of(name: str, numbers: set[int]) -> list[str]:
        head = f"template <class Use> AB_INLINE void {name}(Use use) const"
        return braced(head, [f"use(buffer{number});" for number in sorted(numbers)])

    names = tuple(f" buffer{number}" for number in tallied)
    declared = [
        word._replace(member=word.member.replace("View", "Tally"))
        if word.member.endswith(names)
        else word
        for word in words
    ]
    return declared, [
        f"static constexpr bool LONG_CHAIN = {str(is_long_chain(parts)).lower()};",
        *each_of("each_tally", tallied),
        *each_of("each_stream", streamed),
    ]


def is_long_chain(parts: _Parts) -> bool:
    """Whether a vector of items mostly waits for one floating-point result after another."""
    depths: dict[Hashable, int] = {}
    """Of each variable and buffer number: the longest run of operations that leads to it."""
    operations = 0

    def depth(value: tree.Expression) -> int:
        if not isinstance(value, tree.Apply):
            return depths.get(value, 0)
        return max(map(depth, value.operands), default=0) + (value.type.kind == "f")

    if not all(vectorises(summary.interior) for summary, _ in parts):
        return False
    for summary, numbers in parts:
        buffer = {use.memory: number for use, number in zip(summary.uses, numbers, strict=True)}
        for each in tree.statements(summary.interior):
            deepest = max(map(depth, tree.operands(each)), default=0)
            operations += weight(each) - isinstance(each, tree.Access)
            if isinstance(each, tree.Access):
                place = buffer.get(each.memory, each.memory)
                depths[each.target or place] = depths.get(place, 0) if each.target else deepest
            elif isinstance(each, tree.Assign):
                depths[each.target] = deepest
    longest = max(depths.values(), default=0)
    return longest >= _LONG_CHAIN and operations <= _SIDE_BY_SIDE * longest
