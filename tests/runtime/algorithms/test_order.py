"""`sort` and `top_k` give the order of NumPy's stable sort on every back end."""

import numpy as np
import pytest
from algorithm_support import junk, random_values, run_algorithm, same_bits, stable_order
from samples import buffer
from support import same

from runtime.algorithms import sort, top_k


async def check(runner, given, k=None, view=lambda each: each, wanted=("values", "places")):
    """Sort a view of `given`, or with `k` take its top k."""
    order = stable_order(view(given), descending=k is not None)[..., :k]
    values = await junk(runner, order.shape, given.dtype) if "values" in wanted else None
    places = await junk(runner, order.shape, "int64") if "places" in wanted else None
    source = view(await runner.array(given))
    await run_algorithm(runner, sort if k is None else top_k, source, values, places)
    if places is not None:
        same(await places.numpy(), order)
    if values is not None:
        same_bits(await values.numpy(), np.take_along_axis(view(given), order, -1))


async def test_sorts_of_any_number_of_rows_of_any_length(runner):
    shapes = [(0,), (1,), (2,), (128,), (129,), (4096,), (4097,), (140_001,), (0, 5), (5, 0)]
    for shape in [*shapes, (0, 5000), (700, 3), (37, 100), (3, 513), (3, 9000)]:
        await check(runner, random_values(shape, "float32"))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "bfloat16", "uint64", "float64"])
async def test_each_kind_of_key(runner, dtype):
    for length in 50, 1000:
        await check(runner, random_values((2, length), dtype))


@pytest.mark.parametrize(("dtype", "wanted"), [("uint8", "places"), ("int64", "values")])
async def test_long_sorts_with_one_result(runner, dtype, wanted):
    await check(runner, random_values(6000, dtype), wanted=[wanted])


async def test_views_are_ordered_along_their_own_last_axis(runner):
    for length, k in (80, None), (9001, None), (9001, 7):
        given = random_values((length, 2, 3), "int8")
        await check(runner, given, k, lambda x: x.transpose(2, 1, 0)[::-1, :, ::-2])


async def test_top_k_of_any_number_of_rows_of_any_length(runner):
    for shape, k in [
        *[((length,), 10) for length in (10, 129, 2049, 300_001)],
        *[((5000,), k) for k in (0, 1, 128, 129, 5000)],
        ((129,), 128),
        ((4100,), 100),
        ((300, 9), 2),
        ((20, 1000), 5),
        ((3, 70_000), 30),
        ((0, 100), 3),
    ]:
        await check(runner, random_values(shape, "float32"), k)


@pytest.mark.parametrize("dtype", ["int8", "float64"])
async def test_top_k_of_ordered_and_equal_values(runner, dtype):
    rising = np.linspace(-128, 127, 70_000).astype(dtype)
    # One thread of a block holds all of the largest.
    gathered = np.where(np.arange(70_000) % 256, 0, rising).astype(dtype)
    for given in rising, rising[::-1], gathered, np.full(70_000, -128, dtype):
        await check(runner, given, 20, wanted=["places"])


def test_a_small_k_is_one_launch():
    assert len(top_k(buffer(1 << 24), buffer(128), buffer(128, "int64"), buffer)) == 1


def test_bad_arguments_are_refused_when_built():
    x, places = buffer(8), buffer(8, "int64")
    for error, message, algorithm, *arguments in [
        (ValueError, "has shape", sort, x, buffer(9), None),
        (ValueError, "overlap", sort, x, x, None),
        (ValueError, "overlap", sort, buffer(8, "int64"), places, places),
        (TypeError, "gives int64", sort, x, None, buffer(8, "int32")),
        (TypeError, "gives float32", sort, x, places, None),
        (TypeError, "have an order", sort, buffer(8, "complex64"), None, places),
        (ValueError, "at least k = 9 .* has 8", top_k, x, buffer(9), None),
        (ValueError, "is fixed", top_k, x, buffer(()), None),
    ]:
        with pytest.raises(error, match=message):
            algorithm(*arguments, buffer)
