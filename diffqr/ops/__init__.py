"""The primitives: each one's shapes, portable form, derivatives and plan, declared once."""

import copyreg

from diffqr.ops._library import Library
from diffqr.ops._matrices import identity, indices, pad_rows, zeros
from diffqr.ops._op import Array, Arrays, Op, Options, Rules, Scope, Shape
from diffqr.ops.blas._matmul import MATMUL
from diffqr.ops.blas._triangular import SOLVE_TRIANGULAR
from diffqr.ops.qr._conjugate import CONJUGATED
from diffqr.ops.qr._lstsq import LSTSQ
from diffqr.ops.qr._op import QR, QR_R
from diffqr.ops.qr._pivoted import QL, QL_R, QR_PIVOTED, QR_PIVOTED_R, QR_STACKED, QR_STACKED_R
from diffqr.ops.qr._reflectors import APPLY_Q, GEQRF, HOUSEHOLDER_PRODUCT
from diffqr.ops.qr._rules import QR_PULLBACK, QR_PUSHFORWARD
from diffqr.ops.qr._solve import SLOGDET, SOLVE
from diffqr.ops.qr._split import Blocks, Team, pull_back_rows, split_forms
from diffqr.ops.qr._tree import QR_R_TREE, QR_TREE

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
        QR_R_TREE,
        QR_STACKED,
        QR_STACKED_R,
        QR_TREE,
        SLOGDET,
        SOLVE,
        SOLVE_TRIANGULAR,
        *CONJUGATED.values(),
    )
}


def _find(name: str) -> Op:
    return OPS[name]


# Ops are compared by identity, so one that is sent to another process travels as its name.
copyreg.pickle(Op, lambda op: (_find, (op.name,)))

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
    "Blocks",
    "Library",
    "Op",
    "Options",
    "Rules",
    "Scope",
    "Shape",
    "Team",
    "identity",
    "indices",
    "pad_rows",
    "pull_back_rows",
    "split_forms",
    "zeros",
]
