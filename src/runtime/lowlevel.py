"""What a scheduler builds on. Programs that only run graphs and queues need none of it.

These names may change in any release.
"""

from runtime import algorithms, concurrency
from runtime.backends.interface import Event, Launch, NativeGraph, Target
from runtime.concurrency.wakeups import checkpoint
from runtime.device.array import array_maker
from runtime.device.host_command import HostCommand, Placement
from runtime.device.resources import Resources
from runtime.device.runner import resources_of
from runtime.device.stacking import stack
from runtime.device.transfer import copy_of
from runtime.device.values import Converter
from runtime.errors import install_hint
from runtime.kernels.axis_reduction import AxisReduction
from runtime.kernels.fixing import fix_words
from runtime.kernels.fusion import fuse
from runtime.kernels.kernel_command import FusionProfile, KernelCommand
from runtime.kernels.reducers import finite_scalar
from runtime.kernels.short_product import ShortProduct
from runtime.kernels.tails import TailedCommand
from runtime.language.intrinsics import require, steer
from runtime.language.operations import UFUNCS
from runtime.limits import MAX_WORDS
from runtime.model.command import LaunchCommand, Program, Start
from runtime.model.found import all_room, found_rows
from runtime.model.hazards import HazardTracker
from runtime.model.regions import Regions
from runtime.model.size import FoundSize, Sizes
from runtime.model.storage import Storage
from runtime.streams.host_step import HostStep
from runtime.streams.ordered_stream import OrderedStream
from runtime.streams.point import Point
from runtime.streams.pool import Block
from runtime.streams.submission import Submission
from runtime.tasks.products import BLAS_DTYPES, matrix_product
from runtime.tasks.recording import Recorder

__all__ = [
    "BLAS_DTYPES",
    "MAX_WORDS",
    "UFUNCS",
    "AxisReduction",
    "Block",
    "Converter",
    "Event",
    "FoundSize",
    "FusionProfile",
    "HazardTracker",
    "HostCommand",
    "HostStep",
    "KernelCommand",
    "Launch",
    "LaunchCommand",
    "NativeGraph",
    "OrderedStream",
    "Placement",
    "Point",
    "Program",
    "Recorder",
    "Regions",
    "Resources",
    "ShortProduct",
    "Sizes",
    "Start",
    "Storage",
    "Submission",
    "TailedCommand",
    "Target",
    "algorithms",
    "all_room",
    "array_maker",
    "checkpoint",
    "concurrency",
    "copy_of",
    "finite_scalar",
    "fix_words",
    "found_rows",
    "fuse",
    "install_hint",
    "matrix_product",
    "require",
    "resources_of",
    "stack",
    "steer",
]
