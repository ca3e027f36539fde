"""Drawings, as Graphviz itself reads them, and a plan's code and memory."""

import json
import shutil
import sys

import numpy as np
import pytest
from pictures import AWKWARD, awkward, diamond, looping, on_host, texts
from support import bump, is_gpu, python, shift

from runtime import host_task, read
from runtime.lowlevel import resources_of
from scheduler import Graph
from scheduler.reports import drawing

pytest.importorskip("graphviz")
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot")


class Layout:
    """Nodes by the first line of their labels, and the edges and frames among them."""

    def __init__(self, picture):
        layout = json.loads(picture.pipe("json"))
        objects = layout["objects"]
        for each in objects:
            each["lines"] = [op["text"] for op in each.get("_ldraw_", []) if op["op"] == "T"]
        self.nodes = {each["lines"][0]: each for each in objects if each["lines"]}
        names = {each["_gvid"]: name for name, each in self.nodes.items()}
        self.frames = [{names[n] for n in each["nodes"]} for each in objects if "nodes" in each]
        self.edges = {
            (names[each["tail"]], names[each["head"]]): each.get("style", "solid")
            for each in layout["edges"]
        }


@needs_dot
def test_a_graph_shows_its_inputs_nodes_and_outputs(tmp_path):
    layout = Layout(diamond().draw(tmp_path / "graph.svg"))
    order = [("x", "left"), ("x", "right"), ("left", "join"), ("right", "join"), ("join", "out")]
    assert layout.edges == dict.fromkeys(order, "solid")
    assert layout.nodes["x"]["lines"] == ["x", "input int64[8]"]
    assert layout.nodes["left"]["lines"] == ["left", "shift"]
    assert [each.name for each in tmp_path.iterdir()] == ["graph.svg"]
    assert "join" in texts((tmp_path / "graph.svg").read_text())


@needs_dot
@on_host
async def test_a_plan_is_coloured_by_stream_with_its_waits_and_fusions_marked(runner):
    layout = Layout((await diamond().compile(runner, optimize=False)).draw())
    left, right, join = (layout.nodes[name]["fillcolor"] for name in ("left", "right", "join"))
    assert left == join != right
    assert [edge for edge, style in layout.edges.items() if style == "dashed"] == [
        ("right", "join")
    ]
    fused = Layout((await diamond().compile(runner)).draw())
    assert fused.nodes["left"]["lines"] == ["left", "right", "join", "fused, stream 0"]
    assert set(fused.edges) == {("x", "left"), ("left", "out")}


@needs_dot
@on_host
async def test_a_wait_between_host_steps_is_marked(runner):
    g = Graph()
    g.add(shift.command(8, g.input("x", 8, "int64"), 1, y := g.zeros(8, "int64")), name="make")
    for name in ("first", "second"):
        g.add(host_task(print, read(y)), name=name)
    layout = Layout((await g.compile(runner)).draw())
    assert (layout.edges["make", "first"], layout.edges["make", "second"]) == ("solid", "dashed")
    assert layout.nodes["second"]["lines"] == ["second", "host task, stream 1"]


@needs_dot
@pytest.mark.parametrize("mode", [None, "streams", "replay"])
@on_host
async def test_a_loop_is_a_frame_around_its_body(runner, mode):
    g = looping()
    layout = Layout((await g.compile(runner, mode=mode, optimize=False) if mode else g).draw())
    (frame,) = layout.frames
    assert {"climb", "step", "recheck"} < frame and "check" not in frame
    assert layout.nodes["climb"]["lines"][1].startswith("while more")
    assert {("check", "climb"), ("climb", "step"), ("step", "recheck")} < set(layout.edges)


@needs_dot
@on_host
async def test_keys_stay_text(runner):
    for thing in (awkward(), await awkward().compile(runner, optimize=False)):
        shown = texts(thing._repr_mimebundle_(include=None, exclude=None)["image/svg+xml"])
        assert sorted(each for each in shown if each in AWKWARD.values()) == sorted(
            AWKWARD.values()
        )


def test_a_notebook_is_told_why_there_is_no_picture(monkeypatch):
    def shown(g):
        bundle = g._repr_mimebundle_()
        assert list(bundle) == ["text/plain"]
        return bundle["text/plain"]

    huge = Graph()
    command = bump.command(4, huge.zeros(4, "int64"))
    for _ in range(1001):
        huge.add(command)
    assert shown(huge).startswith("<Graph of 1,001 nodes>\nNot drawn: over the limit of 1,000")
    cyclic = diamond()
    cyclic.dag.add_edge("join", "left")
    assert "cycle" in shown(cyclic)
    monkeypatch.setattr(drawing, "_LAYOUT_SECONDS", 0)
    assert "dot" in shown(diamond())
    monkeypatch.setitem(sys.modules, "graphviz", None)
    assert 'pip install ".[viz]"' in shown(diamond())


def test_extras_are_imported_on_first_use_and_named_if_missing(tmp_path):
    script = """
        import sys
        import anyio, runtime, scheduler

        extras = ["matplotlib", "graphviz", "dask", "distributed", "cloudpickle"]
        assert not set(extras) & set(sys.modules)
        sys.modules.update(dict.fromkeys(extras))

        async def profile():
            async with runtime.Runner("thread") as runner:
                return await (await scheduler.Graph().compile(runner)).profile()

        trace = anyio.run(profile)
        trace.save("trace.json")
        for use in (scheduler.Graph().draw, lambda: trace.save("a.svg"), lambda: scheduler.cluster):
            try:
                use()
            except ImportError as error:
                print(str(error).split("`")[1])
    """
    done = python(script, tmp_path)
    wanted = [f'pip install ".[{extra}]"' for extra in ("viz", "viz", "cluster")]
    assert done.stdout.splitlines() == wanted, done.stderr


async def test_a_plan_shows_the_code_that_it_runs(runner):
    plan = await diamond().compile(runner, optimize=False, mode="streams")
    headings = [line for line in plan.source().splitlines() if line.startswith("// ====")]
    assert headings == [
        "// ==== shift_kernel (left, right) ====",
        "// ==== add_kernel (join) ====",
    ]
    assert len(plan.source()) < 1.5 * len(plan.source("join"))
    assert "shift" not in plan.source("join").partition("// ====")[2]
    assert ("__global__" in plan.source("join")) == is_gpu(runner)
    assert (
        await resources_of(runner)
        .engine.offload(lambda: resources_of(runner).device.compiler.compile(plan.source("join")))
        .result()
    )
    fused = await diamond().compile(runner)
    assert fused.source("right") == fused.source()
    with pytest.raises(KeyError, match="no kernel for 'nowhere'"):
        plan.source("nowhere")


async def test_a_plan_accounts_for_its_memory(runner):
    g, n = Graph(), 1 << 18
    a, b = g.zeros(n, "int64"), g.zeros(n, "int64")
    g.add(shift.command(n, g.input("x", n, "int64"), g.constant(np.int64(1)), a))
    g.add(shift.command(n, a, 1, b))
    g.output("total", g.sum(b))
    plain = (await g.compile(runner, optimize=False, instances=3)).memory
    assert (plain.instances, plain.constants, plain.per_run) == (3, 8, 8 * n)
    assert 16 * n == plain.temporaries < plain.temporaries + plain.workspaces <= plain.device
    assert plain.total_device == 3 * plain.device + 8
    assert 0 < plain.total_pinned == 3 * plain.pinned
    assert plain.total_device + plain.total_pinned <= runner.stats.reserved_bytes
    assert str(plain).splitlines()[1].split() == ["temporaries", "4,194,304", "12,582,912"]
    assert (await g.compile(runner)).memory.temporaries == 0
