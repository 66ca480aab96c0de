"""C C^H X = B, and its pullback."""

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm, triangular
from diffqr.core.cuda.cholesky import steps
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View


def _substitute(program: Program, x: View, c: View, b: View, *, adjoint: bool) -> None:
    x, t, b, upper = triangular.as_right_solve(x, c, b, upper=False, left=True, adjoint=adjoint)
    triangular.solve_right(program, x, t, b, upper=upper)


def cholesky_solve(program: Program, c: View, b: View, x: View, *, upper: bool) -> None:
    c = c.H if upper else c
    if steps.solves_on_chip(program, b) and not b.empty:
        return steps.solve(program, x, c, b, None, None)
    _substitute(program, x, c, b, adjoint=False)
    _substitute(program, x, c, x, adjoint=True)


def cholesky_solve_pullback(
    program: Program, c: View, b: View, x_bar: View, c_bar: View, b_bar: View, *, upper: bool
) -> None:
    # With F = C^-1 [B, Xbar] and [X, Bbar] = C^-H F, Cbar = -tril([Bbar, X] F^H).
    if upper:
        c, c_bar = c.H, c_bar.H
    if b.empty:
        return maps.copy(program, c_bar, None)
    if steps.solves_on_chip(program, b):
        return steps.solve(program, b_bar, c, b, x_bar, c_bar)
    n, count = b.rows, b.columns
    head, tail = slice(count), slice(count, None)
    half, whole = program.scratch(n, 2 * count), program.scratch(n, 2 * count)
    maps.copy(program, whole[:, head], x_bar)
    maps.copy(program, whole[:, tail], b)
    _substitute(program, whole, c, whole, adjoint=False)
    maps.copy(program, half[:, head], whole[:, tail])
    maps.copy(program, half[:, tail], whole[:, head])
    _substitute(program, whole, c, whole, adjoint=True)
    maps.copy(program, b_bar, whole[:, head])
    if upper:  # no product writes a conjugate
        c_bar, whole, half = c_bar.conj(), whole.conj(), half.conj()
    gemm.multiply(program, c_bar, whole, half.H, negate=True, lower_out=True)
    maps.lower(program, c_bar, c_bar, 1.0)
