"""A reduction along axes that computes each element as it folds it, with a kernel's items."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable

from runtime.backends.interface import Target
from runtime.kernels.axis_walk import AxisWalk
from runtime.kernels.kernel_command import KernelCommand
from runtime.language.analysis.linear import all_of, holds
from runtime.language.codegen.arguments import space_words
from runtime.language.codegen.axis_program import Traits
from runtime.language.codegen.fused_axis_program import FusedAxisProgram, KnownStrides
from runtime.language.codegen.launch import launch_model
from runtime.language.codegen.launch.geometry import SHORT_AXIS
from runtime.limits import MAX_WORDS
from runtime.model.buffer import Buffer
from runtime.model.command import Bound, LaunchCommand
from runtime.model.size import Size, Sizes, resolve
from runtime.model.storage import Storage

_MOST_PARTS = 64
_MOST_ITEM_COST = 1024  # a reduction has fewer threads, and costlier items gain little by fusing
_LONGEST_KNOWN_STRIDE = 32  # longer ones make no loop faster, only more programs to compile
_VECTOR = 8  # results
_SHARING_LINES = 4
_EXPANSION = 4  # a result this many times larger than its operands is kept out of memory at a cost


class FusedReduction(LaunchCommand):
    """A walk that runs an item of `kernel` at each step. It folds in the order of a plain walk.

    For a short product, `held` is the number of results that each thread holds. Otherwise it is 0.
    """

    opaque, guardable = False, True
    program: FusedAxisProgram

    def __init__(
        self, kernel: KernelCommand, walk: AxisWalk, target: Target, held: int, *names: str
    ) -> None:
        """`names` follow the kernel's in its own."""
        self.kernel, self.reads = kernel, kernel.reads
        self.names, self.name = (*kernel.names, *names), "+".join([kernel.name, *names])
        self.program = _program(kernel, walk, target, held)
        self._take(walk)

    def _take(self, walk: AxisWalk) -> None:
        self._walk, self.writes = walk, self.kernel.writes + walk.results
        self.overwrites = self.kernel.overwrites + walk.results

    @property
    def variables(self) -> frozenset[Size]:
        return self.kernel.variables.union(*[each.variables for each in self._walk.results])

    def cost(self, sizes: Sizes) -> float:
        return (self.kernel.cost(sizes) or 0) + self._walk.cost(sizes)

    def workspace(self, target: Target) -> int:
        return self._walk.workspace()

    def storing_elsewhere(self, old: Buffer, new: Buffer) -> FusedReduction | None:
        if (walk := self._walk.storing_elsewhere(old, new)) is None:
            return None
        command = copy.copy(self)
        command._take(walk)
        return command

    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        kernel, program = self.kernel, self.program
        extent, scalars, layouts, _ = kernel.resolved(sizes)
        views = kernel.views(layouts, address)
        space = space_words(extent, [0] * len(extent) + extent, 0, 0)
        words = kernel.program.layout.pack(space, views, scalars, [])
        return self._walk.bind(words, target, address, sizes, program.kept, program.traits.held)


def can_fuse(producer: KernelCommand, walk: AxisWalk) -> bool:
    program, stored = producer.program, producer.overwrites
    unchecked = all_of(program.cannot_fail, program.unchecked_valid, program.requirements)
    used = producer.reads + producer.writes
    return (
        producer.fusable
        and not producer.lengths
        and bool(walk.axes)
        and walk.over.shape == producer.shape
        and all(any(map(source.same_view, stored)) for source in walk.sources)
        and all(map(producer.pointwise, producer.writes))
        and not any(result.overlaps(each) for result in walk.results for each in used)
        and holds(unchecked, producer.values(), producer.shape)
        and program.layout.total_words + len(walk.program.words) <= MAX_WORDS
    )


def gains_by_fusing(producer: KernelCommand, walk: AxisWalk, target: Target) -> bool:
    program, cost = producer.program, producer.cost()
    if cost is None or cost > _MOST_ITEM_COST * producer.items or len(program.parts) > _MOST_PARTS:
        return False
    if not launch_model(target).runs_strips:
        return True
    # The host vectorises all these in a launch of their own, but not within a reduction's loops.
    if program.has_boundary or any(part.summary.lockstep.width for part in program.parts):
        return False
    slowed = program.strip or len(walk.axes) > 1
    operands = sum(each.nbytes() for each in {buffer.storage for buffer in producer.reads})
    return not slowed or resolve(walk.over.nbytes) > _EXPANSION * operands


def updates_in_place(kernel: KernelCommand) -> bool:
    return any(one.overlaps(other) for one in kernel.reads for other in kernel.writes)


def _program(
    producer: KernelCommand, walk: AxisWalk, target: Target, held: int
) -> FusedAxisProgram:
    source, (axis, *others), model = walk.over, walk.axes, launch_model(target)
    pairs = zip(producer.buffers, producer.program.buffers, strict=True)
    views = [buffer for buffer, each in pairs if not each.private]
    length = source.shape[axis]
    short = length if isinstance(length, int) and length <= SHORT_AXIS and not others else 0
    # Results are taken in the order of memory, but the host needs enough to fill a vector.
    enough = _VECTOR if short and model.runs_strips else 2
    _, lengths, strides = source.layout()
    kept = [each for each in range(source.ndim) if each not in walk.axes]
    kept.sort(key=lambda each: (min(lengths[each], enough), -abs(strides[each])))
    # A short product loads a whole column at each step, so its addresses would take many
    # instructions. Alone it is outside a plan's budget for compiling, so it has few programs.
    all_known = bool(held and (walk.folds or producer.program.parts[1:]))
    known = tuple([_known_strides(each, all_known) for each in views])
    in_rows = bool(short) and _known_strides(source)[axis] == 1
    traits = Traits(updates_in_place(producer), short, in_rows)
    if held:
        traits = traits._replace(held=held, run=1 if held > 1 else 2)
    elif len(walk.folds) > 1 and not producer.program.small:
        traits = traits._replace(run=traits.run // 2)
    if traits.in_rows and not model.runs_strips:
        traits = traits._replace(width=model.tile_shape(1, short, across=False).width)
    elif traits.in_rows and len(kept) > 1 and producer.program.small:
        # Lines gain by sharing an operand that has to be transposed, as `p` in `q[:, None] - p`.
        whole = [each for each in known if len(each) == source.ndim]
        if any(each[kept[-2]] == 0 and each[kept[-1]] not in (0, 1) for each in whole):
            traits = traits._replace(lines=_SHARING_LINES)
    streams = tuple(
        number
        for number in producer.program.read
        if (each := producer.buffers[number]).shape == source.shape
        and each.unit_stride
        and 0 not in _known_strides(each)
    )
    keys = [each.key for each in producer.buffers]
    return FusedAxisProgram(
        walk.program,
        producer.program,
        tuple([keys.index(each.key) for each in walk.sources]),
        tuple(kept),
        walk.axes,
        known,
        streams,
        traits,
    )


def _known_strides(buffer: Buffer, long_too: bool = False) -> KnownStrides:
    """Those that are the same at all sizes. No stride shrinks as a size grows."""
    most = buffer.layout().strides
    try:
        least = buffer.layout(dict.fromkeys(buffer.variables, 0)).strides
    except (IndexError, ValueError):
        return (None,) * buffer.ndim
    longest = math.inf if long_too else _LONGEST_KNOWN_STRIDE
    pairs = zip(least, most, strict=True)
    return tuple([a if a == b and abs(a) <= longest else None for a, b in pairs])
