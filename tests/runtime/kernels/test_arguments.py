"""Keywords, defaults, tuples and functions among a kernel's arguments."""

import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from oracle import assert_same, load, run
from samples import buffer

from runtime import KernelError, Max, Size, Sum, kernel


@kernel
def affine(i, x, y, scale=2.0, *, shift=0, extent=None):
    y[i] = x[i] * scale + shift + (0 if extent is None else extent[i])


async def test_keywords_and_defaults(runner):
    values = np.arange(1.0, 6)
    x, y = await runner.array(values), runner.zeros(5, "float64")
    for command, expected in [
        (affine.command(5, x, y), values * 2),
        (affine.command(5, y=y, x=x, shift=1), values * 2 + 1),
        (affine.command(5, x, y, 3, shift=x[0], extent=None), values * 3 + 1),
        (affine.command(5, x, y, extent=x, scale=-1.5), values * -0.5),
    ]:
        await run(runner, command)
        assert_same(await y.numpy(), expected)

    @kernel
    def from_default(i, target, source=x):
        target[i] = -source[i]

    await run(runner, from_default.command(5, y), from_default.command(5, x, y))
    assert_same(await x.numpy(), values)


class Particles(NamedTuple):
    position: object
    mass: object
    charge: float = 1.0

    def moment(self, i):
        return self.position[i] * self.mass[i]

    @property
    def count(self):
        return len(self.mass)


class Hit(NamedTuple):
    distance: float
    place: int = -1


def nearest(particles, point):
    best = Hit(math.inf)
    for k in range(particles.count):
        distance = abs(particles.position[k] - point).sum()
        if distance < best.distance:
            best = Hit(place=k, distance=distance)
    return best._replace(distance=best.distance * particles.charge)


@kernel
def survey(i, particles, points, outputs, totals):
    distance, place = nearest(particles, points[i % 2])
    outputs[0][i], outputs[1][i] = distance, particles.moment(place)
    totals[0].combine(distance)
    totals[1].combine(particles.mass[i])


async def test_tuples_of_scalars_buffers_and_reducers(runner):
    rng = np.random.default_rng(0)
    position, mass, points = rng.random((9, 2)), rng.random(9), ((0.1, 0.2), (0.9, 0.5))
    particles = Particles(await runner.array(position), await runner.array(mass), 2.0)
    outputs, totals = (runner.zeros(9, "f8"), runner.zeros((9, 2), "f8")), runner.zeros(2, "f8")
    command = survey.command(9, particles, points, outputs, (Sum(totals[0]), Max(totals[1])))
    await run(runner, command)
    gaps = abs(position - np.array(points)[np.arange(9) % 2, None]).sum(2)
    assert_same(await outputs[0].numpy(), 2 * gaps.min(1))
    assert_same(await outputs[1].numpy(), (position * mass[:, None])[gaps.argmin(1)])
    np.testing.assert_allclose(await totals.numpy(), [2 * gaps.min(1).sum(), mass.max()])
    assert command.reads == particles[:2]
    other = particles._replace(charge=-1.0), points[::-1], outputs, (Sum(totals[1]), Max(totals[0]))
    assert survey.command(9, *other).program is command.program


@kernel
def apply(i, function, x, y):
    y[i] = function(x[i], 2)


@kernel
def power(value, exponent):
    return value**exponent


def times(factor):
    return lambda value, more: value * factor + more


async def test_a_function_as_an_argument(runner):
    values = np.arange(5.0)
    x, y = await runner.array(values), runner.zeros(5, "float64")
    for function in power, times(3), times(4), max, np.minimum, math.copysign:
        await run(runner, apply.command(5, function, x, y))
        assert (await y.numpy()).tolist() == [function(each, 2) for each in values]


def test_a_command_with_a_function_pickles_without_it():
    command = apply.command(5, times(3), buffer(5), buffer(5))
    assert pickle.loads(pickle.dumps(command)).program is command.program
    assert apply.command(5, times(3), buffer(5), buffer(5)).program is command.program


X, Y = buffer(4), buffer(4)
BAD = [
    (lambda: affine.command(4, X, Y, offset=1), TypeError, "affine.*unexpected.*'offset'"),
    (lambda: affine.command(4, X, Y, x=X), TypeError, "multiple values.*'x'"),
    (lambda: affine.command(4, X, Y, i=1), TypeError, "multiple values.*'i'"),
    (lambda: affine.command(4, X, Y, [1, 2]), TypeError, "'scale' must be.*tuple.*not list"),
    (lambda: affine.command(4, Particles(X, np.ones(4)), Y), TypeError, "'x.mass' is a NumPy"),
    (lambda: affine.command(4, X, Y, shift=1 << 70), OverflowError, "'shift' does not fit"),
    (lambda: affine.command(4, X, Y, (0,) * 10**6), ValueError, "up to 500 values"),
    (lambda: affine.command(3, X, Y[1:], extent=Y), ValueError, "'y' and 'extent' overlap"),
    (lambda: apply.command(4, print, X, Y), KernelError, "cannot call print"),
    (lambda: apply.command(Size(4), 3, X, Y), KernelError, "cannot call a number"),
]


@pytest.mark.parametrize(("make", "error", "message"), BAD)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


async def test_a_global_list_is_a_tuple_of_what_it_holds_now(runner, tmp_path):
    text = """
        WEIGHTS, STEPS = [1, 2.5], ([0, 1], [1, 0])
        @kernel
        def weigh(i, y, extra=[10]):
            y[i] = WEIGHTS[i] + sum(WEIGHTS) + STEPS[i][0] + extra[0]
        @kernel
        def change(i):
            WEIGHTS[0] = 1
    """
    module, y = load(tmp_path, text), runner.zeros(2, "float64")
    for edit in (
        lambda: None,
        lambda: module.WEIGHTS.append(4),
        lambda: module.STEPS[1].reverse(),
        lambda: module.weigh.__wrapped__.__defaults__[0].insert(0, 20),
    ):
        edit()
        await run(runner, module.weigh.command(2, y))
        expected = np.zeros(2)
        module.weigh(0, expected), module.weigh(1, expected)
        assert_same(await y.numpy(), expected)
    with pytest.raises(KernelError, match="cannot be assigned"):
        module.change.command(1)
