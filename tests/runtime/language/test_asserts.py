"""`assert` in a kernel. pytest has rewritten those in this file, as it would a user's."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
from oracle import load, run
from samples import buffer

from runtime import KernelError, kernel
from scheduler import Graph

MESSAGE = 'no "zero" \\ {0} */'


def inverse(value):
    assert value, MESSAGE
    return 1 / value


@kernel
def careful(i, x, y):
    assert i < len(x) and len(x) == len(y), f"{len(x)} differs"
    assert x[i] >= 0
    y[i] = inverse(x[i])


@pytest.mark.parametrize(
    ("bad", "length", "message", "line"),
    [(-1, 5, "x[i] >= 0", 26), (0, 5, MESSAGE, 19), (1, 6, "{len(x)} differs", 25)],
)
async def test_a_failed_assert_is_raised_with_its_message_and_line(
    runner, bad, length, message, line
):
    x, y = await runner.array([1.0, 2, bad, 4, 8]), runner.zeros(length, "float64")
    with pytest.raises(AssertionError) as caught:
        await run(runner, careful.command(5, x, y))
    assert message in str(caught.value)
    assert f'(file "{__file__}", line {line})' in str(caught.value)
    assert (await y.numpy()).tolist() == ([1, 0.5, 0, 0.25, 0.125] if length == 5 else [0] * 6)


async def test_a_plan_goes_on_after_a_failed_assert(runner):
    g = Graph()
    g.add(careful.command(2, g.input("x", 2, "float64"), y := g.zeros(2, "float64")))
    g.output("y", y)
    plan = await g.compile(runner)
    with pytest.raises(AssertionError, match="careful"):
        await plan(x=np.array([1.0, np.nan]))
    assert (await plan(x=np.array([1.0, 2])))["y"].tolist() == [1, 0.5]


@kernel
def sized(i, x, y):
    assert 0 <= i < len(x)
    assert len(x) == len(y) and y.ndim == 1
    y[i] = x[i]


def test_an_assert_that_the_arguments_prove_costs_nothing():
    assert not sized.command(4, buffer(4), buffer(4)).may_fail
    assert sized.command(4, buffer(4), buffer(5)).may_fail


HELPER = """
def positive(value):
    assert value > 0, "not positive"
    return value + 1
"""


@pytest.mark.parametrize("edit", [("> 0", "> 1"), ("not pos", "pos"), ("+ 1", "- 1")])
def test_an_edited_file_with_an_assert_is_refused(tmp_path, edit):
    text = f"{HELPER}@kernel\ndef use(i, x):\n    x[i] = positive(x[i])\n"
    module = load(tmp_path, text)
    load(tmp_path, text.replace(*edit))
    with pytest.raises(KernelError, match="has changed"):
        module.use.command(4, buffer(4))


def test_and_so_it_is_under_pytest(tmp_path):
    test = """
        import pathlib, pytest
        from runtime import KernelError, kernel

        def test_edits():
            path = pathlib.Path(__file__)
            text = path.read_text()
            for old, new in [("> 0", "> 1"), ("not pos", "pos"), ("+ 1", "- 1")]:
                path.write_text(text.replace(old, new, 1))
                with pytest.raises(KernelError, match="has changed"):
                    kernel(positive)
            path.write_text(text)
            kernel(positive)
    """
    (tmp_path / "test_edits.py").write_text(HELPER + textwrap.dedent(test))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
