"""Random kernels against CPython. Each seed gives the same kernel on every back end."""

import ast
import contextlib
import random

import numpy as np
import pytest
from oracle import assert_agrees, assert_same, in_python, load, run
from samples import buffer

from runtime import KernelError

DTYPES = ["bool_", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
DTYPES += ["float16", "float32", "float64"]
ITEMS = 48


def widened(*operands):
    """The values that an operator really works on."""
    operands = [np.float32(v) if isinstance(v, np.float16) else v for v in operands]
    typed = [v for v in operands if isinstance(v, np.generic)]
    if any(isinstance(v, np.integer) for v in typed) and all(v.itemsize < 4 for v in typed):
        operands = [v.item() if isinstance(v, np.generic) else v for v in operands]
    if any(type(v) is int and abs(v) >= 2**31 for v in operands):
        raise OverflowError("the result could exceed 64 bits")
    return operands


class Widen(ast.NodeTransformer):
    """Passes each operator's operands through `widened`."""

    def visit(self, node):
        match self.generic_visit(node):
            case ast.BinOp(a, symbol, b):
                operands, form = (a, b), ast.BinOp(ast.Name("a"), symbol, ast.Name("b"))
            case ast.Compare(a, [symbol], [b]):
                operands, form = (a, b), ast.Compare(ast.Name("a"), [symbol], [ast.Name("b")])
            case ast.UnaryOp(ast.USub(), a):
                operands, form = (a,), ast.UnaryOp(ast.USub(), ast.Name("a"))
            case ast.Call(ast.Name("abs") as function, [a]):
                operands, form = (a,), ast.Call(function, [ast.Name("a")], [])
            case _:
                return node
        arguments = ", ".join(map(ast.unparse, operands))
        text = f"(lambda a, b=0: {ast.unparse(form)})(*widened({arguments}))"
        return ast.parse(text, mode="eval").body


def widen(text):
    return ast.unparse(Widen().visit(ast.parse(text, mode="eval")))


def expression(rng, depth, names):
    """Text that Python can evaluate for every item, and its value for the last."""
    while True:
        text = candidate(rng, depth, names)
        code, scope = compile(widen(text), "", "eval"), {"np": np, "widened": widened, **names}
        with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError, TypeError, ValueError):
            return text, [eval(code, {"i": i, **scope}) for i in range(ITEMS)][-1]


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
    header = f"(i, {', '.join(names)}, floats, integers):\n"
    source, reference = f"@kernel\ndef mix{header}", f"def reference{header}"
    for row in range(count):
        text, value = expression(rng, rng.randint(1, 3), names)
        floating = isinstance(value, float | np.floating)
        line = "    floats[{}, i] = {}\n" if floating else "    integers[{}, i] = np.int64({})\n"
        source, reference = (
            source + line.format(row, text),
            reference + line.format(row, widen(text)),
        )
    module = load(directory, source + reference)
    module.widened = widened
    return module, [*names.values(), np.zeros((count, ITEMS)), np.zeros((count, ITEMS), "int64")]


@pytest.mark.parametrize("seed", range(3))
async def test_random_arithmetic(runner, tmp_path, seed):
    module, arguments = arithmetic_case(seed, tmp_path)
    await assert_agrees(runner, module.mix, ITEMS, *arguments, reference=module.reference)


def fallible_kernel(seed, directory):
    """Statements on Python ints, of which some raise an error for some items or arguments."""
    rng = random.Random(seed)

    def number(depth=2):
        if not depth or rng.random() < 0.3:
            return rng.choice(["i", "i", "r", "int(data[i])", "len(data)", "3", *assigned])
        a, b = number(depth - 1), number(depth - 1)
        forms = [f"({a} + {b})", f"({a} - {b})", f"({a} * 9)", f"min({a}, {b})", f"max({a}, 0)"]
        forms += [f"({a} % 200)", f"({a} & 127)", f"abs({a})", f"({a} if {b} > 2 else {b})"]
        return rng.choice([*forms, f"(4096 >> {a})", f"int(({a} + i) * 0.5)"])

    def block(depth):
        for _ in range(rng.randint(1, 3)):
            kind, name = rng.random(), rng.choice("uv")
            if depth and kind < 0.35:
                loop = f"for {name} in range(0, {number(1)} % 4, {rng.choice(['1', '(r + 1)'])}):"
                head = rng.choice([loop, f"if {number(1)} < {number(1)}:"])
                assigned.extend([name] * (head == loop))
                yield from (head, *(f"    {line}" for line in block(depth - 1)))
            elif kind < 0.6:
                yield f"{name} = {number()} % 1000"
                assigned.append(name)
            else:
                yield f"{rng.choice(['small', 'signed', 'wide'])}[i] = {number()} + i % 2"

    assigned = []
    lines = "".join(f"    {line}\n" for line in [*block(2), "wide[i] += 1"])
    return load(
        directory, f"@kernel\ndef fallible(i, r, data, small, signed, wide):\n{lines}"
    ).fallible


def fallible_cases(seed):
    rng = np.random.default_rng(seed)
    for count, r in ((5, 2), (40, 0), (40, -1), (300, 9)):
        outputs = [np.zeros(count, dtype) for dtype in ("uint8", "int16", "int64")]
        yield count, r, rng.integers(-2, 12, count).astype("int8"), *outputs


@pytest.mark.parametrize("seed", range(6))
async def test_random_errors(runner, tmp_path, seed):
    fallible = fallible_kernel(seed, tmp_path)
    for count, r, *arrays in fallible_cases(seed):
        expected, errors = in_python(fallible, count, r, *arrays)
        given = [await runner.array(each) for each in arrays]
        with pytest.raises(tuple(errors)) if errors else contextlib.nullcontext():
            await run(runner, fallible.command(count, r, *given))
        for array, values in zip(given, expected, strict=True):
            assert_same(await array.numpy(), values, f"{count=} {r=}")


def test_a_kernel_whose_checks_are_proved_never_raises(tmp_path):
    proven = 0
    for seed in range(150):
        fallible = fallible_kernel(seed, tmp_path)
        for count, r, *arrays in fallible_cases(seed):
            _, errors = in_python(fallible, count, r, *arrays)
            with contextlib.suppress(OverflowError):
                command = fallible.command(count, r, *[buffer(count, a.dtype) for a in arrays])
                assert command.may_fail or not errors, (seed, count, r)
                proven += not command.may_fail
    assert proven > 200


def totalling_kernel(seed, directory):
    """Loops that mostly add to two totals, which are then stored in a byte."""
    rng = random.Random(seed)

    def block(depth):
        for _ in range(rng.randint(1, 2)):
            name, other = rng.sample("uv", 2)
            if depth and rng.random() < 0.6:
                loops = [f"for k in range({each}):" for each in ("3", "9, 0, -4", "0", "i % 4")]
                yield rng.choice([*loops, *loops[:2], "if i % 3:"])
                yield from (f"    {line}" for line in block(depth - 1))
            else:
                amount = rng.choice(["int(x[i]) // 8", "int(x[i]) % 50", "20", "-3", other])
                yield f"{name} {rng.choice(['+=', '+=', '+=', '-=', '='])} {amount}"

    lines = ["u, v = 0, 100", *block(3), f"y[i] = {rng.choice('uv')}"]
    return load(directory, "@kernel\ndef add(i, x, y):\n    " + "\n    ".join(lines)).add


def test_a_total_that_is_not_checked_always_fits(tmp_path):
    x, proven = np.uint8([0, 249, 255, 49] * 3), 0
    for seed in range(300):
        add = totalling_kernel(seed, tmp_path)
        with contextlib.suppress(KernelError, OverflowError):  # a constant may not fit
            if not add.command(12, buffer(12, "u1"), buffer(12, "u1")).may_fail:
                assert not in_python(add, 12, x, x)[1], seed
                proven += 1
    assert proven > 100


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
