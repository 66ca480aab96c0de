"""The backward pass."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from diffqr.autodiff.tape._graph import Node, Slot
from diffqr.autodiff.tape._indexing import written
from diffqr.autodiff.tape.rules import TAKE_UNIFORM, Part, Total, Uniform, fit
from diffqr.ops import Array

# The cotangents that are no arrays, and the rules that take them.
_TAKERS: dict[type, frozenset[Any]] = {Uniform: TAKE_UNIFORM, Total: frozenset([written])}


def dense(g: Any) -> Array:
    """Any cotangent, as an array or None."""
    return g.dense() if type(g) in _TAKERS else g


def _accumulate(xp: Any, cotangents: dict[Slot, Any], slot: Slot | None, g: Any) -> None:
    """Add `g` to the cotangent of `slot`, undoing any broadcasting and promotion."""
    if slot is None or g is None:
        return
    earlier = cotangents.get(slot)
    if g.shape != slot.shape or g.dtype != slot.dtype:
        if type(g) is Part:
            earlier = earlier.dense() if type(earlier) is Uniform else earlier
            cotangents[slot] = g.added_to(xp, earlier, slot)
            return
        if type(g) is not Total:
            g = fit(xp, dense(g), slot)
        elif earlier is not None:
            cotangents[slot], earlier, g = g, g, earlier
    if earlier is None:
        cotangents[slot] = g
    elif type(earlier) is Total:
        earlier.array += dense(g)
    else:
        cotangents[slot] = dense(earlier) + dense(g)


def sweep(
    xp: Any,
    nodes: Iterable[Node],
    sinks: Sequence[Slot | None],
    seeds: Sequence[Array],
    lift: Callable[[Any], Any] | None,
) -> dict[Slot, Any]:
    """The cotangents that `seeds` at `sinks` give the inputs, over `nodes` given last to first.

    `lift` turns saved states into arrays that record, for the sake of an enclosing tape.
    """
    cotangents: dict[Slot, Any] = {}
    g: Any
    for sink, g in zip(sinks, seeds, strict=True):
        _accumulate(xp, cotangents, sink, g)
    for out, edges in nodes:
        if type(out) is Slot:
            if (g := cotangents.pop(out, None)) is None:
                continue
        elif cotangents.keys().isdisjoint(out):
            continue
        else:
            g = tuple(map(dense, map(cotangents.pop, out, itertools.repeat(None))))
        for slot, rule, saved, args, kwargs in edges:
            if type(g) in _TAKERS and rule not in _TAKERS[type(g)]:
                g = g.dense()
            result = rule(xp, g, *(saved if lift is None else map(lift, saved)), *args, **kwargs)
            if type(g) is Uniform and saved and id(result) in map(id, saved):
                result = g.dense() * result  # a gradient never shares the memory of a value
            if type(slot) is Slot:
                _accumulate(xp, cotangents, slot, result)
            else:
                for one, part in zip(slot, result, strict=True):
                    _accumulate(xp, cotangents, one, part)
    return cotangents
