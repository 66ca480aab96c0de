"""The QR factorisation and its derivatives."""

from typing import Any

from diffqr.ops._matrices import column_scales, extremes, identity, is_empty, pad_columns, zeros
from diffqr.ops._op import Array, Arrays, Op, Rules, Scope, Shape
from diffqr.ops.blas._matmul import matmul
from diffqr.ops.blas._triangular import solve_triangular
from diffqr.ops.qr._reflectors import GEQRF
from diffqr.ops.qr._rules import QR_PULLBACK, QR_PUSHFORWARD


def _shapes(x: Shape, mode: str, *options: Any) -> tuple[Shape, ...]:
    *batch, m, n = x
    p = m if mode == "complete" else min(m, n)
    return ((*batch, p, n),) if mode == "r" else ((*batch, m, p), (*batch, p, n))


def _least_safe(xp: Any, x: Array) -> float:
    """The magnitudes from this to its reciprocal have normal squares."""
    return float(xp.finfo(x.dtype).smallest_normal) ** 0.5


def _is_in_range(xp: Any, x: Array) -> Array:
    """Whether each column is zero, or so far from the limits that its squares are normal."""
    size, least = xp.max(xp.abs(x), axis=-2), _least_safe(xp, x)
    return xp.all((size == 0) | ((size > least) & (size < 1 / least)))


def _pivots_show_range(xp: Any, r: Array) -> bool:
    """A quicker proof of `_is_in_range`, for an R in which every column has a pivot."""
    if r.shape[-2] < r.shape[-1]:
        return False
    (pivot, entry), least = extremes(xp, r), _least_safe(xp, r)
    return pivot > least and entry < 1 / least


def _factor(scope: Scope, x: Array, mode: str) -> Arrays:
    """The library's factors, safe at any scale."""
    xp, library = scope.xp, scope.library

    def scaled() -> Arrays:
        # Scaling a column scales that column of R alone, and is exact for powers of two.
        scales = column_scales(xp, x)
        *qs, r = library.qr(x * (1 / scales), mode)
        return *qs, xp.triu(r * scales)

    if library.uses_lapack(x):  # R then shows whether the passes that scale x can be spared
        factors = library.qr(x, mode)
        r = factors[-1]
        return factors if _pivots_show_range(xp, r) or _is_in_range(xp, r) else scaled()
    # A branch would wait for a GPU, whose route is "never", or for every part of a split batch.
    if scope.route == "never" or any(size != 1 for size in x.shape[:-2]):
        return scaled()
    return library.shortcut(_is_in_range(xp, x), lambda: library.qr(x, mode), scaled)


def _portable(scope: Scope, x: Array, mode: str, positive: bool, rtol: float | None) -> Arrays:
    xp = scope.xp
    if is_empty(x):
        *q_shapes, r_shape = _shapes(x.shape, mode)
        qs = [zeros(scope, s, x) + identity(scope, s[-2], s[-1], x) for s in q_shapes]
        return *qs, zeros(scope, r_shape, x)
    *qs, r = _factor(scope, x, mode)
    if positive:
        pivots = pad_columns(scope, xp.real(xp.linalg.diagonal(r)), r.shape[-2])
        flip = pivots < 0
        qs = [xp.where(flip[..., None, :], -q, q) for q in qs]
        r = xp.triu(xp.where(flip[..., None], -r, r))
    return *qs, r


def _plan(dtype: str, shapes: Any, mode: str, positive: bool, rtol: float | None) -> dict[str, Any]:
    return {"mode": mode, "positive": positive}


def _rotation(scope: Scope, q: Array, n: int) -> Arrays:
    """Z and U such that the extra columns Q2 of a complete Q = [Q1, Q2] rotate as

        Q2^H dQ2 = G Z^H - Z G^H,        G = U^H dQ1.

    A product of n reflectors differs from I = [E1, E2] by a matrix of rank n, and so
    Q2 - E2 = (Q1 S - E1) S Z^H, where the signs S undo ``positive=True``. With Q11 and Q21 the
    upper and lower blocks of Q1, orthogonality gives Z = Q21 (S Q11 - I)^-1, and differentiating
    gives U = Q2 - Q1 Z^H / 2.
    """
    xp = scope.xp
    q1, q2 = q[..., :n], q[..., n:]
    # Q1 has the reflectors of X, and S on the diagonal of its own R. A column without a reflector
    # is the limit of ones that flip it. Taking that sign keeps S Q11 - I invertible.
    h, tau = scope.apply(GEQRF, (scope.library.stop_gradient(q1),))
    flip = (xp.real(xp.linalg.diagonal(h)) < 0) != (tau == 0)
    q11 = q1[..., :n, :]
    pivot_block = xp.where(flip[..., None], -q11, q11) - identity(scope, n, n, q)
    unitary, triangle = scope.apply(QR, (pivot_block,), ("reduced", False, 0.0))
    z = solve_triangular(scope, triangle, q1[..., n:, :], left=False)
    z = matmul(scope, z, unitary, adjoint_b=True)
    return z, q2 - matmul(scope, q1, z, adjoint_b=True) / 2


def _has_extra_columns(r: Array) -> bool:
    return r.shape[-2] > r.shape[-1] > 0


def _pushforward(
    scope: Scope, saved: Arrays, tangents: Arrays, mode: str, positive: bool, rtol: float | None
) -> Arrays:
    (q, r), n = saved, saved[1].shape[-1]
    dq, dr = scope.apply(QR_PUSHFORWARD, (q, r, *tangents), (rtol,))
    if _has_extra_columns(r):
        z, u = _rotation(scope, q, n)
        q2, g = q[..., n:], matmul(scope, u, dq[..., :n], adjoint_a=True)
        turn = matmul(scope, matmul(scope, q2, g), z, adjoint_b=True)
        turn = turn - matmul(scope, matmul(scope, q2, z), g, adjoint_b=True)
        dq = scope.xp.concat([dq[..., :n], dq[..., n:] + turn], axis=-1)
    return dq, dr


def _pullback(
    scope: Scope,
    saved: Arrays,
    cotangents: Arrays,
    wanted: tuple[bool, ...],
    mode: str,
    positive: bool,
    rtol: float | None,
) -> Arrays:
    (q, r), (q_bar, r_bar) = saved, cotangents
    if q_bar is not None and _has_extra_columns(r):
        # Gbar = (Q2^H Q2bar - Q2bar^H Q2) Z, and U Gbar joins the cotangent of Q1.
        n = r.shape[-1]
        z, u = _rotation(scope, q, n)
        q2, q2_bar = q[..., n:], q_bar[..., n:]
        g_bar = matmul(scope, q2, matmul(scope, q2_bar, z), adjoint_a=True)
        g_bar = g_bar - matmul(scope, q2_bar, matmul(scope, q2, z), adjoint_a=True)
        q_bar = scope.xp.concat([q_bar[..., :n] + matmul(scope, u, g_bar), q2_bar], axis=-1)
    return scope.apply(QR_PULLBACK, (q, r, q_bar, r_bar), (rtol,))


_OPTIONS = {"mode": str, "positive": bool, "rtol": float | None}
QR_RULES = Rules(("q", "r"), _pushforward, _pullback)

QR = Op(
    name="qr",
    inputs=("x",),
    outputs=("q", "r"),
    options=_OPTIONS,
    shapes=_shapes,
    portable=_portable,
    plan="qr",
    plan_options=_plan,
    rules=QR_RULES,
)

# Mode "r". Its rules need the Q that belongs to this very R, which at deficient rank a second
# factorisation need not find, so under differentiation both are formed at once.
QR_R = Op(
    name="qr_r",
    inputs=("x",),
    outputs=("r",),
    options=_OPTIONS,
    shapes=_shapes,
    portable=_portable,
    plan="qr",
    plan_options=_plan,
    stand_in=lambda mode, positive, rtol: (QR, ("reduced", positive, rtol)),
)
