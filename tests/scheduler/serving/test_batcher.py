"""Concurrent callers share runs, and each gets its own row or its own error."""

import asyncio
import contextvars
import gc
import random
import weakref

import anyio
import numpy as np
import pytest
from support import idle, same, started, until

from runtime import Array, Busy, Runner, host_task, read
from scheduler import Graph

TABLE = np.arange(100, dtype="int64") * 10


class Service:
    """Looks rows up in a table, after a task that notes each batch and waits while `held`."""

    def __init__(self, most=4):
        self.batches, self.held = [], False
        self.graph = g = Graph()
        self.size = g.size(most, "batch")
        keys = g.input("keys", (self.size, g.size(5, "length")), "int64")
        seen = g.zeros(keys.shape, "int64")
        g.add(host_task(self.note, read(keys), seen))
        g.output("values", g.constant(TABLE)[seen])

    async def note(self, keys, seen):
        self.batches.append(keys[:, 0].tolist())
        seen[...] = keys
        await until(lambda: not self.held)

    async def open(self, runner, max_delay=0.0, **options):
        self.plan = await self.graph.compile(runner, **{"instances": 2} | options)
        self.call = self.plan.batched(self.size, max_delay)
        return self

    async def occupy(self):
        """Start a lone call, which holds the device until `release`."""
        self.held, count = True, len(self.batches)
        self.first = await started(self.call(keys=[99]))
        await until(lambda: len(self.batches) > count)

    async def release(self):
        self.held = False
        assert (await self.first)["values"] == [990]

    async def callers(self, *rows):
        return [await started(self.call(keys=row)) for row in rows]


async def outcomes(tasks):
    results = await asyncio.gather(*tasks, return_exceptions=True)
    return [each["values"].tolist() if type(each) is dict else type(each) for each in results]


def scaling(shape, most=8, on="host"):
    g = Graph()
    n = g.size(most)
    x = g.input("x", (n, *shape), "float32")
    g.output("y", x * g.input("scale", shape, "float32"), on=on)
    g.output("total", x.sum(tuple(range(1, x.ndim))))
    return g, n


async def test_a_lone_caller_runs_at_once_and_others_gather_meanwhile(runner):
    service = await Service().open(runner)
    await service.occupy()
    tasks = await service.callers([1], [2], [3])
    assert service.batches == [[99]] and service.call.statistics() == (4, 1, 3)
    await service.release()
    assert await outcomes(tasks) == [[10], [20], [30]]
    assert service.batches == [[99], [1, 2, 3]] and service.call.statistics() == (4, 2, 0)


async def test_a_full_batch_starts_beside_the_one_that_is_running(runner):
    service = await Service().open(runner)
    await service.occupy()
    tasks = await service.callers(*([key] for key in range(10)))
    await until(lambda: len(service.batches) == 2)
    await service.release()
    assert await outcomes(tasks) == [[10 * key] for key in range(10)]
    assert sorted(service.batches) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [99]]


async def test_callers_that_come_straight_back_stay_in_one_batch(runner):
    g, n = scaling(())
    call = (await g.compile(runner)).batched(n, scale=2)

    async def client(number):
        for turn in range(20):
            assert (await call(x=np.array(number + turn, "float32")))["y"] == 2 * (number + turn)

    await asyncio.gather(*map(client, range(8)))
    assert call.statistics().calls == 160 and call.statistics().runs <= 22


async def test_rows_of_other_lengths_go_apart_and_none_starves(runner):
    service = await Service().open(runner)
    stop = False

    async def client(key):
        while not stop:
            assert (await service.call(keys=[key]))["values"] == [10 * key]

    crowd = [await started(client(key)) for key in range(13)]
    with anyio.fail_after(20):
        rare = await service.callers([50, 1], [51, 2, 3], [52, 4])
        assert await outcomes(rare) == [[500, 10], [510, 20, 30], [520, 40]]
    stop = True
    await asyncio.gather(*crowd)


async def test_max_delay_holds_a_batch_open_until_it_is_full_or_due(runner):
    service = await Service().open(runner, max_delay=60)
    tasks = await service.callers([1], [2], [3])
    await anyio.sleep(0.02)
    assert not service.batches
    with anyio.fail_after(20):
        assert await outcomes(tasks + await service.callers([4])) == [[10], [20], [30], [40]]
    assert service.batches == [[1, 2, 3, 4]]
    began = anyio.current_time()
    assert (await service.plan.batched(service.size, 0.05)(keys=[7]))["values"] == [70]
    assert anyio.current_time() - began >= 0.049


async def test_a_bad_input_and_a_row_that_fails_the_run_disturb_nobody(runner, caplog):
    service = await Service(most=8).open(runner)
    await service.occupy()
    rows = [1], [100], [2], [[3]], [0.5], [4], [-200], [1] * 6, [5]
    tasks = await service.callers(*rows)
    await service.release()
    want = [10], IndexError, [20], ValueError, TypeError, [40], IndexError, ValueError, [50]
    assert await outcomes(tasks) == list(want)
    assert service.batches[1] == [1, 100, 2, 4, -200, 5]
    assert tasks[1].exception() is not tasks[6].exception()
    assert "a row of input 'keys' must have shape (length,)" in str(tasks[3].exception())
    with pytest.raises(TypeError, match=r"missing input 'keys', unknown input 'key'; a row takes"):
        await service.call(key=[1])
    gc.collect()
    assert not caplog.records


async def test_a_cancelled_caller_disturbs_nobody(runner):
    service = await Service().open(runner)
    await service.occupy()
    tasks = await service.callers([1], [2], [3])
    tasks[0].cancel()  # while it waits
    service.first.cancel()  # while it runs alone
    await until(lambda: len(service.batches) == 2)
    tasks[1].cancel()  # while its batch runs
    await idle()
    assert tasks[1].cancelled()
    service.held = False
    assert await outcomes(tasks) == [asyncio.CancelledError, asyncio.CancelledError, [30]]
    assert service.batches == [[99], [2, 3]]


async def test_a_batch_whose_callers_have_all_gone_is_dropped(runner):
    service = await Service(most=2).open(runner)
    await service.occupy()
    tasks = await service.callers([1], [2], [3])
    await until(lambda: len(service.batches) == 2)
    for task in tasks:
        task.cancel()
    await until(lambda: service.plan.statistics().abandoned == 1)
    await service.release()
    assert (await service.call(keys=[4]))["values"] == [40]
    assert service.batches == [[99], [1, 2], [4]] and not service.call.statistics().waiting


async def test_it_goes_on_after_all_tasks_have_been_cancelled(runner):
    service = await Service().open(runner, max_delay=0.001)
    for turns in range(6):
        before = asyncio.all_tasks()
        callers = [asyncio.ensure_future(service.call(keys=[key])) for key in range(4)]
        await idle(turns)
        for task in asyncio.all_tasks() - before:
            task.cancel()
        await outcomes(callers)
        with anyio.fail_after(20):
            assert (await service.call(keys=[4]))["values"] == [40]


async def test_callers_beyond_max_waiting_are_busy(runner):
    service = await Service().open(runner, max_waiting=2)
    await service.occupy()
    tasks = await service.callers([1], [2], [3])
    await service.release()
    assert await outcomes(tasks) == [[10], [20], Busy]

    async def client(key):
        for _ in range(10):
            await service.call(keys=[key])

    await asyncio.gather(*map(client, range(3)))  # one runs and two wait, so none is refused


async def test_closing_refuses_the_waiting_callers_and_lets_the_running_one_end(runner):
    service = await Service().open(runner)
    await service.occupy()
    tasks = await service.callers([1], [2])
    closing = await started(service.plan.aclose())
    with anyio.fail_after(20):
        assert await outcomes(tasks) == [RuntimeError, RuntimeError]
    await service.release()
    await closing
    with pytest.raises(RuntimeError, match="plan is closed"):
        await service.call(keys=[1])


async def test_closing_the_runner_refuses_a_batch_that_is_held_open(runner):
    service = await Service().open(runner, max_delay=60)
    tasks = await service.callers([1], [2])
    await runner.aclose()
    with anyio.fail_after(20):
        assert await outcomes(tasks) == [RuntimeError, RuntimeError]
    with pytest.raises(RuntimeError, match="runner is closed"):
        await service.call(keys=[1])


@pytest.mark.parametrize("shape", [(), (3,), (0,), (200, 100), (300_000,)])
async def test_rows_as_people_bring_them_give_the_same_results(runner, shape):
    g, n = scaling(shape)
    rng = np.random.default_rng(0)
    scale, *rows = rng.integers(0, 9, (25, *shape)).astype("float32")
    scale = np.array(scale)
    call = (await g.compile(runner, instances=2)).batched(n, scale=(given := scale.copy()))
    given[...] = -1  # it was taken once
    spaced = lambda row: np.stack([row, row], -1)  # noqa: E731

    async def as_given(row):
        return np.array(row)

    async def as_list(row):
        return row.tolist()

    async def wider_and_strided(row):
        return spaced(row.astype("float64"))[..., 0]

    async def strided_array(row):
        return (await runner.array(spaced(row)))[..., 1]

    async def narrower_array(row):
        return await runner.array(row.astype("uint8"), memory="pinned")

    forms = as_given, as_list, wider_and_strided, runner.array, strided_array, narrower_array
    brought = [await forms[number % 6](row) for number, row in enumerate(rows)]
    for row, outputs in zip(rows, await asyncio.gather(*(call(x=x) for x in brought)), strict=True):
        same(outputs["y"], np.asarray(row * scale))
        assert outputs["y"].base is None or outputs["y"].base.size == row.size
        assert outputs["total"].shape == () and outputs["total"] == row.sum()
    assert call.statistics().runs < len(rows) or shape == (300_000,)


async def test_device_rows_pass_from_one_batched_plan_to_the_next(runner):
    g, n = scaling((3,), on="device")
    call = (await g.compile(runner)).batched(n, scale=await runner.array([1, 2, 3], "float32"))

    async def twice(number):
        first = (await call(x=np.full(3, number, "float32")))["y"]
        assert isinstance(first, Array) and first.shape == (3,)
        return await (await call(x=first))["y"].numpy()

    results = await asyncio.gather(*map(twice, range(12)))
    same(np.array(results), np.arange(12, dtype="float32")[:, None] * np.float32([1, 4, 9]))


async def test_a_device_row_from_a_failed_run_or_another_runner_fails_alone(runner):
    g = Graph()
    g.output("keys", g.constant(TABLE)[g.input("places", 1, "int64")], on="device")
    failing = await (await g.compile(runner)).submit(places=[100])
    service = await Service().open(runner)
    async with Runner("thread") as other:
        rows = [await runner.array([1]), await failing["keys"], await other.array([2])]
        rows += [runner.zeros(1, "int64")]
        await service.occupy()
        tasks = await service.callers(*rows)
        await service.release()
        assert await outcomes(tasks) == [[10], IndexError, ValueError, [0]]


async def test_shared_inputs_are_checked_at_once(runner):
    g, n = scaling((3,))
    plan = await g.compile(runner)
    for shared, error, cause in [
        ({}, TypeError, "missing input 'scale'"),
        ({"scale": [1, 2, 3], "x": 1}, TypeError, "'x' has a row for each caller"),
        ({"scale": [1, 2]}, ValueError, r"must have shape \(3,\)"),
        ({"scale": [1, 2, 3], "max_delay": -1}, ValueError, "max_delay"),
    ]:
        with pytest.raises(error, match=cause):
            plan.batched(n, **shared)


async def test_a_shared_run_sees_no_callers_context_and_nothing_is_kept_afterwards(runner):
    user, seen = contextvars.ContextVar("user", default=None), []

    async def note(x):
        seen.append((len(x), user.get()))

    g, n = scaling((3,))
    g.add(host_task(note, read(g.input("z", n, "int64"))))
    call = (await g.compile(runner)).batched(n, scale=[1, 1, 1])

    async def request(name):
        user.set(name)
        y = (await call(x=(x := np.ones(3, "float32")), z=1))["y"]
        return weakref.ref(x), y

    results = await asyncio.gather(*map(request, "abc"))
    assert seen == [(1, "a"), (2, None)]
    await idle()
    assert not any(x() for x, _ in results) and results[1][1].base is None


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
async def test_threads_with_random_requests_and_timeouts_each_get_their_own(runner, backend):
    service = await Service(most=6).open(runner)

    async def client(call, seed):
        rng = random.Random(seed)
        for _ in range(12):
            keys = np.array(rng.choices(range(105), k=rng.choice([1, 1, 2])))
            with anyio.move_on_after(rng.choice([0, 0.001, 60, 60])):
                if keys.max() < 100:
                    same((await call(keys=keys))["values"], 10 * keys)
                else:
                    with pytest.raises(IndexError):
                        await call(keys=keys)

    async def clients(call, first):
        async with anyio.create_task_group() as group:
            for seed in range(first, first + 8):
                group.start_soon(client, call, seed)

    for call in service.call, service.plan.batched(service.size, 0.001):
        await asyncio.gather(
            *(asyncio.to_thread(anyio.run, clients, call, k, backend=backend) for k in (0, 100))
        )
        assert call.statistics().waiting == 0
