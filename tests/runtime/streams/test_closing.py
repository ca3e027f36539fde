"""Closing, crowds and interrupts: the moments at which work could be lost or left hanging."""

import asyncio
import sys
import threading
import time
from types import ModuleType

import anyio
import numpy as np
import pytest
from support import bump, closed_gate, gather, idle, ignore, run, same, shift

from runtime import Runner, host_task
from runtime.concurrency.wakeups import Condition
from runtime.lowlevel import resources_of
from scheduler import Graph
from scheduler.execution.run_state import RunState


def plus_one():
    g = Graph()
    g.add(shift.command(3, g.input("x", 3, "int64"), 1, y := g.zeros(3, "int64")))
    g.output("y", y)
    return g


async def test_a_crowd_of_submitters_waits_for_room_and_loses_no_error(runner):
    count, x, out = runner.zeros(1, "int64"), await runner.array([5]), runner.zeros(1, "int64")
    good, bad = [gather.command(1, x, await runner.array([at]), out) for at in (0, 9)]
    counting, queue = bump.command(1, count), runner.queue()
    await run(runner, good, counting)
    async with closed_gate(runner) as gate:
        for command in counting, good, gate.command(), bad:
            await queue.submit(command)
        crowd = asyncio.gather(*(queue.submit(each) for each in 1200 * [counting, good]))
        await idle()
        assert not crowd.done()
    await crowd
    with pytest.raises(IndexError):
        await queue
    assert await count.numpy() == 1202


@pytest.mark.parametrize("wait", [False, True])
async def test_a_runner_closes_while_its_clients_keep_calling(runner, wait):
    plan, command = await plus_one().compile(runner), bump.command(1, runner.zeros(1, "int64"))

    async def client(call):
        with pytest.raises(RuntimeError, match="closed"):
            while True:
                await call()

    await run(runner, command)
    calls = [lambda: plan(x=[1, 2, 3]), lambda: run(runner, command)] * 16
    clients = asyncio.gather(*map(client, calls))
    await idle()
    with anyio.fail_after(20):
        await runner.aclose(wait=wait)
        await clients


async def test_a_result_survives_a_close_while_it_is_being_copied_out(runner, monkeypatch):
    plan, finish = await plus_one().compile(runner), RunState.finish
    finishing, closed = threading.Event(), threading.Event()

    def slow_finish(self):
        finishing.set()
        assert closed.wait(20)
        finish(self)

    await plan(x=[0, 0, 0])
    monkeypatch.setattr(RunState, "finish", slow_finish)
    call = asyncio.ensure_future(asyncio.to_thread(asyncio.run, plan(x=[6, 6, 6])))
    await asyncio.to_thread(finishing.wait, 20)
    await runner.aclose()
    closed.set()
    same((await call)["y"], np.full(3, 7))


@pytest.mark.parametrize("memory", ["device", "pinned"])
async def test_an_upload_that_a_close_overtakes_touches_no_memory(policy, memory):
    async with Runner(policy) as runner:
        upload = runner.array(np.ones(50_000), memory=memory)
        waiting_for = upload.send(None)  # it is now allocating, in a worker thread
    assert waiting_for is None or waiting_for.done()
    with pytest.raises(RuntimeError, match="closed"):
        upload.send(None)


async def test_an_interrupt_during_a_launch_loses_no_instance(runner, monkeypatch):
    def interrupt(position):
        raise KeyboardInterrupt

    plan = await plus_one().compile(runner, instances=1)
    await plan(x=[0, 0, 0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(plan._admission.free[0].current, "replay", interrupt)
        await plan(x=[0, 0, 0])
    results = await asyncio.gather(*(plan(x=[k] * 3) for k in range(3)))
    assert [each["y"][0] for each in results] == [1, 2, 3]
    assert len(plan._admission.free) == 1


async def test_a_loop_of_submits_can_be_cancelled(runner):
    plan = await plus_one().compile(runner)
    with anyio.move_on_after(0.05) as scope:
        for _ in range(10**6):
            await plan.submit(x=[1, 2, 3])
    assert scope.cancelled_caught


async def test_a_half_imported_trio_is_no_event_loop(runner, monkeypatch):
    monkeypatch.setitem(sys.modules, "trio", ModuleType("trio"))
    x = await runner.array([4])
    await run(runner, host_task(ignore, x))
    assert await x.numpy() == 4


def test_a_blocking_wait_ends_even_if_its_timeout_has_passed_before_it_begins():
    for nanoseconds in range(1, 3000, 3):
        (condition := Condition()).block(lambda: False, nanoseconds * 1e-9)
        assert not condition.listeners


async def test_a_poller_never_sleeps_for_a_negative_time(runner):
    async with closed_gate(runner) as gate:
        await (queue := runner.queue()).submit(gate.command())
        queue.record()
        (work,) = resources_of(runner).engine.in_flight
        work.stream.expected_seconds, now = 1, time.perf_counter()
        assert work.sleep_hint(now) >= 0 <= work.sleep_hint(now - 1)  # as a slower thread would ask
