"""Work groups give one answer on the host and on a GPU, or are refused."""

import numpy as np
import pytest
from oracle import assert_same, atomic_buffers, load, on_device, run
from samples import buffer, histogram

from runtime import KernelError, Sum, WorkGroups, atomic_add, kernel


async def test_histogram_through_local_memory(runner):
    for n in (0, 1, 256, 30_001):
        values = np.random.default_rng(n).integers(0, 256, n, "uint8")
        counts, total = runner.zeros(256, "int32"), await runner.array(np.float32(-1))
        source = await runner.array(values)
        await run(runner, histogram.command(WorkGroups(n, 256), source, counts, Sum(total)))
        assert (await counts.numpy()).tolist() == np.bincount(values, minlength=256).tolist()
        assert await total.numpy() == values.sum()


@kernel
def mirror_and_scan(group, x, mirrored, sums):
    count = min(group.size, len(x) - group.rank * group.size)
    tile, other = group.local(group.size, x.dtype), group.local(group.size, dtype="int64")
    for k in range(group.active_count):
        tile[group.rank_in_group + k] = x[group.active_item(k)]
    group.barrier()
    for i in group:
        mirrored[i] = tile[count - 1 - i % group.size]
    reach = 1
    while reach < count:
        for i in group:
            k = i % group.size
            other[k] = tile[k] + (tile[k - reach] if k >= reach else 0)
        group.barrier()
        for i in group:
            tile[i % group.size] = other[i % group.size]
        group.barrier()
        reach *= 2
    for i in group:
        sums[i] = tile[i % group.size]


@pytest.mark.parametrize("size", [96, 1024])
async def test_barriers_in_a_partial_last_group(runner, size):
    x = np.random.default_rng(0).integers(0, 99, 2 * size + 37)
    _, mirrored, sums = await on_device(runner, mirror_and_scan, WorkGroups(len(x), size), x, x, x)
    groups = np.split(x, [size, 2 * size])
    assert_same(mirrored, np.concatenate([each[::-1] for each in groups]))
    assert_same(sums, np.concatenate([each.cumsum() for each in groups]))


@kernel
def census(group, out):
    own = 0
    for i in group:
        own += i
    atomic_add(out, (group.rank, 0), own)
    atomic_add(out, (group.rank, 1), group.active_count)
    if group.rank_in_group == 0:
        out[group.rank, 2], out[group.rank, 3] = group.size, group.is_device


async def test_what_a_group_knows(runner):
    (out,) = await on_device(runner, census, WorkGroups(70, 64), np.zeros((2, 4), "int64"))
    device = runner.policy != "thread"
    assert out.tolist() == [[sum(range(64)), 64, 64, device], [sum(range(64, 70)), 6, 64, device]]


@kernel
def tally_and_sort(group, keys, counts, ordered, sums):
    bins, tile = group.local(8, np.int32), group.local(group.size, keys.dtype)
    partial = group.local(group.size, np.int64)
    for i in group:
        bins[keys[i] % 8] += 1
        tile[i % group.size] = partial[i % group.size] = keys[i]
    group.barrier()
    for k in range(group.rank_in_group, 8, group.size if group.is_device else 1):
        counts[k] += bins[k]
    run = 2
    while run <= group.size:
        gap = run // 2
        while gap:
            for i in group:
                own = i % group.size
                other = own ^ gap
                if other > own and (tile[own] > tile[other]) == (own & run == 0):
                    tile[own], tile[other] = tile[other], tile[own]
            group.barrier()
            gap //= 2
        run *= 2
    for half in (16, 8, 4, 2, 1):
        for i in group:
            if i % group.size < half:
                partial[i % group.size] += partial[i % group.size + half]
        group.barrier()
    for i in group:
        ordered[i] = tile[i % group.size]
    if group.rank_in_group == 0:
        sums[group.rank] += partial[0]


async def test_plain_updates_in_a_group_are_atomic_where_they_must_be(runner):
    keys = np.random.default_rng(1).integers(0, 999, 32 * 50)
    arrays = keys, np.zeros(8, "int64"), keys, np.zeros(50, "int64")
    _, counts, ordered, sums = await on_device(
        runner, tally_and_sort, WorkGroups(1600, 32), *arrays
    )
    assert_same(counts, np.bincount(keys % 8))
    assert_same(ordered, np.sort(keys.reshape(50, 32)).ravel())
    assert_same(sums, keys.reshape(50, 32).sum(1))
    command = tally_and_sort.command(
        WorkGroups(1600, 32), *[buffer(a.shape, a.dtype) for a in arrays]
    )
    assert atomic_buffers(command) == {"bins", "counts"}


@kernel
def relay(group, keys, table, out):
    waiting = group.local(1, np.int32)
    for _ in group:
        atomic_add(waiting, 0, 1)
    group.barrier()
    for i in group:
        out[i] = table[keys[i]]
        atomic_add(waiting, 0, -1)
    group.barrier()
    for i in group:
        out[i] += 10
    while waiting[0]:
        group.barrier()


async def test_a_failed_item_reaches_barriers_and_does_nothing_more(runner):
    keys, out = np.zeros(100, "int64"), runner.zeros(100, "int64")
    keys[70] = 5
    arguments = await runner.array(keys), await runner.array(np.ones(5, "int64")), out
    with pytest.raises(IndexError, match=r"relay.*'table'"):
        await run(runner, relay.command(WorkGroups(100, 64), *arguments))
    assert (await out.numpy()).tolist() == [11] * 70 + [0] + [11] * 29


@kernel
def levels(group, keys, table, total):
    for i in group:
        total.combine(table[keys[i]])
    count = 0
    while (1 << count) < len(keys):
        count += 1
    for _ in range(count):
        group.barrier()
    for _ in group:
        total.combine(count)
    for k in range(1 << 62):
        if table[k] == 0:
            break


@pytest.mark.parametrize("failing", [0, 5])
async def test_a_failed_item_stays_in_step_through_loops(runner, failing):
    keys, total = np.zeros(64, "int64"), runner.zeros((), "int64")
    keys[failing] = 9
    arguments = await runner.array(keys), await runner.array(np.ones(2, "int64")), Sum(total)
    with pytest.raises(IndexError, match=r"levels.*'table'"):
        await run(runner, levels.command(WorkGroups(64, 64), *arguments))
    assert await total.numpy() == 63 * (1 + 6)


REFUSED = {
    "for i in group: v = x[i]\ngroup.barrier()\nx[0] = v": "'v' holds one item's",
    "for i in group: v = x[i]\nw = v\nfor i in group: x[i] = w": "only some items' values",
    "for i in group: v = x[i]\nif group.rank_in_group == 0: v = 5\n"
    "for i in group: x[i] = v": "only some items' values",
    "n = 0\nfor i in group: n += 1; v = n\nfor i in group: x[i] = v": "left by the previous item",
    "t = group.local(32, 'f4')\nfor i in group: k = i % 32; t[k] = 1\n"
    "for i in group: x[i] = t[31 - k]": "put group.barrier",
    "a = np.zeros(4)\nfor i in group: a[i % 4] = 1\nx[0] = a[0]": "'a' holds one item's",
    "i = group.active_item(0)\ngroup.barrier()\nx[i] = 1": "'i' holds one item's",
    "v = 0\nfor i in group: v += 1; x[i] = v": "left by the previous item",
    "for i in group: group.barrier()": "not every thread",
    "if group.rank_in_group < 3: group.barrier()": "not every thread",
    "if not group.active_count: return\ngroup.barrier()": "not every thread",
    "for k in range(9):\n  group.barrier()\n  if k > group.rank_in_group: break": "not every",
    "atomic_add(x, group.rank, 1)": "once for each thread",
    "x[group.rank] += 1": "once for each thread",
    "t = group.local(32, 'f4')\nfor i in group: t[i % 32] = 1; x[i] = t[0]": "put group.barrier",
    "for i in group: x[i] = 1\ngroup.barrier()\nfor i in group: x[i] = x[63 - i]": "another writes",
    "t = group.local(32, 'f4')\nfor k in range(2):\n  for i in group: t[i % 32] = k\n"
    "  group.barrier()\n  for i in group: x[i] += t[31 - i % 32]": "put group.barrier",
    "t = group.local(8, 'i4')\nfor i in group: atomic_add(t, int(x[i]), 1)\n"
    "for i in group: x[i] = t[i % 8]": "put group.barrier",
    "t = group.local(32, 'f4')\nfor i in group: t[i % 32] = 1\n"
    "for i in group: x[i] = t[int(x[i])]": "put group.barrier",
    "t, h = group.local(32, 'f4'), 1\nwhile h < 32:\n  for i in group:\n"
    "    if i % 32 >= h: t[i % 32] += t[i % 32 - h]\n  group.barrier()\n  h *= 2": "put group.b",
    "for i in group: break": "cannot end early",
    "for i in group: return": "cannot end early",
    "for i in group:\n  for j in group: pass": "cannot be nested",
    "group.local(len(x), 'int32')": "must be a constant",
    "group.local(4, 'words')": "not a dtype",
    "group.local(1 << 14, 'int32')": "local memory limit",
}


@pytest.mark.parametrize(("body", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_kernels_with_two_meanings_are_refused(tmp_path, body, message):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    module = load(tmp_path, f"@kernel\ndef bad(group, x):\n{lines}")
    with pytest.raises(KernelError, match=f'(?s){message}.*kernels.py", line'):
        module.bad.command(WorkGroups(64, 32), buffer(64))


TILE = 8


@kernel
def tiled_product(group, a, b, c):
    left, right = group.local((TILE, TILE), a.dtype), group.local((TILE, TILE), b.dtype)
    down, across = divmod(group.rank, -(-c.shape[1] // TILE))
    for i in group:
        y, x = divmod(i % group.size, TILE)
        row, column = down * TILE + y, across * TILE + x
    total = 0
    for start in range(0, len(b), TILE):
        for _ in group:
            left[y, x] = a[row, start + x] if row < len(a) and start + x < len(b) else 0
            right[y][x] = b[start + y, column] if start + y < len(b) and column < b.shape[1] else 0
        group.barrier()
        for _ in group:
            total += left[y] @ right[:, x]
        group.barrier()
    for _ in group:
        if row < len(c) and column < c.shape[1]:
            c[row, column] = total


@pytest.mark.parametrize(("n", "k", "m"), [(1, 1, 1), (8, 16, 8), (19, 30, 21), (5, 0, 3)])
async def test_a_tiled_product_carries_each_items_total(runner, n, k, m):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (n, k)), rng.integers(-9, 9, (k, m))
    extent = WorkGroups(-(-n // TILE) * -(-m // TILE) * TILE**2, TILE**2)
    *_, c = await on_device(runner, tiled_product, extent, a, b, np.ones((n, m), int))
    assert_same(c, a @ b)


@kernel
def keepsakes(group, x, out):
    cube, spare = group.local((2, 4, 8), x.dtype), group.local((2, 4, 8), x.dtype)
    seen, place, steps = np.zeros(5, x.dtype), np.zeros(2), 100
    for i in group:
        own = x[i]
        seen[i % 5] = own[0]
        cube[i // 32 % 2, i // 8 % 4, i % 8] = own[1]
    for _ in range(3):
        group.barrier()
        for i in group:
            spare[i // 32 % 2, i // 8 % 4, i % 8] = cube[i // 32 % 2, i // 8 % 4, 7 - i % 8] + 1
            step = own if i % 2 else x[i]
            if i % 5 == 0:
                step = step * 1
            place += step
            if i % 3:
                continue
            steps += 1
        cube, spare = spare, cube
    seen[0] = -1
    group.barrier()
    for i in group:
        out[i] = cube[i // 32 % 2, i // 8 % 4, i % 8], seen.sum(), place[1], steps, own[0]


async def test_arrays_and_views_stay_with_their_items_across_barriers(runner):
    x = np.random.default_rng(0).integers(0, 99, (104, 2))
    _, out = await on_device(runner, keepsakes, WorkGroups(104, 64), x, np.zeros((104, 5), int))
    i, mirrored = np.arange(104), x[:, 1].reshape(-1, 8)[:, ::-1].ravel()
    columns = mirrored + 3, x[:, 0] * (i % 5 > 0) - 1, 3 * x[:, 1], 100 + 3 * (i % 3 == 0), x[:, 0]
    assert_same(out, np.stack(columns, 1))


@kernel
def delayed(group, x, y):
    assert len(x) % 2 == 0, "the length must be even"
    for i in group:
        own = x[i]
    group.barrier()
    for i in group:
        y[i] = own


async def test_an_assert_outside_the_item_loops_stops_every_item(runner):
    x, y = await runner.array(np.arange(41)), runner.zeros(41, "int64")
    with pytest.raises(AssertionError, match="must be even"):
        await run(runner, delayed.command(WorkGroups(41, 32), x, y))
    assert not (await y.numpy()).any()
    await run(runner, delayed.command(WorkGroups(40, 32), x[:40], y))
    assert (await y.numpy()).tolist() == [*range(40), 0]
