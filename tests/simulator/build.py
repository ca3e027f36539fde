"""Builds the simulator, and compiles kernels for it, with the host back end's compiler."""

import ctypes
import fcntl
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from runtime.backends.gpu.code_object import NOTE
from runtime.backends.gpu.rtc import prelude
from runtime.backends.host.compiler import HostCompiler
from runtime.errors import KernelError

HERE = Path(__file__).parent
COMMON = ["-std=c++17", "-O1", "-fPIC", "-shared", "-fvisibility=hidden", "-w"]
LIBRARY = [*COMMON, "-pthread", "-fcf-protection=none", "-Wl,-Bsymbolic"]
KERNEL = [*COMMON, "-nostdlib", "-s", "-mf16c", "-ffp-contract=off", "-fno-math-errno"]
KERNEL += ["-fno-exceptions", "-fno-rtti", "-fno-stack-protector", "-fno-threadsafe-statics"]
KERNEL += ["-fno-strict-aliasing", "-fno-asynchronous-unwind-tables"]
MACROS = {
    "cuda": ["SIM_WARP=32", "__CUDACC__", "__CUDACC_RTC__", "__CUDA_ARCH__=900"],
    "hip": ["SIM_WARP=64", "__HIP__", "__HIPCC__", "__HIPCC_RTC__", "__HIP_DEVICE_COMPILE__"],
}
# What macros cannot translate. Lines keep their numbers.
REWRITES = {
    r"extern\s+__shared__\s+(?:__align__\(\d+\)\s*)?([^;\[]+?)\s*\b(\w+)\s*\[\s*\]": (
        r"static auto* const \2 = (\1*)sim_shared"
    ),
    r'asm\("cvt\.f32\.f16 [^"]*" : "=f"\((\w+)\) : "h"\((\w+)\)\)': r"\1 = sim_from_half(\2)",
    r'asm\("cvt\.rn\.f16\.f32 [^"]*" : "=h"\((\w+)\) : "f"\((\w+)\)\)': r"\1 = sim_to_half(\2)",
    r'asm volatile\("griddepcontrol\.launch_dependents;"\)': "",
    r'asm volatile\("griddepcontrol\.wait;"[^)]*\)': "sim_processor->await_predecessor()",
}
BOUNDS = r"(?:__launch_bounds__\s*\(([^)]*)\)\s*)?"
ENTRY = re.compile(rf"(template\s*<[^>]*>\s*)?__global__\s+{BOUNDS}void\s+{BOUNDS}(\w+)\s*\(")
COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


@cache
def command():
    return shlex.split(HostCompiler().name)


def library(soname, name):
    """The path of the simulator, built under those names unless it has been already."""
    sources = [path.read_text() for path in sorted(HERE.glob("*.?pp")) if path.stem != "shim"]
    key = hashlib.sha256(repr([command(), LIBRARY, soname, sources]).encode()).hexdigest()[:16]
    directory = HERE / "__pycache__" / key
    directory.mkdir(parents=True, exist_ok=True)
    return _built(directory / name, soname, [HERE / "simulator.cpp"])


def alias(simulator, name):
    """The path of an empty library with that file name, which leads to the simulator."""
    return _built(
        simulator.with_name(name), "libalias.so", ["-Wl,--no-as-needed", simulator, "-xc++", "-"]
    )


def _built(path, soname, inputs):
    draft = path.with_name("draft.so")
    with open(path.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            arguments = [*LIBRARY, f"-Wl,-soname,{soname}", *inputs, "-o", draft]
            subprocess.run([*command(), *arguments], check=True, input=b"")
            draft.rename(path)
    return path


class KernelCompiler:
    """Stands in for NVRTC or hipRTC. Its binaries are shared libraries of this machine."""

    def __init__(self, policy, before_compiling):
        self._policy = policy
        self._before_compiling = before_compiling
        self._options = [*KERNEL, *(f"-D{macro}" for macro in MACROS[policy])]
        abi = (HERE / "abi.hpp").read_text().replace("#pragma once", "")
        self._shim, self._prelude = abi + (HERE / "shim.hpp").read_text(), prelude(policy)
        itself = Path(__file__).read_text()
        self.identity = "\n".join([*command(), *self._options, itself, self._shim, self._prelude])

    def compile(self, source):
        self._before_compiling()
        text = self._prelude + source
        for pattern, replacement in REWRITES.items():
            text = re.sub(pattern, replacement, text)
        found = ENTRY.findall(COMMENT.sub("", source))
        entries = {name: a or b or 1024 for template, a, b, name in found if not template}
        exports = "".join(f"\nSIM_EXPORT({name}, {bounds})" for name, bounds in entries.items())
        with tempfile.TemporaryDirectory(prefix="simulator-") as directory:
            Path(directory, "kernel.cpp").write_text(self._shim + text + exports)
            result = subprocess.run(
                [*command(), *self._options, "kernel.cpp", "-o", "kernel.so"],
                cwd=directory,
                capture_output=True,
                text=True,
            )
            if result.returncode:
                raise KernelError(f"the kernel does not compile:\n{result.stderr}")
            path = Path(directory, "kernel.so")
            return path.read_bytes() + (_note(path, entries) if self._policy == "hip" else b"")


class _Entry(ctypes.Structure):
    _fields_ = (
        ("run", ctypes.c_void_p),
        ("count", ctypes.c_uint),
        ("parameters", ctypes.POINTER(ctypes.c_uint * 2)),
    )


def _note(path, entries):
    """The metadata that an AMD code object carries."""
    import msgpack  # in the hip extra

    module, kernels = ctypes.CDLL(str(path), os.RTLD_LAZY), []
    for name in entries:
        entry = _Entry.in_dll(module, f"sim_kernel_{name}")
        sizes = [size for size, _ in entry.parameters[: entry.count]]
        arguments = [{".size": size, ".value_kind": "by_value"} for size in sizes]
        kernels.append({".name": name, ".args": arguments})
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(module._handle))
    return NOTE + msgpack.packb({"amdhsa.kernels": kernels})
