"""Products with block reflectors.

The reflectors in V multiply to I - V T V^H, where T^-1 is the strict upper triangle of V^H V with
1 / tau on the diagonal. T is never formed: a substitution applies it, and takes tau itself for the
reciprocals, so an absent reflector (tau = 0) needs no care.
"""

from typing import NamedTuple

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.blas.triangular import solve_right
from diffqr.core.cuda.qr.steps import householder
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View


class Block(NamedTuple):
    v: View  # with its zeros and ones
    tau: View
    gram: View  # V^H V


def block_width(program: Program, count: int) -> int:
    """How many of `count` reflectors make a block: those of one panel, or of two.

    Two halve the traffic of the updates, which pays sooner the faster the products are.
    """
    limits, least = program.limits, program.limits.double_panels
    if limits.warpgroups and program.dtype == "float32":
        least //= 6  # tuned on an H200
    return limits.panel * (2 if count >= least else 1)


def project(program: Program, out: View, c: View, v: View) -> None:
    """out = C^H V.

    Every reflector of a block meets the whole of a column, not what the earlier ones left of it.
    With equal rows they are nearly parallel, so the errors of all these sums add up.
    """
    gemm.multiply(program, out, c.H, v, short_sums=True)


def reflect(program: Program, block: Block, c: View, *, adjoint: bool) -> None:
    """Multiply `c` in place by the block or its adjoint."""
    with program.scope():
        products = program.scratch(c.columns, block.v.columns)
        project(program, products, c, block.v)
        finish_reflection(program, block, c, products, c, adjoint=adjoint)


def finish_reflection(
    program: Program, block: Block, out: View, products: View, c: View, *, adjoint: bool
) -> None:
    """`out` = the block or its adjoint times C. It uses up `products`, which is C^H V."""
    t, inverse = (block.gram, block.tau) if adjoint else (block.gram.H, block.tau.conj())
    solve_right(program, products, t, products, upper=adjoint, inverse=inverse)
    gemm.multiply(program, out, block.v, products.H, plus=c, negate=True)


def apply_packed(
    program: Program,
    h: View,
    tau: View,
    c: View,
    *,
    adjoint: bool,
    from_identity: bool = False,
    panels: int = 1,
) -> None:
    """Multiply `c` in place by the reflectors, in blocks of at least so many `panels`."""
    width = max(panels * program.limits.panel, block_width(program, min(tau.columns, c.columns)))
    starts = range(0, tau.columns, width)
    for j in starts if adjoint else reversed(starts):
        panel = slice(j, min(j + starts.step, tau.columns))
        packed = h[j:, panel]
        with program.scope():
            v = program.scratch(packed.rows, packed.columns)
            block = Block(v, tau[:, panel], program.scratch(v.columns, v.columns))
            maps.unit_lower(program, v, packed)
            project(program, block.gram, v, v)
            reflect(program, block, c[j:, j if from_identity else 0 :], adjoint=adjoint)


def householder_product(program: Program, h: View, tau: View, q: View) -> None:
    if q.empty:
        return
    if not tau.empty and householder.fits(program, h.rows, h.columns):
        householder.launch(program, h, out=q, output=householder.Output.Q_FROM_PACKED, tau=tau)
    else:
        maps.identity(program, q)
        apply_packed(program, h, tau, q, adjoint=False, from_identity=True)


def apply_q(
    program: Program, h: View, tau: View, c: View, out: View, *, left: bool, adjoint: bool
) -> None:
    if out.empty:
        return
    maps.copy(program, out, c)
    if not left:  # (C Q)^T = conj(Q)^H C^T
        h, tau, out, adjoint = h.conj(), tau.conj(), out.T, not adjoint
    apply_packed(program, h, tau, out, adjoint=adjoint)
