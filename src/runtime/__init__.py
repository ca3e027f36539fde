"""Streams, events, memory and kernels as awaitables, on CUDA, HIP and the host."""

from runtime.array import Allocation, Array
from runtime.backends import devices
from runtime.backends.seam import (
    DeviceInfo,
    Event,
    Launch,
    MemoryInfo,
    NativeGraph,
    PointerAttribute,
    Stream,
    Target,
)
from runtime.buffer import Buffer, ShapeLike, Storage, as_dtype, as_shape
from runtime.command import COUNTER_BYTES, LaunchCommand, Program, RunCommand
from runtime.completion import Flag
from runtime.engine import Closable, Engine, Stats
from runtime.errors import Busy, DeviceError, KernelError, KernelWarning, OutOfMemory
from runtime.event import Milestone, RunQueueEvent
from runtime.failure import Failure, Outcome
from runtime.fusion import fuse
from runtime.hazards import HazardTracker, Regions, covers, overlap
from runtime.interop import on_device
from runtime.kernel import Kernel, KernelCommand, WorkGroups, kernel
from runtime.language.intrinsics import atomic_add, atomic_max, atomic_min, steer
from runtime.language.random import normal, uniform
from runtime.loop import Condition, Job, Scope, as_failure, checkpoint
from runtime.memory import Block, aligned
from runtime.opaque import read, write
from runtime.primitives import copy, fill, reduce
from runtime.queue import RunQueue
from runtime.raw_kernel import RawKernel
from runtime.reduce_memory import ReduceMemory
from runtime.reducers import ArgMax, ArgMin, Max, Min, Prod, Reducer, Sum, reducer
from runtime.runner import Runner
from runtime.size import MAXIMA, Size, Sizes, elements, resolve, variables
from runtime.tasks import StreamTask, Task, TaskStream, host_task, prefetch, stream_task
from runtime.timeline import MAX_CALLS
from runtime.transfer import SMALL_BYTES
from runtime.values import as_host_array, convert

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
    "on_device",
    "overlap",
    "resolve",
    "steer",
    "variables",
]
