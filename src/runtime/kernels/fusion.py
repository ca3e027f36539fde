"""Joins kernel commands into one launch that runs them item by item."""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Set

from runtime.kernels.kernel import slot_for
from runtime.kernels.kernel_command import KernelCommand
from runtime.language.codegen.program import Part, Slot, program
from runtime.model.buffer import Buffer, Storage


def fuse(commands: Sequence[KernelCommand], private: Set[Storage] = frozenset()) -> KernelCommand:
    """One command with the same results, bit for bit. `KernelError` if it has too many arguments.

    A region that one command writes and another touches must be one view, pointwise in both.
    Nothing else may touch a `private` storage: it becomes a register that starts at zero.
    """
    first = commands[0]
    numbers: dict[Hashable, int] = {}
    buffers: list[Buffer] = []
    slots: list[Slot] = []
    parts: list[Part] = []
    for command in commands:
        if not command.fusable or command.shape != first.shape:
            raise ValueError(f"{command!r} cannot be fused with {first!r}")
        renumbered = []
        for buffer, slot in zip(command.buffers, command.program.slots, strict=True):
            number = numbers.setdefault((buffer.storage, buffer.spans, buffer.axes), len(buffers))
            if number == len(buffers):
                buffers.append(buffer)
                slots.append(slot_for(buffer, slot.private or buffer.storage in private))
            renumbered.append(number)
        for body, own in command.program.parts:
            parts.append(Part(body, tuple([renumbered[slot] for slot in own])))
    return KernelCommand(
        program(tuple(parts), tuple(slots)),
        first.shape,
        buffers,
        [scalar for command in commands for scalar in command.scalars],
        [target for command in commands for target in command.targets],
        next(filter(None, (command.if_empty for command in commands)), None),
    )
