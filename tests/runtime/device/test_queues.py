import asyncio
import logging

import anyio
import numpy as np
import pytest
import simulator
from support import add, bump, closed_gate, gather, idle, is_gpu, run, same, shift, started

from runtime import KernelError, RawKernel, Runner, Sum, copy, fill, host_task, kernel, read, reduce
from runtime.lowlevel import resources_of
from scheduler import Graph


@kernel
def count_from(i, start, x):
    x[i] = i + start


@kernel
def double(i, x):
    x[i] *= 2


async def test_an_event_orders_one_queue_after_another(runner):
    x = runner.zeros(100_000, "int32")
    first, second = runner.queue(), runner.queue(priority=-1)
    await first.submit(count_from.command(100_000, 3, x))
    second.wait_for_event(first.record())
    await second.submit(double.command(100_000, x))
    await second
    same(await x.numpy(), 2 * (np.arange(100_000, dtype="int32") + 3))


async def test_an_event_marks_its_own_point_and_no_other(runner):
    async with closed_gate(runner) as gate:
        queue, follower = runner.queue(), runner.queue()
        x = runner.zeros(4, "int64")
        await queue.submit(bump.command(4, x))
        before = queue.record()
        await queue.submit(gate.command())
        after = queue.record()
        follower.wait_for_event(after)
        behind = follower.record()
        await before
        same(await x.numpy(), np.ones(4, "int64"))
        assert before.done and not after.done and not behind.done
        gate.open()
        await behind
        assert after.done


async def test_a_forgotten_wait_is_not_a_race(runner):
    x, y = runner.zeros(8, "int64"), runner.zeros(8, "int64")
    await run(runner, shift.command(8, x, 0, y), bump.command(8, y))
    async with closed_gate(runner) as gate:
        writer, reader, overwriter = (runner.queue() for _ in range(3))
        await writer.submit(gate.command())
        await writer.submit(bump.command(8, x))
        await reader.submit(shift.command(8, x, 10, y))
        await overwriter.submit(bump.command(8, x))
        values = await started(y.numpy())
        assert not (values.done() or reader.record().done or overwriter.record().done)
        gate.open()
        same(await values, np.full(8, 11))
        same(await x.numpy(), np.full(8, 2))


async def test_readers_and_disjoint_slices_do_not_wait_for_each_other(runner):
    x, y = await runner.array(np.arange(8)), runner.zeros(16, "int64")
    await run(runner, shift.command(8, x, 0, y[:8]))
    async with closed_gate(runner) as gate:
        slow = runner.queue()
        await slow.submit(gate.command())
        await slow.submit(shift.command(8, x, 1, y[:8]))
        await run(runner, shift.command(8, x, 2, y[8:]))
        same(await y[8:].numpy(), np.arange(8) + 2)


async def test_a_resubmitted_command_still_follows_other_queues(runner):
    x, rng = runner.zeros(64, "int64"), np.random.default_rng(0)
    queues, want = [runner.queue() for _ in range(3)], np.zeros(64, "int64")
    commands = [bump.command(64, x), double.command(32, x[:32]), bump.command(32, x[16:48])]
    for _ in range(60):
        queue = queues[rng.integers(3)]
        for choice in rng.integers(3, size=4):
            await queue.submit(commands[choice])
            if choice == 1:
                want[:32] *= 2
            else:
                want[slice(None) if choice == 0 else slice(16, 48)] += 1
    same(await x.numpy(), want)


async def test_submitters_wait_when_a_stream_is_full_and_can_be_cancelled(runner):
    x = runner.zeros(1, "int64")
    command = bump.command(1, x)
    await run(runner, command)
    submitted = 0

    async def flood(queue):
        nonlocal submitted
        while submitted < 3000:
            await queue.submit(command)
            submitted += 1

    async with closed_gate(runner) as gate:
        queue = runner.queue()
        await queue.submit(gate.command())
        flooding = await started(flood(queue))
        await idle(100)
        assert 100 < submitted < 1000
        flooding.cancel()
        await asyncio.wait([flooding])
        gate.open()
        await flood(queue)
    assert (await x.numpy())[0] == 3001


async def test_plain_calls_never_block_behind_a_held_stream(runner):
    async with closed_gate(runner) as gate:
        held, queue = runner.queue(), runner.queue()
        await held.submit(gate.command())
        for _ in range(1200):
            queue.wait_for_event(held.record(timer=True))
            last = queue.record()
        assert not last.done
        gate.open()
        await last


async def test_an_index_error_is_raised_once_by_what_follows_it(runner):
    x, out, copied = await runner.array([5, 6]), runner.zeros(2, "int64"), runner.zeros(2, "int64")
    good, bad = await runner.array([1, 0]), await runner.array([1, 2])
    await run(runner, copy(x, copied))
    queue, dependent = runner.queue(), runner.queue()
    await queue.submit(gather.command(2, x, good, out))
    before = queue.record()
    await queue.submit(gather.command(2, x, bad, out))
    await dependent.submit(copy(out, copied))
    after = queue.record()
    await before
    with pytest.raises(IndexError, match=r"gather.*support\.py"):
        await dependent
    with pytest.raises(IndexError):
        await after
    await queue
    assert (await out.numpy())[0] == 6
    assert runner.healthy


async def test_reading_the_result_of_a_failed_kernel_raises(runner):
    x, out = await runner.array([5, 6]), runner.zeros(2, "int64")
    await runner.queue().submit(gather.command(2, x, await runner.array([0, 9]), out))
    with pytest.raises(IndexError):
        await out.numpy()


async def test_barrier_waits_for_every_queue_and_raises(runner):
    x, out = await runner.array([5, 6]), runner.zeros(2, "int64")
    command = gather.command(2, x, await runner.array([0, 9]), out)
    await resources_of(runner).loader.load([(command.program, "plain")])
    async with closed_gate(runner) as gate:
        queue = runner.queue()
        await queue.submit(gate.command())
        await queue.submit(command)
        barrier = await started(runner.barrier())
        assert not barrier.done()
        gate.open()
        with pytest.raises(IndexError):
            await barrier
    await runner.barrier()


async def test_timer_events_measure_the_time_between_them(runner):
    async with closed_gate(runner) as gate:
        queue = runner.queue()
        start = queue.record(timer=True)
        await queue.submit(gate.command())
        end = queue.record(timer=True)
        await start
        await anyio.sleep(0.02)
        gate.open()
        elapsed = await end.elapsed_ns(start)
    assert isinstance(elapsed, int) and elapsed > 15_000_000
    with pytest.raises(ValueError, match="timer"):
        await end.elapsed_ns(queue.record())


async def test_an_event_can_be_waited_for_without_a_loop(runner):
    x, queue = runner.zeros(4, "int64"), runner.queue()
    await queue.submit(bump.command(4, x))
    event = queue.record()
    await anyio.to_thread.run_sync(event.wait)
    assert event.done


async def test_a_blocking_wait_that_could_never_end_is_refused(runner):
    queue, release = runner.queue(), anyio.Event()
    await queue.submit(host_task(release.wait))
    with pytest.raises(RuntimeError, match="event loop"), simulator.may_block():
        queue.record().wait()
    release.set()
    await queue


async def test_priorities_are_clamped(runner):
    allowed = resources_of(runner).device.priorities
    assert runner.queue().priority == 0
    assert runner.queue(-100).priority == min(allowed)
    assert runner.queue(100).priority == max(allowed)
    await run(runner, bump.command(1, runner.zeros(1, "int64")))


async def test_launches_are_counted_and_logged(runner, caplog):
    x = runner.zeros(4, "int64")
    with caplog.at_level(logging.DEBUG, "anabranch"):
        await run(runner, bump.command(4, x), bump.command(4, x))
    assert (runner.stats.launches, runner.stats.loads) == (2, 1)
    assert caplog.text.count("launch bump") == 2


async def test_reduce_memory_is_per_queue_and_only_grows(runner):
    x, queues = await runner.array(np.arange(50_000)), [runner.queue(), runner.queue()]
    totals, sizes = runner.zeros(6, "int64"), []
    for place, length in enumerate([10, 50_000, 10]):
        for number, queue in enumerate(queues):
            await queue.submit(reduce(x[:length], Sum(totals[2 * place + number])))
        sizes.append(queues[0].reduce_memory.nbytes)
    same(await totals.numpy(), np.repeat([45, 1_249_975_000, 45], 2))
    assert 0 < sizes[0] <= sizes[1] == sizes[2]
    assert queues[0].reduce_memory.block is not queues[1].reduce_memory.block


async def test_what_a_queue_cannot_run_is_refused(runner):
    queue, g = runner.queue(), Graph()
    with pytest.raises(TypeError, match="command"):
        await queue.submit(bump)
    with pytest.raises(ValueError, match="belongs to a graph"):
        await queue.submit(fill(g.zeros(3, "int64"), 1))
    with pytest.raises(ValueError, match="size"):
        await queue.submit(bump.command(g.size(max=3), runner.zeros(3, "int64")))
    with pytest.raises(TypeError, match="event"):
        queue.wait_for_event(runner.queue())


async def test_several_runners_keep_their_arrays_apart(runner):
    async with Runner("sequential") as other:
        mine, theirs = await runner.array([1, 2]), await other.array([3, 4])
        with pytest.raises(ValueError, match="another runner"):
            await run(runner, add.command(2, mine, theirs, mine))
        first, second = runner.queue(), other.queue()
        await first.submit(bump.command(2, mine))
        second.wait_for_event(event := first.record())
        await second
        assert event.done


SCALE = RawKernel(
    """extern "C" __global__ void scale(const float* x, float* y, float a, double b, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) y[i] = a * x[i] + b;
    }""",
    "scale",
)


@pytest.mark.parametrize("mode", ["streams", "replay"])
async def test_a_raw_kernel_runs_on_queues_and_in_graphs(gpu, mode):
    x, y = await gpu.array(np.arange(100), "float32"), gpu.zeros(101, "float32")
    await run(gpu, SCALE.command(4, 32, read(x), y[1:], np.float32(2), 0.5, 100))
    same(await y[1:].numpy(), np.arange(100, dtype="float32") * 2 + 0.5)

    g = Graph()
    n = g.size(max=1000)
    source, out = g.input("x", n, "float32"), g.zeros(n, "float32")
    g.add(SCALE.command((n + 31) // 32, 32, read(source), out, np.float32(3), 0.0, n))
    g.output("y", out)
    plan = await g.compile(gpu, mode=mode)
    for length in (1000, 33):
        same((await plan(x=np.ones(length)))["y"], np.full(length, 3, "float32"))


async def test_a_raw_kernel_that_cannot_run_says_why(runner):
    broken = RawKernel('extern "C" __global__ void f() { nonsense; }', "f")
    with pytest.raises(KernelError, match="nonsense" if is_gpu(runner) else "needs a GPU"):
        await run(runner, broken.command(1, 1))
    with pytest.raises(ValueError, match="contiguous"):
        SCALE.command(1, 1, runner.zeros(8, "float32")[::2])
    assert runner.healthy
