"""Graphs of commands, lowered onto streams and awaited."""

import importlib
from types import ModuleType

from scheduler.arrays.buffer import GraphBuffer
from scheduler.execution.admission import Statistics
from scheduler.execution.run import Run
from scheduler.graph import Graph
from scheduler.ir.control import Loop
from scheduler.plan import Plan
from scheduler.planning.schedule import Schedule, Step
from scheduler.reports.inspection import MemoryUse
from scheduler.reports.timings import Timing
from scheduler.reports.tracing import Trace
from scheduler.serving.batcher import Batcher, BatchStatistics

__all__ = [
    "BatchStatistics",
    "Batcher",
    "Graph",
    "GraphBuffer",
    "Loop",
    "MemoryUse",
    "Plan",
    "Run",
    "Schedule",
    "Statistics",
    "Step",
    "Timing",
    "Trace",
]


def __getattr__(name: str) -> ModuleType:
    """`scheduler.cluster` imports Dask, so it waits for its first use."""
    if name != "cluster":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.cluster")
