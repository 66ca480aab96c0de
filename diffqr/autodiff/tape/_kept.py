"""Keeping a plain array for the backward pass, although the function may overwrite it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from diffqr.autodiff.tape._strides import duplicate, nbytes
from diffqr.ops import Array

COPIED_BYTES = 2**16
"""An operand of up to this size is copied at each use, and so is any mask."""

_COMPARED_BYTES = 2**10  # below it, a copy is smaller than the node that holds it
_SAMPLED = 256


def _sample(x: np.ndarray) -> bytes:
    return x.flat[:: x.size // _SAMPLED | 1].tobytes()


class Kept:
    """The plain operands of one tape. Comparing CuPy's would wait for the device."""

    def __init__(self) -> None:
        self._copies: dict[Any, np.ndarray] = {}
        self._watched: dict[tuple[int, bytes], tuple[np.ndarray, str]] = {}

    def copy(self, x: Array) -> Array:
        """A copy of `x`. A loop that reads one unchanged NumPy array gets one copy."""
        if type(x) is not np.ndarray:
            return duplicate(x)
        key = id(x if x.base is None else x.base), x.shape, x.strides, x.dtype
        last = self._copies.get(key)
        if last is None or last.tobytes("A") != x.tobytes("F" if last.flags.fnc else "C"):
            last = self._copies[key] = duplicate(x)
        return last

    def watch(self, function: str, x: Array) -> None:
        """Note a sample of an operand that is too large to copy."""
        if isinstance(x, np.ndarray):
            self._watched[id(x), _sample(x)] = x, function

    def check(self) -> None:
        """Raise if a sample has changed."""
        self._copies.clear()
        for (_, sample), (x, function) in self._watched.items():
            if _sample(x) != sample:
                raise ValueError(
                    f"{function}: a plain array of shape {x.shape} was overwritten after its use, "
                    f"and the gradient needs its values. The tape copies operands of up to "
                    f"{COPIED_BYTES // 1024} KiB only. Pass a copy of this one."
                )


def keep(function: str, x: Array, tapes: Sequence[Any]) -> Array:
    """`x` for the rules of some tapes: a copy, or itself under their watch."""
    if type(x) is np.ndarray and x.nbytes <= _COMPARED_BYTES:
        return x.copy("K")
    stored = x
    if 0 in getattr(x, "strides", ()):  # broadcasting adds nothing to copy
        stored = x[tuple([slice(None) if stride else slice(1) for stride in x.strides])]
    if nbytes(stored) > COPIED_BYTES and x.dtype != array_namespace(x).bool:
        for tape in tapes:
            tape.kept().watch(function, stored)
        return x
    copy = tapes[0].kept().copy(stored)
    return copy if stored is x else array_namespace(x).broadcast_to(copy, x.shape)
