"""Rows and slices of buffers mean in a kernel what they mean in NumPy."""

import itertools

import numpy as np
import pytest
from oracle import assert_agrees, assert_cases, assert_same, atomic_buffers, on_device, run
from samples import buffer

from runtime import KernelError, Size, atomic_add, kernel
from scheduler import Graph

N = 21
ROWS = [
    "p = a[i]; out[i, 0] = p[0] + p[-1] + len(p)",
    "out[i][1] = a[i][i % 5] + cube[i][1][2] + cube[i, 0][1] + cube[i][..., 1][1]",
    "p = out[i]; p[2] = 7; p[-1] += 3; q = p; q[2] *= 2",
    "out[i, 0] = a[i + 1][0]",
    "p = a[i - 30]",
    "out[i, 0] = a[i][i - 3]",
    "out[i, 0] = a[:, 2][i] + a.T[3, i] + a[i, None].shape[0]",
    "for v in a[i]: out[i, 0] = out[i, 0] * 2 + v",
    "for row in cube[i]:\n  for v in row: out[i, 1] = out[i, 1] * 2 + v",
    "for k, v in enumerate(a[i], 1): out[i, 0] += k * v",
    "for k, (u, v) in enumerate(zip(a[i], x[i:])): out[i, k] = u - v",
    "for u, v in zip(a[i], x[i:], strict=True): out[i, 0] += u * v",
    "for w, v, k in zip((3, 5, 7), x[i:], range(9, 0, -2)): out[i, 0] += w * v * k",
    "for u, v in zip((1, 2), x[i:], strict=True):\n  out[i, 0] += u\n  if v > 4: break",
    "for u, v in zip(a[i], x, strict=True):\n  out[i, 0] += u\n  if u > 4: break",
    "for v in reversed(a[i]):\n  if v < 0: break\n  out[i, 0] = out[i, 0] * 2 + v",
    "for k in reversed(range(1, i, 3)): out[i, 0] = out[i, 0] * 2 + k",
    "out[i] = sum(a[i]), min(a[i]), max(a[i]), sum(x[:i], 5), len(x[i:])",
    "out[i, 0] = max(x[i : 2 * i - 5])",
    "s = x[:i]; out[i] = s.sum(), np.prod(s[:3]), 3 in s, s.min(), s.argmax()",
    "out[i, :4] = any(x[:i]), all(x[:i]), a[i:].any(), cube[i].argmin()",
    "u, v, w = cube[i, 0]; out[i, 0] = u * 100 + v * 10 + w",
    "first, second = cube[i]; out[i, 0] = first[0] - second[2] + total(*first)",
    "out[i] = a[N - 1 - i]",
    "out[i] = 4; out[i, 1::2] = a[i, :2]; out[i, 0] += 1",
    "out[i] = a[i]; out[i, 1:] = out[i, :-1]; out[i] = out[i, ::-1]",
    "long[i] = x[:20]; long[i, 3:] += x[i]; long[i] -= x[1:]",
    "long[i, :i] = x[2 : i + 2]",
    "long[i, i : i + 2] = 1, 2",
    "p = a[i] if i % 2 else x[i:]; out[i, :2] = len(p), sum(p)",
    "p = out[i] if i % 2 else long[i]; p[1] = 5; p[2:4] += 1",
    "p = (a[i], x, cube[i, 1])[i % 3]; out[i, 0] = p[4]",
    "s = x\nwhile len(s) > i: s = s[2:]\nout[i, :2] = len(s), sum(s)",
    "s = x[i:]\nfor v in s:\n  s = s[1:]\n  out[i, 0] += v * len(s)",
    "last = a[0]\nfor k in range(i):\n  row = a[k]\n  out[i, 0] += row[0] * last[1]\n  last = row",
    "p, q = a[i], a[0]\nfor _ in range(i): p, q = q, p\nout[i, 0] = p[0] - q[1]",
    "for source in (x, a[i]): out[i, 0] += source[1]",
    "if x[i] > 0: out[i, :2] = long[i, x[i] : x[i] + 2] * 2",
    "fill(out[i, 1:], later(x, i))",
]
HELPERS = f"""
N = {N}
def total(u, v, w):
    return u + v + w
def fill(row, source):
    for k in range(min(len(row), len(source))):
        row[k] = source[k]
def later(values, k):
    if k % 2:
        return values[k:]
    return values[::-1]
"""


async def test_rows(runner, tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"x": N, "a": (N, 5), "cube": (N, 2, 3), "out": (N, 5), "long": (N, 20)}
    arrays = {name: rng.integers(-3, 9, shape) for name, shape in shapes.items()}
    await assert_cases(runner, tmp_path, ROWS, arrays, HELPERS)


BOUNDS = [-(2**63), -9, -6, -5, -2, -1, 0, 1, 2, 4, 5, 6, 2**63 - 1]
SLICES = [
    f"s = x[{key}]\nout[i, 0] = len(s)\nfor v in s: out[i, 1] = out[i, 1] * 7 + v\n"
    "out[i, 2] = s[-1]"
    for step in ("", ":2", ":-1", ":-3")
    for key in (f"ends[i, 0]:ends[i, 1]{step}", f"ends[i, 0]:{step}", f":ends[i, 1]{step}")
] + ["s = x[::-1][ends[i, 0] :][: ends[i, 1] : 2]; out[i] = len(s), sum(s), s[1]"]


@pytest.mark.parametrize("length", [0, 5])
async def test_slices_clamp(runner, tmp_path, length):
    ends = np.array(list(itertools.product(BOUNDS, repeat=2)))
    arrays = {"ends": ends, "x": np.arange(1, length + 1), "out": np.zeros((len(ends), 3), int)}
    await assert_cases(runner, tmp_path, SLICES, arrays)


@kernel
def sparse_product(i, starts, columns, values, x, y):
    first, last = starts[i], starts[i + 1]
    y[i] = 0
    for column, value in zip(columns[first:last], values[first:last], strict=True):
        y[i] += value * x[column]


async def test_rows_of_a_sparse_matrix(runner):
    rng = np.random.default_rng(0)
    starts = np.sort(rng.integers(0, 500, 101)).astype("int32")
    arrays = rng.integers(0, 70, 500), rng.random(500), rng.random(70), np.ones(100)
    await assert_agrees(runner, sparse_product, 100, starts, *arrays)


@kernel
def windows(index, image, out):
    i, j = index
    out[i, j] = image[max(i - 1, 0) : i + 2, max(j - 1, 0) : j + 2].max()


async def test_windows_are_cut_short_at_the_edges(runner):
    for shape in (1, 1), (3, 5), (40, 70):
        image = np.random.default_rng(0).random(shape, "float32")
        await assert_agrees(runner, windows, shape, image, image)


@kernel
def through_views(i, read, unused, measured, written, either, other, updated):
    row, _ = read[i], unused[i]
    target = written[i]
    target[0] = row[0] + len(measured[i])
    (either if row[1] else other)[i][:] = 1
    mine = updated[i, 1:]
    mine += 1


def test_reads_and_writes_follow_views():
    names = through_views.__wrapped__.__code__.co_varnames[1:8]
    command = through_views.command(8, *[buffer((8, 3), name=name) for name in names])
    assert [each.storage.name for each in command.reads] == ["read", "updated"]
    assert [each.storage.name for each in command.writes] == [*names[3:]]
    assert not command.overwrites and not command.may_fail and not atomic_buffers(command)


@kernel
def sum_rows(i, rows, out):
    out[i] = sum(rows[i]) + sum(rows[i][1:])


async def test_a_row_may_have_a_varying_length(runner):
    g = Graph()
    n, m = g.size(max=50), g.size(max=40)
    rows, out = g.input("rows", (n, m), "int64"), g.zeros(n, "int64")
    g.add(command := sum_rows.command(n, rows, out))
    g.output("out", out)
    plan = await g.compile(runner)
    for shape in (3, 0), (1, 1), (50, 40):
        x = np.random.default_rng(0).integers(0, 9, shape)
        assert_same((await plan(rows=x))["out"], x.sum(1) + x[:, 1:].sum(1))
    assert not command.may_fail
    assert sum_rows.command(9, buffer((9, 3), int), buffer(9, int)).program is command.program


@kernel
def deposit(i, cells, amounts, grid, counts):
    grid[cells[i]] += amounts[i]
    atomic_add(counts[cells[i]][::-1], 0, 1)


async def test_rows_that_items_share_are_updated_atomically(runner):
    rng = np.random.default_rng(0)
    cells, amounts = rng.integers(0, 4, 20_000), rng.integers(0, 9, (20_000, 3))
    outputs = np.zeros((4, 3), int), np.zeros((4, 2), int)
    await assert_agrees(runner, deposit, len(cells), cells, amounts, *outputs)


@kernel
def pull_next(i, rows):
    rows[i] = rows[i - 1]


@kernel
def shift(i, source, target):
    target[1:] = source[:-1]


async def test_races_and_overlaps_through_views_are_refused(runner):
    with pytest.raises(KernelError, match="another writes"):
        pull_next.command(9, buffer((9, 3)))
    x = await runner.array(np.arange(100))
    with pytest.raises(ValueError, match="overlap"):
        shift.command(1, x, x)
    await run(runner, shift.command(1, x[:9], x[:9]))
    assert (await x.numpy()).tolist()[:10] == [0, *range(8), 9]


@kernel
def doubled(i, rows, out):
    out[i] = rows[i] * 2


async def test_a_row_used_whole_specialises_the_kernel_on_its_length(runner):
    programs = {}
    for n, length in itertools.product((5, 700), (1, 2, 3, 16)):
        rows = np.random.default_rng(0).random((n, length))
        assert_same((await on_device(runner, doubled, n, rows, rows))[1], rows * 2)
        command = doubled.command(n, buffer(rows.shape), buffer(rows.shape))
        assert programs.setdefault(length, command.program) is command.program
        assert not command.may_fail
    for length in (17, Size(3)):
        with pytest.raises(KernelError, match=r"(?s)fixed length of 1 to 16.*rows\[i\] \* 2"):
            doubled.command(4, buffer((4, length)), buffer((4, length)))
    with pytest.raises(KernelError, match="3 values cannot be stored in 2"):
        doubled.command(4, buffer((4, 3)), buffer((4, 2)))
