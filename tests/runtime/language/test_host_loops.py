"""The host cuts its loops in many ways for speed. Each way runs every item exactly once."""

import numpy as np
import pytest
from support import same

from runtime import Runner, WorkGroups, atomic_add, kernel
from scheduler import Graph


@pytest.fixture(params=["thread", "sequential"])
async def host(request):
    async with Runner(request.param) as runner:
        yield runner


@kernel
def tally(i, places, amounts, counts):
    counts[places[i], i % 2] += amounts[i]


@kernel
def take_tickets(i, counter, tickets):
    tickets[i] = atomic_add(counter, 0, 1)


@kernel
def count_shares(group, values, share, counts):
    first = group.rank * share
    threads = group.size if group.is_device else 1
    for k in range(first + group.rank_in_group, min(first + share, len(values) + 1), threads):
        atomic_add(counts, 0, values[k])


@kernel
def window(index, x, weights, y):
    i, j = index
    for k in range(len(weights)):
        y[i, j] += weights[k] * x[i, min(j + k, x.shape[1] - 1)]


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64"])
@pytest.mark.parametrize("view", [np.s_[:50], np.s_[:150:3], np.s_[49::-1], np.s_[:]], ids=str)
async def test_sums_into_shared_elements_all_arrive(host, dtype, view):
    g, n, rng = Graph(), 1 << 20, np.random.default_rng(0)
    counts, want = g.zeros((20_000, 2), dtype), np.zeros((20_000, 2), dtype)
    places, amounts = rng.integers(len(want[view]), size=n), rng.integers(-5, 9, n).astype(dtype)
    g.add(tally.command(n, g.constant(places), g.constant(amounts), counts[view]))
    g.output("counts", counts)
    np.add.at(want[view], (places, np.arange(n) % 2), amounts)
    plan = await g.compile(host)
    for _ in range(3):  # it is split once it has been seen to be long
        same((await plan())["counts"], want)


async def test_an_old_value_that_is_used_counts_every_threads_sums(host):
    g, n = Graph(), 1 << 20
    g.add(take_tickets.command(n, g.zeros(1, "int64"), tickets := g.zeros(n, "int64")))
    g.output("tickets", tickets)
    plan = await g.compile(host)
    for _ in range(3):
        same(np.sort((await plan())["tickets"]), np.arange(n))


async def test_a_loop_over_a_groups_share_still_checks_its_last_index(runner):
    g = Graph()
    values, counts = g.input("values", g.size(max=999), "int64"), g.zeros(1, "int64")
    g.add(count_shares.command(WorkGroups(96, 32), values, 100, counts))
    g.output("counts", counts)
    plan = await g.compile(runner)
    assert (await plan(values=np.arange(300)))["counts"] == sum(range(300))
    with pytest.raises(IndexError):
        await plan(values=np.arange(299))


@kernel
def clear_together(group, x):
    for k in range(group.rank_in_group, len(x), group.size if group.is_device else 1):
        x[k] = 0


def test_a_partial_group_costs_as_much_as_a_whole_one():
    x = Graph().zeros(10**6, "int64")
    assert clear_together.command(WorkGroups(1, 1024), x).cost() > 10**6


async def test_a_long_chain_at_every_length(host):
    def chain(x):
        for k in range(20):
            x = x * np.float32(0.9) + np.float32(k)
        return x

    g = Graph()
    y = chain(g.input("x", g.size(max=5000), "float32"))
    g.output("y", y), g.output("top", y.max())
    plan = await g.compile(host, instances=1)
    assert "LONG_CHAIN = true" in plan.source()
    for n in *range(1, 140), 4999:
        x = np.random.default_rng(n).random(n, "float32")
        result = await plan(x=x)
        same(result["y"], chain(x))
        assert result["top"] == chain(x).max()


async def test_rims_and_strips_at_every_width(host):
    def ring(x):
        padded = np.pad(x, 1)
        return padded[2:, 1:-1] - padded[:-2, 1:-1] + 3 * padded[1:-1, 2:] + 5 * padded[1:-1, :-2]

    g, weights = Graph(), np.array([1, 10, 100], "int32")
    x = g.input("x", (g.size(max=40), g.size(max=300)), "int32")
    g.add(window.command(x.shape, x, g.constant(weights), y := np.zeros_like(x)))
    g.output("window", y), g.output("ring", around := ring(x)), g.output("sum", around.sum())
    plan = await g.compile(host, instances=1)
    for width in *range(1, 72), 255, 257, 300:
        x = np.random.default_rng(width).integers(99, size=(1 + 7 * width % 40, width), dtype="i4")
        result, ahead = await plan(x=x), np.pad(x, ((0, 0), (0, 2)), "edge")
        same(result["window"], sum(w * ahead[:, k : k + width] for k, w in enumerate(weights)))
        same(result["ring"], ring(x))
        assert result["sum"] == ring(x).sum()
