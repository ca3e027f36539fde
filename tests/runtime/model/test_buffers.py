"""Views and hazards, against NumPy's own slicing."""

import itertools
import random

import numpy as np
import pytest

from runtime import Buffer, Size
from runtime.lowlevel import HazardTracker, Storage
from runtime.model.regions import Coverage
from runtime.model.size import least, minimum, resolve


def buffer(*shape):
    return Buffer(Storage(shape, np.dtype("int64"), "b"))


def random_key(rng, shape):
    def part(length):
        if length and rng.random() < 0.25:
            return rng.randrange(-length, length)
        ends = [rng.choice([None, rng.randint(-length - 1, length + 1)]) for _ in range(2)]
        return slice(*ends, rng.choice([None, None, 2, 3, -1, -2]))

    return (*map(part, shape[: rng.randint(0, len(shape))]), ...)


def random_view(rng, ours, theirs):
    for _ in range(rng.randint(0, 2)):
        key = random_key(rng, theirs.shape)
        ours, theirs = ours[key], theirs[key]
        if rng.random() < 0.3:
            ours, theirs = ours.T, theirs.T
    return ours, theirs


def elements(view, sizes=None):
    offset, shape, strides = view.layout(sizes or {})
    places = np.indices(shape, sparse=True)
    return offset + np.zeros(shape, int) + sum(p * s for p, s in zip(places, strides, strict=True))


def test_views_hold_the_elements_that_numpy_gives():
    rng, base, oracle = random.Random(0), buffer(6, 7, 5), np.arange(210).reshape(6, 7, 5)
    for _ in range(1500):
        (a, x), (b, y) = random_view(rng, base, oracle), random_view(rng, base, oracle)
        assert a.shape == x.shape
        assert np.array_equal(elements(a), x)
        assert a.contiguous == x.flags.c_contiguous
        assert a.overlaps(b) == np.shares_memory(x, y)
        if y.size:
            assert a.covers(b) == (set(y.flat) <= set(x.flat))


def test_views_of_a_varying_size_follow_it():
    n = Size(9)
    bounds = [None, 0, 1, 3, -1, -4]
    keys = [slice(*each) for each in itertools.product(bounds, bounds, [None, 2, -1])]
    rng, accepted = random.Random(1), 0
    for first, second in (rng.sample(keys, 2) for _ in range(1500)):
        try:
            view = buffer(n, 2)[first][second]
        except IndexError:
            continue
        accepted += 1
        for length in range(10):
            want = np.arange(2 * length).reshape(length, 2)[first][second]
            assert np.array_equal(elements(view, {n: length}), want)
            assert resolve(view.shape[0], {n: length}) == len(want) <= resolve(view.shape[0])
            assert set(want[:, 0] // 2) <= set(view.bounds[0])
    assert accepted > 300


def test_equal_lengths_of_a_varying_size_compare_equal():
    n = Size(100)
    x = buffer(n)
    assert x[1:].shape == x[:-1].shape == (n - 1,)
    assert x[1:][:-1].shape == (n - 2,)
    assert buffer(n + 1)[1:].shape == buffer(100)[:n].shape == (n,)
    m = Size(7, "m")
    assert (
        buffer(n + 1)[:n].shape
        == buffer(n + 2)[1 : n + 1].shape
        == buffer(2 * n)[::2].shape
        == (n,)
    )
    assert x[: n - 1].shape == (n - 1,) and buffer(n, m).size == n * m == m * n
    assert (buffer(n + m)[:n].shape, buffer(n + m)[n:].shape) == ((n,), (m,))
    assert np.array_equal(elements(buffer(n + m)[n:], {n: 3, m: 2}), [3, 4])
    with pytest.raises(IndexError, match="bound"):
        buffer(200)[n:]


def test_arithmetic_on_sizes_agrees_with_integers_and_its_bounds_hold():
    rng, n, m = random.Random(3), Size(6), Size(4, "m")
    grid = [{n: a, m: b} for a in range(7) for b in range(5)]
    pool = [(size, [each[size] for each in grid]) for size in (n, m)]
    for _ in range(600):
        (a, x), (b, y), k = rng.choice(pool[:40]), rng.choice(pool[:12]), rng.randint(1, 4)
        x, y = np.array(x, object), np.array(y, object)
        steps = [(a + b, x + y), (a * b, x * y), (a + k, x + k), (a * k, x * k), (a // k, x // k)]
        steps += [(a - k, np.maximum(x - k, 0)), (minimum(a, b), np.minimum(x, y))]
        dim, want = rng.choice([*steps, (minimum(k, a), np.minimum(x, k))])
        assert [resolve(dim, each) for each in grid] == list(want)
        assert least(1, [(dim, 2), (b, -1)]) <= min(1 + 2 * want - y)
        assert least(0, [(a, 1), (dim, -1)], [dim]) <= min((x - want)[want > 0], default=10**99)
        if isinstance(dim, Size):
            pool.append((dim, want))


@pytest.mark.parametrize("key", [7, -8, (0, 0, 0), [1, 2], 1.0, True, (..., ...)])
def test_a_bad_index_is_refused(key):
    with pytest.raises(IndexError):
        buffer(7, 3)[key]


@pytest.mark.parametrize("seed", range(6))
def test_hazards_order_every_conflict_and_nothing_else(seed):
    rng, base, oracle = random.Random(seed), buffer(24, 24), np.arange(576).reshape(24, 24)
    tracker, accesses, ancestors = HazardTracker(), [], []
    for token in range(250):
        ours, theirs = random_view(rng, base, oracle)
        if seed % 2 and theirs.size > 48:
            ours, theirs = base[token % 24], oracle[token % 24]
        writes, touched = rng.random() < 0.4, set(theirs.flat)
        edges = tracker.access(token, [] if writes else [ours], [ours] if writes else [])
        conflicts = {
            t for t, (w, cells) in enumerate(accesses) if (w or writes) and cells & touched
        }
        ancestors.append(set(edges).union(*(ancestors[each] for each in edges)))
        assert set(edges) <= conflicts <= ancestors[-1]
        accesses.append((writes, touched))


def test_coverage_agrees_with_marking_each_element():
    rng = np.random.default_rng(0)

    def box(steps):
        return tuple(
            range(6)[slice(*sorted(rng.choice(7, 2, replace=False)))][:: rng.choice(steps)]
            for _ in "xy"
        )

    for steps in [[1, -1], [1, 2, -3]] * 150:
        coverage, marked = Coverage(), np.zeros((6, 6), bool)
        for _ in range(rng.integers(8)):
            coverage.add(added := box(steps))
            marked[np.ix_(*added)] = True
        held, truly = coverage.holds(asked := box(steps)), marked[np.ix_(*asked)].all()
        assert held == truly or (2 in steps and truly)  # with gaps, it may underestimate
