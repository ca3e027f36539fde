"""Joins kernel commands into one launch that runs them item by item."""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Set

from runtime.kernels.kernel_command import KernelCommand
from runtime.kernels.specialisation import parameter_for
from runtime.language.codegen.arguments import BufferParameter
from runtime.language.codegen.program import Part, program
from runtime.model.buffer import Buffer
from runtime.model.storage import Storage


def fuse(commands: Sequence[KernelCommand], private: Set[Storage] = frozenset()) -> KernelCommand:
    """One command with the same results, bit for bit. `KernelError` if it has too many arguments.

    If one command writes a region that another touches, both must use the same view, pointwise.
    A `private` storage becomes a register that starts at zero, so no other command may use it.
    """
    first = commands[0]
    numbers: dict[Hashable, int] = {}
    buffers: list[Buffer] = []
    parameters: list[BufferParameter] = []
    parts: list[Part] = []
    for command in commands:
        if not command.fusable or command.shape != first.shape:
            raise ValueError(f"{command!r} cannot be fused with {first!r}")
        renumbered = []
        for buffer, parameter in zip(command.buffers, command.program.buffers, strict=True):
            number = numbers.setdefault(buffer.key, len(buffers))
            if number == len(buffers):
                buffers.append(buffer)
                parameters.append(
                    parameter_for(buffer, parameter.private or buffer.storage in private)
                )
            renumbered.append(number)
        for summary, own in command.program.parts:
            parts.append(Part(summary, tuple([renumbered[each] for each in own])))
    return KernelCommand(
        program(tuple(parts), tuple(parameters)),
        first.shape,
        buffers,
        [scalar for command in commands for scalar in command.scalars],
        [target for command in commands for target in command.results],
        next(filter(None, (command.if_empty for command in commands)), None),
    )
