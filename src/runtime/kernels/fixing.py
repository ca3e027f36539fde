"""Compiles lengths, strides and offsets into a GPU kernel that works out many indices."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from runtime.backends.interface import Target
from runtime.kernels.kernel_command import KernelCommand
from runtime.language import tree
from runtime.language.codegen.arguments import SHORT, Known, Word
from runtime.language.codegen.program import program
from runtime.language.operations import TRANSCENDENTAL
from runtime.model.size import MAXIMA

# A launch that is under both of these takes about as long whatever its instructions are.
_MANY_ITEMS, _MANY_OPERATIONS = 1 << 13, 1 << 20
_MOST_ITEMS = 1 << 30  # so that an item's number, plus a whole grid's, fits in 32 bits
_INEXACT = TRANSCENDENTAL | {"power"}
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
    if command.items > _MOST_ITEMS or command.variables or command.lengths:
        return False
    # Element-wise work on packed buffers runs as one long row, with next to no indices to work out.
    is_one_row = command.program.flat and all(each.contiguous for each in command.buffers)
    if is_one_row or all(each.ndim < 2 for each in command.buffers):
        return False
    if command.items < _MANY_ITEMS and (command.cost() or 0) < _MANY_OPERATIONS:
        return False
    kernels = {part.summary.key: part.summary.kernel for part in command.program.parts}
    return not any(_could_round_otherwise(each.body) for each in kernels.values())


def _could_round_otherwise(body: tree.Block) -> bool:
    """Whether an integer might reach a function that a compiler, given a constant, need not round
    as the GPU does."""
    steps = [each for each in tree.evaluated(body) if isinstance(each, tree.Apply)]
    names = {each.operation for each in steps if each.type.kind in "fc"} - {"sqrt"}
    inexact = names & _INEXACT or any(name.startswith(("math_", "wide_")) for name in names)
    return bool(inexact) and any(
        each.type.kind in "fc" and any(operand.type.integral for operand in each.operands)
        for each in steps
        if each.operation != "select"
    )


def _known(word: Word, values: set[int]) -> Known:
    least, most = min(values), max(values)
    if least != most:
        return "short" if word.is_shape and least >= 0 and most <= SHORT else None
    is_offset = word.type == "i64" and abs(least) <= _LARGEST_OFFSET
    return least if word.is_shape or is_offset else None
