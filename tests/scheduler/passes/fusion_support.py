"""What the tests of the passes have in common."""

from dataclasses import replace

import numpy as np

from runtime.backends.interface import gpu_target, host_target
from scheduler.ir.dag import walk
from scheduler.planning.layout import PlanLayout

GPU, HOST = gpu_target(132), host_target(4)
H100 = replace(GPU, graph_loops=True, early_launch=True)


def layout(g, target=HOST):
    return PlanLayout(g.snapshot(), target, True)


def launches(g, target=HOST):
    commands = [node.command for node in walk(layout(g, target).dag)]
    return [command.name for command in commands if command.kind == "kernel"]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def cancelling(*shape):
    """So spread in size that a sum which overflows its precision shows the order of folding."""
    rng = np.random.default_rng(shape)
    return rng.choice([-(2.0**60), 2.0**60, 1, 3, 2**10], size=shape).astype("float32")


async def same_either_way(runner, g, *calls):
    """The optimised plan's results for each call, which must have the plain plan's bits."""
    fused, plain = await g.compile(runner), await g.compile(runner, optimize=False)
    results = [await fused(**inputs) for inputs in calls]
    for inputs, result in zip(calls, results, strict=True):
        for name, wanted in (await plain(**inputs)).items():
            assert result[name].tobytes() == wanted.tobytes(), (name, wanted.shape)
    return results
