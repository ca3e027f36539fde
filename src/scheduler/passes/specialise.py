"""Compile a plan's fixed lengths and strides into those GPU kernels that work out many indices.

Launches of one program go on sharing one, which has only the values that they all agree on. So this
adds no compile to a plan, unless a small launch, or one whose sizes vary, needs the general one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import cast

from runtime.lowlevel import KernelCommand, Target, fix_words
from scheduler.ir.dag import Dag, leaves, map_bodies


def specialise(dag: Dag, target: Target) -> Dag:
    alike: defaultdict[Hashable, dict[Hashable, KernelCommand]] = defaultdict(dict)
    for key, command in leaves(dag):
        if command.fusable:
            kernel = cast(KernelCommand, command)
            alike[kernel.program][key] = kernel
    fixed: dict[Hashable, KernelCommand] = {}
    for kernels in alike.values():
        fixed.update(zip(kernels, fix_words(list(kernels.values()), target), strict=True))

    def replace(dag: Dag) -> Dag:
        nodes = map_bodies(dag, replace)
        return [node._replace(command=fixed.get(node.key, node.command)) for node in nodes]

    return replace(dag)
