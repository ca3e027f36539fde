"""Rows as tables and as a chart."""

import itertools
import os
import platform
from importlib.metadata import distributions
from statistics import geometric_mean

from matplotlib import rc_context
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.harness import GRAPH_ALONE, OURS, STAGES, Entry
from runtime import Runner

PACKAGES = "numpy", "numba", "dask", "cupy", "torch", "jax", "cuda-bindings"
VERDICTS = {True: "met", False: "MISSED", None: ""}
CORE_CASES = {
    *("service", "images", "chain", "maps", "axpy", "reductions", "axes"),
    *("pipeline", "histogram", "solver", "pricing", "search", "interop"),
}
"""Their 52 rows are those of release 0.1.0. Add none, so that the means of releases compare."""


async def describe_machine(policy):
    async with Runner(policy) as runner:
        device = f"{runner.device.name} (`{runner.policy}`)"
    installed = {each.name.lower().partition("-cuda")[0]: each.version for each in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    cores = len(os.sched_getaffinity(0))
    return f"{device}, {cores} CPU cores, Python {platform.python_version()}, {versions}."


def tables(rows, style):
    columns = ["Work", "Contestant", "Value"]
    versus = ["Work", "Ours", "Our graph alone", "Fastest awaited peer", "Ratio"]
    versus += ["Fastest inline peer", "Ratio"]
    groups = _groups(rows)
    sections = {
        "Headline rows": (versus, [_against_peers(row) for row in rows if row.headline]),
        "The whole suite, against the fastest awaited peer": (
            ["Rows", "Target", "Measured", ""],
            [
                line
                for summary in (_mean, _worst)
                for each in groups.items()
                for line in summary(*each)
            ],
        ),
        **{
            f"The {name} rows, against the fastest peer": (versus, list(map(_against_peers, group)))
            for name, group in groups.items()
        },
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


def _groups(rows):
    ranked = [row for row in rows if row.size]
    return {
        "core": [row for row in ranked if row.case in CORE_CASES],
        "newer": [row for row in ranked if row.case not in CORE_CASES],
    }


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
    alone = _value(row, GRAPH_ALONE) if GRAPH_ALONE in row.entries else ""
    line = [row.work, _value(row, OURS), alone]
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


def _mean(name, rows):
    if modest := [ratio for row, ratio in _ratios(rows).items() if row.size != "large"]:
        mean = geometric_mean(modest)
        work = f"Geometric mean of {len(modest)} small and medium {name} rows"
        yield work, "2x", _times(mean), VERDICTS[mean >= 2]


def _worst(name, rows):
    if ratios := _ratios(rows):
        worst = min(ratios, key=ratios.get)
        least = 0.9 if worst.bench.gpu else 0.8
        behind = sum(ratio < least for ratio in ratios.values())
        work = f"The worst of {len(ratios)} {name} rows ({behind} under {least}x): {worst.work}"
        yield work, f"{least}x", _times(ratios[worst]), VERDICTS[not behind]


def _measurements(rows):
    for row in rows:
        for place, (name, entry) in enumerate(row.entries.items()):
            yield "" if place else row.work, name, entry.note or _value(row, name)


def _label(row):
    _, theirs = row.fastest(role="awaited")
    times = f"{_value(row, OURS)} against {_figure(theirs, row.unit)}"
    return f"{_times(row.ratio(role='awaited'))}: {times}"


def draw_headlines(rows, path):
    draw([row for row in rows if row.headline], path, labelled=True)


def draw(rows, path, labelled=False):
    """Each row's speed over its fastest peer's, on a log scale. A label gives the two times."""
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
    if labelled:
        margin = axes.secondary_yaxis("right")
        margin.set_yticks(places, [_label(row) for row in ratios], fontsize=8)
        margin.tick_params(length=0)
        margin.spines["right"].set_visible(False)
    axes.use_sticky_edges = False
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
