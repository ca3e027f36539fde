"""Kernels that fuse into reductions along axes: when they do, and that no bit changes."""

import numpy as np
import pytest
from fusion_support import GPU, HOST, cancelling, launches, layout, normal, same_either_way
from support import gather

from runtime import Sum, kernel, reduce
from runtime.limits import MAX_WORDS
from scheduler import Graph
from scheduler.ir.dag import walk


@kernel
def minus(i, a, b, out):
    out[i] = a[i] - b[i]


@kernel
def times(i, a, b, out):
    out[i] = a[i] * b[i]


@kernel
def exp(i, a, out):
    out[i] = np.exp(a[i])


def apply(g, function, shape, *operands):
    out = g.zeros(shape, operands[0].dtype)
    views = [each if each.shape == shape else each.broadcast_to(shape) for each in operands]
    g.add(function.command(shape, *views, out))
    return out


def distances(g, q, p):
    shape = (q.shape[0], *p.shape)
    gaps = apply(g, minus, shape, q[:, None], p)
    return g.sum(apply(g, times, shape, gaps, gaps), -1)


def product(g, a, b):
    return g.sum(apply(g, times, (*a.shape, b.shape[-1]), a[..., None], b[..., None, :, :]), -2)


def softmax_parts(g, x):
    powers = apply(g, exp, x.shape, apply(g, minus, x.shape, x, g.max(x, 1)[:, None]))
    return powers, g.sum(powers, 1)


@pytest.mark.parametrize("target", [GPU, HOST])
def test_a_broadcast_temporary_has_no_memory(target):
    g = Graph()
    q, p = g.input("q", (g.size(max=256), 16), "f4"), g.input("p", (100_000, 16), "f4")
    g.output("nearest", g.argmin(distances(g, q, p), 1))
    assert launches(g, target)[:2] == ["minus+times+reduce", "reduce"]
    assert layout(g, target).temporary_bytes < 1.01 * 256 * 100_000 * 4
    assert layout(g, target).dag[0].members == tuple(g.dag)[:3]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("target", [GPU, HOST])
@pytest.mark.parametrize(
    ("function", "launch"),
    [
        (softmax, "subtract+exp+reduce"),
        (layer_norm, "subtract+multiply+reduce"),
        (lambda x: x @ x[0], "multiply+reduce"),
    ],
)
def test_numpy_expressions_fuse(function, launch, target):
    g = Graph()
    g.output("out", function(g.input("x", (g.size(max=64), g.size(max=999, name="m")), "f4")))
    assert launch in launches(g, target)


def test_a_length_found_on_the_device_is_not_fused():
    g = Graph()
    x = g.input("x", (50, 40), "f4")
    g.output("out", (x[x[:, 0] > 0] * 2).sum(1))
    assert "reduce" in launches(g)


async def test_distances(runner):
    g = Graph()
    q, p = (g.input(name, (g.size(max=300, name=f"n{name}"), 16), "f4") for name in "qp")
    g.output("out", distances(g, q, p))
    counts = [(9, 300), (1, 1), (0, 4), (3, 0), (9, 1), (2, 3)]
    calls = [{"q": normal(a, 16), "p": normal(b, 16) + 1} for a, b in counts]
    for inputs, result in zip(calls, await same_either_way(runner, g, *calls), strict=True):
        wanted = ((inputs["q"][:, None] - inputs["p"]) ** 2).sum(-1)
        np.testing.assert_allclose(result["out"], wanted, rtol=1e-5)


@pytest.mark.parametrize("inner", [None, 7])
async def test_products_fold_in_the_same_order_at_every_size(runner, inner):
    g = Graph()
    m, k, n = g.size(max=40, name="m"), inner or g.size(max=40_000), g.size(max=40, name="columns")
    g.output("out", product(g, g.input("a", (m, k), "f4"), g.input("b", (k, n), "f4")))
    shapes = [(3, 5, 40), (40, 16, 1), (9, 45, 1), (2, 9, 3), (1, 40_000, 1), (1, 2000, 9)]
    shapes = [(a, inner or b, c) for a, b, c in [*shapes, (4, 0, 4), (33, 6, 2)]]
    calls = [{"a": cancelling(a, b), "b": np.sign(normal(b, c))} for a, b, c in shapes]
    small = {"a": normal(11, inner or 70), "b": normal(inner or 70, 13)}
    *_, result = await same_either_way(runner, g, *calls, small)
    np.testing.assert_allclose(result["out"], small["a"] @ small["b"], atol=1e-4)


async def test_a_result_that_others_use_is_stored_too(runner):
    g = Graph()
    powers, totals = softmax_parts(g, g.input("x", (g.size(max=9), 77), "f4"))
    g.output("powers", powers, on="device")
    g.output("scaled", apply(g, times, powers.shape, powers, totals[:, None]))
    assert launches(g) == ["reduce", "minus+exp+reduce", "times"]
    x = normal(9, 77)
    result = await (await g.compile(runner))(x=x)
    wanted = np.exp(x - x.max(1, keepdims=True))
    np.testing.assert_allclose(result["scaled"], wanted * wanted.sum(1)[:, None], rtol=1e-5)


async def test_reductions_that_share_a_producer_each_compute_it_in_a_loop(runner):
    g = Graph()
    x, v = g.input("x", (3, 20, 6), "i4"), g.input("v", 6, "i4")
    state, top = g.zeros((3, 20, 6), "i4"), g.zeros(20, "i8")
    g.add(minus.command(x.shape, x, v.broadcast_to(x.shape), state))
    with g.loop(max_iterations=3):
        terms = apply(g, times, x.shape, state, v)
        g.add(reduce(terms, Sum(top), axis=(0, 2)))
        places = g.argmax(terms, 1)
        g.add(minus.command(3, state[:, 0, 1], x[:, 0, 0], state[:, 0, 1]))  # waits for both
    g.output("top", top)
    g.output("places", places)
    assert launches(g, GPU).count("times+reduce") == 2
    values = {"x": (normal(3, 20, 6) * 9).astype("i4"), "v": np.arange(6, dtype="i4")}
    (result,) = await same_either_way(runner, g, values)
    last = values["x"] - values["v"]
    last[:, 0, 1] -= 2 * values["x"][:, 0, 0]
    wanted = last * values["v"]
    np.testing.assert_array_equal(result["top"], wanted.sum((0, 2)))
    np.testing.assert_array_equal(result["places"], wanted.argmax(1))


async def test_an_update_in_place_happens_once(runner):
    values = normal(5, 77)
    state = await runner.array(values)
    g = Graph()
    g.add(minus.command(state.shape, state, g.input("step", state.shape, "f4"), state))
    g.output("rows", g.sum(state, 1))
    g.output("columns", g.sum(state, 0))
    assert launches(g)[:2] == ["minus+reduce", "reduce"]
    result = await g.run(runner, step=np.ones_like(values))
    np.testing.assert_array_equal(await state.numpy(), values - 1)
    np.testing.assert_allclose(result["rows"], (values - 1).sum(1), rtol=1e-5)
    np.testing.assert_allclose(result["columns"], (values - 1).sum(0), atol=1e-5)


async def test_an_empty_axis_is_still_an_error(runner):
    g = Graph()
    x = g.input("x", (4, g.size(max=9)), "f4")
    g.output("top", g.max(apply(g, times, x.shape, x, x), 1))
    assert launches(g) == ["times+reduce"]
    with pytest.raises(ValueError, match="has no value: it is empty"):
        await (await g.compile(runner))(x=normal(4, 0))


def test_siblings_keep_both_of_their_temporaries_out_of_memory():
    g = Graph()
    a = g.input("a", (50, 8), "f4")
    for name in "bc":
        g.output(f"a{name}", product(g, a, g.input(name, (8, 8), "f4")))
    assert layout(g).temporary_bytes == 0
    nodes = [node for node in layout(g).dag if node.command.kind == "kernel"]
    assert sorted(key for node in nodes for key in node.members or [node.key]) == sorted(g.dag)


@kernel
def gather_rows(i, x, places, out):
    out[i] = x[places[i], 0]


@pytest.mark.parametrize("target", [GPU, HOST])
@pytest.mark.parametrize("case", ["may fail", "part", "over its operand"])
def test_what_does_not_fuse(case, target):
    g = Graph()
    x, t = g.zeros((8, 40), "f4"), g.zeros((8, 40), "f4")
    g.add(gather.command(40, g.input("v", 40, "f4"), g.input("i", 40, "i8"), x[0]))
    total = x[:, 0] if case == "over its operand" else g.zeros(8, "f4")
    if case == "may fail":
        g.add(gather_rows.command(t.shape, x, g.input("places", t.shape, "i8"), t))
    else:
        g.add(exp.command(t.shape, x, t))
    g.add(reduce(t[:, :20] if case == "part" else t, Sum(total), axis=1))
    g.output("total", total)
    assert "reduce" in launches(g, target)


def test_the_arguments_stay_within_their_limit():
    fused = set()
    for count in (46, 50):
        g, shape = Graph(), (4, 4, 4, 4)
        x = g.input("x", shape, "f4")
        for number in range(count):
            x = apply(g, times, shape, x, g.input(f"x{number}", shape, "f4").T)
        g.output("out", g.sum(x, 1))
        for node in walk(layout(g, GPU).dag):
            if launch := node.command.as_launch():
                assert len(launch.bind(GPU, lambda storage: 0, {}).words) // 8 + 3 <= MAX_WORDS
        fused.add("reduce" not in launches(g, GPU))
    assert fused == {True, False}


def test_the_largest_come_first_in_the_budget_for_compiling():
    g = Graph()
    for length in range(2, 32):
        for axis in (0, 1):
            x = g.input(f"x{length} {axis}", (length, length), "f4")
            g.output(f"y{length} {axis}", g.sum(apply(g, exp, x.shape, x), axis))
    fused = [node.command for node in layout(g).dag if node.members]
    assert len({command.program for command in fused}) == 32
    assert min(command.reads[0].shape[0] for command in fused) == 16
