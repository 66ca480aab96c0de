"""Parts of an array, and cotangents that are changed part by part.

Indexing and indexed writes thereby cost what the part does, whatever the size of the whole.
"""

from __future__ import annotations

import operator
from collections.abc import Container
from typing import Any

from array_api_compat import device

from diffqr.ops import Array

Order = tuple[int, ...]
"""The axes of an array without gaps, from slowest to fastest."""


class Path:
    """The steps from an array to one of its views. Where there is no step, None stands for it.

    Attributes
    ----------
    before, function, args, kwargs
        The earlier steps and the last: a function of the namespace, or None for a basic index.
    order
        If a step is a reshape, the order that the array needs for each step to give a view.
    read_only
        The first function on the way whose result cannot be written to.
    """

    __slots__ = ("args", "before", "function", "kwargs", "order", "read_only")

    def __init__(self, before: Path | None, function: str | None, args: Any, kwargs: Any) -> None:
        self.before, self.function, self.args, self.kwargs = before, function, args, kwargs
        self.order: Order | None = None if before is None else before.order
        self.read_only: str | None = None if before is None else before.read_only

    def step(self, xp: Any, x: Array) -> Array:
        """The last step alone."""
        if self.function is None:
            return x[self.args]
        return operator.attrgetter(self.function)(xp)(x, *self.args, **self.kwargs)

    def steps(self, known: Container[Path] = ()) -> list[Path]:
        """The paths that lead to this one, and itself, after the last that is `known`."""
        steps, path = [self], self.before
        while path is not None and path not in known:
            steps.append(path)
            path = path.before
        return steps[::-1]


def follow(xp: Any, path: Path | None, x: Array, known: dict[Path, Array] | None = None) -> Array:
    """The view of `x` at the end of `path`. `known` gathers the views on the way."""
    if path is None:
        return x
    known = {} if known is None else known
    for step in path.steps(known):
        x = step.step(xp, x if step.before is None else known.setdefault(step.before, x))
    return x


class Total:
    """A cotangent in memory that only the backward pass holds, which it may thus write to."""

    __slots__ = ("array", "order", "views")
    shape = None  # unlike that of any slot

    def __init__(self, array: Array, order: Order | None) -> None:
        self.array, self.order = array, order
        self.views: dict[Path, Array] = {}

    def dense(self) -> Array:
        """The array, which is not written to again."""
        return self.array

    def view(self, xp: Any, path: Path | None) -> Array:
        """The view at the end of `path`."""
        return follow(xp, path, self.array, self.views)


class Part:
    """A cotangent that is zero outside ``follow(path)[key]``, where it has the sums of `values`.

    `key` is None for the whole view, and else holds index arrays.
    """

    __slots__ = ("key", "path", "values")
    shape = None

    def __init__(self, path: Path | None, key: Any, values: Array) -> None:
        self.path, self.key, self.values = path, key, values

    def added_to(self, xp: Any, earlier: Total | Array | None, like: Any) -> Total:
        """The sum with an `earlier` cotangent of an array like `like`."""
        if earlier is None:
            total = _zeros(xp, like, self.path, device(self.values))
        else:
            total = writable(xp, earlier, self.path)
        view = total.view(xp, self.path)
        if self.key is not None:
            xp.memory.add_at(view, self.key, self.values)
        elif earlier is None:
            view[...] = self.values
        else:
            view += self.values
        return total


def _zeros(xp: Any, like: Any, path: Path | None, place: Any) -> Total:
    axes = tuple(range(len(like.shape)))
    order = axes if path is None or path.order is None else path.order
    array = xp.zeros(tuple([like.shape[a] for a in order]), dtype=like.dtype, device=place)
    if order != axes:
        array = xp.permute_dims(array, tuple([order.index(a) for a in axes]))
    return Total(array, order)


def writable(xp: Any, g: Total | Array, path: Path | None) -> Total:
    """`g`, or else a copy, in which `path` leads to a view."""
    order = None if path is None else path.order
    if type(g) is Total:
        if order is None or order == g.order:
            return g
        g = g.array
    if order is None:
        return Total(xp.asarray(g, copy=True, device=device(g)), None)
    total = _zeros(xp, g, path, device(g))
    total.array[...] = g
    return total
