"""A kernel computes what CPython computes on NumPy values."""

import itertools
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
from oracle import assert_agrees, assert_same, edge_values, load, on_device, put, run

from runtime import (
    atomic_add,
    atomic_max,
    atomic_min,
    copy,
    fill,
    kernel,
    normal,
)
from scheduler import Graph

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]


def edge_pairs(dtypes):
    """For each dtype, both columns of all pairs of its edge values, repeated to one length."""
    pairs = [list(itertools.product(edge_values(dtype), repeat=2)) for dtype in dtypes]
    return [np.resize(np.array(each), (max(map(len, pairs)), 2)) for each in pairs]


def arithmetic(i, x, out):
    a, b = x[i, 0], x[i, 1]
    put(out, i, 0, np.add(a, b), np.subtract(a, b), np.multiply(a, b), -a)
    put(out, i, 4, a // b, a % b, np.fmod(a, b), abs(a))
    put(out, i, 8, min(a, b), max(a, b), np.minimum(a, b) == a, np.maximum(a, b) == b)
    put(out, i, 12, a < b, a >= b, a != b, a and b)
    put(out, i, 16, np.sign(a), np.square(a), a or b, not a)


def bitwise(i, x, out):
    arithmetic(i, x, out)
    a, b = x[i, 0], x[i, 1]
    put(out, i, 20, a & b, a | b, a ^ b, ~a)
    put(out, i, 24, a << b, a >> b, a ** (b & 7), a < 300 and a > -200)


def rounding(i, x, out):
    arithmetic(i, x, out)
    a, b = x[i, 0], x[i, 1]
    put(out, i, 20, a / b, np.add(np.multiply(a, 0.1), b), np.sqrt(a), np.copysign(a, b))
    put(out, i, 24, np.floor(a), np.ceil(a), np.trunc(a), np.rint(a))
    put(out, i, 28, np.isnan(a), math.isinf(a), np.isfinite(a), np.signbit(b) and b == b)


@kernel
def integer_table(i, a, b, c, d, e, f, g, h, p, q, r, s, t, u, v, w):
    bitwise(i, a, p), bitwise(i, b, q), bitwise(i, c, r), bitwise(i, d, s)
    bitwise(i, e, t), bitwise(i, f, u), bitwise(i, g, v), bitwise(i, h, w)


@kernel
def float_table(i, a, b, c, p, q, r):
    rounding(i, a, p), rounding(i, b, q), rounding(i, c, r)


@pytest.mark.parametrize(("table", "dtypes"), [(integer_table, INTEGERS), (float_table, FLOATS)])
async def test_operators_on_every_pair_of_edge_values(runner, table, dtypes):
    inputs = edge_pairs(dtypes)
    outputs = [np.zeros((len(x), 32), x.dtype) for x in inputs]
    await assert_agrees(runner, table, len(inputs[0]), *inputs, *outputs)


@kernel
def promotion(i, small, signed, unsigned, single, scale, count, narrow, out):
    s, k, u, x = small[i], signed[i], unsigned[i], single[i]
    put(out, i, 0, x * 0.1, x * scale, x * i, x * np.float64(0.1))
    put(out, i, 4, x + k, s / 3, s * 0.1, x * narrow)
    put(out, i, 8, k < u, u == k, u + k, u > -1)
    put(out, i, 12, (i > 1) + (i > 2), (x > 0) + (x > 1), ~(x > 0), i / 7)
    put(out, i, 16, (i - count) // 3, (i - count) % -3, 2**-1 * i, i**3)
    put(out, i, 20, int(x), round(x), math.floor(x), float(x) * 0.1)
    put(out, i, 24, np.sqrt(s), np.int8(k), np.clip(x, -1, 1), np.where(x > 0, k, i))
    put(out, i, 28, u & 0x9E3779B97F4A7C15, 1 < i <= 5 != k, divmod(i, 4)[1], min(i + 250, s))


async def test_types_promote_as_in_numpy(runner):
    rng = np.random.default_rng(0)
    small, single = rng.integers(0, 256, 64, "uint8"), rng.normal(0, 3, 64).astype("float32")
    signed, unsigned = np.resize(edge_values("int64"), 64), np.resize(edge_values("uint64"), 64)
    arguments = small, signed, unsigned, single, 0.1, 30, np.int16(3), np.zeros((64, 32))
    await assert_agrees(runner, promotion, 64, *arguments)


WEIGHTS, STEPS = (0.25, 0.5, 2.0), ((0, 1), (-1, 2), (3, -4))


def widened_square(a):
    a = int(a)
    return a * a


def first_step(i):
    for row, column in STEPS:
        if row + i > 2:
            return column
    return 7


@kernel
def reassigned(i, small, words, huge, single, bound, out):
    v, s, p, j = single[i], small[i], abs(single[i]) % 5, words[i]
    before = v * v
    v, p, s = float(v), int(p), s >> 1
    s = s / 255
    for j in range(100_000, 100_002):
        square = j * j
    put(out, i, 0, widened_square(words[i]), (v + 1e-9) - v, small[p], s)
    best, total, late, k = -1, 0, small[i], 0
    early = np.left_shift(late, 4)
    while k < i % 5:
        k += 1
        if small[k] < 60:
            late = 0.5
            continue
        total += single[k]
        if small[k] > best:
            best = small[k]
        if k == 3:
            total = np.float64(total) / 3
            break
    put(out, i, 4, before, square, best, total > 0)
    put(out, i, 8, early, late, small[i] if i % 2 else -i, np.square(np.clip(small[i], 0, bound)))
    put(out, i, 12, max(small[i], bound), min(huge[i], i - 9), max(huge[i], i - 9), j)
    put(
        out, i, 16, min(np.uint32(k), i - 9), np.clip(v, 0, None), np.clip(i * 9, None, small[i]), 0
    )
    taps, last = 0.0, 0
    for d in (-1, 0, 1, 2):
        if d == i % 7:
            continue
        if d + 4 == i % 7:
            break
        taps, last = taps + WEIGHTS[d] * i, d
    for k in range(len(WEIGHTS)):
        taps += WEIGHTS[k] * STEPS[(i + k) % 3][1]
    put(out, i, 20, taps, last, d, first_step(i))
    put(out, i, 24, i in (0, 7), small[i] not in STEPS[0], min(float("inf"), v), float("nan"))


async def test_a_variable_takes_each_values_type_and_tuples_unroll(runner):
    rng = np.random.default_rng(6)
    small, words = rng.integers(0, 256, 64, "uint8"), rng.integers(-99_999, 99_999, 64, "int32")
    huge, single = np.resize(edge_values("uint64"), 64), rng.normal(0, 3, 64).astype("float32")
    await assert_agrees(runner, reassigned, 64, small, words, huge, single, 300, np.zeros((64, 28)))


@kernel
def departures(i, x, k, out):
    zero, wide = k[0] * 0 + i, 1 << 62
    put(out, i, 0, i // int(zero), i % int(zero), k[0] << k[1], (wide + i) * 4)
    put(out, i, 4, np.int32(x[0]), np.int32(x[1]), np.int64(x[2]), np.uint8(x[3]))
    put(
        out, i, 8, np.uint64(x[1]) >> 1, np.uint32(x[3]), 1 / i > 1e308, math.isnan(math.sqrt(x[3]))
    )


async def test_division_by_zero_nan_and_casts_have_one_result_everywhere(runner):
    x, k = np.array([np.nan, 1e30, -np.inf, -2.5]), np.array([3, -1])
    *_, out = await on_device(runner, departures, 1, x, k, np.ones((1, 12), "int64"))
    assert out[0].tolist() == [0] * 5 + [2**31 - 1, -(2**63), 254, 2**63 - 1, 2**32 - 2, 1, 1]


@kernel
def halves(i, half, wide, widened, from_single, from_double):
    widened[i] = half[i]
    from_single[i] = np.float32(wide[i])
    from_double[i] = wide[i]


async def test_every_float16_converts_and_rounds_once(runner):
    half = np.arange(1 << 16, dtype="uint16").view("float16")
    with np.errstate(all="ignore"):
        ties = (half.astype("float64") + np.roll(half, -1)) / 2
        wide = ties * (1 + np.resize([-1e-12, 0, 1e-12], len(ties)))
        wide[:3] = 65519.99, 65520, 1e300
        expected = [half.astype("float32"), wide.astype("f4").astype("f2"), wide.astype("f2")]
    actual = await on_device(runner, halves, len(half), half, wide, *map(np.zeros_like, expected))
    for pair in zip(actual[2:], expected, strict=True):
        assert_same(*pair)


@kernel
def rounds_twice(i, x, y):
    y[i] = x[i] * x[i] - 1


@kernel(fastmath=True)
def may_round_once(i, x, y):
    y[i], y[i + 1] = x[i] * x[i] - 1, 1 - x[i] * x[i]
    y[i + 2] = normal(3, 4)


async def test_only_fastmath_contracts(runner):
    x, twice, once = np.array([1 + 2.0**-30]), 2.0**-29, 2.0**-29 + 2.0**-60
    assert (await on_device(runner, rounds_twice, 1, x, x))[1] == twice
    _, y = await on_device(runner, may_round_once, 1, x, np.zeros(3))
    assert y.tolist() in ([once, -once, normal(3, 4)], [twice, -twice, normal(3, 4)])


LIMITS = (3, np.float32(0.25))


@kernel
def control_flow(i, x, scale, out, calls):
    "A docstring, and helpers that are defined further down."
    steps, n = 0, i + 1
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
        if steps > 20:
            break
    total = 0.0
    k = -1
    for k in range(len(x) - 1, i, -3):
        if x[k] < LIMITS[1]:
            continue
        total += x[k] * scale
        k = k * 2
    a, b = 1, 2
    for _ in range(i % 4):
        a, b = b, a + b
    low, high = ordered(x[i], x[-i]) if i % 2 else (x[0], x[1])
    put(out, i, 0, steps, total, k, a * 100 + b)
    put(out, i, 4, low, high, search(x, above=0.9), search(x, i, 0.5))
    put(out, i, 8, counted(calls, i) and counted(calls, i), x.size, x.shape[-1], LIMITS[0])
    if i > 5 or counted(calls, i) > 9:
        return
    out[i, 0] = -1


def ordered(first, second):
    if first < second:
        return first, second
    return second, first


def search(x, start=None, above=0.0):
    for k in range(0 if start is None else start, len(x)):
        if x[k] > above:
            return k
    return -1


def counted(calls, i):
    calls[i] += 1
    return calls[i] - i % 2


async def test_control_flow_and_helpers(runner):
    x = np.random.default_rng(2).random(40, "float32")
    arguments = x, np.array(1.5, "float32"), np.zeros((40, 12)), np.zeros(40, "int32")
    await assert_agrees(runner, control_flow, 40, *arguments)


@kernel
def coordinates(index, x, y):
    i, j, k, last = index
    y[index] = x[i, j, k, -1 - last] + i * 1000 + j * 100 + k * 10 + last


async def test_four_dimensions_through_views(runner):
    rng = np.random.default_rng(3)
    for shape in [(3, 4, 5, 2), (2, 1, 3, 300), (1, 9, 70, 3), (2, 0, 2, 2)]:
        x = rng.random((shape[3], shape[2], shape[1], 2 * shape[0]))
        source, target = await runner.array(x), runner.zeros(shape, "float64")
        await run(runner, coordinates.command(shape, source[::-1, ..., ::2].T, target))
        i, j, k, last = np.indices(shape)
        assert_same(await target.numpy(), x[..., ::2].T + i * 1000 + j * 100 + k * 10 + last)


@kernel
def tally(i, x, counts, tickets, extremes, wide):
    tickets[i] = atomic_add(counts, (x[i] % 2, -1), 1)
    atomic_min(extremes, 0, x[i] * 0.5), atomic_max(extremes, 1, x[i] * 0.5)
    atomic_add(extremes, 2, 0.25)
    atomic_min(wide, 0, x[i]), atomic_max(wide, 1, x[i]), atomic_add(wide, 2, x[i])


async def test_atomics_lose_nothing_and_return_the_old_value(runner):
    x = np.random.default_rng(4).integers(-(2**40), 2**40, 20_000)
    arrays = x, np.zeros((2, 3), "uint32"), np.zeros_like(x), np.zeros(3, "f4"), np.zeros(3, "i8")
    _, counts, tickets, extremes, wide = await on_device(runner, tally, len(x), *arrays)
    for parity in (0, 1):
        assert sorted(tickets[x % 2 == parity]) == list(range(counts[parity, 2]))
    assert extremes.tolist() == [np.float32(x.min() / 2), np.float32(x.max() / 2), 5000]
    assert wide.tolist() == [x.min(), x.max(), x.sum()]


def test_atomics_run_in_python():
    x = np.array([5, 5, 5], "int32")
    assert (atomic_add(x, 0, 2), atomic_min(x, 1, 3), atomic_max(x, 2, 9)) == (5, 5, 5)
    assert x.tolist() == [7, 3, 9]


async def test_copy_and_fill(runner):
    x = np.random.default_rng(5).random((6, 5, 3))
    source, target = await runner.array(x), runner.zeros((6, 5, 3), "float32")
    waves, moved = runner.zeros(4, "complex128"), runner.zeros(4, "complex128")
    brief = runner.zeros(4, "bfloat16")
    await run(
        runner,
        copy(source, target),
        copy(source[0, ::-1][None], target[1:2]),
        fill(target[2], source[0, 0, 1]),
        fill(target[3], -0.0),
        fill(waves[1:], 1 - 2j),
        copy(waves, moved),
        fill(brief[:3], 1.5),
    )
    expected = x.astype("float32")
    expected[1:4] = x[0, ::-1], np.full((5, 3), x[0, 0, 1]), np.full((5, 3), -0.0)
    assert_same(await target.numpy(), expected)
    assert (await moved.numpy()).tolist() == [0, 1 - 2j, 1 - 2j, 1 - 2j]
    assert (await brief.numpy()).tolist() == [1.5, 1.5, 1.5, 0]


async def test_fill_takes_a_size(runner):
    g = Graph()
    n, count = g.size(9), g.zeros((), "int32")
    g.input("x", n, "float32")
    g.add(fill(count, n))
    g.output("count", count)
    assert (await g.run(runner, x=np.ones(5)))["count"] == 5


async def test_names_stay_text(runner, tmp_path):
    text = '''
        @kernel
        def größe(int_, template, fault, π):
            """*/ #error "\\\\"""
            M_PI, index, item, __asm__, end1 = 1, 2, 3, 4, 5
            for sites in range(2):
                M_PI, index, item, __asm__, end1 = index, item, __asm__, end1, M_PI + sites
            é, è = template[int_], template[int_] + π
            fault[int_] = é * è + M_PI + end1

        anonymous = kernel(lambda i, x: bump(x, i)); other = lambda i, x: None

        def bump(x, i):
            x[i] += 1
    '''
    module = load(tmp_path, text, 'a "b" *\\ c')
    await assert_agrees(runner, module.größe, 3, np.arange(3.0), np.zeros(3), 0.5)
    await assert_agrees(runner, module.anonymous, 3, np.arange(3.0))


def test_a_command_from_a_script_pickles_without_its_function():
    script = (
        "import pickle, sys, numpy as np\n"
        "from runtime import *\n"
        "from runtime.lowlevel import Storage\n"
        "@kernel\n"
        "def shift(i, x, y): y[i] = x[i + 1]\n"
        "n = Size(9)\n"
        "x, y = (Buffer(Storage((d,), np.dtype('f4'), 'x')) for d in (n + 1, n))\n"
        "sys.stdout.buffer.write(pickle.dumps([shift.command(n, x, y) for _ in range(2)]))\n"
    )
    data = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    first, second = pickle.loads(data)
    assert (first.name, first.may_fail, first.overwrites) == ("shift", False, second.writes)
    assert first.program is pickle.loads(data)[0].program


@kernel
def rotate(i, x, cosine, sine, y):
    y[2 * i] = x[2 * i] * cosine - x[2 * i + 1] * sine
    y[2 * i + 1] = x[2 * i + 1] * cosine + x[2 * i] * sine


@pytest.mark.parametrize("dtype", ["float32", "float64"])
async def test_products_are_rounded_where_neighbours_add_and_subtract_them(runner, dtype):
    g, values = Graph(), np.random.default_rng(0).normal(size=2000).astype(dtype)
    y, (cosine, sine), (a, b) = g.zeros(2000, dtype), values[:2], values.reshape(-1, 2).T
    g.add(rotate.command(1000, g.input("x", 2000, dtype), cosine, sine, y))
    g.output("y", y)
    wanted = np.stack([a * cosine - b * sine, b * cosine + a * sine], 1).ravel()
    assert_same((await g.run(runner, x=values))["y"], wanted)
