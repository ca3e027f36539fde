"""The recorders of one instance, which all its executables share."""

from __future__ import annotations

from collections.abc import Hashable

from runtime.lowlevel import HostCommand, Recorder, Resources


class Recorders:
    """One for each recorded node. An instance serves one run at a time, so a node's recordings at
    all sizes can use the same memory. Dropping this releases them. Its methods block."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self._natives = resources, resources.natives()
        self._by_node: dict[Hashable, Recorder] = {}

    def of(self, key: Hashable, command: HostCommand) -> Recorder:
        if key not in self._by_node:
            self._by_node[key] = self._natives.own(command.recorder(self._resources, key))
        return self._by_node[key]

    def nbytes(self) -> int:
        return sum(recorder.nbytes() for recorder in self._by_node.values())

    def forget(self) -> None:
        for recorder in self._by_node.values():
            recorder.forget()

    def close(self) -> None:
        self._by_node.clear()
        self._natives.close()
