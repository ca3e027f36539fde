"""The two launch models: blocks of threads on a GPU, and chunks of vectorised loops on the host.

Each says how a launch is divided and writes its entry point, to match launch_gpu.hpp or
launch_host.hpp. The division fixes a reduction's order of folding, so with reducers it depends only
on the number of items and on the device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from runtime.backends.interface import Dim3, Target

WARP = 32
STATE_BYTES = 16
"""The most that one reducer's partial result takes."""
AXIS_BLOCK = 256
"""The threads in each block of a reduction along axes."""
SHORT_AXIS = 31
"""The host folds rows up to this long side by side, and a fused reduction is unrolled for them."""

_UNROLL = 4
_MOST_BLOCKS = 1 << 21  # times the largest block, this is within HIP's 2^32 threads
# Reductions launch this many blocks for each multiprocessor. The larger numbers divide evenly
# however many blocks are resident at once, which depends on the registers that the kernel uses.
_WAVES, _LONG_WAVES, _AXIS_WAVES = 4, 12, 120
_LONG = 32  # blocks' worth of items for each multiprocessor
_MOST_CHUNKS = 1024
_VECTOR = 64  # items; a chunk of a multiple of this leaves no scalar tail
_HOST_TILE = 1024  # results; `AXIS_WIDTH` in axis_host.hpp
_HOST_CHUNK = 1 << 14  # elements; less is not worth handing to another thread
_FEW_RESULTS = 8  # too few to fill a vector


class Geometry(NamedTuple):
    blocks: int
    threads: int
    grain: int
    """The items, or work groups, that a thread takes at a time."""


class TileShape(NamedTuple):
    """How to cut up a reduction along axes. See `Tiling` in reducers.hpp."""

    across: bool
    width: int
    wanted_blocks: int
    least_span: int


def most_threads(reduces: bool) -> int:
    return 512 if reduces else 256


class ThreadBlocks(NamedTuple):
    """A GPU's model. `HostChunks` has the same methods."""

    processors: int
    side: str = "gpu"
    """The suffix of its headers' names."""
    runs_strips: bool = False
    """Whether it can run neighbouring items in lockstep. See analysis/lockstep.py."""

    def for_items(self, items: int, reduces: bool, small: bool) -> Geometry:
        threads, processors = most_threads(reduces), self.processors
        if items <= threads:
            return Geometry(1, max(-(-items // WARP), 1) * WARP, 1)
        if items <= threads // 2 * processors:
            threads //= 2
        # Until every multiprocessor is busy, more blocks beat more items to a thread.
        grain = _UNROLL if items >= 512 * _UNROLL * processors and (small or reduces) else 1
        tiles = -(-items // (threads * grain))
        if not reduces:
            return Geometry(min(tiles, _MOST_BLOCKS), threads, grain)
        waves = _LONG_WAVES if tiles > _LONG * processors else _WAVES
        rounds = -(-tiles // (waves * processors))
        return Geometry(-(-tiles // rounds), threads, grain)

    def for_groups(self, groups: int, size: int, reduces: bool) -> Geometry:
        most = _LONG_WAVES * self.processors if reduces else _MOST_BLOCKS
        return Geometry(min(max(groups, 1), most), size, 1)

    def most_partials(self, items: int) -> int:
        """The most blocks in a reduction over up to this many items."""
        return min(items // WARP + 1, _LONG_WAVES * self.processors)

    def tile_shape(self, results: int, length: int, across: bool) -> TileShape:
        team = min(power_of_two(-(-length // _UNROLL)), AXIS_BLOCK)  # the threads for each result
        width = AXIS_BLOCK // team
        if across:
            # At least a warp wide, and wider while that leaves enough tiles: a team costs barriers.
            spare = min(power_of_two(results // (8 * self.processors)), AXIS_BLOCK)
            width = max(width, min(power_of_two(results), WARP), spare)
        elif team > WARP and results >= 16 * self.processors:
            width = AXIS_BLOCK // WARP  # with rows to spare, a warp to each needs no barrier
        return TileShape(across, width, 8 * self.processors, 4 * _UNROLL * AXIS_BLOCK // width)

    def for_tiles(self, tiles: int, splits: int) -> tuple[Dim3, Dim3]:
        return (min(tiles, _AXIS_WAVES * self.processors), splits, 1), (AXIS_BLOCK, 1, 1)

    def may_restrict(self, shared: bool, chained: bool) -> bool:
        """Whether a pointer can be `__restrict__`. `shared`: a work group writes through it."""
        # The compiler could move a load above a barrier, or above the wait for the previous kernel.
        return not (shared or chained)

    def entry_point(
        self, name: str, types: Sequence[str], launch: str, call: str, threads: int, chained: bool
    ) -> list[str]:
        """The function `name`. It takes words `w0`, `w1`, ... and calls `launch(call)`."""
        return [
            f'extern "C" __global__ void __launch_bounds__({threads}) {name}(',
            f"    {_parameters(types)}) {{",
            *(["  join_chain();"] * chained),
            f"  {launch}({call});",
            "}",
        ]


class HostChunks:
    side, runs_strips = "host", True

    def for_items(self, items: int, reduces: bool, small: bool) -> Geometry:
        grain = -(-items // _wanted_chunks(items, reduces)) or 1
        if grain > _VECTOR:
            grain += -grain % _VECTOR
        return Geometry(-(-items // grain) or 1, 1, grain)

    def for_groups(self, groups: int, size: int, reduces: bool) -> Geometry:
        return self.for_items(groups, reduces, small=False)

    def most_partials(self, items: int) -> int:
        return _wanted_chunks(items, reduces=True)

    def tile_shape(self, results: int, length: int, across: bool) -> TileShape:
        across = length <= SHORT_AXIS or (across and results >= _FEW_RESULTS)
        rows = max(_HOST_CHUNK // (length or 1), _FEW_RESULTS)
        width = _HOST_TILE if across else min(rows, _HOST_TILE)
        return TileShape(across, width, 64, _HOST_CHUNK // min(width, results or 1))

    def for_tiles(self, tiles: int, splits: int) -> tuple[Dim3, Dim3]:
        return (tiles * splits, 1, 1), (1, 1, 1)

    def may_restrict(self, shared: bool, chained: bool) -> bool:
        return True

    def entry_point(
        self, name: str, types: Sequence[str], launch: str, call: str, threads: int, chained: bool
    ) -> list[str]:
        plain = [type.removesuffix(" __restrict__") for type in types]
        words = [f"word<{type}>(words, {number})" for number, type in enumerate(plain)]
        return [
            "// A separate function, because compilers honour __restrict__ only on parameters.",
            f"static __attribute__((noinline)) int run(u64* cursor, {_parameters(types)}) {{",
            f"  return {launch}(cursor, {call});",
            "}",
            f'extern "C" int {name}(const char* words, u64* cursor) {{',
            f"  return run(cursor, {', '.join(words)});",
            "}",
        ]


LaunchModel = ThreadBlocks | HostChunks


def launch_model(target: Target) -> LaunchModel:
    return _model(target.thread_blocks, target.processors)


@cache
def _model(thread_blocks: bool, processors: int) -> LaunchModel:
    return ThreadBlocks(processors) if thread_blocks else HostChunks()


def _parameters(types: Sequence[str]) -> str:
    return ", ".join(f"{type} w{number}" for number, type in enumerate(types))


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _wanted_chunks(count: int, reduces: bool) -> int:
    """Even a few items are split, as each may be long. Reductions pay a fold for each chunk."""
    return min(max(math.isqrt(count) // 8, 16 if reduces else 64), _MOST_CHUNKS)
