"""Annotated as the manual says, kernels pass strict mypy, and a misspelt policy does not."""

import re
import subprocess
import sys

import pytest
from support import ROOT

KERNEL = re.compile(r"@kernel\ndef .*?:(?=\n)", re.DOTALL)
USER = """
import math
import numpy as np
from numpy.typing import NDArray
from runtime import ArgMin, Group, Runner, Sum, atomic_add, kernel, normal

@kernel
def items(index: tuple[int, int], a: float, x: NDArray[np.float32], total: Sum, at: ArgMin) -> None:
    i, j = index
    x[index] += a * math.exp(x[i][j]) + normal(0, i) + sum(x[i, :j])
    x[i] = np.cross(x[i], x[j]) / np.linalg.norm(x[i])
    total.combine(x[i, j] * 1j)
    at.combine(x[i, j], j)

@kernel(fastmath=True)
def groups(group: Group, counts: NDArray[np.int64]) -> None:
    tile = group.local((group.size, 2), np.int32)
    for i in group:
        tile[i % group.size, 0] = atomic_add(counts, group.rank, 1)
    group.barrier()

Runner("cuda"), Runner(Runner().policy)
Runner("cudaa")
"""


def test_strict_mypy(tmp_path):
    pytest.importorskip("mypy")
    (user := tmp_path / "user.py").write_text(USER)
    examples = [e for e in (ROOT / "examples").glob("*.py") if "@kernel" in e.read_text()]
    for path in examples:
        assert all(each.endswith(") -> None:") for each in KERNEL.findall(path.read_text())), path
    # The examples annotate only their kernels, so the rest of them is not checked.
    rest = ["--allow-untyped-defs", "--allow-untyped-calls", "--no-check-untyped-defs"]
    options = ["--strict", *rest, "--ignore-missing-imports", "--follow-imports=silent"]
    line = [sys.executable, "-m", "mypy", *options, f"--cache-dir={tmp_path}", user, *examples]
    output = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path).stdout
    errors = [each for each in output.splitlines() if ": error: " in each]
    assert len(errors) == 1 and "cudaa" in errors[0], output
