"""Put a matrix product (cuBLAS on an NVIDIA GPU) and a PyTorch model between two kernels.

PyTorch works on the graph's own buffers and streams: nothing is handed through the host.
Install it yourself, in the build that suits your machine.
"""

import math
from contextlib import nullcontext

import cli
import numpy as np
import torch
from numpy.typing import NDArray

from runtime import Runner, kernel, read, stream_task, write
from scheduler import Graph

Floats = NDArray[np.float32]
FEATURES, HIDDEN, CLASSES = 64, 128, 10


@kernel
def compress(index: tuple[int, int], x: Floats, out: Floats) -> None:
    out[index] = math.copysign(math.log1p(abs(x[index])), x[index])


@kernel
def softmax(row: int, logits: Floats, peaks: Floats, out: Floats) -> None:
    total = np.float32(0)
    for k in range(CLASSES):
        total += math.exp(logits[row, k] - peaks[row])
    for k in range(CLASSES):
        out[row, k] = math.exp(logits[row, k] - peaks[row]) / total


def on(stream):
    """Have PyTorch enqueue on a task's stream. The host has none: it computes at once."""
    if not stream.handle:
        return nullcontext()
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle))


def product(stream, a, b, out):
    with on(stream):
        torch.mm(torch.from_dlpack(a), torch.from_dlpack(b), out=torch.from_dlpack(out))


def infer(stream, model, x, out):
    with on(stream), torch.inference_mode():
        torch.from_dlpack(out).copy_(model(torch.from_dlpack(x)))


def build(batch, projection, model):
    g = Graph()
    x = g.input("x", (batch, FEATURES), "float32")
    compressed, hidden = g.zeros(x.shape, "float32"), g.zeros((batch, HIDDEN), "float32")
    logits, chances = g.zeros((batch, CLASSES), "float32"), g.zeros((batch, CLASSES), "float32")
    g.add(compress.command(x.shape, x, compressed))
    # The graph cannot see into a task, so `read` and `write` tell it which edges to draw.
    g.add(stream_task(product, read(compressed), read(g.constant(projection)), write(hidden)))
    g.add(stream_task(infer, model, read(hidden), write(logits)))
    g.add(softmax.command(batch, logits, g.max(logits, axis=1), chances))
    g.output("chances", chances)
    return g


def random_model(runner):
    on_host = runner.policy in ("thread", "sequential")
    if not (on_host or torch.cuda.is_available()):
        raise ValueError("this build of PyTorch cannot use the GPU; try --policy thread")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(HIDDEN, CLASSES))
    projection = torch.randn(FEATURES, HIDDEN).numpy()
    return projection, model.to("cpu" if on_host else f"cuda:{runner.device.id}").eval()


async def main(options):
    x = np.random.default_rng(0).normal(size=(options.batch, FEATURES))
    async with Runner(options.policy) as runner:
        plan = await build(options.batch, *random_model(runner)).compile(runner)
        chances = (await plan(x=x))["chances"]
        print(f"Device: {runner.device.name}\nSchedule: {plan.schedule}")
    print("Rows in each class:", *np.bincount(chances.argmax(axis=1), minlength=CLASSES))


if __name__ == "__main__":
    parser = cli.arguments(__doc__.splitlines()[0])
    parser.add_argument("--batch", type=cli.positive, default=1024)
    cli.run(main, parser)
