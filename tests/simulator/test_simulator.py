"""The simulator bites: each rule that it checks is broken here, and each control is tried."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from samples import buffer

import simulator
from runtime import Sum, reduce
from runtime.backends.cache import compiled
from runtime.backends.gpu.graph import GpuGraph
from runtime.backends.interface import Launch
from runtime.errors import DeviceError, OutOfMemory
from runtime.model.command import CONTEXT
from simulator.rig import Rig, native, until, view

SEEDS = range(30)
pytestmark = pytest.mark.usefixtures("simulated_vendor")


@contextmanager
def breaking(rule):
    assert simulator.violations() == []
    yield
    found = simulator.violations()
    simulator.reset()
    assert found
    assert all(rule in violation for violation in found)


@contextmanager
def event_loop():
    watched = simulator.watch_thread(True)
    try:
        yield
    finally:
        simulator.watch_thread(watched)


def outcomes(experiment):
    found = set()
    for seed in SEEDS:
        simulator.reset(seed)
        found.add(experiment())
        assert simulator.violations() == []
    return found


@contextmanager
def elsewhere(rig, action):
    """Runs the action on another thread, and waits for it on leaving."""

    def work():
        with rig.device:
            action()

    with ThreadPoolExecutor(1) as pool:
        yield (future := pool.submit(work))
        future.result()


# Order and junk


@pytest.mark.parametrize("ordered", [True, False])
def test_a_missing_wait_between_streams_shows(rig, ordered):
    words, other, event = rig.words(2), rig.stream(), rig.event()
    write, read = rig.kernel("store", words, 1), rig.kernel("add", words[1:], words, 0)

    def experiment():
        words[:] = 0
        with simulator.hold(rig.main.handle):
            other.wait(rig.mark())
            rig.main.launch(write)
            rig.main.record(event)
            if ordered:
                other.wait(event)
            other.launch(read)
        rig.finish(rig.main, other)
        return words[1]

    assert outcomes(experiment) == ({1} if ordered else {0, 1})


def test_a_missing_edge_between_nodes_shows(rig):
    word, graph = rig.words(), rig.graph()
    for value in (1, 2, 3):
        graph.add_launch(rig.kernel("store", word, value), [])
    graph.instantiate()
    assert outcomes(lambda: rig.replay(graph) or word[0]) == {1, 2, 3}


def test_a_chained_kernel_that_does_not_wait_shows(rig):
    if not rig.device.target.early_launch:
        pytest.skip("HIP has no programmatic edges")
    word, graph = rig.words(), rig.graph()
    first = graph.add_launch(rig.kernel("store", word, 1), [])
    graph.add_launch(rig.kernel("store", word, 2), [first], chained=True)
    graph.instantiate()
    assert outcomes(lambda: rig.replay(graph) or word[0]) == {1, 2}


def test_blocks_and_warps_run_in_an_order_that_the_seed_decides(rig):
    out, turn, warp = rig.words(4 * 256), rig.words(), rig.device.info.warp_size
    launch = rig.kernel("queue_up", out, turn, grid=(4, 1, 1), block=(256, 1, 1))

    def first_warp():
        turn[0] = 0
        with simulator.hold(rig.main.handle):
            rig.main.launch(launch)
            end = rig.mark()
        end.wait()
        assert sorted(out) == list(range(out.size))
        return divmod(int(out.argmin()) // warp, 256 // warp)

    found = outcomes(first_warp)
    assert len({block for block, _ in found}) > 2 < len({warp for _, warp in found})
    assert outcomes(first_warp) == found


def test_a_warp_split_between_a_shuffle_and_a_barrier_is_reported(rig):
    with breaking("split between a shuffle and a barrier"):
        rig.main.launch(rig.kernel("split_warp", rig.words(32), block=(32, 1, 1)))
        rig.finish()


@pytest.mark.parametrize("dropped_from", [None, "fold_block", "arrives_last"])
def test_a_barrier_missing_from_the_reduction_shows(rig, dropped_from):
    values, total, status = rig.words(20_000), rig.words(), rig.words()
    values[:] = np.arange(values.size)
    source, result = buffer(values.size, "int64"), buffer((), "int64")
    command, target = reduce(source, Sum(result)), rig.device.target
    text = command.program.source(target)
    if dropped_from:
        start = text.index(f" {dropped_from}(")
        text = text[:start] + text[start:].replace("__syncthreads();", "", 1)
    function = rig.device.load(compiled(rig.device.compiler, text), command.program.entry)
    addresses = {source.storage: values.ctypes.data, result.storage: total.ctypes.data}
    grid, block, words, shared = command.bind(target, addresses.get, {})
    workspace = rig.words(command.workspace(target) // 8)
    words += CONTEXT.pack(workspace.ctypes.data, status.ctypes.data, 0)
    assert grid[0] > 1

    def is_right():
        total[0] = workspace[:] = 0
        rig.main.launch(Launch(function, grid, block, shared, words, None))
        rig.finish()
        return total[0] == values.sum()

    assert (False in outcomes(is_right)) == bool(dropped_from)


def test_waves_have_the_vendors_width(rig):
    out, warp = rig.words(128), {"cuda": 32, "hip": 64}[rig.policy]
    rig.run("next_lane", out, block=(128, 1, 1))
    assert rig.device.info.warp_size == warp
    assert out.tolist() == [i if i % warp == warp - 1 else i + 1 for i in range(128)]


def test_new_memory_and_each_blocks_shared_memory_hold_junk(rig):
    out = rig.words(4)
    rig.run("peek", out, grid=(3, 1, 1))
    rig.run("add", out[3:], rig.allocate(), 0)
    assert out.all()
    assert view(rig.allocate(1000, "pinned"), 1000).all()


# Rules


def test_use_after_free_is_caught(rig):
    address = rig.device.allocate(8, "device")
    pinned = rig.device.allocate(8, "pinned")
    graph = rig.graph()
    graph.add_captured(rig.main, lambda: rig.main.zero(address, 8), [])
    graph.instantiate()
    rig.device.free(address, "device")
    rig.device.free(pinned, "pinned")
    with breaking("use after free"):
        view(pinned, 1)[0] = 1
    for action in (
        lambda: rig.main.zero(address, 8),
        lambda: rig.run("store", address, 1),
        lambda: rig.replay(graph),
    ):
        with breaking("use after free"), pytest.raises(DeviceError):
            action()
    with breaking("not the start of a live allocation"):
        rig.device.free(address, "device")


def test_a_destroyed_handle_is_caught(rig):
    stream = rig.device.stream(0)
    stream.close()
    with breaking("destroyed"), pytest.raises(DeviceError):
        rig.mark(stream)


def test_memory_is_only_for_those_who_could_reach_it(rig):
    address, pageable = rig.allocate(), np.zeros(1, np.int64)
    rig.run("store", address, 5)
    with breaking("the host: access to device memory"):
        assert view(address, 1)[0] == 5
    with breaking("pageable host memory"):
        rig.run("store", pageable, 1)
    with breaking("not inside one allocation"), pytest.raises(DeviceError):
        rig.main.zero(address, 9)
    with breaking("another device's memory"), Rig(rig.policy, 1) as other:
        other.run("store", address, 1)


def test_a_wait_on_an_unrecorded_event_is_caught(rig):
    with breaking("never recorded"):
        rig.main.wait(rig.event())


def test_hip_is_held_to_its_stricter_rules(rig):
    if rig.policy != "hip":
        pytest.skip("CUDA allows these")
    with breaking("recorded again while pending"), simulator.hold(rig.main.handle):
        rig.main.record(rig.mark())

    graph, launch = rig.graph(), rig.kernel("store", rig.words(), 1)
    node = graph.add_launch(launch, [])
    graph.instantiate()
    with breaking("updated in flight"), simulator.hold(rig.main.handle):
        rig.launch(graph)
        graph.prepare_update(node, launch)()

    def close():
        with event_loop():
            stream.close()

    stream = rig.stream()
    gate, _, opening = rig.gate()
    stream.launch(gate)
    event = rig.mark(stream)
    with breaking("until the stream is idle"), elsewhere(rig, close), opening:
        until(simulator.violations)
    with breaking("last record, which was destroyed"):
        event.done()


def test_hip_graphs_must_be_linear_and_built_by_one_thread(rig):
    if rig.policy != "hip":
        pytest.skip("CUDA allows these")
    graph, driver = rig.keep(GpuGraph(rig.device)), rig.device.driver
    root = graph.add_join([])
    graph.add_join([root]), graph.add_join([root])
    with breaking("a graph that has branches"):
        graph.instantiate()
    driver.begin_capture(rig.main.native)
    with breaking("two threads"), elsewhere(rig, lambda: graph.add_join([])):
        pass
    driver.destroy_graph(driver.end_capture(rig.main.native)[1])


def test_only_on_hip_does_a_stream_stay_invalid_after_a_failed_capture(rig):
    driver, stream = rig.device.driver, rig.main.native
    driver.begin_capture(stream)
    native(rig.policy).synchronize(rig.main.handle)
    assert driver.end_capture(stream)[0] == 901
    assert driver.record(rig.event().native, stream)[0] == {"cuda": 0, "hip": 901}[rig.policy]


def test_a_call_on_the_wrong_device_is_caught(rig):
    event = rig.event()
    with Rig(rig.policy, 1), breaking("not the current one"):
        rig.device.driver.record(event.native, rig.main.native)


def test_a_call_with_no_context_is_caught(rig):
    if rig.policy != "cuda":
        pytest.skip("HIP always has a current device")
    with breaking("no context is current"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(rig.device.driver.query, rig.mark().native).result()[0]


def test_calls_that_block_are_caught_on_the_event_loop_only(rig):
    pageable, device, pinned = np.zeros(1), rig.allocate(), rig.allocate(2, "pinned")
    blocking = [
        ("until the device is idle", lambda: rig.device.load(rig.binary, "store")),
        (
            "until the device is idle",
            lambda: rig.device.free(rig.device.allocate(8, "device"), "device"),
        ),
        ("to pin memory", rig.words),
        ("to copy pageable memory", lambda: rig.main.copy(pageable.ctypes.data, device, 8)),
        ("to copy pinned to pinned", lambda: rig.main.copy(pinned, pinned + 8, 8)),
        ("to compile", lambda: rig.device.compiler.compile("")),
    ]
    if rig.policy == "cuda":
        blocking.append(("to synchronise", rig.finish))
    for rule, action in blocking:
        with event_loop(), breaking(f"blocks the event loop's thread, {rule}"):
            with simulator.may_block():
                action()
            assert simulator.violations() == []
            action()


def test_a_free_waits_for_the_device_and_stops_other_threads_launches(rig):
    address, other = rig.device.allocate(8, "device"), rig.stream()
    gate, words, opening = rig.gate()

    def record():
        with event_loop():
            rig.mark(other)

    with breaking("while another thread loads, frees or pins"):
        rig.main.launch(gate)
        with elsewhere(rig, lambda: rig.device.free(address, "device")) as freeing:
            until(lambda: {"cuMemFree", "hipFree"} & simulator.calls().keys())
            with elsewhere(rig, record) as recording, opening:
                until(lambda: simulator.violations() and words[1])
                assert not freeing.done() and not recording.done()


def test_the_launch_queue_fills(rig):
    total = rig.words()
    launch = rig.kernel("add", total, total, 1)

    def one_more():
        with event_loop():
            rig.main.launch(launch)

    with breaking("until the launch queue has room"):
        with ThreadPoolExecutor(1) as pool, simulator.hold(rig.main.handle):
            for _ in range(1021):
                one_more()
            assert simulator.violations() == []
            pool.submit(rig.device.__enter__)
            extra = pool.submit(one_more)
            until(simulator.violations)
            assert not extra.done() and total[0] == 0
        rig.finish()
    assert total[0] == 1022


# Controls


def test_held_and_spinning_work_stops_nothing_else(rig):
    held, first, second, graph = rig.stream(), rig.stream(), rig.stream(), rig.graph()
    (one, words, opening), (two, others, also_opening) = rig.gate(11), rig.gate(22)
    out = rig.words(2)
    graph.add_launch(two, [])
    graph.add_launch(rig.kernel("store", out, 1), [])
    graph.instantiate()
    with simulator.hold(held.handle), opening, also_opening:
        held.launch(rig.kernel("store", out[1:], 1))
        first.launch(one)
        rig.launch(graph, second)
        until(lambda: words[1] and others[1] and out[0])
        rig.finish()
        with Rig(rig.policy, 1) as other:
            other.run("store", other.allocate(), 1)
        assert not (out[1] or words[2] or others[2])
    rig.finish(held, first, second)
    assert (out[1], words[2], others[2]) == (1, 11, 22)


@pytest.mark.parametrize("cause", ["overrun", "trap", "demand"])
def test_faults_are_sticky_until_a_reset(rig, cause):
    address, event = rig.allocate(32), rig.mark()
    with pytest.raises(DeviceError):
        if cause == "overrun":
            rig.run("store", address + 256, 1)
        elif cause == "trap":
            rig.run("trap")
        else:
            simulator.fault()
            rig.finish()
    with pytest.raises(DeviceError):
        event.done()
    simulator.reset()
    assert event.done()


def test_memory_runs_out_and_is_counted(rig):
    rig.graph()  # the first one sets up what the device needs to signal
    before = simulator.live()
    simulator.limit_memory(1000)
    rig.allocate(100), rig.stream(), rig.event(), rig.graph(), rig.kernel("trap")
    grown = {kind: count - before[kind] for kind, count in simulator.live().items()}
    assert grown.pop("blas") == 0
    assert grown == dict.fromkeys(grown, 1) | {"bytes": 800, "modules": 1 + (rig.policy == "cuda")}
    assert rig.device.memory_info().free == 200
    with pytest.raises(OutOfMemory):
        rig.allocate(26)


def test_instant_work_is_counted_but_not_run(rig):
    out, graph, event = rig.words(), rig.graph(), rig.event()
    launch = rig.kernel("store", out, 1)
    graph.add_record(event, [graph.add_launch(launch, [])])
    graph.instantiate()
    simulator.instant(True)
    for _ in range(2000):
        rig.main.launch(launch)
    rig.launch(graph)
    assert event.done() and rig.mark().done() and out[0] == 0
    assert sum(n for call, n in simulator.calls().items() if "LaunchKernel" in call) == 2000
