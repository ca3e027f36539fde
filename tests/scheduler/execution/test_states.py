"""States: Arrays that each call passes in, which have every guarantee of a graph's own."""

import anyio
import numpy as np
import pytest
from support import add, bump, copy_on_stream, gather, is_gpu, run, same, shift, until

from runtime import Runner, copy, fill, host_task, read, stream_task, write
from scheduler import Graph
from scheduler.ir.storage import State

GOOD, BAD = np.arange(4), np.array([0, 1, 2, 9])


def state(g, name, shape, dtype="int64"):
    g._inputs[name] = storage = State.declare(shape, dtype, f"state {name!r}")
    return g._declare(storage)


def accumulating(shape=4):
    g = Graph()
    total = state(g, "total", shape)
    g.add(add.command(total.shape, total, g.input("x", shape, "int64"), total))
    g.output("total", total)
    return g


@pytest.fixture(params=["packed", "strided"])
def zeros(request, runner):
    """Makes Arrays of zeros that kernels can use where they are, or that need a stand-in."""
    step = 1 if request.param == "packed" else -2
    return lambda count: runner.zeros(count * abs(step), "int64")[::step]


async def test_any_writable_view_is_updated_in_place(runner, mode):
    plan = await accumulating((Graph().size(8), 3)).compile(runner, mode=mode, instances=1)
    rng = np.random.default_rng(0)
    wanted = rng.integers(0, 100, (6, 6))
    array = await runner.array(wanted)
    views = [
        lambda a: a[:, :3],
        lambda a: a.reshape(12, 3)[2:9],
        lambda a: a[::-2, 1::2],
        lambda a: a[1:4].T,
        lambda a: a[2:3, 3:],
        lambda a: a[:0, :3],
    ]
    for view in views * 2:
        x = rng.integers(0, 100, view(wanted).shape)
        view(wanted)[...] += x
        same((await plan(total=view(array), x=x))["total"], view(wanted))
        same(await array.numpy(), wanted)
    assert "total" in plan.draw().source


async def test_runs_and_queues_take_turns_with_one_array(runner, mode, zeros):
    plan, queue = await accumulating().compile(runner, mode=mode), runner.queue()
    first, second, runs = zeros(4), zeros(4), []
    for turn in range(12):
        runs.append(await plan.submit(total=first, x=GOOD))
        await queue.submit(add.command(4, first, first, first))
        await plan.submit(total=second, x=np.full(4, turn))
    same(await first.numpy(), GOOD * (2**13 - 2))
    same(await second.numpy(), np.full(4, 66))
    for turn, each in enumerate(runs):
        same(await each["total"], GOOD * (2 ** (turn + 1) - 1))


async def test_calls_with_different_arrays_overlap(runner):
    inside, release = [], anyio.Event()

    async def hold(total):
        inside.append(int(total[0]))
        await release.wait()
        total += 1

    (g := Graph()).add(host_task(hold, state(g, "total", 1)))
    plan, both = await g.compile(runner, instances=3), await runner.array([10, 20])
    runs = [await plan.submit(total=each) for each in (both[:1], both[1:], both[:1])]
    await until(lambda: len(inside) == 2)
    assert sorted(inside) == [10, 20]
    release.set()
    for each in runs:
        await each
    same(await both.numpy(), np.array([12, 21]))


@pytest.mark.parametrize("begun", [True, False])
async def test_cancelling_updates_all_of_it_or_none(runner, mode, zeros, begun):
    entered, release = anyio.Event(), anyio.Event()

    async def stall(seen, one):
        entered.set()
        await release.wait()
        one[...] = 1

    g, array = Graph(), zeros(2)
    total, one = state(g, "total", 2), g.zeros(1, "int64")
    if begun:
        g.add(bump.command(1, total[:1]))
    g.add(host_task(stall, read(total), write(one)))
    g.add(copy(one, total[1:]))
    plan = await g.compile(runner, mode=mode)
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: plan(total=array))
        await entered.wait()
        group.cancel_scope.cancel()
    release.set()
    same(await array.numpy(), np.full(2, int(begun)))


async def test_what_follows_a_failure_does_not_write_it(runner, mode, zeros):
    g = Graph()
    calls, total, y = state(g, "calls", 4), state(g, "total", 4), g.zeros(4, "int64")
    g.add(bump.command(4, calls))
    g.add(gather.command(4, calls, g.input("places", 4, "int64"), y))
    g.add(add.command(4, total, y, total))
    g.add(stream_task(copy_on_stream, read(y), write(state(g, "last", 4)), capture=True))
    plan = await g.compile(runner, mode=mode)
    arrays = {name: zeros(4) for name in ("calls", "total", "last")}
    await plan(places=GOOD, **arrays)
    with pytest.raises(IndexError):
        await plan(places=BAD, **arrays)
    assert [(await each.numpy()).tolist() for each in arrays.values()] == [
        [2] * 4,
        [1] * 4,
        [1] * 4,
    ]


async def test_a_failed_run_does_not_poison_it(runner, zeros):
    g = Graph()
    g.add(gather.command(4, g.constant(GOOD), g.input("places", 4, "int64"), y := g.zeros(4, int)))
    g.output("y", y, on="device")
    source, plan, total = await g.compile(runner), await accumulating().compile(runner), zeros(4)
    await (await plan.submit(total=total, x=await (await source.submit(places=GOOD))["y"]))
    junk = await (await source.submit(places=BAD))["y"]
    for arrays in ({"total": total, "x": junk}, {"total": junk, "x": GOOD}):
        with pytest.raises(IndexError):
            await plan(**arrays)
    same(await total.numpy(), GOOD)

    (g := Graph()).add(fill(state(g, "total", 4)[:0:-1], 7))
    await g.run(runner, total=junk)
    same(await junk[1:].numpy(), np.full(3, 7))
    with pytest.raises(IndexError):
        await junk.numpy()


async def test_a_captured_task_follows_the_array(runner, mode, zeros):
    calls = []

    def move(stream, source, target):
        calls.append(None)
        copy_on_stream(stream, source, target)

    g = Graph()
    source, target = state(g, "source", 4), state(g, "target", 5)
    g.add(bump.command(4, source))
    g.add(stream_task(move, read(source, copy=False), write(target[1:]), capture=True))
    g.add(bump.command(5, target))
    plan = await g.compile(runner, mode=mode, instances=1)
    recorded, source, targets = len(calls), zeros(4), [zeros(5), zeros(5)]
    for target in targets * 2:
        await plan(source=source, target=target)
    assert [(await each.numpy()).tolist() for each in targets] == [[2] + [4] * 4, [2] + [5] * 4]
    assert (len(calls) == recorded) == (is_gpu(runner) and mode == "replay")


async def test_a_loop_updates_it(runner, mode, zeros):
    g, array = Graph(), zeros(4)
    total = state(g, "total", 4)
    state(g, "unused", 2)
    with g.loop(max_iterations=5):
        g.add(shift.command(4, total, 2, total))
    plan = await g.compile(runner, mode=mode)
    await plan(total=array, unused=zeros(2))
    await plan.profile(total=array, unused=zeros(2))
    same(await array.numpy(), np.full(4, 20))


async def test_anything_but_a_writable_array_of_its_kind_is_refused(runner):
    plan, one = await accumulating(Graph().size(4)).compile(runner), runner.zeros(1, "int64")
    wrong = [GOOD, [0] * 4, None, one.broadcast_to(4)]
    wrong += [runner.zeros(*each) for each in [(4, "int32"), (5, "int64"), ((4, 1), "int64")]]
    for value in wrong:
        with pytest.raises(TypeError, match="state 'total'"):
            await plan(total=value, x=GOOD)
    with pytest.raises(TypeError, match="missing input 'total'"):
        await plan(x=GOOD)
    with pytest.raises(ValueError, match="has length 4"):
        await plan(total=one, x=GOOD)
    async with Runner("thread") as other:
        with pytest.raises(ValueError, match="another runner"):
            await plan(total=other.zeros(4, "int64"), x=GOOD)
    assert plan.statistics().running == 0


async def test_it_may_overlap_nothing_else_in_the_run(runner):
    g, array = accumulating(), runner.zeros(20, "int64")
    g.add(copy(array[16:], state(g, "other", 4)))
    plan = await g.compile(runner)
    await run(runner, fill(array, 1))
    apart = {"total": array[:4], "x": array[4:8], "other": array[8:12]}
    for name, view, what in [
        ("x", array[0:8:2], "input 'x'"),
        ("other", array[3::-1], "state 'total'"),
        ("total", array[13:17], "the graph's own Array"),
    ]:
        with pytest.raises(ValueError, match=f"overlaps {what}"):
            await plan(**apart | {name: view})
    with pytest.raises(ValueError, match="overlaps input 'x'"):
        await plan(**apart | {"x": runner.from_dlpack(Foreign(apart["total"]))})
    await plan(**apart)
    same(await array.numpy(), np.array([2] * 4 + [1] * 16))


class Foreign:
    """Another library's view of an Array."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
