"""Keeping an executable's launches pointed at the current run's addresses and sizes.

Launches are grouped by the inputs and outputs that they use. A group remembers the updates for the
addresses and sizes that it has met, since the pool hands out the same few blocks and callers repeat
their sizes. A run that changes nothing of a group's costs it one comparison.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from runtime.lowlevel import Launch, LaunchCommand, Sizes, Start, Storage
from scheduler.launching.memory import InstanceMemory, Location

_REMEMBERED_UPDATES = 4096  # for each group, within the two bounds below
_FEWEST_STATES, _MOST_STATES = 8, 256

Calls: TypeAlias = dict[Any, Callable[[], None]]
"""Prepared driver calls, in which an update replaces one entry."""

_address = attrgetter("address")


class Turn(NamedTuple):
    """What tells one pass from another, where a native graph's body holds several of a loop's."""

    gate: int = 0
    """The address of the bool without which its launches do nothing, or 0."""
    exchanged: Mapping[Storage, Storage] = {}
    """The storages whose memory it uses in place of some that its commands name."""
    repeated: bool = False
    """Whether its commands have launches in another pass too."""

    def with_gate(self, words: bytes) -> bytes:
        """The words of a launch in another turn, with this one's gate as the last."""
        return words[:-8] + self.gate.to_bytes(8, "little")


ONLY_TURN = Turn()


class _Site(NamedTuple):
    """One launch whose arguments may change from run to run."""

    key: Hashable
    command: LaunchCommand
    turn: Turn
    calls: Calls
    entry: Hashable
    prepare: Callable[[Launch], Callable[[], None]]


class _Change(NamedTuple):
    replacements: list[Callable[[], None]]
    size_errors: dict[Hashable, Exception]


class _LaunchGroup:
    def __init__(self, locations: list[Location]) -> None:
        self.locations = locations
        self.sites: list[_Site] = []
        self.state: tuple[int, ...] | None = None
        self.counted: tuple[int, ...] | None = None
        """Its state when updates were last counted."""
        self.known: dict[tuple[int, ...], _Change] = {}


class Launches:
    """Makes the launches of one executable, and updates those that go out of date."""

    def __init__(self, memory: InstanceMemory, starts: Mapping[Hashable, Start]) -> None:
        self._memory, self._starts = memory, starts
        self.names: list[str] = []
        self._groups: dict[tuple[frozenset[Storage], bool], _LaunchGroup] = {}
        self._all_groups, self._updates = self._groups.values(), 0

    def make(
        self,
        key: Hashable,
        command: LaunchCommand,
        turn: Turn = ONLY_TURN,
        sizes: Sizes | None = None,
    ) -> Launch:
        memory, start = self._memory, self._starts.get(key, "plain")
        context = memory.context(key) + (turn.gate,) * (start != "plain")
        address = partial(self._address_in, turn) if turn.exchanged else memory.address
        return memory.resources.loader.launch(command, address, sizes or {}, context, start)

    def _address_in(self, turn: Turn, storage: Storage) -> int:
        return self._memory.address(turn.exchanged.get(storage, storage))

    def track(
        self,
        key: Hashable,
        command: LaunchCommand,
        calls: Calls,
        entry: Hashable,
        prepare: Callable[[Launch], Callable[[], None]],
        turn: Turn = ONLY_TURN,
    ) -> None:
        """Whenever this launch is out of date, set `calls[entry]` to `prepare` of a new one."""
        self.names += [command.name] * (not turn.repeated)
        locations, sized = self._memory.locations, bool(command.variables)
        named = [buffer.storage for buffer in command.reads + command.writes]
        movable = {turn.exchanged.get(each, each) for each in named} & locations.keys()
        if movable or sized:
            watched = [*map(locations.__getitem__, movable), *[self._memory.sizes] * sized]
            group = self._groups.setdefault((frozenset(movable), sized), _LaunchGroup(watched))
            group.sites.append(_Site(key, command, turn, calls, entry, prepare))

    def update(self, sizes: Sizes) -> None:
        """Raises ValueError or IndexError if a command outside every loop cannot run."""
        for group in self._all_groups:
            if (state := tuple(map(_address, group.locations))) != group.state:
                change = group.known.get(state) or self._work_out(group, state, sizes)
                for replace in change.replacements:
                    replace()
                group.state = state

    def _work_out(self, group: _LaunchGroup, state: tuple[int, ...], sizes: Sizes) -> _Change:
        newer: dict[int, tuple[Calls, Calls]] = {}
        size_errors: dict[Hashable, Exception] = {}
        made: dict[tuple[Hashable, bool], Launch] = {}
        for key, command, turn, calls, entry, prepare in group.sites:
            try:
                alike = key, bool(turn.exchanged)  # such launches differ in their gates alone
                if key in self._starts and (launch := made.get(alike)):
                    launch = launch._replace(words=turn.with_gate(launch.words))
                else:
                    launch = made[alike] = self.make(key, command, turn, sizes)
            except (ValueError, IndexError) as error:
                if (loop := self._memory.layout.enclosing.get(key)) is None:
                    raise
                size_errors.setdefault(loop, error.with_traceback(None))
            else:
                newer.setdefault(id(calls), (calls, {}))[1][entry] = prepare(launch)
        room = min(max(_REMEMBERED_UPDATES // len(group.sites), _FEWEST_STATES), _MOST_STATES)
        if len(group.known) >= room:
            del group.known[next(iter(group.known))]
        group.known[state] = _Change([partial(a.update, b) for a, b in newer.values()], size_errors)
        return group.known[state]

    def size_errors(self) -> dict[Hashable, Exception]:
        """The loops whose bodies cannot run at these sizes, which is an error only if entered."""
        current = [group.known[group.state] for group in self._groups.values() if group.state]
        return {loop: error for change in current for loop, error in change.size_errors.items()}

    def count_updates(self) -> int:
        """The launches replaced so far, provided that this is called after each `update`."""
        for group in self._all_groups:
            self._updates += len(group.sites) * (group.state != group.counted)
            group.counted = group.state
        return self._updates

    def forget(self) -> None:
        """Assume nothing about the launches, since a failure may have interrupted an update."""
        for group in self._groups.values():
            group.state = None
