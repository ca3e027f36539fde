"""Makes driver calls with a device current, and turns their statuses into exceptions."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from typing import Any, TypeAlias

from runtime.backends.gpu.driver import (
    FATAL,
    FORKED,
    OUT_OF_MEMORY,
    Call,
    Driver,
    describe,
    outputs,
)
from runtime.backends.interface import Device
from runtime.errors import DeviceError, OutOfMemory

Switches: TypeAlias = tuple[Callable[[], int], Callable[[], object]]


class GpuContext(Device):
    """The part of a GPU device that its streams, events and graphs use."""

    migrates: bool
    """Whether managed memory moves on demand. If not, drivers refuse advice and prefetches."""
    failed_capture_breaks_stream = False
    """Whether a stream refuses all work after a capture on it has failed."""

    def __init__(self, driver: Driver, switches: Switches) -> None:
        self.driver = driver
        self._not_entered: list[int] = []  # the threads whose `with` could not make it current
        self._switch_in, self._switch_out = self._switches = switches
        self.spare_words: list[int] = []
        """The addresses of pinned words for streams to signal through."""

    def switches(self) -> Switches:
        """The call that makes this device current, and the one that undoes it if it returned 0.

        The calls that every run makes use this pair directly, which is quicker than `with`.
        """
        return (lambda: FORKED, lambda: None) if self.driver.forked else self._switches

    def __enter__(self) -> None:
        if status := FORKED if self.driver.forked else self._switch_in():
            # Raising here would keep a faulted runner from closing. The calls inside will raise.
            self.record_fault("making it current", status)
            self._not_entered.append(get_ident())

    def __exit__(self, *exception: object) -> None:
        if self._not_entered and get_ident() in self._not_entered:
            self._not_entered.remove(get_ident())
        elif not self.driver.forked:
            self._switch_out()

    @abstractmethod
    def copy_ends(self, node: Any) -> list[int]:
        """The addresses that a graph's copy node reads and writes."""

    def error(
        self, action: str, status: int, error_type: type[Exception] = DeviceError
    ) -> Exception:
        """The exception for a failed call. A fatal status marks the device as faulted."""
        if self.is_fatal(status, error_type):
            self.record_fault(action, status)
        if self.fault is not None:
            return DeviceError(*self.fault.args)
        kind = OutOfMemory if status == OUT_OF_MEMORY else error_type
        return kind(f"{action} failed on {self}: {describe(status)}")

    def is_fatal(self, status: int, error_type: type[Exception]) -> bool:
        return status in FATAL

    def record_fault(self, action: str, status: int) -> None:
        if self.fault is None:
            sequel = "" if status == FORKED else f" (seen on {action}); restart the process"
            self.fault = DeviceError(f"{self} has faulted: {describe(status)}{sequel}")

    def try_call(self, function: Call, *arguments: object) -> Any:
        return (FORKED,) if self.driver.forked else function(*arguments)

    def call(
        self,
        action: str,
        function: Call,
        *arguments: object,
        error_type: type[Exception] = DeviceError,
    ) -> Any:
        """The outputs of a call that must succeed."""
        with self:
            result = self.try_call(function, *arguments)
        if result[0]:
            raise self.error(action, result[0], error_type)
        return outputs(result)

    def release(self, function: Call, handle: object) -> None:
        """Destroy or free something. It never raises, even after a fault."""
        with suppress(DeviceError, OutOfMemory):
            self.call("releasing a resource", function, handle)

    def __str__(self) -> str:
        return f"{self.info.policy} device {self.info.id}"
