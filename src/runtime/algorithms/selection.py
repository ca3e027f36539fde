"""The k largest of each row.

For a small k, each span of a row keeps its best k as it streams through them. The last span to
finish picks among all of those in the workspace, so it is one launch however long the row is.
"""

from __future__ import annotations

from runtime.algorithms.rows import MOST_UNITS, Temporary, longest, most_long_units
from runtime.algorithms.sorting import OrderCommand, check_results, sort_commands
from runtime.backends.interface import Target
from runtime.language.codegen.launch.geometry import STATE_BYTES
from runtime.model.buffer import Buffer
from runtime.model.command import COUNTER_BYTES, LaunchCommand

_MOST_KEPT = 128  # `MOST_KEPT` in keys.hpp
_SHORT_ROW = 128  # too few to keep a block busy, whereas a sort gives it several rows


class _Select(OrderCommand):
    launch, headers, operations = "select_best", ("keys", "select_{side}"), 3.0

    def workspace(self, target: Target) -> int:
        spans = min(most_long_units(self.source), MOST_UNITS)
        return COUNTER_BYTES + spans * self.least * STATE_BYTES


def top_k(
    source: Buffer, values: Buffer | None, places: Buffer | None, temporary: Temporary
) -> list[LaunchCommand]:
    """The largest of each row in descending order, and their indices: as many as the results hold.

    A NaN is largest, and the lower index wins a tie. A row with too few values is a ValueError,
    which for a varying size the run raises.
    """
    result = places if values is None else values
    if result is None or not result.ndim or not isinstance(k := result.shape[-1], int):
        raise ValueError(f"top_k needs a result whose last length is fixed, not {result!r}")
    check_results("top_k", source, values, places, (*source.shape[:-1], k))
    if k > _MOST_KEPT or longest(source) <= _SHORT_ROW:
        return sort_commands("top_k", source, values, places, temporary, k)
    return [_Select("top_k", {"source": source}, {"values": values, "places": places}, k, k=k)]
