"""Simulated CUDA and HIP devices, loaded by the real bindings. See docs/simulator.md.

Where `install` has found nothing to simulate, the controls do nothing and the reports are empty.
"""

import ctypes
import os
import platform
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from types import SimpleNamespace

from runtime.backends.gpu import cuda, hip
from simulator import build

# For each policy: a module of its bindings, its device class, and the files of a real GPU.
_VENDORS = {
    "cuda": ("cuda.bindings", cuda.CudaDevice, ("/dev/nvidiactl", "/dev/dxg")),
    "hip": ("rocm.bindings.util.paths", hip.HipDevice, ("/dev/kfd", "/dev/dxg")),
}
_library = None


@cache
def install():
    """Stand in for each vendor that has bindings but no GPU here, and return those policies.

    It must come before any use of a driver, and lasts for the process.
    """
    global _library
    policies = [policy for policy in _VENDORS if _wanted(policy)]
    if not policies:
        return []
    # One library has both fronts. Once it is loaded, CUDA finds it by its soname, and HIP by the
    # name of its file.
    names = [{"cuda": "libcuda.so.1", "hip": "libamdhip64.so"}[policy] for policy in policies]
    path = build.library(soname=names[0], name=names[-1])
    _library = ctypes.CDLL(str(path))
    ctypes.CDLL("libm.so.6", os.RTLD_GLOBAL)
    _library.sim_set_directory(bytes(path.parent))
    for policy in policies:
        compiler = build.KernelCompiler(policy, _before_compiling)
        _VENDORS[policy][1].compiler_for = staticmethod(lambda _, compiler=compiler: compiler)
    if "cuda" in policies:
        _stand_in_for_cublas()
    if "hip" in policies:
        ctypes.CDLL(str(build.alias(path, "libhipblas.so")))
    return policies


def _stand_in_for_cublas():
    """Not by taking its soname, which would break a build of PyTorch that links to the real one."""
    with suppress(ImportError):
        loader = import_module("nvmath.bindings._internal.cublas")
        found = SimpleNamespace(_handle_uint=_library._handle)
        loader.load_nvidia_dynamic_lib = lambda name: found
        loader._inspect_function_pointers()  # now, before anything can load the real one


def reset(seed=0):
    """Drop unfinished work, faults, limits, holds and reports, and seed the order of work."""
    _control("reset", ctypes.c_uint64(seed))


def violations():
    """The rules that were broken since the last reset, each as "call: rule"."""
    return list(_report("violations"))


def calls():
    """How often each driver call was made since the last reset."""
    return _report("calls")


def live():
    """The bytes, allocations, streams, events, graphs, modules and BLAS handles that exist."""
    return _report("live")


def watch_thread(on):
    """Say whether this thread runs an event loop, and so must not block. Returns what it was."""
    return bool(_control("watch", on))


@contextmanager
def may_block():
    watched = watch_thread(False)
    try:
        yield
    finally:
        watch_thread(watched)


@contextmanager
def hold(stream_handle):
    """Keep what is put on the stream inside the block from starting, as a long kernel would."""
    token = _control("hold", ctypes.c_uint64(stream_handle))
    if not token:
        raise ValueError(f"{stream_handle:#x} is not a simulated stream")
    try:
        yield
    finally:
        _control("release", ctypes.c_uint64(token))


def limit_memory(nbytes):
    """Leave each device with only this much free memory."""
    _control("limit_memory", ctypes.c_uint64(nbytes))


def fault(device=None):
    """Fault the device of that number, or all of them, until the next reset."""
    _control("fault", -1 if device is None else device)


def pose_as(driver_version, capability):
    """Have the CUDA front report another driver and GPU, such as 12080 and 70."""
    _control("pose_as", driver_version, capability)


def instant(on):
    """Complete launches, copies and replays at once without running them."""
    _control("instant", on)


def _wanted(policy):
    bindings, _, files = _VENDORS[policy]
    if platform.machine() != "x86_64" or any(map(os.path.exists, files)):
        return False
    try:
        import_module(bindings)
    except ImportError:
        return False
    return True


def _before_compiling():
    _control("blocks", b"the compiler", b"to compile a kernel")


def _control(name, *arguments):
    return _library and getattr(_library, f"sim_{name}")(*arguments)


def _report(name):
    if _library is None:
        return {}
    function = getattr(_library, f"sim_{name}")
    function.restype = ctypes.c_char_p
    lines = (line.split(" ", 1) for line in function().decode().splitlines())
    return {what: int(count) for count, what in lines}
