"""Least squares at any rank, with static shapes.

With D the norms of the columns, a pivoted QR gives A D^-1 P = Q [R11 R12; 0 R22], where R22 holds
the pivots that count as zero. Without it, the least-squares solutions are those of

    W P^T x = y,        W = [I K] P^T D P,        K = R11^-1 R12,        y = R11^-1 (Q^H b)[:rank].

The shortest is P Z U^-H y, from W^H = Z U. At full rank W is diagonal, so that step is exact, and
the result is as accurate as a plain substitution however the columns are scaled. Entries of K at
the level of rounding are dropped: D could magnify them into a dependence that A does not have.
"""

from typing import Any

from diffqr.core.cuda.qr import recipes as cuda
from diffqr.ops._matrices import (
    adjoint,
    column_scales,
    identity,
    is_empty,
    pad_columns,
    take_columns,
    total,
    zeros,
)
from diffqr.ops._op import Op, Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.blas._matmul import matmul
from diffqr.ops.blas._triangular import solve_triangular
from diffqr.ops.qr._op import QR
from diffqr.ops.qr._pivoted import QR_PIVOTED
from diffqr.ops.qr._rules import EPS, EXACT_ZEROS, threshold
from diffqr.ops.qr._solve import reduce_rows, solve_full_rank

# The rank is decided here, and not again by QR's derivative.
_UNMASKED = "reduced", False, *EXACT_ZEROS


def _limits(rtol: float | None, k: int, eps: float) -> tuple[float, float]:
    """The relative size of a dead pivot, and the size of an entry of K that is dropped."""
    rtol = threshold(rtol, k, eps)
    return rtol, min(rtol, threshold(None, k, eps))


def _plan(
    dtype: str, m: int, n: int, rtol: float | None, full_rank: bool, **_: Any
) -> dict[str, Any]:
    rtol, noise = _limits(rtol, min(m, n), EPS[dtype])
    return {"rtol": rtol, "noise": noise, "full_rank": full_rank}


def _shortest(scope: Scope, a: Array, b: Array, rank: Array, rtol: float | None) -> Arrays:
    """The solution and the rank. No `b` is the identity, and no `rank` is found from `rtol`."""
    xp, library, n, k = scope.xp, scope.library, a.shape[-1], min(a.shape[-2:])
    constant = library.stop_gradient(a)
    scales = column_scales(xp, constant)
    norms = xp.linalg.vector_norm(constant * (1 / scales), axis=-2, keepdims=True)
    norms = xp.where(norms == 0, 1.0, norms)
    q, r, order = scope.apply(QR_PIVOTED, (a * (1 / scales) / norms,), _UNMASKED)
    rtol, noise = _limits(rtol, k, float(xp.finfo(norms.dtype).eps))
    if rank is None:
        pivots = xp.abs(xp.linalg.diagonal(r))
        alive = xp.astype(~(pivots <= rtol * pivots[..., :1]), order.dtype)
        rank = xp.sum(alive, axis=-1, dtype=order.dtype)
    columns = xp.arange(n, device=library.device(a)) < rank[..., None, None]
    rows, unit = xp.matrix_transpose(columns[..., :k]), identity(scope, k, k, a)

    c = adjoint(xp, q) if b is None else matmul(scope, q, b, adjoint_a=True)
    given = xp.where(rows, xp.concat([r, c], axis=-1), 0.0)
    solved = solve_triangular(scope, xp.where(columns[..., :k], r[..., :k], unit), given)
    w, y = solved[..., :n], solved[..., n:]
    constant = library.stop_gradient(w)
    w = w - xp.where(xp.abs(constant) <= noise, constant, 0.0)
    w = xp.where(columns, pad_columns(scope, unit, n), w) * take_columns(xp, norms * scales, order)
    z, u = scope.apply(QR, (adjoint(xp, w),), _UNMASKED)
    y = solve_triangular(scope, xp.where(columns[..., :k], u, unit), y, adjoint=True)
    x = xp.matrix_transpose(matmul(scope, z, y))
    return xp.matrix_transpose(take_columns(xp, x, xp.argsort(order, axis=-1))), rank


def _portable(scope: Scope, a: Array, b: Array, rtol: float | None, full_rank: bool) -> Arrays:
    xp, (m, n) = scope.xp, a.shape[-2:]
    dtype, device = scope.library.index_dtype(a), scope.library.device(a)
    rank = xp.full(a.shape[:-2], min(m, n), dtype=dtype, device=device)
    if is_empty(a):
        x = zeros(scope, (*a.shape[:-2], n, b.shape[-1]), a)
    elif full_rank:
        x = solve_full_rank(scope, adjoint(xp, a) if m < n else a, b, m < n)
    elif m <= n:
        x, rank = _shortest(scope, a, b, None, rtol)
    else:
        r, c = reduce_rows(scope, a, b)
        x, rank = _shortest(scope, r, c, None, rtol)
        # At full rank a plain substitution is free of the second factorisation's rounding.
        shrink = 1 / column_scales(xp, scope.library.stop_gradient(r))
        plain = solve_triangular(scope, r * shrink, c) * xp.matrix_transpose(shrink)
        x = xp.where(rank[..., None, None] == n, plain, x)
    residuals = xp.sum(xp.abs(b - matmul(scope, a, x)) ** 2, axis=-2)
    return x, residuals, rank


class _Derivative:
    """What the rules share. With G the pseudo-inverse and E = B - A X, at constant rank

        dX = G (dB - dA X + G^H dA^H E) + (I - G A) dA^H G^H X.

    Two factors G in a row could leave the range of floats, so one of them is `unit_inverse`, G
    times a power of two near the size of A, and its neighbour is multiplied by `shrink`.
    """

    def __init__(self, scope: Scope, saved: Arrays, rtol: float | None, full_rank: bool) -> None:
        xp, (a, b, x, rank) = scope.xp, saved
        m, n = a.shape[-2:]
        if full_rank:
            q, r = scope.apply(QR, (adjoint(xp, a) if m < n else a,), _UNMASKED)
            inverse = solve_triangular(scope, r, adjoint(xp, q))
            self.inverse = adjoint(xp, inverse) if m < n else inverse
        else:
            self.inverse = _shortest(scope, a, None, rank, rtol)[0]
        size = xp.max(column_scales(xp, scope.library.stop_gradient(a)), axis=-1, keepdims=True)
        self.unit_inverse, self.shrink = self.inverse * size, 1 / size
        # Where E or I - G A vanishes, G would magnify its rounding errors.
        self.misses = xp.where(rank[..., None, None] == m, 0.0, b - matmul(scope, a, x))
        self.has_null_space = None if full_rank and m >= n else rank[..., None, None] < n


def _pushforward(scope: Scope, saved: Arrays, tangents: Arrays, *options: Any) -> Arrays:
    xp, (a, b, x, _), (da, db) = scope.xp, saved, tangents
    change = total(db, None if da is None else -matmul(scope, da, x))
    if is_empty(a):
        misses, dx = b, xp.zeros_like(x)
    else:
        d = _Derivative(scope, saved, *options)
        misses, source, free = d.misses, change, None
        if da is not None:
            da = da * d.shrink
            tilt = matmul(scope, da, misses, adjoint_a=True)
            source = source + matmul(scope, d.unit_inverse, tilt, adjoint_a=True)
            if d.has_null_space is not None:
                free = matmul(scope, d.unit_inverse, x, adjoint_a=True)
                free = xp.where(d.has_null_space, matmul(scope, da, free, adjoint_a=True), 0.0)
                source = source - matmul(scope, a, free)
        dx = total(matmul(scope, d.inverse, source), free)
    # A^H E = 0, so the move of X leaves |E|^2 as it is.
    return dx, 2 * xp.real(xp.sum(xp.conj(misses) * change, axis=-2)), None


def _pullback(
    scope: Scope, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...], *options: Any
) -> Arrays:
    # With F = G^H Xbar, the transpose of the above is Bbar = F + 2 E residualsbar and
    #     Abar = -Bbar X^H + E (G F)^H + G^H X (Xbar - A^H F)^H
    xp, (a, b, x, _), (x_bar, residuals_bar, _) = scope.xp, saved, cotangents
    a_bar = None
    if x_bar is None or is_empty(a):
        misses, f = b - matmul(scope, a, x), xp.zeros_like(b)
    else:
        d = _Derivative(scope, saved, *options)
        misses, f = d.misses, matmul(scope, d.inverse, x_bar, adjoint_a=True)
        if wanted[0]:
            tilt = matmul(scope, d.unit_inverse, f)
            a_bar = matmul(scope, misses * d.shrink, tilt, adjoint_b=True)
        if wanted[0] and d.has_null_space is not None:
            free = xp.where(d.has_null_space, x_bar - matmul(scope, a, f, adjoint_a=True), 0.0)
            weights = matmul(scope, d.unit_inverse, x, adjoint_a=True)
            a_bar = a_bar + matmul(scope, weights, free * d.shrink, adjoint_b=True)
    if residuals_bar is not None:
        f = f + misses * (2 * residuals_bar)[..., None, :]
    return total(a_bar, -matmul(scope, f, x, adjoint_b=True)) if wanted[0] else None, f


LSTSQ = Op(
    name="least_squares",
    inputs=(Spec("a", "mn"), Spec("b", "ml", vector="l")),
    outputs=(Spec("x", "nl"), Spec("residuals", "l", "real"), Spec("rank", "", "index")),
    options={"rtol": float | None, "full_rank": bool},
    portable=_portable,
    recipes={"cuda": cuda.LSTSQ},
    plan_options=_plan,
    rules=Rules(("a", "b", "x", "rank"), _pushforward, _pullback),
    free=lambda **_: "l",
)
