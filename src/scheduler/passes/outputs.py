"""Give each output a storage of its own, which a run can place where the result should end up."""

from __future__ import annotations

from runtime import Buffer, RunCommand, copy
from runtime.lowlevel import Storage, Target
from scheduler.ir.dag import Added, Dag, Node, leaves
from scheduler.ir.snapshot import Snapshot, check_conflicts
from scheduler.ir.storage import Ready, Temporary


def deliver_outputs(snapshot: Snapshot, target: Target) -> Dag:
    """Append a `Ready` node for each output, after a copy unless its own storage will serve."""
    dag, hazards = list(snapshot.dag), check_conflicts(snapshot.dag)
    users: dict[Storage, list[RunCommand]] = {each.buffer.storage: [] for each in snapshot.outputs}
    for _, command in leaves(dag):
        for buffer in command.reads + command.writes:
            if buffer.storage in users:
                users[buffer.storage].append(command)
    taken: set[Storage] = set()
    lengths: dict[Buffer, tuple[Buffer, int]] = {}

    def add_copy(source: Buffer, label: str) -> tuple[Buffer, int]:
        """A new buffer with the final values of `source`, and the position of its writer."""
        command = copy(source, result := Buffer(Temporary(source.shape, source.dtype, label)))
        after = tuple(hazards.access(len(dag), command.reads, []))
        dag.append(Node(Added(f"copy {label}"), command, after))
        return result, len(dag) - 1

    for ready in snapshot.outputs:
        source, label = ready.buffer, f"output {ready.name!r}"
        if source.storage not in taken and _can_write_in_place(
            ready, users[source.storage], target
        ):
            taken.add(source.storage)
            after = tuple(hazards.access(len(dag), [source], []))
        else:
            result, writer = add_copy(source, label)
            ready, after = Ready(ready.name, result, ready.on_device), (writer,)
        if ready.length is not None:  # the host needs it, to cut the result short
            if ready.length not in lengths:
                lengths[ready.length] = add_copy(ready.length, f"the length of {label}")
            length, writer = lengths[ready.length]
            ready, after = (
                Ready(ready.name, ready.buffer, ready.on_device, length),
                (*after, writer),
            )
        dag.append(Node(Added(label), ready, after))
    return dag


def _can_write_in_place(ready: Ready, users: list[RunCommand], target: Target) -> bool:
    buffer, storage = ready.buffer, ready.buffer.storage
    if not (isinstance(storage, Temporary) and buffer.whole):
        return False
    if any(command.captured for command in users):
        return False  # a recording holds its addresses for good
    if not target.separate_memory or ready.pinned_room(target) is None:
        return True
    # A small result lies in pinned memory, which kernels should cross the bus to reach only once.
    return all(
        command.guardable
        and all(each.storage is not storage for each in command.reads)
        and all(
            _writes_once_in_order(command, each)
            for each in command.writes
            if each.storage is storage
        )
        for command in users
    )


def _writes_once_in_order(command: RunCommand, buffer: Buffer) -> bool:
    return not buffer.ndim or (command.pointwise(buffer) and buffer.unit_stride)
