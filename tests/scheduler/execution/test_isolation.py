"""No request sees another's data, and no write or error is lost."""

import gc
import logging
from contextlib import nullcontext
from dataclasses import dataclass

import anyio
import numpy as np
import pytest
import simulator
from support import axpy, bump, closed_gate, copy_on_stream, gather, ignore, run, same, shift, until

from runtime import copy, fill, host_task, kernel, read, stream_task, write
from scheduler import Graph

GOOD, BAD = [3, 2, 1, 0], [0, 9, 9, 9]


def gathering(on="device"):
    g = Graph()
    x, places = g.input("x", 4, "int64"), g.input("places", 4, "int64")
    g.add(gather.command(4, x, places, y := g.zeros(4, "int64")), name="look up")
    g.output("y", y, on=on)
    return g


async def failed_output(runner):
    """Its block last held another request's result."""
    plan = await gathering().compile(runner)
    await plan(x=[11, 22, 33, 44], places=GOOD)
    return await (await plan.submit(x=[1, 2, 3, 4], places=BAD))["y"]


@pytest.mark.parametrize("on", ["host", "device"])
@pytest.mark.parametrize("kind", ["host", "stream", "captured"])
async def test_what_a_task_leaves_unwritten_is_zero(runner, mode, kind, on):
    def on_host(x, y):
        y[:2] = x[:2]

    def on_stream(stream, x, y):
        copy_on_stream(stream, x[:2], y[:2])

    g = Graph()
    arguments = read(g.input("x", 4, "int64")), write(y := g.zeros(4, "int64"))
    captured = stream_task(on_stream, *arguments, capture=kind == "captured")
    g.add(host_task(on_host, *arguments) if kind == "host" else captured)
    g.add(bump.command(4, y))  # so each run leaves something where the task does not write
    g.output("y", y, on=on)
    plan = await g.compile(runner, mode=mode, instances=1)
    for _ in range(3):
        y = (await plan(x=[5, 6, 7, 8]))["y"]
        same(y if on == "host" else await y.numpy(), np.array([6, 7, 1, 1]))


@pytest.mark.parametrize("task", [host_task, stream_task])
async def test_a_task_that_returns_a_value_is_an_error(runner, task):
    g = Graph()
    g.add(task(lambda *arguments: np.ones(2), write(y := g.zeros(2, "int64"))))
    g.output("y", y)
    with pytest.raises(TypeError, match="returned a ndarray, which would be lost"):
        await g.run(runner)


async def test_a_task_may_return_the_argument_that_it_wrote(runner):
    g = Graph()
    g.add(host_task(np.negative, read(g.constant([1, 2])), write(y := g.zeros(2, "int64"))))
    g.add(host_task(lambda y: y[1:], y))
    g.output("y", y)
    same((await g.run(runner))["y"], np.array([-1, -2]))


def test_a_task_cannot_write_arguments_that_overlap():
    y = Graph().zeros(4, "int64")
    with pytest.raises(ValueError, match="overlap"):
        host_task(ignore, y[:2], y)
    assert host_task(ignore, y[:2], y[2:], read(y)).writes


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("source", ["constant", "input", "array"])
async def test_a_stream_task_cannot_harm_what_it_only_reads(runner, mode, source, capture):
    def careless(stream, x, y):
        copy_on_stream(stream, x, y)
        copy_on_stream(stream, y[:1], x[1:])  # as an in-place layer of PyTorch would

    g, array = Graph(), await runner.array([1, 2])
    x = {"constant": g.constant([1, 2]), "input": g.input("x", 2, "int64"), "array": array}[source]
    g.add(stream_task(careless, read(x), write(y := g.zeros(2, "int64")), capture=capture))
    g.add(shift.command(2, x, 0, z := g.zeros(2, "int64")), after=list(g.dag))
    g.output("y", y), g.output("z", z)
    plan = await g.compile(runner, mode=mode, instances=1)
    for _ in range(2):
        assert [each.tolist() for each in (await plan(x=array)).values()] == [[1, 2], [1, 2]]
    await run(runner, stream_task(careless, read(array), write(runner.zeros(2, "int64"))))
    same(await array.numpy(), np.array([1, 2]))


async def test_a_failed_output_raises_for_every_reader_every_time(runner):
    junk, g = await failed_output(runner), Graph()
    g.output("sum", g.sum(g.input("x", 4, "int64")))
    summing = await g.compile(runner)

    async def exported():
        return junk.__dlpack__()

    async def copied():
        return await (await runner.array(junk)).numpy()

    for reader in 2 * [junk.numpy, junk[1:].numpy, lambda: summing(x=junk), exported, copied]:
        with pytest.raises(IndexError):
            await reader()


async def test_what_is_computed_from_it_raises_until_overwritten(runner):
    junk, first, second = await failed_output(runner), *[runner.zeros(4, "int64") for _ in "12"]
    with pytest.raises(IndexError):  # whoever hears of it here, it stays with the arrays
        await run(runner, copy(junk, first), shift.command(4, first, 1, second))
    await run(runner, fill(first[:2], 7))
    same(await first[:2].numpy(), np.array([7, 7]))
    for spoiled in first, second:
        with pytest.raises(IndexError):
            await spoiled.numpy()
    await run(runner, fill(first[2:], 8))
    same(await first.numpy(), np.array([7, 7, 8, 8]))
    await second.assign([1, 2, 3, 4])
    same(await second.numpy(), np.array([1, 2, 3, 4]))


@kernel
def reverse_positives(i, x, out):
    if x[i] > 0:
        out[3 - i] = x[i]


async def test_a_partial_write_from_it_raises_until_the_next_good_one(runner):
    junk, out = await failed_output(runner), await runner.array([9, 9, 9, 9])
    with pytest.raises(IndexError):
        await run(runner, reverse_positives.command(4, junk, out))
    with pytest.raises(IndexError):
        await out.numpy()
    good = await runner.array([1, 0, 0, 2])
    await run(
        runner, reverse_positives.command(4, good, out), reverse_positives.command(4, good, junk)
    )
    same(await out.numpy(), np.array([2, 9, 9, 1]))
    with pytest.raises(IndexError):  # that left some of the junk in place
        await junk.numpy()
    await junk[:3].assign([1, 2, 3])
    await junk[2:].assign([3, 4])
    same(await junk.numpy(), np.array([1, 2, 3, 4]))


@pytest.mark.parametrize("places", [GOOD, BAD])
async def test_an_update_in_place_waits_to_learn_whether_its_input_is_junk(runner, places):
    state, x = await runner.array([1, 1, 1, 1]), await runner.array([1, 2, 3, 4])
    await run(runner, axpy.command(4, 0, x, state))
    plan, queue = await gathering().compile(runner), runner.queue()
    async with closed_gate(runner) as gate:
        await runner.queue().submit(gate.command(x))
        await queue.submit(
            axpy.command(4, 1, await (await plan.submit(x=x, places=places))["y"], state)
        )
    with pytest.raises(IndexError) if places is BAD else nullcontext():
        await queue
    same(await state.numpy(), np.array([1, 1, 1, 1] if places is BAD else [5, 4, 3, 2]))


async def test_a_write_of_varying_size_does_not_count_as_overwriting(runner):
    junk, g = await failed_output(runner), Graph()
    n = g.size(max=4)
    g.add(copy(g.input("x", n, "int64"), junk[:n]))
    await g.run(runner, x=[7])
    with pytest.raises(IndexError):
        await junk.numpy()


@pytest.mark.parametrize("capture", [False, True])
async def test_a_stream_task_after_a_failed_kernel_changes_no_array(runner, mode, capture):
    g, state = Graph(), runner.zeros(4, "int64")
    g.add(gather.command(4, g.constant(GOOD), g.input("at", 4, "int64"), y := g.zeros(4, "int64")))
    g.add(stream_task(copy_on_stream, read(y), write(state), capture=capture))
    plan = await g.compile(runner, mode=mode)
    await plan(at=GOOD)
    with pytest.raises(IndexError):
        await plan(at=BAD)
    same(await state.numpy(), np.arange(4))


async def test_a_queue_skips_only_the_tasks_that_would_read_a_failure(runner, caplog):
    x, bad, seen = await runner.array(GOOD), await runner.array(BAD), []
    failed, derived, small = (
        runner.zeros(4, "int64"),
        runner.zeros(4, "int64"),
        runner.zeros(4, "int8"),
    )
    commands = [gather.command(4, x, bad, failed), shift.command(4, failed, 1, derived)]
    commands += [host_task(seen.append, read(each)) for each in (derived, x)]
    commands.append(copy(await runner.array([1, 2, 3, 400]), small))
    with pytest.raises(IndexError):
        await run(runner, *commands)
    same(seen, np.array([GOOD]))
    await runner.aclose()
    assert [record.exc_info[0] for record in caplog.records] == [OverflowError]


async def test_an_error_that_takes_no_note_still_arrives(runner):
    @dataclass(frozen=True)
    class Rejected(Exception):
        code: int

    def check():
        raise Rejected(400)

    (g := Graph()).add(host_task(check))
    with pytest.raises(Rejected):
        await g.run(runner)


async def test_one_bad_request_does_not_poison_state_that_is_updated_in_place(runner, mode):
    g, state = Graph(), runner.zeros(4, "int64")
    g.add(gather.command(4, state, g.input("places", 4, "int64"), seen := g.zeros(4, "int64")))
    g.add(shift.command(4, seen, 1, state))
    plan = await g.compile(runner, mode=mode)
    with pytest.raises(IndexError):
        await plan(places=BAD)
    await plan(places=GOOD)
    same(await state.numpy(), np.ones(4, "int64"))


@pytest.mark.parametrize("how", ["dropped", "kept", "output", "cancelled", "queue", "awaited"])
async def test_an_error_that_nobody_hears_is_logged_once(runner, caplog, how):
    async def act():
        plan, inputs = await gathering().compile(runner), {"x": GOOD, "places": BAD}
        if how == "queue":
            x, places = await runner.array(GOOD), await runner.array(BAD)
            return await runner.queue().submit(gather.command(4, x, places, runner.zeros(4, int)))
        if how == "cancelled":
            with anyio.move_on_after(0):
                await plan(**inputs)
            return None
        submitted = await plan.submit(**inputs)
        if how == "awaited":
            with pytest.raises(IndexError):
                await submitted
        return {"kept": submitted, "output": await submitted["y"]}.get(how)

    with caplog.at_level(logging.WARNING, "anabranch"):
        kept = await act()
        await runner.aclose()
        del kept
        gc.collect()
    assert [record.exc_info[0] for record in caplog.records] == [IndexError] * (how != "awaited")


async def test_an_error_names_its_node_and_the_sizes(runner):
    g = Graph()
    x = g.input("x", g.size(max=9, name="rows"), "int64")
    g.add(host_task(lambda x: 1 / 0, read(x)), name="score")
    with pytest.raises(ZeroDivisionError) as caught:
        await g.run(runner, x=[1, 2, 3])
    assert caught.value.__notes__ == ["It was raised in the graph's node 'score', where rows = 3."]


@pytest.mark.parametrize("how", ["call", "submit", "g.run"])
async def test_a_run_that_has_begun_to_change_arrays_runs_to_its_end(runner, mode, how):
    entered, release = anyio.Event(), anyio.Event()

    async def slowly(x, y):
        entered.set()
        await release.wait()
        y[...] = x

    g, first, second = Graph(), runner.zeros(1, "int64"), runner.zeros(1, "int64")
    g.add(bump.command(1, first))
    g.add(host_task(slowly, read(first), write(between := g.zeros(1, "int64"))))
    g.add(copy(between, second))
    plan = await g.compile(runner, mode=mode)

    async def call():
        await (
            g.run(runner) if how == "g.run" else plan() if how == "call" else await plan.submit()
        )

    async with anyio.create_task_group() as group:
        group.start_soon(call)
        await entered.wait()
        group.cancel_scope.cancel()
    release.set()
    assert [await first.numpy(), await second.numpy()] == [1, 1]


async def test_a_run_that_has_changed_nothing_yet_is_dropped(runner, mode):
    entered = anyio.Event()

    async def stall(y):
        entered.set()
        await anyio.sleep_forever()

    g, state = Graph(), runner.zeros(1, "int64")
    g.add(host_task(stall, write(y := g.zeros(1, "int64"))))
    g.add(shift.command(1, y, 1, state))
    plan = await g.compile(runner, mode=mode)
    async with anyio.create_task_group() as group:
        group.start_soon(plan)
        await entered.wait()
        group.cancel_scope.cancel()
    assert await state.numpy() == 0
    await until(lambda: plan.statistics().running == 0)


async def test_a_caller_that_is_already_cancelled_changes_nothing(runner):
    (g := Graph()).add(bump.command(1, state := runner.zeros(1, "int64")))
    await (plan := await g.compile(runner))()
    with anyio.move_on_after(0):
        await plan()
    assert await state.numpy() == 1


async def test_a_slow_upload_is_not_overtaken_by_a_later_caller(runner):
    g, n, state = Graph(), 1 << 19, runner.zeros(1, "int64")
    g.add(copy(g.max(g.input("x", g.size(max=n), "int64")), state[0]))
    plan = await g.compile(runner)
    async with anyio.create_task_group() as group:
        for values in np.full(n, 1), [2], np.full(n, 3), [4]:
            group.start_soon(lambda values=values: plan(x=values))
    assert await state.numpy() == 4


@pytest.mark.parametrize("n", [1, 5000, 1 << 20])
async def test_a_float_that_does_not_fit_is_refused_by_every_route(runner, n):
    g, values = Graph(), np.full(n, 70_000.0)
    g.output("y", g.input("x", n, "float16"))
    plan, wide = await g.compile(runner), await runner.array(values)

    async def constant():
        g.constant(values, "float16")

    async def scalar():
        (g := Graph()).output("y", g.input("x", (), "float16"))
        await g.run(runner, x=70_000)

    routes = [constant, scalar, lambda: runner.zeros(n, "float16").assign(values)]
    for source in values, wide:
        routes += [lambda x=source: plan(x=x), lambda x=source: runner.array(x, "float16")]
    for route in routes:
        with pytest.raises(ValueError, match="float16, which cannot hold"):
            await route()
    values[:] = np.inf
    same((await plan(x=values))["y"], np.full(n, np.inf, "float16"))


async def test_compiling_again_and_again_takes_no_more_events_or_streams(simulated, mode):
    counts = []
    for _ in range(6):
        async with await gathering("host").compile(simulated, mode=mode, instances=8) as plan:
            await (await plan.submit(x=GOOD, places=GOOD))
        del plan
        gc.collect()
        counts.append({kind: simulator.live()[kind] for kind in ("events", "streams", "graphs")})
    assert counts[-1] == counts[2]


async def test_hoarded_results_pin_a_bounded_amount(gpu, monkeypatch):
    monkeypatch.setattr("runtime.device.staging.MAX_PINNED_RESULTS", 3 << 20)
    g, n = Graph(), 1 << 17
    g.add(shift.command(n, g.input("x", n, "int64"), 1, y := g.zeros(n, "int64")))
    g.output("y", y)
    plan = await g.compile(gpu, instances=1)

    async def result(value):
        return (await plan(x=np.full(n, value)))["y"]

    hoard = [await result(value) for value in range(6)]
    assert [each.base is not None for each in hoard] == [True] * 3 + [False] * 3
    del hoard[0]
    hoard.append(await result(6))
    assert hoard[-1].base is not None
    await gpu.aclose()
    assert [set(each.tolist()) for each in hoard] == [{value} for value in range(2, 8)]
