"""Decides, for one launch, which updates must be atomic and whether it has a race to refuse."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, cast

from runtime.language import tree
from runtime.language.analysis.integer_flow import EXTENT
from runtime.language.analysis.races.collisions import Collision, Region, collision
from runtime.language.analysis.races.guards import with_plain_guards
from runtime.language.analysis.races.terms import Term, Terms, Touch
from runtime.language.analysis.races.updates import Update, find_updates
from runtime.language.types import INT
from runtime.model.size import Size

_MOST_QUESTIONS = 1000  # for one launch, so that it stays quick; any more are answered "maybe"
_REMEMBERED = 256  # launches

_Ask = Callable[[Touch, Touch], Collision]


class Race(Exception):
    def __init__(self, message: str, *touches: Touch) -> None:
        super().__init__(f"{message}. If you know it is harmless, use @kernel(check_races=False)")
        self.statements = [each.access for each in touches]


def _watched(kernel: tree.Tree) -> set[tree.Memory]:
    """The buffers that are both read and written, unless each item keeps to its own row."""
    by_memory = defaultdict(list)
    for access in tree.accesses(kernel.body):
        if access.memory.space != "private":
            by_memory[access.memory].append(access)
    watched = set()
    for memory, accesses in by_memory.items():
        columns = [set(each) for each in zip(*[e.indices for e in accesses], strict=True)]
        own = all({tree.Index(axis)} in columns for axis in range(kernel.rank))
        if not own and len({"atomic" if e.atomic else e.action for e in accesses}) > 1:
            watched.add(memory)
    return watched


def _writes(touches: list[Touch]) -> defaultdict[tree.Memory, list[Touch]]:
    writes = defaultdict(list)
    for touch in touches:
        if touch.access.action != "load":
            writes[touch.access.memory].append(touch)
    return writes


def _conflicts(
    touches: list[Touch], is_atomic: Callable[[Touch], bool]
) -> Iterator[tuple[Touch, Touch]]:
    """Each access that reads, with each write that is not atomic together with it."""
    writes = _writes(touches)
    for read in touches:
        for write in writes[read.access.memory] if read.access.action != "store" else ():
            if not (is_atomic(read) and is_atomic(write)):
                yield read, write


def races(kernel: tree.Tree) -> Races | None:
    """None if no launch of the kernel can have one, as for most."""
    watched = _watched(kernel)
    return Races(kernel, watched) if watched else None


class Races:
    """`atomic_updates` takes the values of `lengths` and of `scalars`, which decide the indices."""

    def __init__(self, kernel: tree.Tree, watched: set[tree.Memory]) -> None:
        self.kernel = kernel = replace(kernel, body=with_plain_guards(kernel.body, watched))
        """The form of the kernel that the updates are found in."""
        self._terms = Terms(kernel, watched)
        self._touches = touches = self._terms.touches
        elements = {id(e.access): (e.access.memory, e.element) for e in touches}
        # Making one half of a swap atomic would gain nothing.
        moved = {source for each in touches if (source := self._moved_from(each))}
        found_updates = find_updates(kernel.body, elements)
        self._updates = [each for each in found_updates if elements[id(each.load)] not in moved]
        self._update_of = {number: each for each in self._updates for number in each.accesses}
        self._writes = _writes(touches)
        self._item_loops = {
            id(access): id(loop)
            for loop in tree.statements(kernel.body)
            if isinstance(loop, tree.ForItems)
            for access in tree.accesses(loop.body)
        }
        self._regions: dict[int, Region] = {}
        hulls: dict[object, Region] = {}
        every = list(itertools.chain(touches, *self._terms.first_passes))
        for touch in every:
            self._regions[id(touch)] = new = self._region(touch)
            old = hulls.get(new[:4], new)
            low, high = tuple(map(min, old.low, new.low)), tuple(map(max, old.high, new.high))
            hulls[new[:4]] = new._replace(low=low, high=high)
        self._hulls = hulls
        """Accesses that differ only by constant offsets, as one region."""

        roots = [term for e in every for term in (*e.element, e.reached, e.phase)]
        found = [each.detail for each in self._terms.beneath(*roots) if each.operation == "scalar"]
        found += [length for memory in watched if not memory.lengths for length in memory.shape]
        found += [tree.Scalar(EXTENT, axis, INT) for axis in range(kernel.rank)]
        inputs = dict.fromkeys(cast(list[tree.Scalar], found))
        self.lengths = [each for each in inputs if each.axis is not None]
        self.scalars = [each for each in inputs if each.axis is None and each.type.kind in "biu"]
        self._free_of_collisions = lru_cache(_REMEMBERED)(self._is_free_of_collisions)
        self._decision = lru_cache(_REMEMBERED)(self._decide)

    def atomic_updates(
        self, lengths: tuple[Any, ...], scalars: tuple[Any, ...]
    ) -> tuple[Update, ...]:
        """Or raises `Race`. An answer that holds for all values is kept for all of them."""
        if self._free_of_collisions(()) or self._free_of_collisions(lengths):
            return ()
        return self._decision(lengths + scalars)

    def _region(self, touch: Touch) -> Region:
        bases, offsets = [], []
        for number in touch.element:
            offset, terms = 0, self._terms.terms
            while (term := terms[number]).operation in ("add", "subtract") and term.type.signed_64:
                if (last := terms[term.operands[1]]).operation != "constant":
                    break
                offset += cast(int, last.detail) * (1 if term.operation == "add" else -1)
                number = term.operands[0]
            bases.append(number)
            offsets.append(offset)
        return Region(
            touch.access.memory,
            tuple(bases),
            touch.reached,
            touch.phase,
            tuple(offsets),
            tuple(offsets),
        )

    def _asker(self, values: Iterable[Any]) -> _Ask:
        """What answers for a launch with these first few of `lengths` and `scalars`."""
        known = dict(zip(self.lengths + self.scalars, values, strict=False))
        asked = itertools.count()

        @cache
        def of_regions(first: Region, second: Region) -> Collision:
            if next(asked) >= _MOST_QUESTIONS:
                return Collision.MAYBE
            return collision(self.kernel, self._terms.terms, known, first, second)

        def ask(first: Touch, second: Touch) -> Collision:
            regions = self._regions[id(first)], self._regions[id(second)]
            return of_regions(*[self._hulls[each[:4]] for each in regions]) and of_regions(*regions)

        return ask

    def _is_free_of_collisions(self, lengths: tuple[Any, ...]) -> bool:
        pairs = _conflicts(self._touches, lambda touch: touch.access.atomic)
        return not any(itertools.starmap(self._asker(lengths), pairs))

    def _decide(self, values: tuple[Any, ...]) -> tuple[Update, ...]:
        """An update is atomic if it could collide at any sizes. Refusals go by their maxima."""
        ask = self._asker(values)
        shared = {
            self._update_of[id(store.access)]
            for writes in self._writes.values()
            for store in writes
            if id(store.access) in self._update_of and self._is_shared(store, ask)
        }
        if any(isinstance(each, Size) for each in values):
            ask = self._asker(each.max if isinstance(each, Size) else each for each in values)

        def is_atomic(touch: Touch) -> bool:
            return touch.access.atomic or self._update_of.get(id(touch.access)) in shared

        order = {id(touch): number for number, touch in enumerate(self._touches)}
        for read, write in _conflicts(self._touches, is_atomic):
            first, second = (self._update_of.get(id(each.access)) for each in (read, write))
            if self._same_element(read, write) and not (first and first is second):
                if is_atomic(write):
                    updates = write.access.action in ("store", "atomic_add")
                else:
                    updates = order[id(read)] < order[id(write)] and not self._only_moves(write)
                shares = updates and self._is_shared(write, ask) and self._is_shared(read, ask)
                if shares and not self._trusted(read, write, ask):
                    raise Race(_UNSAFE_UPDATE.format(read.access.memory.name), read, write)
            self._check_read(read, write, ask)
        for first_pass in filter(None, self._terms.first_passes):
            inside = {id(each.access) for each in first_pass}
            outside = [each for each in self._touches if id(each.access) not in inside]
            for read, write in _conflicts(first_pass + outside, is_atomic):
                if id(read.access) in inside or id(write.access) in inside:
                    self._check_read(read, write, ask)
        return tuple(each for each in self._updates if each in shared)

    def _check_read(self, read: Touch, write: Touch, ask: _Ask) -> None:
        """Refuse a read of what another item is seen to write."""
        if self._from_data(read) or self._from_data(write):
            racing = self._lacks_barrier(read, write) and ask(read, write) != Collision.NEVER
        else:
            racing = ask(read, write) == Collision.SEEN
        if racing:
            message = _GROUP_READ if self.kernel.group_size else _READ
            raise Race(message.format(read.access.memory.name), read, write)

    def _lacks_barrier(self, read: Touch, write: Touch) -> bool:
        """Whether only the host, which ends one loop over a group before the next, orders them."""
        loops = {self._item_loops.get(id(each.access)) for each in (read, write)}
        return read.access.memory.space == "local" and read.phase == write.phase and len(loops) > 1

    def _same_element(self, read: Touch, write: Touch) -> bool:
        spelling = self._terms.spelling
        return list(map(spelling, read.element)) == list(map(spelling, write.element))

    def _is_shared(self, touch: Touch, ask: _Ask) -> bool:
        """Whether another item may write its element."""
        return any(ask(touch, other) for other in self._writes[touch.access.memory])

    def _from_data(self, touch: Touch) -> bool:
        return any(each.operation == "load" for each in self._terms.beneath(*touch.element))

    def _source(self, load: Term) -> tree.Memory | None:
        return cast(tuple[tree.Memory, int], load.detail)[0] if load.operation == "load" else None

    def _moved_from(self, store: Touch) -> tuple[tree.Memory, tuple[int, ...]] | None:
        """The other element of the same buffer whose value it stores, if it does that."""
        value = None if store.stored is None else self._terms.terms[store.stored]
        if value and self._source(value) == store.access.memory and value.operands != store.element:
            return store.access.memory, value.operands
        return None

    def _only_moves(self, store: Touch) -> bool:
        """Whether it moves an element within its buffer whatever that holds, as a swap does."""
        tested = map(self._source, self._terms.beneath(store.reached))
        return bool(self._moved_from(store)) and store.access.memory not in tested

    def _trusted(self, read: Touch, write: Touch, ask: _Ask) -> bool:
        """A work group divides up its own elements, often in ways too hard to follow."""
        by_hand = self.kernel.group_size and not self._from_data(write)
        return bool(by_hand) and ask(read, write) != Collision.SEEN


_UNSAFE_UPDATE = (
    "items may share an element of {!r} that they read and update, and this cannot be made atomic. "
    "Compute its index once and read it once, into variables, and store to it before any other "
    "write or jump. Or use the old value that atomic_add, atomic_min or atomic_max returns"
)
_READ = (
    "one item reads an element of {!r} that another writes, which is a race. Write to another "
    "buffer, or split the work into two kernels; for a total, use a reducer such as Sum"
)
_GROUP_READ = (
    "one item reads an element of {!r} that another writes, which is a race. Within a group, put "
    "group.barrier() between the two; between groups, write to another buffer"
)
