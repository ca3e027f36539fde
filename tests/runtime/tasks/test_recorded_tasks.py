"""`torch_task` on a simulated GPU, with a stand-in for PyTorch."""

import asyncio
import sys
import threading

import anyio
import numpy as np
import pytest
import simulator
from simulator.pytorch import stand_in
from support import idle, same, started, until

from runtime import KernelError, torch_task
from runtime.lowlevel import resources_of
from scheduler import Graph
from scheduler.execution import recording_instance


@pytest.fixture
async def torch(simulated, monkeypatch):
    module = stand_in(resources_of(simulated).device)
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


def graph_of(function, *args, rows=8, extra=0, capture=True):
    """`y = function(x + 1, *args) * 2`, where the result has `extra` more rows."""
    g = Graph()
    n = g.size(max=rows)
    x, y = g.input("x", (n, 4), "int64"), g.zeros((n + extra, 4), "int64")
    g.add(torch_task(function, x + 1, *args, out=y, capture=capture), name="model")
    g.output("y", y * 2)
    return g


async def check(plan, count):
    x = np.random.default_rng(count).integers(100, size=(count, 4))
    same((await plan(x=x))["y"], (x + 1) * 2)


class Clone:
    def __init__(self):
        self.rows, self.threads = [], set()

    def __call__(self, x):
        self.rows.append(x.shape[0])
        self.threads.add(threading.current_thread())
        return x.clone()


async def test_each_exact_shape_is_recorded_once_and_off_the_loop(simulated, torch):
    plan = await graph_of(clone := Clone()).compile(simulated, instances=1)
    assert set(clone.rows) == {8}
    for count in (3, 8, 1, 0):
        await check(plan, count)
    assert set(clone.rows) == {8, 3, 1, 0} and threading.current_thread() not in clone.threads
    clone.rows.clear()
    for count in (1, 3, 3, 0, 8, 1):
        await check(plan, count)
    assert clone.rows == []
    await plan.aclose()
    assert torch.graphs == []


async def test_a_run_is_one_launch(simulated, torch):
    plan = await graph_of(Clone()).compile(simulated, instances=1)
    for count in (3, 3, 5, 5):
        await check(plan, count)
    before = simulator.calls()
    for count in (3, 5, 5):
        await check(plan, count)
    made = {name: count - before.get(name, 0) for name, count in simulator.calls().items()}
    assert sum(count for name, count in made.items() if "GraphLaunch" in name) == 3
    assert not any(
        count for name, count in made.items() if "Capture" in name and "Mode" not in name
    )


@pytest.mark.parametrize(("mode", "capture"), [("replay", False), ("streams", True)])
async def test_otherwise_it_is_called_on_every_run(simulated, torch, mode, capture):
    plan = await graph_of(clone := Clone(), capture=capture).compile(simulated, mode=mode)
    for count in (3, 8, 3):
        await check(plan, count)
    assert clone.rows == [3, 8, 3] and plan.memory.libraries == 0


async def test_concurrent_callers_with_many_shapes(simulated, torch):
    plan = await graph_of(Clone()).compile(simulated, instances=3)
    await asyncio.gather(*(check(plan, 1 + count % 5) for count in range(40)))
    assert len({graph.pool() for graph in torch.graphs}) == 3


async def test_the_cache_is_bounded_and_shapes_share_a_pool(simulated, torch, monkeypatch):
    monkeypatch.setattr(recording_instance, "_MOST_EXECUTABLES", 3)
    plan = await graph_of(Clone()).compile(simulated, instances=1)
    for count in [*range(1, 9), 2, 8]:
        await check(plan, count)
        assert len(torch.graphs) <= 4  # one more holds the pool
    assert plan.memory.libraries == 8 * 4 * 8


async def test_pools_are_counted(simulated, torch):
    hoard = resources_of(simulated).pool.capacity // 16 // 2 - (1 << 20)

    def greedy(x):
        torch.Tensor((hoard,), "torch.uint8")
        return x

    modest = await graph_of(Clone()).compile(simulated)
    use = (await graph_of(greedy).compile(simulated)).memory
    assert use.instances == 2 < modest.memory.instances
    assert use.libraries == hoard and use.total_device > 2 * hoard
    assert f"{2 * hoard:,}" in str(use)


async def test_weights_stay_alive_and_updates_in_place_are_seen(simulated, torch):
    ones, sevens = [await simulated.array(np.full((1, 4), value)) for value in (1, 7)]
    await simulated.barrier()
    device = resources_of(simulated).device

    async def in_pytorch(work):
        def run():
            with torch.cuda.stream((stream := device.stream(0)).handle):
                work().item()
            torch.cuda.empty_cache()
            stream.close()

        await anyio.to_thread.run_sync(run)

    class Model:
        def __call__(self, x):
            return torch.cat([x, self.weight])

        def load(self, values):
            self.weight = torch.from_dlpack(values).clone()
            return self.weight

    model, x = Model(), np.zeros((8, 4), "int64")
    await in_pytorch(lambda: model.load(ones))
    plan = await graph_of(model, extra=1).compile(simulated, instances=1)
    assert (await plan(x=x))["y"][-1, 0] == 2
    await in_pytorch(lambda: model.weight.copy_(torch.from_dlpack(sevens)))
    assert (await plan(x=x))["y"][-1, 0] == 14
    await in_pytorch(lambda: model.load(ones))
    assert (await plan(x=x))["y"][-1, 0] == 14


async def test_what_cannot_be_recorded_names_the_node_and_the_way_out(simulated, torch):
    def peek(x):
        x.item()
        return x

    with pytest.raises(KernelError, match=r"(?s)'model' cannot be recorded.*capture=False"):
        await graph_of(peek).compile(simulated)
    await check(await graph_of(peek, capture=False).compile(simulated), 3)
    await check(await graph_of(Clone()).compile(simulated, instances=1), 3)


async def test_a_shape_that_fails_harms_no_other(simulated, torch):
    def fussy(x):
        return torch.cat([x, x]) if x.shape[0] == 3 else x

    plan = await graph_of(fussy).compile(simulated, instances=1)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"\(6, 4\).*\(3, 4\)") as raised:
            await check(plan, 3)
        assert "'model'" in raised.value.__notes__[0]
        await check(plan, 2)
        await check(plan, 8)


async def test_no_run_overlaps_the_recording_that_a_cancelled_caller_left(simulated, torch):
    entered, go_on = threading.Event(), threading.Event()

    def slow(x):
        if x.shape[0] == 3:
            entered.set()
            go_on.wait(20)
        return clone(x)

    clone = Clone()
    plan = await graph_of(slow).compile(simulated, instances=1)
    await check(plan, 8)
    first = await started(check(plan, 3))
    await until(entered.is_set)
    first.cancel()
    second = await started(check(plan, 8))
    await anyio.sleep(0.02)
    await idle()
    assert not second.done()
    go_on.set()
    await second
    clone.rows.clear()
    await check(plan, 3)
    assert clone.rows == []


async def test_other_callers_go_on_during_a_recording(simulated, torch):
    entered, go_on = threading.Event(), threading.Event()

    def slow(x):
        if x.shape[0] == 3:
            entered.set()
            go_on.wait(20)
        return x

    plan = await graph_of(slow).compile(simulated, instances=2)
    first = await started(check(plan, 3))
    await until(entered.is_set)
    await check(plan, 8)
    assert not first.done()
    go_on.set()
    await first


async def test_an_error_on_one_run_reaches_readers_of_its_output(simulated, torch):
    g = Graph()
    y = g.zeros(4, "int64")
    g.add(torch_task(lambda x: 1 / 0, g.input("x", 4, "int64"), out=y))
    g.output("y", y, on="device")
    run = await (await g.compile(simulated, mode="streams")).submit(x=[1, 2, 3, 4])
    with pytest.raises(ZeroDivisionError):
        await (await run["y"]).numpy()
    with pytest.raises(ZeroDivisionError):
        await run


async def test_arrays_and_states_are_written_at_every_size(simulated, torch):
    g, array, state = Graph(), simulated.zeros(8, "int64"), simulated.zeros(8, "int64")
    x = g.input("x", n := g.size(max=8), "int64")
    outs = array[:n], g.state("last", 8, "int64")[:n]
    g.add(torch_task(lambda x: (x, x), x, out=outs))
    plan = await g.compile(simulated, instances=1)
    for count in (5, 3, 1):
        await plan(x=[count] * count, last=state)
    for written in (array, state):
        same(await written.numpy(), np.array([1, 3, 3, 5, 5, 0, 0, 0]))


async def test_an_argument_changed_in_place_harms_nobody(simulated, torch):
    g, values = Graph(), np.arange(32).reshape(8, 4)
    x = g.input("x", (n := g.size(max=8), 4), "int64")
    array = await simulated.array(values)
    constant, shared = g.constant(values), x + 1
    outs = tuple(g.zeros((n, 4), "int64") for _ in range(3))

    def careless(*tensors):
        results = tuple(each.clone() for each in tensors[:3])
        for each in tensors:
            each.zero_()
        return results

    g.add(torch_task(careless, x, constant[:n], shared, array, out=outs))
    g.output("sum", outs[0] + outs[1] + outs[2] + x + constant[:n] + shared + array[:n])
    plan = await g.compile(simulated, instances=1)
    for count in (8, 3, 3):
        same((await plan(x=values[:count]))["sum"], 7 * values[:count] + 2)


async def test_a_function_that_keeps_state_in_a_tensor_is_refused(simulated, torch):
    previous = await anyio.to_thread.run_sync(torch.Tensor, (8, 4), "torch.int64")

    def delayed(x):
        result = previous.clone()
        previous.copy_(x)
        return result

    with pytest.raises(KernelError, match=r"'model' cannot be recorded: it changes a tensor"):
        await graph_of(delayed).compile(simulated)
