"""What PyTorch and CuPy allocate in a recording must live exactly as long as that recording."""

import gc
import sys
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from simulator.pytorch import stand_in
from support import copy_on_stream, same, until

from runtime import read, stream_task, write
from runtime.lowlevel import resources_of
from scheduler import Graph


def captured(function, shape=(2,), dtype="int64", result=None, looped=False):
    g = Graph()
    x, y = g.input("x", shape, dtype), g.zeros(result or shape, dtype)
    with g.loop(max_iterations=1) if looped else nullcontext():
        g.add(stream_task(function, read(x), write(y), capture=True))
    g.output("y", y)
    return g


@pytest.mark.parametrize("looped", [False, True])
async def test_pytorch_makes_the_recording_and_keeps_its_pool(simulated, monkeypatch, looped):
    graphs = (torch := stand_in(resources_of(simulated).device)).graphs
    monkeypatch.setitem(sys.modules, "torch", torch)
    plan = await captured(copy_on_stream, looped=looped).compile(simulated, instances=3)
    gc.collect()
    assert len(graphs) == 3
    same((await plan(x=[3, 4]))["y"], np.array([3, 4]))
    await plan.aclose()
    assert graphs == []


async def test_cupy_allocates_from_a_pool_that_the_recording_keeps(simulated, monkeypatch):
    allocators, used, fft_plans = [None], [], {"another task's": SimpleNamespace(plan=None)}

    class Pool:
        def malloc(self):
            return self

        def total_bytes(self):
            return 512

    class Cache:
        __delitem__ = staticmethod(fft_plans.__delitem__)

        def __iter__(self):
            return iter(fft_plans.items())

    @contextmanager
    def using_allocator(allocator):
        allocators.append(allocator)
        yield
        allocators.pop()

    def task(stream, source, target):
        if allocators[-1]:
            plan = fft_plans.setdefault("ours", SimpleNamespace(plan=Pool())).plan
            used.append((weakref.ref(allocators[-1]()), weakref.ref(plan), len(fft_plans)))
        copy_on_stream(stream, source, target)

    cupy = SimpleNamespace(
        cuda=SimpleNamespace(
            MemoryPool=Pool,
            using_allocator=using_allocator,
            Stream=SimpleNamespace(from_external=nullcontext),
        ),
        fft=SimpleNamespace(config=SimpleNamespace(get_plan_cache=Cache)),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    plan = await captured(task).compile(simulated, instances=2)
    gc.collect()
    assert len(used) == 4 and used[0] == used[1] and used[2] == used[3]  # a rehearsal each
    assert len({thing() for pool, fft, _ in used for thing in (pool, fft)} - {None}) == 4
    assert plan.memory.libraries == 512
    assert fft_plans == {} and {cached for *_, cached in used} == {1}
    del plan
    await until(lambda: not any(pool() or fft() for pool, fft, _ in used))


async def test_a_library_sets_itself_up_on_the_real_constants(gpu):
    packed, calls = await gpu.array([0, 0]), []
    await packed.numpy()

    def pack_once(stream, weights, y):
        if not calls:
            copy_on_stream(stream, weights, packed)
        calls.append(None)
        copy_on_stream(stream, packed, y)

    g = Graph()
    weights, y = g.constant([5, 0, 6])[::2], g.zeros(2, "int64")
    g.add(stream_task(pack_once, read(weights), write(y), capture=True))
    g.output("y", y)
    same((await g.run(gpu))["y"], np.array([5, 6]))


async def test_a_real_model_survives_empty_cache(gpu, real):
    torch = pytest.importorskip("torch")
    layers = torch.nn.Linear(64, 8192), torch.nn.ReLU(), torch.nn.Linear(8192, 10)
    model, x = torch.nn.Sequential(*layers).cuda(), torch.rand(1024, 64)

    def infer(stream, x, y):
        with torch.inference_mode():  # the stream is already current
            torch.from_dlpack(y).copy_(model(torch.from_dlpack(x)))

    plan = await captured(infer, x.shape, "float32", (1024, 10)).compile(gpu, instances=2)
    torch.cuda.empty_cache()
    bystander = torch.full((1 << 24,), 7.0, device="cuda")
    want = model(x.cuda()).detach().cpu().numpy()
    np.testing.assert_allclose((await plan(x=x.numpy()))["y"], want, atol=1e-3)
    assert bool((bystander == 7).all())


async def test_real_cupy_work_survives_free_all_blocks(gpu, real):
    cupy = pytest.importorskip("cupy")

    def spectrum(stream, x, y):
        with cupy.cuda.Stream.from_external(stream):
            cupy.from_dlpack(y)[...] = abs(cupy.fft.fft(cupy.tanh(cupy.from_dlpack(x))))

    x = np.random.default_rng(0).random((64, 1024), "float32")
    plan = await captured(spectrum, x.shape, "float32").compile(gpu, instances=2)
    cupy.get_default_memory_pool().free_all_blocks()
    want = abs(np.fft.fft(np.tanh(x)))
    np.testing.assert_allclose((await plan(x=x))["y"], want, atol=1e-2)
