"""One plan for every size up to a maximum."""

import dataclasses

import numpy as np
import pytest
import simulator
from support import add, same, until

from runtime import copy, kernel
from runtime.limits import MAX_INLINE_COPY
from runtime.lowlevel import resources_of
from scheduler import Graph


@kernel
def stamp(index, x, rows, out):
    r, c = index
    if x[r, c] > 0:
        out[r, c] = x[r, c] + 1000 * rows + 100_000 * x.shape[1]


@pytest.mark.parametrize("mode", ["streams", "replay"])
@pytest.mark.parametrize("optimize", [False, True])
async def test_runs_follow_their_own_sizes_with_nothing_left_over(runner, mode, optimize):
    g = Graph()
    h, w = g.size(max=40), g.size(max=50)
    x, out = g.input("x", (h, w), "int64"), g.zeros((h, w), "int64")
    v, steps = g.input("v", w + 1, "int64"), g.zeros(w, "int64")
    g.add(stamp.command((h, w), x, h, out))
    g.add(add.command(w, v[1:], v[:-1], steps))
    outputs = {"out": out, "total": g.sum(out), "columns": g.sum(x, axis=0), "steps": steps}
    for name, buffer in (outputs | {"flipped": out[::-1].T}).items():
        g.output(name, buffer)
    g.output("kept", steps, on="device")
    plan, rng = (
        await g.compile(runner, mode=mode, optimize=optimize, instances=1),
        np.random.default_rng(0),
    )
    loads, graphs = runner.stats.loads, simulator.live().get("graphs")
    for rows, columns in [(40, 50), (3, 7), (0, 5), (1, 1), (9, 0), (39, 50), (3, 7)]:
        values, edge = rng.integers(-5, 6, (rows, columns)), rng.integers(9, size=columns + 1)
        result = await plan(x=values, v=edge)
        want = np.where(values > 0, values + 1000 * rows + 100_000 * columns, 0)
        same(result["out"], want)
        same(result["flipped"], want[::-1].T)
        same(result["total"], want.sum())
        same(result["columns"], values.sum(axis=0))
        same(result["steps"], edge[1:] + edge[:-1])
        same(await result["kept"].numpy(), edge[1:] + edge[:-1])
    assert (runner.stats.loads, simulator.live().get("graphs")) == (loads, graphs)


async def test_small_and_large_runs_alternate(runner):
    g, most = Graph(), MAX_INLINE_COPY // 4
    n = g.size(max=most)
    x, y = g.input("x", n, "int64"), g.zeros(n, "int64")
    g.add(add.command(n, x, x[::-1], y))
    g.output("y", y)
    g.output("top", g.max(y))
    plan = await g.compile(runner, instances=1)
    for length in (most, 10, most - 1, 11, 11):
        for value in (np.arange(length), await runner.array(np.arange(length))):
            result = await plan(x=value)
            same(result["y"], np.full(length, length - 1))
            assert result["top"] == length - 1


@pytest.mark.parametrize("optimize", [False, True])
async def test_sizes_that_cannot_run_are_refused_with_their_numbers(runner, optimize):
    g = Graph()
    n = g.size(max=8, name="batch")
    a = g.input("a", n, "int64")
    g.output("b", g.input("b", (2, n), "int64"))
    g.min(a)
    g.add(copy(a[2], g.zeros((), "int64")))
    plan = await g.compile(runner, optimize=optimize, instances=1)
    for first, second, error, message in [
        (9, 9, ValueError, r"'a' has length 9.*batch is 8"),
        (3, 4, ValueError, r"'b' has length 4.*'a'.*3"),
        (0, 0, (ValueError, IndexError), "empty|out of range"),
        (2, 2, IndexError, "index 2"),
    ]:
        with pytest.raises(error, match=message):
            await plan(a=np.ones(first, int), b=np.ones((2, second), int))
    same((await plan(a=[1, 2, 3], b=np.ones((2, 3), int)))["b"], np.ones((2, 3), "int64"))


async def test_runs_of_many_large_sizes_reuse_the_same_memory(gpu):
    g = Graph()
    g.output("y", g.input("x", g.size(max=MAX_INLINE_COPY // 2), "int64"))
    plan = await g.compile(gpu, instances=1)
    allocations = gpu.stats.allocations
    for length in range(MAX_INLINE_COPY // 7, MAX_INLINE_COPY // 2, MAX_INLINE_COPY // 11):
        assert (await plan(x=np.arange(length)))["y"][-1] == length - 1
        await gpu.barrier()
    assert gpu.stats.allocations <= allocations + 2


async def test_a_graph_whose_updates_take_memory_is_rebuilt_in_time(simulated):
    device, before = resources_of(simulated), simulator.live()["graphs"]
    device.target = dataclasses.replace(device.target, max_graph_updates=20)
    g = Graph()
    g.output("total", g.sum(g.input("x", g.size(max=100), "int64")))
    plan = await g.compile(simulated, instances=1)
    for length in range(1, 100):
        assert (await plan(x=np.ones(length, int)))["total"] == length
    await until(resources_of(simulated).engine.jobs.is_idle)
    assert sum(n for name, n in simulator.calls().items() if "Instantiate" in name) == 5
    assert simulator.live()["graphs"] <= before + 4


async def test_a_size_that_no_input_gives_is_refused(runner):
    g = Graph()
    g.output("y", g.zeros(g.size(max=8, name="loose"), "int64"))
    with pytest.raises(ValueError, match="loose"):
        await g.compile(runner)
