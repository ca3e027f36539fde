"""Streams and events on any GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

from runtime.backends.gpu.arguments import Arguments
from runtime.backends.gpu.context import GpuContext
from runtime.backends.gpu.driver import NOT_READY, Call
from runtime.backends.interface import Event, Launch, Stream
from runtime.errors import KernelError

NON_BLOCKING = 1


class GpuEvent(Event):
    def __init__(self, device: GpuContext, timer: bool) -> None:
        self._device = device
        self._driver = device.driver
        self.native: Any = device.call("creating an event", device.driver.create_event, timer)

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
    write_progress: Call
    """Takes a count and no flags, and needs the device current."""

    def __init__(self, device: GpuContext, handle: int) -> None:
        """Another library's stream, which is never destroyed and has no `progress`."""
        self._device, self._driver = device, device.driver
        self._enter, self._leave = device.switches()
        self._priority = 0
        self.word: int | None = None
        self._created: list[Any] = []
        self._use(handle)

    @classmethod
    def create(cls, device: GpuContext, priority: int = 0, word: int | None = None) -> GpuStream:
        """A new stream. `word` is the pinned address of its `progress`, if it is to signal."""
        stream = cls(device, 0)
        stream._priority, stream.word = priority, word
        stream.renew()
        if word is not None:
            stream.progress = memoryview(ctypes.c_uint64.from_address(word)).cast("B").cast("Q")
            stream.progress[0] = 0
        return stream

    def renew(self) -> None:
        """Switch to a new stream of the driver's. The old one is kept: events may refer to it."""
        create = self._driver.create_stream
        self._use(int(self._device.call("creating a stream", create, NON_BLOCKING, self._priority)))
        self._created.append(self.native)

    def _use(self, handle: int) -> None:
        self.handle, self.native = handle, self._driver.wrap_stream(handle)
        self.write_progress = partial(self._driver.write_word, self.native, self.word)

    def prepare(self, launch: Launch) -> Callable[[], None]:
        function, grid, block, shared, words, _ = launch
        function.check(launch)
        driver, (enter, leave) = self._driver, self._device.switches()
        # A raw kernel may read words that it was not given, if the driver does not list them.
        arguments = Arguments(driver, words.ljust(max(function.lengths), b"\0"))
        last = arguments.table, driver.no_extra
        call = partial(driver.launch, function.native, *grid, *block, shared, self.native, *last)

        def issue(kept_alive: Arguments = arguments) -> None:
            if not (status := enter()):
                status = call()[0]
                leave()
            if status:
                action = f"launching {function.describe(launch)}"
                raise self._device.error(action, status, KernelError)

        return issue

    def check(self) -> None:
        with self._device:
            (status,) = self._device.try_call(self._driver.query_stream, self.native)
        if status and status != NOT_READY:
            raise self._device.error("querying a stream", status)

    def signal(self, count: int) -> None:
        if not (status := self._enter()):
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
        while self._created:
            self._device.release(self._driver.destroy_stream, self._created.pop())
        word, self.word = self.word, None
        if word is not None:
            self._device.spare_words.append(word)
