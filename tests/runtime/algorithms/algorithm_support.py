"""Values to test the algorithms on, and a way to run them."""

import numpy as np
from samples import buffer
from support import run

from runtime.model.storage import as_dtype


def random_values(shape, dtype, seed=0):
    """They have many ties, and include the dtype's extremes, both zeros and NaN of either sign."""
    rng, dtype = np.random.default_rng(seed), as_dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    bits = rng.integers(0, 256, (max(np.prod(shape) // 3, 1), dtype.itemsize), "uint8")
    if dtype.kind in "iu":
        special = [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        special = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]
    common = rng.choice(np.array(special, dtype), shape)
    return np.where(rng.random(shape) < 0.05, common, rng.choice(bits.view(dtype).ravel(), shape))


def stable_order(values, descending=False):
    """NumPy's own sort of bfloat16 does not put NaN last."""
    with np.errstate(invalid="ignore"):
        keys = values.astype("float32") if values.dtype.name == "bfloat16" else values
    if not descending:
        return np.argsort(keys, kind="stable")
    return keys.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]


def same_bits(have, want):
    assert (have.shape, have.dtype) == (want.shape, want.dtype)
    assert have.tobytes() == want.tobytes()


async def junk(runner, shape, dtype):
    """A result that shows any element which is not written."""
    return await runner.array(np.full(shape, 77).astype(dtype))


async def run_algorithm(runner, algorithm, *arguments, **keywords):
    """Its temporaries start as junk, as they do in a plan where they are overwritten."""
    wanted = []
    algorithm(*arguments, lambda *each: wanted.append(each) or buffer(*each), **keywords)
    made = iter([await junk(runner, *each) for each in wanted])
    await run(runner, *algorithm(*arguments, lambda *_: next(made), **keywords))
