"""The examples' own graphs."""

import itertools
import math
from functools import partial

import conjugate_gradient
import histogram as histogram_example
import image_pipeline
import monte_carlo
import numpy as np
import particles
from PIL import Image

from benchmarks.cases import case
from benchmarks.cases.arrays import count, neighbours, shifted_neighbours
from benchmarks.harness import OURS
from benchmarks.peers import Work, ours
from runtime import kernel
from scheduler import Graph

BLURS = [
    image_pipeline.gaussian(sigma).tolist()
    for sigma in (image_pipeline.FINE, image_pipeline.COARSE, image_pipeline.SHADE)
]


def photo_of(width, height):
    sample = Image.fromarray(image_pipeline.load(image_pipeline.SAMPLE))
    return np.array(sample.resize((width, height)))


def drawing(xp, photo):
    def separable(image, across, down):
        return xp.correlate(xp.correlate(image, across, 1), down, 0)

    def edges(image):
        slope, spread = [-1.0, 0.0, 1.0], [1.0, 2.0, 1.0]
        return xp.sqrt(separable(image, slope, spread) ** 2 + separable(image, spread, slope) ** 2)

    def normalised(image):
        low = image.min()
        return (image - low) / (image.max() - low)

    fine, coarse, shade = [separable(photo, weights, weights) for weights in BLURS]
    ink = xp.clip(1.2 * normalised(edges(fine)) + 0.5 * normalised(edges(coarse)), None, 1)
    return xp.to_bytes(255 * (0.6 + 0.4 * normalised(shade)) * (1 - ink) + 0.5)


@case
async def pipeline(bench):
    for size, shape in bench.sizes(
        (20, 16), small=(160, 120), medium=(512, 512), large=(1920, 1080)
    ):
        inputs = {"photo": (photo := photo_of(*shape))}
        row = bench.row(
            "Image pipeline, {} x {}".format(*shape), size, atol=1, headline=size == "medium"
        )
        await row.plan(g := image_pipeline.build(Graph(), photo.shape), inputs)
        await row.stages(g, inputs)
        g, side = Graph(), 2 * max(shape)
        image_pipeline.build(g, (g.size(side), g.size(side)))
        await row.plan(g, inputs, f"{OURS}, the service's plan for any size", instances=1)
        await row.peers(Work(drawing, uploaded=[photo], loops="drawing"))


@case
async def stream(bench):
    photo = photo_of(*(20, 16) if bench.quick else (1920, 1080))
    row = bench.row("Streaming {1} x {0}, a frame".format(*photo.shape), per=12, rtol=0)
    plan = await row.compile(image_pipeline.build(Graph(), photo.shape), instances=3)

    async def last_picture(depth):
        async with plan.map(itertools.repeat({"photo": photo}, row.per), depth) as results:
            return [outputs async for outputs in results][-1]["picture"]

    await row.time(OURS, partial(last_picture, 3), "ours")
    await row.time(f"{OURS}, one frame in flight", partial(last_picture, 1))


@case
async def histogram(bench):
    for size, n in bench.sizes(20_001, small=10_000, medium=1_000_003, large=1 << 26):
        values = bench.rng.integers(256, size=n, dtype="uint8")
        row = bench.row(f"Histogram, {count(n)} bytes", size, rtol=0)
        await row.plan(histogram_example.build(n), {"values": await bench.runner.array(values)})
        work = Work(lambda xp, values: xp.bincount(values), [values], loops="histogram")
        # torch.bincount reads its input's maximum on the host, so no CUDA graph can hold it.
        await row.peers(work, only=["numpy", "numba", "cupy", "torch eager", "jax.jit"])
        if bench.gpu:
            row.target(1, "CuPy and PyTorch", "cupy", "torch")


@kernel
def laplace(index, p, q, pq):
    i, j = index
    q[i, j] = value = 4 * p[i, j] - neighbours(p, i, j)
    pq.combine(p[i, j] * value)


def solution(iterations, xp, b, _):
    def step(x, r, p, rr):
        q = 4 * p - shifted_neighbours(xp, p)
        length = rr / (p * q).sum()
        x, r = x + length * p, r - length * q
        next_rr = (r * r).sum()
        return x, r, r + next_rr / rr * p, next_rr

    return xp.iterate(step, (xp.zeros_like(b), b, b, (b * b).sum()), iterations)[0].sum()


@case
async def solver(bench):
    for size, side in bench.sizes(8, small=100, medium=256, large=2048):
        iterations = 5 if bench.quick else 200 if bench.gpu else 20 if size == "large" else 50
        g, b = Graph(), bench.rng.random((side, side))
        x = conjugate_gradient.build(g, b.shape, partial(laplace.command, b.shape))
        g.output("sum", g.sum(x))
        inputs = {"b": await bench.runner.array(b), "tolerance": 0.0, "limit": iterations}
        row = bench.row(
            f"Conjugate gradient, {side} x {side}, an iteration",
            size,
            per=iterations,
            output="sum",
            headline=size == "medium",
        )
        await row.plan(g, inputs)
        await row.stages(g, inputs)
        function, arrays, g = partial(solution, iterations), [b, np.array([iterations])], Graph()
        g.output("sum", function(ours(g), g.buffer(inputs["b"]), None))
        await row.plan(g, name=f"{OURS}, with no kernel by hand")
        await row.peers(Work(function, arrays, loops="conjugate_gradient", iterates=True))
        if bench.gpu and size != "small":
            row.target(1 if size == "large" else 2.6, "the fastest awaited peer", role="awaited")


def total_price(paths, xp, seed):
    values = []
    for k, (spot, volatility, years) in enumerate(monte_carlo.BOOKS):
        drift = (monte_carlo.RATE - volatility**2 / 2) * years
        final = spot * xp.exp(drift + volatility * math.sqrt(years) * xp.normal(seed, k, paths))
        payoff = sum([xp.clip(final - strike, 0, None) for strike in monte_carlo.STRIKES])
        values.append(math.exp(-monte_carlo.RATE * years) * payoff.mean())
    return xp.stack(values).sum()


@case
async def pricing(bench):
    for size, paths in bench.sizes(1000, small=10_000, large=1 << 20):
        # Each side draws from a generator of its own, so they agree only statistically.
        row = bench.row(
            f"Monte Carlo, 10 books of {count(paths)} paths",
            size,
            rtol=6 / paths**0.5,
            output="total",
            headline=size == "large",
        )
        g, inputs = monte_carlo.build(paths), {"seed": 1}
        await row.plan(g, inputs)
        await row.stages(g, inputs)
        function, books = partial(total_price, paths), len(monte_carlo.BOOKS)
        await row.peers(Work(function, [np.array([paths])], loops="prices", generators=books))
        if bench.gpu and size == "large":
            row.target(1, "the fastest awaited peer", role="awaited")


def leapfrog(dt, xp, positions, velocities, masses, steps):
    def step(positions, velocities, left):
        positions = positions + dt / 2 * velocities
        gaps = [axis[None] - axis[:, None] for axis in positions.T]
        squared = sum([gap * gap for gap in gaps]) + particles.SOFTENING
        pulls = masses / (squared * xp.sqrt(squared))
        velocities = velocities + dt * xp.stack([(pulls * gap).sum(1) for gap in gaps], 1)
        return positions + dt / 2 * velocities, velocities, left - 1

    return xp.iterate(step, (positions, velocities, steps[0]), 1 << 30)[0]


@case
async def bodies(bench):
    for size, n in bench.sizes(9, small=200, medium=1000, large=4096):
        stars, steps = particles.cluster(n), 2 if bench.quick else 4 if size == "large" else 20
        row = bench.row(
            f"N-body, {n:,} stars, a step", size, per=steps, output="positions", atol=1e-4
        )
        inputs = {name: await bench.runner.array(values) for name, values in stars.items()}
        await row.plan(particles.build(n, dt=0.01), inputs | {"steps": steps})
        arrays = [*stars.values(), np.array([steps])]
        await row.peers(Work(partial(leapfrog, 0.01), arrays, loops="leapfrog", iterates=True))
        row.target(1, "jax.jit and Numba", "jax.jit", "numba")


@case
async def search(bench):
    def nearest(xp, queries, coordinates, halves):
        return (queries @ coordinates - halves).argmax(1)

    for size, (batch, n) in bench.sizes(
        (3, 99), small=(1, 1000), medium=(37, 10_000), large=(256, 100_000)
    ):
        points = bench.rng.standard_normal((n, 16), "float32")
        queries = points[:batch] + bench.random((batch, 16)) / 10  # so that there is no near tie
        row = bench.row(
            f"Nearest of {n:,} points, batch of {batch}", size, rtol=0, headline=size == "large"
        )
        await row.compare(Work(nearest, [points.T.copy(), (points**2).sum(1) / 2], [queries]))
        if bench.gpu and size == "large":
            row.target(1.5, "the fastest awaited peer", role="awaited")


@case
async def interop(bench):
    if not bench.wants("torch"):
        return
    batch = 8 if bench.quick else 1024
    row = bench.row(
        f"A product and a PyTorch model between kernels, {batch:,} rows",
        "medium",
        atol=1e-3,
        headline=True,
    )
    with row.attempt("torch"):
        import pytorch_stage
        import torch

        projection, model = pytorch_stage.random_model(bench.runner)

        def chances(xp, x, projection):
            return model(torch.log1p(x.abs()).copysign(x) @ projection).softmax(1)

        model.requires_grad_(False)
        x = bench.random((batch, pytorch_stage.FEATURES)) - 0.5
        await row.plan(pytorch_stage.build(batch, projection, model), {"x": x})
        await row.peers(Work(chances, [projection], [x]), only=["torch"])
        if bench.gpu:
            row.target(1, "PyTorch's CUDA graph", "torch graph", "torch.compile graph")
