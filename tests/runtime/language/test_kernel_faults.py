"""An index out of range is skipped, and raised at the await."""

import numpy as np
import pytest
from oracle import run

from runtime import Sum, atomic_add, kernel


def lookup(table, key):
    return table[key]


@kernel
def gather(i, table, keys, before, after, hits, total):
    before[i] = 1
    after[i] = lookup(table, keys[i])
    atomic_add(hits, 0, 1)
    total.combine(1)


@pytest.mark.parametrize("bad", [10, -11, 2**63 - 1, -(2**63)])
async def test_an_item_stops_at_its_bad_index(runner, bad):
    keys = np.arange(3000) % 20 - 10
    keys[1234] = bad
    table, before, after = np.arange(1, 11), runner.zeros(3000, int), runner.zeros(3000, int)
    counts = runner.zeros(2, int)
    arguments = await runner.array(table), await runner.array(keys), before, after
    line = lookup.__code__.co_firstlineno + 1
    with pytest.raises(IndexError, match=rf"gather.*'table'.*test_kernel_faults.py.*line {line}"):
        await run(runner, gather.command(3000, *arguments, counts[:1], Sum(counts[1])))
    assert (await before.numpy()).all()
    assert (await after.numpy()).tolist() == [0 if k == bad else table[k] for k in keys]
    assert (await counts.numpy()).tolist() == [2999, 2999]
    assert runner.healthy


@kernel(check_races=False)
def scan(i, x, huge):
    k = 0
    if i == 0:
        while x[k] == 0:
            k += 1
    elif i == 1:
        for k in range(1 << 62):
            if x[k]:
                break
    elif i == 2:
        x[huge] = 1
    else:
        x[0] = (1, 2, 3)[i]


async def test_a_search_that_runs_off_the_end_stops(runner):
    x = runner.zeros(5, "int32")
    with pytest.raises(IndexError, match="scan"):
        await run(runner, scan.command(4, x, np.uint64(2**64 - 1)))
    assert not (await x.numpy()).any()


@kernel
def window(i, x, start, y):
    for k in range(start + 5, start + 7):
        y[i] += x[k - start]
    for k in range(start + 5, start + 1):
        y[i] += x[k - start + 4000]


async def test_a_range_that_overflows_is_still_checked(runner):
    x, y = await runner.array(np.arange(9)), runner.zeros(1, int)
    await run(runner, window.command(1, x, 1 << 50, y))
    assert await y.numpy() == 11
    with pytest.raises(IndexError):
        await run(runner, window.command(1, x, 2**63 - 3, y))
