"""Private arrays and lists: each item's own, shared between names as Python shares them."""

import numpy as np
import pytest
import scipy.ndimage
from oracle import assert_cases, assert_same, indented, load, on_device
from samples import buffer

from runtime import KernelError, kernel
from runtime.language.tree import accesses

HELPERS = """
def bump(array, k):
    array[k] += 1
def ramp(start):
    made = np.empty(3)
    for k in range(3):
        made[k] = start + k
    return made
def rotated(v):
    made = np.zeros(3)
    made[0], made[1], made[2] = v[1], v[2], v[0]
    return made
def same_or_double(v, same):
    if same:
        return v
    return v * 2
def both(v):
    return v + 1, [v[0], 5]
def long_table(start):
    made = np.zeros(100, np.int32)
    made[start] = start
    return made
"""
MAKING = [
    "a = np.zeros(9, np.float32); a[i % 9] = 0.1; out[i, 0] = a[4] + a[-1]",
    "a = np.zeros(5); a[i - 7] = 1; out[i, 0] = a.sum()",
    "a = np.zeros(5); out[i, 0] = 1\nif i == 3: out[i, 0] = a[5]",
    "m = np.ones((3, 3)); m[i % 3, 1] = i; m[1][2] = 9; out[i] = m[:, 1] + m[1]",
    "a = np.array([x[i, 0], i, 0.5]); out[i] = a",
    "a = np.array([[1, 2, 3], [i, 5, 6]], dtype='int32'); out[i] = a[i % 2] * a.shape[0] / a.size",
    "a = np.array([x[i], x[0]]); a[0, 0] = 3; out[i] = a[0] - a[1] + x[i, 0]",
    "out[i] = np.full(3, i) + np.eye(3)[i % 3] + np.zeros_like(x[i]) + np.ones(len(x[i]))",
    "a = np.zeros(3, np.uint8); a[0] = 20 * i; out[i] = a",
    "a = np.zeros(300, np.int16)\nfor k in range(i): a[k * k % 300] += k\nout[i] = a[:3] + a.max()",
    "a = np.ones(80); a[1:] += a[:-1]; a[i] = 0; out[i, 0] = a[::2].sum()",
    "a = x[i].copy(); a[0] = 0; b = a.astype(np.int32); a.fill(2); out[i] = a + b + x[i]",
    "a = long_table(i); b = long_table(2); a[3] += 1; out[i] = a[1:4] + b[1:4]",
    "w = [0.0] * 9\nfor k in range(9): w[k] = single[(i + k) % 20]\nout[i, 0] = sum(w[1:])",
    "w = [0] * 3; w[i % 3] = 0.5; out[i] = w",
    "w = [1, 2, i]; v = w; u = w[:]; v[0] = 7; u[1] = 9; out[i] = w[0], w[1], max(u) + len(u)",
    "m = [[1, 2], [3, i]]; m[0][i % 2] += 5; row = m[1]; row[0] = 0; out[i] = m[0][0], *m[1]",
    "w = [3, 1, 2]\nfor v in w[1:]: w[2] += v\nout[i] = w",
    "m = np.eye(3) + x[i] / 99\nfor j in range(2):\n  for r in range(j + 1, 3):\n"
    "    m[r, j:] -= m[r, j] / m[j, j] * m[j, j:]\nout[i] = m[2]",
    "s = int(x[i, 0]) % 9; e = s + 3; out[i] = single[s:e] * 2 + single[s : s + 3].clip(0, 0.5)",
    "a = np.zeros(3, np.uint8)\nfor j in range(3):\n  if j < i % 3: a[j] = j * 200\nout[i] = a",
    "assert x.shape == out.shape != (3,); out[i, 0] = (i, 1) == (2, 1)",
    "for v in [1, i, 3]: out[i, 0] += v * (2 in [i, 5])",
    "a = x[i].copy(); a.sort(); out[i] = a + np.sort(-x[i]) * 10 + sorted([i, 9, 4])[1]",
    "out[i] = np.median(x[i]), np.median(x[2:4]), x[i].mean()",
]
SHARING = [
    "a = np.zeros(3); b = a; b[0] = i; bump(a, 1); out[i] = a + b",
    "a = b = np.zeros(3); a += i; out[i] = b",
    "a = np.zeros(3); b = a; a = a + 1; b[0] = i; out[i] = a * 10 + b",
    "m = np.zeros((2, 3)); row = m[1]; row += i; m = m + 1; out[i] = row * 10 + m[1]",
    "a, b = ramp(i), ramp(10); a[0] = 0; out[i] = a + b",
    "v = ramp(0)\nfor _ in range(i): v = rotated(v)\nout[i] = v",
    "a, b = ramp(0), ramp(5)\nfor k in range(i): a, b = b, a; a[k % 3] += 1\nout[i] = a - 2 * b",
    "a, b = ramp(0), ramp(1)\nfor _ in range(i): a, b = b, a + b\nout[i] = a",
    "a, b = ramp(0), ramp(1)\nfor _ in range(i): b, a = a + b, b\nout[i] = a",
    "t = ramp(0), ramp(1)\nfor _ in range(i): t = t[0] + t[1], t[0]\nout[i] = t[1]",
    """
    now = np.ones(3)
    for _ in range(i):
        before = now
        now = np.zeros(3)
        for k in range(3):
            now[k] = before[k] + before[k - 1] * k
    out[i] = now
    """,
    """
    best = x[0]
    for k in range(i):
        candidate = ramp(x[k, 1])
        if candidate[0] > best[0]:
            best = candidate
    out[i] = best
    """,
    "v = out[i]\nif i % 2: v = v / 2\nout[i] = v + 1; out[i] += v",
    "v = out[i]\nfor _ in range(i % 3): v = v + x[i]\nv[0] = 5; out[i, 1] = v[0] + v[2]",
    "a = ramp(i); b = same_or_double(a, i % 2); b[0] = -1; out[i] = a + b",
    "a = ramp(i); b = a if i % 2 else a * 2; b[0] = -1; out[i] = a + b",
    "a = np.ones(3); b = a\nif i % 2: a = a + 1\nb[0] = 5; out[i] = a",
    "a, b = ramp(i), ramp(0)\nfor _ in range(3): a, b = rotated(a), a\nout[i] = a - 2 * b",
    "a, b = ramp(i), ramp(0)\nfor k in range(i): a, b = (a if k % 2 else a + 1), a\nout[i] = a * b",
    "a, b, c = x[0], x[1], x[2]\nfor _ in range(i): a, c, b = b + c, b, a\nout[i] = a + b - c",
    "a, w = both(x[i]); a[0] = w[1]; w[0] += 1; out[i] = a + w[0]",
    "m = np.array([x[i], x[0]])\nfor row in m:\n  m = m * 2\n  out[i] += row",
    "for k in range(3):\n  a = np.zeros(3)\n  a[k] = 1\n  out[i] += a",
    "d = x[i] - x[0]; d = d @ d; out[i, 0] = d",
    "if i % 2: a = ramp(1)\nout[i] = a",
    "total = np.zeros(3, np.int64)\nfor k in range(i): total = total + x[k]\nout[i] = total",
]


@pytest.mark.parametrize("bodies", [MAKING, SHARING], ids=["making", "sharing"])
async def test_arrays_and_lists(runner, tmp_path, bodies):
    rng = np.random.default_rng(0)
    x, out = rng.integers(-9, 9, (2, 20, 3)).astype(float)
    arrays = {"x": x, "out": out, "single": rng.random(20, "float32")}
    await assert_cases(runner, tmp_path, bodies, arrays, HELPERS)


TWO_MEANINGS = {
    "a = 0\nfor k in range(i): a = a + x[k]\nout[i] = a": "number on one path and an array",
    "a = np.ones(3)\nif i: a = np.ones((3, 3))\nout[i] = a": "as many axes on every path",
    "a = np.ones(3); b = a\nfor _ in range(i): a = a + 1\nb[0] = 5; out[i] = a": "a .copy",
    "a = np.ones(3); b = c = a\nfor _ in x: a = a + 1\nb[0] = 5; out[i] = c": "a .copy",
    "a = b = np.ones(3)\nfor k in range(2):\n  a = x[k] * 1\n  if k == i: b = a\n"
    "out[i] = a + bumped(b)": "a .copy",
    "s = x[i]\nwhile len(s) > 1: s = s[::2]": "kinds of view",
}


@pytest.mark.parametrize(("body", "message"), TWO_MEANINGS.items(), ids=range(len(TWO_MEANINGS)))
def test_what_cannot_be_followed_is_refused(tmp_path, body, message):
    module = load(
        tmp_path, f"@kernel\ndef bad(i, x, out):\n{indented(body)}def bumped(v): v += 1; return 0"
    )
    with pytest.raises(KernelError, match=f'(?s){message}.*kernels.py", line'):
        module.bad.command(4, buffer((4, 3)), buffer((4, 3)))


@kernel
def leftovers(i, out):
    scratch = np.empty(200, np.int32)
    for k in range(200):
        out[i] += scratch[(i + k) % 200]
        scratch[(i + k) % 200] = i + 1


async def test_an_empty_array_shows_no_other_items_values(runner):
    (out,) = await on_device(runner, leftovers, 5000, np.zeros(5000, "int32"))
    assert not out.any()


@kernel
def median_by_insertion(index, image, out):
    i, j = index
    window = [0] * 9
    for k in range(9):
        row = image[min(max(i + k // 3 - 1, 0), len(image) - 1)]
        value, place = row[min(max(j + k % 3 - 1, 0), len(row) - 1)], k
        while place and window[place - 1] > value:
            window[place] = window[place - 1]
            place -= 1
        window[place] = value
    out[i, j] = window[4]


@kernel
def median_of_slices(index, padded, out):
    i, j = index
    out[i, j] = np.median(padded[i : i + 3, j : j + 3])


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
async def test_median_filters(runner, dtype):
    image = (np.random.default_rng(0).random((37, 90)) * 255).astype(dtype)
    expected = scipy.ndimage.median_filter(image, 3, mode="nearest")
    for function, given in (
        (median_by_insertion, image),
        (median_of_slices, np.pad(image, 1, "edge")),
    ):
        assert_same((await on_device(runner, function, image.shape, given, image))[1], expected)


async def test_sorting_any_length(runner, tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 16))
    x[x > 1.5], x[x < -1.5] = np.nan, -np.inf
    bodies = [f"out[i, :{n}] = np.sort(x[i, :{n}])" for n in (1, 2, 5, 7, 12, 16)]
    bodies += ["out[i, :3] = np.median(x[i, :4]), x[i].argmin(), x[i].max()"]
    await assert_cases(runner, tmp_path, bodies, {"x": x, "out": x})


@kernel
def kick(i, velocities, forces, dt):
    turned = np.array([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]]) @ forces[i]
    turned[2] = 0
    velocities[i] += dt * turned / np.linalg.norm(turned)


def test_small_vectors_need_no_memory_and_no_checks():
    command = kick.command(9, buffer((9, 3)), buffer((9, 3)), 0.1)
    body = command.program.parts[0].summary.kernel.body
    assert [each.memory.name for each in accesses(body)] == ["forces"] * 3 + ["velocities"] * 6
    assert not command.may_fail
