"""The algorithms as nodes of a graph, at sizes that vary from run to run."""

import pickle

import numpy as np
import pytest
from algorithm_support import random_values, same_bits, stable_order
from samples import buffer
from support import gather, same

from runtime import Size
from runtime.algorithms import compact, scan, sort, top_k
from scheduler import Graph


def add_all(g, commands):
    for command in commands:
        g.add(command)


async def test_one_plan_serves_every_size(runner, mode):
    g = Graph()
    rows, n = g.size(max=3), g.size(max=80_000)
    x, keys = g.input("x", (rows, n), "int32"), g.input("keys", (rows, n), "float32")
    mask = g.input("mask", n, "bool")
    sums, places = g.zeros((rows, n), "int64"), g.zeros((rows, n), "int64")
    values, chosen, count = g.zeros((rows, n), "float32"), g.zeros(n, "int64"), g.zeros((), "int64")
    add_all(g, scan("add", x, sums, g.zeros))
    add_all(g, sort(keys, values, places, g.zeros))
    add_all(g, compact(mask, None, chosen, count, g.zeros))
    for name, each in {"sums": sums, "places": places, "chosen": chosen, "count": count}.items():
        g.output(name, each)
    plan = await g.compile(runner, mode=mode)
    for shape in (1, 70_000), (3, 5), (2, 0), (0, 9), (2, 5000):
        x, keys = random_values(shape, "int32"), random_values(shape, "float32")
        mask = random_values(shape[1], "bool")
        out = await plan(x=x, keys=keys, mask=mask)
        same(out["sums"], np.cumsum(x, -1))
        same(out["places"], stable_order(keys))
        same(out["chosen"][: out["count"]], np.flatnonzero(mask))


@pytest.mark.parametrize("k", [10, 200])
async def test_a_run_with_fewer_than_k_values_raises(runner, k):
    g = Graph()
    x = g.input("x", g.size(max=80_000), "float32")
    values, places = g.zeros(k, "float32"), g.zeros(k, "int64")
    add_all(g, top_k(x, values, places, g.zeros))
    g.output("values", values)
    plan = await g.compile(runner)
    for length in 70_000, k, 9000:
        x = random_values(length, "float32")
        same_bits((await plan(x=x))["values"], x[stable_order(x, descending=True)[:k]])
        with pytest.raises(ValueError, match=f"at least k = {k} "):
            await plan(x=x[: k - 1])


async def test_an_earlier_failure_stops_them(runner):
    g = Graph()
    picked, sums = g.zeros(5000, "int32"), await runner.array(np.full(5000, 7))
    x, places = g.input("x", 1, "int32"), g.input("places", 5000, "int64")
    g.add(gather.command(5000, x, places, picked))
    add_all(g, scan("add", picked, sums, g.zeros))
    plan = await g.compile(runner)
    with pytest.raises(IndexError):
        await plan(x=[1], places=np.arange(5000))
    await plan(x=[1], places=np.zeros(5000, "int64"))
    same(await sums.numpy(), np.arange(1, 5001))


def test_they_need_no_fills_or_guards_and_pickle():
    n = Size(1 << 20)
    x, values, places = buffer(n), buffer(n), buffer(n, "int64")
    for commands in (
        scan("add", x, values, buffer),
        sort(x, values, places, buffer),
        top_k(x, buffer(10), None, buffer),
        compact(buffer(n, "bool"), x, values, buffer((), "int64"), buffer),
    ):
        for command in commands:
            assert command.overwrites == command.writes and not command.essential
            assert pickle.loads(pickle.dumps(command)).program == command.program
