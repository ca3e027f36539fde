"""Stream video frames through the image pipeline, with several in flight and results in order.

Each run in flight has its own buffers and streams, so one frame uploads while the one before it is
computed and the one before that downloads.
"""

import time

import cli
import image_pipeline
import numpy as np

from runtime import Runner
from scheduler import Graph


def pan(photo, count):
    """A camera that pans across the photo, and like a real one refills a single buffer."""
    frame = np.empty_like(photo)
    for step in range(count):
        frame[:] = np.roll(photo, 4 * step, axis=1)
        yield {"photo": frame}


async def main(options):
    photo = image_pipeline.load(image_pipeline.SAMPLE)
    g = image_pipeline.build(Graph(), photo.shape)
    async with Runner(options.policy) as runner:
        plan = await g.compile(runner, instances=options.depth)
        print(f"{options.frames} frames of {photo.size:,} pixels on {runner.device.name}")
        for depth in sorted({1, options.depth}):
            start = time.perf_counter()
            async with plan.map(pan(photo, options.frames), depth) as results:
                ink = [255 - outputs["picture"].mean() async for outputs in results]
            rate = len(ink) / (time.perf_counter() - start)
            print(f"{depth} in flight: {rate:,.0f} frames a second, mean ink {np.mean(ink):.2f}")


if __name__ == "__main__":
    parser = cli.arguments(__doc__.splitlines()[0])
    parser.add_argument("--frames", type=cli.positive, default=100)
    parser.add_argument("--depth", type=cli.positive, default=3, help="frames in flight")
    cli.run(main, parser)
