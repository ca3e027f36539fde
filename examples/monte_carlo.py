"""Price ten books of call options by Monte Carlo. The books are independent, so they overlap."""

import math
from typing import NamedTuple

import cli
import numpy as np
from numpy.typing import NDArray

from runtime import Runner, Sum, kernel, normal
from scheduler import Graph

Floats = NDArray[np.float64]
RATE = 0.03
STRIKES = (90.0, 100.0, 110.0, 120.0)


class Book(NamedTuple):
    """One call at each strike, on one stock."""

    spot: float
    volatility: float
    years: float


BOOKS = [Book(90.0 + 3 * k, 0.15 + 0.02 * k, 0.5 + 0.25 * k) for k in range(10)]


@kernel
def price(
    path: int,
    seed: int,
    number: int,
    book: Book,
    strikes: Floats,
    paths: int,
    mean: Sum,
    mean_square: Sum,
) -> None:
    spot, volatility, years = book
    # A draw depends only on these three integers, so every back end follows the same paths.
    shock = volatility * math.sqrt(years) * normal(seed, path, number)
    final = spot * math.exp((RATE - volatility * volatility / 2) * years + shock)
    payoff = 0.0
    for strike in strikes:
        payoff += max(final - strike, 0.0)
    value = math.exp(-RATE * years) * payoff
    mean.combine(value / paths)
    mean_square.combine(value * value / paths)


def build(paths):
    g = Graph()
    seed, strikes = g.input("seed", (), "int64"), g.constant(STRIKES)
    values, squares = (g.zeros(len(BOOKS), "float64") for _ in range(2))
    for k, book in enumerate(BOOKS):
        # Each book writes its own elements, so no edge joins one to another.
        sums = Sum(values[k]), Sum(squares[k])
        g.add(price.command(paths, seed, k, book, strikes, paths, *sums), name=f"book {k}")
    g.output("values", values)
    g.output("errors", np.sqrt(np.maximum(squares - values**2, 0) / paths))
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
