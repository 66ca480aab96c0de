"""Y = V diag(f) V^H, as a function of X = V diag(w) V^H and of the values f = f(w).

By the theorem of Daleckii and Krein,

    dY = V [diag(df) + D o (V^H he(dX) V)] V^H,      D_ij = (f_i - f_j) / (w_i - w_j) for i != j,

where df is the whole tangent of f(w), that of its parameters included. The tangent of V does not
appear, and so nothing is lost where it does not exist. The op cannot hold the function itself,
which may close over traced arrays. It takes its values, and its slopes f'(w) for the limit of D.
"""

from typing import Any

from diffqr.ops._matrices import diagonal, hermitian_part, is_empty, total
from diffqr.ops._op import Op, Rules
from diffqr.ops._permutations import in_order
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.blas._matmul import matmul
from diffqr.ops.eigh._rules import gaps, in_basis, sums


def _are_close(xp: Any, w: Array, f: Array, slopes: Array, eps: float, mirrored: bool) -> Array:
    """The pairs for which the mean of the slopes is nearer to D than the rounded quotient is.

    No fixed distance would do, since f may turn on any scale.
    """
    apart = sums if mirrored else gaps
    gap, steepness = xp.abs(apart(w)), sums(xp.abs(slopes)) / 2
    largest = xp.max(xp.abs(w), axis=-1)[..., None, None]
    # Rounding explains all that the mean misses. Far apart, the two may agree by chance, as for an
    # even f at opposite values. The quotient then stays, since their derivatives need not agree.
    miss = xp.abs(apart(f) - apart(w) * (sums(slopes) / 2))
    explained = miss <= 2 * eps * sums(xp.abs(f) + xp.abs(w * slopes))
    explained = explained & ((gap <= eps**0.25 * largest) | (miss > 64 * eps * gap * steepness))
    # An f that cancels, such as log(1 + w), is noisier than its size tells. A small miss is taken
    # for that noise, where a larger one is a step of f. The terms that cancel may be of order 1.
    error, turn, noise = 8 * eps * largest, xp.abs(gaps(slopes)), eps ** (2 / 3)
    is_faint = miss <= noise * xp.max(xp.abs(f), axis=-1)[..., None, None]
    is_small = is_faint | (miss <= noise * (1 + steepness * (1 + largest)))
    straight = (is_small | (gap <= error)) & (turn < eps ** (1 / 3) * steepness)
    # Where the slope is near zero, noise shows as a quotient far outside the two slopes.
    stray = (is_faint | (is_small & (gap <= error))) & (miss > 2 * gap * turn)
    # An odd f has equal slopes across its pole too. So across zero, the gap or the miss must be
    # within the error of the values themselves.
    no_pole = (gap <= error) | (miss <= error * steepness)
    if not mirrored:
        no_pole = no_pole | ((w[..., None, :] > 0) == (w[..., None] > 0))
    noisy = (straight | stray) & no_pole & (gap <= eps**0.5 * largest)
    return (gap == 0) | ((explained | noisy) & xp.isfinite(steepness))


def differences(
    scope: Scope, w: Array, f: Array, slopes: Array, eps: float, mirrored: bool = False
) -> Array:
    """D, with a zero diagonal. If `mirrored`, all of that between w and -w, for an odd f."""
    xp, constant, apart = scope.xp, scope.library.stop_gradient, sums if mirrored else gaps
    close = _are_close(xp, constant(w), constant(f), constant(slopes), eps, mirrored)
    limits = sums(slopes) / 2
    if not mirrored:
        places = in_order(scope, (w.shape[-1],), w)
        limits = xp.where(places[:, None] == places, 0.0, limits)
    return xp.where(close, limits, apart(f) / xp.where(close, 1.0, apart(w)))


def _portable(scope: Scope, x: Array, v: Array, w: Array, f: Array, *_: Any) -> Arrays:
    return (matmul(scope, v * f[..., None, :], v, adjoint_b=True),)


def _pushforward(scope: Scope, saved: Arrays, tangents: Arrays, eps: float) -> Arrays:
    (v, w, f, slopes), (dx, _, _, df, _), turned = saved, tangents, None
    if dx is not None:
        c = in_basis(scope, v, hermitian_part(scope.xp, dx))
        turned = c if is_empty(c) else matmul(scope, v, differences(scope, w, f, slopes, eps) * c)
    left = total(turned, None if df is None else v * df[..., None, :])
    return (matmul(scope, left, v, adjoint_b=True),)


def _pullback(
    scope: Scope, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...], eps: float
) -> Arrays:
    xp, (v, w, f, slopes), x_bar = scope.xp, saved, None
    g = in_basis(scope, v, cotangents[0])
    if wanted[0]:
        inner = g if is_empty(g) else xp.conj(differences(scope, w, f, slopes, eps)) * g
        x_bar = hermitian_part(xp, matmul(scope, matmul(scope, v, inner), v, adjoint_b=True))
    return x_bar, None, None, diagonal(xp, g), None


HERMITIAN_FUNCTION = Op(
    name="hermitian_function",
    inputs=(
        Spec("x", "nn"),
        Spec("v", "nn", implied=True),
        Spec("w", "n", "real", implied=True),
        Spec("f", "n"),
        Spec("slopes", "n", implied=True),
    ),
    outputs=(Spec("y", "nn"),),
    options={"eps": float},  # of the precision in which f was found
    portable=_portable,
    rules=Rules(("v", "w", "f", "slopes"), _pushforward, _pullback),
)
