"""Give a stream task its own copy of what it only reads.

PyTorch and other libraries ignore a read-only flag, so an in-place layer would otherwise corrupt a
constant, an input or an Array for every later reader.
"""

from __future__ import annotations

from collections import Counter
from functools import partial

from runtime import Buffer, copy
from runtime.lowlevel import Storage
from scheduler.ir.dag import Added, Dag, Node, leaves, map_bodies
from scheduler.ir.storage import Input, Temporary


def isolate_reads(dag: Dag) -> Dag:
    if not any(command.is_task for _, command in leaves(dag)):
        return dag
    readers = Counter(b.storage for _, command in leaves(dag) for b in command.reads)
    return _isolate(dag, readers)


def _isolate(dag: Dag, readers: Counter[Storage]) -> Dag:
    """A temporary with one reader needs no copy, except in a loop, where the next pass reads."""
    result: list[Node] = []
    moved: list[int] = []

    def private(node: Node, buffer: Buffer, untrusted: bool) -> Buffer:
        storage = buffer.storage
        unshared = isinstance(storage, Temporary) and readers[storage] == 1
        # A captured task needs fixed addresses, and an input's address changes between runs.
        if (unshared or not untrusted) and not isinstance(storage, Input):
            return buffer
        spare = Buffer(Temporary(buffer.shape, buffer.dtype, f"copy of {storage.name}"))
        result.append(
            Node(Added(f"copy {storage.name} for {node.key}"), copy(buffer, spare), after)
        )
        return spare

    for node in map_bodies(dag, lambda body: _isolate(body, Counter())):
        after, first = tuple([moved[each] for each in node.after]), len(result)
        command = node.command and node.command.with_private_reads(partial(private, node))
        copies = range(first, len(result))
        moved.append(len(result))
        result.append(node._replace(command=command, after=(*after, *copies)))
    return result
