"""Random kernels against CPython. Each seed gives the same kernel on every back end."""

import contextlib
import random
import warnings

import numpy as np
import pytest
from oracle import assert_agrees, assert_same, in_python, load, run
from samples import buffer

from runtime import KernelWarning

DTYPES = ["bool_", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
DTYPES += ["float16", "float32", "float64"]
ITEMS = 48


def expression(rng, depth, names):
    """Text that Python can evaluate for every item, and its value for the last."""
    while True:
        text = candidate(rng, depth, names)
        code = compile(text, "", "eval")
        with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError, TypeError, ValueError):
            return text, [eval(code, {"np": np, "i": i, **names}) for i in range(ITEMS)][-1]


def candidate(rng, depth, names):
    def part():
        return expression(rng, depth - 1, names)[0]

    if not depth:
        weak = ["i", "(i - 7)", "3", "-2", "0.3", "True", "count", "scale"]
        return rng.choice(weak) if rng.random() < 0.3 else f"{rng.choice(DTYPES)}s[i]"
    dtype = f"np.{rng.choice(DTYPES)}"
    wide = f"np.{rng.choice(['float32', 'float64'])}"
    forms = [
        lambda: f"({part()} {rng.choice(['+', '-', '*', '/', '//', '%'])} {part()})",
        lambda: f"({part()} {rng.choice(['+', '-', '*'])} {part()})",
        lambda: f"({part()} {rng.choice(['&', '|', '^', '>>'])} {part()})",
        lambda: f"({part()} {rng.choice(['<', '<=', '==', '!=', '>', '>='])} {part()})",
        lambda: f"{rng.choice(['-', 'abs', 'float', 'np.sqrt', 'np.floor', 'np.sign'])}({part()})",
        lambda: f"np.{rng.choice(['left_shift', 'logical_xor', 'fmod'])}({part()}, {part()})",
        lambda: f"{dtype}({rng.choice(DTYPES[:8])}s[i] >> 1)",
        # Where either operand may be the result, Python's type would depend on which.
        lambda: f"{rng.choice(['min', 'max'])}({wide}({part()}), {wide}({part()}))",
        lambda: f"({wide}({part()}) if {part()} and not {part()} else {wide}({part()}))",
    ]
    return rng.choice(forms)()


def arithmetic_case(seed, directory, count=60):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    arrays = {
        f"{name}s": (numbers.normal(0, 9, ITEMS) * 10 ** numbers.integers(0, 3, ITEMS))
        .astype("float64" if "float" in name else "int64")
        .astype(name)
        for name in DTYPES
    }
    arrays["bool_s"] = numbers.random(ITEMS) < 0.5
    names = {**arrays, "count": 5, "scale": 1.7}
    lines = []
    for row in range(count):
        text, value = expression(rng, rng.randint(1, 3), names)
        floating = isinstance(value, float | np.floating)
        lines.append(
            f"    floats[{row}, i] = {text}"
            if floating
            else f"    integers[{row}, i] = np.int64({text})"
        )
    outputs = np.zeros((count, ITEMS)), np.zeros((count, ITEMS), "int64")
    body = "\n".join(lines)
    source = f"@kernel\ndef mix(i, {', '.join(names)}, floats, integers):\n{body}\n"
    return load(directory, source).mix, [*names.values(), *outputs]


@pytest.mark.parametrize("seed", range(3))
async def test_random_arithmetic(runner, tmp_path, seed):
    mix, arguments = arithmetic_case(seed, tmp_path)
    with warnings.catch_warnings(action="ignore", category=KernelWarning):
        await assert_agrees(runner, mix, ITEMS, *arguments)


class Indexing:
    """Writes kernels that read near their index, with guards that may or may not be enough."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.loops = []

    def offset(self):
        return self.rng.choice(["0", "1", "-1", "2", "-2", "r", "-r", *self.loops * 3])

    def index(self, axis, guards):
        own, length = (("i", "h"), ("j", "w"))[axis]
        near = f"{own} + {self.offset()}"
        guard = self.rng.choice([f"0 <= {near} < {length}", f"{near} >= 0 and {length} > {near}"])
        choices = [
            (own, None),
            (near, guard),
            (near, guard),
            (f"{own} + 1", self.rng.choice([f"{own} != {length} - 1", f"{own} < {length} - 1"])),
            (f"{own} - 1", self.rng.choice([f"not {own} == 0", f"{own} > 0", f"{own} >= r"])),
            (f"min(max({near}, 0), {length} - 1)", None),
            (f"clamp({near}, {length})", None),
            (f"({near}) % max({length}, 1)", None),
            (f"{length} - 1 - {own}", None),
            (f"({near} if {guard} else {own})", None),
            (f"{own} // 2", None),
        ]
        if self.rng.random() < 0.08:
            choices = [(near, None), (f"2 * {own}", f"{own} < 9"), (f"min({near}, {length})", None)]
        index, guard = self.rng.choice(choices)
        guards += [guard] * bool(guard)
        return index

    def statement(self, depth):
        draw = self.rng.random()
        if depth and draw < 0.25:
            self.loops.append(name := f"d{depth}")
            limits = self.rng.choice(["-1, 2", "-r, r + 1", "2, -2, -2", "r // 2"])
            lines = [f"for {name} in range({limits}):", *self.block(depth - 1)]
            self.loops.pop()
            return lines
        if depth and draw < 0.4:
            test = self.rng.choice(["i == 0 or j == w - 1", "j < 20", "i + j > r", "j > r"])
            return [f"if {test}:", *self.block(depth - 1), "else:", *self.block(depth - 1)]
        guards = []
        read = f"total = (total * 3 + x[{self.index(0, guards)}, {self.index(1, guards)}]) & 65535"
        return [f"if {' and '.join(guards)}:", f"    {read}"] if guards else [read]

    def block(self, depth):
        statements = [self.statement(depth) for _ in range(self.rng.randint(1, 2))]
        return [f"    {line}" for lines in statements for line in lines]

    def kernel(self, directory):
        lines = [
            "def clamp(k, n):",
            "    if k < 0:",
            "        return 0",
            "    if k >= n:",
            "        k = n - 1",
            "    return k",
            "@kernel",
            "def near(index, x, r, y):",
            "    (i, j), (h, w), total = index, x.shape, 1",
            *self.block(2),
            "    y[index] = total",
        ]
        return load(directory, "\n".join(lines)).near


def indexing_cases(seed, shapes):
    rng = np.random.default_rng(seed)
    for h, w in shapes:
        extent = (h + (rng.random() < 0.15), max(w + rng.choice([0, 0, 0, 0, -1, 1]).item(), 0))
        yield extent, rng.integers(0, 999, (h, w)), int(rng.integers(-1, 4)), np.zeros(extent, int)


@pytest.mark.parametrize("seed", range(8))
async def test_random_indexing(runner, tmp_path, seed):
    near = Indexing(seed).kernel(tmp_path)
    shapes = [(1, 1), (2, 3), (7, 5), (0, 4), (5, 40), (40, 3), (6, 9), (3, 300), (33, 270)]
    for extent, x, r, y in indexing_cases(seed, shapes):
        (_, expected), fails = in_python(near, extent, x, r, y)
        source, target = await runner.array(x), await runner.array(y)
        try:
            await run(runner, near.command(extent, source, r, target))
        except IndexError:
            assert fails
        else:
            assert not fails
        assert_same(await target.numpy(), expected, f"{extent=} {x.shape=} {r=}")


def test_a_kernel_that_cannot_fail_never_does(tmp_path):
    proven = sound = 0
    for seed in range(150):
        near = Indexing(seed).kernel(tmp_path)
        for extent, x, r, y in indexing_cases(seed, [(1, 1), (2, 3), (5, 4), (3, 22)]):
            _, fails = in_python(near, extent, x, r, y)
            command = near.command(extent, buffer(x.shape, int), r, buffer(extent, int))
            assert command.may_fail or not fails, (seed, extent, x.shape, r)
            proven, sound = proven + (not command.may_fail), sound + (not fails)
    assert proven > 0.8 * sound
