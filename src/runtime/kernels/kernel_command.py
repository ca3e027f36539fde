"""One launch of a kernel, or of several that have been fused."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runtime.backends.interface import Target
from runtime.language.analysis.linear import holds
from runtime.language.analysis.rows import affects_results, keeps_to_one_row
from runtime.language.codegen.arguments import (
    ALL_UNCHECKED,
    EMPTY_EXTENT,
    NEEDS_ITEMS,
    THREAD_PER_ITEM,
    USE_STRIPS,
    FoundLengths,
    most_buffer_words,
    space_words,
)
from runtime.language.codegen.launch import LaunchModel, launch_model
from runtime.language.codegen.launch.geometry import STATE_BYTES, WARP
from runtime.language.codegen.program import KernelProgram
from runtime.language.codegen.program import program as program_of
from runtime.language.tree import Index
from runtime.limits import MAX_GROUP_SIZE, MAX_WORDS
from runtime.model.buffer import Buffer
from runtime.model.command import COUNTER_BYTES, Bound, LaunchCommand, RowAxis
from runtime.model.found import found_rows, leading_length
from runtime.model.size import MAXIMA, Dim, FoundSize, Size, Sizes, elements, least, variables
from runtime.model.storage import Layout, Shape, Storage, as_shape, packed_strides

_MOST_FUSED_HOST_BUFFERS = 24
"""A loop over more arrays than this compiles very slowly, and runs no faster than several loops."""
_FULL_STATE = 128
"""Bytes of a GPU thread's partial results. They stay in registers, and twice as many spill."""


@dataclass(frozen=True)
class WorkGroups:
    """An extent of `count` items, in groups of `size` that share local memory and barriers."""

    count: Dim
    size: int

    def __post_init__(self) -> None:
        size = operator.index(self.size)
        if size % WARP or not 0 < size <= MAX_GROUP_SIZE:
            raise ValueError(
                f"a work group's size is a multiple of {WARP} "
                f"up to the limit of {MAX_GROUP_SIZE}, not {size}"
            )
        object.__setattr__(self, "count", as_shape([self.count])[0])
        object.__setattr__(self, "size", size)


class FusionProfile(NamedTuple):
    """What decides whether kernels fit in one launch on a target, and gain by sharing it."""

    free_words: int
    own_words: int
    checked: bool
    """Whether its items make checks as they run."""
    state_bytes: int
    """The registers that its reducers hold on a GPU. On the host it is 0."""
    # These shape the host's loops over items, and keep their defaults on a GPU.
    strip: int = 0
    has_boundary: bool = False
    reduces: bool = False
    most_buffers: int = MAX_WORDS

    @property
    def is_full(self) -> bool:
        """Whether a further sibling might find no room for the reducer that follows it."""
        return self.state_bytes >= _FULL_STATE

    def combined(
        self, other: FusionProfile, buffers: Sequence[Buffer], saves_memory: bool
    ) -> FusionProfile | None:
        """The profile of both in one launch that takes `buffers`, or None if they should not be."""
        words = self.own_words + other.own_words
        if words + sum([most_buffer_words(each.ndim) for each in buffers]) > self.free_words:
            return None
        if len({each.storage for each in buffers if each.ndim}) > self.most_buffers:
            return None
        state_bytes = self.state_bytes + other.state_bytes
        if self.state_bytes and other.state_bytes and state_bytes >= _FULL_STATE + STATE_BYTES:
            return None
        if self._slows(other, saves_memory) or other._slows(self, saves_memory):
            return None
        return FusionProfile(
            self.free_words,
            words,
            self.checked or other.checked,
            state_bytes,
            self.strip or other.strip,
            self.has_boundary or other.has_boundary,
            self.reduces or other.reduces,
            self.most_buffers,
        )

    def _slows(self, other: FusionProfile, saves_memory: bool) -> bool:
        """Whether `other` would lose more than it gains.

        A launch uses its parts' narrowest strip and their widest boundary. Boundary items run one
        at a time, and break up a reduction's vector loops. Two strips only take longer to compile.
        """
        if 0 < self.strip < other.strip:
            return True
        broken_up = self.has_boundary and other.reduces and not other.has_boundary
        two_loops = other.strip and (self.has_boundary or self.strip)
        return not saves_memory and bool(broken_up or two_loops)


class KernelCommand(LaunchCommand):
    """Made by `Kernel.command` and by `fuse`. It holds no Python function, and pickles."""

    opaque, guardable = False, True
    program: KernelProgram
    lengths: tuple[FoundSize, ...] = ()
    """The lengths that it reads from the device's memory as it starts."""
    crowding = 1
    """The items of all the launches that run beside it, its own included, over its own."""

    def __init__(
        self,
        program: KernelProgram,
        shape: Shape,
        buffers: Sequence[Buffer],
        scalars: Sequence[Any],
        results: Sequence[Buffer],
        if_empty: str | None = None,
    ) -> None:
        """If `if_empty` is given, an empty extent is a ValueError with that message."""
        self.program = program
        self.name = program.name
        self.shape = shape
        self.buffers = buffers
        self.scalars = scalars
        self.results = results
        self.if_empty = if_empty
        self.reads = tuple([buffers[number] for number in program.read])
        self.writes = (*[buffers[number] for number in program.written], *results)
        self._note_found_lengths()

    def _note_found_lengths(self) -> None:
        sized = [each for each in (*self.shape, *self.scalars) if isinstance(each, Size)]
        if not sized and all(each.fixed for each in (*self.buffers, *self.results)):
            return
        user = f"kernel {self.name}"
        extent = leading_length(user, self.shape)
        rows = [found_rows(user, each) for each in (*self.buffers, *self.results)]
        scalars = [leading_length(user, (each,)) for each in self.scalars]
        self.lengths = tuple(dict.fromkeys(filter(None, (extent, *rows, *scalars))))
        if not self.lengths:
            return
        for size in self.lengths:
            if any(map(size.length.overlaps, self.writes)):
                raise ValueError(f"{user} writes {size.length!r}, which holds its length {size}")
        numbers: dict[Size | None, int] = {size: k for k, size in enumerate(self.lengths)}
        buffers = tuple(map(numbers.get, rows[: len(self.buffers)]))
        found = FoundLengths(
            len(numbers), numbers.get(extent), buffers, tuple(map(numbers.get, scalars))
        )
        self.program = program_of(self.program.parts, self.program.buffers, found)
        self.reads += tuple([size.length for size in self.lengths])

    @property
    def names(self) -> tuple[str, ...]:
        """The kernels that it runs, in order."""
        return self.program.names

    @property
    def items(self) -> int:
        """The most that its extent can have."""
        return elements(self.shape)

    @property
    def fusable(self) -> bool:  # type: ignore[override]
        kernel = self.program.parts[0].summary.kernel
        return not (kernel.group_size or kernel.fastmath)

    def ends_in_one_thread(self, target: Target) -> bool:
        """Whether some thread learns that all of the items are done, at no further cost."""
        return not target.thread_blocks or bool(self.results) or self.items <= 1

    def takes_tails(self, target: Target) -> bool:
        """Not if a GPU's thread loads several items before it stores any: tails prevent that."""
        if self.lengths or not self.fusable:
            return False
        if not (target.thread_blocks and self.program.small and self.program.written):
            return True
        return self._model(target).for_items(self.items, bool(self.results), True).grain == 1

    def _model(self, target: Target) -> LaunchModel:
        # A reduction's geometry fixes its rounding, so nothing but its extent may affect that.
        return launch_model(target, 1 if self.results else self.crowding)

    def fusion_profile(self, target: Target) -> FusionProfile:
        program, layout = self.program, self.program.layout
        checked = program.checks_interior or self._may_fail_a_check
        common = MAX_WORDS - layout.common_words, layout.own_words, checked
        if not launch_model(target).runs_strips:
            return FusionProfile(*common, program.state_bytes)
        loops = program.strip, program.has_boundary, bool(self.results)
        return FusionProfile(*common, 0, *loops, _MOST_FUSED_HOST_BUFFERS)

    @property
    def overwrites(self) -> tuple[Buffer, ...]:  # type: ignore[override]
        shape = self.shape
        some = all(isinstance(dim, int) and dim for dim in shape)
        stored = [self.buffers[number] for number in self.program.overwritten]
        filled = [each for each in stored if each.shape == shape or (some and not each.ndim)]
        return tuple([each for each in (*filled, *self.results) if each.exact])

    @property
    def may_fail(self) -> bool:  # type: ignore[override]
        may_be_empty = self.if_empty and self.shape and self.shape[0] in self.lengths
        return bool(may_be_empty) or self._may_fail_a_check

    @property
    def _may_fail_a_check(self) -> bool:
        return 0 not in self.shape and not holds(
            self.program.cannot_fail, self.values(), self.shape
        )

    def values(self) -> tuple[Any, ...]:
        """The program's `values`, with sizes left as they are."""
        values = [*(self.shape or (1,)), *self.scalars]
        for buffer in self.buffers:
            values += buffer.shape
        return tuple(values)

    def _with_unknowns(self, values: list[Any], sizes: Sizes) -> tuple[Any, ...]:
        """`values`, with a size in place of each found length's capacity. So what is proved about
        them holds whatever the device finds."""
        unknowns = {size: Size(size.at(sizes), size.name) for size in self.lengths}
        return tuple([unknowns.get(*pair) for pair in zip(self.values(), values, strict=True)])

    @property
    def variables(self) -> frozenset[Size]:
        own = variables([*self.shape, *self.scalars])
        return own.union(*[b.variables for b in (*self.buffers, *self.results) if not b.fixed])

    def pointwise(self, buffer: Buffer) -> bool:
        numbers = [number for number, each in enumerate(self.buffers) if each.same_view(buffer)]
        if buffer.ndim != len(self.shape) or not numbers:
            return False
        if self.program.scattered.intersection(numbers):
            return False
        return buffer.shape == self.shape or all(
            least(0, [(have, 1), (need, -1)], self.shape) >= 0
            for have, need in zip(buffer.shape, self.shape, strict=True)
        )

    def keeps_rows_apart(self, size: Size, axis_of: RowAxis) -> bool:
        if self.program.group_size and self.shape == (size,) and self.program.shares_memory:
            return False  # each item is a row, and those of a group work together
        axes = [axis_of(buffer) for buffer in self.buffers]
        lengths = {b.shape[k] for b, k in zip(self.buffers, axes, strict=True) if k is not None}
        # Where rows are flattened into a longer axis, an index does not show its row. It is then
        # safe only as the item's own, in a kernel that has an item for each.
        if len(lengths) > 1 or not lengths <= {size, *self.shape}:
            return False
        numbering = [Index(axis) for axis, dim in enumerate(self.shape) if dim == size]
        scalars = iter(self.scalars)
        for summary, numbers in self.program.parts:
            number_at = {u.memory.position: k for u, k in zip(summary.uses, numbers, strict=True)}
            row_axes = {at: axis for at, k in number_at.items() if (axis := axes[k]) is not None}
            along_batch = {  # those, and the axes along which other buffers are broadcast
                (at, axis)
                for at, k in number_at.items()
                for axis in size.axes_in(self.buffers[k].shape)
            }
            sized = [each for each in summary.scalars if size in variables([next(scalars)])]
            uses_place = affects_results(summary.kernel, {*numbering, *sized}, along_batch)
            if uses_place or not keeps_to_one_row(summary.kernel, row_axes):
                return False
        return super().keeps_rows_apart(size, axis_of)

    def with_buffer(self, old: Buffer, new: Buffer) -> KernelCommand:
        """The command, using `new` in place of `old`, whose shape, dtype and last stride it has."""
        buffers, results = [
            [new if each.same_view(old) else each for each in given]
            for given in (self.buffers, self.results)
        ]
        return KernelCommand(
            self.program, self.shape, buffers, self.scalars, results, self.if_empty
        )

    def resolved(self, sizes: Sizes) -> tuple[list[int], list[Any], list[Layout], list[Any]]:
        """The extent, the scalars and the layouts at these sizes, and the program's `values`."""
        extent = [dim.at(sizes) if isinstance(dim, Size) else dim for dim in self.shape] or [1]
        scalars = [each.at(sizes) if isinstance(each, Size) else each for each in self.scalars]
        layouts = [buffer.layout(sizes) for buffer in self.buffers]
        values = extent + scalars
        for layout in layouts:
            values += layout.shape
        return extent, scalars, layouts, values

    def cost(self, sizes: Sizes = MAXIMA) -> float | None:
        extent, _, _, values = self.resolved(sizes)
        each, items = self.program.item_cost(values), math.prod(extent)
        items += -items % (self.program.group_size or 1)  # a partial group does all its shared work
        return None if each is None else float(each * items)

    def workspace(self, target: Target) -> int:
        if not self.results:
            return 0
        partials = launch_model(target).most_partials(self.items)
        return COUNTER_BYTES + partials * len(self.results) * STATE_BYTES

    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        program, model = self.program, self._model(target)
        extent, scalars, layouts, values = self.resolved(sizes)
        items = math.prod(extent)
        if not items and self.if_empty:
            raise ValueError(self.if_empty)
        known = self._with_unknowns(values, sizes) if self.lengths else tuple(values)
        positive = known[:1] if self.lengths else ()  # an empty extent has no items to fail
        if program.requirements is not True and not holds(program.requirements, known, positive):
            box, unchecked = [0] * (2 * len(extent)), False
        elif program.flat and _packed(layouts, tuple(extent)):
            # As one long row, the items vectorise and unroll however short the last axis is.
            extent = [1] * (len(extent) - 1) + [items]
            row, steps = tuple(extent), (1,) * len(extent)
            layouts = [Layout(each.offset, row, steps) if each.shape else each for each in layouts]
            box, unchecked = [0] * len(extent) + extent, True
        else:
            box = program.interior(known)
            if program.has_boundary:
                unchecked = holds(program.unchecked_valid, known, positive)
            else:
                unchecked = box == [0] * len(extent) + extent

        reduces = bool(self.results)
        if size := program.group_size:
            blocks, threads, grain = model.for_groups(-(-items // size), size, reduces)
        else:
            blocks, threads, grain = model.for_items(items, reduces, program.small)
        flags = ALL_UNCHECKED | THREAD_PER_ITEM * (items <= blocks * threads) if unchecked else 0
        if model.runs_strips and program.gains_by_strips(values):
            flags |= USE_STRIPS
            if not reduces:  # a chunk that is shorter than a strip costs as much as a whole one
                grain += -grain % program.strip
                blocks = -(-items // grain) or 1

        views, results = self.views(layouts, address), []
        for buffer in self.results:
            results.append(first_element(buffer, address, sizes))
        if self.lengths:
            results += [first_element(size.length, address, sizes) for size in self.lengths]
            flags |= NEEDS_ITEMS if self.if_empty else 0
        words = program.layout.pack(space_words(extent, box, grain, flags), views, scalars, results)
        return Bound((blocks, 1, 1), (threads, 1, 1), words)

    def views(self, layouts: list[Layout], address: Callable[[Storage], int]) -> list[Any]:
        """The buffers that are in memory, as `ArgumentLayout.pack` takes them."""
        views = []
        for number, (type, _, unit_stride, private) in enumerate(self.program.buffers):
            if not private:
                offset, shape, strides = layouts[number]
                start = address(self.buffers[number].storage) + offset * type.size
                views.append((start, shape, strides, unit_stride))
        return views

    def error(self, code: int) -> Exception:
        if code == EMPTY_EXTENT:
            return ValueError(self.if_empty)
        part, (error, problem, file, line) = self.program.failed_check(code)
        return error(f'kernel {self.names[part]} {problem} (file "{file}", line {line})')

    def failed_part(self, code: int) -> int:
        if code != EMPTY_EXTENT:
            return self.program.failed_check(code)[0]
        return next(
            k for k, part in enumerate(self.program.parts) if part.summary.kernel.reductions
        )


def first_element(buffer: Buffer, address: Callable[[Storage], int], sizes: Sizes) -> int:
    """The address of a buffer's first element, given that of its storage."""
    return address(buffer.storage) + buffer.layout(sizes).offset * buffer.dtype.itemsize


def _packed(layouts: list[Layout], extent: tuple[int, ...]) -> bool:
    wanted = (extent, packed_strides(extent))
    return all(not layout.shape or layout[1:] == wanted for layout in layouts)
