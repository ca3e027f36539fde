"""Reductions give what NumPy gives, or something better rounded."""

import math

import numpy as np
import pytest
from conftest import SIMULATED
from oracle import assert_same, run
from samples import Gcd

from runtime import ArgMax, ArgMin, Max, Min, Prod, Runner, Sum, kernel, reduce, reducer

NUMPY = {Sum: np.sum, Prod: np.prod, Min: np.min, Max: np.max, ArgMin: np.argmin, ArgMax: np.argmax}


async def reduced(runner, kind, source, axis=None):
    if isinstance(source, np.ndarray):
        source = await runner.array(source)
    shape = np.broadcast_to(False, source.shape).any(axis).shape
    target = await runner.array(np.full(shape, 77, kind.result_dtype(source.dtype)))
    await run(runner, reduce(source, kind(target), axis))
    return await target.numpy()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float64"])
def test_result_dtypes(dtype):
    for kind, function in NUMPY.items():
        assert kind.result_dtype(dtype) == function(np.ones(2, dtype)).dtype


@kernel
def odd_numbers(i, total):
    total.combine(2 * i + 5)


@kernel
def three(i, total, low, high):
    total.combine(i + 1)
    low.combine(i + 5)
    high.combine(i - 5)


async def test_arcanes_values(runner):
    out = runner.zeros(3, "int64")
    await run(runner, three.command(4356, Sum(out[0]), Min(out[1]), Max(out[2])))
    assert (await out.numpy()).tolist() == [9_489_546, 5, 4350]
    repeats = 2 if runner.policy in SIMULATED else 100
    totals = await runner.array(np.ones(repeats + 1, "int64"))
    counts = [10_000_000] * repeats + [0]
    await run(runner, *[odd_numbers.command(n, Sum(totals[k])) for k, n in enumerate(counts)])
    assert (await totals.numpy()).tolist() == [100_000_040_000_000] * repeats + [0]


@kernel
def everything(index, x, *reducers):
    total, low, high, first, last = reducers
    value = x[index]
    total.combine(value), low.combine(value), high.combine(value)
    first.combine(value), last.combine(value)


async def summary(runner, x):
    values, places = runner.zeros(3, x.dtype), runner.zeros(2, "int64")
    reducers = Sum(values[0]), Min(values[1]), Max(values[2]), ArgMin(places[0]), ArgMax(places[1])
    await run(runner, everything.command(x.shape, x, *reducers))
    return np.array([*await values.numpy(), *await places.numpy()])


async def assert_summary(runner, x, view=lambda x: x):
    with np.errstate(invalid="ignore"):
        expected = [NUMPY[kind](view(x)) for kind in (Sum, Min, Max, ArgMin, ArgMax)]
    assert_same(await summary(runner, view(await runner.array(x))), np.array(expected))


async def test_sizes_around_every_boundary(runner):
    rng = np.random.default_rng(0)
    for n in (1, 2, 31, 33, 255, 257, 512, 513, 1025, 4097, 8191, 8320, 70_001):
        await assert_summary(runner, rng.integers(-9, 9, n).astype("float32"))


async def test_nan_infinity_and_ties(runner):
    n = 9000
    for places in ([0], [n - 1], [255, 256], [512, 511, 8999], [4096]):
        x = np.ones(n, "float32")
        x[places] = np.nan
        await assert_summary(runner, x)
    for values in ([np.inf], [-np.inf], [np.inf, -np.inf], [3]):
        await assert_summary(runner, np.resize(np.array(values, "float32"), n))


async def test_with_no_contribution_the_identity(runner):
    assert (await summary(runner, runner.zeros(0, "float32"))).tolist() == [
        0,
        np.inf,
        -np.inf,
        -1,
        -1,
    ]


async def test_views_use_the_flat_index(runner):
    x = np.random.default_rng(1).integers(-99, 99, (150, 203)).astype("float32")
    for view in (lambda x: x, lambda x: x.T, lambda x: x[::-1, 3::2], lambda x: x[:, 5:8]):
        await assert_summary(runner, x, view)


async def test_narrow_types_do_not_overflow(runner):
    assert await reduced(runner, Sum, np.full(4, 2**30, "int32")) == 2**32
    assert await reduced(runner, Sum, np.ones(60_000, "float16")) == 60_000
    ones, wide = await runner.array(np.ones(100_000, "float16")), runner.zeros((), "float32")
    await run(runner, reduce(ones, Sum(wide)))
    assert (await wide.numpy(), await reduced(runner, Sum, ones)) == (100_000, np.inf)
    assert await reduced(runner, Prod, np.array([100, -100, 3], "int8")) == -30_000
    assert not await reduced(runner, Min, np.arange(600) != 599)


async def test_float_sums_are_rounded_about_once(runner):
    rng = np.random.default_rng(2)
    for dtype in ("float32", "float64"):
        for x in (np.full(300_000, 0.1, dtype), rng.normal(size=100_001).astype(dtype)):
            assert await reduced(runner, Sum, x) == np.dtype(dtype).type(math.fsum(x))
    assert await reduced(runner, Sum, np.array([1, np.inf, 1])) == np.inf


@reducer(identity=0.0)
def Rounded(a, b):
    """Rounds at every step, so that its bits show the order of folding."""
    return a + b


async def test_threads_do_not_change_a_bit():
    x = np.random.default_rng(3).normal(size=(700, 1500)).astype("float32")
    results = []
    for policy in ("thread", "sequential"):
        async with Runner(policy) as runner:
            results.append([await reduced(runner, Rounded, x, axis) for axis in (None, 0, 1)])
    for pair in zip(*results, strict=True):
        assert_same(*pair)


SHAPES = [(1, 1), (3, 5), (2, 40_000), (40_000, 3), (700, 32), (33, 701), (300, 300), (0, 4)]


@pytest.mark.parametrize("kind", [Sum, ArgMax])
async def test_along_either_axis(runner, kind):
    rng = np.random.default_rng(4)
    for shape in SHAPES:
        x = rng.integers(-50, 50, shape).astype("float32")
        if kind is ArgMax and x.size:
            x.flat[rng.integers(0, x.size, 3)] = np.nan
        source = await runner.array(x)
        for axis in (0, -1) if kind is Sum or x.size else ():
            assert_same(await reduced(runner, kind, source, axis), NUMPY[kind](x, axis), str(shape))
            flipped = await reduced(runner, kind, source[::-1].T, axis)
            assert_same(flipped, NUMPY[kind](x[::-1].T, axis), str(shape))


async def test_along_several_axes_of_a_view(runner):
    x = np.random.default_rng(5).integers(-999, 999, (5, 60, 7, 90), "int16")
    source = await runner.array(x)
    for key in (..., np.s_[1:, ::-2, :, 3:80]):
        for axis in ((0, 1), (3, 1), (0, 2), (2, 3)):
            assert_same(await reduced(runner, Min, source[key], axis), x[key].min(axis))
    target = runner.zeros((7, 10), "int16")
    await run(runner, reduce(source, Min(target.T[::-2]), axis=(1, 3)))
    assert_same((await target.numpy()).T[::-2], x.min((1, 3)))


async def test_axis_sums_repeat_bit_for_bit(runner):
    x = await runner.array(np.random.default_rng(6).normal(size=(20_000, 4)).astype("float32"))
    first, *others = [await reduced(runner, Rounded, x, 0) for _ in range(4)]
    np.testing.assert_allclose(first, (await x.numpy()).sum(0, "float64"), atol=0.01)
    for other in others:
        assert_same(other, first)


async def test_a_users_reducer(runner):
    x = np.random.default_rng(7).integers(1, 999, (3, 2000), "int32") * np.int32([[6], [10], [-14]])
    assert await reduced(runner, Gcd, x) == 2
    assert (await reduced(runner, Gcd, x, 1)).tolist() == [6, 10, 14]


@kernel
def marked(index, width, count, last):
    i, j = index
    count.combine(1)
    last.combine(i == (1 << 32) // width and j == width - 1)


@kernel
def far(i, n, total):
    total.combine(i if i >= n - 2 else 0)


async def test_more_items_than_32_bits_can_count(runner):
    if runner.policy in SIMULATED:
        pytest.skip("too many items to simulate")
    out, n, width = runner.zeros(3, "int64"), (1 << 32) + 5, 100_003
    height = (1 << 32) // width + 1
    await run(
        runner,
        far.command(n, n, Sum(out[0])),
        marked.command((height, width), width, Sum(out[1]), ArgMax(out[2])),
    )
    assert (await out.numpy()).tolist() == [2 * n - 3, height * width, height * width - 1]
