"""Least squares. `diffqr/ops/qr/_lstsq.py` derives the steps."""

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.qr.factor import qr
from diffqr.core.cuda.qr.full_rank import attempt, reduce_rows, solve_adjoint, substitute
from diffqr.core.cuda.qr.pivoted import qr_pivoted
from diffqr.core.cuda.qr.steps import column_tasks, least_squares
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View


def lstsq(
    program: Program,
    a: View,
    b: View,
    x: View,
    residuals: View,
    rank: View,
    *,
    rtol: float,
    noise: float,
    full_rank: bool,
) -> None:
    m, n = a.rows, a.columns
    if least_squares.try_launch(
        program, a, b, x, residuals, rank, None if full_rank else (rtol, noise)
    ):
        return
    if full_rank or a.empty:
        column_tasks.full_rank(program, rank, min(m, n))
    if a.empty:
        maps.copy(program, x, None)
        return column_tasks.squared_norms(program, residuals, b)
    with program.scope():
        if not full_rank:
            r, c = reduce_rows(program, a, b) if m > n else (a, b)
            if not least_squares.try_launch(program, r, c, x, None, rank, (rtol, noise)):
                _solve(program, r, c, x, rank, rtol, noise, triangular=m > n)
        elif m < n:
            solve_adjoint(program, a.H, b, x)
        else:
            substitute(program, x, *reduce_rows(program, a, b))
    misses = program.scratch(m, b.columns)
    gemm.multiply(program, misses, a, x, plus=b, negate=True)
    column_tasks.squared_norms(program, residuals, misses)


def _solve(
    program: Program, a: View, b: View, x: View, rank: View, *limits: float, triangular: bool
) -> None:
    """For an `a` that is not tall. The pivoting runs only if some matrix of the batch needs it."""
    if b.empty:
        return _solve_at_any_rank(program, a, b, x, rank, *limits)
    y, norms, plain, doubt = attempt(program, a, b, limits[0], triangular=triangular)
    with program.only_if(doubt):
        _solve_at_any_rank(program, a, b, x, rank, *limits)
    column_tasks.settle(program, x, rank, plain, y, norms, a.rows)


def _solve_at_any_rank(
    program: Program, a: View, b: View, x: View, rank: View, rtol: float, noise: float
) -> None:
    """For an `a` that is not tall."""
    k, n, scratch = a.rows, a.columns, program.scratch
    unit, order, q = scratch(k, n), scratch(1, n, "int32"), scratch(k, k)
    given, solved = scratch(k, n + b.columns), scratch(k, n + b.columns)
    norms = scratch(1, n)
    column_tasks.normalise(program, unit, a, norms)
    with program.scope():
        qr_pivoted(program, unit, q, given[:, :n], order, mode="reduced", positive=False)
    gemm.multiply(program, given[:, n:], q.H, b)
    inverse = column_tasks.truncate(program, given, rtol, rank)
    substitute(program, solved, given[:, :k], given, inverse=inverse)

    w, y = solved[:, :n], solved[:, n:]
    z, u, ordered = scratch(n, k), q, scratch(n, b.columns)
    column_tasks.constraints(program, w, inverse, norms, order, noise)
    qr(program, w.H, z, u, mode="reduced", positive=False)
    substitute(program, y, u.H, y, upper=False, inverse=column_tasks.truncate(program, u, 0.0))
    gemm.multiply(program, ordered, z, y)
    column_tasks.permute(program, x.T, ordered.T, order, inverse=True)
