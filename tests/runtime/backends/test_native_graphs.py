"""Native graphs and captures on a GPU: their order, their updates, and other threads."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import networkx as nx
import numpy as np
import pytest
import simulator
from simulator.rig import global_capture, native, until

from runtime.backends.gpu.chains import MAX_WAITS, split
from runtime.errors import DeviceError, KernelError
from runtime.lowlevel import resources_of
from scheduler import Graph


def random_dag(rng, count):
    reach, width = rng.choice([3, 8, count]), rng.randint(1, 4)
    near = [range(max(node - reach, 0), node) for node in range(count)]
    return [rng.sample(each, min(len(each), rng.randint(0, width))) for each in near]


def count_calls(part):
    return sum(count for name, count in simulator.calls().items() if part in name)


def test_a_graph_follows_its_edges_and_takes_new_words_and_geometry(rig):
    a, b, c, graph = rig.words(64), rig.words(64), rig.words(64), rig.graph()
    first = graph.add_launch(rig.kernel("add", a, a, 1), [])
    second = graph.add_launch(rig.kernel("add", b, a, 10), [first, first])
    graph.add_launch(rig.kernel("add", c, b, 100), [graph.add_join([first, second])])
    graph.instantiate()
    rig.replay(graph)
    assert c[0] == 111
    for amount in (20, 30):
        rig.update(graph, second, rig.kernel("add", b, a, amount, grid=(2, 1, 1), block=(32, 1, 1)))
        rig.replay(graph)
        assert (c[0], b[63]) == (a[0] + amount + 100, amount)


def test_a_recorded_event_is_pending_from_each_launch_until_its_node(rig):
    graph, event = rig.graph(), rig.event()
    (early, before, _), (late, after, _) = rig.gate(), rig.gate()
    graph.add_launch(late, [graph.add_record(event, [graph.add_launch(early, [])])])
    graph.instantiate()
    for _ in range(2):
        before[:] = after[:] = 0
        rig.launch(graph)
        end, pending = rig.mark(), not event.done()
        before[0] = 1
        event.wait()
        running = not end.done()
        after[0] = 1
        end.wait()
        assert pending and running


def test_chained_kernels_see_each_others_writes(rig):
    total, graph, nodes = rig.words(), rig.graph(), []
    for amount in range(50):
        nodes = [graph.add_launch(rig.kernel("add_chained", total, total, amount), nodes, True)]
    graph.instantiate()
    rig.replay(graph)
    assert total[0] == sum(range(50))


def test_loops_nest_and_their_bodies_take_updates(rig):
    if not rig.device.target.graph_loops:
        pytest.skip("HIP has no conditional nodes")

    def loop(graph, limit, repeat=True):
        """Returns the body of `for _ in range(limit)`."""
        count, condition = rig.words(), graph.condition(0)
        start = graph.add_launch(rig.kernel("count_to", count, 0, limit, condition), [])
        _, body = graph.add_loop(condition, repeat, [start])
        body.add_launch(rig.kernel("count_to", count, 1, limit, condition), [])
        return body

    total, once, never, graph = rig.words(), rig.words(), rig.words(), rig.graph()
    node = loop(loop(graph, 3), 4).add_launch(rig.kernel("add", total, total, 1), [])
    loop(graph, 5, repeat=False).add_launch(rig.kernel("add", once, once, 1), [])
    loop(graph, 0).add_launch(rig.kernel("add", never, never, 1), [])
    graph.instantiate()
    rig.replay(graph)
    assert (total[0], once[0], never[0]) == (12, 1, 0)
    rig.update(graph, node, rig.kernel("add", total, total, 100))
    rig.replay(graph)
    assert (total[0], once[0], never[0]) == (1212, 2, 0)


def test_captured_work_runs_only_in_replays(rig):
    total, graph, scratch = rig.words(), rig.graph(), rig.allocate()
    step = rig.kernel("add", total, total, 1)

    def work():
        for _ in range(3):
            rig.main.launch(step)
        rig.main.zero(scratch, 8)

    first = graph.add_captured(rig.main, work, [])
    graph.add_launch(step, [graph.add_captured(rig.main, lambda: None, [first])])
    graph.instantiate()
    rig.finish()
    assert total[0] == 0
    rig.replay(graph)
    rig.replay(graph)
    assert total[0] == 8


def test_an_unsafe_capture_is_refused_and_always_ended(simulated_vendor, rig):
    out, pageable, device, graph = rig.words(), np.zeros(1), rig.allocate(), rig.graph()
    stream, theirs, mine = rig.main, native(rig.policy), ZeroDivisionError()

    def fail():
        theirs.synchronize(stream.handle)
        raise mine

    for work, message in [
        (lambda: stream.copy(pageable.ctypes.data, device, 8), "pageable"),
        (lambda: stream.copy(device, pageable.ctypes.data, 8), "pageable"),
        (lambda: theirs.allocate(8, stream.handle), "allocates"),
        (lambda: theirs.synchronize(stream.handle), "must not allocate, free or synchronise"),
    ]:
        with pytest.raises(KernelError, match=message):
            graph.add_captured(stream, work, [])
    with pytest.raises(ZeroDivisionError) as caught:
        graph.add_captured(stream, fail, [])
    assert caught.value is mine
    stored = graph.add_launch(rig.kernel("store", device, 9), [])
    graph.add_captured(stream, lambda: stream.copy(device, out.ctypes.data, 8), [stored])
    graph.instantiate()
    rig.replay(graph)
    assert (out[0], rig.device.fault) == (9, None)


@pytest.mark.parametrize("seed", range(8))
def test_every_edge_of_a_random_graph_holds(rig, seed):
    rng, graph, nodes = random.Random(seed), rig.graph(), []
    after = random_dag(rng, rng.choice([7, 20, 90]))
    turns, turn, side = rig.words(len(after)), rig.words(), rig.stream()
    for index, earlier in enumerate(after):
        launch, earlier = rig.kernel("queue_up", turns[index:], turn), [nodes[e] for e in earlier]
        if rng.random() < 0.2:
            earlier = [graph.add_join(earlier)]
        if rng.random() < 0.2:
            earlier = [graph.add_record(rig.event(), earlier)]
        if rng.random() < 0.2:
            nodes.append(graph.add_captured(side, side.prepare(launch), earlier))
        else:
            nodes.append(graph.add_launch(launch, earlier))
    graph.instantiate()
    first, last = rig.kernel("store", turn, 100), rig.kernel("add", total := rig.words(), turn, 0)
    for _ in range(10):
        rig.main.launch(first)
        rig.launch(graph)
        rig.main.launch(last)
        rig.finish()
        assert sorted(turns) == list(range(100, total[0]))
        assert all(turns[e] < turns[index] for index, each in enumerate(after) for e in each)


def test_an_event_does_not_wait_for_another_branch_and_each_branch_takes_updates(rig):
    out, graph, event = rig.words(2), rig.graph(), rig.event()
    gate, words, opening = rig.gate()
    root = graph.add_launch(rig.kernel("store", out, 1), [])
    graph.add_launch(gate, [root])
    branch = graph.add_launch(rig.kernel("add", out[1:], out, 10), [root])
    graph.add_record(event, [branch])
    graph.instantiate()
    rig.update(graph, root, rig.kernel("store", out, 2))
    rig.update(graph, branch, rig.kernel("add", out[1:], out, 20))
    with opening:
        graph.prepare_replay(rig.main)(1, ())
        until(lambda: event.done() and words[1])
        assert (out[1], rig.main.progress[0]) == (22, 0)
    until(lambda: rig.main.progress[0])


def test_a_graph_without_branches_is_one_launch(simulated_vendor, rig):
    total, graph, last = rig.words(), rig.graph(), []
    for _ in range(30):
        last = [graph.add_launch(rig.kernel("add", total, total, 1), last)]
        graph.add_record(rig.event(), last)
    graph.instantiate()
    rig.replay(graph)
    assert (total[0], count_calls("GraphLaunch"), count_calls("WaitEvent")) == (30, 1, 0)


def test_work_that_a_refused_replay_started_still_precedes_its_stream(rig, monkeypatch):
    if rig.policy != "hip":
        pytest.skip("CUDA launches a graph whole or not at all")
    graph, (gate, words, opening) = rig.graph(), rig.gate()
    for root in rig.kernel("store", rig.words(), 1), gate, rig.kernel("store", rig.words(), 1):
        graph.add_launch(root, [])
    graph.instantiate()
    launch, answers = rig.device.driver.launch_graph, iter([None, None, (1,)])
    monkeypatch.setattr(rig.device.driver, "launch_graph", lambda *a: next(answers) or launch(*a))
    with opening:
        with pytest.raises(KernelError, match="launching a graph"):
            rig.launch(graph)
        end = rig.mark()
        until(lambda: words[1])
        rig.finish(rig.stream())
        assert not end.done()
    end.wait()


def test_chains_keep_every_edge_in_a_bounded_number_of_calls():
    for seed in range(300):
        rng = random.Random(seed)
        after = random_dag(rng, rng.choice([0, 1, 5, 12, 60]))
        marks = {node for node in range(len(after)) if rng.random() < 0.2}
        chains, order, tails = split(after, marks, rng.randint(1, 4)), nx.DiGraph(), {}
        for number, (stream, waits, nodes) in enumerate(chains):
            assert all(node in order for node in waits)
            order.add_edges_from((node, f"chain {number}") for node in waits)
            nx.add_path(order, path := [tails.get(stream, "start"), f"chain {number}", *nodes])
            tails[stream] = path[-1]
        assert sorted(node for chain in chains for node in chain.nodes) == list(range(len(after)))
        for node, earlier in enumerate(after):
            assert set(earlier) <= nx.ancestors(order, node)
            assert nx.has_path(order, node, tails[0])
        assert sum(len(chain.waits) for chain in chains) <= MAX_WAITS + 6


def test_each_fork_of_a_sequence_is_spread_over_the_streams():
    after = [[], [0], [0], [0], [1, 2, 3], [4], [4], [4], [5, 6, 7]]
    stream_of = {node: chain.stream for chain in split(after, (), 3) for node in chain.nodes}
    assert {stream_of[n] for n in (1, 2, 3)} == {stream_of[n] for n in (5, 6, 7)} == {0, 1, 2}


def test_a_capture_may_fork_onto_other_streams(rig):
    turns, turn, graph = rig.words(8), rig.words(), rig.graph()
    first, *middle, last = (rig.kernel("queue_up", turns[n:], turn) for n in range(8))
    sides = [(rig.stream(), rig.event(), launch) for launch in middle]
    fork = rig.event()

    def work():
        rig.main.launch(first)
        rig.main.record(fork)
        for side, end, launch in sides:
            side.wait(fork)
            side.launch(launch)
            side.record(end)
            rig.main.wait(end)
        rig.main.launch(last)

    graph.add_captured(rig.main, work, [])
    graph.instantiate()
    for _ in range(10):
        turn[0] = 0
        rig.replay(graph)
        assert (turns[0], sorted(turns[1:-1]), turns[-1]) == (0, [1, 2, 3, 4, 5, 6], 7)


def test_a_capture_that_another_thread_invalidates_is_made_again(simulated_vendor, rig):
    total, graph, handles = rig.words(), rig.graph(), []
    step, theirs = rig.kernel("add", total, total, 1), native(rig.policy)

    def work():
        handles.append(rig.main.handle)
        if len(handles) < 3:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(rig.device.__enter__)
                pool.submit(theirs.synchronize_device)
        rig.device.foreign_stream(rig.main.handle).launch(step)

    earlier = rig.mark()
    graph.add_captured(rig.main, work, [])
    graph.instantiate()
    graph.prepare_replay(rig.main)(5, ())
    until(lambda: rig.main.progress[0] == 5)
    assert (total[0], len(handles), earlier.done()) == (1, 3, True)


def test_threads_build_graphs_side_by_side(rig):
    totals, stream, entered = rig.words(2), rig.stream(), threading.Event()
    graphs = [rig.graph(), rig.graph()]
    steps = [rig.kernel("store", totals[n:], n + 1) for n in range(2)]

    def build_other():
        entered.wait()
        graphs[1].add_launch(steps[1], [])
        graphs[1].instantiate()

    def work():
        entered.set()
        wait([other], timeout=0.1)  # on HIP it must wait for this capture to end
        stream.launch(steps[0])

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(build_other)
        graphs[0].add_captured(stream, work, [])
        graphs[0].instantiate()
        other.result()
    for graph in graphs:
        rig.replay(graph)
    assert totals.tolist() == [1, 2]


async def test_a_plan_lives_and_dies_beside_another_threads_global_capture(gpu):
    g = Graph()
    g.output("total", g.sum(g.input("x", 1 << 18, "int64")))
    with global_capture(resources_of(gpu).device):
        async with await g.compile(gpu) as plan:
            assert (await plan(x=np.arange(1 << 18)))["total"] == sum(range(1 << 18))


def test_our_calls_spare_a_global_capture_and_leave_the_threads_mode_alone(simulated_vendor, rig):
    device, theirs = rig.device, native(rig.policy)
    with global_capture(device):
        for memory in "device", "pinned", "managed":
            device.free(device.allocate(8, memory), memory)
        start, graph = rig.mark(timer=True), device.graph()
        graph.add_launch(rig.kernel("store", out := rig.words(), 3), [])
        graph.instantiate()
        rig.replay(graph)
        graph.close()
        (end := rig.mark(timer=True)).wait()
        assert end.done() and end.elapsed_ns(start) > 0 and out[0] == 3
    with pytest.raises(DeviceError, match="their capture"), global_capture(device):
        assert theirs.query(end.native)[0] == 900
