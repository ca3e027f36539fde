"""Kernels and gates that many tests share."""

import asyncio
import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import textwrap
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import numpy as np
import pytest

from runtime import RawKernel, atomic_add, kernel, read
from runtime.backends import VENDORS
from runtime.device.array import borrow
from runtime.lowlevel import resources_of

ROOT = Path(__file__).parent.parent


@kernel
def axpy(i, a, x, y):
    y[i] = a * x[i] + y[i]


@kernel
def shift(i, x, amount, y):
    y[i] = x[i] + amount


@kernel
def add(i, x, y, out):
    out[i] = x[i] + y[i]


@kernel
def bump(i, x):
    x[i] += 1


@kernel
def gather(i, x, places, out):
    out[i] = x[places[i]]


@kernel
def _spin(i, flag, held):
    while atomic_add(flag, 0, 0) == 0:
        pass
    if flag[0] < 0:
        held[0] = 0


_RAW_GATE = RawKernel(
    """extern "C" __global__ void gate(volatile long long* flag, void*) {
      for (long long start = clock64(); !*flag && clock64() - start < 100000000000;) continue;
    }""",
    "gate",
)


class Gate:
    """Work that holds its stream until the test opens it, so that a race happens every time.

    Loading a kernel waits for an idle GPU, so load them all before a closed gate is queued.
    """

    def __init__(self, runner, flag, spare):
        self._runner, self._flag, self._spare = runner, flag, spare
        self._word = ctypes.c_int64.from_address(flag.address)
        self.timed_out = False

    def command(self, holding=None):
        """It counts as writing `holding`, a 1-D int64 buffer that it leaves unchanged."""
        holding = self._spare if holding is None else holding
        # Borrowing hides the flag from hazards, so that several commands may wait at one gate.
        flag = borrow(resources_of(self._runner), self._flag, self._flag.address, self._flag)
        if is_gpu(self._runner):
            return _RAW_GATE.command(1, 1, read(flag), holding)
        return _spin.command(1, flag, holding)

    def open(self):
        self._word.value = 1

    def close(self):
        self._word.value = 0

    def _time_out(self):
        self.timed_out = True
        self.open()


@asynccontextmanager
async def closed_gate(runner, seconds=20):
    flag = await runner.array([1], "int64", memory="pinned")
    gate = Gate(runner, flag, runner.zeros(1, "int64"))
    queue = runner.queue()
    await queue.submit(gate.command())
    await queue
    gate.close()
    timer = threading.Timer(seconds, gate._time_out)
    timer.start()
    try:
        yield gate
    finally:
        timer.cancel()
        gate.open()
    assert not gate.timed_out, "something waited for the gate that should not have"


def is_gpu(runner):
    return runner.policy in VENDORS


def native(queue):
    """The back end's stream under a queue."""
    return queue._stream.native


def copy_on_stream(stream, source, target):
    """Stands for another library: it knows only a stream's handle and the arrays' addresses."""
    assert stream.__cuda_stream__() == (0, stream.handle)
    if stream.handle:
        native = source.storage.resources.device.foreign_stream(stream.handle)
        native.copy(source.address, target.address, source.nbytes)
    else:
        np.from_dlpack(target)[...] = np.from_dlpack(source)


def ignore(*arguments):
    """A task that does nothing."""


async def run(runner, *commands):
    queue = runner.queue()
    for command in commands:
        await queue.submit(command)
    await queue


async def idle(turns=30):
    """Let the other tasks get as far as they can."""
    for _ in range(turns):
        await anyio.lowlevel.checkpoint()


async def until(holds):
    with anyio.fail_after(20):
        while not holds():
            await anyio.sleep(0.001)


async def started(awaitable):
    """An asyncio task that has had its first turns."""
    task = asyncio.ensure_future(awaitable)
    await idle()
    return task


def python(script, directory, *arguments, environment=None, first=()):
    """Run a script in a fresh interpreter, which imports from `first` before anywhere else."""
    path = directory / "script.py"
    path.write_text(textwrap.dedent(script))
    variables = os.environ | (environment or {})
    variables["PYTHONPATH"] = os.pathsep.join(map(str, [*first, os.environ["PYTHONPATH"]]))
    command = [sys.executable, path, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, env=variables, cwd=directory, timeout=150
    )


def same(have, want):
    np.testing.assert_array_equal(have, want, strict=True)


@functools.cache
def import_torchvision():
    """PyPI's torchvision cannot load its detection operators beside a CPU build of PyTorch, and
    then fails to import for want of their names. Classifiers are plain Python, and use none."""
    torch = pytest.importorskip("torch")
    if not importlib.util.find_spec("torchvision"):
        pytest.skip("needs torchvision")
    if "+cpu" in torch.__version__ and "+cpu" not in importlib.metadata.version("torchvision"):
        for name in "nms", "qnms":
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    return importlib.import_module("torchvision")
