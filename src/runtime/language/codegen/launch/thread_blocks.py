"""How a GPU divides a launch into blocks of threads. It matches launch_gpu.hpp."""

from __future__ import annotations

from typing import NamedTuple

from runtime.backends.interface import Dim3
from runtime.language.codegen.emit import braced
from runtime.language.codegen.launch.geometry import (
    AXIS_BLOCK,
    WARP,
    Geometry,
    LaunchCall,
    Tails,
    TileShape,
    parameters,
    power_of_two,
)
from runtime.model.command import Start

_UNROLL = 4
_MOST_BLOCKS = 1 << 21  # times the largest block, this is within HIP's 2^32 threads
# Reductions launch this many blocks for each multiprocessor. The larger numbers divide evenly
# however many blocks are resident at once, which depends on the registers that the kernel uses.
_WAVES, _LONG_WAVES, _AXIS_WAVES = 4, 12, 120
_LONG = 32  # blocks' worth of items for each multiprocessor


def most_threads(reduces: bool) -> int:
    return 512 if reduces else 256


def _many_long(rows: int, length: int) -> bool:
    """Whether splitting the rows gives enough blocks, even though each block takes several."""
    return rows >= 64 and length >= 8192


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
        elif team > WARP and (results >= 16 * self.processors or _many_long(results, length)):
            width = AXIS_BLOCK // WARP  # with rows to spare, a warp to each needs no barrier
        return TileShape(across, width, 8 * self.processors, 4 * _UNROLL * AXIS_BLOCK // width)

    def for_tiles(self, tiles: int, splits: int) -> tuple[Dim3, Dim3]:
        return (min(tiles, _AXIS_WAVES * self.processors), splits, 1), (AXIS_BLOCK, 1, 1)

    def may_restrict(self, shared: bool) -> bool:
        """Whether a pointer can be `__restrict__`. `shared`: a work group writes through it."""
        return not shared  # or the compiler could move a load above a barrier

    def entry_point(self, name: str, call: LaunchCall, start: Start, tails: Tails) -> list[str]:
        """The function `name`, which makes the call and then runs the tails."""
        head = f'extern "C" __global__ void __launch_bounds__({call.bounds}) {name}('
        launch, (types, own) = f"{call.function}({call.arguments});", tails.around(call)
        gates = ["const bool*"] * (start != "plain")
        lines = [f"if (w{len(types)} && !*w{len(types)}) return;"] * len(gates)
        if start != "early" and not tails.calls:
            return braced(f"{head}{parameters([*call.types, *gates])})", [*lines, launch])
        # With __restrict__ on the entry point, a load could move above the wait, or below a tail.
        # Without it, the assembler waits for an item's stores before it loads the next item.
        lines = ["join_chain();"] * (start == "early") + lines
        lines += [f"if (!run({own})) return;", *tails.calls] if tails.calls else [f"run({own});"]
        return [
            f"AB_INLINE auto run({parameters(call.types)}) {{ return {launch} }}",
            *braced(f"{head}{parameters(types + gates)})", lines),
        ]
