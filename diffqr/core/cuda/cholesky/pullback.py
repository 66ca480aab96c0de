"""The pullback of the factorisation: the Hermitian G with tril(G C) = tril(Cbar) / 2."""

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm, triangular
from diffqr.core.cuda.cholesky import steps
from diffqr.core.runtime._program import Program, round_up
from diffqr.core.runtime._view import View


def cholesky_pullback(program: Program, c: View, c_bar: View, g: View, *, upper: bool) -> None:
    if upper:
        c, c_bar = c.T, c_bar.T
        g = g.T
    if c.rows > steps.pullback_width(program.limits, program.dtype):
        maps.lower(program, g, c_bar, 0.5)
        _by_halves(program, g, c)
    elif not c.empty:
        steps.pull_back(program, g, c, c_bar, 0.5)


def _by_halves(program: Program, g: View, c: View) -> None:
    """Replace the lower triangle S in `g` by the Hermitian G with tril(G C) = S."""
    # The blocks of that equation give G22, then G21 C11 = S21 - G22 C21, and then
    # tril(G11 C11) = S11 - tril(G21^H C21). That is a third of the work of two whole solves.
    width = steps.pullback_width(program.limits, program.dtype)
    if c.rows <= width:
        return steps.pull_back(program, g, c, g, 1.0)
    middle = round_up(c.rows // 2, width)
    head, tail = slice(middle), slice(middle, None)
    g11, g21, g22, c21 = g[head, head], g[tail, head], g[tail, tail], c[tail, head]
    _by_halves(program, g22, c[tail, tail])
    gemm.multiply(program, g21, g22, c21, plus=g21, negate=True)
    triangular.solve_right(program, g21, c[head, head], g21, upper=False)
    maps.copy(program, g[head, tail], g21.H)
    gemm.multiply(program, g11, g[head, tail], c21, plus=g11, negate=True, lower_out=True)
    _by_halves(program, g11, c[head, head])
