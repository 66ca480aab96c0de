"""One call of a user's pair of functions, as a `Rule` of arrays.

The *inputs* are the floating arrays of the arguments. The *results* are those of the output, and
then the *intermediates*: the floating arrays that `forward` saves and that are neither.
"""

from collections.abc import Callable, Sequence
from typing import Any

from diffqr.autodiff._dtypes import Kind, dtype_kind
from diffqr.autodiff._engine import Engine
from diffqr.autodiff._invocation import Nest, as_vector, describe
from diffqr.autodiff._nests import flatten
from diffqr.autodiff._outline import Home, Outline
from diffqr.autodiff.custom._rule import Rule
from diffqr.backends._masks import merge, pick
from diffqr.ops import Array, Arrays

Function = Callable[..., Any]


def _library(engine: Engine) -> Any:
    """The module with that library's `constant`, `stamp` and `attach`."""
    if engine.backend.name == "torch":
        from diffqr.autodiff.custom import _torch

        return _torch
    if engine.backend.name == "jax":
        from diffqr.autodiff.custom import _jax

        return _jax
    from diffqr.autodiff.custom import _tape

    return _tape


class _Split:
    """The arrays of a nest, as those that are `smooth` and the others. Numbers stay in the nest."""

    def __init__(self, nest: Nest, smooth: Sequence[bool]) -> None:
        self.nest, self.smooth, self.exact = nest, smooth, [not use for use in smooth]

    def value(self, smooth: Sequence[Array], exact: Sequence[Array]) -> Any:
        return self.nest.value(merge(self.smooth, smooth, merge(self.exact, exact)))


def _split(home: Home, name: str, nest: Any, *, smooth: bool = True) -> tuple[Arrays, _Split]:
    leaves, layout = flatten(nest, f"custom_vjp: {name}")
    mask = [home.is_array(x) for x in leaves]
    pairs = zip(pick(mask, layout.paths(name)), pick(mask, leaves), strict=True)
    arrays = tuple([home.array(path, x) for path, x in pairs])
    floating = [smooth and dtype_kind(x.dtype) is not Kind.EXACT for x in arrays]
    return arrays, _Split(Nest(leaves, layout, mask), floating)


def _is_setting(x: Any) -> bool:
    """Whether such a leaf cannot hide a value that has a derivative."""
    return x is None or isinstance(x, (int, str)) or "dtype" in type(x).__name__.lower()


def _any(cotangents: Arrays) -> bool:
    return any([g is not None for g in cotangents])


class Call:
    """It keeps no array: those that the rule reads pass through the library's `attach`.

    With `once`, no second derivative can follow.
    """

    def __init__(self, forward: Function, backward: Function, *, once: bool = False) -> None:
        self.forward, self.backward, self.once = forward, backward, once

    def _pair(self, args: Any) -> Any:
        result = self.forward(*args)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(
                f"custom_vjp: forward must return a pair (output, saved), got {describe(result)}."
            )
        return result

    def run(self, args: tuple[Any, ...]) -> Any:
        """The output, with the rule attached."""
        home = Home("custom_vjp", flatten(args, "custom_vjp: args")[0])
        self.engine, library = home.engine, _library(home.engine)
        arrays, self.args = _split(home, "args", args)
        copies = tuple([library.constant(home.engine, x) for x in arrays])
        stamps = [library.stamp(x) for x in copies]
        output, saved = self._pair(self.args.nest.value(copies))
        inputs = pick(self.args.smooth, arrays)
        if not inputs:
            return output
        outline = Outline("custom_vjp", "output", output)
        returned, self.output = _split(home, "output", outline.value(home.arrays(outline)))
        outputs = pick(self.output.smooth, returned)
        stored, self.saved = _split(home, "saved", saved, smooth=not self.once)
        self.hidden = None if self.once else self._find_hidden()
        self.inputs = [(tuple(x.shape), x.dtype) for x in inputs]
        self.outputs = [(tuple(y.shape), y.dtype) for y in outputs]

        # A saved array may be an output, or an input that forward has not written to.
        pairs = zip(copies, stamps, strict=True)
        intact = [x if old is not None and library.stamp(x) is old else None for x, old in pairs]
        known = [*pick(self.args.smooth, intact), *outputs]
        self.places, self.intermediate = [], []
        for x in pick(self.saved.smooth, stored):
            places = [i for i, y in enumerate(known) if x is y]
            self.places.append(places[0] if places else len(known))
            self.intermediate.append(not places)
            known += [] if places else [x]

        needs_args = any(self.intermediate) or self.hidden is not None
        self.keeps = [
            i in self.places or (needs_args and i < len(inputs)) for i in range(len(known))
        ]
        constants = pick(self.saved.exact, stored)
        constants += pick(self.args.exact, arrays) if needs_args else ()
        rule = Rule(len(inputs), self.keeps, self._pull, once=self.once)
        results = library.attach(home.engine, rule, inputs, tuple(known[len(inputs) :]), constants)
        return self.output.value(results[: len(outputs)], pick(self.output.exact, returned))

    def _find_hidden(self) -> str | None:
        """A saved object, such as a function or a float, that may depend on the inputs."""
        saved, given = self.saved.nest, self.args.nest.others
        for path, x in zip(saved.layout.paths("saved"), saved.others, strict=True):
            if not _is_setting(x) and not any([x is y for y in given]):
                return f"a {describe(x)} in {path}"
        return None

    def _pull(self, kept: Arrays, cotangents: Arrays) -> Arrays:
        start, end = sum(self.keeps), sum(self.keeps) + sum(self.saved.exact)
        known, count = merge(self.keeps, kept[:start]), len(self.outputs)
        inputs, gradients = known[: len(self.inputs)], (None,) * len(self.inputs)
        if _any(cotangents[:count]):
            smooth = [self.engine.copy(known[i]) for i in self.places]
            exact = [self.engine.copy(x) for x in kept[start:end]]
            gradients = self._by_backward(self.saved.value(smooth, exact), cotangents[:count])
        if self.hidden is not None and _any(gradients):
            gradients = self._as_final(inputs, gradients)
        if not _any(cotangents[count:]):
            return gradients
        more = self._by_forward(inputs, kept[end:], cotangents[count:])
        return tuple([h if g is None else g + h for g, h in zip(gradients, more, strict=True)])

    def _by_backward(self, saved: Any, cotangents: Arrays) -> Arrays:
        engine, args = self.engine, self.args.nest
        device = [engine.backend.device(g) for g in cotangents if g is not None].pop()
        filled = [
            engine.xp.zeros(shape, dtype=dtype, device=device) if g is None else engine.copy(g)
            for g, (shape, dtype) in zip(cotangents, self.outputs, strict=True)
        ]
        cotangent = self.output.nest.derivative(merge(self.output.smooth, filled))
        result = self.backward(saved, cotangent)
        if not isinstance(result, (tuple, list)) or len(result) != len(args.layout.children):
            found = len(result) if isinstance(result, (tuple, list)) else describe(result)
            raise TypeError(
                "custom_vjp: backward must return a tuple with one cotangent for each argument, "
                f"so {len(args.layout.children)}, got {found}."
            )
        name = "custom_vjp: backward(...)"
        named = list(zip(args.layout.paths(name), args.layout.match(name, result), strict=True))
        pairs = zip(pick(self.args.smooth, pick(args.mask, named)), self.inputs, strict=True)
        gradients = []
        for (path, g), (shape, dtype) in pairs:
            gradients.append(as_vector(engine, path, g, shape, dtype, device))
        return tuple(gradients)

    def _by_forward(self, inputs: Arrays, exact: Arrays, cotangents: Arrays) -> Arrays:
        """Only a second derivative reaches an intermediate. It takes that of forward's own code."""
        copy, saved = self.engine.copy, self.saved.nest

        def intermediates(*xs: Array) -> tuple[Arrays, Arrays]:
            again = self._pair(self.args.value([*map(copy, xs)], [*map(copy, exact)]))[1]
            stored = pick(saved.mask, saved.layout.match_exactly("custom_vjp: saved", again))
            return pick(self.intermediate, pick(self.saved.smooth, stored)), ()

        return self.engine.vjp(intermediates, inputs, once=True)[1](cotangents)

    def _as_final(self, inputs: Arrays, gradients: Arrays) -> Arrays:
        """`gradients`, whose own derivative is an error."""
        message = (
            "custom_vjp: a second derivative needs all that forward saves as arrays, got "
            f"{self.hidden}. Save the arrays that it comes from."
        )

        def refuse(kept: Arrays, cotangents: Arrays) -> Arrays:
            raise TypeError(message)

        given = [g is not None for g in gradients]
        rule = Rule(len(inputs), [False] * (len(inputs) + sum(given)), refuse, refusal=message)
        attach = _library(self.engine).attach
        return merge(given, attach(self.engine, rule, inputs, pick(given, gradients), ()))
