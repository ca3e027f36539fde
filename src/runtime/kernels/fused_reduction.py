"""A reduction along axes that computes each element as it folds it, with a kernel's items."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence, Set

from runtime.backends.interface import Target
from runtime.kernels.fusion import fuse
from runtime.kernels.kernel_command import KernelCommand
from runtime.language.analysis.linear import all_of, holds
from runtime.language.codegen.arguments import space_words
from runtime.language.codegen.axis_program import AxisProgram, Traits
from runtime.language.codegen.fused_axis_program import FusedAxisProgram, KnownStrides
from runtime.language.codegen.launch import launch_model
from runtime.language.codegen.launch.geometry import SHORT_AXIS
from runtime.limits import MAX_WORDS
from runtime.model.buffer import Buffer
from runtime.model.command import Bound, LaunchCommand, RunCommand
from runtime.model.size import Size, Sizes, resolve
from runtime.model.storage import Storage

_MOST_PARTS = 64
_MOST_ITEM_COST = 1024  # a reduction has fewer threads, and costlier items gain little by fusing
_LONGEST_KNOWN_STRIDE = 32  # longer ones make no loop faster, only more programs to compile
_VECTOR = 8  # results
_SHARING_LINES = 4
_EXPANSION = 4  # a result this many times larger than its operands is kept out of memory at a cost


class FusableReduction(LaunchCommand):
    """A reduction of one source along `axes`, which can get its elements from a producer."""

    takes_producer = True
    program: AxisProgram
    axes: tuple[int, ...]

    def fused_after(
        self, producer: RunCommand, private: Set[Storage], target: Target
    ) -> FusedReduction | None:
        if not (
            isinstance(producer, KernelCommand)
            and _can_fuse(producer, self)
            and _gains(producer, self, target)
        ):
            return None
        return FusedReduction(fuse([producer], private), self, target)

    @abstractmethod
    def bind_with(
        self,
        reader: bytes,
        order: Sequence[int] | None,
        target: Target,
        address: Callable[[Storage], int],
        sizes: Sizes,
    ) -> Bound:
        """With a `Reader`'s words. Given an `order` of the source's kept axes, it takes the results
        in that order and merges none of those axes, which changes no result."""


class FusedReduction(LaunchCommand):
    """Made by `fused_after`. It folds in the same order as the reduction does alone."""

    opaque, guardable = False, True
    program: FusedAxisProgram

    def __init__(
        self, producer: KernelCommand, reduction: FusableReduction, target: Target
    ) -> None:
        self._producer, self._reduction = producer, reduction
        self.names = (*producer.names, reduction.name)
        self.name = f"{producer.name}+{reduction.name}"
        self.reads, self.writes = producer.reads, producer.writes + reduction.writes
        self.overwrites = producer.overwrites + reduction.overwrites
        pairs = zip(producer.buffers, producer.program.buffers, strict=True)
        in_memory = [buffer for buffer, each in pairs if not each.private]
        self.program = _program(producer, reduction, in_memory, target)

    @property
    def variables(self) -> frozenset[Size]:
        return self._producer.variables | self._reduction.variables

    def cost(self, sizes: Sizes) -> float:
        return (self._producer.cost(sizes) or 0) + (self._reduction.cost(sizes) or 0)

    def workspace(self, target: Target) -> int:
        return self._reduction.workspace(target)

    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        producer = self._producer
        extent, scalars, layouts, _ = producer.resolved(sizes)
        views = producer.views(layouts, address)
        space = space_words(extent, [0] * len(extent) + extent, 0, 0)
        words = producer.program.layout.pack(space, views, scalars, [])
        return self._reduction.bind_with(words, self.program.kept, target, address, sizes)


def _can_fuse(producer: KernelCommand, reduction: FusableReduction) -> bool:
    (source,), (result,), program = reduction.reads, reduction.writes, producer.program
    unchecked = all_of(program.cannot_fail, program.unchecked_valid, program.requirements)
    return (
        producer.fusable
        and not producer.lengths
        and bool(reduction.axes)
        and source.shape == producer.shape
        and any(source.same_view(each) for each in producer.overwrites)
        and all(map(producer.pointwise, producer.writes))
        and not any(map(result.overlaps, producer.reads + producer.writes))
        and holds(unchecked, producer.values(), producer.shape)
        and program.layout.total_words + len(reduction.program.words) <= MAX_WORDS
    )


def _gains(producer: KernelCommand, reduction: FusableReduction, target: Target) -> bool:
    program, cost = producer.program, producer.cost()
    if cost is None or cost > _MOST_ITEM_COST * producer.items or len(program.parts) > _MOST_PARTS:
        return False
    if not launch_model(target).runs_strips:
        return True
    # The host vectorises all these in a launch of their own, but not within a reduction's loops.
    if program.has_boundary or any(part.summary.lockstep.width for part in program.parts):
        return False
    slowed = program.strip or len(reduction.axes) > 1
    operands = sum(each.nbytes() for each in {buffer.storage for buffer in producer.reads})
    return not slowed or resolve(reduction.reads[0].nbytes) > _EXPANSION * operands


def _program(
    producer: KernelCommand, reduction: FusableReduction, views: list[Buffer], target: Target
) -> FusedAxisProgram:
    """`views` are the producer's buffers that are in memory."""
    (source,), (axis, *others), model = reduction.reads, reduction.axes, launch_model(target)
    length = source.shape[axis]
    short = length if isinstance(length, int) and length <= SHORT_AXIS and not others else 0
    # Results are taken in the order of memory, but the host needs enough to fill a vector.
    enough = _VECTOR if short and model.runs_strips else 2
    _, lengths, strides = source.layout()
    kept = [each for each in range(source.ndim) if each not in reduction.axes]
    kept.sort(key=lambda each: (min(lengths[each], enough), -abs(strides[each])))
    known = tuple(map(_known_strides, views))
    in_place = any(one.overlaps(other) for one in producer.reads for other in producer.writes)
    traits = Traits(in_place, short, bool(short) and _known_strides(source)[axis] == 1)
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
    element = next(n for n, each in enumerate(producer.buffers) if each.same_view(source))
    return FusedAxisProgram(
        reduction.program,
        producer.program,
        element,
        tuple(kept),
        reduction.axes,
        known,
        streams,
        traits,
    )


def _known_strides(buffer: Buffer) -> KnownStrides:
    """The short ones that are the same at all sizes. No stride shrinks as a size grows."""
    most = buffer.layout().strides
    try:
        least = buffer.layout(dict.fromkeys(buffer.variables, 0)).strides
    except (IndexError, ValueError):
        return (None,) * buffer.ndim
    pairs = zip(least, most, strict=True)
    return tuple([a if a == b and abs(a) <= _LONGEST_KNOWN_STRIDE else None for a, b in pairs])
