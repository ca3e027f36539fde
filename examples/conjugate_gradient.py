"""Solve A x = 1 by conjugate gradient. The loop and its test of convergence stay on the device."""

import fileinput
import io
import re
import zlib

import cli
import numpy as np
import scipy.io
import scipy.sparse
from numpy.typing import NDArray

from runtime import Runner, Sum, kernel
from scheduler import Graph

Floats = NDArray[np.float64]
Indices = NDArray[np.integer]


@kernel
def multiply(
    i: int, starts: Indices, columns: Indices, values: Floats, p: Floats, q: Floats, pq: Sum
) -> None:
    """q = A p, for a matrix in compressed rows, and the dot product of p and q."""
    total = 0.0
    for k in range(starts[i], starts[i + 1]):
        total += values[k] * p[columns[k]]
    q[i] = total
    pq.combine(p[i] * total)


def build(g, shape, operator):
    """`operator(p, q, pq)` gives the command that sets q = A p and sums p q into `pq`."""
    b, tolerance = g.input("b", shape, "float64"), g.input("tolerance", (), "float64")
    bb = (b * b).sum()
    enough = tolerance * tolerance * bb

    def step(x, r, p, rr, iterations):
        q, pq = g.zeros(shape, "float64"), g.zeros((), "float64")
        g.add(operator(p, q, Sum(pq)))
        x, r = x + rr / pq * p, r - rr / pq * q
        next_rr = (r * r).sum()
        return x, r, r + next_rr / rr * p, next_rr, iterations + 1

    def unsettled(x, r, p, rr, iterations):
        return rr > enough  # false for NaN, which ends the loop too

    start, limit = (np.zeros_like(b), b, b, bb, 0), g.input("limit", (), "int64")
    x, *_, iterations = g.iterate(step, start, unsettled, limit)
    g.output("iterations", iterations)
    return x


async def solve(runner, matrix, b, tolerance, limit):
    """The solution, the iterations that it took, and its true relative residual."""
    g = Graph()
    rows = [g.constant(part) for part in (matrix.indptr, matrix.indices, matrix.data)]
    g.output("x", build(g, len(b), lambda *vectors: multiply.command(len(b), *rows, *vectors)))
    result = await g.run(runner, b=b, tolerance=tolerance, limit=limit)
    x, iterations = result["x"], int(result["iterations"])
    residual = np.linalg.norm(b - matrix @ x) / (np.linalg.norm(b) or 1)
    # The residual that the loop updates drifts from the true one, so only the true one counts.
    if not residual <= 10 * tolerance:
        advice = (
            "the matrix must be positive definite, and may need more --iterations"
            if iterations == limit or not residual < 1e-3
            else "rounding allows no better, so raise --tolerance"
        )
        state = f"the residual is {residual:.1e} after {iterations} iterations"
        raise ValueError(f"no convergence: {state}; {advice}")
    return x, iterations, residual


def poisson(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def read_matrix(text):
    """SciPy's reader trusts its input: it can crash on a bad file, or stop within a number."""
    text = re.sub(rb"[dD](?=[-+]?\d)", b"e", text) + b"\n"  # Fortran's exponents
    rows, columns, entries, form, field, symmetry = scipy.io.mminfo(io.BytesIO(text))
    if rows != columns or not rows:
        raise ValueError(f"the matrix must be square, and is {rows} x {columns}")
    if not entries:
        raise ValueError("the matrix has no entries")
    if field == "complex":
        raise ValueError("the entries must be real")
    if form == "array" and symmetry != "general":
        entries = rows * (rows + 1) // 2
    # NumPy's reader is strict, so it sees the entries first.
    types = ["int64"] * (2 if form == "coordinate" else 0)
    types += {"pattern": [], "integer": ["int64"]}.get(field, ["float64"])
    lines = [line for line in text.splitlines() if line.strip() and line.lstrip()[:1] != b"%"][1:]
    if len(lines) != entries:
        raise ValueError(f"the header calls for {entries} entries, and {len(lines)} lines follow")
    try:
        table = np.loadtxt(lines, [("", each) for each in types], comments=None, ndmin=1)
    except ValueError as error:
        problem = str(error).partition(";")[0].rstrip(".")
        raise ValueError(f"each entry must be {' '.join(types)}: {problem}") from None
    if form == "coordinate" and symmetry != "general":
        i, j = table["f0"], table["f1"]
        if (i < j).any() and (i > j).any():
            raise ValueError(f"a {symmetry} file lists one triangle: to list both, call it general")
    return scipy.sparse.csr_array(scipy.io.mmread(io.BytesIO(text), spmatrix=False))


def load(path):
    try:
        with fileinput.hook_compressed(path, "rb") as file:
            matrix = read_matrix(file.read())
    except (ValueError, OverflowError, EOFError, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from None
    if not np.isfinite(matrix.data).all():
        raise ValueError(f"{path}: the entries must be finite")
    matrix = matrix.astype("float64")
    if abs(matrix - matrix.T).max() > 1e-6 * abs(matrix).max():
        raise ValueError(f"{path}: conjugate gradient needs a symmetric matrix, and this is not")
    return matrix


async def main(options):
    if not 0 < options.tolerance < 0.1:
        raise ValueError(f"the tolerance must be between 0 and 0.1, not {options.tolerance}")
    matrix = load(options.matrix) if options.matrix else poisson(128)
    b = np.ones(matrix.shape[0])
    async with Runner(options.policy) as runner:
        limit = options.iterations or 10 * len(b)
        x, iterations, residual = await solve(runner, matrix, b, options.tolerance, limit)
        print(f"{len(b):,} unknowns and {matrix.nnz:,} entries on {runner.device.name}")
    print(f"{iterations} iterations, true residual {residual:.1e}, |x| = {np.linalg.norm(x):.6g}")


if __name__ == "__main__":
    parser = cli.arguments(__doc__)
    parser.add_argument("matrix", nargs="?", help="a Matrix Market file (default: 2-D Poisson)")
    parser.add_argument("--tolerance", type=float, default=1e-8, help="on |b - A x| / |b|")
    parser.add_argument("--iterations", type=cli.positive, help="at most (default: 10 per unknown)")
    cli.run(main, parser)
