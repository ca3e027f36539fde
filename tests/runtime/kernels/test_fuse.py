"""A fused command gives the bits and the errors of its parts."""

import numpy as np
import pytest
from oracle import assert_same, run
from samples import axpy, buffer

from runtime import KernelError, Sum, WorkGroups, copy, kernel, reduce, reducer
from runtime.backends.interface import gpu_target, host_target
from runtime.lowlevel import fuse


@reducer(identity=0.0)
def Rounded(a, b):
    return a + b


@kernel
def slope(index, x, out):
    i, j = index
    if j > 0:
        out[index] = (x[i, j] - x[i, j - 1]) * 0.3


@kernel
def square(index, x, out):
    out[index] = x[index] * x[index] + out.shape[0]


@pytest.mark.parametrize("shape", [(7, 3), (40, 33), (3000, 3), (61, 517)])
async def test_fusion_changes_no_bit(runner, shape):
    x = await runner.array(np.random.default_rng(0).normal(size=shape).astype("float32"))
    results = []
    for fused in (False, True):
        half, out, sums = (runner.zeros(*a) for a in ((shape, "f2"), (shape, "f4"), (3, "f4")))
        commands = [
            slope.command(shape, x, half),
            square.command(shape, half, out),
            reduce(out, Rounded(sums[0])),
            reduce(x, Rounded(sums[1])),
            reduce(half, Sum(sums[2])),
        ]
        await run(runner, *([fuse(commands, {half.storage})] if fused else commands))
        assert (await half.numpy()).any() != fused
        results.append((await out.numpy(), await sums.numpy()))
    for pair in zip(*results, strict=True):
        assert_same(*pair)


@kernel
def beyond(i, x, y):
    y[i] = x[i + 1]


async def test_an_error_names_the_original_kernel(runner):
    x, y, z = (runner.zeros(9, "float32") for _ in range(3))
    fused = fuse([copy(x, y), beyond.command(9, x, z), axpy.command(9, 1.0, x, y)], set())
    assert fused.may_fail
    with pytest.raises(IndexError, match="kernel beyond indexed 'x'"):
        await run(runner, fused)


def chain(length, make=buffer):
    stages = [make(100, "float32") for _ in range(length + 1)]
    commands = [axpy.command(100, 1.01, *stages[k : k + 2]) for k in range(length)]
    return stages, commands, {stage.storage for stage in stages[1:-1]}


async def test_a_long_chain(runner):
    stages, commands, private = chain(256, runner.zeros)
    await run(runner, copy(await runner.array(np.ones(100, "float32")), stages[0]))
    await run(runner, fuse(commands, private))
    expected = np.ones(100, "float32")
    for _ in commands:
        expected *= 1.01
    assert_same(await stages[-1].numpy(), expected)


def test_what_a_fused_command_says():
    stages, commands, private = chain(200)
    fused = fuse(commands, private)
    assert (fused.reads, fused.writes) == ((stages[0], stages[-1]), (stages[-1],))
    assert (fused.names, fused.shape, fused.may_fail) == (("axpy",) * 200, (100,), False)
    words = [each.fusion_profile(gpu_target(1)).own_words for each in (fused, *commands)]
    assert words[0] == sum(words[1:]) == 200
    assert fused.program is fuse(*chain(200)[1:]).program
    assert fused.program.source(gpu_target(1)).count("void axpy_") == 2
    first, second, third = stages[:3]
    assert fuse([copy(first, second), copy(second, third)], set()).reads == (first,)
    with pytest.raises(KernelError, match="limit of 500"):
        fuse(commands, set())


def test_work_groups_and_fastmath_stand_alone():
    assert not kernel(lambda group: None).command(WorkGroups(1, 32)).fusable
    assert not kernel(fastmath=True)(lambda i: None).command(1).fusable


def test_the_host_fuses_over_fewer_buffers_than_a_gpu():
    def fits(target, count):
        profile = copy(buffer(9), buffer(9)).fusion_profile(target)
        return bool(profile.combined(profile, [buffer(9) for _ in range(count)], False))

    assert fits(host_target(1), 24) and not fits(host_target(1), 25) and fits(gpu_target(1), 100)
