"""QR of any shape: panels and block reflectors, until what is left can be factored in one go."""

from .._program import Program
from .._view import View
from ..steps import gemm, householder, maps
from ..steps.householder import Output
from .panel import factor_panel, is_panel
from .reflectors import Block, reflect


def qr(program: Program, x: View, *outputs: View, mode: str, positive: bool) -> None:
    q, r = (None, outputs[0]) if mode == "r" else outputs
    m, n = x.rows, x.columns
    q_columns = q.columns if q else 0
    if x.empty:
        if q:
            maps.identity(program, q)
    elif is_panel(program, x, q_columns):
        factor_panel(program, x, r=r, out=q, output=Output.Q, positive=positive)
    elif n >= 2 * m and householder.fits(program, m, m):
        q = q or program.scratch(m, m)
        householder.launch(program, x[:, :m], r=r[:, :m], out=q, positive=positive)
        gemm.multiply(program, r[:, m:], q.H, x[:, m:])
    else:
        work = r if r.rows == m else program.scratch(m, n)
        tau = program.scratch(1, min(m, n))
        blocks, diagonal = _eliminate(program, x, work, tau, q_columns, positive)
        j = diagonal.rows
        if q:
            maps.identity(program, q, diagonal)
        if j < min(m, n):
            corner, q_corner = work[j:, j:], q and q[j:, j:]
            factor_panel(
                program, corner, r=r[j:, j:], out=q_corner, output=Output.Q, positive=positive
            )
        if q:
            for block in reversed(blocks):
                j = m - block.v.rows
                reflect(program, block, q[j:, j:], adjoint=False)
        maps.assemble(program, r, work, diagonal, packed=False)


def geqrf(program: Program, x: View, h: View, tau: View) -> None:
    if x.empty:
        return
    if is_panel(program, x, 0):
        return factor_panel(program, x, r=None, out=h, output=Output.PACKED, tau=tau)
    _, diagonal = _eliminate(program, x, h, tau, 0, positive=False)
    j = diagonal.rows
    if j < tau.columns:
        corner = h[j:, j:]
        factor_panel(program, corner, r=None, out=corner, output=Output.PACKED, tau=tau[:, j:])
    maps.assemble(program, h[:j, :j], h, diagonal, packed=True)


def _eliminate(
    program: Program, x: View, work: View, tau: View, q_columns: int, positive: bool
) -> tuple[list[Block], maps.DiagonalBlocks]:
    """Copy `x` to `work`, and factor panels until the corner that is left is one itself.

    Each panel of `work` becomes its explicit V, so R's diagonal blocks are kept apart.
    """
    k, limits = tau.columns, program.limits
    width = 2 * limits.panel if k >= limits.double_panels else limits.panel
    diagonal = program.scratch(k, min(width, k))
    products = program.scratch(work.columns, min(width, k))
    maps.copy(program, work, x)
    blocks, j = [], 0
    while j < k and not is_panel(program, work[j:, j:], q_columns - j):
        end = min(j + width, k)
        columns = slice(end - j)
        blocks.append(
            _step(
                program,
                work[j:, j:],
                tau[:, j:end],
                diagonal[j:end, columns],
                products[j:, columns],
            )
        )
        j = end
    return blocks, maps.DiagonalBlocks(diagonal, width, j, positive)


def _step(program: Program, a: View, tau: View, r: View, products: View) -> Block:
    """Turn the leading columns of `a` into explicit V and `r`, and update the others.

    One product of V with all of `a` gives both V^H V and what the update needs.
    """
    width = tau.columns
    block = Block(a[:, :width], tau, products[:width, :])
    _factor_block(program, block.v, tau, r)
    gemm.multiply(program, products, a.H, block.v)
    reflect(program, block, a[:, width:], adjoint=True, products=products[width:, :])
    return block


def _factor_block(program: Program, v: View, tau: View, r: View) -> None:
    half = program.limits.panel
    if v.columns <= half:
        return factor_panel(program, v, r=r, out=v, output=Output.EXPLICIT, tau=tau)
    with program.scope():
        _step(program, v, tau[:, :half], r[:half, :half], program.scratch(v.columns, half))
    maps.copy(program, r[:half, half:], v[:half, half:])
    maps.copy(program, v[:half, half:], None)
    _factor_block(program, v[half:, half:], tau[:, half:], r[half:, half:])
