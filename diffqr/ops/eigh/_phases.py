"""The phase of a unit vector: its anchor is real and positive.

The anchor is the first entry with at least 0.9 of the largest magnitude. The largest itself would
be a tie in every symmetric problem. Each function takes the columns of a matrix.
"""

from diffqr.ops._matrices import is_complex
from diffqr.ops._scope import Scope
from diffqr.ops._spec import Array
from diffqr.ops.lu._permutations import in_order

_SHARE = 0.9


def _anchor_rows(scope: Scope, v: Array) -> Array:
    xp, library = scope.xp, scope.library
    sizes = xp.abs(library.stop_gradient(v))
    # Clipping ties all that are large enough, and argmax gives the first.
    least = _SHARE * xp.max(sizes, axis=-2, keepdims=True)
    return xp.argmax(xp.minimum(sizes, least), axis=-2, keepdims=True)


def _anchors(scope: Scope, v: Array) -> tuple[Array, Array]:
    """A mask of the anchors, and a row of their values."""
    xp = scope.xp
    mask = in_order(scope, (v.shape[-2],), v)[:, None] == _anchor_rows(scope, v)
    return mask, xp.sum(xp.where(mask, v, 0.0), axis=-2, keepdims=True)


def fix_phases(scope: Scope, v: Array) -> Array:
    """`v`, with each column turned so that its anchor is real and positive."""
    xp = scope.xp
    if not is_complex(xp, v):
        return v * xp.sign(xp.take_along_axis(v, _anchor_rows(scope, v), axis=-2))
    mask, anchors = _anchors(scope, v)
    sizes = xp.abs(anchors)
    return xp.where(mask, scope.library.cast(sizes, v.dtype), v * (xp.conj(anchors) / sizes))


def keep_phases(scope: Scope, v: Array, dv: Array) -> Array:
    """The tangent `dv`, plus the turn of each column that keeps its anchor real."""
    xp = scope.xp
    if not is_complex(xp, v):
        return dv
    mask, anchors = _anchors(scope, v)
    moved = xp.sum(xp.where(mask, dv, 0.0), axis=-2, keepdims=True)
    return dv - v * ((moved - xp.conj(moved)) / (2 * anchors))


def keep_phases_transposed(scope: Scope, v: Array, v_bar: Array) -> Array:
    """The pullback of `keep_phases`."""
    xp = scope.xp
    if not is_complex(xp, v):
        return v_bar
    mask, anchors = _anchors(scope, v)
    along = xp.sum(xp.conj(v) * v_bar, axis=-2, keepdims=True)
    return v_bar - xp.where(mask, (along - xp.conj(along)) / (2 * anchors), 0.0)
