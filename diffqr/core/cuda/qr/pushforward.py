"""The pushforward of QR: one kernel where that fits, else products and a blocked substitution.

With G = Q^H dX, C = [G[:, :k] R1^-1, 0] and W = low(C) - low(C)^H:

    dR = G - W R
    dQ = Q W, or for a tall Q, Q (W - C) + dX R^-1
"""

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.blas.triangular import solve_right
from diffqr.core.cuda.qr.steps import rules
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View


def qr_pushforward(
    program: Program, q: View, r: View, dx: View, dq: View, dr: View, *, rtol: float, cutoff: float
) -> None:
    if r.empty:
        return maps.copy(program, dq, None)
    tolerances = float(rtol), float(cutoff)
    if rules.try_launch(program, "Pushforward", q, r, (dx, dq, dr), tolerances):
        return
    p, k = r.rows, min(r.rows, r.columns)
    inverse = maps.inverse_pivots(program, q, r, tolerances).conj()
    tall = q.rows > p
    w = program.scratch(p, p)
    c = program.scratch(p, k) if tall else dq[:, :k]  # the result's memory is free yet
    gemm.multiply(program, dr, q.H, dx)
    solve_right(program, c, r[:k, :k], dr[:, :k], upper=True, inverse=inverse)
    maps.skew_from_lower(program, w, c, relative=False)
    gemm.multiply(program, dr, w[:, :k], r[:k, :], plus=dr, negate=True)
    if tall:
        maps.skew_from_lower(program, w, c, relative=True)
        solve_right(program, dq, r, dx, upper=True, inverse=inverse)
    gemm.multiply(program, dq, q, w, plus=dq if tall else None)
