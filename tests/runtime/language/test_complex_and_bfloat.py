"""Complex numbers and bfloat16, held to CPython, NumPy and ml_dtypes."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from oracle import assert_agrees, assert_cases, assert_same, on_device, run
from samples import buffer

from runtime import ArgMax, KernelError, Max, Prod, Sum, copy, fill, kernel, reduce, reducer
from scheduler import Graph

EXACT = [
    "out[i] = z[i] * w[i] + z[i] - 2 * w[i] + x[i] - 0.5j",
    "out[i] = -z[i].conjugate() * scale + np.conj(w[i]) * i",
    "out[i] = complex(z[i].imag, x[i].real) + z[i].real + x[i].imag",
    "out[i] = (z[i] == w[i]) + 2 * (z[i] != z[0]) + 4 * bool(z[i] - z[1]) + 8 * np.isnan(z[i])",
    "out[i] = z[i] if x[i] > 0 else 0",
    "out[i] += np.complex64(w[i]); out[i] *= 1j",
    "c = complex(z[i]); out[i] = c * c + c**2 + 1 / complex(w[i]) + (1 + 2j) / 3",
    "total = 0\nfor k in range(i): total += z[k] * x[k]\nout[i] = total",
    "out[i] = sum(z[:i])",
    "v = np.array([z[i], w[i]]); v[i % 2] = 1j; out[i] = (v + v.conjugate() * 2)[1]",
    "u = [0] * 2; u[i % 2] = z[i]; out[i] = u[0]",
]
ROUNDED = [
    "out[i] = z[i] / w[i] + z[i] / 3 + 1 / w[i]",
    "out[i] = abs(z[i]) + 1j * np.abs(w[i]) + abs(complex(z[i]))",
    "out[i] = np.exp(z[i]) + cmath.exp(1j * x[i])",
    "out[i] = np.sqrt(z[i]) + np.log(w[i]) + cmath.sqrt(x[i]) + cmath.log(z[i])",
    "out[i] = np.angle(z[i]) + 1j * cmath.phase(w[i])",
    "out[i] = z[i] ** 3 + w[i] ** -2 + z[i] ** 0.5 + 2 ** w[i] + z[i] ** 0",
    "out[i] = np.dot(z[:i], w[:i]) + np.linalg.norm(z[i:]) + z[i:].mean()",
]


def waves(dtype, *shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 2)).view(complex)[..., 0].astype(dtype)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("bodies", [EXACT, ROUNDED], ids=["exact", "rounded"])
async def test_complex_arithmetic(runner, tmp_path, dtype, bodies):
    z, w, out = waves(dtype, 3, 40)
    arguments = {"z": z, "w": w, "x": out.real.copy(), "scale": 0.3 - 2j, "out": out}
    rtol = 64 * np.finfo(dtype).eps if bodies is ROUNDED else 0
    await assert_cases(runner, tmp_path, bodies, arguments, rtol=rtol)


@kernel
def functions(i, z, out):
    out[i] = abs(z[i]), np.sqrt(z[i]), np.log(z[i]), np.exp(z[i]), z[i] / z[i]


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
async def test_complex_functions_at_the_ends_of_the_range(runner, dtype):
    info = np.finfo(dtype)
    sizes = [0.0, float(info.tiny) * 8, 1e-9, 1.0, 3.0, float(info.max) / 8]
    parts = [sign * size for size in sizes for sign in (1, -1)]
    z = np.array([complex(*pair) for pair in itertools.product(parts, repeat=2)], dtype)
    _, out = await on_device(runner, functions, len(z), z, np.zeros((len(z), 5), dtype))
    with np.errstate(all="ignore"):
        expected = np.stack([abs(z), np.sqrt(z), np.log(z), np.exp(z), z / z], 1)
    np.testing.assert_allclose(out, expected, 16 * info.eps, info.tiny)


@kernel
def mandelbrot(index, corner, step, counts):
    c, z = corner + complex(index[1], index[0]) * step, 0j
    count = 0
    while count < 50:
        z, count = z * z + c, count + 1
        if abs(z) > 2:
            break
    counts[index] = count


async def test_mandelbrot(runner):
    await assert_agrees(runner, mandelbrot, (41, 61), -2.01 - 1j, 0.05, np.zeros((41, 61), "uint8"))


@reducer(identity=0j)
def Loudest(a, b):
    return a if abs(a) > abs(b) else b


@kernel
def gather(i, z, bins, total, product):
    bins[i % 3] += z[i]
    total.combine(z[i] * z[i].conjugate() + z[i])
    product.combine(np.exp(1j * z[i].real))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
async def test_complex_sums(runner, dtype):
    values, g = waves(dtype, 300, 100), Graph()
    z, (total, product, loudest) = g.constant(values), (g.zeros((), dtype) for _ in range(3))
    bins = g.zeros(3, dtype)
    g.add(gather.command(values.size, g.constant(values.ravel()), bins, Sum(total), Prod(product)))
    g.add(reduce(z, Loudest(loudest)))
    outputs = [bins, total, product, loudest, g.sum(z), g.sum(z, axis=0), g.sum(z, axis=1)]
    for k, each in enumerate(outputs):
        g.output(str(k), each)
    wide = values.astype(complex)
    expected = [wide.reshape(-1, 3).sum(0), (abs(wide) ** 2 + wide).sum()]
    expected += [np.exp(1j * wide.real.sum()), wide.flat[abs(wide).argmax()]]
    results = await g.run(runner)
    for k, each in enumerate([*expected, wide.sum(), wide.sum(0), wide.sum(1)]):
        assert results[str(k)].dtype == dtype
        np.testing.assert_allclose(results[str(k)], each, 1e-3 if dtype == "complex64" else 1e-11)


@kernel
def spin(i, by, z):
    z[0] *= by


def test_what_complex_numbers_cannot_do():
    z = buffer(4, "complex64")
    for make in (Max, lambda result: reduce(z, ArgMax(buffer((), int)))):
        with pytest.raises(TypeError, match="have an order"):
            make(z[0])
    with pytest.raises(TypeError, match="cannot convert"):
        copy(z, buffer(4))
    with pytest.raises(KernelError, match="cannot be made atomic"):
        spin.command(4, 1j, z)
    with pytest.raises(ValueError, match="infinite in complex64"):
        spin.command(1, 1e300j, z)


@kernel
def brief(i, x, y, half, scale, out, wide):
    total = 0.0
    for k in range(len(x)):
        total += x[k]
    out[i, :4] = x[i] * y[i] + 0.1, max(x[i], y[i]), np.sqrt(abs(x[i])), bfloat16(half[i]) * scale
    wide[i] = x[i] * y[i], np.multiply(x[i], y[i]), np.add(x[i], half[i]), total


async def test_bfloat16_computes_as_float16_does(runner):
    x, y, half = np.random.default_rng(0).normal(3, 50, (3, 999))
    x, y, half = x.astype(bfloat16), y.astype(bfloat16), half.astype("float16")
    outputs = np.zeros((999, 4), bfloat16), np.zeros((999, 4), "float32")
    *_, out, wide = await on_device(runner, brief, 999, x, y, half, bfloat16(3), *outputs)
    a, b, h = (each.astype("float32") for each in (x, y, half))
    columns = a * b + 0.1, np.maximum(a, b), np.sqrt(abs(a)), h.astype(bfloat16).astype("f4") * 3
    assert_same(out.astype("float32"), np.stack(columns, 1).astype(bfloat16).astype("float32"))
    columns = a * b, (x * y).astype("float32"), a + h, np.full(999, a.cumsum()[-1])
    assert_same(wide, np.stack(columns, 1))


async def test_bfloat16_converts_and_reduces(runner):
    bits = np.arange(1 << 16, dtype="uint32") << 16
    values = np.concatenate([bits + low for low in (0, 0x7FFF, 0x8000, 0x8001)]).view("float32")
    values = values[~(np.isfinite(values) & (abs(values) > 3.39e38))]
    source, narrow = await runner.array(values), runner.zeros(len(values), "bfloat16")
    back = runner.zeros(len(values), "float32")
    await run(runner, copy(source, narrow), copy(narrow, back))
    with np.errstate(invalid="ignore"):
        assert_same(await back.numpy(), values.astype(bfloat16).astype("float32"))
    g = Graph()
    g.add(fill(ones := g.zeros((3, 4000), "bfloat16"), 1))
    for name, output in {"sum": g.sum(ones, axis=1), "max": g.max(ones)}.items():
        g.output(name, output)
    results = await g.run(runner)
    assert results["sum"].tolist() == [4000] * 3 and results["max"].dtype == bfloat16
    with pytest.raises(ValueError, match="too large for float16"):
        await run(runner, copy(narrow, runner.zeros(len(values), "float16")))
