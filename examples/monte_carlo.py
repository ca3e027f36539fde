"""Price ten books of call options by Monte Carlo. The books are independent, so they overlap."""

import math
from typing import NamedTuple

import cli
import numpy as np

from runtime import Runner, Sum, kernel, normal4
from scheduler import Graph

RATE = 0.03
STRIKES = (90.0, 100.0, 110.0, 120.0)


class Terms(NamedTuple):
    """What all the paths of a book share. A path ends at `median * exp(spread * shock)`."""

    median: np.float32
    spread: np.float32
    discount: np.float32


class Book(NamedTuple):
    """One call at each strike, on one stock."""

    spot: float
    volatility: float
    years: float

    def terms(self):
        median = self.spot * math.exp((RATE - self.volatility**2 / 2) * self.years)
        spread, discount = self.volatility * math.sqrt(self.years), math.exp(-RATE * self.years)
        return Terms(*np.float32([median, spread, discount]))


BOOKS = [Book(90.0 + 3 * k, 0.15 + 0.02 * k, 0.5 + 0.25 * k) for k in range(10)]


@kernel
def price(
    i: int, seed: int, number: int, terms: Terms, paths: int, total: Sum, total_square: Sum
) -> None:
    """Follow four paths. The last item drops those beyond `paths`."""
    values = squares = np.float32(0)
    # A draw depends only on these three integers, so every back end follows the same paths.
    for k, shock in enumerate(normal4(seed, i, number)):
        final = terms.median * np.exp(terms.spread * shock)
        payoff = np.float32(0)
        for strike in STRIKES:
            payoff += max(0, final - strike)
        value = terms.discount * payoff if 4 * i + k < paths else np.float32(0)
        values, squares = values + value, squares + value * value
    total.combine(values)
    total_square.combine(squares)


def build(paths):
    g = Graph()
    seed = g.input("seed", (), "int64")
    totals, squares = (g.zeros(len(BOOKS), "float32") for _ in range(2))
    for k, book in enumerate(BOOKS):
        # Each book writes its own elements, so no edge joins one to another.
        sums = Sum(totals[k]), Sum(squares[k])
        g.add(price.command(-(-paths // 4), seed, k, book.terms(), paths, *sums), name=f"book {k}")
    values = totals / paths
    g.output("values", values)
    g.output("errors", np.sqrt(np.maximum(squares / paths - values**2, 0) / paths))
    g.output("total", values.sum())
    return g


async def main(options):
    if not 0 <= options.seed < 2**63:
        raise ValueError(f"the seed must be from 0 to 2**63 - 1, not {options.seed}")
    async with Runner(options.policy) as runner:
        result = await build(options.paths).run(runner, seed=options.seed)
        print(f"{options.paths:,} paths a book on {runner.device.name}")
    for k, (value, error) in enumerate(zip(result["values"], result["errors"], strict=True)):
        print(f"book {k} {value:9.3f} +/- {error:.3f}")
    print(f"total  {result['total']:9.3f} +/- {np.linalg.norm(result['errors']):.3f}")


if __name__ == "__main__":
    parser = cli.arguments(__doc__)
    parser.add_argument("--paths", type=cli.positive, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    cli.run(main, parser)
