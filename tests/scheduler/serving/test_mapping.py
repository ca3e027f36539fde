"""`plan.map` gives results in order, with a bounded number of runs in flight."""

import asyncio
import gc
import itertools

import anyio
import numpy as np
import pytest
from support import idle, same, until

from runtime import Runner, host_task, read
from scheduler import Graph


def doubling(length=3):
    g = Graph()
    g.output("y", 2 * g.input("x", length, "int64"))
    return g


def items(count):
    return ({"x": [number] * 3} for number in range(count))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("depth", [1, 3, 50])
def test_results_come_in_order_from_either_kind_of_source(policy, backend, depth):
    async def slowly():
        for item in items(20):
            await anyio.sleep(0.0005)
            yield item

    async def main():
        async with Runner(policy) as runner:
            plan = await doubling().compile(runner, instances=2)
            for source in items(20), list(items(20)), slowly():
                async with plan.map(source, depth) as results:
                    assert [out["y"][0] async for out in results] == list(range(0, 40, 2))
            async with plan.map([]) as results:
                assert [out async for out in results] == []

    anyio.run(main, backend=backend)


async def test_a_slow_reader_holds_the_source_back(runner):
    plan, pulled = await doubling().compile(runner), []
    source = (pulled.append(item) or item for item in items(100))
    async with plan.map(source, depth=3) as results:
        for taken in range(4):
            await until(lambda count=taken + 3: len(pulled) == count)
            await idle()
            assert len(pulled) == taken + 3
            await anext(results)
    assert next(source)["x"][0] == len(pulled) - 1 <= 7


async def test_a_result_comes_while_the_source_is_silent_and_a_timeout_loses_none(runner):
    plan, queue = await doubling().compile(runner), asyncio.Queue()

    async def source():
        while True:
            yield await queue.get()

    async with plan.map(source(), depth=4) as results:
        for number, item in enumerate(items(8)):
            queue.put_nowait(item)
            waiting = asyncio.ensure_future(anext(results))
            await idle(number)
            waiting.cancel()
            (outputs,) = await asyncio.gather(waiting, return_exceptions=True)
            with anyio.fail_after(20):
                outputs = await anext(results) if waiting.cancelled() else outputs
            assert outputs["y"][0] == 2 * number


@pytest.mark.parametrize("length", [3, 300_000])
@pytest.mark.parametrize("memory", ["numpy", "pinned", "device"])
async def test_a_source_may_refill_one_buffer(runner, length, memory):
    plan = await doubling(length).compile(runner, instances=3)
    buffer = (
        np.zeros(length, "int64")
        if memory == "numpy"
        else await runner.array(np.zeros(length, "int64"), memory=memory)
    )
    values = np.zeros(length, "int64") if memory == "device" else np.from_dlpack(buffer)
    item = {"x": buffer}

    async def source():
        for number in range(10):
            values[:] = number
            if memory == "device":
                await buffer.assign(values)
            yield item

    async with plan.map(source(), depth=3) as results:
        for number in range(10):
            same((await anext(results))["y"], np.full(length, 2 * number))
    assert item["x"] is buffer


async def test_errors_come_in_their_place_and_only_the_sources_ends_the_stream(runner, caplog):
    g = Graph()
    g.output("y", g.constant(np.arange(5) * 2)[g.input("x", (), "int64")])
    plan, seen = await g.compile(runner), []

    def source():
        yield from [{"x": 1}, {"x": 9}, {"x": 2}, {"z": 1}, 7, {"x": 3}]
        raise OSError("the camera is gone")

    async with plan.map(source(), depth=4) as results:
        for _ in range(8):
            try:
                seen.append(int((await anext(results))["y"]))
            except Exception as error:
                seen.append(type(error))
    assert seen == [2, IndexError, 4, TypeError, TypeError, 6, OSError, StopAsyncIteration]
    with pytest.raises(IndexError):  # and not a group of exceptions
        async with plan.map([{"x": 9}]) as results:
            await anext(results)
    gc.collect()
    assert not caplog.records


async def test_leaving_the_block_cancels_the_rest(runner):
    begun, cancelled = [], []

    async def wait_unless_first(x):
        begun.append(x[0])
        try:
            await anyio.sleep(60 * x[0])
        except BaseException:
            cancelled.append(x[0])
            raise

    g = Graph()
    g.add(host_task(wait_unless_first, read(g.input("x", 3, "int64"))))
    plan, tasks = await g.compile(runner, instances=4), asyncio.all_tasks()
    async with plan.map({"x": [k] * 3} for k in itertools.count()) as results:
        assert await anext(results) == {}
        await until(lambda: len(begun) == 3)
    await until(lambda: sorted(cancelled) == [1, 2] and asyncio.all_tasks() == tasks)
    assert plan.statistics().abandoned == 2 and [out async for out in results] == []


async def test_a_source_that_is_cancelled_does_not_look_finished(runner):
    async def source():
        yield {"x": [1, 2, 3]}
        (dropped := asyncio.Future()).cancel()
        await dropped

    async with (await doubling().compile(runner)).map(source()) as results:
        assert (await anext(results))["y"][0] == 2
        with pytest.raises(RuntimeError, match="source was cancelled"):
            await anext(results)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_source_inside_a_scope_is_closed_by_the_task_that_ran_it(backend, caplog):
    closed = []

    async def source(scope):
        try:
            with scope:
                while True:
                    yield {"x": [1, 2, 3]}
        finally:
            closed.append(scope)

    async def main():
        async with Runner("thread") as runner:
            plan = await doubling().compile(runner)
            async with plan.map(source(scope := anyio.CancelScope())) as results:
                await anext(results)
            assert closed == [scope]
            async with plan.map(source(scope := anyio.CancelScope())) as results:
                await anext(results)
                scope.cancel()
                with pytest.raises(RuntimeError, match="source was cancelled"):
                    [outputs async for outputs in results]

    anyio.run(main, backend=backend)
    assert not caplog.records


async def test_its_own_runs_never_make_it_busy(runner):
    async def slowly(x):
        await anyio.sleep(0.002)

    (g := doubling()).add(host_task(slowly, read(g.zeros(1, "int64"))))
    plan = await g.compile(runner, instances=1, max_waiting=0)
    async with plan.map(items(5), depth=3) as results:
        assert [outputs["y"][0] async for outputs in results] == [0, 2, 4, 6, 8]


async def test_one_plan_carries_each_connections_own_state(runner):
    g = Graph()
    total = g.state("total", (), "int64")
    total += g.input("x", (), "int64")
    g.output("so_far", total)
    plan = await g.compile(runner)

    async def connection(step):
        total = runner.zeros((), "int64")
        async with plan.map(({"x": step, "total": total} for _ in range(15)), depth=4) as results:
            return [int(out["so_far"]) async for out in results]

    assert await asyncio.gather(*map(connection, range(1, 5))) == [
        list(range(step, 16 * step, step)) for step in range(1, 5)
    ]


async def test_misuse_is_refused_with_its_cause(runner):
    plan = await doubling().compile(runner)
    with pytest.raises(TypeError, match="iterable of dicts of inputs, not dict"):
        plan.map({"x": [1, 2, 3]})
    with pytest.raises(ValueError, match="depth"):
        plan.map([], depth=0)
    with pytest.raises(RuntimeError, match="async with"):
        aiter(plan.map([]))
