"""Matrix products on the host, by NumPy's BLAS, which has threads of its own."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.backends.host.stream import HostStream
from runtime.backends.interface import Blas, Launch
from runtime.backends.matrices import Matrices, MatrixProduct

_Memory = ctypes.c_char * (1 << 56)  # all that may follow an address
_TILE = 2048  # the rows and columns that are widened at once
_KEEPS_THE_GIL = 500  # `matmul` does, for a result of up to this many elements


class HostBlas(Blas):
    def multiply(self, stream: HostStream, product: MatrixProduct) -> None:  # type: ignore[override]
        stream.push(_prepare(product))

    def bind(self, launch: Launch) -> Callable[[], object]:
        """As for a kernel, so that a product can be a node of a replay."""
        return _prepare(MatrixProduct.from_words(launch.words))


def _prepare(product: MatrixProduct) -> Callable[[], object]:
    dtype = product.dtype
    if 0 in product.out.shape:
        return lambda: None
    a, b, out = (_view(each, dtype) for each in (product.a, product.b, product.out))
    if not a.size:
        return partial(out.fill, 0)
    multiply = _multiply_widened if dtype.itemsize == 2 else _multiply
    return partial(np.errstate(all="ignore")(multiply), a, b, out)  # kernels do not warn either


def _view(matrices: Matrices, dtype: np.dtype[Any]) -> NDArray[Any]:
    address, shape, strides = matrices
    memory = memoryview(_Memory.from_address(address))
    return np.ndarray(shape, dtype, memory, strides=[dtype.itemsize * each for each in strides])


def _multiply(a: NDArray[Any], b: NDArray[Any], out: NDArray[Any]) -> None:
    if out.size > _KEEPS_THE_GIL:
        np.matmul(a, b, out=out)
    else:  # the sums may still be long, and `dot` lets the event loop run
        for index in np.ndindex(out.shape[:-2]):
            out[index] = np.dot(a[index], b[index])


def _multiply_widened(a: NDArray[Any], b: NDArray[Any], out: NDArray[Any]) -> None:
    """The BLAS has no 16-bit types, so work in float32, by tiles that bound the memory taken."""
    if out.ndim == 2:
        a, b, out = a[None], b[None], out[None]
    *outer, count, m, n = out.shape
    k = a.shape[-1]
    at_once = max(_TILE**2 // max(m * k, k * n, m * n), 1)
    tiles = _slices(count, at_once), _slices(m, _TILE), _slices(n, _TILE)
    for index, some, rows, columns in itertools.product(np.ndindex(*outer), *tiles):
        target = out[index][some, rows, columns]
        total, part = np.zeros(target.shape, np.float32), np.empty(target.shape, np.float32)
        for terms in _slices(k, _TILE):
            left, right = a[index][some, rows, terms], b[index][some, terms, columns]
            _multiply(_widened(left), _widened(right), part)
            total += part
        target[...] = total


def _widened(stack: NDArray[Any]) -> NDArray[np.float32]:
    distinct = stack if stack.strides[0] else stack[:1]
    return np.broadcast_to(distinct.astype(np.float32), stack.shape)


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]
