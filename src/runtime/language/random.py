"""Counter-based random numbers, written in the kernel subset so that Python runs the same code.

They use only integer operations and correctly rounded ones, so every back end gives the same bits.
"""

from __future__ import annotations

import math
import operator
from typing import SupportsIndex, TypeAlias

_Words: TypeAlias = tuple[int, int, int, int]
_WORD = 0xFFFFFFFF
_NORMAL = 1 << 31  # in the counter's last word, so that `normal` and `uniform` share no bits


def philox(counter: _Words, key: tuple[int, int]) -> _Words:
    """Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    a, b, c, d = counter
    low, high = key
    for _ in range(10):
        first, second = 0xD2511F53 * (a & _WORD), 0xCD9E8D57 * (c & _WORD)
        a, b, c, d = (second >> 32) ^ b ^ low, second, (first >> 32) ^ d ^ high, first
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return a & _WORD, b & _WORD, c & _WORD, d & _WORD


def _fractions(
    seed: SupportsIndex, index: SupportsIndex, draw: SupportsIndex, domain: int
) -> tuple[float, float]:
    key, item, number = operator.index(seed), operator.index(index), operator.index(draw)
    a, b, c, d = philox((item, item >> 32, number, number >> 32 ^ domain), (key, key >> 32))
    return (a << 21 | b >> 11) * 2.0**-53, (c << 21 | d >> 11) * 2.0**-53


def uniform(seed: SupportsIndex, index: SupportsIndex, draw: SupportsIndex = 0) -> float:
    """A float in [0, 1) that depends only on the three integers."""
    return _fractions(seed, index, draw, 0)[0]


def normal(seed: SupportsIndex, index: SupportsIndex, draw: SupportsIndex = 0) -> float:
    """A standard normal deviate that depends only on the three integers."""
    radius, angle = _fractions(seed, index, draw, _NORMAL)
    return math.sqrt(-2.0 * _log(1.0 - radius)) * _sin(math.pi * (angle - 0.5))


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
