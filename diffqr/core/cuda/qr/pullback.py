"""The pullback of QR: one kernel where that fits, else products and a blocked substitution.

With G = Q^H Qbar, M = Rbar R^H - G and N = low(M^H - M), the projector in the rule folds in:

    Q square, or no Qbar    Xbar = Q (Rbar + [N R1^-H, 0])
    Q tall                  Xbar = Q Rbar + (Qbar + Q (N - G)) R^-H
"""

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.blas.triangular import solve_right
from diffqr.core.cuda.qr.steps import rules
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View


def qr_pullback(
    program: Program,
    q: View,
    r: View,
    q_bar: View | None,
    r_bar: View | None,
    x_bar: View,
    *,
    rtol: float,
    cutoff: float,
) -> None:
    if x_bar.empty:
        return
    if not q_bar and not r_bar:
        return maps.copy(program, x_bar, None)
    tolerances = float(rtol), float(cutoff)
    if rules.try_launch(program, "Pullback", q, r, (q_bar, r_bar, x_bar), tolerances):
        return
    p, n = r.rows, r.columns
    k = min(p, n)
    tall = q_bar is not None and q.rows > p
    inverse = maps.inverse_pivots(program, q, r, tolerances)
    s = program.scratch(p, k)

    with program.scope():
        m = x_bar[:p, :p] if n >= p else program.scratch(p, p)  # the result's memory is free yet
        minus_g = s if tall else m
        if q_bar:
            gemm.multiply(program, minus_g, q.H, q_bar, negate=True)
        if r_bar:
            gemm.multiply(program, m, r_bar, r.H, plus=q_bar and minus_g, lower_b=True)
        elif tall:
            maps.copy(program, m, minus_g)
        maps.skew(program, s, m, accumulate=tall)

    r1 = r[:k, :k]
    if tall:
        gemm.multiply(program, x_bar, q, s, plus=q_bar)
        solve_right(program, x_bar, r1.H, x_bar, upper=False, inverse=inverse)
        if r_bar:
            gemm.multiply(program, x_bar, q, r_bar, plus=x_bar)
        return
    solve_right(program, s, r1.H, s, upper=False, inverse=inverse, lower_s=True)
    if r_bar:
        maps.copy(program, s, s, r_bar[:, :k])
    gemm.multiply(program, x_bar[:, :k], q, s, lower_b=r_bar is None)
    if r_bar:
        gemm.multiply(program, x_bar[:, k:], q, r_bar[:, k:])
    else:
        maps.copy(program, x_bar[:, k:], None)
