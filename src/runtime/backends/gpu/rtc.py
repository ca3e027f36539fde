"""The vendors' run-time compilers, NVRTC and hipRTC. They need no GPU."""

from __future__ import annotations

import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from runtime.backends.gpu import rocm
from runtime.backends.gpu.driver import Call, describe, expect, import_extra, not_installed
from runtime.errors import DeviceError, KernelError

SOURCE_NAME = "kernel"
OLDEST_GPU = "a GPU of compute capability 7.5 (Turing) or later"
_OLDEST_CAPABILITY = 75


def prelude(policy: str) -> str:
    """The vendor's header, which precedes every source and restarts its line numbers at 1."""
    header = files("runtime.backends.gpu").joinpath(f"{policy}.hpp").read_text("utf-8")
    return f'{header}\n#line 1 "{SOURCE_NAME}"\n'


class RuntimeCompiler(ABC):
    create: Call
    build: Call
    log: tuple[Call, Call]
    """The call that gives a program's log's size, and the one that gives its bytes."""
    binary: tuple[Call, Call]

    def __init__(self, policy: str, version: str, options: Sequence[str]) -> None:
        self._prelude = prelude(policy)
        self._options = [option.encode() for option in options]
        self.identity = "\n".join([version, *options, self._prelude])

    @abstractmethod
    def destroy(self, program: Any) -> None: ...

    def compile(self, source: str) -> bytes:
        return self.compile_with_log(source)[0]

    def compile_with_log(self, source: str) -> tuple[bytes, str]:
        text = (self._prelude + source).encode()
        program = expect("starting a compile", self.create(text, SOURCE_NAME.encode(), 0, [], []))
        try:
            (status,) = self.build(program, len(self._options), self._options)
            log = _read(program, *self.log).rstrip(b"\0").decode(errors="replace").strip()
            if status:
                raise KernelError(f"the kernel does not compile ({describe(status)}):\n{log}")
            return _read(program, *self.binary), log
        finally:
            self.destroy(program)


def _read(program: Any, measure: Call, fetch: Call) -> bytes:
    action = "reading the compiler's output"
    size = expect(action, measure(program))
    # One byte more, for a terminator that the size may not count.
    output = bytearray(size + 1)
    if size:
        expect(action, fetch(program, output))
    return bytes(output[:size])


def check_architecture(architecture: str) -> None:
    """Refuse an NVIDIA GPU that CUDA 13 has dropped, such as a V100."""
    if architecture in [f"sm_{capability}" for capability in range(_OLDEST_CAPABILITY)]:
        raise DeviceError(f"CUDA 13 cannot compile for {architecture}: it needs {OLDEST_GPU}")


class Nvrtc(RuntimeCompiler):
    """Makes a cubin, which unlike PTX loads on a driver that is older than the compiler."""

    def __init__(self, architecture: str, *more_options: str) -> None:
        self._nvrtc = nvrtc = import_extra("cuda.bindings.nvrtc", "cuda-python", "cuda")
        try:
            major, minor = expect("starting NVRTC", nvrtc.nvrtcVersion())
        except RuntimeError as error:
            raise not_installed("NVRTC", "cuda") from error
        check_architecture(architecture)
        known = [f"sm_{n}" for n in expect("starting NVRTC", nvrtc.nvrtcGetSupportedArchs())]
        if architecture not in known:
            raise DeviceError(
                f"NVRTC {major}.{minor} cannot compile for {architecture}, only for "
                f"{', '.join(known)}; a newer GPU needs a newer nvidia-cuda-nvrtc"
            )
        self.create, self.build = nvrtc.nvrtcCreateProgram, nvrtc.nvrtcCompileProgram
        self.log = nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog
        self.binary = nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
        options = [f"--gpu-architecture={architecture}", "--std=c++17", "--fmad=false"]
        options += ["--prec-div=true", "--prec-sqrt=true", "--ftz=false", *more_options]
        super().__init__("cuda", f"NVRTC {major}.{minor}", options)

    def destroy(self, program: Any) -> None:
        self._nvrtc.nvrtcDestroyProgram(program)


class Hiprtc(RuntimeCompiler):
    def __init__(self, architecture: str) -> None:
        self._hiprtc = hiprtc = rocm.bindings("hiprtc", "hiprtc")
        manager = rocm.library("amd_comgr")
        if manager is None or rocm.library("hiprtc") is None:
            raise DeviceError(f"hipRTC is not installed: {rocm.ROCM_ADVICE}")
        # hipRTC ends the process when it is given a target that it does not know.
        if architecture not in _architectures(manager):
            raise DeviceError(
                f"this hipRTC cannot compile for {architecture}: install a release of ROCm that "
                "supports that GPU"
            )
        self.create, self.build = hiprtc.hiprtcCreateProgram, hiprtc.hiprtcCompileProgram
        self.log = hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog
        self.binary = hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode
        options = [f"--offload-arch={architecture}", "-std=c++17", "-O3", "-ffp-contract=off"]
        options += ["-fhip-fp32-correctly-rounded-divide-sqrt", "-fno-gpu-flush-denormals-to-zero"]
        # hiprtcVersion stays the same from one release to the next; the library's file does not.
        path = os.path.realpath(rocm.library_path("hiprtc"))
        size = os.path.getsize(path) if os.path.exists(path) else None
        version = expect("starting hipRTC", hiprtc.hiprtcVersion())
        super().__init__("hip", f"hipRTC {version} {path} {size}", options)

    def destroy(self, program: Any) -> None:
        self._hiprtc.hiprtcDestroyProgram(program.createRef())


def _architectures(manager: ctypes.CDLL) -> set[str]:
    """The targets of the code object manager, which is what hipRTC compiles with."""
    total, name, names = ctypes.c_size_t(), ctypes.c_char_p(), set()
    manager.amd_comgr_get_isa_count(ctypes.byref(total))
    for index in range(total.value):
        manager.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
        names.add((name.value or b"").decode().partition("--")[2])
    return names
