"""What the passes remove and share, and that they change no result."""

import random

import numpy as np
import pytest
from support import add, bump, gather, shift

from runtime import Max, Sum, copy, fill, host_task, kernel, normal, read
from runtime.backends.interface import gpu_target, host_target
from scheduler import Graph
from scheduler.ir.dag import walk
from scheduler.ir.storage import Ready
from scheduler.passes.chain import chained_edges
from scheduler.passes.fuse import MAX_CHECKED_PARTS, MAX_PARTS
from scheduler.planning.layout import PlanLayout

GPU, HOST = gpu_target(132), host_target(4)


@kernel
def smooth(i, x, y):
    if 0 < i < len(x) - 1:
        y[i] = x[i - 1] + x[i + 1]


@kernel
def wave(i, x, k, y):
    y[i] = np.tanh(x[i] * k) + x[i] * 0.1


@kernel
def moments(i, x, y, total, top):
    total.combine(x[i] * y[i])
    top.combine(x[i] - y[i])


@kernel
def draw(i, seed, table, y):
    y[i] = table[i % 4] * normal(seed, i)


def launches(g, target=HOST, optimize=True):
    """The kernels that each launch runs."""
    nodes = walk(PlanLayout(g.snapshot(), target, optimize).dag)
    commands = [node.command for node in nodes if not isinstance(node.command, Ready)]
    return [getattr(command, "names", (command.name,)) for command in commands]


def chain(g, step, length, n=64):
    x = g.input(f"x{len(g.dag)}", n, "int64")
    for _ in range(length):
        g.add(step(n, x, x := g.zeros(n, "int64")))
    return x


def increment(n, x, y):
    return shift.command(n, x, 1, y)


def test_only_work_that_nothing_could_notice_is_pruned():
    g = Graph()
    x, t = g.input("x", 8, "int64"), [g.zeros(8, "int64") for _ in range(4)]
    g.add(copy(x, t[0]))
    g.add(bump.command(8, t[0]))
    g.add(gather.command(8, x, x, t[1]))
    g.add(shift.command(4, x, 1, t[2][:4]))
    g.add(host_task(print, read(t[2][:4])))
    g.add(add.command(8, x, x, t[3]))
    g.add(fill(t[3], 1))
    g.output("t", t[3])
    assert sorted(launches(g)) == [("fill",), ("gather",), ("print",), ("shift",)]
    assert len(launches(g, optimize=False)) == 7


def test_a_fill_is_dropped_only_if_writes_cover_all_that_is_read():
    def fills(written, read_back):
        g = Graph()
        t = g.zeros(8, "int64")
        for key in written:
            g.add(copy(g.constant(1), t[key]))
        g.output("t", t[read_back])
        return launches(g, optimize=False).count(("fill",))

    assert fills([np.s_[:]], np.s_[:]) == fills([np.s_[:6]], np.s_[1:4]) == 0
    assert fills([np.s_[::2], np.s_[1::2]], np.s_[:]) == 0
    assert fills([np.s_[:6]], np.s_[5:]) == fills([np.s_[:4], np.s_[2:6]], np.s_[:]) == 1


def test_what_a_mask_selects_is_not_zeroed_first():
    g = Graph()
    x = g.input("x", 30_000, "float32")
    g.output("sorted", np.sort(x[x > 0]))
    assert ("fill",) not in launches(g, GPU)


def test_a_chain_and_its_sum_become_one_launch_with_no_temporaries():
    g = Graph()
    g.output("total", g.sum(chain(g, increment, 128)))
    assert launches(g, GPU) == [("shift",) * 128 + ("reduce",)]
    assert PlanLayout(g.snapshot(), GPU, True).temporary_bytes == 0


def test_a_fused_kernel_is_bounded():
    g = Graph()
    g.output("y", chain(g, increment, 1000))
    sizes = [len(names) for names in launches(g)]
    assert sum(sizes) == 1000 and max(sizes) <= MAX_PARTS and len(sizes) < 10


@pytest.mark.parametrize("target", [HOST, GPU], ids=["host", "gpu"])
def test_kernels_with_checks_are_fused_in_short_runs_that_share_a_program(target):
    def compiled_parts(choose):
        g = Graph()
        table = g.input("table", 64, "int64")
        steps = [increment, lambda n, x, y: gather.command(n, table, x, y)]
        g.output("y", chain(g, lambda *arguments: choose(steps)(*arguments), 256))
        return launches(g, target), sum(map(len, set(launches(g, target))))

    found, parts = compiled_parts(lambda steps: steps[1])
    assert found == [("gather",) * MAX_CHECKED_PARTS] * (256 // MAX_CHECKED_PARTS)
    found, parts = compiled_parts(random.Random(0).choice)
    assert sum(map(len, found)) == 256 and parts <= 2 * MAX_CHECKED_PARTS


def test_siblings_that_read_the_same_data_are_fused():
    g = Graph()
    x, out = g.input("x", 1000, "float32"), g.zeros(16, "float32")
    for branch in range(8):
        g.add(wave.command(1000, x, branch, t := g.zeros(1000, "float32")))
        g.add(moments.command(1000, t, t, Sum(out[branch]), Max(out[8 + branch])))
    g.output("out", out)
    assert launches(g, GPU) == [("wave", "moments") * 8]
    (inlet,) = PlanLayout(g.snapshot(), GPU, True).inputs
    assert inlet.mirror is None, "read once, so read straight from pinned memory"


def test_siblings_stay_apart_where_they_would_compete_for_registers():
    g = Graph()
    x = g.input("x", 1000, "float32")
    for k in range(40):
        g.output(f"sum {k}", (x * k).sum())
    assert [names.count("reduce") for names in launches(g, GPU)] == [16, 16, 8]

    g = Graph()
    table = g.constant(np.ones(4))
    for k in range(3):
        g.add(draw.command(1000, k, table, y := g.zeros(1000, "float64")))
        g.output(f"y{k}", y)
    assert launches(g, GPU) == launches(g, HOST) == [("draw",)] * 3


def test_a_neighbour_or_a_result_that_is_needed_ends_a_fusion():
    g = Graph()
    x = chain(g, increment, 1)
    g.add(smooth.command(64, x, y := g.zeros(64, "int64")))
    g.add(shift.command(64, y, g.sum(y), z := g.zeros(64, "int64")))
    g.output("z", z)
    for names in launches(g):
        assert not {"shift", "smooth"} <= set(names) and not {"shift", "reduce"} <= set(names)


@pytest.mark.parametrize("step", [smooth.command, lambda n, x, y: smooth.command(n - 1, x, y)])
def test_a_chain_of_stencils_needs_three_buffers(step):
    g, n = Graph(), 1 << 20
    g.output("total", g.sum(chain(g, step, 100, n)))
    assert PlanLayout(g.snapshot(), GPU, True).temporary_bytes <= 3 * 8 * n
    assert PlanLayout(g.snapshot(), GPU, False).temporary_bytes == 100 * 8 * n


def test_branches_that_may_overlap_share_no_memory():
    g = Graph()
    for name in "ab":
        g.output(name, g.sum(chain(g, smooth.command, 6)))
    layout = PlanLayout(g.snapshot(), GPU, True)
    offsets = [
        offset for _, offset in sorted(layout.offsets.items(), key=lambda s: int(s[0].name[6:]))
    ]
    half = len(offsets) // 2
    assert len(set(offsets)) < len(offsets) and not set(offsets[:half]) & set(offsets[half:])


@pytest.mark.parametrize(("n", "chained"), [(1024, 3), (1 << 20, 0)])
def test_only_small_kernels_start_early(n, chained):
    g = Graph()
    chain(g, increment, 4, n)
    assert len(chained_edges(g.snapshot().dag)) == chained


@pytest.mark.parametrize("optimize", [False, True])
async def test_a_failure_prevents_only_the_writes_that_depend_on_it(runner, optimize):
    g, counter, total = Graph(), runner.zeros(4, "int64"), runner.zeros((), "int64")
    x, picked, out = g.input("x", 4, "int64"), g.zeros(4, "int64"), g.zeros(4, "int64")
    g.add(bump.command(4, counter))
    g.add(copy(g.sum(x), total))
    g.add(gather.command(4, g.constant([1, 2]), x, picked))
    g.add(add.command(4, counter, picked[::-1], out))
    g.output("out", out)
    with pytest.raises(IndexError):
        await (await g.compile(runner, optimize=optimize))(x=[0, 1, 2, 3])
    assert (await counter.numpy()).tolist() == [1] * 4 and await total.numpy() == 6


def test_fusion_does_not_make_an_output_wait_for_other_work():
    g = Graph()
    g.output("quick", quick := chain(g, increment, 1))
    heavy = g.sum(g.input("large", 1 << 28, "int64"))
    g.add(shift.command(64, quick, heavy, late := g.zeros(64, "int64")))
    g.output("late", late)
    assert sorted(launches(g)) == [("reduce",), ("shift",), ("shift",)]


def test_fusions_and_guards_stay_bounded_however_many_conditions_there_are():
    g = Graph()
    flag, x = g.input("flag", (), bool), g.zeros(4, "int64")
    for number in range(200):
        with g.when(flag):
            for _ in range(2 + number % 50):
                g.add(bump.command(4, x))
    g.output("x", x)
    assert sum(map(len, {names for names in launches(g) if len(names) > 1})) <= 512
    assert PlanLayout(g.snapshot(), HOST, True).table_words < 4 * 200 * 27


async def test_measured_costs_steer_the_schedule(runner):
    g = Graph()
    for name in "abcde":
        g.add(fill(t := g.zeros(4, "int64"), 1), name=name)
        g.output(name, t)
    plan = await g.compile(runner, streams=2, costs={"e": 1.0})
    streams = {step.node: step.stream for step in plan.schedule.steps}
    assert list(streams.values()).count(streams["e"]) == 1


def random_floats(seed):
    rng, g = random.Random(seed), Graph()
    n = g.size(max=3000)
    pool = [g.input("x", n, "float32")]
    for step in range(14):
        a, b = rng.choice(pool), rng.choice(pool)
        out = g.zeros(n, rng.choice(["float16", "float32", "float32", "float64"]))
        kind = rng.choice(["wave", "wave", "add", "smooth", "moments", "scaled"])
        if kind == "moments":
            results = g.zeros(2, "float32")
            g.add(moments.command(n, a, b, Sum(results[0]), Max(results[1])))
            g.output(f"moments{step}", results)
            continue
        arguments = {"wave": (a, rng.random()), "add": (a, b), "smooth": (a,)}
        if kind == "scaled":
            g.add(wave.command(n, a, g.max(b), out))
        else:
            g.add(globals()[kind].command(n, *arguments[kind], out))
        pool.append(out)
    g.add(gather.command(1, pool[-2], g.input("at", 1, "int64"), g.zeros(1, "float64")))
    g.output("last", pool[-1])
    g.output("total", g.sum(pool[-1]))
    return g


@pytest.mark.parametrize("seed", range(3))
async def test_optimising_changes_no_bit_and_no_error(runner, seed):
    g = random_floats(seed)
    plain = await g.compile(runner, mode="streams", optimize=False, instances=1)
    tuned = await g.compile(runner, instances=1)
    assert len(tuned.schedule.steps) < len(plain.schedule.steps)
    for length in (3000, 777, 1):
        x = np.random.default_rng(length).normal(size=length)
        want, have = await plain(x=x, at=[0]), await tuned(x=x, at=[0])
        assert {k: v.tobytes() for k, v in have.items()} == {
            k: v.tobytes() for k, v in want.items()
        }
        for plan in (plain, tuned):
            with pytest.raises(IndexError, match="gather"):
                await plan(x=x, at=[length])
