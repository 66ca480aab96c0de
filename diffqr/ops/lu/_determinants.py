"""Determinants and their logarithms.

Under differentiation each also gives its *slope* S, with d det A or d log det A = sum(S * dA): the
cofactors, or A^-T. So the gradient is one multiplication. The derivative H of a slope is symmetric,
and its pullback is conj(H(conj(Sbar))).

The cofactors det(A) A^-T are accurate however small a pivot is, as long as both come from the same
factors and A^-1 is finite. Otherwise complete pivoting gives A[p][:, q] = L D T, with L and T unit
triangles of small entries, and adj(L D T) = T^-1 adj(D) L^-1 holds no division. The derivative of
that, along F = L^-1 dA[p][:, q] T^-1, is T^-1 G L^-1 at any rank, with

    G_ij = -F_ij W_ij,        G_ii = sum of F_kk W_ik over k != i,

where W_ij is the product of all the pivots but the i-th and the j-th.
"""

from collections.abc import Callable
from typing import Any

from diffqr.core.cpu import lu as cpu
from diffqr.core.cuda.lu import recipes as cuda
from diffqr.ops._matrices import (
    all_finite,
    column_scales,
    diagonal,
    identity,
    is_complex,
    is_empty,
    nan_unless_finite,
    total,
)
from diffqr.ops._op import Op, Rules
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Spec
from diffqr.ops.blas._triangular import solve_triangular
from diffqr.ops.lu import _guard
from diffqr.ops.lu._factor import COMPLETE_LU, permute, solve_lower
from diffqr.ops.lu._inverse import change_of_inverse, invert
from diffqr.ops.lu._products import (
    product,
    products_but_one,
    products_but_two,
    scaled_product,
    times_power,
)
from diffqr.ops.lu._routines import over_pivots, widened


def _contract(xp: Any, slope: Array, change: Array) -> Array:
    return xp.sum(slope * change, axis=(-2, -1))


def _pull_back(
    xp: Any, slope: Array, weight: Array, slope_bar: Array, second: Callable[[Array], Array]
) -> Arrays:
    """The cotangent of A, from those of the holomorphic number and of its slope."""
    conj = xp.conj if is_complex(xp, slope) else lambda x: x
    if weight is not None:
        weight = (weight[..., None, None] if weight.ndim else weight) * conj(slope)
    return (weight if slope_bar is None else total(weight, conj(second(conj(slope_bar)))),)


def _signed_logarithm(scope: Scope, a: Array, factors: Arrays) -> Arrays:
    xp, pivots = scope.xp, _guard.pivots(scope, a, *factors)
    # On CuPy, the namespace's sign would wait for the device.
    near_one = pivots * (1 / column_scales(xp, pivots[..., None, :])[..., 0, :])
    sign = xp.prod(over_pivots(xp, near_one, xp.abs(near_one)), axis=-1)
    logarithm = xp.sum(xp.log(xp.abs(pivots)), axis=-1)
    sign = xp.where(sign == 0, 0.0, sign / xp.abs(sign))
    return xp.where(xp.isnan(logarithm), xp.nan, sign), logarithm


@widened
def _slogdet_slope(scope: Scope, x: Array) -> Arrays:
    factors = _guard.factor(scope, x)
    slope = scope.xp.matrix_transpose(invert(scope, x, factors))
    return slope, *_signed_logarithm(scope, x, factors)


def _change_of_slope(scope: Scope, slope: Array, change: Array) -> Array:
    return change_of_inverse(scope, slope, scope.xp.matrix_transpose(change))


def _slogdet_pushforward(scope: Scope, saved: Arrays, tangents: Arrays) -> Arrays:
    # The imaginary part of log det A turns the sign.
    xp, (slope, sign), (dx,) = scope.xp, saved, tangents
    change = _contract(xp, slope, dx)
    turn = (change - xp.conj(change)) / 2 * sign if is_complex(xp, dx) else xp.zeros_like(sign)
    return _change_of_slope(scope, slope, dx), turn, xp.real(change)


def _slogdet_pullback(scope: Scope, saved: Arrays, cotangents: Arrays, wanted: Any) -> Arrays:
    xp, (slope, sign), (slope_bar, sign_bar, weight) = scope.xp, saved, cotangents
    if sign_bar is not None:
        turn = sign_bar * xp.conj(sign)
        weight = total(weight, (turn - xp.conj(turn)) / 2)
    return _pull_back(xp, slope, weight, slope_bar, lambda e: _change_of_slope(scope, slope, e))


SLOGDET_SLOPE = Op(
    name="signed_logdet_slope",
    inputs=(Spec("x", "nn"),),
    outputs=(Spec("slope", "nn"), Spec("sign", ""), Spec("logabsdet", "", "real")),
    portable=_slogdet_slope,
    recipes={"cpu": cpu.SLOGDET_SLOPE, "cuda": cuda.SLOGDET_SLOPE},
    rules=Rules(("slope", "sign"), _slogdet_pushforward, _slogdet_pullback),
)
SLOGDET = Op(
    name="signed_logdet",
    inputs=SLOGDET_SLOPE.inputs,
    outputs=SLOGDET_SLOPE.outputs[1:],
    portable=widened(lambda scope, x: _signed_logarithm(scope, x, _guard.factor(scope, x))),
    recipes={"cpu": cpu.SLOGDET, "cuda": cuda.SLOGDET},
    stand_in=lambda: (SLOGDET_SLOPE, ()),
)


def _at_any_rank(scope: Scope, a: Array, change: Array = None) -> Array:
    """The cofactors, or their derivative along a `change` of `a`."""
    xp, (lu, orders), n = scope.xp, scope.apply(COMPLETE_LU, (a,)), a.shape[-1]
    pivots, unit = diagonal(xp, lu), identity(scope, n, n, a)
    t = over_pivots(xp, xp.triu(lu), pivots[..., None])
    if change is None:
        g = unit * products_but_one(scope, pivots)[..., None]
    else:
        f = solve_lower(scope, lu, permute(xp, change, orders))
        f = solve_triangular(scope, t, f, left=False, unit_diagonal=True)
        w = xp.where(unit == 1, 0.0, products_but_two(scope, pivots))
        g = unit * xp.sum(w * diagonal(xp, f)[..., None, :], axis=-1, keepdims=True) - w * f
    g = solve_triangular(scope, lu, g, upper=False, left=False, unit_diagonal=True)
    g = xp.matrix_transpose(solve_triangular(scope, t, g, unit_diagonal=True))
    sign = _guard.signed_pivots(scope, xp.ones_like(pivots), orders)[..., None, :1]
    return permute(xp, g * sign, xp.argsort(orders, axis=-1))


@widened
def _det(scope: Scope, x: Array) -> Arrays:
    return (product(scope, _guard.pivots(scope, x, *_guard.factor(scope, x))),)


@widened
def _det_cofactors(scope: Scope, x: Array) -> Arrays:
    xp, factors = scope.xp, _guard.factor(scope, x)
    pivots, inverse = _guard.pivots(scope, x, *factors), invert(scope, x, factors)
    if is_empty(x):
        return inverse, product(scope, pivots)
    mantissa, exponent = (y[..., None] for y in scaled_product(scope, pivots))
    cofactors = times_power(xp, xp.matrix_transpose(inverse) * mantissa, exponent)
    singular = (all_finite(xp, x) & ~all_finite(xp, inverse))[..., 0, 0]
    mended = _guard.mend(scope, singular, (cofactors,), lambda a: (_at_any_rank(scope, a),), x)
    return *mended, product(scope, pivots)


def _change_of_cofactors(scope: Scope, x: Array, change: Array) -> Array:
    return scope.xp.zeros_like(change) if is_empty(x) else _at_any_rank(scope, x, change)


def _det_pushforward(scope: Scope, saved: Arrays, tangents: Arrays) -> Arrays:
    (x, cofactors), (dx,) = saved, tangents
    return _change_of_cofactors(scope, x, dx), _contract(scope.xp, cofactors, dx)


def _det_pullback(scope: Scope, saved: Arrays, cotangents: Arrays, wanted: Any) -> Arrays:
    (x, cofactors), (slope_bar, weight) = saved, cotangents
    return _pull_back(
        scope.xp, cofactors, weight, slope_bar, lambda e: _change_of_cofactors(scope, x, e)
    )


DET_COFACTORS = Op(
    name="det_cofactors",
    inputs=(Spec("x", "nn"),),
    outputs=(Spec("cofactors", "nn"), Spec("det", "")),
    portable=_det_cofactors,
    recipes={"cpu": cpu.DET_COFACTORS, "cuda": cuda.DET_COFACTORS},
    rules=Rules(("x", "cofactors"), _det_pushforward, _det_pullback),
)
DET = Op(
    name="det",
    inputs=DET_COFACTORS.inputs,
    outputs=DET_COFACTORS.outputs[1:],
    portable=_det,
    recipes={"cpu": cpu.DET, "cuda": cuda.DET},
    stand_in=lambda: (DET_COFACTORS, ()),
)


def _finite(xp: Any, x: Array) -> Array:
    return nan_unless_finite(xp, x[..., None])[..., 0]


def _diagonal_cofactors(scope: Scope, x: Array) -> Array:
    with scope.library.quiet():
        return products_but_one(scope, _finite(scope.xp, x))


# With rules of its own, since the cofactors may be in range where the product is not.
DIAGONAL_DET = Op(
    name="diagonal_det",
    inputs=(Spec("x", "n"),),
    outputs=DET.outputs,
    portable=lambda scope, x: (product(scope, _finite(scope.xp, x)),),
    rules=Rules(
        ("x",),
        lambda scope, saved, tangents: (
            scope.xp.sum(_diagonal_cofactors(scope, *saved) * tangents[0], axis=-1),
        ),
        lambda scope, saved, cotangents, wanted: (
            cotangents[0][..., None] * scope.xp.conj(_diagonal_cofactors(scope, *saved)),
        ),
    ),
)
