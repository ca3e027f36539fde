"""Worker threads for blocking calls and host streams.

They are daemons, so that a process can exit with work in flight, and starting one takes no lock,
so that a finaliser may do it. `ThreadPoolExecutor` offers neither.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

CORES = len(os.sched_getaffinity(0))
_IDLE_SECONDS = 10


class Workers:
    """Runs each call at once on a thread of its own, reusing the most recently idle thread."""

    def __init__(self) -> None:
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self._idle: list[SimpleQueue[Callable[[], object]]] = []
        self.busy: set[object] = set()

    def start(self, call: Callable[[], object]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(None, self._serve, "anabranch", [inbox], daemon=True).start()
        self.busy.add(inbox)
        inbox.put(call)

    def _serve(self, inbox: SimpleQueue[Callable[[], object]]) -> None:
        while True:
            try:
                call = inbox.get(timeout=_IDLE_SECONDS)
            except Empty:
                try:
                    return self._idle.remove(inbox)
                except ValueError:  # taken at the last moment
                    continue
            try:
                call()
            finally:
                del call
                self.busy.discard(inbox)
            self._idle.append(inbox)


workers = Workers()
