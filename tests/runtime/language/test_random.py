"""Random numbers have their distributions, and the same bits in CPython and on every back end."""

import itertools
import math

import numpy as np
import pytest
from oracle import assert_agrees, on_device
from scipy import stats

from runtime import Runner, kernel, normal, normal4, uniform, uniform4
from runtime.language import random
from runtime.language.random import philox

FUNCTIONS = uniform, normal, uniform4, normal4


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0,) * 4, (0,) * 2, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_its_published_values(counter, key, expected):
    assert philox(counter, key) == expected


@kernel
def draws(i, seed, out):
    out[i, 0], out[i, 1] = uniform(seed, i), normal(seed, i)
    out[i, 2], out[i, 3] = uniform(-5, i << 33, 2), normal(seed, i, 1)


async def test_random_numbers_are_the_same_everywhere(runner):
    await assert_agrees(runner, draws, 500, np.uint64(2**64 - 3), np.zeros((500, 4)))


async def test_random_numbers_have_their_distributions(runner):
    (out,) = await on_device(runner, draws, 50_000, np.uint64(7), np.zeros((50_000, 4)))
    for column, law in enumerate(["uniform", "norm"] * 2):
        assert stats.kstest(out[:, column], law).pvalue > 0.001
    assert abs(np.corrcoef(out[:, 1], out[:, 3])[0, 1]) < 0.02
    assert abs(np.corrcoef(out[:, 0], abs(out[:, 1]))[0, 1]) < 0.02


def test_random_numbers_take_only_integers():
    for arguments in ((0.3, 1), (1, np.float32(2)), (1, 2, 0.5)):
        for function in FUNCTIONS:
            with pytest.raises(TypeError, match="integer"):
                function(*arguments)


def test_normal_is_box_muller_to_the_last_few_bits():
    for i in range(2000):
        a, b, c, d = philox((i, 0, 0, 1 << 31), (9, 0))
        angle = math.pi * ((c << 21 | d >> 11) / 2**53 - 0.5)
        expected = math.sqrt(-2 * math.log(1 - (a << 21 | b >> 11) / 2**53)) * math.sin(angle)
        assert normal(9, i) == pytest.approx(expected, rel=2e-15)


def test_a_seed_keeps_its_values_from_release_to_release():
    values = [
        each(*given) for each in (uniform, normal) for given in ((1, 2, 3), (-5, 1 << 33, -2))
    ]
    assert [each.hex() for each in values] == [
        "0x1.e08bce94a2ec6p-1",
        "0x1.cb2b1ccbee951p-1",
        "-0x1.c2048f4ccd8f3p-1",
        "0x1.7aec8f8ba5f27p-2",
    ]


def test_no_two_functions_or_draws_share_a_counter(monkeypatch):
    counters = []

    def note(counter, key):
        counters.append(tuple(word % 2**32 for word in counter))
        return philox(counter, key)

    monkeypatch.setattr(random, "philox", note)
    numbers = 0, 1, -1, 2**32, 2**60, 2**61 - 1, -(2**60), -(2**61)
    for function, index, draw in itertools.product(FUNCTIONS, (0, 1, -1), numbers):
        function(3, index, draw)
    assert len(set(counters)) == len(counters) == 4 * 3 * len(numbers)


@kernel
def fours(i, seed, draw, uniforms, normals):
    for k, value in enumerate(uniform4(seed, i, draw)):
        uniforms[k, i] = value
    for k, value in enumerate(normal4(seed, i, draw)):
        normals[k, i] = value


def room_for_fours(items):
    return np.zeros((4, items), "float32"), np.zeros((4, items), "float32")


async def many_fours(seed, draw, items=1 << 20):
    async with Runner("thread") as runner:
        return await on_device(runner, fours, items, seed, draw, *room_for_fours(items))


@pytest.mark.parametrize(("seed", "draw"), [(0, 0), (np.uint64(2**64 - 3), -(2**40))])
async def test_fours_are_the_same_everywhere(runner, seed, draw):
    await assert_agrees(runner, fours, 333, seed, draw, *room_for_fours(333))


def test_fours_are_float32():
    assert {type(each) for each in (*uniform4(1, 2), *normal4(1, 2))} == {np.float32}


async def test_fours_have_their_distributions():
    for values, law in zip(await many_fours(7, 0), (stats.uniform, stats.norm), strict=True):
        values = values.astype("float64")
        for sample in (*values, values.ravel()):
            assert stats.kstest(sample, law.cdf).pvalue > 0.001
        for power in range(1, 7):
            error = math.sqrt((law.moment(2 * power) - law.moment(power) ** 2) / values.size)
            assert abs((values**power).mean() - law.moment(power)) < 4 * error
        for chance in 1e-2, 1e-3, 1e-4, 1e-5:
            for tail in values < law.ppf(chance), values > law.isf(chance):
                assert stats.binomtest(tail.sum(), values.size, chance).pvalue > 0.001


async def test_fours_are_independent_of_each_other_and_of_their_neighbours():
    uniforms, normals = await many_fours(7, 0, 1 << 18)
    others = [np.roll(normals, 1, axis=1)]
    others += [(await many_fours(seed, draw, 1 << 18))[1] for seed, draw in ((8, 0), (7, 1))]
    chances = np.concatenate([uniforms, *map(stats.norm.cdf, (normals, *others))])
    eighths = np.minimum(8 * chances, 7).astype(int)
    for first, second in itertools.combinations(eighths, 2):
        assert stats.chisquare(np.bincount(8 * first + second, minlength=64)).pvalue > 1e-5


@kernel
def from_words(i, words, out):
    first, second = int(words[i, 0]), int(words[i, 1])
    out[i, 0] = random._fraction(first)
    out[i, 1], out[i, 2] = random._box_muller(first, second)


def exact_box_muller(words):
    first, second = words.astype("int64").T
    radius = np.sqrt(-2 * np.log(np.float32(first | 1).astype("float64") / 2**32))
    step = (second + 2**29) % 2**30 - 2**29
    point = radius * np.exp(1j * np.pi / 2 * (step + 0.5) / 2**30)
    point = np.where(second >> 31, -point, point)
    pairs = np.stack([point.real, point.imag], axis=1)
    return np.where(second[:, None] >> 30 & 1, pairs[:, ::-1], pairs)


async def test_extreme_words_give_finite_values_and_never_1(runner):
    edges = {((1 << bit) + step) % 2**32 for bit in range(33) for step in (-1, 0, 1)}
    edges |= {2**32 - 129, 2**32 - 128, 2**32 - 257}
    angles = [(eighth * 2**29 + step) % 2**32 for eighth in range(8) for step in (-1, 0)]
    words = np.array(list(itertools.product(sorted(edges), angles)), "uint32")
    arguments = from_words, len(words), words, np.zeros((len(words), 3), "float32")
    await assert_agrees(runner, *arguments)
    _, out = await on_device(runner, *arguments)
    assert (out[:, 0].min(), out[:, 0].max()) == (0, 1 - 2**-24)
    assert out[:, 1:].max() == -out[:, 1:].min() == pytest.approx(math.sqrt(2 * math.log(2**32)))
    np.testing.assert_allclose(out[:, 1:], exact_box_muller(words), rtol=5e-7)


async def test_normal4_is_box_muller_to_the_last_few_bits():
    rng = np.random.default_rng(0)
    words = rng.integers(2**32, size=(1 << 20, 2), dtype="uint32")
    words[::2, 0] >>= rng.integers(32, size=1 << 19, dtype="uint32")  # far out in the tails
    async with Runner("thread") as runner:
        out = np.zeros((len(words), 3), "float32")
        _, out = await on_device(runner, from_words, len(words), words, out)
    np.testing.assert_allclose(out[:, 1:], exact_box_muller(words), rtol=5e-7)
