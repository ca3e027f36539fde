"""Transcendental functions, against NumPy and SciPy in float64."""

import math

import numpy as np
import pytest
from oracle import assert_same, assert_within, edge_values, on_device, put
from scipy import special
from support import is_gpu

from runtime import kernel


def library(i, x, out):
    a = x[i]
    put(out, i, 0, math.exp(a), math.log(a), math.tanh(a), np.exp2(a))
    put(out, i, 4, math.expm1(a), math.log2(a), math.log10(a), math.log1p(a))
    put(out, i, 8, math.sin(a), np.cos(a), math.tan(a), math.cbrt(a))
    put(out, i, 12, math.asin(a), np.arccos(a), math.atan(a), math.atan2(a, 2))
    put(out, i, 16, math.sinh(a), math.cosh(a), math.asinh(a), math.acosh(a))
    put(out, i, 20, math.atanh(a), math.erf(a), math.erfc(a), math.hypot(a, 2))
    put(out, i, 24, math.pow(a, 1.5), math.radians(a), math.gamma(a), math.log(a, 3))


LIBRARY = [
    *(np.exp, np.log, np.tanh, np.exp2, np.expm1, np.log2, np.log10, np.log1p),
    *(np.sin, np.cos, np.tan, np.cbrt, np.arcsin, np.arccos, np.arctan, lambda a: np.arctan2(a, 2)),
    *(np.sinh, np.cosh, np.arcsinh, np.arccosh, np.arctanh, special.erf, special.erfc),
    *(lambda a: np.hypot(a, 2), lambda a: a**1.5, np.radians, special.gamma),
    lambda a: np.log(a) / np.log(3),
]


@kernel
def library_table(i, single, double, first, second):
    library(i, single, first), library(i, double, second)


async def test_functions_are_within_their_tolerance(runner):
    x = np.random.default_rng(1).uniform(-2, 3, 300).astype("float32").astype("float64")
    outputs = [np.zeros((300, 28), dtype) for dtype in ("float32", "float64")]
    *_, single, double = await on_device(runner, library_table, 300, x.astype("f4"), x, *outputs)
    with np.errstate(all="ignore"):
        for column, function in enumerate(LIBRARY):
            assert_within(single[:, column], function(x), 16)
            assert_within(double[:, column], function(x), 16)


@kernel
def mapped(i, function, x, y, out):
    out[i] = function(x[i], y[i])


@kernel
def mapped_singly(i, function, places, x, y, out):
    """The check of each place keeps the host's loop scalar."""
    out[i] = function(x[places[i]], y[places[i]])


def float32_bits(step):
    return np.arange(0, 1 << 32, step, dtype="uint64").astype("uint32").view("float32")


async def assert_accurate(runner, function, x, y, gpu_ulps=16):
    *_, actual = await on_device(runner, mapped, len(x), function, x, y, x)
    with np.errstate(all="ignore"):
        exact = function(x.astype("float64"), y.astype("float64"))
        assert_within(actual, exact, gpu_ulps if is_gpu(runner) else 3)
        assert_same(actual[exact == 0], exact[exact == 0].astype("float32"))
    if not is_gpu(runner):
        *_, singly = await on_device(
            runner, mapped_singly, len(x), function, np.arange(len(x)), x, y, x
        )
        assert_same(singly, actual, "a vector and a scalar loop disagree")
        whole = (exact == np.rint(exact)) & (abs(exact) < 1 << 24) & (abs(exact) > 1)
        assert_same(actual[whole], exact[whole].astype("float32"))


TIGHT_ON_A_GPU = np.exp, np.log, np.log1p, np.tanh
OTHERS = (
    *(np.exp2, np.expm1, np.log2, np.log10, np.cbrt, np.sin, np.cos, np.tan),
    *(np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh, np.arcsinh, np.arccosh, np.arctanh),
)
NEAREST_TO_AN_AXIS = float.fromhex("0x1.f37c8ap+95")  # of all float32 angles


@pytest.mark.parametrize("ufunc", TIGHT_ON_A_GPU + OTHERS, ids=lambda each: each.__name__)
async def test_float32_functions_over_the_whole_range(runner, ufunc):
    def function(x, _):
        return ufunc(x)

    whole = np.arange(-150, 151)
    chosen = whole, whole**3, 10.0 ** np.arange(11), whole * np.pi / 2, [NEAREST_TO_AN_AXIS]
    near_one = 1 + whole * 2.0**-24
    parts = float32_bits(65521), edge_values("float32"), np.linspace(-105, 90, 9999), near_one
    x = np.concatenate([*parts, *chosen], dtype="float32")
    await assert_accurate(runner, function, x, x, 3 if ufunc in TIGHT_ON_A_GPU else 16)


@pytest.mark.parametrize("ufunc", [np.power, np.arctan2], ids=lambda each: each.__name__)
async def test_float32_functions_of_two_values(runner, ufunc):
    def function(x, y):
        return ufunc(x, y)

    last_odd, near_one = [2**24 - 1, 1 - 2**24, 2**24], [1 + 2**-23, 1 - 2**-24, 1.4]
    parts = edge_values("float32"), np.arange(-24, 25), float32_bits(40_000_003)
    values = np.concatenate([*parts, last_odd, near_one, [250.5, 1e8]], dtype="float32")
    await assert_accurate(runner, function, *(each.ravel() for each in np.meshgrid(values, values)))
