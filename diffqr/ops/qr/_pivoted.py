"""QR with pivoted columns. Its rules move the columns, and leave the rest to those of QR."""

from typing import Any

from diffqr.core.cuda.qr import recipes as cuda
from diffqr.ops._matrices import is_empty, take_columns
from diffqr.ops._op import Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.qr import _routines
from diffqr.ops.qr._op import QR_RULES, relative, triangle_alone
from diffqr.ops.qr._portable import factor
from diffqr.ops.qr._rules import FACTORS


def _pivoted(scope: Scope, x: Array, *options: Any) -> Arrays:
    xp, library = scope.xp, scope.library
    if is_empty(x):
        order = xp.arange(x.shape[-1], device=library.device(x))
        order = xp.broadcast_to(order, (*x.shape[:-2], x.shape[-1]))
    else:
        order = _routines.pivot_order(scope, x)
    order = xp.astype(order, library.index_dtype(x), copy=True)
    return *factor(scope, take_columns(xp, x, order), *options), order


def _pivoted_pushforward(scope: Scope, saved: Arrays, tangents: Arrays, *options: Any) -> Arrays:
    dx = take_columns(scope.xp, tangents[0], saved[2])
    return *QR_RULES.pushforward(scope, saved[:2], (dx,), *options), None


def _pivoted_pullback(scope: Scope, saved: Arrays, cotangents: Arrays, *rest: Any) -> Arrays:
    (ordered_bar,) = QR_RULES.pullback(scope, saved[:2], cotangents[:2], *rest)
    places = scope.xp.argsort(saved[2], axis=-1)
    return (take_columns(scope.xp, ordered_bar, places),)


QR_PIVOTED = relative(
    "pivoted_qr",
    _pivoted,
    cuda.PIVOTED,
    outputs=(*FACTORS, Spec("order", "n", "index")),
    rules=Rules(("q", "r", "order"), _pivoted_pushforward, _pivoted_pullback),
)
QR_PIVOTED_R = triangle_alone(QR_PIVOTED)
