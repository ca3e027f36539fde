"""Share memory among things that the DAG already orders. No edge is added."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeVar

from runtime.lowlevel import aligned
from scheduler.ir.dag import Ancestry, Dag

Key = TypeVar("Key")

_MAX_TRIES = 48  # of the slots vacated last
_MAX_PAIRS = 64


class _Slot:
    def __init__(self) -> None:
        self.nbytes = self.offset = 0
        self.last_users: Sequence[int] = ()


def share_memory(
    dag: Dag, ancestry: Ancestry | None, needs: Mapping[Key, tuple[int, Sequence[int]]]
) -> tuple[dict[Key, int], int]:
    """Offsets for things given as their bytes and their users, in order of first use; the total.

    With no `ancestry`, nothing is shared.
    """
    slots: list[_Slot] = []
    homes: dict[Key, _Slot] = {}
    vacating: dict[int, list[_Slot]] = {}
    vacant: dict[_Slot, None] = {}
    swept = 0
    for key, (nbytes, users) in needs.items():
        for position in range(swept, users[0]):
            vacant.update(dict.fromkeys(vacating.pop(position, ())))
        swept = users[0]
        among = set(users)
        firsts = [user for user in users if among.isdisjoint(dag[user].after)]
        fitting = [
            slot
            for slot in itertools.islice(reversed(vacant), _MAX_TRIES)
            if ancestry
            and len(firsts) * len(slot.last_users) <= _MAX_PAIRS
            and all(ancestry.surely_precedes(a, b) for a in slot.last_users for b in firsts)
        ]
        if fitting:
            slot = min(fitting, key=lambda each: abs(each.nbytes - nbytes))
            del vacant[slot]
        else:
            slots.append(slot := _Slot())
        slot.nbytes = max(slot.nbytes, nbytes)
        slot.last_users = list(among.difference(*(dag[user].after for user in users)))
        homes[key] = slot
        vacating.setdefault(users[-1], []).append(slot)
    total = 0
    for slot in slots:
        slot.offset, total = total, total + aligned(slot.nbytes)
    return {key: slot.offset for key, slot in homes.items()}, total
