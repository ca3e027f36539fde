"""Passes: pure functions from one DAG to another, and the order in which a plan applies them.

`share`, `guards`, `tails` and `chain` work on the DAG that `prepare` gives, when a plan's layout
and executables ask them to. This folder may import only `ir`.
"""

from __future__ import annotations

from runtime.lowlevel import Target
from scheduler.ir.dag import Dag, leaves, map_bodies, simplify
from scheduler.ir.snapshot import Snapshot
from scheduler.passes.budget import Budget
from scheduler.passes.carry import spare_copies
from scheduler.passes.fill import fill_zeros, postpone_fills
from scheduler.passes.forward import forward_results
from scheduler.passes.fuse import fuse_kernels
from scheduler.passes.fuse_reductions import fuse_reductions
from scheduler.passes.hoist import hoist_scalars
from scheduler.passes.isolate import isolate_tasks
from scheduler.passes.outputs import deliver_outputs
from scheduler.passes.prune import prune
from scheduler.passes.specialise import specialise
from scheduler.passes.unroll import unroll_loops
from scheduler.passes.width import note_crowding


def _for_target(dag: Dag, target: Target) -> Dag:
    return [
        node._replace(command=node.command and node.command.for_target(target))
        for node in map_bodies(dag, lambda body: _for_target(body, target))
    ]


def prepare(snapshot: Snapshot, target: Target, optimize: bool) -> Dag:
    snapshot = snapshot._replace(dag=_for_target(snapshot.dag, target))
    dag = isolate_tasks(deliver_outputs(snapshot, target))
    if not optimize:
        return fill_zeros(simplify(dag))
    budget, dag = Budget(target), fill_zeros(forward_results(prune(dag)))
    written = dict(leaves(dag))
    dag = postpone_fills(fuse_reductions(fuse_kernels(dag, target, budget), target, budget))
    if target.thread_blocks:
        dag = hoist_scalars(dag, target)
    if target.graph_loops:
        dag = unroll_loops(spare_copies(dag, written), target)
    return specialise(note_crowding(dag), target) if target.thread_blocks else dag
