"""The rules of reductions and running sums and products."""

import math
from typing import Any

from diffqr.autodiff.tape.rules._terms import Table, along, axes_of, conj, promote, quotient, sign
from diffqr.autodiff.tape.rules._uniform import Uniform
from diffqr.ops import Array


def _keep(xp: Any, reduced: Array, like: Any, axis: Any) -> Array:
    """The result of a reduction, with its axes kept."""
    axes = axes_of(len(like.shape), axis)
    return xp.reshape(reduced, tuple(1 if a in axes else n for a, n in enumerate(like.shape)))


def _count(like: Any, axis: Any) -> int:
    return math.prod(like.shape[a] for a in axes_of(len(like.shape), axis))


def _sum(
    xp: Any, g: Array, like: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False
) -> Array:
    if type(g) is Uniform:
        return g.filling(g.value, like.shape)
    return xp.broadcast_to(g if axis is None else _keep(xp, g, like, axis), like.shape)


def _extreme(
    xp: Any, g: Array, x: Array, out: Array, /, axis: Any = None, *, keepdims: bool = False
) -> Array:
    # Ties share the cotangent equally.
    reached = xp.astype(x == _keep(xp, out, x, axis), g.dtype)
    return reached * (_keep(xp, g, x, axis) / xp.sum(reached, axis=axis, keepdims=True))


def _var(xp: Any, g: Array, x: Array, axis: Any, correction: float) -> Array:
    deviation = x - xp.mean(x, axis=axis, keepdims=True)
    return deviation * (2 * _keep(xp, g, x, axis) / (_count(x, axis) - correction))


def _before(xp: Any, x: Array) -> Array:
    """The product of the earlier entries, along the last axis."""
    return xp.cumulative_prod(x, axis=-1, include_initial=True)[..., :-1]


def product_of_others(xp: Any, x: Array) -> Array:
    """The product of all other entries along the last axis, without dividing by a zero."""
    return _before(xp, x) * xp.flip(_before(xp, xp.flip(x, axis=-1)), axis=-1)


def _prod(
    xp: Any, g: Array, x: Array, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False
) -> Array:
    axes = axes_of(x.ndim, axis)
    last = tuple(range(x.ndim - len(axes), x.ndim))
    moved = xp.moveaxis(x, axes, last)
    rows = xp.reshape(moved, (*moved.shape[: x.ndim - len(axes)], _count(x, axis)))
    others = xp.moveaxis(xp.reshape(product_of_others(xp, rows), moved.shape), last, axes)
    return _keep(xp, g, x, axis) * conj(xp, others)


def _cumulative_sum(
    xp: Any, g: Array, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    axis = axis or 0
    later = xp.flip(xp.cumulative_sum(xp.flip(g, axis=axis), axis=axis), axis=axis)
    return along(later, axis, slice(1, None)) if include_initial else later


def _cumulative_prod(
    xp: Any,
    g: Array,
    x: Array,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    include_initial: bool = False,
) -> Array:
    # Xbar[i] is conj(x[0] ... x[i-1]) s[i], where s[i] = g[i] + conj(x[i+1]) s[i+1]. Doubling the
    # reach of that recurrence solves it in log n steps, and zeros in x need no care.
    axis = axis or 0
    x, s = conj(xp, xp.moveaxis(x, axis, -1)), xp.moveaxis(g, axis, -1)
    s = s[..., 1:] if include_initial else s
    n, reach = x.shape[-1], 1
    factor = x[..., min(1, n) :]
    while reach < n:
        s = xp.concat([s[..., :-reach] + factor * s[..., reach:], s[..., -reach:]], axis=-1)
        if 2 * reach < n:
            factor = factor[..., :-reach] * factor[..., reach:]
        reach *= 2
    return xp.moveaxis(_before(xp, x) * s, -1, axis)


def _vector_norm(
    xp: Any,
    g: Array,
    x: Array,
    out: Array,
    /,
    *,
    axis: Any = None,
    keepdims: bool = False,
    ord: float = 2,
) -> Array:
    if ord == 0:
        return None
    if ord in (math.inf, -math.inf):
        return sign(xp, x) * _extreme(xp, g, xp.abs(x), out, axis)
    g, out = _keep(xp, g, x, axis), _keep(xp, out, x, axis)
    if ord == 2:
        return g * quotient(xp, x, promote(xp, out, x))
    ratio = quotient(xp, xp.abs(x), out)
    return g * sign(xp, x) * xp.where(ratio == 0, 1.0, ratio) ** (ord - 1)


RULES: Table = {
    "cumulative_prod": _cumulative_prod,
    "cumulative_sum": _cumulative_sum,
    "linalg.vector_norm": _vector_norm,
    "max": _extreme,
    "mean": lambda xp, g, like, /, axis=None, *, keepdims=False: _sum(
        xp, g / _count(like, axis), like, axis
    ),
    "min": _extreme,
    "prod": _prod,
    "std": lambda xp, g, x, out, /, axis=None, *, correction=0, keepdims=False: _var(
        xp, quotient(xp, g, 2 * out), x, axis, correction
    ),
    "sum": _sum,
    "var": lambda xp, g, x, /, axis=None, *, correction=0, keepdims=False: _var(
        xp, g, x, axis, correction
    ),
}
