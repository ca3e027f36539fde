"""What a body's own buffers hold in each pass, and which uses of Python names it may make."""

import random
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from support import add, bump, same, shift

from runtime import Runner, atomic_add, copy, fill, kernel
from runtime.backends.interface import gpu_target
from scheduler import Graph
from scheduler.ir.dag import walk
from scheduler.passes import prepare

WIDTH = 8


@kernel
def scatter(i, place, value, out):
    out[place % len(out)] = value


@kernel
def tally(i, cells, counts):
    atomic_add(counts, cells[i], 1)


@kernel
def is_odd(i, x, odd):
    odd[()] = x % 2


class Program:
    """Nested bodies that make buffers, and the same program as plain Python on NumPy arrays."""

    def __init__(self, seed):
        self.rng, self.graph, self.buffers = random.Random(seed), Graph(), []
        self.clock = self.graph.zeros(1, "int64")
        self.made, self.statements = self.block(0)
        for number, buffer in enumerate(self.buffers):
            if self.rng.random() < 0.5 or not number:
                self.graph.output(str(number), buffer.copy())  # it may never be written

    def block(self, depth):
        first = len(self.buffers)
        self.buffers += [self.graph.zeros(WIDTH, "int64") for _ in range(2)]
        statements = [self.step(depth) for _ in range(self.rng.randint(3, 6))]
        return range(first, len(self.buffers)), statements

    def step(self, depth):
        rng, g = self.rng, self.graph
        if depth < 3 and rng.random() < 0.3:
            return self.nest(depth)
        source, target = rng.sample(range(len(self.buffers))[-5:], 2)
        key = rng.choice([slice(None), slice(None), slice(4), slice(4, None)])
        a, out, kind = self.buffers[source][key], self.buffers[target][key], rng.randrange(3)
        if kind == 0:
            g.add(scatter.command(1, self.clock[0], self.clock[0], out))
        else:
            g.add(
                add.command(len(a), a, out, out) if kind == 1 else shift.command(len(a), a, 1, out)
            )

        def statement(values):
            a, out = values[source][key], values[target][key]
            if kind == 0:
                out[values["clock"] % len(out)] = values["clock"]
            else:
                out[:] = a + (out if kind == 1 else 1)

        return statement

    def nest(self, depth):
        g, passes = self.graph, self.rng.choice([0, 2, 3, "when", "while odd"])
        if isinstance(passes, str):
            g.add(is_odd.command(1, self.clock[0], odd := g.zeros((), "int64")))
        bodies = {"when": lambda: g.when(odd), "while odd": lambda: g.loop(odd, 2)}
        with bodies.get(passes, lambda: g.loop(max_iterations=passes))():
            made, statements = self.block(depth + 1)
            g.add(bump.command(1, self.clock))
        g.add(bump.command(1, self.clock))

        def statement(values):
            odd = values["clock"] % 2
            for _ in range({"when": odd, "while odd": 2 * odd}.get(passes, passes)):
                self.run(made, statements, values)
                values["clock"] += 1
            values["clock"] += 1

        return statement

    def run(self, made, statements, values):
        values |= {number: np.zeros(WIDTH, "int64") for number in made}
        for statement in statements:
            statement(values)
        return values


async def check(runner, seed, **options):
    program = Program(seed)
    wanted = program.run(program.made, program.statements, {"clock": 0})
    async with await program.graph.compile(runner, instances=1, **options) as plan:
        for _ in range(2):
            for name, values in (await plan()).items():
                same(values, wanted[int(name)])


@pytest.mark.parametrize("mode", ["streams", "replay"])
async def test_random_bodies_start_each_pass_with_their_own_buffers_at_zero(runner, mode):
    for seed in range(25):
        await check(runner, seed, mode=mode, optimize=False)


@pytest.mark.parametrize("seed", range(4))
async def test_they_do_so_when_optimised(seed):
    async with Runner("thread") as runner:
        await check(runner, seed)


async def test_counts_made_in_a_body_are_those_of_the_last_pass(runner):
    g = Graph()
    cells = g.constant([0, 0, 0, 1])
    with g.loop(max_iterations=g.input("passes", (), "int64")):
        g.add(tally.command(4, cells, counts := g.zeros(2, "int32")))
    g.output("counts", counts)
    plan = await g.compile(runner, instances=1)
    assert [(await plan(passes=n))["counts"].tolist() for n in (3, 0)] == [[3, 1], [0, 0]]


def test_a_later_write_to_any_part_of_a_bodys_buffer_follows_the_loop():
    g = Graph()
    with g.loop(max_iterations=3) as loop:
        g.add(bump.command(4, (t := g.zeros(8, "int64"))[:4]))
    assert (loop.key, g.add(fill(t[4:], 1))) in g.dag.edges


def test_a_buffer_that_the_body_overwrites_is_not_filled_there():
    g = Graph()
    x = g.zeros(WIDTH, "int64")
    with g.loop(max_iterations=3):
        g.add(shift.command(WIDTH, x, 1, t := g.zeros(WIDTH, "int64")))
        g.add(shift.command(WIDTH, t, g.sum(t), x))
    g.output("t", t)
    (body,) = (n.nested.body for n in prepare(g.snapshot(), gpu_target(8), False) if n.nested)
    assert [node.command.name for node in walk(body)] == ["shift", "reduce", "shift", "test"]


# Rebinding. Each program is run at the top of a module, and as the body of a function.

REFUSED = {
    "a swap": ("with loop(): step(a, b); a, b = b, a", "a"),
    "a new buffer": ("with loop(): a = stepped(a)", "a"),
    "a walrus": ("with loop(): step(a, a := new())", "a"),
    "a view": ("with loop(): step(a, b); a = a[::-1]", "a"),
    "the flag": ("flag = g.max(a)\nwith g.loop(flag): step(a, b); flag = g.max(b)", "flag"),
    "a closure": ("def advance(): return stepped(a)\nwith loop(): a = advance()", "a"),
    "a list": ("pair = [a, b]\nwith loop(): step(*pair); pair.reverse()", r"pair\[0\]"),
    "a tuple": ("pair = a, b\nwith loop(): step(*pair); pair = pair[::-1]", r"pair\[0\]"),
    "a dict": ("d = {'x': a}\nwith loop(): d['x'] = stepped(d['x'])", r"d\['x'\]"),
    "an attribute": ("s = Namespace(x=a)\nwith loop(): s.y = s.x = stepped(s.x)", r"s\.x"),
    "a deque": ("d = deque([a, b])\nwith loop(): step(*d); d.rotate()", r"d\[0\]"),
    "a slot": ("s = Slotted(a)\nwith loop(): s.x = stepped(s.x)", r"s\.x"),
    "a member's member": (
        "s = Namespace(p=[a, b])\nwith loop(): step(*s.p); s.p.reverse()",
        r"s\.p\[0\]",
    ),
    "a dict that grows": (
        "d = {'x': a}\nwith loop(): d['x'] = d['y'] = stepped(d['x'])",
        r"d\['x'\]",
    ),
    "an inner read": ("with loop():\n  with loop(): step(a, b)\n  a = b", "a"),
    "a wrapper": ("with wrapped(): a = stepped(a)", "a"),
    "a stack": ("with ExitStack() as stack: stack.enter_context(loop()); a = stepped(a)", "a"),
    "a condition": ("with when(): a = stepped(a)\ng.output('a', a)", "a"),
    "repeated conditions": ("for _ in range(2):\n  with when(): a = stepped(a)", "a"),
}
ALLOWED = {
    "two swaps": "with loop():\n  for _ in range(2): step(a, b); a, b = b, a",
    "a copy back": "with loop(): b = stepped(a); g.add(copy(b, a))",
    "a second name, copied back": "h = a\nwith loop(): h = stepped(h); g.add(copy(h, a))",
    "a counter": "k, w = 0, [a, b]\nwith loop(): step(w[k], w[1]); step(w[1], w[0]); k += 1",
    "a scratch name": "t = a\nwith loop(): t = new(); step(a, t); step(t, a)",
    "a loop variable": "for x in b, a: pass\nwith loop():\n  for x in a, b: step(x, new())",
    "a buffer that was overwritten first": "with loop(): step(a, b); b = stepped(b); step(b, a)",
    "an equal view": "v = a[:]\nwith loop(): step(v, b); v = a[:]",
    "a work list": "todo = [a, b]\nwith loop(): step(todo.pop(0), new())",
    "a deletion": "with loop(): step(a, b); del a",
    "one name for two loops": "with loop() as it: pass\nn = it.iterations\n"
    "with loop() as it: g.add(fill(a, n))",
}


def build(program, in_function):
    g = Graph()

    def new():
        return g.zeros(WIDTH, "int64")

    def step(x, y):
        g.add(shift.command(WIDTH, x, 1, y))

    def stepped(x):
        step(x, y := new())
        return y

    @contextmanager
    def wrapped():
        with g.loop(max_iterations=5):
            yield

    names = dict(locals(), ExitStack=ExitStack, Namespace=SimpleNamespace, copy=copy, fill=fill)
    names |= {"deque": deque, "Slotted": make_dataclass("Slotted", ["x"], slots=True)}
    names |= {"loop": lambda: g.loop(max_iterations=5), "when": lambda: g.when(g.constant(True))}
    lines = ["a, b = new(), new()", *program.splitlines()]
    exec("\n  ".join(["def f():", *lines]) + "\nf()" if in_function else "\n".join(lines), names)
    return g


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("case", REFUSED)
def test_a_name_cannot_carry_a_buffer_out_of_a_pass(case, in_function):
    program, name = REFUSED[case]
    with pytest.raises(ValueError, match=rf"reads `{name}` and then binds.*copy\(new, {name}\)"):
        build(program, in_function)


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("case", ALLOWED)
def test_other_uses_of_names_are_left_alone(case, in_function):
    assert any(node.nested for node in build(ALLOWED[case], in_function).snapshot().dag)


@pytest.mark.parametrize("pair", ["[a, b]", "g.zeros((2, len(a)), 'int64')"])
def test_an_index_cannot_flip_between_two_buffers(pair):
    program = f"pair, k = {pair}, 0\nwith loop(): step(pair[k], pair[1 - k]); k = 1 - k"
    with pytest.raises(ValueError, match=r"changes `k` while it reads one part of `pair`"):
        build(program, in_function=True)


def test_a_condition_may_rebind_a_name_that_nothing_uses_afterwards():
    assert len(build("with when(): a = stepped(a); step(a, b)", in_function=True).dag) == 1
    assert len(build("for x in a, b:\n  with when(): x = stepped(x)", in_function=True).dag) == 2
