"""Where Python raises an error, so does a kernel, and values that do not fit are refused."""

import math

import numpy as np
import pytest
from oracle import assert_agrees, assert_same, in_python, load, on_device, run
from samples import buffer
from support import python

from runtime import KernelError, Max, Min, Size, Sum, copy, fill, kernel, reduce, reducer
from scheduler import Graph

# Each line passes where `n` is 2 and `x` is 2.5, and raises the error for the values beside it.
FAILURES = [
    ("out[i] = 10 ** n", -3, 0, ValueError, "negative power.*10.0"),
    ("out[i] = ns[i] ** ns[i]", -3, 0, ValueError, "negative power"),
    ("out[i] = np.power(3, ns[i])", -3, 0, ValueError, "negative power"),
    ("out[i] = 1 << n", -1, 0, ValueError, "negative count"),
    ("for k in range(0, 5, n): out[i] += k", 0, 0, ValueError, "step of zero"),
    ("if n > 0: v = 7\n        out[i] = v", 0, 0, UnboundLocalError, "'v'"),
    ("for k in range(n): pass\n        out[i] = k", 0, 0, UnboundLocalError, "'k'"),
    (
        "while n > 0: n, last = n - 1, (n, 1)\n        out[i] = last[0]",
        0,
        0,
        UnboundLocalError,
        "'last'",
    ),
    ("for k in range(2): out[i] += second(n - 2 * k + 1)", 1, 0, UnboundLocalError, "'found'"),
    ("out[i] = int(x)", 0, math.inf, OverflowError, "64-bit int"),
    ("out[i] = round(x) + math.floor(-x)", 0, -1e30, OverflowError, "64-bit int"),
    ("out[i] = x", 0, 1e19, OverflowError, "int64"),
    ("small[i] = float(x)", 0, 256.0, OverflowError, "uint8"),
    ("words[i] = int(x)", 0, 2.0**31, OverflowError, "int32"),
    ("words[i] = math.floor(x)", 0, -(2.0**31) - 0.5, OverflowError, "int32"),
    ("small[i] = round(x)", 0, -math.inf, OverflowError, "uint8"),
    ("out[i] = x - math.floor(x)", 0, math.inf, OverflowError, "64-bit int"),
    ("small[i] = n", 256, 0, OverflowError, "uint8"),
    ("small[i] = n", -1, 0, OverflowError, "uint8"),
    ("words[i] = ns[i]", 2**31, 0, OverflowError, "int32"),
    ("out[i] = words[i] + n", 2**31, 0, OverflowError, "int32"),
    ("out[i] = np.minimum(small[i], n)", 300, 0, OverflowError, "uint8"),
    ("atomic_max(words, i, n)", 2**31, 0, OverflowError, "int32"),
    ("out[i] = n if n else np.uint64(1)", -1, 0, OverflowError, "uint64"),
    ("while n != 2: out[i] = 0", 3, 0, RuntimeError, "never end"),
    ("while xs[i] < 2 or xs[i] > 3: n += 1", 0, 9, RuntimeError, "never end"),
]
FAILING = """
def second(n):
    if n > 0:
        found = n
    return found
@kernel
def failing(i, case, ns, xs, out, small, words):
"""


def failing_kernel(directory):
    text = FAILING
    for case in range(len(FAILURES)):
        text += f"    if case == {case}: line{case}(i, ns, xs, out, small, words)\n"
    text += "    out[i] += 1000\n"
    for case, (line, *_) in enumerate(FAILURES):
        text += f"def line{case}(i, ns, xs, out, small, words):\n"
        text += f"        n, x = int(ns[i]), xs[i]\n        {line}\n"
    return load(directory, text).failing


async def test_an_item_stops_at_its_error_and_the_await_raises_it(runner, tmp_path):
    failing = failing_kernel(tmp_path)
    for case, (line, n, x, error, message) in enumerate(FAILURES):
        ns, xs = np.full(70, 2), np.full(70, 2.5)
        outputs = np.zeros(70, "int64"), np.zeros(70, "uint8"), np.zeros(70, "int32")
        expected, _ = in_python(failing, 70, case, ns, xs, *outputs)
        given = [await runner.array(each) for each in (ns, xs, *outputs)]
        await run(runner, failing.command(70, case, *given))
        assert_same(await given[2].numpy(), expected[2], line)
        ns[40], xs[40] = n, x
        given = [await runner.array(each) for each in (ns, xs, *outputs)]
        with pytest.raises(error, match=rf'kernel failing .*{message}.*kernels.py", line \d+'):
            await run(runner, failing.command(70, case, *given))
        out = await given[2].numpy()
        assert out[40] < 1000, line
        assert_same(np.delete(out, 40), np.delete(expected[2], 40), line)
    assert runner.healthy


@kernel
def truncate(i, x, small, words, out, floats):
    small[i], floats[i] = int(x[i] % 256), float(int(x[i]))
    words[i] = int(x[i])
    out[i] = int(x[i] * 2**32) if x[i] >= -(2**31) else 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
async def test_a_float_at_the_edge_of_an_integers_range_fits(runner, dtype):
    edges = [2.0**31 - 0.5, -(2.0**31) - 0.5] if dtype == "float64" else [2.0**31 - 128]
    x = np.array([*edges, -(2.0**31), -0.5, 255.9, -7.5], dtype)
    outputs = [np.zeros(len(x), each) for each in ("u1", "i4", "i8", "f8")]
    await assert_agrees(runner, truncate, len(x), x, *outputs)
    _, *results = await on_device(runner, truncate, len(x), x * np.nan, *[e + 1 for e in outputs])
    assert not np.any(results)


@kernel
def provable(i, n, x, words, out):
    for k in range(3):
        last = k
    for k in range(0, 9, n):
        out[i] += x[i] * k * 10**n + (1 << n)
    sign = 1
    if x[i] < 0:
        sign = -1
    words[i] = words[i] * sign + i + last
    out[i] += int(min(max(x[i], -5.0), 5.0))


def test_checks_that_the_arguments_prove_cannot_fail():
    def may_fail(count, n):
        return provable.command(
            count, n, buffer(count), buffer(count, "i4"), buffer(count)
        ).may_fail

    assert not may_fail(100, 2) and not may_fail(Size(1 << 31), 1)
    assert may_fail(100, 0) and may_fail(100, -1) and may_fail((1 << 31) + 1, 1)


@kernel
def ramp(index, start, out):
    out[index] = index[1] + start


@kernel
def decades(index, digits, out):
    out[index] = 10**digits + (-1) ** -digits


async def test_a_check_that_the_arguments_do_not_prove_is_made(runner):
    out = runner.zeros((3, 200), "uint8")
    await run(runner, ramp.command((3, 200), 56, out))
    with pytest.raises(OverflowError):
        await run(runner, ramp.command((3, 200), 60, out))
    assert (await out.numpy()).tolist() == [[*range(60, 256), *range(252, 256)]] * 3
    wide = runner.zeros((3, 200), "int64")
    await run(runner, decades.command((3, 200), 3, wide))
    with pytest.raises(ValueError, match="negative power"):
        await run(runner, decades.command((3, 200), -3, wide))
    assert (await wide.numpy() == 999).all()


async def test_an_error_stops_what_depends_on_it_in_a_graph(runner):
    g, state = Graph(), runner.zeros((2, 2), "int64")
    g.add(decades.command((2, 2), -1, power := g.zeros((2, 2), "int64")))
    g.add(copy(power, state))
    with pytest.raises(ValueError, match="negative power"):
        await g.run(runner)
    assert not (await state.numpy()).any()


def test_a_loop_that_may_never_end_is_not_compiled_away(tmp_path):
    script = """
        import os, threading, anyio, numpy as np
        from runtime import Runner, kernel

        @kernel
        def count_by_twos(i, x):
            n = x[i]
            while n != 1:
                n += 2
            x[i] = n

        async def main():
            async with Runner("thread") as runner:
                queue = runner.queue()
                for start in (2**64 - 5, 0):
                    x = await runner.array(np.uint64([start]))
                    await queue.submit(count_by_twos.command(1, x))
                    print(await x.numpy(), flush=True)
                    threading.Timer(0.5, os._exit, [0]).start()

        anyio.run(main)
    """
    assert python(script, tmp_path).stdout == "[1]\n"


@kernel
def labels(i, result):
    result.combine(i * 1_000_000)


async def test_a_python_int_must_fit_a_reducers_result(runner):
    out = runner.zeros((), "int32")
    await run(runner, labels.command(2000, Max(out)))
    assert await out.numpy() == 1_999_000_000
    with pytest.raises(OverflowError, match="int32"):
        await run(runner, labels.command(3000, Max(out)))


def test_a_reducer_that_could_fail_is_refused():
    @reducer(identity=1)
    def Power(a, b):
        return a**b

    with pytest.raises(KernelError, match=r"(?s)reducer cannot raise.*ValueError.*a\*\*b"):
        reduce(buffer(4, "int64"), Power(buffer((), "int64")))


@kernel
def assign(i, value, y):
    y[i] = value


@kernel
def scale(i, factor, y):
    y[i] *= factor


@kernel
def masked(i, value, y):
    y[i] = y[i] if y[i] > 0 else value


@kernel
def capped(i, cap, y):
    y[i] = min(cap if y[i] > cap else y[i], cap)


@kernel
def offer(i, value, result):
    result.combine(value)


@reducer(identity=1e10)
def Least(a, b):
    return min(a, b)


HALF, SINGLE = buffer(4, "float16"), buffer(4, "float32")
TOO_LARGE = [
    lambda: fill(HALF, 70_000),
    lambda: fill(HALF, -65_520.0),
    lambda: fill(HALF, Size(70_000)),
    lambda: fill(SINGLE, np.float64(1e39)),
    lambda: fill(buffer(4, "float64"), 10**400),
    lambda: fill(buffer(4, "bfloat16"), 1e39),
    lambda: fill(buffer(4, "complex64"), complex(math.inf, 1e39)),
    lambda: assign.command(4, 70_000, HALF),
    lambda: assign.command(4, Size(70_000), HALF),
    lambda: assign.command(4, np.float32(70_000), HALF),
    lambda: scale.command(4, 1e300, SINGLE),
    lambda: masked.command(4, -1e300, SINGLE),
    lambda: offer.command(4, 1e5, Min(HALF[0])),
    lambda: kernel(lambda i, y: put(y, i, 70_000.0)).command(4, HALF),
    lambda: kernel(lambda i, y: put(y, i, y[i] * 1e300)).command(4, SINGLE),
    lambda: Least(HALF[0]),
]


def put(y, i, value):
    y[i] = value


@pytest.mark.parametrize("make", TOO_LARGE)
def test_a_finite_value_that_would_become_infinite_is_refused(make):
    with pytest.raises(ValueError, match=r"too large for|would be infinite in"):
        make()


def test_values_that_fit_or_are_already_infinite_are_taken():
    for value in (65_519.0, math.inf, -math.inf, math.nan):
        assert fill(HALF, value).writes == assign.command(4, value, HALF).writes == (HALF,)
    assert scale.command(4, 1e5, HALF).writes == (HALF,)
    assert capped.command(4, 1e300, SINGLE).writes == (SINGLE,)
    assert offer.command(4, 1e300, Sum(buffer((), "float64"))).writes


async def test_copy_raises_for_a_value_beyond_its_targets_range(runner):
    half, small = runner.zeros(3, "float16"), runner.zeros(2, "uint8")
    await run(runner, copy(await runner.array([65_519, -np.inf, np.nan]), half))
    assert_same(await half.numpy(), np.float16([65_504, -np.inf, np.nan]))
    source = await runner.array([1.0, -70_000, 1.0])
    for command in (copy(source, half), fill(half, source[1])):
        with pytest.raises(ValueError, match="too large for float16"):
            await run(runner, command)
    with pytest.raises(OverflowError, match="uint8"):
        await run(runner, copy(await runner.array(np.uint32([1, 256])), runner.zeros(2, "uint8")))
    await run(runner, copy(await runner.array(np.uint32([1, 255])), small))
    assert (await small.numpy()).tolist() == [1, 255]
    assert not copy(half, runner.zeros(3, "float32")).may_fail
