"""The kernels of the examples and benchmarks fit in registers, as NVRTC reports with no GPU."""

import re
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from simulator.rig import real_compiler
from support import ROOT, import_torchvision

sys.path.insert(0, str(ROOT))

from benchmarks import cases
from benchmarks.counts import H100, count_kernel, count_plans
from benchmarks.graphs import NEED_A_DEVICE, dry_run, graphs_of

# isort: split
import audio
import conjugate_gradient
import nearest_neighbours

from scheduler import Graph

CASES = cases.find()
BY_CHOICE = 32  # bytes; the assembler spills a few words where that lets more threads be resident


@pytest.fixture(autouse=True)
def _needs_nvrtc():
    real_compiler("cuda", "sm_90")


def spilled_with_all_registers(program):
    """Told that one resident block will do, the assembler spills only what it cannot hold."""
    source, found = re.subn(r"(__launch_bounds__\(\d+)[^)]*", r"\1, 1", program.source(H100))
    assert found
    return count_kernel(source).spilled


def assert_no_spills(graphs):
    assert graphs
    for name, plan in zip(graphs, count_plans(graphs.values()), strict=True):
        assert plan.kernels
        for program, counts in plan.kernels.items():
            assert counts.spilled <= BY_CHOICE, (name, program.entry)
            assert not (counts.spilled and spilled_with_all_registers(program)), (
                name,
                program.entry,
            )


@pytest.mark.parametrize("name", [name for name in CASES if name not in NEED_A_DEVICE])
async def test_no_kernel_of_a_benchmark_runs_out_of_registers(name):
    if name in ("interop", "resnet"):
        import_torchvision()
    assert_no_spills(graphs_of(await dry_run(name, CASES[name])))


def sparse_solver():
    g, n = Graph(), 1 << 16
    rows = [g.input(name, n + 1, "int32") for name in ("starts", "columns")]
    rows.append(g.input("values", n + 1, "float64"))
    multiply = partial(conjugate_gradient.multiply.command, n, *rows)
    g.output("x", conjugate_gradient.build(g, n, multiply))
    return g


def many_reductions():
    g = Graph()
    x = g.input("x", 1 << 20, "float64")
    for k in range(24):
        g.output(f"sum {k}", np.tanh(x * k).sum()), g.output(f"place {k}", (x * k).argmax())
    return g


def neighbours():
    return nearest_neighbours.build(np.ones((100_000, 16), "float32"))


@pytest.mark.parametrize("build", [audio.build, sparse_solver, neighbours, many_reductions])
def test_nor_does_one_of_an_example_that_is_no_benchmark(build):
    assert_no_spills({build.__name__: build().snapshot()})


async def test_nor_does_one_of_the_classifier(monkeypatch):
    import_torchvision()
    from classifier import Classifier

    async def check(g, runner):
        assert_no_spills({"classifier": g.snapshot()})
        return plan

    plan, runner = Mock(), SimpleNamespace(policy="thread")
    monkeypatch.setattr(Graph, "compile", check)
    await Classifier(runner, "squeezenet1_1").open(runner, 32)
    plan.batched.assert_called()


def test_a_spill_is_seen():
    lines = "\n".join(f"v[{k}] = x[{k}];" for k in range(300))
    lines += "\n".join(f"x[{k}] = v[{299 - k}];" for k in range(300))
    source = f'extern "C" __global__ void hoard(volatile float* x) {{ float v[300]; {lines} }}'
    registers, spilled, instructions = count_kernel(source)
    assert registers > 200 and spilled >= 4 * (300 - 255) and 600 < instructions < 900


def test_launches_and_bytes_are_counted_in_and_out_of_loops():
    g = Graph()
    x, total = g.input("x", 1000, "float32"), g.zeros(1000, "float32")
    g.output("ends", x[:-1] + x[1:], on="device")
    (plain,) = count_plans([g.snapshot()])
    assert (plain.once, plain.each_pass) == ((1, 4000 + 3996), (0, 0))
    with g.loop(max_iterations=100):
        total += x
    g.output("total", total, on="device")
    (looped,) = count_plans([g.snapshot()])
    assert looped.each_pass.launches and looped.each_pass.nbytes >= 3 * 4000
