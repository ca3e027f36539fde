"""Updates of an element that items may share are atomic or refused, and others are left alone."""

import time

import numpy as np
import pytest
from conftest import SIMULATED
from oracle import assert_agrees, assert_same, atomic_buffers, load, on_device, run
from samples import buffer

from runtime import KernelError, Size, atomic_add, kernel
from runtime.backends.interface import host_target
from scheduler import Graph


def add_to(counts, k, amount):
    counts[k] = counts[k] + amount


def clamped(value, low, high):
    if value < low:
        return low
    return min(value, high)


@kernel
def spellings(i, cells, a, b, c, d, e, f, g, one):
    k = cells[i]
    a[cells[i]] += 1
    if i % 3:
        b[k] -= 2
    add_to(c, k - 4, 0.5)
    d[k] = max(d[k], i)
    if i < e[k]:
        e[k] = i
    f[k] ^= i
    g[k] = clamped(g[k] + 1, 0, 1 << 40)
    one[()] += np.float64(0.25)


async def test_every_spelling_of_an_update_counts(runner):
    n = 3001 if runner.policy in SIMULATED else 400_001
    cells = np.random.default_rng(0).integers(0, 3, n)
    arrays = [np.zeros(4, dtype) for dtype in ("i4", "u8", "f4", "i8", "f8", "u4", "i8")]
    arrays[4] += n
    _, *results, one = await on_device(runner, spellings, n, cells, *arrays, np.zeros((), "f4"))
    i = np.arange(n)
    expected = [np.add, np.subtract, np.add, np.maximum, np.minimum, np.bitwise_xor, np.add]
    values = [1, 2 * (i % 3 > 0), 0.5, i, i, i, 1]
    for have, want, ufunc, value in zip(results, arrays, expected, values, strict=True):
        ufunc.at(want, cells, np.asarray(value).astype(want.dtype))
        assert_same(have, want, ufunc.__name__)
    assert one == n / 4


@kernel
def narrow(i, cells, flags, pixels, shorts, halves):
    k = cells[i]
    flags[k] = not flags[k]
    pixels[k] += 3
    shorts[k] -= 1
    halves[k] = np.maximum(halves[k], i % 2000)


async def test_narrow_elements_are_updated_without_harm_to_their_neighbours(runner):
    n = 2001 if runner.policy in SIMULATED else 30_001
    cells = np.random.default_rng(1).choice([0, 1, 2, 3, 5, 6], n)
    arrays = [np.ones(7, dtype) for dtype in ("?", "u1", "i2", "f2")]
    arrays[3][5] = np.nan
    await assert_agrees(runner, narrow, n, cells, *arrays)


@kernel
def tickets(i, cells, counts, records, ticket, broke, tries):
    old = counts[cells[i]]
    counts[cells[i]] = old + 1
    ticket[i] = old
    won, seen = False, 0
    best = records[0]
    seen += 1
    if i > best:
        records[0], won = i, True
    broke[i], tries[i] = best if won else -5, seen


async def test_an_update_knows_the_value_that_it_replaced(runner):
    n = 2000 if runner.policy in SIMULATED else 200_000
    cells, outputs = np.arange(n) % 2, [np.zeros(n, "int64")] * 3
    arrays = cells, np.zeros(2, "int32"), np.full(1, -1), *outputs
    _, counts, _, ticket, broke, tries = await on_device(runner, tickets, n, *arrays)
    assert counts.tolist() == [n // 2] * 2 and (tries == 1).all()
    assert sorted(ticket[::2]) == sorted(ticket[1::2]) == list(range(n // 2))
    winners = np.flatnonzero(broke != -5)
    assert broke[winners].tolist() == [-1, *winners[:-1]] and winners[-1] == n - 1


@kernel
def visit(i, targets, level, depths, queue, length, claims):
    node = targets[i]
    if node >= 0 and depths[node] < 0:
        depths[node] = level
        queue[atomic_add(length, (), 1)] = node
        claims[i] = node + 1


async def test_what_follows_a_guarded_update_runs_only_in_the_item_that_made_it(runner):
    n = 2000 if runner.policy in SIMULATED else 200_000
    targets, empty = np.arange(n) % 101 - 1, np.zeros(n, int)
    arguments = targets, 7, np.full(100, -1), empty, np.zeros((), "i4"), empty
    _, depths, queue, length, claims = await on_device(runner, visit, n, *arguments)
    assert length == 100 and (depths == 7).all()
    assert sorted(queue[:100]) == sorted(claims[claims > 0] - 1) == list(range(100))


def scale_rows(row, starts, values, positive):
    for k in range(starts[row], starts[row + 1]):
        values[k] *= row - 1
        positive[k] = values[k] > 0


async def test_a_kernel_can_promise_that_its_items_share_nothing(runner):
    arrays = np.array([0, 2, 2, 5]), np.arange(5.0), np.zeros(5, bool)
    buffers = [buffer(each.shape, each.dtype) for each in arrays]
    with pytest.raises(KernelError, match="check_races=False"):
        kernel(scale_rows).command(3, *buffers)
    promised = kernel(check_races=False)(scale_rows)
    assert not atomic_buffers(promised.command(3, *buffers))
    await assert_agrees(runner, promised, 3, *arrays)


@kernel
def scatter(i, cells, sums, products):
    sums[cells[i]] += 1
    products[cells[i] + 1] *= 2


async def test_an_atomic_update_checks_its_index(runner):
    sums, products = runner.zeros(3, "int64"), await runner.array(np.ones(3, "int64"))
    with pytest.raises(IndexError, match="scatter indexed"):
        await run(runner, scatter.command(5, await runner.array([0, -2, 2, 3, 0]), sums, products))
    assert ((await sums.numpy()).tolist(), (await products.numpy()).tolist()) == (
        [2, 1, 1],
        [1, 4, 2],
    )


@kernel
def fold_rows(i, width, x, out):
    out[i % width] += x[i]


async def test_an_update_is_atomic_if_it_could_collide_at_any_size(runner):
    g = Graph()
    n, width = g.size(50_000), g.size(50_000)
    g.input("shape", width, "int8")
    g.add(
        command := fold_rows.command(n, width, g.input("x", n, "int64"), out := g.zeros(width, int))
    )
    g.output("out", out)
    assert atomic_buffers(command) == {"out"}
    result = await g.run(runner, x=np.ones(50_000, int), shape=np.zeros(2, "int8"))
    assert result["out"].tolist() == [25_000] * 2


# Over 8 items, or 4 by 6. `a` has 64 elements and `m` is 8 by 8, `s` is 4 and `held` is 0-d.
UNTOUCHED = [
    "a[i] += 1",
    "a[-1 - i] *= 2",
    "a[3 * i] += 1; a[3 * i + 1] -= a[3 * i + 2]",
    "a[i + s] += 1",
    "a[i + held] += 1",
    "a[i] += a[i + 2 * s]",
    "a[i % 8] += 1",
    "a[(i + 1) % 8] += 1",
    "for k in range(s): a[i * s + k] += 1",
    "for k in range(i, 64, 8): a[k] += 1",
    "k = i\n    while k < 64: a[k] += 1; k += 8",
    "a[8 * i + p[i] % 8] += 1",
    "for k in range(1, p[i]): a[8 * i + k % 8] += a[8 * i]",
    "m[i, p[i]] += 1",
    "m[s, i] = m[s - 1, i] + m[s - 1, i - 1]",
    "if i == 0: a[0] += 1",
    "if i == held: a[p[0]] += a[1]",
    "if i: return\n    for k in range(8): a[p[k]] += 1; a[k] = a[p[k]]",
    "if i % 2 == 1: a[i] = a[i - 1] + a[i + 1]",
    "if i % (2 * s) == 0: a[i] += a[i + s]",
    "a[i], a[63 - i] = a[63 - i], a[i]",
    "j = i ^ s\n    if j > i and a[i] > a[j]: a[i], a[j] = a[j], a[i]",
    "k = i // s * 2 * s + i % s; u, v = a[k], a[k + s]; a[k], a[k + s] = u + v, u - v",
    "a[i] = a[p[i]]",
    "a[p[i]] = i",
    "a[0] = 1",
    "a[find(p, i)] = a[find(p, i + 1)] + 1",
    "k = 8 * i + 7\n    while k > 8 * i and a[k - 1] > 0: a[k] = a[k - 1]; k -= 1",
    "a[i[0] * 6 + i[1]] += 1",
    "if i[1] == 0: a[i[0]] += 1",
    "for k in range(i[1], 1): a[i[0]] += 1",
    "r, c = i\n    if r < c: m[r, c], m[c, r] = m[c, r] + m[r, c], m[r, c]",
    "r, c = i\n    if r > held and c > held >= 0: m[r, c] -= m[r, held] * m[held, c]",
    "r, c = i\n    if r and c and (r + c) % 2 == held: m[i] = m[r - 1, c] + m[r, c + 1]",
]
SUMMED = [
    "a[p[i]] += 1",
    "if i < len(p): a[0] += p[i]",
    "if p[i]: a[i // 2] -= 1",
    "a[i] += 1; a[i + 1] += 1",
    "a[i % s] = 1 + a[i % s]",
    "a[min(i, 6)] += 1",
    "a[i * (s - 4)] += 1",
    "a[i * 64 // 7 - 64] += 1",
    "a[np.uint8(i * 64) // 4] += 1",
    "a[int(uniform(1, i) * 64)] += 1",
    "for k in range(s + 1): a[i * s + k] += 1",
    "for k in range(p[i], p[i + 1]): a[k] += 1",
    "a[0] += atomic_add(m, (0, 0), 1)",
    "old = a[0]; new = old + p[i]; a[0] = new; m[i, 0] = new",
    "a[find(p, i)] += 1",
    "a[2 * p[i] + 1] = a[1 + p[i] * 2] + 1",
    "a[i[0]] += m[i]",
    "a[i[0] * 5 + i[1]] += 1",
]
RETRIED = [
    "a[p[i]] *= 2",
    "a[0] = max(a[0], p[i])",
    "a[0] += a[0]",
    "if a[p[i]] == 0: a[p[i]] = i",
    "total = a[p[i]]\n    for k in range(8): total += m[i, k]\n    a[p[i]] = total",
    "old = a[p[i]]; a[p[i]] = i; m[i, 0] = old",
    "if i and a[p[i]] < i: a[p[i]] = i",
    "if i < a[p[i]]: a[p[i]] = i; held[()] = 1",
    "for k in range(8):\n        if a[k] == 0: a[k] = i + 1; break",
]
UNSAFE = [
    "a[find(p, i)] = a[find(p, i)] + 1",
    "if p[i] > a[0]: a[0] = p[i]; a[1] = i; return",
    "m[i, 0] = a[p[i]]; a[p[i]] = i",
    "m[i, int(a[p[i]])] = 1; a[p[i]] += 1",
    "a[p[i]] += 1; m[i, 0] = a[p[i]]",
    "atomic_add(a, p[i], 1); m[i, 0] = a[p[i]]",
    "if a[p[i]]: return\n    a[p[i]] = 1",
    "a[p[i] - 1 + s] = a[s + p[i] - 1] + 1",
    "a[find(p, i)] = neighbour(a, find(p, i), 0) + 1",
    "old = a[p[i]]; p[8] = 0; a[p[i]] = old + 1",
    "if i > a[p[i]]: a[p[i]] = i; m[0, p[i]] = i",
    "old = a[p[i]]; a[p[i]] = old + 1; a[p[i]] = old + 2",
]
READS = [
    "a[i + 1] = 0.5 * (a[i] + a[i + 2])",
    "if 0 < i < 7: a[i] += a[i - 1]",
    "if p[i] % 2 == 0: a[i] = a[i + 1]",
    "if i < held: a[i] = a[i + 1]",
    "a[i] = a[7 - i]",
    "k = 1\n    while k <= i: a[i] += a[i - k]; k *= 2",
    "k, total = i - 1, 0.0\n    while k >= 0: total += a[k]; k -= 1\n    a[i] = total",
    "a[i] += a[i + s]",
    "a[i] = a[(i + 1) % 8]",
    "a[i] /= a[0]",
    "a[i] = a[i - 64 + 1]",
    "a[i] = neighbour(a, i)",
    "for k in range(8): a[i] += m[i, k] * a[k]",
    "if i == 0: a[0] = 0\n    a[0] += 1",
    "if i == 0: a[0] = 0\n    atomic_add(a, 0, 1)",
    "m[i, 0] = a[0]\n    if i == 3: a[0] += 1",
    "m[i] = m[i[1], i[0]]",
    "m[i] = min(m[i], m[i[0], 2] + m[2, i[1]])",
]
HELPERS = """
def neighbour(a, i, step=1):
    return a[max(i - 1, 0)] if step else a[i]
def find(p, i):
    for k in range(8):
        if p[k] == i:
            return 9
    if i < 8:
        return i
    return 0
"""


def command_of(directory, lines, length=None):
    module = load(directory, f"@kernel\ndef work(i, a, m, p, s, held):\n    {lines}\n{HELPERS}")
    extent = (length or 4, length or 6) if "i[0]" in lines or "r, c" in lines else length or 8
    arguments = buffer(64, "f8"), buffer((8, 8), "f8"), buffer(9, "i8"), 4, buffer((), "i4")
    return module.work.command(extent, *arguments)


@pytest.mark.parametrize("lines", UNTOUCHED)
def test_code_that_cannot_collide_is_left_as_it_is(tmp_path, lines):
    assert not atomic_buffers(command_of(tmp_path, lines))


@pytest.mark.parametrize("lines", SUMMED + RETRIED)
def test_a_shared_update_is_atomic_and_a_sum_needs_no_retry(tmp_path, lines):
    command = command_of(tmp_path, lines)
    assert "a" in atomic_buffers(command)
    assert ("= atomic_replace(" in command.program.source(host_target(1))) == (lines in RETRIED)


@pytest.mark.parametrize("lines", UNSAFE + READS)
def test_a_race_is_refused_with_its_line_and_its_fix(tmp_path, lines):
    fix = "(atomic_max returns|reducer).*" if lines in UNSAFE else ""
    with pytest.raises(KernelError, match=rf"(?s)element of '[am]'.*{fix}kernels.py\", line [678]"):
        command_of(tmp_path, lines)
    assert command_of(tmp_path, lines, length=1).writes


@kernel
def flattened(index, width, out):
    out[index[0] * width + index[1]] += 1


@kernel
def halve(i, half, a):
    a[i] += a[i + half]


def test_each_launch_is_judged_by_its_own_arguments():
    out, height, width = buffer(100), Size(10), Size(10)
    assert not atomic_buffers(flattened.command((10, 10), 10, out))
    assert atomic_buffers(flattened.command((10, 10), 9, out))
    assert not atomic_buffers(flattened.command((height, width), width, out))
    assert atomic_buffers(flattened.command((height, width), height, out))
    assert halve.command(50, 50, out).writes and halve.command(width, width, out).writes
    with pytest.raises(KernelError, match="race"):
        halve.command(50, 49, out)


def test_a_long_kernel_is_judged_quickly(tmp_path):
    lines = "; ".join(f"a[200 * i + {k}] += a[200 * i + {199 - k}]" for k in range(200))
    start = time.process_time()
    command = load(tmp_path, f"@kernel\ndef wide(i, a):\n    {lines}").wide.command(9, buffer(1800))
    assert not atomic_buffers(command) and time.process_time() - start < 5
