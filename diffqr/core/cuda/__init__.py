"""The algorithm of each op. A recipe takes views of its inputs, then of its outputs."""

from collections.abc import Callable

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm, triangular
from diffqr.core.cuda.qr import factor as qr
from diffqr.core.cuda.qr import pivoted, pullback, reflectors, solvers
from diffqr.core.cuda.qr import stacked as variants
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._view import View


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
