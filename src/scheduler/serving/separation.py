"""Whether callers can share a run of a graph: each must get what a run of its own would give."""

from __future__ import annotations

from functools import partial

from runtime import Buffer, Size
from runtime.lowlevel import Target
from scheduler.ir.dag import leaves
from scheduler.ir.snapshot import Snapshot
from scheduler.ir.storage import State, writes_array
from scheduler.passes.outputs import deliver_outputs
from scheduler.passes.prune import prune


class _CrossesRows(Exception):
    """A view takes only some rows, reorders them, or pairs each with the others."""


def _leads(buffer: Buffer, size: Size) -> bool:
    """Whether `size` is its first length, and is in no other."""
    return size.axes_in(buffer.shape) == [0] and buffer.shape[0] == size


def _row_axis(size: Size, buffer: Buffer) -> int | None:
    """The axis along which the batch's rows follow one another. None if it holds no rows."""
    if not size.axes_in(buffer.storage.shape):
        frame = buffer.frame
        if size in (frame.base if frame and frame.kind == "broadcast" else buffer).variables:
            raise _CrossesRows(buffer)  # what a row meets would depend on its place in the batch
        return None
    axes = size.axes_in(buffer.shape)
    if len(axes) != 1 or not buffer.keeps_order_along(size):
        raise _CrossesRows(buffer)
    return axes[0]


def row_inputs(snapshot: Snapshot, size: Size, target: Target) -> list[str]:
    """The inputs that lead with `size`. Raises ValueError if the graph cannot be batched by it."""
    if not isinstance(size, Size):
        raise TypeError(f"a plan is batched along a size from g.size, not {size!r}")
    refusal = f"the plan cannot be batched along {size}"
    inputs = {name: Buffer(storage) for name, storage in snapshot.inputs.items()}
    names = [name for name, buffer in inputs.items() if size in buffer.variables]
    if size.variables != {size} or not names or not size.max:
        raise ValueError(f"{refusal}, which is not the first length of any input")
    for name, storage in snapshot.inputs.items():
        if isinstance(storage, State):
            raise ValueError(f"{refusal}: callers would share the state {name!r}")
    ports = [(f"input {name!r}", inputs[name]) for name in names]
    ports += [(f"output {each.name!r}", each.buffer) for each in snapshot.outputs]
    for what, buffer in ports:
        if not _leads(buffer, size):
            raise ValueError(
                f"{refusal}: {what} has the shape {buffer.shape}, and must have {size} as its "
                "first length and in no other"
            )
    axis_of = partial(_row_axis, size)
    for key, command in leaves(prune(deliver_outputs(snapshot, target))):
        if writes_array(command):
            raise ValueError(
                f"{refusal}: node {key!r} writes an Array, and a batch that fails is run again"
            )
        try:
            for buffer in command.reads + command.writes:
                axis_of(buffer)
        except _CrossesRows as crossing:
            raise ValueError(
                f"{refusal}: node {key!r} mixes rows, since its view {crossing} does not take "
                "each row once and in order"
            ) from None
        if size in command.variables and not command.keeps_rows_apart(size, axis_of):
            raise ValueError(
                f"{refusal}: node {key!r} mixes rows, so one caller's result would depend on "
                "the others in its batch" + command.batching_advice
            )
    return names
