"""QR without block reflectors: on chip, or by TSQR for a narrow matrix of any height.

TSQR keeps the top n rows out of its tree. With the rest reduced as A2 = Q2 R2,

    A = diag(I, Q2) [A1; R2].

A reflector sees the rows under the top ones only through norms and inner products, which Q2
preserves. So the stack [A1; R2] has the same R and tau as A, LAPACK's signs included, and
diag(I, Q2) takes its Q, or its reflectors, to those of A. Nothing has to be reconstructed.
"""

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.qr.steps import householder
from diffqr.core.cuda.qr.steps.householder import Output
from diffqr.core.runtime._program import Program, ceil_div
from diffqr.core.runtime._view import View


def is_panel(program: Program, a: View, out_columns: int) -> bool:
    """Whether `factor_panel` takes `a`."""
    if householder.fits(program, a.rows, max(a.columns, out_columns)):
        return True
    return out_columns <= a.columns <= min(a.rows, program.limits.panel)


def factor_panel(
    program: Program,
    a: View,
    *,
    r: View | None,
    out: View | None,
    output: Output,
    tau: View | None = None,
    positive: bool = False,
) -> None:
    """Write R, tau, and Q or the reflectors, as far as each is wanted. `out` may be `a`.

    An `r` without `out` may have fewer rows than R. Only that many reflectors are then made.
    """
    n = a.columns
    if householder.fits(program, a.rows, n):
        householder.launch(program, a, r=r, out=out, output=output, tau=tau, positive=positive)
        return
    height, k = householder.leaf_height(program, n), min(r.rows, n) if r else n
    with program.scope():
        # A short last leaf pads its R with zero rows. They stay last, so they stay zero.
        stack = program.scratch(k + ceil_div(a.rows - k, height) * k, n)
        maps.copy(program, stack[:k, :], a[:k, :])
        householder.launch(program, a[k:, :], r=stack[k:, :], out=out and out[k:, :], height=height)
        factor_panel(
            program, stack, r=r, out=out and stack, output=output, tau=tau, positive=positive
        )
        if out:
            maps.copy(program, out[:n, :], stack[:n, :])
            gemm.multiply_leaves(program, out[n:, :], stack[n:, :], height)
