"""Ordering work on shared arrays, across streams.

A *claim* says that one owner (a queue, or an instance of a plan) reads or writes one region of an
array, and at which position it last did. New work waits for the claims that conflict with its own,
and inherits the errors of those that wrote. A claim is *up to date* until another owner's
conflicts with it. Until then, repeating the access needs no wait, and only notes the new position.

A region is *tainted* if its values come from a run that has failed, or still may. Reading it raises
that run's error, however often, until it is overwritten.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, cast

from runtime.model.buffer import Buffer
from runtime.model.regions import Box, Coverage, Regions, box_holds, boxes_meet
from runtime.model.storage import Storage
from runtime.streams.ordered_stream import OrderedStream
from runtime.streams.point import ErrorCheck, Outcome

_PRUNE_AFTER = 64  # new claims on one storage


class ErrorSource(Protocol):
    def error_check(self, position: int, reader_position: int) -> ErrorCheck | None:
        """A check that gives a later reader its errors up to `position`, if it can have any."""


class Claim:
    __slots__ = ("errors", "owner", "position", "stream", "up_to_date", "writing")

    def __init__(self, owner: object, stream: OrderedStream, writing: bool) -> None:
        self.owner, self.stream, self.writing = owner, stream, writing
        self.position, self.up_to_date = 0, False
        self.errors: ErrorSource | None = None
        """The batch of its last use. A plan's run has none: its errors go to its own caller."""


Claims: TypeAlias = Mapping[Claim, Buffer]
_Table: TypeAlias = Regions[dict[object, Claim]]


class _Taint:
    def __init__(self, box: Box, outcome: Outcome, only_stale: bool) -> None:
        self.box, self.outcome, self.overwritten = box, outcome, Coverage()
        self.only_stale = only_stale
        """If so, the region holds no junk: the command that would have written it is skipped."""

    def applies_to(self, box: Box) -> bool:
        return boxes_meet(self.box, box) and not self.overwritten.holds(box)


class ClaimedStorage(Storage):
    """Storage with the claims on it. Except for `claim`, callers hold the engine's lock."""

    aliases: weakref.WeakSet[ClaimedStorage] | tuple[()] = ()
    """Other storages over some of the same memory. Only sharing with a library makes those."""
    taints: Sequence[_Taint] = ()
    _tables: tuple[_Table, _Table] | None = None  # the readers and the writers, by region and owner
    _until_pruning = _PRUNE_AFTER

    def claim(self, box: Box, owner: object, stream: OrderedStream, writing: bool) -> Claim:
        """The owner's claim on a region. It takes effect when it is passed to `order`."""
        try:
            return self._tables[writing].values[box][owner]  # type: ignore[index]
        except (KeyError, TypeError):
            with stream.engine.lock:
                self._until_pruning -= 1
                if not self._until_pruning:
                    self._prune()
                self._enter(box, claim := Claim(owner, stream, writing))
            return claim

    def _enter(self, box: Box, claim: Claim) -> None:
        if not all(box):
            return
        self._tables = self._tables or (Regions(), Regions())
        table = self._tables[claim.writing]
        if box not in table.values:
            table.add(box, {})
        # Take over any claim that its owner has made since this one was pruned.
        if (twin := table.values[box].get(claim.owner, claim)) is not claim:
            claim.position, claim.errors, twin.up_to_date = twin.position, twin.errors, False
        table.values[box][claim.owner] = claim

    def _conflicts(self, box: Box | None, writing: bool) -> Iterator[tuple[_Table, Box, Claim]]:
        """The claims that an access to `box`, or with None to all of it, conflicts with."""
        for table in self._tables[not writing :] if self._tables else ():
            for other in list(table.values) if box is None else table.meeting(box):
                for claim in list(table.values[other].values()):
                    yield table, other, claim

    def _prune(self) -> None:
        """Forget the claims whose work has ended well. Their owners may be long gone."""
        kept = 0
        for table, box, claim in self._conflicts(None, True):
            errors = claim.errors and claim.errors.error_check(claim.position, 0)
            if errors or claim.position > claim.stream.progress[0]:
                kept += 1
            else:
                _forget(table, box, claim)
        self._until_pruning = _PRUNE_AFTER + kept

    def earlier_claims(self, box: Box, claim: Claim) -> Iterator[Claim]:
        """Enter a claim, and give other owners' that it must follow. Those go out of date."""
        if not all(box):
            return
        self._enter(box, claim)
        for storage in (self, *self.aliases):
            region = box if storage is self else None
            for table, other_box, other in storage._conflicts(region, claim.writing):
                if other.owner is not claim.owner:
                    other.up_to_date = False
                    if claim.writing and storage is self and box_holds(box, other_box):
                        _forget(
                            table, other_box, other
                        )  # later work waits for the new claim instead
                    yield other

    def add_alias(self, other: ClaimedStorage) -> None:
        for one, two in ((self, other), (other, self)):
            one.aliases = one.aliases or weakref.WeakSet()
            one.aliases.add(two)
            for _, _, claim in one._conflicts(None, True):
                claim.up_to_date = False

    def tainting_runs(self, box: Box) -> list[Outcome]:
        """The runs that have failed or still may, and that the values in `box` come from."""
        self.taints = [taint for taint in self.taints if not taint.outcome.succeeded]
        return [taint.outcome for taint in self.taints if taint.applies_to(box)]

    def taint(self, box: Box, outcome: Outcome, only_stale: bool = False) -> None:
        def already_covers(taint: _Taint) -> bool:
            fails_too = taint.outcome is outcome or taint.outcome.failure is not None
            lasts = taint.only_stale <= only_stale and not taint.overwritten
            return fails_too and lasts and box_holds(taint.box, box)

        if all(box) and not any(map(already_covers, self.taints)):
            self.taints = [*self.taints, _Taint(box, outcome, only_stale)]
            for _, _, claim in self._conflicts(box, True):
                claim.up_to_date = False

    def overwrite(self, box: Box, partly: bool = False) -> bool:
        """Lift the taints from a region, and say whether it had any. Junk needs a whole write."""
        lifted = [
            each for each in self.taints if each.applies_to(box) and each.only_stale >= partly
        ]
        for taint in lifted:
            taint.overwritten.add(box)
        self.taints = [each for each in self.taints if not each.overwritten.holds(each.box)]
        return bool(lifted)


def _forget(table: _Table, box: Box, claim: Claim) -> None:
    claim.up_to_date = False
    del table.values[box][claim.owner]
    if not table.values[box]:
        table.remove(box)


def claimed(buffer: Buffer) -> ClaimedStorage:
    return cast(ClaimedStorage, buffer.storage)


def claims_on(
    reads: Iterable[Buffer], writes: Iterable[Buffer], owner: object, stream: OrderedStream
) -> dict[Claim, Buffer]:
    return {
        claimed(buffer).claim(buffer.bounds, owner, stream, writing): buffer
        for buffers, writing in ((reads, False), (writes, True))
        for buffer in buffers
    }


def order(
    claims: Claims, stream: OrderedStream, expect: Callable[[ErrorCheck], None]
) -> list[Outcome]:
    """Make `stream` wait for the work that conflicts, and pass the errors to inherit to `expect`.

    Gives the runs that taint what is read. The claims are left at the stream's next position. The
    caller keeps the engine's lock until it has queued its work, so claims are served in order.
    """
    waits: dict[OrderedStream, int] = {}
    writers: dict[ErrorSource, int] = {}
    tainting_runs: list[Outcome] = []
    for claim, buffer in claims.items():
        if claim.up_to_date:
            continue
        storage, box = claimed(buffer), buffer.bounds
        tainted = storage.tainting_runs(box) if storage.taints else []
        tainting_runs += [] if claim.writing else tainted
        up_to_date = not tainted
        for other in storage.earlier_claims(box, claim):
            waits[other.stream] = max(waits.get(other.stream, 0), other.position)
            if other.writing and other.errors and other.errors.error_check(other.position, 0):
                writers[other.errors] = max(writers.get(other.errors, 0), other.position)
                up_to_date = False  # each use must inherit that error afresh
        claim.up_to_date = up_to_date
    for source, position in waits.items():
        stream.follow(source, position)
    for claim in claims:
        claim.position = stream.accepted + 1
    for errors, position in writers.items():
        if check := errors.error_check(position, stream.accepted + 1):
            expect(check)
    tainting_runs = list(dict.fromkeys(tainting_runs))
    for outcome in tainting_runs:
        expect(outcome.check(stream.accepted + 1))
    return tainting_runs


def overwrite(regions: Iterable[Buffer], own_outcome: Callable[[], Outcome] | None) -> None:
    """Lift the taints from regions that some work replaces. If the work could fail, and so leave
    the old values there, they stay tainted until `own_outcome` is a success."""
    for buffer in regions:
        storage = claimed(buffer)
        if storage.taints and storage.overwrite(buffer.bounds) and own_outcome:
            storage.taint(buffer.bounds, own_outcome())


class Results(NamedTuple):
    """The regions that a command computes afresh. All its other writes are updates in place, which
    are never tainted, so that one bad request does not poison shared state."""

    replaced: Sequence[Buffer] = ()
    """No old value survives in these."""
    refreshed: Sequence[Buffer] = ()
    """It writes these, perhaps only in part, and does not read them."""

    def spread_taints(
        self, tainting_runs: Sequence[Outcome], own_outcome: Callable[[], Outcome] | None
    ) -> None:
        """Lift their old taints, and give them those of the command's inputs."""
        overwrite(self.replaced, own_outcome)
        for buffer in self.refreshed:
            if claimed(buffer).taints:
                claimed(buffer).overwrite(buffer.bounds, partly=True)
        for outcome in tainting_runs:
            for buffer in self.replaced:
                claimed(buffer).taint(buffer.bounds, outcome)
            for buffer in self.refreshed:
                claimed(buffer).taint(buffer.bounds, outcome, only_stale=True)
