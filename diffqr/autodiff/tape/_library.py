"""Calling the library's own functions, which the tape cannot follow, on constants."""

from collections.abc import Callable
from typing import Any

import numpy as np

from diffqr.autodiff.tape._options import unwrap
from diffqr.autodiff.tape._strides import is_view
from diffqr.autodiff.tape._views import borrow, lend
from diffqr.backends import find_backend
from diffqr.ops import Array


class LibraryCall:
    """One call. Its tape arrays are lent to the library, so that no earlier state can change.

    If `piecewise`, the result has no derivative, so arguments that are only read may be traced.
    """

    __slots__ = ("args", "given", "kwargs", "name", "piecewise")

    def __init__(self, name: str, args: Any, kwargs: Any, *, piecewise: bool = False) -> None:
        self.name, self.args, self.kwargs, self.piecewise = name, args, kwargs, piecewise
        self.given: list[tuple[Array, Any]] = []

    def _convert(self, x: Any, how: str) -> Array:
        if how != "read" or not self.piecewise:
            x.require_constant(self.name)
        array = x.current if how == "read" else lend(x, self.name, writable=how == "write")
        self.given.append((array, x))
        return array

    def _converted(self, arguments: Any, how: str) -> Any:
        return unwrap(arguments, lambda x: self._convert(x, how))

    def run(self, function: Callable[..., Any], reads: int = 0) -> Any:
        """What `function` gives, which does not write to its first `reads` arguments.

        An argument that it returns stays the tape array that it was.
        """
        args, kwargs, rest = self.args, self.kwargs, "lend"
        if hasattr(function, "nin"):  # an elementwise function, whose outputs follow its inputs
            reads, rest = function.nin, "write"
        # Targets come first, since lending one may move the memory of its views.
        if "out" in kwargs:
            kwargs = kwargs | {"out": self._converted(kwargs["out"], "write")}
        if self.name.endswith(".at"):
            args = (self._converted(args[0], "write"), *args[1:])
        later = args[reads:] and self._converted(args[reads:], rest)
        kwargs = kwargs and self._converted(kwargs, "lend")
        first = self._converted(args[:reads], "read")
        try:
            out = function(*first, *later, **kwargs)
        except ValueError as error:
            if not self.given or "read-only" not in str(error):
                raise
            raise ValueError(
                f"{self.name} cannot write to an array of the tape, which is read-only for it. "
                "Assign to an index, or pass the array as out=."
            ) from error
        for array, x in self.given:
            if out is array and (not self.piecewise or not x.traced):
                return x
        return out

    def adopt(self, recorder: Any, out: Any) -> Any:
        """The results of `run` as constants, which know whose memory they may be in."""
        if isinstance(out, (tuple, list)):
            return getattr(out, "_make", type(out))([self.adopt(recorder, y) for y in out])
        if isinstance(out, np.generic) or find_backend(out) is not recorder.base:
            return recorder.lift(out)
        if any(is_view(out, array) for array, _ in self.given):
            return borrow(recorder.array_type, out, pinned=True)
        plain = [x for x in (*self.args, *self.kwargs.values()) if find_backend(x) is recorder.base]
        if getattr(out, "base", None) is not None or any(out is x for x in plain):
            return borrow(recorder.array_type, out)
        # Some views have no base: those made through DLPack, and any of array-api-strict.
        if any(is_view(out, x) for x in plain):
            return borrow(recorder.array_type, out, pinned=self.name == "from_dlpack")
        return recorder.array_type(out)
