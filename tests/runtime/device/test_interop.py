"""Other libraries' memory, and host values as people bring them."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import simulator
from support import add, bump, closed_gate, is_gpu, native, run, same, shift

from runtime import Array, copy, read, stream_task, write
from runtime.device import dlpack
from runtime.device.array import borrow
from runtime.limits import MAX_INLINE_COPY
from runtime.lowlevel import resources_of
from runtime.streams.pool import host_view
from scheduler import Graph


def identity(shape, dtype):
    g = Graph()
    g.output("y", g.input("x", shape, dtype))
    return g


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def unaligned(values):
    raw = np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1)
    return raw.reshape(values.shape)


@pytest.mark.parametrize("rows", [3, MAX_INLINE_COPY // 3])
async def test_host_values_in_any_form_give_one_result(runner, rows):
    want = (np.arange(rows * 5) % 97).reshape(rows, 5).astype("float32")
    plan = await identity(want.shape, "float32").compile(runner, instances=1)
    forms = [
        want.astype("float64"),
        want.astype(">f4"),
        np.asfortranarray(want.astype("uint8")),
        want[::-1].copy()[::-1],
        np.repeat(want, 2, axis=1)[:, ::2],
        read_only(want),
        unaligned(want),
    ]
    if rows == 3:
        forms += [want.tolist(), tuple(want), memoryview(want), np.ma.array(want)]
    for form in forms:
        same((await plan(x=form))["y"], want)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ([1.5, 2], TypeError, "lose their kind"),
        ([1, 300], ValueError, "cannot hold 300"),
        ([-1, 0], ValueError, "cannot hold -1"),
        ([1, 2**70], ValueError, "64 bits"),
        (["1", "2"], TypeError, "numbers"),
        ([[1], [2, 3]], ValueError, "rectangular"),
        (None, TypeError, "numbers"),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError, "masked"),
    ],
)
async def test_values_that_would_change_are_refused(runner, value, error, message):
    with pytest.raises(error, match=f"input 'x'.*{message}"):
        await identity(2, "uint8").run(runner, x=value)


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "complex128"])
async def test_types_that_kernels_do_not_compute_on_pass_through(runner, dtype):
    pytest.importorskip("ml_dtypes")
    x = await runner.array([1.5, -2, 3], dtype)
    shared = runner.from_dlpack(Foreign(x))
    result = await identity(3, dtype).run(runner, x=shared[::-1])
    same(result["y"], np.array([3, -2, 1.5]).astype(dtype))


async def test_large_transfers_use_bounded_pinned_memory(gpu):
    values = np.arange(20 << 20, dtype="int32")
    x = await gpu.array(values)
    same(await x.numpy(), values)
    assert gpu.stats.reserved_bytes - x.storage.owner.shelf.nbytes <= 32 << 20


class Foreign:
    """Another library's array, as far as DLPack can tell."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Described:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


class Producer:
    """Memory that our hazards know nothing of, written by work on a stream of its own."""

    def __init__(self, queue, array):
        self.queue, self.array = queue, array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        device = self.array.storage.resources.device
        with device:
            event = device.event(False)
            native(self.queue).record(event)
            device.foreign_stream(stream).wait(event)
            event.close()
        view = host_view(self.array.address, self.array.shape, self.array.dtype, self)
        return dlpack.write(view, self.__dlpack_device__(), max_version)


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
async def test_an_import_follows_its_producer_and_holds_its_memory(gpu, protocol):
    if protocol == "interface" and gpu.policy != "cuda":
        pytest.skip("the array interface is CUDA's")
    g, theirs = Graph(), await gpu.array(np.arange(4))
    g.add(shift.command(4, g.input("x", 4, "int64"), 10, y := g.zeros(4, "int64")))
    g.output("y", y)
    plan, side = await g.compile(gpu), gpu.queue()
    await run(gpu, bump.command(4, theirs))
    hidden = borrow(resources_of(gpu), theirs, theirs.address, theirs)
    async with closed_gate(gpu) as gate:
        await side.submit(gate.command())
        await side.submit(bump.command(4, hidden))
        if protocol == "dlpack":
            producer = Producer(side, hidden)
        else:
            producer = Described(hidden, stream=native(side).handle)
        pending, alive = await plan.submit(x=producer), weakref.ref(producer)
        del producer
        gc.collect()
        assert alive() and not pending.done
    same((await pending)["y"], np.arange(4) + 12)
    await gpu.barrier()
    gc.collect()
    assert not alive()


@pytest.mark.parametrize("stream", [None, 0, 1, 2, "handle", -1])
async def test_an_export_orders_the_consumers_stream(gpu, stream):
    device, x = resources_of(gpu).device, gpu.zeros(4, "int64")
    seen = await gpu.array(np.zeros(4, "int64"), memory="pinned")
    await run(gpu, bump.command(4, x))
    owner = gpu.queue()
    number = native(owner).handle if stream == "handle" else stream
    if stream in {"cuda": [0], "hip": [1, 2]}[gpu.policy]:
        with pytest.raises(ValueError, match="stream"):
            x.__dlpack__(stream=number)
        return
    async with closed_gate(gpu) as gate:
        queue = gpu.queue()
        await queue.submit(gate.command())
        await queue.submit(bump.command(4, x))
        address = dlpack.read(x, number).address
        with device:
            consumer = native(owner) if stream == -1 else device.foreign_stream(number)
            consumer.copy(address, seen.address, 32)
            consumer.record(copied := resources_of(gpu).engine.own(device.event(False)))
        if stream == -1:
            await resources_of(gpu).engine.offload(copied.wait).result()
    await resources_of(gpu).engine.offload(copied.wait).result()
    same(await seen.numpy(), np.full(4, 1 if stream == -1 else 2))


async def test_exported_memory_is_not_reused_and_outlives_the_runner(runner):
    x = await runner.array(np.arange(1000), memory="pinned")
    await runner.queue().submit(bump.command(1000, x))
    with simulator.may_block():
        view = np.from_dlpack(x[::2])
    del x
    await runner.array(np.zeros(1000, int), memory="pinned")
    await runner.aclose()
    same(view, np.arange(0, 1000, 2) + 1)


async def test_exported_memory_is_reused_only_after_the_default_stream(simulated):
    async def export_and_drop():
        x = Array(await resources_of(simulated).empty((1 << 16,), np.dtype("int64")))
        return dlpack.read(x, None).address

    for _ in range(20):
        await export_and_drop()
        await simulated.barrier()
    assert simulated.stats.allocations <= 3
    await simulated.trim()
    async with closed_gate(simulated) as gate:
        await (queue := simulated.queue()).submit(gate.command(held := simulated.zeros(1, "int64")))
        held.__dlpack__()  # so that the default stream waits for the gate
        assert len({await export_and_drop() for _ in range(5)}) == 5
    await queue


async def test_two_imports_of_one_memory_are_ordered_or_refused(runner):
    x = await runner.array(np.arange(8))
    await run(runner, bump.command(8, x))
    first, second = runner.from_dlpack(Foreign(x)), runner.from_dlpack(Foreign(x[4:]))
    with pytest.raises(ValueError, match="shares memory"):
        await run(runner, add.command(4, first[4:], first[4:], second))
    async with closed_gate(runner) as gate:
        queue, reader = runner.queue(), runner.queue()
        await queue.submit(gate.command())
        await queue.submit(bump.command(8, first))
        await reader.submit(bump.command(4, second))
        assert not reader.record().done
    same(await x.numpy(), np.arange(8) + np.repeat([2, 3], 4))


async def test_memory_that_cannot_be_shared_is_refused(runner):
    with pytest.raises(TypeError, match="DLPack"):
        runner.from_dlpack([1, 2])
    with pytest.raises(BufferError, match="numpy"):
        runner.zeros(1, "int8").__dlpack__(copy=True)
    if is_gpu(runner):
        with pytest.raises(ValueError, match=r"runner\.array"):
            runner.from_dlpack(np.zeros(2))
    else:
        with pytest.raises(ValueError, match="read-only"):
            bump.command(2, runner.from_dlpack(read_only(np.zeros(2))))


async def test_a_reversed_view_is_not_exported(runner):
    array = await runner.array([[1, 2, 3]])
    with pytest.raises(BufferError, match="reversed"):
        array[:, ::-1].__dlpack__()
    assert array[::-1].__dlpack__()  # an axis of length 1 has no direction


async def test_an_unknown_major_version_of_dlpack_is_refused(runner):
    class FromTheFuture:
        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, **options):
            capsule = np.zeros(2).__dlpack__(max_version=(1, 0))
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
                ("PyCapsule_GetPointer", ctypes.pythonapi)
            )
            ctypes.c_uint32.from_address(pointer(capsule, b"dltensor_versioned")).value = 2
            return capsule

    with pytest.raises(BufferError, match=r"DLPack 2\."):
        await runner.array(FromTheFuture())


async def test_a_producer_exports_while_our_device_is_current(gpu):
    device, array, statuses = resources_of(gpu).device, await gpu.array([1, 2]), []

    class Producer:
        __dlpack_device__ = array.__dlpack_device__

        def __dlpack__(self, **options):
            statuses.append(device.driver.memory_info()[0])  # on CUDA it fails with no context
            return array.__dlpack__(**options)

    same(await gpu.from_dlpack(Producer()).numpy(), np.array([1, 2]))
    assert statuses == [0]


async def test_host_tensors_of_pytorch_are_inputs_anywhere(runner):
    torch = pytest.importorskip("torch")
    for dtype in ("float32", "bfloat16"):
        tensor = torch.arange(6, dtype=getattr(torch, dtype)).reshape(2, 3).T
        result = await identity((3, 2), "float32").run(runner, x=tensor)
        same(result["y"], np.arange(6, dtype="float32").reshape(2, 3).T)


async def test_pytorch_shares_memory_both_ways(real):
    torch = pytest.importorskip("torch")
    device = "cuda" if is_gpu(real) else "cpu"
    if is_gpu(real) and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    tensor = torch.arange(12, device=device).reshape(3, 4)
    column = real.from_dlpack(tensor[:, 1])
    await real.queue().submit(bump.command(3, column))
    back = torch.from_dlpack(column)
    assert back.data_ptr() == tensor[:, 1].data_ptr() and back.tolist() == [2, 6, 10]
    for dtype in (torch.bfloat16, torch.complex64, torch.bool):
        source, target = (
            torch.ones(3, dtype=dtype, device=device),
            torch.zeros(3, dtype=dtype, device=device),
        )
        await run(real, copy(real.from_dlpack(source), shared := real.from_dlpack(target)))
        assert torch.equal(torch.from_dlpack(shared), source)


async def test_cupy_shares_memory_and_streams(gpu, real):
    cupy = pytest.importorskip("cupy")

    def double(stream, x, y):
        with cupy.cuda.Stream.from_external(stream):
            cupy.multiply(cupy.from_dlpack(x), 2, out=cupy.asarray(y))

    g = Graph()
    x, y = g.input("x", 4, "int64"), g.zeros(4, "int64")
    g.add(stream_task(double, read(x), write(y), capture=True))
    g.output("y", y, on="device")
    result = await g.run(gpu, x=cupy.arange(4))
    assert (
        cupy.from_dlpack(result["y"]).tolist() == cupy.asarray(result["y"]).tolist() == [0, 2, 4, 6]
    )


async def test_a_triton_kernel_runs_on_our_stream(gpu, real):
    torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
    global tl  # Triton looks names up among a kernel's globals
    tl = triton.language

    @triton.jit
    def triple(x):
        places = tl.arange(0, 64)
        tl.store(x + places, 3 * tl.load(x + places))

    def launch(stream, x):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
            triple[(1,)](torch.from_dlpack(x))

    x = await gpu.array(np.arange(64))
    await run(gpu, bump.command(64, x), stream_task(launch, x), bump.command(64, x))
    same(await x.numpy(), 3 * np.arange(64) + 4)


async def test_jax_shares_memory_both_ways(real):
    jax = pytest.importorskip("jax")
    place = jax.devices("gpu" if is_gpu(real) else "cpu")[0]
    g = Graph()
    g.add(shift.command(4, g.input("x", 4, "int32"), 1, y := g.zeros(4, "int32")))
    g.output("y", y, on="device")
    result = await g.run(real, x=jax.device_put(np.arange(4, dtype="int32"), place))
    assert jax.numpy.from_dlpack(result["y"]).tolist() == [1, 2, 3, 4]
