"""Finding the tape arrays in a function's arguments, and freezing its options and indices."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from diffqr.autodiff.tape._graph import bare
from diffqr.autodiff.tape._methods import Methods
from diffqr.autodiff.tape._strides import duplicate
from diffqr.backends import find_backend

_FIXED = frozenset((bool, int, float, str, type(None), type(...)))


def holds(items: Any, test: Callable[[Any], bool] = lambda x: True) -> bool:
    """Whether nested tuples and lists hold a tape array that passes `test`."""
    for x in items:
        if test(x) if isinstance(x, Methods) else isinstance(x, (tuple, list)) and holds(x, test):
            return True
    return False


def unwrap(x: Any, convert: Callable[[Any], Any]) -> Any:
    """`x` with the tape arrays in its tuples, lists and dicts converted."""
    kind = type(x)
    if kind is tuple or kind is list:
        return kind([unwrap(item, convert) for item in x]) if x else x
    if kind is dict:
        return {key: unwrap(item, convert) for key, item in x.items()} if x else x
    if isinstance(x, Methods):
        return convert(x)
    return tuple(unwrap(list(x), convert)) if isinstance(x, tuple) else x


def _bound(end: Any) -> Any:
    """One of the three numbers of a slice. CuPy takes its arrays for them, by `int`."""
    if hasattr(type(end), "__index__"):
        return operator.index(end)
    return int(end) if find_backend(end) is not None else end


def freeze(function: str, x: Any) -> Any:
    """An index or options, in a form that nothing can change before the backward pass."""
    kind = type(x)
    if kind in _FIXED:
        return x
    if kind is slice:
        ends = x.start, x.stop, x.step
        if _FIXED.issuperset(map(type, ends)):
            return x
        return slice(*map(_bound, ends))
    if isinstance(x, (tuple, list)):
        if kind is tuple and _FIXED.issuperset(map(type, x)):
            return x
        items = [freeze(function, item) for item in x]
        return tuple(items) if isinstance(x, tuple) else items
    if kind is dict:
        if _FIXED.issuperset(map(type, x.values())):
            return x
        return {key: freeze(function, item) for key, item in x.items()}
    if isinstance(x, (np.generic, np.dtype, type)):
        return x
    if isinstance(x, Methods):
        x.require_constant(function)
        return bare(x.lasting_state)
    if find_backend(x) is not None:
        return duplicate(x)
    if hasattr(kind, "__index__"):
        return operator.index(x)
    return copy.copy(x) if hasattr(kind, "__len__") else x
