"""Finds the buffers that a kernel only adds to, so that it cannot see when a sum arrives."""

from __future__ import annotations

from runtime.language import tree


def tallies(block: tree.Block) -> set[tree.Memory]:
    """The real buffers whose every access is an `atomic_add` whose old value goes unused."""
    accesses = [each for each in tree.accesses(block) if each.memory.type.kind != "c"]
    added = {each.memory for each in accesses if each.action == "atomic_add"}
    read = set(tree.evaluated(block)) if added else set()
    return added - {e.memory for e in accesses if e.action != "atomic_add" or e.target in read}
