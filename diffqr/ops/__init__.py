"""The primitives: each one's shapes, portable form, derivatives and plan, declared once."""

from diffqr.ops._conjugate import CONJUGATED
from diffqr.ops._library import Library
from diffqr.ops._matmul import MATMUL
from diffqr.ops._op import Array, Arrays, Op, Options, Rules, Scope, Shape
from diffqr.ops._qr import QR, QR_R
from diffqr.ops._qr_rules import QR_PULLBACK, QR_PUSHFORWARD
from diffqr.ops._reflectors import APPLY_Q, GEQRF, HOUSEHOLDER_PRODUCT
from diffqr.ops._triangular import SOLVE_TRIANGULAR

# The adapters register every op listed here.
OPS = {
    op.name: op
    for op in (
        APPLY_Q,
        GEQRF,
        HOUSEHOLDER_PRODUCT,
        MATMUL,
        QR,
        QR_PULLBACK,
        QR_PUSHFORWARD,
        QR_R,
        SOLVE_TRIANGULAR,
        *CONJUGATED.values(),
    )
}

__all__ = [
    "APPLY_Q",
    "CONJUGATED",
    "GEQRF",
    "HOUSEHOLDER_PRODUCT",
    "MATMUL",
    "OPS",
    "QR",
    "QR_PULLBACK",
    "QR_PUSHFORWARD",
    "QR_R",
    "SOLVE_TRIANGULAR",
    "Array",
    "Arrays",
    "Library",
    "Op",
    "Options",
    "Rules",
    "Scope",
    "Shape",
]
