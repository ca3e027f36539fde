"""Runs one kernel on a runner and in CPython, from the same NumPy arguments."""

import importlib.util
import itertools
import textwrap

import numpy as np

from runtime.language.tree import accesses

_modules = itertools.count()
_IMPORTS = "import math\nimport numpy as np\nfrom runtime import *\n"


def load(directory, text, name="kernels"):
    """Kernels need their source in a file."""
    path = directory / f"{name}.py"
    path.write_text(_IMPORTS + textwrap.dedent(text), "utf-8")
    spec = importlib.util.spec_from_file_location(f"kernels_{next(_modules)}", path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text("utf-8"), path, "exec"), vars(module))
    return module


async def run(runner, *commands):
    queue = runner.queue()
    for command in commands:
        await queue.submit(command)
    await queue


async def on_device(runner, kernel, extent, *arguments):
    """The final values of the array arguments."""
    given = [await runner.array(a) if isinstance(a, np.ndarray) else a for a in arguments]
    await run(runner, kernel.command(extent, *given))
    return [await g.numpy() for g, a in zip(given, arguments, strict=True) if g is not a]


def in_python(kernel, extent, *arguments):
    """The final values of the array arguments, and the types of the errors that items raised."""
    given = [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]
    errors = set()
    with np.errstate(all="ignore"):
        for index in range(extent) if isinstance(extent, int) else np.ndindex(extent):
            try:
                kernel(index, *given)
            except (IndexError, OverflowError, UnboundLocalError, ValueError) as error:
                errors.add(type(error))
    return [a for a in given if isinstance(a, np.ndarray)], errors


def atomic_buffers(command):
    """The names of the buffers that a command's generated code updates atomically."""
    kernels = [part.summary.kernel for part in command.program.parts]
    return {e.memory.name for each in kernels for e in accesses(each.body) if e.atomic}


def assert_same(actual, expected, note=""):
    """Equal to the last bit, signed zeros included; any NaN equals any other."""
    np.testing.assert_array_equal(actual, expected, err_msg=note, strict=True)
    if expected.dtype.kind == "f":
        signs = [np.signbit(each) & ~np.isnan(each) for each in (actual, expected)]
        np.testing.assert_array_equal(*signs, err_msg=note)


def assert_within(actual, exact, ulps):
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert np.max(abs(actual[finite] - exact[finite]) / abs(np.spacing(rounded[finite]))) <= ulps


async def assert_agrees(runner, kernel, extent, *arguments, reference=None):
    expected, failed = in_python(reference or kernel, extent, *arguments)
    assert not failed
    actual = await on_device(runner, kernel, extent, *arguments)
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same(*pair, f"array {number} of {kernel.name}")
