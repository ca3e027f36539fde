"""Waiting, on every event loop and from every thread."""

import random

import anyio
import numpy as np
import pytest
from support import bump, closed_gate, idle, same, shift

from runtime import Runner, devices, host_task
from scheduler import Graph

LOOPS = {
    "asyncio": {},
    "uvloop": {"backend_options": {"use_uvloop": True}},
    "trio": {"backend": "trio"},
}


@pytest.fixture(params=LOOPS)
def on_loop(request, policy):
    pytest.importorskip(request.param)

    def run(test):
        async def main():
            with anyio.fail_after(60):
                async with Runner(policy) as runner:
                    await test(runner)

        anyio.run(main, **LOOPS[request.param])

    return run


def counter(with_task):
    g = Graph()
    g.add(shift.command(4, g.input("x", 4, "int64"), 1, y := g.zeros(4, "int64")))
    if with_task:
        g.add(host_task(lambda values: np.negative(values, out=values), y))
    g.output("y", y)
    return g


def test_cancelling_the_poller_and_its_successors_loses_no_wake_up(on_loop):
    async def test(runner):
        woken, scopes = [], [anyio.CancelScope() for _ in range(8)]

        async def wait(number, queue):
            with scopes[number]:
                await queue
                woken.append(number)

        async with closed_gate(runner) as gate, anyio.create_task_group() as tasks:
            queues = [runner.queue() for _ in range(3)]
            for queue in queues:
                await queue.submit(gate.command(runner.zeros(1, "int64")))
            for number in range(8):
                tasks.start_soon(wait, number, queues[number % 3])
                await idle()
            for number in (0, 7, 6):
                scopes[number].cancel()
            await idle()
            assert woken == []
            gate.open()
        assert sorted(woken) == [1, 2, 3, 4, 5]

    on_loop(test)


@pytest.mark.parametrize("with_task", [False, True])
def test_many_callers_with_random_cancellation_get_right_answers(on_loop, with_task):
    async def test(runner):
        plan, rng, answers = (
            await counter(with_task).compile(runner, instances=3),
            random.Random(0),
            [],
        )

        async def cancel_soon(scope):
            await idle(rng.randrange(12))
            scope.cancel()

        async def client(number):
            for turn in range(12):
                with anyio.CancelScope() as scope:
                    if rng.random() < 0.3:
                        tasks.start_soon(cancel_soon, scope)
                    value = 100 * number + turn
                    answers.append(abs((await plan(x=np.full(4, value)))["y"][3]) - value)

        async with anyio.create_task_group() as tasks:
            for number in range(16):
                tasks.start_soon(client, number)
        await runner.barrier()
        assert len(answers) > 100 and set(answers) == {1}
        assert plan.statistics()[:2] == (0, 0)

    on_loop(test)


def test_a_task_that_only_submits_or_awaits_lets_others_run(on_loop):
    async def test(runner):
        queue, command = runner.queue(), bump.command(1, runner.zeros(1, "int64"))
        plan, x = await counter(False).compile(runner), np.arange(4)
        for step in (lambda: queue.submit(command), lambda: queue, lambda: plan(x=x)):
            with anyio.move_on_after(0.005) as scope:
                while True:
                    await step()
            assert scope.cancelled_caught

    on_loop(test)


async def test_a_runner_serves_event_loops_in_other_threads(runner):
    plan, state = await counter(False).compile(runner, instances=2), runner.zeros(1, "int64")

    async def work(number):
        queue = runner.queue()
        for _ in range(40):
            await queue.submit(bump.command(1, state))
            same((await plan(x=np.full(4, number)))["y"], np.full(4, number + 1))
        await queue

    async with anyio.create_task_group() as tasks:
        for number in range(3):
            tasks.start_soon(anyio.to_thread.run_sync, anyio.run, work, number)
    assert (await state.numpy())[0] == 120


async def test_the_callers_context_is_left_as_it_was(gpu):
    other = min(1, sum(each.policy == gpu.policy for each in devices()) - 1)
    if gpu.policy == "cuda":
        from cuda.bindings import driver

        context = driver.cuDevicePrimaryCtxRetain(other)[1]
        driver.cuCtxPushCurrent(context)
        current, restore = lambda: int(driver.cuCtxGetCurrent()[1]), driver.cuCtxPopCurrent
    else:
        from rocm.bindings import hip

        hip.hipSetDevice(other)
        current, restore = lambda: hip.hipGetDevice()[1], lambda: hip.hipSetDevice(0)
    try:
        before = current()
        same((await counter(True).run(gpu, x=np.arange(4)))["y"], -1 - np.arange(4))
        assert current() == before
    finally:
        restore()
