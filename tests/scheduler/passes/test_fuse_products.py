"""A GPU's short products: when they are kept out of memory, and that no bit changes."""

import re

import numpy as np
import pytest
from fusion_support import GPU, HOST, cancelling, launches, layout, normal, same_either_way
from simulator.rig import real_compiler, vendor

from runtime import Runner, kernel
from runtime.backends.gpu.rtc import Nvrtc
from scheduler import Graph
from scheduler.ir.dag import leaves


def search(function, rows=256, terms=16, columns=100_000, dtype="f4", varying=False):
    """A graph of `function(q @ p, h)`, which may give several results."""
    g = Graph()
    m, n = (g.size(rows, name="m"), g.size(columns, name="n")) if varying else (rows, columns)
    q, p = g.input("q", (m, terms), dtype), g.input("p", (terms, n), dtype)
    for number, result in enumerate(as_list(function(q @ p, g.input("h", n, dtype)))):
        g.output(f"out {number}", result)
    return g


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def work(g, target=GPU):
    return [name for name in launches(g, target) if name != "copy"]


def nearest(s, h):
    return (s - h).argmax(1)


def updated(s, h):
    s -= h
    s *= 2
    return s, s.min(1)


def softmax(s, h):
    return np.exp(s - s.max(1, keepdims=True)).sum(1)


FUNCTIONS = {
    "nearest": (nearest, ["product+subtract+reduce"]),
    "down columns": (lambda s, h: (s - h).argmin(0), ["product+subtract+reduce"]),
    "a sum": (lambda s, h: np.exp(s * h / 99).sum(1), ["product+3 more+reduce"]),
    "no kernel": (lambda s, h: s.sum(0), ["product+reduce"]),
    "siblings": (lambda s, h: (s.max(1), s.argmin(1)), ["product+reduce x2"]),
    "both axes": (lambda s, h: (s.max(1), (s.sum(0))), ["product+reduce"] * 2),
    "stored": (lambda s, h: np.where(h > 0, s, -1), ["greater", "product+where"]),
    "updated": (updated, ["product+subtract+multiply+reduce"]),
    "softmax": (softmax, ["product+reduce", "subtract+exp+reduce"]),
    "everything": (lambda s, h: (s - h).max(), ["product", "subtract+reduce"]),
    "reversed": (lambda s, h: (s[:, ::-1] - h).max(1), ["product", "subtract+reduce"]),
    "transposed": (lambda s, h: s.T.max(1), ["product", "reduce"]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_fuses(name):
    function, wanted = FUNCTIONS[name]
    assert work(search(function)) == wanted


@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_matrix_has_no_memory(dtype, varying):
    g = search(nearest, dtype=dtype, varying=varying)
    assert layout(g, GPU).temporary_bytes < 3 << 20
    assert not layout(g, GPU).recorded
    assert layout(g, GPU).dag[0].members == tuple(g.dag)


def test_other_products_are_left_to_the_blas():
    assert work(search(nearest), HOST) == ["product", "subtract+reduce"]
    for options in {"terms": 17}, {"dtype": "f2"}, {"rows": 100_000, "columns": 63}:
        assert layout(search(nearest, **options), GPU).recorded


def test_a_product_is_stored_if_blocks_would_share_too_few_of_its_loads():
    assert work(search(nearest, rows=2000, columns=8000)) == ["product+subtract", "reduce"]


@pytest.mark.parametrize(("rows", "copied"), [(256, True), (100, False)])
def test_a_transposed_factor_is_copied_only_where_that_pays(rows, copied):
    g = Graph()
    q, p = g.input("q", (rows, 16), "f4"), g.input("p", (100_000, 16), "f4")
    g.output("out", (q @ p.T).argmax(1), on="device")
    assert (launches(g, GPU) == ["copy", "product+reduce"]) == copied
    assert launches(g, HOST) == ["product", "reduce"]


@pytest.mark.parametrize("name", FUNCTIONS)
async def test_results_are_numpys_and_keep_their_bits(gpu, name):
    function, _ = FUNCTIONS[name]
    rng = np.random.default_rng(list(name.encode()))
    terms, dtype = int(rng.choice([1, 3, 7, 16])), rng.choice(["f4", "f8"])
    g = search(function, 700, terms, 9000, dtype, varying=True)
    shapes = [(1, 1), (67, 8200), (3, 9000), (700, 5), *rng.integers(1, 200, (3, 2))]
    calls = [
        {"q": normal(m, terms), "p": normal(terms, n), "h": normal(n)}
        for m, n in np.array(shapes).tolist()
    ]
    calls = [{key: values.astype(dtype) for key, values in call.items()} for call in calls]
    for call, result in zip(calls, await same_either_way(gpu, g, *calls), strict=True):
        for number, wanted in enumerate(as_list(function(call["q"] @ call["p"], call["h"]))):
            np.testing.assert_allclose(result[f"out {number}"], wanted, rtol=1e-4, atol=1e-3)


@pytest.fixture
async def large_gpu(simulated_vendor, monkeypatch):
    """It has as many processors as a real one, and so splits a reduction as finely."""
    monkeypatch.setattr(vendor(simulated_vendor), "gpu_target", lambda _: GPU)
    async with Runner(simulated_vendor) as runner:
        yield runner


@pytest.mark.parametrize(
    ("rows", "columns", "axis"), [(70, 20_011, 1), (20_011, 70, 0), (9, 70_001, 1), (9, 70_001, 0)]
)
async def test_many_splits_and_odd_shapes(large_gpu, rows, columns, axis):
    def function(s, h):
        return (s - h).argmax(axis), (s * h).sum(axis)

    g = search(function, rows, 5, columns)
    assert work(g) == ["product+subtract+multiply+reduce x2"]
    rng = np.random.default_rng(rows)
    q, p, h = (rng.integers(-9, 9, s).astype("f4") for s in [(rows, 5), (5, columns), columns])
    scaled = {"q": q, "p": p, "h": cancelling(columns)}
    result, _ = await same_either_way(large_gpu, g, {"q": q, "p": p, "h": h}, scaled)
    for number, wanted in enumerate(function(q @ p, h)):
        np.testing.assert_array_equal(result[f"out {number}"], wanted)


@pytest.mark.parametrize("axis", [0, 1])
async def test_ties_nans_and_infinities(gpu, axis):
    rng = np.random.default_rng(axis)
    q, p = (rng.integers(-1, 2, shape).astype("f4") for shape in [(77, 16), (16, 2001)])
    h = np.zeros(2001, "f4")
    calls = [{"q": q, "p": p, "h": each} for each in (h, h + np.inf, np.where(p[0], h, np.nan))]
    g = search(lambda s, h: (s - h).argmax(axis), 77, 16, 2001)
    for call, result in zip(calls, await same_either_way(gpu, g, *calls), strict=True):
        np.testing.assert_array_equal(result["out 0"], (q @ p - call["h"]).argmax(axis))


async def test_empty_axes(gpu):
    plan = await search(nearest, 300, 4, 9000, varying=True).compile(gpu)
    assert (await plan(q=normal(0, 4), p=normal(4, 9), h=normal(9)))["out 0"].shape == (0,)
    with pytest.raises(ValueError, match="has no value: it is empty"):
        await plan(q=normal(2, 4), p=normal(4, 0), h=normal(0))


async def test_views_of_the_factors_in_a_loop_that_changes_them(runner):
    def step(xp, q, p):
        return q + (q[::-1, ::2] @ p.T).max(1)[:, None] / 99

    g, values = Graph(), {"q": normal(300, 16), "p": normal(900, 8)}
    q, p = (g.input(name, each.shape, "f4") for name, each in values.items())
    g.output("out", g.iterate(lambda q: step(np, q, p), q, max_iterations=2))
    assert "product+reduce" in launches(g, GPU)
    (result,) = await same_either_way(runner, g, values)
    wanted = step(np, step(np, values["q"], values["p"]), values["p"])
    np.testing.assert_allclose(result["out"], wanted, atol=1e-4)


@kernel
def accumulate(index, s, total):
    total[index] += s[index]


@kernel
def pick(index, s, places, out):
    out[index] = s[index] + places[places[index[1]]]


@pytest.mark.parametrize("case", ["updates", "may fail", "writes a factor"])
def test_what_does_not_join_a_product(case):
    g = Graph()
    p, other = g.zeros((16, 10_000), "f4"), g.zeros((16, 10_000), "f4")
    p[...], other[...] = g.input("p", p.shape, "f4"), g.input("other", p.shape, "f4")
    s = g.input("q", (16, 16), "f4") @ p
    if case == "updates":
        g.add(accumulate.command(s.shape, s, other))
    elif case == "may fail":
        g.add(pick.command(s.shape, s, g.input("places", 10_000, "i2"), other))
    else:
        np.negative(s, out=p)
    g.output("p", p, on="device"), g.output("other", other, on="device")
    assert "product" in launches(g, GPU)


def program_of(g):
    return next(each.program for _, each in leaves(layout(g, GPU).dag) if "product" in each.name)


def test_two_blocks_of_a_search_fit_on_a_processor():
    real_compiler("cuda", "sm_90")
    compiler = Nvrtc("sm_90", "--ptxas-options=-v")
    _, log = compiler.compile_with_log(program_of(search(nearest)).source(GPU))
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= 128
    assert " 0 bytes spill stores" in log


@pytest.mark.parametrize(("policy", "architecture"), [("cuda", "sm_75"), ("hip", "gfx942")])
def test_the_real_compilers_take_them(policy, architecture):
    compiler = real_compiler(policy, architecture)
    for name in "siblings", "stored":
        assert compiler.compile(program_of(search(FUNCTIONS[name][0])).source(GPU))
