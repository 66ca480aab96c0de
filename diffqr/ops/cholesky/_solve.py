"""C C^H X = B for a lower triangular C, which is the adjoint of an upper factor."""

from diffqr.core.cpu import cholesky as cpu
from diffqr.core.cuda.cholesky import recipes as cuda
from diffqr.ops._matrices import total
from diffqr.ops._op import Op, Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops._team import sliced_along
from diffqr.ops.blas._matmul import matmul
from diffqr.ops.blas._triangular import solve_triangular


def _forward(scope: Scope, c: Array, b: Array, upper: bool) -> Array:
    return solve_triangular(scope, c, b, upper=upper, adjoint=upper)


def _back(scope: Scope, c: Array, b: Array, upper: bool) -> Array:
    return solve_triangular(scope, c, b, upper=upper, adjoint=not upper)


def _portable(scope: Scope, c: Array, b: Array, upper: bool) -> Arrays:
    return (_back(scope, c, _forward(scope, c, b, upper), upper),)


def _pushforward(scope: Scope, saved: Arrays, tangents: Arrays, upper: bool) -> Arrays:
    # C Y = B and C^H X = Y give C dY = dB - dC Y and C^H dX = dY - dC^H X.
    (c, b), (dc, db) = saved, tangents
    if dc is None:
        return scope.apply(CHOLESKY_SOLVE, (c, db), (upper,))
    dc = scope.xp.triu(dc) if upper else scope.xp.tril(dc)
    y = _forward(scope, c, b, upper)
    dy = _forward(scope, c, total(db, -matmul(scope, dc, y, adjoint_a=upper)), upper)
    moved = matmul(scope, dc, _back(scope, c, y, upper), adjoint_a=not upper)
    return (_back(scope, c, dy - moved, upper),)


def _pull_back_both(scope: Scope, c: Array, b: Array, x_bar: Array, upper: bool) -> Arrays:
    # The transposes of those steps: C Ybar = Xbar, C^H Bbar = Ybar, and
    # Cbar = -tril(Bbar Y^H + X Ybar^H). Solving for X again costs less than keeping Y.
    xp = scope.xp
    y, y_bar = _forward(scope, c, b, upper), _forward(scope, c, x_bar, upper)
    x, b_bar = _back(scope, c, y, upper), _back(scope, c, y_bar, upper)
    left, right = xp.concat([-b_bar, -x], axis=-1), xp.concat([y, y_bar], axis=-1)
    if upper:
        return xp.triu(matmul(scope, right, left, adjoint_b=True)), b_bar
    return xp.tril(matmul(scope, left, right, adjoint_b=True)), b_bar


def _pullback(
    scope: Scope, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...], upper: bool
) -> Arrays:
    if wanted[0]:
        return scope.apply(CHOLESKY_SOLVE_PULLBACK, (*saved, *cotangents), (upper,))
    return None, *scope.apply(CHOLESKY_SOLVE, (saved[0], *cotangents), (upper,))


CHOLESKY_SOLVE = Op(
    name="cholesky_solve",
    inputs=(Spec("c", "nn"), Spec("b", "nl", vector="l")),
    outputs=(Spec("x", "nl"),),
    options={"upper": bool},
    portable=_portable,
    recipes={"cuda": cuda.SOLVE, "cpu": cpu.SOLVE},
    rules=Rules(("c", "b"), _pushforward, _pullback),
    linear=("b",),
    free=lambda **_: "l",
    split_forms=lambda **_: [sliced_along("l")],
)

CHOLESKY_SOLVE_PULLBACK = Op(
    name="cholesky_solve_pullback",
    inputs=(Spec("c", "nn"), Spec("b", "nl"), Spec("x_bar", "nl")),
    outputs=(Spec("c_bar", "nn"), Spec("b_bar", "nl")),
    options={"upper": bool},
    portable=_pull_back_both,
    recipes={"cuda": cuda.SOLVE_PULLBACK, "cpu": cpu.SOLVE_PULLBACK},
    linear=("x_bar",),
)
