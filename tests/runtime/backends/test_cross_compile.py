"""NVRTC and hipRTC need no GPU, so what we generate meets the real compilers on any machine."""

import copy
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from samples import COMMANDS, buffer
from simulator.rig import KERNELS, real_compiler, vendor

from runtime import WorkGroups, atomic_max, atomic_min, kernel
from runtime.backends.gpu.code_object import parameter_sizes
from runtime.backends.interface import gpu_target
from runtime.errors import DeviceError, KernelError
from runtime.model.command import CONTEXT

TARGET = gpu_target(132)
MACHINES = {"cuda": 190, "hip": 224}
NEWEST = {"cuda": "sm_90", "hip": "gfx942"}
each_vendor = pytest.mark.parametrize("policy", NEWEST)


@cache
def compiler(policy, architecture=None):
    real_compiler(policy, NEWEST[policy])
    return vendor(policy).compiler(architecture or NEWEST[policy])


def instructions(binary):
    """The contents of an ELF file's executable sections."""
    start, size, count = struct.unpack_from("<40xQ10x2H", binary)
    headers = [struct.unpack_from("<8xQ8xQQ", binary, start + n * size) for n in range(count)]
    return b"".join(binary[at : at + length] for flags, at, length in headers if flags & 4)


@pytest.mark.parametrize(
    ("policy", "architecture", "start"),
    [
        ("cuda", "sm_75", "gated"),
        ("cuda", "sm_90", "plain"),
        ("cuda", "sm_90", "early"),
        ("hip", "gfx90a", "plain"),
        ("hip", "gfx942", "plain"),
        ("hip", "gfx1100", "plain"),
    ],
)
def test_generated_kernels_compile(policy, architecture, start):
    sources = [command.program.source(TARGET, start) for command in COMMANDS]
    with ThreadPoolExecutor(2) as pool:
        binaries = list(pool.map(compiler(policy, architecture).compile, sources))
    for command, binary in zip(COMMANDS, binaries, strict=True):
        entry = command.program.entry
        assert struct.unpack_from("<4s14xH", binary) == (b"\x7fELF", MACHINES[policy])
        assert entry.encode() + b"\0" in binary
        if policy == "hip":
            words = command.bind(TARGET, lambda storage: 1 << 32, {}).words
            contexts = 1 + len(getattr(command.program, "tails", ()))
            assert len(parameter_sizes(binary, entry)) * 8 == len(words) + contexts * CONTEXT.size


def test_an_early_kernel_loads_nothing_before_its_predecessor_has_ended():
    """A compiler may move a load that it takes to be of constant memory, or of a `__restrict__`."""
    build = compiler("cuda")
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    ptx = copy.copy(build)
    ptx.binary = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
    for command in COMMANDS[:3]:
        text = ptx.compile(command.program.source(TARGET, "early")).decode()
        before, _, after = text.partition("griddepcontrol.wait")
        assert "ld.global" in after and "ld.global" not in before and "ld.global.nc" not in after
        assert b"ld.global.nc" in ptx.compile(command.program.source(TARGET, "gated"))


@kernel
def extremes(group, x, out):
    for k in range(len(x)):
        for i in group:
            atomic_min(out, 0, x[k] * (1, -1, 2)[i % 3]), atomic_max(out, 1, x[k])


@each_vendor
def test_only_hip_goes_without_native_minimum_and_maximum(policy):
    command = extremes.command(WorkGroups(64, 32), buffer(64, "int32"), buffer(2, "int32"))
    source = command.program.source(TARGET)
    swapped = source.replace("atomicMin(", "atomicExch(").replace("atomicMax(", "atomicExch(")
    first, second = (instructions(compiler(policy).compile(each)) for each in (source, swapped))
    assert (first == second) == (policy == "hip")


@each_vendor
def test_the_simulator_tests_use_only_what_the_real_compilers_have(policy):
    binary = compiler(policy).compile(KERNELS)
    assert instructions(binary)
    if policy == "hip":
        assert parameter_sizes(binary, "widen") == [8, 1, 2, 4, 4, 8]
        assert parameter_sizes(binary, "wide") == [8, 16]
        assert parameter_sizes(binary, "trap") == []
        assert parameter_sizes(binary[:200], "trap") is None


@each_vendor
def test_a_product_is_rounded_before_it_is_added(policy):
    def code(value):
        source = f'extern "C" __global__ void f(float* x) {{ float a = *x; *x = {value}; }}'
        return instructions(compiler(policy).compile(source))

    assert code("a * a + a") != code("fmaf(a, a, a)") == code("fmaf(a, a, (a))")


@each_vendor
def test_an_error_names_the_line_of_the_users_source(policy):
    with pytest.raises(KernelError, match=r"kernel[(:]3\b.*undeclared_name"):
        compiler(policy).compile(
            '\nextern "C" __global__ void f(int* x) {\n*x = undeclared_name; }'
        )


@each_vendor
def test_an_unknown_architecture_is_an_error_and_no_crash(policy):
    unknown = {"cuda": "sm_10", "hip": "gfx9999"}[policy]
    with pytest.raises(DeviceError, match=f"cannot compile for {unknown}"):
        compiler(policy, unknown)


@each_vendor
def test_binaries_for_two_architectures_are_cached_apart(policy):
    other = {"cuda": "sm_75", "hip": "gfx90a"}[policy]
    assert compiler(policy).identity != compiler(policy, other).identity
