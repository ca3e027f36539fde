import networkx as nx
import numpy as np
import pytest
from support import add, bump, gather, same, shift

from runtime import RawKernel, Sum, copy, fill, kernel
from scheduler import Graph
from scheduler.ir import builder

MODES = ["streams", "replay"]


@kernel
def square(i, x, y):
    y[i] = x[i] * x[i]


@kernel
def gap(i, a, b, total):
    total.combine(a[i] - b[i])


@kernel
def keep_positive(i, x, y):
    if x[i] > 0:
        y[i] = x[i]


def test_edges_come_from_reads_and_writes():
    g = Graph()
    x, a, b = g.input("x", 8, "int64"), g.zeros(8, "int64"), g.zeros(8, "int64")
    left, right = g.add(copy(x[:4], a[:4])), g.add(copy(x[4:], a[4:]))
    reader = g.add(copy(a, b), name="reader")
    again = g.add(fill(a[6:], 0))
    last = g.add(fill(g.zeros(1, "int64"), 0), after=[left], name="reader")
    assert reader == "reader" != last
    wanted = {(left, reader), (right, reader), (reader, again), (right, again), (left, last)}
    assert set(g.dag.edges) == wanted
    assert g.dag.nodes[reader]["command"].reads[0] is a


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("optimize", [False, True])
async def test_kernels_and_reductions_run_as_one_graph(runner, mode, optimize):
    n, g = 5000, Graph()
    x, y = g.input("x", n, "float32"), g.input("y", n, "float32")
    xx, yy, total = g.zeros(n, "float32"), g.zeros(n, "float32"), g.zeros((), "float32")
    g.add(square.command(n, x, xx))
    g.add(square.command(n, y, yy))
    g.add(gap.command(n, xx, yy, Sum(total)))
    g.add(shift.command(n, xx, total, yy))
    g.output("total", total)
    g.output("peak", g.max(xx))
    g.output("shifted", yy)
    plan = await g.compile(runner, mode=mode, optimize=optimize)
    for seed in range(3):
        a, b = np.random.default_rng(seed).integers(30, size=(2, n))
        result = await plan(x=a, y=b)
        want = np.float32((a * a - b * b).sum())
        same(result["total"], want)
        same(result["peak"], np.float32((a * a).max()))
        same(result["shifted"], np.float32(a * a) + want)


async def test_the_schedule_is_readable(runner):
    g = Graph()
    x, a, b = g.input("x", 8, "int64"), g.zeros(8, "int64"), g.zeros(8, "int64")
    g.add(shift.command(8, x, 1, a), name="left")
    g.add(shift.command(8, x, 2, b), name="right")
    g.add(add.command(8, a, b, out := g.zeros(8, "int64")), name="join")
    g.output("out", out)
    assert str((await g.compile(runner, optimize=False)).schedule).splitlines() == [
        "3 steps, 2 streams, 1 wait",
        "stream 0  left",
        "stream 1  right  [records]",
        "stream 0  join  [waits for right]",
    ]
    assert str((await g.compile(runner)).schedule).endswith("stream 0  left + right + join")


@pytest.mark.parametrize("mode", MODES)
async def test_no_run_sees_what_an_earlier_one_left(runner, mode):
    g = Graph()
    x, kept, counts = g.input("x", 64, "int64"), g.zeros(64, "int64"), g.zeros(64, "int64")
    half = g.zeros(64, "int64")
    g.add(keep_positive.command(64, x, kept))
    g.add(bump.command(64, counts))
    g.add(copy(x[:32], half[:32]))
    for name, buffer in {"kept": kept, "counts": counts, "half": half}.items():
        g.output(name, buffer)
    g.output("untouched", half[-3:])
    plan, rng = await g.compile(runner, mode=mode, instances=1), np.random.default_rng(0)
    for _ in range(20):
        values = rng.integers(-9, 9, 64)
        result = await plan(x=values)
        same(result["kept"], np.maximum(values, 0))
        same(result["counts"], np.ones(64, "int64"))
        same(result["half"], np.where(np.arange(64) < 32, values, 0))
        same(result["untouched"], np.zeros(3, "int64"))


async def test_any_buffer_can_be_an_output(runner):
    g, state = Graph(), await runner.array([1, 2, 3, 4])
    x, t = g.input("x", (2, 2), "int64"), g.zeros(4, "int64")
    g.output("early", t)
    g.add(shift.command(4, state, 1, t))
    outputs = {"again": t, "input": x, "view": x.T[0], "state": state, "table": g.constant([7, 8])}
    for name, buffer in outputs.items():
        g.output(name, buffer)
    result = await g.run(runner, x=[[1, 2], [3, 4]])
    assert {name: value.tolist() for name, value in result.items()} == {
        "early": [2, 3, 4, 5],
        "again": [2, 3, 4, 5],
        "input": [[1, 2], [3, 4]],
        "view": [1, 3],
        "state": [1, 2, 3, 4],
        "table": [7, 8],
    }


@pytest.mark.parametrize("mode", MODES)
async def test_an_empty_graph_runs(runner, mode):
    assert await (await Graph().compile(runner, mode=mode))() == {}


async def test_a_plan_is_a_snapshot(runner):
    g, table = Graph(), np.arange(3)
    t = g.zeros(3, "int64")
    g.add(shift.command(3, g.constant(table), 1, t))
    g.output("t", t)
    table[:] = 9
    plan = await g.compile(runner)
    g.add(bump.command(3, t))
    same((await plan())["t"], np.arange(3) + 1)
    same((await g.run(runner))["t"], np.arange(3) + 2)


@pytest.mark.parametrize("mode", MODES)
async def test_a_networkx_dag_runs_with_its_own_keys_and_edges(runner, mode):
    g, dag = Graph(), nx.DiGraph()
    x, a, b = g.input("x", 4, "int64"), g.zeros(4, "int64"), g.zeros(4, "int64")
    first = g.add(shift.command(4, x, 0, a))
    dag.add_node(("last", 1), command=add.command(4, a, b, b), colour="red")
    dag.add_node(0, command=bump.command(4, a))
    dag.add_node(1, command=shift.command(4, x, 10, b))
    dag.add_edges_from([(0, "join"), (1, "join"), ("join", ("last", 1)), (first, 1)])
    g.add_networkx(dag)
    g.output("b", b)
    assert set(g.dag.edges) == {*dag.edges, (first, 0)}
    assert g.dag.nodes["last", 1]["colour"] == "red"
    plan = await g.compile(runner, mode=mode, optimize=False)
    same((await plan(x=np.arange(4)))["b"], 2 * np.arange(4) + 11)


def test_a_bad_networkx_dag_is_named_and_leaves_the_graph_alone():
    g = Graph()
    a = g.zeros(4, "int64", name="shared")
    dag = nx.DiGraph()
    dag.add_nodes_from(["p", "q"], command=bump.command(4, a))
    with pytest.raises(ValueError, match=r"'p' and 'q'.*shared"):
        g.add_networkx(dag)
    with pytest.raises(ValueError, match="cycle: 1 -> 2 -> 1"):
        g.add_networkx(nx.DiGraph([(0, 1), (1, 2), (2, 1)]))
    with pytest.raises(TypeError, match="DiGraph"):
        g.add_networkx(nx.Graph())
    dag.add_node("r", command="text")
    with pytest.raises(TypeError, match="'r'"):
        g.add_networkx(dag)
    dag = nx.DiGraph()
    dag.add_node("misspelt", cmd=bump.command(4, a))
    with pytest.raises(ValueError, match=r"'misspelt'.*'command'"):
        g.add_networkx(dag)
    assert not g.dag
    dag.add_node("misspelt", command=bump.command(4, a), total=g.sum(a))
    with pytest.raises(ValueError, match="another reduction has already read"):
        g.add_networkx(dag)


async def test_edits_to_the_dag_are_checked_at_compile(runner):
    g = Graph()
    a = g.zeros(4, "int64")
    first, second = g.add(bump.command(4, a)), g.add(bump.command(4, a))
    g.dag.add_edge(second, first)
    with pytest.raises(ValueError, match="cycle"):
        await g.compile(runner)
    g.dag.clear_edges()
    with pytest.raises(ValueError, match="no path"):
        await g.compile(runner)


def test_mistakes_in_building_are_named(monkeypatch):
    g = Graph()
    x, t = g.input("x", 4, "int64"), g.zeros(4, "int64")
    with pytest.raises(ValueError, match="input 'x'"):
        bump.command(4, x[1:])
    with pytest.raises(ValueError, match=r"input 'x'.*read\("):
        RawKernel("", "f").command(1, 1, x)
    with pytest.raises(ValueError, match="already has an input"):
        g.input("x", 4, "int64")
    with pytest.raises(ValueError, match="another graph"):
        Graph().add(bump.command(4, t))
    with pytest.raises(ValueError, match="'nowhere'"):
        g.add(bump.command(4, t), after=["nowhere"])
    with pytest.raises(TypeError, match="command"):
        g.add(bump)
    with pytest.raises(TypeError, match="numbers"):
        g.zeros(4, "U3")
    with pytest.raises(ValueError, match="rank limit of 8"):
        g.zeros((1,) * 9, "int8")
    assert not g.dag
    monkeypatch.setattr(builder, "MAX_NODES", 1)
    g.add(bump.command(4, t))
    with pytest.raises(ValueError, match="limit of 1 nodes"):
        g.add(bump.command(4, t))


@pytest.mark.parametrize(
    "options",
    [
        {"streams": 0},
        {"mode": "fast"},
        {"instances": 0},
        {"max_waiting": -1},
        {"costs": {0: np.nan}},
    ],
)
async def test_a_bad_option_is_named(runner, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        await Graph().compile(runner, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("optimize", [False, True])
async def test_after_an_index_error_dependent_commands_change_no_array(runner, mode, optimize):
    g, state = Graph(), runner.zeros(2, "int64")
    picked, moved = g.zeros(2, "int64"), g.zeros(2, "int64")
    g.add(gather.command(2, g.constant([5, 6]), g.input("places", 2, "int64"), picked))
    g.add(shift.command(2, picked, 100, moved))
    g.add(add.command(2, moved, state, state))
    plan = await g.compile(runner, mode=mode, optimize=optimize, instances=1)
    for turn in range(1, 3):
        with pytest.raises(IndexError, match="gather"):
            await plan(places=[0, 2])
        await plan(places=[1, 0])
        same(await state.numpy(), turn * np.array([106, 105]))
    assert plan.statistics().failed == 2


@pytest.mark.parametrize("mode", MODES)
async def test_a_graph_longer_than_a_launch_queue_runs(runner, mode):
    g = Graph()
    rows = g.zeros((6, 4), "int64")
    for step in range(2400):
        g.add(add.command(4, rows[step % 6], rows[(step + 1) % 6], rows[step % 6]))
        if step < 6:
            g.add(bump.command(4, rows[step]))
    g.output("rows", rows)
    want = np.zeros((6, 4), "int64")
    for step in range(2400):
        want[step % 6] += want[(step + 1) % 6] + (step < 6)
    plan = await g.compile(runner, mode=mode, optimize=False, instances=1)
    same((await plan())["rows"], want)
