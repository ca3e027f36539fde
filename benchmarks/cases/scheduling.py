"""What it costs to launch, to wait and to order, when the work itself is next to nothing."""

import asyncio
import random
import time
from functools import partial

import networkx as nx
import numpy as np

from benchmarks.cases import case
from benchmarks.driver import SPIN, Spinner
from benchmarks.harness import OURS
from runtime import RawKernel, kernel
from scheduler import Graph

spin = RawKernel(SPIN, "spin")


@kernel
def nothing(i):
    pass


@kernel
def mix(i, a, b, out):
    out[i] = (a[i] + b[i] + 1) % 1009


def shapes(width, depth):
    """DAGs of about `width * depth` nodes, numbered in topological order."""
    count, rng = width * depth, random.Random(1)
    fork_join = nx.DiGraph()
    for first in range(1, count, depth):
        nx.add_path(fork_join, [0, *range(first, first + depth), count + 1])
    stencil = [
        (level * depth + j, (level + 1) * depth + i)
        for level in range(width - 1)
        for i in range(depth)
        for j in range(max(i - 1, 0), min(i + 2, depth))
    ]
    scattered = [(rng.randrange(max(0, v - 24), v), v) for v in range(1, count) for _ in range(2)]
    return {
        "chain": nx.path_graph(count, nx.DiGraph),
        "fork-join": fork_join,
        "stencil": nx.DiGraph(stencil),
        "random": nx.transitive_reduction(nx.DiGraph(scattered)),
    }


async def cycles_per_microsecond(runner):
    queue, cycles = runner.queue(), 20_000_000
    for _ in range(3):  # the clock rises under load
        await queue.submit(spin.command(1, 32, 0))
        start = queue.record(timer=True)
        await queue.submit(spin.command(1, 32, cycles))
        elapsed = await queue.record(timer=True).elapsed_ns(start)
    return 1e3 * cycles / elapsed


def cupy_launches(count, cycles):
    """A function that launches the kernel `count` times on one stream, and blocks."""
    import cupy

    function, stream = cupy.RawKernel(SPIN, "spin"), cupy.cuda.Stream(non_blocking=True)

    def launches():
        with stream:
            for _ in range(count):
                function((1,), (32,), (cycles,))
        stream.synchronize()

    return launches


async def submit_and_await(queue, command, count=1):
    for _ in range(count):
        await queue.submit(command)
    await queue


async def waits_by_hand(row, cycles):
    def blocking():
        spinner.launch()
        spinner.synchronise()

    async def to_thread():
        spinner.launch()
        await asyncio.to_thread(spinner.synchronise_from_any_thread)

    async def polled():
        spinner.launch()
        spinner.record()
        while not spinner.reached():
            await asyncio.sleep(0)

    if row.bench.wants("driver"):
        with row.attempt("driver"):
            spinner = Spinner(row.bench.runner.device, cycles)
            for way in blocking, to_thread, polled:
                await row.time(f"driver, {way.__name__}", way)


@case
async def awaiting(bench):
    queue = bench.runner.queue()
    row = bench.row("Submit and await an empty kernel")
    await row.time(OURS, partial(submit_and_await, queue, nothing.command(1)), "ours")
    if not bench.gpu:
        await row.time("to_thread of an empty function", partial(asyncio.to_thread, lambda: None))
        return
    await waits_by_hand(row, 0)
    row.target(0.5, "a blocking synchronise", "blocking")

    cycles = int(5000 * await cycles_per_microsecond(bench.runner))
    row, call = bench.row("Await a 5 ms kernel"), spin.command(1, 32, cycles)
    await row.time(OURS, call := partial(submit_and_await, queue, call), "ours")
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(2 if bench.quick else 100):
        await call()
    row.limit("cores in use", (time.process_time() - cpu) / (time.perf_counter() - wall), 0.15)
    await waits_by_hand(row, cycles)
    row.target(1 / 1.03, "a blocking synchronise", "blocking")


@case
async def submitting(bench):
    row = bench.row("`queue.submit` of a ready command", per=200)
    command = spin.command(1, 32, 0) if bench.gpu else nothing.command(1)
    await row.time(OURS, partial(submit_and_await, bench.runner.queue(), command, row.per), "ours")
    if bench.wants("cupy"):
        with row.attempt("cupy"):
            await row.time("cupy", cupy_launches(row.per, 0))
        row.target(0.8, "a CuPy RawKernel launch", "cupy")


@case
async def dags(bench):
    if not bench.gpu:
        return
    rate = await cycles_per_microsecond(bench.runner)
    for name, dag in shapes(*(3, 2) if bench.quick else (16, 8)).items():
        for microseconds in 0, 20:
            g, cycles = Graph(), int(microseconds * rate)
            nx.set_node_attributes(dag, spin.command(1, 32, cycles), "command")
            g.add_networkx(dag)
            row = bench.row(f"{len(dag)} tasks of {microseconds} µs, {name}")
            await row.plan(g)
            await row.stages(g)
            await row.plan(g, name=(streamed := f"{OURS}, 16 streams"), streams=16, mode="streams")
            if bench.wants("driver"):
                with row.attempt("driver"):
                    spinner = Spinner(bench.runner.device, cycles)
                    edges = {key: dag.pred[key] for key in sorted(dag)}
                    await row.time("driver, native DAG", spinner.graph(edges))
                    line = nx.path_graph(len(dag), nx.DiGraph).pred
                    await row.time("driver, one-stream graph", spinner.graph(line))
            if bench.wants("cupy"):
                with row.attempt("cupy"):
                    await row.time("cupy, one stream", cupy_launches(len(dag), cycles))
            if microseconds and name != "chain":
                row.target(1 / 1.1, "a native DAG built by hand", "native DAG")
                row.target(3, "CuPy on one stream, through 16 streams", "cupy", of=streamed)


def tiny_tasks(g, count):
    """Each task mixes the results of two recent ones. Gives the same DAG as Dask takes it."""
    rng, cells, tasks = random.Random(0), [g.input("first", 1, "int64")], {"t0": 7}
    for task in range(1, count + 1):
        first, second = max(task - 8, 0), rng.randrange(max(task - 24, 0), task)
        cells.append(g.zeros(1, "int64"))
        g.add(mix.command(1, cells[first], cells[second], cells[task]))
        tasks[f"t{task}"] = (lambda a, b: (a + b + 1) % 1009, f"t{first}", f"t{second}")
    last = range(count - 7, count + 1)  # between them they depend on every task
    for task in last:
        g.output(f"t{task}", cells[task])
    return tasks, [f"t{task}" for task in last]


@case
async def tasks(bench):
    g, count = Graph(), 16 if bench.quick else 1000
    dask_graph, keys = tiny_tasks(g, count)
    # It has no size class: a ratio in the hundreds would flatter the mean of the whole suite.
    row, inputs = bench.row(f"{count:,} tiny tasks", rtol=0), {"first": np.array([7])}
    await row.plan(g, inputs)
    await row.stages(g, inputs)
    if bench.wants("dask"):
        with row.attempt("dask"):
            from dask.threaded import get

            await row.blocking_peer("dask.threaded", lambda: np.array(get(dask_graph, keys)))
        row.target(10, "dask.threaded, inline", role="inline")
        row.target(10, "the same, with no fusion", role="inline", of=f"{OURS}, replay")
