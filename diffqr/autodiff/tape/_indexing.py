"""Reading and writing a part of an array, as primitives of the tape.

Each is given the whole array's state, and the part as a `Path` and a key. The key is None for the
whole view, and else holds index arrays or masks.
"""

import math
from typing import Any

import numpy as np
from array_api_compat import device

from diffqr.autodiff.tape._graph import Edge
from diffqr.autodiff.tape.rules import Part, Path, follow, numbered, writable
from diffqr.ops import Array

_BASIC = frozenset((int, slice, type(None), type(...)))
_ALL_STAYED = (None,)
_WANTED = [[(whole, value) for value in (False, True)] for whole in (False, True)]


def as_basic(key: Any) -> tuple[Any, ...] | None:
    """An index in the form that never gives a scalar, or None if it holds an array."""
    parts = key if type(key) is tuple else (key,)
    for part in parts:
        if type(part) not in _BASIC and not isinstance(part, np.integer):
            return None
    return parts if ... in parts else (*parts, ...)


class Read:
    """The part that has the values `out`."""

    __slots__ = ("out",)

    def __init__(self, out: Array) -> None:
        self.out = out

    def evaluate(self, whole: Array, path: Path | None, key: Any) -> Array:
        return self.out

    def edges(
        self, slots: list[Any], values: list[Any], out: Any, args: Any, kwargs: Any
    ) -> list[Edge]:
        return [(slots[0], _read, (), args, kwargs)]


def _read(xp: Any, g: Array, path: Path | None, key: Any) -> Part:
    return Part(path, key, g)


class Write:
    """Assigning to a part of `view`, or adding to it, in place."""

    __slots__ = ("adds", "stayed", "traced", "view", "xp")

    def __init__(self, xp: Any, view: Array, *, traced: bool, adds: bool) -> None:
        self.xp, self.view, self.traced, self.adds = xp, view, traced, adds
        self.stayed: Array | None = None

    def evaluate(self, whole: Array, value: Array, path: Path | None, key: Any) -> Array:
        xp, view = self.xp, self.view
        if self.adds:
            xp.memory.add_at(view, key, value)
            return whole
        if key is not None and self.traced and getattr(key, "dtype", None) != xp.bool:
            value, self.stayed = _last_of_each(xp, view, key, value)
        view[... if key is None else key] = value
        return whole

    def edges(
        self, slots: list[Any], values: list[Any], out: Any, args: Any, kwargs: Any
    ) -> list[Edge]:
        saved = _ALL_STAYED if self.stayed is None else (self.stayed,)
        wanted = _WANTED[slots[0] is not None][slots[1] is not None]
        return [(slots, written, saved, (*args, wanted, self.adds), kwargs)]


def _last_of_each(xp: Any, view: Array, key: Any, value: Array) -> tuple[Array, Array]:
    """For each entry that `key` names, the last value that is meant for it; and which those are.

    CuPy's assignment leaves any one of several, and need not leave the same one twice.
    """
    scratch = xp.empty(view.shape, dtype=xp.uint64, device=device(view))
    scratch[key] = 0
    shape = scratch[key].shape
    numbers = numbered(xp, shape, view)
    if isinstance(view, np.ndarray) or not hasattr(xp.maximum, "at"):
        scratch[key] = xp.astype(numbers, xp.uint64)
    else:
        xp.maximum.at(scratch, key, xp.astype(numbers, xp.uint64))
    last = xp.astype(scratch[key], numbers.dtype)
    if math.prod(value.shape) > 1:
        value = xp.broadcast_to(value, np.broadcast_shapes(value.shape, shape))
        if math.prod(value.shape) != math.prod(shape):
            raise ValueError(f"indexed assignment: cannot write shape {value.shape} into {shape}.")
        value = xp.reshape(xp.take(xp.reshape(value, (-1,)), xp.reshape(last, (-1,))), shape)
    return value, last == numbers


def written(
    xp: Any, g: Any, stayed: Array, path: Path | None, key: Any, wanted: Any, adds: bool
) -> tuple[Any, Array]:
    """The cotangents of the whole before a write, and of the value. `g` may be a `Total`."""
    total = part = None
    if wanted[0]:
        total = writable(xp, g, path)
        view = total.view(xp, path)
    else:
        view = follow(xp, path, g.dense() if g.shape is None else g)
    if wanted[1] and key is not None:
        part = view[key] if stayed is None else xp.where(stayed, view[key], 0.0)
    elif wanted[1]:
        part = xp.asarray(view, copy=True, device=device(view)) if wanted[0] else view
    if wanted[0] and not adds:
        view[... if key is None else key] = 0
    return total, part
