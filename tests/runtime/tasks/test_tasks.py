import asyncio
import contextvars
import sys
import threading

import anyio
import numpy as np
import pytest
import simulator
from support import (
    bump,
    closed_gate,
    copy_on_stream,
    gather,
    ignore,
    is_gpu,
    run,
    same,
    shift,
    until,
)

from runtime import KernelError, host_task, read, stream_task, write
from runtime.concurrency.jobs import Job
from runtime.lowlevel import resources_of
from scheduler import Graph


async def test_host_tasks_get_numpy_arrays_in_the_right_place(runner, mode):
    threads = {}

    def plain(x, factor, length, out):
        threads["plain"] = threading.current_thread()
        assert not x.flags.writeable and len(x) == length
        out[:] = x * factor

    async def coroutine(values):
        threads["coroutine"] = threading.current_thread()
        await anyio.sleep(0)
        values += 1

    g = Graph()
    n = g.size(max=8)
    x, t = g.input("x", n, "int64"), g.zeros((n, 2), "int64")
    g.add(host_task(plain, read(x), 10, n, write(t[:, 1])))
    g.add(host_task(coroutine, t))
    g.add(bump.command(n, t[:, 0]))
    g.output("t", t)
    plan = await g.compile(runner, mode=mode)
    loads = runner.stats.loads
    same((await plan(x=[1, 2, 3]))["t"], np.array([[2, 11], [2, 21], [2, 31]]))
    assert threads["coroutine"] is threading.current_thread() is not threads["plain"]
    assert runner.stats.loads == loads


async def test_other_branches_go_on_beside_a_host_task(runner, mode):
    g, release = Graph(), threading.Event()
    slow, quick = g.zeros(1, "int64"), g.zeros(1, "int64")
    g.add(host_task(lambda values: ignore(release.wait(20)), slow))
    for buffer in (slow, quick):
        g.add(bump.command(1, buffer))
    g.add(host_task(lambda values: np.add(values, 5, out=values), quick))
    g.output("slow", slow)
    g.output("quick", quick)
    pending = await (await g.compile(runner, mode=mode)).submit()
    assert (await pending["quick"])[0] == 6 and not pending.done
    release.set()
    assert (await pending)["slow"][0] == 1


async def test_a_host_task_waits_only_for_the_device_work_that_it_needs(runner, mode):
    async with closed_gate(runner) as gate:
        g = Graph()
        g.add(gate.command())
        g.add(bump.command(1, t := g.zeros(1, "int64")))
        g.add(host_task(lambda values: gate.open(), t))
        g.output("t", t)
        plan = await g.compile(runner, mode=mode)
        assert (await plan())["t"] == 1


class Refusal(Exception):
    pass


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_a_host_tasks_exception_arrives_as_itself(runner, mode, asynchronous):
    error, state = Refusal("no"), runner.zeros(1, "int64")

    def check(refuse, values):
        values += 10
        if refuse:
            raise error

    async def check_later(refuse, values):
        check(refuse, values)

    g = Graph()
    g.add(host_task(check_later if asynchronous else check, read(g.input("no", (), bool)), state))
    g.add(bump.command(1, state))
    plan = await g.compile(runner, mode=mode)
    results = await asyncio.gather(
        *(plan(no=no) for no in (False, True, False)), return_exceptions=True
    )
    assert results == [{}, error, {}]
    assert (await state.numpy())[0] == 22


async def test_a_host_task_is_not_given_the_result_of_a_failed_kernel(runner):
    g, seen = Graph(), []
    g.add(gather.command(1, g.constant([5]), g.input("at", 1, "int64"), t := g.zeros(1, "int64")))
    g.add(host_task(seen.append, t))
    plan = await g.compile(runner)
    with pytest.raises(IndexError):
        await plan(at=[3])
    await plan(at=[0])
    same(seen, np.array([[5]]))


async def test_a_host_task_that_awaits_something_cancelled_fails_only_its_run(runner):
    async def stray():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    g = Graph()
    g.add(host_task(stray))
    with pytest.raises(RuntimeError, match="CancelledError"):
        await g.run(runner)


async def test_an_exit_in_a_host_task_reaches_only_its_caller(runner):
    with pytest.raises(SystemExit):
        await run(runner, host_task(sys.exit, 3))
    await run(runner, host_task(ignore, "still serving"))


async def test_each_host_task_sees_the_context_of_whoever_submitted_it(runner):
    user, seen, queue = contextvars.ContextVar("user", default=None), [], runner.queue()
    task = host_task(lambda: seen.append(user.get()))
    await asyncio.create_task(queue.submit(task), context=contextvars.Context())
    for name in ("first", "second"):
        user.set(name)
        await queue.submit(task)
    await queue
    assert seen == [None, "first", "second"]


async def test_cancelled_threads_do_not_pile_up(runner):
    g, release, entered = Graph(), threading.Event(), []
    g.add(host_task(lambda: entered.append(None) or ignore(release.wait(20))))
    plan = await g.compile(runner, instances=1)
    for _ in range(5):
        with anyio.move_on_after(0.01):
            await plan()
    assert len(entered) <= 1
    release.set()
    await plan()


async def test_a_stream_task_that_fills_its_stream_does_not_block_the_loop(gpu):
    x, y = gpu.zeros(1, "int64"), gpu.zeros(1, "int64")
    await run(gpu, command := bump.command(1, y))

    def flood(stream, source, target):
        for _ in range(900):
            copy_on_stream(stream, source, target)
        flooded.set()

    async with closed_gate(gpu) as gate:
        queue, flooded = gpu.queue(), threading.Event()
        await queue.submit(gate.command())
        await queue.submit(stream_task(flood, read(x, copy=False), write(y)))
        await until(flooded.is_set)
        for _ in range(300):
            await queue.submit(command)
    assert (await y.numpy())[0] == 300


async def test_a_queue_takes_work_behind_a_host_task_and_keeps_its_order(runner):
    x, y, release = runner.zeros(2, "int64"), runner.zeros(2, "int64"), anyio.Event()

    async def times_ten(values):
        await release.wait()
        values *= 10

    queue, other = runner.queue(), runner.queue()
    for command in (bump.command(2, x), host_task(times_ten, x), bump.command(2, x)):
        await queue.submit(command)
    await other.submit(shift.command(2, x, 100, y))
    assert not other.record().done
    release.set()
    same(await y.numpy(), np.full(2, 111))
    with pytest.raises(ZeroDivisionError):
        await run(runner, host_task(lambda: 1 / 0))


@pytest.mark.parametrize("capture", [False, True])
async def test_a_stream_task_is_ordered_among_kernels(runner, mode, capture):
    threads, state = [], runner.zeros(64, "int64")

    def task(stream, source, target):
        threads.append(threading.current_thread())
        copy_on_stream(stream, source, target)

    g = Graph()
    x, a, b = g.input("x", 64, "int64"), g.zeros(64, "int64"), g.zeros(64, "int64")
    g.add(stream_task(task, read(x), write(a), capture=capture))
    g.add(bump.command(64, a))
    g.add(stream_task(task, read(a), write(b), capture=capture))
    g.add(stream_task(task, read(g.constant(np.arange(64))), write(state), capture=capture))
    g.output("b", b)
    g.output("kept", b, on="device")
    plan = await g.compile(runner, mode=mode, instances=2)
    same(await state.numpy(), np.zeros(64, "int64"))
    at_compile = len(threads)
    for value in (np.arange(64), await runner.array(np.full(64, 7)), np.ones(64, "int8")):
        want = 1 + np.int64(await value.numpy() if hasattr(value, "numpy") else value)
        result = await plan(x=value)
        same(result["b"], want)
        same(await result["kept"].numpy(), want)
    recorded = capture and mode == "replay" and is_gpu(runner)
    assert len(threads) - at_compile == (0 if recorded else 9)
    assert threading.current_thread() not in threads
    same(await state.numpy(), np.arange(64))


async def test_a_host_task_takes_many_arguments_of_all_layouts(runner):
    lengths = [0, 3, 100_000, 100_000, 200_000, *range(1, 20)]
    arrays = [await runner.array(np.arange(length)) for length in lengths]

    def negate(*views):
        for view in views:
            view *= -1

    await run(runner, host_task(negate, arrays[-1][::-1], *arrays[:-1]))
    for length, array in zip(lengths, arrays, strict=True):
        same(await array.numpy(), -np.arange(length))


async def test_a_stream_task_runs_on_a_queue(runner):
    x, y = await runner.array([1, 2]), runner.zeros(2, "int64")
    task = stream_task(copy_on_stream, read(x), write(y))
    await run(runner, bump.command(2, x), task, bump.command(2, y))
    same(await y.numpy(), np.array([3, 4]))


async def test_what_cannot_be_captured_is_refused(gpu):
    g, pageable = Graph(), np.zeros(4, "int64")

    def download(stream, x):
        resources_of(gpu).device.foreign_stream(stream.handle).copy(
            x.address, pageable.ctypes.data, 32
        )

    g.add(stream_task(download, g.zeros(4, "int64"), capture=True))
    with pytest.raises(KernelError, match=r"(?s)'download#0'.*pageable.*capture=False"):
        await g.compile(gpu)
    assert gpu.healthy


async def test_a_capture_that_another_thread_spoils_is_made_again(gpu):
    if gpu.policy != "cuda":
        pytest.skip("only the CUDA front synchronises a whole device")
    from cuda.bindings import driver

    calls = []

    def synchronise():
        with resources_of(gpu).device:
            driver.cuCtxSynchronize()

    def task(stream, source, target):
        calls.append(None)
        if len(calls) in (3, 4):
            (thread := threading.Thread(target=synchronise)).start()
            thread.join()
        copy_on_stream(stream, source, target)

    g = Graph()
    out = g.zeros(2, "int64")
    g.add(stream_task(task, read(g.constant([3, 4])), write(out), capture=True))
    g.output("out", out)
    same((await g.run(gpu))["out"], np.array([3, 4]))
    assert len(calls) == 5


async def test_compiles_and_awaits_survive_another_threads_driver_calls(runner):
    device, stop = resources_of(runner).device, threading.Event()

    def churn():
        while not stop.wait(0.0005):
            with device:
                device.free(device.allocate(4096, "device"), "device")

    g = Graph()
    g.add(bump.command(4, t := g.zeros(4, "int64")))
    g.add(stream_task(copy_on_stream, read(t), write(out := g.zeros(4, "int64")), capture=True))
    g.output("out", out)
    simulator.watch_thread(False)  # that thread's frees stall our launches, and we cannot know
    churning = Job(churn)
    try:
        for _ in range(5):
            plan = await g.compile(runner, instances=2)
            results = await asyncio.gather(*(plan() for _ in range(200)))
            assert {result["out"].sum() for result in results} == {4}
    finally:
        stop.set()
        await churning.result()
