"""Fixed shapes are compiled into a GPU's large kernels, and launches fit the graph around them."""

import numpy as np
import pytest
from fusion_support import H100, HOST, layout, normal, same_either_way

from runtime import kernel
from scheduler import Graph
from scheduler.ir.dag import leaves


@kernel
def shifted(index, x, rows, weight, y):
    i, j = index
    y[i, j] = x[min(i + rows, len(x) - 1), j] * weight + x[i, j - 1]


def images(*shapes, rows=lambda number: 1):
    g = Graph()
    for number, shape in enumerate(shapes):
        shape = [g.size(max=200) if dim is None else dim for dim in shape]
        x, y = g.input(f"x{number}", shape, "float32"), g.zeros(shape, "float32")
        g.add(shifted.command(shape, x, rows(number), np.float32(number + 0.5), y))
        g.output(f"y{number}", y, on="device")
    return g


def kernels(g, target=H100):
    return [each for _, each in leaves(layout(g, target).dag) if each.kind == "kernel"]


def programs(g, target=H100):
    return {each.program for each in kernels(g, target)}


def test_only_a_gpus_large_fixed_launches_get_a_program_of_their_own():
    (general,) = programs(images((None, 300)))
    assert programs(images((20, 30))) == programs(images((200, 300)), HOST) == {general}
    assert programs(images((200, 300))) != {general}


@kernel
def faded(index, x, steps, y):
    y[index] = x[index[0], index[1] - 1] * np.float32(steps) ** 0.37


def test_nothing_is_fixed_that_could_wrap_or_round_otherwise():
    assert not kernels(images((32767, 65538)))[0].program.known
    g = Graph()
    x, y = g.input("x", (200, 300), "float32"), g.zeros((200, 300), "float32")
    g.add(faded.command(x.shape, x, 3, y))
    g.output("y", y)
    assert not kernels(g)[0].program.known


def test_launches_that_shared_a_program_still_do():
    g = images((200, 300), (201, 300), (150, 77), rows=lambda number: number)
    assert len(programs(g)) == 1
    assert len(programs(images((200, 300), (201, 300), (5, 5), (None, 9)))) == 2


@pytest.mark.parametrize(
    "shapes",
    [[(131, 67)], [(131, 67), (140, 67)], [(131, 67), (67, 140), (3, 3)], [(9001, 1)], [(1, 9001)]],
)
async def test_results_are_numpys(gpu, shapes):
    g = Graph()
    for number, shape in enumerate(shapes):
        x, y = g.input(f"x{number}", shape, "float32"), g.zeros(shape, "float32")
        g.add(shifted.command(shape, x[::-1], 2, np.float32(number + 0.5), y))
        g.output(f"y{number}", y), g.output(f"sum{number}", (y[:, ::-1] * x).sum())
    inputs = {f"x{number}": normal(*shape) for number, shape in enumerate(shapes)}
    (results,) = await same_either_way(gpu, g, inputs)
    for number, x in enumerate(each[::-1] for each in inputs.values()):
        below = x[np.minimum(np.arange(len(x)) + 2, len(x) - 1)]
        want = below * np.float32(number + 0.5) + np.roll(x, 1, 1)
        np.testing.assert_array_equal(results[f"y{number}"], want)


def test_a_thread_takes_more_items_when_other_launches_fill_the_device():
    def items_a_thread(count):
        bound = kernels(images(*[(256, 256)] * count))[0].bind(H100, lambda storage: 0, {})
        return 256 * 256 // (bound.grid[0] * bound.block[0])

    assert (items_a_thread(1), items_a_thread(16)) == (1, 4)
