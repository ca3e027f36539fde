"""A matrix product as a back end is given it, and the layouts that a BLAS can take."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

BLAS_DTYPES: tuple[np.dtype[Any], ...] = tuple(
    map(np.dtype, ("float16", ml_dtypes.bfloat16, "float32", "float64", "complex64", "complex128"))
)
"""The two that have 16 bits accumulate in float32."""

MAX_BLAS_LENGTH = 2**31 - 1
"""A BLAS takes lengths and leading dimensions as C ints."""


class Storing(NamedTuple):
    """A matrix as a BLAS describes it: packed lines, each `leading` elements after the last."""

    by_columns: bool
    leading: int


def storing(shape: tuple[int, ...], strides: tuple[int, ...]) -> Storing | None:
    """How the matrices on the last two axes are stored. None if a BLAS cannot take them."""
    for by_columns, across, along in ((False, -2, -1), (True, -1, -2)):
        leading = strides[across] if shape[across] > 1 else shape[along]
        packed = shape[along] <= 1 or strides[along] == 1
        if packed and shape[along] <= leading <= MAX_BLAS_LENGTH:
            return Storing(by_columns, leading)
    return None


class Matrices(NamedTuple):
    """A stack of matrices that has a `storing`. Strides count elements, and are not negative."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class MatrixProduct(NamedTuple):
    """`out = a @ b`, where all three have the same leading axes. Any axis may be empty, but if
    the one that is summed is, `out` is contiguous."""

    a: Matrices
    b: Matrices
    out: Matrices
    dtype: np.dtype[Any]
    tf32: bool
    """Whether float32 factors may be rounded to 10 bits of mantissa, for speed."""
    workspace: int = 0
    """For a GPU: the address of aligned memory that nothing else uses meanwhile."""
    workspace_bytes: int = 0

    def words(self) -> bytes:
        """As the arguments of a launch."""
        numbers = [BLAS_DTYPES.index(self.dtype), self.tf32, self.workspace, self.workspace_bytes]
        for address, shape, strides in (self.a, self.b, self.out):
            numbers += [address, *shape, *strides]
        return struct.pack(f"<{len(numbers)}q", *numbers)

    @classmethod
    def from_words(cls, words: bytes) -> MatrixProduct:
        dtype, tf32, workspace, nbytes, *rest = struct.unpack(f"<{len(words) // 8}q", words)
        rank = len(rest) // 6
        a, b, out = (
            Matrices(each[0], tuple(each[1 : 1 + rank]), tuple(each[1 + rank :]))
            for each in np.reshape(rest, (3, -1)).tolist()
        )
        return cls(a, b, out, BLAS_DTYPES[dtype], bool(tf32), workspace, nbytes)
