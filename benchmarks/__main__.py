"""Time Anabranch beside its peers, print the tables and draw a chart."""

import os

# These pin OpenBLAS to slower kernels, and it reads them when NumPy is imported.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import sys
from pathlib import Path

import cli

from benchmarks import cases, peers, report
from benchmarks.harness import run_case


async def main(options):
    heading, rows = await report.describe_machine(options.policy), []
    for name in options.only:
        print(f"{name} ...", file=sys.stderr, flush=True)
        rows += await run_case(name, CASES[name], options.policy, options.peers, options.quick)
        if options.markdown:  # after each case, so that a run that is cut short leaves its figures
            options.markdown.write_text(f"{heading}\n\n{report.tables(rows, 'github')}\n")
    print(heading, report.tables(rows, "simple"), sep="\n\n")
    report.draw(rows, options.chart)
    report.draw_headlines(rows, options.headline_chart)
    if wrong := [row.work for row in rows if row.broken]:
        raise ValueError(f"failed, or answers differ: {'; '.join(wrong)}")


CASES = cases.find()
parser = cli.arguments(__doc__)
parser.prog = "python -m benchmarks"
parser.add_argument(
    "--only", nargs="+", choices=CASES, default=CASES, metavar="CASE", help=", ".join(CASES)
)
parser.add_argument(
    "--peers", nargs="*", choices=peers.NAMES, help="default: the usual ones for the device"
)
parser.add_argument("--quick", action="store_true", help="tiny sizes: checks answers, not speed")
parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write the tables there")
parser.add_argument("--chart", type=Path, default="benchmarks.svg", metavar="FILE")
parser.add_argument(
    "--headline-chart", type=Path, default="benchmarks-headlines.svg", metavar="FILE"
)
cli.run(main, parser)
