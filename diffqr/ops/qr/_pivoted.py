"""QR of a rearranged matrix: reversed (QL), with pivoted columns, or a triangle over new rows.

Each op moves its tangents and cotangents as it moves the matrix, and leaves the rest to QR's rules.
Each has a twin for the triangle alone, which stands on it as `qr_r` does on `qr`.
"""

from dataclasses import replace
from typing import Any

from diffqr.ops._matrices import indices, is_empty, take_columns, zeros
from diffqr.ops._op import Array, Arrays, Op, Rules, Scope, Shape
from diffqr.ops.qr._op import QR, QR_RULES
from diffqr.ops.qr._reflectors import APPLY_Q, GEQRF

_BAND = 64  # columns of a triangle that take new rows in one factorisation


def _triangle_alone(op: Op, **changes: Any) -> Op:
    return replace(
        op,
        name=f"{op.name}_r",
        rules=None,
        stand_in=lambda mode, positive, rtol: (op, ("reduced", positive, rtol)),
        **changes,
    )


def _reverse(scope: Scope, arrays: Arrays) -> Arrays:
    return tuple(None if x is None else scope.xp.flip(x, axis=(-2, -1)) for x in arrays)


def _ql(scope: Scope, x: Array, *options: Any) -> Arrays:
    factors = _reverse(scope, QR.portable(scope, *_reverse(scope, (x,)), *options))
    # NumPy's flip is a view with negative strides, which other libraries cannot take.
    return tuple(scope.xp.astype(y, y.dtype, copy=True) for y in factors)


def _ql_pushforward(scope: Scope, saved: Arrays, tangents: Arrays, *options: Any) -> Arrays:
    saved, tangents = _reverse(scope, saved), _reverse(scope, tangents)
    return _reverse(scope, QR_RULES.pushforward(scope, saved, tangents, *options))


def _ql_pullback(scope: Scope, saved: Arrays, cotangents: Arrays, *rest: Any) -> Arrays:
    saved, cotangents = _reverse(scope, saved), _reverse(scope, cotangents)
    return _reverse(scope, QR_RULES.pullback(scope, saved, cotangents, *rest))


QL = replace(
    QR, name="ql", portable=_ql, plan="ql", rules=Rules(("q", "r"), _ql_pushforward, _ql_pullback)
)
QL_R = _triangle_alone(QL, outputs=("r",))


def _pivoted(scope: Scope, x: Array, *options: Any) -> Arrays:
    xp, library = scope.xp, scope.library
    if is_empty(x):
        order = xp.arange(x.shape[-1], device=library.device(x))
        order = xp.broadcast_to(order, (*x.shape[:-2], x.shape[-1]))
    else:
        order = library.pivot_order(x)
    return *QR.portable(scope, take_columns(xp, x, order), *options), xp.astype(order, x.dtype)


def _pivoted_pushforward(scope: Scope, saved: Arrays, tangents: Arrays, *options: Any) -> Arrays:
    dx = take_columns(scope.xp, tangents[0], indices(scope, saved[2]))
    return *QR_RULES.pushforward(scope, saved[:2], (dx,), *options), scope.xp.zeros_like(saved[2])


def _pivoted_pullback(scope: Scope, saved: Arrays, cotangents: Arrays, *rest: Any) -> Arrays:
    (ordered_bar,) = QR_RULES.pullback(scope, saved[:2], cotangents[:2], *rest)
    places = scope.xp.argsort(indices(scope, saved[2]), axis=-1)
    return (take_columns(scope.xp, ordered_bar, places),)


# The operands of an op share one dtype, so the order comes as whole floating-point numbers.
QR_PIVOTED = replace(
    QR,
    name="qr_pivoted",
    outputs=("q", "r", "order"),
    shapes=lambda x, *options: (*QR.shapes(x, *options), (*x[:-2], x[-1])),
    portable=_pivoted,
    plan="qr_pivoted",
    rules=Rules(("q", "r", "order"), _pivoted_pushforward, _pivoted_pullback),
)
QR_PIVOTED_R = _triangle_alone(QR_PIVOTED, outputs=("r", "order"))


def _stacked_shapes(r: Shape, u: Shape, *options: Any) -> tuple[Shape, ...]:
    return QR.shapes((*r[:-2], r[-2] + u[-2], r[-1]), *options)


def _stacked(scope: Scope, r: Array, u: Array, mode: str, positive: bool, rtol: Any) -> Arrays:
    xp, n = scope.xp, r.shape[-1]
    if mode != "r" or r.shape[-2] != n or n <= _BAND:
        return QR.portable(scope, xp.concat([r, u], axis=-2), mode, positive, rtol)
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


QR_STACKED = replace(
    QR,
    name="qr_stacked",
    inputs=("triangle", "rows"),
    shapes=_stacked_shapes,
    portable=_stacked,
    plan="qr_stacked",
    rules=Rules(("triangle", "rows", "q", "r"), _stacked_pushforward, _stacked_pullback),
)
QR_STACKED_R = _triangle_alone(QR_STACKED, outputs=("r",))
