"""Find each query's nearest point. One plan serves batches of every size up to a maximum."""

import cli
import numpy as np
from numpy.typing import NDArray

from runtime import Runner, kernel
from scheduler import Graph

Floats = NDArray[np.float32]
MAX_BATCH = 256


@kernel
def closeness(index: tuple[int, int], queries: Floats, coordinates: Floats, out: Floats) -> None:
    """Minus the squared distance."""
    query, point = index
    total = np.float32(0)
    for k in range(len(coordinates)):
        gap = queries[query, k] - coordinates[k, point]
        total -= gap * gap
    out[query, point] = total


def build(points, max_batch=MAX_BATCH):
    g = Graph()
    batch = g.size(max=max_batch, name="batch")
    queries = g.input("queries", (batch, points.shape[1]), "float32")
    # Transposed, so that neighbouring work items read neighbouring memory.
    coordinates = g.constant(points.T, "float32")
    scores = g.zeros((batch, len(points)), "float32")
    g.add(closeness.command(scores.shape, queries, coordinates, scores))
    g.output("nearest", g.argmax(scores, axis=1))
    return g


async def main(options):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(options.points, 16))
    async with Runner(options.policy) as runner:
        plan = await build(points).compile(runner)
        print(f"{len(points):,} points on {runner.device.name}")
        for batch in options.batches:
            sources = rng.integers(len(points), size=batch)
            queries = points[sources] + rng.normal(scale=0.3, size=(batch, 16))
            found = ((await plan(queries=queries))["nearest"] == sources).sum()
            print(f"{found} of {batch} noisy copies led back to their point")


if __name__ == "__main__":
    parser = cli.arguments(__doc__)
    parser.add_argument("batches", nargs="*", type=cli.positive, default=[1, 37, MAX_BATCH])
    parser.add_argument("--points", type=cli.positive, default=10_000)
    cli.run(main, parser)
