"""Array work. Each is one function of a namespace, for us and the peers alike."""

import itertools
from functools import partial

import numpy as np

from benchmarks.cases import case
from benchmarks.harness import OURS
from benchmarks.peers import Work
from runtime import Sum, kernel, reduce
from scheduler import Graph

BRANCHES = 8


def count(n):
    return f"2^{n.bit_length() - 1}" if n >= 4096 and n.bit_count() == 1 else f"{n:,}"


def lengths(bench):
    largest = 1 << (28 if bench.gpu else 26)
    return bench.sizes(999, small=1 << 12, medium=[100_003, 1 << 20], large=largest)


@kernel
def scale_and_add(i, a, x, y, out):
    out[i] = a * x[i] + y[i]


@kernel
def decay(i, y, x, out):
    out[i] = y[i] * 0.75 + x[i]


@kernel
def square(i, x, out):
    out[i] = x[i] * x[i]


@kernel
def gap(i, a, b, total):
    total.combine(a[i] - b[i])


@kernel
def feature(i, x, scale, out):
    out[i] = np.tanh(x[i] * scale) ** 2


def neighbours(p, i, j):
    """The sum of the four, with zeros beyond the border."""
    height, width = p.shape
    up, down = p[i - 1, j] if i > 0 else 0, p[i + 1, j] if i < height - 1 else 0
    return up + down + (p[i, j - 1] if j > 0 else 0) + (p[i, j + 1] if j < width - 1 else 0)


def shifted_neighbours(xp, p):
    z = xp.pad(p)
    return z[:-2, 1:-1] + z[2:, 1:-1] + z[1:-1, :-2] + z[1:-1, 2:]


@kernel
def smooth(index, p, out):
    i, j = index
    out[i, j] = 0.25 * neighbours(p, i, j)


def like(g, buffer):
    return g.zeros(buffer.shape, buffer.dtype)


def smoothed(g, image, steps):
    for _ in range(steps):
        g.add(smooth.command(image.shape, image, image := like(g, image)))
    return image


def build_features(g, x):
    sums = g.zeros(BRANCHES, "float32")
    for branch in range(BRANCHES):
        g.add(feature.command(x.shape, x, branch + 1, mapped := like(g, x)))
        g.add(reduce(mapped, Sum(sums[branch])))
    g.output("sums", sums)


def features(xp, x):
    return xp.stack([(xp.tanh(x * (branch + 1)) ** 2).sum(-1) for branch in range(BRANCHES)])


@case
async def service(bench):
    for size, n in bench.sizes(999, small=[1000, 16_384], medium=1_000_003):
        work = Work(features, uploaded=[bench.random(n)], loops="features")
        row = bench.row(f"Request: {n:,} host values, 8 maps and sums", size, headline=n == 16_384)
        await row.compare(work, build_features, stages=True)
        if n != 16_384 and not bench.quick:
            continue
        requests = 32 * (1 if bench.quick else 10)
        crowded = bench.row(
            f"Request: {n:,} host values, from 32 clients", size, per=requests, headline=True
        )
        await crowded.compare(work, build_features, clients=32)
        if bench.gpu:
            row.target(2, "the fastest awaited peer", role="awaited")
            crowded.target(1.3, "the fastest polling peer", "polled")
            crowded.target(6, "the fastest peer in to_thread", "to_thread")


@case
async def images(bench):
    def build(g, *pictures):
        sums = g.zeros(len(pictures), "float32")
        for k, picture in enumerate(pictures):
            g.add(reduce(smoothed(g, picture, 8), Sum(sums[k])))
        g.output("sums", sums)

    def function(xp, *pictures):
        sums = []
        for p in pictures:
            for _ in range(8):
                p = 0.25 * shifted_neighbours(xp, p)
            sums.append(p.sum())
        return xp.stack(sums)

    for size, (number, side) in bench.sizes(
        (2, 8), small=(4, 50), medium=(16, 256), large=(4, 2000)
    ):
        heights = [side * (24 + k) // 32 for k in range(number)]
        work = Work(function, [bench.random((height, side)) for height in heights], loops="images")
        row = bench.row(
            f"{number} images {side} wide, 8 stencils and a sum each", size, headline=side == 256
        )
        await row.compare(work, build, stages=True)
        if bench.gpu and side == 256:
            row.target(5, "the fastest awaited peer", role="awaited")


@case
async def chain(bench):
    def build(g, x):
        y = x
        for _ in range(128):
            g.add(decay.command(x.shape, y, x, y := like(g, x)))
        g.output("sum", g.sum(y))

    def function(xp, x):
        y = x
        for _ in range(128):
            y = y * 0.75 + x
        return y.sum()

    for size, n in bench.sizes(99, small=1024, medium=100_003, large=1 << 22):
        row = bench.row(
            f"128 element-wise steps and a sum, {count(n)}", size, headline=size == "large"
        )
        await row.compare(Work(function, [bench.random(n)], loops="chain"), build, stages=True)
        if bench.gpu and size == "small":
            row.target(1, "torch.compile with a CUDA graph", "torch.compile graph")
            row.target(8, "the chain unfused", f"{OURS}, replay")


@case
async def maps(bench):
    def build(g, x, y):
        g.add(square.command(x.shape, x, xx := like(g, x)))
        g.add(square.command(y.shape, y, yy := like(g, y)))
        g.add(gap.command(x.shape, xx, yy, Sum(total := g.zeros((), "float32"))))
        g.output("total", total)

    def function(xp, x, y):
        return (x * x - y * y).sum()

    for size, n in bench.sizes(999, small=5000, medium=1 << 20, large=1 << 24):
        arrays = [bench.random(n), bench.random(n) / 2]
        row = bench.row(f"sum(x*x - y*y) as three steps, {count(n)}", size)
        await row.compare(Work(function, arrays, loops="squares"), build, stages=True)
        if bench.wants("dask"):
            with row.attempt("dask"):
                from dask.array import from_array

                lazy = function(None, *(from_array(a, 1 << 19, name=False) for a in arrays))
                await row.blocking_peer("dask.array", lazy.compute)
        if not bench.gpu and size == "large":
            row.target(1, "a Numba parallel loop, inline", "numba parallel, inline")


@case
async def axpy(bench):
    def build(g, x, y, _):
        g.add(scale_and_add.command(x.shape, 2.0, x, y, out := like(g, x)))
        g.output("out", out, on="device")

    for size, n in lengths(bench):
        # Our result comes from a pool, so the peers that can write into an old one are given one.
        arrays = [bench.random(n), bench.random(n), np.empty(n, "float32")]
        work = Work(lambda xp, x, y, out: xp.axpy(2, x, y, out), arrays, loops="axpy", fetch=False)
        row = bench.row(f"axpy, {count(n)}", size, headline=size == "large")
        await row.compare(work, build)
        if bench.gpu and size == "large":
            row.target(0.95, "PyTorch", "torch eager")


@case
async def reductions(bench):
    def statistics(xp, x):
        return xp.stack([x.sum(), x.min(), x.max()])

    for size, n in lengths(bench):
        x = bench.random(n)
        alone = bench.row(f"Sum, {count(n)}", size)
        await alone.compare(Work(lambda xp, x: x.sum(), [x], loops="total"))
        row, work = (
            bench.row(f"Sum, min and max, {count(n)}", size, headline=n == 1 << 20),
            Work(statistics, [x], loops="statistics"),
        )
        await row.compare(work, stages=True)
        if bench.gpu:
            row.target(1.05 if size == "large" else 2.5, "the fastest awaited peer", role="awaited")
        if bench.gpu and size == "large":
            alone.target(0.95, "PyTorch", "torch eager")


@case
async def axes(bench):
    def function(name, axis, xp, x):
        return getattr(x, name)(axis)

    for size, shape in bench.sizes((5, 33), large=[(32, 1 << 20), (1 << 20, 32), (4096, 4096)]):
        x = bench.random(shape)
        for name, axis in itertools.product(["sum", "argmax"], [0, 1]):
            row = bench.row(
                f"{name}(axis={axis}), {' x '.join(map(count, shape))}",
                size,
                rtol=1e-3 * (name == "sum"),
            )
            work = Work(partial(function, name, axis), [x], fetch=False)
            # Each is one library call, which leaves torch.compile nothing to fuse.
            await row.compare(work, only=["numpy", "cupy", "torch", "jax.jit"])
            if bench.gpu:
                row.target(0.9, "PyTorch", "torch eager")


@case
async def sizes(bench):
    n, most = (1 << 6, 1 << 12) if bench.quick else (1 << 12, 1 << 24)
    row = bench.row(f"A plan for up to {count(most)} values, run at {count(n)}")
    varying, fixed, x = Graph(), Graph(), bench.random(n)
    build_features(varying, varying.input("x", varying.size(most), "float32"))
    build_features(fixed, fixed.input("x", n, "float32"))
    await row.plan(varying, {"x": x})
    await row.plan(fixed, {"x": x}, f"{OURS}, fixed size")
    row.target(1 / 1.5, "a plan of fixed size", "fixed size")


@case
async def upload(bench):
    if not bench.gpu:
        return
    values = bench.rng.integers(256, size=1 << (16 if bench.quick else 28), dtype="uint8")
    row = bench.row(f"Upload {count(len(values))} bytes of ordinary memory")

    async def ours():
        array = await bench.runner.array(values)
        await bench.runner.barrier()
        return array

    await row.time(OURS, ours, "ours")
    if bench.wants("torch"):
        with row.attempt("torch"):
            import torch

            def theirs():
                tensor = torch.from_numpy(values).cuda()
                torch.cuda.synchronize()
                return tensor

            await row.time("torch", theirs, "inline", lambda tensor: tensor.cpu().numpy())
    row.target(2, "PyTorch", "torch")
