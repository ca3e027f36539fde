"""Matrix products: large ones by the vendor's BLAS, and the rest as reductions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from runtime.lowlevel import BLAS_DTYPES, matrix_product
from scheduler.arrays.buffer import GraphBuffer, implements
from scheduler.arrays.elementwise import astype, call_ufunc, converted
from scheduler.arrays.lengths import at_capacity, found_length, with_one_length
from scheduler.arrays.operands import Operation, broadcast_shapes, longest, named, spread
from scheduler.arrays.reductions import total

_LEAST_FOR_BLAS = 1 << 21  # multiplications; for fewer, fusing gains more than BLAS does
_THINNEST_FOR_BLAS = 8  # rows or columns
_LEAST_FOR_A_COPY = 1 << 17  # multiplications; fewer would not repay the launch that transposes
_SHORT_SUM = 32  # terms; one item adds up so few quickly, and accurately enough


def _sum_of_products(index: Any, a: Any, b: Any, working: Any, out: Any) -> None:
    row, column, result = a[index[:-1]], b[index[:-2]][:, index[-1]], working(0)
    for k in range(len(row)):
        result = np.add(result, np.multiply(working(row[k]), working(column[k])))
    out[index] = out.dtype.type(result)


def matmul(call: Operation, left: Any, right: Any, *, tf32: bool = False) -> GraphBuffer:
    first, second = call.array(left), call.array(right)
    if not (first.ndim and second.ndim):
        raise ValueError(f"{call.label} takes vectors and matrices: multiply by a scalar with *")
    dtype = np.result_type(first.dtype, second.dtype)
    working = np.dtype(np.float32) if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype
    if first.ndim == second.ndim == 1:
        pair: Any = with_one_length(call, [first, second], 1)
        first, second = pair
    inner = first.shape[-1], second.shape[-min(second.ndim, 2)]
    if inner[0] != inner[1]:
        raise ValueError(f"{call.label}: the shapes {first.shape} and {second.shape} do not fit")
    if second.ndim == 1 or first.ndim == 1:
        row = first if second.ndim == 1 else first[:, None]
        products = call_ufunc(np.multiply, row, second, dtype=working)
        return astype(total(products, -1 if second.ndim == 1 else -2, working), dtype, copy=False)
    batch = broadcast_shapes(first.shape[:-2], second.shape[:-2])
    out = call.result((*batch, first.shape[-2], second.shape[-1]), dtype)
    m, k, n = map(longest, (first.shape[-2], inner[0], second.shape[-1]))
    large = math.prod(map(longest, batch)) * m * k * n >= _LEAST_FOR_BLAS
    broad = large and min(m, n) >= _THINNEST_FOR_BLAS
    by_blas = broad and dtype in BLAS_DTYPES and not found_length((*batch, *second.shape[-2:]))
    if by_blas:
        first, second = (astype(each, dtype, copy=False) for each in (first, second))
    elif k > _SHORT_SUM and not broad:
        few_columns = 1 < n < _THINNEST_FOR_BLAS and m > 1 and m * k * n >= _LEAST_FOR_A_COPY
        return astype(_by_reduction(first, second, working, few_columns), dtype, copy=False)
    a, b = (spread(each, (*batch, *each.shape[-2:])) for each in (first, second))
    assert isinstance(a, GraphBuffer) and isinstance(b, GraphBuffer)
    if by_blas:
        call.add(*matrix_product(at_capacity(a), b, at_capacity(out), call.result, tf32=tf32))
    else:
        call.add(named(_sum_of_products, call.name).command(out.shape, a, b, working.type, out))
    return out


def _by_reduction(a: GraphBuffer, b: GraphBuffer, working: np.dtype[Any], few_columns: bool) -> Any:
    if few_columns:
        # So few columns cannot fill a vector, so each sum runs along rows of `a` and `b.mT`.
        columns = b.mT if b.mT.unit_stride else b.mT.copy()
        pair, axis = (a[..., None, :], columns[..., None, :, :]), -1
    else:
        pair, axis = (a[..., None], b[..., None, :, :]), -2
    return total(call_ufunc(np.multiply, *pair, dtype=working), axis, working)


@implements(np.matmul)
def _matmul(a: Any, b: Any, /, out: Any = None) -> GraphBuffer:
    call = Operation("matmul", a, b, out)
    result = matmul(call, a, b)
    if out is None:
        return result
    target = call.target(out[0])
    if result.shape != target.shape or not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise ValueError(f"{call.label} gives {result!r}, which cannot be stored in {target!r}")
    return converted(call, result, target.dtype, target)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    call = Operation("dot", a, b)
    first, second = call.array(a), call.array(b)
    if not (first.ndim and second.ndim):
        return first * second
    if first.ndim == 1 or second.ndim <= 2:
        return matmul(call, first, second)
    rows = first[(..., *[None] * (second.ndim - 1), slice(None))]  # each meets every matrix
    return matmul(call, rows, second)[..., 0, :]
