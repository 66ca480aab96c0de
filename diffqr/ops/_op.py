"""What an op declares, and the list of all that are declared."""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from diffqr.core import Recipe
from diffqr.ops._spec import Array, Arrays, Options, Shape, Spec

OPS: dict[str, Op] = {}
"""Every op, by name. Making an `Op` enters it here."""

_watchers: list[Callable[[Op], None]] = []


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
        ``(scope, saved, tangents, *options)``, giving one tangent per output, and None for those
        that are not differentiable.
    pullback
        ``(scope, saved, cotangents, wanted, *options)``, giving one cotangent per input; it may
        be None where `wanted` is false.
    """

    saved: tuple[str, ...]
    pushforward: Callable[..., Arrays]
    pullback: Callable[..., Arrays]


class SplitForm(NamedTuple):
    """One way to run an op over a `Team`.

    Attributes
    ----------
    axis
        The letter of the axis that is split. Operands without it are the same on every device.
    run
        ``(team, values, op, options)``, giving the outputs.
    pullback
        ``(team, saved, cotangents, options)``, giving the inputs' cotangents. With it, all
        derivatives come from the op's rules, and not from the steps of `run`.
    """

    axis: str
    run: Callable[..., Sequence[Any]]
    pullback: Callable[..., Sequence[Any]] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A primitive, declared once for every backend.

    Operands share a device and a batch shape. Options travel as a tuple, in the order of their
    declaration. An op is differentiated by its `rules`, else as its `stand_in`, else through its
    portable form. A *function of the call* takes lengths by their letters and options by their
    names, as in ``lambda m, n, mode, **_: ...``.

    Attributes
    ----------
    inputs, outputs
        The first input is always present, and has the working dtype.
    portable
        ``(scope, *inputs, *options)``, giving new arrays without the core.
    options
        The type of each.
    defaults
        The values of the last options, in stored programs that are older than they are.
    sizes
        A function of the call, giving the lengths of the axes that no input has.
    requires
        What else the lengths must meet: in words, and as a function of the call.
    recipes
        The core's, for "cuda" and for "cpu".
    core_optional
        Whether a device without a recipe takes the portable form even on the route "always".
    plan_options
        A function of the call and of `dtype`, giving the recipes' options if they are not the op's.
    stand_in
        ``(*options)``, giving an op and its options. That op takes the same inputs, its last
        outputs are this one's, and its first are what the rules need besides.
    linear
        The inputs in which the op is linear, jointly.
    free
        A function of the call, giving the letters of axes whose slices the op takes one by one.
        Where a batch shares the inputs without such an axis, it goes through as one wider call.
    split_forms
        A function of the call, giving the ways in which its matrices may be split over devices.
    conjugate_of
        The op that this one applies to the conjugate of its only input. They share recipes.
    composite
        Whether the portable form only calls other ops, which then take the caller's route.
    column_major
        Whether LAPACK gives its results column-major, so that an eager call may leave them so.
    """

    name: str
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    portable: Callable[..., Arrays]
    options: Mapping[str, Any] = field(default_factory=dict)
    defaults: Options = ()
    sizes: Callable[..., Mapping[str, int]] | None = None
    requires: tuple[str, Callable[..., bool]] | None = None
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    core_optional: bool = False
    plan_options: Callable[..., Mapping[str, Any]] | None = None
    rules: Rules | None = None
    stand_in: Callable[..., tuple[Op, Options]] | None = None
    linear: tuple[str, ...] = ()
    free: Callable[..., str] | None = None
    split_forms: Callable[..., Sequence[SplitForm]] | None = None
    conjugate_of: Op | None = None
    composite: bool = False
    column_major: bool = False

    saved_places: tuple[int, ...] = field(init=False)  # among the inputs and then the outputs
    vector_places: tuple[int, ...] = field(init=False)  # of the inputs that may be vectors
    constant_places: tuple[int, ...] = field(init=False)  # of the outputs that are `constant`

    def __post_init__(self) -> None:
        if self.name in OPS:
            raise ValueError(f"An op named {self.name} is declared already. Choose another name.")
        names = [spec.name for spec in self.inputs + self.outputs]
        saved = () if self.rules is None else tuple(map(names.index, self.rules.saved))
        vectors = tuple(i for i, spec in enumerate(self.inputs) if spec.vector)
        constants = tuple(i for i, spec in enumerate(self.outputs) if spec.constant)
        vars(self).update(saved_places=saved, vector_places=vectors, constant_places=constants)
        OPS[self.name] = self
        for watcher in _watchers:
            watcher(self)

    def __repr__(self) -> str:
        return self.name

    def named(self, options: Options) -> dict[str, Any]:
        """The options by name."""
        return {name: options[i] for i, name in enumerate(self.options)}

    def axes(self, options: Options) -> list[str]:
        """The letters of each input, and then of each output."""
        return [
            spec.axes if isinstance(spec.axes, str) else spec.axes(**self.named(options))
            for spec in self.inputs + self.outputs
        ]

    def input_axes(self, options: Options) -> list[str]:
        """The letters of each input."""
        return self.axes(options)[: len(self.inputs)]

    def output_axes(self, options: Options) -> list[str]:
        """The letters of each output."""
        return self.axes(options)[len(self.inputs) :]

    def batch_rank(self, first: Shape, options: Options) -> int:
        """The number of batch axes, given the shape of the first input."""
        return len(first) - len(self.axes(options)[0])

    def describe(self, shapes: Sequence[Shape | None], options: Options) -> dict[str, Any]:
        """The arguments of a function of the call, given the shapes of inputs that fit."""
        call: dict[str, Any] = self.named(options)
        for shape, axes in zip(shapes, self.input_axes(options), strict=True):
            for i, letter in enumerate("" if shape is None else axes):
                if shape is not None and letter not in call:
                    call[letter] = shape[i - len(axes)]
        if self.sizes is not None:
            call.update(self.sizes(**call))
        return call

    def fits(self, shapes: Sequence[Shape | None], options: Options) -> bool:
        """Whether the inputs' core axes are there, and have lengths that the op takes."""
        pairs = [
            (s, a) for s, a in zip(shapes, self.input_axes(options), strict=True) if s is not None
        ]
        if any([len(shape) < len(axes) for shape, axes in pairs]):
            return False
        call = self.describe(shapes, options)
        for shape, axes in pairs:
            if any([shape[i - len(axes)] != call[letter] for i, letter in enumerate(axes)]):
                return False
        return self.requires is None or self.requires[1](**call)

    def shapes(self, shapes: Sequence[Shape | None], options: Options) -> tuple[Shape, ...]:
        """The shapes of the outputs, given those of the inputs."""
        call, first = self.describe(shapes, options), shapes[0]
        assert first is not None
        batch = tuple(first[: self.batch_rank(first, options)])
        outputs = self.output_axes(options)
        return tuple([(*batch, *[call[letter] for letter in axes]) for axes in outputs])

    def saved(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Arrays:
        """The inputs and outputs of one call that the rules read."""
        return tuple(map((*inputs, *outputs).__getitem__, self.saved_places))


def watch_ops(watcher: Callable[[Op], None]) -> None:
    """Call `watcher` on every op, now and as more are declared."""
    _watchers.append(watcher)
    for op in list(OPS.values()):
        watcher(op)


def all_recipes(kind: str) -> list[Recipe]:
    """Those of every op, for "cuda" or "cpu"."""
    return [op.recipes[kind] for op in OPS.values() if kind in op.recipes]


def shapes_of(arrays: Sequence[Array]) -> list[Shape | None]:
    """The shape of each array, and None for an absent one."""
    return [None if x is None else tuple(x.shape) for x in arrays]


def _find(name: str) -> Op:
    return OPS[name]


# Ops are compared by identity, so one that is sent to another process travels as its name.
copyreg.pickle(Op, lambda op: (_find, (op.name,)))
