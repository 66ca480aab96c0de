"""The rules of functions that only move entries: views and selections.

The standard has no functions for some of these, so the namespace gets them as ``xp.memory``.
"""

import math
from collections.abc import Callable
from typing import Any

from array_api_compat import device, to_device

from diffqr.autodiff.tape.rules._parts import Part
from diffqr.autodiff.tape.rules._terms import Table, is_complex
from diffqr.ops import Array, Shape

# Scattering into a flat array of zeros is faster than add.at with a general index, unless the whole
# is this many times larger than the part.
_SPARSE = 8


def _add_parts(xp: Any, x: Array, key: Any, values: Array) -> None:
    if is_complex(x):  # CuPy adds no complex numbers in place
        xp.add.at(x.real, key, values.real)
        xp.add.at(x.imag, key, values.imag)
    else:
        xp.add.at(x, key, values)


def add_at(xp: Any, x: Array, key: Any, values: Array) -> None:
    """Add to each entry of ``x[key]``, as often as `key` names it."""
    if not hasattr(xp.add, "at") or _SPARSE * values.size >= x.size:
        places = xp.reshape(numbered(xp, x.shape, x)[key], (-1,))
        x += xp.reshape(_scatter(xp, xp.reshape(values, (-1,)), places, x.size), x.shape)
    elif values.size:
        _add_parts(xp, x, key, values)


def _scatter(xp: Any, values: Array, places: Array, size: int) -> Array:
    """A vector of that size, holding at each place the sum of the values that name it."""
    out = xp.zeros(size, dtype=values.dtype, device=device(values))
    if places.shape[0] == 0:
        return out
    if hasattr(xp.add, "at"):
        _add_parts(xp, out, places, values)
        return out
    # Sort by place. A running sum that restarts with each place then ends in that place's total.
    order = xp.argsort(places)
    places, values, reach = xp.take(places, order), xp.take(values, order), 1
    while reach < places.shape[0]:
        earlier = xp.where(places[reach:] == places[:-reach], values[:-reach], 0.0)
        values, reach = xp.concat([values[:reach], values[reach:] + earlier]), 2 * reach
    every = xp.arange(size, device=device(values))
    last = xp.clip(xp.searchsorted(places, every, side="right") - 1, min=0)
    return xp.where(xp.take(places, last) == every, xp.take(values, last), out)


MEMORY: dict[str, Callable[..., Array]] = {
    "memory.cast": lambda xp, x, dtype: xp.astype(x, dtype),
    "memory.move": lambda xp, x, place, stream: to_device(x, place, stream=stream),
    "memory.scatter": _scatter,
}


def numbered(xp: Any, shape: Shape, g: Array) -> Array:
    """0, 1, 2, ... in that shape, on the device of `g`."""
    return xp.reshape(xp.arange(math.prod(shape), device=device(g)), shape)


def _selected(xp: Any, g: Array, like: Any, select: Callable[[Array], Array]) -> Array:
    """The rule of any function that picks entries. Picking from their numbers shows which."""
    places = xp.reshape(select(numbered(xp, like.shape, g)), (-1,))
    sums = xp.memory.scatter(xp.reshape(g, (-1,)), places, math.prod(like.shape))
    return xp.reshape(sums, like.shape)


def _take(xp: Any, g: Array, like: Any, /, indices: Any, axis: Any = None) -> Array | Part:
    ndim, is_integer = len(like.shape), getattr(getattr(indices, "dtype", 0), "kind", 0) == "i"
    few = _SPARSE * math.prod(g.shape) < math.prod(like.shape)
    if few and is_integer and xp.memory.adds_in_place and (axis is not None or ndim == 1):
        return Part(None, (*(slice(None),) * ((axis or 0) % ndim), indices), g)
    return _selected(xp, g, like, lambda x: xp.take(x, indices, axis=axis))


def _roll(xp: Any, g: Array, /, shift: Any, axis: Any = None) -> Array:
    back = tuple(-s for s in shift) if isinstance(shift, (tuple, list)) else -shift
    return xp.roll(g, back, axis=axis)


def _permute_dims(xp: Any, g: Array, like: Any, /, axes: Any) -> Array:
    return xp.permute_dims(g, tuple(sorted(range(g.ndim), key=lambda i: axes[i] % g.ndim)))


_REARRANGEMENTS: Table = {
    "expand_dims": lambda xp, g, like, /, axis=0: xp.reshape(g, like.shape),
    "flip": lambda xp, g, like, /, axis=None: xp.flip(g, axis=axis),
    "matrix_transpose": lambda xp, g, like, /: xp.matrix_transpose(g),
    "moveaxis": lambda xp, g, like, /, source, destination: xp.moveaxis(g, destination, source),
    "permute_dims": _permute_dims,
    "reshape": lambda xp, g, like, /, shape, *, copy=None: xp.reshape(g, like.shape),
    "squeeze": lambda xp, g, like, /, axis=None: xp.reshape(g, like.shape),
}

READ_ONLY = frozenset(("broadcast_to", "linalg.diagonal"))
VIEWS = frozenset((*_REARRANGEMENTS, *READ_ONLY, "real", "imag"))

RULES: Table = {
    **_REARRANGEMENTS,
    "broadcast_to": lambda xp, g, /, shape: g,
    "linalg.diagonal": lambda xp, g, like, /, *, offset=0: _selected(
        xp, g, like, lambda x: xp.linalg.diagonal(x, offset=offset)
    ),
    "repeat": lambda xp, g, like, /, repeats, axis=None: _selected(
        xp, g, like, lambda x: xp.repeat(x, repeats, axis=axis)
    ),
    "roll": _roll,
    "take": _take,
    "take_along_axis": lambda xp, g, like, /, indices, axis=-1: _selected(
        xp, g, like, lambda x: xp.take_along_axis(x, indices, axis=axis)
    ),
    "tile": lambda xp, g, like, /, repetitions: _selected(
        xp, g, like, lambda x: xp.tile(x, repetitions)
    ),
    "tril": lambda xp, g, /, k=0: xp.tril(g, k=k),
    "triu": lambda xp, g, /, k=0: xp.triu(g, k=k),
    "memory.cast": lambda xp, g, /, dtype: g,
    "memory.move": lambda xp, g, x, /, place, stream: to_device(g, device(x)),
    "memory.scatter": lambda xp, g, /, places, size: xp.take(g, places),
}
