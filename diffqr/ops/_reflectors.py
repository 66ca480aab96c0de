"""Householder reflectors: making them, applying them, and multiplying them out."""

from diffqr.ops._matmul import matmul
from diffqr.ops._matrices import column_scales, identity, is_empty, zeros
from diffqr.ops._op import Array, Arrays, Op, Scope, Shape
from diffqr.ops._triangular import solve_triangular

# Reflectors per block. The work is in products this wide, and a traced program unrolls the blocks.
_BLOCK = 64


def _geqrf_shapes(x: Shape) -> tuple[Shape, ...]:
    return x, (*x[:-2], min(x[-2], x[-1]))


def _geqrf(scope: Scope, x: Array) -> Arrays:
    xp = scope.xp
    if is_empty(x):
        return tuple(zeros(scope, shape, x) for shape in _geqrf_shapes(x.shape))
    scales = column_scales(xp, x)
    h, tau = scope.library.geqrf(x * (1 / scales))
    return xp.triu(h * scales) + xp.tril(h, k=-1), tau


def _apply_block(scope: Scope, h: Array, tau: Array, c: Array, left: bool, adjoint: bool) -> Array:
    # The product of the reflectors is I - V T V^H. With D = diag(tau) and U the strict upper
    # triangle of V^H V, T = (I + D U)^-1 D, which holds at tau = 0 too.
    xp = scope.xp
    m, width = h.shape[-2:]
    v = xp.tril(h, k=-1) + identity(scope, m, width, h)
    d = tau[..., None]
    gram = matmul(scope, v, v, adjoint_a=True)
    t = solve_triangular(scope, d * gram, d * identity(scope, width, width, h), unit_diagonal=True)
    if left:
        w = matmul(scope, t, matmul(scope, v, c, adjoint_a=True), adjoint_a=adjoint)
        return c - matmul(scope, v, w)
    w = matmul(scope, matmul(scope, c, v), t, adjoint_b=adjoint)
    return c - matmul(scope, w, v, adjoint_b=True)


def _apply_q(scope: Scope, h: Array, tau: Array, c: Array, left: bool, adjoint: bool) -> Arrays:
    xp, count = scope.xp, tau.shape[-1]
    if count == 0 or is_empty(c):
        return (xp.astype(c, c.dtype, copy=True),)
    starts = range(0, count, _BLOCK)
    for start in starts if left == adjoint else reversed(starts):
        block = slice(start, min(start + _BLOCK, count))
        if left:
            kept, moved = c[..., :start, :], c[..., start:, :]
        else:
            kept, moved = c[..., :start], c[..., start:]
        moved = _apply_block(scope, h[..., start:, block], tau[..., block], moved, left, adjoint)
        c = xp.concat([kept, moved], axis=-2 if left else -1)
    return (c,)


def _householder_product(scope: Scope, h: Array, tau: Array) -> Arrays:
    columns = scope.xp.broadcast_to(identity(scope, h.shape[-2], h.shape[-1], h), h.shape)
    return _apply_q(scope, h, tau, columns, left=True, adjoint=False)


GEQRF = Op(
    name="geqrf",
    inputs=("x",),
    outputs=("h", "tau"),
    shapes=_geqrf_shapes,
    portable=_geqrf,
    plan="geqrf",
    differentiable=False,
)

HOUSEHOLDER_PRODUCT = Op(
    name="householder_product",
    inputs=("h", "tau"),
    outputs=("q",),
    shapes=lambda h, tau: (h,),
    portable=_householder_product,
    plan="householder_product",
    differentiable=False,
)

APPLY_Q = Op(
    name="apply_q",
    inputs=("h", "tau", "c"),
    outputs=("product",),
    options={"left": bool, "adjoint": bool},
    shapes=lambda h, tau, c, left, adjoint: (c,),
    portable=_apply_q,
    plan="apply_q",
    differentiable=False,
)
