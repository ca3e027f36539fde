"""Let the one-item work that ends a loop's pass run beside its last large launch, not after it.

In conjugate gradient, `rr = next_rr` and the loop's test wait for the launch that updates `p` only
because that reads `rr`. If it reads a copy, which the reduction before it makes, they need not.
"""

from __future__ import annotations

from typing import cast

from runtime import Buffer, RunCommand, copy
from runtime.lowlevel import KernelCommand, Target, fuse
from scheduler.ir.dag import Added, Ancestry, Dag, Node, map_bodies, simplify
from scheduler.ir.storage import Temporary
from scheduler.passes.tails import can_be_tail

_MOST_SAVED = 8  # scalars


def hoist_scalars(dag: Dag, target: Target) -> Dag:
    return map_bodies(dag, lambda body: _hoist(hoist_scalars(body, target), target))


def _as_kernel(command: RunCommand | None) -> KernelCommand | None:
    return cast(KernelCommand, command) if command and command.fusable else None


def _meets(buffer: Buffer, others: list[Buffer]) -> bool:
    return any(map(buffer.overlaps, others))


def _hoist(body: Dag, target: Target) -> Dag:
    large = [k for k, node in enumerate(body) if node.command and not can_be_tail(node.command)]
    if not large:
        return body
    last = large[-1]
    kernel, before = _as_kernel(body[last].command), body[last].after
    reduction = _as_kernel(body[before[0]].command) if len(before) == 1 else None
    if (
        not (kernel and reduction and reduction.results and reduction.takes_tails(target))
        or kernel.results
        or kernel.may_fail
        or kernel.lengths
    ):
        return body
    precedes = Ancestry(body).precedes
    following = [body[k].command for k in range(last + 1, len(body)) if precedes(last, k)]
    written = [buffer for each in following if each for buffer in each.writes]
    used = written + [buffer for each in following if each for buffer in each.reads]
    changed = [buffer for buffer in kernel.reads if _meets(buffer, written)]
    if (
        not following
        or any(each.may_fail for each in following if each)
        or any(_meets(buffer, used) for buffer in kernel.writes)
        or any(buffer.ndim for buffer in changed)
        or len(changed) > _MOST_SAVED
    ):
        return body
    copies = []
    for buffer in changed:
        saved = Buffer(Temporary((), buffer.dtype, f"{buffer.storage.name} as it was"))
        copies.append(copy(buffer, saved))
        kernel = kernel.with_buffer(buffer, saved)
    # The copying takes the launch's place in the order, and the launch goes at the end.
    nodes = list(body)
    nodes[last] = Node(
        Added(f"save for {body[last].key}"), fuse(copies) if copies else None, before
    )
    return simplify([*nodes, body[last]._replace(command=kernel, after=(last,))])
