"""Runs the same lines of NumPy on arrays and on a graph's buffers."""

import textwrap

import numpy as np

from scheduler import Graph


def evaluate(text, names):
    """The value of the last line."""
    *statements, last = textwrap.dedent(text).strip().replace("; ", "\n").split("\n")
    scope = {"np": np, **names}
    exec("\n".join(statements), scope)
    result = eval(last, scope)
    return list(result) if isinstance(result, tuple) else [result]


def assert_like_numpy(actual, expected, note, ulps=0):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    if ulps and expected.dtype.kind in "fc":
        tolerance = ulps * float(np.finfo(expected.dtype).eps)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=note)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=note)


async def assert_programs(runner, programs, arrays, varying=False, ulps=0, **options):
    """Each program gets its own writable copy of the arrays.

    If `varying`, the first array's first length is a size wherever it occurs, and two are run.
    """
    g, length = Graph(), len(next(iter(arrays.values())))
    size = g.size(max=length + 3) if varying else length
    inputs = {
        name: g.input(name, [size if dim == length else dim for dim in each.shape], each.dtype)
        for name, each in arrays.items()
    }

    def results(text, given):
        used = compile(textwrap.dedent(text).strip(), "", "exec").co_names
        return evaluate(text, {name: each.copy() for name, each in given.items() if name in used})

    for number, text in enumerate(programs):
        for place, result in enumerate(results(text, inputs)):
            g.output(f"{number} {place}", result)
    plan = await g.compile(runner, instances=1, **options)
    for used in (length, length - 2)[: 1 + varying]:
        given = {
            name: each[(*[slice(used if dim == length else None) for dim in each.shape], ...)]
            for name, each in arrays.items()
        }
        outputs = await plan(**given)
        for number, text in enumerate(programs):
            with np.errstate(all="ignore"):
                expected = results(text, given)
            for place, wanted in enumerate(expected):
                assert_like_numpy(outputs[f"{number} {place}"], wanted, f"{text} [{place}]", ulps)
    await plan.aclose()
