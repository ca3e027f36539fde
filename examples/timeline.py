"""Profile the image pipeline, print what ran where, and save the timeline."""

from pathlib import Path

import cli
import image_pipeline

from runtime import Runner
from scheduler import Graph


async def main(options):
    photo = image_pipeline.load(image_pipeline.SAMPLE)
    async with Runner(options.policy) as runner:
        plan = await image_pipeline.build(Graph(), photo.shape).compile(runner, instances=1)
        # The first runs touch fresh memory, and any run may be interrupted.
        traces = [await plan.profile(photo=photo) for _ in range(20)]
    trace = min(traces, key=lambda each: each.duration)
    trace.save(options.output)
    print(f"{trace}\nWrote {options.output}")


if __name__ == "__main__":
    parser = cli.arguments(__doc__)
    parser.add_argument("-o", "--output", type=Path, default="timeline.svg", help=".svg or .json")
    cli.run(main, parser)
