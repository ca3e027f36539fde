"""Reductions along some axes of a buffer, in one launch."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence, Set

from runtime.backends.interface import Target
from runtime.kernels.axis_walk import AxisWalk
from runtime.kernels.fused_reduction import FusedReduction, can_fuse, gains_by_fusing
from runtime.kernels.fusion import fuse
from runtime.kernels.kernel_command import FusionProfile, KernelCommand, first_element
from runtime.kernels.short_product import ShortProduct
from runtime.language.codegen.axis_program import AxisProgram
from runtime.language.codegen.launch.geometry import AXIS_BLOCK, STATE_BYTES
from runtime.model.buffer import Buffer
from runtime.model.command import Bound, LaunchCommand
from runtime.model.size import Sizes
from runtime.model.storage import Storage

_LAUNCH_COST = 256
"""The operations that a GPU's thread does in the time that one more independent launch adds."""


class AxisReduction(LaunchCommand):
    """Made by `reduce`, and by `joined`."""

    opaque, guardable, takes_producer = False, True, True
    program: AxisProgram

    def __init__(self, walk: AxisWalk) -> None:
        self._walk, self.program = walk, walk.program
        self.name = "reduce" if len(walk.folds) == 1 else f"reduce x{len(walk.folds)}"
        self.reads = walk.sources
        self.writes = self.overwrites = walk.results

    def cost(self, sizes: Sizes) -> float:
        return self._walk.cost(sizes)

    def workspace(self, target: Target) -> int:
        return self._walk.workspace()

    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        sources = [first_element(source, address, sizes) for source in self.reads]
        return self._walk.bind(struct.pack(f"<{len(sources)}q", *sources), target, address, sizes)

    def storing_elsewhere(self, old: Buffer, new: Buffer) -> AxisReduction | None:
        walk = self._walk.storing_elsewhere(old, new)
        return None if walk is None else AxisReduction(walk)

    def accepts(self, producer: KernelCommand | ShortProduct, target: Target) -> bool:
        """Whether it can compute its sources as `producer` does, and would be faster for it."""
        if isinstance(producer, ShortProduct):
            return producer.gains_by_folding(self._walk, target)
        return can_fuse(producer, self._walk) and gains_by_fusing(producer, self._walk, target)

    def fused_after(
        self, producer: KernelCommand | ShortProduct, private: Set[Storage], target: Target
    ) -> FusedReduction:
        """One launch that does the work of a producer that it `accepts`, and gives the same bits.

        What the producer writes to `private` storages stays in registers.
        """
        if isinstance(producer, ShortProduct):
            kernel, held = producer.kernel, producer.held(self._walk, target)
        else:
            kernel, held = producer, 0
        return FusedReduction(fuse([kernel], private), self._walk, target, held, self.name)

    def kin(self, target: Target) -> Hashable:
        """Equal for reductions that can be `joined`."""
        over, axes, _ = self._walk
        # On the host, the order of folding depends on the size of the partial results.
        if not (target.thread_blocks and self._walk.has_packed_results):
            return self
        return axes, over.shape, over.whole or over.key

    def has_room(self, siblings: int) -> bool:
        """Whether the partial results of that many leave a thread registers for one more."""
        return not FusionProfile(0, 0, False, siblings * STATE_BYTES).is_full

    def joined(
        self, others: Sequence[AxisReduction], producer: KernelCommand | None, target: Target
    ) -> AxisReduction | None:
        """It and its `kin` as one launch with the same bits, or None if that would be slower."""
        folds = tuple([fold for each in (self, *others) for fold in each._walk.folds])
        _, width, tiles, splits, span = self._walk.largest_tiling(target)
        element_cost = 2.0 * len(folds)
        if producer:
            element_cost += (producer.cost() or 0) / (producer.items or 1)
        # Launches that leave processors idle would have run side by side.
        idle = tiles * splits < target.processors
        if idle and span * width / AXIS_BLOCK * element_cost > _LAUNCH_COST * len(folds):
            return None
        return AxisReduction(self._walk._replace(folds=folds))
