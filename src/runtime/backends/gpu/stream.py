"""Streams and events on any GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

from runtime.backends.gpu.arguments import Arguments
from runtime.backends.gpu.context import GpuContext
from runtime.backends.gpu.driver import NOT_READY
from runtime.backends.interface import Event, Launch, Stream
from runtime.errors import KernelError


class GpuEvent(Event):
    def __init__(self, device: GpuContext, native: Any) -> None:
        self._device = device
        self._driver = device.driver
        self.native = native

    def done(self) -> bool:
        with self._device:
            (status,) = self._driver.query(self.native)
        if not status:
            return True
        if status == NOT_READY:
            return False
        raise self._device.error("querying an event", status)

    def wait(self) -> None:
        self._device.call("waiting for an event", self._driver.synchronize, self.native)

    def elapsed_ns(self, start: Event) -> int:
        assert isinstance(start, GpuEvent)
        elapsed = self._driver.elapsed
        milliseconds: float = self._device.call("timing", elapsed, start.native, self.native)
        return round(milliseconds * 1e6)

    def close(self) -> None:
        native, self.native = self.native, None
        if native is not None:
            self._device.release(self._driver.destroy_event, native)


class GpuStream(Stream):
    def __init__(self, device: GpuContext, handle: int, word: int | None) -> None:
        """`word` is the address of its `progress`. Another library's stream has none."""
        self._device, self._driver, self._word = device, device.driver, word
        self.handle = handle
        self.native = device.driver.wrap_stream(handle)
        self._arguments = Arguments(device.driver)
        self._enter, self._leave = device.switches()
        self.write_progress = partial(device.driver.write_word, self.native, word)
        """Takes a count and no flags, and needs the device current."""
        if word is not None:
            self.progress = memoryview(ctypes.c_uint64.from_address(word)).cast("B").cast("Q")
            self.progress[0] = 0

    def prepare(self, launch: Launch) -> Callable[[], None]:
        function, grid, block, shared, words, _ = launch
        function.check(launch)
        driver, (enter, leave) = self._driver, self._device.switches()
        packed, last = self._arguments.words[: len(words)], (self._arguments.table, driver.no_extra)
        call = partial(driver.launch, function.native, *grid, *block, shared, self.native, *last)

        def issue() -> None:
            packed[:] = words
            if not (status := enter()[0]):
                status = call()[0]
                leave()
            if status:
                doing = f"launching {function.describe(launch)}"
                raise self._device.error(doing, status, KernelError)

        return issue

    def signal(self, count: int) -> None:
        if not (status := self._enter()[0]):
            status = self.write_progress(count, 0)[0]
            self._leave()
        if status:
            raise self._device.error("signalling a stream's progress", status)

    def copy(self, source: int, destination: int, nbytes: int) -> None:
        if nbytes:
            self._device.call(
                "copying", self._driver.copy, destination, source, nbytes, self.native
            )

    def zero(self, address: int, nbytes: int) -> None:
        if nbytes:
            self._device.call("zeroing", self._driver.set_bytes, address, 0, nbytes, self.native)

    def prefetch(self, address: int, nbytes: int, to_host: bool) -> None:
        device = self._device
        if nbytes and device.migrates:
            place = None if to_host else device.info.id
            device.call("prefetching", self._driver.prefetch, address, nbytes, place, self.native)

    def record(self, event: GpuEvent) -> None:  # type: ignore[override]
        self._device.call("recording an event", self._driver.record, event.native, self.native)

    def wait(self, event: GpuEvent) -> None:  # type: ignore[override]
        self._device.call("following an event", self._driver.wait, self.native, event.native, 0)

    def close(self) -> None:
        word, self._word = self._word, None
        if word is not None:
            self._device.release(self._driver.destroy_stream, self.native)
            self._device.spare_words.append(word)
