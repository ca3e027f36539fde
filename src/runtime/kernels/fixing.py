"""Compiles lengths, strides and offsets into a GPU kernel that works out many indices."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from runtime.backends.interface import Target
from runtime.kernels.kernel_command import KernelCommand
from runtime.language.codegen.arguments import SHORT, Known, Word
from runtime.language.codegen.program import program
from runtime.model.size import MAXIMA

# A launch that is under both of these takes about as long whatever its instructions are.
_MANY_ITEMS, _MANY_OPERATIONS = 1 << 13, 1 << 20
_LARGEST_OFFSET = 32  # an integer argument that is larger is more likely a seed or a count


def fix_words(commands: Sequence[KernelCommand], target: Target) -> list[KernelCommand]:
    """The commands, which all have one program. Those that gain by it get another in its place,
    with the values compiled in on which they agree."""
    gaining = list(filter(_gains, commands))
    if not gaining:
        return list(commands)
    general = gaining[0].program
    launches = [each.bind(target, lambda storage: 0, MAXIMA).words for each in gaining]
    columns = zip(*[memoryview(words).cast("q") for words in launches], strict=True)
    known = tuple(map(_known, general.layout.words, map(set, columns)))
    fixed = program(general.parts, general.buffers, None, known)
    replaced = {each: copy.copy(each) for each in gaining}
    for each in replaced.values():
        each.program = fixed
    return [replaced.get(each, each) for each in commands]


def _gains(command: KernelCommand) -> bool:
    if command.items > SHORT or command.variables or command.lengths:
        return False
    # Element-wise work on packed buffers runs as one long row, with next to no indices to work out.
    is_one_row = command.program.flat and all(each.contiguous for each in command.buffers)
    if is_one_row or all(each.ndim < 2 for each in command.buffers):
        return False
    return command.items >= _MANY_ITEMS or (command.cost() or 0) >= _MANY_OPERATIONS


def _known(word: Word, values: set[int]) -> Known:
    least, most = min(values), max(values)
    if least != most:
        return "short" if word.is_shape and least >= 0 and most <= SHORT else None
    is_offset = word.type == "i64" and abs(least) <= _LARGEST_OFFSET
    return least if word.is_shape or is_offset else None
