"""Running sums, products, minima and maxima; and compaction, which is a running count.

Long rows take two launches. The first folds each span of a row into a table of totals, and the
second scans each span, starting from the totals before it. The order of folding follows from the
layout and the device alone, so every run gives the same bits.
"""

from __future__ import annotations

import math

import numpy as np

from runtime.algorithms.program import BLOCK, Tiling
from runtime.algorithms.rows import (
    ITEMS,
    MOST_UNITS,
    SHORT_ROW,
    RowCommand,
    Temporary,
    check_buffers,
    cut,
    host_width,
    longest,
    place_dtype,
)
from runtime.backends.interface import Target
from runtime.language.codegen.emit import converted, stored_type, value_type
from runtime.language.codegen.launch.geometry import STATE_BYTES, power_of_two
from runtime.language.types import COMPLEX128, FLOAT64, Type, type_of
from runtime.model.buffer import Buffer
from runtime.model.command import LaunchCommand
from runtime.model.size import elements
from runtime.model.storage import Layout

_REDUCERS = {"add": "RunningSum", "multiply": "Prod", "minimum": "Min", "maximum": "Max"}
_SHORT_STRIDED_ROW = 8 * ITEMS  # as `SHORT_ROW`, where each row may have only one thread
# One core scans integers as fast as it can read them, so reading them twice pays only with several.
_CORES_FOR_INTEGERS = 4
_HOST_COLUMNS = 512  # rows that the host scans side by side; `COLUMNS` in scan_host.hpp


class _ScanCommand(RowCommand):
    headers = "scan", "scan_{side}"
    splittable = True

    def tiling(self, target: Target, source: Layout) -> Tiling:
        rows, length = math.prod(source.shape[:-1]), source.shape[-1]
        # Where neighbours in memory belong to different rows, take many rows at once.
        across = rows > 1 and abs(source.strides[-2]) < abs(source.strides[-1])
        # Beyond the square root, folding the earlier totals would outweigh scanning a span.
        splits = math.isqrt(length) if self.splittable else 1
        if target.thread_blocks:
            team = min(power_of_two(-(-length // ITEMS)), BLOCK)  # the threads for each row
            if across:
                team = min(team, max(BLOCK // power_of_two(rows), 1))
            return cut(target, source, BLOCK // team, team * ITEMS, splits)
        if across:
            return cut(target, source, _HOST_COLUMNS, 1, 1)
        if self.source.dtype.kind in "iu" and target.processors < _CORES_FOR_INTEGERS:
            splits = 1
        return cut(target, source, host_width(source), 1, splits)


class _FoldSpans(_ScanCommand):
    launch, operations = "fold_spans", 2.0


class _ScanSpans(_ScanCommand):
    launch, operations = "scan_spans", 8.0


class _ScanWholeRows(_ScanSpans):
    splittable = False


def scan(name: str, source: Buffer, target: Buffer, temporary: Temporary) -> list[LaunchCommand]:
    """As `np.<name>.accumulate(source, axis=-1, dtype=target.dtype, out=target)`.

    `name` is "add", "multiply", "minimum" or "maximum". Floats add and multiply in float64.
    """
    if name not in _REDUCERS:
        raise ValueError(f"scan takes one of {', '.join(_REDUCERS)}, not {name!r}")
    label = f"{name}.accumulate"
    check_buffers(label, [source], [target], source.shape)
    given, wanted = type_of(source.dtype), type_of(target.dtype)
    if given.kind == "c" and wanted.kind != "c":
        raise TypeError(f"{label} cannot convert {source!r} to {target.dtype}")
    if wanted.kind == "c" and name in ("minimum", "maximum"):
        raise TypeError(f"{label} needs values that have an order, not {target.dtype}")
    members = [*_arithmetic(name, given, wanted), "using Output = Accumulated;"]
    if longest(source) <= (SHORT_ROW if source.unit_stride else _SHORT_STRIDED_ROW):
        reads = {"source": source, "totals": None}
        return [_ScanWholeRows(label, reads, {"target": target}, members)]
    totals = _totals(source, temporary)
    return [
        _FoldSpans(f"{label} totals", {"source": source}, {"totals": totals}, members),
        _ScanSpans(label, {"source": source, "totals": totals}, {"target": target}, members),
    ]


def compact(
    mask: Buffer,
    source: Buffer | None,
    target: Buffer,
    count: Buffer,
    temporary: Temporary,
    rest: bool = False,
) -> list[LaunchCommand]:
    """Put `source[mask]` at the start of `target`, and its length in `count`.

    Without a source, the elements are their indices. The others follow in order with `rest`, and
    zeros follow without it.
    """
    name = "partition" if rest else "compact"
    if mask.ndim != 1 or mask.dtype != np.bool_:
        raise TypeError(f"{name} takes a 1-d boolean mask, not {mask!r}")
    if source is not None and source.shape != mask.shape:
        raise ValueError(f"{name}: the mask {mask!r} does not match {source!r}")
    dtype = np.dtype(np.int64) if source is None else source.dtype
    if target.dtype != dtype or count.dtype != np.int64:
        raise TypeError(f"{name} gives {dtype} and an int64 count, not {target!r} and {count!r}")
    check_buffers(name, [mask, source], [target], mask.shape)
    check_buffers(name, [mask, source, target], [count], ())
    counting = _arithmetic("add", type_of(mask.dtype), type_of(place_dtype(mask)))
    members = [*counting, f"using Output = Compacted<{str(rest).lower()}>;"]
    totals = _totals(mask, temporary)
    reads = {"source": mask, "values": source, "totals": totals}
    return [
        _FoldSpans(f"{name} totals", {"source": mask}, {"totals": totals}, members),
        _ScanSpans(name, reads, {"target": target, "count": count}, members),
    ]


def _totals(source: Buffer, temporary: Temporary) -> Buffer:
    """Room for a reducer's state for each span, however the rows are split."""
    rows, splits = elements(source.shape[:-1]), min(math.isqrt(longest(source)), MOST_UNITS) or 1
    return temporary(
        (min(rows * splits, BLOCK * MOST_UNITS) * STATE_BYTES // 8,), np.dtype(np.uint64)
    )


def _arithmetic(name: str, given: Type, wanted: Type) -> list[str]:
    """The members of `Work` that say how to fold, and how to convert on the way in and out."""
    rule, folded = _REDUCERS[name], wanted
    if wanted.kind == "b":
        rule, folded = "Max" if name in ("add", "maximum") else "Min", Type("u", 1)
    elif wanted.kind in "fc" and name in ("add", "multiply"):
        folded = COMPLEX128 if wanted.kind == "c" else FLOAT64
    reducer = f"{rule}<{value_type(folded)}>"
    if reducer == "Prod<f64>":
        reducer = "ScaledProduct"
    value = converted(converted("decode(element)", given, wanted), wanted, folded)
    result = converted("Reducer::result(state)", folded, wanted)
    return [
        f"using Reducer = {reducer};",
        f"static AB_INLINE Reducer::State lift({stored_type(given)} element) {{",
        f"  return Reducer::lift({value});",
        "}",
        f"static AB_INLINE void put_result({stored_type(wanted)}* place, Reducer::State state) {{",
        f"  put(place, {result});",
        "}",
    ]
