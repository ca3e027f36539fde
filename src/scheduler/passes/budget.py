"""Limits the time that a plan spends compiling fused programs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from runtime.lowlevel import KernelCommand, Program, Target

# Each distinct fused program costs a compile, which grows with its parts. These bound a plan's.
_MAX_PROGRAMS, _MAX_PARTS_COMPILED = 32, 512
_CHECKED_PART_WEIGHT = 20
_REDUCED_PART_WEIGHT = 4  # a reduction has several loops, each with a copy of its producer


class Budget:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._parts: dict[Program, int] = {}
        """What each program was charged."""
        self._launches: Counter[Program] = Counter()
        self._kernels: set[str] = set()

    def admits(self, command: KernelCommand) -> bool:
        """Charge for a launch of fused kernels, if there is room."""
        if command.program not in self._parts:
            weight = _CHECKED_PART_WEIGHT if command.fusion_profile(self._target).checked else 1
            if not self._settle(self._parts | {command.program: self._price(command, weight)}):
                return False
            self._kernels.update(command.names)
        self._launches[command.program] += 1
        return True

    def admits_instead(self, producer: KernelCommand, reductions: Sequence[Program]) -> bool:
        """Charge for reductions that do a producer's work in its place, if there is room."""
        parts = dict.fromkeys(reductions, self._price(producer, _REDUCED_PART_WEIGHT)) | self._parts
        if self._launches[producer.program] == 1:
            del parts[producer.program]
        if not self._settle(parts):
            return False
        self._kernels.update(producer.names)
        self._launches[producer.program] -= 1
        return True

    def admits_joined(self, program: Program, reductions: int) -> bool:
        """Charge for reductions that share a launch and have no producer, if there is room."""
        return self._settle({program: reductions} | self._parts)

    def _price(self, command: KernelCommand, weight: int) -> int:
        # A kernel's first use is cheap, since it would be compiled if it were not fused, too.
        first_uses = len(set(command.names) - self._kernels)
        return first_uses + weight * (len(command.names) - first_uses)

    def _settle(self, parts: dict[Program, int]) -> bool:
        fits = len(parts) <= _MAX_PROGRAMS and sum(parts.values()) <= _MAX_PARTS_COMPILED
        if fits:
            self._parts = parts
        return fits
