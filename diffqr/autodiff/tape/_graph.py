"""Recording operations in order.

The state of an array is a plain array or an immutable `Tracer`. A tracer's value is a state again,
of an enclosing tape, so each derivative in a nest sees only its own level.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from diffqr.autodiff.tape._kept import Kept
from diffqr.ops import Array

Edge = tuple[Any, Callable[..., Any], Sequence[Any], Sequence[Any], dict[str, Any]]
"""``(slot, rule, saved, args, kwargs)``. The slot's cotangent grows by
``rule(xp, g, *saved, *args, **kwargs)``. A list of slots gets one cotangent each."""

Node = tuple[Any, Sequence[Edge]]
"""The slot of a result, or a list of them, and the edges to its operands."""

NO_KEYWORDS: dict[str, Any] = {}
"""Shared by edges. Each object that a tape holds gives Python's collector more to do."""

_levels = itertools.count()
_level, _slot = operator.attrgetter("level"), operator.attrgetter("slot")


class Tape:
    """The operations of one differentiated call. Once it is closed, its tracers are constants."""

    __slots__ = ("level", "nested", "nodes", "open", "operands", "outlived")

    def __init__(self, *, outlived: bool = False) -> None:
        self.level = next(_levels)
        self.nodes: list[Node] = []
        self.open = True
        self.nested = False  # whether a saved value may be an enclosing tape's tracer
        self.outlived = outlived  # whether the caller runs again before the last backward pass
        self.operands: Kept | None = None

    def kept(self) -> Kept:
        """The plain arrays that its rules read."""
        if self.operands is None:
            self.operands = Kept()
        return self.operands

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


def rebase(state: Any, array: Array) -> Any:
    """`state` over another plain array, which has the same values."""
    state = live(state)
    if type(state) is not Tracer:
        return array
    twin = Tracer.__new__(Tracer)
    twin.array, twin.slot, twin.value = array, state.slot, rebase(state.value, array)
    return twin


def open_tapes(states: Sequence[Any]) -> list[Tape]:
    """The tapes on which an operation of `states` is recorded, some perhaps twice."""
    tapes = []
    for state in states:
        while type(state) is Tracer:
            if state.slot.tape.open:
                tapes.append(state.slot.tape)
            state = state.value
    return tapes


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
