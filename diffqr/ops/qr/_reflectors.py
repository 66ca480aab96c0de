"""Householder reflectors: making them, applying them, and multiplying them out."""

from typing import Any

from diffqr.core.cpu import qr as cpu
from diffqr.core.cpu import qr_relatives
from diffqr.core.cuda.qr import recipes as cuda
from diffqr.ops._matrices import (
    diagonal,
    identity,
    is_empty,
    leading,
    pad_columns,
    pad_rows,
    total,
    zeros,
)
from diffqr.ops._op import Op, Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.blas._matmul import matmul
from diffqr.ops.blas._triangular import solve_triangular
from diffqr.ops.qr import _routines
from diffqr.ops.qr._portable import factor_scaled
from diffqr.ops.qr._rules import DEFAULT_LIMITS, QR_PULLBACK, QR_PUSHFORWARD

# Reflectors per block. The work is in products this wide, and a traced program unrolls the blocks.
_BLOCK = 64


def _geqrf(scope: Scope, x: Array) -> Arrays:
    xp = scope.xp
    if is_empty(x):
        return tuple(zeros(scope, shape, x) for shape in GEQRF.shapes((x.shape,), ()))
    (h, tau), scales = factor_scaled(scope, lambda y: _routines.geqrf(scope, y), x)
    return xp.triu(h * scales) + xp.tril(h, k=-1), tau


def _apply_block(scope: Scope, h: Array, tau: Array, c: Array, left: bool, adjoint: bool) -> Array:
    # The product of the reflectors is I - V T V^H. With D = diag(tau) and U the strict upper
    # triangle of V^H V, T = (I + D U)^-1 D, which holds at tau = 0 too.
    xp = scope.xp
    m, width = h.shape[-2:]
    v = xp.tril(h, k=-1) + identity(scope, m, width, h)
    d = tau[..., None]
    gram = matmul(scope, v, v, adjoint_a=True)
    t = solve_triangular(scope, d * gram, d * identity(scope, width, width, h), unit_diagonal=True)
    if left:
        w = matmul(scope, t, matmul(scope, v, c, adjoint_a=True), adjoint_a=adjoint)
        return c - matmul(scope, v, w)
    w = matmul(scope, matmul(scope, c, v), t, adjoint_b=adjoint)
    return c - matmul(scope, w, v, adjoint_b=True)


def _apply_q(scope: Scope, h: Array, tau: Array, c: Array, left: bool, adjoint: bool) -> Arrays:
    xp, count = scope.xp, tau.shape[-1]
    if count == 0 or is_empty(c):
        return (xp.astype(c, c.dtype, copy=True),)
    starts = range(0, count, _BLOCK)
    for start in starts if left == adjoint else reversed(starts):
        block = slice(start, min(start + _BLOCK, count))
        if left:
            kept, moved = c[..., :start, :], c[..., start:, :]
        else:
            kept, moved = c[..., :start], c[..., start:]
        moved = _apply_block(scope, h[..., start:, block], tau[..., block], moved, left, adjoint)
        c = xp.concat([kept, moved], axis=-2 if left else -1)
    return (c,)


def _householder_product(scope: Scope, h: Array, tau: Array) -> Arrays:
    columns = scope.xp.broadcast_to(identity(scope, h.shape[-2], h.shape[-1], h), h.shape)
    return _apply_q(scope, h, tau, columns, left=True, adjoint=False)


def _unpack(scope: Scope, h: Array, tau: Array) -> Arrays:
    """Q, R, V, and the upper triangle U of ``I - Q = V U``, whose diagonal is tau.

    Where a reflector is absent, U gets a one in place of its zero pivot.
    """
    xp, m, k = scope.xp, h.shape[-2], tau.shape[-1]
    (q,) = scope.apply(HOUSEHOLDER_PRODUCT, (h[..., :k], tau))
    v, unit = xp.tril(h[..., :k], k=-1) + identity(scope, m, k, h), identity(scope, k, k, h)
    u = solve_triangular(
        scope, v[..., :k, :], unit - q[..., :k, :], upper=False, unit_diagonal=True
    )
    u = xp.triu(u, k=1) + unit * xp.where(tau == 0, 1.0, tau)[..., None]
    return q, xp.triu(h[..., :k, :]), v, u


def _tails(scope: Scope, x: Array, tau: Array) -> Array:
    """The part of `x` where the reflectors that are present have their tails."""
    return scope.xp.where(
        (tau == 0)[..., None, :], 0.0, scope.xp.tril(leading(x, x.shape[-2], tau.shape[-1]), k=-1)
    )


def _geqrf_pushforward(scope: Scope, saved: Arrays, tangents: Arrays) -> Arrays:
    # I - Q = V U is an LU factorisation. With Y = -dQ U^-1 and C the top square of V^-1 Y,
    #     dV = Y - V triu(C)        dtau = diag(C) tau
    xp, (h, tau) = scope.xp, saved
    (m, n), k = h.shape[-2:], tau.shape[-1]
    q, r, v, u = _unpack(scope, h, tau)
    dq, dr = scope.apply(QR_PUSHFORWARD, (q, r, *tangents), DEFAULT_LIMITS)
    y = solve_triangular(scope, u, -dq, left=False)
    c = solve_triangular(scope, v[..., :k, :], leading(y, k, k), upper=False, unit_diagonal=True)
    dv = _tails(scope, y - matmul(scope, v, xp.triu(c)), tau)
    dh = pad_columns(scope, dv, n) + pad_rows(scope, xp.triu(dr), m)
    return dh, diagonal(xp, c) * tau


def _geqrf_pullback(scope: Scope, saved: Arrays, cotangents: Arrays, wanted: Any) -> Arrays:
    # The transpose of the above:
    #     Cbar = diag(taubar conj(tau)) - triu(V^H Vbar)        Qbar = -(Vbar + V^-H Cbar) U^-H
    xp, (h, tau), (h_bar, tau_bar) = scope.xp, saved, cotangents
    m, k = h.shape[-2], tau.shape[-1]
    q, r, v, u = _unpack(scope, h, tau)
    r_bar = v_bar = c_bar = None
    if h_bar is not None:
        r_bar, v_bar = xp.triu(leading(h_bar, k, h.shape[-1])), _tails(scope, h_bar, tau)
        c_bar = -xp.triu(matmul(scope, v, v_bar, adjoint_a=True))
    if tau_bar is not None:
        c_bar = total(c_bar, identity(scope, k, k, h) * (tau_bar * xp.conj(tau))[..., None])
    top = solve_triangular(
        scope, v[..., :k, :], c_bar, upper=False, unit_diagonal=True, adjoint=True
    )
    y_bar = total(v_bar, pad_rows(scope, top, m))
    q_bar = solve_triangular(scope, u, -y_bar, left=False, adjoint=True)
    return scope.apply(QR_PULLBACK, (q, r, q_bar, r_bar), DEFAULT_LIMITS)


def _sides(left: bool, **_: Any) -> str:
    return "ml" if left else "lm"


_PACKED = Spec("h", "mn"), Spec("tau", "j")

GEQRF = Op(
    name="geqrf",
    inputs=(Spec("x", "mn"),),
    outputs=_PACKED,
    sizes=lambda m, n: {"j": min(m, n)},
    portable=_geqrf,
    recipes={"cuda": cuda.GEQRF, "cpu": cpu.GEQRF},
    rules=Rules(("h", "tau"), _geqrf_pushforward, _geqrf_pullback),
)

HOUSEHOLDER_PRODUCT = Op(
    name="householder_product",
    inputs=_PACKED,
    outputs=(Spec("q", "mn"),),
    requires=("j <= n <= m", lambda m, n, j: j <= n <= m),
    portable=_householder_product,
    recipes={"cuda": cuda.HOUSEHOLDER_PRODUCT, "cpu": qr_relatives.HOUSEHOLDER_PRODUCT},
)

APPLY_Q = Op(
    name="apply_q",
    inputs=(*_PACKED, Spec("c", _sides)),
    outputs=(Spec("product", _sides),),
    options={"left": bool, "adjoint": bool},
    requires=("j <= min(m, n)", lambda m, n, j, **_: j <= m and j <= n),
    portable=_apply_q,
    recipes={"cuda": cuda.APPLY_Q, "cpu": qr_relatives.APPLY_Q},
    free=lambda **_: "l",
)
