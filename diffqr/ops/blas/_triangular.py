"""The triangular solve and its derivatives."""

from typing import Any

from diffqr.core.cpu import blas as cpu
from diffqr.core.cuda.blas import recipes as cuda
from diffqr.ops import _matrices
from diffqr.ops._op import Op, Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops._team import sliced_along
from diffqr.ops.blas import _routines
from diffqr.ops.blas._matmul import matmul


def solve_triangular(
    scope: Scope,
    t: Array,
    b: Array,
    *,
    upper: bool = True,
    left: bool = True,
    unit_diagonal: bool = False,
    adjoint: bool = False,
) -> Array:
    """``T^-1 b`` or ``b T^-1``, where T is the triangle of `t` or the adjoint of that."""
    return scope.apply(SOLVE_TRIANGULAR, (t, b), (upper, left, unit_diagonal, adjoint))[0]


def _portable(
    scope: Scope, t: Array, b: Array, upper: bool, left: bool, unit_diagonal: bool, adjoint: bool
) -> Arrays:
    xp = scope.xp
    if _matrices.is_empty(b):
        return (xp.zeros_like(b),)
    if adjoint:
        t, upper = _matrices.adjoint(xp, t), not upper
    solve = _routines.solve_triangular if left else _routines.solve_from_right
    return (solve(scope, t, b, upper, unit_diagonal),)


def _part_read(xp: Any, t: Array, upper: bool, unit_diagonal: bool) -> Array:
    offset = 1 if unit_diagonal else 0
    return xp.triu(t, k=offset) if upper else xp.tril(t, k=-offset)


def _pushforward(scope: Scope, saved: Arrays, tangents: Arrays, *options: bool) -> Arrays:
    # T X = B gives T dX = dB - dT X, and X T = B gives dX T = dB - X dT.
    (t, x), (dt, db), (upper, left, unit_diagonal, adjoint) = saved, tangents, options
    if dt is not None:
        dt = _part_read(scope.xp, dt, upper, unit_diagonal)
        if left:
            moved = matmul(scope, dt, x, adjoint_a=adjoint)
        else:
            moved = matmul(scope, x, dt, adjoint_b=adjoint)
        db = -moved if db is None else db - moved
    return scope.apply(SOLVE_TRIANGULAR, (t, db), options)


def _pullback(
    scope: Scope, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...], *options: bool
) -> Arrays:
    # Bbar solves the same system with T^H. Then Tbar = -Bbar X^H on the left, and -X^H Bbar on
    # the right; taking the adjoint of either swaps X and Bbar.
    (t, x), (x_bar,), (upper, left, unit_diagonal, adjoint) = saved, cotangents, options
    (b_bar,) = scope.apply(SOLVE_TRIANGULAR, (t, x_bar), (upper, left, unit_diagonal, not adjoint))
    if not wanted[0]:
        return None, b_bar
    factors = (x, b_bar) if left == adjoint else (b_bar, x)
    outer = matmul(scope, *factors, adjoint_a=not left, adjoint_b=left)
    return _part_read(scope.xp, -outer, upper, unit_diagonal), b_bar


def _sides(left: bool, **_: Any) -> str:
    return "nl" if left else "ln"


SOLVE_TRIANGULAR = Op(
    name="solve_triangular",
    inputs=(Spec("t", "nn"), Spec("b", _sides, vector="l")),
    outputs=(Spec("x", _sides),),
    options={"upper": bool, "left": bool, "unit_diagonal": bool, "adjoint": bool},
    portable=_portable,
    recipes={"cuda": cuda.SOLVE_TRIANGULAR, "cpu": cpu.SOLVE_TRIANGULAR},
    rules=Rules(("t", "x"), _pushforward, _pullback),
    linear=("b",),
    free=lambda **_: "l",
    split_forms=lambda **_: [sliced_along("l")],
)
