"""`roll` and `pad`: each element comes from a shifted place, with a rule for beyond the edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runtime import Size
from runtime.lowlevel import require
from scheduler.arrays.buffer import GraphBuffer, implements, lacking
from scheduler.arrays.elementwise import as_dtype, common_dtype
from scheduler.arrays.lengths import found_length
from scheduler.arrays.operands import Operand, Operation, Shape, as_tuple, named, ndim_of
from scheduler.arrays.shapes import along, reshape
from scheduler.ir.builder import Moment


def _wrapped(k: Any, length: Any) -> Any:
    return k % length


def _clamped(k: Any, length: Any) -> Any:
    return min(max(k, 0), length - 1)


def _reflected(k: Any, length: Any) -> Any:
    place = k % max(2 * length - 2, 1)
    return min(place, 2 * length - 2 - place)


def _mirrored(k: Any, length: Any) -> Any:
    place = k % (2 * length)
    return min(place, 2 * length - 1 - place)


_PADDINGS = {"wrap": _wrapped, "edge": _clamped, "reflect": _reflected, "symmetric": _mirrored}


@cache
def _reader(mode: str, axes: tuple[int, ...], may_be_empty: bool) -> Callable[..., Any]:
    """A function for kernels that reads `x` at a place which is shifted along these axes."""
    if not axes:
        return lambda x, at, shifts, filler: x[at]
    axis, inner, rule = axes[0], _reader(mode, axes[1:], may_be_empty), _PADDINGS.get(mode)

    def read(x: Any, at: Any, shifts: Any, filler: Any) -> Any:
        k = at[axis] - shifts[axis]
        if rule is not None:
            if may_be_empty:
                require(x.shape[axis] > 0, ValueError, "cannot extend an empty axis")
            k = rule(k, x.shape[axis])
        elif k < 0 or k >= x.shape[axis]:
            return filler
        return inner(x, (*at[:axis], k, *at[axis + 1 :]), shifts, filler)

    return read


def _shift(index: Any, read: Any, x: Any, shifts: Any, filler: Any, out: Any) -> None:
    out[index] = read(x, as_tuple(index), shifts, filler)


def _shifted(
    call: Operation, x: GraphBuffer, mode: str, shifts: Sequence[Any], filler: Any, shape: Shape
) -> GraphBuffer:
    pairs = enumerate(zip(shifts, x.shape, shape, strict=True))
    axes = tuple(k for k, (by, have, need) in pairs if type(by) is not int or by or have != need)
    out, kernel = call.result(shape, x.dtype), named(_shift, "shift")
    may_be_empty = any(isinstance(x.shape[k], Size) and x.shape[k] != shape[k] for k in axes)
    call.add(
        kernel.command(shape, _reader(mode, axes, may_be_empty), x, tuple(shifts), filler, out)
    )
    return out


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> GraphBuffer:
    call = Operation("roll", a, shift)
    x = call.array(a)
    if axis is None:
        return reshape(_roll(reshape(x, -1), shift, 0), x.shape)
    given = shift if isinstance(shift, tuple | list) or np.ndim(shift) else [shift]
    shifts: list[Any] = [0] * x.ndim
    for which, each in np.broadcast(np.arange(len(given)), axis):
        distance, place = call.operand(given[which]), normalize_axis_index(each, x.ndim)
        if common_dtype(distance).kind not in "iu" or ndim_of(distance):
            raise TypeError(f"{call.label} shifts by an integer, not by {distance!r}")
        signed = distance.astype(np.int64) if isinstance(distance, GraphBuffer) else distance
        shifts[place] += int(signed) if isinstance(signed, np.integer) else signed
    return _shifted(call, x, "wrap", shifts, None, x.shape)


class _Padding(NamedTuple):
    """Reads a window of a padded array from what was padded, in a kernel that its reader fuses.

    So a stencil of shifted slices takes one launch, and the padded array is never made.
    """

    x: GraphBuffer
    mode: str
    shifts: list[int]
    filler: Operand
    moments: tuple[Moment, Moment]
    """When `x` and the padded array had their values."""

    def read(self, call: Operation, window: GraphBuffer) -> GraphBuffer:
        origin = window.origin
        if origin is None or not all(
            map(call.builder.is_unchanged, (self.x, window), self.moments)
        ):
            return window
        shifts = [shift - start for shift, start in zip(self.shifts, origin, strict=True)]
        return _shifted(call, self.x, self.mode, shifts, self.filler, window.shape)


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    call = Operation("pad", array)
    x = call.array(array)
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    if any(type(each) is not int or each < 0 for pair in widths for each in pair):
        raise ValueError(f"{call.label} takes widths that are integers, and not negative")
    if mode != "constant" and mode not in _PADDINGS:
        raise lacking(f"np.pad with the mode {mode!r}")
    if found_length(x.shape) and any(widths[0]):
        raise lacking("np.pad along a length that is found on the device")
    if mode != "constant" and any(n == 0 and any(e) for n, e in zip(x.shape, widths, strict=True)):
        raise ValueError(f"{call.label} cannot extend an empty axis in the mode {mode!r}")
    shape = tuple(dim + sum(e) if any(e) else dim for dim, e in zip(x.shape, widths, strict=True))
    values = np.broadcast_to(constant_values, (x.ndim, 2)).tolist()
    filler, shifts = as_dtype(call, values[0][0], x.dtype), [before for before, _ in widths]
    out, builder = _shifted(call, x, mode, shifts, filler, shape), call.builder
    moments = builder.now(x), builder.now(out)
    builder.paddings[out.storage] = _Padding(x, mode, shifts, filler, moments).read
    for axis, (before, after) in enumerate(widths) if np.ndim(constant_values) else ():
        if before:
            out[along(axis, slice(before))] = values[axis][0]
        if after:
            out[along(axis, slice(-after, None))] = values[axis][1]
    return out
