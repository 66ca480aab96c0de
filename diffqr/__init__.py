"""Fast, differentiable QR for torch, CuPy, JAX and NumPy."""

import pkgutil

# In a checkout, the compiled launcher lies in the installed copy of the package.
__path__ = pkgutil.extend_path(__path__, __name__)

from diffqr.autodiff import array_namespace, grad, jacobian, jvp, stop_gradient, value_and_grad, vjp
from diffqr.frontend import (
    Adjoint,
    Diagonal,
    QRResult,
    Transpose,
    Triangular,
    apply_q,
    einsum,
    from_dlpack,
    geqrf,
    householder_product,
    matmul,
    qr,
    qr_pullback,
    qr_pushforward,
    show_config,
    solve_triangular,
    use_core,
)

__all__ = [
    "Adjoint",
    "Diagonal",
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
    "matmul",
    "qr",
    "qr_pullback",
    "qr_pushforward",
    "show_config",
    "solve_triangular",
    "stop_gradient",
    "use_core",
    "value_and_grad",
    "vjp",
]
