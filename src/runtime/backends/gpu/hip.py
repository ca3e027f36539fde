"""AMD GPUs, through hip-python. Importing this module needs neither it nor ROCm."""

from __future__ import annotations

import ctypes
import threading
import time
from array import array
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any, ClassVar
from uuid import UUID

from runtime.backends.gpu import rocm
from runtime.backends.gpu.code_object import parameter_sizes
from runtime.backends.gpu.device import GpuDevice, select_device
from runtime.backends.gpu.driver import (
    INVALID_VALUE,
    NO_DEVICE,
    NOT_READY,
    Driver,
    expect,
    is_present,
    note_initialised,
)
from runtime.backends.gpu.hip_blas import Hipblas
from runtime.backends.gpu.hip_graph import HipGraph
from runtime.backends.gpu.rocm import ROCM_ADVICE
from runtime.backends.gpu.rtc import Hiprtc
from runtime.backends.interface import (
    Compiler,
    Device,
    DeviceInfo,
    Dim3,
    PointerAttribute,
    gpu_target,
)
from runtime.errors import DeviceError, KernelError

OLDEST_RUNTIME = 60_300_000
COMMON_ARCHITECTURE = "gfx90a"  # to try the compiler on, where there is no GPU
LAUNCH_FAILURE = 719
MAX_POLL_SECONDS = 1e-3


def present() -> bool:
    return is_present("hip", _probe)


def devices() -> list[DeviceInfo]:
    hip = _bindings()
    return [_describe(hip, index) for index in range(expect("counting", hip.hipGetDeviceCount()))]


def open_device(index: int) -> Device:
    return HipDevice(select_device(devices(), index, "hip"))


def compiler(architecture: str) -> Compiler:
    return Hiprtc(architecture)


def _probe() -> bool:
    library, count = rocm.library(rocm.RUNTIME), ctypes.c_int()
    if library is None:
        return False
    status = library.hipGetDeviceCount(ctypes.byref(count))
    return bool(status != NO_DEVICE if status else count.value)


def _bindings() -> Any:
    """The runtime's bindings, initialised."""
    hip = rocm.bindings("hip", rocm.RUNTIME)
    if not present():
        raise DeviceError(
            f"no AMD GPU is visible: check `rocminfo` and HIP_VISIBLE_DEVICES, or {ROCM_ADVICE}"
        )
    note_initialised("hip")
    expect("starting HIP (check that `rocminfo` works)", hip.hipInit(0))
    version = expect("starting HIP", hip.hipRuntimeGetVersion())
    if version < OLDEST_RUNTIME:
        found = f"{version // 10_000_000}.{version // 100_000 % 100}"
        raise DeviceError(f"HIP {found} is too old: {ROCM_ADVICE}")
    return hip


def _describe(hip: Any, index: int) -> DeviceInfo:
    device = expect("describing a device", hip.hipGetDeviceProperties(index))
    return DeviceInfo(
        policy="hip",
        id=index,
        name=device.name,
        uuid=str(UUID(bytes=device.uuid.bytes)),
        # Code built without the features after the colon runs whichever way they are set.
        architecture=device.gcnArchName.partition(":")[0],
        processors=device.multiProcessorCount,
        warp_size=device.warpSize,
        shared_memory=device.sharedMemPerBlock,
        constant_memory=device.totalConstMem,
        pci_address=f"{device.pciDomainID:04x}:{device.pciBusID:02x}:{device.pciDeviceID:02x}.0",
    )


@cache
def _driver(hip: Any) -> Driver:
    def place(device: int | None) -> Any:
        return hip.hipCpuDeviceId if device is None else device

    def synchronize(event: Any) -> Any:
        # hipEventSynchronize holds the event's lock, and so would stall the event loop's queries.
        pause = 1e-5
        while (result := hip.hipEventQuery(event))[0] == NOT_READY:
            time.sleep(pause)
            pause = min(2 * pause, MAX_POLL_SECONDS)
        return result

    def kernel_parameters(function: Any, grid: Dim3, block: Dim3, shared: int, table: int) -> Any:
        node = hip.hipKernelNodeParams()
        node.func, node.sharedMemBytes, node.kernelParams = function, shared, table
        node.gridDim.x, node.gridDim.y, node.gridDim.z = grid
        node.blockDim.x, node.blockDim.y, node.blockDim.z = block
        return node

    # Without these two flags the host may see an event before what kernels wrote ahead of it.
    pinned = hip.hipHostMallocPortable | hip.hipHostMallocMapped | hip.hipHostMallocCoherent
    released = hip.hipEventReleaseToSystem & 0xFFFFFFFF  # The bindings give it as a signed int.
    inferred = hip.hipMemcpyKind.hipMemcpyDefault
    thread_local = hip.hipStreamCaptureMode.hipStreamCaptureModeThreadLocal
    runtime = ctypes.CDLL(rocm.library_path(rocm.RUNTIME))
    return Driver(
        create_stream=hip.hipStreamCreateWithPriority,
        destroy_stream=hip.hipStreamDestroy,
        wrap_stream=hip.ihipStream_t.fromObj,
        wrap_graph=hip.ihipGraph.fromObj,
        priority_range=hip.hipDeviceGetStreamPriorityRange,
        launch=hip.hipModuleLaunchKernel,
        wrap_table=import_module("rocm.bindings.util.types").ListOfPointer.fromObj,
        no_extra=None,
        copy=lambda destination, source, nbytes, stream: hip.hipMemcpyAsync(
            destination, source, nbytes, inferred, stream
        ),
        set_bytes=hip.hipMemsetAsync,
        prefetch=lambda address, nbytes, device, stream: hip.hipMemPrefetchAsync(
            address, nbytes, place(device), stream
        ),
        write_word=hip.hipStreamWriteValue64,
        record=hip.hipEventRecord,
        wait=hip.hipStreamWaitEvent,
        create_event=lambda timer: hip.hipEventCreateWithFlags(
            released if timer else released | hip.hipEventDisableTiming
        ),
        destroy_event=hip.hipEventDestroy,
        query=hip.hipEventQuery,
        query_stream=hip.hipStreamQuery,
        synchronize=synchronize,
        elapsed=hip.hipEventElapsedTime,
        load_module=hip.hipModuleLoadData,
        unload_module=hip.hipModuleUnload,
        get_function=hip.hipModuleGetFunction,
        allocate={
            "device": hip.hipMalloc,
            "pinned": lambda nbytes: hip.hipHostMalloc(nbytes, pinned),
            "managed": lambda nbytes: hip.hipMallocManaged(nbytes, hip.hipMemAttachGlobal),
        },
        free={"device": hip.hipFree, "pinned": hip.hipHostFree, "managed": hip.hipFree},
        memory_info=hip.hipMemGetInfo,
        advise=lambda address, nbytes, advice, device: hip.hipMemAdvise(
            address, nbytes, hip.hipMemoryAdvise(advice), place(device)
        ),
        create_graph=hip.hipGraphCreate,
        destroy_graph=hip.hipGraphDestroy,
        dependencies=lambda nodes: array("Q", map(int, nodes)),
        kernel_parameters=kernel_parameters,
        add_kernel=hip.hipGraphAddKernelNode,
        add_empty=hip.hipGraphAddEmptyNode,
        add_record=hip.hipGraphAddEventRecordNode,
        add_child=hip.hipGraphAddChildGraphNode,
        exchange_capture_mode=runtime.hipThreadExchangeStreamCaptureMode,
        begin_capture=lambda stream: hip.hipStreamBeginCapture(stream, thread_local),
        end_capture=hip.hipStreamEndCapture,
        nodes=lambda graph: rocm.list_handles("hipGraphGetNodes", graph, 1),
        node_type=hip.hipGraphNodeGetType,
        child_graph=hip.hipGraphChildGraphNodeGetGraph,
        instantiate=hip.hipGraphInstantiateWithFlags,
        update_kernel=hip.hipGraphExecKernelNodeSetParams,
        launch_graph=hip.hipGraphLaunch,
        destroy_executable=hip.hipGraphExecDestroy,
    )


class _SavedDevices(threading.local):
    """A stack of the devices to make current again as this thread leaves each `with`."""

    def __init__(self) -> None:
        self.previous: list[int] = []


class HipDevice(GpuDevice):
    default_stream_numbers: ClassVar = {None: 0, 0: 0}
    compiler_for = staticmethod(compiler)
    failed_capture_breaks_stream = True  # before HIP 7.14

    def __init__(self, info: DeviceInfo) -> None:
        self._hip = hip = _bindings()
        self._index = info.id
        self._saved = _SavedDevices()
        # DLPack has no type for ROCm's managed memory, which kernels reach as any other.
        self.dlpack_types = {"device": 10, "pinned": 11, "managed": 10}
        properties = expect("describing a device", hip.hipGetDeviceProperties(info.id))
        self.migrates = bool(properties.concurrentManagedAccess)
        _roctx()  # The search is too slow for the event loop, where ranges start.
        target = replace(gpu_target(info.processors), max_graph_updates=4096)
        super().__init__(_driver(hip), (self._enter, self._leave), info, target)

    def open_blas(self) -> Hipblas:
        return Hipblas(self, self._hip)

    def graph(self) -> HipGraph:
        return HipGraph(self, self._hip)

    def _enter(self) -> Any:
        status, *previous = self._hip.hipGetDevice()
        if not status and previous[0] != self._index:
            (status,) = self._hip.hipSetDevice(self._index)
        if not status:
            self._saved.previous += previous
        return status

    def _leave(self) -> None:
        if (previous := self._saved.previous.pop()) != self._index:
            self._hip.hipSetDevice(previous)

    def error(
        self, action: str, status: int, error_type: type[Exception] = DeviceError
    ) -> Exception:
        self._clear_last_error()
        return super().error(action, status, error_type)

    def is_fatal(self, status: int, error_type: type[Exception]) -> bool:
        # This is also how HIP refuses a block that exceeds a kernel's launch bounds. If it was a
        # fault after all, the next query says so.
        refused = status == LAUNCH_FAILURE and error_type is KernelError
        return not refused and super().is_fatal(status, error_type)

    def _clear_last_error(self) -> None:
        # HIP keeps each thread's last error, and another library would take ours for its own.
        self.try_call(self._hip.hipGetLastError)

    def configure(self, function: Any, binary: bytes, entry: str) -> list[int] | None:
        return parameter_sizes(binary, entry)

    def copy_ends(self, node: Any) -> list[int]:
        # Older releases leave out the ends of a plain copy, which is then refused as unknown.
        copy = self.call("reading a captured copy", self._hip.hipGraphMemcpyNodeGetParams, node)
        return [int(copy.srcPtr.ptr), int(copy.dstPtr.ptr)]

    def pointer_attribute(self, address: int) -> PointerAttribute:
        with self:
            status, *found = self.try_call(self._hip.hipPointerGetAttributes, address)
        if status == INVALID_VALUE:
            self._clear_last_error()
        elif status:
            raise self.error("describing a pointer", status)
        else:
            (pointer,), kinds = found, self._hip.hipMemoryType
            if pointer.isManaged or pointer.type == kinds.hipMemoryTypeManaged:
                return PointerAttribute("managed", pointer.device, address, address)
            if pointer.type == kinds.hipMemoryTypeHost:
                on_host, on_device = int(pointer.hostPointer), int(pointer.devicePointer)
                return PointerAttribute("pinned", pointer.device, on_host, on_device or None)
            if pointer.type == kinds.hipMemoryTypeDevice:
                return PointerAttribute("device", pointer.device, None, address)
        return PointerAttribute("unregistered", None, address, None)

    def start_range(self, name: str, color: int | None) -> object:
        # ROCTX has no colours.
        roctx = _roctx()
        return roctx and ctypes.c_uint64(roctx.roctxRangeStartA(name.encode()))

    def end_range(self, token: object) -> None:
        if roctx := _roctx():
            roctx.roctxRangeStop(token)

    def set_profiling(self, on: bool) -> None:
        # hipProfilerStart only ever answers "not supported". ROCTX has the switch, for all threads.
        switch = getattr(_roctx(), "roctxProfilerResume" if on else "roctxProfilerPause", None)
        if switch:
            switch(ctypes.c_uint64(0))


@cache
def _roctx() -> ctypes.CDLL | None:
    library = rocm.library("rocprofiler-sdk-roctx") or rocm.library("roctx64")
    if library:
        library.roctxRangeStartA.restype = ctypes.c_uint64
    return library
