"""One-item kernels that run inside another launch, and fail or stop just as their own would."""

import numpy as np
import pytest
from fusion_support import H100, HOST, launches, layout, normal, same_either_way
from support import bump, gather

from runtime import Sum, copy, kernel
from scheduler import Graph


@kernel
def gathered_sum(i, x, places, total):
    total.combine(x[places[i]])


@kernel
def spin(i, x, rounds, out):
    for _ in range(rounds):
        out[()] = out[()] * x[()] + 1


def spread(n):
    g = Graph()
    x = g.input("x", n, "float32")
    g.output("spread", np.sqrt((x * x).sum() - x.sum() ** 2 / 9999) > 3, on="host")
    return g


@pytest.mark.parametrize("target", [H100, HOST], ids=["gpu", "host"])
def test_a_formula_of_sums_runs_in_their_launch(target):
    assert len(launches(spread(5000), target)) == 1


@pytest.mark.parametrize(("rounds", "count"), [(10, 1), (10_000, 3)])
def test_long_work_keeps_its_own_launch(rounds, count):
    g = Graph()
    g.add(spin.command(1, g.input("x", 5000, "float64").sum(), rounds, out := g.zeros((), "f8")))
    g.output("out", out)
    assert len(launches(g, H100)) == count


def test_a_plan_compiles_only_so_many_kinds_of_tail():
    g = Graph()
    functions = [np.sin, np.cos, np.exp, np.tanh, np.sqrt]
    for k, (first, second) in enumerate((a, b) for a in functions for b in functions):
        g.output(f"y{k}", second(first(g.input(f"x{k}", 5000, "float32").sum())))
    assert len(layout(g, H100).tails) == 16


async def test_tails_see_the_whole_reduction_at_any_size(runner):
    g = Graph()
    x = g.input("x", g.size(max=300_000), "float32")
    g.output("ratio", x.sum() / (abs(x).sum() + 1))
    calls = [{"x": normal(n)} for n in (300_000, 0, 1, 513, 70_001)]
    for call, result in zip(calls, await same_either_way(runner, g, *calls), strict=True):
        values = call["x"].astype("float64")
        assert result["ratio"] == pytest.approx(values.sum() / (abs(values).sum() + 1), rel=1e-5)


async def test_a_tail_fails_under_its_own_name_and_is_stopped_by_its_launch(runner, mode):
    g, kept, calls = Graph(), runner.zeros(1, "int64"), runner.zeros(1, "int64")
    x, total, picked = g.input("x", 3, "int64"), g.zeros(1, "int64"), g.zeros(1, "int64")
    places = g.input("places", 5000, "int64")
    g.add(gathered_sum.command(5000, x, places, Sum(total[0])), name="first")
    g.add(gather.command(1, x, total, picked), name="second")
    g.add(copy(picked, kept))
    g.add(bump.command(1, calls))
    assert "second" in layout(g, H100).tails["first"]
    plan = await g.compile(runner, mode=mode, instances=1)
    few = np.arange(5000) < 2
    await plan(x=[0, 1, 7], places=few)
    for wrong, node in ((3 * few, "first"), (2 * few, "second")):
        with pytest.raises(IndexError) as caught:
            await plan(x=[0, 1, 9], places=wrong)
        assert f"'{node}'" in "".join(caught.value.__notes__)
        assert await kept.numpy() == 7
    await plan(x=[0, 1, 8], places=few)
    assert (await kept.numpy(), await calls.numpy()) == (8, 4)
