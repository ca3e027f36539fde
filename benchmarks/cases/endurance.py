"""What a service needs besides speed: flat memory, a loop that stays on time, and a quick start."""

import asyncio
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import anyio
import numpy as np
import psutil

from benchmarks import STARTED, peers
from benchmarks.cases import case
from benchmarks.cases.arrays import build_features, count, features, smoothed
from benchmarks.cases.scheduling import tiny_tasks
from benchmarks.harness import OURS, WrongAnswer, in_new_process
from runtime import Runner, Sum, kernel
from scheduler import Graph

MIB = 1 << 20


def request_graph(n=16_384):
    g = Graph()
    build_features(g, g.input("x", n, "float32"))
    return g, np.linspace(0, 1, n, dtype="float32")


@kernel
def look_up(i, table, places, total):
    total.combine(table[places[i]])


@case
async def soak(bench):
    runs, clients, n = (600, 16, 64) if bench.quick else (1_000_000, 256, 64)
    g, table = Graph(), np.arange(1000) ** 2
    places, total = g.input("places", n, "int64"), g.zeros((), "int64")
    g.add(look_up.command(n, g.constant(table), places, Sum(total)))
    g.output("total", total)
    plan = await g.compile(bench.runner)
    requests = bench.rng.integers(len(table), size=(997, n))
    answers, rng = table[requests].sum(axis=1), random.Random(0)
    tickets, outcomes, memory = iter(range(runs)), Counter(), []

    def measure_memory():
        memory.append((psutil.Process().memory_info().rss, bench.runner.stats.reserved_bytes))

    async def serve(ticket, latency):
        request, answer = requests[ticket % 997], answers[ticket % 997]
        if ticket % 100 == 1:  # refused before the run and by the device, in turn
            bad, error = (
                (request[1:], ValueError) if ticket % 200 == 1 else (request + 1000, IndexError)
            )
            try:
                await plan(places=bad)
            except error:
                return "refused"
            return "wrong"
        # Most of a request's time is spent in line, so half of the cancellations come after that.
        run = await plan.submit(places=request) if ticket % 20 == 0 else plan(places=request)
        patience = {0: 0, 10: rng.random() * latency}.get(ticket % 20)
        with anyio.move_on_after(patience):
            return "right" if (await run)["total"] == answer else "wrong"
        return "cancelled"

    async def client():
        latency = 0
        for ticket in tickets:
            if ticket == runs // 10:
                measure_memory()
            start = time.perf_counter()
            outcomes[await serve(ticket, latency)] += 1
            latency = time.perf_counter() - start

    row, start = (
        bench.row(f"Soak: {runs:,} runs from {clients} tasks", unit=""),
        time.perf_counter(),
    )
    with anyio.fail_after(600):
        await asyncio.gather(*(client() for _ in range(clients)))
    row.record("runs a second", runs / (time.perf_counter() - start))
    measure_memory()
    for outcome in "right", "cancelled", "refused":
        row.record(outcome, outcomes[outcome])
    row.record("cancelled after being queued", plan.statistics().abandoned)
    host, pool = np.subtract(*memory[::-1]) / MIB
    row.limit("wrong answers", outcomes["wrong"], 0)
    row.limit("MiB of growth in the process after warm-up", host, 4)
    row.limit("MiB of growth in the pool after warm-up", pool, 0)
    row.broken |= bool(outcomes["wrong"])


@case
async def ticker(bench):
    runner, (g, x) = bench.runner, request_graph(256 if bench.quick else 16_384)
    plan, large = await g.compile(runner), np.ones(1 << (16 if bench.quick else 30), "uint8")

    async def compile_a_new_kernel():
        unseen = random.random()

        @kernel
        def mark(i, out):
            out[i] = unseen

        g = Graph()
        g.add(mark.command(1, out := g.zeros(1, "float64")))
        g.output("out", out)
        if (await g.run(runner))["out"] != unseen:
            raise WrongAnswer("a new kernel gave another's result")

    async def copy_both_ways():
        await (await runner.array(large)).numpy()

    async def lateness(loads):
        late, end = [], time.perf_counter() + (0.05 if bench.quick else 3)

        async def repeat(load):
            while time.perf_counter() < end:
                await load()

        async def tick():
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            late.append(time.perf_counter() - due)

        await asyncio.gather(*map(repeat, [tick, *loads]))
        return 1e3 * np.percentile(late, 99)

    clients = [lambda: plan(x=x)] * 32
    work = f"A 1 ms ticker beside 32 clients, compiles and copies of {count(len(large))} bytes"
    row = bench.row(work, unit="ms late at p99")
    row.record("with nothing beside it", await lateness([]))
    row.record("with the clients alone", await lateness(clients))
    row.record("with the compiles alone", await lateness([compile_a_new_kernel]))
    row.record("with the copies alone", await lateness([copy_both_ways]))
    row.record(
        OURS, late := await lateness([*clients, compile_a_new_kernel, copy_both_ways]), "ours"
    )
    row.limit("ms late at p99", late, 3)


async def build_and_compile(policy, nodes):
    """Microseconds and kibibytes of peak memory for each node, with the kernels cached."""
    async with Runner(policy) as runner:
        tiny_tasks(g := Graph(), 16)
        await g.compile(runner, optimize=False)
        before, start = psutil.Process().memory_info().rss / 1024, time.perf_counter()
        tiny_tasks(g := Graph(), nodes)
        built = time.perf_counter()
        await g.compile(runner, instances=1)
        seconds = built - start, time.perf_counter() - built
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        return [*(1e6 * each / nodes for each in seconds), (peak - before) / nodes]


@case
async def scaling(bench):
    counts = [100, 200] if bench.quick else [1000, 10_000, 100_000]
    for nodes in counts:  # fills the cache with each graph's fused kernels
        await in_new_process(build_and_compile, bench.runner.policy, nodes)
    figures = [await in_new_process(build_and_compile, bench.runner.policy, n) for n in counts]
    kinds = {
        "Build a graph": "µs",
        "Compile it": "µs",
        "Peak memory of both": "KiB",
    }
    for (work, unit), values in zip(kinds.items(), zip(*figures, strict=True), strict=True):
        row = bench.row(f"{work}, a node", unit=unit)
        for nodes, value in zip(counts, values, strict=True):
            row.record(f"{nodes:,} nodes", value)
        growth = values[-1] / max(values[-2], 1e-3)
        row.limit(f"growth from {counts[-2]:,} to {counts[-1]:,} nodes", growth, 1.5)


@case
async def memory(bench):
    side, steps = (256, 6) if bench.quick else (2048, 100)
    row = bench.row(f"Memory of a chain of {steps} stencils, an instance", unit="buffers")
    for name, optimize in (OURS, True), (f"{OURS}, no passes", False):
        async with Runner(bench.runner.policy) as runner:
            g, image = Graph(), await runner.array(values := bench.random((side, side)))
            g.output("sum", g.sum(smoothed(g, image, steps)))
            await runner.trim()
            before = runner.stats.reserved_bytes
            await (await g.compile(runner, instances=1, optimize=optimize))()
            row.record(name, (runner.stats.reserved_bytes - before) / values.nbytes)
    row.limit("buffers", row.entries[OURS].value, 3)


async def first_result(library, policy):
    """Seconds to the answer, and the answer. Importing Anabranch counts only against us."""
    start, (g, x) = time.perf_counter(), request_graph()
    if library == OURS:
        async with Runner(policy) as runner:
            answer = (await g.run(runner, x=x))["sums"]
            return time.perf_counter() - STARTED, answer.tolist()
    make = peers.LIBRARIES[library](peers.Work(features, uploaded=[x]), policy in ("cuda", "hip"))
    answer = make().inline().tolist()
    return time.perf_counter() - start, answer


@case
async def startup(bench):
    libraries = {OURS: "ours"} | ({"torch.compile": "inline"} if bench.wants("torch") else {})
    with tempfile.TemporaryDirectory() as cache:
        variables = "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"
        for state in "cold", "warm":
            row = bench.row(f"First result in a new process, {state} cache", unit="s")
            for library, role in libraries.items():
                with row.attempt(library, role):
                    seconds, answer = await in_new_process(
                        first_result,
                        library,
                        bench.runner.policy,
                        environment=dict.fromkeys(variables, cache),
                    )
                    await row.check(answer)
                    row.record(library, seconds, role)
            row.target(5, "torch.compile", "torch.compile")
