"""The primitives: each one's shapes, portable form, derivatives and plan, declared once."""

from diffqr.ops._conjugate import CONJUGATED
from diffqr.ops._library import Library
from diffqr.ops._lstsq import LSTSQ
from diffqr.ops._matmul import MATMUL
from diffqr.ops._matrices import identity, indices, zeros
from diffqr.ops._op import Array, Arrays, Op, Options, Rules, Scope, Shape
from diffqr.ops._qr import QR, QR_R
from diffqr.ops._qr_rules import QR_PULLBACK, QR_PUSHFORWARD
from diffqr.ops._reflectors import APPLY_Q, GEQRF, HOUSEHOLDER_PRODUCT
from diffqr.ops._solve import SLOGDET, SOLVE
from diffqr.ops._triangular import SOLVE_TRIANGULAR
from diffqr.ops._variants import QL, QL_R, QR_PIVOTED, QR_PIVOTED_R, QR_STACKED, QR_STACKED_R

# The adapters register every op listed here.
OPS = {
    op.name: op
    for op in (
        APPLY_Q,
        GEQRF,
        HOUSEHOLDER_PRODUCT,
        LSTSQ,
        MATMUL,
        QL,
        QL_R,
        QR,
        QR_PIVOTED,
        QR_PIVOTED_R,
        QR_PULLBACK,
        QR_PUSHFORWARD,
        QR_R,
        QR_STACKED,
        QR_STACKED_R,
        SLOGDET,
        SOLVE,
        SOLVE_TRIANGULAR,
        *CONJUGATED.values(),
    )
}

__all__ = [
    "APPLY_Q",
    "CONJUGATED",
    "GEQRF",
    "HOUSEHOLDER_PRODUCT",
    "LSTSQ",
    "MATMUL",
    "OPS",
    "QL",
    "QL_R",
    "QR",
    "QR_PIVOTED",
    "QR_PIVOTED_R",
    "QR_PULLBACK",
    "QR_PUSHFORWARD",
    "QR_R",
    "QR_STACKED",
    "QR_STACKED_R",
    "SLOGDET",
    "SOLVE",
    "SOLVE_TRIANGULAR",
    "Array",
    "Arrays",
    "Library",
    "Op",
    "Options",
    "Rules",
    "Scope",
    "Shape",
    "identity",
    "indices",
    "zeros",
]
