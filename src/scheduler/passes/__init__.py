"""Passes: pure functions from one DAG to another, and the order in which a plan applies them.

`share`, `guards` and `chain` work on the DAG that `prepare` gives, when a plan's layout and
executables ask them to. This folder may import only `ir`.
"""

from __future__ import annotations

from runtime.lowlevel import Target
from scheduler.ir.dag import Dag, map_bodies, simplify
from scheduler.ir.snapshot import Snapshot
from scheduler.passes.budget import Budget
from scheduler.passes.fill import fill_zeros, postpone_fills
from scheduler.passes.forward import forward_results
from scheduler.passes.fuse import fuse_kernels
from scheduler.passes.fuse_reductions import fuse_reductions
from scheduler.passes.isolate import isolate_tasks
from scheduler.passes.outputs import deliver_outputs
from scheduler.passes.prune import prune


def _for_target(dag: Dag, target: Target) -> Dag:
    return [
        node._replace(command=node.command and node.command.for_target(target))
        for node in map_bodies(dag, lambda body: _for_target(body, target))
    ]


def prepare(snapshot: Snapshot, target: Target, optimize: bool) -> Dag:
    snapshot = snapshot._replace(dag=_for_target(snapshot.dag, target))
    dag = isolate_tasks(deliver_outputs(snapshot, target))
    if optimize:
        budget = Budget(target)
        dag = fuse_kernels(fill_zeros(forward_results(prune(dag))), target, budget)
        return postpone_fills(fuse_reductions(dag, target, budget))
    return fill_zeros(simplify(dag))
