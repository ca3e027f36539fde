"""The strides with which the same elements can be seen in another shape."""

from __future__ import annotations

from collections.abc import Sequence


def reshaped(
    shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int]
) -> tuple[int, ...] | None:
    """For as many elements in the same C order. None if only a copy can have that shape."""
    if 0 in shape:
        return (1,) * len(wanted)
    # From the last axis: runs of elements that are evenly spaced, each as its count and its stride.
    runs: list[tuple[int, int]] = []
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and runs[-1][0] * runs[-1][1] == stride:
            runs[-1] = runs[-1][0] * length, runs[-1][1]
        elif length != 1:
            runs.append((length, stride))
    result, (left, stride) = [], runs.pop(0) if runs else (1, 1)
    for length in reversed(wanted):
        if left == 1 and runs:
            left, stride = runs.pop(0)
        if left % length:
            return None
        result.append(stride)
        left, stride = left // length, stride * length
    return tuple(reversed(result))


def repeated(
    shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int]
) -> tuple[int, ...]:
    """For a shape that it broadcasts to."""
    new = len(wanted) - len(shape)
    kept = zip(shape, strides, wanted[new:], strict=True)
    return (0,) * new + tuple(stride if have == need else 0 for have, stride, need in kept)
