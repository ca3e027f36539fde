"""Random NumPy programs give NumPy's results on a graph's buffers, optimised or not."""

import random

import numpy as np
import pytest
from numpy_oracle import assert_programs

ROWS, COLUMNS = 9, 4


class Program:
    """Lines that make and change matrices `a` and `b`, vectors `v` and `w`, and a scalar `s`.

    The values are integers, which wrap, so every result is exact.
    """

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def pick(self, *forms):
        return self.rng.choice(forms)()

    def symbol(self):
        return self.rng.choice(["+", "-", "*", "^"])

    def scalar(self, depth):
        if not depth:
            return self.rng.choice(["s", "v[0]", "w[-1]", "a[1, 2]"])
        return self.pick(
            lambda: f"({self.scalar(depth - 1)} {self.symbol()} {self.scalar(depth - 1)})",
            lambda: f"{self.vector(depth - 1)}.{self.rng.choice(['sum', 'max', 'argmin'])}()",
            lambda: f"{self.matrix(depth - 1)}[{self.mask()}].sum()",
            lambda: f"v[{self.scalar(depth - 1)} % 5]",
        )

    def mask(self):
        return f"{self.rng.choice('vw')} % 3 {self.rng.choice(['==', '!='])} 0"

    def vector(self, depth):
        if not depth:
            return self.rng.choice(["v", "w", "v[::-1]", "a[:, 1]", "b.T[-1]"])
        u, other = self.vector(depth - 1), self.rng.choice([self.vector, self.scalar])(depth - 1)
        return self.pick(
            lambda: f"({u} {self.symbol()} {other})",
            lambda: f"({u} {self.symbol()} 3)",
            lambda: f"np.where({self.mask()}, {u}, {other})",
            lambda: f"{self.matrix(depth - 1)}.{self.rng.choice(['sum', 'min'])}(1)",
            lambda: self.rng.choice([f"np.roll({u}, 2)", f"{u}.cumsum()", f"np.sort({u})"]),
            lambda: f"{u}[w % 7]",
            lambda: f"({self.matrix(depth - 1)} @ b[0])",
        )

    def matrix(self, depth):
        if not depth:
            return self.rng.choice(["a", "b", "a[::-1]", "b[:, ::-1]"])
        m = self.matrix(depth - 1)
        others = [self.matrix(depth - 1), f"{self.vector(depth - 1)}[:, None]", "a[2]", "s"]
        return self.pick(
            lambda: f"({m} {self.symbol()} {self.rng.choice(others)})",
            lambda: f"np.maximum({m}, {self.rng.choice(others)})",
            lambda: f"{m}.reshape(-1)[::-1].reshape(a.shape)",
            lambda: f"np.concatenate([{m}[:, 1:], {self.vector(depth - 1)}[:, None]], 1)",
        )

    def line(self):
        vector, matrix = self.rng.choice("vw"), self.rng.choice("ab")
        assign = self.rng.choice(["=", "=", "+="])
        return self.pick(
            lambda: f"{vector} {assign} {self.vector(2)}",
            lambda: f"{matrix} {assign} {self.matrix(2)}",
            lambda: f"s {assign} {self.scalar(self.rng.randint(0, 2))}",
            lambda: f"{vector}[1:] {assign} {self.vector(1)}[:-1]",
            lambda: f"{matrix}[:, 2] {assign} {self.vector(1)}",
            lambda: f"{matrix}[{self.mask()}] {assign} {self.scalar(0)}",
            lambda: f"{vector}[0], {matrix}[1, 2] = {self.scalar(0)}, {self.scalar(1)}",
            lambda: f"{vector}[v % 7] = {self.vector(1)}",
        )

    def text(self):
        return "\n".join(["s = v[2]", *(self.line() for _ in range(6)), "a, b, v, w, s + 0"])


def arrays(seed):
    rng = np.random.default_rng(seed)
    shapes = {"v": ROWS, "w": ROWS, "a": (ROWS, COLUMNS), "b": (ROWS, COLUMNS)}
    return {name: rng.integers(-9, 9, shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("seed", range(3))
async def test_random_programs(runner, seed):
    for optimize in False, True:
        programs = [Program(seed).text()]
        await assert_programs(runner, programs, arrays(seed), seed % 2, optimize=optimize)


async def test_many_more_with_no_fused_kernels_to_compile(runner):
    if runner.policy != "thread":
        pytest.skip("the graphs are the same for every back end")
    for seed in range(3, 43):
        program = Program(seed).text()
        await assert_programs(runner, [program], arrays(seed), seed % 2, optimize=False)
