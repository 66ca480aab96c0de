"""Nests of tuples, lists, dicts, dataclasses and structured operands, and their leaves."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from diffqr.frontend._form import Form, apply_flags, backend_of, triangle
from diffqr.frontend.structured import _classes as _structured
from diffqr.frontend.structured._classes import Structured
from diffqr.ops import Array


def _is_dataclass(x: Any) -> bool:
    return hasattr(type(x), "__dataclass_fields__") and not isinstance(x, Structured)


def _items(x: Any) -> dict[Any, Any] | None:
    """The children of a container by their keys, or None for any other object."""
    if isinstance(x, (tuple, list)):
        return dict(enumerate(x))
    if isinstance(x, dict):
        return dict(x)
    if not _is_dataclass(x):
        return None
    names = [field.name for field in dataclasses.fields(x) if hasattr(x, field.name)]
    return {name: getattr(x, name) for name in [*names, *getattr(x, "__dict__", ())]}


def _builder(x: Any) -> Callable[[dict[Any, Any]], Any]:
    """A function that makes a container like `x` from children, and does not hold `x`."""
    kind: Any = type(x)
    if kind is tuple or kind is list:
        return lambda items: kind(items.values())
    if isinstance(x, defaultdict):
        factory = x.default_factory
        return lambda items: kind(factory, items)
    if isinstance(x, dict):
        return kind
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return lambda items: kind(*items.values())
    if isinstance(x, (tuple, list)):
        return lambda items: kind(list(items.values()))

    def build(items: dict[Any, Any]) -> Any:
        # No constructor runs, since a gradient need not pass its checks.
        new = object.__new__(kind)
        for name, value in items.items():
            object.__setattr__(new, name, value)
        return new

    return build


def _varying_part(base: Array, form: Form) -> Array:
    """`base`, with zeros for the entries that a triangle does not read."""
    if form.structure not in ("upper", "lower"):
        return base
    xp, offset = backend_of(base).xp, int(form.unit_diagonal)
    return xp.triu(base, k=offset) if form.structure == "upper" else xp.tril(base, k=-offset)


class Layout:
    """A nest without its leaves, which are appended to `leaves` as it is made.

    With `densify`, a structured operand is taken for the plain array that it stands for.
    """

    def __init__(self, nest: Any, leaves: list[Any], densify: bool) -> None:
        self.name = type(nest).__name__
        self.form: Form | None = None
        self.children: dict[Any, Layout] | None = None
        before, items = len(leaves), _items(nest)
        if items is not None:
            for key, x in items.items():
                items[key] = Layout(x, leaves, densify)
            self.children = items
            self.build = _builder(nest)
        elif not isinstance(nest, Structured):
            leaves.append(nest)
        elif densify:
            leaves.append(nest.to_dense())
        else:
            base, self.form = _structured.flatten(nest)
            leaves.append(base)
        self.count = len(leaves) - before

    def rebuild(self, leaves: Sequence[Any], *, derivative: bool = False) -> Any:
        """A new nest of `leaves`, which may be the `derivative` of the original's."""
        return self._rebuild(iter(leaves), derivative)

    def _rebuild(self, leaves: Iterator[Any], derivative: bool) -> Any:
        if self.children is not None:
            return self.build({k: c._rebuild(leaves, derivative) for k, c in self.children.items()})
        leaf, form = next(leaves), self.form
        if form is None or leaf is None:
            return leaf
        if derivative:
            leaf, form = _varying_part(leaf, form), form.tangent()
        return _structured.rebuild(leaf, form)

    def match(self, what: str, nest: Any, *, in_place: bool = False) -> list[Any]:
        """The leaves of a nest of derivatives, where None may stand for any part.

        With `in_place`, they must be the nest's own arrays, so that writing to them changes it.
        """
        if nest is None:
            return [None] * self.count
        items = _items(nest)
        if self.children is None:
            if items is not None:
                raise TypeError(f"{what} must be an array, got {type(nest).__name__}.")
            return [self._leaf(what, nest, in_place)]
        if items is None or set(items) != set(self.children):
            keys = "" if items is None else f" with {list(items)}"
            raise TypeError(
                f"{what} must be a {self.name} with the entries {list(self.children)}, "
                f"got {type(nest).__name__}{keys}."
            )
        return [
            leaf
            for key, child in self.children.items()
            for leaf in child.match(f"{what}[{key!r}]", items[key], in_place=in_place)
        ]

    def _leaf(self, what: str, x: Any, in_place: bool) -> Any:
        form, given = self.form, x.form if isinstance(x, Structured) else None
        if form is None and (given is None or not in_place):
            return x if given is None else x.to_dense()
        if form is not None and given is not None:
            if given == form.tangent() and in_place:
                return x.base
            diagonals = (form.structure == "diagonal", given.structure == "diagonal")
            if triangle(form) == triangle(given) and diagonals[0] == diagonals[1] and not in_place:
                entries = x.data if diagonals[0] else x.to_dense()
                return _varying_part(apply_flags(entries, form), form)
        expected = "a plain array" if form is None else f"a structured operand, as {form.tangent()}"
        raise TypeError(f"{what} must be {expected}, got {given or type(x).__name__}.")


def flatten(nest: Any, *, densify: bool = False) -> tuple[list[Any], Layout]:
    """The leaves of `nest`, and the rest of it."""
    leaves: list[Any] = []
    return leaves, Layout(nest, leaves, densify)
