"""Items that the host runs in lockstep compute what they would one at a time."""

import math

import numpy as np
import pytest
from oracle import assert_agrees, assert_same, in_python, run
from samples import axpy, buffer

from runtime import ArgMax, Sum, atomic_add, kernel, normal, reduce, reducer
from runtime.backends.interface import gpu_target, host_target
from runtime.language.analysis.lockstep import NARROW_STRIP, WIDE_STRIP
from runtime.lowlevel import fuse
from scheduler import Graph
from scheduler.passes import prepare

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def clamped(image, i, j):
    return image[min(max(i, 0), image.shape[0] - 1), min(max(j, 0), image.shape[1] - 1)]


def filtered(image, weights, i, j):
    radius, total = len(weights) // 2, np.float32(0)
    for down in range(len(weights)):
        row = i + down - radius
        for across in range(len(weights) - 1, -1, -1):
            total += weights[down] * weights[across] * clamped(image, row, j + across - radius)
    return total


@kernel
def loops(index, image, weights, out, visits):
    i, j = index
    out[index] += filtered(image, weights, i, j)
    previous, positive, last = np.float32(1), 0, -1
    for last in range(i % 3, len(weights)):  # empty in some rows
        value = clamped(image, i, j + last)
        if value > 0:
            positive += 1
            atomic_add(visits, index, 1)
        out[index] += value * previous
        previous = value
    for k in range(len(weights)):
        if weights[k] > image[index]:
            break
        positive += 10
    for k in range(j % 4):
        positive += 100 * k
    out[index] += positive + last


async def test_loops_of_every_kind_at_every_width(runner):
    for shape, taps in ((7, 36), 5), ((6, 37), 2), ((5, 111), 3), ((3, 20), 3), ((2, 70), 0):
        arguments = floats(*shape), floats(taps), floats(*shape), np.zeros(shape, "int32")
        await assert_agrees(runner, loops, shape, *arguments)


@kernel
def product(i, matrix, x, y):
    total = np.float32(0)
    for k in range(len(x)):
        total += matrix[i, k] * x[k]
    y[i] += total


async def test_rows_of_their_own(runner):
    for rows, columns in (7, 80), (21, 80), (21, 3):
        await assert_agrees(
            runner, product, rows, floats(rows, columns), floats(columns), floats(rows)
        )


@kernel
def drawn(i, seed, out):
    """The call into the library is a step of its own, between two that are vectors."""
    whole = math.fmod(100 * normal(seed, i), 7.0)
    out[i] = whole + normal(seed, i, int(whole))


async def test_values_cross_a_library_call(runner):
    await assert_agrees(runner, drawn, 75, 3, np.zeros(75))


@kernel
def gathered(i, table, keys, x, passes, out):
    out[i] = 1
    value = table[keys[i]]
    for k in range(passes):
        value += x[i + k]
        out[i] = value


async def test_a_bad_index_stops_only_its_own_item(runner):
    keys = RANDOM.integers(-5, 5, 2500)
    keys[[3, 40, 2499]] = 5
    arguments = floats(5), keys, floats(2502), 4, np.zeros(2500, "float32")
    (*_, expected), failed = in_python(gathered, 2500, *arguments)
    given = [await runner.array(a) if isinstance(a, np.ndarray) else a for a in arguments]
    assert failed
    with pytest.raises(IndexError, match="kernel gathered indexed"):
        await run(runner, gathered.command(2500, *given))
    assert_same(await given[-1].numpy(), expected)


@reducer(identity=0.0)
def Rounded(a, b):
    return a + b


@kernel
def blur(index, image, weights, out, taps):
    i, j = index
    for k in range(len(weights)):
        tap = weights[k] * clamped(image, i + k - 1, j + k - 1)
        out[index] += tap
        taps.combine(tap)


async def test_fusing_with_a_loop_keeps_the_order_of_folding(runner):
    shape = 45, 301
    image, weights = await runner.array(floats(*shape)), await runner.array(floats(3))
    results = []
    for fused in (False, True):
        out, sums, peak = (runner.zeros(*a) for a in ((shape, "f4"), (2, "f4"), ((), "i8")))
        commands = [
            blur.command(shape, image, weights, out, Rounded(sums[0])),
            reduce(out, Rounded(sums[1])),
            reduce(out, ArgMax(peak)),
        ]
        await run(runner, *([fuse(commands)] if fused else commands))
        values, totals = await out.numpy(), await sums.numpy()
        assert await peak.numpy() == values.argmax()
        np.testing.assert_allclose(totals, values.sum(dtype="f8"), atol=0.05)
        results.append(totals)
    assert_same(*results)


@kernel
def library_call(i, x, y):
    y[i] = np.hypot(x[i], 2)


@kernel
def count(i, matrix, y):
    for k in range(matrix.shape[1]):
        y[i] += matrix[i, k] > 0


def mixed(x, y, z, total):
    steps = [axpy.command(x.shape, 0.5, y, z) for _ in range(5)]
    return [library_call.command(x.shape, x, y), *steps, reduce(z, Sum(total))]


async def test_a_scalar_part_among_vector_ones(runner):
    x, results = await runner.array(floats(1000)), []
    for fused in (False, True):
        y, z, total = runner.zeros(1000, "f4"), runner.zeros(1000, "f4"), runner.zeros((), "f4")
        commands = mixed(x, y, z, total)
        await run(runner, *([fuse(commands, {y.storage})] if fused else commands))
        results.append((await z.numpy(), await total.numpy()))
    for pair in zip(*results, strict=True):
        assert_same(*pair)


@kernel
def attraction(i, positions, first, forces):
    total, nearest = np.zeros(3, np.float32), np.zeros(40, np.float32)
    for j in range(first, len(positions)):
        if j == i:
            continue
        gap = positions[j] - positions[i]
        for k in range(3):
            total[k] += gap[k] / (gap * gap).sum()
    for j in range(40):
        nearest[j] = total[0] * j
    forces[i] = total + nearest[first % 40]


@pytest.mark.parametrize(("count", "first"), [(1, 0), (75, 0), (75, 80), (75, -3)])
async def test_vectors_guards_and_private_arrays_in_a_strip(runner, count, first):
    await assert_agrees(runner, attraction, count, floats(count, 3), first, floats(count, 3))
    command = attraction.command(count, buffer((count, 3)), first, buffer((count, 3)))
    assert command.program.strip == WIDE_STRIP


def test_which_kernels_run_in_strips():
    x, y, z, total = (buffer(shape, "float32") for shape in (99, 99, 99, ()))
    image, out, visits = (buffer((99, 99), dtype) for dtype in ("float32", "float32", "int32"))
    assert loops.command((99, 99), image, x, out, visits).program.strip == WIDE_STRIP
    assert gathered.command(99, x, buffer(99, "int64"), y, 1, z).program.strip == WIDE_STRIP
    assert fuse(mixed(x, y, z, total)).program.strip == WIDE_STRIP
    assert product.command(99, image, x, y).program.strip == NARROW_STRIP
    assert not count.command(99, image, y).program.strip
    assert not fuse(mixed(x, y, z, total)[1:]).program.strip


@kernel
def smear(index, image, weights, out):
    out[index] = filtered(image, weights, *index)


@pytest.mark.parametrize(
    ("gpu", "kept", "launches"), [(False, True, 3), (False, False, 2), (True, True, 1)]
)
def test_the_host_fuses_a_stencil_only_where_that_saves_memory(gpu, kept, launches):
    g, shape = Graph(), (64, 64)
    image, outs = g.input("image", shape, "float32"), [g.zeros(shape, "float32") for _ in range(2)]
    for taps, out in zip((3, 5), outs, strict=True):
        g.add(smear.command(shape, image, g.constant(floats(taps)), out))
    g.output("first", outs[0], on="device")
    g.output("sum", g.sum(outs[1]), on="device")
    if kept:
        g.output("second", outs[1], on="device")
    dag = prepare(g.snapshot(), (gpu_target if gpu else host_target)(4), optimize=True)
    names = [getattr(node.command, "names", ()) for node in dag]
    assert sum(bool({"smear", "reduce"} & set(each)) for each in names) == launches
