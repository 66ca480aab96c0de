"""Systems of full rank. Q is applied as reflectors, and never formed."""

from diffqr.ops._matrices import pad_rows
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays
from diffqr.ops.blas._triangular import solve_triangular
from diffqr.ops.qr._reflectors import APPLY_Q, GEQRF
from diffqr.ops.qr._tree import cut_leaves, join_leaves, leaf_count

_FEW = 8  # right-hand sides that are always factored along with the matrix


def reduce_rows(scope: Scope, a: Array, b: Array) -> Arrays:
    """R and the first n rows of ``Q^H b``, for an `a` that is neither wide nor empty.

    A tall `a` is reduced as a tree, so that rounding grows with the logarithm of its height.
    """
    xp, n, count = scope.xp, a.shape[-1], leaf_count(a)
    if count == 1 and b.shape[-1] <= max(n, _FEW):
        # A library's reflectors for the columns of b could carry a NaN from one to the others.
        finite = xp.all(xp.isfinite(b), axis=-2, keepdims=True) if b.shape[-1] > 1 else None
        b = b if finite is None else xp.where(finite, b, 0.0)
        h = scope.apply(GEQRF, (xp.concat([a, b], axis=-1),))[0]
        c = h[..., :n, n:]
        return xp.triu(h[..., :n, :n]), c if finite is None else xp.where(finite, c, xp.nan)
    if count == 1:
        h, tau = scope.apply(GEQRF, (a,))
        (c,) = scope.apply(APPLY_Q, (h, tau, b), (True, True))
        return xp.triu(h[..., :n, :]), c[..., :n, :]
    tops = reduce_rows(scope, cut_leaves(scope, a, count), cut_leaves(scope, b, count))
    return reduce_rows(scope, *[join_leaves(scope, x) for x in tops])


def solve_full_rank(scope: Scope, a: Array, b: Array, adjoint: bool) -> Array:
    """The least-squares x of ``a x = b``, or the shortest of ``a^H x = b``; `a` is not wide."""
    if not adjoint:
        return solve_triangular(scope, *reduce_rows(scope, a, b))
    m, n = a.shape[-2:]
    h, tau = scope.apply(GEQRF, (a,))
    y = pad_rows(scope, solve_triangular(scope, h[..., :n, :], b, adjoint=True), m)
    return scope.apply(APPLY_Q, (h, tau, y), (True, False))[0]
