"""Operators compute 8- and 16-bit values wide, and `math` computes in Python's float."""

import math

import numpy as np
import pytest
from oracle import assert_agrees, assert_same, assert_within, in_python, on_device, run
from samples import buffer

from runtime import ArgMax, Min, kernel
from runtime.backends.interface import host_target

RANDOM = np.random.default_rng(0)


def integers(dtype):
    info = np.iinfo(dtype)
    return np.concatenate([[info.min, info.max], RANDOM.integers(info.min, info.max, 62)]).astype(
        dtype
    )


def pixels(i, x, out):
    a, b = x[i], x[i - 1]
    out[i, 0], out[i, 1], out[i, 2], out[i, 3] = a**2, (a + b) // 2, a - b, -a
    out[i, 4], out[i, 5], out[i, 6], out[i, 7] = a << 12, abs(a - b), pow(a, 3), a * 1000 % 257
    out[i, 8], out[i, 9] = (a > 9) + (b > 9), min(a + 100, 255) + max(b - 100, a)
    total, best = 0, a
    for k in range(len(x)):
        total += x[k] * a
        if k == i:
            best = best + 1
    out[i, 10], out[i, 11] = total, best


@kernel
def all_pixels(i, a, b, c, d, out0, out1, out2, out3):
    pixels(i, a, out0), pixels(i, b, out1), pixels(i, c, out2), pixels(i, d, out3)


async def test_narrow_integers_are_computed_as_python_ints(runner):
    inputs = [integers(dtype) for dtype in ("uint8", "int8", "uint16", "int16")]
    outputs = [np.zeros((64, 12), "int64")] * 4
    expected, _ = in_python(all_pixels, 64, *[x.astype(object) for x in inputs], *outputs)
    actual = await on_device(runner, all_pixels, 64, *inputs, *outputs)
    for pair in zip(actual[4:], expected[4:], strict=True):
        assert_same(*pair)


@kernel
def halves(i, x, scale, wide, narrow):
    total, least = 0.0, 1e6
    for k in range(len(x)):
        total += x[k] * x[k]
        if x[k] > 1e5:
            least = x[k]
    wide[i, 0], wide[i, 1], wide[i, 2] = total, least, max(x[i], 70_000)
    narrow[i] = x[i] * scale / 100_000


async def test_float16_is_computed_in_float32(runner):
    x = RANDOM.normal(30, 5, 128).astype("float16")
    outputs = np.zeros((128, 3), "float32"), np.zeros(128, "float16")
    expected, _ = in_python(halves, 128, x.astype("float32"), 90_000.0, *outputs)
    actual = await on_device(runner, halves, 128, x, 90_000.0, *outputs)
    assert_same(actual[1], expected[1])
    assert_same(actual[2], expected[2])


@kernel
def as_numpy(i, x, half, out, wide):
    out[i, 0], out[i, 1], out[i, 2] = x[i] + 200, x[i] * x[i] - 3, ~x[i]
    out[i, 3] += x[i] * 7
    wide[i, 0], wide[i, 1] = np.add(x[i], x[i]), np.uint8(x[i] + 200)
    wide[i, 2], wide[i, 3] = np.multiply(half[i], half[i]), np.float16(half[i] * 1000)
    wide[i, 4], wide[i, 5] = ~(x[i] > 100), ~(x[i] // 2 > 50)


async def test_stores_ufuncs_and_casts_narrow_as_numpy_does(runner):
    x, half = integers("uint8"), RANDOM.normal(0, 300, 64).astype("float16")
    await assert_agrees(runner, as_numpy, 64, x, half, np.ones((64, 4), "uint8"), np.zeros((64, 6)))


@kernel
def grey(index, red, green, blue, out, packed):
    out[index] = 0.3 * red[index] + 0.6 * green[index] + 0.1 * blue[index]
    packed[index] = int(red[index]) << 16 | int(green[index]) << 8 | int(blue[index])
    packed[index] = min(max(red[index] * 1e30, 0), 99) + abs(int(red[index]) - int(blue[index]))


def test_stores_that_surely_fit_need_no_check():
    images = [buffer((9, 9), dtype) for dtype in ("u1", "u1", "u1", "u1", "i4")]
    assert not grey.command((9, 9), *images).may_fail


@kernel
def contrast(i, x, lowest, widest):
    lowest.combine(x[i] // 2 + 1)
    widest.combine(x[i] * 3)


async def test_reducers_take_the_wide_value(runner):
    x, low, at = (
        await runner.array(np.uint8([80, 90, 7])),
        runner.zeros((), "u1"),
        runner.zeros((), int),
    )
    await run(runner, contrast.command(3, x, Min(low), ArgMax(at)))
    assert (await low.numpy(), await at.numpy()) == (4, 1)


@kernel
def softplus(i, x, big, out):
    out[i, 0], out[i, 1] = math.log(1 + math.exp(x[i])), 1 - math.cos(x[i] * 1e-5)
    least = 1e300
    if x[i] < 0:
        least = x[i]
    out[i, 2], out[i, 3] = least, big + i if i % 2 else x[i]


async def test_math_and_merges_keep_the_range_and_precision_of_python_numbers(runner):
    arguments = np.float32([100, -3, 0.5, 650]), 2**30 + 1, np.zeros((4, 4))
    (_, expected), _ = in_python(softplus, 4, *arguments)
    _, actual = await on_device(runner, softplus, 4, *arguments)
    np.testing.assert_allclose(actual[:, :2], expected[:, :2], rtol=1e-13, atol=1e-15)
    assert_same(actual[:, 2:], expected[:, 2:])


@kernel
def wide_functions(i, x, exp, log, tanh):
    exp[i], log[i], tanh[i] = math.exp(x[i]), math.log(x[i]), math.tanh(x[i])


async def test_exp_log_and_tanh_of_a_float32_are_as_precise_as_pythons(runner):
    x = np.arange(0, 1 << 32, 65521, dtype="uint64").astype("uint32").view("float32")
    x = np.concatenate(
        [x, np.float32([np.inf, -np.inf, -0.0]), np.linspace(-750, 712, 9999, dtype="f4")]
    )
    _, *results = await on_device(runner, wide_functions, len(x), x, *[np.zeros(len(x))] * 3)
    with np.errstate(all="ignore"):
        for actual, function in zip(results, (np.exp, np.log, np.tanh), strict=True):
            assert_within(actual, function(x.astype("float64")), 4)


@pytest.mark.parametrize(("dtype", "widens"), [("float32", False), ("float64", True)])
def test_math_is_computed_in_float32_where_its_result_is_rounded_to_that(dtype, widens):
    @kernel
    def scaled(i, x, y):
        y[i] = math.copysign(math.exp(x[i]), x[i])
        y[i] += math.hypot(x[i], 2) * x[i]

    source = scaled.command(4, buffer(4), buffer(4, dtype)).program.source(host_target(1))
    assert ("wide_exp(x_" in source) == widens and "np_hypot(f64(" not in source
