"""The memory and streams of one instance of a plan. It knows nothing about any run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime import Array
from runtime.lowlevel import Block, OrderedStream, Resources, Sizes, Storage
from scheduler.planning.layout import PlanLayout


class Share(NamedTuple):
    """The part of a plan's block that one instance has."""

    block: Block
    offset: int


@dataclass(eq=False, slots=True)
class Location:
    """Where an input or an output is in the current run."""

    address: int = 0
    redirected: bool = True
    """Whether an input is anywhere but in the instance's own memory."""

    def move(self, address: int, run: Any) -> None:
        """Have the launches of the run's instance brought up to date, if this is a change."""
        if self.address != address:
            self.address, self.redirected, run.instance.up_to_date_for = address, True, None


class InstanceMemory:
    def __init__(
        self,
        resources: Resources,
        layout: PlanLayout,
        constants: Mapping[Storage, Array],
        device: Share,
        pinned: Share,
    ) -> None:
        self._streams: dict[tuple[Hashable, ...], OrderedStream] = {}
        self.resources, self.layout = resources, layout
        self._kept_alive = device.block, constants
        self.device_base = device.block.address + device.offset
        self.pinned_base = pinned.block.address + pinned.offset
        self._pinned = pinned.block.view((layout.pinned_bytes,), np.dtype(np.uint8), pinned.offset)

        self._fixed = {storage: self.device_base + at for storage, at in layout.offsets.items()}
        self._fixed |= {storage: self.pinned_base + at for storage, at in layout.pinned.items()}
        self._fixed |= {storage: array.address for storage, array in constants.items()}
        for array in layout.array_reads + layout.array_writes:
            self._fixed[array.storage] = resources.locate(array.storage)
        self.sizes = Location()
        """A number for the current sizes, which launches depend on as they do on an address."""
        self.locations = {storage: Location() for storage in layout.movable}

        self.statuses = self._words(layout.status_offset, len(layout.fallible))
        """A word for each command that can fail, in which it reports how."""
        self.statuses[:] = 0
        table = []
        for later in layout.links.values():
            table += [0, len(later), *(self.device_base + layout.guards[key] for key in later)]
        self._words(layout.pinned_table, layout.table_words)[:] = table

    def __del__(self) -> None:
        for stream in self._streams.values():
            self.resources.streams.give_back(stream)

    def _words(self, offset: int, count: int) -> NDArray[np.uint64]:
        return self._pinned[offset : offset + 8 * count].view(np.uint64)

    def stream(self, path: tuple[Hashable, ...] = (0,)) -> OrderedStream:
        """A stream, named by its place in the nested schedules. A run ends on the default one."""
        if path not in self._streams:
            self._streams[path] = self.resources.streams.take()
        return self._streams[path]

    def address(self, storage: Storage) -> int:
        location = self.locations.get(storage)
        return self._fixed[storage] if location is None else location.address

    def context(self, key: Hashable) -> tuple[int, ...]:
        """The workspace, status and guard addresses of one launch, and then those of its tails."""
        layout = self.layout
        own = (
            self.device_base + layout.workspaces[key] if key in layout.workspaces else 0,
            self.pinned_base + layout.statuses[key] if key in layout.statuses else 0,
            self.device_base + layout.guards[key] if key in layout.guards else 0,
        )
        return sum(map(self.context, layout.tails[key]), own) if key in layout.tails else own

    def pinned_view(self, storage: Storage, offset: int, sizes: Sizes) -> NDArray[Any]:
        return np.ndarray(storage.shape_at(sizes), storage.dtype, self._pinned, offset)

    def flag(self, storage: Storage) -> bool:
        return bool(self._pinned[self.layout.pinned[storage]])

    def set_flag(self, storage: Storage, value: bool) -> None:
        self._pinned[self.layout.pinned[storage]] = value

    def reset(self) -> None:
        """Clear the guard flags and the reductions' counters, which a failure may have left set."""
        layout, stream = self.layout, self.stream()
        table = self.pinned_base + layout.pinned_table, self.device_base + layout.table

        def issue() -> None:
            stream.native.zero(self.device_base, layout.workspace_bytes)
            stream.native.copy(*table, 8 * layout.table_words)

        stream.enqueue(issue, calls=2)
