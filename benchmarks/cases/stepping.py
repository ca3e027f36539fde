"""Time-stepping stencils written as NumPy, whose steps are too short to launch one by one."""

from functools import partial

import numpy as np

from benchmarks.cases import case
from benchmarks.cases.arrays import shifted_neighbours
from benchmarks.peers import Work


def curvature(xp, u):
    return shifted_neighbours(xp, u) - 4 * u


def heat(steps, xp, u, _):
    return xp.repeat(lambda u: (u + 0.2 * curvature(xp, u),), (u,), steps)[0]


def waves(steps, xp, u, _):
    def step(u, before):
        return 2 * u - before + 0.25 * curvature(xp, u), u

    return xp.repeat(step, (u, u), steps)[0]


@case
async def stepping(bench):
    steps = 3 if bench.quick else 200
    for name, function in ("Heat", heat), ("Wave", waves):
        for size, side in bench.sizes(9, small=100, medium=[250, 500]):
            row = bench.row(
                f"{name} equation, {side} x {side}, a step",
                size,
                per=steps,
                atol=1e-4,
                headline=function is heat and side == 250,
            )
            arrays, loops = [bench.random((side, side)), np.array([steps])], function.__name__
            await row.compare(
                Work(partial(function, steps), arrays, loops=loops, fetch=False, repeats=True)
            )
            row.target(3 if bench.gpu else 1, "jax.jit", "jax.jit", role="awaited")
