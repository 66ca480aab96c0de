"""Least squares. `diffqr/ops/qr/_lstsq.py` derives the steps."""

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.blas.triangular import solve_right
from diffqr.core.cuda.qr.factor import geqrf, qr
from diffqr.core.cuda.qr.pivoted import qr_pivoted
from diffqr.core.cuda.qr.reflectors import apply_q
from diffqr.core.cuda.qr.steps import column_tasks, least_squares
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View

_FEW = 8  # right-hand sides that are always worth factoring along with the matrix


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
            r, c = _reduce(program, a, b) if m > n else (a, b)
            if not least_squares.try_launch(program, r, c, x, None, rank, (rtol, noise)):
                _solve_at_any_rank(program, r, c, x, rank, rtol, noise)
        elif m < n:
            _solve_adjoint(program, a.H, b, x)
        else:
            _substitute(program, x, *_reduce(program, a, b))
    misses = program.scratch(m, b.columns)
    gemm.multiply(program, misses, a, x, plus=b, negate=True)
    column_tasks.squared_norms(program, residuals, misses)


def _substitute(
    program: Program, x: View, t: View, b: View, *, upper: bool = True, inverse: View | None = None
) -> None:
    solve_right(program, x.T, t.T, b.T, upper=not upper, inverse=inverse)


def _reflectors(program: Program, a: View) -> tuple[View, View]:
    h, tau = program.scratch(a.rows, a.columns), program.scratch(1, a.columns)
    with program.scope():
        geqrf(program, a, h, tau)
    return h, tau


def _reduce(program: Program, a: View, b: View) -> tuple[View, View]:
    """R and the first n rows of Q^H b, for an `a` that is not wide."""
    m, n, width = a.rows, a.columns, a.columns + b.columns
    r = program.scratch(n, width)  # a reflector made from b would carry a NaN to its other columns
    with program.scope():
        if b.columns <= max(n, _FEW):
            both = program.scratch(m, width)
            maps.copy(program, both[:, :n], a)
            maps.copy(program, both[:, n:], b)
            qr(program, both, r, mode="r", positive=False)
        else:
            h, tau = _reflectors(program, a)
            c = program.scratch(m, b.columns)
            apply_q(program, h, tau, b, c, left=True, adjoint=True)
            maps.copy(program, r[:, :n], h[:n, :])
            maps.assemble(program, r[:, :n], h, maps.DiagonalBlocks(), packed=False)  # the zeros
            maps.copy(program, r[:, n:], c[:n, :])
    return r[:, :n], r[:, n:]


def _solve_adjoint(program: Program, a: View, b: View, x: View) -> None:
    """The shortest x with a^H x = b, for an `a` that is not wide."""
    n = a.columns
    h, tau = _reflectors(program, a)
    y = program.scratch(x.rows, x.columns)
    maps.copy(program, y[n:, :], None)
    _substitute(program, y[:n, :], h[:n, :].H, b, upper=False)
    apply_q(program, h, tau, y, x, left=True, adjoint=False)


def _solve_at_any_rank(
    program: Program, a: View, b: View, x: View, rank: View, rtol: float, noise: float
) -> None:
    """For an `a` that is not tall."""
    k, n, scratch = a.rows, a.columns, program.scratch
    unit, order, q = scratch(k, n), scratch(1, n, "int32"), scratch(k, k)
    given, solved = scratch(k, n + b.columns), scratch(k, n + b.columns)
    norms = column_tasks.normalise(program, unit, a)
    with program.scope():
        qr_pivoted(program, unit, q, given[:, :n], order, mode="reduced", positive=False)
    gemm.multiply(program, given[:, n:], q.H, b)
    inverse = column_tasks.truncate(program, given, rtol, rank)
    _substitute(program, solved, given[:, :k], given, inverse=inverse)

    w, y = solved[:, :n], solved[:, n:]
    z, u, ordered = scratch(n, k), q, scratch(n, b.columns)
    column_tasks.constraints(program, w, inverse, norms, order, noise)
    qr(program, w.H, z, u, mode="reduced", positive=False)
    _substitute(program, y, u.H, y, upper=False, inverse=column_tasks.truncate(program, u, 0.0))
    gemm.multiply(program, ordered, z, y)
    column_tasks.permute(program, x.T, ordered.T, order, inverse=True)
