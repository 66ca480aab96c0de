"""What NumPy and CuPy have beyond the standard, as functions or as methods, written with it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from diffqr.autodiff.tape._strides import is_row_major
from diffqr.autodiff.tape.rules._terms import along
from diffqr.ops import Array


def _ravel(xp: Any, x: Array, /) -> Array:
    flat = xp.reshape(x, (-1,))
    # Where a reshape can be a strided view, CuPy's ravel is that view, and NumPy's a copy.
    return (
        flat.copy() if isinstance(x.current, np.ndarray) and not is_row_major(x.current) else flat
    )


def _transpose(xp: Any, x: Array, /, axes: Any = None) -> Array:
    return xp.permute_dims(x, tuple(reversed(range(x.ndim)) if axes is None else axes))


def _swapaxes(xp: Any, x: Array, /, axis1: int, axis2: int) -> Array:
    axes = list(range(x.ndim))
    axes[axis1], axes[axis2] = axes[axis2], axes[axis1]
    return xp.permute_dims(x, tuple(axes))


def _rollaxis(xp: Any, x: Array, /, axis: int, start: int = 0) -> Array:
    # NumPy shows the new order of the axes as the shape of an empty array.
    return xp.permute_dims(x, np.rollaxis(np.empty(range(x.ndim)), axis, start).shape)


def _rot90(xp: Any, x: Array, /, k: int = 1, axes: Any = (0, 1)) -> Array:
    for _ in range(k % 4):
        x = _swapaxes(xp, xp.flip(x, axis=axes[1]), *axes)
    return x[...]


def _diagonal(xp: Any, x: Array, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return xp.linalg.diagonal(xp.moveaxis(x, (axis1, axis2), (-2, -1)), offset=offset)


def _splitter(split: Callable[..., Any], default: int | None = None) -> Callable[..., Any]:
    def pieces(xp: Any, x: Array, /, indices_or_sections: Any, axis: int = 0) -> list[Array]:
        runs = split(np.arange(x.shape[axis]), indices_or_sections)
        return [along(x, axis, slice(r[0], r[-1] + 1) if r.size else slice(0)) for r in runs]

    def pieces_of_one_axis(xp: Any, x: Array, /, indices_or_sections: Any) -> list[Array]:
        return pieces(xp, x, indices_or_sections, 0 if default == x.ndim == 1 else default or 0)

    return pieces if default is None else pieces_of_one_axis


def _at_least(*keys: Any) -> Callable[..., Any]:
    return lambda xp, x, /: xp.asarray(x)[keys[x.ndim]] if x.ndim < len(keys) else x


def _dot(xp: Any, x: Array, y: Array, /) -> Array:
    x, y = xp.asarray(x), y if isinstance(y, (int, float, complex)) else xp.asarray(y)
    if not x.ndim or not getattr(y, "ndim", 0):
        return x * y
    return x @ y if y.ndim <= 2 else xp.tensordot(x, y, axes=((-1,), (-2,)))


def _trace(xp: Any, x: Array, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return xp.sum(_diagonal(xp, x, offset, axis1, axis2), axis=-1)


def _flat_unless(name: str) -> Callable[..., Any]:
    """A function of the standard for which NumPy takes a missing axis to mean all entries."""

    def formula(xp: Any, x: Array, /, axis: int | None = None) -> Array:
        return getattr(xp, name)(xp.reshape(x, (-1,)) if axis is None else x, axis=axis or 0)

    return formula


VIEWING: dict[str, Callable[..., Any]] = {
    "array_split": _splitter(np.array_split),
    "atleast_1d": _at_least(None),
    "atleast_2d": _at_least((None, None), None),
    "atleast_3d": _at_least((None, None, None), (None, ..., None), (..., None)),
    "diagonal": _diagonal,
    "dsplit": _splitter(np.split, 2),
    "fliplr": lambda xp, x, /: x[:, ::-1, ...],
    "flipud": lambda xp, x, /: x[::-1, ...],
    "hsplit": _splitter(np.split, 1),
    "ravel": _ravel,
    "rollaxis": _rollaxis,
    "rot90": _rot90,
    "split": _splitter(np.split),
    "swapaxes": _swapaxes,
    "transpose": _transpose,
    "vsplit": _splitter(np.split, 0),
}
"""These give views, so constants take the formula too."""

COMPUTING: dict[str, Callable[..., Any]] = {
    "cumprod": _flat_unless("cumulative_prod"),
    "cumsum": _flat_unless("cumulative_sum"),
    "dot": _dot,
    "trace": _trace,
}
