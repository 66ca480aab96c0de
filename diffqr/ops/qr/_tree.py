"""Tall matrices as trees, in which rounding grows with the logarithm of the height."""

import functools
from collections.abc import Callable

from diffqr.ops._matrices import is_empty, pad_rows
from diffqr.ops._op import Op
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays, Options
from diffqr.ops.blas._matmul import matmul
from diffqr.ops.qr._rules import DEFAULT_LIMITS

_LEAF = 128  # the fewest rows of a leaf


def leaf_height(a: Array) -> int:
    """The most rows of a leaf."""
    return max(_LEAF, 8 * a.shape[-1])


def leaf_count(a: Array) -> int:
    """The number of leaves for an `a` that is not empty."""
    return -(-a.shape[-2] // leaf_height(a))


def cut_leaves(scope: Scope, x: Array, count: int) -> Array:
    """The rows as `count` equal leaves along a new batch axis, with zeros after the last row."""
    *batch, m, n = x.shape
    height = -(-m // count)
    return scope.xp.reshape(pad_rows(scope, x, count * height), (*batch, count, height, n))


def join_leaves(scope: Scope, x: Array) -> Array:
    """The leaves, one below the other."""
    *batch, count, height, n = x.shape
    return scope.xp.reshape(x, (*batch, count * height, n))


def _portable(op: Op, mode: str, scope: Scope, x: Array) -> Arrays:
    options = mode, False, *DEFAULT_LIMITS
    if is_empty(x) or (count := leaf_count(x)) == 1:
        return scope.apply(op, (x,), options)
    *bases, triangles = scope.apply(op, (cut_leaves(scope, x, count),), options)
    *turns, r = _portable(op, mode, scope, join_leaves(scope, triangles))
    if mode == "r":
        return (r,)
    # No reflector reaches the rows of zeros, so Q stays orthonormal without them.
    q = matmul(scope, bases[0], cut_leaves(scope, turns[0], count))
    return join_leaves(scope, q)[..., : x.shape[-2], :], r


def as_tree(op: Op, mode: str, stand_in: Callable[[], tuple[Op, Options]] | None = None) -> Op:
    """`op` in that mode and with any signs, as a step of a larger tree."""
    return Op(
        name=f"{op.name}_tree",
        inputs=op.inputs,
        outputs=op.outputs,
        sizes=lambda m, n: {"p": min(m, n)},
        portable=functools.partial(_portable, op, mode),
        recipes=op.recipes,
        plan_options=lambda **_: {"mode": mode, "positive": False},
        stand_in=stand_in,
    )
