"""The benchmarks at tiny sizes: their answers and their reports, never their times."""

import subprocess
import sys

import numpy as np
import pytest
from conftest import GPUS
from support import ROOT, import_torchvision

sys.path.insert(0, str(ROOT))

from benchmarks import cases, report
from benchmarks.harness import OURS, run_case
from benchmarks.peers import LIBRARIES, Work

CASES = cases.find()
GPU_ONLY, MODELS = ["dags", "upload"], ["interop", "resnet"]


def assert_sound(rows):
    assert rows
    for row in rows:
        assert {name: entry.note for name, entry in row.entries.items() if entry.note} == {}
        assert not row.broken


@pytest.mark.parametrize("name", [name for name in CASES if name not in GPU_ONLY + MODELS])
async def test_a_case_gives_the_answers_of_its_peers_on_the_host(name):
    pytest.importorskip("distributed")
    rows = await run_case(name, CASES[name], "thread", ["numpy", "dask"], quick=True)
    assert_sound(rows)
    assert all(row.ratio(role="awaited") for row in rows if row.size)


@pytest.mark.parametrize("name", MODELS)
async def test_a_model_gives_the_answers_of_pytorch_on_the_host(name):
    import_torchvision()
    assert_sound(await run_case(name, CASES[name], "thread", ["torch"], quick=True))


@pytest.mark.skipif("cuda" not in GPUS, reason="needs a CUDA device, real or simulated")
@pytest.mark.parametrize("name", [*GPU_ONLY, "awaiting", "submitting"])
async def test_a_case_and_its_baselines_by_hand_run_on_cuda(name):
    assert_sound(await run_case(name, CASES[name], "cuda", ["driver"], quick=True))


async def test_a_failing_peer_is_a_line_in_the_report_and_a_wrong_one_spoils_the_run(monkeypatch):
    def missing(work, gpu):
        raise ImportError("no such library")

    async def sums(bench):
        for function in (lambda xp, x: x.sum()), (lambda xp, x: x.sum() + (type(x) is np.ndarray)):
            await bench.row("Sum", "small").compare(Work(function, [np.ones(9, "float32")]))

    monkeypatch.setitem(LIBRARIES, "jax.jit", missing)
    right, wrong = await run_case("sums", sums, "thread", ["numpy", "jax.jit"], quick=True)
    assert (right.broken, wrong.broken) == (False, True)
    assert right.entries[OURS].value and wrong.ratio(role="awaited") is None
    text = report.tables([right, wrong], "github")
    assert "ImportError: no such library" in text and "WrongAnswer" in text


def test_one_command_prints_the_tables_and_draws_the_chart(tmp_path):
    chart, markdown = tmp_path / "chart.svg", tmp_path / "tables.md"
    line = [sys.executable, "-m", "benchmarks", "--quick", "--only", "maps", "--policy", "thread"]
    line += ["--peers", "numpy", "--chart", chart, "--markdown", markdown]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT, timeout=150)
    assert done.returncode == 0, done.stderr
    for text in done.stdout, markdown.read_text(), chart.read_text():
        assert "sum(x*x - y*y)" in text
