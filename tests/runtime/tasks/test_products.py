"""Matrix products through each back end's BLAS, held to NumPy."""

import asyncio
import sys
import threading

import numpy as np
import pytest
import simulator
from support import bump, gather, run, same

from runtime import DeviceError, KernelError, Runner, copy
from runtime.backends.gpu import blas, rocm
from runtime.backends.host import blas as host_blas
from runtime.tasks.products import BLAS_DTYPES, matrix_product
from scheduler import Graph


def numbers(shape, dtype="float32", seed=0):
    """Small whole numbers, whose products are exact in every type."""
    real, imaginary = np.random.default_rng([seed, *shape]).integers(-3, 4, (2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def expected(a, b):
    wide = np.promote_types(a.dtype, np.float64)
    return (a.astype(wide) @ b.astype(wide)).astype(a.dtype)


def multiply(g, a, b, out=None, **options):
    """Add a product, broadcasting the stacks. Returns its result and its commands."""
    stack = max(a.shape[:-2], b.shape[:-2], key=len) if out is None else out.shape[:-2]
    a, b = (x if x.shape[:-2] == stack else x.broadcast_to(stack + x.shape[-2:]) for x in (a, b))
    out = g.zeros((*a.shape[:-1], b.shape[-1]), a.dtype) if out is None else out
    commands = matrix_product(a, b, out, g.zeros, **options)
    for command in commands:
        g.add(command)
    return out, [command.name for command in commands]


def layer(rows=5, inner=4, columns=3, dtype="float32"):
    """A graph of `y = x @ weights`. `rows` is a number, or makes a size of the graph."""
    g, weights = Graph(), numbers((inner, columns), dtype)
    x = g.input("x", (rows(g) if callable(rows) else rows, inner), dtype)
    g.output("y", multiply(g, x, g.constant(weights))[0])
    return g, weights


def blas_calls():
    return sum(count for name, count in simulator.calls().items() if "Gemm" in name)


@pytest.mark.parametrize("dtype", BLAS_DTYPES, ids=str)
async def test_each_dtype(runner, dtype):
    g, weights = layer(dtype=dtype)
    x = numbers((5, 4), dtype, 1)
    same((await g.run(runner, x=x))["y"], expected(x, weights))


def swapped(x):
    return x.transpose(*range(x.ndim - 2), -1, -2)


# For a shape: that of an array, and how to take a view of that shape from it.
TAKEN_AS_THEY_ARE = [
    lambda s: (s, lambda x: x),
    lambda s: ((*s[:-2], s[-1], s[-2]), swapped),
    lambda s: ((*s[:-1], s[-1] + 3), lambda x: x[..., 1:-2]),
    lambda s: ((*s[:-2], 2 * s[-1], s[-2] + 1), lambda x: swapped(x[..., ::2, 1:])),
    lambda s: ((s[-2], *s[:-2], s[-1]), lambda x: x.transpose(*range(1, x.ndim - 1), 0, -1)),
    lambda s: (tuple(n + 1 for n in s), lambda x: x[(slice(1, None),) * x.ndim]),
]
PACKED = [
    lambda s: ((*s[:-1], 2 * s[-1]), lambda x: x[..., ::2]),
    lambda s: (s, lambda x: x[::-1]),
]


@pytest.mark.parametrize("seed", range(3))
async def test_views_of_stacks(runner, seed):
    """Transposed, padded and broadcast operands are multiplied where they lie."""
    random, g, wanted = np.random.default_rng(seed), Graph(), {}
    for case in map(str, range(30)):
        m, k, n = map(int, random.choice([1, 2, 3, 5], 3))
        stack = tuple(map(int, random.integers(1, 4, random.integers(4))))
        views = []
        for place, matrix in enumerate([(m, k), (k, n), (m, n)]):
            own = [each if place == 2 or random.random() < 0.7 else 1 for each in stack]
            shape, view = random.choice(TAKEN_AS_THEY_ARE)((*own, *matrix))
            views.append((numbers(shape, seed=place), view))
        (a, of_a), (b, of_b), (whole, of_out) = views
        out = g.zeros(whole.shape, "float32")
        _, names = multiply(g, of_a(g.constant(a)), of_b(g.constant(b)), of_out(out))
        assert names == ["product"]
        wanted[case] = np.zeros_like(whole)
        of_out(wanted[case])[...] = expected(of_a(a), of_b(b))
        g.output(case, out)
    for case, values in (await (await g.compile(runner, instances=1))()).items():
        same(values, wanted[case])


@pytest.mark.parametrize("taking", PACKED)
async def test_other_views_are_packed_once_for_each_distinct_matrix(runner, taking):
    g, made = Graph(), []
    (a, of_a), (b, of_b), (c, of_c) = map(taking, [(6, 2, 3), (3, 4), (6, 2, 4)])
    a, b, out = numbers(a), numbers(b), g.zeros(c, "float32")
    operands = of_a(g.constant(a)), of_b(g.constant(b)).broadcast_to((6, 3, 4)), of_c(out)
    for command in matrix_product(*operands, lambda *args: made.append(args[0]) or g.zeros(*args)):
        g.add(command)
    assert made[:3] == [(6, 2, 3), (3, 4), (6, 2, 4)]
    g.output("out", out)
    same(of_c((await g.run(runner))["out"]), expected(of_a(a), of_b(b)))


async def test_a_row_that_is_broadcast_into_a_matrix(runner):
    g, row, b = Graph(), numbers((4,)), numbers((4, 3))
    g.output("y", multiply(g, g.constant(row).broadcast_to((5, 4)), g.constant(b))[0])
    same((await g.run(runner))["y"], np.tile(row @ b, (5, 1)))


async def test_varying_sizes_and_empty_axes(runner, mode):
    g = Graph()
    count, m, k, n = (g.size(max=5) for _ in range(4))
    a, b = g.input("a", (count, m, k), "float32"), g.input("b", (n, k), "float32")
    g.output("plain", multiply(g, a, b.T)[0])
    turned = swapped(g.zeros((count, n, m), "float32"))
    g.output("turned", multiply(g, a, b.T, turned)[0])
    plan = await g.compile(runner, mode=mode, instances=1)
    shapes = [(5, 5, 5, 5), (2, 3, 0, 4), (1, 1, 1, 1), (0, 2, 2, 2), (2, 0, 2, 2), (2, 2, 2, 0)]
    for count, m, k, n in [*shapes, *np.random.default_rng(0).integers(1, 5, (12, 4))]:
        a, b = numbers((count, m, k)), numbers((n, k))
        for values in (await plan(a=a, b=b)).values():
            same(values, a @ b.T)


async def test_an_input_that_is_broadcast_over_a_stack_of_varying_height(runner):
    g = Graph()
    a, b = g.input("a", (g.size(max=6), 2, 4), "float32"), g.input("b", (4, 3), "float32")
    g.output("y", multiply(g, a, b)[0])
    plan, b = await g.compile(runner, instances=1), numbers((4, 3))
    for a in (numbers((count, 2, 4)) for count in (3, 0, 6, 1)):
        same((await plan(a=a, b=b))["y"], a @ b)


async def test_fixed_axes_that_are_empty(runner):
    g = Graph()
    nothing, out = g.constant(numbers((3, 0))), g.zeros((3, 3), "float32")
    g.add(copy(g.constant(numbers((3, 3))), out))
    assert multiply(g, nothing, nothing.T, out)[1] == ["fill"]
    assert multiply(g, out, nothing)[1] == []
    g.output("out", out)
    assert not (await g.run(runner))["out"].any()


@pytest.mark.parametrize("rows", [5, lambda g: g.size(max=5)], ids=["fixed", "varying"])
async def test_a_replay_makes_no_call_of_the_blas(simulated, rows):
    g, weights = layer(rows)
    plan = await g.compile(simulated, instances=2)
    recorded = blas_calls()
    for seed, count in enumerate([2, 5, 0, 1] if callable(rows) else [5, 5]):
        x = numbers((count, 4), seed=seed)
        for given in (x, await simulated.array(x)):
            same((await plan(x=given))["y"], x @ weights)
    assert blas_calls() == recorded > 0


async def test_a_costly_product_of_varying_size_is_recorded_for_each(simulated, monkeypatch):
    monkeypatch.setattr("runtime.tasks.products._MOST_PADDED_TERMS", 100)
    g, weights = layer(lambda g: g.size(max=64))
    plan = await g.compile(simulated, instances=1)
    counts = [blas_calls()]
    for rows in (3, 2, 3, 2):
        x = numbers((rows, 4))
        same((await plan(x=x))["y"], x @ weights)
        counts.append(blas_calls())
    assert counts[0] < counts[1] < counts[2] == counts[4]


async def test_stacks_take_as_few_calls_as_they_can(simulated):
    async def calls(a, b):
        g = Graph()
        g.output("y", multiply(g, a(g.constant), b(g.constant))[0])
        before = blas_calls()
        await (await g.compile(simulated, mode="streams", instances=1))()
        return blas_calls() - before

    def whole(*shape):
        return lambda constant: constant(numbers(shape))

    assert await calls(whole(2, 7, 3, 4), whole(2, 7, 4, 5)) == 1
    assert await calls(whole(2, 7, 3, 4), whole(4, 5)) == 1
    assert await calls(whole(2, 7, 3, 4), whole(7, 4, 5)) == 2


async def test_weights_are_not_copied_and_an_input_is_copied_at_most_once(runner):
    g, weights = Graph(), await runner.array(numbers((4, 4)))
    x, constant = g.input("x", (4, 4), "float32"), g.constant(numbers((4, 4), seed=1))
    total = multiply(g, multiply(g, multiply(g, x, x.T)[0], weights.T)[0], constant)[0]
    g.output("y", total)
    plan, values = await g.compile(runner, instances=1), numbers((4, 4), seed=2)
    for seed in range(2):
        await weights.assign(numbers((4, 4), seed=seed))
        want = values @ values.T @ numbers((4, 4), seed=seed).T @ numbers((4, 4), seed=1)
        same((await plan(x=values))["y"], want)
    names = [str(each.key) for each in await plan.profile(x=values)]
    assert sum(name.startswith("product") for name in names) == 3
    copied = [name.split()[1] for name in names if name.startswith("copy")]
    assert copied == ([] if runner.policy == "thread" else ["input", "output"])


async def test_in_place_and_in_a_loop(runner, mode):
    g, step = Graph(), np.array([[1, 1], [1, 0]], "float64")
    power = await runner.array(np.eye(2))
    with g.loop(True, max_iterations=5):
        multiply(g, power, g.constant(step), power)
    await (await g.compile(runner, mode=mode))()
    same(await power.numpy(), np.linalg.matrix_power(step, 5))


async def test_a_run_that_has_failed_leaves_an_array_alone(runner):
    g, out = Graph(), await runner.array(np.ones((2, 2), "float32"))
    row = g.zeros(2, "float32")
    g.add(gather.command(2, g.constant(numbers((2,))), g.input("at", 2, "int64"), row))
    multiply(g, row[:, None], row[None], out)
    with pytest.raises(IndexError):
        await g.run(runner, at=[0, 9])
    assert (await out.numpy() == 1).all()


async def test_products_that_nothing_needs_are_pruned(runner):
    g, _ = layer()
    multiply(g, g.constant(numbers((2, 2))), g.constant(numbers((2, 2))))
    trace = await (await g.compile(runner)).profile(x=numbers((5, 4)))
    assert sum(str(each.key).startswith("product") for each in trace) == 1


async def test_on_a_queue(runner):
    a, b, out = numbers((3, 4)), numbers((4, 2)), runner.zeros((3, 2), "float32")
    commands = matrix_product(await runner.array(a), await runner.array(b), out, runner.zeros)
    await run(runner, *commands, bump.command(2, out[0]))
    same(await out.numpy(), a @ b + np.float32([[1], [0], [0]]))


async def test_branches_instances_and_threads_share_the_library(runner, mode):
    g, weights = Graph(), [numbers((4, 3), seed=seed) for seed in range(3)]
    x = g.input("x", (5, 4), "float32")
    for branch, each in enumerate(weights):
        g.output(str(branch), multiply(g, x, g.constant(each))[0])
    plans = await asyncio.gather(*(g.compile(runner, mode=mode, instances=3) for _ in range(2)))
    inputs = [numbers((5, 4), seed=seed) for seed in range(12)]
    results = await asyncio.gather(*(plans[n % 2](x=x) for n, x in enumerate(inputs)))
    for x, result in zip(inputs, results, strict=True):
        for branch, each in enumerate(weights):
            same(result[str(branch)], x @ each)


@pytest.mark.parametrize("dtype", BLAS_DTYPES[:2], ids=str)
async def test_narrow_types_accumulate_in_float32(runner, dtype, monkeypatch):
    monkeypatch.setattr(host_blas, "_TILE", 300)
    g, ones = Graph(), np.ones((3, 2, 4096), dtype)
    g.output("y", multiply(g, g.constant(ones), g.constant(ones[0]).T)[0])
    same((await g.run(runner))["y"], np.full((3, 2, 2), 4096, dtype))


async def test_tf32_is_used_only_if_asked_for(runner):
    g, fine = Graph(), np.full((8, 8), 1 + 2**-20, "float32")
    for name, options in {"default": {}, "asked": {"tf32": True}}.items():
        g.output(
            name, multiply(g, g.constant(fine), g.constant(np.eye(8), "float32"), **options)[0]
        )
    results = await g.run(runner)
    same(results["default"], fine)
    np.testing.assert_allclose(results["asked"], fine, rtol=2**-10)
    if runner.policy == "cuda" and simulator.calls():
        assert (results["asked"] == 1).all()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
async def test_overflow_gives_infinity_in_silence(runner, dtype):
    g, huge = Graph(), np.full((32, 32), np.finfo(dtype).max, dtype)
    g.output("y", multiply(g, g.constant(huge), g.constant(huge))[0])
    assert np.isposinf((await g.run(runner))["y"]).all()


async def test_the_host_multiplies_inputs_where_they_lie(mode):
    async with Runner("thread") as runner:
        g, weights = Graph(), numbers((200, 30))
        x = g.input("x", (g.size(max=400), 200), "float32")
        g.output("y", multiply(g, x, g.constant(weights))[0])
        plan = await g.compile(runner, mode=mode)
        assert plan.memory.temporaries == 0
        for rows in (400, 1, 0, 300, 400):
            x = numbers((rows, 200))
            same((await plan(x=x))["y"], x @ weights)


async def test_the_host_multiplies_off_the_event_loop(monkeypatch):
    threads = []
    monkeypatch.setattr(host_blas, "_multiply", lambda *_: threads.append(threading.get_ident()))
    async with Runner("thread") as runner:
        g = Graph()
        x = g.input("x", (1024, 1024), "float32")
        g.output("y", multiply(g, x, x)[0])
        await g.run(runner, x=np.zeros((1024, 1024), "float32"))
    assert len(threads) == 1 and threading.get_ident() not in threads


def test_bad_operands_are_refused():
    g = Graph()
    square, whole = g.zeros((2, 2), "float32"), g.zeros((2, 2), "int32")
    tall = g.zeros((1 << 31, 2), "float32")
    for error, text, *operands in [
        (TypeError, "one dtype", whole, whole, whole),
        (TypeError, "one dtype", square, square, g.zeros((2, 2), "float64")),
        (ValueError, "shapes", square, square[:1], square),
        (ValueError, "shapes", square[0], square[0], square[0]),
        (ValueError, "shapes", square[None], square, square[None]),
        (ValueError, "limit", tall, square, tall),
        (ValueError, "read-only", square, square, g.constant(numbers((2, 2)))),
    ]:
        with pytest.raises(error, match=text):
            matrix_product(*operands, g.zeros)


async def test_the_handle_is_released_with_the_runner(simulated_vendor):
    before = simulator.live()
    async with Runner(simulated_vendor) as runner:
        for _ in range(2):
            await layer()[0].run(runner, x=numbers((5, 4)))
        assert simulator.live()["blas"] == before["blas"] + 1
    assert simulator.live()["blas"] == before["blas"]


async def test_missing_bindings_are_an_error_at_compile(simulated, mode, monkeypatch):
    for module in ("nvmath.bindings.cublas", "rocm.bindings.hipblas"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DeviceError, match=rf'pip install "\.\[{simulated.policy}\]"'):
        await layer()[0].compile(simulated, mode=mode)


async def test_a_missing_library_is_an_error_at_compile(simulated, monkeypatch):
    def not_found():
        raise RuntimeError("Failure finding libcublas.so")

    with monkeypatch.context() as patch:
        if simulated.policy == "cuda":
            patch.setattr("nvmath.bindings.cublas.create", not_found)
        patch.setattr(rocm, "library", lambda name: None)
        with pytest.raises(DeviceError, match="BLAS is not installed: install"):
            await layer(lambda g: g.size(max=1 << 15), 256, 256)[0].compile(simulated)
    await layer()[0].run(simulated, x=numbers((5, 4)))


async def test_a_call_that_is_refused_fails_only_its_run(simulated, monkeypatch):
    (g, weights), x = layer(), numbers((5, 4))
    plan = await g.compile(simulated, mode="streams")
    with monkeypatch.context() as patch:
        patch.setitem(blas.DATA_TYPES, np.dtype("float32"), 1)
        with pytest.raises(KernelError, match=r"float32\[5, 4\] by \[4, 3\].*NOT_SUPPORTED"):
            await plan(x=x)
    same((await plan(x=x))["y"], x @ weights)


async def test_the_calls_of_rocm_6(monkeypatch):
    if "hip" not in simulator.install():
        pytest.skip("needs a simulated HIP")
    monkeypatch.setattr(rocm.bindings("hipblas", "hipblas"), "has_symbol", lambda name: False)
    (g, weights), x = layer(), numbers((5, 4))
    async with Runner("hip") as runner:
        same((await g.run(runner, x=x))["y"], x @ weights)
    assert {"hipblasGemmStridedBatchedEx_v2", "rocblas_set_workspace"} <= simulator.calls().keys()
