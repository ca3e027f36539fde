"""A cluster of stars under its own gravity. Every step of the simulation stays on the device."""

import cli
import numpy as np
from numpy.typing import NDArray

from runtime import Runner, copy, kernel
from scheduler import Graph

SOFTENING = 0.01  # added to each squared distance, so that a close pass stays finite
Floats = NDArray[np.float32]


@kernel
def kick(i: int, positions: Floats, masses: Floats, dt: float, velocities: Floats) -> None:
    acceleration = np.zeros(3, np.float32)
    for other, mass in zip(positions, masses, strict=True):
        gap = other - positions[i]
        squared = gap @ gap + SOFTENING
        acceleration += mass / (squared * np.sqrt(squared)) * gap
    velocities[i] += dt * acceleration


@kernel
def drift(i: int, velocities: Floats, dt: float, positions: Floats) -> None:
    positions[i] += dt * velocities[i]


def build(count, dt):
    """A leapfrog integrator, which takes as many steps as each call asks for."""
    g = Graph()
    positions, velocities = (g.zeros((count, 3), "float32") for _ in range(2))
    masses = g.input("masses", count, "float32")
    g.add(copy(g.input("positions", (count, 3), "float32"), positions))
    g.add(copy(g.input("velocities", (count, 3), "float32"), velocities))
    with g.loop(max_iterations=g.input("steps", (), "int64")):
        g.add(drift.command(count, velocities, dt / 2, positions))
        g.add(kick.command(count, positions, masses, dt, velocities))
        g.add(drift.command(count, velocities, dt / 2, positions))
    g.output("positions", positions)
    g.output("velocities", velocities)
    return g


def cluster(count):
    """Stars of unit total mass, at about the speeds that keep the cluster its size."""
    rng = np.random.default_rng(0)
    positions, velocities = rng.standard_normal((2, count, 3), "float32")
    masses = rng.uniform(0.5, 1.5, count).astype("float32")
    return {"positions": positions, "velocities": 0.3 * velocities, "masses": masses / masses.sum()}


def energy(positions, velocities, masses):
    """Kinetic and potential, which together should not change."""
    total = masses @ (np.float64(velocities) ** 2).sum(1) / 2
    for k, position in enumerate(np.float64(positions)):
        squared = ((positions[:k] - position) ** 2).sum(1) + SOFTENING
        total -= masses[k] * (masses[:k] @ squared**-0.5)
    return total


async def main(options):
    stars = cluster(options.stars)
    async with Runner(options.policy) as runner:
        end = await build(options.stars, dt=0.01).run(runner, **stars, steps=options.steps)
        print(f"{options.stars:,} stars and {options.steps:,} steps on {runner.device.name}")
    print(f"energy {energy(**stars):.6f} before, {energy(**end, masses=stars['masses']):.6f} after")


if __name__ == "__main__":
    parser = cli.arguments(__doc__)
    parser.add_argument("--stars", type=cli.positive, default=2048)
    parser.add_argument("--steps", type=cli.positive, default=200)
    cli.run(main, parser)
