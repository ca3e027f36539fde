"""What a queue or a plan needs of a command that runs Python."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from runtime.backends.interface import Stream, Target
from runtime.device.resources import Resources
from runtime.model.opaque import OpaqueCommand
from runtime.model.size import MAXIMA, Size, Sizes
from runtime.model.storage import Storage
from runtime.streams.host_step import HOST_STEP_CALLS, HostStep

_LAUNCH_SECONDS = 3e-6  # the least that a driver takes

Locate: TypeAlias = Callable[[Storage], tuple[int, object]]
"""Gives a storage's address, and an object that keeps that memory alive."""


class Placement(NamedTuple):
    """Where one run of a command finds its buffers."""

    resources: Resources
    locate: Locate
    sizes: Sizes = MAXIMA


class HostCommand(OpaqueCommand, ABC):
    kind, awaited = "task", True

    def needs_host(self, target: Target, replay: bool) -> bool:
        return not (self.captured and replay and target.driver_streams)

    @abstractmethod
    def needs_results(self, target: Target) -> bool:
        """Whether the work before it must have finished, and not merely be issued."""

    @property
    def recorded_sizes(self) -> frozenset[Size]:
        """Those for each value of which it needs a recording. With none, one recording at the
        maxima serves all runs."""
        return self.variables

    def recorder(self, resources: Resources, node: Hashable) -> Any:
        """A `Recorder` of its work, if it is `captured`. `node` is its key in the graph."""
        raise NotImplementedError

    @abstractmethod
    def run(self, step: HostStep, placement: Placement, may_write: Callable[[], bool]) -> None:
        """Do its work, in the step's thread. It changes no buffer unless `may_write` agrees."""


def enqueue_on_stream(step: HostStep, call: Callable[[Stream], None]) -> None:
    """Have another library put its work on a step's stream."""
    start = time.perf_counter()
    try:
        call(step.stream.native)
    finally:
        # In a longer call it may have filled the stream, where our next launch would block.
        if time.perf_counter() - start > HOST_STEP_CALLS * _LAUNCH_SECONDS:
            step.wait_for_device()
