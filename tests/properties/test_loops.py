"""Random loops make NumPy's passes and give its results, whatever a replay does to their bodies."""

import os
import random

import numpy as np
import pytest
from support import same

from scheduler import Graph

SHAPE = 23, 29
SEEDS = range(int(os.environ.get("ANABRANCH_FUZZ_LOOPS", 5)))


class Body:
    """A step over matrices `a` and `b` and scalars `s` and `t`. Integers wrap, so it is exact."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.lines = [self.line() for _ in range(self.rng.randint(1, 4))]
        self.test = self.rng.choice([None, "s % 11 != 0", "a.sum() % 13 != 0", "b[2, 3] % 7 != 0"])

    def scalar(self):
        m, x = self.rng.choice("ab"), self.rng.choice("st")
        return self.rng.choice([x, f"({x} * 3 + 1)", f"{m}.sum()", f"({m} ^ {x}).max()", "a[1, 2]"])

    def matrix(self):
        m, other = self.rng.choice("ab"), self.rng.choice(["a", "b", "1", self.scalar()])
        moved = self.rng.choice([m, f"{m}[::-1]", f"np.roll({m}, 1, 1)", f"{m}.sum(0)[None] + {m}"])
        return f"({moved} * 3 + {other})"

    def line(self):
        m, other, x = self.rng.choice("ab"), self.rng.choice("ab"), self.rng.choice("st")
        return self.rng.choice(
            [
                f"{m} = {self.matrix()}",
                f"{m} = {self.matrix()}",
                f"a, b = {self.matrix()}, a",
                f"{m}[1:-1] = {m}[2:] * 5 + {m}[:-2] - {other}[1:-1]",
                f"{m} += {self.scalar()}",
                f"{x} = {self.scalar()} + {self.scalar()}",
                f"u = {m}.sum(); {other} = {other} * s + u; s = u",
                f"{x} = {x} + {m}[s % 23, 0]",
            ]
        )

    def step(self, *values):
        scope = dict(zip("abst", values, strict=True), np=np)
        exec("\n".join(self.lines), scope)
        return tuple(scope[name] for name in "abst")

    def goes_on(self, *values):
        return eval(self.test, dict(zip("abst", values, strict=True)))

    def meaning(self, values, limit):
        values, passes = [each.copy() for each in values], 0
        with np.errstate(over="ignore"):
            while passes < limit and (not self.test or self.goes_on(*values)):
                values, passes = [np.array(each) for each in self.step(*values)], passes + 1
        return [*values, np.int64(passes)]

    def graph(self, varying):
        g = Graph()
        shape = (SHAPE[0], g.size(max=40) if varying else SHAPE[1])
        start = [g.input(name, shape if name in "ab" else (), "int64") for name in "abst"]
        results = g.iterate(
            lambda *values: (*self.step(*values[:4]), values[4] + 1),
            (*start, 0),
            self.test and (lambda *values: self.goes_on(*values[:4])),
            g.input("limit", (), "int64"),
        )
        for name, result in zip([*"abst", "passes"], results, strict=True):
            g.output(f"last {name}", result)
        return g


@pytest.mark.parametrize("seed", SEEDS)
async def test_random_loops(runner, seed):
    body, rng = Body(seed), np.random.default_rng(seed)
    plan = await body.graph(varying=seed % 4 == 3).compile(runner, instances=1)
    for limit in 0, 1, 2, 7, 8, 9, 16, 19, 0, 3:
        values = [np.array(rng.integers(-99, 99, shape)) for shape in (SHAPE, SHAPE, (), ())]
        results = await plan(**dict(zip("abst", values, strict=True)), limit=limit)
        for have, want in zip(results.values(), body.meaning(values, limit), strict=True):
            same(np.asarray(have), want)
