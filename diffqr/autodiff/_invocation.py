"""One call of a function of nests, as a function of floating arrays alone."""

from collections.abc import Callable, Sequence
from typing import Any

from diffqr.autodiff._arrays import find_engine, first_array, number_dtype
from diffqr.autodiff._dtypes import Kind, dtype_kind, is_numpy_scalar, number_kind
from diffqr.autodiff._engine import Engine
from diffqr.autodiff._nests import Tree, flatten
from diffqr.autodiff._webs import Web, unravel
from diffqr.backends import find_backend
from diffqr.backends._datum import scalar
from diffqr.backends._masks import merge, pick
from diffqr.backends._registry import is_dtensor
from diffqr.frontend._form import backend_of
from diffqr.frontend.checks._operands import Operands
from diffqr.ops import Array, Arrays, Shape


class Nest:
    """A nest, and which of its leaves go through the engine. It holds the others."""

    def __init__(self, leaves: Sequence[Any], layout: Any, mask: Sequence[bool]) -> None:
        self.layout = layout  # a Tree, or a Web if it has no derivative
        self.mask = mask
        self.others = [None if use else x for use, x in zip(mask, leaves, strict=True)]

    def value(self, arrays: Arrays) -> Any:
        """The nest, with these `arrays`."""
        return self.layout.rebuild(merge(self.mask, arrays, self.others))

    def derivative(self, arrays: Sequence[Any]) -> Any:
        """The nest of derivatives, which has None for the other leaves."""
        return self.layout.rebuild(merge(self.mask, arrays), derivative=True)


class Invocation:
    """``f(*args, **kwargs)`` as a function of the arguments at `positions`.

    Attributes
    ----------
    primals
        The floating arrays of those arguments, with Python's scalars converted.
    inputs
        The tuple of those arguments.
    outputs, aux
        What `f` returned, once `flat` has run.
    """

    def __init__(
        self,
        function: str,
        f: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        positions: Sequence[int],
        *,
        like: Any,
        has_aux: bool = False,
        densify: bool = False,
    ) -> None:
        self.function, self.f, self.positions = function, f, positions
        self.has_aux, self.densify = has_aux, densify
        if not positions:
            raise TypeError(f"{function}: it needs at least one argument to differentiate by.")
        # An integer that is itself an argument is meant as a number; in a nest, as a setting.
        chosen = [float(args[i]) if type(args[i]) is int else args[i] for i in positions]
        leaves, layout = flatten(tuple(chosen), f"{function}: an argument")
        self.count = len(args)
        fixed: dict[int | str, Any] = {i: x for i, x in enumerate(args) if i not in positions}
        self.fixed: Web | None = None
        self.fixed_leaves: list[Any] = []
        if fixed or kwargs:
            self.fixed_leaves, self.fixed = unravel({**fixed, **kwargs}, pytrees=False)

        models = leaves if like is None else unravel(like)[0]
        if like is not None and all(find_backend(x) is None for x in models):
            raise TypeError(f"{function}: like must be an array, got {type(like).__name__}.")
        self.like = first_array(models)
        if like is None and is_numpy_scalar(self.like) and self.fixed:
            self.like = first_array(leaves + unravel(self.fixed_leaves)[0])
        engine = find_engine(self.like)
        assert engine is not None
        self.engine = engine

        self.given = leaves
        self.primals, self.inputs = self._split("an argument", leaves, layout)
        end = 0
        for position, x, child in zip(positions, chosen, self.arguments, strict=True):
            start, end = end, end + child.count
            if (start < end and not any(self.inputs.mask[start:end])) or not self.primals:
                raise TypeError(
                    f"{function}: argument {position} must hold floating arrays or scalars, by "
                    "themselves or in tuples, lists, dicts, dataclasses or pytrees, "
                    f"got {describe(x)}."
                )

    @property
    def arguments(self) -> list[Tree]:
        """The layout of each argument being differentiated."""
        return list((self.inputs.layout.children or {}).values())

    def _scalar(self, x: Any) -> Array:
        backend, like = self.engine.backend, self.like
        dtype = number_dtype(backend, number_kind(x), like)
        return scalar(backend, x, dtype, backend.device(like))

    def _adopt(self, what: str, x: Any) -> Array | None:
        """A leaf as a floating array of the engine, or None if it has no derivative."""
        engine = find_engine(x)
        if engine is not self.engine and is_numpy_scalar(x):
            x, engine = x.item(), None
        if engine is None:
            return self._scalar(x) if isinstance(x, (float, complex)) else None
        if dtype_kind(x.dtype) is Kind.EXACT:
            return None
        if engine is not self.engine:
            _require_library(self.engine, f"{self.function}: {what}", x)
        elif backend_of(x).storage(x) == "dense":
            return x
        return Operands(self.function, (what,), (x,), promote=False).arrays[0]

    def _split(self, what: str, leaves: list[Any], layout: Tree) -> tuple[Arrays, Nest]:
        arrays = [self._adopt(what, x) for x in leaves]
        mask = [x is not None for x in arrays]
        return pick(mask, arrays), Nest(leaves, layout, mask)

    def _private(self, leaves: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        engine, pairs = self.engine, zip(leaves, given, strict=True)
        return [engine.private(x, old) if find_engine(x) is engine else x for x, old in pairs]

    def flat(self, *primals: Array) -> tuple[Arrays, Arrays]:
        """Call the function on new containers and arrays, so that it cannot change the caller's."""
        inputs, fixed = self.inputs, self.fixed_leaves
        leaves = merge(inputs.mask, primals, inputs.others)
        chosen = inputs.layout.rebuild(self._private(leaves, self.given))
        kwargs = self.fixed.rebuild(self._private(fixed, fixed)) if self.fixed else {}
        kwargs.update(dict(zip(self.positions, chosen, strict=True)))
        args = [kwargs.pop(i) for i in range(self.count)]
        return self.collect(self.f(*args, **kwargs))

    def collect(self, result: Any) -> tuple[Arrays, Arrays]:
        """The floating outputs and the auxiliary arrays in what the function returned."""
        aux = None
        if self.has_aux:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise TypeError(
                    f"{self.function}: with has_aux=True, f must return a pair "
                    f"(output, aux), got {describe(result)}."
                )
            result, aux = result
        leaves, tree = flatten(result, f"{self.function}: the result", densify=self.densify)
        outputs, self.outputs = self._split("the result", leaves, tree)
        if not outputs:
            raise TypeError(
                f"{self.function}: f must return floating arrays, got {describe(result)}."
            )
        if not self.has_aux:
            return outputs, ()
        leaves, web = unravel(aux)
        self.aux = Nest(leaves, web, [find_engine(x) is self.engine for x in leaves])
        return outputs, pick(self.aux.mask, leaves)

    def vectors(self, what: str, part: Nest, nest: Any, arrays: Arrays) -> Arrays:
        """The tangents or cotangents in `nest`, each None or shaped and typed like its array."""
        what = f"{self.function}: {what}"
        given = pick(part.mask, part.layout.match(what, nest))
        engine = self.engine
        return tuple(
            [
                as_vector(engine, what, v, tuple(x.shape), x.dtype, engine.backend.device(x))
                for v, x in zip(given, arrays, strict=True)
            ]
        )


def _require_library(engine: Engine, what: str, x: Any) -> None:
    other = find_engine(x)
    if other is not engine:
        origin = describe(x) if other is None else f"an array of {other.backend.name}"
        raise TypeError(
            f"{what} must hold arrays of {engine.backend.name}, got {origin}. Convert it, or "
            "choose the library of Python scalars with like=."
        )


def as_vector(
    engine: Engine, what: str, v: Any, shape: Shape, dtype: Any, device: Any
) -> Array | None:
    """The user's tangent or cotangent for such an array, checked and in its dtype."""
    if v is None:
        return None
    v = v.item() if is_numpy_scalar(v) else v
    is_number = isinstance(v, (int, float, complex))
    if not is_number:
        _require_library(engine, what, v.to_local() if is_dtensor(v) else v)
    if (() if is_number else tuple(v.shape)) != shape:
        raise ValueError(f"{what} must have shape {shape}, got {describe(v)}.")
    is_complex = isinstance(v, complex) if is_number else dtype_kind(v.dtype) is Kind.COMPLEX
    if is_complex and dtype_kind(dtype) is Kind.REAL:
        raise TypeError(f"{what} of a real array must be real, got {describe(v)}.")
    if is_number:
        return scalar(engine.backend, v, dtype, device)
    return v if v.dtype == dtype else engine.xp.astype(v, dtype)


def describe(x: Any) -> str:
    """What an error message says has arrived."""
    backend = find_backend(x)
    if backend is None:
        return type(x).__name__
    name = backend.dtype_name(x.dtype)
    return f"{'an' if name.startswith('int') else 'a'} {name} array of shape {tuple(x.shape)}"
