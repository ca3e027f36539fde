"""Compile a plan's fixed lengths and strides into those GPU kernels that work out many indices.

Launches of one program go on sharing one, which has only the values that they all agree on. So this
adds no compile to a plan, unless a launch whose sizes vary needs the general program too.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import cast

from runtime import RunCommand
from runtime.lowlevel import KernelCommand, Target
from scheduler.ir.dag import Dag, leaves, map_bodies

_FEWEST_ITEMS = 1 << 13  # a smaller launch takes as long whatever its instructions are


def specialise(dag: Dag, target: Target) -> Dag:
    agreed: dict[Hashable, tuple[int | None, ...]] = {}
    for _, command in leaves(dag):
        if kernel := _gaining(command):
            words = kernel.shape_words(target)
            pairs = zip(words, agreed.get(kernel.program, words), strict=True)
            agreed[kernel.program] = tuple([own if own == other else None for own, other in pairs])

    def fix(dag: Dag) -> Dag:
        return [
            node._replace(command=kernel.with_constants(agreed[kernel.program]))
            if (kernel := _gaining(node.command))
            else node
            for node in map_bodies(dag, fix)
        ]

    return fix(dag) if agreed else dag


def _gaining(command: RunCommand | None) -> KernelCommand | None:
    if not (command and command.fusable):
        return None
    kernel = cast(KernelCommand, command)
    if kernel.items < _FEWEST_ITEMS or kernel.variables or kernel.lengths:
        return None
    # Element-wise work on packed buffers runs as one long row, with next to no indices to work out.
    is_one_row = kernel.program.flat and all(each.contiguous for each in kernel.buffers)
    return kernel if any(each.ndim > 1 for each in kernel.buffers) and not is_one_row else None
