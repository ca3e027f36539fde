"""Runs one kernel on a runner and in CPython, from the same NumPy arguments."""

import contextlib
import importlib.util
import itertools
import textwrap

import numpy as np
import pytest

from runtime.language.tree import accesses

ERRORS = (AssertionError, IndexError, OverflowError, UnboundLocalError, ValueError)
_modules = itertools.count()
_IMPORTS = "import cmath, math, typing\nimport numpy as np\nfrom runtime import *\n"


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
            except ERRORS as error:
                errors.add(type(error))
    return [a for a in given if isinstance(a, np.ndarray)], errors


def atomic_buffers(command):
    """The names of the buffers that a command's generated code updates atomically."""
    kernels = [part.summary.kernel for part in command.program.parts]
    return {e.memory.name for each in kernels for e in accesses(each.body) if e.atomic}


def put(out, i, row, *values):
    out[i, row + 0], out[i, row + 1], out[i, row + 2], out[i, row + 3] = values


def edge_values(dtype):
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        sizes = [0, 0.1, 0.5, 1, 2.5, 3, 7, 1000, info.smallest_subnormal, info.max, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    info = np.iinfo(dtype)
    near = [-65, -7, -2, -1, 0, 1, 2, 3, 7, 8, 16, 31, 32, 63, 64, 100]
    return np.array([info.min, info.min + 1, info.max, *(v for v in near if v >= info.min)], dtype)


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


async def assert_cases(runner, directory, bodies, arguments, helpers="", items=None, rtol=0):
    """Each body, as a kernel of `i` and the named arguments, does and raises what Python does.

    The host compiles each by itself. A GPU compiles them as the branches of one kernel.
    """
    names, values = ", ".join(arguments), list(arguments.values())
    items = len(values[0]) if items is None else items
    text = textwrap.dedent(helpers) + f"\n@kernel\ndef any_case(i, case, {names}):\n"
    text += "".join(f"    if case == {k}: case{k}(i, case, {names})\n" for k in range(len(bodies)))
    for k, body in enumerate(bodies):
        text += f"@kernel\ndef case{k}(i, case, {names}):\n{indented(body)}"
    module = load(directory, text)
    for k, body in enumerate(bodies):
        kernel = getattr(module, f"case{k}" if runner.policy == "thread" else "any_case")
        expected, errors = in_python(kernel, items, k, *values)
        given = [await runner.array(a) if isinstance(a, np.ndarray) else a for a in values]
        with pytest.raises(tuple(errors)) if errors else contextlib.nullcontext():
            await run(runner, kernel.command(items, k, *given))
        arrays = [g for g, a in zip(given, values, strict=True) if g is not a]
        for array, wanted in zip(arrays, expected, strict=True):
            if rtol:
                np.testing.assert_allclose(await array.numpy(), wanted, rtol, rtol, err_msg=body)
            else:
                assert_same(await array.numpy(), wanted, body)


def indented(body):
    return textwrap.indent(textwrap.dedent(body).strip("\n"), "    ") + "\n"
