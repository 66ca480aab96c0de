"""Damped least squares, as plain least squares of a larger system.

At deficient rank, a rounding error e in A would add e |b| / damp^2 to the solution. So the system
is first turned by a constant unitary matrix, which changes neither its solution nor a derivative
of that, until the null space is a set of columns or rows. Their values are made exact zeros.

That changes A by up to `rtol`, which is more than rounding does. It gains nothing once the damping
nears the least live singular value, whose own rounding then adds as much. So such a system, as
from an ill-posed problem whose values fall steadily into the noise, is left as it is.
"""

from diffqr.ops._matrices import adjoint, identity, is_complex, is_empty, zeros
from diffqr.ops._scope import Scope
from diffqr.ops._sharing import apply_broadcast, common_batch, stretch
from diffqr.ops._spec import Array, Arrays, Options
from diffqr.ops.blas._matmul import MATMUL
from diffqr.ops.qr._lstsq import LSTSQ
from diffqr.ops.qr._null import NULL_SPACE
from diffqr.ops.qr._rank import leading_mask, limits_for

_NEAR = 1 / 8  # of the gap. There, leaving the noise costs about what removing it can.


def _product(scope: Scope, a: Array, b: Array, adjoint_a: bool = False) -> Array:
    return apply_broadcast(scope, MATMUL, (a, b), (adjoint_a, False))[0]


def _unit(scope: Scope, n: int, like: Array) -> Array:
    """The identity, with as many axes as `like`."""
    return identity(scope, n, n, like)[(*[None] * (like.ndim - 2), ...)]


def _cleared(scope: Scope, x: Array, mask: Array) -> Array:
    """`x` with the value zero under `mask`, and all its derivatives."""
    return x - scope.xp.where(mask, scope.library.stop_gradient(x), 0.0)


def _solve(scope: Scope, a: Array, b: Array, damp: Array, ridge: Array, options: Options) -> Arrays:
    """The solution and the rank. `ridge` is diagonal, with `damp` or zeros."""
    xp, (m, n) = scope.xp, a.shape[-2:]
    batch = common_batch((a, ridge), a.ndim - 2)  # b may have more, over which both are shared
    a, ridge = stretch(scope, a, batch), stretch(scope, ridge, batch)
    if m >= n:  # Reflectors keep small rows accurate only if the large ones come first.
        above = zeros(scope, (*b.shape[:-2], n, b.shape[-1]), b)
        system = xp.concat([ridge, a], axis=-2), xp.concat([above, b], axis=-2)
        x, _, rank = apply_broadcast(scope, LSTSQ, system, options)
        return x, rank
    # The shortest (x, y) with a x + damp y = b, which keeps the system small.
    both, _, rank = apply_broadcast(scope, LSTSQ, (xp.concat([a, ridge], axis=-1), b), options)
    # Under heavy damping x is lost in the rounding of y, but it also equals (a / damp)^H y.
    heavy = xp.all(xp.abs(a) < xp.abs(damp), axis=(-2, -1), keepdims=True)
    from_y = _product(scope, a / xp.where(heavy, damp, 1.0), both[..., n:, :], True)
    return xp.where(heavy, from_y, both[..., :n, :]), rank


def _solve_at_any_rank(
    scope: Scope, a: Array, b: Array, damp: Array, ridge: Array, options: Options
) -> Arrays:
    xp, wide, rtol = scope.xp, a.shape[-2] < a.shape[-1], options[0]
    tall = scope.library.stop_gradient(a)
    tall = adjoint(xp, tall) if wide else tall
    z, rank, sizes, gap = scope.apply(NULL_SPACE, (tall,), (rtol,))
    left = (gap > 0) & (xp.abs(damp) >= gap * _NEAR)
    null = ~(leading_mask(scope, rank, z) | left)
    z = xp.where(left, _unit(scope, z.shape[-1], z), z)
    # A damping that is negligible beside the columns that cancel does not raise the rank.
    ridge = xp.where(null & (xp.abs(damp) <= limits_for(scope, a, rtol)[0] * sizes), 0.0, ridge)
    null_rows = xp.matrix_transpose(null)
    if wide:
        a, b = _cleared(scope, _product(scope, z, a, True), null_rows), _product(scope, z, b, True)
        return _solve(scope, a, b, damp, ridge, options)
    x, rank = _solve(scope, _cleared(scope, _product(scope, a, z), null), b, damp, ridge, options)
    return _product(scope, z, _cleared(scope, x, null_rows)), rank


def damped_lstsq(scope: Scope, a: Array, b: Array, damp: Array, options: Options) -> Arrays:
    """The outputs of `LSTSQ` for the damped system, with the residuals of the original.

    `damp` is a number or a stack of 1 x 1 matrices. All arrays have equally many axes.
    """
    xp, damp = scope.xp, _unit(scope, 1, a) * damp
    ridge = _unit(scope, min(a.shape[-2:]), a) * damp
    solve = _solve if options[1] or is_empty(a) else _solve_at_any_rank
    x, rank = solve(scope, a, b, damp, ridge, options)
    misses = _product(scope, a, x) - b
    # abs would lose the second derivative at a zero.
    parts = (xp.real(misses), xp.imag(misses)) if is_complex(xp, misses) else (misses,)
    return x, sum([xp.sum(part * part, axis=-2) for part in parts]), rank
