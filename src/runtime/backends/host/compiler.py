"""Finds a C++ compiler for this machine, and turns a kernel into a shared library with it."""

from __future__ import annotations

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path

from runtime.errors import DeviceError, KernelError, install_hint

# No option may change a result, so there is no FMA contraction or reassociation. Dropping errno
# and traps lets square roots and conditional arithmetic vectorise.
_OPTIONS = (
    "-std=c++17",
    "-O3",
    "-march=native" if platform.machine() == "x86_64" else "-mcpu=native",
    "-fno-fast-math",  # whatever $CXX or its defaults say
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-tree-ter",  # or GCC would undo the interleaving of vectors; Clang ignores it
    "-fno-builtin",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-stack-protector",
    "-fPIC",
    "-shared",
    "-nostdlib",
    "-s",
    "-w",
)
_CPU_FIELDS = ("model name", "flags", "Features", "CPU implementer", "CPU part", "cpu")


class HostCompiler:
    """`$CXX`, else the system's compiler, else the one in the ziglang wheel."""

    def __init__(self) -> None:
        self._command = _find()
        self.name = shlex.join(self._command)
        self._prelude = files("runtime.backends.host").joinpath("host.hpp").read_text("utf-8")
        # A file's size and time identify the compiler's version without starting a process.
        programs = [_fingerprint(path) for word in self._command if (path := shutil.which(word))]
        self.identity = "\n".join([self.name, *programs, *_OPTIONS, _processor(), self._prelude])

    def compile(self, source: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="anabranch-") as directory:
            Path(directory, "kernel.cpp").write_text(self._prelude + source, "utf-8")
            command = [*self._command, *_OPTIONS, "kernel.cpp", "-o", "kernel.so"]
            try:
                result = subprocess.run(
                    command,
                    cwd=directory,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                )
                if result.returncode:
                    raise KernelError(f"{self.name} could not compile a kernel:\n{result.stderr}")
                return Path(directory, "kernel.so").read_bytes()
            except OSError as error:
                raise KernelError(f"{self.name} could not compile a kernel: {error}") from error


def _find() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if path := shutil.which(chosen[0]):
            return [os.path.abspath(path), *chosen[1:]]
        raise DeviceError(f"$CXX names {chosen[0]!r}, which is not a program: correct or unset it")
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return [os.path.abspath(path)]
    if (wheel := importlib.util.find_spec("ziglang")) and wheel.origin:
        return [str(Path(wheel.origin).with_name("zig")), "c++"]
    raise DeviceError(
        "kernels need a C++ compiler to run on the host: install g++ or clang++, set $CXX, or "
        + install_hint("cpu")
    )


def _fingerprint(program: str) -> str:
    path = Path(program).resolve()
    status = path.stat()
    return f"{path} {status.st_size} {status.st_mtime_ns}"


@cache
def _processor() -> str:
    """The CPU that `-march=native` targets. Several machines may share one cache."""
    lines = [platform.machine()]
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as cpuinfo:
            for line in cpuinfo:
                if line.isspace():
                    break
                if line.partition(":")[0].strip() in _CPU_FIELDS:
                    lines.append(line)
    except OSError:
        lines.append(platform.node())
    return "".join(lines)
