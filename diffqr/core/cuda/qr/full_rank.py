"""Least squares without pivots, and a test on the device for a rank that is plainly full.

The rank counts the pivots of U = A D^-1, which has unit columns, that exceed `rtol`. Whatever their
order, no pivot is below these:

    not wide    a column's distance from the span of all others, which is one over the length of
                that row of R^-1, for the R of U
    wide        sigma_min(U) / sqrt(n), and so 1 / (|R^-1|_F max(D) sqrt(n)), for the R of A^H
"""

from typing import NamedTuple

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas.triangular import solve_right
from diffqr.core.cuda.qr.factor import geqrf, qr
from diffqr.core.cuda.qr.reflectors import apply_q
from diffqr.core.cuda.qr.steps import column_tasks
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View

_FEW = 8  # right-hand sides that are always worth factoring along with the matrix
_MARGIN = 4.0  # over rtol, and over the rounding of a pivot
_ROUNDING = {"float32": 2.0**-18, "float64": 2.0**-47}
_SPREAD = 16.0  # of a wide matrix's column norms; the QR of A^H would lose far smaller ones


class Attempt(NamedTuple):
    """A solution `y`, yet to be divided by any `norms`, that holds for the `plain` matrices."""

    y: View
    norms: View | None
    plain: View
    doubt: View  # one flag for the batch: whether any is not plain


def substitute(
    program: Program, x: View, t: View, b: View, *, upper: bool = True, inverse: View | None = None
) -> None:
    solve_right(program, x.T, t.T, b.T, upper=not upper, inverse=inverse)


def _reflectors(program: Program, a: View) -> tuple[View, View]:
    h, tau = program.scratch(a.rows, a.columns), program.scratch(1, a.columns)
    with program.scope():
        geqrf(program, a, h, tau)
    return h, tau


def reduce_rows(program: Program, a: View, b: View) -> tuple[View, View]:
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


def solve_adjoint(program: Program, a: View, b: View, x: View) -> View:
    """The shortest x with a^H x = b, for an `a` that is not wide. Returns a square with R."""
    n = a.columns
    h, tau = _reflectors(program, a)
    y = program.scratch(x.rows, x.columns)
    maps.copy(program, y[n:, :], None)
    substitute(program, y[:n, :], h[:n, :].H, b, upper=False)
    apply_q(program, h, tau, y, x, left=True, adjoint=False)
    return h[:n, :]


def attempt(program: Program, a: View, b: View, rtol: float, *, triangular: bool) -> Attempt:
    """For an `a` that is not tall."""
    k, n, scratch = a.rows, a.columns, program.scratch
    y, plain = scratch(n, b.columns), scratch(1, 1, "int32")
    doubt = scratch(1, 1, "int32").replace(batch_stride=0)
    bound, norms = _MARGIN * max(float(rtol), _ROUNDING[program.real]), scratch(1, n)
    with program.scope():
        if k < n:
            column_tasks.normalise(program, None, a, norms)
            r = solve_adjoint(program, a.H, b, y)
            inverse = column_tasks.truncate(program, r, bound)
        else:
            r, c = (a, b) if triangular else reduce_rows(program, a, b)
            unit = scratch(k, k)
            column_tasks.normalise(program, unit, r, norms)
            r, inverse = unit, column_tasks.truncate(program, unit, bound)
            substitute(program, y, r, c, inverse=inverse)
        rows, lengths = scratch(k, k), scratch(1, k)  # R^-H has the rows of R^-1 as its columns
        maps.identity(program, rows)
        solve_right(program, rows, r.H, rows, upper=False, inverse=inverse, lower_s=True)
        column_tasks.normalise(program, None, rows, lengths)
        column_tasks.judge(program, (inverse, lengths, norms), plain, doubt, bound, _SPREAD)
    return Attempt(y, None if k < n else norms, plain, doubt)
