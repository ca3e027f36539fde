"""Functions that kernels may call, which also run in plain Python, and the type of a work group."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray


class Group(Protocol):
    """The annotation for the first parameter of a kernel that runs over `WorkGroups`."""

    rank: int
    size: int
    rank_in_group: int
    active_count: int
    is_device: bool

    def __iter__(self) -> Iterator[int]:
        """The indices of the items that this thread runs."""

    def active_item(self, k: int) -> int:
        """The index of one of those, for `k` below `active_count`."""

    def barrier(self) -> None:
        """Wait for all of the group's threads."""

    def local(self, count: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An array that the group's items share, which is zero when the group starts."""


def _update(change: np.ufunc, buffer: Any, index: Any, value: Any) -> Any:
    old = buffer[index]
    if change is not np.add and buffer.dtype.kind in "iu":
        value = buffer.dtype.type(int(value))  # a sum may wrap, but a minimum or maximum may not
    with np.errstate(over="ignore"):
        buffer[index] = change(old, np.asarray(value).astype(buffer.dtype))
    return old


def atomic_add(buffer: Any, index: Any, value: Any) -> Any:
    """Add to `buffer[index]` as one indivisible step, and return what it held before."""
    return _update(np.add, buffer, index, value)


def atomic_min(buffer: Any, index: Any, value: Any) -> Any:
    """Lower `buffer[index]` to `value` if that is less, and return what it held before."""
    return _update(np.minimum, buffer, index, value)


def atomic_max(buffer: Any, index: Any, value: Any) -> Any:
    """Raise `buffer[index]` to `value` if that is more, and return what it held before."""
    return _update(np.maximum, buffer, index, value)


def store_checked(buffer: Any, index: Any, value: Any) -> None:
    """For `copy` and `fill`. In a kernel, any value beyond the dtype's range is an error."""
    buffer[index] = value


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` for floats of one dtype. A kernel rounds it once, if the device can."""
    return a * b + c


def require(condition: Any, error: type[Exception], problem: str) -> None:
    """An `assert` that raises another error, and that `python -O` keeps."""
    if not condition:
        raise error(problem)


def steer(handle: Any, value: Any) -> None:
    """Tell the native graph's loop with this handle whether to run its body again."""
