"""The graphs that the cases would time on a GPU, at their real sizes, with nothing run."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np

from benchmarks.harness import OURS, Bench, Row
from runtime import Runner

NEED_A_DEVICE = {
    *("awaiting", "submitting", "dags", "upload", "building", "calls", "cluster"),
    *("soak", "ticker", "scaling", "memory", "startup"),
}
"""The cases that measure the library around trivial kernels, and so must really run."""


class DryRow(Row):
    """It keeps a snapshot of each graph that it is given, by the contestant's name."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.graphs = {}

    async def plan(self, g, inputs=None, name=OURS, clients=None, **options):
        self.graphs[name] = g.snapshot()

    async def compile(self, g, **options):
        await self.plan(g)
        return Mock()

    async def _skip(self, *arguments, **options):
        pass

    time = stages = peers = _skip


class _DryBench(Bench):
    row_type = DryRow

    def random(self, shape):
        return np.zeros(shape, "float32")  # which takes no memory until it is written


async def dry_run(name, function):
    """The case's rows, each with its `graphs`."""
    async with Runner("sequential") as host:

        async def array(values):
            return host.zeros(values.shape, values.dtype)  # likewise

        runner = SimpleNamespace(policy=host.policy, array=array)
        bench = _DryBench(name, runner, ["torch"], quick=False)
        bench.gpu = True
        await function(bench)
    return bench.rows


def graphs_of(rows):
    """The snapshots from a dry run, by the row's name, and the contestant's if it has several."""
    return {
        row.work + name.removeprefix(OURS): snapshot
        for row in rows
        for name, snapshot in row.graphs.items()
    }
