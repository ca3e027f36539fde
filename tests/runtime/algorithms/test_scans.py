"""`scan` and `compact` give NumPy's results on every back end."""

import numpy as np
import pytest
from algorithm_support import junk, random_values, run_algorithm, same_bits
from samples import buffer
from support import same

from runtime.algorithms import compact, scan
from runtime.model.size import FoundSize


async def scanned(runner, name, values, dtype=None, view=lambda each: each):
    source = await runner.array(values)
    target = await junk(runner, values.shape, dtype or values.dtype)
    await run_algorithm(runner, scan, name, view(source), view(target))
    return view(await target.numpy())


async def test_sums_of_any_number_of_rows_of_any_length(runner):
    shapes = [(0,), (1,), (9,), (2048,), (4096,), (4097,), (140_001,), (0, 5), (5, 0), (0, 5000)]
    for shape in [*shapes, (700, 3), (37, 100), (5, 513), (3, 70_000)]:
        values = random_values(shape, "int32")
        same(await scanned(runner, "add", values, "int64"), np.cumsum(values, -1))


async def test_views_are_scanned_along_their_own_last_axis(runner):
    for shape, view in [
        ((60, 2, 700), lambda x: x.transpose(1, 2, 0)),
        ((700, 2, 70), lambda x: x.transpose(1, 2, 0)),
        ((9000, 3, 1), lambda x: x.transpose(2, 1, 0)),
        ((3, 4, 9001), lambda x: x[::-1, 1:, ::-2]),
    ]:
        values = random_values(shape, "int16")
        want = np.cumsum(view(values), -1, "int16")
        same(await scanned(runner, "add", values, view=view), want)


@pytest.mark.parametrize(
    ("name", "dtype", "result"),
    [
        ("add", "bool", "bool"),
        ("multiply", "int8", "uint64"),
        ("maximum", "float16", "float16"),
        ("minimum", "float64", "float64"),
    ],
)
async def test_exact_operators(runner, name, dtype, result):
    rng = np.random.default_rng(0)
    if dtype == "bool":
        values = rng.random((4, 3000)) < 0.001
    else:
        values = (rng.integers(-60, 60, (4, 3000)) | 1).astype(dtype)
    if values.dtype.kind == "f":
        values[1, 2500], values[2, 0] = np.nan, -np.inf
    want = getattr(np, name).accumulate(values, -1, result)
    same(await scanned(runner, name, values, result), want)


@pytest.mark.parametrize(("dtype", "length"), [("float32", 150_000), ("bfloat16", 3000)])
async def test_float_sums_are_rounded_once_and_repeat(runner, dtype, length):
    values = random_values(length, dtype)
    values[:] = np.random.default_rng(0).integers(0, 1 << 20, length) / (1 << 20)
    values[0], values[-5] = -0.0, np.nan
    want = np.cumsum(values.astype("float64")).astype(values.dtype)
    first = await scanned(runner, "add", values)
    same_bits(first[:-5], want[:-5])
    assert np.isnan(first[-5:]).all()
    same_bits(await scanned(runner, "add", values), first)


async def test_a_product_overflows_only_where_a_running_one_does(runner):
    values = np.ones((4, 70_000))
    values[0] = np.arange(70_000)
    values[1, [0, 40_000, 40_001, 40_002]] = 5e-324, 2.0**1000, -(2.0**1000), 0.75
    values[2, 60_000:], values[3, 100:] = 3, 0.25
    with np.errstate(over="ignore"):
        want = np.cumprod(values, -1)
    np.testing.assert_allclose(await scanned(runner, "multiply", values), want, 1e-12)


@pytest.mark.parametrize("name", ["add", "multiply"])
async def test_complex_numbers(runner, name):
    values = np.exp(1j * np.random.default_rng(0).random(3000)).astype("complex64")
    want = getattr(np, name).accumulate(values.astype("complex128"))
    np.testing.assert_allclose(await scanned(runner, name, values), want, 1e-6)


@pytest.mark.parametrize(("dtype", "rest"), [("float32", False), (None, False), ("int8", True)])
async def test_compaction(runner, dtype, rest):
    rng = np.random.default_rng(0)
    for length, share in (
        (0, 0.5),
        (1, 1),
        (77, 0.5),
        (5000, 0),
        (5000, 1),
        (140_001, 0.3),
        (70_001, 0.02),
    ):
        mask = rng.random(length) < share
        values = random_values(length, dtype) if dtype else np.arange(length)
        source = (await runner.array(values[::-1]))[::-1] if dtype else None
        target, count = await junk(runner, length, values.dtype), await junk(runner, (), "int64")
        arguments = await runner.array(mask), source, target, count
        await run_algorithm(runner, compact, *arguments, rest=rest)
        others = values[~mask] if rest else np.zeros_like(values[~mask])
        same_bits(await target.numpy(), np.concatenate([values[mask], others]))
        assert await count.numpy() == mask.sum()


def test_bad_arguments_are_refused_when_built():
    x, z = buffer(8), buffer(8, "complex64")
    mask, count = buffer(8, "bool"), buffer((), "int64")
    found = FoundSize(8, count, "found")
    for error, message, algorithm, *arguments in [
        (ValueError, "one of add", scan, "subtract", x, buffer(8)),
        (ValueError, "has shape", scan, "add", x, buffer(9)),
        (ValueError, "has none", scan, "add", buffer(()), buffer(())),
        (ValueError, "overlap", scan, "add", x, x[::-1]),
        (ValueError, "read-only", scan, "add", x, buffer(8, readonly=True)),
        (TypeError, "found on the device", scan, "add", buffer(found), buffer(found)),
        (TypeError, "cannot convert", scan, "add", z, x),
        (TypeError, "have an order", scan, "maximum", x, z),
        (TypeError, "boolean mask", compact, x, x, buffer(8), count),
        (ValueError, "does not match", compact, mask, buffer(9), buffer(8), count),
        (TypeError, "gives int64", compact, mask, None, x, count),
    ]:
        with pytest.raises(error, match=message):
            algorithm(*arguments, buffer)
