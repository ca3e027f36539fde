"""Find each query's ten nearest points among those allowed. One plan serves any size of batch."""

import cli
import numpy as np

from runtime import Runner
from scheduler import Graph

MAX_BATCH = 256
NEIGHBOURS = 10


def closeness(queries, points):
    """Half of minus the squared distance, less a term that is the same for all points."""
    return queries @ points.T - (points**2).sum(axis=1) / 2


def build(points, max_batch=MAX_BATCH):
    """Where fewer than ten points are allowed, the rest of a query's answers are -1."""
    g = Graph()
    queries = g.input("queries", (g.size(max=max_batch, name="batch"), points.shape[1]), "float32")
    allowed = g.input("allowed", len(points), "bool")
    scores = np.where(allowed, closeness(queries, points.astype("float32")), -np.inf)
    best, places = g.top_k(scores, NEIGHBOURS)
    g.output("nearest", np.where(best > -np.inf, places, -1))
    return g


async def main(options):
    rng = np.random.default_rng(0)
    points, allowed = rng.normal(size=(options.points, 16)), np.arange(options.points) % 3 == 0
    async with Runner(options.policy) as runner:
        plan = await build(points).compile(runner)
        print(f"{len(points):,} points, {allowed.sum():,} allowed, on {runner.device.name}")
        for batch in options.batches:
            sources = rng.choice(np.flatnonzero(allowed), batch)
            queries = points[sources] + rng.normal(scale=0.3, size=(batch, 16))
            nearest = (await plan(queries=queries, allowed=allowed))["nearest"]
            found = (nearest[:, 0] == sources).sum()
            print(f"{found} of {batch} noisy copies led back to their point")


if __name__ == "__main__":
    parser = cli.arguments(__doc__)
    parser.add_argument("batches", nargs="*", type=cli.positive, default=[1, 37, MAX_BATCH])
    parser.add_argument("--points", type=cli.positive, default=10_000)
    cli.run(main, parser)
