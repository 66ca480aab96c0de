"""QR by the library's own routine, made safe at any scale."""

from collections.abc import Callable
from typing import Any

from diffqr.ops._matrices import (
    column_scales,
    extremes,
    identity,
    is_complex,
    is_empty,
    pad_columns,
    zeros,
)
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array, Arrays
from diffqr.ops.qr import _routines


def inner_size(m: int, n: int, mode: str, **_: Any) -> dict[str, int]:
    """The length p of the axis that Q and R share."""
    return {"p": m if mode == "complete" else min(m, n)}


def _least_safe(xp: Any, x: Array) -> float:
    """The magnitudes from this to its reciprocal have normal squares."""
    return float(xp.finfo(x.dtype).smallest_normal) ** 0.5


def _is_in_range(xp: Any, x: Array) -> Array:
    """Whether each column is zero, or so far from the limits that its squares are normal."""
    size, least = xp.max(xp.abs(x), axis=-2), _least_safe(xp, x)
    return xp.all((size == 0) | ((size > least) & (size < 1 / least)))


def _pivots_show_range(xp: Any, r: Array) -> bool:
    """A quicker proof of `_is_in_range`, for an R in which every column has a pivot."""
    if r.shape[-2] < r.shape[-1]:
        return False
    (pivot, entry), least = extremes(xp, r), _least_safe(xp, r)
    return pivot > least and entry < 1 / least


def factor_scaled(
    scope: Scope, routine: Callable[[Array], Arrays], x: Array
) -> tuple[Arrays, Array]:
    """The results of a routine for `x` divided by a power of two in each column, and those powers.

    That scales each column of R alone, and exactly. It is for routines that square entries as they
    are, like the batched one of cuBLAS: columns are put high in the range, which leaves room for
    rows in small units.
    """
    xp, info = scope.xp, scope.xp.finfo(x.dtype)
    least, eps = float(info.smallest_normal), float(info.eps)
    scales = column_scales(xp, x) * (least**0.5 * 2**23)
    scales = xp.maximum(scales, xp.full_like(scales, least))
    x = x * (1 / scales)
    results = routine(x)
    if scope.may_branch or x.ndim == 2 or not is_complex(xp, x):
        return results, scales
    # Equal rows leave ever smaller pivots, and cuBLAS gives NaN for a complex one whose square
    # vanishes. Such a matrix takes the factors of a neighbour, one rounding away, that has none.
    m, n = x.shape[-2:]
    nudge = identity(scope, m, n, x) * xp.max(xp.abs(x), axis=-2, keepdims=True)
    rank = x.ndim - 2
    sound = [xp.all(xp.isfinite(y), axis=tuple(range(rank, y.ndim))) for y in results]
    kept = (sound[0] & sound[-1])[..., None, None]
    pairs = zip(results, routine(x + nudge * (2 * eps)), strict=True)
    return tuple(
        xp.where(kept if y.ndim == x.ndim else kept[..., 0], y, z) for y, z in pairs
    ), scales


def _at_any_scale(scope: Scope, x: Array, mode: str) -> Arrays:
    """The library's factors, safe at any scale."""
    xp, library = scope.xp, scope.library

    def scaled() -> Arrays:
        (*qs, r), scales = factor_scaled(scope, lambda y: _routines.qr(scope, y, mode), x)
        return *qs, xp.triu(r * scales)

    if library.uses_lapack(x):  # R then shows whether the passes that scale x can be spared
        factors = _routines.qr(scope, x, mode)
        r = factors[-1]
        return factors if _pivots_show_range(xp, r) or _is_in_range(xp, r) else scaled()
    # A branch would wait for a GPU, or for every part of a split batch.
    if not scope.may_branch or any(size != 1 for size in x.shape[:-2]):
        return scaled()
    return library.shortcut(_is_in_range(xp, x), lambda: _routines.qr(scope, x, mode), scaled)


def factor(scope: Scope, x: Array, mode: str, positive: bool, *limits: Any) -> Arrays:
    """``(q, r)``, or ``(r,)`` in mode "r"."""
    xp = scope.xp
    if is_empty(x):
        *batch, m, n = x.shape
        p = inner_size(m, n, mode)["p"]
        q, r = (zeros(scope, (*batch, *shape), x) for shape in ((m, p), (p, n)))
        return (r,) if mode == "r" else (q + identity(scope, m, p, x), r)
    *qs, r = _at_any_scale(scope, x, mode)
    if positive:
        pivots = pad_columns(scope, xp.real(xp.linalg.diagonal(r)), r.shape[-2])
        flip = pivots < 0
        qs = [xp.where(flip[..., None, :], -q, q) for q in qs]
        r = xp.triu(xp.where(flip[..., None], -r, r))
    return *qs, r
