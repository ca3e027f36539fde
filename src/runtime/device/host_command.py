"""What a queue or a plan needs of a command that runs Python."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from runtime.backends.interface import Target
from runtime.device.resources import Resources
from runtime.model.buffer import Storage
from runtime.model.opaque import OpaqueCommand
from runtime.model.size import MAXIMA, Sizes
from runtime.streams.host_step import HostStep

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

    def recording(self, placement: Placement) -> Any:
        """A `Recording` of its work, if it is `captured`."""
        raise NotImplementedError

    @abstractmethod
    def run(self, step: HostStep, placement: Placement, may_write: Callable[[], bool]) -> None:
        """Do its work, in the step's thread. It changes no buffer unless `may_write` agrees."""
