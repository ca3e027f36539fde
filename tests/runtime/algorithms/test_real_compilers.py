"""NVRTC and hipRTC accept the algorithms' kernels, up to those with the most shared memory."""

import pytest
from samples import buffer
from simulator.rig import real_compiler

from runtime.algorithms import compact, scan, sort, top_k
from runtime.backends.gpu.code_object import parameter_sizes
from runtime.backends.interface import gpu_target
from runtime.model.command import CONTEXT

TARGET = gpu_target(132)
LONG = 1 << 33  # its indices take 64 bits
RANK_8 = (2,) * 7 + (100,)


def commands():
    def ordered(algorithm, shape, dtype, result):
        return algorithm(buffer(shape, dtype), buffer(result, dtype), buffer(result, "i8"), buffer)

    mask, count = buffer(LONG, "bool"), buffer((), "int64")
    radix = ordered(sort, LONG, "float64", LONG)
    return [
        *scan("add", buffer(9000, "float16"), buffer(9000, "complex128"), buffer),
        *scan("multiply", buffer(RANK_8, "bfloat16"), buffer(RANK_8, "bfloat16"), buffer),
        compact(mask, buffer(LONG, "complex64"), buffer(LONG, "complex64"), count, buffer)[-1],
        *radix[:2],
        ordered(sort, 9000, "float16", 9000)[-1],
        *ordered(sort, 4096, "int64", 4096),
        *ordered(top_k, 9000, "float32", 10),
    ]


@pytest.mark.parametrize(("policy", "architecture"), [("cuda", "sm_75"), ("hip", "gfx942")])
def test_the_kernels_compile(policy, architecture):
    compiler = real_compiler(policy, architecture)
    for command in commands():
        binary, entry = compiler.compile(command.program.source(TARGET)), command.program.entry
        assert entry.encode() + b"\0" in binary
        if policy == "hip":
            words = command.bind(TARGET, lambda storage: 1 << 32, {}).words
            assert len(parameter_sizes(binary, entry)) * 8 == len(words) + CONTEXT.size
