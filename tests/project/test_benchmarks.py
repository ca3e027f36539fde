"""The benchmarks at tiny sizes: their answers and their reports, never their times."""

import ctypes
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import GPUS
from support import ROOT, bump, import_torchvision

sys.path.insert(0, str(ROOT))

from benchmarks import cases, report
from benchmarks.graphs import NEED_A_DEVICE, dry_run
from benchmarks.harness import GRAPH_ALONE, OURS, Bench, run_case
from benchmarks.peers import LIBRARIES, Work
from benchmarks.replay import bare_replay
from runtime import Runner, host_task
from scheduler import Graph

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


@pytest.mark.parametrize("name", ["maps", "axpy", "pipeline", "solver", "stepping"])
async def test_a_row_has_its_graphs_own_time_on_a_gpu(gpu_policy, name):
    rows = await run_case(name, CASES[name], gpu_policy, [], quick=True)
    assert_sound(rows)
    host_drives_a_loop = gpu_policy == "hip" and name in ("solver", "stepping")
    assert all((GRAPH_ALONE in row.entries) != host_drives_a_loop for row in rows)


@pytest.mark.parametrize("length", [1, 1 << 16])
async def test_a_bare_replay_runs_the_graph_once_and_leaves_the_plan_usable(policy, length):
    async with Runner(policy) as runner:
        g, counts = Graph(), runner.zeros(length, "int64", "pinned")
        g.add(bump.command(length, counts))
        g.output("total", g.sum(counts))
        plan = await g.compile(runner)
        await plan()
        seen = np.ctypeslib.as_array((ctypes.c_int64 * length).from_address(counts.address))
        with bare_replay(plan) as replay:
            for runs in 2, 3, 4:
                replay()
                assert (seen == runs).all()
        assert (await plan())["total"] == 5 * length


async def test_a_plan_with_a_host_step_has_no_bare_replay(policy):
    async with Runner(policy) as runner:
        (g := Graph()).add(host_task(lambda: None))
        await (plan := await g.compile(runner))()
        with bare_replay(plan) as replay:
            assert replay is None


async def test_the_core_rows_stay_the_same_and_a_dozen_are_headlines():
    import_torchvision()
    names = [name for name in CASES if name not in NEED_A_DEVICE]
    rows = [row for name in names for row in await dry_run(name, CASES[name])]
    core = [row.size for row in rows if row.size and row.case in report.CORE_CASES]
    assert (len(core), len(core) - core.count("large")) == (52, 29)
    assert sum(row.headline for row in rows) == 12


@pytest.mark.parametrize(("policy", "verdict"), [("cuda", "MISSED"), ("thread", "met")])
def test_the_report_leads_with_headlines_and_keeps_newer_rows_apart(tmp_path, policy, verdict):
    rows = []
    for case, size, ratio in [
        *(("images", "small", 1), ("axpy", "medium", 9), ("axes", "large", 0.85)),
        *(("stepping", "small", 0.5), ("order", "medium", 2)),
    ]:
        bench = Bench(case, SimpleNamespace(policy=policy), [], quick=True)
        rows.append(row := bench.row(f"of {case}", size, headline=case == "axpy"))
        row.record(OURS, 10, "ours"), row.record(GRAPH_ALONE, 7)
        row.record("peer", 10 * ratio, "awaited")
    text = " ".join(report.tables(rows, "plain").split())
    assert text.startswith("### Headline rows")
    assert "Ratio of axpy 10 µs 7 µs peer: 90 µs 9.00x ###" in text
    assert "2 small and medium core rows 2x 3.00x met" in text
    assert "2 small and medium newer rows 2x 1.00x MISSED" in text
    assert re.search(rf"worst of 3 core rows .{{14}}: of axes 0..x 0.85x {verdict}", text)
    report.draw_headlines(rows, chart := tmp_path / "chart.svg")
    assert "9.00x: 10 µs against 90 µs" in chart.read_text()
    assert re.findall(r">(of \w+)<", chart.read_text()) == ["of axpy"]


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


@pytest.mark.skipif("cuda" not in GPUS, reason="needs NVRTC")
def test_another_counts_with_no_gpu():
    line = [sys.executable, "-m", "benchmarks.counts", "--only", "axpy", "--kernels"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT, timeout=150)
    assert done.returncode == 0, done.stderr
    assert re.search(rf"axpy, 2\^28 +\| +1 \| +\| +{3 * 4 << 28:,} ", done.stdout)
