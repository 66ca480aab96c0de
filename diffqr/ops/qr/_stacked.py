"""QR of a triangle over new rows."""

from typing import Any

from diffqr.core.cuda.qr import recipes as cuda
from diffqr.ops._matrices import zeros
from diffqr.ops._op import Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.qr._op import QR_RULES, relative, triangle_alone
from diffqr.ops.qr._portable import factor, inner_size
from diffqr.ops.qr._reflectors import APPLY_Q, GEQRF

_BAND = 64  # columns of a triangle that take new rows in one factorisation


def _stacked(scope: Scope, r: Array, u: Array, mode: str, positive: bool, *limits: Any) -> Arrays:
    xp, n = scope.xp, r.shape[-1]
    if mode != "r" or r.shape[-2] != n or n <= _BAND:
        return factor(scope, xp.concat([r, u], axis=-2), mode, positive)
    # The reflectors of a band of columns touch the same band of rows, and the new ones.
    bands = []
    for j in range(0, n, _BAND):
        width = min(_BAND, n - j)
        stack = xp.concat([r[..., j : j + width, j:], u], axis=-2)
        h, tau = scope.apply(GEQRF, (stack[..., :width],))
        (rest,) = scope.apply(APPLY_Q, (h, tau, stack[..., width:]), (True, True))
        left = zeros(scope, (*r.shape[:-2], width, j), r)
        band = xp.concat([left, h[..., :width, :], rest[..., :width, :]], axis=-1)
        if positive:
            band = xp.where(xp.real(xp.linalg.diagonal(h))[..., None] < 0, -band, band)
        bands.append(band)
        u = rest[..., width:, :]
    return (xp.triu(xp.concat(bands, axis=-2)),)


def _stacked_pushforward(scope: Scope, saved: Arrays, tangents: Arrays, *options: Any) -> Arrays:
    xp = scope.xp
    parts = [xp.zeros_like(x) if dx is None else dx for x, dx in zip(saved, tangents, strict=False)]
    return QR_RULES.pushforward(scope, saved[2:], (xp.concat(parts, axis=-2),), *options)


def _stacked_pullback(scope: Scope, saved: Arrays, *rest: Any) -> Arrays:
    # The zeros of the triangle keep their cotangents: at deficient rank, those of an earlier
    # factorisation matter.
    (stack_bar,), rows = QR_RULES.pullback(scope, saved[2:], *rest), saved[0].shape[-2]
    return stack_bar[..., :rows, :], stack_bar[..., rows:, :]


QR_STACKED = relative(
    "qr_stacked",
    _stacked,
    {"cuda": cuda.STACKED},
    inputs=(Spec("triangle", "pn"), Spec("rows", "jn")),
    outputs=(Spec("q", "mk"), Spec("r", "kn")),
    sizes=lambda p, j, n, mode, **_: {"m": p + j, "k": inner_size(p + j, n, mode)["p"]},
    rules=Rules(("triangle", "rows", "q", "r"), _stacked_pushforward, _stacked_pullback),
)
QR_STACKED_R = triangle_alone(QR_STACKED)
