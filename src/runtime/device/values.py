"""Host values as people bring them: lists, other widths, any layout, other libraries' tensors."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.device import dlpack
from runtime.streams.pool import host_view

_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


@cache  # NumPy works out a name in Python
def _kind(dtype: np.dtype[Any]) -> int | None:
    return _KINDS["f"] if dtype.name == "bfloat16" else _KINDS.get(dtype.kind)


def check_kind(have: np.dtype[Any], want: np.dtype[Any], what: str) -> None:
    kind, limit = _kind(have), _kind(want)
    if kind is None or limit is None:
        raise TypeError(f"{what} must hold booleans or numbers of up to 64 bits, not {have} values")
    if kind > limit:
        raise TypeError(
            f"{what} is {want}, and {have} values would lose their kind; cast them first"
        )


@cache
def _largest(dtype: np.dtype[Any]) -> float:
    if dtype.kind in "biu":
        return 1 if dtype.kind == "b" else int(np.iinfo(dtype).max)
    info = import_module("ml_dtypes").finfo if dtype.name == "bfloat16" else np.finfo
    return float(info(dtype).max)


def may_overflow(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Whether a finite value could become infinite in the conversion."""
    return target.kind not in "biu" and _largest(source) > _largest(target)


def overflow_error(
    what: str, dtype: np.dtype[Any], value: object = "one of its values"
) -> Exception:
    return ValueError(f"{what} is {dtype}, which cannot hold {value}")


class Converter(NamedTuple):
    """Takes host values for one buffer, which errors call `what`."""

    dtype: np.dtype[Any] | None
    """None if the values keep their own."""
    what: str

    @staticmethod
    def on_device(value: object) -> bool:
        """Whether this is another library's array, in memory that the host cannot read."""
        if describe := getattr(value, "__dlpack_device__", None):
            return describe()[0] not in dlpack.HOST_VISIBLE
        return hasattr(value, "__cuda_array_interface__")

    def as_numpy(self, value: object) -> NDArray[Any]:
        """`value` as NumPy, uncopied where it can be, if its kind converts."""
        dtype, what = self.dtype, self.what
        if type(value) is np.ndarray:
            array = value
        elif isinstance(value, np.ndarray | np.generic):
            if np.ma.is_masked(value):
                raise ValueError(f"{what} has masked values; choose what they are with .filled()")
            array = np.asarray(value)
        elif hasattr(value, "__dlpack__"):
            tensor = dlpack.read(value, None)
            strides = tuple(stride * tensor.dtype.itemsize for stride in tensor.strides)
            array = host_view(
                tensor.address, tensor.shape, tensor.dtype, tensor.owner, strides, True
            )
        else:
            try:
                array = np.asarray(value)
            except ValueError as error:
                raise ValueError(f"{what} is not rectangular: {error}") from None
        if array.dtype == object and array.size and all(type(each) is int for each in array.flat):
            largest = max(array.ravel().tolist(), key=abs)
            if dtype is None or dtype.kind not in "fc" or abs(largest) > _largest(dtype):
                raise ValueError(f"{what} cannot hold an integer of over 64 bits")
            array = array.astype(float)
        if dtype is not None and array.dtype != dtype and array.size:
            check_kind(array.dtype, dtype, what)
        return array

    def store(self, source: NDArray[Any], destination: NDArray[Any]) -> None:
        """Copy values whose kind has been checked, refusing any that does not fit."""
        dtype, what = destination.dtype, self.what
        if source.dtype == dtype or not source.size or np.can_cast(source.dtype, dtype):
            destination[...] = source
        elif dtype.kind in "iu":
            bounds = np.iinfo(dtype)
            for value in (int(source.min()), int(source.max())):
                if not bounds.min <= value <= bounds.max:
                    raise overflow_error(what, dtype, value)
            destination[...] = source
        else:
            _store_quietly(source, destination)
            if np.isinf(destination).any():
                for part in (np.real, np.imag):
                    if (lost := np.isinf(part(destination)) & np.isfinite(part(source))).any():
                        raise overflow_error(what, dtype, source[lost].flat[0])

    @staticmethod
    def plain_scalars(dtype: np.dtype[Any]) -> tuple[frozenset[type], float, float]:
        """The types of number that can simply be stored as a `dtype`, between these bounds."""
        kinds: dict[str, list[type]] = {
            "b": [bool],
            "i": [bool, int],
            "u": [bool, int],
            "f": [bool, int, float],
        }
        if dtype.kind not in kinds:
            return frozenset(), 0, 0
        high = _largest(dtype)
        return frozenset([dtype.type, *kinds[dtype.kind]]), -high * (dtype.kind in "if"), high


@np.errstate(over="ignore")
def _store_quietly(source: NDArray[Any], destination: NDArray[Any]) -> None:
    destination[...] = source
