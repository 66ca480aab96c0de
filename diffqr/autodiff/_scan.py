"""Loops along the first axis. The engines run them; what they accept is checked here, once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from diffqr.autodiff._dtypes import dtype_kind
from diffqr.autodiff._invocation import describe
from diffqr.autodiff._outline import Home, Outline, is_weak
from diffqr.autodiff._transforms import require_function
from diffqr.autodiff._webs import unravel
from diffqr.backends import find_backend
from diffqr.backends._masks import pick
from diffqr.frontend._form import Form
from diffqr.frontend.checks._options import flag, integer
from diffqr.ops import Array, Arrays


def _core_axes(form: Form | None) -> int:
    return 0 if form is None else 1 if form.structure == "diagonal" else 2


def _length(xs: Outline, length: Any) -> Any:
    """The one length of the first axes, or None if nothing gives it."""
    for path, x in zip(xs.paths, xs.others, strict=True):
        if isinstance(x, Iterable) and not isinstance(x, (str, bytes)):  # each step would get all
            raise TypeError(
                f"{xs.function}: {path} must be an array, got {describe(x)}. For the numbers of "
                "the steps, use the namespace's arange."
            )
    source, forms = "length", pick(xs.mask, xs.layout.forms())
    for name, x, form in zip(xs.names, xs.values, forms, strict=True):
        if find_backend(x) is None or x.ndim <= _core_axes(form):
            raise ValueError(
                f"{xs.function}: {name} must have a first axis to go along, got "
                f"{describe(x) if form is None else 'a single structured matrix'}. A list is a "
                "nest: stack its items into one array."
            )
        if length is None:
            source, length = f"the first axis of {name}", x.shape[0]
        elif x.shape[0] != length:
            raise ValueError(
                f"{xs.function}: the first axis of {name} must equal {source}, which is {length}, "
                f"got shape {tuple(x.shape)}."
            )
    return length


def _pair(result: Any) -> Any:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(f"scan: f must return a pair (carry, y), got {describe(result)}.")
    return result


class _Promoted(Exception):
    """A number in `init` has taken another dtype, so the loop must start again."""


class _Loop:
    """One call of `scan`, as a function of arrays alone."""

    def __init__(self, f: Callable[..., Any], carry: Outline, xs: Outline, home: Home) -> None:
        self.f, self.carry, self.xs, self.home = f, carry, xs, home
        self.init = list(home.arrays(carry))
        # The dtypes that each number has had.
        self.tried = {i: [self.init[i].dtype] for i, x in enumerate(carry.values) if is_weak(x)}
        self.y: Outline | None = None
        self.first: Arrays = ()

    def _promote(self, values: Sequence[Any]) -> None:
        """Note the dtype that `f` has returned for each number, and stop if one is new."""
        home, changed = self.home, False
        for i, tried in self.tried.items():
            old = self.init[i]
            new = home.array(self.carry.names[i], values[i], old.dtype)
            was, kind = dtype_kind(old.dtype), dtype_kind(new.dtype)
            # Libraries differ on the precision of an integer plus a float.
            dtype = home.dtype(kind) if kind > was else new.dtype
            is_bool = home.engine.backend.dtype_name(dtype) == "bool"
            if new.ndim == 0 and kind >= was and not is_bool and dtype not in tried:
                tried.append(dtype)
                changed = True
        if changed:
            raise _Promoted

    def step(self, carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
        home = self.home
        new, y = _pair(self.f(self.carry.value(carry), self.xs.value(x)))
        if self.y is None and self.tried:
            self._promote(self.carry.values_of(new))
        carry = home.arrays_like(self.carry, new, self.init)
        if self.y is not None:
            return carry, home.arrays_like(self.y, y, self.first)
        self.y = Outline("scan", "y", y)
        self.first = home.arrays(self.y)
        return carry, self.first

    def run(self, length: int, reverse: bool) -> tuple[Any, Any]:
        home, xs = self.home, self.home.arrays(self.xs)
        while True:
            try:
                carry, ys = home.engine.scan(self.step, tuple(self.init), xs, length, reverse)
            except _Promoted:  # an array made within the step would belong to JAX's trace of it
                for i, (_, *later) in self.tried.items():
                    if later:
                        number = home.array("", self.carry.values[i], later[-1])
                        self.init[i] = home.engine.xp.astype(number, later[-1])
                continue
            assert self.y is not None
            return self.carry.value(carry), self.y.value(ys)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    /,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run ``carry, ys[i] = f(carry, xs[i])`` for each i, starting from `init`.

    On JAX this is ``jax.lax.scan``, which traces `f` once. Elsewhere it is a loop whose time and
    memory, with those of its gradient, grow linearly with the length.

    Parameters
    ----------
    f : function
        Returns the next carry, with the structure, shapes and dtypes of the last, and any nest `y`.
        It may write to its arguments. It may be called a few more times than there are steps.
    init : array, number, or a nest of them
        A Python number becomes an array without axes, in the dtype that `f` returns for it.
    xs : array, or a nest of them, optional
        Their first axes have one length. For None, `f` gets None.
    length : int, optional
        The number of steps. It is needed if `xs` has no array.
    reverse : bool
        Go from the last i to the first. ``ys[i]`` still belongs to ``xs[i]``.

    Returns
    -------
    carry
        The last one.
    ys
        Nested like `y`, with a new first axis on each array.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> total, before = diffqr.scan(lambda c, x: (c + x, c), 0.0, np.array([1.0, 2.0, 3.0]))
    >>> float(total), before
    (6.0, array([0., 1., 3.]))
    """
    require_function("scan", f)
    reverse = flag("scan", "reverse", reverse)
    if length is not None and (length := integer("scan", "length", length)) < 0:
        raise ValueError(f"scan: length must not be negative, got {length}.")
    carry, items = Outline("scan", "carry", init), Outline("scan", "xs", xs)
    if (length := _length(items, length)) is None:
        raise ValueError("scan: it needs an array in xs, or else length=.")
    values = [*carry.values, *items.values]
    if all([find_backend(x) is None for x in values]):
        # Only what `f` closes over can tell the library.
        values = unravel(_pair(f(carry.value(carry.values), items.value(()))))[0]
    return _Loop(f, carry, items, Home("scan", values)).run(length, reverse)


def associative_scan(f: Callable[[Any, Any], Any], xs: Any, /, *, reverse: bool = False) -> Any:
    """All of ``xs[0]``, ``f(xs[0], xs[1])``, ``f(f(xs[0], xs[1]), xs[2])``, ..., by a tree.

    For n items it calls `f` about ``2 log2(n)`` times, on under 2n pairs in all. On JAX this is
    ``jax.lax.associative_scan``, and elsewhere the same tree.

    Parameters
    ----------
    f : function
        Associative, but need not be commutative. It gets two nests like `xs` that hold many pairs
        along their first axes, and returns one with the same structure, shapes and dtypes.
    xs : array, or a nest of them
        Their first axes have one length.
    reverse : bool
        Start from the last item, so that the first argument of `f` holds the later ones.

    Returns
    -------
    A nest like `xs`.

    Examples
    --------
    >>> import numpy as np, diffqr
    >>> diffqr.associative_scan(lambda a, b: a * b, np.array([1.0, 2.0, 3.0, 4.0]))
    array([ 1.,  2.,  6., 24.])
    """
    require_function("associative_scan", f)
    reverse = flag("associative_scan", "reverse", reverse)
    items = Outline("associative_scan", "xs", xs)
    if _length(items, None) is None:
        raise TypeError(f"associative_scan: xs must hold arrays, got {describe(xs)}.")
    home = Home("associative_scan", items.values)
    result = Outline("associative_scan", "f(a, b)", xs)

    def combine(a: Sequence[Array], b: Sequence[Array]) -> Arrays:
        return home.arrays_like(result, f(items.value(tuple(a)), items.value(tuple(b))), a)

    return items.value(home.engine.associative_scan(combine, home.arrays(items), reverse))
