"""Put a matrix product (cuBLAS on an NVIDIA GPU) and a PyTorch model between NumPy expressions.

On a GPU the model is recorded into the plan's one native graph, so a run calls no Python.
Install PyTorch yourself, in the build that suits your machine.
"""

import cli
import numpy as np
import torch

from runtime import Runner, torch_task
from scheduler import Graph

FEATURES, HIDDEN, CLASSES = 64, 128, 10


def build(batch, projection, model):
    g = Graph()
    x = g.input("x", (batch, FEATURES), "float32")
    hidden = np.copysign(np.log1p(abs(x)), x) @ projection
    logits = g.zeros((batch, CLASSES), "float32")
    g.add(torch_task(model, hidden, out=logits))
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    g.output("chances", powers / powers.sum(axis=1, keepdims=True))
    return g


def device_of(runner):
    """PyTorch's name for the runner's device."""
    if runner.policy in ("thread", "sequential"):
        return "cpu"
    if not torch.cuda.is_available():
        raise ValueError("this build of PyTorch cannot use the GPU; try --policy thread")
    return f"cuda:{runner.device.id}"


def random_model(runner):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(HIDDEN, CLASSES))
    projection = torch.randn(FEATURES, HIDDEN).numpy()
    return projection, model.to(device_of(runner)).eval()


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
