"""What a kernel's command says about itself, and what is refused. No device is needed."""

import math
import pickle
import sys
import time

import numpy as np
import pytest
from oracle import load
from samples import Gcd, axpy, blur, buffer, histogram

from runtime import (
    ArgMin,
    KernelError,
    Min,
    Size,
    Sum,
    WorkGroups,
    atomic_add,
    copy,
    fill,
    kernel,
    reduce,
    reducer,
)
from runtime.backends.interface import gpu_target

GPU = gpu_target(132)


@kernel
def accesses(i, read, unused, measured, full, branches, partial, early, updated, own, hits, total):
    full[i] = read[i] + len(measured)
    if read[i] > 0:
        branches[i] = partial[i] = 1
    else:
        branches[i] = 2
    updated[i] += 1
    own[i] = 1
    own[i] += 1
    atomic_add(hits, i, 1)
    total.combine(1)
    if i == 3:
        return
    early[i] = 1


def test_reads_and_writes_are_exact():
    names = accesses.__wrapped__.__code__.co_varnames[1:11]
    command = accesses.command(8, *[buffer(8, name=name) for name in names], Sum(buffer(())))

    def named(buffers):
        return " ".join(each.storage.name for each in buffers)

    assert named(command.reads) == "read updated hits"
    assert named(command.writes) == "full branches partial early updated own hits x"
    assert named(command.overwrites) == "full branches updated own x"
    scattered = [each for each in command.writes if not command.pointwise(each)]
    assert named(scattered) == "hits x"
    assert (command.name, command.opaque, command.may_fail) == ("accesses", False, False)


@kernel
def assign(i, value, out):
    out[()] = value


def test_overwrites_needs_the_whole_shape_at_every_size():
    n, m = Size(8), Size(8)
    x, y, one = buffer(n), buffer(n), buffer(())
    assert copy(x, y).overwrites == (y,)
    assert axpy.command(m, 1.0, x, y).overwrites == ()
    assert axpy.command(7, 1.0, buffer(8), buffer(8)).overwrites == ()
    assert [assign.command(e, 1, one).overwrites for e in ((), 1, 0, n)] == [(one,), (one,), (), ()]
    assert assign.command(n, m + 1, one).variables == {n, m}


@kernel
def difference(i, x, y):
    y[i] = x[i + 2] - x[i]


@kernel
def gather(i, table, keys, out):
    out[i] = table[keys[i]]


@kernel
def guarded_gather(i, table, keys, out):
    key = keys[i]
    out[i] = table[key] if 0 <= key < len(table) else 0


def test_may_fail_only_if_a_check_is_left_open():
    n, m = Size(100), Size(100)
    x = buffer(n)
    assert not difference.command(n - 2, x, buffer(n)).may_fail
    assert not difference.command(n, buffer(n + 2), buffer(100)).may_fail
    assert difference.command(n - 1, x, buffer(n)).may_fail
    assert difference.command(m - 2, x, buffer(m)).may_fail
    assert not blur.command((n, m), buffer((n, m)), buffer((n, m))).may_fail
    assert not gather.command(n, buffer(256), buffer(n, "uint8"), x).may_fail
    assert gather.command(n, buffer(255), buffer(n, "uint8"), x).may_fail
    assert not guarded_gather.command(n, buffer(m), buffer(n, "int64"), x).may_fail
    assert not axpy.command(n, 1.0, buffer(100), x).may_fail
    assert not axpy.command(n, 1.0, short := buffer(99), x).pointwise(short)


@kernel
def rows(i, x, count, y):
    for k in range(count):
        y[i] += math.exp(x[k])


@kernel
def halve(i, x):
    while x[i] > 1:
        x[i] /= 2


def test_cost_follows_sizes_and_loops():
    n = Size(1000)
    x, y = buffer(n), buffer(n)
    assert 20 * 10 * 7 < rows.command(n, x, 7, y).cost({n: 10}) < 40 * 10 * 7
    assert 20 * 100**2 < rows.command(n, x, n, y).cost({n: 100}) < 40 * 100**2
    assert rows.command(n, x, buffer((), "int32"), y).cost({}) is None
    assert halve.command(n, x).cost({}) is None


def test_sizes_and_values_share_a_program():
    first = axpy.command(5, 1.0, buffer(5), buffer(5))
    assert axpy.command(Size(1 << 40), -3.5, buffer(9), buffer(1 << 40)).program is first.program
    assert axpy.command(5, 1.0, buffer(5, "f8"), buffer(5)).program is not first.program


def test_small_launches_spread_over_the_device():
    def blocks(command):
        return math.prod(command.bind(GPU, lambda _: 0, {}).grid)

    assert blocks(blur.command((256, 256), buffer((256, 256)), buffer((256, 256)))) >= 128
    assert blocks(reduce(buffer(16_384), Sum(buffer(())))) >= 64
    assert blocks(reduce(buffer((32, 1 << 20)), Sum(buffer(32)), axis=1)) >= 4 * 132
    assert blocks(reduce(buffer((1 << 20, 32)), Sum(buffer(32)), axis=0)) >= 4 * 132
    assert blocks(fill(buffer(0), 1)) == 1


def test_a_work_group_assumes_nothing_about_what_it_writes():
    arguments = buffer(64, "uint8"), buffer(256, "int32"), Sum(buffer(()))
    source = histogram.command(WorkGroups(64, 32), *arguments).program.source(GPU)
    assert "const u8* __restrict__" in source
    assert "i32* __restrict__" not in source


@kernel
def overflowing(i, start, x):
    k = max(start, i)
    if k + i < len(x):
        x[k + i] = 7


@kernel
def overflowing_arm(i, start, x):
    k = start + i if i else 0
    if k < len(x):
        x[k] = 7


@kernel
def overflowing_scale(i, start, x):
    k = max(max(max(max(i * 9999, 0) * 9999, 0) * 9999, 0) * 9999, 0) * 9999
    if k < len(x):
        x[k] = start


def test_a_guard_that_overflow_could_pass_proves_nothing():
    for each in (overflowing, overflowing_arm):
        assert not each.command(12, 3, X).may_fail
        assert each.command(12, 2**63 - 1, X).may_fail
    assert overflowing_scale.command(12, 3, X).may_fail


def test_a_python_int_must_fit_the_type_that_it_meets():
    @kernel
    def bins(i, x, n, m, y):
        y[i] = x[i] % (n + 1)
        if m < 256:
            y[i] = x[i] // m

    arguments = buffer(4, "uint32"), 2**32 - 2, 1 << 40, Y
    assert bins.command(4, *arguments).writes == (Y,)
    for n, m, value in ((2**32 - 1, 1, 2**32), (Size(2**32), 1, 2**32 + 1), (1, -1, -1)):
        with pytest.raises(OverflowError, match=f"bins.*int {value},.*uint32"):
            bins.command(4, arguments[0], n, m, Y)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("one += x[i]", r"'one' is a 0-d buffer.*Sum\(one\).*one\[\(\)\]"),
        ("bump(one)", "'value' is a 0-d buffer"),
    ],
)
def test_an_update_that_would_not_reach_a_0d_buffer_is_refused(tmp_path, line, message):
    text = f"@kernel\ndef update(i, x, one):\n    {line}\ndef bump(value): value += 1\n"
    with pytest.raises(KernelError, match=message):
        load(tmp_path, text).update.command(4, X, ONE)
    rebound = load(tmp_path, text.replace(line, "one = one * 2; one += 1; x[i] += one"))
    assert rebound.update.command(4, X, ONE).writes == (X,)


def test_overlapping_arguments():
    x = buffer(10)
    assert axpy.command(10, 1.0, x, x[:]).reads == (x,)
    assert len(axpy.command(5, 1.0, x[::2], x[1::2]).reads) == 2
    for make in (
        lambda: axpy.command(9, 1.0, x[1:], x[:-1]),
        lambda: axpy.command(10, x[0], buffer(10), x),
        lambda: difference.command(8, x, x),
        lambda: copy(x, x),
        lambda: reduce(x, Sum(x[3])),
    ):
        with pytest.raises(ValueError, match="overlap"):
            make()


@kernel
def lowest(i, x, result):
    result.combine(x[i])


@reducer(identity=-1)
def Norm(a, b):
    return math.hypot(a, b)


X, Y, ONE = buffer(4), buffer(4), buffer(())
WIDE, BYTE = buffer(300, "int64"), buffer((), "uint8")
BAD_ARGUMENTS = [
    (lambda: axpy.command(4, 1.0, np.ones(4), Y), TypeError, "'x' is a NumPy array.*runner.array"),
    (lambda: axpy.command(4, "1", X, Y), TypeError, "'a' must be a buffer.*not str"),
    (lambda: axpy.command(4, X, Y), TypeError, "axpy.*2 argument.*missing.*'y'"),
    (lambda: axpy.command(4, 1 << 63, X, Y), OverflowError, "'a' does not fit"),
    (lambda: axpy.command(4, 1 << 64, X, Y), OverflowError, "fit in int64$"),
    (lambda: axpy.command(X, 1.0, Y), TypeError, "axpy.*first argument.*extent"),
    (lambda: axpy.command(-1, 1.0, X, Y), ValueError, "negative"),
    (lambda: axpy.command(2.0, 1.0, X, Y), TypeError, "axpy.*extent.*integer"),
    (lambda: axpy.command(4, 1.0, X, Sum(Y)), ValueError, "0-d"),
    (lambda: axpy.command(4, 1, X, buffer(4, readonly=True)), ValueError, "axpy.*<x.*read-only"),
    (
        lambda: axpy.command(4, 1.0, buffer(4, "complex64"), Y),
        KernelError,
        "complex64 value cannot become float32",
    ),
    (lambda: WorkGroups(4, 48), ValueError, "multiple of 32"),
    (lambda: WorkGroups(4, 2048), ValueError, "limit of 1024"),
    (lambda: histogram.command(4, X, Y, Sum(ONE)), KernelError, "no attribute 'local'"),
    (lambda: kernel(print), TypeError, "Python function"),
    (
        lambda: kernel(eval(compile("lambda i: None", "<typed>", "eval"))),
        KernelError,
        "define it in a file",
    ),
    (lambda: copy(X, buffer(5)), ValueError, "equal shapes"),
    (lambda: copy(X, buffer(4, "int32")), TypeError, "cannot convert"),
    (lambda: copy(np.ones(4), Y), TypeError, "runner.array"),
    (lambda: fill(buffer(4, "int8"), 0.5), TypeError, "cannot convert"),
    (lambda: fill(buffer(4, "int8"), 200), OverflowError, "does not fit"),
    (lambda: fill(buffer(4, "int8"), Size(200)), OverflowError, "does not fit"),
    (lambda: fill(X, 1j), TypeError, "cannot convert"),
    (lambda: fill(X, Y), ValueError, "use copy"),
    (lambda: reduce(X, Sum), TypeError, r"Sum\(result\)"),
    (lambda: reduce(X, Sum(Y)), ValueError, r"shape \(\)"),
    (lambda: reduce(X, Sum(ONE), axis=1), ValueError, "axis 1"),
    (lambda: reduce(X, Sum(buffer((), "int64"))), TypeError, "cannot convert"),
    (lambda: reduce(X, Sum(buffer((), readonly=True))), ValueError, "read-only"),
    (lambda: reduce(buffer(0), Min(ONE)), ValueError, "empty"),
    (lambda: reduce(buffer((4, 0)), Min(Y), axis=1), ValueError, "empty"),
    (lambda: reduce(WIDE, Min(BYTE)), TypeError, "Min cannot convert"),
    (lambda: reduce(WIDE, Gcd(BYTE)), TypeError, "Gcd cannot convert"),
    (lambda: reduce(WIDE, ArgMin(BYTE)), OverflowError, "up to 299"),
    (lambda: reduce(buffer((4, 300)), ArgMin(buffer(4, "i1")), 1), OverflowError, "up to 299"),
    (lambda: lowest.command(300, WIDE, ArgMin(BYTE)), OverflowError, "up to 299"),
    (lambda: lowest.command(300, WIDE, Min(BYTE)), KernelError, "uint8 cannot hold every int64"),
    (lambda: reduce(WIDE, Norm(buffer((), "int64"))), KernelError, "Norm returns a float"),
    (lambda: Norm(BYTE), ValueError, "Norm: the identity -1"),
    (lambda: ArgMin(ONE), TypeError, "gives an index"),
    (lambda: Sum(0.0), TypeError, "takes the buffer"),
]


@pytest.mark.parametrize(("make", "error", "message"), BAD_ARGUMENTS)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_an_empty_minimum_is_refused_once_its_size_is_known():
    n = Size(9)
    for command in (reduce(buffer(n), Min(ONE)), reduce(buffer((4, n)), Min(Y), axis=1)):
        command.bind(GPU, lambda _: 0, {n: 1})
        with pytest.raises(ValueError, match="empty"):
            command.bind(GPU, lambda _: 0, {n: 0})


REFUSED = {
    "print(i)": "cannot call print",
    "x[i] = missing": "'missing' is not defined",
    "x[i] = later; later = 1": "'later' is read before",
    "x[i] = TABLE[i]": "pass a buffer as an argument",
    "x[i] = x[0.5]": "expected an integer",
    "x[i] = x[i, i]": "1 dimension",
    "x[i] = x[1:]": "expected a number, not a view",
    "x[i] = x": "expected a number, not the buffer 'x'",
    "x[i] = 'a'": "expected a number",
    "x[i] = 1j": "take its .real",
    "x[i] = x[i] << 1": "left_shift does not take float32",
    "x[i] = (1, 2)[i:][0]": "must be a constant",
    "x[i] = float('many')": "could not convert",
    "j, = i": "the index is an int",
    "x[i] = uniform(0.3, i)": "expected an integer, not a float",
    "x[i] = np.uint64(k[i]) if i else -1": "-1 merges with uint64",
    "x[i] = math.sqrt(1, 2)": "takes 1 argument",
    "x[i] = min(x[i], 1, key=abs)": "unexpected keyword",
    "x[i] = 9 ** 9 ** 9": "too large",
    "x[i] = i + 2 ** 63": "does not fit in int64",
    "k[i] = 256": "256 does not fit in uint8",
    "atomic_add(k, i, 1)": "32- or 64-bit",
    "total.combine(x[i])": "float32 cannot be reduced into int64",
    "total += 1": r"total.combine\(value\)",
    "for v in i: pass": "over a range, a tuple, an array or a work group",
    "for v in range(1, 2, 0): pass": "cannot be zero",
    "a, b = 1, 2, 3": "cannot be unpacked",
    "y = x if i else 0": "expected a number",
    "y = (1, 2); y = 3": "'y' is a tuple of 2 elsewhere",
    "x[i] = sum(v for v in k)": "generator expression.*write a for loop",
    "y = [v for v in k]": "comprehension.*write a for loop",
    "raise ValueError": "raise is not.*assert condition",
    "y = {1: 2}": "dict.*NamedTuple",
    "y = lambda v: v": "inner function.*top of the module",
    "x[i] = np.random.rand()": r"uniform\(seed, index\)",
    "x[i] = np.linalg.det(np.eye(2))": "cannot call det: write out the formula",
    "y = list(range(3))": "cannot call range.*for ... in range",
    "y = [0] * 3; y.append(1)": "length is fixed.*keep a count",
    "y = [0] * 3; y += [1]": r"no arithmetic on a list.*np.array",
    "y = [0] * 3; x[i] = (y * 2)[0]": "no arithmetic on a list",
    "y = [1, 2] + [3]": "no arithmetic on a list",
    "y = np.ones(2) * [1, 2]": "no arithmetic on a list",
    "y = [[0] * 3] * 3": "repeat one row",
    "y = [[0, 1], [2, 3]]; x[i] = y[0, 1]": r"m\[i\]\[j\]",
    "y = [np.ones(2)]": "a list holds numbers",
    "y = (1, 2) * 2": r"no operators on tuples",
    "y = np.zeros(i)": "must be a constant integer",
    "y = np.zeros(0)": "at least one element",
    "y = np.zeros(1025)": "limit of 8,192 bytes",
    "y = np.zeros((1 << 30, 1 << 30))": "limit of 8,192 bytes",
    "y, z = np.zeros(600), np.zeros(600)": "limit of 8,192 bytes",
    "y = np.ones(3) + np.ones(2)": r"\(3,\) and \(2,\) cannot be broadcast",
    "y = np.ones((2, 3)) @ np.ones(2)": "do not fit in a product",
    "y = np.zeros(3, int); y += 0.5": "int64 cannot take a float64 result in place",
    "y = np.ones(3); y[:] = 1, 2": "2 values cannot be stored in 3",
    "x[i] = 1 if np.ones(3) else 0": r"\.any\(\)",
    "x[i] = k[np.array([0])]": r"x\[tuple\(place\)\]",
    "x[i] = sum(k[::i])": "step of a slice must be a constant",
    "x[i] = (k[i:] * 2).sum()": "one fixed length of 1 to 16.*write a loop",
    "y = np.ones(3); atomic_add(y, 0, 1)": r"use \+=",
    "x[i] = max(1j, x[i])": "no order",
    "x[i] = math.sqrt(x[i] * 1j)": "use cmath",
    "x[i] = abs(x[i] * 1j // 2)": "floor_divide does not take complex",
    "x[i] = sometimes(i)": "can reach its end without returning",
    "x[i] = forever(i)": "recursion limit",
    "x[i] = " + "abs(" * 70 + "i" + ")" * 70: "nesting limit of 64",
    "x[i] = doubling15(i)": "size limit of 20,000",
}
HELPERS = """
TABLE = np.ones(3)
def sometimes(i):
    if i:
        return 1
def forever(i):
    return forever(i - 1) + forever(i - 2) if i else 1
def doubling0(i):
    return i
""" + "".join(
    f"def doubling{k + 1}(i): return doubling{k}(i) + doubling{k}(i)\n" for k in range(15)
)


@pytest.mark.parametrize(("line", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_unsupported_python_is_refused_at_its_line(tmp_path, line, message):
    module = load(tmp_path, f"@kernel\ndef bad(i, x, k, total):\n    {line}\n{HELPERS}")
    with pytest.raises(KernelError, match=message) as caught:
        module.bad.command(4, X, buffer(4, "uint8"), Sum(buffer((), "int64")))
    assert f'kernels.py", line 6, in bad\n    {line[:200]}' in str(caught.value)


def test_a_kernel_returns_nothing():
    with pytest.raises(KernelError, match="returns nothing"):
        kernel(lambda i, x: x[i]).command(4, X)


def test_long_flat_kernels_are_within_the_limits(tmp_path):
    terms, branches = (
        " + ".join(["x[i]"] * 400),
        "".join(f"    elif i == {k}: y[i] = {k}\n" for k in range(50)),
    )
    module = load(
        tmp_path, f"@kernel\ndef long(i, x, y):\n    if i < 0: y[i] = {terms}\n{branches}"
    )
    command = module.long.command(4, X, Y)
    assert pickle.loads(pickle.dumps(command)).program.source(GPU).count("load(x_b0") >= 400


def test_too_many_arguments(tmp_path):
    names = [f"x{k}" for k in range(250)]
    module = load(
        tmp_path, f"@kernel\ndef wide(i, {', '.join(names)}):\n    {'[i] = '.join(names)}[i]"
    )
    with pytest.raises(KernelError, match="limit of 500"):
        module.wide.command(4, *[buffer(4) for _ in names])


@pytest.mark.parametrize("edit", ["a + b", "b - a", "a - a", "-a - b"])
def test_a_file_that_changed_after_import_is_not_trusted(tmp_path, edit):
    text = "@kernel\ndef scale(i, x):\n    x[i] = gap(x[i], 1)\ndef gap(a, b):\n    return a - b\n"
    module = load(tmp_path, text)
    load(tmp_path, text.replace("a - b", edit))
    with pytest.raises(KernelError, match=r"gap.*has changed"):
        module.scale.command(4, X)


LONG_TUPLES = [
    "i in LONG",
    "i not in LONG[:9000]",
    "min(HUGE)",
    "len(NESTED)",
    "len((*LONG, *LONG))",
]


@pytest.mark.parametrize("value", LONG_TUPLES)
def test_a_long_tuple_is_refused_at_once(tmp_path, value):
    module = load(tmp_path, f"@kernel\ndef among(i, y):\n    y[i] = {value}")
    module.LONG, module.HUGE, module.NESTED = tuple(range(15_000)), (0,) * 10**7, ()
    for _ in range(60):
        module.NESTED = module.NESTED, module.NESTED
    start = time.process_time()
    with pytest.raises(KernelError, match=r"size limit of 20,000.*as a buffer"):
        module.among.command(4, Y)
    assert time.process_time() - start < 1


def test_annotations_are_never_evaluated(tmp_path):
    text = "@kernel\ndef scale(i: int, x: Tensor):\n    x[i] = twice(x[i])\n"
    text += "def twice(a: Tensor, *, by: Tensor = 2) -> Tensor:\n    return a * by\n"
    if sys.version_info < (3, 14):
        text = text.replace("Tensor", "'Tensor'")
    scale = load(tmp_path, text).scale
    assert scale.command(4, X).writes == (X,)
    with pytest.raises(TypeError, match=r"scale\(i, x\) was given"):
        scale.command(4)
