"""Expressions among kernels, loops, scopes and state, and what is refused."""

import gc
import inspect
import weakref
from typing import NamedTuple

import networkx as nx
import numpy as np
import pytest
from numpy_oracle import evaluate
from oracle import assert_same

from runtime import Sum, fill, host_task, kernel, read, write
from scheduler import Graph


@kernel
def count_and_square(i, x, y, total):
    y[i] = x[i] * x[-1] + len(x)
    total.combine(1)


async def test_expressions_mix_with_kernels_tasks_and_arrays(runner):
    values, table = np.arange(-3.0, 5), await runner.array(np.arange(8.0))
    g = Graph()
    x = g.input("x", 8, "float64") * table
    chosen = x[x > 0]
    y, count, doubled = np.empty_like(chosen), g.zeros(2, "int64"), np.empty_like(x)
    g.add(count_and_square.command(chosen.shape, chosen, y, Sum(count[1])))
    g.add(host_task(lambda a, b: np.multiply(a, 2, out=b), read(x + 1), write(doubled)))
    g.buffer(table)[:2] = count + 0.5
    g.output("y", y)
    g.output("doubled", doubled)
    result, x = await g.run(runner, x=values), values * np.arange(8)
    assert_same(result["y"], x[x > 0] * x[-1] + 4)
    assert_same(result["doubled"], 2 * (x + 1))
    assert (await table.numpy())[:3].tolist() == [0.5, 4.5, 2]


async def test_state_is_updated_in_place(runner):
    g = Graph()
    average = g.state("average", 3, "float32")
    average += 0.5 * (g.input("x", 3, "float32") - average)
    plan, mine, yours = await g.compile(runner), *(runner.zeros(3, "float32") for _ in range(2))
    for state, x in (mine, 8), (yours, 2), (mine, 8):
        await plan(average=state, x=[x] * 3)
    assert ((await mine.numpy()).tolist(), (await yours.numpy()).tolist()) == ([6] * 3, [1] * 3)


async def test_top_k_and_partition(runner):
    g = Graph()
    x = g.input("x", g.size(max=9), "float32")
    names = "best", "places", "parted", "count"
    for name, each in zip(names, (*g.top_k(x[x != 0], 3), *g.partition(x, x < 2)), strict=True):
        g.output(name, each)
    plan = await g.compile(runner)
    result = await plan(x=[2, 0, -np.inf, np.nan, 2, 0])
    assert_same(result["best"], np.float32([np.nan, 2, 2]))
    assert_same(result["parted"], np.float32([0, -np.inf, 0, 2, np.nan, 2]))
    assert (result["places"].tolist(), result["count"]) == ([2, 0, 3], 3)
    assert (await plan(x=[0, -np.inf, 0, 1, -np.inf]))["places"].tolist() == [1, 0, 2]
    with pytest.raises(ValueError, match="too few values"):
        await plan(x=[1, 0, 0, 1])


async def test_partition_of_lengths_that_were_found_separately(runner):
    g = Graph()
    x = g.input("x", 5, "int64")
    g.output("parted", g.partition(x[x > 1], x[x > 1] > 3)[0])
    assert (await g.run(runner, x=[2, 0, 5, 3, 4]))["parted"].tolist() == [5, 4, 2, 3]


@pytest.mark.parametrize("dtype", ["float32", "int32"])
async def test_large_products(runner, dtype):
    rng, g = np.random.default_rng(0), Graph()
    a, b = rng.integers(-3, 4, (2, 70, 200)).astype(dtype), rng.integers(-3, 4, (90, 200))
    x = g.input("a", a.shape, dtype)
    g.output("all", x @ b.astype(dtype).T)
    g.output("some", x[0][x[0, :, 0] > 0] @ np.tile(b.astype(dtype).T, 2))
    g.output("thin", x @ b[:2].T)
    result = await g.run(runner, a=a)
    assert_same(result["all"], a @ b.astype(dtype).T)
    assert_same(result["some"], a[0][a[0, :, 0] > 0] @ np.tile(b.astype(dtype).T, 2))
    assert_same(result["thin"], a @ b[:2].T)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
async def test_products_with_few_columns(runner, dtype):
    def products(a, b):
        return a[0] @ b[0], a @ b, a[0] @ b, a[0][a[0, :, 0] > 0] @ b[1], a[0] @ b[0].T.copy().T

    rng, g = np.random.default_rng(0), Graph()
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((2, 700, 67), (2, 67, 3)))
    rows = g.size(max=700)
    x, y = g.input("a", (2, rows, 67), dtype), g.input("b", b.shape, dtype)
    for number, each in enumerate(products(x, y)):
        g.output(str(number), each)
    plan = await g.compile(runner)
    for count in 700, 5:
        results = await plan(a=a[:, :count], b=b)
        for number, expected in enumerate(products(a[:, :count], b)):
            np.testing.assert_array_equal(results[str(number)], expected, strict=True)


class Pair(NamedTuple):
    low: object
    high: object


async def test_iterate(runner, mode):
    g = Graph()
    x, limit = g.input("x", 5, "int64"), g.input("limit", (), "int64")

    def step(a, b, count):
        return b, np.roll(a, 1) + b, count + 1

    ends = g.iterate(step, (x, x * 2, 0), lambda a, b, _: b.sum() < 1000, limit)
    swapped = g.iterate(lambda low, high: Pair(high, low[::-1]), Pair(x, -x), max_iterations=3)
    nested = g.iterate(lambda v: g.iterate(lambda w: w + v[0], v, max_iterations=2), x, None, limit)
    for name, each in zip("abcde", (*ends, swapped.low, nested), strict=True):
        g.output(name, each)
    plan, values = await g.compile(runner, mode=mode), np.arange(1, 6)
    for passes in 0, 3, 20:
        expected, v = (values, values * 2, 0), values
        for _ in range(passes):
            expected, v = step(*expected) if expected[1].sum() < 1000 else expected, v + 2 * v[0]
        result = await plan(x=values, limit=passes)
        for name, each in zip("abcde", (*expected, -values[::-1], v), strict=True):
            assert_same(result[name], np.asarray(each))


async def test_an_element_keeps_its_value_through_a_loop(runner):
    g = Graph()
    x = g.input("x", 3, "int64").copy()
    first, scale = x[0], x.sum() * 2
    with g.loop(max_iterations=3) as loop:
        x += first * scale
        with g.when(x[1] > 20):
            x[2] = loop.iterations
    g.output("x", x)
    g.output("place", first)
    g.output("value", first + 0)
    result = await g.run(runner, x=[1, 2, 3])
    assert (result["x"].tolist(), result["place"], result["value"]) == ([37, 38, 2], 37, 1)


async def test_a_row_at_a_scalar_index_is_a_view_in_loops_and_commands(runner):
    g = Graph()
    m = g.input("m", (3, 2), "int64").copy()
    best, total = m[m[:, 0].argmax()], g.zeros(2, "int64")
    with g.loop(max_iterations=3) as loop:
        total += best
        m[loop.iterations][1] += 10
    g.add(fill(best[0][None], -1))
    _, row = g.iterate(lambda a, _: (a + 1, a[a[:, 0].argmax()]), (m, total), max_iterations=2)
    for name, each in {"m": m, "total": total, "row": row}.items():
        g.output(name, each)
    result = await g.run(runner, m=[[1, 2], [5, 6], [3, 4]])
    assert result["m"].tolist() == [[1, 12], [-1, 16], [3, 14]]
    assert (result["total"].tolist(), result["row"].tolist()) == ([15, 28], [4, 15])


async def test_a_row_at_a_scalar_index_is_a_view_for_flags_and_dags(runner):
    g, dag = Graph(), nx.DiGraph()
    m = g.input("m", (2, 2), "int64").copy()
    row = m[m[:, 0].argmax()]
    with g.loop(row[0], max_iterations=9):
        m -= 1
    dag.add_node("fill", command=fill(row[1:], 99))
    g.add_networkx(dag)
    g.output("m", m)
    assert (await g.run(runner, m=[[1, 2], [3, 4]]))["m"].tolist() == [[-2, -1], [0, 99]]


async def test_empty_arrays(runner):
    g = Graph()
    x = g.input("x", g.size(max=4), "int64")
    g.output("before", np.concatenate([[0], x[:-1]]) + x)
    assert (await g.run(runner, x=np.zeros(0, "int64")))["before"].shape == (0,)
    g.output("padded", np.pad(x, 1, "edge")[1:] + 1)
    with pytest.raises(ValueError, match="empty axis"):
        await g.run(runner, x=np.zeros(0, "int64"))


def launches(plan):
    return sum(not str(step.node).startswith("output") for step in plan.schedule.steps)


async def test_expressions_fuse_as_hand_written_kernels_would(runner):
    g = Graph()
    u, a, b = g.input("u", (50, 60), "float32"), *(g.input(e, (), "float32") for e in "ab")
    middle = u[1:-1, 1:-1]
    g.output("next", middle + a / b * (u[2:, 1:-1] + u[:-2, 1:-1] - 2 * middle), on="device")
    plan = await g.compile(runner, instances=1)
    assert launches(plan) == 1 and not plan.memory.temporaries
    g = Graph()
    padded = np.pad(g.input("u", (g.size(max=50), 60), "float32"), 1)
    g.output("next", padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:], on="device")
    plan = await g.compile(runner, instances=1)
    assert launches(plan) == 1 and not plan.memory.temporaries


async def test_scalars_need_no_launches_of_their_own(runner):
    g = Graph()
    x = g.input("x", 5000, "float64")
    sums = np.stack([(x * k).sum() for k in range(1, 4)])
    g.output("sums", sums)
    g.output("ratio", np.sqrt(sums[0] / sums[1] + 1) > 1, on="device")
    plan = await g.compile(runner, instances=1)
    assert len([step for step in plan.schedule.steps if "output" not in str(step.node)]) == 1
    result = await plan(x=np.ones(5000))
    assert result["sums"].tolist() == [5000, 10000, 15000] and await result["ratio"].numpy()


def test_nodes_are_named_by_scope_operation_and_line():
    g = Graph()
    x = g.input("x", 3, "float32")
    with g.scope("outer"), g.scope("inner"):
        np.exp(x) + 1
        g.add(fill(g.zeros(1, "int8"), 1), name="mine")
        dag = nx.DiGraph()
        dag.add_node("yours", command=fill(g.zeros(1, "int8"), 1))
        g.add_networkx(dag)
    line = test_nodes_are_named_by_scope_operation_and_line.__code__.co_firstlineno + 4
    names = [f"{each} at test_structure.py:{line}" for each in ("exp", "add")]
    assert list(g.dag) == [f"outer/inner/{each}" for each in (*names, "mine", "yours")]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("x[k + 9]", IndexError),
        ("x[x > 99][0]", IndexError),
        ("x[x > 99].max()", ValueError),
        ("x[x > 0] + x[x > 1]", ValueError),
        ("y = x.copy(); y[x > 0] = x; y", ValueError),
    ],
)
async def test_an_error_at_run_time_names_its_node(runner, text, error):
    g = Graph()
    (result,) = evaluate(text, {"x": g.input("x", 3, "int64"), "k": g.input("k", 2, "int64")})
    g.output("result", result)
    with pytest.raises(error, match=r"node '\w+ at <string>:\d"):
        await g.run(runner, x=[0, 1, 2], k=[0, 1])


REFUSED = [
    ("1 if x[0] > 0 else 2", TypeError, "np.where.*g.when"),
    ("float(x[0])", TypeError, "Python number.*g.output"),
    ("range(k[0])", TypeError, "g.iterate"),
    ("np.asarray(x)", TypeError, "np.stack.*host_task"),
    ("np.arange(4)[k]", TypeError, "g.constant"),
    ("np.median(x)", TypeError, "do not support np.median.*@kernel"),
    ("np.logaddexp(x, x)", TypeError, "do not support np.logaddexp"),
    ("np.sum(x, where=x > 0)", TypeError, "np.sum.*'where'"),
    ("a = np.ones(3); a += x; a", TypeError, "cannot store a graph's values in a ndarray"),
    ("x + 'text'", TypeError, "NotImplemented"),
    ("x[: k[0]]", TypeError, "use a mask"),
    ("x += 1; x", ValueError, "read-only.*copy"),
    ("np.broadcast_to(x + 1, (2, 3))[0, 0] = 1; x", ValueError, "read-only"),
    ("x + k", ValueError, r"shapes \(3,\) and \(2,\) do not broadcast"),
    ("x @ k", ValueError, "do not fit"),
    ("v = k + 1; v += 0.5; v", TypeError, "float64, which cannot be stored"),
    ("k.astype('uint8') + 300", OverflowError, "300"),
    ("x.astype('float16') * 70000", ValueError, "too large for float16"),
    ("k ** -1", ValueError, "negative power"),
    ("(x * 1j).astype('float32')", TypeError, r"\.real"),
    ("y = x + 1; y[x > 0] = x[0] * 1j; y", TypeError, r"\.real"),
    ("y = x + 1; np.add.at(y, k, 1j); y", TypeError, r"\.real"),
    ("t = (x + 1)[0][None]; t += 1; t", ValueError, r"write to x\[0, \.\.\.\]"),
    ("t = x.sum()[None]; t[0] = 1; t", ValueError, "view of a scalar"),
    ("x[None][k[0]][0] = 1; x", ValueError, "read-only"),
    ("np.pad(x[:0], 1, 'edge')", ValueError, "empty axis"),
    ("x[x > 0][None, 1:]", TypeError, "must stay the first axis"),
    ("np.tanh(x * 1j)", TypeError, r"^tanh at <string>:1: .*complex numbers.*abs\(\)$"),
    ("np.bitwise_and.at(x + 1, k, 1)", TypeError, "at <string>:1: .*does not take float32"),
    ("np.negative.at(x + 1, k)", TypeError, "do not support np.negative.at"),
    ("x[x]", IndexError, "not float32"),
    ("x[k > 0]", IndexError, "does not fit"),
    ("x[3]", IndexError, "out of range"),
    ("x + other", ValueError, "another graph"),
    ("g.top_k(x, 4)", ValueError, "cannot take 4"),
    ("np.outer(x, x)[:, x > 0]", TypeError, "must stay the first axis"),
    ("g.iterate(lambda v: v / 2, k, max_iterations=3)", TypeError, "keep its shape and dtype"),
    ("g.iterate(lambda v: v, x)", TypeError, "never end"),
    ("with g.when(x[0] > 0): y = x + 1\ny * 2", ValueError, r"x\[\.\.\.\] = .*g.iterate"),
    ("with g.loop(max_iterations=2): y = x + 1\ng.output('y', y)", ValueError, "g.iterate"),
    ("y = x + 1\nwith g.loop(max_iterations=2): y = y + 1\ny", ValueError, "g.iterate"),
]


@pytest.mark.parametrize(("text", "error", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_built_says_what_to_do(text, error, message):
    g, h = Graph(), Graph()
    names = {"x": g.input("x", 3, "float32"), "k": g.input("k", 2, "int64"), "g": g}
    with pytest.raises(error, match=message):
        evaluate(text, names | {"other": h.input("other", 3, "float32")})


async def test_an_output_that_nothing_writes_is_refused(runner):
    g = Graph()
    y = g.zeros(3, "float32", "forgotten")
    fill(y, 1)
    g.output("y", y)
    with pytest.raises(ValueError, match=r"nothing writes <forgotten.*g\.add"):
        await g.run(runner)


def test_a_loop_of_like_steps_reuses_its_kernels_and_constants():
    g, weights = Graph(), np.arange(5.0)
    x = g.input("x", 5, "float64")
    for k in range(200):
        x = np.tanh(x * weights + k)
    commands = [command for _, command in g.dag.nodes(data="command")]
    assert len({each.program for each in commands}) == 3
    assert len({b.storage for each in commands for b in each.reads if b.readonly}) == 2


def test_buffers_do_not_keep_their_graph_alive():
    g = Graph()
    y, dag = g.input("x", 3, "float32") + 1, weakref.ref(g.dag)
    del g
    gc.collect()
    assert dag() is None
    with pytest.raises(ValueError, match="no longer exists"):
        y + 1


async def test_a_fused_launchs_error_names_the_line_that_failed(runner):
    g = Graph()
    x = g.input("x", 4, "int64")
    y = x + 1
    g.output("z", x[y] * 2)
    line = inspect.currentframe().f_lineno - 1
    with pytest.raises(IndexError) as caught:
        await g.run(runner, x=[0, 1, 2, 3])
    assert f"'index at test_structure.py:{line}'" in caught.value.__notes__[0]


async def test_an_output_row_at_a_scalar_index_has_its_final_values(runner):
    g = Graph()
    m = g.input("m", (3, 2), "int64").copy()
    g.output("row", m[m[:, 0].argmax()])
    m += 10
    assert (await g.run(runner, m=[[1, 2], [5, 6], [3, 4]]))["row"].tolist() == [15, 16]
