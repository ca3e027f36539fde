"""Streams, events, memory and kernels as awaitables, on CUDA, HIP and the host."""

from runtime.backends import devices
from runtime.backends.interface import (
    DeviceInfo,
    Event,
    Launch,
    MemoryInfo,
    NativeGraph,
    PointerAttribute,
    Stream,
    Target,
)
from runtime.concurrency.wakeups import Condition, Job, Scope, as_failure, checkpoint
from runtime.device.array import Allocation, Array
from runtime.device.interop import on_device
from runtime.device.queue import RunQueue
from runtime.device.runner import Runner
from runtime.device.tasks import StreamTask, Task, TaskStream, host_task, prefetch, stream_task
from runtime.device.transfer import SMALL_BYTES
from runtime.device.values import as_host_array, convert
from runtime.errors import Busy, DeviceError, KernelError, KernelWarning, OutOfMemory, install_hint
from runtime.kernels.fusion import fuse
from runtime.kernels.kernel import Kernel, KernelCommand, WorkGroups, kernel
from runtime.kernels.primitives import copy, fill, reduce
from runtime.kernels.raw_kernel import RawKernel
from runtime.kernels.reducers import ArgMax, ArgMin, Max, Min, Prod, Reducer, Sum, reducer
from runtime.language.intrinsics import atomic_add, atomic_max, atomic_min, steer
from runtime.language.random import normal, uniform
from runtime.model.buffer import Buffer, ShapeLike, Storage, as_dtype, as_shape
from runtime.model.command import COUNTER_BYTES, LaunchCommand, Program, RunCommand
from runtime.model.hazards import HazardTracker, Regions, covers, overlap
from runtime.model.opaque import read, write
from runtime.model.size import MAXIMA, Size, Sizes, elements, resolve, variables
from runtime.streams.completion import Flag
from runtime.streams.engine import Closable, Engine, Stats
from runtime.streams.event import Milestone, RunQueueEvent
from runtime.streams.failure import Failure, Outcome
from runtime.streams.ordered_stream import MAX_CALLS
from runtime.streams.pool import Block, aligned
from runtime.streams.reduce_memory import ReduceMemory

__all__ = [
    "ArgMax",
    "ArgMin",
    "Array",
    "Buffer",
    "Busy",
    "DeviceError",
    "DeviceInfo",
    "Kernel",
    "KernelError",
    "KernelWarning",
    "Max",
    "MemoryInfo",
    "Min",
    "OutOfMemory",
    "PointerAttribute",
    "Prod",
    "RawKernel",
    "ReduceMemory",
    "Reducer",
    "RunCommand",
    "RunQueue",
    "RunQueueEvent",
    "Runner",
    "Size",
    "Stats",
    "Sum",
    "TaskStream",
    "WorkGroups",
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "copy",
    "devices",
    "fill",
    "host_task",
    "kernel",
    "normal",
    "prefetch",
    "read",
    "reduce",
    "reducer",
    "stream_task",
    "uniform",
    "write",
]

# What a scheduler builds on. Programs that only run graphs and queues need none of it.
__all__ += [
    "COUNTER_BYTES",
    "MAXIMA",
    "MAX_CALLS",
    "SMALL_BYTES",
    "Allocation",
    "Block",
    "Closable",
    "Condition",
    "Engine",
    "Event",
    "Failure",
    "Flag",
    "HazardTracker",
    "Job",
    "KernelCommand",
    "Launch",
    "LaunchCommand",
    "Milestone",
    "NativeGraph",
    "Outcome",
    "Program",
    "Regions",
    "Scope",
    "ShapeLike",
    "Sizes",
    "Storage",
    "Stream",
    "StreamTask",
    "Target",
    "Task",
    "aligned",
    "as_dtype",
    "as_failure",
    "as_host_array",
    "as_shape",
    "checkpoint",
    "convert",
    "covers",
    "elements",
    "fuse",
    "install_hint",
    "on_device",
    "overlap",
    "resolve",
    "steer",
    "variables",
]
