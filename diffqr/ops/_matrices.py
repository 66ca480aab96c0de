"""Elementary operations on stacks of matrices, in the Array API."""

from typing import Any

from diffqr.ops._op import Array, Scope, Shape


def is_empty(x: Array) -> bool:
    """Whether `x` has an axis of length 0."""
    return any(size == 0 for size in x.shape)


def adjoint(xp: Any, x: Array) -> Array:
    """The conjugate transpose of each matrix."""
    x = xp.matrix_transpose(x)
    return xp.conj(x) if xp.isdtype(x.dtype, "complex floating") else x


def zeros(scope: Scope, shape: Shape, like: Array) -> Array:
    """Zeros with the dtype and device of `like`."""
    return scope.xp.zeros(shape, dtype=like.dtype, device=scope.library.device(like))


def identity(scope: Scope, m: int, n: int, like: Array) -> Array:
    """One m x n identity with the dtype and device of `like`."""
    return scope.xp.eye(m, n, dtype=like.dtype, device=scope.library.device(like))


def pad_columns(scope: Scope, x: Array, n: int) -> Array:
    """`x`, widened with zeros to `n` columns."""
    if x.shape[-1] == n:
        return x
    return scope.xp.concat([x, zeros(scope, (*x.shape[:-1], n - x.shape[-1]), x)], axis=-1)


def column_scales(xp: Any, x: Array) -> Array:
    """For each column, a power of two near its largest magnitude; shape (..., 1, n)."""
    size = xp.max(xp.abs(x), axis=-2, keepdims=True)
    info = xp.finfo(size.dtype)
    eps = float(info.eps)
    # The bounds keep the scale, its reciprocal and the spacing below normal numbers.
    size = xp.maximum(size, xp.full_like(size, float(info.smallest_normal) / eps))
    size = xp.minimum(size, xp.full_like(size, float(info.max) / 8))
    # The spacing of floats is exactly a power of two, which a device's exp2 need not return.
    return (xp.nextafter(size, 2 * size) - size) * (1 / eps)
