"""How the host divides a launch into chunks of vectorised loops. It matches launch_host.hpp."""

from __future__ import annotations

import math

from runtime.backends.interface import Dim3
from runtime.language.codegen.launch.geometry import (
    SHORT_AXIS,
    Geometry,
    LaunchCall,
    Tails,
    TileShape,
    parameters,
)
from runtime.model.command import Start

_MOST_CHUNKS = 1024
_VECTOR = 64  # items; a chunk of a multiple of this leaves no scalar tail
_HOST_TILE = 1024  # results; `AXIS_WIDTH` in axis_host.hpp
_HOST_CHUNK = 1 << 14  # elements; less is not worth handing to another thread
_FEW_RESULTS = 8  # too few to fill a vector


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

    def may_restrict(self, shared: bool) -> bool:
        return True

    def entry_point(self, name: str, call: LaunchCall, start: Start, tails: Tails) -> list[str]:
        types, own = tails.around(call)
        return [
            "// A separate function, because compilers honour __restrict__ only on parameters.",
            f"static __attribute__((noinline)) int run(u64* cursor, {parameters(call.types)}) {{",
            f"  return {call.function}(cursor, {call.arguments});",
            "}",
            f'extern "C" int {name}(const char* words, u64* cursor) {{',
            *(f"  const auto w{k} = word<{type}>(words, {k});" for k, type in enumerate(types)),
            f"  if (!run(cursor, {own})) return 0;",
            *(f"  {line}" for line in tails.calls),
            "  return 1;",
            "}",
        ]


def _wanted_chunks(count: int, reduces: bool) -> int:
    """Even a few items are split, as each may be long. Reductions pay a fold for each chunk."""
    return min(max(math.isqrt(count) // 8, 16 if reduces else 64), _MOST_CHUNKS)
