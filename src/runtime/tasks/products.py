"""Large matrix products. The device's BLAS computes them, but for a GPU's short ones."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from runtime.backends.interface import BLAS_ENTRY, Stream, Target
from runtime.backends.matrices import (
    BLAS_DTYPES,
    MAX_BLAS_LENGTH,
    Matrices,
    MatrixProduct,
    storing,
)
from runtime.device.host_command import HostCommand, Placement, enqueue_on_stream
from runtime.device.resources import Resources
from runtime.kernels.primitives import copy, fill
from runtime.kernels.short_product import is_short, short_product
from runtime.model.buffer import Buffer
from runtime.model.command import Bound, LaunchCommand, Program, RowAxis, RunCommand, Start
from runtime.model.opaque import read, write
from runtime.model.size import MAXIMA, Size, Sizes, elements, resolve, variables
from runtime.model.storage import Shape, Storage
from runtime.streams.host_step import HostStep
from runtime.tasks.recording import Recorder

__all__ = ["BLAS_DTYPES", "matrix_product"]

_MakeTemporary: TypeAlias = Callable[[Shape, np.dtype[Any]], Buffer]

# A GPU's BLAS splits long sums among its processors, and keeps their partial results in the
# workspace. The bounds are what the vendors advise for their older and their newer GPUs.
_LEAST_WORKSPACE, _MOST_WORKSPACE = 4 << 20, 32 << 20
_WORKSPACE_BYTES_PER_ELEMENT = 64

_MOST_PADDED_TERMS = 1 << 30
"""The multiplications that a GPU may waste in each run, to save a recording for each size."""

_ROWS_FOR_A_COPY = 16
"""A result this many times larger than `b` repays transposing `b` for a `ShortProduct`."""


def matrix_product(
    a: Buffer, b: Buffer, out: Buffer, temporary: _MakeTemporary, *, tf32: bool = False
) -> list[RunCommand]:
    """The commands, in order, for `out[...] = a @ b`.

    The three have one of the `BLAS_DTYPES`, and equal axes before their last two. They may be any
    views, and may overlap. With `tf32`, a GPU may round float32 factors to 10 bits of mantissa.
    """
    _check(a, b, out)
    if not elements(out.shape):
        return []
    if not elements(a.shape):
        return [fill(out, 0)]
    commands: list[RunCommand] = []

    def packed(view: Buffer) -> Buffer:
        if _suits_blas(view):
            return view
        commands.append(copy(view, spare := temporary(view.shape, view.dtype)))
        return spare

    a, b = (_restacked(each, packed) for each in (a, b))
    direct = (
        _suits_blas(out)
        and not (out.overlaps(a) or out.overlaps(b))
        and (out.contiguous or isinstance(a.shape[-1], int))  # see `MatrixProduct`
        and not out.storage.resident  # a run that has failed can skip a copy, but not a BLAS
    )
    result = out if direct else temporary(out.shape, out.dtype)
    wanted = Target.aligned(_WORKSPACE_BYTES_PER_ELEMENT * elements(out.shape))
    nbytes = min(max(wanted, _LEAST_WORKSPACE), _MOST_WORKSPACE)
    workspace = temporary((nbytes,), np.dtype(np.uint8))
    in_rows = None
    if is_short(a, result):
        if b.unit_stride:
            in_rows = b
        elif resolve(a.shape[0]) >= _ROWS_FOR_A_COPY * resolve(a.shape[1]):
            commands.append(copy(b, in_rows := temporary(b.shape, b.dtype)))
    commands.append(Product(_Operands(a, b, result, tf32), workspace, in_rows))
    return commands if direct else [*commands, copy(result, out)]


def _check(a: Buffer, b: Buffer, out: Buffer) -> None:
    what = f"the product of {a!r} and {b!r} into {out!r}"
    if not (a.dtype == b.dtype == out.dtype and out.dtype in BLAS_DTYPES):
        raise TypeError(f"{what} needs one dtype, among {', '.join(map(str, BLAS_DTYPES))}")
    stack, k = out.shape[:-2], a.shape[-1:]
    shapes = (*out.shape[:-1], *k), (*stack, *k, *out.shape[-1:])
    if out.ndim < 2 or (a.shape, b.shape) != shapes:
        raise ValueError(f"{what} needs the shapes (..., m, k), (..., k, n) and (..., m, n)")
    if max(map(resolve, a.shape + b.shape)) > MAX_BLAS_LENGTH:
        raise ValueError(f"{what} has an axis beyond the limit of {MAX_BLAS_LENGTH:,}")
    if out.readonly:
        raise ValueError(f"{what} would write a buffer that is read-only")


def _suits_blas(view: Buffer) -> bool:
    """What holds with the sizes at their maxima holds at all others, since no stride falls as a
    size grows, and the lines of a matrix never come to overlap."""
    _, shape, strides = view.layout()
    return not view.is_reversed and storing(shape, strides) is not None


def _restacked(view: Buffer, change: Callable[[Buffer], Buffer]) -> Buffer:
    """`view`, with `change` applied to one of each matrix that it repeats by broadcasting."""
    frame = view.frame
    if not frame or frame.kind != "broadcast":
        return change(view)
    base, matrix = frame.base, view.shape[-2:]
    if not view.same_view(base.broadcast_to(frame.shape)):
        return change(view)
    if base.shape[-2:] == matrix:
        return _restacked(base, change).broadcast_to(view.shape)
    return change(base.broadcast_to((*base.shape[:-2], *matrix))).broadcast_to(view.shape)


def _stays_in_place(view: Buffer) -> bool:
    """Whether each element has one address at all sizes, so that larger ones only add others."""
    if view.fixed:
        return True
    if view.layout().offset or variables((view.frame or view.storage).shape[1:]):
        return False
    return not view.frame or _stays_in_place(view.frame.base)


class _Operands(NamedTuple):
    a: Buffer
    b: Buffer
    out: Buffer
    tf32: bool

    def terms(self, sizes: Sizes) -> int:
        return elements((*self.out.shape, self.a.shape[-1]), sizes)

    def cost(self, sizes: Sizes) -> float:
        """A BLAS works through about 32 bytes of terms in the time of a simple operation."""
        moved = sum(elements(each.shape, sizes) for each in (self.a, self.b, self.out))
        return moved + self.terms(sizes) * max(self.out.dtype.itemsize, 4) / 32

    def at(self, address: Callable[[Storage], int], sizes: Sizes) -> MatrixProduct:
        def located(view: Buffer) -> Matrices:
            offset, shape, strides = view.layout(sizes)
            first = address(view.storage) + offset * view.dtype.itemsize
            return Matrices(first, shape, tuple(map(abs, strides)))  # one element may be reversed

        a, b, out = map(located, (self.a, self.b, self.out))
        return MatrixProduct(a, b, out, self.out.dtype, self.tf32)


class _BlasProgram:
    """Loading it opens the library, so that a missing one is found when a plan compiles."""

    entry = BLAS_ENTRY

    def source(self, target: Target, start: Start = "plain") -> str:
        return ""


_BLAS = _BlasProgram()


class Product(HostCommand):
    """A call of the BLAS. A GPU's replay records it, and otherwise it is a host step.

    Given `in_rows`, which has the values of `b` with each row packed, a GPU's plan runs a
    `ShortProduct` in its place. Nothing reads `in_rows` on the host, so a copy into it is pruned.
    """

    caption = "matrix product"
    awaited = opaque = False
    captured = True

    def __init__(
        self, operands: _Operands, workspace: Buffer, in_rows: Buffer | None = None
    ) -> None:
        a, b, out, _ = self._operands = operands
        factors = (a, b) if in_rows is None or in_rows is b else (a, b, in_rows)
        super().__init__("product", [*map(read, factors), write(out), write(workspace)])
        self._workspace, self._in_rows, self.overwrites = workspace, in_rows, self.replaces

    @property
    def recorded_sizes(self) -> frozenset[Size]:
        return frozenset() if self._can_be_padded() else self.variables

    def _can_be_padded(self) -> bool:
        """Whether one recording at the largest sizes can serve all runs. The rows beyond a run's
        own are then junk, in memory that is reserved for them, and affect no others."""
        a, b, out, _ = self._operands
        return (
            isinstance(a.shape[-1], int)
            and out.whole
            and all(map(_stays_in_place, (a, b, out)))
            and self._operands.terms(MAXIMA) <= _MOST_PADDED_TERMS
        )

    def for_target(self, target: Target) -> RunCommand:
        """The form of it that a plan should run."""
        if target.thread_blocks and self._in_rows is not None:
            return short_product(self._operands.a, self._in_rows, self._operands.out, target)
        return self if target.driver_streams else _ProductLaunch(self._operands)

    def cost(self, sizes: Sizes) -> float:
        return self._operands.cost(sizes)

    def keeps_rows_apart(self, size: Size, axis_of: RowAxis) -> bool:
        a, b, _, _ = self._operands
        return axis_of(a) != a.ndim - 1 and axis_of(b) != b.ndim - 2

    def needs_results(self, target: Target) -> bool:
        return False

    def helpers(self, target: Target) -> list[Program]:
        return [_BLAS]

    def with_private_reads(self, private: Callable[[Buffer, bool], Buffer]) -> Product:
        """A recording needs addresses that stay the same. A BLAS can be trusted with the rest.

        `for_target` has come first, so the result has no more use for `in_rows`.
        """
        known: list[tuple[Buffer, Buffer]] = []  # so that `x @ x.T` takes one copy

        def at_fixed_address(view: Buffer) -> Buffer:
            if view.strides[-2] < view.strides[-1] and resolve(view.shape[-2]) > 1:
                turned = _transposed(view)  # a copy is quickest in the order of memory
                return view if (moved := in_order(turned)) is turned else _transposed(moved)
            return in_order(view)

        def in_order(view: Buffer) -> Buffer:
            for earlier, moved in known:
                if earlier.same_view(view):
                    return view if moved is earlier else moved
            known.append((view, private(view, False)))
            return known[-1][1]

        a, b, out, tf32 = self._operands
        a, b = (_restacked(each, at_fixed_address) for each in (a, b))
        return Product(_Operands(a, b, out, tf32), self._workspace)

    def recorder(self, resources: Resources, node: Hashable) -> Recorder:
        return Recorder(resources, self._call, self.writes)

    def run(self, step: HostStep, placement: Placement, may_write: Callable[[], bool]) -> None:
        if may_write():
            enqueue_on_stream(step, partial(self._call, placement=placement))

    def _call(self, stream: Stream, placement: Placement) -> None:
        resources, locate, sizes = placement
        product = self._operands.at(lambda storage: locate(storage)[0], sizes)
        room = self._workspace.storage
        product = product._replace(workspace=locate(room)[0], workspace_bytes=room.nbytes())
        resources.device.blas().multiply(stream, product)


def _transposed(view: Buffer) -> Buffer:
    return view.transpose(*range(view.ndim - 2), -1, -2)


class _ProductLaunch(LaunchCommand):
    """A product on the host, whose streams and replays call the BLAS as they would a kernel. So it
    needs no host step, no fixed addresses and no workspace."""

    name, opaque, program = "product", False, _BLAS

    def __init__(self, operands: _Operands) -> None:
        self._operands = operands
        self.reads, self.writes = (operands.a, operands.b), (operands.out,)
        self.overwrites = self.writes if operands.out.exact else ()

    def cost(self, sizes: Sizes) -> float:
        return self._operands.cost(sizes)

    def bind(self, target: Target, address: Callable[[Storage], int], sizes: Sizes) -> Bound:
        return Bound((1, 1, 1), (1, 1, 1), self._operands.at(address, sizes).words())
