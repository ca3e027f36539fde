"""A raw kernel's arguments are checked against its plain C parameters."""

import numpy as np
import pytest
from samples import buffer

from runtime import KernelError, RawKernel


def launch(parameter, argument):
    source = f'extern "C" __global__ void k(char first, // a, (comment)\n {parameter}) {{}}'
    return RawKernel(source, "k").command(1, 1, np.int8(0), argument)


@pytest.mark.parametrize(
    ("parameter", "argument"),
    [
        ("float a", 2),
        ("const float a", 2.0),
        ("double a", np.float32(2)),
        ("int n", 2.0),
        ("long long n", np.int32(-1)),
        ("float a", buffer(1, "float32")),
        ("const float* __restrict__ x", buffer(1, "float64")),
        ("float *x", buffer(1, "int32")),
        ("float* x", buffer(1, "float16")),
        ("int*", buffer(1, "int64")),
        ("unsigned long long * x", buffer(1, "uint32")),
    ],
)
def test_what_would_be_misread_is_refused(parameter, argument):
    with pytest.raises(KernelError, match="k would misread"):
        launch(parameter, argument)


@pytest.mark.parametrize(
    ("parameter", "argument"),
    [
        ("float a", np.float32(2)),
        ("double a", 2.0),
        ("int n", 2),
        ("unsigned long long n", np.int32(1)),
        ("float* x", 0),
        ("float* x", buffer(1, "complex64")),
        ("unsigned int* x", buffer(4, "uint8")),
        ("int* bits", buffer(1, "float32")),
        ("void* x", buffer(1, "float64")),
        ("float4* x", buffer(4, "float32")),
        ("float** x", buffer(1, "uint64")),
        ("real a", 2),
    ],
)
def test_what_could_be_meant_is_passed_on(parameter, argument):
    assert len(launch(parameter, argument).args) == 2
