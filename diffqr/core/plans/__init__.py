"""The algorithm of each op. A recipe takes views of its inputs, then of its outputs."""

from collections.abc import Callable

from .._program import Program
from .._view import View
from ..steps import gemm, maps
from . import pivoted, pullback, qr, reflectors, solvers, triangular, variants


def matmul(
    program: Program, a: View, b: View, out: View, adjoint_a: bool = False, adjoint_b: bool = False
) -> None:
    gemm.multiply(program, out, a.H if adjoint_a else a, b.H if adjoint_b else b)


RECIPES: dict[str, Callable[..., None]] = {
    "apply_q": reflectors.apply_q,
    "gather": maps.gather,
    "geqrf": qr.geqrf,
    "householder_product": reflectors.householder_product,
    "lstsq": solvers.lstsq,
    "matmul": matmul,
    "ql": variants.ql,
    "qr": qr.qr,
    "qr_pivoted": pivoted.qr_pivoted,
    "qr_pullback": pullback.qr_pullback,
    "qr_stacked": variants.qr_stacked,
    "solve": solvers.solve,
    "solve_triangular": triangular.solve_triangular,
}
