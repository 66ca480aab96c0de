"""The recipes of the Cholesky family."""

from diffqr.core.cuda.blas import recipes as blas
from diffqr.core.cuda.cholesky import factor, pullback, solve, steps
from diffqr.core.runtime._recipe import Recipe

CHOLESKY = Recipe(factor.cholesky, (*blas.KERNELS, steps.factor_kernels))
PULLBACK = Recipe(pullback.cholesky_pullback, (*blas.KERNELS, steps.pullback_kernels))
SOLVE = Recipe(solve.cholesky_solve, (*blas.KERNELS, steps.solve_kernels))
SOLVE_PULLBACK = Recipe(solve.cholesky_solve_pullback, SOLVE.kernels)
