"""Take mains hum out of several live audio streams, chunk by chunk, with one plan.

A recursive filter remembers the samples before, so each stream has an Array for that memory and
passes it with every chunk. The result is as if each had been filtered whole.
"""

import anyio
import cli
import numpy as np
from numpy.typing import NDArray
from scipy import signal

from runtime import Runner, kernel
from scheduler import Graph

Samples = NDArray[np.float32]
Doubles = NDArray[np.float64]
RATE, CHANNELS, LONGEST_CHUNK = 48_000, 2, 4096
SECTIONS = signal.butter(8, 150, "highpass", fs=RATE, output="sos")


@kernel
def cascade(channel: int, sections: Doubles, chunk: Samples, memory: Doubles, out: Samples) -> None:
    """Second-order sections in transposed direct form II, as `scipy.signal.sosfilt` has them."""
    for t in range(len(chunk)):
        value = np.float64(chunk[t, channel])
        for k in range(len(sections)):
            b0, b1, b2, _, a1, a2 = sections[k]
            given, value = value, b0 * value + memory[channel, k, 0]
            memory[channel, k, 0] = b1 * given - a1 * value + memory[channel, k, 1]
            memory[channel, k, 1] = b2 * given - a2 * value
        out[t, channel] = value


def build():
    g = Graph()
    chunk = g.input("chunk", (g.size(LONGEST_CHUNK, "samples"), CHANNELS), "float32")
    memory = g.state("memory", (CHANNELS, len(SECTIONS), 2), "float64")
    g.add(
        cascade.command(CHANNELS, g.constant(SECTIONS), chunk, memory, out := np.empty_like(chunk))
    )
    g.output("clean", out)
    return g


async def filtered(plan, chunks):
    """All that one connection hears. `chunks` is an async iterable."""
    memory = plan.runner.zeros((CHANNELS, len(SECTIONS), 2), "float64")
    async with plan.map({"chunk": chunk, "memory": memory} async for chunk in chunks) as results:
        return np.concatenate([outputs["clean"] async for outputs in results])


async def packets(samples, rng):
    """As from a network: of uneven lengths, and at uneven times."""
    while len(samples):
        chunk, samples = np.split(samples, [rng.integers(1, LONGEST_CHUNK)])
        await anyio.sleep(rng.random() / 1000)
        yield chunk


async def main(options):
    async def connection(number):
        seconds = np.arange(options.seconds * RATE)[:, None].repeat(CHANNELS, 1) / RATE
        voice, hum = (np.sin(2 * np.pi * pitch * seconds) for pitch in (440 + 10 * number, 50))
        clean = await filtered(plan, packets(voice + hum, np.random.default_rng(number)))
        left = abs(2 * np.mean((clean * np.exp(2j * np.pi * 50 * seconds))[-RATE // 2 :]))
        print(f"Stream {number}: {len(clean):,} samples, hum down {-20 * np.log10(left):.0f} dB")

    async with Runner(options.policy) as runner:
        plan = await build().compile(runner)
        async with anyio.create_task_group() as group:
            for number in range(options.streams):
                group.start_soon(connection, number)


if __name__ == "__main__":
    parser = cli.arguments(__doc__.splitlines()[0])
    parser.add_argument("--streams", type=cli.positive, default=4)
    parser.add_argument("--seconds", type=cli.positive, default=2)
    cli.run(main, parser)
