"""Count the bytes of a file. Each work group counts in its local memory, then adds its share."""

from pathlib import Path

import cli
import numpy as np
from numpy.typing import NDArray

from runtime import Group, Runner, WorkGroups, atomic_add, kernel
from scheduler import Graph

BINS = 256
GROUP_SIZE = 256
VALUES_PER_ITEM = 64  # enough that merging a group's bins is a small part of its work


@kernel
def count(group: Group, values: NDArray[np.uint8], counts: NDArray[np.int64]) -> None:
    bins = group.local(BINS, np.int32)  # starts at zero
    first = group.rank * group.size * VALUES_PER_ITEM
    last = min(first + group.size * VALUES_PER_ITEM, len(values))
    # A GPU runs this body in every thread of a group, and the host runs it once for the group.
    threads = group.size if group.is_device else 1
    for k in range(first + group.rank_in_group, last, threads):
        atomic_add(bins, values[k], 1)
    group.barrier()
    for k in range(group.rank_in_group, BINS, threads):
        atomic_add(counts, k, bins[k])


def build(length):
    g = Graph()
    values, counts = g.input("values", length, "uint8"), g.zeros(BINS, "int64")
    groups = -(-length // (GROUP_SIZE * VALUES_PER_ITEM))
    g.add(count.command(WorkGroups(groups * GROUP_SIZE, GROUP_SIZE), values, counts))
    g.output("counts", counts)
    return g


async def main(options):
    if options.file:
        values = np.frombuffer(options.file.read_bytes(), "uint8")
    else:
        values = np.random.default_rng(0).binomial(255, 0.5, 1_000_000).astype("uint8")
    async with Runner(options.policy) as runner:
        counts = (await build(len(values)).run(runner, values=values))["counts"]
        print(f"{counts.sum():,} bytes counted on {runner.device.name}")
    bands = counts.reshape(16, -1).sum(axis=1)
    for band, total in enumerate(bands):
        bar = "#" * (50 * total // max(bands.max(), 1))
        print(f"{16 * band:3} to {16 * band + 15:3} {total:12,} {bar}")


if __name__ == "__main__":
    parser = cli.arguments(__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="default: a million random bytes")
    cli.run(main, parser)
