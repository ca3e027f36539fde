"""A graph is batched only if each row gets what it would get alone."""

import numpy as np
import pytest

from runtime import Runner, Sum, WorkGroups, atomic_add, host_task, kernel, read, torch_task
from scheduler import Graph

WIDTH = 6
WEIGHTS = np.arange(WIDTH * 9, dtype="float32").reshape(WIDTH, 9) % 5


def by_kernel(function, extent=lambda n: (n, WIDTH)):
    def build(g, x):
        y = np.zeros_like(x)
        g.add(kernel(function).command(extent(x.shape[0]), x, y))
        return y

    return build


def by_task(shape):
    def build(g, x):
        y = g.zeros(shape(x), "float32")
        g.add(host_task(lambda x, y: np.copyto(y, x if y.ndim == 2 else x.sum(0)), read(x), y))
        return x + y

    return build


def neighbours_in_a_row(index, x, y):
    row, column = index
    y[row, column] = x[row, column] + x[row, (column + 1) % WIDTH]


def row_as_a_view(row, x, y):
    values = x[row]
    for column in range(WIDTH):
        y[row, column] = values[column] - values[0]


def numbered_across_rows(i, x, y):
    y[i // WIDTH, i % WIDTH] = 2 * x[i // WIDTH, i % WIDTH]


def a_group_for_each_row(group, x, y):
    turned = group.local(64, np.float32)
    for i in group:
        row, column = divmod(i, 64)
        if column < WIDTH:
            turned[WIDTH - 1 - column] = x[group.rank, column]
    group.barrier()
    for _ in group:
        if column < WIDTH:
            y[row, column] = turned[column]


def rows_in_one_group(group, x, y):
    total = group.local(1, np.float32)
    for i in group:
        atomic_add(total, 0, x[i, 0])
    group.barrier()
    for i in group:
        y[i, 0] = total[0]


def row_before(index, x, y):
    row, column = index
    y[row, column] = x[max(row - 1, 0), column]


def first_row(index, x, y):
    y[index] = x[index] - x[0, index[1]]


def row_chosen_by_data(index, x, y):
    y[index] = x[int(x[index]) % len(x), index[1]]


def plus_its_number(index, x, y):
    number = 2 * index[0]
    y[index] = x[index] + number


def by_the_length(index, x, y):
    y[index] = x[index] / len(x)


def within_bounds(index, x, y):
    y[index] = x[index] if index[0] < len(x) else 0


def running_total(column, x, y):
    total = np.float32(0)
    for row in range(len(x)):
        total += x[row, column]
        y[row, column] = total


@kernel
def add_up(index, x, total):
    total.combine(x[index])


def with_a_reducer(g, x):
    total = g.zeros((), "float32")
    g.add(add_up.command(x.shape, x, Sum(total)))
    return x / total


def halved(g, x, times):
    y = x.copy()
    with g.loop(**times(y)):
        y *= 0.5
    return y


def with_an_unused_sum(g, x):
    x.sum()
    return x + 1


APART = {
    "element-wise": lambda g, x: np.exp(x) * WEIGHTS[:, 0] + 1,
    "row sums": lambda g, x: x - x.mean(1, keepdims=True),
    "a product": lambda g, x: x @ WEIGHTS,
    "a large product": lambda g, x: (x @ np.ones((WIDTH, 600), "f4")) @ np.ones((600, 600), "f4"),
    "a product for each row": lambda g, x: x[:, :, None] @ x[:, None, :],
    "transposed": lambda g, x: (x.T * 2).sum(0),
    "reshaped": lambda g, x: x.reshape(-1, 2, 3).max(1),
    "flattened": lambda g, x: (x.ravel() * 2).reshape(-1, 3, 2),
    "retyped": lambda g, x: x.view("uint8")[:, 3::4],
    "along rows": lambda g, x: np.sort(x, 1) + np.cumsum(x, 1) + np.roll(x, 1, 1) + x[:, ::-1],
    "top-k": lambda g, x: g.top_k(x, 2)[1],
    "looked up": lambda g, x: g.constant(WEIGHTS)[x.astype("int64") % WIDTH],
    "taken along": lambda g, x: np.take_along_axis(x, x.argmax(1, keepdims=True), 1),
    "joined": lambda g, x: np.pad(np.concatenate([x, x + 1], 1), ((0, 0), (1, 1))),
    "a fixed loop": lambda g, x: halved(g, x, lambda y: {"max_iterations": 3}),
    "an unused sum": with_an_unused_sum,
    "neighbours in a row": by_kernel(neighbours_in_a_row),
    "a row as a view": by_kernel(row_as_a_view, lambda n: n),
    "numbered across rows": by_kernel(numbered_across_rows, lambda n: n * WIDTH),
    "a group for each row": by_kernel(a_group_for_each_row, lambda n: WorkGroups(n * 64, 64)),
    "within bounds": by_kernel(within_bounds),
    "a task": by_task(lambda x: x.shape),
}
MIXED = {
    "a sum": lambda g, x: x / x.sum(),
    "a mean over the batch": lambda g, x: x - x.mean(0),
    "a scan": lambda g, x: np.cumsum(x, 0),
    "a flat scan": lambda g, x: np.cumsum(x).reshape(x.shape),
    "a sort": lambda g, x: np.sort(x, 0),
    "reversed": lambda g, x: x[::-1] + 1,
    "reversed as it is output": lambda g, x: x[::-1],
    "rolled": lambda g, x: np.roll(x, 1, 0),
    "rolled flat": lambda g, x: np.roll(x, 1),
    "the first row": lambda g, x: x - x[0],
    "pairs": lambda g, x: (x @ x.T).sum(1),
    "distances": lambda g, x: abs(x[:, None] - x).sum((1, 2)),
    "a covariance": lambda g, x: x @ (x.T @ x),
    "regrouped": lambda g, x: x.reshape(WIDTH, -1).T + 1,
    "regrouped through a copy": lambda g, x: x.T.copy().reshape(x.shape) + 1,
    "rows by index": lambda g, x: x[x[:, 0].astype("int64")],
    "filtered": lambda g, x: x + x[x > 0].sum(),
    "by position": lambda g, x: x + g.constant(np.ones((8, WIDTH), "float32"))[: x.shape[0]],
    "until all are small": lambda g, x: halved(g, x, lambda y: {"while_": (y > 1).any()}),
    "the row before": by_kernel(row_before),
    "the first row, in a kernel": by_kernel(first_row),
    "a row chosen by data": by_kernel(row_chosen_by_data),
    "a running total": by_kernel(running_total, lambda n: WIDTH),
    "rows in one group": by_kernel(rows_in_one_group, lambda n: WorkGroups(n, 64)),
    "a flat gather": lambda g, x: np.take(x, x.astype("int64")),
    "divided by the size": lambda g, x: x / x.shape[0],
    "a pass for each row": lambda g, x: halved(g, x, lambda y: {"max_iterations": x.shape[0]}),
    "plus its number": by_kernel(plus_its_number),
    "by the length": by_kernel(by_the_length),
    "a reducer": with_a_reducer,
    "a task that sums": by_task(lambda x: WIDTH),
}


@pytest.fixture
async def host():
    async with Runner("thread") as runner:
        yield runner


def graph(build):
    g = Graph()
    n = g.size(8, "batch")
    g.output("y", build(g, g.input("x", (n, WIDTH), "float32")))
    return g, n


@pytest.mark.parametrize("name", APART)
async def test_a_graph_that_keeps_rows_apart_is_accepted(host, name):
    g, n = graph(APART[name])
    plan = await g.compile(host)
    x = np.random.default_rng(0).integers(0, 9, (5, WIDTH)).astype("float32")
    together, alone = (await plan(x=x))["y"], plan.batched(n)
    for row, want in zip(x, together, strict=True):
        np.testing.assert_allclose((await alone(x=row))["y"], want, rtol=1e-6)


@pytest.mark.parametrize("name", MIXED)
async def test_a_graph_that_mixes_rows_is_refused(host, name):
    g, n = graph(MIXED[name])
    plan = await g.compile(host)
    with pytest.raises(ValueError, match=r"cannot be batched along batch: node .* mixes rows"):
        plan.batched(n)


async def test_a_model_that_normalises_over_its_batch_is_refused(host):
    nn = pytest.importorskip("torch").nn
    model = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.ReLU())

    def build(g, x):
        g.add(torch_task(lambda x: model(x), x, out=(y := np.empty_like(x))))
        return y

    g, n = graph(build)
    plan = await g.compile(host)
    with pytest.raises(ValueError, match=r"mixes rows.*\.eval\(\)"):
        plan.batched(n)
    model.eval()
    np.testing.assert_allclose((await plan.batched(n)(x=[2] * WIDTH))["y"], 2, rtol=1e-4)
    with pytest.raises(TypeError, match="a buffer or a size inside a tuple"):
        torch_task(nn.functional.interpolate, x := g.zeros(n, "float32"), (n, 4), out=x + 1)


async def test_other_refusals_name_their_cause(host):
    def counts(g, x):
        g.buffer(host.zeros(WIDTH, "float32"))[...] = 1
        return x + 1

    def has_state(g, x):
        return x + g.state("level", (), "float32")

    def has_columns(g, x):
        return x + g.input("columns", x.shape[::-1], "float32").T

    for build, cause in [
        (counts, "writes an Array"),
        (has_state, "share the state 'level'"),
        (has_columns, r"input 'columns' has the shape \(6, batch\)"),
        (lambda g, x: x.T + 1, r"output 'y' has the shape \(6, batch\)"),
        (lambda g, x: x.sum(), r"output 'y' has the shape \(\)"),
        (lambda g, x: x.ravel() + 1, "output 'y' has the shape"),
    ]:
        g, n = graph(build)
        plan = await g.compile(host)
        with pytest.raises(ValueError, match=cause):
            plan.batched(n)
    with pytest.raises(ValueError, match="not the first length of any input"):
        plan.batched(Graph().size(8))
    with pytest.raises(TypeError, match=r"a size from g.size, not 8"):
        plan.batched(8)
