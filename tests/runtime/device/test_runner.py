import asyncio

import anyio
import numpy as np
import pytest
import simulator
from support import bump, closed_gate, ignore, is_gpu, python, run, same, started

from runtime import DeviceError, OutOfMemory, Runner, devices, host_task, prefetch
from runtime.limits import MAX_INLINE_COPY


async def test_the_runner_describes_its_device(runner, policy):
    assert runner.policy == policy
    assert runner.device in await anyio.to_thread.run_sync(devices)
    assert runner.device.name and runner.device.uuid
    assert (runner.device.warp_size in (32, 64)) == (policy != "thread")
    info = runner.memory_info()
    assert 0 < info.free <= info.total


async def test_a_device_is_chosen_by_number(policy):
    for info in devices():
        if info.policy == policy:
            async with Runner(policy, device=info.id) as runner:
                x = await runner.array([1, 2])
                await run(runner, bump.command(2, x))
                same(await x.numpy(), np.array([2, 3]))
                assert runner.pointer_attribute(x).device == runner.device.id == info.id
    with pytest.raises(ValueError, match="99"):
        async with Runner(policy, device=99):
            pass


async def test_with_no_policy_a_gpu_is_preferred():
    async with Runner() as runner:
        assert runner.policy == devices()[0].policy


def test_with_no_gpu_the_host_serves_and_asking_for_one_is_an_error(tmp_path):
    script = """
        import sys, anyio, runtime, scheduler
        assert not [name for name in sys.modules if name.split(".")[0] in ("cuda", "rocm")]
        assert "libcuda" not in open("/proc/self/maps").read()

        async def main():
            for policy in (None, "gpu", "cuda", "hip"):
                try:
                    async with runtime.Runner(policy) as runner:
                        print(runner.policy)
                except runtime.DeviceError:
                    print("refused")
        anyio.run(main)
    """
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
    result = python(script, tmp_path, environment=hidden)
    assert result.stdout.split() == ["thread", *["refused"] * 3], result.stderr


async def test_misuse_of_a_runner_is_named():
    with pytest.raises(ValueError, match="policy"):
        Runner("opencl")
    runner = Runner("thread")
    with pytest.raises(RuntimeError, match="async with"):
        runner.queue()
    assert not runner.healthy
    async with runner:
        x = await runner.array([1])
    assert not runner.healthy
    with pytest.raises(RuntimeError, match="closed"):
        await x.numpy()


async def test_a_runner_opens_and_closes_in_different_tasks_and_releases_everything(policy):
    before = simulator.live()
    runner = await asyncio.create_task(Runner(policy).__aenter__())
    x = runner.zeros(1 << 19, "int64")
    await run(runner, bump.command(4, x))
    await x.numpy()
    await asyncio.create_task(runner.aclose())
    assert simulator.live() == before
    assert runner.stats.reserved_bytes == 0


async def test_closing_lets_the_work_in_flight_finish(policy):
    seen = []
    async with Runner(policy) as runner:
        x, queue = runner.zeros(2, "int64"), runner.queue()
        for _ in range(3):
            await queue.submit(bump.command(2, x))
            await queue.submit(host_task(seen.append, x))
    same(seen, np.array([[1, 1], [2, 2], [3, 3]]))


async def test_an_exception_leaves_unwrapped_and_cancels_host_steps(policy):
    with pytest.raises(KeyError):
        async with Runner(policy) as runner:
            await runner.queue().submit(host_task(anyio.sleep_forever))
            raise KeyError


@pytest.mark.parametrize("memory", ["device", "pinned", "managed"])
@pytest.mark.parametrize("count", [0, 5, 3 * MAX_INLINE_COPY // 2 + 1])
async def test_values_make_the_round_trip_in_every_kind_of_memory(runner, memory, count):
    values = np.random.default_rng(0).integers(1 << 40, size=count)
    x = await runner.array(values, memory=memory)
    await run(runner, bump.command(min(count, 3), x))
    values[:3] += 1
    same(await x.numpy(), values)
    await x.assign(values[::-1])
    same(await x.numpy(), values[::-1])
    same(await runner.zeros(count, "int16", memory).numpy(), np.zeros(count, "int16"))
    if count:
        assert runner.pointer_attribute(x).memory == memory


async def test_views_of_an_array_read_and_write_through(runner):
    values = np.arange(60).reshape(3, 4, 5)
    x = await runner.array(values)
    for key in (1, np.s_[:, ::-2, 1:4], np.s_[2, 3, 4], np.s_[..., None, 0]):
        same(await x[key].numpy(), values[key])
    await x[:, 1].T.assign(np.zeros((5, 3), "int8"))
    values[:, 1] = 0
    same(await x.numpy(), values)
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(x)


async def test_ordinary_host_memory_is_unregistered(runner):
    attribute = runner.pointer_attribute(np.zeros(4))
    assert (attribute.memory, attribute.device) == ("unregistered", None)


async def test_managed_memory_takes_advice_and_prefetches(runner):
    x = await runner.array(np.arange(1000), memory="managed")
    kinds = ["preferred_location_device", "preferred_location_host", "accessed_by_device"]
    for advice in ["mostly_read", *kinds, "accessed_by_host"]:
        runner.advise(x, advice)
        runner.unadvise(x, advice)
    await run(runner, prefetch(x), bump.command(1000, x), prefetch(x[10:], to="host"))
    same(await x.numpy(), np.arange(1000) + 1)
    if simulator.calls() and is_gpu(runner):
        assert sum(n for name, n in simulator.calls().items() if "Prefetch" in name) == 2
    with pytest.raises(ValueError, match="managed"):
        runner.advise(runner.zeros(1, "int8"), "mostly_read")
    with pytest.raises(ValueError, match="advice"):
        runner.advise(x, "often")


async def test_profiling_and_ranges_nest_across_tasks(runner):
    async def section(name, inside, leave):
        with runner.profiling(), runner.profiler_range(name, 0x00FF00):
            inside.set()
            await leave.wait()

    events = [(anyio.Event(), anyio.Event()) for _ in range(2)]
    tasks = [await started(section('é "x"', *pair)) for pair in events]
    for (inside, leave), task in zip(events, tasks, strict=True):
        assert inside.is_set() and runner.is_profiling
        leave.set()
        await task
    assert not runner.is_profiling


async def test_the_pool_reuses_memory_and_zeros_are_zero(runner):
    for turn in range(20):
        x = runner.zeros(5000, "int64")
        same(await x.numpy(), np.zeros(5000, "int64"))
        await run(runner, bump.command(5000, x))
        if turn == 3:
            allocations = runner.stats.allocations
    assert runner.stats.allocations == allocations
    del x
    await runner.trim()
    assert runner.stats.reserved_bytes == 0


async def test_short_lived_queues_do_not_pile_up(simulated):
    table, before = await simulated.array(np.arange(4)), simulator.live()
    for _ in range(600):
        await simulated.queue().submit(host_task(ignore, table))
        await table.numpy()
    assert all(simulator.live()[kind] < before[kind] + 300 for kind in ("streams", "events"))


async def test_running_out_of_memory_fails_only_that_request(runner):
    with pytest.raises(OutOfMemory, match="bytes"):
        runner.zeros(1 << 44, "int8")
    if runner.policy in simulator.install():
        simulator.limit_memory(12 << 20)
        with pytest.raises(OutOfMemory):
            await run(runner, bump.command(1, runner.zeros(2 << 20, "int64")))
        # Each of these fits only once the one before, which is still in flight, has gone.
        queue = runner.queue()
        for extra in range(3):
            await queue.submit(bump.command(1, runner.zeros((8 + extra) << 17, "int64")))
        await queue
    assert runner.healthy


async def test_a_fault_reaches_every_waiter_and_closing_returns(simulated):
    async with closed_gate(simulated) as gate:
        queues = [simulated.queue() for _ in range(4)]
        for queue in queues:
            await queue.submit(gate.command())
        waiters = [await started(queue) for queue in queues * 2]
        simulator.fault()
        errors = await asyncio.gather(*waiters, return_exceptions=True)
        assert all(isinstance(error, DeviceError) for error in errors)
        assert not simulated.healthy
        with pytest.raises(DeviceError, match="first error"):
            await queues[0].submit(gate.command())
