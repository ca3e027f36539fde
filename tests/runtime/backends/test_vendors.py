"""The CUDA and HIP back ends behind their interface, on a real GPU or a simulated one."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from uuid import UUID

import numpy as np
import pytest
import simulator
from simulator.rig import Rig, native, until, vendor

from runtime.backends.gpu import cuda, hip
from runtime.backends.interface import PointerAttribute
from runtime.errors import DeviceError, KernelError, OutOfMemory

# Devices


def test_devices_describe_themselves(gpu_policy):
    devices = vendor(gpu_policy).devices()
    assert [device.id for device in devices] == list(range(len(devices)))
    assert len({UUID(device.uuid) for device in devices}) == len(devices) > 0
    for device in devices:
        assert device.policy == gpu_policy
        assert device.name.isprintable()
        assert device.architecture.startswith("sm_" if gpu_policy == "cuda" else "gfx")
        assert device.architecture.replace("_", "").isalnum()
        assert device.warp_size in (32, 64)
        assert min(device.shared_memory, device.constant_memory) >= 48 << 10
        assert [len(part) for part in device.pci_address.split(":")] == [4, 2, 4]


def test_a_bad_device_number_says_how_many_there_are(gpu_policy):
    count = len(vendor(gpu_policy).devices())
    for index in (-1, count):
        with pytest.raises(ValueError, match=f"no {gpu_policy} device {index}: .* has {count}"):
            vendor(gpu_policy).open_device(index)


def test_entries_nest_and_leave_the_callers_device_as_it_was(simulated_vendor):
    current = native(simulated_vendor).current
    outside = current()
    with Rig(simulated_vendor, 1) as second:
        inside = current()
        with Rig(simulated_vendor, 0) as first:
            assert current() != inside
            with second.device:
                assert current() == inside
            first.finish()
        assert current() == inside
        second.finish()
    assert current() == outside != inside


def test_a_fresh_thread_can_use_a_device(rig):
    out = rig.words()

    def work():
        with rig.device:
            rig.run("store", out, 7)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert out[0] == 7


def test_streams_take_their_priority(rig):
    priorities = rig.device.priorities
    assert priorities[0] < 0 in priorities
    assert native(rig.policy).priority(rig.stream(priorities[0]).handle) == priorities[0]


def test_foreign_streams_are_numbered_as_in_dlpack(rig):
    good, bad = ([None, 1, 2], [0]) if rig.policy == "cuda" else ([None, 0], [1, 2])
    out = rig.words()
    for value, number in enumerate([*good, rig.main.handle], 1):
        stream = rig.device.foreign_stream(number)
        stream.launch(rig.kernel("store", out, value))
        rig.finish(stream)
        stream.close()
        assert out[0] == value
    for number in [*bad, -2, 1 << 64]:
        with pytest.raises(ValueError, match="is not a stream"):
            rig.device.foreign_stream(number)


def test_ranges_end_in_any_order_and_profiling_switches(rig, monkeypatch):
    log = []

    def start(name, color=None):
        log.append((name, color))
        return len(log)

    def stop(token):
        log.append(getattr(token, "value", token))

    nvtx = SimpleNamespace(start_range=start, end_range=stop)
    roctx = SimpleNamespace(roctxRangeStartA=start, roctxRangeStop=stop)
    rig.device.end_range(rig.device.start_range("unobserved", 0x123456))
    monkeypatch.setattr(cuda, "_nvtx", lambda: nvtx)
    monkeypatch.setattr(hip, "_roctx", lambda: roctx)
    rig.device.set_profiling(True)
    tokens = [rig.device.start_range("a", 0x00FF00), rig.device.start_range("b", None)]
    for token in tokens:
        rig.device.end_range(token)
    rig.device.set_profiling(False)
    opened = (
        [("a", 0xFF00FF00), ("b", None)] if rig.policy == "cuda" else [(b"a", None), (b"b", None)]
    )
    assert log == [*opened, 1, 2]


# Launches


def test_narrow_arguments_are_the_low_bytes_of_their_words(rig):
    out, values = rig.words(5), [-3, -300, -70_000, 1.5, -2.25]
    words = [struct.pack(f"<{c}", v).ljust(8, b"\0") for c, v in zip("bhifd", values, strict=True)]
    rig.run("widen", out, *words)
    assert out.view(np.float64).tolist() == values


def test_an_argument_that_its_parameter_would_cut_short_is_refused(rig):
    out, two = rig.words(5), struct.pack("<d", 2)
    rig.run("widen", out, -128, -1, 2**31 - 1, 0, two)
    assert out.view(np.float64).tolist() == [-128, -1, 2**31 - 1, 0, 2]
    for place, arguments in {2: (-129, 0, 0, 0), 4: (0, 0, 2**32, 0), 5: (0, 0, 0, two)}.items():
        with pytest.raises(KernelError, match=f"parameter {place} of kernel widen.*np.float32"):
            rig.run("widen", out, *arguments, two)


def test_every_dimension_of_grid_and_block_arrives(rig):
    out = rig.words(2 * 3 * 4 * 5 * 6 * 7)
    geometry = {"grid": (2, 3, 4), "block": (5, 6, 7)}
    rig.run("locate", out, **geometry)
    assert (out == np.arange(out.size)).all()
    out[:] = 0
    graph = rig.graph()
    graph.add_launch(rig.kernel("locate", out, **geometry), [])
    graph.instantiate()
    rig.replay(graph)
    assert (out == np.arange(out.size)).all()


def test_queued_launches_keep_their_own_words(rig):
    out = rig.words(100)
    launches = [rig.kernel("store", out[i:], i) for i in range(100)]
    gate, _, opening = rig.gate()
    with opening:
        for launch in [gate, *launches]:
            rig.main.launch(launch)
    rig.finish()
    assert out.tolist() == list(range(100))


def test_dynamic_shared_memory_goes_past_48_kib(rig):
    out = rig.words(7000)
    rig.run("reverse", out, out.size, block=(128, 1, 1), shared=out.nbytes)
    assert (out == np.arange(out.size)[::-1]).all()


@pytest.mark.parametrize(
    ("extra", "geometry", "message"),
    [
        ((), {}, "takes 2 arguments, but was given 1"),
        ((1,) * 600, {}, "takes 2 arguments, but was given 601"),
        ((1,), {"block": (2048, 1, 1)}, r"store .* block \(2048, 1, 1\)"),
        ((1,), {"block": (128, 1, 1)}, r"block \(128, 1, 1\)"),
        ((1,), {"grid": (1 << 32, 1, 1)}, r"grid \(4294967296, 1, 1\)"),
        ((1,), {"shared": 1 << 20}, "1048576 bytes of dynamic shared memory"),
    ],
)
def test_a_refused_launch_leaves_the_device_healthy(rig, extra, geometry, message):
    out, graph = rig.words(), rig.graph()
    bad = rig.kernel("store", out, *extra, **geometry)
    node = graph.add_launch(rig.kernel("store", out, 5), [])
    with pytest.raises(KernelError, match=message):
        rig.main.launch(bad)
    with pytest.raises(KernelError, match=message):
        (other := rig.graph()).add_launch(bad, [])
        other.instantiate()
    graph.instantiate()
    with pytest.raises(KernelError, match=message):
        rig.update(graph, node, bad)
        rig.launch(graph)
    rig.replay(graph)
    assert (out[0], rig.device.fault) == (5, None)


@pytest.mark.parametrize(
    ("entry", "message"),
    [("absent", 'extern "C"'), ("mangled", 'extern "C"'), ("wide", "parameter 2 .* 16 bytes")],
)
def test_a_kernel_that_cannot_be_called_is_refused_at_load(rig, entry, message):
    with pytest.raises(KernelError, match=message):
        rig.kernel(entry)


def test_a_damaged_binary_is_refused(rig):
    with pytest.raises(KernelError, match="loading kernel store"):
        rig.device.load(bytes(256), "store")
    assert rig.device.fault is None


def test_a_wait_orders_one_stream_after_another_and_timers_time_it(rig):
    out, other = rig.words(), rig.stream()
    gate, words, opening = rig.gate(41)
    follow = rig.kernel("add", out, words[2:], 1)
    with opening:
        start = rig.mark(timer=True)
        rig.main.launch(gate)
        other.wait(rig.mark())
        other.launch(follow)
        end = rig.mark(other, timer=True)
        until(lambda: words[1])
        assert not end.done()
    end.wait()
    assert end.done()
    assert out[0] == 42
    assert end.elapsed_ns(start) > 0


def test_a_signal_is_seen_only_after_the_work_before_it(rig):
    out, graph = rig.words(2), rig.graph()
    graph.add_launch(rig.kernel("store", out[1:], 8), [])
    graph.instantiate()
    first, (gate, words, opening) = rig.kernel("store", out, 7), rig.gate()
    rig.main.launch(first)
    rig.main.signal(3)
    with opening:
        rig.main.launch(gate)
        graph.prepare_replay(rig.main)(1 << 40)
        until(lambda: words[1])
        assert (rig.main.progress[0], *out) == (3, 7, 0)
    until(lambda: rig.main.progress[0] == 1 << 40)
    assert out[1] == 8


# Memory


def test_copies_and_zeroing_reach_every_kind_of_memory(rig):
    source, result, managed = rig.words(64), rig.words(64), rig.words(64, "managed")
    device = rig.allocate(64)
    source[:] = np.arange(1, 65)
    rig.main.copy(source.ctypes.data, device, 512)
    rig.main.zero(device + 8, 16)
    rig.main.zero(device, 0)
    rig.main.copy(device, managed.ctypes.data, 512)
    rig.main.copy(managed.ctypes.data, result.ctypes.data, 512)
    rig.finish()
    assert result.tolist() == [1, 0, 0, *range(4, 65)]


def test_pointers_are_told_apart(rig):
    attribute, ordinary = rig.device.pointer_attribute, np.zeros(4)
    device, pinned, managed = (
        rig.allocate(4, kind) + 8 for kind in ("device", "pinned", "managed")
    )
    assert {device % 256, pinned % 256, managed % 256} == {8}
    assert attribute(device) == PointerAttribute("device", 0, None, device)
    assert attribute(pinned) == PointerAttribute("pinned", 0, pinned, pinned)
    assert attribute(managed) == PointerAttribute("managed", 0, managed, managed)
    address = ordinary.ctypes.data
    assert attribute(address) == PointerAttribute("unregistered", None, address, None)


def test_advice_and_prefetches_keep_managed_values(rig):
    managed = rig.words(1024, "managed")
    address = managed.ctypes.data
    places = [f"{a}_{b}" for a in ("preferred_location", "accessed_by") for b in ("device", "host")]
    for advice in ["mostly_read", *places]:
        for on in (True, False):
            rig.device.advise(address, managed.nbytes, advice, on)
            rig.main.prefetch(address, managed.nbytes, to_host=on)
            rig.run("add", managed, managed, 1)
    assert managed[0] == 10


def test_a_request_for_more_than_the_device_has_never_reaches_the_driver(rig, monkeypatch):
    free, total = rig.device.memory_info()
    assert 0 < free <= total
    monkeypatch.setitem(rig.device.driver.allocate, "device", pytest.fail)
    with pytest.raises(OutOfMemory, match=f"{total + 1:,} bytes of device memory.*has {total:,}"):
        rig.device.allocate(total + 1, "device")


def test_running_out_of_memory_is_no_fault(simulated_vendor, rig):
    simulator.limit_memory(1000)
    with pytest.raises(OutOfMemory, match="2,000 bytes of device memory"):
        rig.device.allocate(2000, "device")
    rig.run("store", rig.allocate(), 1)
    assert rig.device.fault is None


def test_memory_outlives_its_device(gpu_policy):
    device = vendor(gpu_policy).open_device(0)
    with device:
        address = device.allocate(8, "pinned")
        device.close()
    ctypes.c_int64.from_address(address).value = 1
    with device:
        assert device.pointer_attribute(address).memory == "pinned"
        device.free(address, "pinned")
        assert device.pointer_attribute(address).memory == "unregistered"


# Faults


def test_a_fault_is_sticky_and_closing_still_returns(simulated_vendor):
    with Rig(simulated_vendor, 1) as other, Rig(simulated_vendor) as rig:
        good, graph = rig.kernel("store", rig.allocate(), 1), rig.graph()
        graph.instantiate()
        with pytest.raises(DeviceError, match=r"(?i)device 0 has faulted.*illegal_?address"):
            rig.run("store", 8, 1)
        for action in (
            lambda: rig.main.launch(good),
            lambda: rig.launch(graph),
            rig.allocate,
            rig.event,
        ):
            with pytest.raises(DeviceError) as caught:
                action()
            assert str(caught.value) == str(rig.device.fault)
        with pytest.raises(DeviceError, match="faulted"):
            vendor(simulated_vendor).open_device(0)
        with other.device:
            other.finish()
