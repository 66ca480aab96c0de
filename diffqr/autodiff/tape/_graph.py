"""Recording operations in order, and going back over them.

The state of an array is a plain array or an immutable `Tracer`. A tracer's value is a state again,
of an enclosing tape, so each derivative in a nest sees only its own level.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from diffqr.autodiff.tape.rules import TAKE_UNIFORM, Uniform, dense, fit
from diffqr.ops import Array

Edge = tuple[Any, Callable[..., Any], Sequence[Any], Sequence[Any], dict[str, Any]]
"""``(slot, rule, saved, args, kwargs)``. The slot's cotangent grows by
``rule(xp, g, *saved, *args, **kwargs)``. A list of slots gets one cotangent each."""

Node = tuple[Any, Sequence[Edge]]
"""The slot of a result, or a list of them, and the edges to its operands."""

_levels = itertools.count()
_level, _slot = operator.attrgetter("level"), operator.attrgetter("slot")


class Tape:
    """The operations of one differentiated call. Once it is closed, its tracers are constants."""

    __slots__ = ("level", "nested", "nodes", "open")

    def __init__(self) -> None:
        self.level = next(_levels)
        self.nodes: list[Node] = []
        self.open = True
        self.nested = False  # whether a saved value may be an enclosing tape's tracer

    def close(self) -> list[Node]:
        """Hand over the nodes, so that an array which outlives the call does not keep them."""
        nodes, self.nodes, self.open = self.nodes, [], False
        return nodes


class Slot:
    """Where a cotangent gathers. It holds no data, so the tape keeps only what rules read."""

    __slots__ = ("dtype", "shape", "tape")

    def __init__(self, tape: Tape, array: Array) -> None:
        self.tape = tape
        self.shape = array.shape
        self.dtype = array.dtype


class Tracer:
    """A value that depends on the inputs of `tape`. `array` is the plain array under all levels."""

    __slots__ = ("array", "slot", "value")

    def __init__(self, tape: Tape, value: Any) -> None:
        self.value = value
        if type(value) is Tracer:
            tape.nested = True
            value = value.array
        self.array: Array = value
        self.slot = Slot(tape, value)


class Primitive(Protocol):
    """A function of plain arrays that can say how cotangents cross it."""

    @property
    def evaluate(self) -> Callable[..., Any]:
        """The function itself."""

    def edges(
        self, slots: list[Any], values: list[Any], out: Any, args: Any, kwargs: Any
    ) -> Sequence[Edge]:
        """The edges of one call. A constant operand has None for its slot."""


def live(state: Any) -> Any:
    """`state` without the levels that have closed."""
    while type(state) is Tracer and not state.slot.tape.open:
        state = state.value
    return state


def bare(state: Any) -> Any:
    """`state` without any level."""
    return state.array if type(state) is Tracer else state


def bind(primitive: Primitive, states: list[Any], args: Any, kwargs: Any) -> Any:
    """Evaluate `primitive`, and record it on every open tape that an operand belongs to."""
    tape, values = None, []
    slots: list[Slot | None] = []
    for state in states:
        if type(state) is not Tracer:
            slots.append(None)
            values.append(state)
            continue
        slot = state.slot
        if tape is None and slot.tape.open:
            tape = slot.tape
        if slot.tape is not tape or state.value is not state.array:
            return _bind_levels(primitive, list(map(live, states)), args, kwargs)
        slots.append(slot)
        values.append(state.array)
    out = primitive.evaluate(*values, *args, **kwargs)
    if tape is None:
        return out
    return record(tape, out, primitive.edges(slots, values, out, args, kwargs))


def _bind_levels(primitive: Primitive, states: list[Any], args: Any, kwargs: Any) -> Any:
    """`bind` for states of any open levels: the innermost records, and the others evaluate."""
    tapes = [x.slot.tape for x in states if type(x) is Tracer]
    if not tapes:
        return primitive.evaluate(*states, *args, **kwargs)
    tape = max(tapes, key=_level)
    slots = [x.slot if type(x) is Tracer and x.slot.tape is tape else None for x in states]
    values = [x if slot is None else x.value for x, slot in zip(states, slots, strict=True)]
    tape.nested = tape.nested or Tracer in map(type, values)
    out = bind(primitive, values, args, kwargs)
    return record(tape, out, primitive.edges(slots, values, out, args, kwargs))


def record(tape: Tape, out: Any, edges: Sequence[Edge]) -> Any:
    """The tracer of a result with these `edges`, or a tuple of them."""
    if not isinstance(out, tuple):
        tracer = Tracer(tape, out)
        tape.nodes.append((tracer.slot, edges))
        return tracer
    tracers = tuple(map(Tracer, itertools.repeat(tape), out))
    tape.nodes.append((list(map(_slot, tracers)), edges))
    return getattr(out, "_make", tuple)(tracers)


def _accumulate(xp: Any, cotangents: dict[Slot, Array], slot: Slot | None, g: Array) -> None:
    """Add `g` to the cotangent of `slot`, undoing any broadcasting and promotion."""
    if slot is None or g is None:
        return
    if g.shape != slot.shape or g.dtype != slot.dtype:
        g = fit(xp, dense(g), slot)
    earlier = cotangents.get(slot)
    cotangents[slot] = g if earlier is None else dense(earlier) + dense(g)


def sweep(
    xp: Any,
    nodes: Iterable[Node],
    sinks: Sequence[Slot | None],
    seeds: Sequence[Array],
    lift: Callable[[Any], Any] | None,
) -> dict[Slot, Array]:
    """The cotangents that `seeds` at `sinks` give the inputs, over `nodes` given last to first.

    `lift` turns saved states into arrays that record, for the sake of an enclosing tape.
    """
    cotangents: dict[Slot, Array] = {}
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
            if type(g) is Uniform and rule not in TAKE_UNIFORM:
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
