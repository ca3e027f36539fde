"""Have reductions along axes store their results where copies would have put them, as in a `stack`.

This follows fusion, which a reduction would lose if it had to wait for its new target. A copy with
the reduction as its one predecessor has no other hazard that the reduction could overtake.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from functools import partial
from typing import cast

from runtime import RunCommand
from runtime.lowlevel import Storage, Target
from scheduler.ir.dag import Dag, leaves
from scheduler.ir.storage import Ready, Temporary
from scheduler.passes.forward import drop_copies
from scheduler.passes.fuse import count_users

_MOST_OVER_THE_BUS = 64
"""Results. A reduction stores each on its own, and more would take longer than a copy's launch."""


def forward_reductions(dag: Dag, target: Target) -> Dag:
    """The DAG must have no implied edges."""
    commands = [command for _, command in leaves(dag)]
    if not any(command.is_plain_copy for command in commands):
        return dag
    outputs = [cast(Ready, each) for each in commands if each.is_output and target.separate_memory]
    pinned = {each.buffer.storage for each in outputs if each.pinned_room(target) is not None}
    return drop_copies(dag, partial(_forwarded, count_users(dag), pinned))


def _forwarded(
    users: Mapping[Storage, int], pinned: Set[Storage], copy: RunCommand, reduction: RunCommand
) -> RunCommand | None:
    source, target = copy.reads[0], copy.writes[0]
    touched = [each for each in reduction.reads + reduction.writes if not each.same_view(source)]
    if (
        users[source.storage] == 2
        and isinstance(source.storage, Temporary)
        and isinstance(target.storage, Temporary)
        and not any(each.storage is source.storage for each in (target, *touched, *reduction.reads))
        and not any(map(target.overlaps, touched))
        and (target.storage not in pinned or math.prod(target.layout().shape) <= _MOST_OVER_THE_BUS)
    ):
        return reduction.storing_elsewhere(source, target)
    return None
