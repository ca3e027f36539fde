"""Commands that between them take every path through the code generator and its headers."""

import math

import numpy as np

from runtime import (
    ArgMax,
    ArgMin,
    Buffer,
    Max,
    Min,
    Prod,
    Sum,
    WorkGroups,
    atomic_add,
    atomic_max,
    atomic_min,
    copy,
    fill,
    kernel,
    normal,
    reduce,
    reducer,
    uniform,
)
from runtime.backends.interface import gpu_target
from runtime.lowlevel import Storage, TailedCommand, fix_words, fuse, steer
from runtime.model.storage import as_dtype, as_shape

GPU = gpu_target(132)


def buffer(shape, dtype="float32", name="x", **options):
    """A buffer with no memory behind it."""
    return Buffer(Storage(as_shape(shape), as_dtype(dtype), name, **options))


@kernel
def axpy(i, a, x, y):
    y[i] += a * x[i]


@kernel
def blur(index, x, y):
    i, j = index
    height, width = x.shape
    total = 0.0
    for di in range(-1, 2):
        for dj in range(-1, 2):
            total += x[min(max(i + di, 0), height - 1), min(max(j + dj, 0), width - 1)]
    y[i, j] = total / 9


@reducer(identity=0)
def Gcd(a, b):
    while b:
        a, b = b, a % b
    return abs(a)


@kernel
def statistics(i, x, k, total, exact, product, low, high, first, last, divisor, any_):
    total.combine(x[i])
    exact.combine(x[i])
    product.combine(k[i])
    low.combine(x[i])
    high.combine(k[i])
    first.combine(x[i])
    last.combine(k[i], 2 * i)
    divisor.combine(k[i])
    any_.combine(x[i] > 0)


@kernel(fastmath=True)
def functions(i, x, y, h, k, n, u, flags):
    a, b = x[i], y[i]
    x[i] = a * a + math.exp(a) + math.log(a) + math.tanh(a) + np.arctan2(a, a) + a // 3 + a**a
    y[i] = math.erf(b) + math.lgamma(b) + math.sin(b) + np.cbrt(b) + b % 2 + np.rint(b) - 1e-320
    h[i] = np.sqrt(h[i]) * h[i] + np.float16(b) + np.float16(uniform(1, i) + normal(2, i, 3))
    k[i] = k[i] // n[-1 - i] + (k[i] << n[0]) + k[i] ** n[1] + int(a) + np.sign(k[i])
    u[i] = np.uint64(b) % u[i] + (u[i] >> 3) + np.uint64(u[i] < k[i])
    flags[i] = (math.isnan(a) or np.signbit(b)) and not flags[i]


@kernel
def atomics(i, i32, u32, i64, u64, f32, f64):
    atomic_max(i32, 2, atomic_min(i32, 1, atomic_add(i32, 0, i)))
    atomic_max(u32, 2, atomic_min(u32, 1, atomic_add(u32, 0, i)))
    atomic_max(i64, 2, atomic_min(i64, 1, atomic_add(i64, 0, i)))
    atomic_max(u64, 2, atomic_min(u64, 1, atomic_add(u64, 0, i)))
    atomic_max(f32, 2, atomic_min(f32, 1, atomic_add(f32, 0, i)))
    atomic_max(f64, 2, atomic_min(f64, 1, atomic_add(f64, 0, i)))


@kernel
def shared_updates(i, places, flags, pixels, halves, words, doubles):
    k = places[i]
    flags[k] = not flags[k]
    pixels[k] += 1
    halves[k] = max(halves[k], i)
    words[k] -= 1
    doubles[k] *= 10 ** int(places[i])


@kernel
def histogram(group, values, counts, total):
    bins = group.local(256, np.int32)
    for i in group:
        atomic_add(bins, values[i], 1)
        total.combine(values[i])
    group.barrier()
    for k in range(group.rank_in_group, 256, group.size if group.is_device else 1):
        atomic_add(counts, k, bins[k])


@kernel
def settle(group, rounds, out):
    left = rounds[group.rank]
    while left > 0:
        left -= 1
        group.barrier()
    for i in group:
        out[i] = left


@kernel
def loop_test(i, handle, flag, count):
    count[()] += 1
    steer(handle, flag and count < 10)


@kernel
def spectra(group, points, brief, scale, waves, total):
    tile, own = group.local((2, 32), waves.dtype), np.zeros(20, np.float32)
    for i in group:
        assert i < len(points), "too few points"
        own[i % 20] = np.linalg.norm(np.cross(points[i], points[0])) + brief[i]
        z = waves[i] * scale
        tile[i % 2, i % 64 // 2] = np.exp(z) / np.sqrt(z) ** z + np.log(z) + abs(z)
    group.barrier()
    for i in group:
        brief[i] = np.median(own)
        atomic_add(tile, (0, 0), z)
        total.combine(z.conjugate() / complex(i, 1))


def fused_sum(shape, axis, dtype, stored):
    """A reduction along axes with a kernel inside."""
    terms, result = buffer(shape, dtype), buffer(np.zeros(shape).sum(axis).shape, dtype)
    producer = axpy.command(shape, 2.0, buffer(shape[1:], dtype).broadcast_to(shape), terms)
    producer = fuse([fill(terms, 0), producer])
    private = set() if stored else {terms.storage}
    return reduce(terms, Sum(result), axis).fused_after(producer, private, GPU)


def _commands():
    n = 1000
    x, y, hidden = buffer(n), buffer(n), buffer(n)
    kinds = (Sum, Sum, Prod, Min, Max, ArgMin, ArgMax, Gcd, Max)
    results = ("f4", "f8", "i8", "f2", "i2", "i8", "i4", "i2", "?")
    reducers = [kind(buffer((), dtype)) for kind, dtype in zip(kinds, results, strict=True)]
    cube, total, other = buffer((5, 6, 7)), buffer(()), buffer(())
    chain = [axpy.command(n, 2.0, x, hidden), reduce(hidden, Sum(buffer(()))), copy(hidden, y)]
    return [
        axpy.command(n, 2.0, x, y),
        blur.command((30, 40), buffer((30, 40)), buffer((40, 30)).T),
        statistics.command(n, x, buffer(n, "int16"), *reducers),
        functions.command(
            n, *[buffer(n, dtype) for dtype in ("f4", "f8", "f2", "i4", "i4", "u8", "?")]
        ),
        atomics.command(n, *[buffer(3, dtype) for dtype in ("i4", "u4", "i8", "u8", "f4", "f8")]),
        shared_updates.command(
            n, *[buffer(n, dtype) for dtype in ("i4", "?", "u1", "f2", "u4", "f8")]
        ),
        histogram.command(WorkGroups(n, 256), buffer(n, "u1"), buffer(256, "i4"), reducers[0]),
        settle.command(WorkGroups(n, 1024), buffer(1, "i4"), x),
        loop_test.command((), np.uint64(1), buffer((), "?"), buffer((), "i8")),
        fill(buffer((2, 3, 4), "complex128"), 1j),
        spectra.command(
            WorkGroups(n, 64),
            buffer((n, 3)),
            buffer(n, "bfloat16"),
            1j,
            buffer(n, "c8"),
            Sum(buffer((), "c16")),
        ),
        reduce(buffer((5, 6), "c8"), Sum(buffer(6, "c8")), axis=0),
        reduce(cube, Sum(buffer(6)), axis=(0, 2)),
        reduce(cube, ArgMax(buffer((5, 7), "i8")), axis=1),
        reduce(buffer((5, 6), "i4"), Gcd(buffer(5, "i4")), axis=1),
        fuse(chain, {hidden.storage}),
        TailedCommand(chain[1], [copy(total, other), axpy.command(1, 2.0, x[:1], y[:1])]),
        TailedCommand(chain[2], [copy(total, other)]),
        fused_sum((5, 6, 16), 2, "f4", stored=False),
        fused_sum((5, 600, 7), (0, 1), "c8", stored=True),
    ]


ANYWHERE = _commands()
_LARGE = blur.command((300, 400), buffer((300, 400)), buffer((300, 400)))
COMMANDS = [*ANYWHERE, *fix_words([_LARGE], GPU)]
