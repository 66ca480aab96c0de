"""The recipes of Hermitian eigenproblems."""

from diffqr.core.cuda import maps
from diffqr.core.cuda.blas import recipes as blas
from diffqr.core.cuda.eigh import decompose, pullback, reduction, tridiagonal
from diffqr.core.cuda.qr import recipes as qr
from diffqr.core.runtime._recipe import Recipe

_REDUCING = decompose.jacobi_kernels, reduction.kernels
_VECTORS = tridiagonal.vector_kernels, decompose.finish_kernels

EIGH = Recipe(decompose.eigh, (*_REDUCING, *_VECTORS, *qr.KERNELS), reduction.suits)
EIGVALSH = Recipe(
    decompose.eigvalsh, (*_REDUCING, tridiagonal.value_kernels, maps.kernels), reduction.suits
)
PULLBACK = Recipe(pullback.eigh_pullback, (*blas.KERNELS, pullback.kernels))
