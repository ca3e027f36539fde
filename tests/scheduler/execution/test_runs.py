"""Plans under the strains of a service: many callers, cancellation, reuse and errors."""

import asyncio
import gc
import math
from functools import partial

import anyio
import numpy as np
import pytest
import simulator
from support import (
    add,
    bump,
    closed_gate,
    gather,
    idle,
    ignore,
    is_gpu,
    run,
    same,
    shift,
    started,
    until,
)

from runtime import Busy, DeviceError, OutOfMemory, Runner, copy, fill, host_task
from runtime.limits import MAX_INLINE_COPY
from runtime.lowlevel import resources_of
from scheduler import Graph

LARGE = MAX_INLINE_COPY // 8 + 1000


def plus_one(n=4, gate=None, on="host"):
    """y = x + 1, of which the reading of x waits for the gate."""
    g = Graph()
    x, y = g.input("x", n, "int64"), g.zeros(n, "int64")
    held = [g.add(gate.command(g.zeros(1, "int64")))] if gate else []
    g.add(shift.command(n, x, 1, y), after=held)
    g.output("y", y, on=on)
    return g


async def test_concurrent_callers_each_get_their_own_answer(runner, mode):
    plan = await plus_one().compile(runner, mode=mode, instances=3)
    results = await asyncio.gather(*(plan(x=np.full(4, n)) for n in range(64)))
    assert [result["y"][0] for result in results] == list(range(1, 65))
    assert plan.statistics() == (0, 0, 0, 0, 64, 3)


async def test_runs_overlap(runner, mode):
    g, arrived = Graph(), []

    async def meet():
        arrived.append(None)
        await until(lambda: len(arrived) == 3)

    g.add(host_task(meet))
    plan = await g.compile(runner, mode=mode, instances=3)
    assert await asyncio.gather(plan(), plan(), plan()) == [{}] * 3


async def test_a_warm_run_loads_and_allocates_nothing(runner, mode):
    plan = await plus_one(LARGE).compile(runner, mode=mode)
    before = runner.stats.loads, runner.stats.allocations
    for _ in range(3):
        assert (await plan(x=np.arange(LARGE)))["y"][-1] == LARGE
    assert (runner.stats.loads, runner.stats.allocations) == before


async def test_callers_wait_in_order_and_beyond_the_limit_are_refused(runner):
    g, log = Graph(), runner.zeros(6, "int64")
    g.add(copy(log[1:], moved := g.zeros(5, "int64")))
    g.add(copy(moved, log[:-1]))
    async with closed_gate(runner) as gate:
        g.add(gate.command(log))
        g.add(copy(g.input("x", (), "int64"), log[-1]))
        plan = await g.compile(runner, instances=2, max_waiting=5)
        callers = [await started(plan(x=n)) for n in range(7)]
        with pytest.raises(Busy, match="max_waiting=5"):
            await plan(x=7)
        callers.pop(2).cancel()
        await idle()
        assert plan.statistics()[:3] == (2, 4, 0)
        gate.open()
        await asyncio.gather(*callers)
    same(await log.numpy(), np.array([0, 1, 3, 4, 5, 6]))


async def test_runs_that_nobody_awaits_free_their_instances_and_keep_their_results(runner, mode):
    plan = await plus_one().compile(runner, mode=mode, instances=1)
    runs = [await plan.submit(x=np.full(4, n)) for n in range(5)]
    assert [(await each)["y"][0] for each in runs[::-1]] == [5, 4, 3, 2, 1]


async def cancel_by_scope(call):
    with anyio.move_on_after(0.01) as scope:
        await call
    assert scope.cancelled_caught


async def cancel_by_wait_for(call):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(call, 0.01)


async def cancel_twice(call):
    task = await started(call)
    task.cancel()
    await anyio.lowlevel.checkpoint()
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize("cancel", [cancel_by_scope, cancel_by_wait_for, cancel_twice])
async def test_a_cancelled_run_keeps_its_instance_until_the_device_is_done(runner, mode, cancel):
    async with closed_gate(runner) as gate:
        plan = await plus_one(gate=gate).compile(runner, mode=mode, instances=1)
        await cancel(plan(x=np.zeros(4, int)))
        following = await started(plan(x=np.arange(4)))
        assert plan.statistics()[:3] == (1, 1, 1)
        gate.open()
        same((await following)["y"], np.arange(4) + 1)
    assert plan.statistics()[:4] == (0, 0, 1, 0)


async def test_a_run_can_be_awaited_again_after_a_timeout(runner):
    async with closed_gate(runner) as gate:
        plan = await plus_one(gate=gate).compile(runner)
        pending = await plan.submit(x=np.arange(4))
        await cancel_by_scope(pending)
    same((await pending)["y"], np.arange(4) + 1)


async def test_cancelling_between_segments_drops_the_rest_and_frees_the_arrays(runner, mode):
    g, state, entered = Graph(), runner.zeros(1, "int64"), anyio.Event()

    async def stall(values):
        entered.set()
        await anyio.sleep_forever()

    g.add(bump.command(1, state))
    g.add(host_task(stall, state))
    g.add(bump.command(1, state))
    plan = await g.compile(runner, mode=mode)
    submitted = await plan.submit()
    await entered.wait()
    reader = await started(state.numpy())
    assert not reader.done()
    submitted.cancel()
    assert (await reader)[0] == 1
    await until(lambda: plan.statistics().running == 0)
    assert plan.statistics()[2:4] == (1, 0)


@pytest.mark.parametrize("n", [4, LARGE])
async def test_the_source_may_be_overwritten_once_submit_returns(runner, n):
    async with closed_gate(runner) as gate:
        plan, source, runs = await plus_one(n, gate).compile(runner), np.empty(n, "int64"), []
        for value in range(3):
            source[:] = value
            runs.append(await plan.submit(x=source))
        source[:] = -1
    for value, each in enumerate(runs):
        same((await each)["y"], np.full(n, value + 1))


async def test_a_cancelled_run_writes_state_from_its_own_input(runner):
    g, state, source = Graph(), runner.zeros(LARGE, "int64"), np.ones(LARGE, "int64")
    async with closed_gate(runner) as gate:
        g.add(gate.command(state))
        g.add(copy(g.input("x", LARGE, "int64"), state))
        plan = await g.compile(runner)
        caller = await started(plan(x=source))
        await until(lambda: plan.statistics().running)
        caller.cancel()
        source[:] = 2
    same(await state.numpy(), np.ones(LARGE, "int64"))


@pytest.mark.parametrize("n", [4, LARGE])
async def test_results_belong_to_the_caller(policy, n):
    async with Runner(policy) as runner:
        plan = await plus_one(n).compile(runner, instances=1)
        first = (await plan(x=np.zeros(n, int)))["y"]
        view = np.from_dlpack((await plan(x=np.ones(n, int)))["y"])
        unread = await plan.submit(x=np.full(n, 2))
    del plan, runner
    gc.collect()
    for value, values in enumerate([first, view, (await unread)["y"]]):
        same(values, np.full(n, value + 1))


async def test_memory_is_not_reused_while_work_still_reads_it(runner):
    x, out = await runner.array(np.arange(1000)), runner.zeros(1000, "int64")
    await run(runner, copy(x, out), fill(out, 0))
    async with closed_gate(runner) as gate:
        queue = runner.queue()
        await queue.submit(gate.command())
        await queue.submit(copy(x, out))
        del x
        gc.collect()
        await run(runner, *(fill(runner.zeros(1000, "int64"), -1) for _ in range(20)))
    same(await out.numpy(), np.arange(1000))


@pytest.mark.parametrize("through_host", [False, True])
async def test_no_update_of_shared_state_is_lost(runner, mode, through_host):
    state, plans = runner.zeros(4, "int64"), []
    for amount in (1, 100):
        g = Graph()
        g.add(shift.command(4, state, amount, held := g.zeros(4, "int64")))
        if through_host:
            g.add(host_task(lambda values: anyio.sleep(0), held))
        g.add(copy(held, state))
        plans.append(await g.compile(runner, mode=mode))
    queue = runner.queue()
    calls = [call for _ in range(12) for call in (plans[0](), plans[1]())]
    await asyncio.gather(*calls, *(queue.submit(bump.command(4, state)) for _ in range(5)))
    same(await state.numpy(), np.full(4, 12 * 101 + 5))


async def test_readers_of_an_array_share_it(runner):
    table, g = await runner.array(np.arange(4)), Graph()
    g.output("copy", table)
    quick = await g.compile(runner)
    async with closed_gate(runner) as gate:
        slow = await plus_one(gate=gate).compile(runner)
        held = await slow.submit(x=table)
        same((await quick())["copy"], np.arange(4))
        assert not held.done


@pytest.mark.parametrize("n", [4, LARGE])
async def test_an_output_arrives_as_soon_as_it_is_ready(runner, mode, n):
    async with closed_gate(runner) as gate:
        g = Graph()
        x, quick, slow = g.input("x", n, "int64"), g.zeros(n, "int64"), g.zeros(n, "int64")
        g.add(shift.command(n, x, 1, quick))
        g.add(gate.command(slow))
        g.add(add.command(n, quick, slow, slow))
        g.output("slow", slow)
        g.output("quick", quick)
        plan = await g.compile(runner, mode=mode, instances=1)
        for turn in range(2):
            gate.close()
            pending = await plan.submit(x=np.full(n, turn))
            same(await pending["quick"], np.full(n, turn + 1))
            late = await started(pending["slow"])
            assert not late.done()
            gate.open()
            same(await late, np.full(n, turn + 1))
            assert list(await pending) == ["slow", "quick"]
    with pytest.raises(KeyError, match="quick"):
        pending["fast"]


async def test_a_device_output_feeds_the_next_plan_with_no_host_wait(runner, mode):
    second = await plus_one().compile(runner, mode=mode)
    async with closed_gate(runner) as gate:
        first = await plus_one(gate=gate, on="device").compile(runner, mode=mode)
        arrays = [await (await first.submit(x=np.full(4, n)))["y"] for n in range(3)]
        runs = [await second.submit(x=array) for array in arrays]
        assert not any(each.done for each in runs)
    assert [(await each)["y"][0] for each in runs] == [2, 3, 4]
    same(await arrays[0].numpy(), np.ones(4, "int64"))


async def test_work_that_depends_on_a_failed_run_fails_too(runner):
    state = runner.zeros(4, "int64")
    first, second = await picker("device").compile(runner), await plus_one().compile(runner)
    g = Graph()
    g.add(add.command(4, g.input("x", 4, "int64"), state, state))
    third = await g.compile(runner)

    junk = await (await first.submit(x=[0, 1, 2, 0]))["y"]
    for dependent in (second(x=junk), third(x=junk), junk.numpy()):
        with pytest.raises(IndexError, match="gather"):
            await dependent
    good = await (await first.submit(x=[0, 1, 1, 0]))["y"]
    await third(x=good)
    same((await second(x=state))["y"], np.array([6, 7, 7, 6]))


async def test_a_table_can_be_swapped_while_runs_are_in_flight(runner, mode):
    old, new = await runner.array(np.zeros(4, int)), runner.zeros(4, "int64")
    await run(runner, fill(new, 10))
    async with closed_gate(runner) as gate:
        plan = await plus_one(gate=gate).compile(runner, mode=mode, instances=3)
        runs = [await plan.submit(x=table) for table in (old, new)]
        await runner.queue().submit(fill(new, 20))
        runs.append(await plan.submit(x=new))
        del old
    assert [(await each)["y"][0] for each in runs] == [1, 11, 21]


async def test_an_input_that_the_graph_also_writes_is_read_as_it_was(runner):
    g, state = Graph(), await runner.array(np.arange(4))
    g.add(copy(g.input("x", 4, "int64")[::-1], state))
    await g.run(runner, x=state)
    same(await state.numpy(), np.arange(4)[::-1])


async def test_lesser_errors_fail_only_their_own_run(runner):
    g = plus_one(LARGE)
    plan = await g.compile(runner, instances=1)
    for inputs, error, message in [
        ({}, TypeError, "missing input 'x'"),
        ({"x": np.zeros(LARGE, int), "z": 1}, TypeError, "unknown input 'z'"),
        ({"x": np.zeros(3, int)}, ValueError, rf"input 'x'.*\({LARGE},\).*\(3,\)"),
        ({"x": np.zeros(LARGE)}, TypeError, "input 'x'.*float64"),
        ({"x": np.full(LARGE, 2**63, "uint64")}, ValueError, f"input 'x'.*{2**63}"),
    ]:
        with pytest.raises(error, match=message):
            await plan(**inputs)
    g.output("vast", np.zeros_like(g.zeros(1 << 44, "int8")))
    with pytest.raises(OutOfMemory):
        await g.compile(runner)
    assert (await plan(x=np.arange(LARGE)))["y"][-1] == LARGE
    assert runner.healthy


async def test_a_device_fault_fails_running_and_waiting_callers(simulated, mode):
    async with closed_gate(simulated) as gate:
        plan = await plus_one(gate=gate).compile(simulated, mode=mode, instances=2)
        callers = [await started(plan(x=np.arange(4))) for _ in range(5)]
        simulator.fault()
        errors = await asyncio.gather(*callers, return_exceptions=True)
    assert [type(error) for error in errors] == [DeviceError] * 5
    assert plan.statistics()[:4] == (0, 0, 0, 2)
    with pytest.raises(DeviceError):
        await plan(x=np.arange(4))
    await plan.aclose()


async def test_a_plan_closes_with_work_in_flight(runner, mode):
    async with closed_gate(runner) as gate:
        plan = await plus_one(gate=gate).compile(runner, mode=mode, instances=1)
        running, *waiting = [await started(plan(x=np.arange(4))) for _ in range(3)]
        closing = await started(plan.aclose())
        for caller in (*waiting, plan(x=np.arange(4))):
            with pytest.raises(RuntimeError, match="closed"):
                await caller
        assert not closing.done()
    await closing
    same((await running)["y"], np.arange(4) + 1)


@pytest.mark.parametrize("close", [True, False])
async def test_plans_that_are_closed_or_dropped_leak_nothing(runner, mode, close):
    async def use_a_plan():
        g = plus_one()
        g.add(host_task(ignore, g.zeros(1, "int64")))
        plan = await g.compile(runner, mode=mode, instances=2)
        await plan(x=np.arange(4))
        if close:
            await plan.aclose()
        del plan
        await runner.barrier()
        await until(resources_of(runner).engine.jobs.is_idle)
        counts = simulator.live()
        return runner.stats.reserved_bytes, counts.get("graphs", 0), counts.get("streams", 0)

    first = await use_a_plan()
    for _ in range(12):
        last = await use_a_plan()
    assert all(now <= 3 * then for now, then in zip(last, first, strict=True))


async def test_the_loop_stays_free_beside_a_held_stream(runner):
    """The simulated devices fail this if a call that blocks is made on the loop's thread."""
    values, x = np.arange(3 * LARGE), runner.zeros(1, "int64")
    plan = await plus_one().compile(runner)
    await run(runner, bump.command(1, x))
    async with closed_gate(runner) as gate:
        await runner.queue().submit(gate.command())
        same(await (await runner.array(values)).numpy(), values)
        gc.collect()
        # On a GPU this load waits for the gate, and holds back every launch meanwhile.
        loading = await started(run(runner, fill(runner.zeros(1, "uint16"), 1)))
        await until(lambda: resources_of(runner).engine.stalls.running or loading.done())
        queue = runner.queue()
        queue.record(timer=True)
        await queue.submit(bump.command(1, x))
        if is_gpu(runner):
            await cancel_by_scope(plan(x=np.arange(4)))
        caller = await started(plan(x=np.arange(4)))
    await loading
    await queue
    same((await caller)["y"], np.arange(4) + 1)


async def nap(seconds, values):
    await anyio.sleep(seconds)


def picker(on):
    g = Graph()
    g.add(gather.command(4, g.constant([5, 6]), g.input("x", 4, "int64"), y := g.zeros(4, "int64")))
    g.output("y", y, on=on)
    return g


async def test_an_inherited_error_stays_after_it_has_been_raised_elsewhere(runner):
    x, out = await runner.array([5, 6]), runner.zeros(4, "int64")
    plan, queue = await plus_one().compile(runner), runner.queue()
    await queue.submit(gather.command(4, x, await runner.array([0, 1, 2, 0]), out))
    pending = await plan.submit(x=out)
    for waited in (queue, pending["y"], pending):
        with pytest.raises(IndexError):
            await waited
    await plan(x=out)


async def test_a_copy_of_a_failed_output_changes_no_array(runner):
    g, state = Graph(), runner.zeros(4, "int64")
    g.add(add.command(4, g.input("x", 4, "int64"), state, state))
    first, second = await picker("device").compile(runner), await g.compile(runner)
    junk = await (await first.submit(x=[0, 1, 2, 0]))["y"]
    for value in (junk[::-1], await runner.array(junk)):
        with pytest.raises(IndexError):
            await second(x=value)
    same(await state.numpy(), np.zeros(4, "int64"))


async def test_a_failure_that_nobody_awaits_is_logged(runner, caplog):
    plan = await picker("host").compile(runner)
    await plan.submit(x=[0, 1, 2, 0])
    await runner.barrier()
    await until(lambda: caplog.text)
    assert "never awaited" in caplog.text and "gather" in caplog.text


async def test_runs_may_finish_while_they_are_still_being_submitted(simulated):
    g = plus_one(LARGE)
    g.output("x", g.constant(np.arange(LARGE)))
    plan, x = await g.compile(simulated), simulated.zeros(LARGE, "int64")
    simulator.instant(True)
    await asyncio.gather(*[await plan.submit(x=x) for _ in range(40)])
    assert plan.statistics().completed == 40


async def test_a_long_chain_of_runs_can_be_awaited_from_its_end(runner):
    g, state = Graph(), runner.zeros(1, "int64")
    g.add(bump.command(1, state))
    plan = await g.compile(runner, instances=500)
    await [await plan.submit() for _ in range(500)][-1]
    assert (await state.numpy())[0] == 500


async def test_closing_at_once_runs_nothing_that_follows_a_dropped_task(runner):
    g, state = Graph(), await runner.array([0], memory="pinned")
    seen = state.storage.owner
    g.add(host_task(partial(nap, math.inf), state))
    g.add(bump.command(1, state))
    plan = await g.compile(runner)
    runs = [await plan.submit() for _ in range(3)]
    seen.share()
    await runner.aclose(wait=False)
    for each in runs:
        with pytest.raises(RuntimeError):
            await each
    assert seen.words(1)[0] == 0


@pytest.mark.parametrize("turns", [0, 30])
async def test_a_plan_closes_after_every_task_has_been_cancelled(runner, turns):
    g = Graph()
    for _ in range(2):
        g.add(host_task(partial(nap, 0.05), t := g.zeros(1, "int64")))
        g.add(host_task(ignore, t))
    with anyio.fail_after(20):
        async with await g.compile(runner) as plan:
            before = asyncio.all_tasks()
            pending = await plan.submit()
            await idle(turns)
            for task in asyncio.all_tasks() - before:
                task.cancel()
    assert pending.done
    await asyncio.gather(pending, return_exceptions=True)
