"""Reductions along axes that share a launch, or store their results where a copy would."""

import numpy as np
import pytest
from fusion_support import GPU, HOST, cancelling, launches, layout, normal, same_either_way

from runtime import Sum, reduce, reducer
from scheduler import Graph


def graph(function, shape, dtype="f4", on="host"):
    """The first axis varies."""
    g = Graph()
    x = g.input("x", (g.size(shape[0]), *shape[1:]), dtype)
    for number, result in enumerate(function(x)):
        g.output(f"out {number}", result, on=on)
    return g


def features(x, count=8):
    return [np.stack([(np.tanh(x * (k + 1)) ** 2).sum(-1) for k in range(count)])]


def test_maps_and_sums_that_are_stacked_take_one_launch():
    g = graph(features, (32, 16_384))
    assert launches(g, GPU) == ["multiply+23 more+reduce x8"]
    assert "reduce x8" not in "".join(launches(g, HOST))
    assert "copy" not in launches(g, HOST)


def test_a_launch_has_registers_for_only_so_many():
    g = graph(lambda x: [(x * k).argmax(1) for k in range(10)], (999, 999), on="device")
    assert [name.partition("reduce")[2] for name in launches(g, GPU)] == [" x8", " x2"]
    nodes = [node for node in layout(g, GPU).dag if node.command.kind == "kernel"]
    assert sorted(key for node in nodes for key in node.members) == sorted(g.dag)


def test_long_work_in_a_few_blocks_still_runs_side_by_side():
    g = graph(lambda x: features(x, 2), (4, 8000))
    assert launches(g, GPU).count("multiply+5 more+reduce") == 2


def test_only_the_same_axes_of_the_same_view_are_joined():
    def function(x):
        return x.sum(1), x.max(1), x.sum(0), x[:, ::-1].min(1), x.argmin(1)

    g = graph(function, (999, 999), on="device")
    assert launches(g, GPU) == ["reduce x3", "reduce", "reduce"]


def test_a_write_between_two_keeps_them_apart():
    def function(x):
        y = x.copy()
        before = y.sum(1)
        y[:, 0] = 0
        return before, y.max(1)

    assert not any(" x2" in name for name in launches(graph(function, (999, 999)), GPU))


def test_joining_stays_within_the_budget_for_compiling():
    g = Graph()
    for number, dtype in enumerate(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "f4", "f8"] * 4):
        x = g.input(f"x{number}", (9,) * (2 + number // 9), dtype)
        g.output(f"low {number}", x.min(0)), g.output(f"high {number}", x.max(0))
    assert launches(g, GPU).count("reduce x2") == 32


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2)])
@pytest.mark.parametrize("scaled", [False, True])
async def test_joined_results_are_numpys_and_keep_their_bits(gpu, axis, scaled):
    def function(x):
        y, z = (x * 2, x.astype("f8")) if scaled else (x, x)
        last = z.argmax(axis) if isinstance(axis, int) else z.min(axis)
        return y.sum(axis), z.sum(axis), y.max(axis), last

    g = graph(function, (9000, 3, 70))
    assert any("reduce x4" in name for name in launches(g, GPU))
    calls = [{"x": cancelling(rows, 3, 70)} for rows in (1, 2000)] + [{"x": normal(131, 3, 70)}]
    *_, result = await same_either_way(gpu, g, *calls)
    for number, wanted in enumerate(function(calls[-1]["x"])):
        np.testing.assert_allclose(result[f"out {number}"], wanted, rtol=1e-5, atol=1e-4)


@reducer(identity=0)
def Or(a, b):
    return a | b


@reducer(identity=0)
def Xor(a, b):
    return a ^ b


async def test_users_reducers_are_joined_too(gpu):
    g, values = Graph(), (normal(5, 9000) * 99).astype("i4")
    x = g.input("x", values.shape, "i4")
    for name, kind in {"or": Or, "xor": Xor, "sum": Sum}.items():
        g.add(reduce(x, kind(out := g.zeros(5, "i4")), axis=1))
        g.output(name, out)
    assert launches(g, GPU) == ["reduce x3"]
    result = await g.run(gpu, x=values)
    for name, ufunc in {"or": np.bitwise_or, "xor": np.bitwise_xor, "sum": np.add}.items():
        np.testing.assert_array_equal(result[name], ufunc.reduce(values, 1))


async def test_an_empty_axis_is_still_an_error(gpu):
    plan = await graph(lambda x: (x.sum(0), x.max(0)), (99, 9)).compile(gpu)
    with pytest.raises(ValueError, match=r"Max of .* it is empty"):
        await plan(x=normal(0, 9))


def partly_filled(x):
    out = np.zeros_like(x[:, :3].T)
    out[0], out[2] = x.sum(1), (x * x).max(1)
    return [out]


def used_again(x):
    total = x.sum(1)
    return np.stack([total, x.min(1)]), total + 1


def into_its_source(x):
    y = x * 2
    y[:, 0] = y.sum(1)
    return [y]


def read_before(x):
    first = x[:, 0].copy()
    twice = first * 2
    first[...] = x.sum(1)
    return first, twice


@pytest.mark.parametrize(
    "function",
    [
        lambda x: features(x, 3),
        lambda x: [np.stack([x.sum(1), x.max(1)], 1)],
        partly_filled,
        used_again,
        into_its_source,
        read_before,
    ],
)
async def test_results_that_are_copied(runner, function):
    calls = [{"x": normal(rows, 40)} for rows in (20, 1, 7)]
    results = await same_either_way(runner, graph(function, (20, 40)), *calls)
    for call, result in zip(calls, results, strict=True):
        for number, wanted in enumerate(function(call["x"])):
            np.testing.assert_allclose(result[f"out {number}"], wanted, atol=1e-4)


@pytest.mark.parametrize(("rows", "wanted"), [(64, ["reduce"]), (65, ["reduce", "copy"])])
def test_only_a_few_results_cross_the_bus_one_by_one(rows, wanted):
    assert launches(graph(lambda x: [x.sum(1)], (rows, 40)), GPU) == wanted
