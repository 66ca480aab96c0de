"""The recipes of products and triangular solves."""

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import gemm, relay, small_product, substitution, triangular
from diffqr.core.runtime._program import Program
from diffqr.core.runtime._recipe import Recipe
from diffqr.core.runtime._view import View


def _matmul(
    program: Program, a: View, b: View, out: View, adjoint_a: bool = False, adjoint_b: bool = False
) -> None:
    a, b = a.H if adjoint_a else a, b.H if adjoint_b else b
    if not small_product.try_launch(program, out, a, b):
        gemm.multiply(program, out, a, b)


KERNELS = gemm.kernels, maps.kernels, relay.kernels, substitution.kernels

MATMUL = Recipe(_matmul, (*KERNELS, small_product.kernels))
SOLVE_TRIANGULAR = Recipe(triangular.solve_triangular, KERNELS)
