"""The pushforward and pullback of X = C C^H, from C alone.

he(X) = (X + X^H) / 2, and low(X) is the strict lower triangle of X plus half its diagonal. An upper
factor is the transpose of the lower factor of X^T.
"""

from typing import Any

from diffqr.core.cpu import cholesky as cpu
from diffqr.core.cuda.cholesky import recipes as cuda
from diffqr.ops._matrices import hermitian_part
from diffqr.ops._op import Op
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.blas._matmul import matmul
from diffqr.ops.blas._triangular import solve_triangular


def _low(xp: Any, x: Array) -> Array:
    return (xp.tril(x) + xp.tril(x, k=-1)) / 2


def _two_sided(scope: Scope, c: Array, x: Array, *, adjoint: bool) -> Array:
    """``he(C^-1 X C^-H)``, or that with C^H in the place of C."""
    x = solve_triangular(scope, c, x, upper=False, adjoint=adjoint)
    x = solve_triangular(scope, c, x, upper=False, left=False, adjoint=not adjoint)
    return hermitian_part(scope.xp, x)


def pushforward(scope: Scope, c: Array, dx: Array, upper: bool) -> Array:
    """The tangent of C, along he(dX)."""
    # C^-1 dX C^-H = W + W^H for W = C^-1 dC, which is lower triangular with a real diagonal.
    xp = scope.xp
    if upper:
        c, dx = xp.matrix_transpose(c), xp.matrix_transpose(dx)
        return xp.matrix_transpose(pushforward(scope, c, dx, False))
    return matmul(scope, c, _low(xp, _two_sided(scope, c, dx, adjoint=False)))


def _pullback(scope: Scope, c: Array, c_bar: Array, upper: bool) -> Arrays:
    # The transposes of those steps give Xbar = he(C^-H low(C^H Cbar) C^-1).
    xp = scope.xp
    if upper:
        c, c_bar = xp.matrix_transpose(c), xp.matrix_transpose(c_bar)
        return (xp.matrix_transpose(_pullback(scope, c, c_bar, False)[0]),)
    inner = _low(xp, matmul(scope, c, xp.tril(c_bar), adjoint_a=True))
    return (_two_sided(scope, c, inner, adjoint=True),)


CHOLESKY_PULLBACK = Op(
    name="cholesky_pullback",
    inputs=(Spec("c", "nn"), Spec("c_bar", "nn")),
    outputs=(Spec("x_bar", "nn"),),
    options={"upper": bool},
    portable=_pullback,
    recipes={"cuda": cuda.PULLBACK, "cpu": cpu.PULLBACK},
    linear=("c_bar",),
)
