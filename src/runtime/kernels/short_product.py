"""A GPU's product of matrices with a short inner axis, which the work that follows it can join.

Such a product is quicker to compute than to store and read back. Each element is a chain of fused
multiply-adds in the order of the inner axis, so it has the same bits wherever it is computed.

Neighbouring threads take neighbouring columns. A thread keeps a few rows of one factor in
registers, and uses each value that it loads from the other factor for all of them.
"""

from __future__ import annotations

from collections.abc import Set
from functools import cache
from typing import Any

import numpy as np

from runtime.backends.interface import Target
from runtime.kernels.axis_walk import AxisWalk
from runtime.kernels.fused_reduction import FusedReduction, can_fuse, updates_in_place
from runtime.kernels.fusion import fuse
from runtime.kernels.kernel import Kernel
from runtime.kernels.kernel_command import KernelCommand
from runtime.language.intrinsics import multiply_add
from runtime.model.buffer import Buffer
from runtime.model.size import resolve
from runtime.model.storage import Storage

_MOST_TERMS = 16
_FEWEST_COLUMNS = 64  # with fewer, a thread would load its rows to use them only once or twice
_MOST_HELD = 4
_HELD_BYTES = 320
"""A thread's rows and their partial results. With a light consumer, about 128 registers."""
_MOST_CONSUMER_BUFFERS = 6  # that are in memory; each takes registers for every row
_LAUNCH_BYTES = 16 << 20
"""About what a GPU's cache could serve in the time that one more launch in a chain takes."""


def is_short(a: Buffer, out: Buffer) -> bool:
    """Whether the product of `a` and some `b` into `out` can be a `ShortProduct`."""
    terms = a.shape[-1]
    return (
        out.ndim == 2
        and out.dtype in (np.float32, np.float64)
        and isinstance(terms, int)
        and terms <= _MOST_TERMS
        and resolve(out.shape[1]) >= _FEWEST_COLUMNS
        and out.unit_stride
    )


def short_product(a: Buffer, b: Buffer, out: Buffer, target: Target) -> ShortProduct:
    terms = resolve(a.shape[1])
    kernel = _product_kernel(terms).command(out.shape, a, b, out)
    return ShortProduct(kernel, terms * out.dtype.itemsize, target)


@cache
def _product_kernel(terms: int) -> Kernel:
    def product(index: Any, a: Any, b: Any, out: Any) -> None:
        row, column = index
        total = out.dtype.type(0)
        for k in range(terms):
            total = multiply_add(a[row, k], b[k, column], total)
        out[index] = total

    return Kernel(product)


class ShortProduct(FusedReduction):
    """It walks along the rows of the result and folds nothing, so it only stores.

    Its `kernel` has an item for each element: the product, and any kernels that have joined it.
    """

    takes_consumer = True

    def __init__(self, kernel: KernelCommand, row_bytes: int, target: Target) -> None:
        self._row_bytes = row_bytes
        walk = AxisWalk(kernel.writes[0], (1,))
        super().__init__(kernel, walk, target, self.held(walk, target))

    def held(self, walk: AxisWalk, target: Target) -> int:
        """How many results each thread should hold: no more than leave the GPU enough blocks."""
        _, _, tiles, splits, _ = walk.largest_tiling(target)
        state_bytes = sum(fold.rule.reduction.state_bytes for fold in walk.folds)
        fitting = _HELD_BYTES // (self._row_bytes + state_bytes)
        return max(min(_MOST_HELD, fitting, tiles, tiles * splits // target.processors), 1)

    def followed_by(
        self, consumer: KernelCommand, private: Set[Storage], target: Target
    ) -> ShortProduct | None:
        """One launch that also runs a kernel that reads its result, if there is a good one.

        What the two write to `private` storages stays in registers.
        """
        written = {each.storage: each for each in self.writes}
        shared = [each for each in consumer.buffers if each.storage in written]
        in_memory = [each for each in consumer.program.buffers if not each.private]
        if not (
            consumer.shape == self.kernel.shape
            and consumer.program.small
            and len(in_memory) <= _MOST_CONSUMER_BUFFERS
            and can_fuse(consumer, self._walk)
            and shared
            and all(consumer.pointwise(e) and e.same_view(written[e.storage]) for e in shared)
            and all(each.shape == consumer.shape and each.unit_stride for each in consumer.writes)
        ):
            return None
        kernel = fuse([self.kernel, consumer], private)
        if updates_in_place(kernel) or not kernel.writes:
            return None
        return ShortProduct(kernel, self._row_bytes, target)

    def gains_by_folding(self, walk: AxisWalk, target: Target) -> bool:
        """Whether the reductions of a walk over its result can compute that, and should."""
        if len(walk.axes) != 1 or not can_fuse(self.kernel, walk):
            return False
        # A block reads the factor that it does not hold once, for all of its results.
        sharing = walk.largest_tiling(target).width * self.held(walk, target)
        read = self.kernel.items * self._row_bytes / sharing
        return read <= 2 * resolve(walk.over.nbytes) + _LAUNCH_BYTES
