"""QR by the library's own routine, made safe at any scale."""

from typing import Any

from diffqr.ops._matrices import column_scales, extremes, identity, is_empty, pad_columns, zeros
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


def _at_any_scale(scope: Scope, x: Array, mode: str) -> Arrays:
    """The library's factors, safe at any scale."""
    xp, library = scope.xp, scope.library

    def scaled() -> Arrays:
        # Scaling a column scales that column of R alone, and is exact for powers of two.
        scales = column_scales(xp, x)
        *qs, r = _routines.qr(scope, x * (1 / scales), mode)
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
