"""Rows as tables and as a chart."""

import itertools
import os
import platform
from importlib.metadata import distributions
from statistics import geometric_mean

from matplotlib import rc_context
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.harness import OURS, STAGES, Entry
from runtime import Runner

PACKAGES = "numpy", "numba", "dask", "cupy", "torch", "jax", "cuda-bindings"
VERDICTS = {True: "met", False: "MISSED", None: ""}


async def describe_machine(policy):
    async with Runner(policy) as runner:
        device = f"{runner.device.name} (`{runner.policy}`)"
    installed = {each.name.lower().partition("-cuda")[0]: each.version for each in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    cores = len(os.sched_getaffinity(0))
    return f"{device}, {cores} CPU cores, Python {platform.python_version()}, {versions}."


def tables(rows, style):
    columns = ["Work", "Contestant", "Value"]
    sections = {
        "Against the fastest peer": (
            ["Work", "Ours", "Fastest awaited peer", "Ratio", "Fastest inline peer", "Ratio"],
            [_against_peers(row) for row in rows if row.size],
        ),
        "Targets": (["Work", "Target", "Measured", ""], list(_targets(rows))),
        "What each stage gains": (
            ["Work", "One stream, unfused", "Streams", "Replay", "Fusion and other passes", "Ours"],
            [_gains(row) for row in rows if f"{OURS}, replay" in row.entries],
        ),
        "Other figures": (columns, list(_measurements(row for row in rows if not row.size))),
        "Every contestant": (columns, list(_measurements(row for row in rows if row.size))),
    }
    return "\n\n".join(
        f"### {title}\n\n{tabulate(lines, headers, style, disable_numparse=True)}"
        for title, (headers, lines) in sections.items()
        if lines
    )


def _figure(value, unit):
    if value is None:
        return "failed"
    if unit == "µs" and value >= 1e4:
        value, unit = value / 1e3, "ms"
    return f"{value:,.0f} {unit}" if abs(value) >= 100 else f"{value:.3g} {unit}"


def _value(row, name):
    return _figure(row.entries.get(name, Entry("ours", None)).value, row.unit)


def _times(ratio):
    return "" if ratio is None else f"{ratio:.2f}x"


def _against_peers(row):
    line = [row.work, _value(row, OURS)]
    for role in "awaited", "inline":
        name, _ = row.fastest(role=role)
        peer = f"{name.removesuffix(', inline')}: {_value(row, name)}" if name else ""
        line += [peer, _times(row.ratio(role=role))]
    return line


def _gains(row):
    names = [*(f"{OURS}, {stage}" for stage in STAGES), OURS]
    gains = [_times(row.ratio(before, of=after)) for before, after in itertools.pairwise(names)]
    return [row.work, _value(row, names[0]), *gains, _value(row, OURS)]


def _ratios(rows):
    return {row: ratio for row in rows if row.size and (ratio := row.ratio(role="awaited"))}


def _targets(rows):
    for row in rows:
        for wanted, measured, met in row.targets:
            yield row.work, wanted, measured, VERDICTS[met]
    ratios = _ratios(rows)
    if modest := [ratio for row, ratio in ratios.items() if row.size != "large"]:
        mean, work = (
            geometric_mean(modest),
            f"Geometric mean of {len(modest)} small and medium rows",
        )
        yield work, "2x the fastest awaited peer", _times(mean), VERDICTS[mean >= 2]
    if ratios:
        worst, behind = min(ratios.values()), sum(ratio < 0.9 for ratio in ratios.values())
        work = f"The worst of {len(ratios)} rows ({behind} under 0.9x)"
        yield work, "0.9x the fastest awaited peer", _times(worst), VERDICTS[worst >= 0.9]


def _measurements(rows):
    for row in rows:
        for place, (name, entry) in enumerate(row.entries.items()):
            yield "" if place else row.work, name, entry.note or _value(row, name)


def draw(rows, path):
    """Each row's speed over its fastest peer's, on a log scale."""
    if not (ratios := _ratios(rows)):
        return
    figure = Figure(figsize=(10, 1.4 + 0.21 * len(ratios)), layout="constrained")
    axes, places = figure.subplots(), range(len(ratios))
    colours = ["#2a78b5" if ratio >= 1 else "#d9730d" for ratio in ratios.values()]
    widths = [ratio - 1 for ratio in ratios.values()]
    axes.barh(places, widths, left=1, color=colours, label="against awaited peers")
    inline = [row.ratio(role="inline") or float("nan") for row in ratios]
    axes.plot(inline, places, "k|", label="against peers that block the event loop")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(places, [row.work for row in ratios], fontsize=8)
    axes.set(xlabel="Anabranch's speed over the fastest peer's", ylim=(len(ratios), -1))
    axes.use_sticky_edges = False
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
