"""Tell each kernel how much work runs beside it, which decides how it is best launched."""

from __future__ import annotations

import copy
import math
from collections import Counter
from typing import cast

from runtime import RunCommand
from runtime.lowlevel import KernelCommand
from scheduler.ir.dag import Dag, map_bodies

# A costlier launch outlasts those beside it, and then needs the whole device.
_MOST_ITEM_COST = 1024


def items(command: RunCommand) -> int:
    """The most items in a fusable kernel's launch, or the elements of another's largest buffer."""
    if command.fusable:
        return cast(KernelCommand, command).items
    return max(
        [math.prod(each.layout().shape) for each in command.reads + command.writes], default=1
    )


def _is_fixed(command: RunCommand) -> bool:
    return all(each.fixed for each in command.reads + command.writes)


def widths(dag: Dag, fixed_only: bool = False) -> list[int]:
    """For each node, the most items in all the launches that are as deep in the DAG as it is."""
    depths: list[int] = []
    totals: Counter[int] = Counter()
    for _, command, after, _ in dag:
        size = items(command) if command and command.guardable else 0
        depths.append(depth := max([depths[each] for each in after], default=0) + (size > 1))
        totals[depth] += 0 if fixed_only and command and not _is_fixed(command) else size
    return [totals[depth] for depth in depths]


def note_crowding(dag: Dag) -> Dag:
    """Launches that share the device each take fewer threads, with more items to a thread."""
    result = list(map_bodies(dag, note_crowding))
    for index, (node, width) in enumerate(
        zip(result, widths(result, fixed_only=True), strict=True)
    ):
        if not (node.command and node.command.fusable):
            continue
        kernel, own = cast(KernelCommand, node.command), items(node.command)
        if 1 < own <= width // 2 and (kernel.cost() or math.inf) <= _MOST_ITEM_COST * own:
            kernel = copy.copy(kernel)
            kernel.crowding = width // own
            result[index] = node._replace(command=kernel)
    return result
