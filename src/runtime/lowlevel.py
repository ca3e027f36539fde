"""What a scheduler builds on. Programs that only run graphs and queues need none of it.

These names may change in any release.
"""

from runtime.backends.interface import (
    Event,
    Launch,
    NativeGraph,
    Stream,
    Target,
)
from runtime.concurrency.wakeups import Condition, Job, Scope, as_failure, checkpoint
from runtime.device.array import Allocation
from runtime.device.interop import on_device
from runtime.device.tasks import StreamTask, Task
from runtime.device.transfer import SMALL_BYTES
from runtime.device.values import as_host_array, convert
from runtime.errors import install_hint
from runtime.kernels.fusion import fuse
from runtime.kernels.kernel_command import FusionProfile, KernelCommand
from runtime.language.intrinsics import steer
from runtime.model.buffer import ShapeLike, Storage, as_dtype, as_shape
from runtime.model.command import COUNTER_BYTES, LaunchCommand, Program
from runtime.model.hazards import HazardTracker, Regions, covers, overlap
from runtime.model.size import MAXIMA, Sizes, elements, resolve, variables
from runtime.streams.completion import Flag
from runtime.streams.engine import Closable, Engine
from runtime.streams.event import Milestone
from runtime.streams.failure import Failure, Outcome
from runtime.streams.ordered_stream import MAX_CALLS
from runtime.streams.pool import Block, aligned

__all__ = [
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
    "FusionProfile",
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
