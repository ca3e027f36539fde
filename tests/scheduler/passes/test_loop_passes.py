"""What a replay does to a loop: several passes to a body, and no copies between them."""

import numpy as np
import pytest
from fusion_support import H100, HOST, layout
from support import bump, gather, same, started, until

from runtime import Sum, copy, host_task, kernel, read
from scheduler import Graph
from scheduler.passes.chain import find_chains


@kernel
def laplace(i, p, q, pq):
    q[i] = 2 * p[i] - (p[i - 1] if i else 0) - (p[i + 1] if i + 1 < len(p) else 0)
    pq.combine(p[i] * q[i])


def solver(n):
    """Conjugate gradient."""
    g = Graph()
    b = g.input("b", n, "float64")

    def step(x, r, p, rr, passes):
        q, pq = g.zeros(n, "float64"), g.zeros((), "float64")
        g.add(laplace.command(n, p, q, Sum(pq)))
        x, r = x + rr / pq * p, r - rr / pq * q
        next_rr = (r * r).sum()
        return x, r, r + next_rr / rr * p, next_rr, passes + 1

    start, limit = (np.zeros_like(b), b, b, (b * b).sum(), 0), g.input("limit", (), "int64")
    x, *_, passes = g.iterate(step, start, lambda x, r, p, rr, passes: rr > 1e-18, limit)
    g.output("x", x), g.output("passes", passes)
    return g


def diffuse(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 1) - u


def relax(u):
    u[1:-1, 1:-1] = u[2:, 1:-1] + u[1:-1, :-2] - u[:-2, 1:-1] - u[1:-1, 2:]


def stepping(step, shape=(40, 50), limit=None):
    g = Graph()
    limit = g.input("limit", (), "int64") if limit is None else limit
    g.output("last", g.iterate(step, g.input("u", shape, "int32"), max_iterations=limit))
    return g


def only_loop(g, target=H100):
    (block,) = [node.command for node in layout(g, target).dag if node.nested]
    return block


def launches_a_pass(g, target=H100):
    return sum(node.command is not None for node in only_loop(g, target).replayed_pass())


@pytest.mark.parametrize("target", [H100, HOST], ids=["gpu", "host"])
def test_conjugate_gradient_takes_three_launches_a_pass_and_a_stencil_one(target):
    assert launches_a_pass(solver(1 << 16), target) == 3
    assert launches_a_pass(stepping(diffuse), target) == 1


def test_how_many_passes_share_a_body():
    assert only_loop(solver(1 << 16)).unrolled == 8
    assert only_loop(solver(1 << 22)).unrolled == 1, "an idle pass would be too slow"
    assert only_loop(stepping(diffuse, (2000, 2000))).unrolled == 2, "which its handover needs"
    assert only_loop(stepping(lambda u: u + 1, limit=5)).unrolled == 5
    g = Graph()
    with g.loop(max_iterations=100):
        g.add(bump.command(4, x := g.zeros(4, "int64")))
        g.add(host_task(print, read(x)))
    assert only_loop(g).unrolled == 1


async def test_a_solver_stops_at_the_same_pass_with_the_same_bits(runner):
    g, b = solver(700), np.sin(np.arange(700) * np.pi * 30 / 701 + 1)
    tuned = await g.compile(runner, instances=1)
    plain = await g.compile(runner, instances=1, optimize=False)
    for given, limit in [*((b, limit) for limit in (0, 1, 7, 8, 9, 20)), (0 * b, 5)]:
        have, want = await tuned(b=given, limit=limit), await plain(b=given, limit=limit)
        assert have["passes"] == want["passes"] == limit * given.any()
        same(have["x"], want["x"])
    result = await (await solver(21).compile(runner))(b=np.ones(21), limit=99)
    assert result["passes"] == 11
    np.testing.assert_allclose(result["x"], [k * (22 - k) / 2 for k in range(1, 22)])


@pytest.mark.parametrize("kind", ["array", "state"])
async def test_memory_that_outlives_a_run_ends_with_the_last_pass(runner, mode, kind):
    g, want = Graph(), np.arange(30 * 31, dtype="int32").reshape(30, 31) ** 2 % 97
    array = await runner.array(want)
    u = g.buffer(array) if kind == "array" else g.state("u", want.shape, "int32")
    with g.loop(max_iterations=g.input("limit", (), "int64")):
        relax(u)
    assert only_loop(g).handover
    plan = await g.compile(runner, mode=mode)
    for limit in 1, 0, 2, 3, 8, 9, 17:
        await plan(limit=limit, **{"u": array} if kind == "state" else {})
        for _ in range(limit):
            relax(want)
        same(await array.numpy(), want)


async def test_a_body_that_changes_the_count_of_passes(runner):
    g = Graph()
    x = g.zeros(100, "int64")
    with g.loop(max_iterations=g.input("limit", (), "int64")) as loop:
        x[...] = np.roll(x, 1) + 1
        g.add(bump.command(1, loop.iterations[None]))
    g.output("x", x)
    plan = await g.compile(runner, instances=1)
    assert [(await plan(limit=n))["x"][0] for n in (2, 4, 6, 10, 20)] == [1, 2, 3, 5, 10]


def test_a_result_that_no_pass_reads_is_not_worked_in():
    g = Graph()
    x, last, total = g.input("x", 256, "int64"), g.zeros(256, "int64"), g.zeros((), "int64")
    with g.loop(max_iterations=100):
        work = np.cumsum(x + total)
        last[...] = work
        total += work[::-1].sum()
    g.output("last", last), g.output("total", total)
    assert not only_loop(g).handover


def test_large_launches_keep_their_loads_ahead_of_their_stores():
    dag = layout(stepping(diffuse, (4000, 4000)), H100).dag
    (block,) = [node.command for node in dag if node.nested]
    stencil, test = block.replayed_pass()
    assert test.command.kind == "test" and find_chains(dag, H100).starts[stencil.key] == "gated"


async def test_every_pass_of_a_body_follows_a_new_size(runner):
    g = Graph()
    u = g.input("u", (g.size(max=60), 7), "int32")
    g.output("last", g.iterate(diffuse, u, max_iterations=11))
    plan = await g.compile(runner, instances=1)
    for rows in 60, 3, 17, 3:
        want = u = np.arange(rows * 7, dtype="int32").reshape(rows, 7) ** 2
        for _ in range(11):
            want = diffuse(want)
        same((await plan(u=u))["last"], want)


async def test_an_inner_loop_starts_afresh_in_each_outer_pass(runner):
    g = Graph()

    def outer(u, k):
        return g.iterate(diffuse, u, max_iterations=k), k + 1

    start = g.input("u", (9, 7), "int32"), 0
    g.output("last", g.iterate(outer, start, max_iterations=12)[0])
    want = u = np.arange(63, dtype="int32").reshape(9, 7)
    for _ in range(sum(range(12))):
        want = diffuse(want)
    same((await g.run(runner, u=u))["last"], want)


async def test_a_cancelled_loop_leaves_whole_passes(runner):
    g, rows = Graph(), np.arange(64).reshape(8, 8)
    array, passes = await runner.array(rows), runner.zeros(1, "int64")
    u = g.buffer(array)
    with g.loop(max_iterations=2**62):
        u[...] = u[::-1] + 1
        g.add(bump.command(1, passes))
    assert only_loop(g).handover
    plan = await g.compile(runner, instances=1)
    for _ in range(3):
        caller = await started(plan())
        await until(lambda: plan.statistics().running)
        caller.cancel()
        (done,) = await passes.numpy()
        same(await array.numpy(), rows[:: 1 - 2 * (done % 2)] + done)


@pytest.mark.parametrize("good", [0, 1, 6, 7, 8, 11])
async def test_no_pass_of_a_body_follows_one_that_failed(runner, good):
    g, passes, seen = Graph(), runner.zeros(1, "int64"), runner.zeros(1, "int64")
    at, picked = g.zeros(1, "int64"), g.zeros(1, "int64")
    with g.loop(max_iterations=100):
        g.add(gather.command(1, g.input("table", good, "int64"), at, picked))
        g.add(bump.command(1, at))
        g.add(copy(picked, seen))
        g.add(bump.command(1, passes))
    with pytest.raises(IndexError, match="gather"):
        await g.run(runner, table=np.arange(1, good + 1))
    assert (await seen.numpy(), await passes.numpy()) == (good, good + 1)
