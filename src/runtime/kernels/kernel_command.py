"""One launch of a kernel, or of several that have been fused."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from runtime.backends.interface import Target
from runtime.language.analysis.linear import holds
from runtime.language.codegen import geometry
from runtime.language.codegen.program import KernelProgram
from runtime.limits import MAX_GROUP_SIZE
from runtime.model.buffer import Buffer, Layout, Shape, Storage, as_shape, packed_strides
from runtime.model.command import COUNTER_BYTES, Bound, LaunchCommand
from runtime.model.size import MAXIMA, Dim, Size, Sizes, elements, least, variables


@dataclass(frozen=True)
class WorkGroups:
    """An extent of `count` items, in groups of `size` that share local memory and barriers."""

    count: Dim
    size: int

    def __post_init__(self) -> None:
        size = operator.index(self.size)
        if size % geometry.WARP or not 0 < size <= MAX_GROUP_SIZE:
            raise ValueError(
                f"a work group's size is a multiple of {geometry.WARP} "
                f"up to the limit of {MAX_GROUP_SIZE}, not {size}"
            )
        object.__setattr__(self, "count", as_shape([self.count])[0])
        object.__setattr__(self, "size", size)


class KernelCommand(LaunchCommand):
    """Made by `Kernel.command` and by `fuse`. It holds no Python function, and pickles."""

    opaque, guardable = False, True
    program: KernelProgram

    def __init__(
        self,
        program: KernelProgram,
        shape: Shape,
        buffers: Sequence[Buffer],
        scalars: Sequence[Any],
        targets: Sequence[Buffer],
        if_empty: str | None = None,
    ) -> None:
        """`if_empty` is the message of the ValueError that an empty extent gives, if it does."""
        self.program = program
        self.name = program.name
        self.shape = shape
        self.buffers = buffers
        self.scalars = scalars
        self.targets = targets
        self.if_empty = if_empty
        self.reads = tuple([buffers[slot] for slot in program.read])
        self.writes = (*[buffers[slot] for slot in program.written], *targets)

    @property
    def extent(self) -> Shape | WorkGroups:
        size = self.program.group_size
        return WorkGroups(self.shape[0], size) if size else self.shape

    @property
    def names(self) -> tuple[str, ...]:
        """The kernels that it runs, in order."""
        return self.program.names

    @property
    def fusable(self) -> bool:  # type: ignore[override]
        tree = self.program.parts[0].body.tree
        return not (tree.group_size or tree.fastmath)

    @property
    def words(self) -> int:
        """What its scalars and reducers count against the limit on arguments."""
        return self.program.words

    @property
    def overwrites(self) -> tuple[Buffer, ...]:  # type: ignore[override]
        shape = self.shape
        some = all(isinstance(dim, int) and dim for dim in shape)
        stored = [self.buffers[slot] for slot in self.program.overwritten]
        return (*[b for b in stored if b.shape == shape or (some and not b.ndim)], *self.targets)

    @property
    def may_fail(self) -> bool:  # type: ignore[override]
        values = [*(self.shape or (1,)), *self.scalars]
        for buffer in self.buffers:
            values += buffer.shape
        return 0 not in self.shape and not holds(self.program.safe, tuple(values), self.shape)

    @property
    def variables(self) -> frozenset[Size]:
        own = variables([*self.shape, *self.scalars])
        return own.union(*[b.variables for b in (*self.buffers, *self.targets) if not b.fixed])

    def pointwise(self, buffer: Buffer) -> bool:
        """Whether each item touches only its own element of `buffer`, and that is never missing."""
        slots = [slot for slot, each in enumerate(self.buffers) if each.same_view(buffer)]
        if not buffer.ndim or not slots or self.program.scattered.intersection(slots):
            return False
        return buffer.shape == self.shape or all(
            least(0, [(have, 1), (need, -1)], self.shape) >= 0
            for have, need in zip(buffer.shape, self.shape, strict=True)
        )

    def _resolved(self, sizes: Sizes) -> tuple[list[int], list[Any]]:
        extent = [dim.at(sizes) if isinstance(dim, Size) else dim for dim in self.shape]
        scalars = [each.at(sizes) if isinstance(each, Size) else each for each in self.scalars]
        return extent or [1], scalars

    def cost(self, sizes: Sizes = MAXIMA) -> float | None:
        extent, scalars = self._resolved(sizes)
        values = extent + scalars
        for buffer in self.buffers:
            values += buffer.layout(sizes).shape
        each = self.program.item_cost(values)
        return None if each is None else float(each * math.prod(extent))

    def workspace(self, target: Target) -> int:
        if not self.targets:
            return 0
        partials = geometry.most_partials(target, elements(self.shape))
        return COUNTER_BYTES + partials * len(self.targets) * geometry.STATE_BYTES

    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        program = self.program
        extent, scalars = self._resolved(sizes)
        items = math.prod(extent)
        if not items and self.if_empty:
            raise ValueError(self.if_empty)
        layouts = [buffer.layout(sizes) for buffer in self.buffers]
        values = extent + scalars
        for layout in layouts:
            values += layout.shape
        if program.flat and _packed(layouts, tuple(extent)):
            # As one long row, the items vectorise and unroll however short the last axis is.
            extent = [1] * (len(extent) - 1) + [items]
            row, steps = tuple(extent), (1,) * len(extent)
            layouts = [Layout(each.offset, row, steps) if each.shape else each for each in layouts]
            box, settled = [0] * len(extent) + extent, True
        else:
            box = program.interior(values)
            if program.edges:
                settled = holds(program.settled, tuple(values), ())
            else:
                settled = box == [0] * len(extent) + extent

        words: list[Any] = []
        for buffer, slot, (offset, shape, strides) in zip(
            self.buffers, program.slots, layouts, strict=True
        ):
            if not slot.private:
                words.append(address(buffer.storage) + offset * slot.type.size)
                words += shape
                words += strides[:-1] if slot.unit_stride else strides
        words += scalars
        for buffer in self.targets:
            offset = buffer.layout(sizes).offset
            words.append(address(buffer.storage) + offset * buffer.dtype.itemsize)

        reduces = program.reducers > 0
        if program.group_size:
            blocks, threads, share = geometry.for_groups(target, items, program.group_size, reduces)
        else:
            blocks, threads, share = geometry.for_items(target, items, reduces, program.light)
        if target.thread_blocks:
            cover = settled + (settled and items <= blocks * threads)
        else:
            cover = settled + 2 * program.runs_strips(values)
        space = (*extent, *geometry.inverses(extent), *box, share, cover)
        packed = program.layout.pack(*space, *words)
        return Bound((blocks, 1, 1), (threads, 1, 1), packed)

    def error(self, code: int) -> Exception:
        kernel, site = self.program.site(code)
        return IndexError(
            f"kernel {kernel} indexed {site.buffer!r} out of range "
            f'(file "{site.file}", line {site.line})'
        )


def _packed(layouts: list[Layout], extent: tuple[int, ...]) -> bool:
    wanted = (extent, packed_strides(extent))
    return all(not layout.shape or layout[1:] == wanted for layout in layouts)
