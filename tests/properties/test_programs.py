"""Random programs equal their serial NumPy meaning, however they are lowered."""

import random

import anyio
import numpy as np
import pytest
from support import add, bump, same, shift

from runtime import Max, Sum, copy, fill, host_task, kernel, read, reduce
from scheduler import Graph
from scheduler.planning import lowering

WIDTH = 96


@kernel
def blend(i, x, y):
    if x[i] % 3 == 0:
        y[i] = x[i] - y[i]


@kernel
def mirror(i, x, y):
    y[i] = x[len(x) - 1 - i] * 3


def negate(x, y):
    y[:] = -x


class Program:
    """Builds a graph, and beside it the same steps as NumPy statements."""

    def __init__(self, rng, state, steps, tasks):
        self.rng, self.graph, self.tasks = rng, Graph(), tasks
        g = self.graph
        self.buffers = {f"t{n}": g.zeros(WIDTH, "int64") for n in range(rng.randint(3, 14))}
        self.buffers["state"] = state
        self.writable = list(self.buffers)
        self.buffers["x"] = g.input("x", WIDTH, "int64")
        self.written = ["state"]
        self.statements = [self.step() for _ in range(steps)]
        self.outputs = sorted(set(rng.choices(self.written, k=3)))
        for name in self.outputs:
            g.output(name, self.buffers[name])

    def step(self, depth=0):
        rng, g = self.rng, self.graph
        count = rng.choice([WIDTH, WIDTH, WIDTH, 32])
        target = rng.choice(self.writable)
        names = [*rng.choices([n for n in self.buffers if n != target], k=2), target]
        keys = [slice(s := rng.randrange(0, WIDTH - count + 1, 16), s + count) for _ in names]
        a, b, out = (self.buffers[name][key] for name, key in zip(names, keys, strict=True))
        kinds = {
            "add": (add.command(count, a, b, out), lambda a, b, out: a + b),
            "bump": (bump.command(count, out), lambda a, b, out: out + 1),
            "scalar": (shift.command(count, a, b[3], out), lambda a, b, out: a + b[3]),
            "copy": (copy(a, out), lambda a, b, out: a),
            "fill": (fill(out, 7), lambda a, b, out: 7),
            "blend": (blend.command(count, a, out), lambda a, b, o: np.where(a % 3, o, a - o)),
            "mirror": (mirror.command(count, a, out), lambda a, b, out: a[::-1] * 3),
            "sum": (reduce(a, Sum(out[0])), lambda a, b, out: np.r_[a.sum(), out[1:]]),
            "max": (reduce(a, Max(out[0])), lambda a, b, out: np.r_[a.max(), out[1:]]),
        }
        if self.tasks:
            kinds["task"] = host_task(negate, read(a), out), lambda a, b, out: -a
            if depth < 2 and rng.random() < 0.1:
                return self.nest(depth)
        command, meaning = kinds[rng.choice(list(kinds))]
        g.add(command)
        self.written.append(target)

        def statement(values):
            views = [values[name][key] for name, key in zip(names, keys, strict=True)]
            views[2][:] = meaning(*views)

        return statement

    def nest(self, depth):
        name, limit = self.rng.choice(["x", "state"]), self.rng.randint(0, 3)
        with self.graph.loop(while_=self.buffers[name][0], max_iterations=limit):
            body = [self.step(depth + 1) for _ in range(self.rng.randint(0, 4))]

        def statement(values):
            for _ in range(limit):
                for inner in body if values[name][0] else ():
                    inner(values)

        return statement

    def meaning(self, x, state):
        values = {name: np.zeros(WIDTH, "int64") for name in self.buffers}
        values |= {"x": x, "state": state}
        for statement in self.statements:
            statement(values)
        return {name: values[name].copy() for name in self.outputs}


async def check(runner, seed, steps, tasks, **options):
    rng, state = np.random.default_rng(seed), np.arange(WIDTH)
    on_device = await runner.array(state)
    program = Program(random.Random(seed), on_device, steps, tasks)
    async with await program.graph.compile(runner, instances=2, **options) as plan:
        inputs = [rng.integers(-2, 3, WIDTH) for _ in range(3)]
        runs = [await plan.submit(x=x) for x in inputs]
        for x, run in zip(inputs, runs, strict=True):
            for name, want in program.meaning(x, state).items():
                same(await run[name], want)
    same(await on_device.numpy(), state)


@pytest.mark.parametrize("mode", ["streams", "replay"])
@pytest.mark.parametrize("streams", [1, 2, 5, 16, 64])
async def test_random_programs_have_their_serial_meaning(runner, mode, streams):
    for seed in range(4):
        await check(
            runner, 100 * streams + seed, 70, seed % 2, mode=mode, streams=streams, optimize=False
        )


@pytest.mark.parametrize("seed", range(6))
async def test_random_programs_keep_their_meaning_when_optimised(runner, seed):
    for mode in ("streams", "replay"):
        await check(runner, seed, 24, seed % 2, mode=mode)


async def test_a_schedule_with_one_wait_dropped_gives_wrong_results(simulated, monkeypatch):
    g = Graph()
    x, left, right, out = g.input("x", 8, "int64"), *(g.zeros(8, "int64") for _ in range(3))
    g.add(shift.command(8, x, 1, left))
    g.add(shift.command(8, x, 2, right))
    g.add(add.command(8, left, right, out))
    g.output("out", out)

    async def wrong_runs():
        plan = await g.compile(simulated, mode="streams", optimize=False, instances=1)
        results = [await plan(x=np.full(8, turn)) for turn in range(100)]
        return sum(result["out"][0] != 2 * turn + 3 for turn, result in enumerate(results))

    assert await wrong_runs() == 0
    monkeypatch.setattr(lowering, "_waits", lambda dag, *_: [()] * len(dag))
    with anyio.fail_after(60):
        assert await wrong_runs() > 0
