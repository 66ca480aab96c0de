"""Tall matrices as trees, in which rounding grows with the logarithm of the height."""

from collections.abc import Callable

from diffqr.ops._matrices import is_empty, pad_rows
from diffqr.ops._op import Array, Arrays, Op, Options, Scope
from diffqr.ops.blas._matmul import matmul
from diffqr.ops.qr._op import QR, QR_R

_LEAF = 128  # the fewest rows of a leaf


def leaf_count(a: Array) -> int:
    """The number of leaves for an `a` that is not empty."""
    return -(-a.shape[-2] // max(_LEAF, 8 * a.shape[-1]))


def cut_leaves(scope: Scope, x: Array, count: int) -> Array:
    """The rows as `count` equal leaves along a new batch axis, with zeros after the last row."""
    *batch, m, n = x.shape
    height = -(-m // count)
    return scope.xp.reshape(pad_rows(scope, x, count * height), (*batch, count, height, n))


def join_leaves(scope: Scope, x: Array) -> Array:
    """The leaves, one below the other."""
    *batch, count, height, n = x.shape
    return scope.xp.reshape(x, (*batch, count * height, n))


def _portable(scope: Scope, x: Array, mode: str) -> Arrays:
    op, options = QR_R if mode == "r" else QR, (mode, False, None)
    if is_empty(x) or (count := leaf_count(x)) == 1:
        return scope.apply(op, (x,), options)
    *bases, triangles = scope.apply(op, (cut_leaves(scope, x, count),), options)
    *turns, r = _portable(scope, join_leaves(scope, triangles), mode)
    if mode == "r":
        return (r,)
    # No reflector reaches the rows of zeros, so Q stays orthonormal without them.
    q = matmul(scope, bases[0], cut_leaves(scope, turns[0], count))
    return join_leaves(scope, q)[..., : x.shape[-2], :], r


def _tree(op: Op, mode: str, stand_in: Callable[[], tuple[Op, Options]] | None = None) -> Op:
    return Op(
        name=f"{op.name}_tree",
        inputs=op.inputs,
        outputs=op.outputs,
        shapes=lambda x: op.shapes(x, mode),
        portable=lambda scope, x: _portable(scope, x, mode),
        plan=op.plan,
        plan_options=lambda dtype, shapes: {"mode": mode, "positive": False},
        stand_in=stand_in,
    )


# Reduced factors with any signs, as steps of a larger tree.
QR_TREE = _tree(QR, "reduced")
QR_R_TREE = _tree(QR_R, "r", stand_in=lambda: (QR_TREE, ()))
