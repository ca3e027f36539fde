"""The calls that a GPU's BLAS is given, where the choice affects only speed."""

import numpy as np

from runtime.backends.gpu.gemm import Gemm, Operand, gemms
from runtime.backends.matrices import MAX_BLAS_LENGTH, Matrices, MatrixProduct


def stack_times_matrix(count, m, k, n):
    a = Matrices(256, (count, m, k), (m * k, k, 1))
    b = Matrices(512, (count, k, n), (0, n, 1))
    out = Matrices(768, (count, m, n), (m * n, n, 1))
    return list(gemms(MatrixProduct(a, b, out, np.dtype("float32"), False)))


def test_a_stack_times_one_matrix_is_one_tall_product():
    b, a, out = Operand(512, False, 5, 0), Operand(256, False, 4, 0), Operand(768, False, 5, 0)
    assert stack_times_matrix(7, 3, 4, 5) == [Gemm(5, 21, 4, 1, b, a, out)]
    assert stack_times_matrix(7, 1, 4, 5) == [Gemm(5, 7, 4, 1, b, a, out)]


def test_it_stays_a_stack_if_it_would_be_too_tall():
    (gemm,) = stack_times_matrix(2, MAX_BLAS_LENGTH, 4, 5)
    assert (gemm.count, gemm.n) == (2, MAX_BLAS_LENGTH)
