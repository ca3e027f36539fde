"""Each supported operation gives NumPy's shape, dtype and values, at fixed and varying sizes."""

import numpy as np
import pytest
from numpy_oracle import assert_programs

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "x": RANDOM.integers(-8, 9, 7).astype("float32") / 4,
    "y": RANDOM.integers(1, 9, 7).astype("float32") / 2,
    "m": RANDOM.integers(-8, 9, (7, 4)).astype("float32"),
    "c": RANDOM.integers(-8, 9, (2, 7, 3)).astype("float32"),
    "u": RANDOM.integers(0, 256, 7).astype("uint8"),
    "k": np.array([3, 0, -1, 3, 1, 0, 2]),
    "z": RANDOM.integers(-4, 5, 14).astype("float32").view("complex64"),
    "s": np.array(1.5, "float32"),
    "n": np.array([2, np.nan, -0.0, 0, np.inf, 2, np.nan], "float32"),
}
ELEMENTWISE = [
    "x * 2 + y / 4 - s, 3 - x, -x ** 2, x // y, x % y",
    "u + u, u * 200, u >> 1, ~u, u / 2, u + k, u > 300, u == -1",
    "(x > 0) & (y < 3) | ~(x == y)",
    "m + x[:, None] * np.arange(4), m * [1, 2, 3, 4], np.float64(2) * x",
    "np.where(x > 0, x, 0), np.where(k, u, -1.5)",
    "np.clip(x, -1, 1), u.clip(-5, 100), np.clip(m, None, y[:, None])",
    "x.astype('int8'), k.astype(bool), (x * 999).astype('float16'), np.round(x), x.round(1)",
    "np.multiply.outer(x, m[0]), np.outer(x, y)",
    "np.add(x, y, out=y); x *= y; x -= 1; x, y",
    "x[1:] += x[:-1]; m += m[::-1]; x, m",
    "np.add(u, 1, dtype='int32'), np.divmod(k, 2)[1]",
    "z.imag = z.real; z.real, z * z.conj() + 1j, x.imag",
    "t = s / 3 + 1; x * t, t",
    "t = s * 2; s += 1; x * t, s",
    "w = s.astype('f8'); v = w; w += 1; t = x[0].astype('f8'); r = t; t += 1; v, r",
    "w = np.where(s > 0, s, 0); v = w; w += 1; t = np.copy(x[0]); r = t; t += 1; v, r",
    "(x > 0) ** 2, np.power(x > 0, 2), (s > 0) ** 2, k < 2**70, u == 2**64, k >= -(2**63) - 1",
    "np.round(z / 3), np.round(z * 4, -1), z[0].round()",
]
SHAPES = [
    "m.reshape(-1), m.T.reshape(-1), c.reshape(2, -1), m.reshape(-1, 2, 2)[:, 1], c.ravel()",
    "v = m.reshape(-1); v[1] = 99; m",
    "v = m.T.ravel(); v[1] = 99; m",
    "v = m[:, 0].ravel(); v += 1; v = x[::-1].ravel(); v += 1; v = y[1:].ravel(); v += 1; m, x, y",
    "np.concatenate([x[1:], x[:1]]) + x, np.stack([np.concatenate([x[-2:], x[:-2]]), y])",
    "np.concatenate([x[1:], y, x[:1]]), np.concatenate([[0], np.cumsum(k)[:-1]]) + k",
    "np.concatenate([x[:1], y[2:], x[1:-1], k[-2:]]), np.concatenate([m[1:], m[2:2], m[:1]])",
    "x[None, :, None].squeeze(), np.expand_dims(m, (0, 2)), c[..., 0], c.swapaxes(0, 2)",
    "np.broadcast_to(x, (2, *x.shape)), np.flip(m), np.flip(c, 1), np.moveaxis(c, 0, -1)",
    "v = m.view('int32'); v[:, 0] = 0; m, m.view('uint8'), z.view('float32'), m.view('float64')",
    "np.concatenate([x, y, [1, 2]]), np.concatenate([m, x[:, None]], axis=1)",
    "np.stack([x, y], 1), np.stack([x[0], s, 2.0])",
    "np.pad(m, 1), np.pad(x, (2, 0), constant_values=5), np.pad(m, 1, constant_values=(1, 2))",
    "np.pad(m, ((1, 2), (9, 0)), 'reflect'), np.pad(x, 9, 'symmetric'), np.pad(x, 2, 'edge')",
    "np.pad(x, 8, 'wrap'), np.roll(x, 9), np.roll(m, (-1, 1), (0, 1)), np.roll(m, 3)",
    "p = np.pad(m, 1); p[2:, 1:-1] + p[1:-1, :-2], -p[1:][1:], -p[::2], -p.T, p[0] + 1",
    "p = np.pad(m, 2, 'edge'); m += 1; q = np.pad(m, 1, 'wrap'); q[0] = 0; -p[1:], -q[:-1]",
    "np.roll(x, k[0]), np.roll(m, [1, 2], 0)",
    "np.diff(m, 2), np.diff(x > 0)",
    "np.zeros_like(m), np.ones_like(x, dtype='int8'), np.full_like(k, 2.5), ",
    "x.shape[0] * k, x / x.shape[0], np.arange(x.shape[0], like=x), np.zeros(3, like=x)",
]
ASSIGNMENT = [
    "x[1:] = x[:-1]; m[:, 1] = y; m[0] = 7; m[-1, 2:] = [1, 2]; x, m",
    "x[...] = x[::-1]; k[:] = y; x, k",
    "x[0], x[1] = x[1], x[0]; x",
    "t = x[0]; t += 1; x[1] += t; x, t",
    "t = x[2]; x[:] = 0; x[3] = 5; t + 0, y * t",
    "t = x.sum(); v = t; v += 1; t, v",
    "t = z[0].real; r = z[1].imag; z[:2] = 5; r += 1; t + 0, r, z",
    "t = np.broadcast_to(x, (2, *x.shape))[0, 0]; x[0] = 5; t + 0",
    "t = x[0]; v = t[None]; x[0] = 5; v + 0, v[[0, 0]], t.T + 0, t.view('i4') + 0, t[...] + 0",
    "t = x.sum(); v = t.reshape(1); v += 1; w = x.sum(keepdims=True); w += 1; t, v, w",
    "j = y.argmax(); m[j][0] = -5; r = m[j]; r += 1; m[j] *= 2; c[1, j][1:] = 0; m, r, c",
    "r = m[k[0]]; t = r[0]; k[0] = 1; m += 1; v = r + t; r[1] = 99; m[:, 2] = 0; v, r, m",
    "j = k[0]; i = k[1]; m[j], m[i] = m[i], m[j]; c[i][j][0] = 99; x[j, ...][...] = 9; m, c, x",
    "r = m[np.copy(k[0])]; r += 1; v = m[y > 1]; v[0][1] = 99; m, v",
    "x[x > 0] = 0; m[m < 0] = s; x, m",
    "x[x > 0] *= 2; m[y > 2] = m[y > 2] + 1; y[x < 0] = x[x < 0]; x, y, m",
    "m[x > 0] = 0; m[x < 0, 1] = 3; m",
    "x[k] = y; m[k, 1:] = y[:, None]; x, m",
    "x[k] += 1; y[k[0]] = 0; x, y",
    "np.add.at(x, k, y); np.maximum.at(m, (k, k), 0); np.add.at(u, k, 200); x, m, u",
]
INDEXING = [
    "x[k], m[k], m[:, k], m[k, k], c[:, k, 1], c[0, :, k % 3], x[k[:, None] * [1, 0]]",
    "x[k[0]], m[k[2]], m[k.argmax(), 1:], x[[0, -1]], m[:, np.array([True, False, True, True])]",
    "np.take(m, k), m.take(k, axis=1), np.take_along_axis(m, k[:, None], 1)",
]
FOUND = [
    "x[x > 0], x[x > 99], m[m > 0], m[x > 0], np.flatnonzero(m > 0), np.nonzero(m > 0)[1]",
    "v = x > 0; x[v] * y[v] + s, x[x > 0] - y[x > 0], x[v][y[v] > 2], m[v][:, 1:] + m[0, 1:]",
    "v = m[y > 1]; v.sum(), v.max(), v.argmin(), v.sum(0), v.min(0), v.argmax(1), v.all(0)",
    "v = y[y > 1]; v[0], v[-1], v[:2], v[::-1], np.diff(v), v[k[1]], v.cumsum(), np.sort(v)",
    "v = n[k != 1]; np.argsort(v, stable=True), np.searchsorted(np.sort(v), x), v @ v",
    "m[x > 0] @ m.T",
    "np.stack([x[x > 0], y[x > 0]], 1), np.concatenate([m[x > 0], m[x > 0, :2]], 1)",
    "y[y > 1][None, 0], m[y > 1][None, -1, 1:], m[y > 1][0, None]",
]
REDUCTIONS = [
    "x.sum(), m.sum(0), c.sum((0, 2), keepdims=True), u.sum(), (x > 0).sum(), y.prod(), z.sum()",
    "m.min(1), np.max(c, axis=-2), n.max(), m.argmin(), c.argmax(1, keepdims=True), n.argmin()",
    "m.any(1), np.all(m), k.all(), np.count_nonzero(m, 0), np.add.reduce(m), u.sum(dtype='uint8')",
    "m.cumsum(0), m.cumsum(), np.cumprod(y), u.cumsum(), np.maximum.accumulate(n)",
    "np.sort(n), np.argsort(n, stable=True), np.sort(m, 0), np.argsort(m, None, stable=True)",
    "np.searchsorted(np.sort(n), n), np.searchsorted(np.sort(x), y, 'right')",
    "np.sort(k).searchsorted(1)",
    "x @ y, m.T @ m, m @ m[0], x @ m, c.mT @ m, np.dot(m.T, c)",
    "k @ k, u[:, None] @ u[None]",
    "a = m[:4]; a @= a; m, (m > 0) @ (m.T > 0)",
]
ROUNDED = [
    "np.exp(x) * np.sin(y) + np.sqrt(y) ** 3, np.tanh(u), np.hypot(x, k), abs(z), np.angle(z)",
    "m.mean(), m.mean(0), k.mean(), m.var(1), np.std(c, (0, 1), ddof=1, keepdims=True), z.var()",
    "np.linalg.norm(m), np.linalg.norm(m, axis=1), np.linalg.norm(k, 1), np.linalg.norm(z, np.inf)",
    "v = m[y > 1]; v.mean(), v.std(0), v.var(ddof=1), v.mean(1), np.linalg.norm(v)",
    "e = np.exp(m - m.max(1, keepdims=True)); e / e.sum(1, keepdims=True)",
]
TABLES = {
    "elementwise": ELEMENTWISE,
    "shapes": SHAPES,
    "assignment": ASSIGNMENT,
    "indexing": INDEXING,
    "found": FOUND,
    "reductions": REDUCTIONS,
    "rounded": ROUNDED,
}


@pytest.mark.parametrize("table", TABLES)
async def test_operations(runner, table):
    """A simulated GPU takes long to compile for, so each vendor runs a third of the programs."""
    programs = TABLES[table]
    if runner.policy != "thread":
        programs = programs[runner.policy == "hip" :: 3]
    ulps = 16 * (table == "rounded")
    for varying in False, True:
        kept = [each for each in programs if not (varying and "m[:4]" in each)]
        await assert_programs(runner, kept, ARRAYS, varying, ulps, optimize=False)
