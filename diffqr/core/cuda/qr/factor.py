"""QR of any shape: panels and block reflectors, until what is left can be factored in one go."""

import functools
import itertools
from typing import NamedTuple

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm
from diffqr.core.cuda.qr.panel import factor_panel, is_panel
from diffqr.core.cuda.qr.reflectors import Block, project, reflect
from diffqr.core.cuda.qr.steps import householder
from diffqr.core.cuda.qr.steps.householder import Output
from diffqr.core.runtime._program import Program, ceil_div
from diffqr.core.runtime._view import View

_NARROW = 32  # columns up to which reflecting them all beats a product with Q
_LEAST_SLAB = 8  # rows for each column
_FEW = 16  # multiprocessors for each matrix, from which panels alone leave most of them idle


class _Panel(NamedTuple):
    """One step of the elimination, which makes explicit V and `r` of the leading columns of `a`."""

    a: View
    tau: View
    r: View
    products: View  # room for a^H V

    @property
    def block(self) -> Block:
        width = self.tau.columns
        return Block(self.a[:, :width], self.tau, self.products[:width, :])


def qr(program: Program, x: View, *outputs: View, mode: str, positive: bool) -> None:
    """In mode "r", an `r` of fewer rows gets R's leading ones, from that many reflectors alone."""
    q, r = (None, outputs[0]) if mode == "r" else outputs
    m, n = x.rows, x.columns
    q_columns = q.columns if q else 0
    if x.empty:
        if q:
            maps.identity(program, q)
    elif r.rows == m <= n // 2 and n > _NARROW and householder.fits(program, m, m):
        q = q or program.scratch(m, m)
        householder.launch(program, x[:, :m], r=r[:, :m], out=q, positive=positive)
        project(program, r[:, m:], q, x[:, m:])
    elif is_panel(program, x, q_columns):
        factor_panel(program, x, r=r, out=q, output=Output.Q, positive=positive)
    elif program.slabs > 1 and q_columns <= n and m >= _LEAST_SLAB * program.slabs * n:
        _by_slabs(program, x, q, r, positive)
    else:
        _blocked(program, x, q, r, positive)


def _blocked(program: Program, x: View, q: View | None, r: View, positive: bool) -> None:
    m, n = x.rows, x.columns
    work = r if r.rows == m else program.scratch(m, n)
    tau = program.scratch(1, min(r.rows, n))
    blocks, diagonal = _eliminate(program, x, work, tau, q.columns if q else 0, positive)
    j = diagonal.rows
    if q:
        maps.identity(program, q, diagonal)
    if j < tau.columns:
        corner, q_corner = work[j:, j:], q and q[j:, j:]
        factor_panel(program, corner, r=r[j:, j:], out=q_corner, output=Output.Q, positive=positive)
    if q:
        for block in reversed(blocks):
            j = m - block.v.rows
            reflect(program, block, q[j:, j:], adjoint=False)
    maps.assemble(program, r, work, diagonal, packed=False)


def _by_slabs(program: Program, x: View, q: View | None, r: View, positive: bool) -> None:
    """One level of the TSQR of `panel.py`, with leaves that take turns in the workspace."""
    m, n, k, slabs = x.rows, x.columns, r.rows, program.slabs
    height = ceil_div(m - k, slabs)
    stack, stack_q = (program.scratch((slabs + 1) * k, n) for _ in range(2))
    leaves = [
        (slice(k + i * height, k + (i + 1) * height), slice((i + 1) * k, (i + 2) * k))
        for i in range(slabs)
    ]
    maps.copy(program, stack[:k, :], x[:k, :])
    for rows, square in leaves:
        with program.scope():
            _blocked(program, x[rows, :], q and q[rows, :], stack[square, :], positive=False)
    with program.scope():
        _blocked(program, stack, q and stack_q, r, positive)
    if q:
        maps.copy(program, q[:n, :], stack_q[:n, :])
        for rows, square in leaves:
            with program.scope():
                leaf = program.scratch(q[rows, :].rows, n)
                maps.copy(program, leaf, q[rows, :])
                gemm.multiply(program, q[rows, :], leaf, stack_q[square, :])


def ql(program: Program, x: View, *outputs: View, mode: str, positive: bool) -> None:
    """Reversing both axes of every matrix turns QL into QR."""
    factors = [program.scratch(y.rows, y.columns) for y in outputs]
    qr(program, x[::-1, ::-1], *factors, mode=mode, positive=positive)
    for y, factor in zip(outputs, factors, strict=True):
        maps.copy(program, y, factor[::-1, ::-1])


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
    panels, j = [], 0
    while j < k and not is_panel(program, work[j:, j:], q_columns - j):
        end = min(j + width, k)
        r, room = diagonal[j:end, : end - j], products[j:, : end - j]
        panels.append(_Panel(work[j:, j:], tau[:, j:end], r, room))
        j = end
    if panels:
        _factor(program, panels[0])
    for panel, following in itertools.zip_longest(panels, panels[1:]):
        _advance(program, panel, following)
    return [panel.block for panel in panels], maps.DiagonalBlocks(diagonal, width, j, positive)


def _advance(program: Program, panel: _Panel, following: _Panel | None) -> None:
    """Update the columns right of a factored panel, and factor the following one."""
    limits, a, width = program.limits, panel.a, panel.tau.columns
    near = width + following.tau.columns if following else a.columns
    work = program.batch * a.rows * (a.columns - near) * width
    few = program.batch <= ceil_div(limits.multiprocessors, _FEW)
    if following is None or not few or work < limits.overlap_work:
        _update(program, panel, 0, a.columns)
        if following:
            _factor(program, following)
        return
    # The next panel needs only its own columns, and keeps few multiprocessors busy.
    _update(program, panel, 0, near)
    program.overlap(
        functools.partial(_factor, program, following),
        functools.partial(_update, program, panel, near, a.columns),
    )


def _update(program: Program, panel: _Panel, start: int, end: int) -> None:
    """Reflect those columns. From 0, the same product with V also gives V^H V."""
    block, a, products = panel.block, panel.a, panel.products
    project(program, products[start:end, :], a[:, start:end], block.v)
    rest = slice(max(start, block.v.columns), end)
    reflect(program, block, a[:, rest], adjoint=True, products=products[rest, :])


def _factor(program: Program, panel: _Panel) -> None:
    _factor_block(program, panel.block.v, panel.tau, panel.r)


def _factor_block(program: Program, v: View, tau: View, r: View) -> None:
    half = program.limits.panel
    if v.columns <= half:
        return factor_panel(program, v, r=r, out=v, output=Output.EXPLICIT, tau=tau)
    with program.scope():
        left = _Panel(v, tau[:, :half], r[:half, :half], program.scratch(v.columns, half))
        _factor(program, left)
        _update(program, left, 0, v.columns)
    maps.copy(program, r[:half, half:], v[:half, half:])
    maps.copy(program, v[:half, half:], None)
    _factor_block(program, v[half:, half:], tau[:, half:], r[half:, half:])
