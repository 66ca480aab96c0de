"""Systems of full rank, and the determinant. Q is applied as reflectors, and never formed."""

from typing import Any

from diffqr.core.cuda.qr import recipes as cuda
from diffqr.ops._matrices import diagonal, identity, is_empty, pad_rows, total
from diffqr.ops._op import Op, Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.blas._matmul import matmul
from diffqr.ops.blas._triangular import solve_triangular
from diffqr.ops.qr._reflectors import APPLY_Q, GEQRF
from diffqr.ops.qr._tree import cut_leaves, join_leaves, leaf_count

_FEW = 8  # right-hand sides that are always factored along with the matrix


def reduce_rows(scope: Scope, a: Array, b: Array) -> Arrays:
    """R and the first n rows of ``Q^H b``, for an `a` that is neither wide nor empty.

    A tall `a` is reduced as a tree, so that rounding grows with the logarithm of its height.
    """
    xp, n, count = scope.xp, a.shape[-1], leaf_count(a)
    if count == 1 and b.shape[-1] <= max(n, _FEW):
        # A library's reflectors for the columns of b could carry a NaN from one to the others.
        finite = xp.all(xp.isfinite(b), axis=-2, keepdims=True) if b.shape[-1] > 1 else None
        b = b if finite is None else xp.where(finite, b, 0.0)
        h = scope.apply(GEQRF, (xp.concat([a, b], axis=-1),))[0]
        c = h[..., :n, n:]
        return xp.triu(h[..., :n, :n]), c if finite is None else xp.where(finite, c, xp.nan)
    if count == 1:
        h, tau = scope.apply(GEQRF, (a,))
        (c,) = scope.apply(APPLY_Q, (h, tau, b), (True, True))
        return xp.triu(h[..., :n, :]), c[..., :n, :]
    tops = reduce_rows(scope, cut_leaves(scope, a, count), cut_leaves(scope, b, count))
    return reduce_rows(scope, *[join_leaves(scope, x) for x in tops])


def solve_full_rank(scope: Scope, a: Array, b: Array, adjoint: bool) -> Array:
    """The least-squares x of ``a x = b``, or the shortest of ``a^H x = b``; `a` is not wide."""
    if not adjoint:
        return solve_triangular(scope, *reduce_rows(scope, a, b))
    m, n = a.shape[-2:]
    h, tau = scope.apply(GEQRF, (a,))
    y = pad_rows(scope, solve_triangular(scope, h[..., :n, :], b, adjoint=True), m)
    return scope.apply(APPLY_Q, (h, tau, y), (True, False))[0]


def _solve(scope: Scope, a: Array, b: Array, adjoint: bool) -> Arrays:
    return (scope.xp.zeros_like(b) if is_empty(b) else solve_full_rank(scope, a, b, adjoint),)


def _solve_pushforward(scope: Scope, saved: Arrays, tangents: Arrays, adjoint: bool) -> Arrays:
    # A X = B gives A dX = dB - dA X.
    (a, x), (da, db) = saved, tangents
    moved = None if da is None else -matmul(scope, da, x, adjoint_a=adjoint)
    return scope.apply(SOLVE, (a, total(db, moved)), (adjoint,))


def _solve_pullback(
    scope: Scope, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...], adjoint: bool
) -> Arrays:
    # A^H Bbar = Xbar, and Abar = -Bbar X^H.
    a, x = saved
    (b_bar,) = scope.apply(SOLVE, (a, *cotangents), (not adjoint,))
    factors = (x, b_bar) if adjoint else (b_bar, x)
    return -matmul(scope, *factors, adjoint_b=True) if wanted[0] else None, b_bar


SOLVE = Op(
    name="solve",
    inputs=(Spec("a", "nn"), Spec("b", "nl", vector="l")),
    outputs=(Spec("x", "nl"),),
    options={"adjoint": bool},
    portable=_solve,
    recipes={"cuda": cuda.SOLVE},
    rules=Rules(("a", "x"), _solve_pushforward, _solve_pullback),
    linear=("b",),
    free=lambda **_: "l",
)


def _slogdet(scope: Scope, x: Array, h: Array, tau: Array) -> Arrays:
    # A reflector's determinant is -tau / conj(tau), and 1 if it is absent.
    xp = scope.xp
    pivots = xp.real(xp.linalg.diagonal(h))
    turns = xp.where(tau == 0, 1.0, -tau / xp.conj(tau))
    sign = xp.prod(turns * xp.sign(pivots), axis=-1, keepdims=True)
    logarithm = xp.sum(xp.log(xp.abs(pivots)), axis=-1, keepdims=True)
    sign = xp.where(xp.isnan(logarithm), xp.nan, xp.where(sign == 0, 0.0, sign / xp.abs(sign)))
    return sign, xp.astype(logarithm, x.dtype)


def _parts(xp: Any, z: Array) -> Arrays:
    """``Re z`` and ``i Im z``, in the dtype of `z`."""
    return (z + xp.conj(z)) / 2, (z - xp.conj(z)) / 2


def _slogdet_pushforward(scope: Scope, saved: Arrays, tangents: Arrays) -> Arrays:
    # d log det X = trace(X^-1 dX). Its imaginary part turns the sign.
    xp, (x, sign) = scope.xp, saved
    (quotient,) = scope.apply(SOLVE, (x, tangents[0]), (False,))
    real, imaginary = _parts(xp, xp.sum(diagonal(xp, quotient), axis=-1, keepdims=True))
    return imaginary * sign, real


def _slogdet_pullback(scope: Scope, saved: Arrays, cotangents: Arrays, wanted: Any) -> Arrays:
    xp, (x, sign), (sign_bar, logarithm_bar) = scope.xp, saved, cotangents
    weight = total(
        None if logarithm_bar is None else _parts(xp, logarithm_bar)[0],
        None if sign_bar is None else _parts(xp, sign_bar * xp.conj(sign))[1],
    )
    scaled = weight[..., None] * identity(scope, x.shape[-1], x.shape[-1], x)
    return *scope.apply(SOLVE, (x, scaled), (True,)), None, None


# Its h and tau are the constant `geqrf` of x, which thus runs on the caller's route.
SLOGDET = Op(
    name="slogdet",
    inputs=(Spec("x", "nn"), Spec("h", "nn"), Spec("tau", "n")),
    outputs=(Spec("sign", "u"), Spec("logabsdet", "u")),
    sizes=lambda n: {"u": 1},
    portable=_slogdet,
    rules=Rules(("x", "sign"), _slogdet_pushforward, _slogdet_pullback),
)
