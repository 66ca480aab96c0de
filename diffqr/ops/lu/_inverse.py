"""The inverse. A X = I gives dX = -X dA X, and so Abar = -X^H Xbar X^H."""

from typing import Any

from diffqr.core.cpu import lu as cpu
from diffqr.core.cuda.lu import recipes as cuda
from diffqr.ops._matrices import identity
from diffqr.ops._op import Op, Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.blas._matmul import matmul
from diffqr.ops.lu import _guard
from diffqr.ops.lu._routines import widened


def identities(scope: Scope, like: Array) -> Array:
    """One for each of the square matrices of `like`."""
    n = like.shape[-1]
    return scope.library.broadcast(identity(scope, n, n, like), tuple(like.shape))


def invert(scope: Scope, a: Array, factors: Arrays) -> Array:
    """The inverse of `a`, given its guarded factors."""
    lu, orders = factors
    return _guard.solve(scope, a, lu, orders, identities(scope, a), False)


def change_of_inverse(scope: Scope, inverse: Array, change: Array, adjoint: bool = False) -> Array:
    """``-X change X``, where X is the `inverse` or its adjoint."""
    half = matmul(scope, inverse, change, adjoint_a=adjoint)
    return -matmul(scope, half, inverse, adjoint_b=adjoint)


def _pushforward(scope: Scope, saved: Arrays, tangents: Arrays) -> Arrays:
    return (change_of_inverse(scope, *saved, *tangents),)


def _pullback(scope: Scope, saved: Arrays, cotangents: Arrays, wanted: Any) -> Arrays:
    return scope.apply(INV_PULLBACK, (*saved, *cotangents))


INV = Op(
    name="inv",
    inputs=(Spec("x", "nn"),),
    outputs=(Spec("inverse", "nn"),),
    portable=widened(lambda scope, x: (invert(scope, x, _guard.factor(scope, x)),)),
    recipes={"cpu": cpu.INV, "cuda": cuda.INV},
    rules=Rules(("inverse",), _pushforward, _pullback),
)
INV_PULLBACK = Op(
    name="inv_pullback",
    inputs=(*INV.outputs, Spec("inverse_bar", "nn")),
    outputs=(Spec("x_bar", "nn"),),
    portable=lambda scope, x, x_bar: (change_of_inverse(scope, x, x_bar, True),),
    recipes={"cuda": cuda.INV_PULLBACK, "cpu": cpu.INV_PULLBACK},
    linear=("inverse_bar",),
)
