"""From a DAG to a schedule: list scheduling by critical path, then the fewest waits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from scheduler.ir.dag import Dag, Node, successors
from scheduler.planning.schedule import Schedule, Step


def lower(
    dag: Dag,
    streams: int,
    seconds: Callable[[Node], float],
    body: Callable[[Node], Schedule | None] = lambda node: None,
) -> Schedule:
    order, stream_of = _assign(dag, streams, [max(seconds(node), 1e-9) for node in dag])
    used = max(stream_of, default=-1) + 1
    waits = _waits(dag, order, stream_of, used)
    recorded = {earlier for each in waits for earlier in each}
    steps = [
        Step(
            dag[index].key,
            index,
            stream_of[index],
            tuple([dag[earlier].key for earlier in waits[index]]),
            index in recorded,
            dag[index].members,
            body(dag[index]),
        )
        for index in order
    ]
    return Schedule(tuple(steps), used)


def _assign(dag: Dag, streams: int, costs: list[float]) -> tuple[list[int], list[int]]:
    """Give the order of issue, and each node's stream."""
    remaining = costs.copy()  # the longest path from each node's start to the end
    for index, later in reversed(list(enumerate(successors(dag)))):
        remaining[index] += max([remaining[each] for each in later], default=0)
    # A node has more left to do than its successors, so this order is topological.
    urgent_first = sorted(range(len(dag)), key=lambda index: -remaining[index])

    stream_of, starts, ends = [0] * len(dag), [0.0] * len(dag), [0.0] * len(dag)
    free_at: list[float] = []
    tails: list[int] = []
    for index in urgent_first:
        after = dag[index].after
        ready = max([ends[each] for each in after], default=0)
        # Prefer a stream that ends in a predecessor, then a new one: neither adds a dependency.
        if continued := [each for each in after if tails[stream_of[each]] == each]:
            stream = stream_of[max(continued, key=ends.__getitem__)]
        elif len(tails) < streams:
            stream = len(tails)
            free_at.append(0)
            tails.append(index)
        else:
            soonest = min(free_at)
            near = (stream_of[e] for e in after if free_at[stream_of[e]] <= max(soonest, ready))
            stream = next(near, free_at.index(soonest))
        starts[index] = max(ready, free_at[stream])
        ends[index] = free_at[stream] = starts[index] + costs[index]
        stream_of[index], tails[stream] = stream, index
    # Streams share hardware queues, where work issued early that starts late blocks the rest.
    return sorted(urgent_first, key=starts.__getitem__), stream_of


def _waits(dag: Dag, order: list[int], stream_of: list[int], streams: int) -> list[Sequence[int]]:
    """Each node's waits. A stream's clock holds the latest step on each stream that it follows."""
    clocks = [[-1] * streams for _ in range(streams)]
    # Each node's clock. Nodes share these lists, so the entry for its own stream is not current.
    clock_at: list[list[int]] = [[]] * len(dag)
    time_of = [0] * len(dag)
    waits: list[Sequence[int]] = [()] * len(dag)
    for time, index in enumerate(order):
        stream, needed = stream_of[index], []
        clock = clocks[stream]
        # A later step can imply an earlier one, and never the reverse.
        for earlier in sorted(dag[index].after, key=time_of.__getitem__, reverse=True):
            other = stream_of[earlier]
            if other != stream and clock[other] < time_of[earlier]:
                needed.append(earlier)
                clock = list(map(max, clock, clock_at[earlier]))
                clock[other] = time_of[earlier]
        clocks[stream] = clock_at[index] = clock
        time_of[index], waits[index] = time, needed[::-1]
    return waits
