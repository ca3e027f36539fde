"""Loops and conditions."""

import asyncio

import numpy as np
import pytest
import simulator
from support import add, bump, closed_gate, gather, same, started, until

from runtime import Sum, copy, fill, host_task, kernel, read
from runtime.lowlevel import resources_of
from scheduler import Graph


@kernel
def classify(i, x, odd, even, going):
    odd[()] = x[()] % 2 == 1
    even[()] = x[()] % 2 == 0
    going[()] = x[()] != 1


@kernel
def affine(i, x, times, plus, over):
    x[()] = (x[()] * times + plus) // over


@kernel
def count_positive(i, x, total):
    x[i] -= 1
    total.combine(1 if x[i] > 0 else 0)


def collatz(start, limit):
    steps = 0
    while start != 1 and steps < limit:
        start, steps = 3 * start + 1 if start % 2 else start // 2, steps + 1
    return start, steps, start != 1


async def test_conditions_nest_in_a_loop_that_has_a_cap(runner, mode):
    g = Graph()
    x, (odd, even, going) = g.zeros((), "int64"), (g.zeros((), bool) for _ in range(3))
    g.add(copy(g.input("start", (), "int64"), x))
    g.add(classify.command(1, x, odd, even, going))
    with g.loop(while_=going, max_iterations=g.input("limit", (), "int32")) as loop:
        with g.when(odd):
            g.add(affine.command(1, x, 3, 1, 1))
        with g.when(even):
            g.add(affine.command(1, x, 1, 0, 2))
        g.add(classify.command(1, x, odd, even, going))
    for name, buffer in {"x": x, "steps": loop.iterations, "exhausted": loop.exhausted}.items():
        g.output(name, buffer)
    plan = await g.compile(runner, mode=mode, instances=2)
    cases = [(27, 200), (27, 10), (1, 5), (6, 8), (6, 0), (6, -1)]
    results = await asyncio.gather(*(plan(start=start, limit=limit) for start, limit in cases))
    assert [tuple(each.values()) for each in results] == [collatz(*case) for case in cases]
    if (runner.policy, mode) == ("cuda", "replay") and simulator.calls():
        assert simulator.calls()["cuGraphLaunch"] == len(cases)


@pytest.mark.parametrize("with_task", [False, True])
async def test_loops_nest_and_buffers_last_between_passes(runner, mode, with_task):
    g, seen = Graph(), []
    n = g.size(max=50)
    x, left, total = g.zeros(n, "int64"), g.zeros((), "int64"), g.zeros(n, "int64")
    start = g.input("start", n, "int64")
    with g.loop(while_=g.constant(True), max_iterations=3):
        g.add(copy(start, x))
        g.add(fill(left, 1))
        with g.loop(while_=left) as inner:
            g.add(add.command(n, x, total, total))
            g.add(count_positive.command(n, x, Sum(left)))
        if with_task:
            g.add(host_task(seen.append, read(inner.iterations)))
    g.output("total", total)
    plan = await g.compile(runner, mode=mode, instances=1)
    for length, top in ((50, 4), (3, 2)):
        same(
            (await plan(start=np.full(length, top)))["total"],
            np.full(length, 3 * sum(range(top + 1))),
        )
    assert seen == [4, 4, 4, 2, 2, 2] * with_task


async def test_what_a_skipped_body_would_write_is_zero(runner, mode):
    g = Graph()
    t = g.zeros(4, "int64")
    before = g.add(fill(g.zeros(1, "int8"), 0))
    with g.when(g.input("flag", (), "float32")) as taken:
        inside = g.add(fill(t, 9), after=[before])
    later = g.add(fill(g.zeros(1, "int8"), 0), after=[inside])
    assert set(g.dag.edges) == {(before, taken.key), (taken.key, later)}
    g.output("t", t)
    plan = await g.compile(runner, mode=mode, instances=1)
    assert [(await plan(flag=flag))["t"][0] for flag in (0.5, 0, 1, 0)] == [9, 0, 9, 0]


async def test_a_failure_in_a_loop_ends_it_and_changes_no_more_state(runner, mode):
    g, state = Graph(), runner.zeros(1, "int64")
    at, picked = g.zeros(1, "int64"), g.zeros(1, "int64")
    with g.loop(while_=g.constant(True), max_iterations=g.input("passes", (), "int64")):
        g.add(add.command(1, picked, state, state))
        g.add(gather.command(1, g.constant([1, 10, 100]), at, picked))
        g.add(bump.command(1, at))
    g.add(add.command(1, picked, state, state))
    plan = await g.compile(runner, mode=mode, instances=1)
    with pytest.raises(IndexError):
        await plan(passes=10**15)
    assert (await state.numpy())[0] == 111
    await plan(passes=2)
    assert (await state.numpy())[0] == 122


async def test_a_failure_ends_a_loop_that_has_no_cap(runner, mode):
    g = Graph()
    at, picked = g.zeros(1, "int64"), g.zeros(1, "int64")
    with g.loop(while_=g.constant(True)):
        g.add(gather.command(1, g.constant([1, 10, 100]), at, picked))
        g.add(bump.command(1, at))
    with pytest.raises(IndexError):
        await (await g.compile(runner, mode=mode))()


async def test_a_loop_that_was_short_leaves_the_event_loop_free_when_it_is_long(runner):
    g, state = Graph(), runner.zeros(1, "int64")
    with g.loop(max_iterations=g.input("passes", (), "int64")):
        g.add(bump.command(1, state))
    g.output("state", state)
    plan = await g.compile(runner, instances=1)
    for done in range(1, 30):
        assert (await plan(passes=1))["state"] == done
    assert (await plan(passes=3000))["state"] == 3029
    for _ in range(30):
        await plan(passes=1)
    (await plan.submit(passes=2**62)).cancel()  # `submit` would not return if it made the passes


async def test_a_loop_that_would_never_end_can_be_cancelled(runner, mode):
    g, state, after = Graph(), runner.zeros(1, "int64"), runner.zeros(1, "int64")
    with g.loop(max_iterations=g.input("passes", (), "int64")):
        g.add(bump.command(1, state))
    g.add(copy(state, after))
    plan = await g.compile(runner, mode=mode, instances=1)
    caller = await started(plan(passes=2**62))
    await until(lambda: plan.statistics().running)
    caller.cancel()
    (passes,) = await state.numpy()
    assert (await after.numpy())[0] == 0
    await plan(passes=40)
    assert (await after.numpy())[0] == passes + 40
    await plan.submit(passes=2**62)
    await runner.aclose(wait=False)


@pytest.mark.parametrize("optimize", [False, True])
async def test_a_body_that_cannot_run_at_a_size_fails_only_if_it_is_entered(runner, mode, optimize):
    g, state = Graph(), runner.zeros((), "int64")
    x, top = g.input("x", g.size(max=8), "int64"), g.zeros((), "int64")
    with g.when(g.input("enter", (), bool)) as taken:
        g.add(copy(g.max(x), top))
    g.add(copy(top, state))
    g.output("taken", taken.iterations)
    plan = await g.compile(runner, mode=mode, optimize=optimize, instances=1)
    for _ in range(2):
        assert await plan(x=[], enter=False) == {"taken": 0}
        assert await plan(x=[4, 9, 2], enter=True) == {"taken": 1}
        with pytest.raises(ValueError, match="empty"):
            await plan(x=[], enter=True)
        assert await state.numpy() == 9


@pytest.mark.parametrize("optimize", [False, True])
async def test_a_flag_that_is_out_of_range_fails_only_if_it_is_tested(runner, optimize):
    g = Graph()
    x = g.input("x", g.size(max=8), "int64")
    with g.when(g.input("some", (), bool)), g.when(x[0]):
        g.add(fill(g.zeros(1, "int8"), 1))
    plan = await g.compile(runner, optimize=optimize)
    assert await plan(x=[], some=False) == {}
    with pytest.raises(IndexError, match="input 'x'"):
        await plan(x=[], some=True)


async def test_cancelling_does_not_skip_a_condition_that_the_device_already_has(runner):
    g, state = Graph(), runner.zeros(1, "int64")
    async with closed_gate(runner) as gate:
        g.add(gate.command(state))
        with g.when(g.constant(True)):
            g.add(bump.command(1, state))
        plan = await g.compile(runner)
        (await plan.submit()).cancel()
    assert (await state.numpy())[0] == resources_of(runner).device.target.graph_loops


async def test_mistakes_with_loops_are_named(runner):
    g = Graph()
    flag = g.input("flag", (), bool)
    with pytest.raises(ValueError, match="nothing has written"), g.when(g.zeros((), bool)):
        pass
    with pytest.raises(TypeError, match="0-d"), g.when(g.input("many", 2, bool)):
        pass
    with pytest.raises(ValueError, match="max_iterations"):
        g.loop(flag, max_iterations=-1)
    with g.loop(flag), pytest.raises(RuntimeError, match="still inside"):
        await g.compile(runner)

    def nest(depth):
        with g.when(flag):
            nest(depth + 1)

    with pytest.raises(ValueError, match="nesting limit of 32"):
        nest(0)
    assert len(g.dag) == 1
