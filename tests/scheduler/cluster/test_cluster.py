"""Real worker processes on 127.0.0.1. They are slow to start, so tests share one cluster."""

import asyncio
import gc
import os
import pickle
import signal
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import pytest
import pytest_asyncio
import simulator
from support import add, bump, gather, python, same, shift, until

import scheduler
from runtime import DeviceError, Runner, host_task, kernel, read, reducer, write
from runtime.model.size import FoundSize
from scheduler import Graph
from scheduler.ir.storage import State

distributed = pytest.importorskip("distributed")
on_cluster = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 100}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    async with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        preload="import simulator; simulator.install()",
        asynchronous=True,
        **options,
    ) as cluster:
        yield cluster


@pytest_asyncio.fixture(loop_scope="module")
async def client(cluster):
    async with distributed.Client(cluster, asynchronous=True) as client:
        await client.wait_for_workers(2, timeout=60)
        yield client


distribute = partial(scheduler.cluster.distribute, policy="thread")


def shifted(*tasks, size=4):
    """`y` is `x` plus a constant. Each task sees `y`, and `pid` says where it ran."""
    g = Graph()
    x, y, pid = g.input("x", size, "int64"), g.zeros(size, "int64"), g.zeros((), "int64")
    g.add(add.command(size, x, g.constant(np.full(size, 100)), y))
    for task in tasks:
        g.add(host_task(task, read(y)))
    g.add(host_task(lambda out: out.fill(os.getpid()), write(pid)))
    g.output("y", y)
    g.output("pid", pid)
    return g


def holding(directory):
    """A task that leaves a file when it starts and when it is cancelled, and waits for `open`."""

    async def hold(y):
        (directory / f"started-{os.getpid()}-{y[0]}").touch()
        try:
            while not (directory / "open").exists():
                await anyio.sleep(0.005)
        except anyio.get_cancelled_exc_class():
            (directory / "cancelled").touch()
            raise

    return hold


def held(directory):
    return [int(path.name.split("-")[1]) for path in directory.glob("started-*")]


def residents(dask_worker):
    return [each for name, each in dask_worker.plugins.items() if name.startswith("anabranch")]


async def all_workers_serve(client, plan, lost=()):
    """Until two workers, neither of them a lost one, have given the right answer."""
    seen = set()
    with anyio.fail_after(90):
        while len(seen) < 2:
            for result in await asyncio.gather(*[plan(x=[1, 2, 3, 4]) for _ in range(4)]):
                same(result["y"], np.arange(101, 105))
                seen.add(int(result["pid"]))
    assert seen.isdisjoint(lost)


@reducer(identity=0)
def Either(a, b):
    return a | b


@kernel
def below(i, x, limit, flag):
    flag[()] = x[0] < limit


@kernel
def gather_bits(i, x, bits):
    bits.combine(x[i])


@on_cluster
async def test_a_found_length_comes_back_and_a_state_is_refused(client):
    g = Graph()
    x = g.input("x", 20_000, "int64")
    g.output("first", x.resized(FoundSize(20_000, g.input("k", (), "int64"), "k")))
    async with await distribute(g, client) as plan:
        for k in (3, 15_000):
            same((await plan(x=np.arange(20_000), k=k))["first"], np.arange(k))
    g._inputs["total"] = State.declare(4, "int64", "state 'total'")
    with pytest.raises(ValueError, match=r"state 'total' .* cannot be distributed"):
        await distribute(g, client)


async def test_a_graph_survives_pickling_and_can_be_added_to(runner):
    g = Graph()
    n = g.size(max=64)
    x, y, more = g.input("x", n, "int64"), g.zeros(n - 1, "int64"), g.zeros((), "bool")
    g.add(shift.command(n - 1, x[1:], g.constant(1), y))
    g.add(below.command(1, y, 8, more))
    with g.loop(more) as loop:
        g.add(bump.command(n - 1, y))
        g.add(below.command(1, y, 8, more))
    g.add(gather_bits.command(n - 1, y, Either(bits := g.zeros((), "int64"))))
    g.output("bits", bits)
    g.output("passes", loop.iterations)
    g, y = pickle.loads(pickle.dumps((g, y)))
    g.add(bump.command(y.shape, y))
    g.output("total", g.sum(y))
    result = await g.run(runner, x=[0, 2, 10])
    assert result == {"bits": 8 | 16, "passes": 5, "total": 9 + 17}


async def test_pickling_does_not_recurse_along_a_chain():
    g = Graph()
    command = bump.command(4, x := g.zeros(4, "int64"))
    for _ in range(100_000):
        last = g.add(command)
    g, x = pickle.loads(pickle.dumps((g, x)))
    assert list(g.dag.predecessors(g.add(bump.command(4, x)))) == [last]
    assert len(g.snapshot().dag) == 100_001


@on_cluster
async def test_calls_spread_over_the_workers_and_equal_ones_each_run(client, tmp_path):
    def count(y):
        with open(tmp_path / "runs", "a") as file:
            file.write(".")

    async with await distribute(shifted(count), client) as plan:
        results = await asyncio.gather(*[plan(x=np.full(4, n // 2)) for n in range(20)])
        for n, result in enumerate(results):
            same(result["y"], np.full(4, 100 + n // 2))
            assert result["y"].flags.writeable and type(result["pid"]) is np.ndarray
        assert (tmp_path / "runs").read_text() == "." * 20
        await all_workers_serve(client, plan)


@on_cluster
async def test_a_large_input_is_copied_when_the_call_starts(client):
    size = 1_500_000
    async with await distribute(shifted(size=size), client) as plan:
        call = asyncio.ensure_future(plan(x=(x := np.arange(size))))
        await asyncio.sleep(0)
        x[:] = 0
        same((await call)["y"], np.arange(size) + 100)


@on_cluster
async def test_errors_arrive_as_themselves_and_are_not_retried(client, tmp_path):
    class Refusal(Exception):
        pass

    def refuse(picked):
        if picked[0] == 7:
            (tmp_path / "once").touch(exist_ok=False)
            raise Refusal("not seven")

    g = Graph()
    picked = g.zeros(1, "int64")
    g.add(gather.command(1, g.constant([6, 7]), g.input("place", 1, "int64"), picked))
    g.add(host_task(refuse, read(picked)))
    g.output("picked", picked)
    async with await distribute(g, client) as plan:
        with pytest.raises(TypeError, match="missing input 'place'"):
            await plan()
        with pytest.raises(ValueError, match=r"must have shape \(1,\)"):
            await plan(place=[0, 1])
        with pytest.raises(IndexError, match="gather"):
            await plan(place=[2])
        with pytest.raises(Refusal, match="not seven") as caught:
            await plan(place=[1])
        assert caught.traceback[-1].name == "refuse"
        assert await plan(place=[0]) == {"picked": [6]}


@on_cluster
async def test_what_cannot_be_distributed_is_refused_with_the_reason(client, cluster):
    async with Runner("thread") as runner:
        g = Graph()
        with g.when(g.input("flag", (), "bool")):
            g.add(bump.command(4, runner.zeros(4, "int64")), name="count")
        with pytest.raises(ValueError, match=r"uses the Array .* lives on one runner"):
            await distribute(g, client)
    g = Graph()
    g.output("y", g.zeros(4, "int64"), on="device")
    with pytest.raises(ValueError, match="'y' is on='device'"):
        await distribute(g, client)
    g = Graph()
    g.add(host_task(print, (each for each in "a")))
    with pytest.raises(TypeError, match=r"must pickle.*generator"):
        await distribute(g, client)
    with pytest.raises(TypeError, match="asynchronous=True"):
        await distribute(Graph(), cluster)
    with pytest.raises(ValueError, match="policy"):
        await distribute(Graph(), client, policy="fast")
    with pytest.raises(ValueError, match="streams"):
        await distribute(Graph(), client, streams=0)
    assert not any((await client.run(lambda dask_worker: len(residents(dask_worker)))).values())


@on_cluster
async def test_plans_share_a_runner_compile_once_and_release_their_memory(client, cluster):
    def watch(dask_worker):
        plans = [each._plan for each in residents(dask_worker)]
        (dask_worker.watched,) = {plan.runner for plan in plans}
        return dask_worker.watched.policy, [(id(plan), plan.mode) for plan in plans]

    async def reserved():
        found = await client.run(lambda dask_worker: dask_worker.watched.stats.reserved_bytes)
        return max(found.values())

    small = await distribute(shifted(), client, policy="sequential", mode="streams")
    large = await distribute(shifted(size=1 << 20), client, policy="sequential")
    before = await client.run(watch)
    for policy, plans in before.values():
        assert (policy, [mode for _, mode in plans]) == ("sequential", ["streams", "replay"])
    await all_workers_serve(client, small)
    assert await client.run(watch) == before
    with_both = await reserved()
    await large.aclose()
    assert await reserved() <= with_both - (24 << 20)  # an input, a constant and an output
    with pytest.raises(RuntimeError, match="closed"):
        await large(x=0)

    del small
    gc.collect()
    with anyio.fail_after(20):
        while any((await client.run(lambda dask_worker: dask_worker.watched.healthy)).values()):
            await anyio.sleep(0.01)


@on_cluster
async def test_cancelling_a_call_stops_its_run_and_frees_its_task(client, cluster, tmp_path):
    async with await distribute(shifted(holding(tmp_path)), client) as plan:
        call = asyncio.ensure_future(plan(x=[0] * 4))
        await until(lambda: held(tmp_path))
        call.cancel()
        await until(lambda: (tmp_path / "cancelled").exists() and not cluster.scheduler.tasks)
        (tmp_path / "open").touch()
        await all_workers_serve(client, plan)


@on_cluster
@pytest.mark.parametrize("wait", [True, False])
async def test_closing_waits_for_runs_in_flight_or_cancels_them(client, tmp_path, wait):
    plan = await distribute(shifted(holding(tmp_path)), client)
    call = asyncio.ensure_future(plan(x=[0] * 4))
    await until(lambda: held(tmp_path))
    closing = asyncio.ensure_future(plan.aclose(wait))
    if wait:
        await client.run(os.getpid)
        assert not closing.done()
        (tmp_path / "open").touch()
        same((await call)["y"], np.full(4, 100))
    else:
        with pytest.raises(RuntimeError, match="cancelled"):
            await call
    await closing


@on_cluster
async def test_a_killed_workers_runs_are_retried_and_its_successor_joins_in(client, tmp_path):
    async with await distribute(shifted(holding(tmp_path)), client) as plan:
        calls = asyncio.gather(*[plan(x=np.full(4, n)) for n in range(40)])
        await until(lambda: len(held(tmp_path)) == 2)
        os.kill(victim := held(tmp_path)[0], signal.SIGKILL)
        (tmp_path / "open").touch()
        for n, result in enumerate(await calls):
            same(result["y"], np.full(4, 100 + n))
        await all_workers_serve(client, plan, lost=[victim])


@on_cluster
async def test_a_faulted_worker_is_restarted_and_retries_are_bounded(client, tmp_path):
    if "cuda" not in simulator.install():
        pytest.skip("needs a simulated CUDA device")

    def fault(y):
        """Always for an input of -100, and the first time for -99."""
        if y[0] == 0 or (y[0] == 1 and not held(tmp_path)):
            (tmp_path / f"started-{os.getpid()}").touch()
            simulator.fault()

    async with await distribute(shifted(fault), client, policy="cuda") as plan:
        results = await asyncio.gather(*[plan(x=np.full(4, n - 100)) for n in range(1, 9)])
        assert [result["y"][0] for result in results] == list(range(1, 9))
        assert len(held(tmp_path)) == 1
        with pytest.raises(DeviceError, match="faulted"):
            await plan(x=np.full(4, -100))
        assert len(held(tmp_path)) == 4
        await all_workers_serve(client, plan, lost=held(tmp_path))
        await until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in held(tmp_path)))


@on_cluster
async def test_a_plan_closes_although_a_worker_lacks_it(client):
    async def lose(name, dask_worker):
        await dask_worker.plugin_remove(name)

    async with await distribute(shifted(), client) as plan:
        await client.run(lose, plan.name, workers=list(await client.nthreads())[:1])
    holds = await client.run(lambda name, dask_worker: name in dask_worker.plugins, plan.name)
    assert list(holds.values()) == [False, False]


@on_cluster
async def test_kernels_and_tasks_with_no_module_reach_the_workers(client, cluster, tmp_path):
    script = """
        import asyncio, sys
        import distributed, runtime, scheduler

        def twice(value):
            return 2 * value

        @runtime.kernel
        def double(i, x, y):
            y[i] = twice(x[i])

        def negate(y):
            y *= -1

        async def main():
            g = scheduler.Graph()
            g.add(double.command(2, g.input("x", 2, "int64"), y := g.zeros(2, "int64")))
            g.add(runtime.host_task(negate, y))
            g.output("y", y)
            async with distributed.Client(sys.argv[1], asynchronous=True) as client:
                async with await scheduler.cluster.distribute(g, client, policy="thread") as plan:
                    print((await plan(x=[1, 2]))["y"])

        asyncio.run(main())
    """
    done = await anyio.to_thread.run_sync(python, script, tmp_path, cluster.scheduler_address)
    assert done.stdout == "[-2 -4]\n", done.stderr
