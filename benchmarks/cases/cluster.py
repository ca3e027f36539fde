"""Plans on a local Dask cluster: what a call costs, and what a second worker gains."""

import asyncio
import math
from functools import partial

import numpy as np

import scheduler
from benchmarks.cases import case
from benchmarks.harness import OURS
from runtime import Runner, kernel
from scheduler import Graph

RUN_SECONDS = 0.05


@kernel
def orbit(i, start, steps, out):
    """Each step needs the last, so its time is one core's, whatever else the machine has."""
    x = start
    for _ in range(steps):
        x = math.sqrt(x + 2)
    out[()] = x


def orbit_graph():
    g = Graph()
    start, steps = g.input("start", (), "float64"), g.input("steps", (), "int64")
    g.add(orbit.command(1, start, steps, out := g.zeros((), "float64")), name="orbit")
    g.output("out", out)
    return g


async def steps_in(seconds, plan, trial=1_000_000):
    traces = [await plan.profile(start=0.0, steps=trial) for _ in range(5)]
    return round(trial * seconds / min(trace["orbit"].duration for trace in traces))


async def nothing():
    return None


@case
async def cluster(bench):
    from distributed import Client, LocalCluster

    g, calls = orbit_graph(), 4 if bench.quick else 40
    empty = bench.row("A call with no work in it, on a cluster of one worker")
    busy = bench.row(f"{calls} runs of 50 ms on one core each, on two workers; a run", per=calls)
    async with Runner("sequential") as runner, await g.compile(runner) as local:
        steps = 100 if bench.quick else await steps_in(RUN_SECONDS, local)
        await empty.time("the plan in this process", partial(local, start=0.0, steps=1), answer=out)

    async with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            asynchronous=True,
        ) as workers,
        Client(workers, asynchronous=True) as client,
        await scheduler.cluster.distribute(g, client, policy="sequential") as plan,
    ):

        async def bare_task():
            return await client.submit(nothing, pure=False)

        async def runs():
            results = await asyncio.gather(*[plan(start=0.0, steps=steps) for _ in range(calls)])
            return np.stack(list(map(out, results)))

        await empty.time(OURS, partial(plan, start=0.0, steps=1), "ours", out)
        await empty.time("an empty Dask task", bare_task)
        await busy.time("one worker", runs)
        workers.scale(2)
        await client.wait_for_workers(2)
        await busy.time(OURS, runs, "ours")
        busy.target(1.7, "one worker", "one worker")


def out(result):
    return result["out"]
