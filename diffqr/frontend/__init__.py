"""The public functions. Each checks its input once, so that every backend says the same."""

from diffqr.frontend._config import show_config, use_core
from diffqr.frontend._einsum import einsum
from diffqr.frontend._exchange import from_dlpack
from diffqr.frontend._many import qr_many
from diffqr.frontend._qr import QRResult, qr, qr_pullback, qr_pushforward
from diffqr.frontend._reflectors import apply_q, geqrf, householder_product
from diffqr.frontend._solvers import LstsqResult, lstsq, slogdet, solve
from diffqr.frontend._structured import Adjoint, Diagonal, Transpose, Triangular, matmul
from diffqr.frontend._triangular import solve_triangular
from diffqr.frontend._updates import qr_delete, qr_insert, qr_update
from diffqr.frontend._variants import lq, ql, qr_pivoted, rq

__all__ = [
    "Adjoint",
    "Diagonal",
    "LstsqResult",
    "QRResult",
    "Transpose",
    "Triangular",
    "apply_q",
    "einsum",
    "from_dlpack",
    "geqrf",
    "householder_product",
    "lq",
    "lstsq",
    "matmul",
    "ql",
    "qr",
    "qr_delete",
    "qr_insert",
    "qr_many",
    "qr_pivoted",
    "qr_pullback",
    "qr_pushforward",
    "qr_update",
    "rq",
    "show_config",
    "slogdet",
    "solve",
    "solve_triangular",
    "use_core",
]
