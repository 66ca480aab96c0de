"""Fast, differentiable QR for torch, CuPy, JAX and NumPy."""

import pkgutil

# In a checkout, the compiled launcher lies in the installed copy of the package.
__path__ = pkgutil.extend_path(__path__, __name__)

from diffqr.autodiff import array_namespace, grad, jacobian, jvp, stop_gradient, value_and_grad, vjp
from diffqr.frontend._config import register, show_config, use_core
from diffqr.frontend._einsum import einsum
from diffqr.frontend._exchange import from_dlpack
from diffqr.frontend.qr._many import qr_many
from diffqr.frontend.qr._ql import lq, ql, qr_pivoted, rq
from diffqr.frontend.qr._qr import QRResult, qr, qr_pullback, qr_pushforward
from diffqr.frontend.qr._reflectors import apply_q, geqrf, householder_product
from diffqr.frontend.qr._updates import qr_delete, qr_insert, qr_update
from diffqr.frontend.solvers._lstsq import LstsqResult, lstsq, slogdet, solve
from diffqr.frontend.solvers._triangular import solve_triangular
from diffqr.frontend.structured._classes import Adjoint, Diagonal, Transpose, Triangular, matmul

__all__ = [
    "Adjoint",
    "Diagonal",
    "LstsqResult",
    "QRResult",
    "Transpose",
    "Triangular",
    "apply_q",
    "array_namespace",
    "einsum",
    "from_dlpack",
    "geqrf",
    "grad",
    "householder_product",
    "jacobian",
    "jvp",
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
    "register",
    "rq",
    "show_config",
    "slogdet",
    "solve",
    "solve_triangular",
    "stop_gradient",
    "use_core",
    "value_and_grad",
    "vjp",
]
