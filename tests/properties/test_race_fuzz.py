"""The race analysis against brute force, on random formulas and random in-place kernels."""

import itertools
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
from oracle import assert_agrees, atomic_buffers, load
from samples import buffer

from runtime import KernelError
from runtime.language.analysis.linear import Linear, all_of, any_of
from runtime.language.analysis.races.solver import solvable

LENGTH = 96


def test_the_solver_agrees_with_trying_every_point():
    points, outcomes = np.array(list(itertools.product(range(-4, 5), repeat=3))), Counter()
    for seed in range(400):
        rng = random.Random(seed)
        box = [Linear(4) + Linear.of(symbol) * sign for symbol in range(3) for sign in (1, -1)]
        clauses, allowed = [], np.ones(len(points), bool)
        for _ in range(rng.randint(2, 5)):
            ways, some = [], False
            for _ in range(rng.randint(1, 2)):
                constant, *weights = (rng.randint(-6, 6) for _ in range(4))
                form, values = Linear.sum(constant, enumerate(weights)), points @ weights + constant
                equality = rng.random() < 0.5
                ways.append(all_of(form, form * -1) if equality else form)
                some |= values == 0 if equality else values >= 0
            clauses.append(any_of(*ways))
            allowed &= some
        outcomes[found := solvable(all_of(*box, *clauses))] += 1
        assert found == allowed.any(), seed
    assert min(outcomes[True], outcomes[False]) > 80


def in_place_kernel(seed, directory):
    """Lines that add to elements of `a`, and that may read others."""
    rng = random.Random(seed)

    def index(counters):
        base = rng.choice(
            ["i", "i", "2 * i", "i * s", "3 * i", "i // 2", "i % s", "-1 - i", "i ^ s"]
        )
        base = rng.choice(
            [base, base, f"min({base}, 9)", "(i // s * 2 * s + i % s)", f"({base}) & 29"]
        )
        return f"({base}) + {rng.choice(['0', '0', '1', 's', '12', '-3', *counters * 3])}"

    def block(depth, counters):
        kind = rng.random()
        if depth and kind < 0.25:
            limits = rng.choice(["2", "s", "0, 24, 12", "i % 2", "s, 0, -1"])
            head, counters = f"for k{depth} in range({limits}):", [*counters, f"k{depth}"]
        elif depth and kind < 0.55:
            tests = ["i % 2 == 0", "i < s", "i == s", "not i & s", "0 < i < 3 or i > 9", "i % s"]
            head = f"if {rng.choice(tests)}:"
        elif kind < 0.65 and depth == 2:
            return [f"if {rng.choice(['i % 3', 'i >= s'])}: return", *block(1, counters)]
        else:
            amount = rng.choice(["1", "i", f"read(a, {index(counters)})"])
            return [f"a[{index(counters)}] += {amount}"]
        return [head, *(f"    {line}" for line in block(depth - 1, counters))]

    lines = [line for _ in range(rng.randint(1, 2)) for line in block(2, [])]
    text = "def read(a, k): return a[k]\n@kernel\ndef work(i, s, a):\n    " + "\n    ".join(lines)
    return load(directory, text)


def collisions(module, count, s):
    """Whether two items update one element, and whether one reads what another updates."""
    writers, readers, read = defaultdict(set), defaultdict(set), module.read

    class Traced:
        def __getitem__(self, k):
            return 0

        def __setitem__(self, k, value):
            writers[range(LENGTH)[k]].add(item)

    module.read = lambda a, k: readers[range(LENGTH)[k]].add(item) or 0
    for item in range(count):
        module.work(item, s, Traced())
    module.read = read
    raced = any(a != b for k in readers for a in readers[k] for b in writers[k])
    return any(len(items) > 1 for items in writers.values()), raced


def test_each_verdict_is_the_one_that_running_every_item_gives(tmp_path):
    verdicts = Counter()
    for seed in range(120):
        module = in_place_kernel(seed, tmp_path)
        for count, s in ((12, 1), (12, 4), (3, 2)):
            shared, raced = collisions(module, count, s)
            try:
                command = module.work.command(count, s, buffer(LENGTH, "int64"))
                verdict = "atomic" if atomic_buffers(command) else "plain"
            except KernelError:
                verdict = "refused"
            assert verdict == ("refused" if raced else "atomic" if shared else "plain"), (
                seed,
                count,
                s,
            )
            verdicts[verdict] += 1
    assert min(verdicts.values()) > 30 and len(verdicts) == 3


@pytest.mark.parametrize("first", [0, 100, 200])
async def test_a_kernel_with_shared_updates_computes_what_python_does(runner, tmp_path, first):
    modules = (in_place_kernel(seed, tmp_path) for seed in itertools.count(first))
    module = next(each for each in modules if collisions(each, 12, 4) == (True, False))
    await assert_agrees(runner, module.work, 12, 4, np.arange(LENGTH))
