import json
import subprocess
import sys
import threading
from itertools import pairwise
from xml.etree import ElementTree

import anyio
import networkx as nx
import numpy as np
import pytest
from pictures import AWKWARD, awkward, diamond, looping, on_host, texts
from support import ROOT, bump, gather, ignore, same, shift

from runtime import host_task
from scheduler import Graph, Trace
from scheduler.ir.dag import Added

X = np.arange(8)


def check_order(trace, dag):
    """No node starts before those that it follows have ended, nor shares its lane with another."""
    for earlier, later in nx.transitive_closure_dag(dag).edges:
        if earlier in trace and later in trace and later not in trace[earlier].group:
            assert trace[earlier].end <= trace[later].start + 1e-6
    for lane in {(each.stream, each.loop) for each in trace}:
        launches = [each for each in trace.launches if (each.stream, each.loop) == lane]
        assert all(first.end <= second.start + 1e-6 for first, second in pairwise(launches))


def with_durations(plan, **seconds):
    """A trace whose clock the test has set."""
    factory, readings = plan._factory, {key: (0.0, each) for key, each in seconds.items()}
    return Trace(factory.layout.dag, factory.partitions["plain"], readings, {})


@pytest.mark.parametrize("mode", ["streams", "replay"])
async def test_a_trace_has_each_node_on_its_scheduled_stream(runner, mode):
    g, rng = Graph(), np.random.default_rng(0)
    rows = g.zeros((12, 8), "int64")
    for source, target in (rng.choice(12, 2, replace=False) for _ in range(40)):
        g.add(shift.command(8, rows[source], 1, rows[target]))
    g.output("rows", rows)
    plan = await g.compile(runner, streams=4, mode=mode, optimize=False)
    for _ in range(2):
        trace = await plan.profile()
        same(trace.outputs["rows"], (await plan())["rows"])
        steps = {step.node: (step.stream, set(step.waits)) for step in plan.schedule.steps}
        assert {each.key: (each.stream, set(each.waits)) for each in trace} == steps
        assert all(0 <= each.start <= each.end <= trace.duration for each in trace)
        check_order(trace, g.dag)
    added = [each.key for each in trace if each.key not in g.dag]
    assert added and all(isinstance(key, Added) for key in added)
    assert trace.costs == {key: trace[key].duration for key in g.dag}
    assert nx.is_path(g.dag, [key for key in trace.critical_path if key in g.dag])


async def test_members_of_a_fused_kernel_each_appear(runner):
    trace = await (await diamond().compile(runner)).profile(x=X)
    group = ("left", "right", "join")
    assert [each.key for each in trace] == trace.critical_path == list(group)
    assert {each[1:] for each in trace} == {trace.launches[0][1:]}
    assert trace["right"].group == group
    assert str(trace).count("fused with left") == 2


async def test_the_critical_path_and_the_next_schedule_follow_measured_costs(runner):
    plan = await diamond().compile(runner, optimize=False)
    for slow, quick in [("left", "right"), ("right", "left")]:
        trace = with_durations(plan, **{slow: 3e-3, quick: 1e-3, "join": 2e-3})
        assert trace.critical_path == [slow, "join"]
        tuned = await diamond().compile(runner, optimize=False, costs=trace.costs)
        assert tuned.schedule.steps[-1].waits == (quick,)
    assert str(trace).splitlines() == [
        "3 nodes on 2 streams in 3.00 ms; critical path 5.00 ms (*)",
        "   node   start ms  duration ms  stream",
        "   left      0.000        1.000       0",
        "*  right     0.000        3.000       1",
        "*  join      0.000        2.000       0  waits for right",
    ]


async def test_host_steps_are_timed_and_overlap_on_their_own_streams(runner):
    g, meeting = Graph(), threading.Barrier(2, timeout=20)
    x = g.input("x", 8, "int64")
    for side in "ab":
        g.add(shift.command(8, x, 1, y := g.zeros(8, "int64")), name=f"before {side}")
        g.add(host_task(lambda y: ignore(meeting.wait()), y), name=side)
        g.add(bump.command(8, y), name=f"after {side}")
        g.output(side, y)
    trace = await (await g.compile(runner, optimize=False)).profile(x=X)
    assert set(trace.costs) == set(g.dag)
    assert trace["a"].stream != trace["b"].stream
    assert trace["a"].start < trace["b"].end and trace["b"].start < trace["a"].end
    check_order(trace, g.dag)


async def test_a_loop_spans_its_passes_and_its_body_shows_the_last(runner):
    plan = await looping().compile(runner, optimize=False, instances=1)
    trace = await plan.profile(x=X)
    assert trace.outputs["passes"] == 4
    loop, step = trace["climb"], trace["step"]
    assert (loop.loop, step.loop, step.stream) == (None, "climb", loop.stream)
    assert loop.start < step.start <= step.end <= loop.end + 1e-6
    assert trace.critical_path[:3] == ["start", "check", "climb"]
    assert "last pass of climb" in str(trace)
    skipped = await plan.profile(x=X + 100)
    assert "climb" in skipped and "step" not in skipped


async def test_a_wait_passes_through_a_node_that_only_orders(runner):
    g, dag = Graph(), nx.DiGraph([(1, "join"), (2, "join"), ("join", 3), ("join", 4)])
    for key in range(1, 5):
        dag.nodes[key]["command"] = bump.command(4, runner.zeros(4, "int64"))
    g.add_networkx(dag)
    trace = await (await g.compile(runner, optimize=False)).profile()
    assert set(trace.costs) == {1, 2, 3, 4}
    last = max(trace[1], trace[2], key=lambda each: each.end)
    assert trace[3].stream != trace[4].stream
    for each in trace[3], trace[4]:
        assert each.waits == (() if each.stream == last.stream else (last.key,))
    check_order(trace, g.dag)


async def test_profiles_run_side_by_side_and_raise_what_a_call_would(runner):
    g = Graph()
    picked = g.zeros(1, "int64")
    g.add(gather.command(1, g.constant([5, 6]), g.input("at", 1, "int64"), picked), name="pick")
    g.output("picked", picked)
    plan, seen = await g.compile(runner, instances=2), []

    async def profile(at):
        trace = await plan.profile(at=[at])
        seen.append((at, int(trace.outputs["picked"][0]), "pick" in trace))

    with pytest.raises(IndexError, match="gather"):
        await profile(2)
    async with anyio.create_task_group() as tasks:
        for at in [0, 1] * 3:
            tasks.start_soon(profile, at)
    assert sorted(seen) == [(0, 5, True)] * 3 + [(1, 6, True)] * 3


@on_host
async def test_perfetto_gets_a_slice_for_each_launch_and_a_flow_for_each_wait(runner, tmp_path):
    trace = await (await diamond().compile(runner, optimize=False)).profile(x=X)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = {each["name"]: each for each in events if each["ph"] == "X"}
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    for each in trace:
        found = slices[each.key]
        assert found["ts"] == pytest.approx(each.start * 1e6, abs=1e-3)
        assert found["dur"] == pytest.approx(each.duration * 1e6, abs=1e-3)
        assert tracks[found["tid"]] == f"stream {each.stream}"
    tail, head = (each for each in events if each["ph"] in "sf")
    assert (tail["ph"], head["ph"], tail["id"]) == ("s", "f", head["id"])
    for flow, bound in [(tail, slices["right"]), (head, slices["join"])]:
        assert flow["tid"] == bound["tid"] and 0 < flow["ts"] - bound["ts"] < bound["dur"]
    with pytest.raises(ValueError, match=r"\.json or \.svg, not as 'trace\.png'"):
        trace.save(tmp_path / "trace.png")


@on_host
async def test_keys_stay_text_in_the_table_and_in_both_files(runner, tmp_path):
    pytest.importorskip("matplotlib")
    plan = await awkward().compile(runner, streams=len(AWKWARD), optimize=False)
    trace = await plan.profile()
    assert set(trace.costs) == set(AWKWARD)
    assert len(str(trace).splitlines()) == 2 + len(AWKWARD)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sorted(e["name"] for e in events if e["ph"] == "X") == sorted(map(str, AWKWARD))

    factory, readings = plan._factory, dict.fromkeys(AWKWARD, (0.0, 1.0))
    Trace(factory.layout.dag, factory.partitions["plain"], readings, {}).save(
        tmp_path / "trace.svg"
    )
    shown = texts((tmp_path / "trace.svg").read_text("utf-8"))
    assert sorted(each for each in shown if each in AWKWARD.values()) == sorted(AWKWARD.values())
    lanes = [each for each in shown if each.startswith("stream ")]
    assert lanes == [f"stream {number}" for number in range(len(AWKWARD))]


@on_host
async def test_a_notebook_gets_a_timeline_even_of_nothing(runner):
    pytest.importorskip("matplotlib")
    for g, inputs in [(looping(), {"x": X}), (Graph(), {})]:
        trace = await (await g.compile(runner)).profile(**inputs)
        bundle = trace._repr_mimebundle_(include=None, exclude=None)
        bars = ElementTree.fromstring(bundle["image/svg+xml"]).find(".//*[@id='nodes']")
        drawn = [each for each in bars.iter() if "style" in each.attrib]
        assert len(drawn) == len(trace.launches)
    assert (trace.critical_path, trace.duration) == ([], 0)


def test_the_command_behind_the_readmes_picture_draws_it(tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("skimage")
    command = [sys.executable, ROOT / "examples" / "timeline.py", "--policy", "thread"]
    assert "fine/gradient" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert {"stream 0", "stream 1"} < set(texts((tmp_path / "timeline.svg").read_text("utf-8")))
