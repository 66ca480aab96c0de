"""Recording operations in order, and going back over them.

The state of an array is a plain array or an immutable `Tracer`. A tracer's value is a state again,
of an enclosing tape, so each derivative in a nest sees only its own level.
"""

from __future__ import annotations

import itertools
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


class Tape:
    """The operations of one differentiated call. Once it is closed, its tracers are constants."""

    __slots__ = ("level", "nested", "nodes", "open")

    def __init__(self) -> None:
        self.level = next(_levels)
        self.nodes: list[Node] = []
        self.open = True
        self.nested = False  # whether a saved value may be an enclosing tape's tracer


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

    evaluate: Callable[..., Any]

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
    tape, values = None, states[:]
    for i, state in enumerate(states):
        if type(state) is Tracer:
            if not state.slot.tape.open:
                state = values[i] = live(state)
                if type(state) is not Tracer:
                    continue
            if tape is None or state.slot.tape.level > tape.level:
                tape = state.slot.tape
    if tape is None:
        return primitive.evaluate(*values, *args, **kwargs)

    slots: list[Any] = [None] * len(values)
    nested = False
    for i, state in enumerate(values):
        if type(state) is Tracer:
            if state.slot.tape is tape:
                slots[i] = state.slot
                state = values[i] = state.value
            nested = nested or type(state) is Tracer
    if nested:
        tape.nested = True
        out = bind(primitive, values, args, kwargs)
    else:
        out = primitive.evaluate(*values, *args, **kwargs)

    edges = primitive.edges(slots, values, out, args, kwargs)
    if not isinstance(out, tuple):
        tracer = Tracer(tape, out)
        tape.nodes.append((tracer.slot, edges))
        return tracer
    tracers = [Tracer(tape, y) for y in out]
    tape.nodes.append(([tracer.slot for tracer in tracers], edges))
    return getattr(out, "_make", tuple)(tracers)


def accumulate(xp: Any, cotangents: dict[Slot, Array], slot: Slot | None, g: Array) -> None:
    """Add `g` to the cotangent of `slot`, undoing any broadcasting and promotion."""
    if slot is None or g is None:
        return
    if g.shape != slot.shape or g.dtype != slot.dtype:
        g = fit(xp, dense(g), slot)
    earlier = cotangents.get(slot)
    cotangents[slot] = g if earlier is None else dense(earlier) + dense(g)


def sweep(
    xp: Any, nodes: Iterable[Node], cotangents: dict[Slot, Array], lift: Callable[[Any], Any] | None
) -> None:
    """Move `cotangents` from results to operands, over `nodes` given last to first.

    `lift` turns saved states into arrays that record, for the sake of an enclosing tape.
    """
    g: Any
    for out, edges in nodes:
        if type(out) is Slot:
            if (g := cotangents.pop(out, None)) is None:
                continue
        else:
            g = tuple([dense(cotangents.pop(slot, None)) for slot in out])
            if all(part is None for part in g):
                continue
        for slot, rule, saved, args, kwargs in edges:
            if type(g) is Uniform and rule not in TAKE_UNIFORM:
                g = g.dense()
            result = rule(xp, g, *(saved if lift is None else map(lift, saved)), *args, **kwargs)
            if type(g) is Uniform and id(result) in map(id, saved):
                result = g.dense() * result  # a gradient never shares the memory of a value
            if type(slot) is Slot:
                accumulate(xp, cotangents, slot, result)
            else:
                for one, part in zip(slot, result, strict=True):
                    accumulate(xp, cotangents, one, part)
