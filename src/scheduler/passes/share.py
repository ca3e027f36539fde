"""Reuse memory between allocations whose users the DAG already orders. No edge is added."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeVar

from runtime.lowlevel import Target
from scheduler.ir.dag import Ancestry, Dag

Key = TypeVar("Key")

_MAX_CANDIDATES = 48  # how many of the most recently freed ranges are tried
_MAX_PAIRS = 64  # the most ancestry queries spent on one candidate


class _SharedRange:
    def __init__(self) -> None:
        self.nbytes = self.offset = 0
        self.last_users: Sequence[int] = ()


def share_memory(
    dag: Dag, ancestry: Ancestry | None, needs: Mapping[Key, tuple[int, Sequence[int]]]
) -> tuple[dict[Key, int], int]:
    """An offset for each allocation, and the total bytes. With no `ancestry`, nothing is shared.

    `needs` gives each one's bytes and the positions of its users, in order of first use.
    """
    ranges: list[_SharedRange] = []
    placed: dict[Key, _SharedRange] = {}
    freed_after: dict[int, list[_SharedRange]] = {}
    free: dict[_SharedRange, None] = {}
    freed_until = 0
    for key, (nbytes, users) in needs.items():
        for position in range(freed_until, users[0]):
            free.update(dict.fromkeys(freed_after.pop(position, ())))
        freed_until = users[0]
        among = set(users)
        firsts = [user for user in users if among.isdisjoint(dag[user].after)]
        fitting = [
            shared
            for shared in itertools.islice(reversed(free), _MAX_CANDIDATES)
            if ancestry
            and len(firsts) * len(shared.last_users) <= _MAX_PAIRS
            and all(ancestry.surely_precedes(a, b) for a in shared.last_users for b in firsts)
        ]
        if fitting:
            shared = min(fitting, key=lambda each: abs(each.nbytes - nbytes))
            del free[shared]
        else:
            ranges.append(shared := _SharedRange())
        shared.nbytes = max(shared.nbytes, nbytes)
        shared.last_users = list(among.difference(*(dag[user].after for user in users)))
        placed[key] = shared
        freed_after.setdefault(users[-1], []).append(shared)
    total = 0
    for shared in ranges:
        shared.offset, total = total, total + Target.aligned(shared.nbytes)
    return {key: shared.offset for key, shared in placed.items()}, total
