"""The CPU's recipes of QR's relatives, each one kernel with a matrix in each lane."""

from collections.abc import Sequence

from diffqr.core.cpu.steps import launch, suits_lanes
from diffqr.core.runtime._program import Argument, Program
from diffqr.core.runtime._recipe import Recipe
from diffqr.core.runtime._view import View


def _factor(program: Program, x: View, factors: Sequence[View], *rest: Argument) -> None:
    """`rest` is the order, whether the pivots are positive, and whether the axes are reversed."""
    (q, r), (order, *flags) = (None, *factors)[-2:], rest
    sizes = program.batch, x.rows, x.columns, factors[-1].rows
    launch(program, "factor", x, q, r, None, None, order, *sizes, *flags)


def ql(program: Program, x: View, *outputs: View, mode: str, positive: bool) -> None:
    _factor(program, x, outputs, None, positive, True)


def qr_pivoted(program: Program, x: View, *outputs: View, mode: str, positive: bool) -> None:
    _factor(program, x, outputs[:-1], outputs[-1], positive, False)


def _reflect(
    program: Program, h: View, tau: View, c: View | None, out: View, adjoint: bool
) -> None:
    if not out.empty:
        sizes = program.batch, out.rows, out.columns, tau.columns
        launch(program, "reflect", h, tau, c, out, *sizes, adjoint)


def householder_product(program: Program, h: View, tau: View, q: View) -> None:
    _reflect(program, h, tau, None, q, False)


def apply_q(
    program: Program, h: View, tau: View, c: View, out: View, *, left: bool, adjoint: bool
) -> None:
    if left:
        _reflect(program, h, tau, c, out, adjoint)
    else:  # (C Q)^T = conj(Q)^H C^T
        _reflect(program, h.conj(), tau.conj(), c.T, out.T, not adjoint)


def lstsq(
    program: Program, a: View, b: View, *outputs: View, rtol: float, noise: float, full_rank: bool
) -> None:
    sizes = program.batch, a.rows, a.columns, b.columns
    launch(program, "least_squares", a, b, *outputs, *sizes, full_rank, float(rtol), float(noise))


APPLY_Q = Recipe(apply_q, suits=suits_lanes)
HOUSEHOLDER_PRODUCT = Recipe(householder_product, suits=suits_lanes)
LSTSQ = Recipe(lstsq, suits=suits_lanes)
PIVOTED = Recipe(qr_pivoted, suits=suits_lanes)
QL = Recipe(ql, suits=suits_lanes)
