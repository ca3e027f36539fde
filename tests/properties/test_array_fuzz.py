"""Random kernels of rows, slices, private arrays, lists and records, against CPython."""

import contextlib
import random

import numpy as np
import pytest
from oracle import assert_same, in_python, load, run
from samples import buffer

from runtime import KernelError, WorkGroups

ITEMS = 24
HELPERS = """
class Pair(typing.NamedTuple):
    first: object
    second: object
def same(v):
    return v
def turned(v, by=1):
    made = np.zeros_like(v)
    for k, value in enumerate(v):
        made[(k + by) % 3] = value
    return made
def either(v, w, k):
    if k % 3 == 0:
        return v
    return w[::-1] if k % 3 == 1 else v - w
def poke(v, k):
    v[k % 3] += 1
def apply(function, pair):
    return function(pair.second)
"""


class Program:
    """Three names that share, copy and change vectors of three, and a list and a number.

    Values stay small whole numbers, so that every order of summing gives the same bits.
    """

    def __init__(self, seed, dtype):
        self.rng, self.dtype = random.Random(seed), dtype
        self.counters = ["i"]

    def pick(self, *forms):
        return self.rng.choice(forms)()

    def index(self):
        k = self.rng.choice(self.counters)
        risky = [f"{k} - 4"] * (self.rng.random() < 0.1)
        return self.rng.choice(["0", "2", "-1", f"{k} % 3", f"{k} % 6 - 3", *risky])

    def test(self):
        k = self.rng.choice(self.counters)
        return self.rng.choice([f"{k} % 2", f"{k} > 1", f"{self.number(0)}.real > 0"])

    def line(self):
        """A slice of any length."""
        ends = ["", "1", "-2", *(f"{k} - {n}" for k in self.counters for n in (0, 5))]
        key = ":".join([*self.rng.choices(ends, k=2), self.rng.choice(["", "", "2", "-1"])])
        return f"{self.rng.choice(['flat', 'x[:, 1]', 'a', 'b', 'x[i]'])}[{key}]"

    def number(self, depth=1):
        if not depth:
            return f"{self.rng.choice('abcw')}[{self.index()}]"
        return self.pick(
            lambda: self.number(0),
            lambda: "s",
            lambda: f"sum({self.line()})",
            lambda: f"{self.vector(0)}.sum()",
            lambda: f"({self.vector(0)} @ signs)",
            lambda: f"({self.number(0)} - len({self.line()}))",
            lambda: f"{self.vector(1)}[{self.index()}]",
        )

    def vector(self, depth=2):
        if not depth or self.rng.random() < 0.3:
            return self.rng.choice([*"abcabc", "x[i]", "out[i]", f"m[{self.index()}]"])
        v, w = self.vector(depth - 1), self.vector(depth - 1)
        return self.pick(
            lambda: f"({v} {self.rng.choice('+-')} {w})",
            lambda: f"({v} - {self.number(0)})",
            lambda: f"({v} if {self.test()} else {w})",
            lambda: self.rng.choice([f"{v}[::-1]", f"{v}.copy()", f"(-{v})", f"same({v})"]),
            lambda: self.rng.choice([f"turned({v})", f"np.cross({v}, signs)", f"(turn @ {v})"]),
            lambda: f"either({v}, {w}, {self.rng.choice(self.counters)})",
            lambda: f"apply({self.rng.choice(['same', 'turned'])}, Pair(s, second={v}))",
            lambda: f"np.array([{self.number(0)}, s, 1], {self.dtype!r})",
        )

    def statement(self, depth):
        p, q = self.rng.sample("abc", 2)
        if depth and self.rng.random() < 0.35:
            k = f"k{depth}"
            loops = [f"for {k} in range(i % 4):", f"for {k}, s in enumerate({self.line()}[:3]):"]
            head = self.rng.choice([*loops, f"for {k} in (1, 2):", *[f"if {self.test()}:"] * 2])
            self.counters.append(k if head.startswith("for") else "i")
            body = self.block(depth - 1)
            if head.startswith("for") and self.rng.random() < 0.3:
                jump = self.rng.choice(["break", "continue"])
                body += [f"    if {self.test()}: {jump}", *self.block(0)]
            self.counters.pop()
            return [head, *body]
        written = self.rng.choice([p, p, "out[i]", f"m[{self.index()}]"])
        line = self.pick(
            lambda: f"{p} = {self.vector()}",
            lambda: f"{p} = {self.vector(1)}",
            lambda: f"{p}, {q} = {self.vector(1)}, {self.rng.choice([p, self.vector(1)])}",
            lambda: self.rng.choice([f"{p}, {q} = {q}, {p}", f"{p} = {q} = {self.vector(1)}"]),
            lambda: f"{written} {self.rng.choice(['+=', '-='])} {self.vector(1)}",
            lambda: f"{written}[:] = {self.vector(1)}",
            lambda: f"{written}[{self.index()}] {self.rng.choice(['=', '+='])} {self.number()}",
            lambda: self.rng.choice([f"poke({written}, i)", f"{written}[1:] = {q}[:2]", "m = m.T"]),
            lambda: f"{self.rng.choice(['s', f'w[{self.index()}]'])} = {self.number()}",
            lambda: f"assert {self.number(0)} != 7",
        )
        return [line]

    def block(self, depth):
        statements = [self.statement(depth) for _ in range(self.rng.randint(1, 2 + depth))]
        return [f"    {line}" for lines in statements for line in lines]

    def module(self, directory):
        """`plain`, and `grouped`, which does the same in three loops with barriers between."""
        start = [
            "    a, b, c, s, w = x[i], x[i] * 2, out[i], flat[0], [flat[1]] * 3",
            "    m, signs = np.array([a, b, c]), np.array([1, -1, 1], x.dtype)",
            "    turn = np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]], x.dtype)",
            *self.block(1),
        ]
        parts = start, self.block(2), ["    seen[i] = a, b, c, m[0], m[2], w, (s, s, s)"]
        lines = ["@kernel", "def plain(i, x, flat, out, seen):", *sum(parts, [])]  # noqa: RUF017
        lines += ["@kernel", "def grouped(group, x, flat, out, seen):"]
        for part in parts:
            lines += ["    for i in group:", *(f"    {e}" for e in part), "    group.barrier()"]
        return load(directory, HELPERS + "\n".join(lines))


def case(seed, directory):
    dtype = ("float64", "int64", "complex64", "float32")[seed % 4]
    rng = np.random.default_rng(seed)
    shapes = (ITEMS, 3), 9, (ITEMS, 3), (ITEMS, 7, 3)
    arrays = [rng.integers(-4, 5, shape).astype(dtype) for shape in shapes]
    if dtype == "complex64":
        arrays[0] += 1j * arrays[2]
    return Program(seed, dtype).module(directory), arrays


def is_accepted(kernel, extent, arrays):
    try:
        kernel.command(extent, *[buffer(each.shape, each.dtype) for each in arrays])
    except KernelError as error:
        # It may write x[i] through a name while it reads x[:, 1], or share an array round a loop.
        if not any(each in str(error) for each in ("race", "made atomic", ".copy()")):
            raise
        return False
    return True


async def check(runner, seed, directory):
    """Whether the kernel was accepted."""
    module, arrays = case(seed, directory)
    if not is_accepted(module.plain, ITEMS, arrays):
        return False
    expected, errors = in_python(module.plain, ITEMS, *arrays)
    grouped = seed % 3 == 0 and is_accepted(module.grouped, WorkGroups(ITEMS, 32), arrays)
    kernel, extent = (module.grouped, WorkGroups(ITEMS, 32)) if grouped else (module.plain, ITEMS)
    given = [await runner.array(each) for each in arrays]
    command = kernel.command(extent, *given)
    with pytest.raises(tuple(errors)) if errors else contextlib.nullcontext():
        await run(runner, command)
    assert command.may_fail or not errors
    for array, values in zip(given, expected, strict=True):
        assert_same(await array.numpy() + 0, values + 0, f"{seed=}")  # a sum's zero has no sign
    return True


@pytest.mark.parametrize("first", [1, 13, 19])
async def test_random_programs_of_arrays(runner, tmp_path, first):
    seeds = range(first, first + (6 if runner.policy == "thread" else 3))
    assert any([await check(runner, seed, tmp_path) for seed in seeds])
