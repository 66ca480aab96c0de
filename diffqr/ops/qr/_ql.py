"""QL, as the QR of a matrix whose axes are both reversed. So are its tangents and cotangents."""

from typing import Any

from diffqr.core.cpu import qr_relatives as cpu
from diffqr.core.cuda.qr import recipes as cuda
from diffqr.ops._op import Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays
from diffqr.ops.qr._op import QR_RULES, relative, triangle_alone
from diffqr.ops.qr._portable import factor


def _reverse(scope: Scope, arrays: Arrays) -> Arrays:
    return tuple(None if x is None else scope.xp.flip(x, axis=(-2, -1)) for x in arrays)


def _ql(scope: Scope, x: Array, *options: Any) -> Arrays:
    factors = _reverse(scope, factor(scope, *_reverse(scope, (x,)), *options))
    # NumPy's flip is a view with negative strides, which other libraries cannot take.
    return tuple(scope.xp.astype(y, y.dtype, copy=True) for y in factors)


def _ql_pushforward(scope: Scope, saved: Arrays, tangents: Arrays, *options: Any) -> Arrays:
    saved, tangents = _reverse(scope, saved), _reverse(scope, tangents)
    return _reverse(scope, QR_RULES.pushforward(scope, saved, tangents, *options))


def _ql_pullback(scope: Scope, saved: Arrays, cotangents: Arrays, *rest: Any) -> Arrays:
    saved, cotangents = _reverse(scope, saved), _reverse(scope, cotangents)
    return _reverse(scope, QR_RULES.pullback(scope, saved, cotangents, *rest))


QL = relative(
    "ql",
    _ql,
    {"cuda": cuda.QL, "cpu": cpu.QL},
    rules=Rules(("q", "r"), _ql_pushforward, _ql_pullback),
)
QL_R = triangle_alone(QL)
