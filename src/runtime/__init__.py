"""Streams, events, memory and kernels as awaitables, on CUDA, HIP and the host."""

from runtime.backends import Policy, devices
from runtime.backends.interface import DeviceInfo, MemoryInfo, PointerAttribute
from runtime.device.array import Array
from runtime.device.queue import RunQueue, RunQueueEvent
from runtime.device.runner import Runner
from runtime.errors import Busy, DeviceError, KernelError, KernelWarning, OutOfMemory
from runtime.kernels.kernel import Kernel, kernel
from runtime.kernels.kernel_command import WorkGroups
from runtime.kernels.primitives import copy, fill, reduce
from runtime.kernels.raw_kernel import RawKernel
from runtime.kernels.reducers import ArgMax, ArgMin, Max, Min, Prod, Reducer, Sum, reducer
from runtime.language.intrinsics import Group, atomic_add, atomic_max, atomic_min
from runtime.language.random import normal, normal4, uniform, uniform4
from runtime.model.buffer import Buffer
from runtime.model.command import RunCommand
from runtime.model.opaque import read, write
from runtime.model.size import Size
from runtime.model.storage import ShapeLike
from runtime.streams.engine import Stats
from runtime.streams.reduce_memory import ReduceMemory
from runtime.tasks.library_tasks import cupy_task, torch_task
from runtime.tasks.tasks import TaskStream, host_task, prefetch, stream_task

__all__ = [
    "ArgMax",
    "ArgMin",
    "Array",
    "Buffer",
    "Busy",
    "DeviceError",
    "DeviceInfo",
    "Group",
    "Kernel",
    "KernelError",
    "KernelWarning",
    "Max",
    "MemoryInfo",
    "Min",
    "OutOfMemory",
    "PointerAttribute",
    "Policy",
    "Prod",
    "RawKernel",
    "ReduceMemory",
    "Reducer",
    "RunCommand",
    "RunQueue",
    "RunQueueEvent",
    "Runner",
    "ShapeLike",
    "Size",
    "Stats",
    "Sum",
    "TaskStream",
    "WorkGroups",
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "copy",
    "cupy_task",
    "devices",
    "fill",
    "host_task",
    "kernel",
    "normal",
    "normal4",
    "prefetch",
    "read",
    "reduce",
    "reducer",
    "stream_task",
    "torch_task",
    "uniform",
    "uniform4",
    "write",
]
