"""Stencils, fused reductions, selections, scans, sorts and products, written as NumPy."""

import time

import numpy as np

from benchmarks.cases import case
from benchmarks.cases.arrays import count
from benchmarks.harness import OURS
from benchmarks.peers import Work
from runtime import kernel
from scheduler import Graph

COMPILERS = "torch.compile graph", "jax.jit"
EAGER = ["numpy", "cupy", "torch eager"]


def diffused(xp, u):
    middle = u[1:-1, 1:-1]
    return middle + 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * middle)


@kernel
def diffuse(index, u, out):
    i, j = index[0] + 1, index[1] + 1
    around = u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1]
    out[index] = u[i, j] + 0.2 * (around - 4 * u[i, j])


@case
async def stencil(bench):
    def by_hand(g, u):
        out = g.zeros(u[1:-1, 1:-1].shape, u.dtype)
        g.add(diffuse.command(out.shape, u, out))
        g.output("out", out, on="device")

    for size, side in bench.sizes(9, medium=300, large=3000):
        row = bench.row(f"A stencil of shifted slices, {side} x {side}", size)
        await row.compare(Work(diffused, [bench.random((side, side))], fetch=False), by_hand)


def nearest(xp, queries, points):
    return ((queries[:, None] - points) ** 2).sum(-1).argmin(1)


def softmax(xp, x):
    powers = xp.exp(x - xp.amax(x, -1)[:, None])
    return powers / powers.sum(-1)[:, None]


def layer_norm(xp, x):
    centred = x - x.mean(-1)[:, None]
    return centred / xp.sqrt((centred * centred).mean(-1) + 1e-5)[:, None]


@case
async def rows(bench):
    compilers = COMPILERS if bench.gpu else ["jax.jit"]
    for size, (n, width) in bench.sizes((40, 9), medium=(256, 256), large=(8192, 1024)):
        x, points = bench.random((n, width)), bench.random((n * 4, 16))
        for name, work in {
            f"Softmax, {n} x {width}": Work(softmax, [x], fetch=False),
            f"Layer norm, {n} x {width}": Work(layer_norm, [x], fetch=False),
            f"Nearest of {n * 4:,} by differences, 32 queries": Work(
                nearest, [points[:32], points]
            ),
        }.items():
            row = bench.row(name, size, atol=1e-5)
            await row.compare(work)
            row.target(1, " and ".join(compilers), *compilers, role="awaited")


@case
async def order(bench):
    for size, n in bench.sizes(99, small=1 << 12, medium=1 << 20, large=1 << 24):
        x = (bench.rng.permutation(n) / n).astype("float32")  # with no ties
        for name, function, fetch, on_gpu in [
            ("Top 10 of", lambda xp, x: xp.top_k(x, 10), True, 2),
            ("x[x > 0.5],", lambda xp, x: x[x > 0.5], False, 1 if size == "large" else 2),
            ("cumsum,", lambda xp, x: (x - 0.25).cumsum(0), False, 0.8),
            ("Stable argsort,", lambda xp, x: xp.argsort(x), False, 0.5),
        ]:
            row = bench.row(f"{name} {count(n)}", size, rtol=0.05 * (name == "cumsum,"))
            await row.compare(Work(function, [x], fetch=fetch), only=EAGER)
            peer = "torch" if bench.gpu else "numpy"
            row.target(on_gpu if bench.gpu else 1, peer, peer, role="awaited")


@case
async def product(bench):
    for size, n in bench.sizes(9, large=4096 if bench.gpu else 1024):
        row = bench.row(f"A product, {n} x {n}", size)
        arrays = [bench.random((n, n)) for _ in range(2)]
        await row.compare(Work(lambda xp, a, b: a @ b, arrays, fetch=False), only=EAGER)
        row.target(0.95, "PyTorch", "torch", role="awaited")


@case
async def building(bench):
    steps = 10 if bench.quick else 2500
    row, g = bench.row(f"Build {4 * steps:,} operations", unit="s"), Graph()
    x = g.input("x", 1000, "float32")

    def step(y):
        return np.tanh(y * 0.5 + x) - 1

    y, start = step(x), time.perf_counter()
    for _ in range(steps):
        y = step(y)
    row.record(OURS, seconds := time.perf_counter() - start, "ours")
    row.limit("seconds", seconds, 1)
