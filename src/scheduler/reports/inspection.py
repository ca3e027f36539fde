"""What a plan is made of: its generated code and its memory."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from runtime.lowlevel import Program, Start, Target
from scheduler.ir.dag import Dag
from scheduler.planning.layout import PlanLayout
from scheduler.reports import labels


class MemoryUse(NamedTuple):
    """In bytes, with every size at its maximum. The caller's own Arrays are not counted."""

    instances: int
    temporaries: int
    """For each instance, after fusion and sharing."""
    workspaces: int
    """For each instance: the partial results and counters of reductions."""
    device: int
    """For each instance: those two, `libraries`, its copies of small inputs, and control words."""
    pinned: int
    """For each instance: small inputs and outputs, and status words."""
    constants: int
    """On the device, once for the plan."""
    per_run: int
    """Large inputs and outputs, which a run takes from the runner's pool while it needs them."""
    libraries: int = 0
    """For each instance: the private pools of its recorded PyTorch and CuPy work. Not weights."""

    @property
    def total_device(self) -> int:
        """What the plan holds until it closes."""
        return self.instances * self.device + self.constants

    @property
    def total_pinned(self) -> int:
        return self.instances * self.pinned

    def __str__(self) -> str:
        def row(title: str, nbytes: int) -> list[str]:
            return [title, f"{nbytes:,}", f"{nbytes * self.instances:,}"]

        control = self.device - self.temporaries - self.workspaces - self.libraries
        rows = [
            ["bytes", "each instance", labels.count(self.instances, "instance")],
            row("temporaries", self.temporaries),
            row("workspaces", self.workspaces),
            *[row("recorded libraries", self.libraries)] * bool(self.libraries),
            row("small inputs, control", control),
            ["constants", "", f"{self.constants:,}"],
            ["device, in all", f"{self.device:,}", f"{self.total_device:,}"],
            row("pinned", self.pinned),
            row("pooled, while running", self.per_run),
        ]
        return "\n".join(labels.table(rows, "<>>"))


def memory_use(layout: PlanLayout, instances: int) -> MemoryUse:
    return MemoryUse(
        instances,
        layout.temporary_bytes,
        layout.workspace_bytes,
        layout.device_bytes + layout.library_bytes,
        layout.pinned_bytes,
        sum(storage.nbytes() for storage in layout.constants),
        sum(layout.pooled),
        layout.library_bytes,
    )


def source(target: Target, programs: Mapping[tuple[Program, Start], Dag], node: Hashable) -> str:
    """Each of the `programs` once, under the names of its nodes. Given a node, only its own."""
    users = {
        program: [
            key
            for each in nodes
            if each.command and each.command.kind == "kernel" and each.command.as_launch()
            for key in each.members or [each.key]
        ]
        for program, nodes in programs.items()
    }
    chosen = [each for each in programs if node is None or node in users[each]]
    if node is not None and not chosen:
        raise KeyError(f"this plan has no kernel for {node!r}: it is pruned, or no kernel's key")
    chosen = [each for each in chosen if each[0].source(target)]  # a library has none
    texts = [program.source(target, start) for program, start in chosen]
    # Generated kernels start with the same headers, which dwarf them, so those are given once.
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    shared = shared[: max(shared.rfind("\nnamespace "), 0)]
    sections = [shared]
    for (program, start), text in zip(chosen, texts, strict=True):
        nodes = ", ".join(labels.names(users[program, start] or ["built in"]))
        sections.append(f"\n// ==== {program.entry} ({nodes}) ====\n{text.removeprefix(shared)}")
    return "".join(sections)
