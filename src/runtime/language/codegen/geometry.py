"""How a launch is cut into blocks or chunks.

With reducers it depends on the number of items and the device and on nothing else, because it
fixes the order of folding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from runtime.backends.interface import Target

WARP = 32
UNROLL = 4
STATE_BYTES = 16
"""The most that one reducer's partial result takes."""

_MOST_BLOCKS = 1 << 21  # times the largest block, this is within HIP's 2^32 threads
_MOST_CHUNKS = 1024
_VECTOR = 64  # items; a chunk of a multiple of this leaves no scalar tail
# Reductions launch this many blocks for each multiprocessor. The larger number divides evenly
# whether one, two, three or four are resident at once, which depends on the body's registers.
_WAVES, _LONG_WAVES, _LONG = 4, 12, 32


class Geometry(NamedTuple):
    blocks: int
    threads: int
    share: int
    """The items, or groups, that a thread takes at a time."""


def inverses(lengths: Sequence[int]) -> list[int]:
    return [0xFFFFFFFFFFFFFFFF // (length or 1) for length in lengths]


def most_threads(reduces: bool) -> int:
    return 512 if reduces else 256


def for_items(target: Target, items: int, reduces: bool, light: bool) -> Geometry:
    if not target.thread_blocks:
        return _chunks(items, reduces)
    threads, processors = most_threads(reduces), target.processors
    if items <= threads:
        return Geometry(1, max(-(-items // WARP), 1) * WARP, 1)
    if items <= threads // 2 * processors:
        threads //= 2
    # Until every multiprocessor is busy, more blocks beat more items to a thread.
    share = UNROLL if items >= 512 * UNROLL * processors and (light or reduces) else 1
    tiles = -(-items // (threads * share))
    if not reduces:
        return Geometry(min(tiles, _MOST_BLOCKS), threads, share)
    waves = _LONG_WAVES if tiles > _LONG * processors else _WAVES
    rounds = -(-tiles // (waves * processors))
    return Geometry(-(-tiles // rounds), threads, share)


def for_groups(target: Target, items: int, size: int, reduces: bool) -> Geometry:
    groups = -(-items // size)
    if not target.thread_blocks:
        return _chunks(groups, reduces)
    most = _LONG_WAVES * target.processors if reduces else _MOST_BLOCKS
    return Geometry(min(max(groups, 1), most), size, 1)


def most_partials(target: Target, items: int) -> int:
    """A bound on the blocks or chunks of a reduction over up to this many items."""
    if target.thread_blocks:
        return min(items // WARP + 1, _LONG_WAVES * target.processors)
    return _wanted_chunks(items, reduces=True)


def _wanted_chunks(count: int, reduces: bool) -> int:
    """Few items may be much work, so even they are split; less so where a chunk has a fold."""
    return min(max(math.isqrt(count) // 8, 16 if reduces else 64), _MOST_CHUNKS)


def _chunks(count: int, reduces: bool) -> Geometry:
    share = -(-count // _wanted_chunks(count, reduces)) or 1
    if share > _VECTOR:
        share += -share % _VECTOR
    return Geometry(-(-count // share) or 1, 1, share)
