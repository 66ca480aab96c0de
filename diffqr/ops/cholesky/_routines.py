"""LAPACK's Cholesky routine, for libraries without their own."""

from diffqr.ops._matrices import adjoint
from diffqr.ops._scope import Scope, routine
from diffqr.ops._spec import Array
from diffqr.ops.blas._routines import matmul, solve_from_right


@routine
def cholesky(scope: Scope, x: Array) -> Array:
    """The lower factor, from the lower triangle of `x`, with zeros above its diagonal.

    Where a pivot fails, the diagonal has an entry that is not positive, or not finite. The
    standard's own function may raise instead, so this halves the matrix.
    """
    xp, n = scope.xp, x.shape[-1]
    if n == 1:
        return xp.astype(xp.sqrt(xp.real(x)), x.dtype)
    head, tail = slice(0, n // 2), slice(n // 2, n)
    first = cholesky(scope, x[..., head, head])
    below = solve_from_right(scope, adjoint(xp, first), x[..., tail, head], True, False)
    last = cholesky(scope, x[..., tail, tail] - matmul(scope, below, adjoint(xp, below)))
    top = xp.concat([first, xp.zeros_like(x[..., head, tail])], axis=-1)
    return xp.concat([top, xp.concat([below, last], axis=-1)], axis=-2)
