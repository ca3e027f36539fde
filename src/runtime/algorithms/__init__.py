"""Scans, compaction, sorts and top-k, along the last axis of any view.

Each function returns commands to run in order, and takes its scratch buffers from `temporary`. It
needs no device, so the launches are the same on every back end, and only their geometry differs.
No block ever waits for another.

`scans` has `scan` and `compact`, `sorting` has `sort`, and `selection` has `top_k`. Their commands
are those of `rows`, which cuts rows into work, and `program` assembles their C++ from `include/`.
This folder may import `kernels` and all that it may, but not `streams`.
"""

from runtime.algorithms.scans import compact, scan
from runtime.algorithms.selection import top_k
from runtime.algorithms.sorting import sort

__all__ = ["compact", "scan", "sort", "top_k"]
