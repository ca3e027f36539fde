"""What the two launch models have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

WARP = 32
STATE_BYTES = 16
"""The most that one reducer's partial result takes."""
AXIS_BLOCK = 256
"""The threads in each block of a reduction along axes."""
SHORT_AXIS = 31
"""The host folds rows up to this long side by side, and a fused reduction is unrolled for them."""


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


class LaunchCall(NamedTuple):
    """An entry point's call of a `function` in the headers."""

    types: Sequence[str]
    """Those of the words `w0`, `w1`, ..., which end with the `CONTEXT`."""
    function: str
    arguments: str
    """In terms of those words."""
    bounds: str
    """The arguments of a GPU's `__launch_bounds__`."""


class Tails(NamedTuple):
    """The one-item kernels that a launch runs last.

    Their words come before the launch's own, and their contexts after its context. `calls` are
    statements that name each word `w` and its place among all those.
    """

    types: Sequence[str]
    context_types: Sequence[str]
    calls: Sequence[str]

    def around(self, launch: LaunchCall) -> tuple[list[str], str]:
        """The types of all the words, and the names of those that are the launch's own."""
        own = range(len(self.types), len(self.types) + len(launch.types))
        types = [*self.types, *unrestricted(launch.types), *self.context_types]
        return types, ", ".join(f"w{number}" for number in own)


NO_TAILS = Tails((), (), ())


def unrestricted(types: Sequence[str]) -> list[str]:
    return [type.removesuffix(" __restrict__") for type in types]


def parameters(types: Sequence[str]) -> str:
    return ", ".join(f"{type} w{number}" for number, type in enumerate(types))


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
