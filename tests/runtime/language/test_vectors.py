"""Arithmetic on small vectors and matrices, held to NumPy."""

import numpy as np
import pytest
from oracle import assert_cases, assert_same, on_device

from runtime import kernel

EXACT = [
    "out[i] = a[i] + b[i] * 0.5 - 2 / (a[i] + 9) + -b[i]",
    "out[i] += 0.1 * (a[i] - b[0]); out[i] *= b[i]; out[i, 1:] /= 3",
    "v = out[i]; v -= a[i] ** 2; v += v[::-1]",
    "out[i] = a[i] * np.array([0.1, 0.2, 0.3]) + (1, 2, 3)",
    "out[i] = np.cross(a[i], b[i]) + np.cross(a[i], (0, 0, 1))",
    "out[i] = np.sqrt(abs(a[i])) + np.floor(b[i]) * np.sign(a[i]) + np.square(b[i])",
    "out[i] = np.minimum(a[i], b[i]) + np.clip(a[i], -0.5, b[i]) + np.where(a[i] > 0, a[i], 0)",
    "out[i] = (a[i] > 0).any(), (a[i] < b[i]).all(), (a[i] > 0).sum()",
    "out[i] = a[i].sum(), np.max(a[i] * b[i]), (a[i] - b[i]).argmin()",
    "m[i] = m[i].T * 2 + a[i] + b[i][:, None]",
    "m[i] = np.outer(a[i], b[i]) - np.eye(3); m[i, 0] = 1",
    "m[i] = a[i]; m[i, :2, 1:] += 1",
    "out[i] = np.float32(a[i]) + (a[i] * 4).astype(np.int32) // 2",
    "out[i] = flat[3 * i : 3 * i + 3] * 2",
    "flat[3 * i : 3 * (i + 1)] += a[i]",
    "out[i, :2] = a[i, 1:] * b[i, :-1]",
    "out[i] = flat[4 * i : 4 * i + 3] + a[i]",
    "out[i] = sum((a[i], b[i], a[0]))",
]
ROUNDED = [
    "out[i] = a[i] @ b[i], np.dot(a[i], a[i]), a[i].dot(b[0])",
    "out[i] = m[i] @ a[i] + b[i] @ m[i]",
    "m[i] = m[i] @ m[i].T; m[i] @= np.outer(a[i], b[i])",
    "out[i, :2] = m[i, :2] @ a[i]",
    "d = a[i] - b[i]; out[i] = d / np.linalg.norm(d) + np.linalg.norm(m[i])",
    "out[i] = np.exp(a[i]) * np.sin(b[i]) + np.tanh(a[i]) + np.hypot(a[i], b[i])",
    "out[i] = np.dot(flat[i:], flat[: len(flat) - i]), np.linalg.norm(flat[i:]), flat[i:].mean()",
    "out[i, 0] = np.dot(flat[i:], flat[2:])",
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("bodies", [EXACT, ROUNDED], ids=["exact", "rounded"])
async def test_vectors_and_matrices(runner, tmp_path, dtype, bodies):
    rng = np.random.default_rng(0)
    shapes = {"a": (41, 3), "b": (41, 3), "out": (41, 3), "m": (41, 3, 3), "flat": 123}
    arrays = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    rtol = 64 * np.finfo(dtype).eps if bodies is ROUNDED else 0
    await assert_cases(runner, tmp_path, bodies, arrays, rtol=rtol)


@kernel
def blend(i, first, second, mean, gap, grey):
    mean[i] = (first[i] + second[i]) // 2
    difference = first[i] - second[i]
    gap[i] = difference @ difference + first[i].sum() - sum(second[i])
    grey[i] = np.dot(first[i], (0.25, 0.5, 0.25))


async def test_narrow_vectors_are_computed_wide(runner):
    first, second = np.random.default_rng(0).integers(0, 256, (2, 99, 3))
    pixels = [each.astype("uint8") for each in (first, second, first)]
    *_, mean, gap, grey = await on_device(runner, blend, 99, *pixels, first[:, 0], pixels[0][:, 0])
    assert_same(mean, ((first + second) // 2).astype("uint8"))
    assert_same(gap, ((first - second) ** 2 + first - second).sum(1))
    assert_same(grey, (first @ [0.25, 0.5, 0.25]).astype("uint8"))


@kernel
def mean_of_row(i, rows, out):
    out[i] = rows[i].mean()


async def test_a_long_row_is_summed_accurately(runner):
    rows = np.full((2, 1_000_000), 0.1, "float32")
    assert_same((await on_device(runner, mean_of_row, 2, rows, rows[:, 0] * 0))[1], rows[:, 0])
