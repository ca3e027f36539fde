"""The indices that a view takes along one axis, which may depend on a size."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import TypeAlias, cast

from runtime.model.size import MAXIMA, Dim, Size, Sizes, minimum, resolve

_Key: TypeAlias = "int | tuple[Dim | None, Dim | None, int]"


@dataclass(frozen=True)
class _SizedRange:
    """A range that depends on a size: the indexing to repeat once the size is known."""

    base: range | Size
    keys: tuple[_Key, ...]
    count: Dim

    def at(self, sizes: Sizes) -> range:
        span = self.base if isinstance(self.base, range) else range(self.base.at(sizes))
        for key in self.keys:
            if isinstance(key, int):
                span = _pick(span, key)
            else:
                span = span[
                    slice(*[None if each is None else resolve(each, sizes) for each in key])
                ]
        return span

    @property
    def bounds(self) -> range:
        """A range that holds this one at every size."""
        starts = [
            key if isinstance(key, int) else -1 if key[2] < 0 else key[0] for key in self.keys
        ]
        if any(isinstance(start, Size) or (start or 0) < 0 for start in starts):
            return self.base if isinstance(self.base, range) else range(self.base.max)
        return self.at(MAXIMA)


Span: TypeAlias = "range | _SizedRange"


def start_of(span: Span) -> int | None:
    """Its first index, if that is the same at every size and the rest follow it one by one."""
    if isinstance(span, range):
        return span.start if span.step == 1 else None
    start = start_of(span.base) if isinstance(span.base, range) else 0
    for key in span.keys:
        skipped = (key[0] or 0) if isinstance(key, tuple) and key[2] == 1 else -1
        if start is None or not isinstance(skipped, int) or skipped < 0:
            return None
        start += skipped
    return start


def all_of(dim: Dim) -> Span:
    return range(dim) if isinstance(dim, int) else _SizedRange(dim, (), dim)


def _pick(span: range, index: int) -> range:
    if not -len(span) <= index < len(span):
        raise IndexError(f"index {index} is out of range for an axis of length {len(span)}")
    return range(span[index], span[index] + 1)


def narrowed(span: Span, key: int | slice) -> Span:
    if isinstance(span, range):
        if isinstance(key, int):
            return _pick(span, key)
        if not (isinstance(key.start, Size) or isinstance(key.stop, Size)):
            return span[key]
        span = _SizedRange(span, (), len(span))
    if isinstance(key, int):
        _pick(span.at(MAXIMA), key)
        return _SizedRange(span.base, (*span.keys, key), 1)
    start, stop = (
        e if e is None or isinstance(e, Size) else operator.index(e) for e in (key.start, key.stop)
    )
    step = 1 if key.step is None else operator.index(key.step)
    if not start and step == 1 and (stop is None or stop == span.count):
        return span
    count = _slice_length(span.count, start, stop, step)
    if count is None:
        raise IndexError(f"the length of {key} along an axis of {span.count} has no simple bound")
    return _SizedRange(span.base, (*span.keys, (start, stop, step)), count)


def _slice_length(count: Dim, start: Dim | None, stop: Dim | None, step: int) -> Dim | None:
    """None if it could fall as a size grows."""
    from_end = stop is None or (isinstance(stop, int) and stop < 0)
    if not step or (step < 0 and (start, stop) != (None, None)):
        return None
    if isinstance(start, int) and start < 0:
        if not from_end:
            return None
        count, start = minimum(count, -start), None
    if stop is not None:
        count = count + stop if from_end else minimum(count, stop)
    try:
        count = cast(Size, count) - (start or 0)
    except (TypeError, ValueError):
        return None
    return ((max(count, 0) if isinstance(count, int) else count) + (abs(step) - 1)) // abs(step)
