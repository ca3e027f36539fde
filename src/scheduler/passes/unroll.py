"""Decide how many passes of a loop a replay puts in one body of a native graph.

On an H100 each trip through a native loop costs about 3.5 µs, on top of its launches. With several
passes to a trip, those after the last are launched too, find their gate shut, and do nothing.
"""

from __future__ import annotations

from runtime.lowlevel import Target
from scheduler.ir.control import MAX_UNROLLED, UNBOUNDED, Conditional, Loop, LoopTest
from scheduler.ir.dag import Dag, map_bodies
from scheduler.passes.tails import can_be_tail
from scheduler.passes.width import items

_MAX_LAUNCHES = 24  # in one body, which bounds the time that a short loop loses on idle passes
_MAX_SIZED_LAUNCHES = 8  # if sizes vary, since each launch is then updated for a new size
_MAX_ITEMS = 1 << 20  # a larger launch takes longer to do nothing than a trip does


def unroll_loops(dag: Dag, target: Target) -> Dag:
    return [
        node._replace(command=_unrolled(block, target))
        if isinstance(block := node.command, Conditional) and block.counts_passes
        else node
        for node in map_bodies(dag, lambda body: unroll_loops(body, target))
    ]


def _unrolled(block: Conditional, target: Target) -> Conditional:
    loop, nodes = block.loop, block.replayed_pass()
    work = [
        node.command for node in nodes if node.command and not isinstance(node.command, LoopTest)
    ]
    most = step = 2 if block.handover else 1
    gated = all(each.guardable for each in work)  # only generated kernels have gates
    if target.thread_blocks and gated and max(map(items, work), default=0) <= _MAX_ITEMS:
        launches = sum(not can_be_tail(each) for each in work)
        room = _MAX_SIZED_LAUNCHES if block.variables else _MAX_LAUNCHES
        most = max(min(MAX_UNROLLED, room // max(launches, 1)), step)
    passes = _fewest_idle(loop, range(step, most + 1, step))
    body = [
        node._replace(command=LoopTest(loop, False, passes))
        if isinstance(node.command, LoopTest)
        else node
        for node in block.body
    ]
    return Conditional(loop, body, LoopTest(loop, True, passes), block.handover)


def _fewest_idle(loop: Loop, choices: range) -> int:
    """The most passes to a body, unless fewer suit the loop's limit better."""
    limit = loop.limit if isinstance(loop.limit, int) else UNBOUNDED
    # A trip costs about as much as an idle pass.
    return min(reversed(choices), key=lambda passes: -(-limit // passes) + -limit % passes)
