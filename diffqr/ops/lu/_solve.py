"""Square systems. Their derivatives, of every order, use the factors of the first solve."""

from typing import Any

from diffqr.core.cpu import lu as cpu
from diffqr.core.cuda.lu import recipes as cuda
from diffqr.ops._matrices import total
from diffqr.ops._op import Op, Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.blas._matmul import matmul
from diffqr.ops.lu import _guard
from diffqr.ops.lu._factor import ORDERS, two_orders
from diffqr.ops.lu._routines import widened

# The factors are constants, and only a quick way to apply the inverse of `a`.
_SYSTEM = Spec("a", "nn"), Spec("lu", "nn", constant=True), ORDERS
_B, _X = Spec("b", "nl", vector="l"), Spec("x", "nl")
_SAVED = "a", "lu", "orders", "x"


@widened
def _solve_factors(scope: Scope, a: Array, b: Array) -> Arrays:
    lu, orders = _guard.factor(scope, a)
    return lu, orders, _guard.solve(scope, a, lu, orders, b, False)


def _solve_again(scope: Scope, *arguments: Any) -> Arrays:
    return (_guard.solve(scope, *arguments),)


def _again(scope: Scope, saved: Arrays, b: Array, adjoint: bool) -> Array:
    return scope.apply(SOLVE_AGAIN, (*saved[:3], b), (adjoint,))[0]


def _push(scope: Scope, saved: Arrays, da: Array, db: Array, adjoint: bool) -> Array:
    # A X = B gives A dX = dB - dA X.
    moved = None if da is None else -matmul(scope, da, saved[3], adjoint_a=adjoint)
    return _again(scope, saved, total(db, moved), adjoint)


def _pull(scope: Scope, saved: Arrays, x_bar: Array, wants_a: bool, adjoint: bool) -> Arrays:
    # A^H Bbar = Xbar, and Abar = -Bbar X^H. For the adjoint system, X and Bbar change places.
    b_bar = _again(scope, saved, x_bar, not adjoint)
    factors = (saved[3], b_bar) if adjoint else (b_bar, saved[3])
    return -matmul(scope, *factors, adjoint_b=True) if wants_a else None, b_bar


def _pushforward(scope: Scope, saved: Arrays, tangents: Arrays) -> Arrays:
    return None, None, _push(scope, saved, tangents[0], tangents[1], False)


def _pullback(scope: Scope, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...]) -> Arrays:
    if wanted[0]:
        return scope.apply(SOLVE_PULLBACK, (*saved, cotangents[2]))
    return _pull(scope, saved, cotangents[2], False, False)


def _again_pushforward(scope: Scope, saved: Arrays, tangents: Arrays, adjoint: bool) -> Arrays:
    return (_push(scope, saved, tangents[0], tangents[3], adjoint),)


def _again_pullback(
    scope: Scope, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...], adjoint: bool
) -> Arrays:
    a_bar, b_bar = _pull(scope, saved, cotangents[0], wanted[0], adjoint)
    return a_bar, None, None, b_bar


def _second_pushforward(scope: Scope, saved: Arrays, tangents: Arrays) -> Arrays:
    (*system, x, b_bar), (da, _, _, dx, dx_bar) = saved, tangents
    db_bar = scope.xp.zeros_like(b_bar)
    if da is not None or dx_bar is not None:
        db_bar = _push(scope, (*system, b_bar), da, dx_bar, True)
    by_x = None if dx is None else matmul(scope, b_bar, dx, adjoint_b=True)
    return -total(matmul(scope, db_bar, x, adjoint_b=True), by_x), db_bar


def _second_pullback(
    scope: Scope, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...]
) -> Arrays:
    (*system, x, b_bar), (for_a, for_b) = saved, cotangents
    for_x = scope.xp.zeros_like(x)
    if for_a is not None:
        for_x = -matmul(scope, for_a, b_bar, adjoint_a=True)
        for_b = total(for_b, -matmul(scope, for_a, x))
    a_bar, for_x_bar = _pull(scope, (*system, b_bar), for_b, wanted[0], True)
    return a_bar, None, None, for_x, for_x_bar


SOLVE_FACTORS = Op(
    name="solve_factors",
    inputs=(_SYSTEM[0], _B),
    outputs=(*_SYSTEM[1:], _X),
    sizes=two_orders,
    portable=_solve_factors,
    recipes={"cpu": cpu.SOLVE_FACTORS, "cuda": cuda.SOLVE_FACTORS},
    rules=Rules(_SAVED, _pushforward, _pullback),
    free=lambda **_: "l",
)
SOLVE = Op(
    name="square_solve",
    inputs=SOLVE_FACTORS.inputs,
    outputs=(_X,),
    portable=lambda scope, a, b: _solve_factors(scope, a, b)[2:],
    recipes={"cpu": cpu.SOLVE, "cuda": cuda.SOLVE},
    stand_in=lambda: (SOLVE_FACTORS, ()),
    linear=("b",),
    free=lambda **_: "l",
)
SOLVE_AGAIN = Op(
    name="solve_again",
    inputs=(*_SYSTEM, _B),
    outputs=(_X,),
    options={"adjoint": bool},
    portable=_solve_again,
    recipes={"cpu": cpu.SOLVE_AGAIN, "cuda": cuda.SOLVE_AGAIN},
    rules=Rules(_SAVED, _again_pushforward, _again_pullback),
    linear=("b",),
    free=lambda **_: "l",
)
SOLVE_PULLBACK = Op(
    name="solve_pullback",
    inputs=(*_SYSTEM, _X, Spec("x_bar", "nl")),
    outputs=(Spec("a_bar", "nn"), Spec("b_bar", "nl")),
    portable=lambda scope, *inputs: _pull(scope, inputs[:4], inputs[4], True, False),
    recipes={"cpu": cpu.SOLVE_PULLBACK, "cuda": cuda.SOLVE_PULLBACK},
    rules=Rules((*_SAVED, "b_bar"), _second_pushforward, _second_pullback),
    linear=("x_bar",),
)
