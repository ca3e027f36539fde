"""NumPy on a graph's buffers. Each operation adds kernels to the graph, and the passes fuse them.

`buffer` has the buffer's class, which hands NumPy's calls to a table. `elementwise`, `shapes`,
`shifts`, `indexing`, `reductions`, `ordering` and `products` fill that table. They build on
`operands`, which takes arguments in and adds nodes, and `lengths`, which deals with lengths found
on the device. `carrying` builds `g.iterate`'s loop. This folder may import only `ir`.
"""

from scheduler.arrays import (
    carrying,
    elementwise,
    indexing,
    ordering,
    products,
    reductions,
    shapes,
    shifts,
)

__all__ = [
    "carrying",
    "elementwise",
    "indexing",
    "ordering",
    "products",
    "reductions",
    "shapes",
    "shifts",
]
