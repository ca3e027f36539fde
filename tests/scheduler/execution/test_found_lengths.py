"""Lengths that are found on the device: kernels see the true one, and so does the caller."""

import pickle

import numpy as np
import pytest
from samples import buffer
from simulator.rig import real_compiler
from support import gather, same, shift

from runtime import (
    ArgMax,
    Array,
    Max,
    Size,
    Sum,
    WorkGroups,
    copy,
    fill,
    kernel,
    read,
    reduce,
)
from runtime.backends.interface import gpu_target
from runtime.language.codegen.arguments import ALL_UNCHECKED
from runtime.model.found import all_room, refuse_found
from runtime.model.size import FoundSize
from scheduler import Graph


@kernel
def take(i, x, y):
    y[i] = x[i]


@kernel
def smooth(i, x, y):
    y[i] = x[max(i - 1, 0)] + x[i] + x[min(i + 2, len(x) - 1)]


@kernel
def from_the_end(i, x, count, y):
    y[i] = x[-1 - i] + 1000 * len(x) + 1000_000 * count


@kernel
def group_sums(group, x, total):
    for i in group:
        total.combine(x[i])


@kernel
def rows_below(index, x, y):
    i, j = index
    y[i, j] = x[i + 1, j] if i + 1 < len(x) else -1


def prefix(g, shape, name="x", dtype="int64"):
    """The first `k` rows of an input, where a kernel writes `k`, which is the input `{name}_k`."""
    x, length = g.input(name, shape, dtype), g.zeros((), "int64")
    g.add(copy(g.input(f"{name}_k", (), "int64"), length))
    rows = g.zeros((FoundSize(x.shape[0], length, "k"), *x.shape[1:]), dtype)
    g.add(take.command(rows.shape, x, rows))
    return rows


def like(g, x):
    return g.zeros(x.shape, x.dtype)


def numbers(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 1000, shape)


def found(bound=100):
    return FoundSize(bound, buffer((), "int64", "length"), "k")


@pytest.mark.parametrize("optimize", [True, False])
async def test_kernels_see_the_true_length(runner, optimize):
    g = Graph()
    x = prefix(g, g.size(3000))
    (k,) = x.shape
    smoothed, backwards, total, count = like(g, x), like(g, x), g.zeros((), int), g.zeros(2, int)
    g.add(smooth.command(k, x, smoothed))
    g.add(from_the_end.command(k, x, k, backwards))
    g.add(group_sums.command(WorkGroups(k, 64), x, Sum(total)))
    g.add(fill(count, k))
    results = {
        "smoothed": smoothed,
        "backwards": backwards,
        "total": total,
        "count": count,
        "sum": g.sum(x),
    }
    for name, result in {**results, "unwritten": np.zeros_like(like(g, x))}.items():
        g.output(name, result)
    plan = await g.compile(runner, optimize=optimize, instances=1)
    for n, k in [(3000, 3000), (3000, 1), (3000, 0), (3000, 2), (700, 65), (700, 699), (0, 0)]:
        values = numbers(n, k)
        out, x, i = await plan(x=values, x_k=k), values[:k], np.arange(k)
        same(out["smoothed"], x[np.maximum(i - 1, 0)] + x + x[np.minimum(i + 2, k - 1)])
        same(out["backwards"], x[::-1] + 1001_000 * k)
        same(out["unwritten"], np.zeros_like(x))
        assert out["total"] == out["sum"] == x.sum()
        assert out["count"].tolist() == [k, k]


async def test_rows_and_views_of_them(runner):
    g = Graph()
    x = prefix(g, (200, 3))
    g.add(rows_below.command(x.shape, x, y := like(g, x)))
    g.add(reduce(x, ArgMax(place := g.zeros((), "int64"))))
    for name, result in {"y": y, "again": y, "column": x[:, 1], "place": place}.items():
        g.output(name, result)
    plan, values = await g.compile(runner), numbers((200, 3))
    for k in (200, 1, 77):
        out = await plan(x=values, x_k=k)
        same(out["y"], np.concatenate([values[1:k], np.full((1, 3), -1)]))
        same(out["again"], out["y"])
        same(out["column"], values[:k, 1])
        assert out["place"] == values[:k].argmax()


async def test_reshaped_broadcast_and_resized_views(runner):
    g = Graph()
    x, table = prefix(g, (30, 4)), g.input("table", (30, 2), "int64")
    k = x.shape[0]
    g.output("folded", x.reshape(k, 2, 2))
    g.output("repeated", x[:, 1:2].broadcast_to((k, 5)))
    g.output("resized", table.resized(k))
    g.output("first", x.resized(30).reshape(-1)[:4])
    plan, values = await g.compile(runner), numbers((30, 4))
    for k in (30, 1, 7):
        out = await plan(x=values, x_k=k, table=values[:, 2:])
        same(out["folded"], values[:k].reshape(k, 2, 2))
        same(out["repeated"], values[:k, 1:2].repeat(5, 1))
        same(out["resized"], values[:k, 2:])
        same(out["first"], values[0])


async def test_an_index_is_checked_against_the_true_length(runner):
    g = Graph()
    x, picked = prefix(g, 50), g.zeros(1, "int64")
    g.add(gather.command(1, x, g.input("place", 1, "int64"), picked))
    g.output("picked", picked)
    plan, values = await g.compile(runner), numbers(50)
    for place in (9, -1, -10):
        assert (await plan(x=values, x_k=10, place=[place]))["picked"] == values[:10][place]
    for place in (10, -11):
        with pytest.raises(IndexError, match="kernel gather"):
            await plan(x=values, x_k=10, place=[place])


async def test_two_lengths_are_not_taken_for_each_other(runner):
    g = Graph()
    x, y = prefix(g, 50), prefix(g, 50, "y")
    g.add(take.command(x.shape, y, out := like(g, x)))
    g.output("out", out)
    plan, values = await g.compile(runner), numbers(50)
    same((await plan(x=values, x_k=5, y=-values, y_k=5))["out"], -values[:5])
    with pytest.raises(IndexError, match="kernel take"):
        await plan(x=values, x_k=6, y=values, y_k=5)


async def test_the_greatest_of_nothing_fails_the_run_and_what_depends_on_it(runner, mode):
    g, kept = Graph(), runner.zeros(1, "int64")
    g.add(fill(kept, g.max(prefix(g, 5000))))
    plan, values = await g.compile(runner, mode=mode), numbers(5000)
    await plan(x=values, x_k=7)
    with pytest.raises(ValueError, match=r"Max of .* it is empty"):
        await plan(x=values, x_k=0)
    assert await kept.numpy() == values[:7].max()
    await plan(x=values, x_k=4999)
    assert await kept.numpy() == values[:4999].max()


def reachable_bytes(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return np.asarray(array if array.base is None else array.base).nbytes


@pytest.mark.parametrize("on", ["host", "device"])
async def test_an_output_has_exactly_its_length(runner, mode, on):
    g = Graph()
    x = prefix(g, g.size(20_000))
    g.output("x", x, on)
    g.output("later", g.sum(x))
    plan = await g.compile(runner, mode=mode, instances=1)

    async def check(result, wanted):
        assert isinstance(result, Array) == (on == "device")
        reached = result.storage.nbytes() if on == "device" else reachable_bytes(result)
        assert reached == wanted.nbytes
        same(await result.numpy() if on == "device" else result, wanted)

    results = []
    for n, k in [(20_000, 20_000), (20_000, 9000), (20_000, 3), (20_000, 0), (40, 7), (40, 0)]:
        inputs = {"x": numbers(n, k), "x_k": k}
        run = await plan.submit(**inputs)
        ways = [await run["x"], (await run)["x"], (await plan(**inputs))["x"]]
        ways += [(await plan.profile(**inputs)).outputs["x"]] if k == 3 else []
        results += [(each, inputs["x"][:k]) for each in ways]
    for result, wanted in results:
        await check(result, wanted)


async def test_a_failed_run_gives_no_output(runner):
    g = Graph()
    x = prefix(g, 20_000)
    g.max(x)
    g.output("host", x)
    g.output("device", x, "device")
    plan, values = await g.compile(runner), numbers(20_000)
    run = await plan.submit(x=values, x_k=0)
    for name in ("device", "host"):
        with pytest.raises(ValueError, match="it is empty"):
            await run[name]
    same((await plan(x=values, x_k=2))["host"], values[:2])


async def test_each_pass_of_a_loop_finds_its_own_length(runner, mode):
    g = Graph()
    x, totals = g.input("x", 300, "int64"), g.zeros(1, "int64")
    outer = prefix(g, 300, "y")
    with g.loop(max_iterations=g.input("passes", (), "int64")) as loop:
        g.add(copy(loop.iterations, length := g.zeros((), "int64")))
        rows = g.zeros(FoundSize(300, length, "k"), "int64")
        g.add(kernel(_add_to).command(rows.shape, x, rows))
        g.add(kernel(_add_to).command(1, g.sum(rows)[None], totals))
        g.add(shift.command(outer.shape, outer, 1, outer))
    g.output("totals", totals)
    g.output("outer", outer)
    plan, values = await g.compile(runner, mode=mode), numbers(300)
    for passes in (6, 0):
        out = await plan(x=values, passes=passes, y=values, y_k=9)
        assert out["totals"] == sum(values[:k].sum() for k in range(passes))
        same(out["outer"], values[:9] + passes)


def _add_to(i, x, y):
    y[i] += x[i]


async def test_element_wise_kernels_fuse_but_not_with_the_writer_of_their_length(runner):
    g = Graph()
    x = prefix(g, 1 << 20, dtype="int32")
    g.add(shift.command(x.shape, x, 1, y := like(g, x)))
    g.output("total", g.sum(y))
    plan = await pickle.loads(pickle.dumps(g)).compile(runner, instances=1)
    assert plan.memory.temporaries <= 256
    assert (
        plan.source().count("with_lengths(cursor, [&]") + plan.source().count("with_lengths([&]")
        == 1
    )
    values = numbers(1 << 20).astype("int32")
    for k in (1 << 20 if runner.policy == "thread" else 5000, 3, 4097):
        assert (await plan(x=values, x_k=k))["total"] == (values[:k] + 1).sum()


async def test_a_length_outside_its_bounds_reaches_no_other_memory(runner):
    g = Graph()
    g.output("x", prefix(g, 10))
    plan, values = await g.compile(runner), numbers(10)
    same((await plan(x=values, x_k=1 << 40))["x"], values)
    same((await plan(x=values, x_k=-3))["x"], values[:0])


def test_checks_are_dropped_only_if_they_pass_at_every_length():
    def is_unchecked(command):
        words = np.frombuffer(command.bind(gpu_target(8), lambda storage: 0, {}).words, "int64")
        return bool(words[5] & ALL_UNCHECKED)

    n = Size(100)
    k = found(n)
    for command in (take.command(k, buffer(n), buffer(k)), smooth.command(k, buffer(k), buffer(k))):
        assert is_unchecked(command) and not command.may_fail
        assert any(each is k.length for each in command.reads)
    command = take.command(n, buffer(k), buffer(n))
    assert command.may_fail and not is_unchecked(command)


def test_what_would_take_the_capacity_for_the_length_is_refused():
    k = found()
    x, table = buffer(k), buffer((k, 3))
    views = x[1:], x[:5], x[::-1], x[::2], x[0], x[-1], x[None], table.T, buffer((3, k))[1]
    attempts = [
        *[lambda view=view: fill(view, 1) for view in views],
        lambda: take.command(k + 1, buffer(200), buffer(200)),
        lambda: take.command((3, k), buffer((3, 100)), buffer((3, 100))),
        lambda: fill(buffer(3), 2 * k),
        lambda: reduce(table, Sum(buffer(3)), axis=0),
        lambda: reduce(table, Sum(buffer(k)), axis=1),
        lambda: Graph().input("x", k, "int64"),
        lambda: Graph().loop(max_iterations=k).__enter__(),
        lambda: Graph().output("x", x[::-1]),
        lambda: FoundSize(k * 2, k.length, "twice"),
        lambda: refuse_found("a task", 3, x),
        lambda: refuse_found("a task", k),
    ]
    for attempt in attempts:
        with pytest.raises(TypeError, match="found on the device"):
            attempt()
    refuse_found("a task", all_room(table.storage), Size(3), buffer(Size(3))[-1], read)
    with pytest.raises(ValueError, match="holds its length"):
        reduce(buffer(k, "int64"), Max(k.length))


@pytest.mark.parametrize(("policy", "architecture"), [("cuda", "sm_90"), ("hip", "gfx942")])
def test_the_real_compilers_take_found_lengths(policy, architecture):
    compiler = real_compiler(policy, architecture)
    k, total, start = found(), Sum(buffer(())), "early" if policy == "cuda" else "plain"
    for command in (
        from_the_end.command(k, buffer(k), found(), buffer(k)),
        group_sums.command(WorkGroups(k, 64), buffer(k), total),
    ):
        assert compiler.compile(command.program.source(gpu_target(132), start))
