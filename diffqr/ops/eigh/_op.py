"""X = V diag(w) V^H, from one triangle of a Hermitian X."""

import functools

from diffqr.core.cpu import eigh as cpu
from diffqr.core.cuda.eigh import recipes as cuda
from diffqr.ops._iterative import made_safe, suits_lapack
from diffqr.ops._matrices import adjoint, diagonal, is_complex, is_empty, zeros
from diffqr.ops._op import Op, Rules
from diffqr.ops._permutations import in_order
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.eigh import _routines
from diffqr.ops.eigh._phases import fix_phases
from diffqr.ops.eigh._rules import EIGH_PULLBACK, FACTORS, pushforward


def _whole(scope: Scope, x: Array, upper: bool) -> Array:
    """The Hermitian matrix that one triangle stands for."""
    xp, places = scope.xp, in_order(scope, (x.shape[-1],), x)
    rows = places[:, None]
    whole = xp.where(rows <= places if upper else rows >= places, x, adjoint(xp, x))
    if not is_complex(xp, x):
        return whole
    return xp.where(rows == places, scope.library.cast(xp.real(x), x.dtype), whole)


def _solve(scope: Scope, x: Array, vectors: bool) -> Arrays:
    """The library's results for the lower triangle.

    For the values alone, LAPACK divides squares of entries. Where those are subnormal, even the
    largest values can be far off. Their squares then miss the norm, and the full solver takes over.
    """
    xp, results = scope.xp, _routines.eigh(scope, x, vectors)
    if vectors or not scope.is_eager(x):
        return results
    (w,) = results
    largest = xp.max(xp.abs(w), axis=-1, keepdims=True)
    below = xp.sum((xp.abs(xp.tril(x, k=-1)) / largest[..., None]) ** 2, axis=-1)
    norm = xp.sum(2 * below + (xp.real(diagonal(xp, x)) / largest) ** 2, axis=-1)
    miss = xp.abs(xp.sum((w / largest) ** 2, axis=-1) - norm)
    if xp.any(failed := miss > 32 * xp.finfo(w.dtype).eps * norm):
        w[failed] = _routines.eigh(scope, x[failed], True)[1]
    return (w,)


def _portable(vectors: bool, scope: Scope, x: Array, upper: bool, rtol: None = None) -> Arrays:
    xp = scope.xp
    if is_empty(x):
        w = zeros(scope, x.shape[:-1], xp.real(x))
        return (xp.zeros_like(x), w) if vectors else (w,)
    if suits_lapack(scope, x):
        # LAPACK reads one triangle, and scales by itself.
        *v, w = _solve(scope, adjoint(xp, x) if upper else x, vectors)
        return (fix_phases(scope, v[0])[0], w) if vectors else (w,)
    x, finite, scale = made_safe(xp, _whole(scope, x, upper))
    *v, w = _solve(scope, x, vectors)
    w = w * scale
    return (xp.where(finite, fix_phases(scope, v[0])[0], xp.nan), w) if vectors else (w,)


EIGH = Op(
    name="eigh",
    inputs=(Spec("x", "nn"),),
    outputs=FACTORS,
    options={"upper": bool, "rtol": float | None},
    portable=functools.partial(_portable, True),
    recipes={"cuda": cuda.EIGH, "cpu": cpu.EIGH},
    plan_options=lambda upper, **_: {"upper": upper},
    rules=Rules(
        ("v", "w"),
        lambda scope, saved, tangents, upper, rtol: pushforward(scope, saved, tangents[0], rtol),
        lambda scope, saved, cotangents, wanted, upper, rtol: scope.apply(
            EIGH_PULLBACK, (*saved, *cotangents), (rtol,)
        ),
    ),
)

EIGVALSH = Op(
    name="eigvalsh",
    inputs=EIGH.inputs,
    outputs=FACTORS[1:],
    options={"upper": bool},
    portable=functools.partial(_portable, False),
    recipes={"cuda": cuda.EIGVALSH, "cpu": cpu.EIGVALSH},
    stand_in=lambda upper: (EIGH, (upper, None)),
)
