"""Keep stream tasks from harming what outlives them.

A task gets its own copy of what it only reads. PyTorch and other libraries ignore a read-only flag,
so an in-place layer would otherwise corrupt a constant, an input or an Array for later readers.
A task that writes an Array after work that could fail waits to learn that it has not.
"""

from __future__ import annotations

from collections import Counter
from functools import partial

from runtime import Buffer, copy
from runtime.lowlevel import Storage
from scheduler.ir.dag import Added, Dag, Node, leaves, map_bodies
from scheduler.ir.storage import Input, Temporary, writes_array


def isolate_tasks(dag: Dag) -> Dag:
    if not any(command.is_task for _, command in leaves(dag)):
        return dag
    readers = Counter(b.storage for _, command in leaves(dag) for b in command.reads)
    return _isolate(_after_failures(dag, False), readers)


def _after_failures(dag: Dag, inherited_risk: bool) -> Dag:
    result, at_risk = list(dag), list[bool]()  # whether each node can fail, or follows one that can
    for index, node in enumerate(dag):
        command, risk = node.command, inherited_risk or any(at_risk[each] for each in node.after)
        at_risk.append(risk or bool(command and command.can_halt))
        if nested := node.nested:
            body = _after_failures(nested.body, risk or nested.may_fail)
            result[index] = node._replace(command=nested.with_body(body))
        elif risk and command and writes_array(command):
            result[index] = node._replace(command=command.skippable())
    return result


def _isolate(dag: Dag, readers: Counter[Storage]) -> Dag:
    """A temporary with one reader needs no copy, except in a loop, where the next pass reads."""
    result: list[Node] = []
    moved: list[int] = []

    def private(node: Node, buffer: Buffer, untrusted: bool) -> Buffer:
        storage = buffer.storage
        unshared = isinstance(storage, Temporary) and readers[storage] == 1
        # Libraries take no reversed view, and cannot change a broadcast one in place.
        unshared = unshared and not (buffer.readonly or buffer.is_reversed)
        # A captured task needs fixed addresses, and an input's address changes between runs.
        if (unshared or not untrusted) and not isinstance(storage, Input):
            return buffer
        spare = Buffer(memory := Temporary(buffer.shape, buffer.dtype, f"copy of {storage.name}"))
        memory.original = buffer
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
