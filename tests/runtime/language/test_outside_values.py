"""Each command sees the names from outside its kernel as they are when it is made."""

from types import SimpleNamespace

import numpy as np
import pytest
from oracle import assert_agrees, load, run
from samples import buffer

from runtime import KernelError, KernelWarning, kernel, reduce, reducer

MODULE = """
from types import SimpleNamespace
GAIN, TAPS, DTYPE = 2.0, (1, 2), np.int64
settings = SimpleNamespace(inner=SimpleNamespace(offset=1))
def activate(v, bias=0): return v + GAIN + bias
def negate(v, bias=0): return -v
@kernel
def apply(i, y):
    y[0] = activate(3) + TAPS[-1] + settings.inner.offset + DTYPE(i + 2.5) + abs(-4)
    y[1] = GAIN * 0
"""
CHANGES = [
    "GAIN = 5.0",
    "GAIN = 5",
    "GAIN = 0.0",
    "GAIN = -0.0",
    "TAPS = (1, 2, 7)",
    "DTYPE = np.float32",
    "settings.inner.offset = 9",
    "settings.inner = SimpleNamespace(offset=20)",
    "activate.__defaults__ = (3,)",
    "activate.__code__ = negate.__code__",
    "activate = abs",
    "abs = negate; activate = float",
    "abs = float",
    "del abs",
]


@pytest.mark.parametrize("policy", ["thread"])
async def test_every_kind_of_change_is_seen(runner, tmp_path):
    module = load(tmp_path, MODULE)
    for change in ["", *CHANGES]:
        exec(change, vars(module))
        await assert_agrees(runner, module.apply, 1, np.zeros(2))


async def test_a_command_keeps_the_values_that_it_was_made_with(runner):
    @kernel
    def mark(i, y):
        y[i] = level

    y, commands = runner.zeros(3, "int64"), []
    for k in range(3):
        level = 10 * (k % 2 + 1)
        commands.append(mark.command(1, y[k:]))
    await run(runner, *commands)
    assert (await y.numpy()).tolist() == [10, 20, 10]
    assert commands[0].program is commands[2].program


async def test_a_reducer_sees_a_change(runner):
    settings = SimpleNamespace(modulus=7)

    @reducer(identity=0)
    def Modular(a, b):
        return (a + b) % settings.modulus

    x, out = await runner.array(np.full((2, 4), 3)), runner.zeros((2, 3), "int64")
    for row, settings.modulus in enumerate((7, 5)):
        await run(runner, reduce(x, Modular(out[row, 0])), reduce(x, Modular(out[row, 1:]), 1))
    assert (await out.numpy()).tolist() == [[24 % 7, 12 % 7, 12 % 7], [24 % 5, 12 % 5, 12 % 5]]


def test_a_kernel_that_has_been_used_can_be_sent_to_another_process(tmp_path):
    cloudpickle = pytest.importorskip("cloudpickle")
    module = load(tmp_path, MODULE)
    module.unpicklable = (each for each in "")
    program = module.apply.command(1, buffer(2)).program
    (tmp_path / "kernels.py").unlink()
    copied = cloudpickle.loads(cloudpickle.dumps(module.apply))
    assert copied.command(1, buffer(2)).program is program


def test_equal_values_are_not_translated_again():
    class Settings:
        reads = 0

        @property
        def taps(self):
            self.reads += 1
            return tuple(k / 2 for k in range(3))

    settings, y = Settings(), buffer(4)

    @kernel
    def weigh(i, y):
        y[i] = settings.taps[1]

    weigh.command(4, y)
    settings.reads = 0
    assert weigh.command(4, y).writes == (y,) and settings.reads == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [("del GAIN", "'GAIN' is not defined"), ("del settings.inner", "no attribute 'inner'")],
)
def test_a_deleted_name_is_an_error(tmp_path, change, message):
    module = load(tmp_path, MODULE)
    module.apply.command(1, buffer(2))
    exec(change, vars(module))
    with pytest.raises(KernelError, match=message):
        module.apply.command(1, buffer(2))


def test_a_value_that_keeps_changing_is_pointed_out_once():
    @kernel
    def stamp(i, y):
        y[i] = step

    y = buffer(1, "int64")
    with pytest.warns(KernelWarning, match="stamp has been compiled again 100 times") as caught:
        for step in range(110):  # noqa: B007
            stamp.command(1, y)
    assert len(caught) == 1
