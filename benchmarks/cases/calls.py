"""Python's share of a warm call, counted in bytecodes and timed, for each way of making one."""

import asyncio
import itertools
import statistics
import sys
import time
from collections import Counter
from functools import partial

import anyio
import numpy as np

from benchmarks import ROOT
from benchmarks.cases import case
from benchmarks.harness import in_new_process
from runtime import Runner, Sum, kernel
from scheduler import Graph

BUDGETS = {
    "NumPy in, NumPy out": 350,
    "A resident Array, NumPy out": 350,
    "An Array in": 450,
    "23 sizes in turn": 550,
    "An Array out": 550,
    "queue.submit, then await queue": 400,
    "A second input": 400,
    "A second output": 400,
    "A scalar input": 475,
    "A resident Array that is written": 450,
    "Kernels that could fail": 375,
    "A device loop": 350,
    "submit, then await the run": 600,
    "32 callers at once": 400,
    "256 callers at once": 450,
    "Under trio": 450,
    "A row of a batch of 32": 200,
}
"""The most bytecodes that a call may run on CUDA, under Python 3.11, besides the event loop's."""

_LOOP_CODE = "/asyncio/", "/selectors.py", "/trio/", "/outcome/", "/sortedcontainers/"
_N = 256


@kernel
def axpy(i, a, x, y, out):
    out[i] = a * x[i] + y[i]


@kernel
def energy(i, x, total):
    total.combine(x[i] * x[i])


@kernel
def dot(i, x, y, total):
    total.combine(x[i] * y[i])


@kernel
def weigh(i, x, weight, total):
    total.combine(x[i] * weight[()])


@kernel
def pick(i, x, places, total):
    total.combine(x[places[i]])


async def ways_to_call(runner):
    """Each name in `BUDGETS`, with a function to await and the number of calls that it makes."""
    values = np.ones(_N, "float32")
    x, y, places = await runner.array(values), runner.zeros(_N, "float32"), np.arange(_N)

    def summed(function, *arguments):
        """Each argument is an Array, or what `g.input` takes."""
        g = Graph()
        first, *rest = [g.input(*each) if type(each) is tuple else each for each in arguments]
        total = g.zeros((), "float32")
        g.add(function.command(first.shape, first, *rest, Sum(total)))
        g.output("total", total)
        return g

    async def way(g, **inputs):
        return partial(await g.compile(runner), **inputs), 1

    vector = "x", _N, "float32"
    request = await summed(energy, vector).compile(runner)
    yield "NumPy in, NumPy out", partial(request, x=values), 1
    yield "A resident Array, NumPy out", *await way(summed(energy, x))
    yield "An Array in", partial(request, x=x), 1

    sized = await summed(energy, ("x", Graph().size(_N), "float32")).compile(runner)
    next_values = itertools.cycle([values[: 11 * k + 1] for k in range(23)]).__next__
    yield "23 sizes in turn", lambda: sized(x=next_values()), 1

    g = Graph()
    g.add(axpy.command(_N, 2.0, x, y, out := g.zeros(_N, "float32")))
    g.output("out", out, on="device")
    yield "An Array out", *await way(g)

    queue, command = runner.queue(), axpy.command(_N, 2.0, x, x, y)

    async def through_queue():
        await queue.submit(command)
        await queue

    yield "queue.submit, then await queue", through_queue, 1
    g = summed(dot, vector, ("y", _N, "float32"))
    yield "A second input", *await way(g, x=values, y=values)
    (g := summed(energy, vector)).output("more", g.sum(g.constant(values)))
    yield "A second output", *await way(g, x=values)
    g = summed(weigh, vector, ("weight", (), "float32"))
    yield "A scalar input", *await way(g, x=values, weight=0.5)
    (g := Graph()).add(command)
    yield "A resident Array that is written", *await way(g)
    g = summed(pick, x, ("places", _N, "int64"))
    yield "Kernels that could fail", *await way(g, places=places)

    g = Graph()
    total = g.zeros(_N, "float32")
    with g.loop(max_iterations=2):
        g.add(axpy.command(_N, 2.0, x, total, total))
    g.output("total", total)
    yield "A device loop", *await way(g)

    async def submitted():
        return await (await request.submit(x=values))

    yield "submit, then await the run", submitted, 1

    async def client(calls):
        for _ in range(calls):
            await request(x=values)

    for callers in 32, 256:
        calls = [1024 // callers] * callers
        crowd = partial(lambda calls: asyncio.gather(*map(client, calls)), calls)
        yield f"{callers} callers at once", crowd, sum(calls)
    yield "Under trio", partial(request, x=values), 1

    g = Graph()
    g.output("total", g.input("x", (batch := g.size(32), _N), "float32").sum(1))
    request = (await g.compile(runner)).batched(batch)
    yield "A row of a batch of 32", lambda: asyncio.gather(*map(client, [64] * 32)), 64 * 32


async def count_bytecodes(call, repeats):
    """By function. The event loop's own are left out, and so are this file's."""
    counts = Counter()

    def trace(frame, event, _):
        code = frame.f_code
        if event == "call" and any(map(code.co_filename.__contains__, (*_LOOP_CODE, __file__))):
            return None
        frame.f_trace_opcodes = True
        counts[code.co_qualname] += event == "opcode"
        return trace

    sys.settrace(trace)
    try:
        for _ in range(repeats):
            await call()
    finally:
        sys.settrace(None)
    return counts


async def measure(call, calls, counted, seconds):
    """For one call: its bytecodes if they are `counted`, and the median microseconds."""
    repeats, times = max(128 // calls, 1), []
    end = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(repeats):
            await call()
        times.append(time.perf_counter() - start)
    bytecodes = (await count_bytecodes(call, repeats)).total() if counted else 0
    return bytecodes / repeats / calls, 1e6 * statistics.median(times) / repeats / calls


async def measure_all(policy, seconds, instant=None):
    """With `instant`, a switch that makes the simulated device take no time, calls are counted."""
    figures = {}
    async with Runner(policy) as runner:
        async for name, call, calls in ways_to_call(runner):
            job = partial(measure, call, calls, bool(instant), seconds)
            await runner.barrier()
            (instant or bool)(True)
            if name == "Under trio":
                job = partial(anyio.to_thread.run_sync, partial(anyio.run, job, backend="trio"))
            figures[name] = await job()
            (instant or bool)(False)
    return figures


async def on_an_instant_device(seconds):
    sys.path.insert(0, str(ROOT / "tests"))
    import simulator

    if "cuda" not in simulator.install():
        return {}
    return await measure_all("cuda", seconds, simulator.instant)


@case
async def calls(bench):
    seconds = 0 if bench.quick else 0.3
    row = bench.row("A warm call of a tiny plan")
    for name, (_, microseconds) in (await measure_all(bench.runner.policy, seconds)).items():
        row.record(name, microseconds)
    simulated = await in_new_process(on_an_instant_device, seconds)
    timed = bench.row("The same, on a simulated GPU that takes no time")
    counted = bench.row("Python's share of that", unit="bytecodes")
    for name, (bytecodes, microseconds) in simulated.items():
        timed.record(name, microseconds)
        counted.limit(f"{name}: bytecodes", bytecodes, BUDGETS[name])
