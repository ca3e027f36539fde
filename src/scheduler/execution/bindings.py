"""What the executors share while they build an outline for one instance, and keep it current."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from runtime import RunQueue
from runtime.lowlevel import MAXIMA, Closable, Event, Launch, LaunchCommand, Storage, Stream
from scheduler.execution.instance import Instance
from scheduler.ir.control import Loop

_RECENT = 4

Native = TypeVar("Native", bound=Closable)


@dataclass(eq=False)
class _Site:
    """One launch whose arguments may change from run to run."""

    key: Hashable
    command: LaunchCommand
    replace: Callable[[Launch], None]
    storages: list[Storage]
    """Those of its storages that may move."""
    recent: dict[object, Launch] = field(default_factory=dict)
    """The pool hands out the same few addresses, and callers repeat their sizes."""


class Timer(NamedTuple):
    start: Event
    end: Event
    queue: RunQueue


class Piece(NamedTuple):
    """Device work that is issued in one go, and is ordered as a whole with its stream."""

    issue: Callable[[Stream], object]
    calls: int


class Bindings:
    """An executor's launches, with the addresses and sizes that they were last given."""

    def __init__(
        self, instance: Instance, chained: Mapping[Hashable, Hashable], timed: bool
    ) -> None:
        self.instance = instance
        self.chained = chained
        """The nodes that may start early, each with its predecessor."""
        self._chain_members = {*chained, *chained.values()}
        self.marks: dict[str, Event] = {}
        """For each output that has one, the event recorded once it is ready."""
        self.timers: dict[Hashable, Timer] | None = {} if timed else None
        self.timed: set[Hashable] = set()
        """The nodes whose timers the latest run has recorded."""
        self.launched: list[str] = []
        """The name of each kernel."""
        self.updates = 0
        self._natives: list[Closable] = []
        self._discard = weakref.finalize(self, instance.runner.engine.discard, self._natives)
        self._discard.atexit = False
        self._addresses = instance.addresses | dict.fromkeys(instance.movable, 0)
        self._version, self._sizes = -1, MAXIMA
        self.refusals: dict[Loop, Exception] = {}
        """The loops whose bodies cannot run at these sizes, which is an error only if they try."""
        self._users: dict[Storage, list[_Site]] = {storage: [] for storage in instance.movable}
        self._sized: list[_Site] = []
        self._stale: dict[_Site, None] = {}  # until an update has gone through

    def own(self, native: Native) -> Native:
        """Keep an event or a graph open until this is closed or dropped."""
        self._natives.append(self.instance.runner.engine.own(native))
        return native

    def close(self) -> None:
        """*Blocks.*"""
        self._discard.detach()
        self.instance.runner.engine.disown(self._natives)

    def event(self, timer: bool = False) -> Event:
        return self.own(self.instance.runner.engine.device.event(timer))

    def timer(self, key: Hashable, queue: RunQueue) -> Timer | None:
        if self.timers is None:
            return None
        self.timers[key] = Timer(self.event(True), self.event(True), queue)
        return self.timers[key]

    def launch(self, key: Hashable, command: LaunchCommand) -> Launch:
        instance = self.instance
        return instance.runner.loader.launch(
            command,
            self._addresses.__getitem__,
            self._sizes,
            instance.context(key),
            key in self._chain_members,
        )

    def watch(
        self, key: Hashable, command: LaunchCommand, replace: Callable[[Launch], None]
    ) -> None:
        """Have `replace` called with a new launch whenever this one is out of date."""
        self.launched.append(command.name)
        buffers, sized = command.reads + command.writes, command.variables
        storages = list({each.storage for each in buffers if each.storage in self._users})
        if storages or sized:
            site = _Site(key, command, replace, storages)
            for sites in [self._users[storage] for storage in storages] + [self._sized] * bool(
                sized
            ):
                sites.append(site)

    def _current(self, site: _Site) -> Launch:
        state = (*map(self._addresses.__getitem__, site.storages), *self._sizes.values())
        if state not in site.recent:
            if len(site.recent) == _RECENT:
                site.recent.clear()
            site.recent[state] = self.launch(site.key, site.command)
        return site.recent[state]

    def refresh(self) -> Callable[[Stream], None] | None:
        """The step that brings the launches up to date, if they are not."""
        instance = self.instance
        if self._version == instance.version:
            return None
        if self._sizes != instance.sizes:
            self._stale.update(dict.fromkeys(self._sized))
            self._sizes = instance.sizes
        for storage, sites in self._users.items():
            if self._addresses[storage] != instance.addresses[storage]:
                self._addresses[storage] = instance.addresses[storage]
                self._stale.update(dict.fromkeys(sites))
        updates, self.refusals = [], {}
        for site in self._stale:
            try:
                updates.append((site, self._current(site)))
            except (ValueError, IndexError) as error:
                if (loop := instance.blueprint.holders.get(site.key)) is None:
                    raise
                self.refusals.setdefault(loop, error)
        self.updates += len(updates)

        def update(stream: Stream) -> None:
            for site, launch in updates:
                site.replace(launch)
                del self._stale[site]
            self._version = -1 if self._stale else instance.version

        return update
