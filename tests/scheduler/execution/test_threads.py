"""Threads with event loops of their own share one plan."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from support import bump, closed_gate, until

from runtime import host_task, read, write
from scheduler import Graph


def through_a_task(function, state):
    g = Graph()
    g.add(host_task(function, write(y := g.zeros(2, "int64")), read(g.input("x", 2, "int64"))))
    g.add(bump.command(2, y))
    if state is not None:
        g.add(bump.command(1, state))
    g.output("y", y)
    return g


async def in_threads(function, count):
    with ThreadPoolExecutor(count) as pool:
        return await asyncio.gather(
            *(asyncio.wrap_future(pool.submit(function, k)) for k in range(count))
        )


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("loops", ["one a call", "one a thread", "trio"])
async def test_each_call_gets_its_answer_and_its_task_runs_on_its_own_loop(runner, loops, stateful):
    async def identify(y, x):
        await anyio.lowlevel.checkpoint()
        y[:] = x[0], threading.get_ident()

    state = runner.zeros(1, "int64") if stateful else None
    plan = await through_a_task(identify, state).compile(runner, instances=3)

    async def call(value):
        with anyio.fail_after(20):
            assert (await plan(x=[value, 0]))["y"].tolist() == [
                value + 1,
                threading.get_ident() + 1,
            ]

    def client(number):
        with asyncio.Runner() as own:
            for value in range(100 * number, 100 * number + 15):
                if loops == "trio":
                    anyio.run(call, value, backend="trio")
                else:
                    (asyncio.run if loops == "one a call" else own.run)(call(value))

    await in_threads(client, 8)
    assert plan.statistics().completed == 120
    assert state is None or await state.numpy() == 120


@pytest.mark.parametrize("fate", ["closes", "goes idle"])
async def test_a_loop_that_leaves_its_run_behind_strands_nobody(runner, fate):
    async def store(y, x):
        await anyio.sleep(0)
        y[:] = x

    state, loop = runner.zeros(1, "int64"), asyncio.new_event_loop()
    g = through_a_task(store, state)
    plan = await g.compile(runner, instances=2)
    await plan(x=[0, 0])

    def submit_and_leave(_):
        loop.run_until_complete(plan.submit(x=[1, 1]))
        if fate == "closes":
            loop.close()

    async with closed_gate(runner) as gate:
        await runner.queue().submit(gate.command(state))
        await in_threads(submit_and_leave, 1)
    with anyio.fail_after(20):
        assert (await plan(x=[4, 5]))["y"].tolist() == [5, 6]
    assert await state.numpy() == 3
    loop.close()


async def test_a_caller_in_line_whose_loop_stops_holds_up_nobody(runner):
    loop, state, proceed = asyncio.new_event_loop(), runner.zeros(1, "int64"), threading.Event()

    async def call_and_freeze():
        task = asyncio.ensure_future(plan())
        while not plan.statistics().waiting:
            await asyncio.sleep(0.001)
        proceed.wait(20)  # the instance is lent to that task while its loop is busy here
        loop.stop()
        return task

    async with closed_gate(runner) as gate:
        (g := Graph()).add(gate.command(state))
        g.add(bump.command(1, state))
        plan = await g.compile(runner, instances=1)
        first = await plan.submit()
        frozen = loop.create_task(call_and_freeze())
        (thread := threading.Thread(target=loop.run_forever)).start()
        await until(lambda: plan.statistics().waiting == 1)
        behind = asyncio.ensure_future(plan())
        await until(lambda: plan.statistics().waiting == 2)
    await first
    proceed.set()
    with anyio.fail_after(20):
        await behind
    thread.join()
    await in_threads(lambda _: loop.run_until_complete(frozen.result()), 1)  # it has lost nothing
    np.testing.assert_array_equal(await state.numpy(), [3])
    loop.close()


@pytest.mark.parametrize("stateful", [False, True])
async def test_a_loop_that_stops_in_the_middle_of_its_task_strands_nobody(runner, stateful):
    loop, entered = asyncio.new_event_loop(), asyncio.Event()

    async def store(y, x):
        if x[0]:
            entered.set()
            await anyio.sleep_forever()

    g, state = Graph(), runner.zeros(1, "int64")
    first = [g.add(bump.command(1, state))] if stateful else []
    arguments = write(y := g.zeros(1, "int64")), read(g.input("x", 1, "int64"))
    g.add(host_task(store, *arguments), after=first)
    g.output("y", y)
    plan = await g.compile(runner, instances=1)

    async def give_up():
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: plan(x=[1]))
            await entered.wait()
            group.cancel_scope.cancel()

    await in_threads(lambda _: loop.run_until_complete(give_up()), 1)
    with anyio.fail_after(20):
        assert (await plan(x=[0]))["y"] == 0
    await in_threads(lambda _: loop.run_until_complete(asyncio.sleep(0.01)), 1)
    assert not asyncio.all_tasks(loop)
    loop.close()
