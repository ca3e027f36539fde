"""What ran, where and when."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

from scheduler.ir.dag import Added, Dag
from scheduler.planning.partition import Partition
from scheduler.reports import labels
from scheduler.reports.stream_map import StreamMap, place


class Timing(NamedTuple):
    """When one node ran. Times are in seconds, from the start of the run."""

    key: Hashable
    start: float
    duration: float
    stream: int
    group: tuple[Hashable, ...]
    """The nodes of its fused kernel, which all have that kernel's times. Empty if it ran alone."""
    loop: Hashable | None
    """The loop or condition that holds it. Its times are then those of the last pass it ran in."""
    waits: tuple[Hashable, ...]
    """The nodes on other streams that it waited for."""

    @property
    def end(self) -> float:
        return self.start + self.duration

    @property
    def label(self) -> str:
        return " + ".join(labels.names(self.group or [self.key]))


class Timings:
    """`timings[key]` is a node's `Timing`, and iterating gives them all.

    Nodes that were pruned, that only order, or whose loop made no pass, are absent.
    """

    def __init__(
        self,
        dag: Dag,
        partition: Partition,
        readings: Mapping[Hashable, tuple[float, float]],
        outputs: dict[str, Any],
    ) -> None:
        """`readings` has the start and the duration of each launch that ran."""
        placement = place(dag, partition)
        self._dag = placement.dag
        self.outputs = outputs
        """What `await plan(...)` would have given."""
        self.launches = sorted(_time(placement, readings), key=lambda each: each.start)
        """In order of starting, with a fused kernel once, under the key of its first member."""
        self.duration = max((each.end for each in self.launches), default=0.0)
        self._timings = {
            key: launch._replace(key=key)
            for launch in self.launches
            for key in launch.group or [launch.key]
        }
        self._by_text = {str(k): each for k, each in self._timings.items() if isinstance(k, Added)}

    def __getitem__(self, key: Hashable) -> Timing:
        if key not in self:
            raise KeyError(f"{key!r} is not a node that ran; it may have been pruned")
        return self._timings.get(key) or self._by_text[cast(str, key)]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._timings or key in self._by_text

    def __iter__(self) -> Iterator[Timing]:
        return iter(self._timings.values())

    def __len__(self) -> int:
        return len(self._timings)

    @property
    def costs(self) -> dict[Hashable, float]:
        """The duration of each of the graph's own nodes, for `Graph.compile(costs=...)`."""
        return {each.key: each.duration for each in self if not isinstance(each.key, Added)}

    @cached_property
    def critical_path(self) -> list[Hashable]:
        """The chain of dependent nodes that took longest, which no number of streams can shorten.

        It lists every member of a fused kernel, and a loop without its body.
        """
        dag, totals = self._dag, list[float]()
        for key, _, after, _ in dag:
            own = self[key].duration if key in self else 0
            totals.append(own + max((totals[each] for each in after), default=0))
        path: list[Hashable] = []
        candidates: Sequence[int] = range(len(dag))[::-1]  # of equals, the later ends the chain
        while candidates:
            key, _, candidates, members = dag[max(candidates, key=totals.__getitem__)]
            path += reversed(members or [key]) if key in self else []
        return path[::-1]

    def summary(self) -> str:
        unit, scale = labels.time_unit(self.duration)
        on_path = set(self.critical_path)
        critical = sum(each.duration for each in self.launches if each.key in on_path)
        streams = labels.count(len({each.stream for each in self.launches}), "stream")
        return (
            f"{labels.count(len(self), 'node')} on {streams} in {self.duration * scale:.2f} {unit};"
            f" critical path {critical * scale:.2f} {unit}"
        )


def _time(
    placement: StreamMap, times: Mapping[Hashable, tuple[float, float]], loop: Hashable = None
) -> Iterator[Timing]:
    dag, places = placement
    # A node that only orders has no times, so a wait for it is one for the last that it follows.
    stands_for: dict[Hashable, Hashable] = {}
    for node in dag:
        key, _, after, members = node
        stream, waits = places[key]
        earlier = [dag[each].key for each in after]
        if key not in times:
            timed = [stands_for[each] for each in earlier if each in stands_for]
            if timed:
                stands_for[key] = max(timed, key=lambda each: sum(times[each]))
            continue
        stands_for[key] = key
        waited = {*waits, *(each for each in earlier if each not in times)}
        sources = {stands_for[e]: None for e in earlier if e in waited and e in stands_for}
        waits = tuple(each for each in sources if places[each].stream != stream)
        yield Timing(key, *times[key], stream, members, loop, waits)
        if node.nested:
            yield from _time(StreamMap(node.nested.body, places), times, key)
