"""The examples' kernels keep their values in registers, as NVRTC reports with no GPU."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT

from runtime.backends.gpu.rtc import Nvrtc
from runtime.backends.interface import gpu_target
from runtime.errors import DeviceError
from scheduler import Graph
from scheduler.ir.dag import leaves
from scheduler.passes import prepare

sys.path.insert(0, str(ROOT / "examples"))

import audio
import histogram
import image_pipeline
import monte_carlo
import nearest_neighbours
import particles

H100 = gpu_target(132)
BY_CHOICE = 32  # bytes; the assembler spills a few words where that lets more threads be resident


def many_reductions():
    g = Graph()
    x = g.input("x", 1 << 20, "float64")
    for k in range(24):
        g.output(f"sum {k}", np.tanh(x * k).sum()), g.output(f"place {k}", (x * k).argmax())
    return g


GRAPHS = {
    "audio": audio.build,
    "histogram": lambda: histogram.build(1 << 20),
    "image pipeline": lambda: image_pipeline.build(Graph(), (1080, 1920)),
    "Monte Carlo": lambda: monte_carlo.build(1 << 20),
    "nearest neighbours": lambda: nearest_neighbours.build(np.ones((100_000, 16), "float32")),
    "particles": lambda: particles.build(4096, 0.01),
    "many reductions": many_reductions,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_no_kernel_runs_out_of_registers(name):
    try:
        compiler = Nvrtc("sm_90", "--ptxas-options=-v")
    except DeviceError as error:
        pytest.skip(str(error))

    def spilled(program):
        _, log = compiler.compile_with_log(program.source(H100))
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", log) or ["no report"]))

    launches = [
        each.as_launch() for _, each in leaves(prepare(GRAPHS[name]().snapshot(), H100, True))
    ]
    programs = list({launch.program for launch in launches if launch})
    with ThreadPoolExecutor(2) as pool:
        spills = dict(zip(programs, pool.map(spilled, programs), strict=True))
    assert spills
    assert {each.entry: nbytes for each, nbytes in spills.items() if nbytes > BY_CHOICE} == {}
