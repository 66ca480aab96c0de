"""The recipes of LU and what is made from it."""

from diffqr.core.cuda.blas import recipes as blas
from diffqr.core.cuda.lu import factor, guard, on_chip, orders, pullbacks, solvers, steps
from diffqr.core.runtime._recipe import Recipe

_FACTORING = *blas.KERNELS, steps.kernels
_SOLVING = *blas.KERNELS, on_chip.kernels, orders.kernels
_GUARDED = *_SOLVING, steps.kernels, guard.kernels, solvers.kernels
_PULLING = *blas.KERNELS, orders.kernels, pullbacks.kernels

COMPLETE_LU = Recipe(solvers.complete_lu, (guard.kernels,))
DET = Recipe(solvers.det, _GUARDED)
DET_COFACTORS = Recipe(solvers.det_cofactors, _GUARDED)
INV = Recipe(solvers.inv, _GUARDED)
INV_PULLBACK = Recipe(pullbacks.inv_pullback, _PULLING)
LU = Recipe(factor.lu_factor, _FACTORING)
LU_PULLBACK = Recipe(pullbacks.lu_pullback, _PULLING)
LU_SOLVE = Recipe(solvers.lu_solve, _SOLVING)
LU_SOLVE_PULLBACK = Recipe(pullbacks.lu_solve_pullback, _PULLING)
SLOGDET = Recipe(solvers.slogdet, _GUARDED)
SLOGDET_SLOPE = Recipe(solvers.slogdet_slope, _GUARDED)
SOLVE = Recipe(solvers.solve, _GUARDED)
SOLVE_AGAIN = Recipe(solvers.solve_again, _SOLVING)
SOLVE_FACTORS = Recipe(solvers.solve_factors, _GUARDED)
SOLVE_PULLBACK = Recipe(solvers.solve_pullback, _SOLVING)
