"""From a product of stacks of matrices to the calls of a BLAS, which knows one batch axis."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from runtime.backends.matrices import MAX_BLAS_LENGTH, MatrixProduct, storing


class Operand(NamedTuple):
    """Matrices that are stored by columns, each `stride` elements after the last."""

    address: int
    transposed: bool
    leading: int
    stride: int


class Gemm(NamedTuple):
    """One strided, batched call: `count` times `c = a @ b`, of m x k by k x n once transposed."""

    m: int
    n: int
    k: int
    count: int  # type: ignore[assignment]
    a: Operand
    b: Operand
    c: Operand


class _Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]
    """In the left factor, the right factor and the result."""

    def joined(self, inner: _Axis) -> _Axis | None:
        """One axis that steps through both, if there is one."""
        length = self.length * inner.length
        continues = self.strides == tuple(inner.length * stride for stride in inner.strides)
        return _Axis(length, inner.strides) if continues and length <= MAX_BLAS_LENGTH else None


def gemms(product: MatrixProduct) -> Iterator[Gemm]:
    """The calls for a product that has no empty axis. There is one, unless two batch axes cannot
    be joined."""
    a, b, out = product.a, product.b, product.out
    batch = _batch_axes(product)
    rows = _Axis(out.shape[-2], (a.strides[-2], 0, out.strides[-2]))
    k, n = b.shape[-2:]

    def storings(rows: _Axis) -> list[tuple[bool, int] | None]:
        return [
            storing((rows.length, k), (rows.strides[0], a.strides[-1])),
            storing((k, n), b.strides),
            storing((rows.length, n), (rows.strides[2], out.strides[-1])),
        ]

    # A stack times one matrix is quickest as one tall matrix times that one.
    if batch and not batch[-1].strides[1]:
        taller = batch[-1] if rows.length == 1 else batch[-1].joined(rows)
        if taller and all(storings(taller)):
            rows, batch = taller, batch[:-1]
    *looped, strided = sorted(batch) or [_Axis(1, (0, 0, 0))]
    found = [each for each in storings(rows) if each]
    by_columns = found[2][0]
    for index in itertools.product(*(range(axis.length) for axis in looped)):
        operands = []
        for place, (matrices, (order, leading)) in enumerate(zip((a, b, out), found, strict=True)):
            offset = sum(map(operator.mul, index, [axis.strides[place] for axis in looped]))
            address = matrices.address + offset * product.dtype.itemsize
            operands.append(Operand(address, order != by_columns, leading, strided.strides[place]))
        left, right, result = operands
        if by_columns:
            yield Gemm(rows.length, n, k, strided.length, left, right, result)
        else:  # the BLAS sees each matrix as its transpose, and out.T = b.T @ a.T
            yield Gemm(n, rows.length, k, strided.length, right, left, result)


def _batch_axes(product: MatrixProduct) -> list[_Axis]:
    """As few as will step through the stacks, with the result's longest stride first."""
    strides = zip(product.a.strides, product.b.strides, product.out.strides, strict=True)
    given = [axis for axis in map(_Axis, product.out.shape[:-2], strides) if axis.length > 1]
    axes: list[_Axis] = []
    for axis in sorted(given, key=lambda axis: -axis.strides[2]):
        if axes and (joined := axes[-1].joined(axis)):
            axes[-1] = joined
        else:
            axes.append(axis)
    return axes
