"""Reshaped, broadcast and retyped views have the elements that NumPy's have."""

import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from samples import buffer

from runtime import Size


def elements(view, memory, sizes):
    offset, shape, strides = view.layout(sizes)
    flat = memory.reshape(-1).view("uint8")[offset * view.dtype.itemsize :]
    flat = flat[: len(flat) // view.dtype.itemsize * view.dtype.itemsize].view(view.dtype)
    return as_strided(flat, shape, [each * view.dtype.itemsize for each in strides])


def random_step(rng, shape):
    """A function of a buffer, and the same of a NumPy array."""
    key = tuple(slice(rng.choice([None, 1]), None, rng.choice([1, 1, 1, 2])) for _ in shape)
    wanted = [*rng.choices([1, 2, 3, 4], k=rng.randint(0, 2)), -1]
    rng.shuffle(wanted)
    dtype, more = rng.choice(["int16", "uint32", "int64"]), (2, *shape)
    return rng.choice([
        (lambda x: x[key],) * 2,
        (lambda x: x[::-1].T,) * 2,
        *[(lambda x: x.reshape(wanted), lambda x: x.reshape(wanted, copy=False))] * 3,
        (lambda x: x.view(dtype),) * 2,
        (lambda x: x.broadcast_to(more), lambda x: np.broadcast_to(x, more)),
    ])  # fmt: skip


def test_random_chains_of_views():
    for seed in range(1500):
        rng, memory = random.Random(seed), np.arange(96, dtype="int32").reshape(4, 4, 6)
        view, expected = (whole := buffer(memory.shape, "int32")), memory
        for _ in range(4):
            ours, numpys = random_step(rng, view.shape)
            try:
                expected = numpys(expected)
            except ValueError:
                with pytest.raises(ValueError):
                    ours(view)
                break
            if not expected.size:
                break
            try:
                view = ours(view)
            except ValueError as error:  # NumPy allows elements that are not aligned
                assert "aligned" in str(error), seed
                break
            np.testing.assert_array_equal(elements(view, memory, {}), expected, str(seed))
            assert view.readonly != expected.flags.writeable and view.overlaps(whole)
            assert not view.covers(whole) or expected.nbytes == memory.nbytes


def test_lengths_that_vary():
    n, m = Size(9, "n"), Size(4, "m")
    x = buffer((n, m, 6), "int32")
    for change in (
        lambda x: x.reshape(-1),
        lambda x: x.reshape(x.shape[0], -1),
        lambda x: x[1:].reshape(-1, 2, 3)[:, 1],
        lambda x: x[..., ::2].reshape(-1).reshape(*x.shape[:2], 3),
        lambda x: x.view("int64"),
    ):
        for shape in (9, 4, 6), (2, 3, 6), (1, 1, 6):
            memory = np.arange(np.prod(shape), dtype="int32").reshape(shape)
            found = elements(change(x), memory, dict(zip((n, m), shape, strict=False)))
            np.testing.assert_array_equal(found, change(memory), strict=True)
    assert x.reshape(-1).contiguous and x.reshape(-1).covers(x) and not x.reshape(-1)[1:].exact
    for view in x.T, buffer((4, 9))[:, :n]:
        with pytest.raises(ValueError, match="only a copy"):
            view.reshape(-1)
    with pytest.raises(ValueError, match="cannot be reshaped"):
        x.reshape(4, -1)
