"""The recipes of QR and its relatives."""

from diffqr.core.cuda.blas import recipes as blas
from diffqr.core.cuda.qr import factor, pivoted, pullback, reflectors, solvers, stacked
from diffqr.core.cuda.qr.steps import add_rows, column_tasks, householder, least_squares
from diffqr.core.cuda.qr.steps import pivoted as pivoted_step
from diffqr.core.cuda.qr.steps import pullback as pullback_step
from diffqr.core.runtime._recipe import Recipe

KERNELS = *blas.KERNELS, householder.kernels
_PIVOTING = *KERNELS, column_tasks.kernels, pivoted_step.kernels

APPLY_Q = Recipe(reflectors.apply_q, KERNELS)
GEQRF = Recipe(factor.geqrf, KERNELS)
HOUSEHOLDER_PRODUCT = Recipe(reflectors.householder_product, KERNELS)
LSTSQ = Recipe(solvers.lstsq, (*_PIVOTING, least_squares.kernels))
PIVOTED = Recipe(pivoted.qr_pivoted, _PIVOTING)
PULLBACK = Recipe(pullback.qr_pullback, (*blas.KERNELS, pullback_step.kernels))
QL = Recipe(factor.ql, KERNELS)
QR = Recipe(factor.qr, KERNELS)
STACKED = Recipe(stacked.qr_stacked, (*KERNELS, add_rows.kernels))
