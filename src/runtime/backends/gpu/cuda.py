"""NVIDIA GPUs, through cuda-python. Importing this module needs neither it nor a driver."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.resources import files
from typing import Any, ClassVar
from uuid import UUID

from runtime.backends.cache import compiled
from runtime.backends.gpu.cuda_blas import Cublas
from runtime.backends.gpu.cuda_graph import CudaGraph, CudaGraphs
from runtime.backends.gpu.device import WORD_BLOCK_BYTES, GpuDevice, select_device
from runtime.backends.gpu.driver import (
    FORK_ADVICE,
    INVALID_VALUE,
    NO_DEVICE,
    Driver,
    describe,
    expect,
    import_extra,
    is_present,
    note_initialised,
    unusable,
)
from runtime.backends.gpu.rtc import OLDEST_GPU, Nvrtc, check_architecture
from runtime.backends.interface import (
    Compiler,
    Device,
    DeviceInfo,
    Dim3,
    Function,
    PointerAttribute,
    gpu_target,
)
from runtime.errors import DeviceError

LIBRARY = "libcuda.so.1"
NOT_INITIALIZED = 3
STUB_LIBRARY = 34
OLDEST_CUDA = 13000
COMMON_ARCHITECTURE = "sm_80"  # to try the compiler on, where there is no GPU
DRIVER_ADVICE = "install NVIDIA's driver, release 580 (CUDA 13.0) or later"


def present() -> bool:
    return is_present("cuda", _probe)


def devices() -> list[DeviceInfo]:
    cu = _bindings()
    return [_describe(cu, index) for index in range(expect("counting", cu.cuDeviceGetCount()))]


def open_device(index: int) -> Device:
    info = select_device(devices(), index, "cuda")
    check_architecture(info.architecture)
    return CudaDevice(info)


def compiler(architecture: str) -> Compiler:
    return Nvrtc(architecture)


def _probe() -> bool:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        return False
    return library.cuInit(0) not in (NO_DEVICE, STUB_LIBRARY)


def _bindings() -> Any:
    """The driver's bindings, initialised."""
    cu = import_extra("cuda.bindings.driver", "cuda-python", "cuda")
    if cu.CUDA_VERSION < OLDEST_CUDA:
        raise unusable(f"cuda-python {_release(cu.CUDA_VERSION)}", "it predates CUDA 13", "cuda")
    if not present():
        raise DeviceError(
            "no NVIDIA GPU is visible: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
            f"or {DRIVER_ADVICE}"
        )
    note_initialised("cuda")
    version = ctypes.c_int()
    # The bindings cannot load the oldest drivers at all, so ask the library directly.
    ctypes.CDLL(LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    if version.value < OLDEST_CUDA:
        found = _release(version.value)
        raise DeviceError(
            f"the driver supports only CUDA {found}: {DRIVER_ADVICE}, on {OLDEST_GPU}"
        )
    (status,) = cu.cuInit(0)
    if status:
        advice = FORK_ADVICE if status == NOT_INITIALIZED else "check that `nvidia-smi` works"
        raise DeviceError(f"the NVIDIA driver does not start ({describe(status)}): {advice}")
    return cu


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _attribute(cu: Any, index: int, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    device = expect("finding a device", cu.cuDeviceGet(index))
    return int(expect("describing a device", cu.cuDeviceGetAttribute(attribute, device)))


def _describe(cu: Any, index: int) -> DeviceInfo:
    def read(name: str) -> int:
        return _attribute(cu, index, name)

    device = expect("finding a device", cu.cuDeviceGet(index))
    name = expect("naming a device", cu.cuDeviceGetName(256, device))
    uuid = expect("naming a device", cu.cuDeviceGetUuid(device))
    return DeviceInfo(
        policy="cuda",
        id=index,
        name=name.partition(b"\0")[0].decode(),
        uuid=str(UUID(bytes=uuid.bytes)),
        architecture=f"sm_{read('COMPUTE_CAPABILITY_MAJOR')}{read('COMPUTE_CAPABILITY_MINOR')}",
        processors=read("MULTIPROCESSOR_COUNT"),
        warp_size=read("WARP_SIZE"),
        shared_memory=read("MAX_SHARED_MEMORY_PER_BLOCK"),
        constant_memory=read("TOTAL_CONSTANT_MEMORY"),
        pci_address=(
            f"{read('PCI_DOMAIN_ID'):04x}:{read('PCI_BUS_ID'):02x}:{read('PCI_DEVICE_ID'):02x}.0"
        ),
    )


@cache
def _context(cu: Any, index: int) -> Any:
    """The primary context, which other libraries share.

    It is never released: that would free memory which exported arrays may still use.
    """
    device = expect("finding a device", cu.cuDeviceGet(index))
    return expect(f"opening cuda device {index}", cu.cuDevicePrimaryCtxRetain(device))


@cache
def _driver(cu: Any) -> Driver:
    def location(device: int | None) -> Any:
        kinds, place = cu.CUmemLocationType, cu.CUmemLocation()
        on_host = device is None
        place.type = (
            kinds.CU_MEM_LOCATION_TYPE_HOST if on_host else kinds.CU_MEM_LOCATION_TYPE_DEVICE
        )
        place.id = device or 0
        return place

    def kernel_parameters(function: Any, grid: Dim3, block: Dim3, shared: int, table: int) -> Any:
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.sharedMemBytes, node.kernelParams = function, shared, table
        node.gridDimX, node.gridDimY, node.gridDimZ = grid
        node.blockDimX, node.blockDimY, node.blockDimZ = block
        return node

    def nodes(graph: Any) -> Any:
        status, _, total = cu.cuGraphGetNodes(graph, 0)
        return cu.cuGraphGetNodes(graph, total)[:2] if total else (status, [])

    pinned = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
    attached = int(cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)
    untimed = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    thread_local = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    return Driver(
        create_stream=cu.cuStreamCreateWithPriority,
        destroy_stream=cu.cuStreamDestroy,
        wrap_stream=cu.CUstream,
        wrap_graph=cu.CUgraph,
        priority_range=cu.cuCtxGetStreamPriorityRange,
        launch=cu.cuLaunchKernel,
        wrap_table=int,
        no_extra=0,
        copy=cu.cuMemcpyAsync,
        set_bytes=cu.cuMemsetD8Async,
        prefetch=lambda address, nbytes, device, stream: cu.cuMemPrefetchAsync(
            address, nbytes, location(device), 0, stream
        ),
        write_word=cu.cuStreamWriteValue64,
        record=cu.cuEventRecord,
        wait=cu.cuStreamWaitEvent,
        create_event=lambda timer: cu.cuEventCreate(0 if timer else untimed),
        destroy_event=cu.cuEventDestroy,
        query=cu.cuEventQuery,
        query_stream=cu.cuStreamQuery,
        synchronize=cu.cuEventSynchronize,
        elapsed=cu.cuEventElapsedTime,
        load_module=cu.cuModuleLoadData,
        unload_module=cu.cuModuleUnload,
        get_function=cu.cuModuleGetFunction,
        allocate={
            "device": cu.cuMemAlloc,
            "pinned": lambda nbytes: cu.cuMemHostAlloc(nbytes, pinned),
            "managed": lambda nbytes: cu.cuMemAllocManaged(nbytes, attached),
        },
        free={"device": cu.cuMemFree, "pinned": cu.cuMemFreeHost, "managed": cu.cuMemFree},
        memory_info=cu.cuMemGetInfo,
        advise=lambda address, nbytes, advice, device: cu.cuMemAdvise(
            address, nbytes, cu.CUmem_advise(advice), location(device)
        ),
        create_graph=cu.cuGraphCreate,
        destroy_graph=cu.cuGraphDestroy,
        dependencies=list,
        kernel_parameters=kernel_parameters,
        add_kernel=cu.cuGraphAddKernelNode,
        add_empty=cu.cuGraphAddEmptyNode,
        add_record=cu.cuGraphAddEventRecordNode,
        add_child=cu.cuGraphAddChildGraphNode,
        exchange_capture_mode=ctypes.CDLL(LIBRARY).cuThreadExchangeStreamCaptureMode,
        begin_capture=lambda stream: cu.cuStreamBeginCapture(stream, thread_local),
        end_capture=cu.cuStreamEndCapture,
        nodes=nodes,
        node_type=cu.cuGraphNodeGetType,
        child_graph=cu.cuGraphChildGraphNodeGetGraph,
        instantiate=cu.cuGraphInstantiate,
        update_kernel=cu.cuGraphExecKernelNodeSetParams,
        launch_graph=cu.cuGraphLaunch,
        destroy_executable=cu.cuGraphExecDestroy,
    )


class CudaDevice(GpuDevice):
    default_stream_numbers: ClassVar = {None: 1, 1: 1, 2: 2}
    compiler_for = staticmethod(compiler)

    def __init__(self, info: DeviceInfo) -> None:
        self.cu = cu = _bindings()
        self.context = _context(cu, info.id)
        self.dlpack_types = {"device": 2, "pinned": 3, "managed": 13}
        hopper_or_later = _attribute(cu, info.id, "COMPUTE_CAPABILITY_MAJOR") >= 9
        self.migrates = bool(_attribute(cu, info.id, "CONCURRENT_MANAGED_ACCESS"))
        self._max_shared = _attribute(cu, info.id, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        _nvtx()  # The import is too slow for the event loop, where ranges start.
        common = gpu_target(info.processors)
        target = replace(common, graph_loops=True, early_launch=hopper_or_later, streams=8)
        # The bindings release the GIL in every call, and beside a busy thread getting it back takes
        # milliseconds. These two only touch the calling thread's state, so they can keep it.
        library, context = ctypes.PyDLL(LIBRARY), ctypes.c_void_p(int(self.context))
        push, pop = library.cuCtxPushCurrent_v2, library.cuCtxPopCurrent_v2
        switches = partial(push, context), partial(pop, ctypes.byref(ctypes.c_void_p()))
        super().__init__(_driver(cu), switches, info, target)
        self._graphs = CudaGraphs(cu, self.context)
        source = files(__package__).joinpath("signal.cu").read_text("utf-8")
        self._signal_binary = compiled(self.compiler, source)

    def load(self, binary: bytes, entry: str) -> Function:
        # Loading stalls the device, which the caller has allowed for now, but not at opening.
        self._graphs.signal = self._graphs.signal or super().load(self._signal_binary, "signal_end")
        return super().load(binary, entry)

    def open_blas(self) -> Cublas:
        return Cublas(self)

    def graph(self) -> CudaGraph:
        if not self._graphs.spare_counters:
            start = self.allocate_words("device")
            self._graphs.spare_counters += range(start, start + WORD_BLOCK_BYTES, 8)
        return CudaGraph(self, self._graphs)

    def configure(self, function: Any, binary: bytes, entry: str) -> list[int]:
        cu, action = self.cu, f"loading kernel {entry}"
        # A launch may use more than 48 KiB of shared memory only if the function has opted in.
        names = cu.CUfunction_attribute
        static = names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        dynamic = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        limit = self._max_shared - self.call(action, cu.cuFuncGetAttribute, static, function)
        self.call(action, cu.cuFuncSetAttribute, function, dynamic, limit)
        sizes: list[int] = []
        while True:
            status, _, size = cu.cuFuncGetParamInfo(function, len(sizes))
            if status == INVALID_VALUE:
                return sizes
            if status:
                raise self.error(action, status)
            sizes.append(size)

    def copy_ends(self, node: Any) -> list[int]:
        copy = self.call("reading a captured copy", self.cu.cuGraphMemcpyNodeGetParams, node)
        kinds = self.cu.CUmemorytype
        return [
            int(host if kind == kinds.CU_MEMORYTYPE_HOST else device)
            for kind, host, device in (
                (copy.srcMemoryType, copy.srcHost, copy.srcDevice),
                (copy.dstMemoryType, copy.dstHost, copy.dstDevice),
            )
            if kind != kinds.CU_MEMORYTYPE_ARRAY
        ]

    def pointer_attribute(self, address: int) -> PointerAttribute:
        cu = self.cu
        names = "MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL", "HOST_POINTER", "DEVICE_POINTER"
        asked = [getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]
        # Before 13.5 the bindings give 0 for every ordinal, so call the library directly.
        answers = [ctypes.c_uint64() for _ in asked]
        arguments = (
            (ctypes.c_int * 5)(*asked),
            (ctypes.c_void_p * 5)(*map(ctypes.addressof, answers)),
        )
        ask = ctypes.CDLL(LIBRARY).cuPointerGetAttributes
        self.call("describing a pointer", lambda: (ask(5, *arguments, ctypes.c_uint64(address)),))
        kind, managed, device, on_host, on_device = (answer.value for answer in answers)
        if managed:
            return PointerAttribute("managed", device, address, address)
        if kind == cu.CUmemorytype.CU_MEMORYTYPE_HOST:
            return PointerAttribute("pinned", device, on_host, on_device or None)
        if kind == cu.CUmemorytype.CU_MEMORYTYPE_DEVICE:
            return PointerAttribute("device", device, None, address)
        return PointerAttribute("unregistered", None, address, None)

    def start_range(self, name: str, color: int | None) -> object:
        opaque = None if color is None else 0xFF000000 | color
        return _nvtx() and _nvtx().start_range(name, opaque)

    def end_range(self, token: object) -> None:
        if token is not None:
            _nvtx().end_range(token)

    def set_profiling(self, on: bool) -> None:
        self.call(
            "switching the profiler", self.cu.cuProfilerStart if on else self.cu.cuProfilerStop
        )


@cache
def _nvtx() -> Any:
    try:
        return import_module("nvtx")
    except ImportError:
        return None
