"""X = C C^H for a lower triangular C, or X = C^H C for an upper one."""

from typing import Any

from diffqr.core.cpu import cholesky as cpu
from diffqr.core.cuda.cholesky import recipes as cuda
from diffqr.ops._conjugate import declare_conjugated
from diffqr.ops._matrices import column_scales, is_empty
from diffqr.ops._op import Op, Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.cholesky import _routines
from diffqr.ops.cholesky._rules import CHOLESKY_PULLBACK, pushforward


def _diagonal(xp: Any, x: Array) -> Array:
    """Its real part, as rows."""
    return xp.real(xp.linalg.diagonal(x))[..., None, :]


def _succeeded(xp: Any, c: Array) -> Array:
    """For each matrix. A NaN or an inf in a row reaches that row's pivot."""
    pivots = _diagonal(xp, c)
    return xp.all((pivots > 0) & xp.isfinite(pivots), axis=-1, keepdims=True)


def _lower_factor(scope: Scope, x: Array) -> Array:
    xp, sizes = scope.xp, _diagonal(scope.xp, x)
    if scope.library.uses_lapack(x):  # the diagonals show whether three passes can be spared
        least = float(xp.finfo(x.dtype).smallest_normal) ** 0.5
        if xp.all((sizes > least) & (sizes < 1 / least)):
            c = _routines.cholesky(scope, x)
            if xp.all(_succeeded(xp, c)):
                return c
    # Scaling a row and its column scales that row of C alone, and is exact for powers of two.
    columns = column_scales(xp, xp.sqrt(xp.abs(sizes)))
    rows = xp.matrix_transpose(columns)
    c = _routines.cholesky(scope, x * (1 / rows) * (1 / columns))
    return c * xp.where(_succeeded(xp, c), rows, xp.nan)


def _portable(scope: Scope, x: Array, upper: bool) -> Arrays:
    transpose = scope.xp.matrix_transpose
    if is_empty(x):
        return (scope.xp.zeros_like(x),)
    return (transpose(_lower_factor(scope, transpose(x))) if upper else _lower_factor(scope, x),)


CHOLESKY = Op(
    name="cholesky",
    inputs=(Spec("x", "nn"),),
    outputs=(Spec("c", "nn"),),
    options={"upper": bool},
    portable=_portable,
    recipes={"cuda": cuda.CHOLESKY, "cpu": cpu.CHOLESKY},
    rules=Rules(
        ("c",),
        lambda scope, saved, tangents, upper: (pushforward(scope, saved[0], tangents[0], upper),),
        lambda scope, saved, cotangents, wanted, upper: scope.apply(
            CHOLESKY_PULLBACK, (*saved, *cotangents), (upper,)
        ),
    ),
    column_major=True,
)
declare_conjugated(CHOLESKY)
