"""Counter-based random numbers, written in the kernel subset so that Python runs the same code.

They use only integer operations and correctly rounded ones, so every back end gives the same bits.
"""

from __future__ import annotations

import math
import operator
from typing import SupportsIndex, TypeAlias

import numpy as np

_Words: TypeAlias = tuple[int, int, int, int]
_Four: TypeAlias = tuple[np.float32, np.float32, np.float32, np.float32]
_WORD = 0xFFFFFFFF
# Each function flips its own bits at the top of the counter. So no two of them share a counter,
# for draws from -2^61 up to 2^61.
_UNIFORM, _UNIFORM4, _NORMAL, _NORMAL4 = 0, 1 << 30, 2 << 30, 3 << 30

# Chebyshev interpolants as polynomials, highest power first. Each is good to float32's last bit.
_LOG = (
    2.8159134,
    -3.2604234,
    2.4100277,
    -0.3631433,
    0.5290952,
    0.48687488,
    0.667324,
    0.9999875,
    2.0,
)
"""-2 log(1 - x) / x, for x from 0 to 1/2."""
_SIN = (-0.00019503904, 0.0083320355, -0.16666651, 1.0)
"""sin(x) / x as a function of x squared, for x within pi / 4 of 0."""
_COS = (-0.001358578, 0.041655015, -0.49999857, 1.0)
"""cos(x), likewise."""


def philox(counter: _Words, key: tuple[int, int]) -> _Words:
    """Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    a, b, c, d = counter
    low, high = key
    for _ in range(10):
        first, second = 0xD2511F53 * (a & _WORD), 0xCD9E8D57 * (c & _WORD)
        a, b, c, d = (second >> 32) ^ b ^ low, second, (first >> 32) ^ d ^ high, first
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return a & _WORD, b & _WORD, c & _WORD, d & _WORD


def _words(seed: SupportsIndex, index: SupportsIndex, draw: SupportsIndex, domain: int) -> _Words:
    key, item, number = operator.index(seed), operator.index(index), operator.index(draw)
    return philox((item, item >> 32, number, number >> 32 ^ domain), (key, key >> 32))


def _fractions(words: _Words) -> tuple[float, float]:
    a, b, c, d = words
    return (a << 21 | b >> 11) * 2.0**-53, (c << 21 | d >> 11) * 2.0**-53


def uniform(seed: SupportsIndex, index: SupportsIndex, draw: SupportsIndex = 0) -> float:
    """A float in [0, 1) that depends only on the three integers."""
    return _fractions(_words(seed, index, draw, _UNIFORM))[0]


def normal(seed: SupportsIndex, index: SupportsIndex, draw: SupportsIndex = 0) -> float:
    """A standard normal deviate that depends only on the three integers."""
    radius, angle = _fractions(_words(seed, index, draw, _NORMAL))
    return math.sqrt(-2.0 * _log(1.0 - radius)) * _sin(math.pi * (angle - 0.5))


def uniform4(seed: SupportsIndex, index: SupportsIndex, draw: SupportsIndex = 0) -> _Four:
    """Four independent float32 values in [0, 1), for about the cost of one `uniform`."""
    a, b, c, d = _words(seed, index, draw, _UNIFORM4)
    return _fraction(a), _fraction(b), _fraction(c), _fraction(d)


def normal4(seed: SupportsIndex, index: SupportsIndex, draw: SupportsIndex = 0) -> _Four:
    """Four independent standard normal float32 values, for about the cost of one `normal`."""
    a, b, c, d = _words(seed, index, draw, _NORMAL4)
    (first, second), (third, fourth) = _box_muller(a, b), _box_muller(c, d)
    return first, second, third, fourth


def _fraction(word: int) -> np.float32:
    return np.float32(np.int32(word >> 8)) * 2.0**-24  # more bits could round up to 1


def _box_muller(first: int, second: int) -> tuple[np.float32, np.float32]:
    """Two normal deviates, from one word for a radius and one for an angle.

    The angle's top two bits pick a quarter of the circle, and the rest a place within it. Setting
    the lowest bit of each number gives the middle of its step, which is never 0.
    """
    radius = np.sqrt(_minus_twice_log(np.float32(np.uint32(first) | 1) * 2.0**-32))
    turn = np.uint32(second)
    radius = -radius if np.int32(turn) < 0 else radius
    angle = np.float32(np.int32(turn << 2 | 2)) * (math.pi / 4 * 2.0**-31)
    x = radius * _polynomial(_COS, angle * angle)
    y = radius * _polynomial(_SIN, angle * angle) * angle
    return (y, x) if np.int32(turn << 1) < 0 else (x, y)


def _minus_twice_log(x: np.float32) -> np.float32:
    """For x in [2^-32, 1], which is first doubled until it is at least 1/2."""
    doublings = np.float32(0)
    for count, factor in ((16, 2.0**16), (8, 2.0**8), (4, 2.0**4), (2, 2.0**2), (1, 2.0)):
        small = x < 1 / factor
        doublings = doublings + count if small else doublings
        x = x * factor if small else x
    return (1 - x) * _polynomial(_LOG, 1 - x) + doublings * (2 * 0.6931471805599453)


def _polynomial(coefficients: tuple[float, ...], x: np.float32) -> np.float32:
    total = np.float32(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _log(x: float) -> float:
    """For x in [2^-53, 1]: doubled to near 1, then the series of 2 atanh((x - 1) / (x + 1))."""
    doublings = 0.0
    for k in range(6):
        scaled = x * float(1 << (32 >> k))
        doublings += float(32 >> k) if scaled < 1.4142135623730951 else 0.0
        x = scaled if scaled < 1.4142135623730951 else x
    s = (x - 1.0) / (x + 1.0)
    z = s * s
    series = 1 / 13 + z * (1 / 15 + z * (1 / 17 + z * (1 / 19 + z * (1 / 21))))
    series = 1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9 + z * (1 / 11 + z * series))))
    return 2.0 * (s + s * z * series) - doublings * 0.6931471805599453


def _sin(x: float) -> float:
    """For x within pi / 2 of 0, by Taylor's series."""
    z = x * x
    series = 1 - z * (1 / 272) * (1 - z * (1 / 342) * (1 - z * (1 / 420)))
    series = 1 - z * (1 / 110) * (1 - z * (1 / 156) * (1 - z * (1 / 210) * series))
    series = 1 - z * (1 / 20) * (1 - z * (1 / 42) * (1 - z * (1 / 72) * series))
    return x - x * z * (1 / 6) * series
