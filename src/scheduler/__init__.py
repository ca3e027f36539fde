"""Graphs of commands, lowered onto streams and awaited."""

from scheduler.admission import Statistics
from scheduler.control import Loop
from scheduler.graph import Graph
from scheduler.plan import Plan
from scheduler.run import Run
from scheduler.schedule import Schedule, Step
from scheduler.tracing import Trace

__all__ = ["Graph", "Loop", "Plan", "Run", "Schedule", "Statistics", "Step", "Trace"]
