"""Operators compute 8- and 16-bit values wide, and `math` computes in Python's float."""

import math

import numpy as np
import pytest
from oracle import assert_agrees, assert_same, assert_within, in_python, load, on_device, run
from samples import buffer

from runtime import ArgMax, Min, kernel
from runtime.backends.interface import host_target
from runtime.language.tree import assigned
from runtime.language.types import FLOAT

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
def wide_functions(i, x, exp, log, tanh, log1p, undone):
    exp[i], log[i], tanh[i] = math.exp(x[i]), math.log(x[i]), math.tanh(x[i])
    log1p[i], undone[i] = math.log1p(x[i]), math.log(math.exp(x[i]))


async def test_exp_log_and_tanh_of_a_float32_are_as_precise_as_pythons(runner):
    x = np.arange(0, 1 << 32, 65521, dtype="uint64").astype("uint32").view("float32")
    x = np.concatenate(
        [x, np.float32([np.inf, -np.inf, -0.0]), np.linspace(-750, 712, 9999, dtype="f4")]
    )
    _, *results, undone = await on_device(
        runner, wide_functions, len(x), x, *[np.zeros(len(x))] * 5
    )
    with np.errstate(all="ignore"):
        for actual, function in zip(results, (np.exp, np.log, np.tanh, np.log1p), strict=True):
            assert_within(actual, function(x.astype("float64")), 4)
        assert_within(undone, np.log(results[0]), 4)


# Of a float32 `v`, stored to float32. The first need no float64, and the others would be wrong.
IN_FLOAT32 = [
    "math.copysign(math.exp(v), v) + v * math.hypot(v, 2)",
    "1 / (1 + math.exp(-v))",
    "v * sigmoid(v)",
    "255 * sigmoid(v) / 2",
    "0.5 * v * (1 + math.tanh(0.8 * (v + 0.04 * v * v * v)))",
    "gelu(v)",
    "0.5 * v * (1.0 + math.erf(v / math.sqrt(2)))",
    "1 / math.sqrt(v * v + 1)",
    "-20 * math.log10(abs(v)) if v else 0",
    "math.sin(v) * math.cos(v)",
]
IN_FLOAT64 = [
    "math.log(1 + math.exp(v))",
    "math.exp(v) / (1 + math.exp(v))",
    "math.exp(v) * math.exp(1 - v)",
    "0.001 * math.exp(v)",
    "math.exp(v) / 1000",
    "1e30 * math.exp(-v)",
    "0.001 / math.exp(-v)",
    "1 - math.cos(v / 64)",
    "1 - sigmoid(v / 8)",
    "used_twice(v / 8)",
]
HELPERS = """
def sigmoid(v):
    power = math.exp(-v)
    return 1 / (1 + power)
def gelu(v):
    t = math.tanh(v)
    return v / 2 * (t + 1)
def used_twice(v):
    s = sigmoid(v)
    return np.float32(s) * (1 - s)
"""


def kernel_of(directory, formulas):
    lines = "".join(f"    y[i, {k}] = {each}\n" for k, each in enumerate(formulas))
    return load(directory, f"@kernel\ndef work(i, x, y):\n    v = x[i]\n{lines}{HELPERS}").work


@pytest.mark.parametrize("formula", IN_FLOAT32)
def test_math_whose_result_is_rounded_to_float32_needs_no_float64(tmp_path, formula):
    command = kernel_of(tmp_path, [formula]).command(4, buffer(4), buffer((4, 1)))
    body = command.program.parts[0].summary.kernel.body
    assert FLOAT not in {each.type for each in assigned(body)}
    assert "'widen'" not in repr(body)


async def test_math_in_float32_is_within_a_few_units_of_pythons_result(runner, tmp_path):
    work = kernel_of(tmp_path, IN_FLOAT32[1:] + IN_FLOAT64)
    x = np.float32([*np.linspace(-120, 120, 481), *np.linspace(-6, 6, 200)])
    y = np.zeros((len(x), len(IN_FLOAT32[1:] + IN_FLOAT64)), "float32")
    (_, expected), _ = in_python(work, len(x), x, y)
    _, actual = await on_device(runner, work, len(x), x, y)
    # Python's own `1 + tanh` and `1 - cos` are exact only to 1e-16.
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-15)


@kernel
def box(i, x, mean, sums):
    total, rest = 0, 2295
    for row in range(3):
        for column in range(3):
            total += int(x[i + row, column])
            if column:
                rest = rest - int(x[i, column])
    mean[i], sums[i] = total // 9, rest


@kernel
def overfull(i, x, mean, case):
    total = 0
    for k in range(3):
        total += int(x[i, k])
        if case == 1:
            total *= 2
    more, _last = 0, 300
    for k in range(3):
        _last = x[i, k]
    for _ in range(2):
        for k in range(3):
            more += int(x[i, k])
    mean[i] = total // 3 if case else more // 3


async def test_a_total_over_a_constant_range_is_checked_only_if_it_may_not_fit(runner):
    x = np.full((6, 3), 255, "uint8")
    command = box.command(4, buffer(x.shape, "u1"), buffer(4, "u1"), buffer(4, "u2"))
    assert not command.may_fail and "np_floor_divide(i32(" in command.program.source(host_target(1))
    await assert_agrees(runner, box, 4, x, np.zeros(4, "u1"), np.zeros(4, "u2"))
    for case in range(2):
        with pytest.raises(OverflowError):
            await on_device(runner, overfull, 4, x, np.zeros(4, "u1"), case)
