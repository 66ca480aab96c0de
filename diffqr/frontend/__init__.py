"""The public functions. Each checks its input once, so that every backend says the same."""

from diffqr.frontend._config import show_config, use_core
from diffqr.frontend._einsum import einsum
from diffqr.frontend._exchange import from_dlpack
from diffqr.frontend._qr import QRResult, qr, qr_pullback, qr_pushforward
from diffqr.frontend._reflectors import apply_q, geqrf, householder_product
from diffqr.frontend._structured import Adjoint, Diagonal, Transpose, Triangular, matmul
from diffqr.frontend._triangular import solve_triangular

__all__ = [
    "Adjoint",
    "Diagonal",
    "QRResult",
    "Transpose",
    "Triangular",
    "apply_q",
    "einsum",
    "from_dlpack",
    "geqrf",
    "householder_product",
    "matmul",
    "qr",
    "qr_pullback",
    "qr_pushforward",
    "show_config",
    "solve_triangular",
    "use_core",
]
