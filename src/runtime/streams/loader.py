"""From programs to functions on the device, each once, and never on the event loop."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from runtime.backends.cache import compiled
from runtime.backends.interface import Function, Launch
from runtime.concurrency.jobs import Job
from runtime.concurrency.workers import CORES
from runtime.model.command import LaunchCommand, Program, Start
from runtime.model.size import Sizes
from runtime.model.storage import Storage
from runtime.streams.engine import Engine, log


class Loader:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._functions: dict[tuple[Program, Start], Function] = {}
        self._compiling: dict[tuple[Program, Start], Job[bytes]] = {}

    async def load(self, programs: Iterable[tuple[Program, Start]]) -> None:
        """Make `launch` work for these programs, each given with how it starts."""
        missing = [key for key in dict.fromkeys(programs) if key not in self._functions]
        if not missing:
            return
        self._engine.check()
        binaries = {}
        for index, key in enumerate(missing):
            job = self._compile(key)
            for ahead in missing[index + 1 : index + CORES]:
                self._compile(ahead)
            try:
                binaries[key] = await job.result()
            except Exception:
                self._compiling.pop(key, None)
                raise
        # Loading waits for an idle device, so a plan's kernels go in together.
        await self._engine.offload(partial(self._install, binaries), stalls=True).result()

    def launch(
        self,
        command: LaunchCommand,
        address: Callable[[Storage], int],
        sizes: Sizes,
        context: Sequence[int],
        start: Start = "plain",
    ) -> Launch:
        """`context` has the `CONTEXT` words of the command and of each tail, and then any gate."""
        grid, block, words, shared = command.bind(self._engine.device.target, address, sizes)
        if command.guardable:
            words += struct.pack(f"<{len(context)}Q", *context)
        cost = None if self._engine.target.thread_blocks else command.cost(sizes)
        return Launch(self._functions[command.program, start], grid, block, shared, words, cost)

    def _compile(self, key: tuple[Program, Start]) -> Job[bytes]:
        if (job := self._compiling.get(key)) is None:
            device, (program, start) = self._engine.device, key
            job = Job(lambda: compiled(device.compiler, program.source(device.target, start)))
            self._compiling[key] = job
        return job

    def _install(self, binaries: dict[tuple[Program, Start], bytes]) -> None:
        self._engine.check()
        for key, binary in binaries.items():
            if key not in self._functions:
                self._functions[key] = self._engine.device.load(binary, key[0].entry)
                self._engine.stats.loads += 1
                log.debug("loaded %s", key[0].entry)
            self._compiling.pop(key, None)
