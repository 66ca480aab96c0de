"""The rules of functions that only move entries: views, selections, indexing and assignment.

The standard has no functions for some of these, so the namespace gets them as ``xp.memory``.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from array_api_compat import device, to_device

from diffqr.autodiff.tape.rules._terms import Rule, Table, is_complex
from diffqr.ops import Array, Shape

_BASIC = (int, slice, type(None), type(...), np.integer)


def is_basic(key: Any) -> bool:
    """Whether an index holds no array, and so takes no entry twice."""
    if type(key) is tuple:
        return all([isinstance(part, _BASIC) for part in key])
    return isinstance(key, _BASIC)


def _write(xp: Any, x: Array, value: Array, key: Any) -> Array:
    out = xp.asarray(x, copy=True, device=device(x))
    out[key] = value
    return out


def _embed(xp: Any, value: Array, key: Any, shape: Shape) -> Array:
    out = xp.zeros(shape, dtype=value.dtype, device=device(value))
    if type(key) is tuple and is_basic(key) and None in key:  # assignment need not take new axes
        key = tuple(part for part in key if part is not None)
        value = xp.reshape(value, out[key].shape)
    out[key] = value
    return out


def _scatter(xp: Any, values: Array, places: Array, size: int) -> Array:
    """A vector of that size, holding at each place the sum of the values that name it."""
    if is_complex(values):  # CuPy adds no complex numbers in place
        real, imag = (_scatter(xp, part(values), places, size) for part in (xp.real, xp.imag))
        return xp.astype(real + 1j * imag, values.dtype, copy=False)
    out = xp.zeros(size, dtype=values.dtype, device=device(values))
    if places.shape[0] == 0:
        return out
    if hasattr(xp.add, "at"):
        xp.add.at(out, places, values)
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
    "memory.embed": _embed,
    "memory.move": lambda xp, x, place, stream: to_device(x, place, stream=stream),
    "memory.read": lambda xp, x, key: x[key],
    "memory.scatter": _scatter,
    "memory.write": _write,
}


def _numbered(xp: Any, shape: Shape, g: Array) -> Array:
    return xp.reshape(xp.arange(math.prod(shape), device=device(g)), shape)


def _selected(xp: Any, g: Array, like: Any, select: Callable[[Array], Array]) -> Array:
    """The rule of any function that picks entries. Picking from their numbers shows which."""
    places = xp.reshape(select(_numbered(xp, like.shape, g)), (-1,))
    sums = xp.memory.scatter(xp.reshape(g, (-1,)), places, math.prod(like.shape))
    return xp.reshape(sums, like.shape)


def _read(xp: Any, g: Array, like: Any, /, key: Any) -> Array:
    if is_basic(key):
        return xp.memory.embed(g, key, like.shape)
    return _selected(xp, g, like, lambda x: x[key])


def _written(xp: Any, g: Array, /, key: Any) -> Array:
    part = g[key]
    if is_basic(key):
        return part
    # Of several values for one entry, only one stays.
    numbers = _numbered(xp, part.shape, g)
    return xp.where(xp.memory.embed(numbers, key, g.shape)[key] == numbers, part, 0.0)


def _roll(xp: Any, g: Array, /, shift: Any, axis: Any = None) -> Array:
    back = tuple(-s for s in shift) if isinstance(shift, (tuple, list)) else -shift
    return xp.roll(g, back, axis=axis)


def _permute_dims(xp: Any, g: Array, like: Any, /, axes: Any) -> Array:
    return xp.permute_dims(g, tuple(sorted(range(g.ndim), key=lambda i: axes[i] % g.ndim)))


# The rule of a rearrangement is its inverse, so it also carries a write back to the parent.
_REARRANGEMENTS: dict[str, Rule] = {
    "expand_dims": lambda xp, g, like, /, axis=0: xp.reshape(g, like.shape),
    "flip": lambda xp, g, like, /, axis=None: xp.flip(g, axis=axis),
    "matrix_transpose": lambda xp, g, like, /: xp.matrix_transpose(g),
    "moveaxis": lambda xp, g, like, /, source, destination: xp.moveaxis(g, destination, source),
    "permute_dims": _permute_dims,
    "reshape": lambda xp, g, like, /, shape, *, copy=None: xp.reshape(g, like.shape),
    "squeeze": lambda xp, g, like, /, axis=None: xp.reshape(g, like.shape),
}

# For each function that makes a view, ``(xp, new_view, parent, *options)`` gives the new parent.
VIEWS: dict[str, Rule | None] = {
    **_REARRANGEMENTS,
    "broadcast_to": None,
    "imag": lambda xp, new, x: xp.real(x) + 1j * new,
    "linalg.diagonal": None,
    "real": lambda xp, new, x: new + 1j * xp.imag(x) if is_complex(x) else new,
}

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
    "take": lambda xp, g, like, /, indices, axis=None: _selected(
        xp, g, like, lambda x: xp.take(x, indices, axis=axis)
    ),
    "take_along_axis": lambda xp, g, like, /, indices, axis=-1: _selected(
        xp, g, like, lambda x: xp.take_along_axis(x, indices, axis=axis)
    ),
    "tile": lambda xp, g, like, /, repetitions: _selected(
        xp, g, like, lambda x: xp.tile(x, repetitions)
    ),
    "tril": lambda xp, g, /, k=0: xp.tril(g, k=k),
    "triu": lambda xp, g, /, k=0: xp.triu(g, k=k),
    "memory.cast": lambda xp, g, /, dtype: g,
    "memory.embed": lambda xp, g, /, key, shape: g[key],
    "memory.move": lambda xp, g, x, /, place, stream: to_device(g, device(x)),
    "memory.read": _read,
    "memory.scatter": lambda xp, g, /, places, size: xp.take(g, places),
    "memory.write": (lambda xp, g, /, key: xp.memory.write(g, 0, key), _written),
}
