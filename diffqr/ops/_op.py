"""What an op declares, and what its formulas may call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from diffqr.ops._library import Library

Array: TypeAlias = Any
Arrays: TypeAlias = tuple[Array, ...]
Shape: TypeAlias = tuple[int, ...]
Options: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Rules:
    """The first derivatives of an op, written with ops so that they are differentiable too.

    An absent tangent or cotangent is None, and at least one is present. Complex cotangents are
    dL/dRe + i dL/dIm.

    Attributes
    ----------
    saved
        The names of the inputs and outputs that the rules read.
    pushforward
        ``(scope, saved, tangents, *options)``, giving one tangent per output.
    pullback
        ``(scope, saved, cotangents, wanted, *options)``, giving one cotangent per input; it may
        be None where `wanted` is false.
    """

    saved: tuple[str, ...]
    pushforward: Callable[..., Arrays]
    pullback: Callable[..., Arrays]


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A primitive, declared once for every backend.

    Operands share one dtype, device and batch shape. Options travel as a tuple, in the order of
    their declaration. An op is differentiated by its `rules`, else as its `stand_in`, else through
    its portable form.

    Attributes
    ----------
    name, inputs, outputs, options
        The signature. The first input is always present; those in `optional` may be None.
    shapes
        ``(*input_shapes, *options)``, giving the shapes of the outputs.
    portable
        ``(scope, *inputs, *options)``, giving new arrays without the core.
    plan
        The name of the core's plan, if there is one.
    plan_options
        ``(dtype_name, input_shapes, *options)``, giving the plan's options where they differ
        from the op's.
    stand_in
        ``(*options)``, giving an op and its options. That op takes the same inputs, its last
        outputs are this one's, and its first are what the rules need besides.
    linear
        The inputs in which the op is linear, jointly.
    conjugate_of
        The op that this one applies to the conjugate of its only input. They share a plan.
    """

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    shapes: Callable[..., tuple[Shape, ...]]
    portable: Callable[..., Arrays]
    options: Mapping[str, Any] = field(default_factory=dict)
    optional: tuple[str, ...] = ()
    plan: str | None = None
    plan_options: Callable[..., Mapping[str, Any]] | None = None
    rules: Rules | None = None
    stand_in: Callable[..., tuple[Op, Options]] | None = None
    linear: tuple[str, ...] = ()
    conjugate_of: Op | None = None

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def _saved_places(self) -> list[int]:
        assert self.rules is not None
        return [(self.inputs + self.outputs).index(name) for name in self.rules.saved]

    def saved(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Arrays:
        """The inputs and outputs of one call that the rules read."""
        return tuple(map((*inputs, *outputs).__getitem__, self._saved_places))


class Scope:
    """A library and a route: all that a formula needs to run other ops."""

    __slots__ = ("library", "route", "xp")

    def __init__(self, library: Library, route: str = "never") -> None:
        self.library = library
        self.route = route
        self.xp = library.xp

    def apply(self, op: Op, inputs: Arrays, options: Options = ()) -> Arrays:
        """Run `op` as a differentiable operation of the library."""
        return self.library.apply(op, inputs, options, self.route)
